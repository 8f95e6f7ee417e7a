"""Variants of a small model that show which elements of its outputs a right replacement may change.

Each takes a further input, so that one session serves several runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtc.ir.dtypes import BF16, F16, F32, F64, FLOATS, I32, I64, INTEGERS, LIMITS
from trtc.ir.traits import COMPARISONS, MOVES, PICKS, RANKS, READS_SHAPE, ROUNDINGS, SCATTERS
from trtc.reference.proto_editor import Editor
from trtc.support.arrays import Feed
from trtc.verify.rounding_ties import ROUND_BY_SCALE, without_rounding_by_choice

_NOISE, _FILL = "trtc.noise", "trtc.fill"
_PERIOD = 4099  # a prime, so that the noise does not repeat along an axis
_LEAST_STEP = 2.0**-148
_RANDOM_RUNS = 16
_ROUNDING = {F64: 2.0**-19, F32: 2.0**-19, F16: 2.0**-9, BF16: 2.0**-6}  # 16 units in the last place, or 2 if narrow

# These move, choose or compare their operands, so the result is not rounded.
_EXACT = MOVES | PICKS | RANKS | COMPARISONS | ROUNDINGS | READS_SHAPE | {
    "Abs", "Cast", "CastLike", "Constant", "ConstantOfShape", "Dropout", "EyeLike", "GlobalMaxPool", "If", "IsInf",
    "IsNaN", "Loop", "MaxUnpool", "Neg", "NonZero", "OneHot", "Range", "Scan", "Sign", "ThresholdedRelu", "Unique",
}  # fmt: skip
_SETTINGS = {"Resize": (1, 2), "Pow": (1,), "NonMaxSuppression": (1, 3, 4)}  # floats that are taken exactly
_MAY_OVERFLOW = frozenset({"Abs", "Add", "CumSum", "MatMul", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum", "Sub"})


def noises() -> Iterator[Feed]:
    """For `with_noise`: everything up, everything down, and then each element on its own."""
    random = np.random.default_rng(0)
    for sign in (1, -1):
        yield {_NOISE: np.full(_PERIOD, sign, np.float32)}
    for _ in range(_RANDOM_RUNS):
        yield {_NOISE: random.uniform(-1, 1, _PERIOD).astype(np.float32)}


def fills() -> Iterator[Feed]:
    """For `with_undefined_filled`: shares of a type's range."""
    return ({_FILL: np.array(share, np.float64)} for share in (-1, 0, 1, 0.377))


def with_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each node that rounds has its operands and results moved by about what another order of rounding would do."""

    def change(b: _Nodes, node: onnx.NodeProto) -> None:
        if node.op_type not in _EXACT:
            scale = ROUND_BY_SCALE.get(node.op_type)
            for index, name in enumerate(node.input):
                if b.dtype(name) in FLOATS and index not in _SETTINGS.get(node.op_type, ()) and scale in (None, index):
                    node.input[index] = b.moved(name, is_uniform=scale is not None)
        is_narrowing = node.op_type == "Cast" and b.dtype(node.output[0]) in (F16, BF16)
        b.keep(node, b.moved if is_narrowing or node.op_type not in _EXACT else None, FLOATS)

    without_rounding_by_choice(model.graph)
    model.graph.input.append(helper.make_tensor_value_info(_NOISE, F32, [_PERIOD]))
    return _rebuilt(model, change)


def with_undefined_filled(model: onnx.ModelProto, has_int64: bool) -> onnx.ModelProto:
    """What ONNX leaves undefined becomes the number given: NaN, an overflow, a float that its integer cannot hold.

    The order in which a scatter writes is undefined too, and is reversed.
    """
    constants = (numpy_helper.to_array(each) for each in model.graph.initializer if each.data_type in (F16, F32, F64))
    has_masks = any(np.isinf(each).any() for each in constants)
    limits = LIMITS if has_int64 else LIMITS | {I64: LIMITS[I32]}

    def change(b: _Nodes, node: onnx.NodeProto) -> None:
        dtype = b.dtype(node.output[0])
        if node.op_type == "Cast" and dtype in INTEGERS and b.dtype(node.input[0]) in FLOATS:
            wide, (lo, hi) = b.cast(node.input[0], F64), limits[dtype]
            fits = b.op(
                "And", b.op("Greater", wide, b.constant(lo - 1, F64)), b.op("Less", wide, b.constant(hi + 1, F64))
            )
            node.input[0] = b.op("Where", fits, wide, b.fill(hi))
            b.keep(node)
        elif dtype in (I32, I64) and node.op_type in _MAY_OVERFLOW:
            fits = b.op("LessOrEqual", b.op("Abs", b.in_float64(node)), b.constant(limits[dtype][1], F64))
            b.keep(node, lambda y: b.op("Where", fits, y, b.cast(b.fill(limits[dtype][1]), dtype)), [dtype])
        elif node.op_type in SCATTERS:
            b.reverse_updates(node)
            b.keep(node)
        else:
            is_narrowing = node.op_type == "Cast" and dtype == F16
            is_exact = node.op_type in _EXACT and not is_narrowing
            b.keep(node, None if is_exact else lambda y: b.defined(y, has_masks), FLOATS)

    model.graph.input.append(helper.make_tensor_value_info(_FILL, F64, []))
    return _rebuilt(model, change)


def in_true_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """On a CPU, onnxruntime computes a run of float16 nodes in float32, which hides an overflow between them."""

    def change(b: _Nodes, node: onnx.NodeProto) -> None:
        def rounded(y: str) -> str:
            # Each Mul keeps onnxruntime from cancelling these casts against its own.
            narrow = b.cast(b.op("Mul", b.cast(y, F32), 1), F16)
            return b.cast(b.op("Mul", b.cast(narrow, F32), 1), F16)

        b.keep(node, None if node.op_type in _EXACT else rounded, [F16])

    return _rebuilt(model, change)


def _rebuilt(model: onnx.ModelProto, change: Callable[[_Nodes, onnx.NodeProto], None]) -> onnx.ModelProto:
    model = onnx.shape_inference.infer_shapes(model)
    _Nodes("variant").edit(model.graph, change)
    return model


class _Nodes(Editor):
    def fill(self, most: float) -> str:
        return self.op("Mul", _FILL, self.constant(most / 2, F64))

    def moved(self, name: str, is_uniform: bool = False) -> str:
        dtype, start = self.dtype(name), self.constant(next(self._counter) * 61, I64)
        if is_uniform:
            noise = self.op("Gather", _NOISE, self.constant(0, I64))
        else:
            count = self.op("Range", start, self.op("Add", start, self.op("Size", name)), self.constant(1, I64))
            flat = self.op("Gather", _NOISE, self.op("Mod", count, self.constant(_PERIOD, I64)))
            noise = self.op("Reshape", flat, self.op("Shape", name))
        factor = self.op("Add", self.op("Mul", noise, _ROUNDING[dtype]), 1)
        x = self.cast(name, F32)
        # Near an underflow, the last place no longer shrinks with the number.
        least = self.op("Mul", self.op("Mul", self.op("Sign", x), noise), _LEAST_STEP)
        return self.cast(self.op("Add", self.op("Mul", x, factor), least), dtype)

    def defined(self, name: str, keeps_infinities: bool) -> str:
        dtype, wide = self.dtype(name), self.cast(name, F64)
        most = float(np.finfo(np.float16 if dtype == F16 else np.float32).max)
        is_defined = self.op(
            "LessOrEqual", self.op("Abs", wide), self.constant(np.inf if keeps_infinities else most, F64)
        )
        return self.cast(self.op("Where", is_defined, wide, self.fill(min(most, 1e9))), dtype)

    def in_float64(self, node: onnx.NodeProto) -> str:
        data = 1 if node.op_type in ("CumSum", "ReduceProd", "ReduceSum") else len(node.input)
        result = self.op(node.op_type, *(self.cast(each, F64) for each in node.input[:data]), *node.input[data:])
        self._nodes[-1].attribute.extend(node.attribute)
        return result

    def reverse_updates(self, node: onnx.NodeProto) -> None:
        if node.op_type == "ScatterElements":
            axes = [next((each.i for each in node.attribute if each.name == "axis"), 0)]
        else:
            axes = list(range(len(self._types.get(node.input[1], onnx.TypeProto()).tensor_type.shape.dim) - 1))
        for axis, index in itertools.product(axes, (1, 2)):
            bounds = (self.constant([each], I64) for each in (-1, LIMITS[I64][0], axis, -1))
            node.input[index] = self.op("Slice", node.input[index], *bounds)
