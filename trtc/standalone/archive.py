"""Packing `trtc.pyz`, and reading what it knows of its folder's ONNX."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from trtc.errors import UsageError, one_line
from trtc.runtime.manifest import STANDALONE
from trtc.standalone import HAS_COMPILER

# By package. Each of these imports on Python 3.8, with numpy and nothing else.
_CARRIED = {
    ".": "errors",
    "accuracy": "budget deviation rows samples",
    "backend": "",
    "backend/tensorrt": "api builder constraints layers",
    "backend/tensorrt/building": "build_folder check device engines session stored",
    "cli": "as_json build deepstream engines flags interrupts output profile reporting run serving standalone",
    "files": "*",
    "onnx_io": "typed_feeds",
    "profiling": "measure results",
    "quantization": "budget",
    "runtime": "**/*",
    "serving": "batch_limit deepstream nvinfer ownership pbtxt ports python_backend repository route sequences triton",
    "standalone": "*",
    "support": "arrays checksums compare onnx_types progress signals worker",
}
_DATA = ("files/report.css",)
# The only lines that differ from the source. attrs no longer runs on 3.8, and a program's own is left alone.
_CHANGES = {
    r"^( *)import attrs\b": r"\1from trtc.standalone import records as attrs",
    r"^HAS_COMPILER = True\b": "HAS_COMPILER = False",
}
_MAIN = "from trtc.cli.standalone import run\n\nrun()\n"
_FACTS = "facts.json"
_PACKAGE = Path(__file__).parents[1]


@attrs.frozen
class Facts:
    """What the compiler would read from the folder's ONNX."""

    dtypes: list[list[int]]  # that enter each stage, by ONNX's numbers
    in_int8: list[list[str]]  # the nodes of each stage that must get no precision
    largest_batch: int  # in which a server may join requests
    why_unbatched: str | None

    @classmethod
    def read(cls, folder: Path) -> Facts:
        try:
            with zipfile.ZipFile(folder / STANDALONE) as archive:
                return cls(**json.loads(archive.read(_FACTS)))
        except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"cannot read {folder / STANDALONE} ({one_line(error)}); compile the model with --standalone"
            ) from None


def write_archive(path: Path, facts: Facts | None = None) -> None:
    """The same source gives the same bytes."""
    entries = {"__main__.py": _MAIN, **dict(_sources())}
    if facts:
        entries[_FACTS] = json.dumps(attrs.asdict(facts))
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in sorted(entries.items()):
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)


def _sources() -> Iterator[tuple[str, str]]:
    if not HAS_COMPILER:
        with zipfile.ZipFile(_PACKAGE.parent) as own:
            yield from ((name, own.read(name).decode()) for name in own.namelist() if name != _FACTS)
        return
    modules = [f"{package}/{name}.py" for package, names in _CARRIED.items() for name in ("__init__", *names.split())]
    for path in (path for pattern in (*modules, *_DATA) for path in _PACKAGE.glob(pattern)):
        text = path.read_text(encoding="utf-8")
        for line, changed in _CHANGES.items():
            text = re.sub(line, changed, text, flags=re.MULTILINE)
        yield f"trtc/{path.relative_to(_PACKAGE).as_posix()}", text
