"""The user's own inputs."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from trtc.errors import UsageError, one_line, trying_to
from trtc.folder import replacing_file
from trtc.ir.dtypes import Array

Feed: TypeAlias = dict[str, Array]
FeedLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Array]


def read_feed(feed: FeedLike) -> Feed:
    """Arrays by input name, from a mapping or from an `.npz` file."""
    if isinstance(feed, Mapping):
        return {name: np.asarray(array) for name, array in feed.items()}
    try:
        with (
            trying_to(f"read {feed}"),
            Path(feed).open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            return {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{feed} is not an .npz file of arrays, as numpy.savez writes: {one_line(error)}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """An `.npz` file. `numpy.savez` takes names as keywords, so it would misread "file" and "allow_pickle"."""
    with replacing_file(path) as fresh, zipfile.ZipFile(fresh, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
