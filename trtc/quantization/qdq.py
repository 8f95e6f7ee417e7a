"""Writing Q/DQ into a graph, and taking them out again.

Everything from a DQ to the end of its fusion stays float32, with float32 scales and weights: TensorRT 8 takes no other
form, and a Cast within would break the fusion.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtc.accuracy.simulation import Alternative, Place, place_of
from trtc.analysis.context import known
from trtc.ir.dtypes import F32
from trtc.ir.flow import upstream
from trtc.ir.nodes import INT8_LAYER, SMOOTHING, constant_of, operands, producer
from trtc.ir.traits import GEMMS, LAYOUT
from trtc.precision import casts
from trtc.precision.apply import RANK
from trtc.precision.candidates import data_operands
from trtc.quantization.placement import Channels, Operand
from trtc.quantization.region import int8_layers
from trtc.quantization.scales import Encoding, Scales, nodes_by_place, smoothed_weights
from trtc.quantization.weights import STEPS, bias_of, by_input, output_axis, rounded_weights
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

RULE = "quantize_to_int8"

_CORRECTED = "trtc.corrected_bias."  # begins the name of a bias, or of weights, whose true values are kept apart
_POINTWISE = frozenset(
    """Add BatchNormalization Clip Div Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Mul Pow PRelu Relu Sigmoid
    Softplus Sub Tanh""".split()  # noqa: SIM905
)
_BEFORE_Q = LAYOUT | {"MaxPool", "Pad", "Resize"}  # these stay in INT8 on the way to a Q


def switch(layer: Place) -> Place:
    """What a simulation is given to run this layer in INT8."""
    return layer[0], f"{layer[1]}\nin INT8"


def alternatives(programs: Sequence[Program], scales: Scales) -> dict[Place, Alternative]:
    """For a simulation of `programs`: each node as it computes when its layer is in INT8."""
    nodes = nodes_by_place(programs)

    def build(each: Operand, index: int, b: Builder, node: ir.Node) -> ir.Value:
        encoding, inputs = scales.encodings[each.tensor], list(node.inputs)
        inputs[index] = _encoded(b, operands(node)[index], encoding)
        if each.reader != each.layer:
            return b.copy(node, inputs)[0]
        own, frozen = scales.weights[each.layer], _detached(node)
        nearest = _lazy(b, node, lambda: rounded_weights(frozen, smoothed_weights(frozen, encoding), own.scales))
        inputs[1] = nearest if own.steps is None else b.constant(own.steps)
        result = b.copy(node, inputs)[0]
        trailing = [1] * (len(b.shape(result)) - 2) if node.op_type == "Conv" else []
        return result if own.correction is None else b.Add(result, own.correction.reshape(-1, *trailing))

    return {
        each.reader: (switch(each.layer), functools.partial(build, each, _index(nodes[each.reader], each)))
        for each in scales.operands
    }


def quantize(
    programs: Sequence[Program], scales: Scales, layers: Sequence[Place], may_round: Collection[Place]
) -> tuple[list[Place], dict[str, Array]]:
    """`layers` are the most harmful first, and only nodes that `may_round` fuse into them.

    Returns all of those nodes, and the biases and weights that were corrected, as they were.
    """
    nodes, originals = nodes_by_place(programs), dict[str, Array]()

    def corrected(original: Array, array: Array) -> ir.Value:
        originals[name := f"{_CORRECTED}{len(originals)}"] = original
        return ir.Value(name=name, const_value=ir.Tensor(array))

    chosen = [(each, _index(nodes[each.reader], each)) for each in scales.operands if each.layer in layers]
    pairs: dict[Channels, ir.Value] = {}
    for each, index in chosen:
        node, encoding = nodes[each.reader], scales.encodings[each.tensor]
        with programs[each.reader[0]].edit(node, RULE) as b:
            b.name = f"{node.name}/Quantize"
            value = operands(node)[index]
            value = operands(known(value.producer()))[0] if encoding.is_shifted else value
            pairs[each.tensor] = pairs.get(each.tensor) or _encoded(b, value, encoding)
            b.set_operand(node, index, pairs[each.tensor])
            if encoding.is_shifted:
                _quantizer(pairs[each.tensor]).metadata_props[SMOOTHING] = "1"  # its saturation stands for the Clip
            node.metadata_props[INT8_LAYER] = each.layer[1]
            if each.reader != each.layer:
                continue
            own, weights = scales.weights[each.layer], operands(node)[1]
            if encoding.gain is not None:
                weights = _lazy(b, node, functools.partial(smoothed_weights, _detached(node), encoding))
            elif own.steps is not None:
                weights = corrected(b.array(weights), own.steps)
            b.set_operand(node, 1, _pair(b, weights, own.scales, -output_axis(node)))
            if own.correction is not None:
                holder, at = known(bias_of(node))
                bias, holder.metadata_props[INT8_LAYER] = b.array(holder.inputs[at]), each.layer[1]
                b.set_operand(holder, at, corrected(bias, bias + own.correction))
    for stage, program in enumerate(programs):
        _mark_fusions(program, {node for node in program.graph if place_of(stage, node) in may_round})
        for name, fused in int8_layers(program.graph).items():
            for node in fused:
                node.metadata_props[RANK] = str(layers.index((stage, name)) - len(layers))  # before those in fp16
    return [place for place, node in nodes.items() if INT8_LAYER in node.metadata_props], originals


def unquantize(
    program: Program, layers: Collection[str], remainders: Mapping[str, Array], to_fp16: bool = True
) -> None:
    """Have these INT8 layers, and what is fused into them, compute in fp16, or else float32, with their true weights.

    `layers` are keys of `int8_layers`; other names are ignored. `remainders` are the folder's, with true values.
    """
    freed = [node for node in program.graph if node.metadata_props.get(INT8_LAYER) in layers]
    for node in list(freed):
        del node.metadata_props[INT8_LAYER]
        with program.edit(node, "unquantize") as b:
            given = {at: _decoded(b, x) for at, x in enumerate(node.inputs) if x and producer(x, "DequantizeLinear")}
            for index, (value, _) in given.items():
                b.set_operand(node, index, value)
            if node.op_type in GEMMS and (gain := given[0][1]) is not None:
                b.set_operand(node, 1, b.constant(by_input(node, gain, b.array(given[1][0]))))
            for index, value in (dict(enumerate(operands(node))) | {at: x for at, (x, _) in given.items()}).items():
                if value.const_value is not None and (value.name or "").startswith(_CORRECTED):
                    b.set_operand(node, index, b.constant(remainders[value.name or ""]))
        freed += [each for each in b.created if each.op_type == "Clip"]
    if to_fp16:
        casts.narrow(program, freed, casts.Remainders())


def _index(node: ir.Node, operand: Operand) -> int:
    return [each.name for each in operands(node)].index(operand.tensor.name)


def _detached(layer: ir.Node) -> ir.Node:
    """A stand-in that keeps the layer's weights as they are now."""
    weights = ir.Value(const_value=operands(layer)[1].const_value)
    return ir.Node("", layer.op_type, [None, weights], list(layer.attributes.values()))


def _lazy(b: Builder, layer: ir.Node, make: Callable[[], Array]) -> ir.Value:
    """Computed only as it is written, so that no second copy of the weights is held."""
    shape = ir.Shape(b.array(layer.inputs[1]).shape)
    return b.program.constants.of_tensor(ir.LazyTensor(lambda: ir.Tensor(make()), F32, shape), f"{layer.name}.weight")


def _encoded(b: Builder, value: ir.Value, encoding: Encoding) -> ir.Value:
    for op, vector in (("Mul", encoding.gain), ("Add", encoding.offset)):
        if vector is not None:
            value = b.op(op, value, vector)
            known(value.producer()).metadata_props[SMOOTHING] = "1"
    return _pair(b, value, np.array(encoding.scale, np.float32), None)


def _pair(b: Builder, value: ir.Value, scale: Array, axis: int | None) -> ir.Value:
    """Axis 1 is given as -1, since the default would not be written, and TensorRT 8 would read it as 0."""
    zero = np.zeros(scale.shape, np.int8)
    return b.DequantizeLinear(b.QuantizeLinear(value, scale, zero, axis=axis), scale, zero, axis=axis)


def _quantizer(pair: ir.Value) -> ir.Node:
    return known(operands(known(pair.producer()))[0].producer())


def _decoded(b: Builder, pair: ir.Value) -> tuple[ir.Value, Array | None]:
    """What was quantized, and its gain."""
    (value, scale, _), gain = operands(_quantizer(pair)), None
    if SMOOTHING in _quantizer(pair).metadata_props:
        return b.Clip(value, -(STEPS + 1) * b.array(scale)), None
    while (step := value.producer()) and SMOOTHING in step.metadata_props:
        value, gain = operands(step)[0], constant_of(step.inputs[1])
    return value, gain


def _mark_fusions(program: Program, allowed: Collection[ir.Node]) -> None:
    """Pointwise nodes that read only a fusion's results are part of it; and those that move data, if a Q follows."""
    quantized = (node.inputs[0] for node in program.nodes("QuantizeLinear"))
    before_q = upstream(quantized, lambda node: node.op_type in _POINTWISE | _BEFORE_Q)
    for node in (node for node in program.graph if node in allowed and INT8_LAYER not in node.metadata_props):
        sources = [value.producer() for value in data_operands(program, node) if value.const_value is None]
        layers = [each and each.metadata_props.get(INT8_LAYER) for each in sources]
        is_fusable = node.op_type in _POINTWISE or (node.op_type in _BEFORE_Q and node.outputs[0] in before_q)
        if is_fusable and layers and all(layers):
            node.metadata_props[INT8_LAYER] = layers[-1] or ""
