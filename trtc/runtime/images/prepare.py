"""From pixels to a model's input, on the host. It is also the reference for an engine that does this itself."""

from __future__ import annotations

import attrs
import numpy as np

from trtc.runtime.images.description import Frames, Image
from trtc.runtime.images.resample import resample
from trtc.support.arrays import Array, numpy_dtype


def prepare(image: Image, pixels: Array) -> Array:
    """What the compiled model takes for one RGB or grey image, `[height, width, channels]`, less the batch axis."""
    if (frames := image.frames) is None:
        return _normalized(image, _fitted(image, pixels)[..., channel_order("rgb", image.channels)])
    pixels = _as_frame(image, frames, pixels)
    if frames.depth == 4:
        pixels = np.concatenate([pixels, np.full_like(pixels[..., :1], 255)], -1)
    return _laid_out(pixels[..., channel_order("rgba", frames.channels)], frames.layout, frames.dtype)


def from_frames(image: Image, frames: Frames, given: Array) -> Array:
    """What the original model takes, for what the compiled one is given."""
    pixels = given if frames.layout.endswith("C") else np.moveaxis(given, -3, -1)
    return _normalized(image, _fitted(image, pixels)[..., channel_order(frames.channels, image.channels)])


def channel_order(given: str, wanted: str) -> list[int]:
    return [0] if wanted == "grey" else [given.index(each) for each in wanted]


def _fitted(image: Image, pixels: Array) -> Array:
    if list(pixels.shape[-3:-1]) == image.size and not image.shorter:
        return pixels
    place, margins = image.placement(*pixels.shape[-3:-1]), [(0, 0)] * pixels.ndim
    for axis, size, length, start in zip((-3, -2), image.size, (place.height, place.width), (place.top, place.left)):
        pixels = resample(pixels, axis, length, range(max(-start, 0), min(length, size - start)), image.filter)
        margins[axis] = max(start, 0), max(size - start - length, 0)
    if image.filter == "bicubic":  # it overshoots at edges
        pixels = pixels.clip(0, 255)
    return np.pad(pixels, margins, constant_values=image.fill or 0)


def _as_frame(image: Image, frames: Frames, pixels: Array) -> Array:
    """An image that is not of the camera's size is made so."""
    if frames.size == image.size:
        return _fitted(image, pixels)
    if list(pixels.shape[:2]) == frames.size:
        return pixels
    if image.fit != "crop":
        return _fitted(attrs.evolve(image, size=frames.size), pixels)
    # Its own crop goes where the engine will crop the frame, so that it is not cropped twice.
    place, (high, wide) = image.placement(*frames.size), frames.size
    top, left = round(-place.top * high / place.height), round(-place.left * wide / place.width)
    rows = min(max(round(image.size[0] * high / place.height), 1), high - top)
    columns = min(max(round(image.size[1] * wide / place.width), 1), wide - left)
    shorter = image.shorter and max(round(image.shorter * high / place.height), rows, columns)
    window = _fitted(attrs.evolve(image, size=[rows, columns], shorter=shorter), pixels)
    return np.pad(window, [(top, high - top - rows), (left, wide - left - columns), (0, 0)], mode="edge")


def _normalized(image: Image, pixels: Array) -> Array:
    mean, scale = np.array(image.mean, np.float32), (1 / np.array(image.deviation)).astype(np.float32)
    return _laid_out((pixels - mean) * scale, image.layout, image.dtype)


def _laid_out(pixels: Array, layout: str, dtype: str) -> Array:
    if "int" in dtype and pixels.dtype.kind == "f":
        pixels = np.rint(pixels)
    return np.ascontiguousarray(pixels if layout.endswith("C") else np.moveaxis(pixels, -1, -3), numpy_dtype(dtype))
