"""`python -m trtc.bench overhead FOLDER`: what a call on GPU tensors costs over replaying the engine and waiting."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import trtc
from trtc.bench.report import Report
from trtc.cli.output import say
from trtc.errors import UsageError, trying_to
from trtc.runtime.device_array import DeviceArray

_WARM_UP, _RUNS = 50, 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a compiled folder with one engine")
    parser.add_argument("--inputs", type=Path, metavar="FEED.npz", help="default: zeros of the smallest shapes")
    parser.add_argument("-o", "--output", type=Path, default=Path("trtc-bench"), metavar="FOLDER", help="for results")


def main(args: argparse.Namespace) -> int:
    from trtc.onnx_io.typed_feeds import model_feeds

    model, report = trtc.load(args.folder, "tensorrt"), Report(args.output, {"folder": str(args.folder)})
    with trying_to(f"write {args.output}"):
        args.output.mkdir(parents=True, exist_ok=True)
    if len(model.runners) > 1:
        raise UsageError(f"{args.folder} has several stages")
    dtypes = {each.name: each.dtype for each in model.manifest.inputs}
    zeros = {each.name: np.zeros(each.min, dtypes[each.name]) for each in model.manifest.stages[0].inputs}
    measure(model, (model_feeds(model.manifest, args.inputs) or [zeros])[0], report)
    say(str(report))
    return 0


def measure(model: Any, feed: dict[str, Any], report: Report, runs: int = _RUNS) -> None:
    runner, expected = model.runners[0], model.run(feed)
    for library, upload, stream in _libraries(runner.stream.cuda):
        there, out = ({name: upload(each) for name, each in side.items()} for side in (feed, expected))
        for way, options in {
            "new outputs": {},
            "out": {"out": out},
            "out and stream": {"out": out, "stream": stream},
        }.items():
            took = _microseconds(lambda: model.run(there, **options), runs)  # noqa: B023
            kept, replay = model.run(there, **options), runner.engine_alone()
            alone = _microseconds(lambda: (replay(), runner.stream.wait()), runs)  # noqa: B023
            del kept  # the engine has been writing into it
            report.add("a call, over the engine alone", library, way, took - alone, "us")
        report.add("a call, over the engine alone", library, "the engine", alone, "us")


def _libraries(cuda: Any) -> Iterator[tuple[str, Callable[[Any], Any], Any]]:
    def uploaded(array: Any) -> DeviceArray:
        (there := DeviceArray.empty(cuda, array.shape, array.dtype)).write(array)
        return there

    yield "DeviceArray", uploaded, 0
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        yield "CuPy", cupy.asarray, cupy.cuda.get_current_stream()
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        yield "PyTorch", lambda array: torch.as_tensor(array, device="cuda"), torch.cuda.current_stream()


def _microseconds(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(_WARM_UP + runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[_WARM_UP:])
