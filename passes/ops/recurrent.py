"""The variants of RNN, GRU and LSTM that TensorRT refuses or misreads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Dim
from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.rnn_cell import DEFAULT_ACTIVATIONS, DIRECTIONS, Activation, Cell, activation, stack_directions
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


@legalize(
    "RNN", "GRU", "LSTM", example="(x: f32[m, n, 3], w: f32[1, 2, 3], r: f32[1, 2, 2]) => RNN(x, w, r, hidden_size=2)"
)
def recurrence_as_loop(b: Edit, node: ir.Node) -> Results:
    """Decompose the layer into a Loop for each direction."""
    backwards = DIRECTIONS.get(attribute(node, "direction"))
    if backwards is None or attribute(node, "layout"):
        return None
    activations = _activations(node, len(backwards))
    passes = []
    for index, reverses in enumerate(backwards):
        own = {i: b.Gather(value, index) for i in (_W, _R, _B, _H, _C, _P) if (value := operand(node, i))}
        functions = [next(activations) for _ in DEFAULT_ACTIVATIONS[node.op_type]]
        passes.append(_one_direction(b, _Cell(node, functions, _hidden_size(b, node), own), reverses))
    return stack_directions(b, passes)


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
        projected = b.MatMul(x, b.Transpose(b.Slice(self.own[which], [start], [end], [0]), perm=[1, 0]))
        if _B not in self.own:
            return projected
        offset = b.shape(self.own[_W])[0] * (which == _R)
        return b.Add(projected, b.Slice(self.own[_B], [offset + start], [offset + end], [0]))


def _one_direction(b: Builder, cell: _Cell, reverses: bool) -> list[ir.Value]:
    """Every hidden state, then the last states."""
    x, lengths = operands(cell.node)[0], operand(cell.node, _LENGTHS)
    steps, batch, _ = b.shape(x)
    count, projected = b.constant(steps, I64), cell.project(b, x)
    zeros = b.Expand(b.constant(0, b.fact(x).dtype), [batch, cell.hidden])
    slots = (_H, _C) if cell.node.op_type == "LSTM" else (_H,)
    initial = [b.reshape(cell.own.get(slot, zeros), [batch, cell.hidden]) for slot in slots]
    ends = lengths and b.reshape(b.cast(lengths, I64), [batch, 1])
    outputs, *last = cell.loop(b, projected, count, initial, ends, reverses)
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
