"""Which outputs feed which inputs of the next call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import onnx_ir as ir

from trtc.analysis import dims
from trtc.errors import UsageError, suggest
from trtc.ir.flow import Worklist, downstream, reads
from trtc.ir.nodes import attribute, op_of, subgraphs
from trtc.ir.traits import LAYOUT, RECURRENT
from trtc.rewrite.program import Program
from trtc.runtime.manifest import StatePair

StateLike: TypeAlias = bool | str | Iterable[str] | Mapping[str, str] | None

# The operators that take state, from the operand to the result that continues it.
_SLOTS = {
    **{op: {5: 1, 6: 2} for op in RECURRENT},
    "Attention": {4: 1, 5: 2},
    "com.microsoft.Attention": {4: 1},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
}
_HOW = "name them with --state INPUT=OUTPUT, where one * on each side stands for the same text"


def find_pairs(program: Program, given: StateLike) -> list[StatePair]:
    inputs, outputs = ({x.name or "": x for x in side} for side in (program.graph.inputs, program.graph.outputs))
    entries = [] if isinstance(given, bool) or given is None else [given] if isinstance(given, str) else given
    sides: list[tuple[str, str]] = (
        list(entries.items()) if isinstance(entries, Mapping) else [_split(each) for each in entries if each]
    )
    names = [pair for x, y in sides for pair in _matching(x, y, inputs, outputs)] if sides else _found(program)
    if not names:
        raise UsageError(f"--state: the graph does not show which outputs feed the next call\n  help: {_HOW}")
    for side in zip(*names):
        if twice := next((name for name in side if side.count(name) > 1), None):
            raise UsageError(f'--state: "{twice}" is in more than one pair\n  help: {_HOW}')
    for source, result in names:
        if not _can_feed(program, inputs[source], outputs[result]):
            raise UsageError(
                f'--state: "{result}" is {program.fact(outputs[result])}, '
                f'so it cannot feed "{source}", which is {program.fact(inputs[source])}'
            )
    return [StatePair(x, y, _growing_axis(program, inputs[x], outputs[y])) for x, y in names]


def _split(entry: str) -> tuple[str, str]:
    source, equals, result = (part.strip() for part in entry.partition("="))
    if not (source and equals and result):
        raise UsageError(f'--state: cannot read "{entry}"; write INPUT=OUTPUT')
    return source, result


def _matching(source: str, result: str, inputs: Iterable[str], outputs: Iterable[str]) -> list[tuple[str, str]]:
    head, star, tail = source.partition("*") if source not in inputs else (source, "", "")
    fits = [x for x in inputs if x == source or (star and x.startswith(head) and x[len(head) :].endswith(tail))]
    if not fits:
        raise UsageError(f'--state: the model has no input "{source}"' + suggest(source, inputs))
    pairs = [(x, result.replace("*", x[len(head) : len(x) - len(tail)], 1) if star else result) for x in fits]
    if missing := next((name for _, name in pairs if name not in outputs), None):
        raise UsageError(f'--state: the model has no output "{missing}"' + suggest(missing, outputs))
    return pairs


def _found(program: Program) -> list[tuple[str, str]]:
    """An input whose elements are only moved on their way to an output, and meet new ones there.

    A path through arithmetic says less, as a denoiser has one too. It counts only if the shapes leave no choice.
    """
    inputs, outputs = program.graph.inputs, program.graph.outputs
    pairs = [
        (source, value)
        for source in inputs
        for value, is_updated in _carriers(program, source)
        if is_updated and value in outputs and _looks_alike(program, source, value)
    ]
    if not pairs:
        reached = {x: downstream([program.graph], lambda node, x=x: x in reads(node)) for x in inputs}  # type: ignore[misc]
        pairs = [(x, y) for x in inputs for y in outputs if y in reached[x] and _looks_alike(program, x, y)]
        pairs = pairs if len(pairs) < min(len(inputs), len(outputs)) else []
    return [(x.name or "", y.name or "") for x, y in pairs]


def _carriers(program: Program, source: ir.Value) -> Iterator[tuple[ir.Value, bool]]:
    for value, is_updated in (pending := Worklist([(source, False)])):
        yield value, is_updated
        pending.extend((each, is_updated or updates) for each, updates in _continuations(program, value))


def _looks_alike(program: Program, source: ir.Value, result: ir.Value) -> bool:
    """The samples that join a window are not its state, although they could have its shape."""
    sizes = zip(program.fact(source).shape or (), program.fact(result).shape or ())
    return _can_feed(program, source, result) and not any(isinstance(new, int) and new != old for old, new in sizes)


def _continuations(program: Program, value: ir.Value) -> Iterator[tuple[ir.Value, bool]]:
    """What carries the value on, and whether new elements join it there."""
    owner = program.analysis.owners.get(value.graph) if isinstance(value.graph, ir.Graph) else None
    if owner is not None and owner.op_type == "If":
        for branch in subgraphs(owner):
            yield from ((result, False) for result, each in zip(owner.outputs, branch.outputs) if each is value)
    for node, position in value.uses():
        if (slot := _SLOTS.get(op_of(node), {}).get(position)) is not None:
            yield from ((each, True) for each in node.outputs[slot : slot + 1])
        elif node.op_type == "Concat":
            yield node.outputs[0], len(set(node.inputs)) > 1
        elif node.op_type in LAYOUT | {"Cast"} and position == 0:
            yield from ((each, False) for each in node.outputs)


def _can_feed(program: Program, source: ir.Value, result: ir.Value) -> bool:
    taken, given = program.fact(source), program.fact(result)
    if taken.dtype != given.dtype or taken.shape is None or given.rank not in (None, taken.rank):
        return False
    sizes = zip(taken.shape, given.shape or ())
    return not any(isinstance(old, int) and dims.equal(old, new) is False for old, new in sizes)


def _growing_axis(program: Program, source: ir.Value, result: ir.Value) -> int | None:
    before, after = program.fact(source).shape or (), program.fact(result).shape
    joined = {attribute(x, "axis") % len(before) for x in source.consumers() if x.op_type == "Concat"}
    for axis, old in enumerate(before):
        new = after[axis] if after else None
        if new is None or not dims.follows_inputs(new):  # as after an If
            if axis in joined and dims.as_symbol(old):
                return axis
        elif dims.as_symbol(old) in (used := dims.symbols(new)) and dims.substitute(new, dict.fromkeys(used, 1)) != 1:
            return axis
    return None
