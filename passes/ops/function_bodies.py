"""Decomposing an illegal operator into the function body by which ONNX defines it."""

from __future__ import annotations

import onnx_ir as ir

from trtc.lowering.function_body import inline_body
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize(example="(x: f32[n, 3]) => Mish(x)")
def function_body(b: Edit, node: ir.Node) -> Results:
    """Decompose an operator into the function body that ONNX defines it by."""
    results = inline_body(b, node)
    _require_progress(b, node)
    return results


def _require_progress(b: Edit, node: ir.Node) -> None:
    """Decline a body that holds the operator itself, or only hands its fault (a type, say) on to more nodes."""
    illegality = b.program.why_illegal(node)
    for built in b.created:
        if built.graph is None or (fault := b.program.why_illegal(built)) is None:
            continue
        if built.op_type == node.op_type or (fault == illegality and not fault.is_missing):
            raise Decline(f"{built.op_type} in ONNX's body for it has the same fault")
