"""The values of a float64 input next to which the model's answer is infinite, so that all its digits count.

No generated input comes that near, and refusing the model would refuse all its ordinary inputs too. So they are listed
in the manifest, and the runtime refuses an input whose distance from one does not survive float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from trtc.idioms.carriers import MOVES
from trtc.ir.dtypes import F64
from trtc.ir.nodes import constant_of
from trtc.rewrite.program import Program

# From an operator and the position of an operand, to where that operand makes the result infinite.
_POLES = {("Log", 0): (0,), ("Log1p", 0): (-1,), ("Atanh", 0): (-1, 1), ("Reciprocal", 0): (0,), ("Div", 1): (0,)}


def input_poles(program: Program) -> dict[str, list[float]]:
    """To be read before any rewrite hides them. 0 is left out, as floats are as fine there as anywhere."""
    found = {
        value.name or "": sorted({pole for pole in _poles(value) if pole and math.isfinite(pole)})
        for value in program.graph.inputs
        if program.fact(value).dtype == F64
    }
    return {name: poles for name, poles in found.items() if poles}


def _poles(x: ir.Value) -> Iterator[float]:
    pending, seen = [(x, 1.0, 0.0)], {x}  # values that are x * slope + offset
    while pending:
        value, slope, offset = pending.pop()
        for node, position in value.uses():
            yield from ((pole - offset) / slope for pole in _POLES.get((node.op_type, position), ()))
            factor, shift = _line(node, position)
            for result in (each for each in node.outputs if slope * factor and each not in seen):
                seen.add(result)
                pending.append((result, slope * factor, offset * factor + shift))


def _line(node: ir.Node, position: int) -> tuple[float, float]:
    """The slope and offset of the node's result in one operand. The slope is 0 if there is no such line."""
    op = node.op_type
    if op in MOVES or op == "Neg":
        return (-1 if op == "Neg" else 1), 0
    other = constant_of(node.inputs[1 - position]) if op in ("Add", "Sub", "Mul", "Div") else None
    if other is None or other.size != 1:
        return 0, 0
    number = other.item()
    if position == 1 and op in ("Sub", "Div"):
        return (-1 if op == "Sub" else 0), number
    return {"Add": (1, number), "Sub": (1, -number), "Mul": (number, 0), "Div": (number and 1 / number, 0)}[op]
