"""The same noise for the original and the result.

In the copies that verification runs, every random operator reads one fixed table, element by element. The table has no
state, so it does not matter in which stage, branch or iteration a draw ends up.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from trtc.errors import RunError, one_line
from trtc.ir.dtypes import F32, I32, I64
from trtc.ir.nodes import bodies, is_random
from trtc.ir.traits import RANDOM_OPS
from trtc.reference.proto_editor import Editor
from trtc.support.arrays import Array

_PERIOD = 65521  # a prime, so that the table does not repeat along an axis
_OLDEST_OPSET = 11  # for Range
_ALLOWZERO_OPSET = 14


def has_noise(model: ir.Model) -> bool:
    nodes = (node for body in bodies(model) for node in body.all_nodes())
    return any(not node.domain and node.op_type in (*RANDOM_OPS, "Dropout") and is_random(node) for node in nodes)


def with_fixed_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that always draws the same numbers."""
    import onnx.inliner
    import onnx.version_converter

    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET) if opset < _OLDEST_OPSET else model
        model = onnx.shape_inference.infer_shapes(model)
    except Exception as error:  # its errors share no base class
        raise RunError(f"its random operators cannot be given fixed noise: {one_line(error)}") from None
    _Pinner(opset).edit(model.graph, _Pinner.pin, RANDOM_OPS | {"Dropout"})
    return model


def _draws(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) == 3 and bool(node.input[2])
    return not node.domain and (node.op_type in RANDOM_OPS or may_train)


def _table(is_normal: bool) -> Array:
    uniform = np.random.default_rng(0).random(_PERIOD, np.float32)
    if not is_normal:
        return uniform
    # Box and Muller's transform of successive pairs, which is how a target with no normal noise makes it.
    radius, angle = np.tile(uniform, 2).astype(np.float64).reshape(-1, 2).T
    return np.asarray(np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle), np.float32)


class _Pinner(Editor):
    def __init__(self, opset: int) -> None:
        super().__init__("noise")
        self._allowzero = {"allowzero": 1} if opset >= _ALLOWZERO_OPSET else {}

    def pin(self, node: onnx.NodeProto) -> None:
        if not _draws(node):
            self.keep(node)
            return
        for name, value in zip(node.output, self._replacement(node)):
            if name:
                self.define(name, value)

    def _replacement(self, node: onnx.NodeProto) -> list[str]:
        op, given = self.op, {each.name: helper.get_attribute_value(each) for each in node.attribute}
        x = node.input[0] if node.input else ""
        dtype = given.get("dtype") or self.dtype(x) or F32
        if node.op_type == "Multinomial":
            return [self.cast(self._classes(x, given.get("sample_size", 1)), given.get("dtype", I32))]
        is_normal = "Normal" in node.op_type
        noise = self._noise(op("Shape", x) if x else self.constant(given["shape"], I64), is_normal)
        if node.op_type == "Bernoulli":
            return [self.cast(op("Less", noise, self.cast(x, F32)), dtype)]
        if node.op_type == "Dropout":
            ratio = op("Mul", self.cast(node.input[1], F32) if node.input[1] else 0.5, self.cast(node.input[2], F32))
            kept = op("Not", op("Less", noise, ratio))
            return [op("Mul", x, self.cast(op("Div", self.cast(kept, F32), op("Sub", 1.0, ratio)), dtype)), kept]
        offset = given.get("mean" if is_normal else "low", 0.0)
        scale = given.get("scale", 1.0) if is_normal else given.get("high", 1.0) - offset
        return [self.cast(op("Add", op("Mul", noise, scale), offset), dtype)]

    def _classes(self, logits: str, samples: int) -> str:
        """The class with the largest logit once Gumbel noise is added is a fair sample."""
        op = self.op
        rows = op("Reshape", self.cast(logits, F32), self.constant([0, 1, -1], I64))
        shape = op("Mul", op("Shape", rows), self.constant([1, samples, 1], I64))
        gumbel = op("Log", op("Neg", op("Log", self._noise(shape, is_normal=False))))
        return op("ArgMax", op("Sub", rows, gumbel), axis=2, keepdims=0)

    def _noise(self, shape: str, is_normal: bool) -> str:
        op = self.op
        zero, one, period = (self.constant(each, I64) for each in (0, 1, _PERIOD))
        size = op("ReduceProd", op("Concat", shape, self.constant([1], I64), axis=0), keepdims=0)
        flat = op("Gather", self.constant(_table(is_normal), F32), op("Mod", op("Range", zero, size, one), period))
        return op("Reshape", flat, shape, **self._allowzero)
