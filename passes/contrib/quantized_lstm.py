"""onnxruntime's DynamicQuantizeLSTM, which quantizes the inputs once, and the hidden state on every step."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import I64
from trtc.lowering.rnn_cell import DEFAULT_ACTIVATIONS, DIRECTIONS, Cell, activation, stack_directions
from trtc.lowering.tensor_ops import positions
from trtc.passes.contrib.operands import MICROSOFT, arguments, ms, settings
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize(*ms("DynamicQuantizeLSTM"))
def ms_quantized_lstm(b: Edit, node: ir.Node) -> Results:
    """Decompose the layer into a Loop for each direction. A batch shares one scale, as it does on one thread."""
    given = settings(node, direction="forward", hidden_size=0, input_forget=0, clip=None)
    x, w, r, bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = arguments(node, 12, 3)
    if peepholes is not None or None in (w_scale, w_zero, r_scale, r_zero) or given["direction"] not in DIRECTIONS:
        raise Decline("it has peepholes, or lacks a scale, a zero point or a direction")
    (steps, batch, _), hidden = b.shape(x), given["hidden_size"]
    ends = b.Expand(b.constant(steps, I64), [batch]) if lengths is None else b.cast(lengths, I64)
    if lengths is not None:  # steps that no sequence reaches have no part in the scale
        x = b.Where(b.Less(positions(b, steps, 0, 3), b.ReduceMax(ends)), x, 0)
    zeros, functions = b.Expand(b.constant(0.0), [batch, hidden]), [*map(activation, DEFAULT_ACTIVATIONS["LSTM"])]
    passes = []
    for index, reverses in enumerate(DIRECTIONS[given["direction"]]):
        gates = _matmul(b, x, [b.constant(b.array(each)[index]) for each in (w, w_scale, w_zero)])
        if bias is not None:
            gates = b.Add(gates, b.ReduceSum(b.Reshape(b.Gather(bias, index), [2, -1]), [0]))
        cell = _Cell(node, functions, [b.constant(b.array(each)[index]) for each in (r, r_scale, r_zero)])
        states = [zeros if each is None else b.reshape(b.Gather(each, index), [batch, hidden]) for each in (h, c)]
        gates = b.ReverseSequence(gates, ends) if reverses else gates
        outputs, *last = cell.loop(b, gates, b.constant(steps, I64), states, b.Unsqueeze(ends, [1]), reverses=False)
        passes.append([b.ReverseSequence(outputs, ends) if reverses else outputs, *last])
    return stack_directions(b, passes)


def _matmul(b: Builder, x: ir.Value, weights: Sequence[ir.Value]) -> ir.Value:
    return b.op(f"{MICROSOFT}.DynamicQuantizeMatMul", x, *weights)


@attrs.frozen
class _Cell(Cell):
    weights: Sequence[ir.Value]  # the recurrent ones, with their scale and zero point
    recalls_output = True  # a sequence that has ended has no part in the shared scale

    def split(self, b: Builder, value: ir.Value, *gates: int) -> Sequence[ir.Value]:
        hidden = b.shape(self.weights[0])[0]
        return b.ops("Split", len(gates), [value, [count * hidden for count in gates]], {"axis": 1})

    def recall(self, b: Builder, h: ir.Value, gates: range) -> ir.Value:
        return _matmul(b, h, self.weights)

    def peepholes(self, b: Builder) -> Sequence[ir.Value]:
        return []
