"""A convolution of an image's three channels, which tensor cores pad to eight, and so mostly multiply zeros."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.windows import Window, sliding_windows
from trtc.ir.dtypes import F16, Array
from trtc.ir.nodes import attribute, constant_of, operand
from trtc.rewrite.patterns import simplify
from trtc.rewrite.program import Edit

_MAX_CHANNELS = 4
_SMALLEST_PATCH, _SMALLEST_STEM = 4, 5  # kernel sides


@simplify("Conv")
def patches_as_matmul(b: Edit, node: ir.Node) -> ir.Value | None:
    """Windows that tile the image, as a vision transformer's patches do, are the rows of a MatMul."""
    weights, windows = _of_an_image(b, node)
    if weights is None or any((each.stride, each.before, each.after) != (each.reach, 0, 0) for each in windows):
        return None
    (batch, channels, *sides), (outputs, _, high, wide) = b.shape(node.inputs[0]), weights.shape
    rows, columns = (each.output for each in windows)
    if min(high, wide) < _SMALLEST_PATCH or sides != [rows * high, columns * wide]:
        return None
    cut = b.Transpose(b.reshape(node.inputs[0], [batch, channels, rows, high, columns, wide]), perm=[0, 2, 4, 1, 3, 5])  # type: ignore[arg-type]
    result = b.MatMul(b.reshape(cut, [batch, rows * columns, weights[0].size]), weights.reshape(outputs, -1).T.copy())
    result = result if (bias := operand(node, 2)) is None else b.Add(result, bias)
    return b.reshape(b.Transpose(result, perm=[0, 2, 1]), [batch, outputs, rows, columns])


@simplify("Conv")
def space_to_depth_stem(b: Edit, node: ir.Node) -> ir.Value | None:
    """With each 2x2 block of pixels as channels, a stride of 2 becomes 1, and the kernel has a quarter of the taps."""
    weights, windows = _of_an_image(b, node)
    if weights is None or b.fact(node.inputs[0]).dtype != F16 or min(weights.shape[2:]) < _SMALLEST_STEM:
        return None
    sides, amounts = b.shape(node.inputs[0])[2:], [each.before for each in windows]
    if any(each.stride != 2 for each in windows) or not all(dims.equal(side % 2, 0) for side in sides):
        return None
    # Zero taps make the kernel start and end on a block's edge.
    even = np.pad(weights, [(0, 0), (0, 0), *((n % 2, (n + k) % 2) for n, k in zip(amounts, weights.shape[2:]))])  # type: ignore[arg-type]
    outputs, channels, high, wide = even.shape
    blocks = even.reshape(outputs, channels, high // 2, 2, wide // 2, 2).transpose(0, 3, 5, 1, 2, 4)
    before = [(amount + 1) // 2 for amount in amounts]
    after = [w.output + taps // 2 - 1 - side // 2 - n for w, taps, side, n in zip(windows, (high, wide), sides, before)]
    if not all(isinstance(amount, int) and amount >= 0 for amount in after):
        return None
    kernel = blocks.reshape(outputs, 4 * channels, high // 2, wide // 2)
    return b.Conv(b.SpaceToDepth(node.inputs[0], blocksize=2), kernel, operand(node, 2), pads=[*before, *after])


def _of_an_image(b: Edit, node: ir.Node) -> tuple[Array | None, list[Window]]:
    """The weights and windows of a plain 2-D convolution of few channels."""
    weights = constant_of(node.inputs[1])
    if weights is None or weights.ndim != 4 or weights.shape[1] > _MAX_CHANNELS or attribute(node, "group") != 1:
        return None, []
    windows = list(sliding_windows(node, b.shape(node.inputs[0])[2:], weights.shape[2:]))
    is_plain = all(each.dilation == 1 and isinstance(each.before, int) for each in windows)
    return (weights, windows) if is_plain else (None, [])
