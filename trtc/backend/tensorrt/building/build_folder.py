"""Building the engines of a compiled folder."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from trtc.backend.tensorrt.api import times_kernels, why_cannot_build
from trtc.errors import TrtcError, UsageError, trying_to
from trtc.files.atomic import replacing_entries, replacing_file
from trtc.files.npz import FeedLike
from trtc.files.ownership import check_entries, check_file
from trtc.runtime.manifest import FILE_NAME, TIMING_CACHE, Manifest, read_manifest
from trtc.runtime.tensorrt import Libraries, gpu_processors, has_gpu, release_for
from trtc.standalone import HAS_COMPILER
from trtc.support.progress import Progress, silent
from trtc.support.worker import Worker

if TYPE_CHECKING:
    from trtc.accuracy.budget import BudgetLike
    from trtc.backend.tensorrt.building.device import Gpu

_MIB = 1 << 20


def build_folder(
    folder: str | os.PathLike[str],
    *,
    parser: bool = False,
    quick: bool = False,
    preview: bool = True,
    check: bool = True,
    recover: bool = True,
    inputs: FeedLike | Iterable[FeedLike] | None = None,
    accuracy: BudgetLike = None,
    disable: str | Iterable[str] = (),
    workspace: float | None = None,
    timing_cache: Path | None = None,
    plugin_libraries: Libraries = (),
    progress: Progress | None = None,
    in_process: bool = False,
) -> Manifest:
    """Build every stage's engine. The folder changes only if all of them build, and are right.

    The keywords are the flags of `trtc build`; `workspace` is in MiB, and `accuracy` may be a function too.
    `in_process` is for a caller that is itself a child process, and can afford to crash.
    """
    from trtc.accuracy.budget import Budget
    from trtc.backend.tensorrt.builder import BuildOptions
    from trtc.backend.tensorrt.building.device import Gpu
    from trtc.backend.tensorrt.building.engines import Engines
    from trtc.onnx_io.typed_feeds import model_feeds

    if TYPE_CHECKING or HAS_COMPILER:
        from trtc.backend.tensorrt.building.host import Host
        from trtc.backend.tensorrt.building.session import Session
        from trtc.tuning import enabled_rules
    else:
        from trtc.backend.tensorrt.building.stored import StoredHost as Host, StoredSession as Session

        parser, recover = True, False

    folder = Path(folder)
    manifest = read_manifest(folder)
    names = [stage.onnx_in(folder).with_suffix(".engine").name for stage in manifest.stages]
    if reason := why_cannot_build(manifest.target):
        raise TrtcError(f"cannot build {folder} here: {reason}")
    release, feeds = release_for(manifest.target), model_feeds(manifest, inputs)
    Budget.read(accuracy, [each.name for each in manifest.outputs])
    if feeds and not (check and has_gpu()):
        obstacle = "there is no GPU here" if check else "--no-check is given"
        raise UsageError(f"--inputs are for checking the engine, and {obstacle}")
    if workspace is not None and not 0 < workspace < 2**40:
        raise UsageError(f"--workspace: {workspace:g} is not a size in MiB")
    rules = enabled_rules(disable, manifest.disabled or ()) if HAS_COMPILER else []
    old = [name for name in names if os.path.lexists(folder / name)]
    check_entries(folder, old, "move it")
    cache_path = Path(timing_cache or folder / TIMING_CACHE)
    with trying_to(f"read {cache_path}"):
        cache = cache_path.read_bytes() if cache_path.exists() else b""
    workspace_bytes = int(workspace * _MIB) if workspace else None
    options = BuildOptions(parser, quick, preview, workspace=workspace_bytes, plugin_libraries=tuple(plugin_libraries))
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(contextlib.closing(Gpu(manifest.target, cache, None if in_process else Worker())))
        if times_kernels(release):
            check_file(cache_path, "--timing-cache", "a timing cache", lambda path: _is_timing_cache(path, device))
        fresh = stack.enter_context(replacing_entries(folder, [folder / name for name in (*old, FILE_NAME)]))
        fresh_cache = stack.enter_context(replacing_file(cache_path)) if times_kernels(release) else None
        if fresh_cache:
            fresh_cache.touch()  # finds an unwritable place before the build, and not after it
        if fresh_cache and timing_cache:  # a check that fails, or an interrupt, must not cost the hours of timing
            device.keep_timings = functools.partial(_replace, cache_path)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=fresh.parent)))
        engines = Engines(Host(folder, manifest), device, options, scratch, progress or silent)
        processors = gpu_processors() if release.pads_to_profile else None
        tuning, is_weakly_typed = [] if quick or parser else rules, release.version < (10, 0) and not release.rtx
        session = Session(engines, feeds, accuracy, tuning, processors, recover, is_weakly_typed)
        built = session.run(check)
        for engine, name in zip(built, names):
            engine.plan.rename(fresh / name)
        manifest = attrs.evolve(manifest, stages=[each.stage for each in built])
        manifest.write(fresh)
        if fresh_cache:
            fresh_cache.write_bytes(device.timing_cache)
    return manifest


def _replace(path: Path, content: bytes) -> None:
    with replacing_file(path) as fresh:
        fresh.write_bytes(content)


def _is_timing_cache(path: Path, device: Gpu) -> bool:
    """One that is damaged, or from another release, is known by its suffix or by a mark that engines have too."""
    is_marked = device.timing_cache[1:4] == b"trt" and path.suffix not in (".engine", ".plan", ".trt")
    return path.suffix == ".cache" or is_marked or device.reads_timing_cache()
