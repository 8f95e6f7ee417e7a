"""Telling the models of a repository that trtc wrote, and that nobody has changed since, from all others."""

from __future__ import annotations

import json
import re
from pathlib import Path

import attrs

from trtc.errors import UsageError, trying_to
from trtc.files.ownership import check_same_model, check_unchanged
from trtc.runtime.manifest import SourceFile, as_data
from trtc.support.checksums import file_checksum

_RECORD = ".trtc.json"
_BYTECODE = re.compile(r"1/__pycache__(/model\.[^/]*\.pyc)?")  # which a running server leaves
_WAY_OUT = "move it, or choose another name with --model-name"


@attrs.frozen
class _Record:
    owner: str  # the served model that the folder is a part of
    files: dict[str, str]  # their checksums
    source: SourceFile | None = None


def sign(model: Path, owner: str, source: SourceFile | None) -> None:
    """Record what the folder of a Triton model holds."""
    record = _Record(owner, {name: file_checksum(model / name) for name in _contents(model)}, source)
    (model / _RECORD).write_text(json.dumps(as_data(record), indent=2), encoding="utf-8")


def check_default_name(model: Path, source: SourceFile | None) -> None:
    """Refuse a name that the user did not choose, if another model is served under it."""
    if record := _record(model, model.name):
        check_same_model(model, record.source, source, "--model-name")


def replaceable(repository: Path, owner: str, names: list[str]) -> list[Path]:
    """The folders that are replaced by new ones called `names`: those, and any other stage that `owner` had."""
    if not repository.exists():
        return []
    with trying_to(f"read {repository}"):
        entries = sorted(repository.iterdir())
        stages = [each for each in entries if each.name.startswith(f"{owner}_stage") and _record(each, owner)]
        folders = [each for each in entries if each.name in names or each in stages]
        for folder in folders:
            if (record := _record(folder, owner)) is None:
                raise UsageError(f'{folder} exists, and trtc did not write it for "{owner}"; {_WAY_OUT}')
            for name in _contents(folder):
                check_unchanged(folder, name, record.files, _WAY_OUT)
    return folders


def _record(folder: Path, owner: str) -> _Record | None:
    try:
        data = json.loads((folder / _RECORD).read_bytes())
        record = _Record(data["owner"], dict(data["files"]), SourceFile(**data["source"]) if "source" in data else None)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if record.owner == owner and not folder.is_symlink() else None


def _contents(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return sorted(name for name in names if name != _RECORD and not _BYTECODE.fullmatch(name))
