"""Reading a node of an operator that ONNX has no schema for."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from trtc.ir.nodes import attributes, operand
from trtc.rewrite.builder import Decline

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


def arguments(node: ir.Node, count: int, required: int) -> list[Any]:
    """The first `count` operands, with None for an absent one. Declines if there are more, or too few."""
    for index, value in enumerate(node.inputs):
        if index >= count and value is not None:
            raise Decline(f"its operand {index} is not supported")
    found = [operand(node, index) for index in range(count)]
    if None in found[:required]:
        raise Decline(f"it lacks its operand {found.index(None)}")
    return found
