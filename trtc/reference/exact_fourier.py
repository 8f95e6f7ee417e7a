"""Fourier transforms in float64, for the copy of the original that verification runs.

In float32, onnxruntime's are off by 1e-4 of the peak from about 1,000 samples on, unless the length is a power of two.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx import helper

from trtc.ir.nodes import bodies

_FLOAT_OPERANDS = {"DFT": (0,), "STFT": (0, 2)}


def has_fourier(model: ir.Model) -> bool:
    nodes = (node for body in bodies(model) for node in body.all_nodes())
    return any(not node.domain and node.op_type in _FLOAT_OPERANDS for node in nodes)


def with_exact_fourier(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`, and returns it."""
    names = (f"trtc.fourier.{index}" for index in itertools.count())
    _widen(model.graph, names)
    for function in model.functions:
        _widen(function, names)
    return model


def _widen(body: onnx.GraphProto | onnx.FunctionProto, names: Iterator[str]) -> None:
    for position, node in reversed(list(enumerate(body.node))):
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            _widen(inner, names)
        if node.domain or node.op_type not in _FLOAT_OPERANDS:
            continue
        body.node.insert(position + 1, helper.make_node("CastLike", [wide := next(names), node.input[0]], node.output))
        node.output[0] = wide
        for index, name in enumerate(list(node.input)):
            if name and index in _FLOAT_OPERANDS[node.op_type]:
                node.input[index] = wide = next(names)
                body.node.insert(position, helper.make_node("Cast", [name], [wide], to=onnx.TensorProto.DOUBLE))
