"""Reading a node of an operator that ONNX has no schema for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from trtc.ir.nodes import attributes, operand
from trtc.rewrite.builder import Decline
from trtc.rewrite.program import Edit

MICROSOFT = "com.microsoft"


def ms(*ops: str) -> list[str]:
    return [f"{MICROSOFT}.{op}" for op in ops]


def settings(node: ir.Node, unsupported: tuple[str, ...] = (), /, **defaults: Any) -> dict[str, Any]:
    """The attributes, with `defaults` filled in. Declines on any other, and on one of `unsupported` that is not 0."""
    given = attributes(node)
    for name, value in given.items():
        if name not in defaults and (name not in unsupported or value):
            raise Decline(f"its attribute {name} is not supported")
    return {name: given.get(name, default) for name, default in defaults.items()}


def plugin_settings(node: ir.Node, **defaults: Any) -> dict[str, Any]:
    """As `settings`. An attribute whose default is None is required."""
    given = settings(node, plugin_version="1", plugin_namespace="", **defaults)
    if missing := [name for name, value in given.items() if value is None]:
        raise Decline(f"it lacks its attribute {missing[0]}")
    return {name: given[name] for name in defaults}


def arguments(node: ir.Node, count: int, required: int) -> list[Any]:
    """The first `count` operands, with None for an absent one. Declines if there are more, or too few."""
    for index, value in enumerate(node.inputs):
        if index >= count and value is not None:
            raise Decline(f"its operand {index} is not supported")
    found = [operand(node, index) for index in range(count)]
    if None in found[:required]:
        raise Decline(f"it lacks its operand {found.index(None)}")
    return found


def as_declared(b: Edit, node: ir.Node, results: Sequence[ir.Value]) -> list[ir.Value]:
    """The results in the types and shapes of the node's own, computed in full precision."""
    for each in b.created:
        b.full_precision(each.outputs[0])
    return [b.reshape(b.cast(new, b.fact(old).dtype), b.shape(old)) for old, new in zip(node.outputs, results)]
