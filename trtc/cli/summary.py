"""What `compile` and `check` say about a model. `check` lists everything; `compile` keeps to one screen."""

from __future__ import annotations

import bisect
import itertools
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from trtc.cli.engines import show_engines
from trtc.cli.output import columns, say, section
from trtc.compiler.describe_precision import describe_accuracy, describe_quantization
from trtc.pipeline.blockers import Blocker, describe_fix, grouped, name_nodes
from trtc.pipeline.diagnosis import Diagnosis
from trtc.runtime.manifest import Manifest, Trim, Verification
from trtc.stages.manifest_entries import Dimension

_MAX_ROWS, _WIDTH = 7, 110  # of a section, beside its label on a terminal of 120 columns
_MAX_NAMES = 3  # in a list within a line


def show_diagnosis(diagnosis: Diagnosis) -> None:
    fixes = (_fix(name_nodes(group, most=1), group) for group in grouped(diagnosis.fixed))
    section("fixable", [*_opset(diagnosis), *fixes])
    section("profile", _profile(diagnosis.dimensions))
    section("memory", [diagnosis.memory.describe()] if diagnosis.memory else [])
    section("assumes", diagnosis.preconditions)


def show_compiled(model: str, diagnosis: Diagnosis, manifest: Manifest) -> None:
    before, after = (sum(counts.values()) for counts in (diagnosis.operators_before, diagnosis.operators_after))
    say(f"compiled {model} for {manifest.target}: {before} nodes -> {after}")
    section("fixed", _shortened([*_opset(diagnosis), *_fixes(diagnosis.fixed)]))
    section("profile", _shortened(_profile(diagnosis.dimensions)))
    section("memory", [diagnosis.memory.describe(manifest.precision)] if diagnosis.memory else [])
    section("assumes", _packed(diagnosis.preconditions))
    section("image", manifest.image.describe() if manifest.image else [])
    section(
        "dropped", [f'the input "{name}", which no output needs' for name in manifest.unused_inputs or ()][:_MAX_ROWS]
    )
    section("stages", _stages(manifest))
    if manifest.state:
        from trtc.state.describe import describe_state

        section("state", describe_state(manifest))
    if manifest.verification:
        _show_verification(manifest.verification)
    section("quantized", describe_quantization(manifest, before, after))
    if manifest.accuracy:
        section(manifest.precision, describe_accuracy(manifest.accuracy))
    show_engines(manifest)


def _show_verification(outcome: Verification) -> None:
    if outcome.verified:
        section(
            "verified", [f"{outcome.detail}; largest error {outcome.largest_error:.1g}, relative to the largest output"]
        )
        section("level", [outcome.level or ""])
    else:
        section("warning", [f"not verified: {outcome.detail}"])
    section("gaps", _shortened(outcome.gaps or (), "the manifest"))


def _opset(diagnosis: Diagnosis) -> Iterator[str]:
    original, readable = diagnosis.opsets
    if original > readable:
        yield f"opset {original}: the target's ONNX parser is reliable up to opset {readable} -> converted"


def _fixes(fixed: Sequence[Blocker]) -> Iterator[str]:
    """One for each reason and step, the costly ones first. What went in passing joins the first of its reason."""
    groups: dict[tuple[str, str | None], list[Blocker]] = defaultdict(list)
    for each in sorted(fixed, key=lambda each: each.step is None):
        first_step = next((step for reason, step in groups if reason == each.reason), None)
        groups[each.reason, each.step or first_step].append(each)
    for group in sorted(groups.values(), key=lambda group: not any(each.cost.remarks() for each in group)):
        counts = Counter(each.op for each in group).most_common()
        yield _fix(_few(f"{count} {op}" for op, count in counts), group)


def _fix(nodes: str, group: Sequence[Blocker]) -> str:
    return f"{nodes}: {group[0].reason}\n  -> {describe_fix(group)}"


def _stages(manifest: Manifest) -> Iterator[str]:
    for stage in manifest.stages:
        if stage.sizes:
            sizes = _few(f'"{each.name}"' for each in stage.sizes)
            yield f"{stage.name} computes {sizes} from data, which later stages take as a shape"
        padded: dict[Trim, list[str]] = defaultdict(list)
        for tensor in stage.outputs:
            if tensor.trim:
                padded[tensor.trim].append(f'"{tensor.name}"')
        for trim, names in padded.items():
            subject = f"{_few(names)} {'are' if len(names) > 1 else 'is'}"
            yield f'{subject} padded along axis {trim.axis}; the runtime keeps the first "{trim.count}"'


def _few(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join([*listed[:_MAX_NAMES], "..."] if len(listed) > _MAX_NAMES else listed)


def _packed(entries: Iterable[str]) -> list[str]:
    """Short ones share a line."""
    lines: list[str] = []
    for entry in entries:
        if lines and len(lines[-1]) + len(entry) <= _WIDTH // 2:
            entry = f"{lines.pop()}; {entry}"
        lines.append(entry)
    return lines


def _shortened(entries: Sequence[str], where: str = "`trtc check`") -> Sequence[str]:
    rows = [sum(math.ceil(len(line) / _WIDTH) for line in entry.splitlines()) for entry in entries]
    if len(entries) == 1 or sum(rows) <= _MAX_ROWS:
        return entries
    shown = max(bisect.bisect_left(list(itertools.accumulate(rows)), _MAX_ROWS), 1)
    return [*entries[:shown], f"and {len(entries) - shown} more: {where} lists them all"]


def _profile(dimensions: Sequence[Dimension]) -> list[str]:
    return columns(
        [
            (
                " = ".join((each.name, *each.linked)),
                " | ".join(f"{span.min} to {span.max}, tuned for {span.opt}" for span in (each.range, *each.further))
                + (f" ({each.gaps})" if each.gaps else ""),
                f"change with {_dim_flag(each)}" if each.is_default else "",
            )
            for each in dimensions
        ]
    )


def _dim_flag(dimension: Dimension) -> str:
    setting = shlex.quote(f"{dimension.name}={dimension.range}")
    return f"--dim={setting}" if dimension.name.startswith("-") else f"--dim {setting}"
