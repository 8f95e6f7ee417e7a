"""Verifying in pieces a model that magnifies rounding, as a vocoder that works with phases does.

The sine of a running sum turns an error in the last place into a visible one, and the angle of a Fourier coefficient
that should be 0 is nothing but rounding. A trained recurrent layer can magnify an error a hundredfold. No two runtimes
agree after such a step. So the result is compared with the original just before it, at the usual tolerance, and then
carries on from the original's value.

A deep trained network magnifies a little in every block, and thirty blocks take rounding past the tolerance. Its
pieces are the blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import F32, dtype_name
from trtc.ir.nodes import operands, producer
from trtc.manifest import StageInput
from trtc.stages.assemble import Assembly

_PHASE_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Cast", "Resize", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather"}
)
_RECURRENT = ("GRU", "LSTM", "RNN")
_FLOAT_LAYERS = ("Attention", "Gelu", "Normalization")  # how their names end
_PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulNBits")
_ENDS_A_BLOCK = ("Add", "BatchNormalization", "Mul", "Reshape", "Transpose")


def find_checkpoints(original: ir.Model, result: Assembly) -> list[str]:
    """Tensors just before such steps. A tensor keeps its name only while it keeps its value."""
    kept = _kept(result)

    def is_angle(value: ir.Value) -> bool:
        return any(reader.op_type in ("Sin", "Cos") for reader in value.consumers())

    found: list[ir.Value] = []
    for node in original.graph:
        if node.op_type == "CumSum":
            found += _first(node.outputs[0], is_angle)
        elif node.op_type in ("STFT", "DFT"):
            found += _first(node.outputs[0], lambda value: value.name in kept)
    if found:  # such a model also magnifies the error that one stage hands to the next, and ends in magnitudes
        handed = {each.name for stage in result.stages for each in stage.inputs if each.dtype == "float32"}
        found += [value for node in original.graph for value in node.outputs if value.name in handed]
        found += [_last_kept(operands(node)[0], kept) for node in original.graph if node.op_type == "Exp"]
    found += [_last_kept(operands(node)[0], kept) for node in original.graph if node.op_type in _RECURRENT]
    return sorted({value.name or "" for value in found if value.name in kept and not value.is_graph_output()})


def find_residuals(original: ir.Model, result: Assembly) -> list[str]:
    """The last product of each block that is added to a running sum. That sum's own peak would hide a block's error."""
    kept = _kept(result)
    computed = {value for value in original.graph.inputs if not value.is_initializer()}
    for node in original.graph:
        if node.op_type != "Shape" and not computed.isdisjoint(node.inputs):
            computed.update(node.outputs)

    def is_summed(value: ir.Value) -> bool:
        readers = [reader for reader in value.consumers() if reader.op_type != "Shape"]
        if len(readers) != 1 or readers[0].op_type not in _ENDS_A_BLOCK:
            return False
        (reader,) = readers
        return reader.op_type == "Add" if computed.issuperset(reader.inputs) else is_summed(reader.outputs[0])

    weighted = (node for node in original.graph if node.op_type in _PRODUCTS and node.inputs[1] not in computed)
    products = (value for node in weighted for value in node.outputs if value in computed and is_summed(value))
    return [value.name or "" for value in products if value.name in kept and not value.is_graph_output()]


def find_respelled(original: ir.Model, result: Assembly) -> list[str]:
    """The results of float layers that are now spelled out, whose rounding can tip a quantizer's ties."""
    ops = {value.name: node.op_type for model in result.models for node in model.graph for value in node.outputs}
    layers = (node for node in original.graph if node.op_type.endswith(_FLOAT_LAYERS))
    results = (node.outputs[0] for node in layers if ops.get(node.outputs[0].name, node.op_type) != node.op_type)
    return [value.name or "" for value in results if not value.is_graph_output()]


def given(name: str) -> str:
    """The input that holds the original's value of a checkpoint."""
    return f"{name}.trtc.given"


def showing(original: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy of the original with the checkpoints as further outputs."""
    copy = original.clone()
    copy.graph.outputs.extend(value for node in copy.graph for value in node.outputs if value.name in names)
    return copy


def resumed(result: Assembly, names: Sequence[str]) -> Assembly:
    """A copy of the result that gives its own value of each checkpoint, and carries on from the one given."""
    models, stages = [model.clone() for model in result.models], []
    for model, stage in zip(models, result.stages):
        inputs = [attrs.evolve(each, name=given(each.name)) if each.name in names else each for each in stage.inputs]
        for value in model.graph.inputs:
            value.name = given(value.name) if value.name and value.name in names else value.name
        for value in [value for node in model.graph for value in node.outputs if value.name in names]:
            stand_in = ir.Value(name=given(value.name or ""), type=value.type or ir.TensorType(F32), shape=value.shape)
            for reader, index in value.uses():
                reader.replace_input_with(index, stand_in)
            model.graph.inputs.append(stand_in)
            model.graph.outputs.extend([] if value.is_graph_output() else [value])
            inputs.append(StageInput(stand_in.name or "", dtype_name(value.dtype or F32), [], [], []))
        stages.append(attrs.evolve(stage, inputs=inputs))
    return attrs.evolve(result, models=models, stages=stages)


def _kept(result: Assembly) -> set[str | None]:
    return {value.name for model in result.models for node in model.graph for value in node.outputs}


def _last_kept(value: ir.Value, kept: Container[str | None]) -> ir.Value:
    while value.name not in kept and (node := producer(value, *_PHASE_ARITHMETIC)):
        value = operands(node)[0]
    return value


def _first(start: ir.Value, is_wanted: Callable[[ir.Value], bool]) -> Iterator[ir.Value]:
    """The first wanted value on each path of plain arithmetic from `start`."""
    pending, seen = [start], {start}
    while pending:
        if is_wanted(value := pending.pop()):
            yield value
            continue
        readers = [reader for reader in value.consumers() if reader.op_type in _PHASE_ARITHMETIC]
        following = {result for reader in readers for result in reader.outputs} - seen
        seen |= following
        pending += following
