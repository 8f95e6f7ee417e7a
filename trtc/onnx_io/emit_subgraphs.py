"""Spelling emitted branches so that TensorRT's older ONNX parsers find their edges.

Those parsers tell a branch's edges by the beginnings of layer and tensor names. 8.5 also takes a branch's results in
the order of the layers that compute them, and misses one that the branch itself reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from trtc.ir.nodes import subgraphs, walk


def mark_branch_edges(graph: ir.Graph) -> None:
    """Have every tensor enter and leave a branch through an Identity of its own."""
    names = (f"trtc.edge{index};" for index in itertools.count())  # none is the beginning of another
    for branch in [each for node in walk(graph) if node.op_type == "If" for each in subgraphs(node)]:
        _mark_entries(branch, names)
        for index, value in enumerate(list(branch.outputs)):
            branch.append(copy := _identity(value, next(names)))
            branch.outputs[index] = copy.outputs[0]


def _mark_entries(branch: ir.Graph, names: Iterator[str]) -> None:
    entries: dict[ir.Value, ir.Value] = {}
    for node in list(branch):
        for index, value in enumerate(node.inputs):
            if value is not None and value.const_value is None and value.graph is not branch:
                if value not in entries:
                    branch.insert_before(node, copy := _identity(value, next(names)))
                    entries[value] = copy.outputs[0]
                node.replace_input_with(index, entries[value])


def _identity(value: ir.Value, name: str) -> ir.Node:
    return ir.Node(
        "", "Identity", [value], outputs=[ir.Value(name=name, type=value.type, shape=value.shape)], name=name
    )
