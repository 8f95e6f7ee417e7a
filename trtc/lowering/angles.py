"""Recognizing a float64 angle whose whole turns can be taken off exactly."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, F64
from trtc.ir.nodes import attribute, constant_of, is_anchor, operands
from trtc.ir.traits import MOVES
from trtc.rewrite.builder import Builder
from trtc.support.arrays import Array

ANGLE_OPS = ("Mul", "Div", "MatMul", "Einsum")


def reduced_angle(b: Builder, node: ir.Node) -> tuple[ir.Value, Array] | None:
    """For a multiplication by a constant that only Sin and Cos read: the other operand, and the turns per unit."""
    result, factors = node.outputs[0], operands(node)
    if node.op_type not in ANGLE_OPS or b.fact(result).dtype != F64 or len(factors) != 2:
        return None
    if _sums(b, node) or not _is_angle(result):
        return None
    x, rate = reversed(factors) if node.op_type != "Div" and factors[0].const_value is not None else factors
    if (radians := constant_of(rate)) is None:
        return None
    with np.errstate(all="ignore"):
        turns = (1 / radians if node.op_type == "Div" else radians) / math.tau
    return (x, turns) if (np.abs(turns) < F32.max / 2).all() else None


def _sums(b: Builder, node: ir.Node) -> bool:
    if node.op_type == "Einsum":
        labels, _, kept = attribute(node, "equation").partition("->")
        return bool(set(labels) - {*kept, ",", " "})
    return node.op_type == "MatMul" and (b.fact(node.inputs[0]).shape or (0,))[-1] != 1


def _is_angle(value: ir.Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        for consumer in pending.pop().consumers():
            if consumer.op_type in MOVES and not is_anchor(consumer):
                pending += set(consumer.outputs) - seen
                seen.update(consumer.outputs)
            elif consumer.op_type not in ("Sin", "Cos", "Shape"):
                return False
    return True
