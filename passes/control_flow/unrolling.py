"""The last resorts for an illegal Loop."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.ops.control import runs_every_trip
from trtc.ir.dtypes import INT32_MAX
from trtc.ir.nodes import is_random
from trtc.lowering.subgraphs import Loop, make_loop, node_count, stack
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.stages.cuts import Cuts

MAX_UNROLLED_NODES = 10_000


@legalize("Loop", example="(x: f32[n]) => Loop(3, true, x, body={i, go, s => go, Tile(s, [2])})")
def unroll_loop(b: Edit, node: ir.Node) -> Results:
    """Unroll a Loop whose trip count and conditions are known at compile time."""
    loop = Loop.of(node)
    most = MAX_UNROLLED_NODES // (node_count(loop.body) + len(loop.body.outputs))
    if loop.trips is not None and b.fact(loop.trips).ints is None:
        raise Decline("its trip count is not a constant; --dim or --fix-input can make it one")
    trips = INT32_MAX if loop.trips is None else b.ints(loop.trips)[0]
    too_long = Decline(f"it would have more than {MAX_UNROLLED_NODES} nodes")
    if trips > most and runs_every_trip(node):
        raise too_long
    condition, carried, rows = loop.condition or b.constant(True), loop.initial, list[list[ir.Value]]()
    while len(rows) < trips and _holds(b, condition):
        if len(rows) == most:
            raise too_long
        condition, *results = loop.step(b, b.constant(len(rows)), carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows:
        return [*carried, *(_empty_stack(b, value) for value in loop.body.outputs[1 + len(carried) :])]
    return [*carried, *(stack(b, column) for column in zip(*rows))]


@legalize("Loop", example="(x: f32[]) => Loop(9, true, x, body={i, go, s: f32 => Less(s, 5), Add(s, 1), s})[1]")
def count_then_stack(b: Edit, node: ir.Node) -> Results:
    """Run a Loop with scan outputs and a data-dependent exit twice: to count, then in a later stage to stack."""
    loop = Loop.of(node)
    if runs_every_trip(node) or len(node.outputs) == len(loop.initial):
        return None
    if is_random(node) or b.program.attached(Cuts) is None or node.graph is not b.program.graph:
        raise Decline("it is random or nested, so its iterations cannot be counted first")

    def counting(inner: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        return [*loop.step(inner, iteration, carried[:-1])[: len(carried)], inner.Add(carried[-1], 1)]

    count = make_loop(b, loop.trips, loop.condition, [*loop.initial, b.constant(0)], counting)[-1]
    trips = b.fact(loop.trips).value_range or (INT32_MAX, INT32_MAX)
    starts = trips[0] >= 1 and (loop.condition is None or b.fact(loop.condition).ints == (1,))
    bounded = b.Max(b.Min(count, int(min(trips[1], INT32_MAX - 1))), int(starts))  # so that its range is known
    return make_loop(b, bounded, None, loop.initial, loop.counted_step)


def _holds(b: Builder, condition: ir.Value) -> bool:
    if (decided := b.fact(condition).ints) is None:
        raise Decline("its condition depends on the inputs")
    return bool(decided[0])


def _empty_stack(b: Builder, row: ir.Value) -> ir.Value:
    return b.Expand(b.constant(0, b.fact(row).dtype), [0, *b.shape(row)])
