"""Transposes that undo each other around work that does not care for the order of axes."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import attribute, op_of, operand, producer, use_count
from trtc.ir.traits import ELEMENTWISE, REDUCTIONS
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import simplify
from trtc.rewrite.program import Edit

_SOFTMAXES = ("Softmax", "LogSoftmax")
_ALONG_AN_AXIS = frozenset({"Concat", *_SOFTMAXES})
_MAX_REGION = 32  # nodes
_MAX_COPIED = 1 << 16  # elements of a constant


@simplify("Transpose", example="(x: f32[n, 3]) => moved(Relu(moved(x, 0, 1)), 0, 1)")
def cancel_transposes(b: Edit, node: ir.Node) -> ir.Value | None:
    """Pointwise work between a Transpose and its inverse needs neither."""
    return _cancel(b, node, ELEMENTWISE)


@simplify("Transpose", example="(x: f32[n, 3]) => moved(Softmax(moved(x, 0, 1), axis=0), 0, 1)")
def cancel_transposes_across_axes(b: Edit, node: ir.Node) -> ir.Value | None:
    """Nor do reductions, Softmax and Concat, once they name the axis where it was."""
    return _cancel(b, node, ELEMENTWISE | _ALONG_AN_AXIS | REDUCTIONS)


def _cancel(b: Edit, node: ir.Node, ops: Container[str]) -> ir.Value | None:
    perm, source = attribute(node, "perm"), node.inputs[0]
    if perm is None or source is None or not (region := _region(b, node, ops)):
        return None
    moved: dict[ir.Value, ir.Value] = {}
    leaves = dict.fromkeys(value for each in region for value in _data(each) if value.producer() not in region)
    undone = {leaf: each.inputs[0] for leaf in leaves if (each := producer(leaf, "Transpose")) and _undoes(each, perm)}
    if not undone or not all(leaf in undone or _is_cheap_to_move(b, leaf) for leaf in leaves):
        return None
    if any(_leaves_last_axis(b, each, perm) for each in region):
        raise Decline("TensorRT sums along the last axis several times as fast as along another")
    for leaf in leaves:
        moved[leaf] = undone.get(leaf) or _transposed(b, leaf, perm)
    for each in reversed(region):
        moved[each.outputs[0]] = _rebuilt(b, each, [moved[value] for value in _data(each)], perm)
    return moved[source]


def _region(b: Edit, root: ir.Node, ops: Container[str]) -> list[ir.Node]:
    """The nodes of `ops` that serve only `root` and keep its rank, consumers first."""
    rank = b.fact(root.outputs[0]).rank
    region, reads = [root], dict[ir.Value, int]()
    for consumer in region:
        for value in _data(consumer):
            reads[value] = reads.get(value, 0) + 1
            node = value.producer()
            is_private = node is not None and node.graph is root.graph and reads[value] == use_count(value)
            if node and is_private and op_of(node) in ops and b.fact(value).rank == rank and _keeps_axes(node):
                region.append(node)
        if len(region) > _MAX_REGION:
            return []
    return region[1:]


def _keeps_axes(node: ir.Node) -> bool:
    axes = operand(node, 1)
    return node.op_type not in REDUCTIONS or (
        attribute(node, "keepdims") and axes is not None and axes.const_value is not None
    )


def _leaves_last_axis(b: Edit, node: ir.Node, perm: Sequence[int]) -> bool:
    """Whether the node sums along the last axis, and would not without the transposes."""
    if node.op_type not in (*REDUCTIONS, *_SOFTMAXES):
        return False
    axes = b.ints(node.inputs[1]) if node.op_type in REDUCTIONS else [attribute(node, "axis")]
    summed = {axis % len(perm) for axis in axes}
    return len(perm) - 1 in summed and perm[-1] not in summed


def _data(node: ir.Node) -> list[ir.Value]:
    """The operands whose axes are those of the result."""
    inputs = node.inputs[:1] if node.op_type in REDUCTIONS or node.op_type == "Clip" else node.inputs
    return [value for value in inputs if value is not None]


def _undoes(transpose: ir.Node, perm: Sequence[int]) -> bool:
    return np.array_equal(attribute(transpose, "perm", ()), np.argsort(perm))


def _is_cheap_to_move(b: Edit, value: ir.Value) -> bool:
    return b.fact(value).size == 1 or (value.const_value is not None and value.const_value.size <= _MAX_COPIED)


def _transposed(b: Edit, value: ir.Value, perm: Sequence[int]) -> ir.Value:
    if b.fact(value).size == 1:
        return value
    array = b.array(value)
    return b.constant(np.ascontiguousarray(array[(None,) * (len(perm) - array.ndim)].transpose(perm)))


def _rebuilt(b: Edit, node: ir.Node, data: list[ir.Value], perm: Sequence[int]) -> ir.Value:
    place = np.argsort(perm).tolist()
    if node.op_type in REDUCTIONS:
        return b.copy(node, [*data, sorted(place[axis] for axis in b.ints(node.inputs[1]))])[0]
    if node.op_type in _ALONG_AN_AXIS:
        return b.copy(node, data, axis=place[attribute(node, "axis")])[0]
    return b.copy(node, [*data, *node.inputs[len(data) :]])[0]
