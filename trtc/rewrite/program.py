"""A model being compiled: its graph, the facts about it, its target, and the one way to change it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Constraint, Fact
from trtc.analysis.solver import Analysis
from trtc.errors import TrtcError
from trtc.ir.dtypes import I8, U8, UNDEFINED
from trtc.ir.nodes import describe, is_anchor, operands, producer, subgraphs, use_count, walk
from trtc.profiles.symbols import Inputs
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.constants import Constants
from trtc.rewrite.sources import Sources
from trtc.rewrite.trace import Trace
from trtc.support.arrays import Array
from trtc.targets import Target
from trtc.targets.legality import Illegality, Legality

T = TypeVar("T")
Evaluate: TypeAlias = "Callable[[Program, ir.Node], Sequence[Array] | None]"  # runs a node whose operands are constants


@attrs.frozen
class Rewrite:
    """One change, for the record."""

    rule: str
    node: str
    legalizes: bool = False
    removed: Sequence[str] = ()  # the nodes that went, if it legalizes


class OutOfFuel(Exception):
    """The program has had as many rewrites as it was allowed."""


class Edit(Builder):
    """One change in the making. Nothing takes effect until the `with` block ends without a Decline."""

    def __init__(self, program: Program, node: ir.Node) -> None:
        assert node.graph is not None
        super().__init__(program, node.graph, node)
        self.root = node
        self.replacements: list[tuple[ir.Value, ir.Value]] = []
        self.rewirings: list[tuple[ir.Node, int, ir.Value | None]] = []
        self.preconditions: list[str] = []
        self.constraints: list[Constraint] = []  # on sizes; the profile must meet them
        self.declined: str | None = None
        self.only_moves = False  # what is built copies nodes that go, so it adds no illegal one
        self.matched: Sequence[ir.Node] | None = None  # all the nodes that the change rests on, if that is known
        self.is_conditional = False  # it has a precondition that only its words describe

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Have every reader of `old`, other than the nodes built here, read `new`."""
        if new is not old:
            self.replacements.append((old, new))

    def replace_node(self, node: ir.Node, results: ir.Value | Sequence[ir.Value | None]) -> None:
        """Replace the node's results in order. Any that are left over must be unused."""
        given = [results] if isinstance(results, ir.Value) else list(results)
        for old, new in zip(node.outputs, given + [None] * len(node.outputs)):
            if new is not None:
                self.replace(old, new)
            elif use_count(old):
                raise Decline(f"result {old.index()} is used, and the rewrite does not give it")

    def set_operand(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        self.rewirings.append((node, index, value))

    def assume(self, precondition: str) -> None:
        """Record what must hold for this change to be exact. It is shown to the user."""
        self.preconditions.append(precondition)
        self.is_conditional = True

    def upper(self, size: Dim) -> int:
        """The most that `size` can be, using the profile's ranges if they say more than the facts."""
        proved, profiled = dims.interval(size)[1], dims.interval(size, self.program.inputs.ranges())[1]
        if profiled < proved:
            self.preconditions += self.program.inputs.rely_on(dims.symbols(size))
        return profiled

    def built(self) -> dict[ir.Node, None]:
        """The nodes made here, with those in their subgraphs."""
        nested = (inner for node in self.created for graph in subgraphs(node) for inner in walk(graph))
        return dict.fromkeys((*nested, *self.created))

    def move_before(self, node: ir.Node) -> None:
        """Build from now on before `node`, in its graph."""
        assert node.graph is not None
        self.graph, self.before = node.graph, node

    def require_legal(self, only: ir.Value | None = None) -> None:
        """Decline if a node built here is illegal; with `only`, if the one that computes it is."""
        for node in self.created:
            is_checked = not self.only_moves and (only is None or only.producer() is node)
            if is_checked and node.graph is not None and (illegality := self.program.why_illegal(node)):
                raise Decline(f"it would add {node.op_type}, which is illegal: {illegality.reason}")


class Program:
    """Make one with `trtc.onnx_io.lift.lift`."""

    def __init__(self, source: ir.Model, target: Target | None, evaluate: Evaluate, fuel: int | None = None) -> None:
        self.evaluate = evaluate
        self.source = source  # for its metadata and opsets only
        self.target = target
        self.graph = ir.Graph([], [], nodes=[], name=source.graph.name or "main")
        self.analysis = Analysis(self.graph)
        self.constants = Constants()
        self.inputs = Inputs(self.analysis)
        self.enclosing: dict[ir.Graph, ir.Graph] = {}
        self.journal: list[Rewrite] = []
        self.passes: dict[str, str] = {}  # by a rule in the journal, the name of the pass that it is a part of
        self.preconditions: dict[str, None] = {}
        self.original_dtypes: dict[str, ir.DataType] = {}  # of the inputs and outputs that now have another
        self.fuel = fuel  # how many rewrites may be made; verification bisects on it
        self.trace: Trace | None = None
        self.observer: Callable[[Edit, Rewrite], None] | None = None  # sees each edit just before it takes effect
        self.named: set[ir.Value] = set()  # the computed values that have the name of a tensor of the original
        self.sources = Sources()
        self.last_created: list[ir.Node] = []
        self._attached: dict[type, Any] = {}
        self._removed: list[ir.Node] | None = None  # by the edit that is being committed
        self._shared: dict[Callable[[], Any], Any] | None = None
        self._legality = Legality(target, self.analysis) if target else None

    def fact(self, value: ir.Value) -> Fact:
        return self.analysis.fact(value)

    def attach(self, state: object) -> None:
        """Keep a later step's own state with the program, one object of each class."""
        self._attached[type(state)] = state

    def attached(self, kind: type[T]) -> T | None:
        return self._attached.get(kind)

    def why_illegal(self, node: ir.Node) -> Illegality | None:
        return self._legality.why_illegal(node) if self._legality else None

    def is_legal(self, node: ir.Node) -> bool:
        return self.why_illegal(node) is None

    def nodes(self, *ops: str) -> Iterator[ir.Node]:
        """The nodes there are now, or those of the op types given, each with fresh facts when it is reached."""
        for node in list(_outermost_first(self.graph, set(self.analysis.owners.values()))):
            if node in self.analysis.stale and node.graph is not None:
                self.analysis.infer(node)
            if (not ops or node.op_type in ops) and node.graph is not None and not is_anchor(node):
                yield node

    def reserve_names(self) -> None:
        """Keep onnx-ir from giving a new tensor the name of one that was renamed. It learns of names on insertion."""
        self.graph.extend(list(self.graph))

    def refresh(self) -> None:
        self.analysis.refresh(self.graph)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """What `shared` makes is kept until the block ends."""
        outer, self._shared = self._shared, {}
        try:
            yield
        finally:
            self._shared = outer

    def shared(self, make: Callable[[], T]) -> T:
        """`make()`, for what is costly to make and must not outlive the rewriting, such as a process."""
        kept = {} if self._shared is None else self._shared
        if make not in kept:
            kept[make] = make()
        return cast(T, kept[make])

    def is_visible(self, value: ir.Value, graph: ir.Graph | None) -> bool:
        """Whether `value` still exists, in `graph` or one around it."""
        while graph is not None and graph is not value.graph:
            graph = self.enclosing.get(graph)
        return graph is not None or value.const_value is not None

    def ancestor_in(self, graph: ir.Graph, node: ir.Node) -> ir.Node:
        """The node of `graph` that is or holds `node`; failing that, the one of the main graph."""
        while node.graph is not graph and node.graph in self.analysis.owners:
            node = self.analysis.owners[node.graph]
        return node

    @contextmanager
    def edit(self, node: ir.Node, rule: str, legalizes: bool = False) -> Iterator[Edit]:
        """Change the graph at `node`: build what is new before it, and say what that replaces."""
        edit = Edit(self, node)
        try:
            yield edit
            if not edit.replacements and not edit.rewirings:
                raise Decline("it changes nothing")
            self._commit(edit, Rewrite(rule, describe(node), legalizes))
        except Decline as decline:
            edit.declined = str(decline)
        finally:
            for draft in reversed(edit.drafts):
                if draft not in self.analysis.owners:
                    for unowned in reversed(list(draft)):
                        self.remove(unowned)
            if edit.created:  # most attempts end at a guard
                self.remove_dead(reversed(edit.created))

    def record(self, rewrite: Rewrite, old: Iterable[ir.Node] = (), new: Iterable[ir.Node] = ()) -> None:
        """Count a change that is about to be made."""
        if self.fuel is not None and len(self.journal) >= self.fuel:
            raise OutOfFuel
        self.journal.append(rewrite)
        if self.trace:
            self.trace.rewriting(self, rewrite, old, new)

    def replace(self, old: ir.Value, new: ir.Value, except_in: Callable[[ir.Node], bool] | None = None) -> None:
        """The bare step of an edit, for a caller that has recorded the change."""
        self.analysis.inherit(old, new)
        for reader, index in old.uses():
            if except_in is None or not except_in(reader):
                reader.replace_input_with(index, new)
                self.analysis.invalidate(reader)
        if node := old.producer():
            self.remove_dead([node])

    def remove_dead(self, candidates: Iterable[ir.Node]) -> None:
        """Remove those of `candidates` that nothing reads, and in turn whatever only they read."""
        pending = list(candidates)[::-1]
        while pending:
            node = pending.pop()
            if node.graph is not None and not any(use_count(v) or v.is_graph_output() for v in node.outputs):
                pending += self.remove(node)

    def remove(self, node: ir.Node) -> list[ir.Node]:
        """Take out a node that nothing reads. Returns those that it read."""
        sources = []
        if self._removed is None:
            self.sources.forget([node])
        elif self.fact(node.outputs[0]).content is None:  # arithmetic on sizes would only clutter what replaces it
            self._removed.append(node)
        for each in (*(inner for graph in subgraphs(node) for inner in walk(graph)), node):
            read = operands(each)
            assert each.graph is not None
            each.resize_inputs(0)
            each.graph.remove(each)
            self.analysis.forget(each)
            for value in read:
                if (source := value.producer()) is not None:
                    sources.append(source)
                    if use_count(value) == 1:
                        self.analysis.updated.update(value.consumers())  # a `once` pattern may now match
        return sources

    def _commit(self, edit: Edit, rewrite: Rewrite) -> None:
        for old, new in edit.replacements:
            _check_same_type(rewrite, self.fact(old), self.fact(new))
        replaced = [node for old, _ in edit.replacements if (node := old.producer())]
        self.record(rewrite, replaced + [node for node, _, _ in edit.rewirings], edit.created)
        for constraint in edit.constraints:
            self.analysis.constraint(edit.root, constraint)
        if self.observer:
            self.observer(edit, rewrite)
        self.preconditions.update(dict.fromkeys(edit.preconditions))
        built = edit.built()
        removed: list[ir.Node] = []
        self._removed = removed
        released = [node.inputs[index] for node, index, _ in edit.rewirings]
        # Held so that replacing one value cannot remove, as dead, the node that is to replace the next.
        hold = ir.Node("", "Hold", [new for _, new in edit.replacements])
        for node, index, value in edit.rewirings:
            node.replace_input_with(index, value)
            self.analysis.invalidate(node)
        for old, new in edit.replacements:
            if old in self.named and new not in self.named and new.producer() is not None:
                self._name(new, old.name or "", built)
            self.replace(old, new, built.__contains__)
        released += hold.inputs
        hold.resize_inputs(0)
        self.remove_dead(source for value in released if value is not None and (source := value.producer()))
        self._removed = None
        if rewrite.legalizes:
            self.journal[-1] = attrs.evolve(rewrite, removed=tuple(map(describe, removed)))
        self.sources.hand_on([edit.root, *removed[::-1]], [node for node in built if node.graph is not None])
        self.sources.forget(removed)
        self.last_created = edit.created

    def _name(self, value: ir.Value, name: str, built: Container[ir.Node]) -> None:
        """So that verification, and a reader, can find the original's tensor."""
        value.name = name
        self.named.add(value)
        # A target that lacks a quantized type loses this Cast later, and keeps what it reads.
        if self.fact(value).dtype in (I8, U8) and (cast := producer(value, "Cast")):
            (wide,) = operands(cast)
            if wide.producer() in built and wide not in self.named and use_count(wide) == 1:
                self._name(wide, widened_name(name), built)


def widened_name(name: str) -> str:
    """Of the tensor that holds a quantized tensor's elements in a wider type."""
    return f"{name}.trtc.widened"


def _outermost_first(graph: ir.Graph, owners: Container[ir.Node]) -> Iterator[ir.Node]:
    for node in graph:
        yield node
        for inner in subgraphs(node) if node in owners else ():
            yield from _outermost_first(inner, owners)


def _check_same_type(rewrite: Rewrite, old: Fact, new: Fact) -> None:
    """A rewrite that provably changes a type or a shape is wrong, whatever verification would find."""
    differs = UNDEFINED not in (old.dtype, new.dtype) and old.dtype != new.dtype
    if old.shape is not None and new.shape is not None and old.shape != new.shape:
        differs |= old.rank != new.rank or any(dims.equal(*pair) is False for pair in zip(old.shape, new.shape))
    if differs:
        raise TrtcError(f"rule {rewrite.rule} is wrong: at {rewrite.node} it turns {old} into {new}")
