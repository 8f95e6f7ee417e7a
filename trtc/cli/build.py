"""`trtc build`."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from trtc.cli.deepstream import configure_nvinfer
from trtc.cli.flags import add_accuracy_flag, add_plugin_library_flag, add_repeatable
from trtc.cli.output import progress, say, section
from trtc.cli.serving import add_serving_flags, next_command, serve, served_name, show_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that `trtc compile` made")
    parser.add_argument("--timing-cache", type=Path, metavar="FILE", help="tactic timings (default: in the folder)")
    add_plugin_library_flag(parser)
    parser.add_argument("--parser", action="store_true", help="go through NVIDIA's ONNX parser, for comparison")
    parser.add_argument("--quick", action="store_true", help="build faster, with less tactic timing")
    parser.add_argument("--workspace", type=float, metavar="MIB", help="the limit of the workspace memory pool")
    add_repeatable(parser, "--disable", "RULE", 'do not try this tuning rule; "tuning" for all')
    parser.add_argument(
        "--inputs", action="append", metavar="PATH", help="real inputs to check on too: .npz, or images"
    )
    add_accuracy_flag(parser)
    parser.add_argument("--no-check", action="store_true", help="do not compare the engine with the original")
    parser.add_argument("--no-recover", action="store_true", help="if the build fails, stop at once")
    parser.add_argument("--no-preview", action="store_true", help="on 8.5, never use fasterDynamicShapes0805")
    add_serving_flags(parser)


def main(args: argparse.Namespace) -> int:
    from trtc.backend.tensorrt import build_folder
    from trtc.cli.engines import show_engines

    name = served_name(args, args.folder.resolve(), args.folder)
    start = time.monotonic()
    with progress() as report:
        manifest = build_folder(
            args.folder,
            parser=args.parser,
            quick=args.quick,
            preview=not args.no_preview,
            check=not args.no_check,
            recover=not args.no_recover,
            inputs=args.inputs,
            accuracy=args.accuracy,
            disable=args.disable,
            workspace=args.workspace,
            timing_cache=args.timing_cache,
            plugin_libraries=args.plugin_library,
            progress=report,
        )
    for stage in manifest.stages:
        engine = args.folder / str(stage.engine)
        say(f"built {engine} ({engine.stat().st_size / 1e6:.1f} MB)")
    show_engines(manifest)
    say(f"took {time.monotonic() - start:.1f} s")
    show_repository(repository := serve(args, args.folder, name))
    section("nvinfer", configure_nvinfer(args, args.folder))
    say(f"next: {next_command(args.folder, True, repository)}")
    return 0
