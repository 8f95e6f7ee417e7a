"""Unique, which no TensorRT has, by counting for each element those that are smaller or equal."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.dtypes import BOOL, FLOATS, I32, I64
from trtc.ir.nodes import attribute, describe, operands
from trtc.lowering.subgraphs import make_loop
from trtc.lowering.tensor_ops import moved
from trtc.passes.data_dependent.dense_rows import Rows
from trtc.passes.data_dependent.padded_rows import PaddedRows, sums_before, true_first
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.program import Edit

_AT_ONCE = 1 << 20  # comparisons; more are made in a loop, so that memory stays linear
_CHUNK = 64


def padded_unique(padded: PaddedRows, node: ir.Node) -> list[Rows | ir.Value]:
    b, axis = padded.b, attribute(node, "axis")
    x = padded.current(operands(node)[0])
    if b.fact(x).dtype in FLOATS:
        b.assume(f"the operand of {describe(node)} holds no NaN")
    if axis is None:
        x, axis = b.reshape(x, [dims.product(b.shape(x))]), 0
    axis %= len(b.shape(x))
    length, *row = b.shape(rows := moved(b, x, axis, 0))
    if not dims.at_most(1, width := dims.product(row)):
        raise Decline("its rows may be empty")
    rows = b.reshape(rows, [length, width])
    smaller, earlier, equal = _counts(b, b.cast(rows, I32) if b.fact(rows).dtype == BOOL else rows)

    positions, is_first = b.Range(0, length, 1), b.Equal(earlier, 0)
    ranks = b.within(b.Add(smaller, earlier), 0, dims.MAX_SIZE)  # they count different rows
    by_rank = b.ScatterElements(b.Expand(0, [length]), b.Min(ranks, length - 1), positions)
    if attribute(node, "sorted"):
        is_first = b.Gather(is_first, by_rank)
        order, count = true_first(b, is_first)
        firsts, inverse = b.Gather(by_rank, order), b.Gather(sums_before(b, is_first), smaller)
    else:
        firsts, count = true_first(b, is_first)
        inverse = b.Gather(sums_before(b, is_first), b.Gather(by_rank, smaller))
    size = b.shape(node.outputs[0])[axis]
    padded.bound(size, length, count)
    values, counts = b.Gather(x, firsts, axis=axis), b.Gather(equal, firsts)
    results: list[Rows | ir.Value] = [Rows(values, axis, size), Rows(firsts, 0, size), inverse, Rows(counts, 0, size)]
    return results[: len(node.outputs)]


def _counts(b: Edit, rows: ir.Value) -> list[ir.Value]:
    """For each row, how many are smaller, how many before it are equal, and how many in all are equal."""
    length, width = b.shape(rows)
    positions = b.Range(0, length, 1)
    if b.upper(length) ** 2 * b.upper(width) <= _AT_ONCE:
        return [b.Cast(each, to=I64) for each in _against(b, rows, positions, positions)]
    chunk, zeros = b.Range(0, _CHUNK, 1), b.Cast(b.Mul(positions, 0), to=I32)
    end = b.constant(length)

    def add_chunk(b: Builder, iteration: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
        found = _against(b, rows, positions, b.Add(b.Mul(iteration, _CHUNK), chunk), end)
        return [b.constant(True), *(b.Add(total, each) for total, each in zip(totals, found))]

    totals = make_loop(b, b.constant(dims.ceil_div(length, _CHUNK)), None, [zeros] * 3, add_chunk)
    return [b.within(b.Cast(each, to=I64), 0, dims.MAX_SIZE) for each in totals]


def _against(
    b: Builder, rows: ir.Value, positions: ir.Value, others: ir.Value, end: ir.Value | None = None
) -> list[ir.Value]:
    """`_counts` among the rows at `others`, as int32. Any from `end` on do not exist."""
    other_rows = rows if end is None else b.Gather(rows, b.Min(others, b.Sub(end, 1)))
    own, other, width = b.Unsqueeze(rows, [1]), b.Unsqueeze(other_rows, [0]), b.shape(rows)[1]
    # The first column in which two rows differ decides.
    below, above = (
        b.ReduceMin(b.Where(b.op(op, other, own), b.Range(0, width, 1), width), [2], keepdims=0)
        for op in ("Less", "Greater")
    )
    is_equal = b.Equal(below, above)
    flags = [b.Less(below, above), b.And(is_equal, b.Less(others, b.Unsqueeze(positions, [1]))), is_equal]
    if end is not None:
        flags = [b.And(each, b.Less(others, end)) for each in flags]
    return [b.ReduceSum(b.Cast(each, to=I32), [1], keepdims=0) for each in flags]
