"""Telling the models of a repository that trtc wrote, and that nobody has changed since, from all others."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from trtc.errors import UsageError, trying_to

_RECORD = ".trtc.json"
_CHUNK = 1 << 20


def sign(model: Path, owner: str) -> None:
    """Record what the folder of a Triton model holds, and which served model it is a part of."""
    (model / _RECORD).write_text(json.dumps({"owner": owner, "files": _contents(model)}, indent=2), encoding="utf-8")


def replaceable(repository: Path, owner: str, names: list[str]) -> list[Path]:
    """The folders that give way to new ones called `names`: those, and any other stage that `owner` had."""
    if not repository.exists():
        return []
    with trying_to(f"read {repository}"):
        folders = sorted(each for each in repository.iterdir() if each.name in names or _is_stage(each, owner))
        for folder in folders:
            _check(folder, owner)
    return folders


def _is_stage(folder: Path, owner: str) -> bool:
    return folder.name.startswith(f"{owner}_stage") and _record(folder, owner) is not None


def _check(folder: Path, owner: str) -> None:
    way_out = "move it, or choose another name with --model-name"
    if (written := _record(folder, owner)) is None:
        raise UsageError(f'{folder} exists, and trtc did not write it for "{owner}"; {way_out}')
    for name, digest in _contents(folder).items():
        if written.get(name) != digest:
            what = "has been changed since trtc wrote it" if name in written else "is not trtc's"
            raise UsageError(f"{folder / name} {what}; {way_out}")


def _record(folder: Path, owner: str) -> dict[str, str] | None:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return dict(record["files"]) if record["owner"] == owner and not folder.is_symlink() else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _contents(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path != folder / _RECORD)
    return {path.relative_to(folder).as_posix(): _digest(path) for path in paths}


def _digest(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return "folder" if path.is_dir() and not path.is_symlink() else "link"
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
