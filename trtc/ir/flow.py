"""Following values up and down a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import onnx_ir as ir

from trtc.ir.nodes import captures, operands, producer, subgraphs, walk
from trtc.ir.traits import READS_SHAPE

T = TypeVar("T")


class Worklist(Generic[T]):
    """Gives each item once, the latest first, including those that are added on the way."""

    def __init__(self, items: Iterable[T]) -> None:
        self.seen: set[T] = set()
        self._pending: list[T] = []
        self.extend(items)

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            if item not in self.seen:
                self.seen.add(item)
                self._pending.append(item)

    def __iter__(self) -> Iterator[T]:
        while self._pending:
            yield self._pending.pop()


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's operands, and what its subgraphs take from outside."""
    return [*operands(node), *captures(node)]


def contains(node: ir.Node, test: Callable[[ir.Node], bool]) -> bool:
    """Whether the node, or any in its subgraphs, passes the test."""
    return test(node) or any(test(inner) for graph in subgraphs(node) for inner in walk(graph))


def reads_elements(node: ir.Node) -> bool:
    return node.op_type not in READS_SHAPE


def upstream(roots: Iterable[ir.Value | None], passes: Callable[[ir.Node], bool] = reads_elements) -> set[ir.Value]:
    """The roots, and what they are computed from by nodes that `passes` accepts."""
    for value in (pending := Worklist(each for each in roots if each is not None)):
        if (node := value.producer()) and passes(node):
            pending.extend(reads(node))
    return pending.seen


def look_through(value: ir.Value, *ops: str) -> ir.Value:
    """The first operand at the top of the chain of `ops` that ends in `value`."""
    while node := producer(value, *ops):
        value = operands(node)[0]
    return value


def downstream(
    graphs: Iterable[ir.Graph], starts: Callable[[ir.Node], bool], passes: Callable[[ir.Node], bool] = reads_elements
) -> set[ir.Value]:
    """The results of the nodes that `starts` accepts, and what is computed from them by those that `passes` does.

    The graphs are stages in order: an input continues an earlier graph's output of the same name.
    """
    found: set[ir.Value] = set()
    handed: set[str | None] = set()
    for graph in graphs:
        found.update(value for value in graph.inputs if value.name in handed)
        for node in graph:
            if starts(node) or (passes(node) and not found.isdisjoint(reads(node))):
                found.update(node.outputs)
        handed.update(value.name for value in graph.outputs if value in found)
    return found
