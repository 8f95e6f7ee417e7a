"""The remainder of floats, by a long division in which no product is rounded."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import BF16, F16, F32
from trtc.ir.nodes import attribute, operands
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_BASE = 2.0**12  # a digit of the quotient times half of the divisor's 24 bits fits a float32
_DIGITS = 3
_LARGEST_SPLIT = 2.0**115  # times the base, this is still finite


@legalize("Mod")
def float_remainder(b: Edit, node: ir.Node) -> Results:
    """The remainder with the sign of the dividend, which an infinite divisor leaves alone."""
    dtype = b.fact(node.outputs[0]).dtype
    if not attribute(node, "fmod") or dtype not in (F16, BF16, F32):
        return None
    top, bottom = (b.cast(each, F32) for each in operands(node))
    size, step = b.Abs(top), b.Abs(bottom)
    halves, rest = _halves(b, step), size
    for place in (_BASE**power for power in reversed(range(_DIGITS))):
        times = b.Mul(b.Floor(b.Add(b.Div(b.Div(rest, place), step), 0.5)), place)
        for half in halves:
            rest = b.full_precision(b.Sub(rest, b.full_precision(b.Mul(times, half))))
    settled = b.Where(b.Less(rest, 0), b.Add(rest, step), rest)
    return b.cast(b.Where(b.Less(size, step), top, b.Where(b.Less(top, 0), b.Neg(settled), settled)), dtype)


def _halves(b: Edit, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Veltkamp's split into two numbers of 12 bits each, whose sum is `x`."""
    finite = b.Min(x, _LARGEST_SPLIT)
    spread = b.Mul(finite, _BASE + 1)
    high = b.Sub(spread, b.Sub(spread, finite))
    return high, b.Sub(x, high)
