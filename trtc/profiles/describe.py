"""A program's inputs, outputs and ranges, as the manifest and the summary give them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc import manifest
from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.errors import TrtcError
from trtc.ir.dtypes import dtype_name
from trtc.ir.nodes import operands
from trtc.profiles.request import Range
from trtc.rewrite.program import Program
from trtc.stages.partition import Part
from trtc.targets.limits import shape_operands


@attrs.frozen
class Dimension:
    """A free dimension, the range that it got, and whether the user chose any of that."""

    name: str
    range: Range
    is_default: bool


def shape_tensor_inputs(program: Program, part: Part) -> list[ir.Value]:
    """The inputs whose elements reach an operand that TensorRT reads as a shape."""
    pending = [value for node in part.all_nodes() for value in shape_operands(node)]
    reached: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in reached:
            reached.add(value)
            if (node := value.producer()) is not None and node.op_type not in ("Shape", "Size", "ReadBack"):
                pending += operands(node)
    return [value for value in part.inputs.values() if value in reached and program.fact(value).content is not None]


def stage_inputs(program: Program, part: Part) -> list[manifest.StageInput]:
    shape_tensors = shape_tensor_inputs(program, part)
    for value in shape_tensors:
        program.inputs.use_as_shape(value)
    ranges, described = program.inputs.choose(), []
    for name, value in part.inputs.items():
        fact = program.fact(value)
        if fact.shape is None:
            raise TrtcError(f'input "{value.name}" is a sequence or an optional, and TensorRT takes only tensors')
        values = manifest.Values(*_corners(fact.content or (), ranges)) if value in shape_tensors else None
        smallest, usual, largest = _corners(fact.shape, ranges)
        described.append(manifest.StageInput(name, dtype_name(fact.dtype), smallest, usual, largest, values))
    return described


def tensors(program: Program, values: Sequence[ir.Value]) -> list[manifest.Tensor]:
    facts = map(program.fact, values)
    return [
        manifest.Tensor(
            value.name or "", dtype_name(fact.dtype), None if fact.shape is None else [*map(_label, fact.shape)]
        )
        for value, fact in zip(values, facts)
    ]


def as_declared(program: Program, described: Sequence[manifest.Tensor]) -> list[manifest.Tensor]:
    """Inputs or outputs with the types that the original model gave them."""
    originals = {name: dtype_name(dtype) for name, dtype in program.original_dtypes.items()}
    return [attrs.evolve(each, dtype=originals.get(each.name, each.dtype)) for each in described]


def dimensions(program: Program) -> list[Dimension]:
    wishes = program.inputs.symbols
    return [
        Dimension(symbol.name, span, wishes[symbol].asked == (None,) * 3)
        for symbol, span in program.inputs.choose().items()
    ]


def _label(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else str(dim)


def _corners(shape: Sequence[Dim], ranges: Mapping[Symbol, Range]) -> list[list[int]]:
    corners = ({symbol: attrs.astuple(span)[corner] for symbol, span in ranges.items()} for corner in range(3))
    smallest, usual, largest = ([dims.evaluate(dim, sizes) for dim in shape] for sizes in corners)
    # What passes between stages may shrink as the model's input grows.
    return [[*map(min, smallest, usual, largest)], usual, [*map(max, smallest, usual, largest)]]
