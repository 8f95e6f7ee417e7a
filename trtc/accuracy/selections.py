"""The operators at which a small change in a score changes the result outright."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Origin
from trtc.ir.dtypes import F32, FLOATS
from trtc.ir.flow import contains, downstream, look_through, reads, reads_elements, upstream
from trtc.ir.nodes import attribute, producer, walk
from trtc.ir.traits import GEMMS, INEQUALITIES, RANKS, RESHAPES, ROUNDINGS, SCATTERS
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Stage

RANKING = RANKS | {"NonMaxSuppression"}
_REORDERING = ("NonMaxSuppression", "NonZero", "TopK")


def rounds_to_integer(program: Program, node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return program.fact(node.outputs[0]).dtype not in FLOATS
    return node.op_type in ROUNDINGS


def scores(program: Program, node: ir.Node) -> list[int]:
    """The positions of the computed floats that the node selects by, if it selects."""
    if node.op_type not in RANKING | INEQUALITIES:
        return []
    given = [(index, value) for index, value in enumerate(node.inputs[:2]) if value and value.const_value is None]
    return [index for index, value in given if program.fact(value).dtype == F32]


@attrs.frozen
class Selections:
    """Where the rounding of some nodes meets a selection."""

    firsts: Collection[ir.Node]  # that no other selection comes before
    heads: Collection[ir.Node]  # the last Conv or MatMul before each score
    selected: Collection[str | None]  # the outputs that come after one
    rounded: Collection[str | None]  # the others that come after a rounding to integers
    probabilities: Collection[str]  # the outputs that a Softmax gives, which magnifies an error at a near tie

    @classmethod
    def of(cls, programs: Sequence[Program], rounds: Callable[[ir.Node], bool]) -> Selections:
        graphs = [program.graph for program in programs]
        owners = {node: program for program in programs for node in program.graph}
        selecting = [node for node in owners if _selects(owners[node], node)]
        inexact = downstream(graphs, rounds)
        affected = {node for node in selecting if not inexact.isdisjoint(reads(node))}
        after = downstream(graphs, lambda node: node in affected or node.op_type in RANKING)
        rounded = downstream(graphs, lambda x: rounds_to_integer(owners[x], x) and not inexact.isdisjoint(x.inputs))
        roots = (value for node in affected for value in reads(node))
        sources = upstream(roots, lambda node: reads_elements(node) and node.op_type not in GEMMS)
        outputs = [value for graph in graphs for value in graph.outputs]
        firsts = (node for node in selecting if node in affected or node.op_type in RANKING)
        return cls(
            [node for node in firsts if after.isdisjoint(node.inputs)],
            {node for value in sources & inexact if (node := producer(value, *GEMMS))},
            {value.name for value in outputs if value in after},
            {value.name for value in outputs if value in rounded and value not in after},
            {value.name or "" for value in outputs if _is_probability(value)},
        )


def _is_probability(value: ir.Value) -> bool:
    return producer(look_through(value, *RESHAPES, "Cast", "Identity", "Transpose"), "Softmax") is not None


def _selects(program: Program, node: ir.Node) -> bool:
    return contains(node, lambda each: bool(scores(program, each)))


def row_axes(programs: Sequence[Program], stages: Sequence[Stage]) -> dict[str, int]:
    """For each output that holds selected rows, the axis along which they lie."""
    graphs = [program.graph for program in programs]
    owners = {node: program for program in programs for node in program.graph}
    decided = downstream(graphs, lambda node: _selects(owners[node], node))

    def gathers_rows(node: ir.Node) -> bool:
        """Where a release lacks those operators, a Loop or a scatter does their work."""
        is_lowered = node.op_type in ("Loop", *SCATTERS) and node.outputs[0] in decided
        return is_lowered or contains(node, lambda each: each.op_type in _REORDERING)

    selected = downstream(graphs, gathers_rows)
    found = {name: axis for program in programs for name, axis in _axes(program, selected)}
    return found | {each.name: each.trim.axis for stage in stages for each in stage.outputs if each.trim}


def _axes(program: Program, selected: set[ir.Value]) -> Iterator[tuple[str, int]]:
    if not (outputs := [value for value in program.graph.outputs if value in selected]):
        return
    ranked = (node for node in walk(program.graph) if node.op_type == "TopK")
    counts = {shape[attribute(node, "axis")] for node in ranked if (shape := program.fact(node.outputs[0]).shape)}
    batches = {shape[0] for value in program.graph.inputs if (shape := program.fact(value).shape)}

    def is_batch(size: Dim) -> bool:
        return size in batches or not dims.symbols(size).isdisjoint(dims.symbols(*batches))

    for value in outputs:
        likelihood = {
            axis: (dims.origin_of([size]) == Origin.DATA, size in counts, axis > 0 or not is_batch(size), -axis)
            for axis, size in enumerate(program.fact(value).shape or ())
            if size != 1
        }
        if likelihood:
            yield value.name or "", max(likelihood, key=likelihood.__getitem__)
