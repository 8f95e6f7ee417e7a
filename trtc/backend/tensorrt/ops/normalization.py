"""Normalizations. Statistics are kept in float32."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import F32
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.indices import axes_mask
from trtc.rewrite.builder import Builder


def _per_channel(b: Builder, vector: ir.Value, x: ir.Value) -> ir.Value:
    return b.Reshape(b.cast(vector, b.fact(x).dtype), [-1] + [1] * (len(b.shape(x)) - 2))


@converts("BatchNormalization")
def batch_norm(net: Network, b: Builder, node: ir.Node) -> Result:
    x, *parameters = operands(node)
    scale, bias, mean, variance = (b.cast(value, F32) for value in parameters)
    factor = b.Div(scale, b.Sqrt(b.Add(variance, attribute(node, "epsilon"))))
    return b.Add(b.Mul(x, _per_channel(b, factor, x)), _per_channel(b, b.Sub(bias, b.Mul(mean, factor)), x))


@converts("InstanceNormalization GroupNormalization")
def group_norm(net: Network, b: Builder, node: ir.Node) -> Result:
    """Decomposed, and Myelin fuses it again. NVIDIA's plugin for it would need cuDNN."""
    x, scale, bias = operands(node)
    wide, shape = b.cast(x, F32), b.shape(x)
    if groups := attribute(node, "num_groups"):
        wide = b.reshape(wide, [shape[0], groups, dims.product(shape[2:]) * (shape[1] // groups)])
    axes = list(range(2, len(b.shape(wide))))
    gap = b.Sub(wide, b.ReduceMean(wide, axes))
    normal = b.Div(gap, b.Sqrt(b.Add(b.ReduceMean(b.Mul(gap, gap), axes), attribute(node, "epsilon"))))
    normal = b.cast(b.reshape(normal, shape), b.fact(x).dtype)
    return b.Add(b.Mul(normal, _per_channel(b, scale, x)), _per_channel(b, bias, x))


@converts("LayerNormalization")
def layer_norm(net: Network, b: Builder, node: ir.Node) -> Result:
    x, scale, bias = (operand(node, index) for index in range(3))
    shape = b.shape(x)
    axis = attribute(node, "axis") % len(shape)
    bias = bias or b.constant(0, b.fact(x).dtype)
    if any(size != 1 for value in (scale, bias) for size in b.shape(value)[: axis - len(shape)]):
        # The layer takes parameters that vary along the normalized axes only.
        return b.Add(b.Mul(b.copy(node, [x, b.constant(1, b.fact(x).dtype)])[0], scale), bias)
    parameters = (net.at_rank(b.Expand(value, shape[axis:]), len(shape)) for value in (scale, bias))
    mask = axes_mask(*range(axis, len(shape)))
    return net.add("normalization", net[x], *parameters, mask, epsilon=attribute(node, "epsilon"))


@converts("LpNormalization")
def lp_norm(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    norm = b.op(f"ReduceL{attribute(node, 'p')}", x, [attribute(node, "axis")])
    return b.Div(x, b.Where(b.Equal(norm, 0), 1, norm))


@converts("LRN")
def local_response(net: Network, b: Builder, node: ir.Node) -> Result:
    parameters = (attribute(node, name) for name in ("size", "alpha", "beta", "bias"))
    return net.from_image(node.outputs[0], net.add("lrn", net.image(node.inputs[0]), *parameters))
