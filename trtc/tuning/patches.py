"""A vision transformer's patch embedding, whose large kernel and few channels suit no convolution tactic."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.windows import sliding_windows
from trtc.ir.nodes import attribute, constant_of, operand, operands
from trtc.rewrite.patterns import simplify
from trtc.rewrite.program import Edit

_MAX_CHANNELS = 12  # an image's, in the three parts of a split-precision layer
_SMALLEST_PATCH = 4


@simplify("Conv", example="(x: f32[n, 3, 8, 8], w: const f32[2, 3, 4, 4]) => Conv(x, w, strides=[4, 4])")
def patches_as_matmul(b: Edit, node: ir.Node) -> ir.Value | None:
    """Windows that tile the image are the rows of a MatMul."""
    image, weights = operands(node)[0], constant_of(node.inputs[1])
    if weights is None or weights.ndim != 4 or weights.shape[1] > _MAX_CHANNELS or attribute(node, "group") != 1:
        return None
    (batch, channels, *sides), (outputs, _, high, wide) = b.shape(image), weights.shape
    windows = list(sliding_windows(node, sides, (high, wide)))
    if any((each.stride, each.dilation, each.before, each.after) != (each.reach, 1, 0, 0) for each in windows):
        return None
    rows, columns = (each.output for each in windows)
    if min(high, wide) < _SMALLEST_PATCH or sides != [rows * high, columns * wide]:
        return None
    cut = b.Transpose(b.reshape(image, [batch, channels, rows, high, columns, wide]), perm=[0, 2, 4, 1, 3, 5])
    result = b.MatMul(b.reshape(cut, [batch, rows * columns, weights[0].size]), weights.reshape(outputs, -1).T.copy())
    result = result if (bias := operand(node, 2)) is None else b.Add(result, bias)
    return b.reshape(b.Transpose(result, perm=[0, 2, 1]), [batch, outputs, rows, columns])
