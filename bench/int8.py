"""`python -m trtc.bench int8 [MODEL...]`: INT8 accuracy, and calibration's time and memory, each beside its peers."""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.bench.models import fetch
from trtc.bench.report import Report
from trtc.bench.speed import start_report
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError, suggest

if TYPE_CHECKING:
    from trtc.support.arrays import Feed

_USUAL = ("resnet-50", "minilm", "vit-base", "detr-resnet-50")
_MORE = 10  # times the samples, to show that memory stays the same


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(_USUAL)}")
    parser.add_argument("--samples", type=positive, default=32, help="to calibrate on")
    parser.add_argument("--unseen", type=positive, default=64, help="inputs to measure agreement on")
    parser.add_argument("-o", "--output", type=Path, default=Path("trtc-bench"), metavar="FOLDER", help="for results")
    parser.set_defaults(target="orin", precision="int8")


def main(args: argparse.Namespace) -> int:
    from trtc.bench.samples import STREAMS

    if unknown := [name for name in args.models if name not in STREAMS]:
        raise UsageError(f'there are no samples for "{unknown[0]}"' + suggest(unknown[0], STREAMS))
    report = start_report(args)
    for name in args.models or _USUAL:
        try:
            samples, unseen = (
                list(itertools.islice(STREAMS[name](is_unseen), count))
                for is_unseen, count in ((False, _MORE * args.samples), (True, args.unseen))
            )
            measure_int8(name, fetch(name), samples, unseen, report)
        except (TrtcError, ImportError) as error:
            report.skip(name, error)
    say(str(report))
    say(f"wrote {args.output}: results.json")
    return 0


def measure_int8(name: str, model: Path, samples: Sequence[Feed], unseen: Sequence[Feed], report: Report) -> None:
    """Every tool gets the first tenth of `samples`, and trtc then all of them. The results run in onnxruntime."""
    from trtc.bench.agreement import agreement
    from trtc.bench.compile_time import is_installed, run_python
    from trtc.bench.quantizers import QUANTIZERS
    from trtc.files.npz import write_arrays

    expected, few = _outputs(model, unseen), len(samples) // _MORE
    for tool, count in (*((each, few) for each in QUANTIZERS), ("trtc", len(samples))):
        row = f"{tool}, {count} samples"
        if not is_installed(QUANTIZERS[tool][0]):
            report.skip(f"{name}, {tool}", "it is not installed")
            continue
        with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
            folder, result = Path(scratch, "samples"), Path(scratch, "result.onnx")
            folder.mkdir()
            for index, feed in enumerate(samples[:count]):
                write_arrays(folder / f"{index:06}.npz", feed)
            try:
                cost = run_python(
                    ["-m", "trtc.bench.quantizers", tool, "{model}", str(folder), "{result}"], model, result
                )
                figures = agreement(_joined(unseen), expected, _outputs(result, unseen))
            except TrtcError as error:
                report.skip(f"{name}, {tool}", error)
                continue
            for column, value in figures.items():
                report.add(name, row, column, value, "")
            for column, seconds in zip(("calibration", "its CPU"), result.with_suffix(".seconds").read_text().split()):
                report.add(name, row, column, float(seconds), "s")
            report.add(name, row, "in all", cost.seconds, "s")
            report.add(name, row, "peak memory", cost.megabytes, "MB")


def _outputs(model: Path, feeds: Sequence[Feed]) -> Feed:
    from trtc.runtime.host import Reference

    return _joined(list(map(Reference(model).run, feeds)))


def _joined(feeds: Sequence[Feed]) -> Feed:
    import numpy as np

    return {name: np.concatenate([each[name] for each in feeds]) for name in feeds[0]}
