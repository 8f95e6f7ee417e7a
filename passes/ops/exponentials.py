"""Log1p and Expm1. They are not rules, as a rule cannot name an operator that the installed onnx may lack."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.nodes import operands
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_NEAR_ZERO = 1 / 16  # below this the series is good to float32, and 1 + x is not
_SERIES = {"Log1p": (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5), "Expm1": (1, 1 / 2, 1 / 6, 1 / 24)}


@legalize(*_SERIES)
def exponential_near_zero(b: Edit, node: ir.Node) -> Results:
    """Take the plain formula, or near 0 the power series."""
    (narrow,) = operands(node)
    dtype = b.fact(narrow).dtype
    x = b.cast(narrow, F32 if dtype.bitwidth < 32 else dtype)
    plain = b.Log(b.Add(x, 1)) if node.op_type == "Log1p" else b.Sub(b.Exp(x), 1)
    *lower, highest = _SERIES[node.op_type]
    series = b.Mul(x, highest)
    for coefficient in reversed(lower):
        series = b.Mul(x, b.Add(series, coefficient))
    return b.cast(b.Where(b.Less(b.Abs(x), _NEAR_ZERO), series, plain), dtype)
