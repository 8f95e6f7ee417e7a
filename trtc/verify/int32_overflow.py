"""Running int64 arithmetic as TensorRT 8 does, in 32 bits, which onnxruntime would otherwise never show."""

from __future__ import annotations

import onnx

from trtc.analysis.dims import Origin
from trtc.ir.dtypes import I32, I64, fits
from trtc.ir.nodes import operands, walk
from trtc.reference.proto_editor import Editor
from trtc.rewrite.program import Program

_GROWING = frozenset({"Add", "Sub", "Mul", "Cast", "CumSum", "ReduceSum", "ReduceProd"})


def may_overflow(program: Program) -> bool:
    """Whether int64 data is multiplied, on a target that keeps 32 bits of it, with no proof that the result fits."""
    if program.target is None or program.target.has_int64:
        return False
    for node in walk(program.graph):
        result = program.fact(node.outputs[0])
        if node.op_type in ("Mul", "ReduceProd") and result.dtype == I64 and result.origin > Origin.SHAPE:
            has_flag = any(program.fact(value).bounds == (0, 1) for value in operands(node))
            if not has_flag and not (result.bounds and fits(result.bounds, I32)):
                return True
    return False


def in_32_bits(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which every int64 result that can grow wraps around at 32 bits."""
    model = onnx.shape_inference.infer_shapes(model)
    Editor("int32").edit(model.graph, _wrap, _GROWING)
    return model


def _wrap(b: Editor, node: onnx.NodeProto) -> None:
    b.keep(node, lambda y: b.cast(b.cast(y, I32), I64), [I64])
