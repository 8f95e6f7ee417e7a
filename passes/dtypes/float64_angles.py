"""Angles that a model computes in float64, as rotary embeddings do, because float32 loses the phase of a large one."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, F64
from trtc.lowering.angles import ANGLE_OPS, reduced_angle
from trtc.lowering.exact_float import HALF_BITS, halves, in_full_precision
from trtc.lowering.promotion import narrowed, widened
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array


@legalize(*ANGLE_OPS, example='on "orin" (x: i32[n] in 0..10**6) => Cast(Sin(Mul(Cast(x, to=f64), 0.7)), to=f32)')
def angle_within_a_turn(b: Edit, node: ir.Node) -> Results:
    """Reduce a float64 angle, a tensor times a constant, modulo 2 pi before it is rounded to float32."""
    if (found := reduced_angle(b, node)) is None:
        return None
    x, turns = found
    is_first = x is not node.inputs[0]

    def times(part: ir.Value, constant: Array) -> ir.Value:
        pair = part, b.constant(constant, F32)
        return b.Mul(*pair) if node.op_type == "Div" else b.copy(node, pair[::-1] if is_first else pair)[0]

    def fraction(amount: ir.Value) -> ir.Value:
        return b.Sub(amount, b.Round(amount))

    with in_full_precision(b):
        narrow, first = widened(b, x), _leading_bits(turns)
        second, parts = _leading_bits(turns - first), halves(b, narrow)
        exact = (fraction(times(part, constant)) for part in parts for constant in (first, second))
        angle = b.Mul(fraction(functools.reduce(b.Add, exact, times(narrow, turns - first - second))), math.tau)
    return narrowed(b, angle, F64)


def _leading_bits(array: Array) -> Array:
    fractions, exponents = np.frexp(array)
    return np.asarray(np.ldexp(np.round(fractions * 2**HALF_BITS), exponents - HALF_BITS))
