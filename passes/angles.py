"""Angles that a model computes in float64, as rotary embeddings do, because float32 loses the phase of a large one."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from trtc.idioms.carriers import MOVES, narrowed, widened
from trtc.idioms.floats import HALF_BITS, halves, in_full_precision
from trtc.ir.dtypes import F32, F64, Array
from trtc.ir.nodes import attribute, constant_of, is_anchor, operands
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Mul", "Div", "MatMul", "Einsum")
def angle_within_a_turn(b: Edit, node: ir.Node) -> Results:
    """Take whole turns off a float64 product with a constant that only Sin and Cos read, before it is rounded."""
    (result,), factors = node.outputs, operands(node)
    if b.fact(result).dtype != F64 or len(factors) != 2 or _sums(b, node) or not _is_angle(result):
        return None
    is_first = node.op_type != "Div" and factors[0].const_value is not None
    x, rate = reversed(factors) if is_first else factors
    if (radians := constant_of(rate)) is None:
        return None
    with np.errstate(all="ignore"):
        turns = (1 / radians if node.op_type == "Div" else radians) / math.tau
    if not (np.abs(turns) < F32.max / 2).all():
        return None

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


def _sums(b: Edit, node: ir.Node) -> bool:
    if node.op_type == "Einsum":
        labels, _, kept = attribute(node, "equation").partition("->")
        return bool(set(labels) - {*kept, ",", " "})
    return node.op_type == "MatMul" and b.shape(node.inputs[0])[-1] != 1


def _is_angle(value: ir.Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        for reader in pending.pop().consumers():
            if reader.op_type in MOVES and not is_anchor(reader):
                pending += set(reader.outputs) - seen
                seen.update(reader.outputs)
            elif reader.op_type not in ("Sin", "Cos", "Shape"):
                return False
    return True


def _leading_bits(array: Array) -> Array:
    fractions, exponents = np.frexp(array)
    return np.asarray(np.ldexp(np.round(fractions * 2**HALF_BITS), exponents - HALF_BITS))
