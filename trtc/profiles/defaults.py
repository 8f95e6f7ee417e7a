"""What a free dimension seems to be for, and the range that it gets when the user gives none."""

from __future__ import annotations

import re

import attrs

_MIN_WAVEFORM = 64  # a model that needs this many elements along its only long axis reads a waveform
_MAX_BOUND = 1 << 24  # a larger bound on a computed size says nothing of real ones
_STATE = re.compile(r"(state|[hc])[_\d]*(in|n)?")
_CACHE = re.compile(r"past|cache")
_WAVEFORM = re.compile(r"audio|wav|pcm|signal|input_values")


@attrs.frozen
class Role:
    """Defaults are generous, since an input outside them is refused. A large model gets one of the later `maxima`."""

    min: int
    opt: int
    maxima: tuple[int, ...]

    def max(self, thrift: int) -> int:
        return self.maxima[min(thrift, len(self.maxima) - 1)]


BATCH = Role(1, 1, (8, 8, 8, 8, 4, 2))
IMAGE_SIDE = Role(1, 224, (1920, 1344, 960, 640, 640, 640, 320))  # detectors resize to 1333, and pad
VOLUME_SIDE = Role(1, 64, (256, 192, 128, 128, 128, 128, 64))
CHANNELS = Role(1, 3, (2048, 1024, 512, 256, 256, 128, 64))
VOLUME_CHANNELS = Role(1, 3, (256, 128, 64, 32))
LENGTH = Role(1, 128, (512, 512, 512, 512, 512, 512, 128, 32))
PAST = Role(0, 128, (2048, 2048, 1024, 512, 512, 512, 128, 32))  # a decoder's cache, which is empty at the first step
FRAMES = Role(1, 256, (4096, 4096, 2048, 1024, 1024, 1024, 512))
SAMPLES = Role(1, 16000, (480000, 480000, 160000, 160000, 160000, 160000, 16000))
MOST_THRIFT = max(len(role.maxima) for role in (BATCH, IMAGE_SIDE, VOLUME_SIDE, LENGTH, FRAMES, SAMPLES)) - 1

# For the elements of a shape tensor, by the operand that they reach.
SIZE = Role(1, 8, (512, 256, 128, 64, 32, 16, 8))
SWITCH = Role(-(2**20), 0, (2**20,))  # only compared, so that its value sets no size
_FACTOR = Role(1, 1, (8, 8, 4, 4, 2))
ELEMENT_ROLES = {
    ("Pad", 1): Role(0, 1, (64, 32, 16, 8)),
    ("Range", 0): Role(0, 0, SIZE.maxima),
    ("Range", 1): LENGTH,
    ("Range", 2): _FACTOR,
    ("Slice", 1): Role(-512, 0, (512,)),
    ("Slice", 2): Role(-512, 512, (4096,)),
    ("Slice", 4): _FACTOR,
    ("Tile", 1): _FACTOR,
}


def computed_role(least: int, most: int) -> Role:
    """For a size that the model computes. If nothing bounds it, it gets that of 47 seconds of Piper's speech."""
    largest = most if most <= _MAX_BOUND else max(FRAMES.max(0), least)
    return Role(least, min(max(FRAMES.opt, least), largest), (largest,))


@attrs.frozen
class Axis:
    """A free axis of an input, as the file declares it."""

    input: str
    index: int
    rank: int
    label: str  # empty in place of a placeholder
    is_float: bool = False
    width: int = 1  # the product of the input's fixed sizes

    @property
    def is_named(self) -> bool:
        """Exporters number the labels that they make up: `unk__12`, `s77`, `x_dynamic_axes_1`."""
        return bool(self.label) and not self.label[-1].isdigit()

    def role(self, smallest: int = 1) -> Role:
        """`smallest` is the least size that the graph accepts."""
        name, label, is_last = self.input.lower(), self.label.lower(), self.index == self.rank - 1
        if re.search(r"batch|^(b|bs|bsz)$", label) or (label == "n" and self.index == 0 and self.rank > 2):
            return BATCH
        if "sample" in label and self.index > 0:
            return SAMPLES
        if self.is_float and is_last and self.rank in (2, 3) and self.width <= 2 and _WAVEFORM.search(name):
            return SAMPLES
        if self.is_float and is_last and self.rank <= 3 and smallest >= _MIN_WAVEFORM:
            return SAMPLES
        if _CACHE.search(label) and "+" not in label:
            return PAST
        if _CACHE.search(name) and not self.is_named and self.rank >= 4 and self.index == self.rank - 2:
            return PAST
        if re.search(r"seq|token", label):
            return FRAMES if self.is_float else LENGTH
        if re.search(r"node|edge|point", label):
            return FRAMES
        if re.search(r"channel|^c$", label) and self.rank >= 4:
            return CHANNELS if self.rank == 4 else VOLUME_CHANNELS
        if self.rank >= 5 and self.index > 0:
            return VOLUME_SIDE
        if re.search(r"height|width|^[hw]$", label) or (self.rank == 4 and self.index > 0):
            return IMAGE_SIDE
        if self.index == 0:
            counts_rows = self.rank == 1 or (self.rank == 2 and self.is_named)
            return LENGTH if counts_rows or re.search(r"len|time|frame|num|count|^[a-z]$", label) else BATCH
        if self.rank == 3 and self.index == 1 and _STATE.fullmatch(name):
            return BATCH  # a recurrent state is [layers, batch, width]
        return FRAMES if self.is_float else LENGTH
