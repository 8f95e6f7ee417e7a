"""Keras exports a bidirectional RNN as two forward ones, and each is a loop in the engine. One loop can do both."""

from __future__ import annotations

from collections.abc import Hashable

import attrs
import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import attribute, attributes, operand, producer, use_count
from trtc.lowering.tensor_ops import mirrored
from trtc.pass_manager.manager import Pass
from trtc.rewrite.program import Edit, Program

_WEIGHTS, _LENGTHS, _STATES = (1, 2, 3, 7), 4, (5, 6)  # operands
_EACH_DIRECTION = ("activations", "activation_alpha", "activation_beta")


@attrs.frozen
class MergeDirections(Pass):
    group = "bidirectional"

    def run(self, program: Program) -> None:
        earlier: dict[tuple[Hashable, bool], ir.Node] = {}
        for node in program.nodes("RNN", "GRU", "LSTM"):
            if attribute(node, "direction") != "forward" or attribute(node, "layout") or operand(node, _LENGTHS):
                continue
            x = _unreversed(program, node.inputs[0])
            given = tuple(operand(node, index) is None for index in range(8))
            key = node.graph, node.op_type, x or node.inputs[0], given, str(sorted(attributes(node).items()))
            if (other := earlier.pop((key, x is None), None)) is None:
                earlier[key, x is not None] = node
                continue
            with program.edit(other, "merge_directions") as edit:
                _merge(edit, *((other, node) if x else (node, other)))
                edit.require_legal()


def _unreversed(program: Program, value: ir.Value | None) -> ir.Value | None:
    """The tensor of which `value` is every step, last to first."""
    if (node := producer(value, "Slice")) is None or len(node.inputs) < 5 or value is None:
        return None
    x, _, _, axes, steps = (None if each is None else program.fact(each) for each in node.inputs)
    is_whole = x is not None and x.shape is not None and x.shape == program.fact(value).shape
    return (
        node.inputs[0] if is_whole and axes and steps and axes.ints in ((0,), (-3,)) and steps.ints == (-1,) else None
    )


def _merge(b: Edit, forward: ir.Node, backward: ir.Node) -> None:
    operands: list[ir.Value | None] = [forward.inputs[0], *[None] * 7]
    for index in (*_WEIGHTS, *_STATES):
        pair = operand(forward, index), operand(backward, index)
        if pair[0] is None:
            continue
        if pair[0] is pair[1] and pair[0].const_value is None:
            operands[index] = b.Concat(*pair, axis=0)
        else:  # declines a computed operand, which might not exist yet where the first of the two stands
            operands[index] = b.constant(np.concatenate([b.array(each) for each in pair]))
    doubled = {name: list(each) * 2 for name, each in attributes(forward).items() if name in _EACH_DIRECTION}
    count = max(len(forward.outputs), len(backward.outputs))
    both = b.ops(forward.op_type, count, operands, attributes(forward) | doubled | {"direction": "bidirectional"})
    for direction, node in enumerate((forward, backward)):
        for index, (old, new) in enumerate(zip(node.outputs, both)):
            if use_count(old):
                half = b.Slice(new, [direction], [direction + 1], [0 if index else 1])
                b.replace(old, mirrored(b, half, 0) if direction and not index else half)
