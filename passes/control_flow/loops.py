"""A Loop is brought to a form that TensorRT runs."""

from __future__ import annotations

import functools

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Constraint
from trtc.analysis.ops.control import is_visible_outside, returned, runs_every_trip
from trtc.ir.dtypes import F32, I64, INT32_MAX
from trtc.ir.nodes import attribute, describe, operands, producer, use_count
from trtc.lowering.subgraphs import Loop, concatenate, make_loop, stack
from trtc.lowering.tensor_ops import mirrored, slice_operands
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize, simplify
from trtc.rewrite.program import Edit
from trtc.targets.limits import shape_operands
from trtc.targets.limits.control import unread_in_branch

_ENDLESS = INT32_MAX - 1  # the largest trip count that every parser does not read as "no limit"
# For each comparison, which operand is the greater while it holds, and by how much at least.
_COMPARISONS = {"Less": (1, 1), "LessOrEqual": (1, 0), "Greater": (0, 1), "GreaterOrEqual": (0, 0)}
_OPPOSITES = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}


@simplify("Loop", example="(x: f32[n]) => Loop(3, true, x, x, body={i, go, a, b => go, a, Add(a, b)})[1]")
def idle_loop_values(b: Edit, node: ir.Node) -> Results:
    """Remove the invariant carried values and the unused outputs of a Loop."""
    loop = Loop.of(node)
    carried, inputs = range(len(loop.initial)), loop.body.inputs[2:]
    unchanged = {index for index in carried if returned(loop.body, index + 1) is inputs[index]}
    needed = [
        index
        for index, value in enumerate(node.outputs)
        if index not in unchanged and (use_count(value) or (index in carried and _feeds_others(loop, index)))
    ]
    if len(needed) == len(node.outputs):
        return None
    b.only_moves = True
    kept = [index for index in needed if index in carried]

    def step(inner: Builder, iteration: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
        given = dict(enumerate(loop.initial)) | dict(zip(kept, values))
        condition, *results = loop.step(inner, iteration, list(given.values()))
        return [condition, *(results[index] for index in needed)]

    results = {index: loop.initial[index] for index in unchanged}
    if needed:
        results.update(zip(needed, make_loop(b, loop.trips, loop.condition, [loop.initial[i] for i in kept], step)))
    return [results.get(index) for index in range(len(node.outputs))]


@simplify("Loop", example="(x: f32[n]) => Loop(1, true, x, body={i, go, s => go, Neg(s)})")
def single_trip(b: Edit, node: ir.Node) -> Results:
    """Inline the body of a Loop that runs once."""
    loop = Loop.of(node)
    if b.fact(loop.trips).ints != (1,) or not runs_every_trip(node):
        return None
    b.only_moves = True
    results = loop.step(b, b.constant(0), loop.initial)[1:]
    return results[: len(loop.initial)] + [stack(b, [each]) for each in results[len(loop.initial) :]]


@simplify("Loop", example="(x: f32[n]) => Loop(9, true, x, body={i: i64, go, s => Less(i, n), Add(s, x)})")
def counted_loop(b: Edit, node: ir.Node) -> Results:
    """A condition on a counter becomes a trip count, which TensorRT need not test on the host."""
    loop = Loop.of(node)
    is_plain = loop.condition is None and returned(loop.body, 0).const_value is not None
    if runs_every_trip(node) and (is_plain or not loop.initial):
        return None
    limits = _trip_limits(b, node, returned(loop.body, 0))
    if loop.trips is not None and not _is_endless(b, loop.trips):
        limits.append(_element(b, loop.trips))
    if not limits:
        raise Decline("it has neither a trip count nor an exit condition")
    count = dims.maximum(functools.reduce(dims.minimum, limits), 0)
    if loop.condition is not None:
        count *= _element(b, loop.condition)
    if dims.origin_of([count]) == dims.Origin.DATA and len(node.outputs) == len(loop.initial):
        return None
    b.only_moves = True
    return make_loop(b, b.constant(count, I64), None, loop.initial, loop.counted_step)


@legalize("Loop", example="(x: f32[n]) => Loop(none, true, x, body={i: i64, go, s => Less(i, n), Add(s, x)})")
def explicit_loop_limits(b: Edit, node: ir.Node) -> Results:
    """Give a Loop a condition, and a trip count that fits in 32 bits."""
    loop = Loop.of(node)
    trips = loop.trips
    if trips is None or _is_endless(b, trips):
        trips = b.constant(_ENDLESS) if use_count(loop.body.inputs[0]) else None
        if runs_every_trip(node):
            raise Decline(f"it runs {INT32_MAX} times or more")
    condition = loop.condition or (None if runs_every_trip(node) else b.constant(True))
    reads_missing_condition = condition is None and use_count(loop.body.inputs[1]) > 0
    if trips is loop.trips and condition is loop.condition and not reads_missing_condition:
        return None
    return make_loop(b, trips, condition, loop.initial, loop.step)


@legalize("Loop", example="(x: f32[n]) => Loop(3, true, x, body={i, go, s => go, Concat(s, Neg(x), axis=0)})")
def appended_tensor(b: Edit, node: ir.Node) -> Results:
    """A carried tensor that the body only appends or prepends to is a scan output."""
    loop = Loop.of(node)
    for index, value in enumerate(loop.body.inputs[2:]):
        concat = producer(returned(loop.body, index + 1), "Concat")
        is_at_an_end = concat and value in (concat.inputs[0], concat.inputs[-1])
        if concat and is_at_an_end and use_count(value) == use_count(concat.outputs[0]) == 1:
            break
    else:
        return None
    axis = attribute(concat, "axis") % len(b.shape(value))
    added, appends = [each for each in operands(concat) if each is not value], concat.inputs[0] is value
    results, parts = loop.collect(b, index, lambda inner, copy: inner.Concat(*map(copy, added), axis=axis))
    if appends:
        results[index] = b.Concat(loop.initial[index], concatenate(b, parts, axis), axis=axis)
    else:
        results[index] = b.Concat(concatenate(b, mirrored(b, parts, 0), axis), loop.initial[index], axis=axis)
    return results


@legalize("Loop", example="(x: f32[n]) => Loop(3, true, [1.0], body={i, go, s => go, Add(s, x)})")
def peel_first_iteration(b: Edit, node: ir.Node) -> Results:
    """Run the first iteration before the Loop, if only that one changes a shape (by broadcasting, say)."""
    loop = Loop.of(node)
    if loop.trips is None or not runs_every_trip(node) or not dims.at_most(1, count := _element(b, loop.trips)):
        return None
    kept = len(loop.initial)
    first = loop.step(b, b.constant(0), loop.initial)[1:]
    if all(b.shape(before) == b.shape(after) for before, after in zip(loop.initial, first)):
        return None
    rest = make_loop(
        b, count - 1, None, first[:kept], lambda inner, i, values: loop.counted_step(inner, inner.Add(i, 1), values)
    )
    b.require_legal(rest[0])
    # onnxruntime gives an empty scan output no definite shape.
    tails = [b.Reshape(tail, [-1]) for tail in rest[kept:]]
    joined = [b.Concat(b.Reshape(head, [-1]), tail, axis=0) for head, tail in zip(first[kept:], tails)]
    return rest[:kept] + [b.reshape(each, [count, *b.shape(head)]) for each, head in zip(joined, first[kept:])]


@legalize(
    "Loop",
    example="(x: f32[n], w: f32[9]) => Loop(n, true, body={i: i64, go => go, Slice(w, Add(i, [0]), Add(i, [2]))})",
)
def windows_bound_trips(b: Edit, node: ir.Node) -> Results:
    """Bound the trip count of a Loop that slides a window over a static tensor, so that the window stays inside."""
    loop = Loop.of(node)
    trips = _element(b, loop.trips) if loop.trips else 0
    symbol = next((each for each in dims.symbols(trips) if trips in (each.dim, dims.maximum(each.dim, 0))), None)
    # The runtime checks the range only of a dimension or a shape tensor.
    is_checked = symbol is not None and symbol.is_input and (symbol.is_size or shape_operands(node))
    if node.graph is not b.program.graph or not is_checked:
        return None
    cuts = [each for each in loop.body if each.op_type == "Slice" and b.fact(each.outputs[0]).shape_depends_on_data]
    for cut in cuts:
        for start, end, axis, _ in zip(*slice_operands(b, cut)):
            if isinstance(end - start, int) and not isinstance(start, int):
                most = _iterations_within(b, node, b.shape(cut.inputs[0])[axis] - end)
                if isinstance(most, int) and most > 0:
                    b.constraints.append(Constraint(">=", most, trips, describe(cut)))
                    b.assume(f"{symbol} is at most {most}")
                    return make_loop(b, b.Min(loop.trips, most), loop.condition, loop.initial, loop.step)
    return None


@legalize(
    "Loop",
    example="""(c: bool[], x: f32[n]) => If(c, then_branch={=> x},
        else_branch={=> Loop(3, true, Neg(x), x, body={i, go, a, b => go, b, Add(a, b)})[1]})""",
)
def read_every_carried_value(b: Edit, node: ir.Node) -> Results:
    """Keep a Loop's unused outputs alive: they select between two copies of a used one."""
    unread = unread_in_branch(Site(b.program.analysis, node))
    read = next((index for index, value in enumerate(node.outputs) if use_count(value)), None)
    if not unread or read is None:
        return None
    loop = Loop.of(node)
    results = make_loop(b, loop.trips, loop.condition, loop.initial, loop.step)
    total = functools.reduce(b.Add, (b.ReduceSum(b.cast(results[index], F32), keepdims=0) for index in unread))
    results[read] = b.Gather(stack(b, [results[read]] * 2), b.Cast(b.Greater(total, 0), to=I64))
    return results


@legalize("Slice", example="(x: f32[8]) => Slice(x, ArgMax(x), Add(ArgMax(x), 1))")
def moving_window(b: Edit, node: ir.Node) -> Results:
    """A Slice of fixed length at a data-dependent position, as in a loop, is a Gather."""
    x, starts = operands(node)[:2]
    if b.fact(starts).origin < dims.Origin.DATA or b.fact(node.outputs[0]).shape_depends_on_data:
        return None
    positions, _, axes, steps = slice_operands(b, node)
    if any(step != 1 for step in steps):
        return None
    shape, lengths = b.shape(x), b.shape(node.outputs[0])
    for index, (axis, position) in enumerate(zip(axes, positions)):
        if not (dims.at_most(0, position) and dims.at_most(position + lengths[axis], shape[axis])):
            raise Decline("the window may lie outside the tensor")
        start = b.cast(b.Gather(starts, [index]), I64)
        x = b.Gather(x, start if lengths[axis] == 1 else b.Add(start, b.Range(0, lengths[axis], 1)), axis=axis)
    return x


def _feeds_others(loop: Loop, index: int) -> bool:
    """Whether a carried value has a part in anything but its own next value."""
    own, pending, seen = loop.body.outputs[index + 1], [loop.body.inputs[index + 2]], set[ir.Node]()
    while pending:
        value = pending.pop()
        if value.is_graph_output() and value is not own:
            return True
        readers = set(value.consumers()) - seen
        seen |= readers
        pending += [result for reader in readers for result in reader.outputs]
    return False


def _is_endless(b: Builder, trips: ir.Value) -> bool:
    return (b.fact(trips).ints or (0,))[0] >= INT32_MAX


def _element(b: Builder, value: ir.Value | None) -> Dim:
    if not (content := b.fact(value).content):
        raise Decline("its condition or trip count is not one integer")
    return content[0]


def _trip_limits(b: Builder, node: ir.Node, condition: ir.Value) -> list[Dim]:
    """After how many iterations each part of the body's `condition` ends a Loop that has begun."""
    body = attribute(node, "body")
    if condition is body.inputs[1]:
        return []
    if decided := b.fact(condition).ints:
        return [] if decided[0] else [1]
    if joined := producer(condition, "And", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        parts = operands(joined)[: 2 if joined.op_type == "And" else 1]
        return [limit for part in parts for limit in _trip_limits(b, node, part)]
    negation = producer(condition, "Not")
    if (comparison := producer(negation.inputs[0] if negation else condition, *_COMPARISONS)) is None:
        raise Decline("its condition is not a comparison with a counter")
    greater, margin = _COMPARISONS[_OPPOSITES[comparison.op_type] if negation else comparison.op_type]
    slack = _element(b, comparison.inputs[greater]) - _element(b, comparison.inputs[1 - greater]) - margin
    return [dims.maximum(_iterations_within(b, node, slack) + 1, 1)]


def _iterations_within(b: Builder, node: ir.Node, slack: Dim) -> Dim:
    """On how many iterations `slack`, which falls by the same amount on each, is not yet negative."""
    iteration, site = _element(b, attribute(node, "body").inputs[0]), Site(b.program.analysis, node)
    at_start = {symbol: symbol.dim if is_visible_outside(site, symbol.dim) else 0 for symbol in dims.symbols(slack)}
    first: Dim = dims.evaluate(slack, at_start)
    stride = dims.exact_quotient(first - slack, iteration) if iteration != 0 else 1
    if not isinstance(stride, int) or stride <= 0 or first - stride * iteration != slack:
        raise Decline("its counter has no constant stride")
    return first // stride + 1
