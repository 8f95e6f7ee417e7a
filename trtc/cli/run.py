"""`trtc run`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.cli.flags import add_plugin_library_flag
from trtc.cli.output import columns, say

if TYPE_CHECKING:
    from trtc.support.arrays import Feed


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
    from trtc.files.npz import check_result_file, read_feed, write_arrays
    from trtc.runtime.manifest import read_manifest
    from trtc.support.worker import isolated

    # The files are handled here: the child has neither our standard output nor our pipes, and may be killed.
    feed, output = read_feed(args.inputs or {}), args.output
    names = [each.name for each in read_manifest(args.folder).outputs]
    if output:
        check_result_file(output, args.inputs, names)
    ran, results = isolated(_run, args.folder, args.backend, args.plugin_library, feed, what=f"running {args.folder}")
    stream = sys.stderr if output and _is_standard_output(output) else sys.stdout
    if output:
        check_result_file(output, args.inputs, names)
        write_arrays(output, results)
    shapes = columns([(f"  {name}", str(array.dtype), str(list(array.shape))) for name, array in results.items()])
    say("\n".join([ran, *shapes, f"wrote {output}" if output else "give -o to save the outputs"]), stream)
    return 0


def _run(folder: Path, backend: str | None, libraries: list[Path], feed: Feed) -> tuple[str, Feed]:
    """Where it ran, and the outputs. In a child process, since TensorRT or onnxruntime may crash."""
    from trtc.runtime import load

    model = load(folder, backend, plugin_libraries=libraries)
    reason = f", since {model.why_not_tensorrt}" if model.why_not_tensorrt else ""
    return f"ran on {model.backend}{reason}", model.run(feed)


def _is_standard_output(path: Path) -> bool:
    try:
        return not path.is_char_device() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False
