"""An `ATen` node becomes `aten.OPERATOR` with every argument an operand, which is what rules match."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from trtc.ir.aten import ATEN_OPS, positional
from trtc.ir.nodes import attributes
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize(*ATEN_OPS, example='(x: f32[n, 4]) => ATen(x, operator="cumsum", dim=1)')
def aten_by_operator(b: Edit, node: ir.Node) -> Results:
    """Decompose it as the PyTorch operator that it names."""
    given = attributes(node)
    if not isinstance(operator := given.get("operator"), str) or not operator.isidentifier():
        raise Decline("it names no operator")
    arguments: list[Any] | None = positional(operator, node.inputs, given)
    if arguments is None:
        kept = {name: each for name, each in node.attributes.items() if name not in ("operator", "overload_name")}
        return b.ops(f"aten.{operator}", len(node.outputs), node.inputs, kept, node.outputs)
    return b.ops(f"aten.{operator}", len(node.outputs), arguments, declared=node.outputs)
