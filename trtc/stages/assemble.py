"""From a program to one ONNX model for each stage, and the manifest's account of them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.errors import TrtcError
from trtc.ir.dtypes import dtype_name
from trtc.onnx_io.emit import Part, emit_part
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Size, Stage, StageInput, Tensor
from trtc.stages.cuts import Cuts
from trtc.stages.manifest_entries import stage_inputs, tensor, tensors
from trtc.stages.measure import admit_samples
from trtc.stages.scalars import pass_as_vectors


@attrs.frozen
class Assembly:
    models: Sequence[ir.Model]
    stages: list[Stage]
    original_dtypes: dict[str, ir.DataType]  # of the inputs and outputs that the stages hold in another type


def assemble(program: Program, parts: Sequence[Part], profiled: bool = True) -> Assembly:
    """A program that is only partly rewritten may have no profile, and can still be run."""
    stages = describe_stages(program, parts, profiled)
    models = [emit_part(program, part) for part in parts]
    outer = {value.name or "" for value in (*program.graph.inputs, *program.graph.outputs)}
    stages = [pass_as_vectors(model, stage, outer) for model, stage in zip(models, stages)]
    return Assembly(models, stages, program.original_dtypes)


def give_ranges(program: Program, parts: Sequence[Part]) -> None:
    """Find the further sizes that the stages need ranges for: all at once, as one can bear on the choice of another."""
    known = set(program.inputs.symbols)
    for part in parts:
        handed = {name: program.fact(value).shape for name, value in part.inputs.items() if not value.is_graph_input()}
        for name, shape in handed.items():
            if shape is None:
                raise TrtcError(f'"{name}" must pass from one stage to the next, and its rank is unknown')
            for symbol in sorted(dims.sources(*shape), key=str):
                program.inputs.give_range(symbol)
        stage_inputs(program, part)
    added = [each for each, requested in program.inputs.symbols.items() if requested.is_computed and each not in known]
    admit_samples(program, added)


def describe_stages(program: Program, parts: Sequence[Part], profiled: bool = True) -> list[Stage]:
    """If `profiled`, `give_ranges` must have been called."""
    ranges = {symbol.name: span for symbol, span in program.inputs.choose().items()}
    cuts = program.attached(Cuts) or Cuts()
    return [
        Stage(
            f"stage{index}.onnx" if len(parts) > 1 else "model.onnx",
            None,
            stage_inputs(program, part) if profiled else _bare_inputs(program, part),
            [attrs.evolve(tensor(name, program.fact(x)), trim=cuts.trims.get(x)) for name, x in part.outputs.items()],
            [Size(name, *attrs.astuple(ranges[name])) for name in part.sizes] or None,
            flags=[each for each in cuts.guards.flags if each.name in part.outputs] or None,
        )
        for index, part in enumerate(parts)
    ]


def model_outputs(program: Program) -> list[Tensor]:
    """The original's outputs, as the runtime returns them."""
    cuts = program.attached(Cuts) or Cuts()
    values = [value for value in program.graph.outputs if value not in cuts.extra_outputs]
    described = tensors(program, values)
    for value, each in zip(values, described):
        if each.shape and (trim := cuts.trims.get(value)):
            each.shape[trim.axis] = trim.count
    return described


def _bare_inputs(program: Program, part: Part) -> list[StageInput]:
    return [StageInput(name, dtype_name(program.fact(value).dtype), [], [], []) for name, value in part.inputs.items()]
