"""Attention masks that fp16 can hold, in the form of TensorRT's fused attention: MatMul, Add, Softmax, MatMul."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.flow import downstream
from trtc.ir.nodes import attribute, constant_of, operands, producer, use_count
from trtc.precision.candidates import carrying_huge_constants
from trtc.precision.ranges import LARGEST, constant_peak
from trtc.rewrite.driver import Driver
from trtc.rewrite.program import Edit, Program

RULE = "fp16_attention_mask"

_MASKED = -1e4  # Softmax gives such a score no weight, and adding a real score to it cannot overflow
_ABSORBS = -(2.0**29)  # in float32, a score that is added to this is lost
_LOWEST = float(np.finfo(np.float32).min)


def fit_masks(program: Program) -> None:
    """Each mask is shifted so that the largest of a row is 0, which Softmax does not notice, and is then clipped."""
    huge = carrying_huge_constants(program)
    layers = downstream([program.graph], lambda node: node.op_type in ("Conv", "Gemm", "MatMul"))
    inputs = {each for each in program.graph.inputs if program.fact(each).dtype == F32}
    fed = downstream([program.graph], lambda node: not inputs.isdisjoint(node.inputs))
    masks = (huge | fed | inputs) - layers
    for softmax in program.nodes("Softmax"):
        with program.edit(softmax, RULE) as b:
            if (
                _scoring(softmax.inputs[0])
                and softmax.inputs[0] not in huge
                and (guard := _nan_guard(softmax.outputs[0]))
            ):
                b.replace_node(guard, softmax.outputs[0])  # with no mask, no row is all minus infinity
            else:
                _fit(b, softmax, masks)
    Driver(program, [], folds=False).run()  # so that the layers share one mask


def _fit(b: Edit, softmax: ir.Node, masks: Container[ir.Value]) -> None:
    add, last = producer(softmax.inputs[0], "Add"), len(b.shape(softmax.outputs[0])) - 1
    if add is None or softmax.graph is not b.program.graph or attribute(softmax, "axis") not in (-1, last):
        return
    mask, scores = sorted(operands(add), key=lambda each: not (each in masks or constant_peak(each) > LARGEST))
    scaling, matmul = producer(scores, "Mul", "Div"), _scoring(scores)
    if matmul is None or not (mask in masks or constant_peak(mask) > LARGEST) or not b.shape(mask):
        return
    if b.fact(mask).dtype != F32 or min(len(b.shape(each)) for each in operands(matmul)) < 2:
        return
    top = b.ReduceMax(mask, [-1])
    queries, keys = operands(matmul)
    if (known := constant_of(top)) is None or known.min(initial=0) <= _ABSORBS:
        # Where every key is masked the original loses the scores, and weighs the keys alike.
        scores = b.copy(matmul, [b.Mul(queries, b.Cast(b.Greater(top, _ABSORBS), to=F32)), keys])[0]
        scores = b.copy(scaling, [scores, scaling.inputs[1]])[0] if scaling else scores
    fitted = b.Max(b.Sub(mask, b.Max(top, _LOWEST)), _MASKED)
    for node in b.created:
        if (source := mask.producer()) and node.op_type != "MatMul" and node.outputs[0] is not scores:
            b.program.sources[node] = b.program.sources[source]  # which is where a user would look for the mask
    (weights,) = b.copy(softmax, b.copy(add, [scores, fitted]))
    # Where all are masked by minus infinity it has NaN, which PyTorch's export turns into zeros.
    if guard := _nan_guard(softmax.outputs[0]):
        _replace_guard(b, guard, weights, b.Cast(b.GreaterOrEqual(top, _LOWEST), to=F32))
    elif all(each.op_type != "IsNaN" for each in softmax.outputs[0].consumers()):
        b.replace_node(softmax, weights)


def _scoring(scores: ir.Value | None) -> ir.Node | None:
    """The MatMul that gives them, perhaps times a constant."""
    scaling = producer(scores, "Mul", "Div")
    return producer(scaling.inputs[0] if scaling and operands(scaling)[1].const_value else scores, "MatMul")


def _nan_guard(weights: ir.Value) -> ir.Node | None:
    """`Where(IsNaN(weights), 0, weights)`, if nothing else reads them."""
    for node in weights.consumers() if use_count(weights) == 2 else ():
        test = producer(node.inputs[0], "IsNaN") if node.op_type == "Where" else None
        if test and test.inputs[0] is node.inputs[2] is weights and use_count(test.outputs[0]) == 1:
            zero = constant_of(node.inputs[1])
            return node if zero is not None and zero.size == 1 and not zero.any() else None
    return None


def _replace_guard(b: Edit, guard: ir.Node, weights: ir.Value, alive: ir.Value) -> None:
    (reader, position), *others = guard.outputs[0].uses()
    if others or (reader.op_type, position) != ("MatMul", 0) or len(b.shape(reader.inputs[1])) < 2:
        b.replace_node(guard, b.Mul(weights, alive))
        return
    b.before = reader  # where the values are computed, too
    b.replace_node(reader, b.Mul(b.copy(reader, [weights, reader.inputs[1]])[0], alive))
