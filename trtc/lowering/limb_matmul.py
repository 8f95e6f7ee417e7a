"""Integer MatMul and Conv, computed exactly by float32 ones."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.nodes import constant_of
from trtc.lowering.exact_int import EXACT_BITS, magnitude, require_constants_fit
from trtc.lowering.promotion import compact_floats
from trtc.lowering.tensor_ops import sliced
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.program import Edit

_TF32_BITS = 11  # TensorRT rounds the operands of a float32 MatMul or Conv to this many bits, unless told not to
_SHORT = 8  # so few terms take fewer layers one by one than limbs would


def exact_matmul(b: Edit, x: ir.Value, y: ir.Value) -> ir.Value:
    """The MatMul of int32 or int64 matrices, by layers that TensorRT has."""
    require_constants_fit(b, x, y)
    if isinstance(inner := b.shape(x)[-1], int) and 0 < inner <= _SHORT:
        terms = (b.Mul(sliced(b, x, -1, i, i + 1), sliced(b, y, -2, i, i + 1)) for i in range(inner))
        return functools.reduce(b.Add, terms)

    def multiply(*pair: ir.Value) -> ir.Value:
        return b.full_precision(b.MatMul(*pair))

    return by_limbs(b, multiply, x, y, b.upper(inner), b.fact(x).dtype, mass_of(y, -2))


def by_limbs(
    b: Builder,
    multiply: Callable[[ir.Value, ir.Value], ir.Value],
    x: ir.Value,
    y: ir.Value,
    terms: int,
    dtype: ir.DataType,
    mass: int | None = None,
    compact: bool = True,
) -> ir.Value:
    """`multiply(x, y)`, which adds up to `terms` products for each result, as `dtype` and wrapping around as that does.

    Each operand is cut into limbs so short that no float sum is ever rounded, and the partial results are added as
    integers. Memory stays that of the operands and the result, times the number of limbs.
    `mass` is the most that the absolute values of `y` in one sum add up to. `compact` stores constants in a small type.
    """
    x_bits, y_bits = _limb_widths(magnitude(b, x), magnitude(b, y), terms, mass or terms * magnitude(b, y))
    lefts, rights = _limbs(b, x, x_bits, compact), _limbs(b, y, y_bits, compact)
    by_shift = defaultdict(list)
    for (i, left), (j, right) in itertools.product(enumerate(lefts), enumerate(rights)):
        if (shift := i * x_bits + j * y_bits) < dtype.bitwidth:
            by_shift[shift].append(b.Cast(multiply(left, right), to=dtype))
    shifts = sorted(by_shift, reverse=True)
    total = functools.reduce(b.Add, by_shift[shifts[0]])
    for higher, shift in itertools.pairwise(shifts):
        total = functools.reduce(b.Add, by_shift[shift], b.Mul(total, 2 ** (higher - shift)))
    return total


def mass_of(weights: ir.Value, axes: int | tuple[int, ...]) -> int | None:
    """For `by_limbs`: the largest sum of a constant's absolute values along `axes`."""
    array = constant_of(weights)
    return None if array is None else int(np.abs(array, dtype=np.float64).sum(axes).max(initial=0))


def _limbs(b: Builder, x: ir.Value, bits: int, compact: bool) -> list[ir.Value]:
    """The digits of `x` in base 2**bits as float32, lowest first. Each has the sign of `x`."""
    count, base = _limb_count(magnitude(b, x), bits), 2**bits
    if (array := constant_of(x)) is not None:
        digits = []
        for _ in range(count - 1):
            digits.append(np.fmod(array, base))
            array = (array - digits[-1]) // base
        return [compact_floats(b, each) if compact else b.constant(each, F32) for each in (*digits, array)]
    found = []
    for _ in range(count - 1):
        rest = b.Div(x, base)
        found.append(b.Cast(b.Sub(x, b.Mul(rest, base)), to=F32))
        x = rest
    return [*found, b.Cast(x, to=F32)]


def _limb_count(size: int, bits: int) -> int:
    return next(count for count in itertools.count(1) if size <= 2 ** (bits * count))


def _limb_widths(x_size: int, y_size: int, terms: int, mass: int) -> tuple[int, int]:
    """The widths that take the fewest float layers."""
    exact = [
        (_limb_count(x_size, i) * _limb_count(y_size, j), -j, i)
        for i, j in itertools.product(range(1, _TF32_BITS + 1), repeat=2)
        if min(x_size, 2**i) * min(terms * min(y_size, 2**j), mass) <= 2**EXACT_BITS
    ]
    if not exact:
        raise Decline(f"a sum of {terms} products cannot be kept exact in float32")
    _, negated_y_bits, x_bits = min(exact)
    return x_bits, -negated_y_bits
