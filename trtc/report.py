"""One self-contained HTML page about a compilation."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from trtc.blockers import Blocker, grouped, name_nodes
from trtc.diagnosis import Diagnosis
from trtc.errors import UsageError
from trtc.folder import followed, replacing_file
from trtc.manifest import Manifest
from trtc.ownership import check_file

_DOCTYPE = "<!doctype html>"
# How every report begins, as far as its verdict.
_START = re.compile(
    rf'{_DOCTYPE}\s+<html lang="en"><head>(<meta [^<]*)+<title>(?P<title>[^<]*)</title><style>[^<]*</style></head>'
    r'<body><h1>(?P=title)</h1><p class="verdict (good|bad|unsure)">'
)
_LONGEST_START = 1 << 16
_MAX_LISTED = 6  # tensors on one arrow of the diagram
_LINE, _BOX_WIDTH, _BOX_HEIGHT, _MARGIN = 18, 220, 48, 14


class _Html(str):
    """Markup. Any other text is escaped on its way into the page."""


def check_destination(path: Path, replaced: Iterable[Path] = ()) -> None:
    """Refuse to write over anything but an earlier report, or in a folder that the compilation replaces."""
    for folder in replaced:
        if followed(path).is_relative_to(followed(folder)) or followed(folder).is_relative_to(followed(path)):
            raise UsageError(f"--report: keep {path} apart from {folder}, which is replaced as a whole")
    check_file(path, "--report", "a page", _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.match(file.read(_LONGEST_START).decode(errors="replace")) is not None


def write_report(path: Path, model: str, target: str, diagnosis: Diagnosis, manifest: Manifest | None = None) -> None:
    """With no manifest, the page is about a model that was only checked."""
    check_destination(path)
    with replacing_file(path) as fresh:
        fresh.write_text(_render(model, target, diagnosis, manifest), encoding="utf-8", errors="backslashreplace")


def _render(model: str, target: str, diagnosis: Diagnosis, manifest: Manifest | None) -> str:
    title = f"{model} on {target}"
    body = [_tag("h1", title), _verdict(diagnosis, manifest)]
    body += _section("Blockers that remain", _blockers(diagnosis.remaining, "Rules tried, and help"))
    body += _section("Blockers and their fixes", _blockers(diagnosis.fixed, "Fixed by"))
    body += _section("Assumed", _table(["Precondition"], [[each] for each in diagnosis.preconditions]))
    if manifest:
        body += _section("Stages", _diagram(manifest))
        body += _section("Profile", _profile(manifest))
    body += _section("Operators", _operators(diagnosis))
    if manifest:
        counts = sorted(manifest.rules.items(), key=lambda each: -each[1])
        body += _section("Rewrites", _table(["Rule", "Times"], counts))
    style = _Html(Path(__file__).with_name("report.css").read_text(encoding="utf-8"))
    head = _Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    page = _tag("html", _tag("head", head, _tag("title", title), _tag("style", style)), _tag("body", *body), lang="en")
    return f"{_DOCTYPE}\n{page}\n"


def _tag(name: str, *children: object, **attributes: object) -> _Html:
    spelled = "".join(f' {key.rstrip("_")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, _Html) else escape(str(each)) for each in children)
    return _Html(f"<{name}{spelled}>{inner}</{name}>")


def _section(heading: str, content: _Html | None) -> list[_Html]:
    return [_tag("h2", heading), content] if content else []


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> _Html | None:
    lines = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("table", _tag("tr", *(_tag("th", each) for each in headings)), *lines) if lines else None


def _verdict(diagnosis: Diagnosis, manifest: Manifest | None) -> _Html:
    outcome = manifest.verification if manifest else None
    if diagnosis.remaining:
        return _tag(
            "p", f"Cannot be compiled: {len(diagnosis.remaining)} of its nodes cannot run.", class_="verdict bad"
        )
    if outcome is None:
        return _tag("p", "Checked, and not compiled: every blocker has a fix.", class_="verdict unsure")
    if outcome.verified:
        return _tag("p", f"Verified: it {outcome.detail}.", class_="verdict good")
    return _tag("p", f"Compiled, and not verified: {outcome.detail}.", class_="verdict unsure")


def _blockers(blockers: Sequence[Blocker], last_heading: str) -> _Html | None:
    def outcome(each: Blocker) -> _Html:
        notes = filter(None, (*each.misses, each.help))
        return _tag("code", each.fixed_by) if each.fixed_by else _tag("div", *(_tag("div", note) for note in notes))

    rows = [(name_nodes(group), group[0].release, group[0].reason, outcome(group[0])) for group in grouped(blockers)]
    return _table(["Nodes", "Release", "Why", last_heading], rows)


def _profile(manifest: Manifest) -> _Html | None:
    rows = [
        (stage.name, each.name, each.dtype, span.min, span.opt, span.max)
        for stage in manifest.stages
        for each in stage.inputs
        for span in [each.values or each]
    ]
    return _table(["Stage", "Input", "Type", "Smallest", "Tuned for", "Largest"], rows)


def _operators(diagnosis: Diagnosis) -> _Html | None:
    before, after = diagnosis.operators_before, diagnosis.operators_after
    longest = max([1, *before.values(), *after.values()])

    def row(op: str) -> list[object]:
        counts = {"before": before.get(op, 0), "after": after.get(op, 0)}
        bars = (
            _tag("div", class_=f"bar {when}", style=f"width:{100 * n / longest:.1f}%") for when, n in counts.items()
        )
        return [op, *counts.values(), _tag("div", *bars, class_="bars")]

    total = [_tag("b", each) for each in ("All", sum(before.values()), sum(after.values()), "")]
    return _table(["Operator", "Before", "After", ""], [total, *map(row, {**before, **after})])


def _diagram(manifest: Manifest) -> _Html:
    """The stages from top to bottom, each arrow labelled with the tensors that the next one takes."""
    shapes: list[_Html] = []
    middle, top = _BOX_WIDTH // 2 + 1, 1

    def arrow(labels: list[str]) -> None:
        nonlocal top
        if len(labels) > _MAX_LISTED:
            labels[_MAX_LISTED - 1 :] = [f"and {len(labels) - _MAX_LISTED + 1} more"]
        end = top + 2 * _MARGIN + _LINE * max(len(labels), 1)
        shapes.append(_tag("path", d=f"M{middle} {top}V{end}m-5 -8l5 8l5 -8", class_="arrow"))
        shapes.extend(
            _tag("text", text, x=middle + _MARGIN, y=top + 2 * _MARGIN + _LINE * i) for i, text in enumerate(labels)
        )
        top = end

    for stage in manifest.stages:
        arrow([f"{each.name}: {each.dtype}, up to {(each.values or each).max}" for each in stage.inputs])
        shapes.append(_tag("rect", x=1, y=top, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6))
        shapes.append(_tag("text", stage.name, x=middle, y=top + _BOX_HEIGHT // 2 + 5, class_="stage"))
        top += _BOX_HEIGHT
    arrow([f"{each.name}: {each.dtype} [{', '.join(map(str, each.shape or ()))}]" for each in manifest.outputs])
    return _tag("svg", *shapes, width="100%", height=top + 2, role="img")
