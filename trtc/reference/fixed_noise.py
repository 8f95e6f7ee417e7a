"""The same noise for the original and the result.

In the copies that verification runs, every random operator reads one fixed table, element by element. The table has no
state, so it does not matter in which stage, branch or iteration a draw ends up.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from trtc.errors import one_line
from trtc.ir.nodes import bodies, is_random
from trtc.ir.schema import RANDOM_OPS
from trtc.runtime.host import RunError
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
    _Pinner(opset).graph(model.graph)
    return model


def _draws(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) == 3 and bool(node.input[2])
    return not node.domain and (node.op_type in RANDOM_OPS or may_train)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.HasField("g"))


def _table(is_normal: bool) -> Array:
    uniform = np.random.default_rng(0).random(_PERIOD, np.float32)
    if not is_normal:
        return uniform
    # Box and Muller's transform of successive pairs, which is how a target with no normal noise makes it.
    radius, angle = np.tile(uniform, 2).astype(np.float64).reshape(-1, 2).T
    return np.asarray(np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle), np.float32)


class _Pinner:
    def __init__(self, opset: int) -> None:
        self._allowzero = {"allowzero": 1} if opset >= _ALLOWZERO_OPSET else {}
        self._dtypes: dict[str, int] = {}
        self._names = (f"trtc.noise.{index}" for index in itertools.count())
        self._nodes: list[onnx.NodeProto] = []

    def graph(self, graph: onnx.GraphProto) -> None:
        for each in (*graph.input, *graph.value_info, *graph.output):
            self._dtypes[each.name] = each.type.tensor_type.elem_type
        self._dtypes.update({each.name: each.data_type for each in graph.initializer})
        for position, node in reversed(list(enumerate(graph.node))):
            for inner in _subgraphs(node):
                self.graph(inner)
            if _draws(node):
                self._nodes = []
                results = self._replacement(node)
                self._nodes += [helper.make_node("Identity", [r], [y]) for r, y in zip(results, node.output) if y]
                del graph.node[position]
                for new in reversed(self._nodes):
                    graph.node.insert(position, new)

    def _replacement(self, node: onnx.NodeProto) -> list[str]:
        op, given = self._op, {each.name: helper.get_attribute_value(each) for each in node.attribute}
        x = node.input[0] if node.input else ""
        dtype = given.get("dtype") or self._dtypes.get(x) or TensorProto.FLOAT
        if node.op_type == "Multinomial":
            return [op("Cast", self._classes(x, given.get("sample_size", 1)), to=given.get("dtype", TensorProto.INT32))]
        is_normal = "Normal" in node.op_type
        noise = self._noise(op("Shape", x) if x else self._constant(np.array(given["shape"], np.int64)), is_normal)
        if node.op_type == "Bernoulli":
            return [op("Cast", op("Less", noise, self._float(x)), to=dtype)]
        if node.op_type == "Dropout":
            ratio = op("Mul", self._float(node.input[1]) if node.input[1] else 0.5, self._float(node.input[2]))
            kept = op("Not", op("Less", noise, ratio))
            return [op("Mul", x, op("Cast", op("Div", self._float(kept), op("Sub", 1.0, ratio)), to=dtype)), kept]
        offset = given.get("mean" if is_normal else "low", 0.0)
        scale = given.get("scale", 1.0) if is_normal else given.get("high", 1.0) - offset
        return [op("Cast", op("Add", op("Mul", noise, scale), offset), to=dtype)]

    def _classes(self, logits: str, samples: int) -> str:
        """The class with the largest logit once Gumbel noise is added is a fair sample."""
        op = self._op
        rows = op("Reshape", self._float(logits), self._constant(np.array([0, 1, -1], np.int64)))
        shape = op("Mul", op("Shape", rows), self._constant(np.array([1, samples, 1], np.int64)))
        gumbel = op("Log", op("Neg", op("Log", self._noise(shape, is_normal=False))))
        return op("ArgMax", op("Sub", rows, gumbel), axis=2, keepdims=0)

    def _noise(self, shape: str, is_normal: bool) -> str:
        op = self._op
        zero, one, period = (self._constant(np.array(each, np.int64)) for each in (0, 1, _PERIOD))
        size = op("ReduceProd", op("Concat", shape, self._constant(np.ones(1, np.int64)), axis=0), keepdims=0)
        flat = op("Gather", self._constant(_table(is_normal)), op("Mod", op("Range", zero, size, one), period))
        return op("Reshape", flat, shape, **self._allowzero)

    def _float(self, name: str) -> str:
        return self._op("Cast", name, to=TensorProto.FLOAT)

    def _constant(self, array: Array) -> str:
        return self._op("Constant", value=numpy_helper.from_array(array))

    def _op(self, op: str, *operands: str | float, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self._constant(np.array(each, np.float32)) for each in operands]
        self._nodes.append(helper.make_node(op, inputs, [name := next(self._names)], **attributes))
        return name
