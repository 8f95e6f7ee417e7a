"""Where TensorRT reads a tensor as a shape."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.analysis.dims import Origin
from trtc.ir.dtypes import F32
from trtc.ir.flow import Worklist
from trtc.ir.nodes import operand
from trtc.ir.traits import COMPARISONS
from trtc.targets.limits.predicates import Limit, rtx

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


def _is_shape_tensor(site: Site) -> bool:
    """Whether the node's result follows from sizes, and another size is computed from it."""
    for value in (pending := Worklist(site.node.outputs)):
        if Origin.CONSTANT < site.analysis.fact(value).origin < Origin.DATA:
            if any(value in shape_operands(reader) for reader in value.consumers()):
                return True
            pending.extend(each for reader in value.consumers() for each in reader.outputs)
    return False


def compares_float_sizes(site: Site) -> bool:
    return site[0].dtype == F32 and _is_shape_tensor(site)


# fmt: off
LIMITS = (
    Limit(" ".join(sorted(COMPARISONS)), rtx, compares_float_sizes,
          "the build can fail if a shape tensor is computed from a comparison of floats"),
    Limit("Where", rtx, lambda s: (s.result.rank or 0) > 1 and s.result.static_shape and _is_shape_tensor(s),
          "as a shape tensor, the output can have at most one dimension"),
)
# fmt: on
