"""Refusing, before any work is done, a model that would take without end to expand."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator

import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.nodes import subgraphs

MAX_NESTING = 24  # subgraphs and function calls within one another
MAX_NODES = 2_000_000  # with every function inlined


def nodes_by_depth(graph: ir.Graph) -> Iterator[tuple[ir.Node, int]]:
    """Every node, with the number of subgraphs around it. No recursion, as nothing bounds that number yet."""
    pending = [(graph, 0)]
    while pending:
        graph, depth = pending.pop()
        for node in graph:
            yield node, depth
            if node.attributes:
                pending += [(inner, depth + 1) for inner in subgraphs(node) if inner is not None]


def check_expansion(model: ir.Model, label: str) -> None:
    bodies = {name: list(nodes_by_depth(function.graph)) for name, function in model.functions.items()}
    calls = {name: {node.op_identifier() for node, _ in body} & bodies.keys() for name, body in bodies.items()}
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(body: list[tuple[ir.Node, int]]) -> tuple[int, int]:
        """The number of nodes and their deepest nesting, with calls inlined."""
        inlined = [(measured.get(node.op_identifier()) if measured else None, depth) for node, depth in body]
        count = sum(callee[0] if callee else 1 for callee, _ in inlined)
        return count, max((depth + (callee[1] + 1 if callee else 0) for callee, depth in inlined), default=0)

    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            measured[name] = measure(bodies[name])
    except graphlib.CycleError as error:
        raise UsageError(f'{label} is not valid ONNX: function "{error.args[1][0][1]}" calls itself') from None
    count, depth = measure(list(nodes_by_depth(model.graph)))
    if count > MAX_NODES:
        raise UsageError(
            f"{label} has more than {MAX_NODES:,} nodes once its functions are inlined, which is the limit"
        )
    if depth > MAX_NESTING:
        raise too_deep(label)


def too_deep(label: str) -> UsageError:
    return UsageError(f"{label} nests subgraphs or functions more than {MAX_NESTING} deep, which is the limit")
