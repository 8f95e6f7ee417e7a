"""Fixed-size accumulators for a Loop that reads a growing tensor. Once unread, that tensor becomes a scan output."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.ops.control import runs_every_trip
from trtc.ir.dtypes import F32, FLOATS, INT32_MAX
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.subgraphs import Copier, Loop, make_loop
from trtc.lowering.tensor_ops import slice_operands
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@attrs.frozen
class _Accumulator:
    """The loop-carried state from which one consumer of a growing tensor can be computed."""

    initial: Sequence[ir.Value]
    update: Callable[[Builder, Sequence[ir.Value], Sequence[ir.Value]], Sequence[ir.Value]]  # with what is appended
    read: Callable[[Builder, Sequence[ir.Value]], ir.Value]


@legalize("Loop", example="(x: f32[n]) => Loop(n, true, x, body={i, go, s => go, Concat(s, ReduceSum(s), axis=0)})")
def summarize_appended(b: Edit, node: ir.Node) -> Results:
    """Carry only the last elements, or the running sum, mean, maximum or minimum, of a growing tensor."""
    loop = Loop.of(node)
    if b.fact(loop.trips).ints is not None and runs_every_trip(node):
        return None  # unrolling is faster
    for initial, append in loop.appends("Concat", "SequenceInsert"):
        value, *parts = operands(append)
        accumulate = _of_tensor if append.op_type == "Concat" else _of_sequence
        for reader, position in (*value.uses(), *append.outputs[0].uses()):
            is_consumer = position == 0 and reader.graph is loop.body and not reader.domain
            if is_consumer and value not in parts and (accumulator := accumulate(b, initial, append, reader)):
                return _carrying(b, loop, append, reader, accumulator)
    return None


def _carrying(b: Builder, loop: Loop, append: ir.Node, reader: ir.Node, accumulator: _Accumulator) -> list[ir.Value]:
    count = len(loop.initial)

    def step(inner: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        copier = Copier(inner, dict(zip(loop.body.inputs, [iteration, loop.running(inner), *carried])))
        before: Sequence[ir.Value] = carried[count:]
        after = before
        for each in loop.body:
            if each is append:
                after = accumulator.update(inner, before, [copier[part] for part in operands(append)[1:]])
            if each is reader:
                state = after if each.inputs[0] in append.outputs else before
                copier.copies[each.outputs[0]] = accumulator.read(inner, state)
            else:
                copier.node(each)
        results = [copier[value] for value in loop.body.outputs]
        return [*results[: 1 + count], *after, *results[1 + count :]]

    results = make_loop(b, loop.trips, loop.condition, [*loop.initial, *accumulator.initial], step)
    return results[:count] + results[count + len(accumulator.initial) :]


def _of_sequence(b: Builder, initial: ir.Value, append: ir.Node, reader: ir.Node) -> _Accumulator | None:
    if reader.op_type != "SequenceAt" or b.fact(reader.inputs[1]).ints != (-1,) or operand(append, 2):
        return None
    return _Accumulator([b.SequenceAt(initial, -1)], lambda _, __, parts: parts, lambda _, last: last[0])


def _of_tensor(b: Builder, initial: ir.Value, append: ir.Node, reader: ir.Node) -> _Accumulator | None:
    shape = b.shape(initial)
    axis = attribute(append, "axis") % len(shape)
    if any(value.const_value is None for value in operands(reader)[1:]):
        return None
    if reader.op_type in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"):
        axes = b.ints(reader.inputs[1]) if operand(reader, 1) else range(len(shape))
        if attribute(reader, "noop_with_empty_axes") or axis not in (each % len(shape) for each in axes):
            return None
        if reader.op_type == "ReduceMean":
            return _mean(b, initial, axis, reader) if b.fact(initial).dtype in FLOATS else None
        needed = int(reader.op_type != "ReduceSum")
    elif not (needed := _last_elements_read(b, reader, axis)):
        return None
    if not dims.at_most(needed, shape[axis]):
        raise Decline(f"the growing tensor may start with fewer than {needed} elements")

    def reduced(b: Builder, x: ir.Value) -> ir.Value:
        if reader.op_type.startswith("Reduce"):
            return b.op(reader.op_type, x, [axis])
        return b.Gather(x, range(-needed, 0), axis=axis)

    return _Accumulator(
        [reduced(b, initial)],
        lambda inner, kept, parts: [reduced(inner, inner.Concat(*kept, *parts, axis=axis))],
        lambda inner, kept: inner.copy(reader, [*kept, *reader.inputs[1:]])[0],
    )


def _mean(b: Builder, initial: ir.Value, axis: int, reader: ir.Node) -> _Accumulator:
    dtype = b.fact(initial).dtype
    wide = F32 if dtype.bitwidth < 32 else dtype

    def totals(b: Builder, x: ir.Value) -> list[ir.Value]:
        return [b.ReduceSum(b.cast(x, wide), [axis]), b.Cast(b.Gather(b.Shape(x), axis), to=wide)]

    def update(inner: Builder, kept: Sequence[ir.Value], parts: Sequence[ir.Value]) -> list[ir.Value]:
        return [inner.Add(*pair) for pair in zip(kept, totals(inner, inner.Concat(*parts, axis=axis)))]

    def read(inner: Builder, kept: Sequence[ir.Value]) -> ir.Value:
        mean = inner.Div(kept[0], inner.Max(kept[1], inner.constant(1, wide)))
        return inner.cast(inner.copy(reader, [mean, *reader.inputs[1:]])[0], dtype)

    return _Accumulator(totals(b, initial), update, read)


def _last_elements_read(b: Builder, reader: ir.Node, axis: int) -> int:
    """How far from the end of `axis` a Gather or Slice reaches; 0 if it reads anything else."""
    if reader.op_type == "Gather" and attribute(reader, "axis") % len(b.shape(reader.inputs[0])) == axis:
        indices = b.array(reader.inputs[1])
        return -int(indices.min(initial=0)) if (indices < 0).all() else 0
    if reader.op_type != "Slice":
        return 0
    for start, end, along, step in zip(*slice_operands(b, reader)):
        if along == axis and step == 1 and isinstance(start, int) and isinstance(end, int):
            return max(-start, 0) if end < 0 or end >= INT32_MAX else 0
    return 0
