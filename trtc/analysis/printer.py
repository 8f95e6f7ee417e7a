"""Canonical nodes as text, written as a rule would match them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.ir.nodes import op_of, subgraphs

_MAX_SHOWN_ELEMENTS = 8

Facts = Callable[[ir.Value], Fact]


def format_node(node: ir.Node, fact: Facts) -> str:
    results = ", ".join(_declaration(value, fact) for value in node.outputs)
    arguments = [_operand(value, fact) for value in node.inputs]
    arguments += [f"{name}={_attribute(each.value)}" for name, each in node.attributes.items()]
    return f"{results} = {op_of(node)}({', '.join(arguments)})"


def format_graph(graph: ir.Graph, fact: Facts) -> Iterator[str]:
    yield f"graph({', '.join(_declaration(value, fact) for value in graph.inputs)})"
    for node in graph:
        yield f"  {format_node(node, fact)}"
        for body in subgraphs(node):
            yield from (f"    {line}" for line in format_graph(body, fact))
    yield f"  return {', '.join(f'%{value.name}' for value in graph.outputs)}"


def _declaration(value: ir.Value, fact: Facts) -> str:
    known = fact(value)
    return f"%{value.name}: {known}" + (f" is {list(known.content)}" if known.content else "")


def _operand(value: ir.Value | None, fact: Facts) -> str:
    if value is None:
        return "none"
    if value.const_value is None:
        return f"%{value.name}"
    return _attribute(value.const_value) if value.const_value.size <= _MAX_SHOWN_ELEMENTS else f"const {fact(value)}"


def _attribute(value: Any) -> str:
    if isinstance(value, ir.Graph):
        return "graph"
    if isinstance(value, ir.TensorProtocol):
        return str(value.numpy().tolist()) if value.size <= _MAX_SHOWN_ELEMENTS else "tensor"
    return f'"{value}"' if isinstance(value, str) else str(list(value) if isinstance(value, tuple) else value)
