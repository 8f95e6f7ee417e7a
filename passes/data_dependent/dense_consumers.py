"""Lowering the consumers that combine selected rows (reductions, scatters, Softmax) onto the dense form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.ops.reduction import reduced_axes
from trtc.ir.dtypes import BOOL, F16, F32, I64
from trtc.ir.nodes import attribute, describe, operands
from trtc.ir.schema import COMBINED_BY
from trtc.ir.traits import REDUCTIONS
from trtc.lowering.tensor_ops import extreme, from_front
from trtc.passes.data_dependent.dense_rows import DenseRows, Rows, with_spare_row
from trtc.rewrite.builder import Decline
from trtc.support.registry import ByOperator

Consumer: TypeAlias = Callable[[DenseRows, ir.Node], ir.Value | Rows]
CONSUMERS: ByOperator[Consumer] = ByOperator()
_lowers = CONSUMERS.register


def _rows(dense: DenseRows, node: ir.Node, index: int = 0, axis: int | None = None) -> Rows:
    rows = dense.forms.get(operands(node)[index])
    if rows is None or (axis is not None and axis % len(dense.b.shape(rows.value)) != rows.axis):
        raise Decline(f"{describe(node)} does not treat the selected rows independently")
    return rows


@_lowers("Shape", "Size")
def _sizes(dense: DenseRows, node: ir.Node) -> ir.Value:
    b, rows = dense.b, _rows(dense, node)
    sizes = [
        dense.count(rows.width) if axis == rows.axis else b.constant([size])
        for axis, size in enumerate(b.shape(rows.value))
    ]
    if node.op_type == "Size":
        return b.ReduceProd(b.Concat(*sizes, axis=0), [0], keepdims=0)
    return b.Concat(*sizes[attribute(node, "start") : attribute(node, "end")], axis=0)


@_lowers(*REDUCTIONS)
def _reduction(dense: DenseRows, node: ir.Node) -> ir.Value:
    b, rows = dense.b, _rows(dense, node)
    axes, dtype = sorted(reduced_axes(Site(b.program.analysis, node))), b.fact(rows.value).dtype
    is_extreme = node.op_type in ("ReduceMin", "ReduceMax", "ReduceLogSumExp")
    neutral = extreme(dtype, largest=node.op_type == "ReduceMin") if is_extreme else int(node.op_type == "ReduceProd")
    masked = dense.masked(rows, neutral)
    if node.op_type != "ReduceMean":
        return b.copy(node, [masked, axes])[0]
    wide = F32 if dtype == F16 else dtype
    others = dims.product(b.shape(masked)[axis] for axis in axes if axis != rows.axis)
    count = b.Squeeze(b.Max(dense.count(rows.width * others), 1), [0])  # onnxruntime's mean of no elements is 0
    total = b.ReduceSum(b.cast(masked, wide), axes, keepdims=attribute(node, "keepdims"))
    return b.cast(b.Div(total, b.cast(count, wide)), dtype)


@_lowers("Softmax", "LogSoftmax", "CumSum")
def _running_over_rows(dense: DenseRows, node: ir.Node) -> Rows:
    is_sum = node.op_type == "CumSum"
    rows = _rows(dense, node, axis=dense.b.ints(node.inputs[1])[0] if is_sum else attribute(node, "axis"))
    masked = dense.masked(rows, 0 if is_sum else -math.inf)
    return Rows(dense.b.copy(node, [masked, *node.inputs[1:]])[0], rows.axis, rows.width)


@_lowers("MatMul")
def _matmul(dense: DenseRows, node: ir.Node) -> ir.Value:
    left, right = operands(node)
    axes = len(dense.b.shape(left)) - 1, max(len(dense.b.shape(right)) - 2, 0)
    return dense.b.MatMul(*(dense.masked(dense.form(x, axis), 0) for x, axis in zip((left, right), axes)))


@_lowers("Gather")
def _nth_selected(dense: DenseRows, node: ir.Node) -> ir.Value | Rows:
    b, rows, indices = dense.b, _rows(dense, node, axis=attribute(node, "axis")), operands(node)[1]
    length = dense.length(rows.width)
    spare = with_spare_row(b, own := b.Range(0, length, 1), 0)
    places = b.Where(dense.flags(rows.width), dense.places(rows.width), length)
    selected = b.ScatterND(spare, b.Unsqueeze(places, [1]), own)
    counted = [axis for axis, size in enumerate(b.shape(indices)) if dense.selection.counts(size)]
    given = dense.form(indices, counted[0]) if counted else None
    nth = b.cast(dense.masked(given, 0) if given else dense.current(indices), I64)
    nth = from_front(b, nth, b.Squeeze(dense.count(rows.width), [0]))
    picked = b.Gather(rows.value, b.Gather(selected, nth), axis=rows.axis)
    return Rows(picked, rows.axis + given.axis, given.width) if given else picked


@_lowers("ScatterND")
def _scatter_nd(dense: DenseRows, node: ir.Node) -> ir.Value:
    b, indices = dense.b, _rows(dense, node, 1)
    data, (*lead, depth) = dense.current(operands(node)[0]), b.shape(indices.value)
    if not isinstance(depth, int) or indices.axis == len(lead):
        raise Decline(f"the indices of {describe(node)} have an unknown length")
    shape, updates = b.shape(data), _updates(dense, node, indices)
    mask = dense.listed_mask(operands(node)[1])
    if mask is not None and len(lead) == 1 and b.shape(mask) == shape[:depth]:
        updates = b.reshape(updates, shape)
        if op := COMBINED_BY.get(attribute(node, "reduction")):
            updates = b.op(op, data, updates)
        mask = b.cast(mask, BOOL)
        return b.Where(b.Unsqueeze(mask, [*range(depth, len(shape))]) if shape[depth:] else mask, updates, data)
    # Rows that are not selected are written to a spare row, which is then cut off.
    length = dims.product(shape[:depth])
    strides = [dims.product(shape[axis + 1 : depth]) for axis in range(depth)]
    flat = b.ReduceSum(b.Mul(from_front(b, indices.value, list(shape[:depth])), strides), [-1])
    flat = dense.masked(Rows(flat, indices.axis, indices.width), length)
    (written,) = b.copy(node, [with_spare_row(b, b.reshape(data, [length, *shape[depth:]]), 0), flat, updates])
    return b.reshape(b.Slice(written, [0], [-1], [0]), shape)


@_lowers("ScatterElements")
def _scatter_elements(dense: DenseRows, node: ir.Node) -> ir.Value:
    b, indices = dense.b, _rows(dense, node, 1, attribute(node, "axis"))
    data, axis = dense.current(operands(node)[0]), indices.axis
    length = b.shape(data)[axis]
    targets = dense.masked(Rows(from_front(b, indices.value, length), axis, indices.width), length)
    (written,) = b.copy(node, [with_spare_row(b, data, axis), targets, _updates(dense, node, indices)])
    return b.Slice(written, [0], [-1], [axis])


def _updates(dense: DenseRows, scatter: ir.Node, indices: Rows) -> ir.Value:
    updates = dense.spread(operands(scatter)[2], indices.axis, indices.width)
    if updates.width != indices.width:
        raise Decline(f"{describe(scatter)} has more or fewer updates than indices")
    # An accumulating scatter may be lowered to sums over all updates, so it gets no garbage at all.
    return updates.value if attribute(scatter, "reduction") == "none" else dense.masked(updates, 0)
