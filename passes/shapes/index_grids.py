"""ScatterND and GatherND whose indices describe a slice, as exporters write `x[:, 1:3] = y`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import MAX_SIZE, Dim, Origin, Symbol
from trtc.analysis.facts import Shape
from trtc.analysis.index_values import element_at
from trtc.ir.nodes import attribute, operands
from trtc.ir.schema import COMBINED_BY
from trtc.rewrite.builder import Decline
from trtc.rewrite.materialize import plain_reshape
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit


@attrs.frozen
class _Span:
    """The positions that a grid takes along one axis of the data."""

    axis: int
    start: Dim
    count: Dim
    step: int

    @property
    def end(self) -> Dim:
        return self.start + self.count * self.step


@simplify("GatherND", example="(x: f32[5, n]) => GatherND(x, Unsqueeze(Range(0, min(n, 5), 1), [1]))")
def gather_over_grid(b: Edit, node: ir.Node) -> Results:
    """A GatherND over a regular grid of positions is a Slice."""
    data, indices = operands(node)
    if attribute(node, "batch_dims") or (spans := _spans(b, data, indices)) is None:
        return None
    return _reshaped(b, _take(b, data, spans), b.shape(node.outputs[0]))


@simplify("ScatterND", example="(x: f32[5, n], u: f32[2, n]) => ScatterND(x, [[1], [3]], u)")
def scatter_over_grid(b: Edit, node: ir.Node) -> Results:
    """A ScatterND over a regular grid of positions joins the updates to the Slices around them."""
    data, indices, updates = operands(node)
    if (spans := _spans(b, data, indices)) is None:
        return None
    counts = {span.axis: span.count for span in spans}
    updates = _reshaped(b, updates, tuple(counts.get(axis, size) for axis, size in enumerate(b.shape(data))))
    if op := COMBINED_BY.get(attribute(node, "reduction")):
        updates = b.op(op, _take(b, data, spans), updates)
    return _assign(b, data, spans, updates)


@simplify(
    "GatherND",
    "ScatterND",
    example="""(x: f32[n]) => GatherND(Transpose(NonZero(x)),
        Concat(*[Unsqueeze(Mul(Range(0, Size(NonZero(x)), 1), k), [1]) for k in [1, 0]], axis=1))""",
)
def one_element_a_row(b: Edit, node: ir.Node) -> Results:
    """`x[arange(n), columns]` needs no arange, which would hide that selected rows are independent."""
    data, indices, *updates = operands(node)
    shape = b.shape(data)
    if len(shape) != 2 or b.shape(indices) != (shape[0], 2) or attribute(node, "batch_dims"):
        return None
    row = Symbol("@0").dim
    if dims.origin_of(shape[:1]) != Origin.DATA or element_at(b.program.analysis, indices, (row, 0)) != row:
        return None
    columns = b.Slice(indices, [1], [2], [1])
    if node.op_type == "GatherND":
        return b.Squeeze(b.GatherElements(data, columns, axis=1), [1])
    return b.ScatterElements(data, columns, b.Unsqueeze(updates[0], [1]), axis=1, **node.attributes)


def _spans(b: Edit, data: ir.Value, indices: ir.Value) -> list[_Span] | None:
    """The axes that `indices` take only a part of. None unless they list a box of `data` row by row."""
    *grid, depth = b.shape(indices)
    sizes = b.shape(data)
    if not isinstance(depth, int) or depth > len(sizes):
        return None
    position = [0 if size == 1 else Symbol(f"@{axis}").dim for axis, size in enumerate(grid)]
    unused = [(at, size) for at, size in zip(position, grid) if size != 1]
    counters = dims.symbols(*position)
    spans = []
    for axis in range(depth):
        index = element_at(b.program.analysis, indices, (*position, axis))
        if index is None:
            return None
        span = _Span(axis, index, 1, 1)
        if dims.symbols(index) & counters:
            at, count = unused.pop(0) if unused else (0, 0)
            start = dims.substitute(index, dict.fromkeys(counters, 0))
            step = dims.exact_quotient(index - start, at) if at else None
            if not isinstance(step, int) or step < 1:
                return None
            span = _Span(axis, start, count, step)
        if dims.at_most(span.end, span.step - 1) and not dims.at_most(0, span.start):
            span = attrs.evolve(span, start=span.start + sizes[axis])
        elif not dims.at_most(0, span.start):
            return None
        if (span.start, span.count, span.step) != (0, sizes[axis], 1):
            spans.append(span)
    if any(dims.origin_of([span.start, span.count]) > Origin.SHAPE for span in spans):
        raise Decline("the slice's bounds depend on more than the inputs' shapes")
    return None if unused else spans


def _reshaped(b: Edit, value: ir.Value, shape: Shape) -> ir.Value:
    """By Squeeze and Unsqueeze where Reshape would need a computed shape."""
    before = b.shape(value)
    same_sizes = [size for size in before if size != 1] == [size for size in shape if size != 1]
    if before == shape or not same_sizes or plain_reshape(before, shape) is not None:
        return b.reshape(value, shape)
    for op, sizes in (("Squeeze", before), ("Unsqueeze", shape)):
        if axes := [axis for axis, size in enumerate(sizes) if size == 1]:
            value = b.op(op, value, axes)
    return value


def _take(b: Edit, data: ir.Value, spans: Sequence[_Span]) -> ir.Value:
    if not spans:
        return data
    columns = zip(*((span.start, span.end, span.axis, span.step) for span in spans))
    return b.Slice(data, *map(list, columns))


def _assign(b: Edit, data: ir.Value, spans: Sequence[_Span], updates: ir.Value) -> ir.Value:
    if not spans:
        return updates
    span, axis = spans[0], spans[0].axis
    middle = _assign(b, _take(b, data, [span]), spans[1:], updates)
    size = b.shape(data)[axis]
    if span.step == 1:
        head = [b.Slice(data, [0], [span.start], [axis])] if span.start != 0 else []
        tail = [b.Slice(data, [span.end], [MAX_SIZE], [axis])] if span.end != size else []
        return b.Concat(*head, middle, *tail, axis=axis)
    # Interleave by picking each position from the data or, after its end, from the updates.
    own = b.Range(0, size, 1)
    offset = b.Sub(own, span.start)
    nth = b.Div(offset, span.step)
    inside = b.And(b.Greater(offset, -1), b.Less(nth, span.count))
    is_written = b.And(inside, b.Equal(b.Mul(nth, span.step), offset))
    return b.Gather(b.Concat(data, middle, axis=axis), b.Where(is_written, b.Add(nth, size), own), axis=axis)
