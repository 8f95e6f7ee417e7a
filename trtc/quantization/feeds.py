"""What `--calibrate` names, as a stream of feeds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TypeAlias

import attrs

from trtc.errors import UsageError
from trtc.files.feeds import Feeds
from trtc.files.npz import FeedLike
from trtc.onnx_io.load import Source
from trtc.onnx_io.typed_feeds import source_feeds
from trtc.profiles.request import ShapeRequest
from trtc.support.arrays import Feed

CalibrationLike: TypeAlias = "FeedLike | Iterable[FeedLike]"

NEEDS = (
    "--calibrate FOLDER, with .npz files that each hold real values of every input, by name, or with --image, images"
)


def calibration_feeds(
    given: CalibrationLike, source: Source, shapes: ShapeRequest
) -> tuple[Iterator[tuple[str, Feed]], int | None]:
    """Each feed as it was stored, with a label for errors, read only when it is reached; and their number, if known."""

    def found(some: Sequence[FeedLike]) -> Feeds:
        for each in some:
            if not isinstance(each, (str, os.PathLike, Mapping)):
                raise UsageError(f"--calibrate: a feed maps input names to arrays, and is not a {type(each).__name__}")
            if not isinstance(each, Mapping) and not Path(each).exists():
                raise UsageError(f"--calibrate: {each} does not exist; INT8 needs {NEEDS}")
        return attrs.evolve(source_feeds(source, shapes, some, flag="--calibrate"), finish=dict)

    listed = [given] if isinstance(given, (str, os.PathLike, Mapping)) else given
    if isinstance(listed, (list, tuple)):
        whole = found(listed)
        feeds, total = whole.by_file(), len(whole.stored) + len(whole.images) or None
    else:
        feeds = (feed for each in listed for feed in found([each]).by_file())
        total = len(listed) if isinstance(listed, Sized) else None
    return ((str(path or f"feed {index}"), feed) for index, (path, feed) in enumerate(feeds)), total
