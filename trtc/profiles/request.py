"""The sizes that the user asks for, and the flags that give them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypedDict, cast

import attrs

from trtc.errors import UsageError, suggest
from trtc.profiles.defaults import Hints
from trtc.support.arrays import Array

ShapesLike: TypeAlias = str | Mapping[str, Sequence[int]] | None
RangeLike: TypeAlias = str | int | Sequence[int]
DimsLike: TypeAlias = Mapping[str, RangeLike] | Iterable[str] | None

CORNER_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_LARGEST = 2**31 - 1
_NUMBER = r"-?[0-9]{1,10}"


@attrs.frozen
class Range:
    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return f"{self.min}:{self.opt}:{self.max}"


class ProfileSettings(TypedDict, total=False):
    """The keywords that describe one profile."""

    min_shapes: ShapesLike
    opt_shapes: ShapesLike
    max_shapes: ShapesLike
    dims: DimsLike
    batch: RangeLike | None


@attrs.frozen
class ShapeRequest:
    """Shapes by input name, as trtexec takes them, and ranges by dimension name, for the first profile."""

    min: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict)
    opt: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict)
    max: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict)
    dims: Mapping[str, Range] = attrs.field(factory=dict)
    batch: Range | None = None
    further: Sequence[ShapeRequest] = ()  # the profiles after the first; only the fields above count in them
    samples: Sequence[Mapping[str, Array]] = attrs.field(default=(), eq=False)  # inputs that the ranges must admit
    hints: Hints = attrs.field(factory=Hints, kw_only=True)
    allow_empty: bool = False  # with no range given, a size is otherwise at least 1
    is_fact: bool = True  # whether the analysis may take the ranges for granted
    trusts_names: bool = True  # whether axes of one name are one size, even if the graph does not line them up

    @classmethod
    def parse(
        cls,
        min_shapes: ShapesLike = None,
        opt_shapes: ShapesLike = None,
        max_shapes: ShapesLike = None,
        dims: DimsLike = None,
        batch: RangeLike | None = None,
    ) -> ShapeRequest:
        smallest, usual, largest = map(parse_shapes, (min_shapes, opt_shapes, max_shapes), CORNER_FLAGS)
        samples = None if batch is None else parse_range(batch, "--batch")
        if samples and samples.min < 1:
            raise UsageError(f"--batch: {samples} must start at 1 or more")
        return cls(smallest, usual, largest, parse_dims(dims), samples)

    @classmethod
    def read(cls, common: ProfileSettings, profiles: Sequence[ProfileSettings] = ()) -> ShapeRequest:
        """One profile for each of `profiles`, which take from `common` whatever they leave out."""
        known = sorted(ProfileSettings.__optional_keys__)
        if unknown := [name for each in profiles for name in each if name not in known]:
            raise TypeError(f'unknown keyword "{unknown[0]}" in a profile' + suggest(unknown[0], known))
        shared = cast(ProfileSettings, {name: value for name, value in common.items() if name in known})
        base, *own = (cls.parse(**each) for each in (shared, *profiles))
        first, *further = [base._overridden(each) for each in own] or [base]
        return attrs.evolve(first, further=further)

    @property
    def profiles(self) -> list[ShapeRequest]:
        return [self, *self.further]

    def with_dims(self, dims: Mapping[str, Range]) -> ShapeRequest:
        """With these ranges too, in every profile."""
        return self.mapped(lambda profile: attrs.evolve(profile, dims={**profile.dims, **dims}))

    @property
    def corners(self) -> tuple[Mapping[str, tuple[int, ...]], ...]:
        return self.min, self.opt, self.max

    def mapped(self, change: Callable[[ShapeRequest], ShapeRequest]) -> ShapeRequest:
        """With `change` made to every profile."""
        return attrs.evolve(change(self), further=[change(each) for each in self.further])

    def _overridden(self, own: ShapeRequest) -> ShapeRequest:
        smallest, usual, largest = ({**mine, **theirs} for mine, theirs in zip(self.corners, own.corners))
        return ShapeRequest(smallest, usual, largest, {**self.dims, **own.dims}, own.batch or self.batch)


def check_input_names(flag: str, given: Iterable[str], names: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f'{flag}: the model has no input "{unknown[0]}"' + suggest(unknown[0], names))


def parse_shapes(given: ShapesLike, flag: str) -> dict[str, tuple[int, ...]]:
    """`a:1x3x8,b:1`. The last colon splits, so a name may hold colons; it may be quoted, and then hold commas."""
    if not isinstance(given, str):
        return {name: tuple(map(int, shape)) for name, shape in (given or {}).items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for entry in filter(None, map(str.strip, re.findall(r"""\s*(?:'[^']*'|"[^"]*")?[^,]*""", given))):
        name, colon, sizes = (part.strip() for part in entry.rpartition(":"))
        if not (colon and name and re.fullmatch(rf"(scalar|{_NUMBER}(\s*[xX]\s*{_NUMBER})*)?", sizes)):
            raise UsageError(f'{flag}: cannot read "{entry}"; write NAME:1x3x224x224, with commas between inputs')
        if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
            name = name[1:-1]
        if name in shapes:
            raise UsageError(f'{flag} names "{name}" twice')
        shapes[name] = tuple(map(int, re.findall(_NUMBER, sizes)))
    return shapes


def parse_dims(given: DimsLike) -> dict[str, Range]:
    """Entries `NAME=MIN:OPT:MAX`, or a mapping from names to ranges."""
    if isinstance(given, Mapping):
        return {name: parse_range(value, f"--dim {name}") for name, value in given.items()}
    ranges: dict[str, Range] = {}
    for entry in [given] if isinstance(given, str) else given or ():
        name, equals, value = (part.strip() for part in entry.rpartition("="))
        if not (equals and name):
            raise UsageError(f'--dim: cannot read "{entry}"; write NAME=MIN:OPT:MAX')
        if name in ranges:
            raise UsageError(f'--dim names "{name}" twice')
        ranges[name] = parse_range(value, f"--dim {name}")
    return ranges


def parse_range(given: RangeLike, flag: str) -> Range:
    """`MIN:OPT:MAX`; `MIN:MAX`, tuned for the largest; or one fixed size."""
    parts = given.split(":") if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    numbers = [str(part).strip() for part in parts]
    if not 1 <= len(numbers) <= 3 or not all(re.fullmatch(_NUMBER, each) for each in numbers):
        raise UsageError(f'{flag}: cannot read "{given}"; write MIN:OPT:MAX, as in 1:4:8')
    sizes = list(map(int, numbers))
    found = Range(sizes[0], sizes[min(1, len(sizes) - 1)], sizes[-1])
    if not -_LARGEST <= found.min <= found.opt <= found.max <= _LARGEST:
        raise UsageError(f"{flag}: {found} must have MIN <= OPT <= MAX <= {_LARGEST}")
    return found
