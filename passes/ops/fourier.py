"""Fourier transforms. A short one is a MatMul; a long one is made of short ones, so memory stays linear."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.windows import Window
from trtc.ir.dtypes import F32, INT32_MAX
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.tensor_ops import expected_size, moved, padded, positions, rank_of, sliced, unfolded
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_MAX_DIRECT = 1024  # the longest transform that is one matrix
_MAX_CHIRP = math.isqrt(INT32_MAX)  # positions are squared in 32 bits
_MAX_WIDE_CHIRP = 1 << 24  # with 64 bits, the limit is the table of roots: 256 MiB


def _scalar(b: Edit, value: ir.Value) -> Dim:
    if not (content := b.fact(value).content):
        raise Decline("a length is not a single integer")
    return content[0]


@legalize("STFT", example="(x: f32[n, 20, 1], window: f32[8]) => STFT(x, 4, window)")
def stft_by_frames(b: Edit, node: ir.Node) -> Results:
    """Gather the frames, apply the window and take the DFT of each."""
    signal, window, given = operands(node)[0], operand(node, 2), operand(node, 3)
    if rank_of(b, signal) == 2:
        signal = b.Unsqueeze(signal, [2])
    length, (step,) = _scalar(b, given) if given else b.shape(window)[0], b.ints(node.inputs[1])
    frames = unfolded(b, signal, 1, Window(length, step, 1, 0, 0, (b.shape(signal)[1] - length) // step + 1))
    if window is not None:
        frames = b.Mul(frames, b.Unsqueeze(window, [1]))
    return _transform(b, frames, length // 2 + 1 if attribute(node, "onesided") else length)


@legalize("DFT", example="(x: f32[2, n, 2]) => DFT(x, inverse=1)")
def dft_by_products(b: Edit, node: ir.Node) -> Results:
    """Multiply by the matrix of sines and cosines, in factors if the signal is long."""
    x, given = operands(node)[0], operand(node, 1)
    inverse, onesided = attribute(node, "inverse"), attribute(node, "onesided")
    (axis,) = b.ints(node.inputs[2]) if operand(node, 2) else (-2,)
    x = moved(b, x, axis, -2)
    size = b.shape(x)[-2]
    length = _scalar(b, given) if given else 2 * (size - 1) if inverse and onesided else size
    if inverse and onesided:
        # The missing half mirrors this one, so it doubles the real part of every bin but the first and the middle.
        x, bins = _fitted(b, x, length // 2 + 1), positions(b, length // 2 + 1, 0, 2)
        x = b.Where(b.Or(b.Equal(bins, 0), b.Equal(b.Mul(bins, 2), length)), x, b.Add(x, x))
    y = _transform(b, _fitted(b, x, length), length // 2 + 1 if onesided and not inverse else length, inverse)
    if inverse:
        y = b.Div(sliced(b, y, -1, 0, 1) if onesided else y, length)
    return moved(b, y, -2, axis)


def _fitted(b: Edit, x: ir.Value, length: Dim) -> ir.Value:
    """The signal cut, or padded with zeros, to `length`."""
    size = b.shape(x)[-2]
    return x if size == length else sliced(b, padded(b, x, -2, 0, dims.maximum(length - size, 0)), -2, 0, length)


def _transform(b: Edit, x: ir.Value, bins: Dim, inverse: bool = False) -> ir.Value:
    """The first `bins` of the unscaled transform of [..., length, 1 or 2], as [..., bins, 2]."""
    *lead, length, parts = b.shape(x)
    if not isinstance(parts, int):
        raise Decline("it is unknown whether the signal is real or complex")
    sign, signals = 1 if inverse else -1, b.reshape(b.cast(x, F32), (dims.product(lead), length, parts))
    has_range = dims.sources(length) <= b.program.inputs.ranges().keys()  # one from data gets its range later
    if not has_range or expected_size(b, length) <= _MAX_DIRECT:
        y = _direct(b, signals, bins, sign)
    elif (
        isinstance(length, int) and (factor := max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)) > 1
    ):
        y = sliced(b, _factored(b, signals, factor, sign), 1, 0, bins)
    else:
        y = sliced(b, _by_chirps(b, signals, sign), 1, 0, bins)
    return b.cast(b.reshape(y, (*lead, bins, 2)), b.fact(x).dtype)


def _roots(b: Edit, rows: Dim, columns: Dim, period: Dim, sign: int) -> ir.Value:
    """exp(sign 2 pi i row column / period), as [rows, columns, 2]."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(period, int):
        angles = np.outer(np.arange(rows), np.arange(columns)) * (sign * 2 * np.pi / period)
        return b.constant(np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32))
    return _turns(b, b.Mul(positions(b, rows, 0, 3), positions(b, columns, 1, 3)), period, sign)


def _turns(b: Edit, steps: ir.Value, period: Dim, sign: int) -> ir.Value:
    """exp(sign 2 pi i steps / period), for steps that end in an axis of 1. Whole turns come off first, exactly."""
    remainder = b.Sub(steps, b.Mul(b.Div(steps, period), period))
    angles = b.Mul(b.Div(b.cast(remainder, F32), period), sign * 2 * math.pi)
    return b.Concat(b.Cos(angles), b.Sin(angles), axis=-1)


def _times_i(b: Edit, z: ir.Value) -> ir.Value:
    return b.Mul(b.Gather(z, [1, 0], axis=-1), [-1, 1])


def _complex_mul(b: Edit, x: ir.Value, z: ir.Value) -> ir.Value:
    """The real or complex `x` times the complex `z`."""
    if b.shape(x)[-1] == 1:
        return b.Mul(x, z)
    return b.Add(b.Mul(sliced(b, x, -1, 0, 1), z), b.Mul(sliced(b, x, -1, 1, 2), _times_i(b, z)))


def _direct(b: Edit, signals: ir.Value, bins: Dim, sign: int) -> ir.Value:
    count, length, parts = b.shape(signals)
    roots = _roots(b, length, bins, length, sign)
    matrix = roots if parts == 1 else b.Concat(roots, _times_i(b, roots), axis=1)
    rows = b.reshape(signals, (count, length * parts))
    return b.reshape(b.full_precision(b.MatMul(rows, b.reshape(matrix, (length * parts, bins * 2)))), (count, bins, 2))


def _factored(b: Edit, signals: ir.Value, factor: int, sign: int) -> ir.Value:
    """Cooley and Tukey: transform the columns of the signal as a matrix, apply twiddle factors, transform the rows."""
    count, length, parts = b.shape(signals)
    other = length // factor
    columns = _transform(b, moved(b, b.reshape(signals, (count, other, factor, parts)), 1, 2), other, sign > 0)
    twiddled = _complex_mul(b, columns, _roots(b, factor, other, length, sign))
    return b.reshape(moved(b, _transform(b, moved(b, twiddled, 1, 2), factor, sign > 0), 1, 2), (count, length, 2))


def _by_chirps(b: Edit, signals: ir.Value, sign: int) -> ir.Value:
    """Bluestein: a transform of any length is a convolution with a chirp, which may be done at a power of two."""
    length = b.shape(signals)[1]
    limit = _MAX_WIDE_CHIRP if b.program.target and b.program.target.has_int64 else _MAX_CHIRP
    if (most := b.upper(length)) > limit:
        raise Decline(f"a length that varies or is prime must be at most {limit}, and here it can be {most}")
    size = 1 << (2 * most - 1).bit_length()
    index = positions(b, size, 0, 2)
    distance = b.Min(b.Min(index, b.Sub(size, index)), most)
    kernel = _turns(b, b.Mul(distance, distance), 2 * length, -sign)
    chirp = b.Mul(sliced(b, kernel, 0, 0, length), [1, -1])
    spread = b.reshape(padded(b, _complex_mul(b, signals, chirp), 1, 0, size - length), (b.shape(signals)[0], size, 2))
    spectrum = _complex_mul(b, _transform(b, spread, size), _transform(b, kernel, size))
    return _complex_mul(b, b.Div(sliced(b, _transform(b, spectrum, size, inverse=True), 1, 0, length), size), chirp)
