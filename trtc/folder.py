"""Writing so that a folder or file appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trtc.errors import UsageError, one_line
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
    ours = {
        FILE_NAME,
        TIMING_CACHE,
        *(name for each in stages for name in (each.onnx, f"{each.onnx}.data", each.engine)),
    }
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise UsageError(
            f"{folder} holds {others[0]}, which trtc did not write; move it, or choose another place with -o"
        )


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` if the block ends well."""
    check_replaceable(folder)
    folder = folder.resolve()
    with _scratch_beside(folder) as fresh, _scratch_beside(folder) as old:
        fresh.mkdir()
        yield fresh
        try:
            if folder.exists():
                folder.rename(old)
            fresh.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


@contextmanager
def replacing_entries(parent: Path, old: Sequence[Path]) -> Iterator[Path]:
    """An empty folder to fill. If the block ends well its entries go into `parent`, and `old` ones go: all, or none."""
    is_new = not parent.exists()
    with _scratch_beside(parent if is_new else parent / "*") as scratch:
        fresh, retired = scratch / "fresh", scratch / "retired"
        fresh.mkdir(parents=True)
        retired.mkdir()
        yield fresh
        moves = [(each, retired / each.name) for each in old]
        moves += [(fresh, parent)] if is_new else [(each, parent / each.name) for each in sorted(fresh.iterdir())]
        with ExitStack() as undo:
            for source, destination in moves:
                source.rename(destination)
                undo.callback(destination.rename, source)
            undo.pop_all()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` if the block ends well."""
    with _scratch_beside(path) as fresh:
        yield fresh
        fresh.replace(path)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".trtc-{uuid.uuid4().hex[:12]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
    except OSError as error:
        raise UsageError(f"cannot write {path}: {(error.strerror or one_line(error)).lower()}") from None
    finally:
        if os.path.lexists(scratch):
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
