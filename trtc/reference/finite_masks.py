"""Attention as ONNX defines it, where a whole row of the mask holds the lowest float, as PyTorch's do for padding.

ONNX adds that mask like any other, so the row attends evenly. onnxruntime takes it for -inf and gives zeros. The next
float up hides a key just as well, and onnxruntime treats it as ONNX says.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32
from trtc.ir.nodes import op_of, operand

_MASK = 3


def has_added_masks(model: ir.Model) -> bool:
    return any(True for _ in _masked(model))


def with_finite_masks(model: ir.Model) -> ir.Model:
    copy = model.clone()
    for index, (node, mask, dtype) in enumerate(list(_masked(copy))):
        least = np.finfo(dtype.numpy()).min
        lowest, above = (
            ir.node("Constant", [], {"value": ir.tensor(np.array(each, dtype.numpy()))})
            for each in (least, np.nextafter(least, -least))
        )
        is_lowest = ir.node("Equal", [mask, *lowest.outputs])
        raised = ir.node("Where", [*is_lowest.outputs, *above.outputs, mask])
        added = [lowest, above, is_lowest, raised]
        for step, each in enumerate(added):
            each.name = each.outputs[0].name = f"trtc.mask.{index}.{step}"
        node.prepend(added)
        node.replace_input_with(_MASK, raised.outputs[0])
    return copy


def _masked(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.DataType]]:
    for node in model.graph.all_nodes():
        if op_of(node) == "Attention" and (mask := operand(node, _MASK)) and mask.dtype in (F16, F32):
            yield node, mask, mask.dtype
