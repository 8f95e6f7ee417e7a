"""The remainder of floats, by a long division in which no product is rounded."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import BF16, F16, F32
from trtc.ir.nodes import attribute, operands
from trtc.lowering.exact_float import HALF_BITS, QUOTIENT_DIGITS, halves, in_full_precision, less_product
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_BASE = 2.0**HALF_BITS  # a digit of the quotient times half of the divisor's 24 bits fits a float32
_LARGEST_SPLIT = 2.0**127  # its high half cannot round up to infinity


@legalize("Mod", example="(x: f32[n, 4] in -1e6..1e6) => Mod(x, 0.7, fmod=1)")
def float_remainder(b: Edit, node: ir.Node) -> Results:
    """The remainder with the sign of the dividend, which an infinite divisor leaves alone."""
    dtype = b.fact(node.outputs[0]).dtype
    if not attribute(node, "fmod") or dtype not in (F16, BF16, F32):
        return None
    top, bottom = (b.cast(each, F32) for each in operands(node))
    size, step = b.Abs(top), b.Abs(bottom)
    with in_full_precision(b):
        high, _ = halves(b, b.Min(step, _LARGEST_SPLIT))
        parts, rest = (high, b.Sub(step, high)), size
        for place in (_BASE**power for power in reversed(range(QUOTIENT_DIGITS))):
            digit = b.Floor(b.Add(b.Div(b.Div(rest, place), step), 0.5))  # the next makes up for one that is off
            rest = less_product(b, rest, [b.Mul(digit, place)], parts)
    settled = b.Where(b.Less(rest, 0), b.Add(rest, step), rest)
    return b.cast(b.Where(b.Less(size, step), top, b.Where(b.Less(top, 0), b.Neg(settled), settled)), dtype)
