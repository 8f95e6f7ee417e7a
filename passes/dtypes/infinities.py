"""Infinity for a target that misreads it as a constant: a finite number that overflows when the model runs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.dtypes import BOOL, F32
from trtc.ir.nodes import attribute, operands
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.targets.limits.myelin import BROADCASTING, is_lone_infinity

_LARGEST = float(np.finfo(np.float32).max)


@legalize(example="(x: f32[n, 4]) => Greater(Where(Less(x, 0), -inf, x), -1e38)")
def overflow_to_infinity(b: Edit, node: ir.Node) -> Results:
    """Compute an infinite constant from something that the builder cannot know, so that it is not folded back."""
    if node.op_type == "ConstantOfShape" and is_lone_infinity(fill := attribute(node, "value")):
        return b.Expand(b.constant(fill.numpy().reshape(())), node.inputs[0])
    for index, value in enumerate(node.inputs):
        if value is not None and is_lone_infinity(value.const_value):
            largest = _LARGEST if b.array(value).item() > 0 else -_LARGEST
            if node.op_type in BROADCASTING:
                source = next((each for each in operands(node) if not is_lone_infinity(each.const_value)), value)
                infinity = _shaped_like(b, source, largest)
                if missing := max(len(b.shape(value)) - len(b.shape(infinity)), 0):
                    infinity = b.Unsqueeze(infinity, list(range(missing)))
            else:
                infinity = b.reshape(_scalar(b, node, largest), b.shape(value))
            if is_lone_infinity(infinity.const_value):
                raise Decline("every operand is a constant")
            b.set_operand(node, index, b.cast(infinity, b.fact(value).dtype))
    return None


def _shaped_like(b: Edit, source: ir.Value, largest: float) -> ir.Value:
    """For a mask this costs two steps at the size of its condition, which is seldom that of the scores."""
    flags = source if b.fact(source).dtype == BOOL else b.Greater(source, 0)
    return b.full_precision(b.Mul(b.full_precision(b.Where(flags, largest, largest / 2)), 4.0))


def _scalar(b: Edit, node: ir.Node, largest: float) -> ir.Value:
    """From a dynamic dimension, or else from the first element of a tensor."""
    tensors = [each for each in (*operands(node), *b.program.graph.inputs) if each.const_value is None]
    for value in tensors:
        shape = b.fact(value).shape
        if shape is None or b.fact(value).shape_depends_on_data or b.fact(value).content:
            continue
        if dynamic := [size for size in shape if not isinstance(size, int)]:
            return b.full_precision(b.Mul(b.Cast(b.constant(dynamic[-1] + 2), to=F32), largest))
        if count := dims.product(shape):
            return _shaped_like(b, b.Gather(b.reshape(value, [count]), 0), largest)
    raise Decline("no input has an element to compute it from")
