"""Building an engine that is seen to be right.

TensorRT 8.5 has two ways to fuse layers of free shapes. Each answers wrongly on some networks, and the faster one, a
preview, cannot build some. So each engine is compared with onnxruntime, and the other way is taken if need be.
"""

from __future__ import annotations

import functools
from pathlib import Path

from trtc.backend.tensorrt.api import Api, load_api, release_for
from trtc.backend.tensorrt.engine import Built, CannotBuild, build_engine, is_float32
from trtc.backend.tensorrt.prepare import lift_stage
from trtc.errors import TrtcError, one_line
from trtc.ir.load import load
from trtc.ir.nodes import entering_dtypes
from trtc.manifest import Manifest, Stage
from trtc.plugins import Libraries
from trtc.progress import Progress, silent
from trtc.runtime.checks import choose_profile
from trtc.runtime.cuda import Stream
from trtc.runtime.engine import EngineRunner
from trtc.targets import find_target
from trtc.verify.engines import NotChecked, Run, Sample, first_fault, samples_of


def build_checked(
    model: Path,
    stage: Stage,
    manifest: Manifest,
    timing_cache: bytes,
    *,
    parser: bool,
    quick: bool,
    preview: bool,
    check: bool,
    plugin_libraries: Libraries,
    progress: Progress = silent,
) -> tuple[Built, str | None]:
    """The engine, and what checking it found."""
    api = load_api(release_for(manifest.target))
    settings = model, stage.inputs, manifest.target, manifest.precision, parser
    samples = functools.cache(lambda: _samples(model, stage, manifest))
    faults: list[str] = []
    for previews in (True, False) if preview and api.release.pads_to_profile else (False,):
        try:
            built = build_engine(*settings, timing_cache, progress, plugin_libraries, quick, previews)
        except CannotBuild as error:
            faults.append(str(error))
            timing_cache = error.timing_cache
            continue
        if not (check and api.release.pads_to_profile):
            return built, None
        progress("checking", None)
        how = ", built without the preview of dynamic shapes" if faults else ""
        try:
            count = len(samples())  # first, so that an engine that cannot be checked is not loaded
            if (fault := first_fault(stage, _runner(api, stage, built), samples())) is None:
                return built, f"agrees with onnxruntime at {count} shape{'s' * (count > 1)}{how}"
        except NotChecked as reason:
            return built, f"not checked: {reason}{how}"
        faults.append(
            f"{api.release} builds {model.name}, and the engine is wrong: {fault}\n"
            "  help: narrower ranges or fixed shapes may avoid the fault; `trtc build --no-check` keeps the engine"
        )
        timing_cache = built.timing_cache
    raise TrtcError("\n".join(dict.fromkeys(faults)))


def _runner(api: Api, stage: Stage, built: Built) -> Run:
    try:
        names = {each.name for each in stage.outputs}
        runner = EngineRunner(api, stage.name, built.engine, Stream(), names, cuda_graphs=False)
    except TrtcError as error:
        raise NotChecked(one_line(error)) from None
    return lambda feed: runner.run(feed, choose_profile(stage.inputs, feed))


def _samples(model: Path, stage: Stage, manifest: Manifest) -> list[list[Sample]]:
    source = load(model)
    if not is_float32(manifest.precision, entering_dtypes(source.model)):
        raise NotChecked("it rounds more coarsely than float32")
    return samples_of(stage, model, lift_stage(source, stage.inputs, find_target(manifest.target)))
