"""Concat of bools, for releases that cannot do it along a free axis."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import BOOL, I32
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Concat")
def join_bools(b: Edit, node: ir.Node) -> Results:
    """Join bools as integers."""
    if b.fact(node.inputs[0]).dtype != BOOL:
        return None
    return b.Cast(b.copy(node, [b.Cast(value, to=I32) for value in node.inputs])[0], to=BOOL)
