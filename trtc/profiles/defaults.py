"""What a dynamic dimension seems to be for, and the range that it gets when the user gives none."""

from __future__ import annotations

import re
from collections.abc import Callable

import attrs

_MAX_BOUND = 1 << 24  # a larger bound on a computed size says nothing of real ones


@attrs.frozen
class Role:
    """Defaults are generous, since an input outside them is refused.

    Where the maxima would make a tensor too large, all dimensions go to the next shrink level together.
    """

    min: int
    opt: int
    maxima: tuple[int, ...]  # by shrink level; the last holds for the levels after it

    def max(self, shrink_level: int = 0) -> int:
        return self.maxima[min(shrink_level, len(self.maxima) - 1)]


LAST_SHRINK_LEVEL = 7

# fmt: off
#                       min    opt   max at shrink level 0, 1, 2, ...
BATCH           = Role(   1,     1, (     8,      4,      4,      2))  # few need 8, and many need large inputs
IMAGE_SIDE      = Role(   1,   224, (  1920,   1920,   1344,   1344,   1024,    640,   320))  # detectors pad 1333
LATENT_SIDE     = Role(   1,    64, IMAGE_SIDE.maxima)
VOLUME_SIDE     = Role(   1,    64, (   256,    256,    192,    192,    128,    128,    64))
CHANNELS        = Role(   1,     3, (  2048,   1024,    512,    256,    256,    128,    64))
VOLUME_CHANNELS = Role(   1,     3, (   256,    128,     64,     32))
LENGTH          = Role(   1,   128, (   512,    512,    512,    512,    512,    512,   128, 32))
PROMPTS         = Role(   1,     2, LENGTH.maxima)  # clicks on an image
PAST            = Role(   0,   128, (  2048,   2048,   2048,   2048,   1024,    512,   128, 32))  # a KV cache
FRAMES          = Role(   1,   256, (  4096,   4096,   4096,   4096,   2048,   1024,   512))
POINTS          = Role(   1,  1024, (262144, 262144, 131072, 131072,  32768,  16384,  4096))  # of a lidar's sweep
SAMPLES         = Role(   1, 16000, (480000, 480000, 480000, 480000, 160000, 160000, 16000))  # of a waveform
# The elements of a shape tensor:
SIZE            = Role(   1,     8, (   512,    256,    128,     64,     32,     16,     8))
_FACTOR         = Role(   1,     1, (     8,      8,      4,      4,      2))
_PADDING        = Role(   0,     1, (    64,     32,     16,      8))
# fmt: on
SWITCH = Role(-(2**20), 0, (2**20,))  # only compared, so that its value sets no size

# By the operand that the elements reach; SIZE for any other.
ELEMENT_ROLES = {
    ("Pad", 1): _PADDING,
    ("Range", 0): Role(0, 0, SIZE.maxima),
    ("Range", 1): LENGTH,
    ("Range", 2): _FACTOR,
    ("Slice", 1): Role(-512, 0, (512,)),
    ("Slice", 2): Role(-512, 512, (4096,)),
    ("Slice", 4): _FACTOR,
    ("Tile", 1): _FACTOR,
}


def computed_role(least: int, most: int) -> Role:
    """For a size that the model computes. If nothing bounds it, it is taken for a number of audio frames."""
    largest = most if most <= _MAX_BOUND else max(FRAMES.max(), least)
    return Role(least, min(max(FRAMES.opt, least), largest), (largest,))


@attrs.frozen
class Hints:
    """What the model is known to be meant for."""

    image: tuple[int, int] | None = None  # height and width
    positions: int | None = None  # the most tokens


@attrs.frozen
class Axis:
    """A dynamic axis of an input, as the file declares it."""

    input: str
    index: int
    rank: int
    label: str  # empty in place of a placeholder
    is_float: bool = False
    width: int = 1  # the product of the input's fixed sizes
    is_last: bool = False  # of its dynamic axes
    hints: Hints = Hints()

    @property
    def is_named(self) -> bool:
        """Exporters number the labels that they make up: `unk__12`, `s77`, `x_dynamic_axes_1`."""
        return bool(self.label) and not self.label[-1].isdigit()

    @property
    def is_float_row(self) -> bool:
        return self.is_float and self.index == self.rank - 1

    def role(self, smallest: int = 1) -> Role:
        """`smallest` is the least size that the graph accepts."""
        role = next(guess.role for guess in _GUESSES if guess.fits(self, smallest))
        if role == IMAGE_SIDE and self.hints.image:
            label = self.label.lower()
            side = self.hints.image[not re.search("height|^h$", label) and (self.is_last or "width" in label)]
            return Role(role.min, side, tuple(max(each, side) for each in role.maxima))
        if role in (LENGTH, PAST) and self.hints.positions:
            most = self.hints.positions - (role == PAST)  # the new token needs a position too
            return Role(role.min, min(role.opt, most), tuple(min(each, most) for each in role.maxima))
        return role


@attrs.frozen
class _Guess:
    role: Role
    label: str = ""  # a regular expression to find in the dimension's name, in lower case
    where: Callable[[Axis], bool] = lambda axis: True
    input: str = ""  # and one to find in the input's name
    least: int | None = None  # the graph accepts no smaller size

    def fits(self, axis: Axis, smallest: int) -> bool:
        names_match = re.search(self.label, axis.label.lower()) and re.search(self.input, axis.input.lower())
        return bool(names_match) and self.where(axis) and (self.least is None or smallest >= self.least)


# The first row that fits decides.
# fmt: off
_GUESSES = (
    _Guess(BATCH,           "batch|^(b|bs|bsz)$"),
    _Guess(PROMPTS,         "",            lambda a: a.index > 0 and a.width <= 2,
                                           input="(^|_)(point_(coord|label)|input_(point|label))"),
    _Guess(POINTS,          "point",       lambda a: a.is_float and a.width >= 3),
    _Guess(POINTS,          "",            lambda a: a.is_float and a.rank <= 3 and a.width >= 3 and a.is_last
                                                     and (a.index > 0 or a.rank == 2), input="point|lidar|cloud"),
    _Guess(BATCH,           "^n$",         lambda a: a.index == 0 and a.rank > 2),
    _Guess(SAMPLES,         "sample",      lambda a: a.index > 0),
    _Guess(SAMPLES,         "",            lambda a: a.is_float_row and a.rank in (2, 3) and a.width <= 2,
                                           input="audio|wav|pcm|signal|input_values"),
    _Guess(SAMPLES,         "",            lambda a: a.is_float_row and a.rank <= 3, least=64),
    _Guess(PAST,            "past|cache",  lambda a: "+" not in a.label),
    _Guess(PAST,            "",            lambda a: not a.is_named and a.rank >= 4 and a.index == a.rank - 2,
                                           input="past|cache"),
    _Guess(FRAMES,          "seq|token",   lambda a: a.is_float),
    _Guess(LENGTH,          "seq|token"),
    _Guess(FRAMES,          "node|edge|point"),
    _Guess(CHANNELS,        "channel|^c$", lambda a: a.rank == 4),
    _Guess(VOLUME_CHANNELS, "channel|^c$", lambda a: a.rank >= 5),
    _Guess(VOLUME_SIDE,     "",            lambda a: a.index > 0 and a.rank >= 5),
    _Guess(LATENT_SIDE,     "",            lambda a: a.index > 1 and a.rank == 4 and a.width >= 4,
                                           input="latent|^sample$|^hidden_states$"),
    _Guess(IMAGE_SIDE,      "height|width|^[hw]$"),
    _Guess(IMAGE_SIDE,      "",            lambda a: a.index > 0 and a.rank == 4),
    _Guess(LENGTH,          "",            lambda a: a.index == 0 and (a.rank == 1 or (a.rank == 2 and a.is_named))),
    _Guess(LENGTH,          "len|time|frame|num|count|^[a-z]$", lambda a: a.index == 0),
    _Guess(BATCH,           "",            lambda a: a.index == 0),
    _Guess(BATCH,           "",            lambda a: a.index == 1 and a.rank == 3,  # [layers, batch, hidden]
                                           input=r"^(state|[hc])[_\d]*(in|n)?$"),
    _Guess(FRAMES,          "",            lambda a: a.is_float),
    _Guess(LENGTH),
)
# fmt: on
