"""Lowering cross-row operators on padded tensors, whose valid rows come first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import FLOATS, I64
from trtc.ir.nodes import attribute, describe, operand, operands
from trtc.lowering.tensor_ops import slice_operands, sliced
from trtc.passes.data_dependent.dense_rows import Rows, with_spare_row
from trtc.passes.data_dependent.padded_rows import PaddedRows
from trtc.rewrite.builder import Decline
from trtc.support.registry import ByOperator

Handler: TypeAlias = Callable[[PaddedRows, ir.Node], Sequence[Rows | ir.Value]]


# Masking works alike wherever the valid rows lie, so other operators are lowered as for the dense form.
ACROSS_ROWS: ByOperator[Handler] = ByOperator()
_across = ACROSS_ROWS.register


def _axis(padded: PaddedRows, node: ir.Node) -> int:
    return int(attribute(node, "axis", 0) % len(padded.b.shape(node.inputs[0])))


def _along(padded: PaddedRows, value: ir.Value, axis: int) -> ir.Value:
    """A value that is padded along `axis`, or not at all."""
    counted = [each for each, size in enumerate(padded.b.shape(value)) if padded.selection.counts(size)]
    if counted not in ([], [axis]):
        raise Decline("the operand is padded on another axis")
    return padded.form(value, axis).value if counted else padded.current(value)


def _result(padded: PaddedRows, value: ir.Value, full: ir.Value, axis: int) -> Rows | ir.Value:
    """`full` as the padded form of `value`, or as its replacement if no count sets its shape."""
    is_counted = padded.selection.counts(*padded.b.shape(value))
    return Rows(full, axis, padded.dense_shape(value, axis)[1]) if is_counted else full


def _from_front(padded: PaddedRows, indices: ir.Value, length: Dim) -> ir.Value:
    b, full = padded.b, padded.b.cast(padded.whole(indices), I64)
    if (bounds := b.fact(indices).bounds) and bounds[0] >= 0:
        return full
    return b.Where(b.Less(full, 0), b.Add(full, b.reshape(padded.count(length), [])), full)


@_across("Gather", "GatherND")
def _gather(padded: PaddedRows, node: ir.Node) -> list[Rows | ir.Value]:
    b, (data, indices), axis = padded.b, operands(node), _axis(padded, node)
    table, rows = _along(padded, data, axis), padded.forms.get(indices)
    if node.op_type == "GatherND" and (b.shape(indices)[-1] != 1 or attribute(node, "batch_dims")):
        raise Decline(f"{describe(node)} indexes several axes")
    positions = _from_front(padded, indices, b.shape(data)[axis])
    if rows:
        positions = padded.masked(Rows(positions, rows.axis, rows.width), 0)
        length = b.shape(table)[axis]
        if not dims.at_most(1, length) and not dims.at_most(padded.length(rows.width), length):
            table = with_spare_row(b, table, axis)
    elif b.fact(indices).shape_depends_on_data:
        raise Decline("the indices have no padded form")
    picked = b.Gather(table, b.Squeeze(positions, [-1]) if node.op_type == "GatherND" else positions, axis=axis)
    return [Rows(picked, axis + rows.axis, rows.width) if rows else picked]


@_across("ScatterElements")
def _scatter_elements(padded: PaddedRows, node: ir.Node) -> list[Rows | ir.Value]:
    """Padding is written to a spare row, which is then cut off."""
    b, (data, indices, updates), axis = padded.b, operands(node), _axis(padded, node)
    target, rows = _along(padded, data, axis), padded.form(indices, axis)
    if (values := padded.spread(updates, axis, rows.width)).width != rows.width:
        raise Decline(f"{describe(node)} has more or fewer updates than indices")
    positions = Rows(_from_front(padded, indices, b.shape(data)[axis]), axis, rows.width)
    length = b.shape(target)[axis]
    (written,) = b.copy(node, [with_spare_row(b, target, axis), padded.masked(positions, length), values.value])
    return [_result(padded, data, sliced(b, written, axis, 0, length), axis)]


@_across("Slice")
def _slice(padded: PaddedRows, node: ir.Node) -> list[Rows]:
    b, x, result = padded.b, operands(node)[0], node.outputs[0]
    starts, ends, axes, steps = slice_operands(b, node)
    counted = [index for index, axis in enumerate(axes) if padded.selection.counts(b.shape(result)[axis])]
    if len(counted) != 1 or not all(isinstance(each, int) for each in (*starts, *steps)):
        raise Decline(f"{describe(node)} does not keep a range of rows")
    (index,) = counted
    shape, width = padded.dense_shape(result, axis := axes[index])
    if not (dims.at_most(0, starts[index]) and dims.at_most(1, steps[index])):
        raise Decline(f"{describe(node)} counts from the last row")
    ends[index] = starts[index] + steps[index] * shape[axis]
    return [Rows(b.Slice(_along(padded, x, axis), starts, ends, axes, steps), axis, width)]


@_across("Pad")
def _pad(padded: PaddedRows, node: ir.Node) -> list[Rows | ir.Value]:
    """Rows added at the end, as in `pad(x, (0, 300 - len(x)))`, with which a detector gives its output one shape."""
    b, result, rows = padded.b, node.outputs[0], padded.forms.get(operands(node)[0])
    pads, given = b.fact(node.inputs[1]).content, operand(node, 2)
    if not rows or not pads or attribute(node, "mode") != "constant" or operand(node, 3):
        raise Decline(f"{describe(node)} does not add rows of one value")
    if any(amount != 0 for index, amount in enumerate(pads) if index != len(pads) // 2 + rows.axis):
        raise Decline(f"{describe(node)} pads elsewhere too")
    is_counted = padded.selection.counts(*b.shape(result))
    shape = padded.dense_shape(result, rows.axis)[0] if is_counted else b.shape(result)
    fill = b.constant(0, b.fact(result).dtype) if given is None else b.reshape(padded.current(given), [])
    longer = b.Concat(padded.masked(rows, fill), b.Expand(fill, list(shape)), axis=rows.axis)
    return [_result(padded, result, sliced(b, longer, rows.axis, 0, shape[rows.axis]), rows.axis)]


@_across("Concat")
def _concat(padded: PaddedRows, node: ir.Node) -> list[Rows]:
    """Each position skips the padding of the parts before its own."""
    b, parts, axis = padded.b, operands(node), _axis(padded, node)
    if any(part.is_graph_input() and b.fact(part).shape_depends_on_data for part in parts):
        raise Decline("a tensor that grows in a Loop has no capacity")
    shape, width = padded.dense_shape(node.outputs[0], axis)
    joined = b.Concat(*(_along(padded, part, axis) for part in parts), axis=axis)
    positions = sources = b.Range(0, shape[axis], 1)
    end: Dim = 0
    for size in (b.shape(part)[axis] for part in parts[:-1]):
        end += size
        if padded.selection.counts(size):
            padding = b.Sub([padded.length(size)], padded.count(size))
            sources = b.Where(b.Less(positions, padded.count(end)), sources, b.Add(sources, padding))
    return [Rows(b.Gather(joined, b.Min(sources, shape[axis] - 1), axis=axis), axis, width)]


@_across("TopK")
def _top_k(padded: PaddedRows, node: ir.Node) -> list[Rows | ir.Value]:
    """Padding loses to every valid row, and comes after those that it ties with."""
    b, axis = padded.b, _axis(padded, node)
    rows, k = padded.form(operands(node)[0], axis), b.shape(node.outputs[0])[axis]
    if b.fact(rows.value).dtype not in FLOATS:
        raise Decline(f"{describe(node)} sorts integers")
    masked = padded.masked(rows, -math.inf if attribute(node, "largest") else math.inf)
    return [_result(padded, *pair, axis) for pair in zip(node.outputs, b.copy(node, [masked, [padded.length(k)]]))]
