"""FlexAttention. ONNX's body for it cannot be used, as it takes the node's subgraphs in their original form."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import F32, F64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.subgraphs import inline
from trtc.lowering.tensor_ops import moved
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("ai.onnx.preview.FlexAttention")
def flex_attention(b: Edit, node: ir.Node) -> Results:
    """Spell out attention, with the subgraphs applied to its scores and probabilities."""
    query, key, value = operands(node)
    dtype, (_, heads, _, width) = b.fact(query).dtype, b.shape(query)
    precision = ir.DataType(attribute(node, "softmax_precision", F64 if dtype == F64 else F32))

    def for_each_head(x: ir.Value) -> ir.Value:
        batch, shared, *rest = b.shape(x)
        if shared != heads:
            x = b.reshape(b.Expand(b.Unsqueeze(x, [2]), [1, 1, heads // shared, 1, 1]), (batch, heads, *rest))
        return b.cast(x, precision)

    def modified(x: ir.Value, name: str) -> ir.Value:
        return inline(b, attribute(node, name), x)[0] if name in node.attributes else x

    scores = b.MatMul(b.cast(query, precision), moved(b, for_each_head(key), -1, -2))
    scale = attribute(node, "scale")
    scores = b.Div(scores, b.Sqrt(b.constant(width, precision))) if scale is None else b.Mul(scores, scale)
    probabilities = modified(b.Softmax(modified(scores, "score_mod")), "prob_mod")
    return b.cast(b.MatMul(probabilities, for_each_head(value)), dtype)
