"""Resizing with numpy alone, in float32, as ONNX's Resize does."""

from __future__ import annotations

import math

import numpy as np

from trtc.support.arrays import Array

CUBIC_COEFFICIENT = -0.5  # Pillow's


def resample(pixels: Array, axis: int, length: int, window: range, filter: str) -> Array:
    """The `window` of `pixels`, resized to `length` along `axis`, which counts from the end."""
    given = pixels.shape[axis]
    if given == length:
        return pixels.take(window, axis)
    scale = np.float32(length) / np.float32(given)
    centres = (np.array(window, np.float32) + np.float32(0.5)) / scale - np.float32(0.5)
    width = 1.0 if filter == "linear" else max(1 / float(scale), 1.0)  # antialiasing widens the kernel
    reach = math.ceil(width * (2 if filter == "bicubic" else 1))
    taps = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(taps - centres) / width
    weights = _cubic(distances) if filter == "bicubic" else np.maximum(1 - distances, 0)
    weights *= (taps >= 0) & (taps < given)
    weights = (weights / weights.sum(0)).astype(np.float32).reshape(taps.shape + (1,) * (-axis - 1))
    return np.asarray(sum(pixels.take(tap, axis, mode="clip") * weight for tap, weight in zip(taps, weights)))


def _cubic(x: Array) -> Array:
    a = CUBIC_COEFFICIENT
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (((x - 5) * x + 8) * x - 4), 0))
