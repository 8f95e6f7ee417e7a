"""Copying nodes and whole subgraphs, and taking a Loop apart to build another like it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis.context import Site, known
from trtc.analysis.ops.control import returned, varies
from trtc.ir.dtypes import BOOL, I64, UNDEFINED
from trtc.ir.nodes import attribute, operand, operands, producer, walk
from trtc.lowering.tensor_ops import moved
from trtc.rewrite.builder import Builder, Decline, Operand

# Given a builder, the iteration number and the carried values: the condition, the next values and the scan outputs.
Step: TypeAlias = Callable[[Builder, ir.Value, list[ir.Value]], Sequence[ir.Value]]


@attrs.frozen
class Copier:
    """Copies nodes to where `b` builds. `copier[value]` is the copy of a value, or the value if it has none."""

    b: Builder
    copies: dict[ir.Value, ir.Value] = attrs.field(factory=dict)

    def __getitem__(self, value: ir.Value) -> ir.Value:
        return self.copies.get(value, value)

    def graph(self, graph: ir.Graph, inputs: Sequence[ir.Value] = ()) -> list[ir.Value]:
        self.copies.update(zip(graph.inputs, inputs))
        for node in graph:
            self.node(node)
        return [self[value] for value in graph.outputs]

    def node(self, node: ir.Node) -> None:
        self.node_with(node, [value and self[value] for value in node.inputs])

    def node_with(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
        """An If that these operands decide is replaced by its branch."""
        if node.op_type == "Identity" and not node.domain:
            results: Sequence[ir.Value] = [known(inputs[0])]
        elif node.op_type == "If" and (decided := self.b.fact(inputs[0]).ints):
            results = self.graph(branch(node, bool(decided[0])))
        else:
            graphs = {
                name: self._subgraph(each.value)
                for name, each in node.attributes.items()
                if each.type == ir.AttributeType.GRAPH
            }
            outer_name, self.b.name = self.b.name, node.name
            results = self.b.copy(node, inputs, **graphs)
            self.b.name = outer_name
        self.copies.update(zip(node.outputs, results))

    def _subgraph(self, graph: ir.Graph) -> ir.Graph:
        types = [value.type for value in graph.inputs]
        return self.b.subgraph(types, lambda inner, *inputs: attrs.evolve(self, b=inner).graph(graph, inputs))


def inline(b: Builder, graph: ir.Graph, *inputs: ir.Value) -> list[ir.Value]:
    """The outputs of a subgraph, whose nodes are copied here, for these inputs."""
    return Copier(b).graph(graph, inputs)


def branch(node: ir.Node, taken: bool) -> ir.Graph:
    return node.attributes["then_branch" if taken else "else_branch"].as_graph()


def node_count(graph: ir.Graph) -> int:
    return sum(1 for _ in walk(graph)) - len(graph.outputs)


def make_if(b: Builder, condition: ir.Value, then: ir.Graph, otherwise: ir.Graph) -> Sequence[ir.Value]:
    return b.ops("If", len(then.outputs), [condition], {"then_branch": then, "else_branch": otherwise})


def make_loop(
    b: Builder, trips: Operand, condition: ir.Value | None, initial: Sequence[ir.Value], step: Step
) -> list[ir.Value]:
    types = [ir.TensorType(I64), ir.TensorType(BOOL), *(_type_of(b, value) for value in initial)]
    body = b.subgraph(types, lambda inner, iteration, _, *carried: step(inner, iteration, list(carried)))
    if condition is None and not initial:
        condition = b.constant(True)  # a Loop has two operands at least
    return list(b.ops("Loop", len(body.outputs) - 1, [trips, condition, *initial], {"body": body}))


def repeated(
    b: Builder, count: Operand, state: ir.Value, step: Callable[[Builder, ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    """`state` after `count` iterations of `step(builder, index, state)`, which cannot read its arguments' shapes."""
    if isinstance(count, int) and count == 1:
        return step(b, b.constant(0), state)
    go_on = b.constant(True)
    return make_loop(b, count, go_on, [state], lambda inner, index, carried: [go_on, step(inner, index, *carried)])[0]


def _type_of(b: Builder, value: ir.Value) -> ir.TypeProtocol | None:
    fact = b.fact(value)
    if fact.dtype == UNDEFINED:
        return None
    return ir.TensorType(fact.dtype) if fact.is_tensor else ir.SequenceType(ir.TensorType(fact.dtype))


@attrs.frozen
class Loop:
    """A Loop's parts by name."""

    trips: ir.Value | None
    condition: ir.Value | None
    initial: list[ir.Value]
    body: ir.Graph

    @classmethod
    def of(cls, node: ir.Node) -> Loop:
        initial = operands(node)[sum(operand(node, index) is not None for index in (0, 1)) :]
        return cls(operand(node, 0), operand(node, 1), initial, attribute(node, "body"))

    def step(self, b: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        """One iteration, built by `b`. The condition that the body reads is true whenever it runs."""
        return inline(b, self.body, iteration, self.running(b), *carried)

    def counted_step(self, b: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        """One iteration of a loop that nothing but its trip count ends."""
        return [b.constant(True), *self.step(b, iteration, carried)[1:]]

    def collect(
        self, b: Builder, index: int, part: Callable[[Builder, Callable[[ir.Value], ir.Value]], ir.Value]
    ) -> tuple[list[ir.Value | None], ir.Value]:
        """A Loop that stacks `part(builder, copy_of)` in place of carrying `index`: its results, and that stack.

        Declines unless the part has the same shape on every iteration.
        """

        def step(inner: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            copier = Copier(inner)
            carried.insert(index, self.initial[index])
            results = copier.graph(self.body, [iteration, self.running(inner), *carried])
            del results[index + 1]
            return [*results, part(inner, copier.__getitem__)]

        others = self.initial[:index] + self.initial[index + 1 :]
        *results, stacked = make_loop(b, self.trips, self.condition, others, step)
        loop = known(stacked.producer())
        if any(varies(Site(b.program.analysis, loop), size) for size in b.shape(Loop.of(loop).body.outputs[-1])):
            raise Decline("what it appends may differ in shape from one iteration to the next")
        return [*results[:index], None, *results[index:]], stacked

    def appends(self, *ops: str) -> Iterator[tuple[ir.Value, ir.Node]]:
        """Each node of `ops` that gives a carried value by appending to it, after that value's initial one."""
        for index, (value, initial) in enumerate(zip(self.body.inputs[2:], self.initial), 1):
            if (node := producer(returned(self.body, index), *ops)) and node.inputs[0] is value:
                yield initial, node

    def running(self, b: Builder) -> ir.Value:
        return b.constant([True] if b.fact(self.body.inputs[1]).rank else True)


def stack(b: Builder, parts: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    return b.Concat(*(b.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def concatenate(b: Builder, stacked: ir.Value, axis: int) -> ir.Value:
    """The tensors that lie along the first axis of `stacked`, joined along their own `axis`."""
    count, *shape = b.shape(stacked)
    axis %= len(shape)
    shape[axis] *= count
    return b.reshape(moved(b, stacked, 0, axis), shape)
