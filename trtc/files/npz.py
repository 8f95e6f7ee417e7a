"""The user's own inputs."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Mapping, Union

import numpy as np

from trtc.errors import UsageError, listed, one_line, trying_to
from trtc.files.atomic import replacing_file
from trtc.files.ownership import check_file
from trtc.support.arrays import Array, Feed

FeedLike = Union[str, "os.PathLike[str]", Mapping[str, Array]]

_RESULT_MARK = b"written by trtc run"


def read_feed(feed: FeedLike) -> Feed:
    """Arrays by input name, from a mapping or from an `.npz` file."""
    if isinstance(feed, Mapping):
        return {name: np.asarray(array) for name, array in feed.items()}
    try:
        with trying_to(f"read {feed}"), Path(feed).open("rb") as file:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{feed} is not an .npz file of arrays, as numpy.savez writes: {one_line(error)}") from None


def check_result_file(path: Path, feeds: Iterable[Path], outputs: Collection[str]) -> None:
    """Refuse to write over anything but an earlier result. An unmarked one is known by holding just these `outputs`."""

    def is_result(path: Path) -> bool:
        if any(feed.exists() and path.samefile(feed) for feed in feeds):
            raise UsageError(f"-o: {path} is also the file of inputs; choose another name")
        try:
            with zipfile.ZipFile(path) as archive:
                return archive.comment == _RESULT_MARK or {*archive.namelist()} == {f"{name}.npy" for name in outputs}
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return False

    check_file(path, "-o", "a result", is_result)


def write_arrays(path: Path, arrays: Mapping[str, Array] | Iterable[tuple[str, Array]]) -> None:
    """An `.npz` file. `numpy.savez` takes names as keywords, so it would misread "file" and "allow_pickle"."""
    with replacing_file(path) as fresh, zipfile.ZipFile(fresh, "w") as archive:
        archive.comment = _RESULT_MARK
        for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def describe_feed(feed: Feed, most: int = 6) -> str:
    """A decoder has dozens of inputs."""
    shown = [f"{name} {'x'.join(map(str, array.shape)) or 'scalar'}" for name, array in feed.items()]
    return listed(shown, most)
