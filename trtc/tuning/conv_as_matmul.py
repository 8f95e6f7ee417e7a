"""Convolutions of short signals as MatMuls, in float32 on TensorRT 8.5, which fuses nothing across a convolution."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.windows import Window, sliding_windows
from trtc.analysis.work import Work
from trtc.ir.dtypes import F32
from trtc.ir.nodes import attribute, constant_of, operands
from trtc.lowering.indices import positions, split
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.support.arrays import Array
from trtc.tuning.split_k import SHORTEST_SUM, count_pieces, in_pieces

_MAX_POSITIONS = 1024  # in the whole batch, at the usual shapes
_MAX_TAPS, _MAX_DEPTHWISE_TAPS = 7, 3


def conv_as_matmul(program: Program, work: Work, processors: int) -> None:
    """`processors` is the number of the GPU's multiprocessors."""
    short = {node: weights for node in program.graph if (weights := _weights_if_short(program, work, node)) is not None}
    # Kernels of one tap and depthwise ones gain only by joining the others.
    if not any(min(weights.shape[1:]) > 1 for weights in short.values()):
        return
    for node, weights in short.items():
        with program.edit(node, "conv_as_matmul") as edit:
            edit.replace_node(node, _convolved(edit, node, weights, work, processors))


def _weights_if_short(program: Program, work: Work, node: ir.Node) -> Array | None:
    """As [outputs, inputs, taps]. An image of one row is a signal too."""
    if node.op_type != "Conv" or (weights := constant_of(node.inputs[1])) is None:
        return None
    x, result = (program.fact(value) for value in (operands(node)[0], node.outputs[0]))
    if result.dtype != F32 or x.shape is None or result.shape is None or set(attribute(node, "strides", [1])) != {1}:
        return None
    batch, _, *heights, length = result.shape
    if length == 1 or any(size != 1 for size in (*heights, *x.shape[2:-1], *weights.shape[2:-1])):
        return None
    weights = weights.reshape(*weights.shape[:2], -1)
    (outputs, inputs, taps), groups = weights.shape, attribute(node, "group")
    is_dense = groups == 1 and taps <= _MAX_TAPS and (inputs * taps >= SHORTEST_SUM or inputs * taps == 1)
    is_depthwise = groups == outputs and inputs == 1 and taps <= _MAX_DEPTHWISE_TAPS
    return weights if (is_dense or is_depthwise) and 0 < work.number(batch * length) <= _MAX_POSITIONS else None


def _convolved(b: Builder, node: ir.Node, weights: Array, work: Work, processors: int) -> ir.Value:
    (x, kernel, *bias), (outputs, inputs, taps) = operands(node), weights.shape
    *rows, window = sliding_windows(node, b.shape(x)[2:], b.shape(kernel)[2:])
    heights = list(range(2, 2 + len(rows)))
    x = b.Squeeze(x, heights) if heights else x
    if inputs == 1:
        terms = [b.Mul(_under_tap(b, x, window, tap), weights[:, :, tap]) for tap in range(taps)]
    else:
        by_tap = weights.transpose(1, 2, 0).reshape(inputs, taps * outputs)
        batch, _, length = b.shape(x)
        pieces = count_pieces(work.number(batch * length), by_tap, processors)
        projected = b.Transpose(in_pieces(b, b.Transpose(x, perm=[0, 2, 1]), by_tap, pieces), perm=[0, 2, 1])
        terms = [_under_tap(b, part, window, tap) for tap, part in enumerate(split(b, projected, *[1] * taps, axis=1))]
    total = b.Sum(*terms, *(b.Unsqueeze(each, [1]) for each in bias))
    return b.Unsqueeze(total, heights) if heights else total


def _under_tap(b: Builder, x: ir.Value, window: Window, tap: int) -> ir.Value:
    """What that tap of the kernel reads at each position. A Pad would do, but Myelin does not fuse one."""
    length, shift = b.shape(x)[2], tap * window.dilation - window.before
    if shift == 0 and window.output == length:
        return x
    wanted = b.Add(positions(b, window.output), shift)
    inside = b.Max(b.Min(wanted, length - 1), 0)
    return b.Where(b.Equal(wanted, inside), b.Gather(x, inside, axis=2), 0)
