"""What becomes of each standard operator on each target, read from the target tables and the shipped rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from trtc.ir.schema import schema_of, standard_ops
from trtc.pipeline.default import default_pipeline
from trtc.targets import DEVICES, Target
from trtc.targets.limits import LIMITS
from trtc.targets.limits.predicates import always
from trtc.targets.operators import has_operator

# One device for each oldest release, which is what decides.
_COLUMNS = ("nano", "orin", "orin-jp6", "thor", "orin-jp7", "rtx")
# No pattern has these as its root: lifting, a pass or the rewrite of their consumers removes them.
_REMOVED_OTHERWISE = frozenset(
    {"Constant", "Scatter", "Upsample"}
    | {"NonMaxSuppression", "NonZero", "Unique"}
    | {"Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence"}
)


def operator_table() -> str:
    """In Markdown. Operators that fare alike share a row."""
    rewritten = _REMOVED_OTHERWISE | {op for pattern in default_pipeline().patterns for op in pattern.roots}
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for op in standard_ops():
        rows[tuple(_fate(op, DEVICES[name], rewritten) for name in _COLUMNS)].append(op)
    lines = [("Operators", *_COLUMNS), ("---",) * (1 + len(_COLUMNS))]
    lines += [(", ".join(ops), *fates) for fates, ops in sorted(rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fate(op: str, target: Target, rewritten: Container[str]) -> str:
    tests = [each.test for each in LIMITS if op in each.ops.split() and any(map(each.releases, target.releases))]
    is_native = all(has_operator(release, op) for release in target.releases) and schema_of(op, target.opset)
    if is_native and always not in tests:
        return "limited" if tests else "kept"
    schema = schema_of(op)
    return "rewritten" if op in rewritten or (schema and schema.has_body) else "unsupported"
