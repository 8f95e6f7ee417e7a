"""`trtc build`."""

from __future__ import annotations

import argparse
import shlex
import time
from pathlib import Path

from trtc.cli.flags import add_plugin_library_flag
from trtc.cli.output import progress, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that `trtc compile` made")
    parser.add_argument(
        "--timing-cache", type=Path, metavar="FILE", help="kernel timings to reuse and add to (default: in the folder)"
    )
    add_plugin_library_flag(parser)
    parser.add_argument("--parser", action="store_true", help="go through NVIDIA's ONNX parser, for comparison")


def main(args: argparse.Namespace) -> int:
    from trtc.backend.tensorrt import build_folder

    start = time.monotonic()
    with progress() as report:
        manifest = build_folder(
            args.folder,
            parser=args.parser,
            timing_cache=args.timing_cache,
            plugin_libraries=args.plugin_library,
            progress=report,
        )
    for engine in (args.folder / stage.engine for stage in manifest.stages):
        say(f"built {engine} ({engine.stat().st_size / 1e6:.1f} MB)")
    say(f"took {time.monotonic() - start:.1f} s")
    say(f"next: trtc run {shlex.quote(str(args.folder))} --inputs feed.npz -o result.npz")
    return 0
