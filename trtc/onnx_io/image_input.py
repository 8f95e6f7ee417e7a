"""`--image`: the user's description of an image input, completed from the model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError, suggest
from trtc.ir.dtypes import FLOATS, INTEGERS, LIMITS, dtype_name
from trtc.profiles.request import Range, ShapeRequest
from trtc.runtime.images.description import Frames, Image

# Texts such as "imagenet,crop=256" and "mean=0.5,0.5,0.5", or the same words as a mapping.
ImageLike: TypeAlias = str | Iterable[str] | Mapping[str, Any] | None

_STATISTICS = {
    "imagenet": ("0.485,0.456,0.406", "0.229,0.224,0.225"),
    "clip": ("0.48145466,0.4578275,0.40821073", "0.26862954,0.26130258,0.27577711"),
}
_CHOICES = {  # the first is the default
    "fit": ("stretch", "crop", "letterbox"),
    "filter": ("linear", "antialias", "bicubic"),
    "channels": ("rgb", "bgr", "grey"),
    "layout": ("nchw", "nhwc"),
    "statistics": tuple(_STATISTICS),
}
_VALUED = ("input", "size", "mean", "std", "range")
_MAYBE_VALUED = ("crop", "letterbox", "frames")
_WORDS = (*(word for words in _CHOICES.values() for word in words), *_VALUED, "frames", "deepstream")
_SPELLINGS = {"gray": "grey", "deviation": "std", "resize": "stretch", "bilinear": "linear", "frame": "frames"}
_FILL, _LONGEST_SIDE = 114, 16384


def read_image(given: ImageLike, inputs: Sequence[ir.Value]) -> Image | None:
    """`inputs` are those that are fed at run time."""
    if not (words := _words(given)):
        return None
    chosen = {kind: _choice(words, options) for kind, options in _CHOICES.items()}
    value = _input(inputs, words.get("input"))
    assert value.dtype is not None
    layout = _layout(value, chosen["layout"])
    fixed = dict(zip(layout, _sizes(value)))
    channels = chosen["channels"] or ("grey" if fixed["C"] == 1 else "rgb")
    depth = 1 if channels == "grey" else 3
    if fixed["C"] not in (None, depth):
        raise UsageError(f'--image: {channels} has {depth} channels, and "{value.name}" has {fixed["C"]}')
    size = _size(value, [fixed["H"], fixed["W"]], words.get("size"))
    image = Image(
        value.name or "",
        dtype_name(value.dtype),
        layout,
        size,
        channels,
        *_statistics(words, chosen["statistics"], channels, value.dtype),
        chosen["fit"] or "stretch",
        chosen["filter"] or "linear",
        shorter=_whole("crop", words["crop"], max(size), _LONGEST_SIDE) if words.get("crop") else None,
        fill=_whole("letterbox", words["letterbox"] or str(_FILL), 0, 255) if "letterbox" in words else None,
    )
    # DeepStream gives floats, and has one scale for all channels.
    for_deepstream = "deepstream" in words
    if "frames" in words or (for_deepstream and len(set(image.deviation)) > 1):
        if value.dtype not in FLOATS:
            raise UsageError(f'--image: frames are for a model that takes floats, and "{value.name}" is {image.dtype}')
        return attrs.evolve(image, frames=_frames(image, words.get("frames", ""), for_deepstream))
    return image


def with_image_size(request: ShapeRequest, image: Image, declared: ir.Value) -> ShapeRequest:
    """Dynamic sides and channels are fixed at the image's, unless the user gave them ranges."""
    sizes = dict(zip("HWC", (*image.size, len(image.mean))))

    def pin(profile: ShapeRequest) -> ShapeRequest:
        if any(image.input in shapes for shapes in profile.corners):
            return profile
        pinned = {
            f"{image.input}.{axis}": Range(*[sizes[letter]] * 3)
            for axis, (letter, dim) in enumerate(zip(image.layout, declared.shape or ()))
            if letter in sizes and _sizes(declared)[axis] is None and str(dim) not in profile.dims
        }
        return attrs.evolve(profile, dims={**pinned, **profile.dims})

    return request if image.frames else request.mapped(pin)


def smallest_batch(request: ShapeRequest, image: Image, declared: ir.Value) -> int:
    """The fewest images that the first profile is asked to take."""
    if not image.layout.startswith("N") or declared.shape is None:
        return 1
    spans = request.dims.get(f"{image.input}.0"), request.batch, request.dims.get(str(declared.shape[0]))
    asked = [*request.min.get(image.input, ())[:1], *(span.min for span in spans if span), _sizes(declared)[0] or 1]
    return max(asked[0], 1)


def _words(given: ImageLike) -> dict[str, str]:
    """Each word with its value, which is empty if it has none."""
    if isinstance(given, Mapping):
        pairs = [(key, _text(key, value)) for key, value in given.items() if value is not False and value is not None]
    else:
        text = given if isinstance(given, str) else ",".join(given or ())
        # A comma before a number continues a list.
        entries = re.split(r"[,\s]+(?=[^-+.\d,\s])", re.sub(r"\s*=\s*", "=", text).strip(", \t\r\n"))
        pairs = [(key, value) for key, _, value in (each.partition("=") for each in entries if each)]
    words: dict[str, str] = {}
    for key, value in pairs:
        if (word := _SPELLINGS.get(key.lower(), key.lower())) not in _WORDS:
            raise UsageError(f'--image: unknown word "{key}"' + suggest(key, _WORDS))
        if word in words:
            raise UsageError(f"--image: {word} is given twice")
        if word not in _MAYBE_VALUED and bool(value) != (word in _VALUED):
            raise UsageError(f"--image: {key} takes no value" if value else f"--image: {key} needs a value: {key}=...")
        words[word] = value
    return words


def _text(key: str, value: Any) -> str:
    return "" if value is True else ("x" if key in ("size", "frames") else ",").join(map(str, np.ravel(value)))


def _choice(words: Mapping[str, str], options: Sequence[str]) -> str | None:
    if len(given := [each for each in options if each in words]) > 1:
        raise UsageError(f"--image: choose one of {' and '.join(given)}")
    return given[0] if given else None


def _sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape or ()]


def _layouts(value: ir.Value) -> list[str]:
    """Those that the input's shape allows. Fixed channels rule out dynamic ones."""
    sizes = _sizes(value)
    if len(sizes) not in (3, 4) or not isinstance(value.type, ir.TensorType) or value.dtype not in FLOATS | INTEGERS:
        return []
    depths = {"N" * (len(sizes) - 3) + "CHW": sizes[-3], "N" * (len(sizes) - 3) + "HWC": sizes[-1]}
    return next(filter(None, ([each for each in depths if depths[each] == depth] for depth in (3, 1, None))), [])


def _input(inputs: Sequence[ir.Value], name: str | None) -> ir.Value:
    by_name = {value.name or "": value for value in inputs}
    if name is not None and name not in by_name:
        raise UsageError(f'--image: the model has no input "{name}"' + suggest(name, by_name))
    considered = [by_name[name]] if name else inputs
    if not (found := [value for value in considered if _layouts(value)]):
        shapes = ", ".join(f'"{value.name}" is {value.shape}' for value in considered[:4]) or "it has no input"
        raise UsageError(f"--image: an image has 1 or 3 channels, before or after its height and width, and {shapes}")
    found = [value for value in found if len(_sizes(value)) == 4] or found  # a mask has three axes
    if len(found) > 1:
        names = ", ".join(f'"{value.name}"' for value in found)
        raise UsageError(f"--image: {names} could each be the image; choose one with input=NAME")
    return found[0]


def _layout(value: ir.Value, asked: str | None) -> str:
    if asked:
        return asked.upper()[-len(_sizes(value)) :]
    layouts = _layouts(value)
    named = [each for each in layouts if re.search("chan|^c$", str((value.shape or ())[each.index("C")]).lower())]
    if len(named or layouts) > 1:
        raise UsageError(f'--image: "{value.name}" is {value.shape}, which does not show its layout; add nchw or nhwc')
    return (named or layouts)[0]


def _size(value: ir.Value, fixed: Sequence[int | None], text: str | None) -> list[int]:
    if text is None:
        if not all(fixed):
            raise UsageError(f'--image: "{value.name}" is {value.shape}, so give its size, as in size=480x640')
        return [each or 0 for each in fixed]
    size = _sides("size", text)
    if any(own not in (None, each) for own, each in zip(fixed, size)):
        raise UsageError(f'--image: "{value.name}" is {value.shape}, which size={text} (HEIGHTxWIDTH) does not fit')
    return size


def _sides(word: str, text: str) -> list[int]:
    if not re.fullmatch(r"\d+([xX]\d+)?", text):
        raise UsageError(f'--image: cannot read "{word}={text}"; write HEIGHTxWIDTH, as in {word}=720x1280')
    sides = [_whole(word, each, 1, _LONGEST_SIDE) for each in text.lower().split("x")]
    return [sides[0], sides[-1]]


def _whole(word: str, text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise UsageError(f'--image: {word} takes a whole number from {least} to {most}, not "{text}"')
    return int(text)


def _statistics(
    words: Mapping[str, str], preset: str | None, channels: str, dtype: ir.DataType
) -> tuple[list[float], list[float]]:
    """The mean and deviation, for pixels from 0 to 255."""
    if preset and words.keys() & {"mean", "std", "range"}:
        raise UsageError(f"--image: {preset} sets mean, std and range; give it or them")
    if preset and channels == "grey":
        raise UsageError(f"--image: {preset} is for colour, and the model takes grey; give mean and std")
    texts = _STATISTICS[preset] if preset else (words.get("mean", "0"), words.get("std", "1"))
    mean, std = (_numbers(word, text, 1 if channels == "grey" else 3) for word, text in zip(("mean", "std"), texts))
    if preset and channels == "bgr":
        mean, std = mean[::-1], std[::-1]
    if min(std) <= 0:
        raise UsageError("--image: std must be above 0")
    in_bytes = dtype in INTEGERS or max(*mean, *std) > 1
    unit = 255 / _whole("range", words.get("range", "255" if in_bytes else "1"), 1, 255)
    mean, std = ([float(f"{each * unit:.10g}") for each in values] for values in (mean, std))
    ends = [(pixel - centre) / spread for centre, spread in zip(mean, std) for pixel in (0, 255)]
    if dtype in INTEGERS and not LIMITS[dtype][0] <= min(ends) <= max(ends) <= LIMITS[dtype][1]:
        raise UsageError(f"--image: this gives {min(ends):g} to {max(ends):g}, and the model takes {dtype_name(dtype)}")
    return mean, std


def _numbers(word: str, text: str, count: int) -> list[float]:
    try:
        numbers = [float(each) for each in re.split(r"[,\s]+", text)]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, count) or not all(map(math.isfinite, numbers)):
        raise UsageError(f'--image: {word} takes one number, or one for each of {count} channels, not "{text}"')
    return numbers * (count // len(numbers))


def _frames(image: Image, text: str, are_floats: bool) -> Frames:
    """`text` has any of a size, a channel order and `float`, between colons."""
    orders = ["grey"] if image.channels == "grey" else ["rgb", "bgr", "rgba", "bgra"]
    size, channels = image.size, orders[0]
    for part in filter(None, text.lower().split(":")):
        if part[0].isdigit():
            size = _sides("frames", part)
        elif _SPELLINGS.get(part, part) in orders:
            channels = _SPELLINGS.get(part, part)
        elif part == "float":
            are_floats = True
        else:
            raise UsageError(f'--image: frames cannot be "{part}"' + suggest(part, [*orders, "float"]))
    dtype, layout = ("float32", "NCHW") if are_floats else ("uint8", "NHWC")
    return Frames(size, channels, dtype, layout[-len(image.layout) :])
