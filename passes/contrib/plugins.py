"""A published plugin goes by its type alone, so that one rule serves every domain that exporters give it."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.nodes import op_of
from trtc.ir.plugins import plain_op
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize(example="(x: f32[n, 4]) => trt.plugins.LReLU_TRT(x, negSlope=0.5)")
def operator_by_type(b: Edit, node: ir.Node) -> Results:
    """Decompose it as the plugin or PyTorch operator of that name."""
    if (op := plain_op(node)) == op_of(node):
        return None
    return b.ops(op, len(node.outputs), node.inputs, node.attributes, node.outputs)
