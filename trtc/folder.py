"""Writing so that a folder or file appears whole or not at all."""

from __future__ import annotations

import itertools
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trtc.errors import UsageError, trying_to
from trtc.manifest import FILE_NAME, read_manifest

TIMING_CACHE = "timing.cache"


def check_replaceable(folder: Path) -> None:
    """Refuse a destination that holds anything trtc did not write."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        stages = read_manifest(folder).stages
    except UsageError:
        raise UsageError(f"{folder} exists, and trtc did not make it; choose another place with -o") from None
    ours = {FILE_NAME, TIMING_CACHE, *(name for each in stages for name in (*each.onnx_files, each.engine))}
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise UsageError(
            f"{folder} holds {others[0]}, which trtc did not write; move it, or choose another place with -o"
        )


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `folder` if the block ends well. It has only the old timing cache."""
    check_replaceable(folder)
    folder = folder.resolve()
    with _scratch_in(folder.parent, folder) as scratch:
        fresh = scratch / "fresh"
        fresh.mkdir(parents=True)
        if (folder / TIMING_CACHE).is_file():
            shutil.copyfile(folder / TIMING_CACHE, fresh / TIMING_CACHE)
        yield fresh
        _move_all([(folder, scratch / "retired")] * folder.exists() + [(fresh, folder)])


@contextmanager
def replacing_entries(parent: Path, old: Sequence[Path]) -> Iterator[Path]:
    """An empty folder to fill. If the block ends well its entries go into `parent`, and `old` ones go: all, or none."""
    with _scratch_in(parent, parent) as scratch:
        fresh, retired = scratch / "fresh", scratch / "retired"
        fresh.mkdir(parents=True)
        retired.mkdir()
        yield fresh
        leaving = [(each, retired / each.name) for each in old]
        _move_all(leaving + [(each, parent / each.name) for each in sorted(fresh.iterdir())])


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` if the block ends well."""
    with _scratch_in(path.parent, path) as fresh:
        yield fresh
        fresh.replace(path)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """All of them or none, whenever Ctrl-C comes."""
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if os.path.lexists(destination) and not os.path.lexists(source):
                destination.rename(source)
        raise


@contextmanager
def _scratch_in(place: Path, purpose: Path) -> Iterator[Path]:
    """A free name, which is free again afterwards. Folders that were made for it go too, if they stay empty."""
    scratch = place / f".trtc-{uuid.uuid4().hex[:12]}"
    made = list(itertools.takewhile(lambda each: not os.path.lexists(each), scratch.parents))
    with trying_to(f"write {purpose}"):
        try:
            place.mkdir(parents=True, exist_ok=True)
            yield scratch
            _remove(scratch, made)
        except BaseException:
            _remove(scratch, made)  # again, if Ctrl-C came during the first
            raise


def _remove(scratch: Path, parents: Sequence[Path]) -> None:
    if os.path.lexists(scratch):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
    with suppress(OSError):
        for each in filter(os.path.lexists, parents):
            each.rmdir()
