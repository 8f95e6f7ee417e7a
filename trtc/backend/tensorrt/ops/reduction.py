"""Operators that combine or rank the elements along some axes."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import F16, I32, I64, INT64_MAX
from trtc.ir.nodes import attribute, operand
from trtc.lowering.indices import axes_mask
from trtc.rewrite.builder import Builder

_OPERATIONS = {"ReduceMax": "MAX", "ReduceMean": "AVG", "ReduceMin": "MIN", "ReduceProd": "PROD", "ReduceSum": "SUM"}


def _axes(b: Builder, node: ir.Node) -> list[int]:
    rank = len(b.shape(node.inputs[0]))
    given = () if operand(node, 1) is None else b.ints(operand(node, 1))
    return [axis % rank for axis in given] if given or attribute(node, "noop_with_empty_axes") else list(range(rank))


@converts(*_OPERATIONS)
def reduce(net: Network, b: Builder, node: ir.Node) -> Result:
    x, axes = node.inputs[0], _axes(b, node)
    operation = getattr(net.trt.ReduceOperation, _OPERATIONS[node.op_type])
    return net.add("reduce", net[x], operation, axes_mask(*axes), bool(attribute(node, "keepdims"))) if axes else x


@converts("ReduceLogSumExp")
def log_sum_exp(net: Network, b: Builder, node: ir.Node) -> Result:
    x, axes = node.inputs[0], _axes(b, node)
    if not axes:
        return x
    # The peak is taken out so that Exp cannot overflow. It is kept finite, as inf - inf is NaN.
    largest = 65504.0 if b.fact(x).dtype == F16 else 3e38
    peak = b.Clip(b.ReduceMax(x, axes), -largest, largest)
    result = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(x, peak)), axes)), peak)
    return result if attribute(node, "keepdims") else b.Squeeze(result, axes)


@converts("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    axes = list(range(2, len(b.shape(x))))
    if node.op_type == "GlobalLpPool":
        p = attribute(node, "p")
        return b.Pow(b.ReduceSum(b.Pow(b.Abs(x), p), axes), 1 / p)
    return b.ReduceMax(x, axes) if node.op_type == "GlobalMaxPool" else b.ReduceMean(x, axes)


@converts("ArgMax ArgMin")
def arg_extreme(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,), shape = node.inputs, b.shape(node.inputs[0])
    axis = attribute(node, "axis") % len(shape)
    if attribute(node, "select_last_index"):
        mirrored = b.Slice(x, [-1], [-INT64_MAX], [axis], [-1])
        return b.Sub(shape[axis] - 1, b.copy(node, [mirrored], select_last_index=0)[0])
    _, index = b.ops("TopK", 2, [x, [1]], {"axis": axis, "largest": node.op_type == "ArgMax"})
    return index if attribute(node, "keepdims") else b.Squeeze(index, [axis])


@converts("TopK")
def top_k(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    x, k = node.inputs
    rank = len(b.shape(x))
    axis = attribute(node, "axis") % rank
    if rank == 1:
        return [b.Squeeze(each, [0]) for each in b.copy(node, [b.Unsqueeze(x, [0]), k], axis=1)]
    operation = net.trt.TopKOperation.MAX if attribute(node, "largest") else net.trt.TopKOperation.MIN
    fixed = b.fact(k).ints
    layer = net.layer("topk", net[x], operation, fixed[0] if fixed else 1, axes_mask(axis))
    if not fixed:
        layer.set_input(1, net.scalar(k, I32))
    return [layer.get_output(0), net.cast(layer.get_output(1), I32, I64)]


@converts("CumSum")
def cumulative_sum(net: Network, b: Builder, node: ir.Node) -> Result:
    x, exclusive, reverse = node.inputs[0], attribute(node, "exclusive"), attribute(node, "reverse")
    shape = b.shape(x)
    axis = b.ints(node.inputs[1])[0] % len(shape)
    if net.api.has_cumulative:
        along = net[b.constant(axis, I32)]
        return net.add("cumulative", net[x], along, net.trt.CumulativeOperation.SUM, bool(exclusive), bool(reverse))

    def shifted(value: ir.Value | None, distance: int) -> ir.Value:
        pads: list[Dim] = [-distance, distance] if reverse else [distance, -distance]
        return b.Pad(value, pads, None, [axis])

    # Adding a copy shifted by 1, 2, 4... takes log n layers, where a loop takes n trips.
    total = shifted(x, 1) if exclusive else x
    for power in range(max(dims.interval(shape[axis])[1] - 1, 0).bit_length()):
        total = b.Add(total, shifted(total, 1 << power))
    return total


@converts("Softmax")
def softmax(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    return net.add("softmax", net[x], axes=axes_mask(attribute(node, "axis") % len(b.shape(x))))
