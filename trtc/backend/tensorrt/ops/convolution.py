"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.facts import all_known, is_static
from trtc.analysis.windows import Window, sliding_windows, transposed_windows
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.nodes import attribute, constant_of, operand
from trtc.rewrite.builder import Builder, Decline


@converts("Conv ConvTranspose")
def convolution(net: Network, b: Builder, node: ir.Node) -> Result:
    x, weight, bias = (operand(node, index) for index in range(3))
    sizes, kernel = b.shape(x)[2:], b.shape(weight)[2:]
    transposed = node.op_type == "ConvTranspose"
    windows = (transposed_windows if transposed else sliding_windows)(node, sizes, kernel)
    after = [each.after - extra for each, extra in zip(windows, attribute(node, "output_padding", [0] * len(sizes)))]
    # Output padding takes back what was cropped. Any more than that lies where no weight reaches, and holds the bias.
    beyond = [dims.maximum(-amount, 0) for amount in after]
    if bias is not None and (bias.const_value is None or any(beyond)):
        return b.Add(b.copy(node, [x, weight])[0], b.Reshape(bias, [-1] + [1] * len(sizes)))
    if any(beyond):
        reached = b.copy(node, output_padding=[e - n for e, n in zip(attribute(node, "output_padding"), beyond)])
        return _padded(b, reached[0], [0] * len(sizes), beyond)
    array = constant_of(weight)
    layer = net.layer(
        "deconvolution_nd" if transposed else "convolution_nd",
        net.image(x),
        b.shape(node.outputs[0])[1],
        _planar(kernel, 1),
        net.weights(array),
        net.weights(constant_of(bias)),
        num_groups=attribute(node, "group"),
        dilation_nd=_planar((each.dilation for each in windows), 1),
        **_geometry(net, node, windows, after),
    )
    if array is None:
        layer.set_input(1, net.image(weight))
    return net.from_image(node.outputs[0], layer.get_output(0))


@converts("MaxPool AveragePool")
def pool(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,), kernel = node.inputs, attribute(node, "kernel_shape")
    sizes = b.shape(x)[2:]
    windows = sliding_windows(node, sizes, kernel)
    before, after = [each.before for each in windows], [each.after for each in windows]
    rounds_up = bool(attribute(node, "ceil_mode")) and not attribute(node, "auto_pad").startswith("SAME")
    counts_pads = bool(attribute(node, "count_include_pad")) and any((*before, *after))
    if counts_pads and (rounds_up or before != after or not is_static(before)):
        # The layer counts only even padding rightly, and would count what a window overhangs as well.
        (whole,) = b.copy(node, [_padded(b, x, before, after)], pads=None, auto_pad=None, ceil_mode=int(rounds_up))
        return b.Slice(whole, [0] * len(sizes), [each.output for each in windows], list(range(2, len(sizes) + 2)))
    properties = _geometry(net, node, windows, after)
    if rounds_up:
        properties["padding_mode"] = net.trt.PaddingMode.EXPLICIT_ROUND_UP
    if node.op_type == "AveragePool":
        properties["average_count_excludes_padding"] = not counts_pads
    kind = net.trt.PoolingType.MAX if node.op_type == "MaxPool" else net.trt.PoolingType.AVERAGE
    pooled = net.add("pooling_nd", net.image(x), kind, _planar(kernel, 1), **properties)
    if rounds_up and any(not dims.at_most(each.after + each.stride, each.reach) for each in windows):
        # The layer keeps a last window that starts in the padding, and ONNX drops it.
        shape = [*b.shape(x)[:2], *(each.output for each in windows), *([1] if len(sizes) == 1 else [])]
        pooled = net.slice(pooled, [0] * len(shape), shape)
    return net.from_image(node.outputs[0], pooled)


@converts("LpPool")
def lp_pool(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,), kernel, p = node.inputs, attribute(node, "kernel_shape"), attribute(node, "p")
    sizes = b.shape(x)[2:]
    windows = sliding_windows(node, sizes, kernel)
    after = [dims.maximum((w.output - 1) * w.stride + w.reach - w.before - n, 0) for w, n in zip(windows, sizes)]
    powers = _padded(b, b.Pow(b.Abs(x), p), [each.before for each in windows], after)
    mean = b.AveragePool(powers, kernel_shape=kernel, strides=attribute(node, "strides"))
    return b.Pow(b.Mul(mean, math.prod(kernel)), 1 / p)


def _padded(b: Builder, x: ir.Value | None, before: Sequence[Dim], after: Sequence[Dim]) -> ir.Value:
    return b.Pad(x, [0, 0, *before, 0, 0, *after])


def _geometry(net: Network, node: ir.Node, windows: Sequence[Window], after: Sequence[Dim]) -> dict[str, Any]:
    before = [each.before for each in windows]
    strides = {"stride_nd": _planar((each.stride for each in windows), 1)}
    if is_static([*before, *after]):
        return strides | {"pre_padding": _planar(before, 0), "post_padding": _planar(after, 0)}
    return strides | {"padding_mode": getattr(net.trt.PaddingMode, attribute(node, "auto_pad"))}


def _planar(sizes: Iterable[Dim], neutral: int) -> list[int]:
    """One number a spatial axis of the image, which has two where the signal has one."""
    known = all_known(list(sizes))
    if known is None:
        raise Decline("the kernel's shape must be static")
    return [*known, neutral] if len(known) == 1 else list(known)
