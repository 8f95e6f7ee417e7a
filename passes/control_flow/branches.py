"""An If is folded, evaluated on both sides, or given branches that agree in shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Constraint, Fact
from trtc.analysis.fallback import refuses_ranks
from trtc.ir.flow import look_through
from trtc.ir.nodes import READ_BACK, captures, describe, is_anchor, op_of, operands, producer, use_count
from trtc.ir.schema import CANONICAL_OPSET
from trtc.ir.traits import RESHAPES
from trtc.lowering.subgraphs import Copier, branch, inline, make_if, node_count
from trtc.passes.control_flow.select_padded import Packing, choose
from trtc.passes.control_flow.speculation import CHEAP, Speculation, can_be_speculated, may_fail
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize, simplify
from trtc.rewrite.program import Edit
from trtc.targets.limits.control import branches_exclude_each_other

_SIDES = (True, False)
_MAX_CHEAP_NODES = 16  # in both branches together
_MAX_SUNK_NODES = 500
_MAX_DOUBTFUL_AXES = 4  # each doubles the number of branches
_SAME, _SIZES, _RANKS, _CONTAINERS = range(4)  # in what the two branches' values differ


@simplify("If", example="(x: f32[n]) => If(false, then_branch={=> x}, else_branch={=> Neg(x)})")
def decided_if(b: Edit, node: ir.Node) -> Results:
    """Replace an If whose condition is known at compile time with the branch taken."""
    decided = b.fact(node.inputs[0]).ints
    b.only_moves = True
    return inline(b, branch(node, bool(decided[0]))) if decided else None


@simplify("If", example="(c: bool[], x: f32[n]) => If(c, then_branch={=> x, x}, else_branch={=> x, Neg(x)})[1]")
def unused_branch_results(b: Edit, node: ir.Node) -> Results:
    """Remove the unused outputs of an If."""
    used = [value for value in node.outputs if use_count(value)]
    if len(used) == len(node.outputs):
        return None
    b.only_moves = True
    _join(b, node, _copy_branches(b, node), used)
    return None


@simplify("If", example="(c: bool[], x: f32[n]) => If(c, then_branch={=> x}, else_branch={=> Neg(x)})")
def cheap_if(b: Edit, node: ir.Node) -> Results:
    """Computing two cheap branches and choosing with Where costs less than a conditional."""
    graphs = [branch(node, side) for side in _SIDES]
    if sum(map(node_count, graphs)) > _MAX_CHEAP_NODES or not all(_is_cheap(b, each) for g in graphs for each in g):
        return None
    return _choose_between(b, node) if _branch_gap(b, node) == _SAME else None


@simplify(
    "If",
    example="(x: f32[n, 4]) => Reshape(If(Equal(n, 1), then_branch={=> Squeeze(x, [0])}, else_branch={=> x}), [-1, 2])",
)
def reshape_of_either(b: Edit, node: ir.Node) -> Results:
    """PyTorch's squeeze of a dynamic dimension is an If, which a Reshape after it does not need."""
    result, *others = node.outputs
    source, *rest = {look_through(branch(node, side).outputs[0], "Identity", *RESHAPES) for side in _SIDES}
    if others or rest or source.graph is not node.graph:
        return None
    for reader in list(result.consumers()):
        sizes = b.fact(reader.inputs[1]).content if reader.op_type == "Reshape" else None
        # A 0 would copy a dimension, which depends on the branch.
        if sizes and reader.inputs[0] is result and all(each == -1 or dims.at_most(1, each) for each in sizes):
            b.move_before(reader)
            b.replace(reader.outputs[0], b.Reshape(source, reader.inputs[1]))
    return None


@legalize("If", example="(c: bool[], x: f32[n]) => ReduceSum(If(c, then_branch={=> x}, else_branch={=> Tile(x, [2])}))")
def sink_into_branches(b: Edit, node: ir.Node) -> Results:
    """Move the nodes after an If into both its branches, until their outputs have the same shapes."""
    # Where shapes or small inputs decide, each branch's sizes are right only on its side, so they stay outside.
    enough = _SAME if b.fact(node.inputs[0]).origin == Origin.DATA else _SIZES
    trial = _copy_branches(b, node)
    best, sunk = (_widest_gap(trial, node.outputs), 0), list[ir.Node]()
    for follower in itertools.islice(_followers(b, node), _MAX_SUNK_NODES):
        if best[0] <= enough or op_of(follower) == READ_BACK:
            break
        sunk.append(follower)
        for side, copier in zip(_SIDES, trial):
            if _fails(copier, follower):
                return inline(b, branch(node, not side))  # the model runs only when the other branch is taken
        best = min(best, (_widest_gap(trial, _escaping([node, *sunk])), len(sunk)))
    if not (moved := sunk[: best[1]]):
        raise Decline("no node after it gives its branches the same shapes")
    b.move_before(moved[-1])  # below every operand of the nodes moved
    copiers = _copy_branches(b, node)
    for copier, follower in itertools.product(copiers, moved):
        copier.node(follower)
    _join(b, node, copiers, _escaping([node, *moved]))
    return None


@legalize("If", example="(c: bool[], x: f32[n]) => If(c, then_branch={=> x}, else_branch={=> Tile(x, [2])})")
def pad_branch_results(b: Edit, node: ir.Node) -> Results:
    """Pad the results of both branches to one size, and slice the padding off after the If."""
    condition = b.reshape(operands(node)[0], ())
    pairs = zip(*(branch(node, side).outputs for side in _SIDES))
    packings = [Packing([condition], [b.shape(value) for value in pair]) for pair in pairs]
    if not any(each.is_needed for each in packings):
        return None
    graphs = [
        copier.b.finish([each.pack(copier.b, copier[value], which) for each, value in zip(packings, node.outputs)])
        for which, copier in enumerate(_copy_branches(b, node))
    ]
    results = make_if(b, condition, *graphs)
    unpacked = [each.unpack(b, value) for each, value in zip(packings, results)]
    b.require_legal(results[0])
    return unpacked


@legalize("If", example="(c: bool[], x: f32[4]) => If(c, then_branch={=> x}, else_branch={=> Gather(x, ArgMax(x))})")
def both_branches(b: Edit, node: ir.Node) -> Results:
    """Compute both branches, whatever that costs, and choose with Where."""
    if branches_exclude_each_other(Site(b.program.analysis, node)):
        return None
    if risky := [each for side in _SIDES for each in branch(node, side) if not can_be_speculated(b, each)]:
        raise Decline(f"{describe(risky[0])} may fail when its branch is not the one taken")
    # Inlining records the branches' constraints as facts, so it waits until the ranks are known to agree.
    return _choose_between(b, node) if _branch_gap(b, node) <= _SIZES else None


@legalize("If", example="(x: f32[n]) => Size(If(Equal(n, 1), then_branch={=> Squeeze(x, [0])}, else_branch={=> x}))")
def usual_branch(b: Edit, node: ir.Node) -> Results:
    """Where the rank depends on whether a dynamic dimension is 1, narrow its default range to one side."""
    test = producer(node.inputs[0], "Equal")
    sides = [b.fact(value).content for value in test.inputs] if test else []
    size = next((each[0] for each in sides if each and each != (1,)), 0)
    used, inputs = dims.symbols(size), b.program.inputs
    are_dynamic = used and all(symbol in inputs.symbols and symbol.is_size for symbol in used)
    if (1,) not in sides or node.graph is not b.program.graph or not are_dynamic:
        return None
    if any(inputs.symbols[symbol].stated or symbol.lo < 1 for symbol in used):
        raise Decline(f"the range given for {size} has sizes on both sides")
    is_one = dims.evaluate(size, {symbol: span.opt for symbol, span in inputs.choose().items()}) == 1
    b.constraints.append(Constraint("==" if is_one else ">=", size, 1 if is_one else 2, describe(node)))
    b.assume(f"{size} is {'1' if is_one else 'not 1'}, since the rank after {describe(node)} depends on that")
    return inline(b, branch(node, is_one))


@legalize("Squeeze", example="(x: f32[n, 1, 3]) => Squeeze(x)")
def squeeze_by_cases(b: Edit, node: ir.Node) -> Results:
    """Decompose a Squeeze with no axes into an If on each dimension that may be 1."""
    x, *axes = operands(node)
    if axes:
        return None
    shape = b.shape(x)
    certain = [axis for axis, size in enumerate(shape) if dims.equal(size, 1)]
    doubtful = [axis for axis, size in enumerate(shape) if dims.equal(size, 1) is None]
    if len(doubtful) > _MAX_DOUBTFUL_AXES:
        raise Decline(f"{len(doubtful)} of its sizes may be 1; give them ranges that start at 2 with --dim")

    def squeezed(inner: Builder, dropped: list[int], pending: list[int]) -> Sequence[ir.Value]:
        if not pending:
            return [inner.Squeeze(x, sorted(dropped)) if dropped else x]
        axis, *rest = pending
        cases = (inner.subgraph((), partial(squeezed, dropped=dropped + each, pending=rest)) for each in ([axis], []))
        return make_if(inner, inner.Equal(inner.constant(shape[axis]), 1), *cases)

    return squeezed(b, certain, doubtful)


@legalize("Squeeze", example="(x: f32[n]) => If(Equal(n, 1), then_branch={=> Squeeze(x, [0])}, else_branch={=> 0.0})")
def squeeze_in_branch(b: Edit, node: ir.Node) -> Results:
    """In a branch, replace Squeeze with a Gather of index 0, which is valid whatever the dimension."""
    if node not in b.program.analysis.conditional_constraints:
        return None
    x, axes = operands(node)
    last_first = sorted((axis % len(b.shape(x)) for axis in b.ints(axes)), reverse=True)
    return reduce(lambda y, axis: b.Gather(y, 0, axis=axis), last_first, x)


def _choose_between(b: Builder, node: ir.Node) -> list[ir.Value]:
    taken = b.reshape(operands(node)[0], ())
    results = (Speculation(b, taken=taken if side else b.Not(taken)).graph(branch(node, side)) for side in _SIDES)
    return [choose(b, [taken], pair) for pair in zip(*results)]


def _is_cheap(b: Builder, node: ir.Node) -> bool:
    return op_of(node) in CHEAP and not may_fail(b, node) and node not in b.program.analysis.conditional_constraints


def _copy_branches(b: Builder, node: ir.Node) -> list[Copier]:
    """Two new branches, in which the If's results stand for that side's."""
    copiers = [Copier(b.nested()) for _ in _SIDES]
    for side, copier in zip(_SIDES, copiers):
        copier.copies.update(zip(node.outputs, copier.graph(branch(node, side))))
    return copiers


def _join(b: Edit, node: ir.Node, copiers: Sequence[Copier], values: Sequence[ir.Value]) -> None:
    """Replace `values` with the results of a new If, whose branches give their copies."""
    graphs = [copier.b.finish([copier[value] for value in values]) for copier in copiers]
    for old, new in zip(values, make_if(b, operands(node)[0], *graphs)):
        b.replace(old, new)


def _followers(b: Builder, node: ir.Node) -> Iterator[ir.Node]:
    """The later nodes of its graph that depend on `node`, in order."""
    reached = set(node.outputs)
    for later in itertools.dropwhile(lambda each: each is not node, list(known(node.graph))):
        if later in b.program.analysis.stale:
            b.program.analysis.infer(later)
        if not is_anchor(later) and not reached.isdisjoint([*later.inputs, *captures(later)]):
            reached.update(later.outputs)
            yield later


def _escaping(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The results of `nodes` that another node of their graph reads."""
    inside, graph = set(nodes), known(nodes[0].graph)
    read = {value for each in graph if each not in inside for value in (*each.inputs, *captures(each))}
    return [value for node in nodes for value in node.outputs if value in read]


def _fails(copier: Copier, node: ir.Node) -> bool:
    """Copy `node`, and say whether it cannot run on operands of those ranks."""
    b, start = copier.b, len(copier.b.created)
    copier.node(node)
    opset = b.program.source.opset_imports.get("", CANONICAL_OPSET)
    return any(refuses_ranks(Site(b.program.analysis, each), opset) for each in b.created[start:])


def _branch_gap(b: Builder, node: ir.Node) -> int:
    return max(_gap(*map(b.fact, pair)) for pair in zip(*(branch(node, side).outputs for side in _SIDES)))


def _widest_gap(copiers: Sequence[Copier], values: Sequence[ir.Value]) -> int:
    return max((_gap(*(copier.b.fact(copier[value]) for copier in copiers)) for value in values), default=_SAME)


def _gap(left: Fact, right: Fact) -> int:
    if not (left.is_tensor and right.is_tensor):
        return _CONTAINERS
    if left.shape is None or right.shape is None or left.rank != right.rank:
        return _RANKS
    return _SAME if all(map(dims.equal, left.shape, right.shape)) else _SIZES
