"""What the benchmarks share that compile, build and measure in steps, which may each run on another machine."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.bench.report import Report
from trtc.cli.flags import positive
from trtc.errors import UsageError, trying_to

if TYPE_CHECKING:
    from trtc.bench.contenders import Plan

_PACKAGES = (
    "trtc",
    "onnx",
    "onnxruntime",
    "nvidia-modelopt",
    "onnxslim",
    "onnxsim",
    "polygraphy",
    "tensorrt",
    "tensorrt-rtx",
)


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--target", help="default: the installed TensorRT if it can build here, and else orin")
    parser.add_argument("-o", "--output", type=Path, default=Path("trtc-bench"), metavar="FOLDER", help="for results")
    parser.add_argument("--engines", type=Path, metavar="FOLDER", help="keep all there, and reuse what it holds")
    parser.add_argument("--timing-cache", type=Path, metavar="FILE", help="timings that the builds start from")
    parser.add_argument("--jobs", type=positive, default=min(os.cpu_count() or 1, 16), help="builds side by side")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="builds not done by then are skipped")
    last = parser.add_mutually_exclusive_group()
    last.add_argument("--compile-only", action="store_true", help="do what needs no GPU, and build nothing")
    last.add_argument("--build-only", action="store_true", help="measure no engine")


def start(args: argparse.Namespace) -> Report:
    """Sets `args.target` and `args.deadline`."""
    from trtc.backend.tensorrt.api import why_cannot_build
    from trtc.targets import find_target

    if args.compile_only or args.build_only:  # or the step's work would go with the scratch folder
        args.engines = args.engines or args.output
    args.target = find_target(args.target or ("orin" if why_cannot_build("native") else "native")).name
    args.deadline = args.time_limit and time.monotonic() + args.time_limit
    return _start_report(args)


def check_can_finish(args: argparse.Namespace) -> None:
    """Before minutes of compiling."""
    from trtc.backend.tensorrt.api import why_cannot_build
    from trtc.runtime.tensorrt import has_gpu

    if args.backend == "tensorrt" and not args.compile_only:
        lacks_gpu = not (args.build_only or has_gpu())
        if obstacle := "there is no GPU here" if lacks_gpu else why_cannot_build(args.target):
            raise UsageError(f"{obstacle}; --compile-only prepares --engines, and --backend onnxruntime is a dry run")


def read_plan(args: argparse.Namespace, precision: str, batch: int) -> Plan:
    from trtc.bench.contenders import Plan

    with trying_to(f"read {args.timing_cache}"):
        timings = args.timing_cache.read_bytes() if args.timing_cache else b""
    return Plan(args.target, precision, batch, batch, times_builds=False, timing_cache=timings)


def shared_place(args: argparse.Namespace, plan: Plan, scratch: Path) -> Path:
    """Engines for other settings are kept apart, and the benchmarks share those for the same."""
    engines: Path = args.engines or scratch
    return engines.absolute() / f"trtc-{plan.target}-{plan.precision}-{plan.usual_batch}-{plan.batch}"


def _start_report(args: argparse.Namespace) -> Report:
    versions = []
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    setting = {
        "command": shlex.join(["python", "-m", "trtc.bench", *sys.argv[1:]]),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {_gpu_name()}",
        "software": ", ".join([f"Python {platform.python_version()}", *versions]),
        "target": f"{args.target}, {args.precision}",
    }
    report = Report(args.output, setting)
    with trying_to(f"write {args.output}"):
        args.output.mkdir(parents=True, exist_ok=True)
        report.save()
    return report


def _gpu_name() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip().partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "no GPU found"
