"""`trtc compile`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.cli.as_json import add_json_flag, of_diagnosis, of_serving, print_json
from trtc.cli.deepstream import configure_nvinfer
from trtc.cli.flags import add_accuracy_flag, add_model_flags, add_repeatable, settings
from trtc.cli.output import progress, section
from trtc.cli.reporting import add_report_flag, check_report, report_on
from trtc.cli.serving import add_serving_flags, next_command, serve, served_name, show_commands, show_repository
from trtc.cli.tracing import add_trace_flags, tracing
from trtc.errors import UsageError
from trtc.support.progress import Progress

if TYPE_CHECKING:
    from trtc.compiler.compiled import Compiled
    from trtc.rewrite.trace import Trace
    from trtc.runtime.manifest import SourceFile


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
    parser.add_argument("--standalone", action="store_true", help="add trtc.pyz, which builds and runs on Python 3.8")
    parser.add_argument("--precision", default="fp32", help="fp32 (default), tf32, fp16 or int8")
    parser.add_argument("--calibrate", metavar="FOLDER", help="for int8: real inputs, as .npz files or images")
    parser.add_argument("--inputs", action="append", metavar="PATH", help="real inputs to verify with: .npz, or images")
    fp16 = parser.add_argument_group("fp16 and int8", "A NODE is an operator or a node's name, and may have wildcards.")
    add_accuracy_flag(fp16)
    add_repeatable(fp16, "--fp32-nodes", "NODE", "keep these nodes in float32")
    add_repeatable(fp16, "--fp16-nodes", "NODE", "run these nodes in fp16")
    parser.add_argument("--no-verify", action="store_true", help="do not compare the outputs with the original's")
    parser.add_argument(
        "--require",
        metavar="LEVEL",
        help="fail unless verification reaches this level: partial, with_allowance, piecewise or end_to_end",
    )


def main(args: argparse.Namespace) -> int:
    from trtc.cli.summary import show_compiled
    from trtc.files.ownership import check_folder
    from trtc.serving.trtexec import commands

    folder = args.output or Path(f"{Path(args.model).stem}.trtc")
    check_folder(folder, Path(args.model))
    name = served_name(args, Path(args.model), folder)
    check_report(args, [folder, args.triton / name] if name else [folder])
    no_engine, keeps_onnx = _why_no_engine(args), "onnx" in (args.emit or ["onnx"])

    with tracing(args) as trace, progress() as report:
        result = _compile(args, trace, report)
        _check_default_names(args, folder, name, result.manifest.source)
        manifest = result.save(
            folder, engines=no_engine is None, progress=report, onnx=keeps_onnx, standalone=args.standalone
        )
        repository, nvinfer = serve(args, folder, name, result.stages), configure_nvinfer(args, folder, result.stages)
    report_on(args, result.diagnosis, manifest)

    by_hand = commands(manifest, result.stages, folder, repository.plans if repository else ()) if keeps_onnx else []
    following = next_command(folder, no_engine is None, repository)
    if args.json:
        from trtc.runtime.manifest import as_data

        written = {"folder": folder, "manifest": as_data(manifest), "no_engine": no_engine, "next": following}
        found = {"model": args.model, "target": manifest.target, **of_diagnosis(result.diagnosis), **written}
        print_json({**found, **of_serving(by_hand, repository)})
        return 0
    show_compiled(args.model, result.diagnosis, manifest)
    files = [name for stage in manifest.stages for name in (stage.onnx, stage.engine) if name]
    files += filter(None, [manifest.standalone])
    section("wrote", [f"{folder}: {', '.join(files)}, manifest.json"])
    if no_engine:
        section("", [f"no engine: {no_engine}"])
    show_repository(repository)
    section("nvinfer", nvinfer)
    section("next", [f"{following}   (on the device)" if no_engine else following])
    show_commands(by_hand, folder, repository)
    return 0


def _check_default_names(args: argparse.Namespace, folder: Path, name: str | None, source: SourceFile | None) -> None:
    """Most exports are called model.onnx, so a name that the user did not choose may be another model's."""
    from trtc.files.ownership import check_same_model
    from trtc.runtime.manifest import FILE_NAME, read_manifest

    if args.output is None and (folder / FILE_NAME).exists():
        check_same_model(folder, read_manifest(folder).source, source, "-o")
    if name and args.model_name is None:
        from trtc.serving.ownership import check_default_name

        check_default_name(args.triton / name, source)


def _why_no_engine(args: argparse.Namespace) -> str | None:
    if args.emit and "engine" not in args.emit:
        return "--emit onnx was given"
    if args.plugin and not args.emit:
        return "it has plugins, whose library `trtc build` takes as --plugin-library"
    from trtc.backend.tensorrt import why_cannot_build
    from trtc.targets import find_target

    if (obstacle := why_cannot_build(find_target(args.target))) and args.emit:
        raise UsageError(f"--emit engine: {obstacle}")
    return obstacle


def _compile(args: argparse.Namespace, trace: Trace | None, report: Progress) -> Compiled:
    from trtc.compiler.compile import compile
    from trtc.pipeline.diagnosis import IllegalModel

    chosen = settings(args)
    chosen.update({"inputs": args.inputs, "precision": args.precision, "verify": not args.no_verify, "trace": trace})
    chosen.update({"accuracy": args.accuracy, "fp16_nodes": args.fp16_nodes, "fp32_nodes": args.fp32_nodes})
    chosen.update({"require": args.require, "calibrate": args.calibrate})
    if args.image and args.deepstream:
        chosen["image"] = [*args.image, "deepstream"]
    try:
        return compile(args.model, args.target, progress=report, **chosen)
    except IllegalModel as error:
        report_on(args, error.diagnosis)
        raise


def _emitted(text: str) -> list[str]:
    kinds = ["onnx", "engine"] if text == "both" else text.split(",")
    if not set(kinds) <= {"onnx", "engine"}:
        raise argparse.ArgumentTypeError(f'"{text}" is not onnx, engine or both')
    return kinds
