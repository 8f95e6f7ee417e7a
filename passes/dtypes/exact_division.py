"""A float quotient that is rounded to a whole number, as in `x // 41.0`, where one unit in the last place shows."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.nodes import operands
from trtc.lowering.exact_float import divided_near_whole
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.targets.limits.types import rough_quotient


@legalize("Floor", "Ceil", "Round", "Cast")
def round_exact_quotient(b: Edit, node: ir.Node) -> Results:
    """Correct the quotient by its exact remainder first."""
    if (division := rough_quotient(b.program.analysis, node)) is None:
        return None
    x, y = operands(division)
    return b.copy(node, [divided_near_whole(b, x, y, 0.5 if node.op_type == "Round" else 0)])
