"""Operators that make a tensor from sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.backend.tensorrt.api import Layer
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import F32, FLOATS, I32, I64
from trtc.ir.nodes import attribute
from trtc.lowering.indices import positions, step_count
from trtc.rewrite.builder import Builder


@converts("Shape")
def shape_of(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    if "start" not in node.attributes and "end" not in node.attributes:
        return net.add("shape", net[x])
    return b.constant(list(b.shape(x)[attribute(node, "start") : attribute(node, "end")]), I64)


@converts("Size")
def size_of(net: Network, b: Builder, node: ir.Node) -> Result:
    return b.constant(dims.product(b.shape(node.inputs[0])), I64)


@converts("ConstantOfShape")
def constant_of_shape(net: Network, b: Builder, node: ir.Node) -> Result:
    given, shape = attribute(node, "value"), net.elements(node.inputs[0])
    element = b.constant(np.float32(0) if given is None else given.numpy().reshape(()))
    zeros = [0] * len(shape)
    return net.slice(net.at_rank(element, len(shape)), zeros, shape, zeros) if shape else element


def _fill(net: Network, shape: Sequence[Dim], operation: str, dtype: ir.DataType, **properties: float) -> Layer:
    layer = net.adopt(net.api.add_fill(net.definition, [1] * len(shape), operation, dtype), **properties)
    net.set_sizes(layer, 0, "shape", shape)
    return layer


@converts("Range")
def range_(net: Network, b: Builder, node: ir.Node) -> Result:
    start, limit, delta = node.inputs
    dtype = b.fact(start).dtype
    if dtype in FLOATS:
        (count,) = net.elements(b.Max(b.Cast(b.Ceil(b.Div(b.Sub(limit, start), delta)), to=I64), 0))
    else:
        count = step_count(*(net.elements(value)[0] for value in node.inputs))
    if b.fact(start).ints == (0,) and b.fact(delta).ints == (1,):
        layer = _fill(net, [count], "LINSPACE", I32)
        layer.set_input(1, net[b.constant(0, I32)])
        layer.set_input(2, net[b.constant([1], I32)])
        return net.cast(layer.get_output(0), I32, dtype)
    return b.Add(b.Mul(b.cast(positions(b, count), dtype), delta), start)


@converts("EyeLike")
def eye_like(net: Network, b: Builder, node: ir.Node) -> Result:
    rows, columns = b.shape(node.inputs[0])
    diagonal = b.Sub(positions(b, columns), positions(b, rows, 1))
    return b.cast(b.Equal(diagonal, attribute(node, "k")), b.fact(node.outputs[0]).dtype)


@converts("OneHot")
def one_hot(net: Network, b: Builder, node: ir.Node) -> Result:
    """A comparison, which fuses with its neighbours as the OneHot layer does not."""
    indices, _, values = node.inputs
    assert indices is not None
    shape = b.shape(node.outputs[0])
    axis = attribute(node, "axis") % len(shape)
    offset = b.Sub(positions(b, shape[axis], len(shape) - 1 - axis), b.Unsqueeze(b.cast(indices, I32), [axis]))
    return b.Where(b.Or(b.Equal(offset, 0), b.Equal(offset, shape[axis])), b.Gather(values, 1), b.Gather(values, 0))


@converts("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(net: Network, b: Builder, node: ir.Node) -> Result:
    """TensorRT chooses the seed."""
    shape, dtype = b.shape(node.outputs[0]), b.fact(node.outputs[0]).dtype
    kind, *names = ("RANDOM_NORMAL", "mean", "scale") if "Normal" in node.op_type else ("RANDOM_UNIFORM", "low", "high")
    alpha, beta = (attribute(node, name) for name in names)
    drawn = _fill(net, shape or (1,), kind, F32, alpha=alpha, beta=beta).get_output(0)
    return net.cast(net.reshape(drawn, shape or (1,), shape), F32, dtype)
