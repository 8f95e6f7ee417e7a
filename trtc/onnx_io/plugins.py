"""Operators that the user supplies as TensorRT plugins."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from trtc.errors import UsageError, suggest
from trtc.ir.nodes import bodies, op_of
from trtc.ir.schema import schema_of


def read_plugins(given: str | Iterable[str], model: ir.Model) -> frozenset[str]:
    """The operators named, each of which must be a custom one in `model`. A domain may be left out."""
    names = [given] if isinstance(given, str) else list(given)
    graphs = bodies(model) if names else []
    nodes = (node for graph in graphs for node in graph.all_nodes() if node.op_identifier() not in model.functions)
    custom = sorted({op_of(node) for node in nodes if schema_of(op_of(node)) is None})
    found: set[str] = set()
    for name in names:
        if not (matches := [op for op in custom if name in (op, op.rpartition(".")[2])]):
            raise UsageError(f'--plugin: the model has no custom operator "{name}"' + suggest(name, custom))
        found.update(matches)
    return frozenset(found)
