"""A Split that a target cannot express becomes Slices."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.dims import Dim
from trtc.ir.nodes import attribute
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Split")
def split_into_slices(b: Edit, node: ir.Node) -> Results:
    """Take each part of a Split with a Slice of its own."""
    axis = attribute(node, "axis")
    start: Dim = 0
    parts = []
    for value in node.outputs:
        end = start + b.shape(value)[axis]
        parts.append(b.Slice(node.inputs[0], [start], [end], [axis]))
        start = end
    return parts
