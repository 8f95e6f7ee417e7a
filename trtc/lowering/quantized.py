"""Quantized arithmetic in floats and integers, step for step as onnxruntime does it, so that ties round alike."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, I32, LIMITS, U8
from trtc.ir.nodes import constant_of
from trtc.lowering.exact_int import span
from trtc.lowering.promotion import compact_floats, narrowed
from trtc.lowering.tensor_ops import along
from trtc.rewrite.builder import Builder, Decline

UINT8_MIDDLE = 128


def quantized(b: Builder, steps: ir.Value, zero_point: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    """A real number of steps as the quantized type. The zero point is added after rounding, which matters for ties."""
    if not dtype.is_integer():
        raise Decline("only quantization to integers is supported")
    whole = b.Round(b.full_precision(steps))
    shifted = whole if zero_point is None else b.Add(whole, as_floats(b, zero_point))
    return narrowed(b, b.Clip(shifted, int(dtype.min), int(dtype.max)), dtype, lossless=True)


def as_floats(b: Builder, x: ir.Value | None) -> ir.Value:
    """Integers as float32; 0 for an absent zero point. A constant stays one, however large."""
    if x is None:
        return b.constant(0.0)
    array = constant_of(x)
    return b.cast(x, F32) if array is None else b.constant(array.astype(np.float32))


def centered_floats(b: Builder, x: ir.Value, zero_point: ir.Value | None, compact: bool = True) -> ir.Value:
    """`x` less its zero point, as float32. With `compact`, large weights stay stored in a small type."""
    array, dtype, offset = constant_of(x), b.fact(x).dtype, as_floats(b, zero_point)
    if array is None or not compact or not dtype.is_integer():
        return b.Sub(as_floats(b, x), offset)
    middle = UINT8_MIDDLE if dtype == U8 else 0
    return b.Sub(compact_floats(b, array.astype(np.int32) - middle), b.Sub(offset, middle))


def centered(b: Builder, x: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    """`x` less its zero point, as int32."""
    if b.fact(x).dtype not in LIMITS:
        raise Decline("only quantization to integers is supported")
    array, offset = constant_of(x), np.int32(0) if zero_point is None else constant_of(zero_point)
    if array is not None and offset is not None:
        return b.constant(array.astype(np.int32) - offset.astype(np.int32))
    wide = b.within(b.cast(x, I32), *span(b, x))
    return wide if zero_point is None else b.Sub(wide, b.cast(zero_point, I32))


def per_axis(b: Builder, parameter: ir.Value, axis: int, rank: int) -> ir.Value:
    """A scale or zero point, shaped to broadcast along `axis` if it is a vector."""
    shape = b.shape(parameter)
    if len(shape) != 1:
        return parameter
    return b.reshape(parameter, ()) if shape == (1,) else along(b, parameter, 0, rank - axis % rank)
