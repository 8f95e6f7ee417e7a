"""Speculative execution of a branch that may not be taken. Nodes that could then fail get harmless operands."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Origin
from trtc.ir.dtypes import FLOATS
from trtc.ir.nodes import op_of, operand, operands, subgraphs
from trtc.ir.traits import ELEMENTWISE, GEMMS, RECURRENT, REDUCTIONS
from trtc.lowering.subgraphs import Copier
from trtc.rewrite.builder import Builder

# These cost one pass over their data, and cannot fail once the shapes fit.
CHEAP = ELEMENTWISE | REDUCTIONS | {"Identity", "Concat", "Shape", "Transpose", "Unsqueeze"}
_NEVER_FAIL = GEMMS | {"BatchNormalization", "LayerNormalization"}
# A value of the second operand with which each of these cannot fail, unless it indexes an empty tensor.
_HARMLESS = {"Div": 1, "Mod": 1, "Gather": 0, "GatherElements": 0, "GatherND": 0, "ScatterElements": 0, "ScatterND": 0}


def may_fail(b: Builder, node: ir.Node) -> bool:
    """Whether the node may fail, or never end, on operands whose shapes fit."""
    if op_of(node) in CHEAP or op_of(node) in _NEVER_FAIL:
        return node.op_type in ("Div", "Mod") and b.fact(node.outputs[0]).dtype not in FLOATS
    if op_of(node) in RECURRENT:
        return operand(node, 4) is not None  # a length may be out of range
    checked = operands(node)[3 if node.op_type == "Slice" else 1 :]  # a Slice clamps its bounds
    return bool(node.domain or subgraphs(node)) or any(b.fact(value).origin > Origin.SHAPE for value in checked)


def can_be_speculated(b: Builder, node: ir.Node) -> bool:
    op = op_of(node)
    if not may_fail(b, node):
        return True
    if any(b.fact(value).shape_depends_on_data for value in operands(node)):
        return False  # selected rows are better padded where they are
    if op in _HARMLESS:
        (data, indices), is_division = (b.shape(each) for each in node.inputs[:2]), _HARMLESS[op] == 1
        return is_division or all(dims.at_most(1, size) or size in indices for size in data)
    if _can_be_skipped(node):
        return True
    ends = op in ("If", "Scan") or (op == "Loop" and node.inputs[0] and b.fact(node.inputs[0]).origin < Origin.DATA)
    return bool(ends) and all(can_be_speculated(b, each) for graph in subgraphs(node) for each in graph)


def _can_be_skipped(node: ir.Node) -> bool:
    """Whether it is a Loop whose results keep their shapes if it runs no iteration."""
    return op_of(node) == "Loop" and len(node.outputs) == len(node.inputs) - 2


@attrs.frozen
class Speculation(Copier):
    """Copies nodes with their operands guarded. Their results mean nothing unless `taken` holds."""

    taken: ir.Value = attrs.field(kw_only=True)

    def node(self, node: ir.Node) -> None:
        b, inputs = self.b, [value and self[value] for value in node.inputs]
        if _can_be_skipped(node):
            inputs[1] = self.taken if inputs[1] is None else b.And(inputs[1], self.taken)
            Copier(b, self.copies).node_with(node, inputs)
            return
        if op_of(node) in _HARMLESS and may_fail(b, node):
            inputs[1] = b.Where(self.taken, inputs[1], _HARMLESS[node.op_type])
        self.node_with(node, inputs)
