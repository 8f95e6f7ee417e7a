"""What `--calibrate` names, as a stream of feeds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TypeAlias

from trtc.errors import UsageError, trying_to
from trtc.files.npz import FeedLike, read_feed
from trtc.support.arrays import Feed

CalibrationLike: TypeAlias = "FeedLike | Iterable[FeedLike]"

NEEDS = "--calibrate FOLDER, with .npz files that each hold real values of every input, by name"


def calibration_feeds(given: CalibrationLike) -> tuple[Iterator[tuple[str, Feed]], int | None]:
    """Each feed with a label for errors, read only when it is reached; and their number, if that is known."""
    if isinstance(given, (str, os.PathLike)) and Path(given).is_dir():
        with trying_to(f"read {given}"):
            files = [each for each in Path(given).rglob("*") if each.suffix.lower() == ".npz"]
        if not (files := sorted(each for each in files if not each.name.startswith("."))):
            raise UsageError(f"--calibrate: {given} holds no .npz file; INT8 needs {NEEDS}")
        given = files
    elif isinstance(given, (str, os.PathLike)) and not Path(given).exists():
        raise UsageError(f"--calibrate: {given} does not exist; INT8 needs {NEEDS}")
    each_feed = [given] if isinstance(given, (str, os.PathLike, Mapping)) else given
    return (_read(*each) for each in enumerate(each_feed)), len(each_feed) if isinstance(each_feed, Sized) else None


def _read(index: int, feed: FeedLike) -> tuple[str, Feed]:
    if not isinstance(feed, (str, os.PathLike, Mapping)):
        raise UsageError(f"--calibrate: a feed maps input names to arrays, and feed {index} is a {type(feed).__name__}")
    return f"feed {index}" if isinstance(feed, Mapping) else str(feed), read_feed(feed)
