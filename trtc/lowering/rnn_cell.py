"""An RNN, GRU or LSTM decomposed into steps, however its weights are laid out."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import attrs
import onnx_ir as ir

from trtc.ir.nodes import attribute
from trtc.lowering.subgraphs import make_loop, stack
from trtc.rewrite.builder import Builder

Activation: TypeAlias = Callable[[Builder, ir.Value], ir.Value]

DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # whether each pass reverses


@attrs.frozen
class Cell(abc.ABC):
    """The gates of a value lie side by side along its last axis, in ONNX's order."""

    node: ir.Node
    activations: Sequence[Activation]
    recalls_output: ClassVar[bool] = False  # past its end a sequence feeds back zeros, and not its last state

    @abc.abstractmethod
    def split(self, b: Builder, value: ir.Value, *gates: int) -> Sequence[ir.Value]:
        """Parts of that many gates each."""

    @abc.abstractmethod
    def recall(self, b: Builder, h: ir.Value, gates: range) -> ir.Value:
        """The hidden state's share in those gates."""

    @abc.abstractmethod
    def peepholes(self, b: Builder) -> Sequence[ir.Value]:
        """Those of the input, output and forget gates, or none."""

    def loop(
        self,
        b: Builder,
        x: ir.Value,
        count: ir.Value,
        initial: Sequence[ir.Value],
        ends: ir.Value | None,
        reverses: bool,
    ) -> list[ir.Value]:
        """The output of each of `count` steps, then the last states. `ends` has the sequence lengths, [batch, 1]."""
        extra = int(self.recalls_output)

        def step(inner: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            time, old = inner.Sub(inner.Sub(count, 1), iteration) if reverses else iteration, carried[extra:]
            new = self.step(inner, inner.Gather(x, time), [carried[0], *old[1:]])
            *kept, output = masked(inner, ends and inner.Less(time, ends), new, old)
            return [inner.constant(True), *[output][:extra], *kept, output]

        *last, outputs = make_loop(b, count, None, [*initial[:extra], *initial], step)[extra:]
        return [outputs, *(last if ends is None else (zero_if_empty(b, each, ends) for each in last))]

    def step(self, b: Builder, x: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        """The next states. `x` is the input's share in every gate."""
        if self.node.op_type == "RNN":
            return [self._activate(b, 0, b.Add(x, self.recall(b, states[0], range(1))))]
        return self._gru(b, x, *states) if self.node.op_type == "GRU" else self._lstm(b, x, *states)

    def _gru(self, b: Builder, x: ir.Value, h: ir.Value) -> list[ir.Value]:
        x_gates, x_candidate = self.split(b, x, 2, 1)
        update, reset = self.split(b, self._activate(b, 0, b.Add(x_gates, self.recall(b, h, range(2)))), 1, 1)
        if attribute(self.node, "linear_before_reset"):
            recalled = b.Mul(reset, self.recall(b, h, range(2, 3)))
        else:
            recalled = self.recall(b, b.Mul(reset, h), range(2, 3))
        candidate = self._activate(b, 1, b.Add(x_candidate, recalled))
        return [b.Add(b.Mul(b.Sub(1, update), candidate), b.Mul(update, h))]

    def _lstm(self, b: Builder, x: ir.Value, h: ir.Value, c: ir.Value) -> list[ir.Value]:
        sums = self.split(b, b.Add(x, self.recall(b, h, range(4))), 1, 1, 1, 1)  # input, output, forget, candidate
        peepholes = self.peepholes(b)

        def gate(index: int, cell: ir.Value) -> ir.Value:
            return self._activate(b, 0, b.Add(sums[index], b.Mul(peepholes[index], cell)) if peepholes else sums[index])

        admit = gate(0, c)
        keep = b.Sub(1, admit) if attribute(self.node, "input_forget") else gate(2, c)
        cell = b.Add(b.Mul(keep, c), b.Mul(admit, self._activate(b, 1, sums[3])))
        return [b.Mul(gate(1, cell), self.activations[2](b, cell)), cell]

    def _activate(self, b: Builder, which: int, x: ir.Value) -> ir.Value:
        clip = attribute(self.node, "clip")
        return self.activations[which](b, x if clip is None else b.Clip(x, -clip, clip))


def masked(b: Builder, running: ir.Value | None, new: Sequence[ir.Value], old: Sequence[ir.Value]) -> list[ir.Value]:
    """A step's states, then its output. Outside its sequence a state stands still, and the output is 0."""
    if running is None:
        return [*new, new[0]]
    return [*(b.Where(running, *pair) for pair in zip(new, old)), b.Where(running, new[0], 0)]


def zero_if_empty(b: Builder, result: ir.Value, ends: ir.Value) -> ir.Value:
    """onnxruntime gives zeros for an empty sequence, and not its initial state."""
    return b.Where(b.Greater(ends, 0), result, 0)


def stack_directions(b: Builder, directions: Sequence[Sequence[ir.Value]]) -> list[ir.Value]:
    """The layer's results, from the outputs and last states of each direction."""
    outputs, *states = zip(*directions)
    return [stack(b, outputs, axis=1), *(stack(b, state) for state in states)]


def activation(name: str, *parameters: float) -> Activation:
    """`parameters` are alpha and beta, as far as it takes them."""
    if name == "Affine":
        return lambda b, x: b.Add(b.Mul(x, parameters[0]), parameters[1])
    if name == "ScaledTanh":
        return lambda b, x: b.Mul(b.Tanh(b.Mul(x, parameters[1])), parameters[0])
    return lambda b, x: b.op(name, x, **dict(zip(("alpha", "beta"), parameters)))
