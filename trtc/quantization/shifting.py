"""Giving a Relu's result all 256 steps, where a symmetric Q would leave the negative half unused.

The convolution before it lowers its bias, and those that read it raise theirs. The Relu becomes a Clip at the lowest
step, which is exact in floats; and as Q saturates there, a reader in INT8 does without the Clip.
"""

from __future__ import annotations

from collections.abc import MutableMapping

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.ir.flow import reads_elements, upstream
from trtc.ir.nodes import attribute, operands, producer, use_count
from trtc.quantization.equalization import has_weights
from trtc.quantization.placement import Channels
from trtc.quantization.scales import Encoding, encoding_for
from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import STEPS, applied
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

RULE = "shift_to_signed_range"


def shift(program: Program, stage: int, statistics: MutableMapping[Channels, Statistics]) -> dict[Channels, Encoding]:
    """`statistics` follow the change. Returns the encodings of the tensors that were shifted."""
    encodings = {}
    for value in [node.outputs[0] for node in program.nodes("Relu", "MaxPool")]:
        tensor, readers = Channels(stage, value.name or "", 1), list(value.consumers())
        if tensor not in statistics or not (relu := _relu_of(value)) or not all(map(_takes_offset, readers)):
            continue
        if value.is_graph_output() or _is_bypassed(program, value):
            continue
        seen, ones = statistics[tensor], np.ones_like(statistics[tensor].low)
        encoding = encoding_for(readers, seen)
        scale = np.float32(encoding.scale * STEPS / (2 * STEPS + 1))
        floor, (raw,) = -(STEPS + 1) * scale, operands(relu)
        _add_to_bias(program, known(raw.producer()), np.full_like(ones, floor))
        for each in readers:
            _add_to_bias(program, each, applied(each, None, -floor * ones))
        with program.edit(last := known(value.producer()), RULE) as b:
            b.replace(value, clipped := b.Clip(raw if last is relu else b.copy(last, [raw])[0], floor))
        clipped.name = tensor.name
        statistics[tensor] = seen.mapped(ones, float(floor))
        encodings[tensor] = attrs.evolve(encoding, scale=float(scale), is_shifted=True)
    return encodings


def _relu_of(value: ir.Value) -> ir.Node | None:
    """The one that gives this value, or its MaxPool, from a convolution; if nothing else reads the steps between."""
    between = []
    if (pool := producer(value, "MaxPool")) and len(pool.outputs) == 1:
        between.append(value := operands(pool)[0])
    if not (relu := producer(value, "Relu")) or not (writer := producer(relu.inputs[0], "Conv")):
        return None
    is_private = all(use_count(x) == 1 and not x.is_graph_output() for x in (*between, *writer.outputs))
    return relu if is_private and has_weights(writer) else None


def _is_bypassed(program: Program, value: ir.Value) -> bool:
    """Beside a skip connection a tensor's noise counts for little, and it keeps its Relu, which fuses best in fp16."""
    around = upstream(program.graph.outputs, lambda node: reads_elements(node) and node is not value.producer())
    return any(producer(each, "Conv") for each in upstream([value]) if each in around)


def _takes_offset(node: ir.Node) -> bool:
    """Padding would stay at 0, where all else has moved."""
    is_padded = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
    return node.op_type == "Conv" and has_weights(node) and not is_padded


def _add_to_bias(program: Program, conv: ir.Node, amounts: Array) -> None:
    conv.resize_inputs(3)
    with program.edit(conv, RULE) as b:
        b.set_operand(conv, 2, b.constant(amounts + (0 if conv.inputs[2] is None else b.array(conv.inputs[2]))))
