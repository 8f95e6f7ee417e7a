"""Cross-layer equalization: scaling a convolution's output channels, and undoing that in the weights that read them.

It is exact in floats, and adds no node. With residual Adds, the channels of many convolutions are scaled together.
"""

from __future__ import annotations

from collections.abc import MutableMapping

import attrs
import onnx_ir as ir

from trtc.ir.flow import Worklist, reads_elements
from trtc.ir.nodes import FULL_PRECISION, attribute, op_of, operands
from trtc.quantization.placement import Channels
from trtc.quantization.smoothing import Reader, best_gain
from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import by_input
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

RULE = "equalize_channels"

_WORTHWHILE = 0.9  # of the noise
# Scaling a channel of the operands scales that channel of the result.
_HOMOGENEOUS = ("Add", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "MaxPool", "Relu")


@attrs.define
class _Group:
    values: set[ir.Value]
    writers: list[ir.Node]
    readers: list[ir.Node]


def equalize(program: Program, stage: int, statistics: MutableMapping[Channels, Statistics]) -> int:
    """`statistics` follow the change. Returns how many groups of channels were scaled."""
    done: set[ir.Value] = set()
    count = 0
    for value in [node.inputs[0] for node in program.graph if node.op_type == "Conv"]:
        if value is None or value in done or (group := _group(program, value)) is None:
            continue
        done |= group.values
        tensors = {x: key for x in group.values if (key := Channels(stage, x.name or "", 1)) in statistics}
        readers = [Reader(x, statistics[tensors[operands(x)[0]]]) for x in group.readers if x.inputs[0] in tensors]
        # The noise of a residual input reaches the same layers.
        skips = [key for x, key in tensors.items() if [each.op_type for each in x.consumers()] == ["Add"]]
        readers += [Reader(group.readers[0], statistics[key]) for key in skips if readers]
        if readers and (best := best_gain(readers))[1] < _WORTHWHILE:
            _scale(program, group, best[0])
            statistics.update({key: statistics[key].mapped(best[0]) for key in tensors.values()})
            count += 1
    return count


def _group(program: Program, start: ir.Value) -> _Group | None:
    pending, writers, readers = Worklist([start]), [], []
    for value in pending:
        if (writer := value.producer()) is None:
            return None
        if has_weights(writer) and writer.op_type == "Conv":
            writers.append(writer)
        elif _passes_on(program, writer):
            pending.extend(operands(writer)[: 2 if writer.op_type == "Add" else 1])
        else:
            return None
        for reader in filter(reads_elements, value.consumers()):
            if reader.graph is not program.graph:
                return None
            if has_weights(reader) and (reader.op_type == "Conv" or program.fact(value).rank == 2):
                readers.append(reader)
            elif _passes_on(program, reader):
                pending.extend(reader.outputs[:1])
            else:
                return None
    return _Group(pending.seen, writers, readers)


def has_weights(node: ir.Node) -> bool:
    if op_of(node) not in ("Conv", "Gemm", "MatMul") or attribute(node, "transA"):
        return False
    weights = [each.const_value for each in operands(node)[1:]]
    is_matrix = weights[0] is not None and len(weights[0].shape) == 2
    is_plain = FULL_PRECISION not in node.metadata_props and (node.op_type == "Conv" or is_matrix)
    return is_plain and all(each is not None for each in weights)


def _passes_on(program: Program, node: ir.Node) -> bool:
    result = program.fact(node.outputs[0]).shape or ()
    given = [program.fact(each).shape or () for each in operands(node)[: 2 if node.op_type == "Add" else 1]]
    if not given or len(result) < 2 or any(each[:2] != result[:2] for each in given):
        return False
    if op_of(node) in ("Flatten", "Reshape", "Squeeze"):
        return True
    return op_of(node) in _HOMOGENEOUS and all(len(each) == len(result) for each in given)


def _scale(program: Program, group: _Group, gain: Array) -> None:
    for node in group.writers:
        with program.edit(node, RULE) as b:
            for index, array in enumerate(map(b.array, operands(node)[1:]), 1):
                b.set_operand(node, index, b.constant(array * gain.reshape(-1, *[1] * (array.ndim - 1))))
    for node in group.readers:
        with program.edit(node, RULE) as b:
            b.set_operand(node, 1, b.constant(by_input(node, 1 / gain)))
