"""Operators that work on each element alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtc.backend.tensorrt.api import Tensor
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import BOOL, F16, F32, FLOATS
from trtc.ir.nodes import attribute, constant_of, operand, operands
from trtc.rewrite.builder import Builder

_BINARY = {
    "Add": "SUM", "Sum": "SUM", "Sub": "SUB", "Mul": "PROD", "Div": "DIV", "Pow": "POW", "Max": "MAX", "Min": "MIN",
    "And": "AND", "Or": "OR", "Xor": "XOR", "Greater": "GREATER", "Less": "LESS",
}  # fmt: skip

# TensorRT's name, and the attributes that are its alpha and beta.
_ACTIVATIONS = {
    "Elu": ("ELU", "alpha"),
    "HardSigmoid": ("HARD_SIGMOID", "alpha", "beta"),
    "LeakyRelu": ("LEAKY_RELU", "alpha"),
    "Selu": ("SELU", "alpha", "gamma"),
    "Sigmoid": ("SIGMOID",),
    "Softsign": ("SOFTSIGN",),
    "Tanh": ("TANH",),
    "ThresholdedRelu": ("THRESHOLDED_RELU", "alpha"),
}


@converts("Identity")
def identity(net: Network, b: Builder, node: ir.Node) -> Result:
    return node.inputs[0]


@converts("Cast CastLike")
def cast(net: Network, b: Builder, node: ir.Node) -> Result:
    x = node.inputs[0]
    return net.pointwise(node, lambda tensor: net.cast(tensor, b.fact(x).dtype, b.fact(node.outputs[0]).dtype), x)


def _on_elements(net: Network, b: Builder, node: ir.Node, make: Callable[[Tensor], Tensor]) -> Tensor:
    """For the layers that refuse a scalar on TensorRT 8."""
    x = node.inputs[0]
    return net.pointwise(node, make, x) if b.shape(x) else net.reshape(make(net.at_rank(x, 1)), (1,), ())


@converts("Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Not Reciprocal Round Sin Sinh Sqrt Tan")
def unary(net: Network, b: Builder, node: ir.Node) -> Result:
    operation = getattr(net.trt.UnaryOperation, "RECIP" if node.op_type == "Reciprocal" else node.op_type.upper())
    return _on_elements(net, b, node, lambda x: net.add("unary", x, operation))


@converts("Abs Neg Sign")
def signed(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    if b.fact(x).dtype in FLOATS:
        return unary(net, b, node)
    if node.op_type == "Sign":
        return b.Max(b.Min(x, 1), -1)
    return b.Sub(0, x) if node.op_type == "Neg" else b.Max(x, b.Sub(0, x))


@converts(*_BINARY)
def binary(net: Network, b: Builder, node: ir.Node) -> Result:
    combine = functools.partial(net.elementwise, _BINARY[node.op_type])
    return net.pointwise(node, lambda *tensors: functools.reduce(combine, tensors))


@converts("Equal")
def equal(net: Network, b: Builder, node: ir.Node) -> Result:
    if b.fact(node.inputs[0]).dtype == BOOL:
        return b.Not(b.Xor(*node.inputs))
    return net.pointwise(node, functools.partial(net.elementwise, "EQUAL"))


@converts("GreaterOrEqual LessOrEqual")
def or_equal(net: Network, b: Builder, node: ir.Node) -> Result:
    return b.Or(b.op(node.op_type.removesuffix("OrEqual"), *node.inputs), b.Equal(*node.inputs))


@converts("Mean")
def mean(net: Network, b: Builder, node: ir.Node) -> Result:
    return b.Div(b.Sum(*node.inputs), len(node.inputs))


@converts("Mod")
def mod(net: Network, b: Builder, node: ir.Node) -> Result:
    x, y = node.inputs
    if not attribute(node, "fmod"):
        return net.pointwise(
            node, lambda x, y: net.elementwise("SUB", x, net.elementwise("PROD", net.elementwise("FLOOR_DIV", x, y), y))
        )
    quotient = b.Div(x, y)
    if b.fact(x).dtype in FLOATS:
        quotient = b.Mul(b.Sign(quotient), b.Floor(b.Abs(quotient)))
    return b.Sub(x, b.Mul(quotient, y))


@converts("Where")
def where(net: Network, b: Builder, node: ir.Node) -> Result:
    condition, then, otherwise = node.inputs
    if b.fact(then).dtype == BOOL:
        return b.Or(b.And(condition, then), b.And(b.Not(condition), otherwise))
    return net.pointwise(node, functools.partial(net.add, "select"))


@converts("IsNaN")
def is_nan(net: Network, b: Builder, node: ir.Node) -> Result:
    # Every number is one or the other. An optimizer could take `x == x` to be true.
    (x,) = node.inputs
    return b.Not(b.Or(b.Greater(x, 0), b.Less(x, 1)))


@converts("IsInf")
def is_inf(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = operands(node)
    positive, negative = attribute(node, "detect_positive"), attribute(node, "detect_negative")
    # TensorRT 8 can take an infinite constant for a finite one.
    x, largest = b.cast(x, F32), np.finfo(np.float32).max
    if positive == negative:
        return b.Greater(b.Abs(x), largest) if positive else b.Less(b.Abs(x), 0)
    return b.Greater(x, largest) if positive else b.Less(x, -largest)


def _activation(net: Network, b: Builder, node: ir.Node, kind: str, *parameters: float) -> Tensor:
    properties = dict(zip(("alpha", "beta"), parameters))
    chosen = getattr(net.trt.ActivationType, kind)
    return _on_elements(net, b, node, lambda x: net.add("activation", x, chosen, **properties))


@converts(*_ACTIVATIONS)
def activation(net: Network, b: Builder, node: ir.Node) -> Result:
    kind, *names = _ACTIVATIONS[node.op_type]
    return _activation(net, b, node, kind, *(attribute(node, name) for name in names))


@converts("Relu")
def relu(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    return _activation(net, b, node, "RELU") if b.fact(x).dtype in FLOATS else b.Max(x, 0)


@converts("Softplus")
def softplus(net: Network, b: Builder, node: ir.Node) -> Result:
    return _activation(net, b, node, "SOFTPLUS", 1, 1)


@converts("Gelu")
def gelu(net: Network, b: Builder, node: ir.Node) -> Result:
    return _activation(net, b, node, "GELU_TANH" if attribute(node, "approximate") == "tanh" else "GELU_ERF")


@converts("PRelu")
def parametric_relu(net: Network, b: Builder, node: ir.Node) -> Result:
    return net.pointwise(node, functools.partial(net.add, "parametric_relu"))


@converts("Clip")
def clip(net: Network, b: Builder, node: ir.Node) -> Result:
    x, lo, hi = (operand(node, index) for index in range(3))
    limits = [float(array.item()) for array in map(constant_of, (lo, hi)) if array is not None]
    if b.fact(x).dtype in (F16, F32) and len(limits) == 2 and np.isfinite(limits).all() and limits[0] <= limits[1]:
        return _activation(net, b, node, "CLIP", *limits)
    raised = x if lo is None else b.Max(x, lo)
    return raised if hi is None else b.Min(raised, hi)
