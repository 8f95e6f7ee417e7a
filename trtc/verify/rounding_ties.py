"""Which elements of a quantized model's tensors depend on the way that a near-tie rounds.

Adding floats in another order moves a value by a few units in its last place. If that takes it across a rounding tie,
the quantized value moves by a whole step, and both results are right. So the original is run again with every
quantizer nudged by about that much, up and then down. An element that this moves may lie anywhere within the move, and
no other element is forgiven.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtc.ir.dtypes import F32
from trtc.ir.nodes import constant_of
from trtc.support.arrays import Feed
from trtc.support.compare import other_form

_NUDGE = 2.0**-19  # of a tensor's peak: 16 units in the last place of a float32
_REACH = 64  # times an element's own size is the most that counts as that peak, which may be a mask's

# Operators that round their first operand, a float.
_ROUND_DATA = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
# Operators that round an inner float, with the position of the scale that it is divided by.
ROUND_BY_SCALE = {"QLinearAdd": 6, "QLinearMul": 6, "QLinearSigmoid": 3, "QLinearAveragePool": 3, "QLinearSoftmax": 1}
_ROUNDS_BY_CHOICE = "MatMulNBits"  # its accuracy_level lets a kernel quantize the activations, or not


def has_quantizers(model: ir.Model) -> bool:
    ops = {*_ROUND_DATA, *ROUND_BY_SCALE, _ROUNDS_BY_CHOICE}
    return any(node.op_type in ops for node in model.graph.all_nodes())


def infinite_quantizer(model: ir.Model) -> ir.Node | None:
    """Calibrating on an infinite mask gives an infinite scale, and then NaN is rounded to an integer."""
    quantizers = (node for node in model.graph.all_nodes() if node.op_type == "QuantizeLinear")
    scales = ((node, constant_of(node.inputs[1])) for node in quantizers)
    return next((node for node, scale in scales if scale is not None and not np.isfinite(scale).all()), None)


def nudged(model: onnx.ModelProto, sign: int) -> onnx.ModelProto:
    """Changes `model`, and returns it."""
    without_rounding_by_choice(model.graph)
    _nudge(model.graph, sign * _NUDGE, {each.name: each.data_type for each in model.graph.initializer})
    return model


def without_rounding_by_choice(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for each in node.attribute:
            if each.HasField("g"):
                without_rounding_by_choice(each.g)
            elif node.op_type == _ROUNDS_BY_CHOICE and each.name == "accuracy_level":
                each.i = 0


def untipped(expected: Feed, actual: Feed, nudged_runs: Sequence[Feed]) -> tuple[Feed, int]:
    """`actual`, each element moved towards the expected one by as much as a nudge moved it; and how many moved."""
    settled, count = dict(actual), 0
    for name, wanted in expected.items():
        if not isinstance(wanted, np.ndarray) or wanted.dtype.kind not in "iuf":
            continue
        got, others = actual[name], [run[name] for run in nudged_runs]
        if not any(other_form(wanted, each) for each in (got, *others)):
            runs = np.stack([wanted, *others])
            lowest, highest = runs.min(0), runs.max(0)
            is_tipped = (lowest < highest) & np.isfinite(runs).all(0) & (got != wanted)
            with np.errstate(invalid="ignore"):
                settled[name] = np.where(is_tipped, wanted + (got - np.clip(got, lowest, highest)), got)
            count += int(np.count_nonzero(is_tipped))
    return settled, count


def _nudge(graph: onnx.GraphProto, amount: float, dtypes: Mapping[str, int]) -> None:
    for position, node in reversed(list(enumerate(graph.node))):
        for each in node.attribute:
            if each.HasField("g"):
                _nudge(each.g, amount, dtypes)
        if node.op_type not in _ROUND_DATA and node.op_type not in ROUND_BY_SCALE:
            continue
        index = ROUND_BY_SCALE.get(node.op_type, 0)
        x = node.input[index]
        if index == 0 and x in dtypes:
            continue  # weights are the same on both sides
        # Only float32 is fine enough to be nudged; a scale tells the type of the data.
        if node.op_type == "QuantizeLinear" and dtypes.get(node.input[1], F32) != F32:
            continue
        names = (f"{node.output[0]}.trtc.nudge{each}" for each in range(8))
        factor, reach, size, peak, limit, nearby, shift, moved = names
        node.input[index] = moved
        for new in (
            helper.make_node("Add", [x, shift], [moved]),
            helper.make_node("Mul", [nearby, factor], [shift]),
            helper.make_node("Min", [peak, limit], [nearby]),
            helper.make_node("Mul", [size, reach], [limit]),
            helper.make_node("Constant", [], [reach], value=numpy_helper.from_array(np.array(_REACH, np.float32))),
            helper.make_node("ReduceMax", [size], [peak], keepdims=0),
            helper.make_node("Abs", [x], [size]),
            helper.make_node("Constant", [], [factor], value=numpy_helper.from_array(np.array(amount, np.float32))),
        ):
            graph.node.insert(position, new)
