"""`python -m trtc.bench frames`: requests a second, from a camera's uint8 frames in host memory to results."""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtc.bench.report import RATIO, Report
from trtc.bench.steps import add_step_arguments, check_can_finish, read_plan, shared_place, start
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError, one_line

if TYPE_CHECKING:
    from trtc.bench.contenders import Plan
    from trtc.bench.workloads import Workload
    from trtc.runtime.images.description import Image
    from trtc.support.arrays import Array

_MODELS = ("resnet-50", "detr-resnet-50")
_USUAL, _ENGINE, _FRAMES = "usual path", "trtc's engine", "trtc from frames"
_TUNED = "tuned host"
_ROUNDS, _WARM_UP = 3, 3
_LOOSEST_DB = 10  # a path that is noisier is not computing the model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="that take ImageNet's RGB, as for `speed`")
    parser.add_argument("--frame", action="append", metavar="HxW", help="the camera's size (default: 720x1280)")
    parser.add_argument("--large-batch", type=positive, default=16, metavar="SIZE")
    parser.add_argument("--runs", type=positive, default=20, help="of each path in each of three rounds")
    parser.add_argument("--packed", type=Path, metavar="FILE", help="take the models from a bundle of `speed --pack`")
    parser.add_argument("--backend", choices=("tensorrt", "onnxruntime"), default="tensorrt", help="for a dry run")
    add_step_arguments(parser)
    parser.set_defaults(precision="fp16")


def main(args: argparse.Namespace) -> int:
    from importlib.util import find_spec

    from trtc.bench.bundle import unpack
    from trtc.bench.speed import find_models, written_workloads

    if find_spec("cv2") is None:
        raise UsageError("the usual path needs OpenCV: pip install 'trtc[bench]'")
    report = start(args)
    check_can_finish(args)
    if args.backend != "tensorrt":
        report.note("a dry run in onnxruntime, which says nothing of an engine's speed")
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        folder = Path(scratch, "workloads")
        if args.packed:
            workloads = [each for each in unpack(args.packed, folder) if each.name in (args.models or _MODELS)]
        else:
            workloads = list(written_workloads(find_models(args.models or _MODELS, report), folder, report))
        _measure(args, workloads, Path(scratch), report)
    say(f"{report}\nwrote {args.output}: results.json, chart.svg")
    return 0


def _measure(args: argparse.Namespace, workloads: list[Workload], scratch: Path, report: Report) -> None:
    from trtc.bench.contenders import BASELINE, OURS, Builds, seconds_until
    from trtc.support.worker import isolated

    place = shared_place(args, plan := read_plan(args, args.precision, args.large_batch), scratch)
    cases = [(workload, frame) for workload in workloads for frame in args.frame or ["720x1280"]]
    is_dry = args.backend != "tensorrt"
    builds = not (is_dry or args.compile_only)

    def make(case: tuple[Workload, str]) -> dict[str, Path] | None:
        workload, frame = case
        names = {_USUAL: BASELINE, _ENGINE: OURS, _FRAMES: f"frames {frame}"}
        folders = {path: place / workload.name / name for path, name in names.items()}
        try:
            job = workload, plan, frame, folders, builds, is_dry
            isolated(write_folders, *job, what="compiling for frames", timeout=seconds_until(args.deadline))
        except Exception as error:  # a fault in one build must not cost the others
            report.skip(f"{workload.name}, {frame}", one_line(error))
            return None
        return folders

    with ThreadPoolExecutor(args.jobs if builds else 1) as pool:
        made = pool.map(make, cases)
        if builds:
            Builds(plan, place, args.jobs, args.deadline, report).run(workloads)
    for (workload, frame), folders in () if args.compile_only or args.build_only else zip(cases, made):
        for batch in dict.fromkeys((1, plan.batch)) if folders else ():
            row = f"{workload.name}, {frame}"
            try:
                found = isolated(time_paths, workload, folders, batch, args.runs, args.backend, what="timing")
            except Exception as error:
                report.skip(f"timing {row}, batch {batch}", one_line(error))
            else:
                _report(report, row, batch, *found)


def _report(report: Report, row: str, batch: int, seconds: Mapping[str, float], snr_db: float) -> None:
    for path in (_USUAL, _TUNED, _ENGINE, _FRAMES):
        report.add(f"frames a second, batch {batch}", row, path, batch / seconds[path], "")
    report.add(f"frames a second, batch {batch}", row, "gain", seconds[_USUAL] / seconds[_FRAMES], RATIO)
    report.add(f"frames a second, batch {batch}", row, "engine's share", seconds[_USUAL] / seconds[_ENGINE], RATIO)
    report.add(f"frames a second, batch {batch}", row, "gain on tuned", seconds[_TUNED] / seconds[_FRAMES], RATIO)
    report.add(f"the usual path, batch {batch}", row, "preparing", 1e3 * seconds["preparing"], "ms")
    report.add(f"the usual path, batch {batch}", row, "in all", 1e3 * seconds[_USUAL], "ms")
    report.add(f"the usual path, batch {batch}", row, "agreement with trtc", snr_db, "dB")


# These run in child processes.


def write_folders(
    workload: Workload, plan: Plan, frame: str, folders: Mapping[str, Path], builds: bool, is_dry: bool
) -> None:
    """What is missing of the one that takes frames. Where engines are built, `Builds` sees to the other two."""
    import attrs

    import trtc
    from trtc.backend.tensorrt.building.build_folder import build_folder
    from trtc.bench.contenders import write_compiled
    from trtc.onnx_io.image_input import read_image
    from trtc.onnx_io.load import load
    from trtc.runtime.manifest import FILE_NAME, TIMING_CACHE, read_manifest
    from trtc.runtime.tensorrt import has_gpu

    lacking = {path for path, folder in folders.items() if not (folder / FILE_NAME).is_file()}
    if is_dry and _USUAL in lacking:
        write_compiled(workload, attrs.evolve(plan, precision="fp32"), folders[_USUAL], ())
    if not builds and _ENGINE in lacking:
        write_compiled(workload, plan, folders[_ENGINE], ())
    folder, ((name, given),) = folders[_FRAMES], _only_input(workload, 1).items()
    image = f"imagenet,size={given.shape[2]}x{given.shape[3]},frames={frame}:bgr"
    described = read_image(image, load(workload.model).inputs)
    assert described is not None
    inputs, batch = {name: camera_frames(workload, described, min(2, plan.batch))}, (1, plan.usual_batch, plan.batch)
    if _FRAMES in lacking:
        settings: dict[str, Any] = {"precision": plan.precision, "image": image, "inputs": inputs, "batch": batch}
        trtc.compile(workload.model, plan.target, **settings).save(folder)
    if builds and not read_manifest(folder).engines_in(folder):
        timings = folders[_ENGINE] / TIMING_CACHE  # if that is built already, like layers get like kernels
        (folder / TIMING_CACHE).write_bytes(timings.read_bytes() if timings.is_file() else plan.timing_cache)
        build_folder(folder, inputs=inputs if has_gpu() else None)


def _only_input(workload: Workload, batch: int) -> Mapping[str, Array]:
    feed = workload.feeds(batch).get(batch, {})
    if [(*each.shape[1:2], each.ndim) for each in feed.values()] != [(3, 4)]:
        raise TrtcError("it must take one batch of NCHW colour images, with the batch dynamic")
    return feed


def camera_frames(workload: Workload, image: Image, batch: int) -> Array:
    """The workload's photographs as BGR bytes of the camera's size."""
    import cv2
    import numpy as np

    assert image.frames is not None
    rgb = _only_input(workload, batch)[image.input].transpose(0, 2, 3, 1) * image.deviation + image.mean
    bgr = np.ascontiguousarray(rgb[..., ::-1].round().clip(0, 255), np.uint8)
    return np.stack([cv2.resize(each, image.frames.size[::-1]) for each in bgr])


def prepare_as_usual(frames: Array, image: Image) -> dict[str, Array]:
    """OpenCV and numpy, a frame at a time and in float32, as most programs have it."""
    import cv2
    import numpy as np

    mean, std = (np.array(each, np.float32) / 255 for each in (image.mean, image.deviation))
    resized = (cv2.cvtColor(cv2.resize(frame, image.size[::-1]), cv2.COLOR_BGR2RGB) for frame in frames)
    rows = [((rgb.astype(np.float32) / 255 - mean) / std).transpose(2, 0, 1) for rgb in resized]
    return {image.input: np.ascontiguousarray(np.stack(rows))}


def prepare_with_care(frames: Array, image: Image) -> dict[str, Array]:
    """The same, with no needless pass over the pixels."""
    import cv2
    import numpy as np

    mean, scale = (np.array(each, np.float32)[:, None, None] for each in (image.mean, 1 / np.array(image.deviation)))
    batch = np.empty((len(frames), 3, *image.size), np.float32)
    for frame, planes in zip(frames, batch):
        rgb = cv2.cvtColor(cv2.resize(frame, image.size[::-1]), cv2.COLOR_BGR2RGB)
        np.subtract(rgb.transpose(2, 0, 1), mean, out=planes)
        planes *= scale
    return {image.input: batch}


def time_paths(
    workload: Workload, folders: Mapping[str, Path], batch: int, runs: int, backend: str
) -> tuple[dict[str, float], float]:
    """Seconds for a call of each path, as the best of a few medians; and how well the first and the last agree."""
    import trtc
    from trtc.accuracy.deviation import deviations

    stock, ours, whole = (trtc.load(folders[path], backend) for path in (_USUAL, _ENGINE, _FRAMES))
    image = whole.manifest.image
    assert image is not None
    frames = camera_frames(workload, image, batch)
    prepare = functools.partial(prepare_as_usual, frames, image)
    paths: dict[str, Callable[[], dict[str, Array]]] = {
        "preparing": prepare,
        _USUAL: lambda: stock.run(prepare()),
        _TUNED: lambda: stock.run(prepare_with_care(frames, image)),
        _ENGINE: lambda: ours.run(prepare()),
        _FRAMES: lambda: whole.run({image.input: frames}),
    }
    noisiest = max(deviations(paths[_USUAL](), paths[_FRAMES](), {}).values(), key=lambda each: each.noise)
    if noisiest.misfit or noisiest.snr_db < _LOOSEST_DB:
        raise TrtcError(f"the paths disagree: an output {noisiest}")
    rounds = [{name: _median_seconds(call, runs) for name, call in paths.items()} for _ in range(_ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in paths}, noisiest.snr_db


def _median_seconds(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(min(_WARM_UP, runs) + runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-runs:])
