"""Where TensorRT reads a tensor as a shape."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.nodes import operand

# The operands that TensorRT reads as shape tensors, which it must evaluate before any data.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}


def shape_operands(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "Loop" and len(node.outputs) == len(node.inputs[2:]):
        return []  # its trip count is a size only as the length of a scan output
    indices = SHAPE_OPERANDS.get(node.op_type) or plugin_shape_operands(node)
    return [value for index in indices if (value := operand(node, index))]


def plugin_shape_operands(node: ir.Node) -> list[int]:
    """The operands that a node marks as its plugin's shape inputs."""
    marked, count = node.attributes.get("tensorrt_plugin_shape_input_indices"), len(node.inputs)
    indices = marked.as_ints() if marked and marked.type == ir.AttributeType.INTS else ()
    return [index for index in range(count) if index in indices or index - count in indices]
