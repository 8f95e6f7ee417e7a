"""Layers of neural networks."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import Site, infers, known
from trtc.analysis.dims import Dim, exact_quotient
from trtc.analysis.facts import Fact, Shape
from trtc.analysis.windows import sliding_windows, transposed_windows
from trtc.ir.dtypes import F32, I64, U8

_MAX_EXACT_SCALE_TERM = 64  # a scale that is a ratio of numbers this small multiplies real sizes without rounding


@infers(
    "Softmax LogSoftmax Hardmax LRN LpNormalization MeanVarianceNormalization GroupNormalization",
    "RMSNormalization RotaryEmbedding CumProd Dropout",
)
def same_shape(site: Site) -> list[Fact]:
    site.line_up(*(fact.shape for fact in site.facts))
    return [Fact(shape=site[0].shape)] * len(site.node.outputs)


@infers("BatchNormalization InstanceNormalization")
def channel_normalization(site: Site) -> list[Fact]:
    """In training, BatchNormalization also gives its mean and variance operands, updated."""
    for channels, count in zip((site[0].shape or ())[1:2], site[1].shape or ()):
        site.same(channels, count)
    return [Fact(shape=fact.shape) for fact in (site[0], *site.facts[3:])]


@infers("LayerNormalization")
def layer_normalization(site: Site) -> list[Fact]:
    shape = site.shape()
    axis = site.axis(site.attr("axis"), len(shape))
    site.broadcast([shape, *(fact.shape or () for fact in site.facts[1:])])
    statistic = Fact(ir.DataType(site.attr("stash_type")), shape[:axis] + (1,) * (len(shape) - axis))
    return [Fact(shape=shape), statistic, statistic]


def _slide(site: Site, sizes: Shape, kernel: Shape) -> Shape:
    for size, window in zip(sizes, sliding_windows(site.node, sizes, kernel)):
        site.at_least(size, 1)
        site.at_least(window.output, 1)
    # Computed again, since the constraints may have raised an input's smallest size.
    return tuple(window.output for window in sliding_windows(site.node, sizes, kernel))


@infers("Conv ConvInteger QLinearConv")
def convolution(site: Site) -> Fact:
    x, weight = site.shape(), site.shape(3 if site.node.op_type == "QLinearConv" else 1)
    site.same(x[1], weight[1] * site.attr("group"))
    return Fact(shape=(x[0], weight[0], *_slide(site, x[2:], weight[2:])))


@infers("ConvTranspose")
def transposed_convolution(site: Site) -> Fact:
    x, weight = site.shape(), site.shape(1)
    site.same(x[1], weight[0])
    sizes = [window.output for window in transposed_windows(site.node, x[2:], weight[2:])]
    for size in sizes:
        site.at_least(size, 1)
    return Fact(shape=(x[0], weight[1] * site.attr("group"), *sizes))


@infers("MaxPool AveragePool LpPool")
def pool(site: Site) -> list[Fact]:
    x = site.shape()
    site.at_least(x[1], 1)
    shape = (*x[:2], *_slide(site, x[2:], tuple(site.attr("kernel_shape"))))
    return [Fact(shape=shape), Fact(I64, shape)]


@infers("MaxUnpool")
def max_unpool(site: Site) -> Fact:
    if site.has(2):
        return Fact(shape=site.dims(2))
    x = site.shape()
    windows = transposed_windows(site.node, x[2:], site.attr("kernel_shape"))
    return Fact(shape=(*x[:2], *(window.output for window in windows)))


@infers("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(site: Site) -> Fact:
    x = site.shape()
    return Fact(shape=x[:2] + (1,) * (len(x) - 2))


@infers("Resize")
def resize(site: Site) -> Fact:
    shape = list(site.shape())
    axes = [site.axis(axis, len(shape)) for axis in site.attr("axes", range(len(shape)))]
    scales = site.constant(2)
    if site.has(3) and site[3].size != 0:
        stretches = site.attr("keep_aspect_ratio_policy") == "stretch"
        sizes = site.dims(3) if stretches else site.unknowns(len(axes), site[3])
        for axis, size in zip(axes, sizes, strict=True):
            if size != shape[axis] and size != 0:
                site.at_least(shape[axis], 1)
                site.at_least(size, 1)
    elif scales is None or site.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        sizes = site.unknowns(len(axes), *site.facts[1:])
    else:
        sizes = tuple(_scaled(site, shape[axis], float(scale)) for axis, scale in zip(axes, scales, strict=True))
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return Fact(shape=tuple(shape))


def _scaled(site: Site, size: Dim, scale: float) -> Dim:
    ratio = Fraction(scale)
    if ratio.denominator <= _MAX_EXACT_SCALE_TERM and not isinstance(size, int):
        return size * ratio.numerator // ratio.denominator
    whole = None if isinstance(size, int) else whole_quotient(size, scale)
    return site.scaled(size, scale) if whole is None else whole


def whole_quotient(size: Dim, scale: float) -> Dim | None:
    """`size * scale`, if `scale` is 1/k rounded up to a float32 and k divides `size`."""
    k = round(1 / scale) if 0 < scale < 1 else 0
    return exact_quotient(size, k) if k and scale == np.float32(1 / k) and Fraction(scale) * k >= 1 else None


@infers("GridSample")
def grid_sample(site: Site) -> Fact:
    x, grid = site.shape(), site.shape(1)
    return Fact(shape=(site.same(x[0], grid[0]), x[1], *grid[1:-1]))


@infers("RoiAlign")
def roi_align(site: Site) -> Fact:
    count = site.same(site.shape(1)[0], site.shape(2)[0])
    return Fact(shape=(count, site.shape()[1], site.attr("output_height"), site.attr("output_width")))


@infers("MaxRoiPool")
def max_roi_pool(site: Site) -> Fact:
    return Fact(shape=(site.shape(1)[0], site.shape()[1], *site.attr("pooled_shape")))


@infers("RNN GRU LSTM")
def recurrent(site: Site) -> list[Fact]:
    batch_first = site.attr("layout")
    first, second, features = site.shape()
    steps, batch = (second, first) if batch_first else (first, second)
    directions, _, hidden = site.shape(2)
    site.same(features, site.shape(1)[2])
    if site.has(4) and site[4].shape:
        batch = site.same(batch, site.shape(4)[0])
    for index in (5, 6):
        if site.has(index) and site[index].shape:
            batch = site.same(batch, site.shape(index)[0 if batch_first else 1])
    state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    outputs = (batch, steps, directions, hidden) if batch_first else (steps, *state)
    return [Fact(shape=outputs), Fact(shape=state), Fact(shape=state)]


@infers("DFT")
def fourier(site: Site) -> Fact:
    """ONNX's own inference takes a length that is not a constant for that of the signal."""
    *shape, _ = site.shape()
    if site.has(2) and site[2].ints is None:
        return Fact(shape=site.unknowns(len(shape) + 1, *site.facts[1:]))
    axis = site.axis(site.ints(2)[0] if site.has(2) else -2, len(shape) + 1)
    is_real = site.attr("onesided") and site.attr("inverse")
    length = site.dims(1)[0] if site.has(1) else 2 * (shape[axis] - 1) if is_real else shape[axis]
    site.at_least(length, 1)
    shape[axis] = length // 2 + 1 if site.attr("onesided") and not is_real else length
    return Fact(shape=(*shape, 1 if is_real else 2))


@infers("STFT")
def short_time_fourier(site: Site) -> Fact:
    batch, samples = site.shape()[:2]
    (step,), length = site.dims(1), site.dims(3)[0] if site.has(3) else site.shape(2)[0]
    site.at_least(samples, length)
    return Fact(shape=(batch, (samples - length) // step + 1, length // 2 + 1 if site.attr("onesided") else length, 2))


@infers("QuantizeLinear")
def quantize(site: Site) -> Fact:
    return Fact(site[2].dtype if site.has(2) else ir.DataType(site.attr("output_dtype") or U8), site[0].shape)


@infers("DequantizeLinear")
def dequantize(site: Site) -> Fact:
    return Fact(ir.DataType(site.attr("output_dtype") or site[1].dtype), site[0].shape)


@infers("DynamicQuantizeLinear")
def dynamic_quantize(site: Site) -> list[Fact]:
    return [Fact(U8, known(site[0].shape)), Fact(F32, ()), Fact(U8, ())]
