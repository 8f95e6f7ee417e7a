"""Bitwise operators, which no TensorRT has, as integer arithmetic. Or, Xor and Not are in integers.pat."""

from __future__ import annotations

import functools
import re

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import BOOL, F32, I32, I64, INTEGERS, UNSIGNED
from trtc.ir.nodes import KEEPS_WIDTH, attribute, operands
from trtc.lowering.exact_int import (
    clamp,
    indicator,
    low_bits,
    require_constants_fit,
    shift_left,
    shift_right,
    shift_right_unsigned,
    span,
)
from trtc.lowering.promotion import narrowed, widened
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_DIGIT = 6  # bits that one look-up combines; the table has 4**_DIGIT entries
_MAX_RUNS = 4  # a mask with more runs of ones than this is cheaper to look up
_FRACTION_BITS, _EXPONENT_BIAS, _SPECIAL_EXPONENT = 23, 127, 255  # of a float32


@legalize("BitwiseAnd", example="(x: i32[n, 3], y: i32[3]) => BitwiseAnd(x, y), BitwiseAnd(x, 54)")
def bitwise_and(b: Edit, node: ir.Node) -> Results:
    """Cut the fields of a constant mask out with Div, and otherwise look up a few bits at a time."""
    if b.fact(node.outputs[0]).dtype not in (I32, I64):
        return None
    require_constants_fit(b, *operands(node))
    x, y = sorted(operands(node), key=lambda value: value.const_value is not None)
    mask = b.fact(y).ints
    if mask and len(mask) == 1 and b.shape(x) == b.shape(node.outputs[0]) and len(_runs(mask[0])) <= _MAX_RUNS:
        result = _masked(b, x, mask[0])
    else:
        result = _looked_up(b, x, y)
    if (last := result.producer()) and last in b.created:
        last.metadata_props[KEEPS_WIDTH] = "1"
    ceilings = [hi for lo, hi in (span(b, x), span(b, y)) if lo >= 0]
    return b.within(result, 0, min(ceilings)) if ceilings else result


@legalize("BitShift", example='on "orin" (x: u8[n, 4], by: u8[4] in 0..7) => BitShift(x, by, direction="LEFT")')
def bit_shift(b: Edit, node: ir.Node) -> Results:
    """Multiply or divide by a power of two."""
    dtype = b.fact(node.outputs[0]).dtype
    x, count = (widened(b, value) for value in operands(node))
    if span(b, count)[0] < 0:
        count = b.Where(b.Less(count, 0), dtype.bitwidth, count)
    count = b.within(clamp(b, count, 0, dtype.bitwidth), 0, dtype.bitwidth)
    right = shift_right_unsigned if dtype in UNSIGNED and dtype.bitwidth == b.fact(x).dtype.bitwidth else shift_right
    return narrowed(b, (shift_left if attribute(node, "direction") == "LEFT" else right)(b, x, count), dtype)


@legalize("BitCast", example="(x: f32[n, 4]) => BitCast(x, to=i32)")
def bit_cast(b: Edit, node: ir.Node) -> Results:
    """Read bits as another type: by a cast between integers, and field by field to or from float32."""
    (x,), wanted = operands(node), ir.DataType(attribute(node, "to"))
    source = b.fact(x).dtype
    if source == wanted or {source, wanted} <= INTEGERS | {BOOL}:
        return b.cast(x, wanted)
    if wanted == F32 and source in INTEGERS:
        return _float_from_bits(b, b.cast(x, I32))
    if source == F32 and wanted in INTEGERS:
        b.assume("a NaN whose bits are read is the usual quiet one")
        return b.cast(_bits_of_float(b, x), wanted)
    raise Decline("only the bits of integers and of float32 can be computed")


def _runs(mask: int) -> list[tuple[int, int]]:
    """Where each run of ones starts and ends; of zeros, in a negative mask."""
    return [each.span() for each in re.finditer("1+", f"{max(mask, ~mask):b}"[::-1])]


def _masked(b: Edit, x: ir.Value, mask: int) -> ir.Value:
    fields = [
        shift_left(b, low_bits(b, shift_right(b, x, start) if start else x, end - start), start)
        for start, end in _runs(mask)
    ]
    kept = functools.reduce(b.Add, fields) if fields else b.Mul(x, 0)
    return kept if mask >= 0 else b.Sub(x, kept)


def _looked_up(b: Edit, x: ir.Value, y: ir.Value) -> ir.Value:
    dtype, spans = b.fact(x).dtype, (span(b, x), span(b, y))
    widths = [hi.bit_length() for lo, hi in spans if lo >= 0]
    table = b.constant(np.bitwise_and.outer(*[np.arange(2**_DIGIT)] * 2).ravel(), dtype)
    digits = []
    for _ in range(0, max(min(widths, default=dtype.bitwidth), 1), _DIGIT):
        digits.append(b.Gather(table, b.Add(b.Mul(low_bits(b, x, _DIGIT), 2**_DIGIT), low_bits(b, y, _DIGIT))))
        x, y = shift_right(b, x, _DIGIT), shift_right(b, y, _DIGIT)
    return functools.reduce(lambda total, digit: b.Add(b.Mul(total, 2**_DIGIT), digit), reversed(digits))


def _binades() -> Array:
    """The power of two that each value of the exponent field scales by."""
    exponents = np.arange(_SPECIAL_EXPONENT + 1).clip(1, _SPECIAL_EXPONENT - 1) - _EXPONENT_BIAS
    return np.asarray(np.exp2(exponents), np.float32)


def _float_from_bits(b: Edit, bits: ir.Value) -> ir.Value:
    exponent, fraction = low_bits(b, shift_right(b, bits, _FRACTION_BITS), 8), low_bits(b, bits, _FRACTION_BITS)
    significand = b.Add(b.Mul(b.Cast(fraction, to=F32), 2.0**-_FRACTION_BITS), b.Cast(b.Greater(exponent, 0), to=F32))
    special = b.Where(b.Equal(fraction, 0), np.float32("inf"), np.float32("nan"))
    size = b.Where(b.Equal(exponent, _SPECIAL_EXPONENT), special, b.Mul(significand, b.Gather(_binades(), exponent)))
    return b.Mul(size, b.Where(b.Less(bits, 0), np.float32(-1), np.float32(1)))


def _bits_of_float(b: Edit, x: ir.Value) -> ir.Value:
    size, binades = b.Abs(x), b.constant(_binades())
    exponent = b.constant(0, I32)
    for bit in reversed(range(8)):  # a binary search for the last power of two that is at most `size`
        guess = b.Add(exponent, 2**bit)
        exponent = b.Where(b.Less(size, b.Gather(binades, guess)), exponent, guess)
    exponent = clamp(b, exponent, 1, _SPECIAL_EXPONENT - 1)
    # The significand's leading 1 carries into the exponent field. A subnormal has none, which leaves that field 0.
    significand = b.Cast(b.Mul(b.Div(size, b.Gather(binades, exponent)), 2.0**_FRACTION_BITS), to=I32)
    finite = b.Add(shift_left(b, b.Sub(exponent, 1), _FRACTION_BITS), significand)
    infinity, nan = np.array([np.inf, np.nan], np.float32).view(np.int32)
    bits = b.Where(b.Less(size, np.inf), finite, b.Where(b.Greater(size, 0), infinity, nan))
    is_negative = b.Or(b.Less(x, 0), b.Less(b.Reciprocal(x), 0))  # the second is for -0
    return b.Add(bits, shift_left(b, indicator(b, is_negative, bits), 31))
