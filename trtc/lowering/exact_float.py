"""Float32 arithmetic that is right to the last bit, although TensorRT's division can be a few units off.

A number is split into parts so short that their products are exact, so it does not matter whether a product and a sum
become one fused multiply-add. The parts are cut with Round, which no algebraic simplifier can see through.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, I32
from trtc.ir.nodes import constant_of
from trtc.lowering.exact_int import EXACT_BITS
from trtc.rewrite.builder import Builder
from trtc.targets.limits.types import rough_quotient

HALF_BITS = EXACT_BITS // 2  # the product of two numbers this short is exact
QUOTIENT_DIGITS = 3  # of `HALF_BITS` each, in the long division that gives a remainder
LARGEST_QUOTIENT = 2.0 ** (HALF_BITS * QUOTIENT_DIGITS)
_MAX_ERROR = 8  # a rough quotient is further off only where it is too large to have a fraction


@contextmanager
def in_full_precision(b: Builder) -> Iterator[None]:
    """Nothing that is built inside is ever narrowed to a smaller float."""
    start = len(b.created)
    yield
    for node in b.created[start:]:
        b.full_precision(node.outputs[0])


def last_place(b: Builder, x: ir.Value, bits: int, dtype: ir.DataType = F32) -> ir.Value:
    """The worth of the last of the first `bits` bits of `x`, within the exponents of `dtype`.

    Log may put a value that is next to a power of two on the wrong side of it. Either answer rounds that value alike.
    """
    lowest, highest = int(math.log2(dtype.tiny)), math.frexp(dtype.max)[1] - 1
    with np.errstate(all="ignore"):  # folding a Log would start onnxruntime
        log = b.Log(b.Abs(x)) if (known := constant_of(x)) is None else b.constant(np.log(np.abs(known)))
    exponent = b.Sub(b.Floor(b.Mul(log, 1 / math.log(2))), lowest)
    position = b.Cast(b.Where(b.Greater(exponent, 0), b.Min(exponent, highest - lowest), 0), to=I32)
    places = np.exp2(np.arange(lowest, highest + 1) + 1 - bits).clip(min=F32.tiny)
    return b.Gather(places.astype(np.float32), position)


def roughly_divided(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """A quotient whose last bits do not matter. Rounding a Div would have them corrected."""
    return b.Mul(x, b.Reciprocal(y))


def nearest_multiple(b: Builder, x: ir.Value, unit: ir.Value) -> ir.Value:
    return b.Mul(b.Round(roughly_divided(b, x, unit)), unit)


def halves(b: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Two numbers of `HALF_BITS` bits each, whose sum is `x`."""
    high = nearest_multiple(b, x, last_place(b, x, HALF_BITS))
    return high, b.Sub(x, high)


def less_product(b: Builder, x: ir.Value, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> ir.Value:
    """`x` less the product of two numbers, given as short parts from the largest down. Exact if that is near `x`."""
    for one in left:
        for other in right:
            if (known := constant_of(other)) is None or known.any():
                x = b.Sub(x, b.Mul(one, other))
    return x


def summed(b: Builder, terms: Sequence[ir.Value]) -> ir.Value:
    """A sum that is rounded once: what each addition loses is found by Knuth's TwoSum, and added at the end."""
    total, *others = terms
    losses = []
    with in_full_precision(b):
        for term in others:
            rounded = b.Add(total, term)
            added = b.Sub(rounded, total)
            losses.append(b.Add(b.Sub(total, b.Sub(rounded, added)), b.Sub(term, added)))
            total = rounded
        return b.Add(total, b.Sum(*losses))


def rounds_inexact_quotient(b: Builder, x: ir.Value) -> bool:
    """Whether a tensor is a whole number made from a float32 Div whose last bits TensorRT may get wrong."""
    return (node := x.producer()) is not None and rough_quotient(b.program.analysis, node) is not None


def divided(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The quotient as IEEE 754 rounds it, unless it is within 2**-19 units in the last place of rounding either way."""
    if x.const_value is not None and y.const_value is not None:
        return b.Div(x, y)
    with in_full_precision(b):
        rough = b.Div(x, y)
        error = b.Div(less_product(b, x, halves(b, rough), halves(b, y)), y)
        return b.Where(b.Less(b.Abs(error), b.Abs(rough)), b.Add(rough, error), rough)  # NaN if any is infinite


def divided_near_whole(b: Builder, x: ir.Value, y: ir.Value, offset: float = 0) -> ir.Value:
    """As `divided`, but only next to a whole number plus `offset`. For a constant `y` it is a few pointwise steps."""
    with in_full_precision(b):
        rough = b.Div(x, y)
        near = b.Add(b.Round(b.Sub(rough, offset)), offset) if offset else b.Round(roughly_divided(b, x, y))
        high = nearest_multiple(b, near, b.constant(2.0**HALF_BITS))
        error = b.Div(less_product(b, x, (high, b.Sub(near, high)), halves(b, y)), y)
        return b.Where(b.Less(b.Abs(error), _MAX_ERROR), b.Add(near, error), rough)


def divided_near_ties(b: Builder, x: ir.Value, y: ir.Value, bits: int) -> ir.Value:
    """A number that Round takes to the same integer as the true quotient, or past 2**`bits` if that is.

    It costs a few pointwise steps for each element of `x`; the rest is the size of `y`.
    """
    if (known := constant_of(y)) is not None and (x.const_value is not None or np.isinf(known).any()):
        return b.Div(x, y)  # calibrating a mask of -inf gives an infinite scale, which has no parts
    width = min(HALF_BITS, EXACT_BITS - bits - 2)  # of a part of `y` whose product with a tie is exact
    with in_full_precision(b):
        place, parts, rest = last_place(b, y, width), [], y
        for index in range(math.ceil(EXACT_BITS / width) - 1):
            unit = b.Mul(place, 2.0 ** (-width * index))
            parts.append(nearest_multiple(b, rest, unit))
            rest = b.Sub(rest, parts[-1])
        # Whether a quotient is rounded onto the tie depends only on which multiples of `unit` lie on each side of `y`.
        # Midway between those, the last bits of a division cannot change that.
        midway = b.Add(b.Sum(*parts), b.Mul(b.Sign(rest), b.Mul(unit, 0.5)))
        tie = b.Add(b.Floor(b.Clip(b.Div(x, y), -(2**bits), 2**bits)), 0.5)
        return b.Add(tie, b.Div(less_product(b, x, [tie], [*parts, rest]), midway))
