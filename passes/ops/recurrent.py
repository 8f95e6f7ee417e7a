"""The variants of RNN, GRU and LSTM that TensorRT refuses or misreads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Dim
from trtc.ir.dtypes import BF16, F16, F32, I64
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.rnn_cell import DEFAULT_ACTIVATIONS, DIRECTIONS, Activation, Cell, activation
from trtc.lowering.subgraphs import make_loop, stack
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_W, _R, _B, _LENGTHS, _H, _C, _P = range(1, 8)  # the operands after X
_PLAIN = ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus")
# onnxruntime's defaults for alpha and, where there is one, beta.
_PARAMETERS = {
    "Affine": (0.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (0.0, 0.0),
    "ThresholdedRelu": (0.0,),
}


@legalize("RNN", "GRU", "LSTM")
def time_major(b: Edit, node: ir.Node) -> Results:
    """Transpose a batch-major layer's operands and results."""
    if not attribute(node, "layout"):
        return None
    inputs = [
        b.Transpose(value, perm=[1, 0, 2]) if value and index in (0, _H, _C) else value
        for index, value in enumerate(node.inputs)
    ]
    outputs, *states = b.copy(node, inputs, layout=0)
    return [b.Transpose(outputs, perm=[2, 0, 1, 3]), *(b.Transpose(state, perm=[1, 0, 2]) for state in states)]


@legalize("RNN", "GRU", "LSTM")
def explicit_hidden_size(b: Edit, node: ir.Node) -> Results:
    """The recurrent weights tell the hidden size."""
    return None if "hidden_size" in node.attributes else b.copy(node, hidden_size=_hidden_size(b, node))


@legalize("RNN", "GRU", "LSTM")
def recurrence_in_float32(b: Edit, node: ir.Node) -> Results:
    """Compute a narrow layer in float32, as onnxruntime does."""
    if (dtype := b.fact(node.inputs[0]).dtype) not in (F16, BF16):
        return None
    inputs = [b.cast(value, F32) if value and index != _LENGTHS else value for index, value in enumerate(node.inputs)]
    results = b.copy(node, inputs)
    b.full_precision(results[0])
    return [b.cast(each, dtype) for each in results]


@legalize("LSTM")
def coupled_gates(b: Edit, node: ir.Node) -> Results:
    """As 1 - sigmoid(z) is sigmoid(-z), a coupled forget gate has the input gate's weights, negated."""
    if not attribute(node, "input_forget") or set(attribute(node, "activations", ())[::3]) - {"Sigmoid"}:
        return None
    inputs, hidden = list(node.inputs), _hidden_size(b, node)
    for index, count in ((_W, 4), (_R, 4), (_B, 8), (_P, 3)):
        if weights := operand(node, index):
            gates = _gates(b, weights, count, hidden, axis=1)  # in the order input, output, forget, cell
            gates[2::4] = [b.Neg(gate) for gate in gates[0::4]]
            inputs[index] = b.Concat(*gates, axis=1)
    return b.copy(node, inputs, input_forget=0)


@legalize("RNN", "GRU", "LSTM")
def no_empty_sequences(b: Edit, node: ir.Node) -> Results:
    """Run an empty sequence for one step, and clear its results."""
    if (lengths := operand(node, _LENGTHS)) is None or attribute(node, "layout"):
        return None
    inputs = list(node.inputs)
    inputs[_LENGTHS] = b.Max(lengths, 1)
    results = b.copy(node, inputs)
    b.require_legal()
    has_steps = b.Greater(b.Unsqueeze(lengths, [1]), 0)
    return [b.Where(has_steps, each, 0) for each in results]


@legalize("RNN", "GRU", "LSTM")
def recurrence_as_loop(b: Edit, node: ir.Node) -> Results:
    """Spell out the cell in a Loop for each direction."""
    backwards = DIRECTIONS.get(attribute(node, "direction"))
    if backwards is None or attribute(node, "layout"):
        return None
    activations = _activations(node, len(backwards))
    passes = []
    for index, reverses in enumerate(backwards):
        own = {i: b.Gather(value, index) for i in (_W, _R, _B, _H, _C, _P) if (value := operand(node, i))}
        functions = [next(activations) for _ in DEFAULT_ACTIVATIONS[node.op_type]]
        passes.append(_one_direction(b, _Cell(node, functions, _hidden_size(b, node), own), reverses))
    outputs, *states = zip(*passes)
    return [stack(b, outputs, axis=1), *(stack(b, state) for state in states)]


@attrs.frozen
class _Cell(Cell):
    """One direction of a layer. `own` has that direction's part of each operand."""

    hidden: int
    own: dict[int, ir.Value]

    def project(self, b: Builder, x: ir.Value) -> ir.Value:
        """The input's part in every gate, for all steps at once."""
        return self._affine(b, x, _W, 0, b.shape(self.own[_W])[0])

    def split(self, b: Builder, value: ir.Value, *gates: int) -> list[ir.Value]:
        edges = itertools.accumulate((count * self.hidden for count in gates), initial=0)
        return [b.Slice(value, [start], [end], [1]) for start, end in itertools.pairwise(edges)]

    def recall(self, b: Builder, h: ir.Value, gates: range) -> ir.Value:
        return self._affine(b, h, _R, gates.start * self.hidden, gates.stop * self.hidden)

    def peepholes(self, b: Builder) -> list[ir.Value]:
        return _gates(b, self.own[_P], 3, self.hidden, axis=0) if _P in self.own else []

    def _affine(self, b: Builder, x: ir.Value, which: int, start: Dim, end: Dim) -> ir.Value:
        """`x` through rows `start` to `end` of the input or recurrent weights, with their bias."""
        product = b.MatMul(x, b.Transpose(b.Slice(self.own[which], [start], [end], [0]), perm=[1, 0]))
        if _B not in self.own:
            return product
        offset = b.shape(self.own[_W])[0] * (which == _R)
        return b.Add(product, b.Slice(self.own[_B], [offset + start], [offset + end], [0]))


def _one_direction(b: Builder, cell: _Cell, reverses: bool) -> list[ir.Value]:
    """Every hidden state, then the last states."""
    x, lengths = operands(cell.node)[0], operand(cell.node, _LENGTHS)
    steps, batch, _ = b.shape(x)
    count, projected = b.constant(steps, I64), cell.project(b, x)
    zeros = b.Expand(b.constant(0, b.fact(x).dtype), [batch, cell.hidden])
    slots = (_H, _C) if cell.node.op_type == "LSTM" else (_H,)
    initial = [b.reshape(cell.own.get(slot, zeros), [batch, cell.hidden]) for slot in slots]
    ends = lengths and b.reshape(b.cast(lengths, I64), [batch, 1])

    def step(inner: Builder, iteration: ir.Value, states: list[ir.Value]) -> list[ir.Value]:
        time = inner.Sub(inner.Sub(count, 1), iteration) if reverses else iteration
        following = cell.step(inner, inner.Gather(projected, time), states)
        if ends is None:
            return [inner.constant(True), *following, following[0]]
        running = inner.Less(time, ends)
        kept = [inner.Where(running, new, old) for new, old in zip(following, states)]
        return [inner.constant(True), *kept, inner.Where(running, following[0], 0)]

    *last, outputs = make_loop(b, count, None, initial, step)
    if ends is not None:
        last = [b.Where(b.Greater(ends, 0), state, 0) for state in last]
    return [b.Gather(outputs, b.Range(steps - 1, -1, -1)) if reverses else outputs, *last]


def _hidden_size(b: Builder, node: ir.Node) -> int:
    if not isinstance(size := attribute(node, "hidden_size") or b.shape(node.inputs[_R])[2], int):
        raise Decline("its hidden size is not a constant")
    return size


def _gates(b: Builder, value: ir.Value, count: int, hidden: int, axis: int) -> list[ir.Value]:
    return [b.Slice(value, [index * hidden], [(index + 1) * hidden], [axis]) for index in range(count)]


def _activations(node: ir.Node, directions: int) -> Iterator[Activation]:
    """Each activation takes the next alpha and beta if it has a use for them."""
    spelled = {name.lower(): name for name in (*_PLAIN, *_PARAMETERS)}
    supplies = [iter(attribute(node, f"activation_{each}", ())) for each in ("alpha", "beta")]
    names = attribute(node, "activations") or DEFAULT_ACTIVATIONS[node.op_type] * directions
    if len(names) < len(DEFAULT_ACTIVATIONS[node.op_type]) * directions:
        raise Decline("it has too few activations")
    for given in names:
        if (name := spelled.get(given.lower())) is None:
            raise Decline(f'ONNX has no activation "{given}"')
        defaults = _PARAMETERS.get(name, ())
        drawn = [next(supply, default) for supply, default in zip(supplies, defaults)]
        yield activation(name, *drawn)
