"""Telling whether a file still holds what it held."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

_CHUNK = 1 << 20


def file_checksum(path: Path) -> str:
    """SHA-256. What is not a plain file is never opened, and gets a word in its place."""
    if path.is_symlink() or not path.is_file():
        return "folder" if path.is_dir() and not path.is_symlink() else "link"
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def json_checksum(data: object) -> str:
    """Of the content, however it is laid out."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
