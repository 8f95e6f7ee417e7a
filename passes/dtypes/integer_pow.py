"""Pow of integers and of mixed types, which TensorRT has only for two floats of one type."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import F32, I32, LIMITS
from trtc.ir.nodes import operands
from trtc.lowering.exact_int import clamp, low_bits, span
from trtc.lowering.promotion import is_missing
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_POW_ERROR = 2.0**-20  # of a float32 power, relative to its size


@legalize("Pow", example="(x: i32[n, 4] in -5..5, y: i32[4] in 0..9) => Pow(x, y), Pow(Cast(x, to=f32), y)")
def mixed_power(b: Edit, node: ir.Node) -> Results:
    """Raise a float by an exponent cast to its type, and an integer by repeated squaring."""
    base, exponent = operands(node)
    dtype, exponent_dtype = b.fact(base).dtype, b.fact(exponent).dtype
    if is_missing(b, dtype) or is_missing(b, exponent_dtype):
        return None
    if dtype not in LIMITS:
        return b.cast(b.Pow(b.cast(base, F32), b.cast(exponent, F32)), dtype) if dtype != exponent_dtype else None
    if b.fact(node.outputs[0]).shape is None:
        raise Decline("an operand's rank is unknown")
    if exponent_dtype in LIMITS:
        return _integer_power(b, base, exponent, node)
    exponent = b.cast(exponent, F32)
    whole = _integer_power(b, base, b.Cast(exponent, to=I32), node)
    # A root that is a whole number must not be truncated from just below it.
    root = b.Mul(b.full_precision(b.Pow(b.Cast(base, to=F32), exponent)), 1 + _POW_ERROR)
    return b.Where(b.Equal(b.Floor(exponent), exponent), whole, b.Cast(root, to=dtype))


def _integer_power(b: Edit, base: ir.Value, exponent: ir.Value, node: ir.Node) -> ir.Value:
    dtype, (lo, hi) = b.fact(base).dtype, span(b, exponent)
    if lo == hi > 0 and b.shape(base) == b.shape(node.outputs[0]):
        result = base
        for bit in f"{lo:b}"[1:]:
            result = b.Mul(result, result)
            result = b.Mul(result, base) if bit == "1" else result
        return result
    # Beyond the type's width every base but 0, 1 and -1 overflows, and for those only the parity matters.
    rest = b.Abs(exponent)
    if max(-lo, hi) >= dtype.bitwidth:
        rest = b.Add(b.Mul(clamp(b, b.Div(rest, 2), 0, dtype.bitwidth // 2 - 1), 2), low_bits(b, rest, 1))
    result, square = b.constant(1, dtype), base
    for _ in range(min(max(-lo, hi, 1), dtype.bitwidth - 1).bit_length()):
        result = b.Where(b.Equal(low_bits(b, rest, 1), 1), b.Mul(result, square), result)
        rest, square = b.Div(rest, 2), b.Mul(square, square)
    return b.Where(b.And(b.Less(exponent, 0), b.Greater(b.Abs(base), 1)), 0, result) if lo < 0 else result
