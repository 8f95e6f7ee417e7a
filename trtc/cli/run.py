"""`trtc run`."""

from __future__ import annotations

import argparse
from pathlib import Path

from trtc.cli.flags import add_plugin_library_flag
from trtc.cli.output import columns, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that `trtc compile` made")
    parser.add_argument("--inputs", type=Path, metavar="FEED.npz", help="an array for each input, by name")
    parser.add_argument("-o", "--output", type=Path, metavar="RESULT.npz", help="where to save the outputs")
    add_plugin_library_flag(parser)
    parser.add_argument(
        "--backend",
        choices=("onnxruntime", "tensorrt"),
        help="default: tensorrt if the folder's engines can run here, else onnxruntime",
    )


def main(args: argparse.Namespace) -> int:
    from trtc.runtime import load
    from trtc.verify.feeds import read_feed, write_arrays

    feed = read_feed(args.inputs or {})
    model = load(args.folder, args.backend, plugin_libraries=args.plugin_library)
    results = model.run(feed)
    if args.output:
        write_arrays(args.output, results)
    say(f"ran on {model.backend}" + (f", since {model.why_not_tensorrt}" if model.why_not_tensorrt else ""))
    for line in columns([(name, str(array.dtype), str(list(array.shape))) for name, array in results.items()]):
        say(f"  {line}")
    say(f"wrote {args.output}" if args.output else "give -o to save the outputs")
    return 0
