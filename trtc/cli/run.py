"""`trtc run`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.cli.flags import add_plugin_library_flag
from trtc.cli.output import columns, say
from trtc.errors import TrtcError

if TYPE_CHECKING:
    from trtc.runtime import Model
    from trtc.support.arrays import Array, Feed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that `trtc compile` made")
    parser.add_argument(
        "--inputs",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="an .npz file with an array for each input, an image, or a folder of either",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="RESULT.npz", help="where to save the outputs")
    add_plugin_library_flag(parser)
    parser.add_argument(
        "--backend",
        choices=("onnxruntime", "tensorrt"),
        help="default: tensorrt if the folder's engines can run here, else onnxruntime",
    )


def main(args: argparse.Namespace) -> int:

    from trtc.files.feeds import read_feeds
    from trtc.files.npz import check_result_file, write_arrays
    from trtc.runtime.manifest import read_manifest
    from trtc.support.worker import Worker

    # The files are handled here: the child has neither our standard output nor our pipes, and may be killed.
    manifest, output = read_manifest(args.folder), args.output
    feeds, names = read_feeds(manifest, args.inputs), [each.name for each in manifest.outputs]
    read = [*args.inputs, *feeds.files]
    if output:
        check_result_file(output, read, names)
    # A folder's results are named alike however many files it holds.
    is_many = len(feeds.files) > 1 or any(each.is_dir() for each in args.inputs)
    base = os.path.commonpath([(each if each.is_dir() else each.parent).absolute() for each in read or [Path()]])
    stream = sys.stderr if output and _is_standard_output(output) else sys.stdout
    lines: list[str] = []

    def results(worker: Worker) -> Iterator[tuple[str, Array]]:
        for path, feed in feeds.by_file() if feeds.files else [(None, {})]:
            prefix = f"{Path(os.path.relpath(path, base)).as_posix()}/" if path and is_many else ""
            try:
                job = args.folder, args.backend, tuple(args.plugin_library), feed
                ran, found = worker.call(_run, *job, what=f"running {args.folder}")
            except TrtcError as error:
                raise type(error)(f"{path}: {error}") if is_many else error from None
            if not lines:
                rows = [(f"  {prefix}{name}", str(x.dtype), str(list(x.shape))) for name, x in found.items()]
                lines.extend([ran, *columns(rows)])
            yield from ((prefix + name, x) for name, x in found.items())
        if output:
            check_result_file(output, read, names)

    with contextlib.closing(Worker()) as worker:
        write_arrays(output, results(worker)) if output else collections.deque(results(worker), 0)
    if len(feeds.files) > 1:
        lines.append(f"  and likewise for {len(feeds.files) - 1} more")
    say("\n".join([*lines, f"wrote {output}" if output else "give -o to save the outputs"]), stream)
    return 0


def _run(folder: Path, backend: str | None, libraries: tuple[Path, ...], feed: Feed) -> tuple[str, Feed]:
    """Where it ran, and the outputs. In a child process, since TensorRT or onnxruntime may crash."""
    model = _loaded(folder, backend, libraries)
    reason = f", since {model.why_not_tensorrt}" if model.why_not_tensorrt else ""
    return f"ran on {model.backend}{reason}", model.run(feed)


@functools.lru_cache(1)
def _loaded(folder: Path, backend: str | None, libraries: tuple[Path, ...]) -> Model:
    from trtc.runtime import load

    return load(folder, backend, plugin_libraries=libraries)


def _is_standard_output(path: Path) -> bool:
    try:
        return not path.is_char_device() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False
