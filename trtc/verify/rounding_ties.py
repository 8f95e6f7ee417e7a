"""Which elements of a quantized model's tensors depend on the way that a near-tie rounds.

Adding floats in another order moves a value by a few units in its last place. If that takes it across a rounding tie,
the quantized value moves by a whole step, and both results are right. So the original is run again with every
quantizer nudged by about that much, up and then down. An element that this moves may lie anywhere within the move, and
no other element is forgiven.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.nodes import constant_of
from trtc.reference.proto_editor import Editor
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
    weights = {each.name: each.data_type for each in model.graph.initializer}

    def nudge(b: Editor, node: onnx.NodeProto) -> None:
        x = node.input[index := ROUND_BY_SCALE.get(node.op_type, 0)]
        is_weight = index == 0 and x in weights  # which is the same on both sides
        # Only float32 is fine enough to be nudged; a scale tells the type of the data.
        is_coarse = node.op_type == "QuantizeLinear" and weights.get(node.input[1], F32) != F32
        if not is_weight and not is_coarse:
            size = b.op("Abs", x)
            nearby = b.op("Min", b.op("ReduceMax", size, keepdims=0), b.op("Mul", size, _REACH))
            node.input[index] = b.op("Add", x, b.op("Mul", nearby, sign * _NUDGE))
        b.keep(node)

    without_rounding_by_choice(model.graph)
    Editor("nudge").edit(model.graph, nudge, {*_ROUND_DATA, *ROUND_BY_SCALE})
    return model


def without_rounding_by_choice(graph: onnx.GraphProto) -> None:
    def in_floats(b: Editor, node: onnx.NodeProto) -> None:
        for each in node.attribute:
            if each.name == "accuracy_level":
                each.i = 0
        b.keep(node)

    Editor("accuracy").edit(graph, in_floats, [_ROUNDS_BY_CHOICE])


def without_flips(expected: Feed, actual: Feed, nudged_runs: Sequence[Feed]) -> tuple[Feed, int]:
    """`actual`, each element moved towards the expected one by as much as a nudge moved it; and how many moved."""
    settled, count = dict(actual), 0
    for name, wanted in expected.items():
        if not isinstance(wanted, np.ndarray) or wanted.dtype.kind not in "iuf":
            continue
        got, others = actual[name], [run[name] for run in nudged_runs]
        if not any(other_form(wanted, each) for each in (got, *others)):
            runs = np.stack([wanted, *others])
            lowest, highest = runs.min(0), runs.max(0)
            is_flipped = (lowest < highest) & np.isfinite(runs).all(0) & (got != wanted)
            with np.errstate(invalid="ignore"):
                settled[name] = np.where(is_flipped, wanted + (got - np.clip(got, lowest, highest)), got)
            count += int(np.count_nonzero(is_flipped))
    return settled, count
