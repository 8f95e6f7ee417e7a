"""Symmetric Q/DQ for TensorRT's int8 kernels, and ConvInteger. The other operators are in quantization.pat."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import I8, I32, U8
from trtc.ir.nodes import attribute, attributes, operand, operands
from trtc.lowering.limb_matmul import by_limbs, mass_of
from trtc.lowering.quantized import UINT8_MIDDLE, centered, per_axis
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


@legalize(_Q, _DQ, example='on "orin" (w: const u8[4]) => DequantizeLinear(w, 0.1, tensor(128, u8))')
def symmetric_int8(b: Edit, node: ir.Node) -> Results:
    """Put a symmetric Q/DQ in the form that TensorRT accepts. uint8 about 128 is int8 about 0."""
    x = operands(node)[0]
    if not _is_symmetric(b, node):
        return None
    if node.op_type == _DQ:
        if b.fact(x).dtype == U8:
            x = b.constant((b.array(x).astype(np.int16) - UINT8_MIDDLE).astype(np.int8))
        result = _as_int8(b, node, x)
    elif b.fact(node.outputs[0]).dtype == I8:
        result = _as_int8(b, node, x)
    else:
        consumers = node.outputs[0].consumers()
        if not all(each.op_type == _DQ and _is_symmetric(b, each) for each in consumers):
            return None
        signed = _as_int8(b, node, x)
        for consumer in consumers:
            b.replace(consumer.outputs[0], _as_int8(b, consumer, signed))
        result = None
    b.require_legal()
    return result


@legalize("ConvInteger", example="(x: u8[n, 2, 5], w: const u8[2, 2, 3], z: u8[]) => ConvInteger(x, w, z)")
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
    return by_limbs(b, convolve, centered(b, x, x_zero), weights, terms, I32, mass, compact=False)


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
