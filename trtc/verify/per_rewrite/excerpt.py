"""One rewrite, cut out of its program as two small models: the nodes that it replaces, and what replaces them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Dim, Symbol, sources
from trtc.analysis.facts import Fact, Shape
from trtc.analysis.work import Work
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.flow import contains, reads, reads_elements
from trtc.ir.nodes import READ_BACK, is_anchor, is_random, op_of, subgraphs, use_count
from trtc.ir.traits import LAYOUT
from trtc.onnx_io.emit import Part, emit_part
from trtc.rewrite.patterns import REACH
from trtc.rewrite.program import Edit, Program

# Nothing says how far from its root Python code has looked, so it gets excerpts with more and more of what is there.
_CONTEXTS = (0, 2, REACH)
_FARTHEST = 4 * REACH  # above the root, for a path between the values that a rewrite reads
_PASS_ON = LAYOUT - {"Split"}
_NODE_OVERHEAD = 2000  # elements that take as long as starting a node does
_GUESSED_TRIPS = 64
_MULTIPLY_ADDS_PER_ELEMENT = 32  # that take as long as one element of a pointwise operator


@attrs.frozen
class Excerpt:
    """The two models have the same inputs and outputs."""

    before: ir.Model
    after: ir.Model
    inputs: Mapping[str, Fact]
    computed: Sequence[Fact]  # of the results of the nodes in either model
    work: Counter[Shape]  # products that add up to about the number of elements that a run of both computes
    has_int64: bool  # on the target; if not, no wider integer ever occurs

    @property
    def facts(self) -> list[Fact]:
        return [*self.inputs.values(), *self.computed]

    @property
    def given_symbols(self) -> frozenset[Symbol]:
        """Those in the inputs' shapes and elements."""
        return sources(*(dim for fact in self.inputs.values() for dim in (*(fact.shape or ()), *(fact.content or ()))))

    @property
    def sizing_symbols(self) -> frozenset[Symbol]:
        """Those that set the size of a tensor, or a number of iterations."""
        return sources(*(dim for factors in self.work for dim in factors))


def excerpts(edit: Edit) -> list[Excerpt]:
    """Of an edit that is about to take effect. The rewrite is right if it is right in any one of them."""
    built = edit.built()
    graph, pairs = _changed_values(edit, built)
    roots = {node for old, _ in pairs if (node := old.producer())}
    roots.update(edit.program.ancestor_in(graph, node) for node in _changed_nodes(edit, built))
    if edit.matched is not None:
        return [_cut(edit, {*edit.matched, *roots, *built}, pairs)]
    core = _with_paths(edit, roots, built)
    regions = dict.fromkeys(frozenset(_above(edit.program, core, depth)) for depth in _CONTEXTS)
    found = [_cut(edit, {*region, *built}, pairs) for region in regions]
    if below := _first_uses([old for old, _ in pairs], built):
        ends = [value for node in below for value in node.outputs if any(x not in below for x in value.consumers())]
        found.append(_cut(edit, {*core, *below, *built}, [(each, each) for each in ends]))
    return found


def _first_uses(values: Sequence[ir.Value], built: Collection[ir.Node]) -> dict[ir.Node, None]:
    """The nodes down to the first that computes with these values on each path, which may be blind to a change.

    There are none if a value gets to an output or a subgraph first.
    """
    found: dict[ir.Node, None] = {}
    pending = list(values)
    while pending:
        for reader in (value := pending.pop()).consumers():
            if is_anchor(reader) or reader.graph is not value.graph or len(found) > _FARTHEST:
                return {}
            if reader not in found and reader not in built:
                found[reader] = None
                pending += reader.outputs if reader.op_type in _PASS_ON else ()
    return found


def _changed_nodes(edit: Edit, built: Collection[ir.Node]) -> list[ir.Node]:
    """Those that are given another operand, or whose subgraph's input is replaced."""
    owners = edit.program.analysis.owners
    entered = (old.graph for old, _ in edit.replacements if old.producer() is None)
    rewired = (node for node, _, _ in edit.rewirings if node not in built)
    return [*rewired, *(owners[graph] for graph in entered if isinstance(graph, ir.Graph) and graph in owners)]


def _changed_values(edit: Edit, built: Collection[ir.Node]) -> tuple[ir.Graph, list[tuple[ir.Value, ir.Value]]]:
    """The innermost graph that holds the whole edit, and each value there that must stay, with what stands for it."""
    program, changed = edit.program, _changed_nodes(edit, built)
    replaced = [node for old, _ in edit.replacements if (node := old.producer())]
    graph = edit.graph
    while not all(program.ancestor_in(graph, node).graph is graph for node in (*changed, *replaced)):
        graph = program.enclosing[graph]
    pairs = {old: new for old, new in edit.replacements if old.graph is graph or old.is_graph_input()}
    kept = [program.ancestor_in(graph, node) for node in (*changed, *(x for x in replaced if x.graph is not graph))]
    # A node whose operand changes may give other values, if all that read them are part of the edit.
    inner = {*built, *changed, *replaced}
    for value in (value for node in kept for value in node.outputs):
        if value.is_graph_output() or (use_count(value) and not inner.issuperset(value.consumers())):
            pairs.setdefault(value, value)
    return graph, list(pairs.items())


def _with_paths(edit: Edit, roots: set[ir.Node], built: Collection[ir.Node]) -> set[ir.Node]:
    """The roots, and the nodes on the way to them from what the replacement reads."""
    read = {value for node in built if reads_elements(node) for value in node.inputs}
    read.update(new for _, new in edit.replacements)
    read.update(value for _, _, value in edit.rewirings)
    read.update(value for node in roots for value in node.outputs)
    near = _above(edit.program, roots, _FARTHEST)
    found, pending = set(roots), [value for value in read if value is not None and value.const_value is None]
    while pending:
        for reader in pending.pop().consumers():
            if reader in near and reader not in found:
                found.add(reader)
                pending += reader.outputs
    return found


def _above(program: Program, nodes: Iterable[ir.Node], depth: int) -> set[ir.Node]:
    """The nodes, and those up to `depth` above them that say more than the facts do."""
    found = set(nodes)
    edge = set(found)
    for _ in range(depth):
        opaque = (value for node in edge for value in reads(node) if not _is_known(program.fact(value)))
        edge = {source for value in opaque if (source := value.producer()) and _is_repeatable(source)} - found
        found |= edge
    return found


def _is_known(fact: Fact) -> bool:
    return fact.content is not None and fact.origin < fact.origin.DATA


def _is_repeatable(node: ir.Node) -> bool:
    return not contains(node, lambda each: op_of(each) == READ_BACK or is_random(each))


def _cut(edit: Edit, region: Collection[ir.Node], pairs: Sequence[tuple[ir.Value, ir.Value]]) -> Excerpt:
    program = edit.program
    old, new = ({f"result{index}": pair[side] for index, pair in enumerate(pairs)} for side in (0, 1))
    old_nodes, old_inputs = _needed(program, old.values(), region)
    with _applied(edit):
        new_nodes, new_inputs = _needed(program, new.values(), region)
        inputs = {f"operand{index}": value for index, value in enumerate(dict.fromkeys(old_inputs + new_inputs))}
        after = emit_part(program, Part(inputs, new_nodes, new, []))
    before = emit_part(program, Part(inputs, old_nodes, old, []))
    facts = {name: program.fact(value) for name, value in inputs.items()}
    computed = [program.fact(value) for node in (*old_nodes, *new_nodes) for value in node.outputs]
    work = [*(fact.shape or () for fact in facts.values()), *_work(program, [*old_nodes, *new_nodes])]
    has_int64 = program.target is None or program.target.has_int64
    return Excerpt(before, after, facts, computed, Counter(work), has_int64)


def _work(program: Program, nodes: Iterable[ir.Node]) -> Iterator[Shape]:
    for node in nodes:
        weight = 1 + Work(program.analysis, {}).depth(node) // _MULTIPLY_ADDS_PER_ELEMENT
        yield from ((weight, *(program.fact(value).shape or ())) for value in node.outputs)
        for graph in subgraphs(node):
            trips = _trips(program, node)
            yield trips, len(graph), _NODE_OVERHEAD
            yield from ((trips, *factors) for factors in _work(program, graph))


def _trips(program: Program, node: ir.Node) -> Dim:
    if node.op_type == "If":
        return 1
    counts = program.fact(node.inputs[0]).content if node.op_type == "Loop" and node.inputs[0] else None
    # A constant may be the largest integer, and stand for no limit.
    return counts[0] if counts and not isinstance(counts[0], int) else _GUESSED_TRIPS


def _needed(
    program: Program, results: Iterable[ir.Value], region: Collection[ir.Node]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute `results`, in order, and the values from outside the region that they read."""
    nodes: dict[ir.Node, None] = {}
    inputs: dict[ir.Value, None] = {}
    pending = [(value, False) for value in results][::-1]
    while pending:
        value, is_ready = pending.pop()
        node, fact = value.producer(), program.fact(value)
        can_be_fed = fact.is_tensor and fact.dtype != UNDEFINED
        if value.const_value is not None or node in nodes:
            continue
        if node is None or (node not in region and can_be_fed):
            inputs[value] = None
        elif is_ready:
            nodes[node] = None
        else:
            pending += [(value, True), *((each, False) for each in reversed(reads(node)))]
    return list(nodes), list(inputs)


@contextmanager
def _applied(edit: Edit) -> Iterator[None]:
    """The edit's new edges, for as long as the block lasts. No fact changes and no node goes."""
    built, undo = edit.built(), []

    def connect(node: ir.Node, index: int, value: ir.Value | None) -> None:
        undo.append((node, index, node.inputs[index]))
        node.replace_input_with(index, value)

    for rewiring in edit.rewirings:
        connect(*rewiring)
    for old, new in edit.replacements:
        for reader, index in old.uses():
            if reader not in built:
                connect(reader, index, new)
    try:
        yield
    finally:
        # An edge may have changed twice. The order of a value's readers is kept, as later rewrites follow it.
        first = {(node, index): value for node, index, value in reversed(undo)}
        for node, index, _ in undo:
            node.replace_input_with(index, first[node, index])
