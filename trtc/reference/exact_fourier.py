"""Fourier transforms in float64, for the copy of the original that verification runs.

In float32, onnxruntime's are off by 1e-4 of the peak from about 1,000 samples on, unless the length is a power of two.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from trtc.ir.dtypes import F64
from trtc.ir.nodes import bodies
from trtc.reference.proto_editor import Editor

_FLOAT_OPERANDS = {"DFT": (0,), "STFT": (0, 2)}


def has_fourier(model: ir.Model) -> bool:
    nodes = (node for body in bodies(model) for node in body.all_nodes())
    return any(not node.domain and node.op_type in _FLOAT_OPERANDS for node in nodes)


def with_exact_fourier(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`, and returns it."""
    editor = Editor("fourier")
    editor.edit(model.graph, _widen, _FLOAT_OPERANDS)
    for function in model.functions:
        editor.edit(function, _widen, _FLOAT_OPERANDS)
    return model


def _widen(b: Editor, node: onnx.NodeProto) -> None:
    if node.domain:
        return b.keep(node)
    signal = node.input[0]
    for index, name in enumerate(list(node.input)):
        if name and index in _FLOAT_OPERANDS[node.op_type]:
            node.input[index] = b.cast(name, F64)
    return b.keep(node, lambda y: b.op("CastLike", y, signal))
