"""RNN, GRU and LSTM, as a Scan.

The input is projected for all steps at once, before the loop. Both directions share one loop: in it, every tensor is
[direction, batch, features]. The input is reversed before the loop, where that takes one copy and not one a step.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import I32
from trtc.ir.nodes import attribute, operand
from trtc.lowering.indices import positions, split
from trtc.lowering.rnn_cell import DEFAULT_ACTIVATIONS, DIRECTIONS, Activation, Cell, activation, masked, zero_if_empty
from trtc.rewrite.builder import Builder, Decline


@attrs.frozen
class _Cell(Cell):
    """All directions at once. The biases are in the input's share, but for the one that a GRU's reset gate scales."""

    weights: Sequence[ir.Value]  # recurrent, [direction, hidden, gates * hidden]; a GRU's last gate has its own
    extra: Sequence[ir.Value]  # an LSTM's peepholes, or that bias

    def split(self, b: Builder, value: ir.Value, *gates: int) -> Sequence[ir.Value]:
        return split(b, value, *gates)

    def recall(self, b: Builder, h: ir.Value, gates: range) -> ir.Value:
        return b.Sum(b.MatMul(h, self.weights[1]), *self.extra) if gates.start else b.MatMul(h, self.weights[0])

    def peepholes(self, b: Builder) -> Sequence[ir.Value]:
        return self.extra


@converts("RNN GRU LSTM")
def recurrent(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    x, lengths = node.inputs[0], operand(node, 4)
    (steps, batch, _), (count, _, hidden), dtype = b.shape(x), b.shape(node.inputs[2]), b.fact(x).dtype
    backwards = DIRECTIONS[attribute(node, "direction")]
    cell, projections = _prepare(b, node, len(backwards))
    given = [operand(node, index) for index in ((5, 6) if node.op_type == "LSTM" else (5,))]
    initial = [value or b.Expand(b.constant(0, dtype), [count, batch, hidden]) for value in given]
    backward = b.Sub(b.constant(steps - 1, I32), positions(b, steps))

    def in_step(parts: Sequence[ir.Value]) -> ir.Value:
        """Each direction's part, with time in the order of its steps, side by side on axis 1."""
        return b.Concat(*(b.Gather(part, backward) if back else part for part, back in zip(parts, backwards)), axis=1)

    scanned = [in_step([b.Unsqueeze(each, [1]) for each in projections])]
    if lengths is not None:
        # Outside its sequence a state stands still. Going backwards, it therefore starts at the sequence's own end.
        scanned.append(b.Less(in_step([positions(b, steps, 3)] * len(backwards)), b.Unsqueeze(lengths, [1])))

    # One output saves a copy a step, but TensorRT 8.5 gets it right only where all sequences have one fixed length.
    shares = [1] * (1 if isinstance(steps, int) and lengths is None else len(backwards))

    facts = [Fact(dtype, b.shape(value)) for value in initial]
    facts += [Fact(b.fact(value).dtype, b.shape(value)[1:]) for value in scanned]

    def body(inner: Builder, *values: ir.Value) -> list[ir.Value]:
        for value, fact in zip(values, facts):
            b.program.analysis.set_fact(value, fact)
        old, (projected, *inside) = values[: len(initial)], values[len(initial) :]
        *new, output = masked(inner, inside[0] if inside else None, cell.step(inner, projected, old), old)
        return [*new, *split(inner, output, *shares, axis=0)]

    is_apart = len(shares) == len(backwards)
    scan = {
        "body": b.subgraph([ir.TensorType(fact.dtype) for fact in facts], body),
        "num_scan_inputs": len(scanned),
        "scan_output_directions": list(map(int, backwards)) if is_apart else [0],
    }
    results = b.ops("Scan", len(initial) + len(shares), [*initial, *scanned], scan)
    last, outputs = results[: len(initial)], results[len(initial) :]
    if lengths is not None and any(given):
        last = [zero_if_empty(b, state, b.Unsqueeze(lengths, [1])) for state in last]
    return [b.Concat(*outputs, axis=1) if is_apart else in_step(split(b, outputs[0], 1, 1, axis=1)), *last]


def _prepare(b: Builder, node: ir.Node, count: int) -> tuple[_Cell, list[ir.Value]]:
    """The cell, and each direction's projection of the input, [step, batch, gates * hidden]."""
    x, w, r, bias, peepholes = (operand(node, index) for index in (0, 1, 2, 3, 7))
    weights: Sequence[ir.Value] = [b.Transpose(r, perm=[0, 2, 1])]
    extra = [] if peepholes is None else split(b, b.Unsqueeze(peepholes, [1]), 1, 1, 1)
    if node.op_type == "GRU":
        weights = split(b, weights[0], 2, 1)
    if bias is not None:
        of_input, of_state = split(b, bias, 1, 1)
        if node.op_type == "GRU":
            of_gates, of_candidate = split(b, of_state, 2, 1)
            of_state, extra = b.Concat(of_gates, b.Mul(of_candidate, 0), axis=1), [b.Unsqueeze(of_candidate, [1])]
        bias = b.Add(of_input, of_state)
    projections = [b.MatMul(x, b.Transpose(b.Gather(w, index), perm=[1, 0])) for index in range(count)]
    if bias is not None:
        projections = [b.Add(each, b.Gather(bias, index)) for index, each in enumerate(projections)]
    return _Cell(node, _activations(node, count), weights, extra), projections


def _activations(node: ir.Node, count: int) -> list[Activation]:
    """They take their default parameters: a layer that gives any is illegal."""
    default = DEFAULT_ACTIVATIONS[node.op_type]
    names = list(attribute(node, "activations", default * count))
    if count == 2 and names[: len(default)] != names[len(default) :]:
        raise Decline("both directions must have the same activations")
    return [activation(name) for name in names]
