"""Kernels that read an image between its pixels, after the CUDA kernels of TensorRT's plugins, mmdeploy and PyTorch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtc.reference.kernels.table import kernel
from trtc.support.arrays import Array

_F = np.float32


def _corners(image: Array, *at: Array) -> list[Array]:
    """The weighted pixels around points of a [channel, *size] image, each [channel, *points]. Outside it is 0."""
    terms = []
    for steps in itertools.product((0, 1), repeat=len(at)):
        pixels, weight = [], np.ones((), _F)
        for point, step, size in zip(at, steps, image.shape[1:], strict=True):
            pixel = np.floor(point) + step
            inside = (pixel >= 0) & (pixel < size)
            weight = weight * np.where(inside, 1 - np.abs(point - pixel), 0)
            pixels.append(np.where(inside, pixel, 0).astype(np.intp))
        terms.append(image.reshape(len(image), -1)[:, np.ravel_multi_index(pixels, image.shape[1:])] * weight)
    return terms


def interpolated(image: Array, *at: Array) -> Array:
    return np.asarray(sum(_corners(image, *at)))


@kernel("mmdeploy.grid_sampler GridSample3D aten.grid_sampler aten.grid_sampler_2d aten.grid_sampler_3d")
def grid_sampler(
    x: Array, grid: Array, interpolation_mode: Any = 0, padding_mode: Any = 0, align_corners: Any = 0, mode: str = ""
) -> Array:
    if isinstance(padding_mode, str):
        padding_mode = ["zeros", "border", "reflection"].index(padding_mode)
    kind = mode.removeprefix("bi") or ("linear", "nearest", "cubic")[int(interpolation_mode)]

    def bounded(point: Array, size: int) -> Array:
        if padding_mode == 2:
            low, span = (0, size - 1) if align_corners else (-0.5, size)
            flips, extra = np.divmod(np.abs(point - low), span or 1)
            point = np.where(flips % 2, span - extra, extra) + low
        return point.clip(0, size - 1) if padding_mode else point

    def read(points: Sequence[Array]) -> Array:
        inside = map(bounded, points, x.shape[2:])
        at = [np.rint(each) if kind == "nearest" else each for each in inside]
        return np.stack([interpolated(*each) for each in zip(x, *at, strict=True)])

    points = [
        (given + 1) / 2 * (size - 1) if align_corners else ((given + 1) * size - 1) / 2
        for size, given in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True)
    ]
    if kind != "cubic":
        return read(points)
    taps = itertools.product(*([np.floor(each) + step for step in range(-1, 3)] for each in points))
    return np.asarray(sum(read(tap) * np.prod(_cubic(np.subtract(tap, points)), 0)[:, None] for tap in taps))


def _cubic(offset: Array, a: float = -0.75) -> Array:
    d = np.abs(offset)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


@kernel("TRTBicubicInterpolate")
def bicubic(x: Array, *, scale_factor: Sequence[float], align_corners: int = 0) -> Array:
    for axis, scale in enumerate(scale_factor, 2):
        old, new = x.shape[axis], np.arange(x.shape[axis] * int(scale))
        at = new * (old - 1) / max(len(new) - 1, 1) if align_corners else (new + 0.5) / int(scale) - 0.5
        pixels = np.floor(at) + np.arange(-1, 3)[:, None]
        taps = np.moveaxis(x, axis, -1)[..., pixels.clip(0, old - 1).astype(np.intp)]
        x = np.moveaxis((taps * _cubic(pixels - at)).sum(-2), -1, axis)
    return x


@kernel("MMCVModulatedDeformConv2d ModulatedDeformConv2d")
def modulated_deform_conv(
    x: Array, offsets: Array, mask: Array | None, w: Array, bias: Array | None = None, **given: Any
) -> Array:
    """The numbers of groups follow from the shapes."""
    stride, dilation, padding = given.get("stride", (1, 1)), given.get("dilation", (1, 1)), given.get("padding", (0, 0))
    padding = padding[:: len(padding) // 2]
    (batch, channels), kernel_size, size = x.shape[:2], w.shape[2:], offsets.shape[2:]
    offsets = offsets.reshape(batch, -1, *kernel_size, 2, *size)
    sets, groups, places = offsets.shape[1], channels // w.shape[1], np.indices(size, _F)
    y = np.zeros((batch, groups, len(w) // groups, math.prod(size)), _F)
    for image, *tap in np.ndindex(batch, *kernel_size):
        columns = []
        for index, part in enumerate(np.split(x[image], sets)):
            shifts = offsets[image, index, tap[0], tap[1]]
            at = [places[i] * stride[i] - padding[i] + tap[i] * dilation[i] + shifts[i] for i in range(2)]
            gain = 1 if mask is None else mask[image].reshape(sets, *kernel_size, *size)[index, tap[0], tap[1]]
            columns.append(interpolated(part, *at) * gain)
        weights = w[:, :, tap[0], tap[1]].reshape(groups, -1, w.shape[1])
        y[image] += weights @ np.concatenate(columns).reshape(groups, w.shape[1], -1)
    return y.reshape(batch, len(w), *size) + (0 if bias is None else bias[:, None, None])


@kernel("MMCVDeformConv2d")
def deform_conv(x: Array, offsets: Array, w: Array, *, bias: int = 0, **given: Any) -> Array:
    return modulated_deform_conv(x, offsets, None, w, **given)


@kernel("MultiscaleDeformableAttnPlugin_TRT")
def deformable_attention(value: Array, sizes: Array, starts: Array, at: Array, weights: Array) -> Array:
    batch, _, heads, channels = value.shape
    if sizes.min() < 1 or starts.min() < 0:
        raise ValueError("a level is empty")
    y = np.zeros((batch, at.shape[1], heads, channels), _F)
    for image, head, level in np.ndindex(batch, heads, len(sizes)):
        (height, width), start, points = sizes[level].tolist(), starts[level], at[image, :, head, level]
        pixels = value[image, start : start + height * width, head].T.reshape(channels, height, width)
        samples = interpolated(pixels, points[..., 1] * height - 0.5, points[..., 0] * width - 0.5)
        y[image, :, head] += (samples * weights[image, :, head, level]).sum(-1).T
    return y


@kernel("MMCVMultiScaleDeformableAttention")
def mmcv_deformable_attention(*operands: Array, im2col_step: int = 64) -> Array:
    y = deformable_attention(*operands)
    return y.reshape(*y.shape[:2], -1)


def _image(x: Array, index: Any) -> Array:
    if not 0 <= int(index) < len(x):
        raise ValueError(f"a region lies in image {int(index)} of {len(x)}")
    return np.asarray(x[int(index)])


def _bin_samples(start: Any, length: Any, bins: int, ratio: int, offset: float = 0.5, least: int = 0) -> Array:
    """[bin, sample]."""
    width = _F(length) / _F(bins)
    count = ratio if ratio > 0 else max(math.ceil(width), least)
    if count > 1024:
        raise ValueError("a region is far larger than any image")
    return np.asarray(
        start
        + np.arange(bins, dtype=_F)[:, None] * width
        + (np.arange(count, dtype=_F) + offset) * width / max(count, 1)
    )


def _pooled(image: Array, y: Array, x: Array, averages: bool = True) -> Array:
    """Points are [row, sample, column, sample]. The other mode takes the largest weighted pixel, as ONNX's does."""
    _, height, width = image.shape
    misses = (y < -1) | (y > height) | (x < -1) | (x > width)
    terms = np.where(misses, 0, _corners(image, y.clip(0, height - 1), x.clip(0, width - 1)))
    if averages or not terms.size:
        return np.asarray(terms.sum((0, 3, 5)) / max(terms.shape[3] * terms.shape[5], 1))
    return np.asarray(terms.max((0, 3, 5)))


def _upright(
    image: Array, corners: Array, aligned: int, bins: Sequence[int], ratio: int, averages: bool = True
) -> Array:
    left, top, right, bottom = corners - _F(0.5 if aligned else 0)
    height, width = (side if aligned else max(side, 1) for side in (bottom - top, right - left))
    y, x = _bin_samples(top, height, bins[0], ratio), _bin_samples(left, width, bins[1], ratio)
    return _pooled(image, y[:, :, None, None], x[None, None], averages)


def _stacked(results: Sequence[Array], *shape: int) -> Array:
    return np.array(results, _F).reshape(shape)


@kernel("ROIAlign_TRT")
def roi_align(
    x: Array,
    regions: Array,
    images: Array,
    *,
    coordinate_transformation_mode: int = 1,
    mode: int = 1,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    settings = coordinate_transformation_mode, (output_height, output_width), sampling_ratio, bool(mode)
    pooled = [
        _upright(_image(x, at), each * spatial_scale, *settings) for each, at in zip(regions, images, strict=True)
    ]
    return _stacked(pooled, len(regions), x.shape[1], output_height, output_width)


@kernel("MMCVRoiAlign")
def mmcv_roi_align(x: Array, regions: Array, *, aligned: int = 1, mode: str = "avg", **given: Any) -> Array:
    if mode != "avg":
        raise ValueError("trtc has a reference only for its average")
    return roi_align(x, regions[:, 1:], regions[:, 0], coordinate_transformation_mode=aligned, **given)


def _level(sides: Array, finest: int, count: int) -> int:
    level = np.floor(np.log2(np.sqrt(sides.prod()) / _F(finest) + _F(1e-6)))
    return int(np.nan_to_num(level).clip(0, count - 1))


@kernel("MMCVMultiLevelRoiAlign")
def multi_level_roi_align(
    regions: Array,
    *levels: Array,
    featmap_strides: Sequence[float],
    output_height: int = 7,
    output_width: int = 7,
    pool_mode: int = 1,
    sampling_ratio: int = 2,
    roi_scale_factor: float = -1.0,
    finest_scale: int = 56,
    aligned: int = 0,
) -> Array:
    if not pool_mode:
        raise ValueError("trtc has a reference only for its average")
    pooled, bins = [], (output_height, output_width)
    for region in regions:
        low, high = region[1:3], region[3:]
        level = _level(high - low, finest_scale, len(levels))
        if roi_scale_factor > 0:
            half = (high - low + 1) * (roi_scale_factor / 2) - 0.5
            low, high = (low + high) / 2 - half, (low + high) / 2 + half
        corners = np.concatenate([low, np.maximum(low, high)]) * (1 / featmap_strides[level])
        pooled.append(_upright(_image(levels[level], region[0]), corners, aligned, bins, sampling_ratio))
    return _stacked(pooled, len(regions), levels[0].shape[1], *bins)


@kernel("MMCVRoIAlignRotated")
def rotated_roi_align(
    x: Array,
    regions: Array,
    *,
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: int = 1,
    clockwise: int = 0,
) -> Array:
    pooled = []
    for region in regions:
        (left, top), angle = (
            region[1:3] * spatial_scale - _F(0.5 * bool(aligned)),
            -region[5] if clockwise else region[5],
        )
        width, height = (side if aligned else max(side, 1) for side in region[3:5] * spatial_scale)
        dy = _bin_samples(-height / 2, height, output_height, sampling_ratio)[:, :, None, None]
        dx = _bin_samples(-width / 2, width, output_width, sampling_ratio)
        cos, sin = np.cos(angle), np.sin(angle)
        pooled.append(_pooled(_image(x, region[0]), dy * cos - dx * sin + top, dy * sin + dx * cos + left))
    return _stacked(pooled, len(regions), x.shape[1], output_height, output_width)


@kernel("MMCVMultiLevelRotatedRoiAlign")
def multi_level_rotated_roi_align(
    regions: Array,
    *levels: Array,
    featmap_strides: Sequence[float],
    roi_scale_factor: float = -1.0,
    finest_scale: int = 56,
    **given: Any,
) -> Array:
    given, pooled = {"output_height": 7, "output_width": 7, "sampling_ratio": 2, "aligned": 0} | given, []
    for region in regions.copy():
        level = _level(region[3:5], finest_scale, len(levels))
        region[1:5] /= featmap_strides[level]
        region[3:5] = np.maximum(region[3:5] * (roi_scale_factor if roi_scale_factor > 0 else 1), 1)
        pooled.append(rotated_roi_align(levels[level], region[None], **given))
    return _stacked(pooled, len(regions), levels[0].shape[1], given["output_height"], given["output_width"])


@kernel("PyramidROIAlign_TRT")
def pyramid_roi_align(
    regions: Array,
    *levels: Array,
    fpn_scale: int = 224,
    pooled_size: int = 7,
    image_size: Sequence[int] = (1024, 1024),
    sampling_ratio: int = 0,
    roi_coords_absolute: int = 1,
    roi_coords_swap: int = 0,
    roi_coords_plusone: int = 0,
    roi_coords_transform: int = 2,
    legacy: int = 0,
) -> Array:
    if legacy:
        raise ValueError("trtc has no reference for its legacy mode")
    shift, offset = {0: (0.0, 0.0), 1: (0.0, 0.5), 2: (0.5, 0.5)}[roi_coords_transform]
    pooled, image = [], np.array(image_size, _F)
    for sample, index in np.ndindex(regions.shape[:2]):
        ends = regions[sample, index].reshape(2, 2)[:, :: 1 if roi_coords_swap else -1]
        low, high = np.sort(ends / image if roi_coords_absolute else ends, 0).clip(0, 1)
        area = (high - low + bool(roi_coords_plusone) / image).prod()
        features = levels[sum(area > fpn_scale**2 / image.prod() / 4 * 4**level for level in range(3))][sample]
        y, x = (
            _bin_samples(a * size - shift, (b - a) * size, pooled_size, sampling_ratio, offset, 1).clip(0, size - 1)
            for a, b, size in zip(low, high, features.shape[1:])
        )
        pooled.append(_pooled(features, y[:, :, None, None], x[None, None]))
    return _stacked(pooled, *regions.shape[:2], levels[0].shape[1], pooled_size, pooled_size)


@kernel("CropAndResize CropAndResizeDynamic")
def crop_and_resize(images: Array, regions: Array, *, crop_height: int, crop_width: int) -> Array:
    def spread(low: Array, high: Array, last: int, count: int) -> Array:
        steps = np.arange(count, dtype=_F) * ((high - low) * last / max(count - 1, 1))
        return np.asarray(low * last + steps if count > 1 else (low + high) * 0.5 * last)

    crops, (bottom, right) = [], (size - 1 for size in images.shape[2:])
    for image, own in zip(images, regions, strict=True):
        y1, x1, y2, x2 = own.reshape(-1, 4).T[..., None]
        y, x = spread(y1, y2, bottom, crop_height)[:, :, None], spread(x1, x2, right, crop_width)[:, None]
        crops.append(np.where((y < 0) | (y > bottom) | (x < 0) | (x > right), 0, interpolated(image, y, x)))
    return np.stack(crops).swapaxes(1, 2)
