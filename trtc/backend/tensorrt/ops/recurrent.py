"""RNN, GRU and LSTM, as a Scan.

The input is projected for all steps at once, before the loop. Both directions share one loop: in it, every tensor is
[direction, batch, features].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.backend.tensorrt.ops.positions import positions
from trtc.ir.nodes import attribute, operand
from trtc.rewrite.builder import Builder, Decline

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@attrs.frozen
class _Cell:
    """What every step shares."""

    node: ir.Node
    activations: Sequence[str]
    weights: Sequence[ir.Value]  # recurrent, [direction, hidden, gates * hidden]; a GRU's last gate has its own
    extra: Sequence[ir.Value]  # an LSTM's peepholes, or the bias that a GRU's reset gate scales

    def gate(self, b: Builder, which: int, total: ir.Value) -> ir.Value:
        limit = attribute(self.node, "clip")
        return b.op(self.activations[which], total if limit is None else b.Clip(total, -limit, limit))


def _rnn_step(b: Builder, cell: _Cell, x: ir.Value, h: ir.Value) -> list[ir.Value]:
    return [cell.gate(b, 0, b.Add(x, b.MatMul(h, cell.weights[0])))]


def _gru_step(b: Builder, cell: _Cell, x: ir.Value, h: ir.Value) -> list[ir.Value]:
    x_gates, x_candidate = _split(b, x, 2, 1)
    update, reset = _split(b, cell.gate(b, 0, b.Add(x_gates, b.MatMul(h, cell.weights[0]))), 1, 1)
    if attribute(cell.node, "linear_before_reset"):
        recalled = b.Mul(reset, b.Sum(b.MatMul(h, cell.weights[1]), *cell.extra))
    else:
        recalled = b.Sum(b.MatMul(b.Mul(reset, h), cell.weights[1]), *cell.extra)
    candidate = cell.gate(b, 1, b.Add(x_candidate, recalled))
    return [b.Add(b.Mul(b.Sub(1, update), candidate), b.Mul(update, h))]


def _lstm_step(b: Builder, cell: _Cell, x: ir.Value, h: ir.Value, c: ir.Value) -> list[ir.Value]:
    totals = _split(b, b.Add(x, b.MatMul(h, cell.weights[0])), 1, 1, 1, 1)  # input, output, forget, candidate

    def gate(index: int, state: ir.Value) -> ir.Value:
        return cell.gate(b, 0, b.Add(totals[index], b.Mul(cell.extra[index], state)) if cell.extra else totals[index])

    c = b.Add(b.Mul(gate(2, c), c), b.Mul(gate(0, c), cell.gate(b, 1, totals[3])))
    return [b.Mul(gate(1, c), b.op(cell.activations[2], c)), c]


_STEPS: dict[str, Callable[..., list[ir.Value]]] = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


@converts(*_STEPS)
def recurrent(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    x, lengths = node.inputs[0], operand(node, 4)
    (steps, batch, _), (count, _, hidden), dtype = b.shape(x), b.shape(node.inputs[2]), b.fact(x).dtype
    backwards = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[attribute(node, "direction")]
    cell, projections = _prepare(b, node, len(backwards))
    given = [operand(node, index) for index in ((5, 6) if node.op_type == "LSTM" else (5,))]
    initial = [value or b.Expand(b.constant(0, dtype), [count, batch, hidden]) for value in given]
    # Outside its sequence a state stands still. Going backwards, it therefore starts at the sequence's own end.
    masks = [] if lengths is None else [b.Less(positions(b, steps, 2), b.Unsqueeze(lengths, [1]))] * len(backwards)

    def step(inner: Builder, *values: ir.Value) -> list[ir.Value]:
        def joined(parts: Sequence[ir.Value]) -> ir.Value:
            return inner.Concat(*(inner.Unsqueeze(part, [0]) for part in parts), axis=0)

        old, slices = values[: len(initial)], values[len(initial) :]
        new = _STEPS[node.op_type](inner, cell, joined(slices[: len(backwards)]), *old)
        output = new[0]
        if masks:
            inside = joined(slices[len(backwards) :])
            new, output = [inner.Where(inside, *pair) for pair in zip(new, old)], inner.Where(inside, output, 0)
        return [*new, *_split(inner, output, *[1] * len(backwards), axis=0)]

    scanned = [*projections, *masks]
    facts = [Fact(dtype, b.shape(value)) for value in initial]
    facts += [Fact(b.fact(value).dtype, b.shape(value)[1:]) for value in scanned]

    def body(inner: Builder, *values: ir.Value) -> list[ir.Value]:
        for value, fact in zip(values, facts):
            b.program.analysis.set_fact(value, fact)
        return step(inner, *values)

    scan = {
        "body": b.subgraph([ir.TensorType(fact.dtype) for fact in facts], body),
        "num_scan_inputs": len(scanned),
        "scan_input_directions": backwards * (2 if masks else 1),
        "scan_output_directions": backwards,
    }
    results = b.ops("Scan", len(initial) + len(backwards), [*initial, *scanned], scan)
    last = results[: len(initial)]
    if lengths is not None and any(given):  # onnxruntime gives zeros for an empty sequence
        last = [b.Where(b.Greater(b.Unsqueeze(lengths, [1]), 0), state, 0) for state in last]
    return [b.Concat(*results[len(initial) :], axis=1), *last]


def _prepare(b: Builder, node: ir.Node, count: int) -> tuple[_Cell, list[ir.Value]]:
    """The cell, and each direction's projection of the input, [step, batch, gates * hidden]."""
    x, w, r, bias, peepholes = (operand(node, index) for index in (0, 1, 2, 3, 7))
    weights: Sequence[ir.Value] = [b.Transpose(r, perm=[0, 2, 1])]
    extra = [] if peepholes is None else _split(b, b.Unsqueeze(peepholes, [1]), 1, 1, 1)
    if node.op_type == "GRU":
        weights = _split(b, weights[0], 2, 1)
    if bias is not None:
        of_input, of_state = _split(b, bias, 1, 1)
        if node.op_type == "GRU":
            of_gates, of_candidate = _split(b, of_state, 2, 1)
            of_state, extra = b.Concat(of_gates, b.Mul(of_candidate, 0), axis=1), [b.Unsqueeze(of_candidate, [1])]
        bias = b.Add(of_input, of_state)
    projections = [b.MatMul(x, b.Transpose(b.Gather(w, index), perm=[1, 0])) for index in range(count)]
    if bias is not None:
        projections = [b.Add(each, b.Gather(bias, index)) for index, each in enumerate(projections)]
    return _Cell(node, _activations(node, count), weights, extra), projections


def _split(b: Builder, value: ir.Value, *shares: int, axis: int = -1) -> Sequence[ir.Value]:
    unit = b.shape(value)[axis] // sum(shares)
    return b.ops("Split", len(shares), [value, [unit * n for n in shares]], {"axis": axis}) if shares[1:] else [value]


def _activations(node: ir.Node, count: int) -> list[str]:
    """Operators, which take their default parameters: a layer that gives any is illegal."""
    default = _DEFAULT_ACTIVATIONS[node.op_type]
    names = list(attribute(node, "activations", default * count))
    if count == 2 and names[: len(default)] != names[len(default) :]:
        raise Decline("both directions must have the same activations")
    return names
