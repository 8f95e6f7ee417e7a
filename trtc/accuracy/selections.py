"""The operators at which a small change in a score changes the result outright."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Origin
from trtc.ir.dtypes import F32, FLOATS
from trtc.ir.flow import contains, downstream
from trtc.ir.nodes import attribute, walk
from trtc.manifest import Stage
from trtc.rewrite.program import Program

RANKING = frozenset({"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"})
COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
ROUNDING = frozenset({"Ceil", "Floor", "Round"})
_REORDERING = ("NonMaxSuppression", "NonZero", "TopK")


def rounds_to_integer(program: Program, node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return program.fact(node.outputs[0]).dtype not in FLOATS
    return node.op_type in ROUNDING


def scores(program: Program, node: ir.Node) -> list[int]:
    """The positions of the computed floats that the node selects by, if it selects."""
    if node.op_type not in RANKING | COMPARISONS and not rounds_to_integer(program, node):
        return []
    given = [(index, value) for index, value in enumerate(node.inputs[:2]) if value and value.const_value is None]
    return [index for index, value in given if program.fact(value).dtype == F32]


def row_axes(programs: Sequence[Program], stages: Sequence[Stage]) -> dict[str, int]:
    """For each output that holds selected rows, the axis along which they lie."""
    graphs = [program.graph for program in programs]
    selected = downstream(graphs, lambda node: contains(node, lambda each: each.op_type in _REORDERING))
    found = {name: axis for program in programs for name, axis in _axes(program, selected)}
    return found | {each.name: each.trim.axis for stage in stages for each in stage.outputs if each.trim}


def _axes(program: Program, selected: set[ir.Value]) -> Iterator[tuple[str, int]]:
    if not (outputs := [value for value in program.graph.outputs if value in selected]):
        return
    ranked = (node for node in walk(program.graph) if node.op_type == "TopK")
    counts = {shape[attribute(node, "axis")] for node in ranked if (shape := program.fact(node.outputs[0]).shape)}
    batches = {shape[0] for value in program.graph.inputs if (shape := program.fact(value).shape)}
    for value in outputs:
        likelihood = {
            axis: (dims.origin_of([size]) == Origin.DATA, size in counts, axis > 0 or size not in batches, -axis)
            for axis, size in enumerate(program.fact(value).shape or ())
            if size != 1
        }
        if likelihood:
            yield value.name or "", max(likelihood, key=likelihood.__getitem__)
