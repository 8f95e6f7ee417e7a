"""`python -m trtc.bench int8 [MODEL...]`: INT8's accuracy, latency and calibration cost, each beside its peers.

What needs no GPU comes first and is kept in `--engines`, so that another machine has only to build and measure.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.bench.report import Report
from trtc.bench.speed import find_models, written_workloads
from trtc.bench.steps import add_step_arguments, read_plan, shared_place, start
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import TrtcError

if TYPE_CHECKING:
    from trtc.bench.workloads import Workload

_USUAL = ("resnet-50", "minilm", "vit-base", "detr-resnet-50")
_TOOLS = ("trtc", "trtc-10x", "ort-minmax", "ort-percentile", "ort-entropy", "modelopt", "modelopt-fp32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"as for `speed`; default: {', '.join(_USUAL)}")
    about = f"one of {', '.join(_TOOLS)} (default: all), or NAME of a folder int8-NAME beside theirs in --engines"
    parser.add_argument("--tool", action="append", help=about)
    parser.add_argument("--samples", type=positive, default=32, help="to calibrate on")
    parser.add_argument("--unseen", type=positive, default=64, help="inputs to measure agreement on")
    parser.add_argument("--large-batch", type=positive, default=16, metavar="SIZE")
    add_step_arguments(parser)
    parser.set_defaults(precision="int8")


def main(args: argparse.Namespace) -> int:
    report = start(args)
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        models = find_models(args.models or _USUAL, report)
        workloads = list(written_workloads(models, Path(scratch, "workloads"), report))
        _measure(args, workloads, Path(scratch), report)
    say(f"{report}\nwrote {args.output}: results.json, chart.svg")
    return 0


def _measure(args: argparse.Namespace, workloads: list[Workload], scratch: Path, report: Report) -> None:
    from trtc.backend.tensorrt.api import why_cannot_build
    from trtc.bench.int8_engines import Int8Builds, measure_engines
    from trtc.bench.int8_host import quantize_all
    from trtc.runtime.tensorrt import has_gpu

    place = shared_place(args, plan := read_plan(args, "fp16", args.large_batch), scratch)
    obstacle, quantized = why_cannot_build(plan.target), {}
    for workload in workloads:
        try:
            here = place / workload.name
            quantized[workload] = quantize_all(
                workload, plan, here, args.tool or _TOOLS, args.samples, args.unseen, report
            )
            if args.engines and (obstacle or args.compile_only):  # else beside the builds
                Int8Builds(plan, place, 1, None, report).compile([workload])
        except (TrtcError, ImportError) as error:
            report.skip(workload.name, error)
    if args.compile_only:
        return
    if obstacle:
        report.skip("engines", obstacle)
        return
    (builds := Int8Builds(plan, place, args.jobs, args.deadline, report)).run_beside_fp16(quantized)
    if not has_gpu():
        report.skip("latency", "there is no GPU here")
    elif not args.build_only:
        measure_engines(builds.ready, plan.batch, report)
