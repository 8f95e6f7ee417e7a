"""Writing so that a folder or file appears whole or not at all."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trtc.errors import UsageError, trying_to
from trtc.files.ownership import check_folder
from trtc.runtime.manifest import TIMING_CACHE


@contextmanager
def replacing_folder(folder: Path, source: Path | None = None) -> Iterator[Path]:
    """A folder to fill, which takes the place of `folder` if the block ends well. It has only the old timing cache."""
    real = followed(folder)
    with replacing_entries(real.parent, [real], folder) as fresh:
        check_folder(folder, source)
        (fresh / real.name).mkdir()
        if (real / TIMING_CACHE).is_file():
            shutil.copyfile(real / TIMING_CACHE, fresh / real.name / TIMING_CACHE)
        yield fresh / real.name


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write, whose content `path` gets if the block ends well. A link, a pipe or a device stays one."""
    with trying_to(f"write {path}"):
        if path.is_fifo() or path.is_char_device():
            with _scratch_in(Path(tempfile.gettempdir()), path) as fresh:
                yield fresh
                with fresh.open("rb") as content, path.open("wb") as stream:
                    shutil.copyfileobj(content, stream)
            return
        real = followed(path)
        with _scratch_in(real.parent, path) as fresh:
            yield fresh
            if real.exists():
                shutil.copymode(real, fresh)
            fresh.replace(real)


@contextmanager
def replacing_entries(parent: Path, old: Sequence[Path], purpose: Path | None = None) -> Iterator[Path]:
    """An empty folder to fill. If the block ends well its entries go into `parent`, and `old` ones go: all, or none.

    The block may take minutes. If anything that is to go was saved in that time, nothing goes.
    """
    with _scratch_in(parent, purpose or parent) as scratch:
        before = _stamps(parent, [each.name for each in old])
        fresh, retired = scratch / "fresh", scratch / "retired"
        fresh.mkdir(parents=True)
        retired.mkdir()
        yield fresh
        coming = sorted(each.name for each in fresh.iterdir())
        going = [name for name in sorted({*coming, *(each.name for each in old)}) if os.path.lexists(parent / name)]

        def check() -> None:  # once they are out of the way, where nothing more can be saved into them
            if saved := [name for name, stamp in _stamps(retired, going).items() if before.get(name) != stamp]:
                raise UsageError(
                    f"{parent / saved[0]} was saved while trtc worked, so nothing was replaced; move it, and try again"
                )

        leaving = [(parent / name, retired / name) for name in going]
        _swap(leaving, check, [(fresh / name, parent / name) for name in coming])


def followed(path: Path) -> Path:
    """Where writing to `path` leads."""
    with trying_to(f"write {path}"), suppress(FileNotFoundError):
        path.stat()  # fails on a loop of links
    return path.resolve()


def are_nested(one: Path, other: Path) -> bool:
    """Whether they are the same, or either lies within the other."""
    return one in (other, *other.parents) or other in one.parents


def _stamps(parent: Path, names: Sequence[str]) -> dict[Path, tuple[int, ...]]:
    """What saving would change, for these entries and all within them. An entry that is an empty folder has none."""
    stamps: dict[Path, tuple[int, ...]] = {}
    for top in filter(os.path.lexists, (parent / name for name in names)):
        for path in sorted(top.rglob("*")) if _is_folder(top) else [top]:
            status = path.lstat()
            stamp = () if _is_folder(path) else (status.st_size, status.st_mtime_ns)
            stamps[path.relative_to(parent)] = stamp
    return stamps


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _swap(leaving: Sequence[tuple[Path, Path]], check: Callable[[], None], coming: Sequence[tuple[Path, Path]]) -> None:
    """All of the moves or none, whenever Ctrl-C comes."""
    begun = []

    def move(moves: Sequence[tuple[Path, Path]]) -> None:
        for source, destination in moves:
            begun.append((source, destination))
            source.rename(destination)

    try:
        move(leaving)
        check()
        move(coming)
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
