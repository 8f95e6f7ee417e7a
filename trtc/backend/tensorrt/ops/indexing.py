"""Operators that pick elements, or put them, by position."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import MAX_SIZE, Dim
from trtc.analysis.facts import is_static
from trtc.analysis.ops.indexing import slice_extent
from trtc.backend.tensorrt.api import Tensor
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import BOOL, I32, I64
from trtc.ir.nodes import attribute, operand
from trtc.lowering.indices import positions, step_count
from trtc.rewrite.builder import Builder


@converts("Slice")
def slice_(net: Network, b: Builder, node: ir.Node) -> Result:
    x = node.inputs[0]
    shape, starts, ends = b.shape(x), net.elements(node.inputs[1]), net.elements(node.inputs[2])
    axes = range(len(starts)) if operand(node, 3) is None else net.elements(operand(node, 3))
    steps = [1] * len(starts) if operand(node, 4) is None else net.elements(operand(node, 4))
    first: list[Dim] = [0] * len(shape)
    stride: list[Dim] = [1] * len(shape)
    length = list(shape)
    for named, *bounds in zip(axes, starts, ends, steps):
        start, end, step = (min(max(each, -MAX_SIZE), MAX_SIZE) if isinstance(each, int) else each for each in bounds)
        for axis, size in enumerate(shape):
            gap = named + len(shape) * dims.is_negative(named) - axis
            chosen = 1 - dims.minimum(dims.maximum(gap, -gap), 1)  # known only at run time if the axes are computed
            if chosen != 0:
                position, count = _extent(size, start, end, step)
                first[axis] += chosen * position
                length[axis] += chosen * (count - size)
                stride[axis] += chosen * (step - 1 if count not in (0, 1) else 0)
    if is_static(length) and 0 in length:
        first = [0] * len(shape)
    return net.slice(net[x], first, length, stride)


def _extent(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    if isinstance(step, int) and (extent := slice_extent(size, start, end, step)):
        return extent
    back = dims.is_negative(step)
    first = dims.minimum(dims.maximum(start + size * dims.is_negative(start), 0), size - back)
    last = dims.minimum(dims.maximum(end + size * dims.is_negative(end), -back), size - back)
    return first, step_count(first, last, step)


def _indices(net: Network, b: Builder, indices: ir.Value | None, sizes: Dim | list[Dim]) -> Tensor:
    """As int32, and counted from the front: not every kernel takes a negative index."""
    assert indices is not None
    bounds = b.fact(indices).bounds
    narrow = b.cast(indices, I32)
    if bounds is None or bounds[0] < 0:
        narrow = b.Sub(narrow, b.Mul(b.Max(b.Min(narrow, 0), -1), sizes))
    return net[narrow]


def _through_integers(b: Builder, node: ir.Node) -> ir.Value:
    """The node on int32 in place of bools, which TensorRT 8 moves only inside a fused region."""
    widened = [b.Cast(value, to=I32) if b.fact(value).dtype == BOOL else value for value in node.inputs]
    return b.Cast(b.copy(node, widened)[0], to=BOOL)


@converts("Gather GatherElements")
def gather(net: Network, b: Builder, node: ir.Node) -> Result:
    x, indices = node.inputs
    if b.fact(x).dtype == BOOL:
        return _through_integers(b, node)
    axis = attribute(node, "axis") % len(b.shape(x))
    mode = net.trt.GatherMode.DEFAULT if node.op_type == "Gather" else net.trt.GatherMode.ELEMENT
    # NVIDIA's parsers give the layer int64 indices only with int64 data.
    places = net[indices] if b.fact(x).dtype == I64 else net.cast(net[indices], b.fact(indices).dtype, I32)
    return net.add("gather_v2", net[x], places, mode, axis=axis)


@converts("GatherND")
def gather_nd(net: Network, b: Builder, node: ir.Node) -> Result:
    (x, indices), batch = node.inputs, attribute(node, "batch_dims")
    if b.fact(x).dtype == BOOL:
        return _through_integers(b, node)
    tuples = _indices(net, b, indices, _indexed_sizes(b, node, batch))
    return net.add("gather_v2", net[x], tuples, net.trt.GatherMode.ND, num_elementwise_dims=batch)


@converts("ScatterElements ScatterND")
def scatter(net: Network, b: Builder, node: ir.Node) -> Result:
    x, indices, updates = node.inputs
    if b.fact(x).dtype == BOOL:
        return _through_integers(b, node)
    if node.op_type == "ScatterND":
        tuples = _indices(net, b, indices, _indexed_sizes(b, node, 0))
        return net.add("scatter", net[x], tuples, net[updates], net.trt.ScatterMode.ND)
    axis = attribute(node, "axis") % len(b.shape(x))
    places = _indices(net, b, indices, b.shape(x)[axis])
    return net.add("scatter", net[x], places, net[updates], net.trt.ScatterMode.ELEMENT, axis=axis)


def _indexed_sizes(b: Builder, node: ir.Node, first: int) -> list[Dim]:
    depth = b.shape(node.inputs[1])[-1]
    assert isinstance(depth, int), "the result would have no rank"
    return list(b.shape(node.inputs[0])[first : first + depth])


@converts("NonZero")
def non_zero(net: Network, b: Builder, node: ir.Node) -> Result:
    return net.cast(net.add("non_zero", net.at_rank(node.inputs[0], 1)), I32, I64)


@converts("Trilu")
def triangle(net: Network, b: Builder, node: ir.Node) -> Result:
    x, offset = node.inputs[0], operand(node, 1)
    rows, columns = b.shape(x)[-2:]
    diagonal = b.Sub(positions(b, columns), positions(b, rows, 1))
    limit = 0 if offset is None else b.cast(offset, I32)
    outside = b.Less(diagonal, limit) if attribute(node, "upper") else b.Greater(diagonal, limit)
    return b.Where(outside, 0, x)
