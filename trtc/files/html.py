"""Writing one self-contained HTML page."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from trtc.errors import UsageError
from trtc.files.atomic import are_nested, followed, replacing_file
from trtc.files.ownership import check_file

_DOCTYPE = "<!doctype html>"
# How every report begins, as far as its verdict.
_START = re.compile(
    rf'{_DOCTYPE}\s+<html lang="en"><head>(<meta [^<]*)+<title>(?P<title>[^<]*)</title><style>[^<]*</style></head>'
    r'<body><h1>(?P=title)</h1><p class="verdict (good|bad|unsure)">'
)
_LONGEST_START = 1 << 16


class Html(str):
    """Markup. Any other text is escaped on its way into the page."""


def check_destination(path: Path, replaced: Iterable[Path] = ()) -> None:
    """Refuse to write over anything but an earlier report, or in a folder that the compilation replaces."""
    for folder in replaced:
        if are_nested(followed(path), followed(folder)):
            raise UsageError(f"--report: keep {path} apart from {folder}, which is replaced as a whole")
    check_file(path, "--report", "a page", _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.match(file.read(_LONGEST_START).decode(errors="replace")) is not None


def write_page(path: Path, title: str, verdict: tuple[str, str], body: Sequence[Html]) -> None:
    """`verdict` is "good", "bad" or "unsure", and a sentence."""
    check_destination(path)
    style = Html((pkgutil.get_data(__package__, "report.css") or b"").decode())
    meta = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    head = tag("head", meta, tag("title", title), tag("style", style))
    lead = tag("p", verdict[1], class_=f"verdict {verdict[0]}")
    page = tag("html", head, tag("body", tag("h1", title), lead, *body), lang="en")
    with replacing_file(path) as fresh:
        fresh.write_text(f"{_DOCTYPE}\n{page}\n", encoding="utf-8", errors="backslashreplace")


def tag(name: str, *children: object, **attributes: object) -> Html:
    spelled = "".join(f' {key.rstrip("_")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, Html) else escape(str(each)) for each in children)
    return Html(f"<{name}{spelled}>{inner}</{name}>")


def section(heading: str, content: Html | None) -> list[Html]:
    return [tag("h2", heading), content] if content else []


def details(summary: str, lines: Iterable[str]) -> Html:
    return tag("details", tag("summary", summary), *(tag("div", each) for each in lines))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html | None:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("table", tag("tr", *(tag("th", each) for each in headings)), *lines) if lines else None
