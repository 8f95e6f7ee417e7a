"""Quantized models. Symmetric int8 Q/DQ is left for TensorRT's int8 kernels, and the rest is computed exactly."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, I8, I32, U8, UNDEFINED
from trtc.ir.nodes import attribute, attributes, operand, operands, producer
from trtc.lowering.exact_float import divided, divided_near_ties
from trtc.lowering.limb_matmul import exact_product, mass_of
from trtc.lowering.promotion import narrowed
from trtc.lowering.quantized import (
    UINT8_MIDDLE,
    as_floats,
    centered,
    centered_floats,
    per_axis,
    quantized,
    quantized_by,
    to_int8,
)
from trtc.lowering.tensor_ops import positions
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"

_BELOW_EVERY_STEP = -(2.0**32)


@legalize(_Q, _DQ)
def symmetric_int8(b: Edit, node: ir.Node) -> Results:
    """Spell a symmetric Q/DQ the way that TensorRT reads it. uint8 about 128 is int8 about 0."""
    x = operands(node)[0]
    if not _is_symmetric(b, node):
        return None
    if node.op_type == _DQ:
        is_unsigned = b.fact(x).dtype == U8
        result = _as_int8(b, node, to_int8(b, x) if is_unsigned else x)
    elif b.fact(node.outputs[0]).dtype == I8:
        result = _as_int8(b, node, x)
    else:
        readers = node.outputs[0].consumers()
        if not all(each.op_type == _DQ and _is_symmetric(b, each) for each in readers):
            return None
        signed = _as_int8(b, node, x)
        for reader in readers:
            b.replace(reader.outputs[0], _as_int8(b, reader, signed))
        result = None
    b.require_legal()
    return result


@legalize(_Q)
def quantize_in_floats(b: Edit, node: ir.Node) -> Results:
    """Divide, round and clip."""
    if attribute(node, "precision") not in (UNDEFINED, F32):
        raise Decline("it asks for a division in another precision than float32")
    x, dtype = b.cast(operands(node)[0], F32), b.fact(node.outputs[0]).dtype
    scale, zero_point = _parameters(b, node)
    if dtype.is_floating_point():
        steps = divided(b, x, scale)
        shifted = steps if zero_point is None else b.Add(steps, zero_point)
        return b.Cast(shifted, to=dtype, saturate=attribute(node, "saturate"))
    steps = divided_near_ties(b, x, scale, dtype.bitwidth)
    # onnxruntime makes NaN the lowest step, and a model may count on Q/DQ to get rid of it.
    numbers = b.Where(b.Greater(b.full_precision(steps), _BELOW_EVERY_STEP), steps, _BELOW_EVERY_STEP)
    return quantized(b, numbers, zero_point, dtype)


@legalize("Cast")
def read_quantized(b: Edit, node: ir.Node) -> Results:
    """TensorRT's own int8 can only be dequantized, so any other reader gets the integers computed in floats."""
    if (source := producer(node.inputs[0], _Q)) is None:
        return None
    integers = quantize_in_floats.function(b, source)
    assert isinstance(integers, ir.Value)
    return b.copy(node, [integers])


@legalize(_DQ)
def dequantize_in_floats(b: Edit, node: ir.Node) -> Results:
    """Subtract the zero point and multiply."""
    (result,), (scale, zero_point) = node.outputs, _parameters(b, node)
    # A convolution's fast kernels need its weights as they are, so only other weights are stored compactly.
    compact = not any(reader.op_type.startswith("Conv") for reader in result.consumers())
    real = b.Mul(centered_floats(b, operands(node)[0], zero_point, compact), scale)
    return narrowed(b, real, b.fact(result).dtype)


@legalize("DynamicQuantizeLinear")
def dynamic_quantize(b: Edit, node: ir.Node) -> Results:
    """Spread the range of the data, widened to include 0, over 256 steps."""
    (x,) = operands(node)
    lo, hi = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Equal(hi, lo), 1, divided(b, b.full_precision(b.Sub(hi, lo)), b.constant(255.0)))
    zero_point = quantized_by(b, b.Neg(lo), scale, None, U8)
    return [quantized_by(b, x, scale, zero_point, U8), scale, zero_point]


@legalize("MatMulInteger")
def matmul_integer(b: Edit, node: ir.Node) -> Results:
    """Subtract the zero points and multiply as int32."""
    x, y, x_zero, y_zero = (operand(node, index) for index in range(4))
    assert x is not None and y is not None
    return b.MatMul(centered(b, x, x_zero and per_axis(b, x_zero, 0, 2)), centered(b, y, y_zero))


@legalize("QLinearMatMul")
def quantized_matmul(b: Edit, node: ir.Node) -> Results:
    """Multiply as integers, and scale the sums to the result's steps."""
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = operands(node)
    sums = b.Cast(b.MatMulInteger(x, y, x_zero, y_zero), to=F32)
    ratio = divided(b, b.Mul(per_axis(b, b.cast(x_scale, F32), 0, 2), b.cast(y_scale, F32)), b.cast(scale, F32))
    return quantized(b, b.Mul(sums, ratio), zero_point, b.fact(zero_point).dtype)


@legalize("ConvInteger")
def conv_integer(b: Edit, node: ir.Node) -> Results:
    """Subtract the zero points and convolve limb by limb in f32."""
    x, w, x_zero, w_zero = (operand(node, index) for index in range(4))
    assert x is not None and w is not None
    shape = b.shape(w)
    weights = centered(b, w, w_zero and per_axis(b, w_zero, 0, len(shape)))

    def convolve(*pair: ir.Value) -> ir.Value:
        # Winograd and FFT kernels leave a whole number slightly off.
        return b.Round(b.full_precision(b.Conv(*pair, **attributes(node))))

    terms, mass = math.prod(map(b.upper, shape[1:])), mass_of(weights, tuple(range(1, len(shape))))
    return exact_product(b, convolve, centered(b, x, x_zero), weights, terms, I32, mass, compact=False)


@legalize("QLinearConv")
def quantized_conv(b: Edit, node: ir.Node) -> Results:
    """Convolve as integers, and scale the sums to the result's steps."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = operands(node)
    rank = len(b.shape(w))
    sums = b.ConvInteger(x, w, x_zero, w_zero, **attributes(node))
    sums = b.Add(sums, per_axis(b, bias[0], 1, rank)) if bias else sums
    ratio = per_axis(b, divided(b, b.Mul(x_scale, w_scale), scale), 1, rank)
    return quantized(b, b.Mul(b.Cast(sums, to=F32), ratio), zero_point, b.fact(zero_point).dtype)


def _is_symmetric(b: Edit, node: ir.Node) -> bool:
    dtype = b.fact(node.outputs[0] if node.op_type == _Q else node.inputs[0]).dtype
    zero_point, middle = operand(node, 2), UINT8_MIDDLE if dtype == U8 else 0
    is_centered = middle == 0 if zero_point is None else b.fact(zero_point).bounds == (middle, middle)
    return dtype in (I8, U8) and is_centered and operands(node)[1].const_value is not None


def _as_int8(b: Edit, node: ir.Node, x: ir.Value) -> ir.Value:
    scale = operands(node)[1]
    zero_point, axis = np.zeros(b.array(scale).shape, np.int8), attribute(node, "axis")
    # The default axis is written from the back, so that it is written at all.
    axis = axis - len(b.shape(x)) if axis == 1 and zero_point.size > 1 else axis
    real_type = {"output_dtype": None} if node.op_type == _Q else {}
    return b.copy(node, [x, scale, zero_point], axis=axis, **real_type)[0]


def _parameters(b: Edit, node: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    """The scale and zero point as float32, shaped to broadcast against the data."""
    x, scale, *zero_point = operands(node)
    axis, block = attribute(node, "axis"), attribute(node, "block_size")

    def spread(parameter: ir.Value) -> ir.Value:
        floats = as_floats(b, parameter)
        if not block:
            return b.reshape(floats, ()) if b.fact(floats).size == 1 else per_axis(b, floats, axis, len(b.shape(x)))
        return b.Gather(floats, b.Div(positions(b, b.shape(x)[axis]), block), axis=axis)

    return spread(scale), spread(zero_point[0]) if zero_point else None
