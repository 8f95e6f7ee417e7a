"""Small constructions that many lowerings share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.ops.indexing import slice_extent
from trtc.analysis.windows import Window
from trtc.ir.dtypes import I64, INT32_MAX, LIMITS
from trtc.ir.nodes import describe, producer
from trtc.rewrite.builder import Builder, Decline, Operand
from trtc.rewrite.program import Edit

_MAX_ORDER = 64  # each column is a round of nodes of its own


def rank_of(b: Builder, x: ir.Value | None) -> int:
    return len(b.shape(x))


def extreme(dtype: ir.DataType, largest: bool) -> float:
    """The highest or lowest value of a type. An int64 is held to 32 bits by the targets that narrow it."""
    return LIMITS.get(dtype, (-math.inf, math.inf))[largest]


def expected_size(b: Builder, size: Dim) -> int:
    """The most that `size` is in the profile. For choosing between forms that are both right at any size."""
    return dims.interval(size, b.program.inputs.ranges())[1]


def along(b: Builder, vector: ir.Value, axis: int, rank: int) -> ir.Value:
    """A vector laid along one axis of `rank`, ready to broadcast."""
    others = [each for each in range(rank) if each != axis % rank]
    return b.Unsqueeze(vector, others) if others else vector


def positions(b: Builder, size: Dim | ir.Value, axis: int = 0, rank: int = 1, dtype: ir.DataType = I64) -> ir.Value:
    """0, 1, ... `size` - 1 along one axis of `rank`."""
    return along(b, b.cast(b.Range(0, size, 1), dtype), axis, rank)


def clamped(b: Builder, x: ir.Value, lo: Operand, hi: Operand) -> ir.Value:
    return b.Max(b.Min(x, hi), lo)


def sliced(b: Builder, x: ir.Value | None, axis: int, start: Dim, stop: Dim) -> ir.Value:
    """The part from `start` to `stop` along one axis."""
    return b.Slice(x, [start], [stop], [axis])


def mirrored(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Reversed along one axis."""
    return b.Slice(x, [-1], [-INT32_MAX], [axis], [-1])


def padded(b: Builder, x: ir.Value | None, axis: int, before: Dim, after: Dim, fill: float = 0) -> ir.Value:
    """With `fill` before and after the elements of one axis."""
    rank = rank_of(b, x)
    amounts: list[Dim] = [0] * (2 * rank)
    amounts[axis % rank], amounts[rank + axis % rank] = before, after
    return b.Pad(x, amounts, fill or None)


def transposed(b: Builder, x: ir.Value | None, order: Iterable[int]) -> ir.Value:
    assert x is not None
    perm = list(order)
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


def moved(b: Builder, x: ir.Value | None, source: int, destination: int) -> ir.Value:
    """As numpy's moveaxis."""
    order = list(range(rank_of(b, x)))
    order.insert(destination % len(order), order.pop(source))
    return transposed(b, x, order)


def gathered_or_filled(b: Builder, x: ir.Value, axis: int, indices: ir.Value, fill: float = 0) -> ir.Value:
    """A Gather that gives `fill` for an index that is negative or past the end."""
    bordered = padded(b, x, axis, 1, 1, fill)
    return b.Gather(bordered, clamped(b, b.Add(indices, 1), 0, b.shape(x)[axis] + 1), axis=axis)


def window_positions(b: Builder, window: Window) -> ir.Value:
    """Where in the input each element of each window lies: [output, kernel]."""
    starts = b.Sub(b.Mul(positions(b, window.output, 0, 2), window.stride), window.before)
    return b.Add(starts, b.Mul(positions(b, window.kernel, 1, 2), window.dilation))


def unfolded(b: Builder, x: ir.Value, axis: int, window: Window, fill: float = 0) -> ir.Value:
    """`axis` becomes two: the windows, and the elements of each."""
    end = (window.output - 1) * window.stride + window.reach
    if window.before == 0 and dims.at_most(end, b.shape(x)[axis]):
        return b.Gather(x, window_positions(b, window), axis=axis)
    return gathered_or_filled(b, x, axis, window_positions(b, window), fill)


def accumulated(b: Edit, op: str, x: ir.Value, axis: int, neutral: float) -> ir.Value:
    """The running `op` along an axis, in as many steps as its length has bits."""
    size = b.shape(x)[axis]
    for bit in range(max(b.upper(size) - 1, 0).bit_length()):
        x = b.op(op, x, sliced(b, padded(b, x, axis, 1 << bit, 0, neutral), axis, 0, size))
    return x


def from_front(b: Builder, indices: ir.Value, sizes: Operand) -> ir.Value:
    """Indices into axes of these sizes, with the negative ones counted from the front."""
    if (bounds := b.fact(indices).bounds) and bounds[0] >= 0:
        return indices
    return b.Max(b.Where(b.Less(indices, 0), b.Add(indices, sizes), indices), 0)


def slice_operands(b: Builder, node: ir.Node) -> tuple[list[Dim], list[Dim], list[int], list[Dim]]:
    """A Slice's starts, ends, axes counted from the front, and steps."""
    starts, ends, axes, steps = (b.fact(value).content for value in [*node.inputs, None, None][1:5])
    if starts is None or ends is None:
        raise Decline(f"the bounds of {describe(node)} are unknown")
    named = b.ints(node.inputs[3]) if axes else range(len(starts))
    rank = len(b.shape(node.inputs[0]))
    return [*starts], [*ends], [axis % rank for axis in named], [*(steps or [1] * len(starts))]


class SliceRange(NamedTuple):
    axis: int
    start: int
    end: int


def slice_range(b: Builder, x: ir.Value) -> SliceRange | None:
    """The axis, start and end of the Slice that gives a tensor, if it cuts one axis at fixed places with step 1."""
    if (node := producer(x, "Slice")) is None:
        return None
    starts, ends, axes, steps = slice_operands(b, node)
    extent = slice_extent(b.shape(node.inputs[0])[axes[0]], starts[0], ends[0], 1) if steps == [1] else None
    start, count = extent or (None, None)
    return SliceRange(axes[0], start, start + count) if isinstance(start, int) and isinstance(count, int) else None


def matrix_order(b: Builder, matrices: ir.Value) -> int:
    """The size of square matrices that are to be eliminated column by column."""
    if not isinstance(order := b.shape(matrices)[-1], int) or not 0 < order <= _MAX_ORDER:
        raise Decline(f"the matrices must have a static size of at most {_MAX_ORDER}")
    return order
