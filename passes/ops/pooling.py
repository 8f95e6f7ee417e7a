"""Pools that TensorRT's pooling layer cannot do, as gathered windows that are reduced one axis at a time."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.windows import Window, sliding_windows
from trtc.ir.dtypes import F32, INT32_MAX
from trtc.ir.nodes import attribute, operands, use_count
from trtc.lowering.tensor_ops import extreme, positions, transposed, unfolded, window_positions
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


def _windows(b: Edit, node: ir.Node) -> Iterator[tuple[int, Window]]:
    """Each spatial axis with its window, innermost first."""
    found = sliding_windows(node, b.shape(node.inputs[0])[2:], attribute(node, "kernel_shape"))
    return reversed(list(enumerate(found, 2)))


@legalize("MaxPool", example="(x: f32[n, 2, 7]) => MaxPool(x, kernel_shape=[2], dilations=[2])[1]")
def max_pool_by_windows(b: Edit, node: ir.Node) -> Results:
    """Take the largest of each gathered window, and the position where it first occurs."""
    (x,) = operands(node)
    shape, dtype = b.shape(x), b.fact(x).dtype
    lowest = extreme(dtype, largest=False)
    wants_indices = len(node.outputs) > 1 and use_count(node.outputs[1]) > 0
    places = b.reshape(positions(b, dims.product(shape)), shape) if wants_indices else None
    for axis, window in _windows(b, node):
        # A dilated window can step over a short axis, and onnxruntime then gives the lowest finite number.
        fill = float(dtype.min) if window.dilation > 1 and dtype == F32 else lowest
        candidates = unfolded(b, x, axis, window, fill)
        best = b.ReduceMax(candidates, [axis + 1])
        if places is not None:
            tied = b.Where(b.Less(candidates, best), INT32_MAX, unfolded(b, places, axis, window, INT32_MAX))
            places = b.ReduceMin(tied, [axis + 1], keepdims=0)
        x = b.Squeeze(best, [axis + 1])
    if places is not None and attribute(node, "storage_order"):
        backwards = b.reshape(positions(b, dims.product(shape)), (*shape[:2], *shape[:1:-1]))
        column_major = transposed(b, backwards, (0, 1, *range(len(shape) - 1, 1, -1)))
        places = b.Gather(b.Reshape(column_major, [-1]), places)
    return x, places


def _summed(b: Edit, node: ir.Node, x: ir.Value) -> ir.Value:
    for axis, window in _windows(b, node):
        x = b.ReduceSum(unfolded(b, x, axis, window), [axis + 1], keepdims=0)
    return x


@legalize("AveragePool", example="(x: f32[n, 2, 7]) => AveragePool(x, kernel_shape=[3], pads=[1, 1])")
def average_pool_by_windows(b: Edit, node: ir.Node) -> Results:
    """Sum each gathered window, and divide by how many of its elements count."""
    (x,) = operands(node)
    shape, total = b.shape(x), _summed(b, node, b.cast(x, F32))
    for axis, window in _windows(b, node):
        # Padding may count; what ceil_mode lets hang over the padding never does.
        before, after = (window.before, window.after) if attribute(node, "count_include_pad") else (0, 0)
        where = window_positions(b, window)
        counts = b.And(b.Greater(where, -before - 1), b.Less(where, shape[axis] + after))
        count = b.Max(b.ReduceSum(b.cast(counts, F32), [1], keepdims=0), 1)
        total = b.Div(total, b.Reshape(count, [-1] + [1] * (len(shape) - axis - 1)))
    return b.cast(total, b.fact(x).dtype)


@legalize("LpPool", example="(x: f32[n, 2, 7]) => LpPool(x, kernel_shape=[3], p=3)")
def lp_pool_by_windows(b: Edit, node: ir.Node) -> Results:
    """Sum the powers in each gathered window."""
    (x,), power = operands(node), attribute(node, "p")
    total = _summed(b, node, b.Pow(b.Abs(b.cast(x, F32)), power))
    return b.cast(b.Pow(total, 1 / power), b.fact(x).dtype)
