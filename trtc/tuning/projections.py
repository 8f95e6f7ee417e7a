"""Attention's Q, K and V projections read one tensor, so they can be one layer and a Split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import FLOATS
from trtc.ir.nodes import FULL_PRECISION, attribute, attributes, constant_of, operand, use_count
from trtc.pass_manager.manager import Pass
from trtc.rewrite.program import Edit, Program
from trtc.support.arrays import Array

_MAX_WEIGHTS = 1 << 20  # elements; a larger GEMM fills the GPU by itself


@attrs.frozen
class _Projection:
    layer: ir.Node  # a MatMul or a Conv
    weights: ir.TensorProtocol
    bias: Array | None
    result: ir.Value  # with the bias added


@attrs.frozen
class MergeProjections(Pass):
    group = "projections"
    reassociates = True

    def run(self, program: Program) -> None:
        siblings: dict[Hashable, list[_Projection]] = defaultdict(list)
        for node in program.nodes("MatMul", "Conv"):
            if (found := _projection(node)) and _is_cut_into_heads(found.result):
                kernel = found.weights.shape.numpy()[2:]
                siblings[node.graph, node.op_type, node.inputs[0], kernel, str(attributes(node))].append(found)
        for group in siblings.values():
            if len(group) in (2, 3):
                with program.edit(group[0].layer, "merge_projections") as edit:
                    _merge(edit, group)
                    edit.require_legal()


def _projection(node: ir.Node) -> _Projection | None:
    stored, result = node.inputs[1], node.outputs[0]
    if stored is None or (weights := stored.const_value) is None or use_count(stored) > 1:
        return None
    if weights.dtype not in FLOATS or weights.size > _MAX_WEIGHTS or FULL_PRECISION in node.metadata_props:
        return None
    if node.op_type == "Conv":
        bias = constant_of(operand(node, 2))
        is_plain = attribute(node, "group") == 1 and (bias is not None or operand(node, 2) is None)
        return _Projection(node, weights, bias, result) if is_plain else None
    if len(weights.shape) != 2:
        return None
    if add := _only_consumer(result, "Add"):
        other = add.inputs[1] if add.inputs[0] is result else add.inputs[0]
        if add.graph is node.graph and (bias := constant_of(other)) is not None and bias.shape == (weights.shape[1],):
            return _Projection(node, weights, bias, add.outputs[0])
    return _Projection(node, weights, None, result)


def _only_consumer(value: ir.Value, *ops: str) -> ir.Node | None:
    return next((node for node in value.consumers() if node.op_type in ops), None) if use_count(value) == 1 else None


def _is_cut_into_heads(value: ir.Value) -> bool:
    """Other siblings are left to TensorRT, which would rather fuse each with its activation."""
    scaled = _only_consumer(value, "Mul", "Div")
    return any(node.op_type == "Reshape" for node in (scaled.outputs[0] if scaled else value).consumers())


def _merge(b: Edit, group: Sequence[_Projection]) -> None:
    first = group[0].layer
    axis = 0 if first.op_type == "Conv" else 1
    parts = [each.weights for each in group]
    widths = [part.shape.numpy()[axis] for part in parts]
    shape = [sum(widths) if each == axis else size for each, size in enumerate(parts[0].shape.numpy())]
    # Joined only as they are written, so that no second copy of the weights is held.
    joined = ir.LazyTensor(
        lambda: ir.Tensor(np.concatenate([part.numpy() for part in parts], axis)), parts[0].dtype, ir.Shape(shape)
    )
    weights, bias = b.program.constants.of_tensor(joined), None
    if any(each.bias is not None for each in group):
        zeros = np.zeros(max(widths), parts[0].dtype.numpy())
        bias = np.concatenate([zeros[:n] if each.bias is None else each.bias for each, n in zip(group, widths)])
    if first.op_type == "Conv":
        whole, channels = b.copy(first, [first.inputs[0], weights, bias])[0], 1
    else:
        product = b.MatMul(first.inputs[0], weights)
        whole, channels = product if bias is None else b.Add(product, bias), -1
    for each, part in zip(group, b.ops("Split", len(group), [whole, widths], {"axis": channels})):
        b.replace(each.result, part)
