"""`python -m trtc.bench [MODEL...]`: compile time, time to an engine and latency, each beside its peers."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from trtc.bench.models import MODELS, Unavailable, fetch
from trtc.bench.report import Report
from trtc.bench.steps import add_step_arguments, read_plan, shared_place, start
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError, suggest

if TYPE_CHECKING:
    from trtc.bench.workloads import Workload

_SECTIONS = ("compile", "scaling", "build", "latency")
_FOR_COMPILING = ("piper", "kokoro", "minilm")
_FOR_ENGINES = ("resnet-50", "dinov2-small", "minilm", "detr-resnet-50", "whisper-tiny-encoder", "ppocr-rec")
_SHARE_FOR_BUILDS = 0.85  # of the time limit, when engines are to be timed afterwards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"an ONNX file; a folder with model.onnx files at any depth; or one of {', '.join(MODELS)}"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=about)
    parser.add_argument("--section", action="append", choices=_SECTIONS, help="may be repeated (default: all)")
    parser.add_argument("--repeats", type=positive, default=1, help="runs of each compile, of which the best counts")
    add_step_arguments(parser)
    engines = parser.add_argument_group("engines")
    engines.add_argument("--precision", default="fp16", choices=("fp32", "tf32", "fp16"), help="of both sides")
    engines.add_argument("--large-batch", type=positive, default=16, metavar="SIZE")
    engines.add_argument("--usual-batch", type=positive, metavar="SIZE", help="to tune for (default: the large one)")
    engines.add_argument(
        "--without", action="append", default=[], metavar="RULE,...", help="also time an engine with these disabled"
    )
    engines.add_argument("--pack", type=Path, metavar="FILE", help="measure nothing: bundle the models for --packed")
    engines.add_argument("--packed", type=Path, metavar="FILE", help="take the models from a bundle")


def main(args: argparse.Namespace) -> int:
    from trtc.backend.tensorrt.api import why_cannot_build
    from trtc.pipeline.default import default_pipeline
    from trtc.runtime.tensorrt import has_gpu

    if args.packed and (args.models or args.pack):
        raise UsageError("--packed brings its own models, so it goes with neither MODEL nor --pack")
    args.usual_batch = args.usual_batch or args.large_batch
    if args.usual_batch > args.large_batch:
        raise UsageError("--usual-batch cannot be more than --large-batch")
    default_pipeline(disable=[name for each in args.without for name in each.split(",")])  # checks the names
    is_step = args.compile_only or args.build_only
    sections = () if args.pack else args.section or (() if is_step else _SECTIONS[2:] if args.packed else _SECTIONS)
    report = start(args)
    own = find_models(args.models, report)

    def models(usual: Sequence[str]) -> Mapping[str, Path]:
        return own if args.models or args.packed else find_models(usual, report)

    from trtc.bench.compile_time import measure_compile_time, measure_scaling

    if "compile" in sections:
        measure_compile_time(models(_FOR_COMPILING), args.target, args.repeats, report)
    if "scaling" in sections:
        measure_scaling(args.target, args.repeats, report)
    args.builds, args.times = "build" in sections, "latency" in sections and not is_step
    if (args.builds or args.times or args.build_only) and not args.compile_only:
        if obstacle := why_cannot_build(args.target):
            report.skip("engines", obstacle)
            args.builds = args.times = is_step = False
        elif args.times and not has_gpu():
            report.skip("latency", "there is no GPU here")
            args.times = False
    if args.builds or args.times or args.pack or is_step:
        with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
            _engines(args, models(_FOR_ENGINES), Path(scratch), report)
    say(str(report))
    say(f"wrote {args.pack}" if args.pack else f"wrote {args.output}: results.json, chart.svg")
    return 0


def _engines(args: argparse.Namespace, models: Mapping[str, Path], scratch: Path, report: Report) -> None:
    from trtc.bench.bundle import pack, unpack
    from trtc.bench.contenders import Builds
    from trtc.bench.latency import measure_latency

    began, limit = time.monotonic(), args.time_limit
    folder = scratch / "workloads"
    workloads = unpack(args.packed, folder) if args.packed else list(written_workloads(models, folder, report))
    if args.pack:
        pack(workloads, args.pack)
        return
    plan = read_plan(args, args.precision, args.large_batch)
    plan = attrs.evolve(plan, usual_batch=args.usual_batch, ablations=args.without, times_builds=args.builds)
    share = _SHARE_FOR_BUILDS if args.times else 1
    builds = Builds(plan, shared_place(args, plan, scratch), args.jobs, limit and began + limit * share, report)
    (builds.compile if args.compile_only else builds.run)(workloads)
    if args.times:
        measure_latency(builds.ready, args.large_batch, limit and began + limit, report)


def written_workloads(models: Mapping[str, Path], folder: Path, report: Report) -> Iterator[Workload]:
    from trtc.bench.workloads import write_workload

    for name, model in models.items():
        try:
            yield write_workload(model, folder / name)
        except TrtcError as error:
            report.skip(name, error)


def find_models(wanted: Sequence[str], report: Report) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for each in wanted:
        if (path := Path(each)).exists():
            for file in sorted(path.rglob("model.onnx")) if path.is_dir() else [path]:
                name = (file.absolute().parent.name if file.name == "model.onnx" else "") or file.stem
                found[f"{name}-{len(found)}" if name in found else name] = file
        elif each not in MODELS:
            raise UsageError(f'"{each}" is not a file, a folder or the name of a model' + suggest(each, MODELS))
        else:
            try:
                found[each] = fetch(each)
            except Unavailable as error:
                report.skip(each, error)
    if wanted and not found and not report.notes:
        raise UsageError(f"there is no model.onnx in {', '.join(wanted)}")
    return found
