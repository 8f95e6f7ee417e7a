"""What trtc may replace: what it wrote itself, and nobody has changed since."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from trtc.errors import UsageError, trying_to
from trtc.runtime.manifest import FILE_NAME, TIMING_CACHE, SourceFile, manifest_checksum, read_manifest
from trtc.support.checksums import file_checksum

_WAY_OUT = "move it, or choose another place with -o"


def check_folder(folder: Path, source: Path | None = None) -> None:
    """Refuse a place for a compiled folder that holds anything of the user's, such as the `source` being compiled."""
    with trying_to(f"read {folder}"):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        try:
            read_manifest(folder)
        except UsageError:
            raise UsageError(f"{folder} exists, and trtc did not make it; choose another place with -o") from None
        if source and source.exists() and any(map(folder.samefile, source.resolve().parents)):
            raise UsageError(f"{folder} holds the model that is being compiled; choose another place with -o")
        check_entries(folder, sorted(path.name for path in folder.iterdir()), _WAY_OUT)


def check_entries(folder: Path, names: Iterable[str], way_out: str) -> None:
    """Refuse to replace these entries of a compiled folder, unless trtc left them as they are."""
    manifest = read_manifest(folder)
    sums = manifest.checksums
    for name in names:
        path = folder / name
        is_plain = path.is_file() and not path.is_symlink()
        if is_plain and (name == TIMING_CACHE or (sums is None and name in {FILE_NAME, *manifest.own_files()})):
            continue  # the cache grows with each build, and an older folder has only names to go by
        found = manifest_checksum(json.loads(path.read_bytes())) if is_plain and name == FILE_NAME else None
        check_unchanged(folder, name, sums or {}, way_out, found)


def check_unchanged(
    folder: Path, name: str, checksums: Mapping[str, str], way_out: str, found: str | None = None
) -> None:
    """Refuse a file that `checksums` lack or contradict. `found` is its checksum, if that is not of its bytes."""
    if name not in checksums:
        raise UsageError(f"{folder / name} is not trtc's; {way_out}")
    if checksums[name] != (found or file_checksum(folder / name)):
        raise UsageError(f"{folder / name} has been changed since trtc wrote it; {way_out}")


def check_same_model(place: Path, held: SourceFile | None, coming: SourceFile | None, flag: str) -> None:
    """Refuse to give one model's place to another that merely has the same file name."""
    if held and not held.is_same_model(coming):
        raise UsageError(
            f"{place} holds another model, compiled from {held.path}\n"
            f"  help: choose another name with {flag}, or give that one with {flag} to replace it"
        )


def check_file(path: Path, flag: str, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to write over a file that is not of this `kind`. An empty file, a pipe or a device has nothing to lose."""
    with trying_to(f"read {path}"):
        if not path.exists() or path.is_fifo() or path.is_char_device():
            return
        if not path.is_file() or (path.stat().st_size and not is_ours(path)):
            raise UsageError(f"{flag}: {path} exists, and is not {kind} that trtc wrote; choose another name")
