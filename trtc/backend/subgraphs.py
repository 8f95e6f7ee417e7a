"""Spelling emitted branches and loop bodies so that TensorRT's older ONNX parsers read them correctly.

Those parsers find the edges of a branch by matching the beginnings of layer and tensor names, and 8.5 takes a branch's
results in the order of the layers that compute them. 8.5 also gives a Loop's iteration number rank 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import subgraphs, walk


def spell_for_old_parsers(graph: ir.Graph) -> None:
    # With its terminator, no such name is the beginning of another.
    names = (f"trtc.edge{index}." for index in itertools.count())
    for node in list(walk(graph)):
        if node.op_type == "If":
            for branch in subgraphs(node):
                _mark_edges(branch, names)
        elif node.op_type == "Loop":
            _scalar_iteration(subgraphs(node)[0], names)


def _mark_edges(branch: ir.Graph, names: Iterator[str]) -> None:
    """Every tensor enters and leaves through an Identity of its own, and no node's name begins another's."""
    entries: dict[ir.Value, ir.Value] = {}
    for node in list(branch):
        node.name = f"{next(names)}{node.name}"
        for index, value in enumerate(node.inputs):
            if value is not None and value.const_value is None and value.graph is not branch:
                if value not in entries:
                    entry = _node("Identity", [value], names)
                    branch.insert_before(node, entry)
                    entries[value] = entry.outputs[0]
                node.replace_input_with(index, entries[value])
    for index, value in enumerate(list(branch.outputs)):
        branch.append(exit_ := _node("Identity", [value], names))
        exit_.outputs[0].type, exit_.outputs[0].shape = value.type, value.shape
        branch.outputs[index] = exit_.outputs[0]


def _scalar_iteration(body: ir.Graph, names: Iterator[str]) -> None:
    iteration = body.inputs[0]
    if not (readers := iteration.uses()):
        return
    length, first = (_node("Constant", [], names, value=ir.tensor(np.array(each, np.int64))) for each in ([1], 0))
    vector = _node("Reshape", [iteration, *length.outputs], names)
    scalar = _node("Gather", [*vector.outputs, *first.outputs], names)
    body.insert_before(body[0], [length, first, vector, scalar])
    for reader, index in readers:
        reader.replace_input_with(index, scalar.outputs[0])


def _node(op: str, inputs: Sequence[ir.Value], names: Iterator[str], **attributes: Any) -> ir.Node:
    name = next(names)
    return ir.node(op, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
