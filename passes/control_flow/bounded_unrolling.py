"""The last resort for a Loop over a small dynamic batch, in whose body sizes depend on data."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.ops.control import returned, runs_every_trip, varies
from trtc.ir.nodes import all_values, producer, walk
from trtc.lowering.subgraphs import Copier, Loop, node_count, stack
from trtc.lowering.tensor_ops import sliced
from trtc.pass_manager.manager import Pass
from trtc.passes.control_flow.ragged_loops import growths_of
from trtc.passes.control_flow.sequences import inserted
from trtc.passes.control_flow.unrolling import MAX_UNROLLED_NODES
from trtc.rewrite.builder import Decline
from trtc.rewrite.program import Edit, Program

_MOST_TRIPS = 32  # each may add sizes that the host reads back


@attrs.frozen
class UnrollToMaximum(Pass):
    """Unroll a Loop for the largest trip count in the profile. Spare iterations repeat the last, and are dropped."""

    group = "unrolling"

    def run(self, program: Program) -> None:
        for node in program.nodes("Loop"):
            if node.graph is not program.graph or not runs_every_trip(node):
                continue
            loop, site = Loop.of(node), Site(program.analysis, node)
            trips = program.fact(loop.trips).content if loop.trips else None
            sizes = (size for value in all_values(loop.body) for size in program.fact(value).shape or ())
            if (
                trips
                and dims.origin_of(trips) == Origin.SHAPE
                and any(varies(site, size) for size in sizes)
                and not all(map(program.is_legal, (node, *walk(loop.body))))
            ):
                with program.edit(node, self.name, legalizes=True) as b:
                    _unroll(b, node, trips[0])


def _unroll(b: Edit, node: ir.Node, trips: Dim) -> None:
    loop, most = Loop.of(node), b.upper(trips)
    if not dims.at_most(1, trips) or most > min(_MOST_TRIPS, MAX_UNROLLED_NODES // node_count(loop.body)):
        raise Decline("its trip count may be 0, or too large")
    growths = {each.index: each for each in growths_of(b, node)}
    stacked = {index: [loop.body.outputs[index + 1]] for index in range(len(loop.initial), len(node.outputs))}
    for index, (value, initial) in enumerate(zip(loop.body.inputs[2:], loop.initial)):
        if index in growths:
            continue
        if producer(initial, "SequenceEmpty") and (parts := inserted(b, value, returned(loop.body, index + 1), False)):
            stacked[index] = parts
        elif not b.fact(value).is_tensor or b.shape(value) != b.shape(initial):
            raise Decline("a carried value changes its shape, and is not only appended to")
    carried = [index for index in range(len(loop.initial)) if index not in growths and index not in stacked]

    given, results, copies = list(loop.initial), list(loop.initial), [Copier(b) for _ in range(most)]
    for number, copier in enumerate(copies):
        for index in carried if number else ():
            given[index] = b.Where(b.Less(number, trips), results[index], given[index])
        iteration = b.constant(dims.minimum(number, trips - 1))
        results = copier.graph(loop.body, [iteration, loop.running(b), *given])[1:]

    for index in carried:
        b.replace(node.outputs[index], results[index])
    for index, parts in stacked.items():
        rows = sliced(b, stack(b, [copier[part] for copier in copies for part in parts]), 0, 0, trips * len(parts))
        b.replace(node.outputs[index], b.SplitToSequence(rows, keepdims=0) if index < len(given) else rows)
    for growth in growths.values():
        rounds = [
            [_emptied_unless(b, number, trips, copier[part], growth.axis) for part in growth.parts]
            for number, copier in enumerate(copies)
        ]
        ordered = [growth.initial, *rounds][:: -1 if growth.at_front else 1]
        whole = b.Concat(*(part for parts in ordered for part in parts), axis=growth.axis)
        for result in growth.results:
            b.replace(result, whole)


def _emptied_unless(b: Edit, number: int, trips: Dim, part: ir.Value, axis: int) -> ir.Value:
    """All of `part` if iteration `number` really runs."""
    return sliced(b, part, axis, 0, b.shape(part)[axis] * dims.minimum(dims.maximum(trips - number, 0), 1))
