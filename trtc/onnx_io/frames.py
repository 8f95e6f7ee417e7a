"""The preparation of an image as the first nodes of a graph, which then takes a camera's frames."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.rewrite.builder import Builder
from trtc.runtime.images.description import Frames, Image
from trtc.runtime.images.prepare import channel_order
from trtc.runtime.images.resample import CUBIC_COEFFICIENT
from trtc.runtime.manifest import ValueRange
from trtc.support.arrays import numpy_dtype

_FILTERS: dict[str, dict[str, object]] = {
    "linear": {"mode": "linear"},
    "antialias": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "bicubic": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": CUBIC_COEFFICIENT},
}


def declare_frames(original: ir.Value, frames: Frames) -> ir.Value:
    """The input that takes the place of `original`, with its name and its batch."""
    assert original.shape is not None
    sizes = {"N": original.shape[0], "H": frames.size[0], "W": frames.size[1], "C": frames.depth}
    shape = ir.Shape([sizes[letter] for letter in frames.layout])
    return ir.Value(name=original.name, type=ir.TensorType(_dtype(frames.dtype)), shape=shape)


def pixel_range(image: Image | None, name: str) -> ValueRange | None:
    """Frames of floats can have the type and shape of the original's input, which must not pass for them."""
    if image is None or image.frames is None or image.frames.dtype == "uint8" or name != image.input:
        return None
    return ValueRange(0, 255, "the engine normalizes images itself", "give it pixels, or image files")


def prepare_frames(b: Builder, given: ir.Value, image: Image, frames: Frames) -> ir.Value:
    """What the original model takes. The scale comes last, since zero padding does not keep it out of the weights."""
    b.name = f"{image.input}/prepare"
    x = b.cast(given, F32)
    is_batched = image.layout.startswith("N")
    x = x if is_batched else b.Unsqueeze(x, [0])
    x = b.Transpose(x, perm=[0, 3, 1, 2]) if frames.layout.endswith("C") else x
    x = x if frames.size == image.size else _fitted(b, x, image, frames)
    order = channel_order(frames.channels, image.channels)
    if frames.depth > len(order):
        x = b.Slice(x, [0], [len(order)], [1])
    # The statistics are put in the frames' order, so that a reversal comes after them and can be folded too.
    mean, scale = (np.array(each)[order, None, None] for each in (image.mean, 1 / np.array(image.deviation)))
    x = b.Sub(x, b.constant(mean.astype(np.float32))) if mean.any() else x
    x = b.Mul(x, b.constant(scale.astype(np.float32))) if (scale != 1).any() else x
    x = x if order == sorted(order) else b.Gather(x, order, axis=1)
    x = b.Transpose(x, perm=[0, 2, 3, 1]) if image.layout.endswith("C") else x
    return b.cast(x if is_batched else b.Squeeze(x, [0]), _dtype(image.dtype))


def _fitted(b: Builder, x: ir.Value, image: Image, frames: Frames) -> ir.Value:
    place, (rows, columns) = image.placement(*frames.size), image.size
    if [place.height, place.width] != frames.size:
        sizes = b.Concat(b.Slice(b.Shape(x), [0], [1]), [frames.depth, place.height, place.width], axis=0)
        x = b.Resize(x, None, None, sizes, **_FILTERS[image.filter])
    if [place.height, place.width] != image.size and image.fit == "crop":
        x = b.Slice(x, [-place.top, -place.left], [rows - place.top, columns - place.left], [2, 3])
    if image.filter == "bicubic":
        x = b.Clip(x, 0.0, 255.0)
    if [place.height, place.width] != image.size and image.fit == "letterbox":
        bottom, right = rows - place.height - place.top, columns - place.width - place.left
        x = b.Pad(x, [0, 0, place.top, place.left, 0, 0, bottom, right], float(image.fill or 0))
    return x


def _dtype(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(numpy_dtype(name))
