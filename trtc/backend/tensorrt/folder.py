"""Building the engines of a compiled folder."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import attrs

from trtc.backend.tensorrt.api import release_for, times_kernels, why_cannot_build
from trtc.errors import TrtcError, trying_to
from trtc.folder import TIMING_CACHE, replacing_entries, replacing_file
from trtc.isolate import Worker
from trtc.manifest import FILE_NAME, Manifest, read_manifest
from trtc.plugins import Libraries
from trtc.progress import Progress


def build_folder(
    folder: Path,
    *,
    parser: bool = False,
    quick: bool = False,
    preview: bool = True,
    check: bool = True,
    timing_cache: Path | None = None,
    plugin_libraries: Libraries = (),
    progress: Progress | None = None,
    in_process: bool = False,
) -> Manifest:
    """Build every stage's engine. The folder changes only if all of them build.

    `parser` goes through NVIDIA's ONNX parser, for comparison. `quick` skips the search for the fastest kernels.
    On TensorRT 8.5, `preview` tries its faster way with free shapes first, and `check` compares with onnxruntime.
    `timing_cache` is read and updated in place of the folder's own.
    `in_process` is for a caller that is itself a child process, and can afford to crash.
    """
    from trtc.backend.tensorrt.checked import build_checked

    folder = Path(folder)
    manifest = read_manifest(folder)
    models = [stage.onnx_in(folder) for stage in manifest.stages]
    if reason := why_cannot_build(manifest.target):
        raise TrtcError(f"cannot build {folder} here: {reason}")
    cache_path = Path(timing_cache or folder / TIMING_CACHE)
    with trying_to(f"read {cache_path}"):
        cache = cache_path.read_bytes() if cache_path.exists() else b""
    stages = list(manifest.stages)
    build = functools.partial(
        build_checked, parser=parser, quick=quick, preview=preview, check=check, plugin_libraries=list(plugin_libraries)
    )
    engines = [path.with_suffix(".engine").name for path in models]
    old = [folder / name for name in (*engines, FILE_NAME) if (folder / name).exists()]
    with contextlib.ExitStack() as files, contextlib.closing(Worker()) as worker:
        fresh, fresh_cache = files.enter_context(replacing_entries(folder, old)), None
        if times_kernels(release_for(manifest.target)):
            fresh_cache = files.enter_context(replacing_file(cache_path))
            fresh_cache.touch()  # finds an unwritable place before the build, and not after it
        for index, (stage, model, engine) in enumerate(zip(manifest.stages, models, engines)):

            def report(label: str, fraction: float | None, name: str = stage.name, done: int = index) -> None:
                if progress:
                    progress(f"{label} {name}", None if fraction is None else (done + fraction) / len(stages))

            job = (model, stage, manifest, cache)
            if in_process:
                built, found = build(*job, progress=report)
            else:
                built, found = worker.call(build, *job, what=f"the TensorRT build of {stage.name}", progress=report)
            with trying_to(f"write {engine}"):
                (fresh / engine).write_bytes(built.engine)
            stages[index] = attrs.evolve(
                stage, engine=engine, cuda_graph=built.can_replay, ports=built.ports, check=found
            )
            cache = built.timing_cache
        manifest = attrs.evolve(manifest, stages=stages)
        manifest.write(fresh)
        if fresh_cache:
            fresh_cache.write_bytes(cache)
    return manifest
