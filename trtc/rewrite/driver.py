"""Applying patterns to a fixpoint, with folding, common subexpressions and dead code along the way."""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Hashable, MutableMapping, Sequence

import onnx_ir as ir

from trtc.errors import TrtcError
from trtc.ir.nodes import describe, is_anchor, is_random, op_of, subgraphs, walk
from trtc.rewrite.fold import fold
from trtc.rewrite.patterns import ANY_OP, REACH, Kind, Pattern, feeders_of
from trtc.rewrite.program import Program, Rewrite

FOLD, MERGE = "fold_constants", "common_subexpressions"

_MAX_GENERATION = 200  # rewrites of the result of a rewrite; no rule set that ends comes near
_BUDGET_PER_NODE, _BUDGET_BASE = 50, 200_000


class PatternIndex:
    """Patterns by kind and root operator, in the order given. Those for any operator come last."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._by_root: dict[tuple[Kind, str], list[Pattern]] = defaultdict(list)
        for each in patterns:
            for root in dict.fromkeys(each.roots):
                self._by_root[each.kind, root].append(each)
        self._promising: dict[tuple[str, frozenset[str], int], list[Pattern]] = {}

    def find(self, kind: Kind, op: str) -> list[Pattern]:
        return [*self._by_root[kind, op], *self._by_root[kind, ANY_OP]]

    def simplifications(self, node: ir.Node, distance: int) -> list[Pattern]:
        """Those that a change `distance` nodes above may have made fire."""
        situation = op_of(node), feeders_of(node), distance
        if situation not in self._promising:
            offered = self.find("simplify", situation[0])
            self._promising[situation] = [each for each in offered if each.is_worth_trying(*situation)]
        return self._promising[situation]


class Driver:
    """Sweeps the graph from top to bottom, visiting only the nodes near a change, until a sweep makes none."""

    def __init__(self, program: Program, patterns: Sequence[Pattern], folds: bool = True) -> None:
        self._program = program
        self._index = PatternIndex(patterns)
        self._folds = folds
        self._distance: dict[ir.Node, int] = {}  # to the nearest change above, for the nodes that are due a visit
        self._forms: dict[ir.Node, Hashable] = {}
        self._generation: dict[ir.Node, int] = {}
        self._reopened: set[ir.Node] = set()  # still there after a rewrite, and to be visited again
        self._budget = 0

    def run(self, everything: bool = True, is_simplified: bool = False) -> None:
        """With `everything` false, only what changed since a driver last ran is visited.

        `is_simplified` says that another driver has just tried the same simplifications at every node.
        """
        program = self._program
        nodes = list(walk(program.graph))
        if everything:
            self._distance = dict.fromkeys(nodes, REACH if is_simplified else 0)
        self._budget = len(program.journal) + _BUDGET_BASE + _BUDGET_PER_NODE * len(nodes)
        while True:
            before = len(program.journal)
            self._sweep(program.graph, {})
            if len(program.journal) == before:
                return

    def _sweep(self, graph: ir.Graph, seen: MutableMapping[Hashable, ir.Node]) -> None:
        analysis = self._program.analysis
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            if node.graph is not graph:  # gone; or built in a subgraph, where its own sweep will find it
                continue
            if node in analysis.stale:
                analysis.infer(node)
            inner = subgraphs(node)
            if self._merge(node, seen, inner):
                continue
            if (distance := self._distance_to_change(node)) <= REACH and self._visit(node, distance):
                pending += [node, *reversed(self._descend(node))]
                continue
            for body in inner:
                self._sweep(body, ChainMap({}, seen))
            if node in analysis.stale:
                analysis.infer(node)

    def _distance_to_change(self, node: ir.Node) -> int:
        """Passed on to the node's readers. It is more than REACH if nothing near has changed."""
        updated = self._program.analysis.updated
        distance = self._distance.pop(node, REACH + 1)
        if node in updated:
            updated.remove(node)
            distance = 0
        if distance < REACH:
            for value in node.outputs:
                for reader, _ in value.uses():
                    self._distance[reader] = min(self._distance.get(reader, REACH), distance + 1)
        return distance

    def _merge(self, node: ir.Node, seen: MutableMapping[Hashable, ir.Node], inner: list[ir.Graph]) -> bool:
        if node not in self._forms:
            self._forms[node] = None if inner or is_anchor(node) or is_random(node) else _form(node)
        if (form := self._forms[node]) is None:
            return False
        key = form, node.inputs
        same = seen.get(key)
        # An entry may be for a node that has gone, or, after a rewrite at that node, lie below this one.
        if same is None or same is node or same.graph is None or same.inputs != node.inputs or same in self._reopened:
            seen[key] = node
            self._reopened.discard(node)
            return False
        self._program.record(Rewrite(MERGE, describe(node)), [node])
        same.metadata_props.update(node.metadata_props)
        if self._program.fact(node.outputs[0]).content is None:  # one size can be computed thousands of times
            self._program.sources[same] = self._program.sources.of([same, node])
        self._replace(node, same.outputs)
        return True

    def _visit(self, node: ir.Node, distance: int) -> bool:
        program = self._program
        program.last_created = []
        if self._folds and (arrays := fold(program, node)) is not None:
            program.record(Rewrite(FOLD, describe(node)), [node])
            self._replace(node, [program.constants.of_array(array) for array in arrays])
            return True
        if is_anchor(node):
            return False
        if any(self._fires(each, node) for each in self._index.simplifications(node, distance)):
            return True
        offers = self._index.find("legalize", op_of(node))
        return bool(offers) and not program.is_legal(node) and any(self._fires(each, node) for each in offers)

    def _fires(self, pattern: Pattern, node: ir.Node) -> bool:
        program = self._program
        if program.trace is None:
            return pattern.apply(program, node) is None
        with program.trace.timing(pattern.name):
            return pattern.apply(program, node) is None

    def _replace(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        for old, new in zip(node.outputs, results):
            self._program.replace(old, new)

    def _descend(self, node: ir.Node) -> list[ir.Node]:
        """The nodes that the rewrite at `node` made, once it is clear that rewriting is not going round in circles."""
        program = self._program
        generation = self._generation.pop(node, 0) + 1
        self._generation.update(dict.fromkeys(program.last_created, generation))
        if node.graph is not None:
            self._generation[node] = generation
            self._reopened.add(node)
        if generation > _MAX_GENERATION or len(program.journal) > self._budget:
            recent = Counter(
                each.rule for each in program.journal[-_MAX_GENERATION // 2 :] if each.rule not in (FOLD, MERGE)
            )
            rules = ", ".join(sorted(recent))
            raise TrtcError(f"rewriting never ends at {describe(node)}; these rules undo or repeat each other: {rules}")
        return program.last_created


def _form(node: ir.Node) -> Hashable:
    """All that a node is but its operands, which alone can change."""
    values = (
        (
            name,
            (each.value.dtype, each.value.tobytes()) if each.type == ir.AttributeType.TENSOR else _hashable(each.value),
        )
        for name, each in node.attributes.items()
    )
    return node.domain, node.op_type, len(node.outputs), frozenset(values)


def _hashable(value: object) -> Hashable:
    return tuple(value) if isinstance(value, list) else value
