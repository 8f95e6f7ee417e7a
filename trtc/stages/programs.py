"""A stage that has been emitted, as a program again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.work import Work
from trtc.onnx_io.lift import lift
from trtc.onnx_io.load import Source
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Extent, StageInput, by_profile
from trtc.stages.assemble import Assembly
from trtc.targets import Target


def lift_stage(model: Source | ir.Model, inputs: Sequence[StageInput], target: Target) -> Program:
    """Facts in the program hold within the ranges of `inputs`."""
    first, *further = map(_request, by_profile(inputs))
    program = lift(model, target, attrs.evolve(first, further=further))
    for node in program.nodes("Identity"):  # which emitting added, and will add again
        with program.edit(node, "identity") as b:
            b.replace_node(node, node.inputs)
    return program


def lift_stages(assembly: Assembly, target: Target) -> list[Program]:
    return [lift_stage(model, stage.inputs, target) for model, stage in zip(assembly.models, assembly.stages)]


def work_at_optimum(program: Program, inputs: Sequence[StageInput]) -> Work:
    return work_at(program, by_profile(inputs)[0], "opt")


def work_at(program: Program, profile: Mapping[str, Extent], corner: str) -> Work:
    shapes = {name: getattr(each, corner) for name, each in profile.items()}
    elements = {name: getattr(each.values, corner) for name, each in profile.items() if each.values}
    return Work.at(program.analysis, program.graph.inputs, shapes, elements)


def _request(extents: Mapping[str, Extent]) -> ShapeRequest:
    ranges = [(name, each.values or each) for name, each in extents.items()]
    smallest, usual, largest = ({name: getattr(each, c) for name, each in ranges} for c in ("min", "opt", "max"))
    return ShapeRequest.parse(smallest, usual, largest)
