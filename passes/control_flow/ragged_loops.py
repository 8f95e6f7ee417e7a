"""A Loop that joins pieces whose lengths depend on data gives them whole, with their lengths."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.analysis.ops.control import returned, varies
from trtc.ir.nodes import attribute, operands, producer, use_count
from trtc.lowering.subgraphs import Copier, Loop, make_loop
from trtc.lowering.tensor_ops import mirrored
from trtc.passes.control_flow.all_iterations import AllIterations
from trtc.passes.control_flow.sequences import inserted, listed
from trtc.passes.data_dependent.ragged import Piece, Pieces, joined
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@attrs.frozen
class _Growth:
    """A carried value to which the body only adds `parts`, at one end. `results` are the joined tensor."""

    index: int
    initial: Sequence[ir.Value]
    parts: Sequence[ir.Value]
    axis: int
    at_front: bool
    results: Sequence[ir.Value]


@legalize(
    "Loop",
    example="""(x: f32[n, 4], k: i64[n, 1] in 0..5) => Loop(n, true, [0.0],
        body={i: i64, go, s => go, Concat(s, Slice(Gather(x, i), [0], Gather(k, i)), axis=0)})""",
)
def join_ragged_pieces(b: Edit, node: ir.Node) -> Results:
    """Stack the pieces that a Loop joins, uncut, with their lengths, and gather the result's rows after it."""
    loop, is_ragged = Loop.of(node), functools.partial(varies, Site(b.program.analysis, node))
    growths = [each for each in growths_of(b, node) if any(is_ragged(b.shape(x)[each.axis]) for x in each.parts)]
    if not growths:
        return None
    inner = Builder(b.program, loop.body)  # the old body, where the shapes are known
    try:
        pieces = [[Pieces(inner, is_ragged).of(part, each.axis) for part in each.parts] for each in growths]
        wanted = [value for own in pieces for each in own for value in (each.rows, each.count)]
        if any(is_ragged(size) for value in wanted for size in b.shape(value)):
            raise Decline("the pieces may differ in more than their length")
        stacks = _stacks(b, node, [each.index for each in growths], wanted)
    finally:
        for each in reversed(inner.created):
            b.program.remove(each)
    for growth, own in zip(growths, pieces):
        ordered = {value: mirrored(b, each, 0) for value, each in stacks.items()} if growth.at_front else stacks
        added = joined(b, [Piece(ordered[each.rows], ordered[each.count], each.repeats) for each in own], growth.axis)
        whole = b.Concat(*((added, *growth.initial) if growth.at_front else (*growth.initial, added)), axis=growth.axis)
        for result in growth.results:
            b.replace(result, whole)
    return None


def growths_of(b: Builder, node: ir.Node) -> Iterator[_Growth]:
    loop = Loop.of(node)
    for index, (value, initial, final) in enumerate(zip(loop.body.inputs[2:], loop.initial, node.outputs)):
        update = returned(loop.body, index + 1)
        if (concat := producer(update, "Concat")) and use_count(value) == use_count(update) == 1:
            first, last = concat.inputs[0], concat.inputs[-1]
            if value in (first, last):
                parts, axis = [each for each in operands(concat) if each is not value], attribute(concat, "axis")
                yield _Growth(index, [initial], parts, axis % len(b.shape(update)), value is last, [final])
        readers = final.consumers()
        if any(each.op_type != "ConcatFromSequence" or attribute(each, "new_axis") for each in readers):
            continue
        for at_front in (False, True):
            parts = inserted(b, value, update, at_front)[:: -1 if at_front else 1]
            if parts and len(axes := {attribute(each, "axis") % len(b.shape(parts[0])) for each in readers}) == 1:
                results = [each.outputs[0] for each in readers]
                yield _Growth(index, listed(b, initial), parts, axes.pop(), at_front, results)


def _stacks(b: Edit, node: ir.Node, dropped: Sequence[int], wanted: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """The `wanted` values of the body over all iterations. The Loop's other results move to one without `dropped`."""
    loop, at_once = Loop.of(node), AllIterations(b, node)
    stacks = {value: stack for value in wanted if (stack := at_once.stack(value))}
    scanned = list(dict.fromkeys(value for value in wanted if value not in stacks))
    kept = [index for index in range(len(node.outputs)) if index not in dropped]
    carried = [index for index in kept if index < len(loop.initial)]

    def step(inner: Builder, iteration: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
        copier, given = Copier(inner), dict(enumerate(loop.initial)) | dict(zip(carried, values))
        condition, *results = copier.graph(loop.body, [iteration, loop.running(inner), *given.values()])
        return [condition, *(results[index] for index in kept), *(copier[value] for value in scanned)]

    if kept or scanned:
        results = make_loop(b, loop.trips, loop.condition, [loop.initial[index] for index in carried], step)
        for index, result in zip(kept, results):
            b.replace(node.outputs[index], result)
        stacks.update(zip(scanned, results[len(kept) :]))
    return stacks
