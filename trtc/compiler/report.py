"""The page about a compilation."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trtc.compiler.describe_precision import describe_accuracy
from trtc.files.html import Html, details, section, table, tag, write_page
from trtc.pipeline.blockers import Blocker, describe_fix, grouped, name_nodes
from trtc.pipeline.diagnosis import Diagnosis
from trtc.runtime.manifest import Accuracy, Int8, Manifest

_MAX_LISTED = 6  # tensors on one arrow of the diagram
_LINE, _BOX_WIDTH, _BOX_HEIGHT, _MARGIN = 18, 220, 48, 14


def write_report(path: Path, model: str, target: str, diagnosis: Diagnosis, manifest: Manifest | None = None) -> None:
    """With no manifest, the page is about a model that was only checked."""
    body = section("Blockers that remain", _blockers(diagnosis.remaining, "Rules tried, and help"))
    body += section("Blockers and their fixes", _blockers(diagnosis.fixed, "Fixed by"))
    body += section("Assumed", table(["Precondition"], [[each] for each in diagnosis.preconditions]))
    if manifest and manifest.accuracy:
        body += section(manifest.precision, _precision(manifest.accuracy))
        body += section("Each layer's sensitivity to INT8", _int8_layers(manifest.accuracy.int8))
    if manifest:
        body += section("Stages", _diagram(manifest))
        body += section("Profile", _profile(manifest))
    body += section("Operators", _operators(diagnosis))
    if manifest:
        counts = sorted(manifest.rules.items(), key=lambda each: -each[1])
        body += section("Rewrites", table(["Rule", "Times"], counts))
    write_page(path, f"{model} on {target}", _verdict(diagnosis, manifest), body)


def _precision(accuracy: Accuracy) -> Html:
    outputs = [(name, snr, accuracy.budget_db[name]) for name, snr in accuracy.snr_db.items()]
    kept = [(reason, len(names), details(names[0], names[1:])) for reason, names in accuracy.float32.items()]
    tables = table(["Output", "SNR, dB", "Budget"], outputs), table(["Kept in float32 because", "Nodes", "Which"], kept)
    return tag("div", *(tag("p", line) for line in describe_accuracy(accuracy)), *filter(None, tables))


def _int8_layers(int8: Int8 | None) -> Html | None:
    rows = [
        (x.name, f"{x.multiply_adds:.1%}", "" if x.snr_db is None else x.snr_db, x.range or "", x.reason or "")
        for x in (int8.layers if int8 else ())
    ]
    return table(["Layer", "Multiply-adds", "SNR with only it in INT8, dB", "Range", "Not in INT8 because"], rows)


def _verdict(diagnosis: Diagnosis, manifest: Manifest | None) -> tuple[str, str]:
    outcome = manifest.verification if manifest else None
    if diagnosis.remaining:
        return "bad", f"Cannot be compiled: {len(diagnosis.remaining)} of its nodes cannot run."
    if outcome is None:
        return "unsure", "Checked, and not compiled: every blocker has a fix."
    if outcome.verified:
        return "good", f"Verified: it {outcome.detail}."
    return "unsure", f"Compiled, and not verified: {outcome.detail}."


def _blockers(blockers: Sequence[Blocker], last_heading: str) -> Html | None:
    def outcome(group: Sequence[Blocker]) -> Html:
        notes = [describe_fix(group)] if group[0].fixed_by else (*group[0].misses, group[0].help)
        return tag("div", *(tag("div", note) for note in notes if note))

    rows = [(name_nodes(group), group[0].release, group[0].reason, outcome(group)) for group in grouped(blockers)]
    return table(["Nodes", "Release", "Why", last_heading], rows)


def _profile(manifest: Manifest) -> Html | None:
    rows = [
        (stage.name, each.name, each.dtype, span.min, span.opt, span.max)
        for stage in manifest.stages
        for each in stage.inputs
        for span in [each.values or each]
    ]
    return table(["Stage", "Input", "Type", "Min", "Opt", "Max"], rows)


def _operators(diagnosis: Diagnosis) -> Html | None:
    before, after = diagnosis.operators_before, diagnosis.operators_after
    longest = max([1, *before.values(), *after.values()])

    def row(op: str) -> list[object]:
        counts = {"before": before.get(op, 0), "after": after.get(op, 0)}
        bars = (tag("div", class_=f"bar {when}", style=f"width:{100 * n / longest:.1f}%") for when, n in counts.items())
        return [op, *counts.values(), tag("div", *bars, class_="bars")]

    total = [tag("b", each) for each in ("All", sum(before.values()), sum(after.values()), "")]
    return table(["Operator", "Before", "After", ""], [total, *map(row, {**before, **after})])


def _diagram(manifest: Manifest) -> Html:
    """The stages from top to bottom, each arrow labelled with the tensors that the next one takes."""
    shapes: list[Html] = []
    middle, top = _BOX_WIDTH // 2 + 1, 1

    def arrow(labels: list[str]) -> None:
        nonlocal top
        if len(labels) > _MAX_LISTED:
            labels[_MAX_LISTED - 1 :] = [f"and {len(labels) - _MAX_LISTED + 1} more"]
        end = top + 2 * _MARGIN + _LINE * max(len(labels), 1)
        shapes.append(tag("path", d=f"M{middle} {top}V{end}m-5 -8l5 8l5 -8", class_="arrow"))
        shapes.extend(
            tag("text", text, x=middle + _MARGIN, y=top + 2 * _MARGIN + _LINE * i) for i, text in enumerate(labels)
        )
        top = end

    for stage in manifest.stages:
        arrow([f"{each.name}: {each.dtype}, up to {(each.values or each).max}" for each in stage.inputs])
        shapes.append(tag("rect", x=1, y=top, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6))
        shapes.append(tag("text", stage.name, x=middle, y=top + _BOX_HEIGHT // 2 + 5, class_="stage"))
        top += _BOX_HEIGHT
    arrow([f"{each.name}: {each.dtype} [{', '.join(map(str, each.shape or ()))}]" for each in manifest.outputs])
    return tag("svg", *shapes, width="100%", height=top + 2, role="img")
