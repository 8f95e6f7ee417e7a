"""Running sums and products."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.nodes import attribute, operands
from trtc.lowering.tensor_ops import accumulated, mirrored, padded, sliced
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("CumSum", "CumProd")
def cumulative_by_doubling(b: Edit, node: ir.Node) -> Results:
    """Combine each element with the one 1, 2, 4, ... places before it."""
    x, (axis,) = operands(node)[0], b.ints(node.inputs[1])
    op, neutral = ("Add", 0) if node.op_type == "CumSum" else ("Mul", 1)

    def directed(value: ir.Value) -> ir.Value:
        return mirrored(b, value, axis) if attribute(node, "reverse") else value

    x = directed(x)
    if attribute(node, "exclusive"):
        x = sliced(b, padded(b, x, axis, 1, 0, neutral), axis, 0, b.shape(x)[axis])
    return directed(accumulated(b, op, x, axis, neutral))
