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
    from trtc.isolate import isolated

    request = args.folder, args.backend, args.plugin_library, args.inputs, args.output
    say("\n".join(isolated(_run, *request, what=f"running {args.folder}")))
    return 0


def _run(
    folder: Path, backend: str | None, libraries: list[Path], inputs: Path | None, output: Path | None
) -> list[str]:
    """The lines to show. In a child process, since TensorRT or onnxruntime may crash."""
    from trtc.feeds import read_feed, write_arrays
    from trtc.runtime import load

    feed = read_feed(inputs or {})
    model = load(folder, backend, plugin_libraries=libraries)
    results = model.run(feed)
    if output:
        write_arrays(output, results)
    return [
        f"ran on {model.backend}" + (f", since {model.why_not_tensorrt}" if model.why_not_tensorrt else ""),
        *columns([(f"  {name}", str(array.dtype), str(list(array.shape))) for name, array in results.items()]),
        f"wrote {output}" if output else "give -o to save the outputs",
    ]
