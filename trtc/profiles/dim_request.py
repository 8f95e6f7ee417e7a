"""What the user asked of one dynamic dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from trtc.analysis.dims import Symbol
from trtc.profiles.defaults import SIZE, Axis, Role

Asked: TypeAlias = tuple[int | None, ...]  # a minimum, an optimum and a maximum; None leaves the choice to trtc


@attrs.frozen
class RequestedRange:
    asked: Sequence[Asked]  # in each profile
    place: Axis | Role = SIZE  # the first axis that has it; for an element of a shape tensor, what it is used as
    seen: tuple[int, ...] = ()  # its sizes in the user's sample inputs
    ceiling: int | None = None  # a default maximum that a rewrite relies on
    is_computed: bool = False  # by the model, and not read off an input
    namesake: Symbol | None = None  # the first of several axes with its name, whose role they all take

    @property
    def stated(self) -> list[int]:
        return [size for asked in self.asked for size in asked if size is not None]

    @property
    def least(self) -> int | None:
        """The smallest size in any profile, if each one states its minimum."""
        return None if any(asked[0] is None for asked in self.asked) else min(self.stated)

    @property
    def most(self) -> int | None:
        return None if any(asked[2] is None for asked in self.asked) else max(self.stated)

    def role(self, smallest: int = 1) -> Role:
        return self.place if isinstance(self.place, Role) else self.place.role(smallest)

    def merged(self, other: RequestedRange) -> RequestedRange | None:
        """One requested range for two axes, unless the user gave them different sizes."""
        profiles = [list(zip(mine, theirs)) for mine, theirs in zip(self.asked, other.asked)]
        if any(None not in pair and pair[0] != pair[1] for pairs in profiles for pair in pairs):
            return None
        if self.seen and other.seen and self.seen != other.seen:
            return None
        asked = [tuple(theirs if mine is None else mine for mine, theirs in pairs) for pairs in profiles]
        return attrs.evolve(self, asked=asked, seen=self.seen or other.seen) if all(map(in_order, asked)) else None


Requests: TypeAlias = Mapping[Symbol, RequestedRange]


def in_order(asked: Asked) -> bool:
    stated = [size for size in asked if size is not None]
    return stated == sorted(stated)
