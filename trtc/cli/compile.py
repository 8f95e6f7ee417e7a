"""`trtc compile`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.cli.as_json import add_json_flag, of_diagnosis, of_serving, print_json
from trtc.cli.flags import add_model_flags, add_report_flag, settings
from trtc.cli.output import progress, say, section
from trtc.cli.serving import add_serving_flags, next_command, serve, served_name, show_repository, trtexec_lines
from trtc.cli.tracing import add_trace_flags, tracing
from trtc.errors import UsageError

if TYPE_CHECKING:
    from trtc.compiled import Compiled
    from trtc.manifest import Manifest

_MAX_FIXES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_report_flag(parser)
    add_json_flag(parser)
    add_serving_flags(parser)
    add_trace_flags(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="where to write (default: MODEL.trtc, here)"
    )
    parser.add_argument(
        "--emit",
        action="extend",
        type=_emitted,
        metavar="onnx|engine|both",
        help="what to write (default: ONNX, and engines if the target's TensorRT can build here)",
    )
    parser.add_argument("--precision", default="fp32", help="fp32 (default), tf32 or fp16")
    parser.add_argument("--inputs", action="append", metavar="FEED.npz", help="real inputs to verify with")
    parser.add_argument("--no-verify", action="store_true", help="do not compare the answers with the original's")


def main(args: argparse.Namespace) -> int:
    from trtc.compiler import compile
    from trtc.folder import check_replaceable
    from trtc.manifest import as_data
    from trtc.serving.trtexec import commands
    from trtc.targets import find_target

    folder = args.output or Path(f"{Path(args.model).stem}.trtc")
    check_replaceable(folder)
    name = served_name(args, Path(args.model), folder)
    if args.emit and "engine" not in args.emit:
        obstacle: str | None = "--emit onnx was given"
    elif args.plugin and not args.emit:
        obstacle = "it has plugins, whose library `trtc build` takes as --plugin-library"
    else:
        from trtc.backend.tensorrt import why_cannot_build

        if (obstacle := why_cannot_build(find_target(args.target))) and args.emit:
            raise UsageError(f"--emit engine: {obstacle}")
    chosen = settings(args)
    chosen.update({"inputs": args.inputs, "precision": args.precision, "verify": not args.no_verify})
    with tracing(args) as trace, progress() as report:
        chosen["trace"] = trace
        result = compile(args.model, args.target, progress=report, **chosen)
        manifest = result.save(folder, engines=obstacle is None, progress=report)
        repository = serve(args, folder, name)
    if args.report:
        from trtc.report import write_report

        write_report(args.report, args.model, manifest.target, result.diagnosis, manifest)
    by_hand = commands(manifest, result.stages, folder, repository.plans if repository else ())
    following = next_command(folder, obstacle is None, repository)
    if args.json:
        written = {"folder": folder, "manifest": as_data(manifest), "no_engine": obstacle, "next": following}
        found = {"model": args.model, "target": manifest.target, **of_diagnosis(result.diagnosis), **written}
        print_json({**found, **of_serving(by_hand, repository)})
        return 0
    _summarize(args.model, result, manifest, folder, obstacle)
    show_repository(repository)
    section("next", [f"{following}   (on the device)" if obstacle else following])
    section("by hand", trtexec_lines(by_hand))
    return 0


def _emitted(text: str) -> list[str]:
    kinds = ["onnx", "engine"] if text == "both" else text.split(",")
    if not set(kinds) <= {"onnx", "engine"}:
        raise argparse.ArgumentTypeError(f'"{text}" is not onnx, engine or both')
    return kinds


def _summarize(model: str, result: Compiled, manifest: Manifest, folder: Path, obstacle: str | None) -> None:
    from trtc.cli.summary import show_diagnosis, stage_lines

    diagnosis = result.diagnosis
    before, after = (sum(counts.values()) for counts in (diagnosis.operators_before, diagnosis.operators_after))
    say(f"compiled {model} for {manifest.target}: {before} nodes -> {after}")
    show_diagnosis(diagnosis, "fixed", _MAX_FIXES_SHOWN)
    section("stages", list(stage_lines(manifest)))
    if (outcome := manifest.verification) and outcome.verified:
        section("verified", [f"{outcome.detail}; largest error {outcome.largest_error:.1g} of the peak"])
    elif outcome:
        section("warning", [f"not verified: {outcome.detail}"])
    files = [name for stage in manifest.stages for name in (stage.onnx, stage.engine) if name]
    section(
        "wrote", [f"{folder}: {', '.join(files)}, manifest.json", *([f"no engine: {obstacle}"] if obstacle else [])]
    )
