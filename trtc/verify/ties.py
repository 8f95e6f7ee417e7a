"""How far a quantized model's answers depend on which way near-ties round.

Adding floats in another order moves a value by a few units in its last place. If that takes it across a rounding tie,
the quantized value moves by a whole step, and both results are right. So the original is run again with every
quantizer nudged by about that much, up and then down, and its own change is what the result is allowed. Where no value
is near a tie the change is nil, and nothing is forgiven.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtc.feeds import Feed
from trtc.ir.dtypes import F32, Array
from trtc.ir.nodes import constant_of

_NUDGE = 2.0**-19  # of a tensor's peak: 16 units in the last place of a float32
_MARGIN = 2  # the result may tip some ties one way and some the other

# Operators that round their first operand, a float.
_ROUND_DATA = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
# Operators that round an inner float, with the position of the scale that it is divided by.
_ROUND_BY_SCALE = {"QLinearAdd": 6, "QLinearMul": 6, "QLinearSigmoid": 3, "QLinearAveragePool": 3, "QLinearSoftmax": 1}
_ROUNDS_BY_CHOICE = "MatMulNBits"  # its accuracy_level lets a kernel quantize the activations, or not


def has_quantizers(model: ir.Model) -> bool:
    ops = {*_ROUND_DATA, *_ROUND_BY_SCALE, _ROUNDS_BY_CHOICE}
    return any(node.op_type in ops for node in model.graph.all_nodes())


def infinite_quantizer(model: ir.Model) -> ir.Node | None:
    """Calibrating on an infinite mask gives an infinite scale, and then NaN is rounded to an integer."""
    quantizers = (node for node in model.graph.all_nodes() if node.op_type == "QuantizeLinear")
    scales = ((node, constant_of(node.inputs[1])) for node in quantizers)
    return next((node for node, scale in scales if scale is not None and not np.isfinite(scale).all()), None)


def nudged(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    for sign in (1, -1):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        _nudge(copy.graph, sign * _NUDGE, {each.name: each.data_type for each in model.graph.initializer})
        yield copy


def slack(expected: Feed, others: Sequence[Feed]) -> dict[str, float]:
    """For each output, the error that tipped ties explain, from the answers of the nudged models."""

    def change(name: str, other: Feed) -> float:
        if other[name].shape != expected[name].shape:
            return 0.0
        gap = _gap(expected[name], other[name])
        return float(gap[np.isfinite(gap)].max(initial=0))

    numeric = [name for name, array in expected.items() if isinstance(array, np.ndarray) and array.dtype.kind in "iuf"]
    return {name: _MARGIN * max(change(name, other) for other in others) for name in numeric}


def forgiven(expected: Feed, actual: Feed, allowed: Mapping[str, float]) -> Feed:
    """`actual`, with the expected value for each element that is within what is allowed."""
    alike = [name for name in allowed if name in actual and _form(actual[name]) == _form(expected[name])]
    return actual | {
        name: np.where(_gap(expected[name], actual[name]) <= allowed[name], expected[name], actual[name])
        for name in alike
        if allowed[name]
    }


def _form(array: Array) -> tuple[object, ...]:
    return array.dtype, array.shape


def _gap(left: Array, right: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(left.astype(np.float64) - right))


def _nudge(graph: onnx.GraphProto, amount: float, dtypes: Mapping[str, int]) -> None:
    for position, node in reversed(list(enumerate(graph.node))):
        for each in node.attribute:
            if each.HasField("g"):
                _nudge(each.g, amount, dtypes)
            elif node.op_type == _ROUNDS_BY_CHOICE and each.name == "accuracy_level":
                each.i = 0
        if node.op_type not in _ROUND_DATA and node.op_type not in _ROUND_BY_SCALE:
            continue
        index = _ROUND_BY_SCALE.get(node.op_type, 0)
        x = node.input[index]
        if index == 0 and x in dtypes:
            continue  # weights are the same on both sides
        # Only float32 is fine enough to be nudged; a scale tells the type of the data.
        if node.op_type == "QuantizeLinear" and dtypes.get(node.input[1], F32) != F32:
            continue
        factor, size, peak, shift, moved = (f"{node.output[0]}.trtc.nudge{each}" for each in range(5))
        node.input[index] = moved
        for new in (
            helper.make_node("Add", [x, shift], [moved]),
            helper.make_node("Mul", [peak, factor], [shift]),
            helper.make_node("ReduceMax", [size], [peak], keepdims=0),
            helper.make_node("Abs", [x], [size]),
            helper.make_node("Constant", [], [factor], value=numpy_helper.from_array(np.array(amount, np.float32))),
        ):
            graph.node.insert(position, new)
