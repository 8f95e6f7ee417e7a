"""Tensors that are materialized only to be broadcast, such as `zeros_like(x)` and expanded masks."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.facts import Shape
from trtc.ir.nodes import attribute, operands, producer
from trtc.ir.traits import BROADCASTING, RESHAPES, UNARY
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit

_MOVES = (*RESHAPES, "Transpose", "Slice", "Tile", "Expand")
_FILLS = ("ConstantOfShape", "Cast", *_MOVES, *UNARY)  # what may give a tensor of one repeated value
_MAX_CHAIN = 8  # nodes between a fill and its reader


@simplify(*BROADCASTING - {"PRelu"}, fed_by=_FILLS, example="(x: f32[n]) => Add(x, Expand(2.0, [n]))")
def implicit_broadcast(b: Edit, node: ir.Node) -> Results:
    """An operand need not be expanded along axes that the other operands span."""
    inputs = operands(node)
    for index, value in enumerate(inputs):
        if (small := _unexpanded(b, value)) is not None:
            fewer = [*inputs[:index], small, *inputs[index + 1 :]]
            if _span(b.shape(node.outputs[0]), [b.shape(each) for each in fewer]):
                return b.copy(node, fewer)
    return None


@simplify(*_MOVES, "Gather", "Resize", fed_by=_FILLS, example="(x: f32[n]) => Transpose(Expand(2.0, [n, 3]))")
def moved_fill(b: Edit, node: ir.Node) -> Results:
    """Reshaping, transposing, slicing or picking from a constant fill gives a fill of the new shape."""
    source = operands(node)[0]
    if node.op_type == "Resize" and not _only_picks(node):
        return None
    if source.const_value is not None or (fill := _fill(b, source)) is None:
        return None
    return b.Expand(fill, list(b.shape(node.outputs[0])))


def _only_picks(resize: ir.Node) -> bool:
    is_cropped = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"  # which extrapolates
    return attribute(resize, "mode") == "nearest" and not is_cropped


def _span(result: Shape, shapes: list[Shape]) -> bool:
    """Whether broadcasting `shapes` is sure to give `result`."""
    return all(
        any(len(shape) >= back and shape[-back] == result[-back] for shape in shapes)
        for back in range(1, len(result) + 1)
    )


def _unexpanded(b: Edit, value: ir.Value) -> ir.Value | None:
    if value.const_value is not None:
        return None
    if (fill := _fill(b, value)) is not None:
        return fill
    if (node := producer(value, "Expand", "Tile")) is None:
        return None
    source = operands(node)[0]
    if node.op_type == "Tile" and any(old not in (1, new) for old, new in zip(b.shape(source), b.shape(value))):
        raise Decline("the Tile repeats an axis that is longer than 1")
    return source


def _fill(b: Edit, value: ir.Value) -> ir.Value | None:
    """The constant scalar that every element of `value` equals."""
    applied = []
    for _ in range(_MAX_CHAIN):
        node = producer(value, *_FILLS)
        if value.const_value is not None and value.const_value.size == 1:
            fill = b.constant(b.array(value).reshape(()))
        elif node is None:
            return None
        elif node.op_type == "ConstantOfShape":
            given = attribute(node, "value")
            fill = b.constant(0.0 if given is None else given.numpy().reshape(()))
        else:
            if node.op_type not in _MOVES:
                applied.append(node)
            value = operands(node)[0]
            continue
        for each in reversed(applied):
            (fill,) = b.copy(each, [fill])
        return fill if fill.const_value is not None else None
    return None
