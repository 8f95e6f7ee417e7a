"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, infers
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.facts import Fact, join_bounds
from trtc.ir.dtypes import BOOL, I32, I64, UNDEFINED, fits
from trtc.ir.flow import look_through
from trtc.ir.nodes import constant_of, producer


def _run(site: Site, graph: ir.Graph, arguments: Sequence[Fact] = ()) -> list[Fact]:
    for value, fact in zip(graph.inputs, arguments):
        site.analysis.set_fact(value, fact)
    site.analysis.refresh(graph)
    return [site.analysis.fact(value) for value in graph.outputs]


def is_visible_outside(site: Site, dim: Dim) -> bool:
    """Whether every symbol in `dim` has one value outside the node's subgraphs."""
    owners = site.analysis.owners
    for symbol in dims.symbols(dim):
        if symbol.is_input:
            continue
        home = site.analysis.homes.get(symbol)
        graph = home.value.graph if home else None
        if graph is None:
            return False
        while graph in owners:
            if owners[graph] is site.node:
                return False
            graph = owners[graph].graph
    return True


def varies(site: Site, size: Dim) -> bool:
    """Whether a size in the body of a Loop or Scan may differ from one iteration to the next."""
    return dims.origin_of([size]) == Origin.DATA and not is_visible_outside(site, size)


def _join(site: Site, facts: Sequence[Fact], cause: Origin) -> Fact:
    """What holds outside the node of a value that may be any of `facts`, with `cause` choosing among them."""
    first = facts[0]
    dtype = next((fact.dtype for fact in facts if fact.dtype != UNDEFINED), UNDEFINED)
    shapes = [fact.shape for fact in facts if fact.shape is not None and fact.rank == first.rank]
    if len(shapes) < len(facts):
        return Fact(dtype, is_tensor=first.is_tensor)
    for sizes in zip(*shapes):
        site.line_up(*([size] for size in sizes))
    shape = tuple(
        sizes[0]
        if all(dims.equal(sizes[0], size) for size in sizes) and is_visible_outside(site, sizes[0])
        else site.unknown(cause, dims.origin_of(sizes))
        for sizes in zip(*shapes)
    )
    agreed = all(fact.content == first.content for fact in facts)
    content = first.content if agreed and all(is_visible_outside(site, each) for each in first.content or ()) else None
    return Fact(dtype, shape, content, join_bounds(facts))


@infers("If")
def if_(site: Site) -> list[Fact]:
    branches = [site.attr("else_branch"), site.attr("then_branch")]
    decided = site[0].ints
    if decided and site.node.graph in site.analysis.certain:
        taken = branches[decided[0]]
        if taken not in site.analysis.certain:
            site.analysis.certain.add(taken)
            site.analysis.stale.update(taken)
    results = [_run(site, branch) for branch in branches]
    possible = [results[decided[0]]] if decided else results
    return [_join(site, facts, site[0].origin) for facts in zip(*possible)]


def _settle(site: Site, initial: Sequence[Fact], step: Callable[[list[Fact]], Sequence[Fact]]) -> list[Fact]:
    """Facts of carried values that hold on every iteration: sizes are kept for as long as the body keeps them."""
    varying: list[set[int] | None] = [None if fact.shape is None else set() for fact in initial]

    def widened(fact: Fact, axes: set[int] | None) -> Fact:
        if axes is None or fact.shape is None:
            return Fact(fact.dtype, is_tensor=fact.is_tensor)
        return Fact(fact.dtype, tuple(site.unknown(Origin.DATA) if i in axes else d for i, d in enumerate(fact.shape)))

    while True:
        carried, before = list(map(widened, initial, varying)), list(varying)
        for index, (given, result) in enumerate(zip(carried, step(carried))):
            if given.shape is None or result.shape is None or given.rank != result.rank:
                varying[index] = None
            else:
                for sizes in zip(given.shape, result.shape):
                    site.line_up(*([size] for size in sizes))
                changed = {axis for axis, size in enumerate(given.shape) if not dims.equal(size, result.shape[axis])}
                varying[index] = (varying[index] or set()) | changed
        if varying == before:
            return list(map(widened, initial, varying))


def _stacked(site: Site, fact: Fact, count: Dim, axis: int = 0) -> Fact:
    element = _join(site, [fact], Origin.SHAPE)
    if element.shape is None:
        return element
    shape = list(element.shape)
    shape.insert(site.axis(axis, len(shape) + 1), count)
    return Fact(element.dtype, tuple(shape), bounds=element.bounds)


def returned(graph: ir.Graph, index: int) -> ir.Value:
    """The value that a subgraph gives as an output, behind any Identity."""
    return look_through(graph.outputs[index], "Identity")


def _stride(body: ir.Graph, index: int) -> int | None:
    """The constant that a Loop's body adds to its input `index` to get the next one, if that is all it does."""
    given, update = body.inputs[index], producer(returned(body, index - 1), "Add", "Sub")
    if update is None:
        return None
    left, right = update.inputs if update.op_type == "Sub" or update.inputs[0] is given else update.inputs[::-1]
    step = constant_of(right)
    if left is not given or step is None or step.size != 1 or step.dtype.kind != "i":
        return None
    return int(step.item()) * (1 if update.op_type == "Add" else -1)


def _counting(site: Site, index: int, fact: Fact, iteration: Dim) -> Fact:
    """The fact of a carried value, with its one element if the body only counts it up or down."""
    start, stride = site[index].content, _stride(site.attr("body"), index)
    if stride is None or start is None or fact.size != 1 or fact.dtype not in (I32, I64):
        return fact
    element = start[0] + stride * iteration
    bounds = dims.interval(element)
    return Fact(fact.dtype, fact.shape, (element,), bounds) if fits(bounds, fact.dtype) else fact


def runs_every_trip(loop: ir.Node) -> bool:
    """Whether nothing but its trip count ends a Loop."""
    body = loop.attributes["body"].as_graph()
    condition = returned(body, 0)
    starts = len(loop.inputs) < 2 or loop.inputs[1] is None or bool(constant_of(loop.inputs[1]))
    return starts and (condition is body.inputs[1] or bool(constant_of(condition)))


@infers("Loop")
def loop(site: Site) -> list[Fact]:
    body = site.attr("body")
    initial = [site[index] for index in range(2, len(site.node.inputs))]
    trips = site[0].content[0] if site.has(0) and site[0].content else None
    most = max(dims.largest(trips), 1)
    iteration = site.unknown(Origin.DATA, hi=most - 1, is_size=False)
    if trips is not None:  # written so that an index is provably within an axis of length `trips`
        iteration = dims.minimum(iteration, dims.maximum(trips - 1, 0))
    counter = Fact(I64, (), (iteration,), (0, most - 1))
    condition = Fact(BOOL, site[1].shape if site.has(1) else ())

    def step(facts: list[Fact]) -> list[Fact]:
        known = [_counting(site, index, fact, iteration) for index, fact in enumerate(facts, 2)]
        return _run(site, body, [counter, condition, *known])[1:]

    carried = _settle(site, initial, step)
    counted = trips is not None and runs_every_trip(site.node)
    count = dims.maximum(trips, 0) if trips is not None and counted else site.unknown(Origin.DATA, hi=most)
    return carried + [_stacked(site, fact, count) for fact in _run(site, body)[1 + len(initial) :]]


@infers("Scan")
def scan(site: Site) -> list[Fact]:
    body, scanned = site.attr("body"), site.attr("num_scan_inputs")
    initial, slices, lengths = site.facts[:-scanned], [], []
    for fact, axis in zip(site.facts[-scanned:], site.attr("scan_input_axes", (0,) * scanned)):
        shape = None if fact.shape is None else list(fact.shape)
        if shape:
            lengths.append(shape.pop(site.axis(axis, len(shape))))
        slices.append(Fact(fact.dtype, None if shape is None else tuple(shape), bounds=fact.bounds))
    count = lengths[0] if lengths else site.unknown()
    for length in lengths[1:]:
        count = site.same(count, length)
    carried = _settle(site, initial, lambda facts: _run(site, body, [*facts, *slices]))
    outputs = _run(site, body)[len(initial) :]
    axes = site.attr("scan_output_axes", (0,) * len(outputs))
    return carried + [_stacked(site, fact, count, axis) for fact, axis in zip(outputs, axes)]
