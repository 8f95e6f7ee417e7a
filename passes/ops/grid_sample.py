"""Operators that read an image between its pixels: GridSample, the pools of regions and DeformConv, as Gathers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.windows import sliding_windows
from trtc.ir.dtypes import F32, I64
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.exact_float import divided, roughly_divided
from trtc.lowering.subgraphs import repeated
from trtc.lowering.tensor_ops import along, clamped, moved, padded, positions, transposed, window_positions
from trtc.passes.ops.convolutions import weighted_patches, with_bias
from trtc.rewrite.builder import Builder, Decline, Operand
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

SUPPORT = {"linear": 1, "cubic": 2}  # how many pixels to each side an interpolation reads
_OUTSIDE = -2  # a coordinate whose linear taps all miss the image


class Tap(NamedTuple):
    """One of the pixels along an axis that an interpolation reads. Both are float32."""

    pixel: ir.Value
    weight: ir.Value


def interpolation_weight(b: Builder, mode: str, offset: ir.Value, a: float = -0.75) -> ir.Value:
    """The weight of a pixel that lies `offset` from the point: a triangle, or Keys' cubic with coefficient `a`."""
    distance = b.Abs(offset)
    if mode == "linear":
        return b.Relu(b.Sub(1, distance))
    near = b.Add(b.Mul(b.Sub(b.Mul(distance, a + 2), a + 3), b.Mul(distance, distance)), 1)
    beyond = b.Sub(b.Min(distance, 2), 2)
    far = b.Mul(b.Mul(b.Sub(distance, 1), a), b.Mul(beyond, beyond))
    return b.Where(b.Less(distance, 1), near, far)


def _taps(b: Builder, point: ir.Value, mode: str = "linear") -> list[Tap]:
    if mode == "nearest":
        return [Tap(b.Round(point), b.constant(1.0))]
    below = b.Floor(point)
    pixels = (b.Add(below, step) for step in range(1 - SUPPORT[mode], SUPPORT[mode] + 1))
    return [Tap(pixel, interpolation_weight(b, mode, b.Sub(pixel, point))) for pixel in pixels]


class _Images:
    """A batch of images as a table with one row a pixel, after a row of zeros that stands for all outside."""

    def __init__(self, b: Builder, x: ir.Value) -> None:
        count, self.channels, *self.sizes = b.shape(x)
        self.dtype = b.fact(x).dtype
        self._rows = padded(
            b, b.reshape(moved(b, x, 1, -1), (count * dims.product(self.sizes), self.channels)), 0, 1, 0
        )

    def sample(self, b: Builder, image: ir.Value, taps: Sequence[Sequence[Tap]], combine: str = "Add") -> ir.Value:
        """[*points, channels], where `image` and each axis's taps broadcast to [*points]."""
        first = b.Add(b.Mul(image, dims.product(self.sizes)), 1)
        terms = []
        for corner in itertools.product(
            *([self._locate(b, axis, tap) for tap in each] for axis, each in enumerate(taps))
        ):
            offsets, inside, weights = zip(*corner)
            row = b.Where(functools.reduce(b.And, inside), functools.reduce(b.Add, offsets, first), 0)
            weight = b.Unsqueeze(b.cast(functools.reduce(b.Mul, weights), self.dtype), [-1])
            terms.append(b.Mul(b.Gather(self._rows, row), weight))
        return functools.reduce(functools.partial(b.op, combine), terms)

    def _locate(self, b: Builder, axis: int, tap: Tap) -> tuple[ir.Value, ir.Value, ir.Value]:
        inside = b.And(b.Greater(tap.pixel, -1), b.Less(tap.pixel, self.sizes[axis]))
        pixel = b.within(b.cast(b.Where(inside, tap.pixel, 0), I64), 0, dims.MAX_SIZE)
        offset = b.Mul(pixel, dims.product(self.sizes[axis + 1 :]))
        return offset, inside, tap.weight


@legalize("GridSample", example="(x: f32[n, 2, 4, m], grid: f32[n, 3, 2, 2]) => GridSample(x, grid)")
def grid_sample_by_gathers(b: Edit, node: ir.Node) -> Results:
    """Gather the pixels around each point of the grid, and weigh them."""
    x, grid = operands(node)
    images, aligned, padding = _Images(b, x), attribute(node, "align_corners"), attribute(node, "padding_mode")
    rank, taps = len(images.sizes) + 1, []
    for axis, size in enumerate(images.sizes):
        shifted = b.Add(b.Gather(b.cast(grid, F32), rank - 2 - axis, axis=-1), 1)
        point = b.Mul(b.Mul(shifted, 0.5), size - 1) if aligned else b.Mul(b.Sub(b.Mul(shifted, size), 1), 0.5)
        found = _taps(b, point, attribute(node, "mode"))
        if padding == "reflection":
            found = [Tap(_reflected(b, tap.pixel, size, aligned), tap.weight) for tap in found]
        if padding != "zeros":
            found = [Tap(clamped(b, tap.pixel, 0, size - 1), tap.weight) for tap in found]
        taps.append(found)
    return moved(b, images.sample(b, positions(b, b.shape(x)[0], 0, rank), taps), -1, 1)


def _reflected(b: Builder, pixel: ir.Value, size: Dim, aligned: bool) -> ir.Value:
    """Mirrored in the centres of the outermost pixels if `aligned`, and else in their outer edges."""
    period = dims.maximum(2 * (size - 1 if aligned else size), 1)
    phase = b.Sub(pixel, b.Mul(b.Floor(roughly_divided(b, pixel, b.constant(period, b.fact(pixel).dtype))), period))
    return b.Min(phase, b.Sub(period if aligned else period - 1, phase))


@legalize("AffineGrid", example="(theta: f32[n, 2, 3]) => AffineGrid(theta, [n, 1, 3, 4])")
def affine_grid(b: Edit, node: ir.Node) -> Results:
    """Weigh the columns of each matrix by the coordinates. ONNX's body squeezes away a batch of 1."""
    theta, size = operands(node)
    if (shape := b.fact(size).content) is None:
        raise Decline("the number of axes is unknown")
    sizes, rank = shape[2:], len(shape)
    columns = b.Unsqueeze(b.cast(theta, F32), range(1, rank - 1))
    grid = b.Gather(columns, len(sizes), axis=-1)
    for axis, length in enumerate(sizes):
        doubled = b.Mul(positions(b, length, axis + 1, rank, F32), 2)
        if attribute(node, "align_corners"):
            coordinate = b.Sub(b.Div(doubled, dims.maximum(length - 1, 1)), 1)
        else:
            coordinate = b.Sub(b.Div(b.Add(doubled, 1), length), 1)
        grid = b.Add(grid, b.Mul(coordinate, b.Gather(columns, len(sizes) - 1 - axis, axis=-1)))
    return b.cast(grid, b.fact(theta).dtype)


class _Bins:
    """Where the bins of each region lie along one axis. Tensors are [region, row, sample, column, sample]."""

    def __init__(self, b: Builder, node: ir.Node, axis: int, size: Dim) -> None:
        self.size, self.count = size, attribute(node, ("output_height", "output_width")[axis])
        corners = b.Mul(b.cast(operands(node)[1], F32), attribute(node, "spatial_scale"))
        is_centred = attribute(node, "coordinate_transformation_mode") == "half_pixel"
        start, end = (b.Sub(b.Gather(corners, at - axis, axis=1), 0.5 if is_centred else 0.0) for at in (1, 3))
        start, length = along(b, start, 0, 5), along(b, b.Sub(end, start), 0, 5)
        self.length = length if is_centred else b.Max(length, 1)
        self.width = b.Div(self.length, self.count)
        self.starts = b.Add(start, b.Mul(positions(b, self.count, 1 + 2 * axis, 5, F32), self.width))

    def adaptive_samples(self, b: Builder) -> ir.Value:
        return b.Relu(b.Ceil(self.width))

    def taps(self, b: Builder, sample: ir.Value, samples: Operand) -> list[Tap]:
        point = b.Add(self.starts, b.Div(b.Mul(b.Add(sample, 0.5), self.width), samples))
        misses = b.Or(b.Less(point, -1), b.Greater(point, self.size))
        return _taps(b, b.Where(misses, _OUTSIDE, clamped(b, point, 0, self.size - 1)))


@legalize("RoiAlign", example="(x: f32[n, 2, 6, 6]) => RoiAlign(x, [[0.5, 1, 4, 5]], [0], output_width=2)")
def roi_align_by_gathers(b: Edit, node: ir.Node) -> Results:
    """Gather the pixels around each sample of each bin, and weigh them."""
    x, _, batch_indices = operands(node)
    images, image = _Images(b, x), along(b, batch_indices, 0, 5)
    bins = [_Bins(b, node, axis, size) for axis, size in enumerate(images.sizes)]
    averages, ratio = attribute(node, "mode") == "avg", attribute(node, "sampling_ratio")
    if ratio <= 0:
        pooled = b.Squeeze(_pool_adaptively(b, images, image, bins, averages), [2, 4])
    else:
        taps = [each.taps(b, positions(b, ratio, 2 + 2 * axis, 5, F32), ratio) for axis, each in enumerate(bins)]
        samples = images.sample(b, image, taps, "Add" if averages else "Max")
        pooled = b.op("ReduceMean" if averages else "ReduceMax", samples, [2, 4], keepdims=0)
    return moved(b, pooled, -1, 1)


def _pool_adaptively(b: Edit, images: _Images, image: ir.Value, bins: Sequence[_Bins], averages: bool) -> ir.Value:
    """A region's size sets its number of samples, so a loop takes one sample of every bin an iteration."""
    combine, counts = "Add" if averages else "Max", [each.adaptive_samples(b) for each in bins]
    total, (rows, columns) = b.Mul(*counts), (b.Max(count, 1) for count in counts)
    wide_total = b.Unsqueeze(total, [-1])

    def step(inner: Builder, index: ir.Value, so_far: ir.Value) -> ir.Value:
        number = inner.cast(index, F32)
        row = inner.Floor(roughly_divided(inner, inner.Add(number, 0.5), columns))
        taps = [
            bins[0].taps(inner, row, rows),
            bins[1].taps(inner, inner.Sub(number, inner.Mul(row, columns)), columns),
        ]
        combined = inner.op(combine, so_far, images.sample(inner, image, taps, combine))
        return inner.Where(inner.Less(number, wide_total), combined, so_far)

    shape = [b.shape(image)[0], bins[0].count, 1, bins[1].count, 1, images.channels]
    start = b.Expand(b.constant(0 if averages else -math.inf, images.dtype), shape)
    pooled = repeated(b, _most(b, total), start, step)
    if averages:
        return b.Div(pooled, b.cast(b.Max(wide_total, 1), images.dtype))
    return b.Where(b.Greater(wide_total, 0), pooled, 0)


@legalize("MaxRoiPool", example="(x: f32[n, 2, 6, 6]) => MaxRoiPool(x, [[0, 1, 1, 4, 5]], pooled_shape=[2, 2])")
def max_roi_pool_by_gathers(b: Edit, node: ir.Node) -> Results:
    """A loop reads one pixel of every bin an iteration, and keeps the largest. Tensors are [region, row, column]."""
    x, regions = operands(node)[0], b.cast(operands(node)[1], F32)
    images, image = _Images(b, x), along(b, b.cast(b.Gather(regions, 0, axis=1), I64), 0, 3)
    counts, scaled = attribute(node, "pooled_shape"), b.Mul(regions, attribute(node, "spatial_scale"))
    corners = b.Mul(b.Sign(scaled), b.Floor(b.Add(b.Abs(scaled), 0.5)))  # ties go away from zero
    starts, lengths = [], []
    for axis, (size, count) in enumerate(zip(images.sizes, counts)):
        first, last = (along(b, b.Gather(corners, at - axis, axis=1), 0, 3) for at in (2, 4))
        width = divided(b, b.Max(b.Add(b.Sub(last, first), 1), 1), b.constant(count, F32))
        index = positions(b, count, axis + 1, 3, F32)
        edges = b.Floor(b.Mul(index, width)), b.Ceil(b.Mul(b.Add(index, 1), width))
        start, end = (clamped(b, b.Add(edge, first), 0, size) for edge in edges)
        starts.append(start)
        lengths.append(b.Sub(end, start))
    area, columns = b.Mul(*lengths), b.Max(lengths[1], 1)
    last_pixel = b.Sub(area, 1)

    def step(inner: Builder, index: ir.Value, so_far: ir.Value) -> ir.Value:
        number = inner.Min(inner.cast(index, F32), last_pixel)  # a bin that is done reads its last pixel again
        row = inner.Floor(roughly_divided(inner, inner.Add(number, 0.5), columns))
        offsets = row, inner.Sub(number, inner.Mul(row, columns))
        taps = [[Tap(inner.Add(*pair), inner.constant(1.0))] for pair in zip(starts, offsets)]
        return inner.Max(so_far, images.sample(inner, image, taps))

    lowest = b.Expand(b.constant(-math.inf, images.dtype), [b.shape(image)[0], *counts, images.channels])
    pooled = repeated(b, _most(b, area), lowest, step)
    return moved(b, b.Where(b.Greater(b.Unsqueeze(area, [-1]), 0), pooled, 0), -1, 1)


def _most(b: Builder, counts: ir.Value) -> ir.Value:
    """The largest as an integer, or 0 if there are none."""
    return b.cast(b.ReduceMax(padded(b, b.Reshape(counts, [-1]), 0, 0, 1), keepdims=0), I64)


@legalize("DeformConv", example="(x: f32[n, 1, 3, 3], w: f32[2, 1, 2, 2], d: f32[n, 8, 2, 2]) => DeformConv(x, w, d)")
def deform_conv_by_gathers(b: Edit, node: ir.Node) -> Results:
    """Sample each patch at its offsets, and multiply the patches by the weights."""
    x, weight, offsets = operands(node)[:3]
    (batch, channels, *sizes), (filters, _, *kernel), places = b.shape(x), b.shape(weight), b.shape(offsets)[2:]
    groups, count = attribute(node, "offset_group"), len(sizes)
    points = (batch * groups, dims.product(kernel), dims.product(places))
    images = _Images(b, b.reshape(x, (points[0], channels // groups, *sizes)))
    shifts = b.reshape(b.cast(offsets, F32), (*points[:2], count, points[2]))
    taps = []
    for axis, window in enumerate(sliding_windows(node, sizes, kernel)):
        regular = transposed(b, b.cast(window_positions(b, window), F32), (1, 0))
        others = [each for each in range(2 * count) if each % count != axis]
        spread = b.Expand(b.Unsqueeze(regular, others) if others else regular, [*kernel, *places])
        taps.append(_taps(b, b.Add(b.Gather(shifts, axis, axis=2), b.reshape(spread, points[1:]))))
    patches = moved(b, images.sample(b, positions(b, points[0], 0, 3), taps), -1, 1)
    if (mask := operand(node, 4)) is not None:
        patches = b.Mul(patches, b.reshape(mask, (points[0], 1, *points[1:])))
    y = weighted_patches(b, patches, weight, attribute(node, "group"), (batch, filters, *places))
    return with_bias(b, y, operand(node, 3))
