"""Convolutions that TensorRT's layers cannot do as they stand, and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.facts import all_known
from trtc.analysis.windows import Window, sliding_windows, transposed_windows
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.tensor_ops import along, gathered_or_filled, positions, rank_of, transposed, unfolded
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


def with_bias(b: Edit, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return y if bias is None else b.Add(y, along(b, bias, 1, rank_of(b, y)))


def weighted_patches(b: Edit, patches: ir.Value, weight: ir.Value, groups: int, shape: Sequence[Dim]) -> ir.Value:
    """A convolution's result in `shape`, from patches whose elements are in the order [batch, channel, tap, place]."""
    filters, *taps = b.shape(weight)
    rows = b.reshape(weight, (groups, filters // groups, dims.product(taps)))
    columns = b.reshape(patches, (shape[0], groups, dims.product(taps), dims.product(shape[2:])))
    return b.reshape(b.MatMul(rows, columns), shape)


@legalize("Conv", example="(x: f32[n, 4, 6], w: f32[2, 2, 3]) => Conv(x, w, group=2, pads=[1, 2])")
def conv_by_patches(b: Edit, node: ir.Node) -> Results:
    """Gather the patches and multiply them by the weights, which may then have any shape."""
    x, weight = operands(node)[:2]
    (batch, _, *sizes), (filters, _, *kernel) = b.shape(x), b.shape(weight)
    windows = sliding_windows(node, sizes, kernel)
    for axis, window in reversed(list(enumerate(windows, 2))):
        x = unfolded(b, x, axis, window)
    rank = rank_of(b, x)
    patches = transposed(b, x, (0, 1, *range(3, rank, 2), *range(2, rank, 2)))
    shape = (batch, filters, *(window.output for window in windows))
    return with_bias(b, weighted_patches(b, patches, weight, attribute(node, "group"), shape), operand(node, 2))


@legalize("ConvTranspose", example="(x: f32[n, 2, 4], w: f32[2, 3, 3]) => ConvTranspose(x, w, output_shape=[5])")
def conv_transpose_explicit_pads(b: Edit, node: ir.Node) -> Results:
    """Crop by explicit pads, or where they vary or add elements, by a Pad afterwards."""
    x, weight = operands(node)[:2]
    windows = transposed_windows(node, b.shape(x)[2:], b.shape(weight)[2:])
    plain = {"auto_pad": None, "output_shape": None, "output_padding": None, "pads": None}
    before = [window.before for window in windows]
    after = [
        (size - 1) * each.stride + each.reach - each.before - each.output for size, each in zip(b.shape(x)[2:], windows)
    ]
    pads = all_known(before + after)
    if pads is not None and min(pads) >= 0:
        (y,) = b.copy(node, **(plain | {"pads": pads}))
        b.require_legal()
        return y
    (y,) = b.copy(node, [x, weight], **plain)
    b.require_legal()
    cropped = b.Pad(y, [0, 0, *(-each for each in before), 0, 0, *(-each for each in after)])
    return with_bias(b, cropped, operand(node, 2))


def _overlap_added(b: Edit, patches: ir.Value, windows: Sequence[Window]) -> ir.Value:
    """[batch, channel, *taps, *places] to [batch, channel, *outputs]: each output gathers the taps that reach it."""
    count = len(windows)
    x = transposed(b, patches, (0, 1, *(axis for first in range(2, 2 + count) for axis in (first, first + count))))
    for axis, window in enumerate(windows, 2):
        shape = b.shape(x)
        taps, places = positions(b, window.kernel, 1, 2), shape[axis + 1]
        offsets = b.Sub(b.Add(positions(b, window.output, 0, 2), window.before), b.Mul(taps, window.dilation))
        place = b.Div(b.Max(offsets, 0), window.stride)
        reaches = b.And(b.Equal(b.Mul(place, window.stride), offsets), b.Less(place, places))
        merged = b.reshape(x, (*shape[:axis], window.kernel * places, *shape[axis + 2 :]))
        terms = gathered_or_filled(b, merged, axis, b.Where(reaches, b.Add(b.Mul(taps, places), place), -1))
        x = b.ReduceSum(terms, [axis + 1], keepdims=0)
    return x


@legalize("ConvTranspose", example="(x: f32[n, 2, m], w: f32[2, 3, 3]) => ConvTranspose(x, w, strides=[2])")
def conv_transpose_by_patches(b: Edit, node: ir.Node) -> Results:
    """Multiply by the weights, which may then have any shape, and add up the overlapping patches."""
    x, weight = operands(node)[:2]
    (batch, _, *sizes), (channels, filters, *kernel) = b.shape(x), b.shape(weight)
    groups = attribute(node, "group")
    rows = transposed(b, b.reshape(weight, (groups, channels // groups, filters * dims.product(kernel))), (0, 2, 1))
    columns = b.reshape(x, (batch, groups, channels // groups, dims.product(sizes)))
    patches = b.reshape(b.MatMul(rows, columns), (batch, groups * filters, *kernel, *sizes))
    return with_bias(b, _overlap_added(b, patches, transposed_windows(node, sizes, kernel)), operand(node, 2))


@legalize("Col2Im", example="(x: f32[n, 4, 6]) => Col2Im(x, [3, 4], [2, 2])")
def col2im(b: Edit, node: ir.Node) -> Results:
    """Add up the overlapping blocks."""
    x, image_shape, block_shape = operands(node)
    sizes, kernel = b.fact(image_shape).content, b.fact(block_shape).content
    if sizes is None or kernel is None:
        raise Decline("the number of image axes is unknown")
    (batch, rows, _), windows = b.shape(x), sliding_windows(node, sizes, kernel)
    patches = b.reshape(x, (batch, rows // dims.product(kernel), *kernel, *(window.output for window in windows)))
    return _overlap_added(b, patches, [attrs.evolve(each, output=size) for each, size in zip(windows, sizes)])
