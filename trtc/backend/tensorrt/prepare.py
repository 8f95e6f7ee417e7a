"""From a stage's ONNX to a program that the converters can take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

import trtc.backend.tensorrt.ops  # noqa: F401  (fills CONVERTERS)
from trtc.backend.tensorrt.network import converter_of
from trtc.backend.tensorrt.products import convolve_by_products, cut_transformer_sums
from trtc.errors import TrtcError
from trtc.ir.load import Source
from trtc.ir.nodes import describe, op_of
from trtc.manifest import Extent, StageInput, by_profile
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.driver import Driver
from trtc.rewrite.lifting import lift
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.targets import Target


def lift_stage(source: Source, inputs: Sequence[StageInput], target: Target) -> Program:
    """Facts in the program hold within the ranges of `inputs`."""
    first, *further = map(_request, by_profile(inputs))
    return lift(source, target, attrs.evolve(first, further=further))


def prepare(source: Source, inputs: Sequence[StageInput], target: Target, processors: int | None = None) -> Program:
    """With `processors`, the program is fitted to a GPU that has so many multiprocessors."""
    program = lift_stage(source, inputs, target)
    Driver(program, []).run()
    if processors:
        cut_transformer_sums(program, processors)
        convolve_by_products(program, processors)
        Driver(program, []).run(everything=False)
    while lacking := [node for node in program.nodes() if converter_of(node) is None]:
        for node in lacking:
            if node.graph is not None and all(each.apply(program, node) for each in rewrites_of(op_of(node))):
                raise TrtcError(f"{describe(node)} has no converter, and no rule spells it out; try --parser")
    program.refresh()
    return program


def _request(extents: Mapping[str, Extent]) -> ShapeRequest:
    ranges = [(name, each.values or each) for name, each in extents.items()]
    smallest, usual, largest = ({name: getattr(each, c) for name, each in ranges} for c in ("min", "opt", "max"))
    return ShapeRequest.parse(smallest, usual, largest)


def rewrites_of(op: str) -> list[Pattern]:
    """The rules that spell `op` out for releases that lack it. With no layer for it, they do so on every release."""
    from trtc.pipeline import default_pipeline  # only now, as reading the rules takes time

    return [each for each in default_pipeline().patterns if each.kind == "legalize" and op in each.roots]
