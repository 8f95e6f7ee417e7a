"""From a stage's ONNX to a program that the converters can take."""

from __future__ import annotations

from collections.abc import Sequence

import trtc.backend.tensorrt.ops  # noqa: F401  (fills CONVERTERS)
from trtc.backend.tensorrt.network import converter_of
from trtc.errors import TrtcError
from trtc.ir.nodes import describe, op_of
from trtc.onnx_io.load import Source
from trtc.rewrite.driver import Driver
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.runtime.manifest import StageInput
from trtc.stages.programs import lift_stage
from trtc.targets import Target


def prepare(source: Source, inputs: Sequence[StageInput], target: Target) -> Program:
    program = lift_stage(source, inputs, target)
    Driver(program, []).run()
    while lacking := [node for node in program.nodes() if converter_of(node) is None]:
        for node in lacking:
            if node.graph is not None and all(each.apply(program, node) for each in rewrites_of(op_of(node))):
                raise TrtcError(f"{describe(node)} has no converter, and no rule decomposes it; try --parser")
    program.refresh()
    return program


def rewrites_of(op: str) -> list[Pattern]:
    """The rules that decompose `op` for releases that lack it. With no layer for it, they do so on every release."""
    from trtc.pipeline.default import default_pipeline  # only now, as reading the rules takes time

    return [each for each in default_pipeline().patterns if each.kind == "legalize" and op in each.roots]
