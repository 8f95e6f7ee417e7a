"""Symmetric int8 quantization, which the builder folds into the layers around it."""

from __future__ import annotations

import onnx_ir as ir

from trtc.backend.tensorrt.api import Tensor
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import I8
from trtc.ir.nodes import attribute, constant_of
from trtc.rewrite.builder import Builder


@converts("QuantizeLinear")
def quantize(net: Network, b: Builder, node: ir.Node) -> Result:
    return _scaled(net, b, node, "quantize", net[node.inputs[0]], I8)


@converts("DequantizeLinear")
def dequantize(net: Network, b: Builder, node: ir.Node) -> Result:
    x, scale = node.inputs[0], b.array(node.inputs[1])
    if (stored := constant_of(x)) is None or net.api.has_int8_constants:
        quantized = net[x]
    else:
        trailing = stored.ndim - 1 - _axis(b, node) if scale.size > 1 else 0
        real = stored.astype(scale.dtype) * scale.reshape(-1, *[1] * trailing)
        quantized = _scaled(net, b, node, "quantize", net[b.constant(real.reshape(stored.shape))], I8)
    return _scaled(net, b, node, "dequantize", quantized, b.fact(node.outputs[0]).dtype)


def _axis(b: Builder, node: ir.Node) -> int:
    return int(attribute(node, "axis")) % len(b.shape(node.inputs[0]))


def _scaled(net: Network, b: Builder, node: ir.Node, kind: str, tensor: Tensor, dtype: ir.DataType) -> Tensor:
    scale = b.array(node.inputs[1])
    # A constant of its own, as from NVIDIA's parser: the builder folds it into the layer.
    factors = net.add("constant", () if scale.size == 1 else scale.shape, net.weights(scale))
    layer = net.adopt(net.api.add_quantization(net.definition, kind, tensor, factors, dtype))
    layer.axis = _axis(b, node) if scale.size > 1 else int(len(b.shape(node.inputs[0])) > 1)
    return layer.get_output(0)
