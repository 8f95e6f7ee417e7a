"""How an image becomes a model's input."""

from __future__ import annotations

import attrs


@attrs.frozen
class Placement:
    """An image is resized to `height` by `width`, and its corner put at `top`, `left`. They are negative in a crop."""

    height: int
    width: int
    top: int
    left: int


@attrs.frozen
class Frames:
    """What an engine takes that prepares images itself: pixels from 0 to 255."""

    size: list[int]  # height and width
    channels: str  # rgb, bgr, rgba, bgra or grey
    dtype: str
    layout: str

    @property
    def depth(self) -> int:
        return 1 if self.channels == "grey" else len(self.channels)


@attrs.frozen
class Image:
    """The original model takes `(pixel - mean) / deviation`, for pixels from 0 to 255."""

    input: str
    dtype: str
    layout: str  # NCHW, NHWC, CHW or HWC
    size: list[int]  # height and width
    channels: str  # rgb, bgr or grey, which is the order of `mean` and `deviation` too
    mean: list[float]
    deviation: list[float]
    fit: str  # stretch, crop or letterbox
    filter: str  # linear, antialias or bicubic
    shorter: int | None = None  # what the shorter side is resized to before a crop
    fill: int | None = None  # the pixels around a letterbox
    frames: Frames | None = None

    def placement(self, height: int, width: int) -> Placement:
        """Where an image of this size lies in the model's input. It rounds as torchvision and Ultralytics do."""
        rows, columns = self.size
        if self.fit == "stretch":
            return Placement(rows, columns, 0, 0)
        if self.fit == "letterbox":
            scale = min(rows / height, columns / width)
            high, wide = max(round(height * scale), 1), max(round(width * scale), 1)
            return Placement(high, wide, (rows - high) // 2, (columns - wide) // 2)
        new, old = (rows, height) if rows * width >= columns * height else (columns, width)
        if self.shorter:
            new, old = self.shorter, min(height, width)
        high, wide = height * new // old, width * new // old
        return Placement(high, wide, -round((high - rows) / 2), -round((wide - columns) / 2))

    def describe(self) -> list[str]:
        fit = {
            "stretch": "stretched",
            "crop": f"resized to a shorter side of {self.shorter} and cropped" if self.shorter else "cropped",
            "letterbox": f"letterboxed with {self.fill}",
        }[self.fit]
        mean, deviation = map(_numbers, (self.mean, self.deviation))
        steps = [
            f"{fit} to {_sides(self.size)} ({self.filter})",
            f"{self.channels.upper()}, (pixel - {mean}) / {deviation}, {self.layout}",
        ]
        if (frames := self.frames) is None:
            return [f'"{self.input}" takes an image {steps[0]}', f"as {steps[1]}"]
        taken = f"{frames.dtype} {frames.layout} {frames.channels.upper()} frames of {_sides(frames.size)}"
        resized = [] if frames.size == self.size else [f"in the engine they are {steps[0]}"]
        return [f'"{self.input}" now takes {taken}, from 0 to 255', *resized, f"the engine makes them {steps[1]}"]


def _sides(size: list[int]) -> str:
    return f"{size[0]} high by {size[1]} wide"


def _numbers(values: list[float]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else f"[{', '.join(f'{each:g}' for each in values)}]"
