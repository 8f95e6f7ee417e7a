"""Exact integer arithmetic on int32 and int64 tensors, from the Add, Mul, Div and comparisons that TensorRT has.

Overflow wraps around. No constant here needs more than 32 bits, so what is built suits TensorRT 8 as well.
"""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import I32, I64, LIMITS, fits
from trtc.rewrite.builder import Builder, Decline

EXACT_BITS = 24  # float32 holds every integer of up to this many bits
_STEP = 30  # the longest shift whose factor is an int32


def span(b: Builder, x: ir.Value) -> tuple[int, int]:
    """The least and the most that an element can be."""
    if (bounds := b.fact(x).value_range) is None:
        raise Decline("an operand's type is unknown")
    return int(bounds[0]), int(bounds[1])


def magnitude(b: Builder, x: ir.Value) -> int:
    lo, hi = span(b, x)
    return max(-lo, hi)


def has_int64(b: Builder) -> bool:
    return b.program.target is None or b.program.target.has_int64


def require_constants_fit(b: Builder, *values: ir.Value) -> None:
    """Taking a wide constant apart would only hide from TensorRT 8 that the result needs 64 bits."""
    constants = [b.fact(value) for value in values if value.const_value is not None]
    if not has_int64(b) and any(fact.dtype == I64 and not fits(fact.bounds or (0, 0), I32) for fact in constants):
        raise Decline("a constant needs more than the 32 bits that the target's integers have")


def indicator(b: Builder, condition: ir.Value, like: ir.Value) -> ir.Value:
    """1 where `condition` holds and 0 elsewhere, in the type of `like`."""
    return b.Cast(condition, to=b.fact(like).dtype)


def clamp(b: Builder, x: ir.Value, lo: int, hi: int) -> ir.Value:
    least, most = span(b, x)
    raised = b.Max(x, lo) if least < lo else x
    return b.Min(raised, hi) if most > hi else raised


def shift_left(b: Builder, x: ir.Value, count: ir.Value | int) -> ir.Value:
    for factor in _powers_of_two(b, count, x):
        x = b.Mul(x, factor)
    return x


def shift_right(b: Builder, x: ir.Value, count: ir.Value | int) -> ir.Value:
    """Division by 2**count, rounded down."""
    # Div rounds towards zero. For a negative x, the floor of x / n is that of (x + 1) / n, less 1.
    negative = indicator(b, b.Less(x, 0), x) if span(b, x)[0] < 0 else None
    result = x if negative is None else b.Add(x, negative)
    for factor in _powers_of_two(b, count, x):
        result = b.Div(result, factor)
    return result if negative is None else b.Sub(result, negative)


def shift_right_unsigned(b: Builder, x: ir.Value, count: ir.Value | int) -> ir.Value:
    """The shift that fills with zeros."""
    shifted = shift_right(b, x, count)
    if span(b, x)[0] >= 0:
        return shifted
    width = b.fact(x).dtype.bitwidth
    rest = width - count if isinstance(count, int) else b.Sub(width, count)
    return b.Add(shifted, shift_left(b, indicator(b, b.Less(x, 0), x), rest))


def low_bits(b: Builder, x: ir.Value, count: int) -> ir.Value:
    """`x` modulo 2**count."""
    lo, hi = span(b, x)
    if count >= b.fact(x).dtype.bitwidth or (lo >= 0 and hi < 2**count):
        return x
    result = b.Sub(x, shift_left(b, shift_right(b, x, count), count))
    return b.within(result, 0, 2**count - 1)


def wrapped(b: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """What a cast to the narrower `dtype` and back would give."""
    lo, hi = LIMITS[dtype]
    if fits(span(b, x), dtype) or dtype.bitwidth >= b.fact(x).dtype.bitwidth:
        return x
    return b.within(b.Add(low_bits(b, b.Sub(x, lo), dtype.bitwidth), lo), lo, hi)


def less_unsigned(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The comparison of two bit patterns as unsigned numbers."""
    signs_agree = b.Equal(indicator(b, b.Less(x, 0), x), indicator(b, b.Less(y, 0), y))
    return b.Or(b.And(signs_agree, b.Less(x, y)), b.And(b.Not(signs_agree), b.Less(y, x)))


def divide_unsigned(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The quotient of two bit patterns as unsigned numbers: that of half of `x`, doubled, is at most 1 short."""
    estimate = b.Mul(b.Div(shift_right_unsigned(b, x, 1), y), 2)
    if span(b, y)[0] < 0:
        estimate = b.Where(b.Less(y, 0), 0, estimate)
    is_short = b.Not(less_unsigned(b, b.Sub(x, b.Mul(estimate, y)), y))
    return b.Add(estimate, indicator(b, is_short, x))


def _powers_of_two(b: Builder, count: ir.Value | int, like: ir.Value) -> list[ir.Value]:
    """Factors whose product is 2**count. A count that is a tensor must lie between 0 and 64."""
    dtype = b.fact(like).dtype
    if isinstance(count, int):
        return [b.constant(2 ** min(count - done, _STEP), dtype) for done in range(0, count, _STEP)]
    table = b.constant([2**power for power in range(_STEP + 1)], dtype)
    most = min(max(span(b, count)[1], 1), dtype.bitwidth)
    return [b.Gather(table, clamp(b, b.Sub(count, done), 0, _STEP)) for done in range(0, most, _STEP)]
