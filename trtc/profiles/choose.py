"""Choosing a range for each free dimension, within what the user asks and what the graph demands."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Demand
from trtc.errors import UsageError
from trtc.profiles.explain import refusal
from trtc.profiles.request import Range
from trtc.profiles.roles import BATCH, MOST_THRIFT, Axis, Role
from trtc.profiles.solve import Group, Side, decidable, holds, involved, linked_groups, solve
from trtc.profiles.wish import Wish

Profile: TypeAlias = dict[Symbol, Range]

_CORNERS: tuple[tuple[str, Side], ...] = (("minimum", "above"), ("optimum", "either"), ("maximum", "below"))
# Default maxima keep every tensor within this many elements: a quarter of TensorRT's limit, and 2 GiB of floats.
_LARGEST_TENSOR = 2**29
_ROUND = 16


class RangeRefused(UsageError):
    """The graph does not accept sizes that the user asked for."""


def choose_profiles(
    wishes: Mapping[Symbol, Wish], demands: Iterable[Demand], volumes: Collection[Dim], count: int
) -> list[Profile]:
    """Ranges whose smallest, usual and largest shapes the graph accepts. `volumes` count its tensors' elements."""
    usable = decidable(demands, wishes)
    groups = _groups(wishes, usable)
    known = [each for each in volumes if dims.sources(each) <= wishes.keys()]
    return [_Chooser(wishes, usable, groups, index, count).profile(known) for index in range(count)]


def sample_sizes(ranges: Profile, wishes: Mapping[Symbol, Wish], demands: Iterable[Demand]) -> list[dict[Symbol, int]]:
    """Small sizes that differ from one dimension to the next, so that mixing two up shows; then the smallest."""
    usable = decidable(demands, ranges)
    groups = _groups({symbol: wishes[symbol] for symbol in ranges}, usable)
    for symbol, span in ranges.items():
        usable += [Demand(">=", symbol.dim, span.min, ""), Demand(">=", span.max, symbol.dim, "")]
    samples: list[dict[Symbol, int]] = []
    for batch_step, step in ((1, 10), (2, 37), (0, 0)):
        wanted = []
        for index, group in enumerate(groups):
            span = ranges[group[0]]
            if span.min < 0:
                size = span.opt + batch_step if step else span.min
            elif span.max <= BATCH.max(0) or _role(group, wishes) == BATCH:
                size = span.min + batch_step
            else:
                size = span.min + step + (step > 0) * (3 * index + span.min // 2)
            wanted.append((group, size))
        if (sizes := solve(wanted, {}, usable, "either")) not in samples:
            samples.append(sizes)
    return samples


def _groups(wishes: Mapping[Symbol, Wish], demands: Sequence[Demand]) -> list[Group]:
    """The linked dimensions. A mask that the graph ties to nothing, as it only sums it, goes with what it masks."""
    tied = {symbol for demand in demands if len(involved(demand)) > 1 for symbol in involved(demand)}
    axes = {symbol: wish.place for symbol, wish in wishes.items() if isinstance(wish.place, Axis)}
    masks = {symbol: axis for symbol, axis in axes.items() if "mask" in axis.input.lower() and not axis.is_float}
    likely = []
    for symbol, mask in masks.items():
        alike = [
            each
            for each in axes.keys() - masks.keys()
            if (axes[each].index, axes[each].rank) == (mask.index, mask.rank)
        ]
        if symbol not in tied and len(alike) == 1:
            likely.append(Demand("==", symbol.dim, alike[0].dim, ""))
    return linked_groups(list(wishes), [*demands, *likely])


def _role(group: Group, wishes: Mapping[Symbol, Wish]) -> Role:
    """That of the input with the most axes, which says most: `length[n]` follows `audio[n, 80, frames]`."""
    telling = max(group, key=lambda symbol: getattr(wishes[symbol].place, "rank", 0))
    return wishes[telling].role(telling.lo)


@attrs.frozen
class _Chooser:
    """Chooses profile `index` of `count`."""

    wishes: Mapping[Symbol, Wish]
    demands: Sequence[Demand]
    groups: Sequence[Group]
    index: int
    count: int

    def profile(self, volumes: Sequence[Dim]) -> Profile:
        smallest = self._corner(0, [self._wanted(group, 0).min for group in self.groups])
        largest = self._largest(volumes)
        usual = self._corner(1, [self._usual(group, smallest[group[0]], largest[group[0]]) for group in self.groups])
        spans = {symbol: (smallest[symbol], max(smallest[symbol], largest[symbol])) for symbol in self.wishes}
        ranges = {symbol: Range(lo, min(max(usual[symbol], lo), hi), hi) for symbol, (lo, hi) in spans.items()}
        return ranges | {symbol: Range(*[usual[symbol]] * 3) for symbol in self._without_room(ranges, usual)}

    def _without_room(self, ranges: Profile, usual: Mapping[Symbol, int]) -> Iterator[Symbol]:
        """Those that no range with valid corners was found for, as for the factors of a fixed volume."""
        corners = [{symbol: attrs.astuple(span)[at] for symbol, span in ranges.items()} for at in range(len(_CORNERS))]
        for demand in self.demands:
            wishes = [self.wishes[symbol] for symbol in involved(demand)]
            is_open = all(len({*wish.stated, *wish.seen}) <= 1 for wish in wishes)
            if is_open and holds(demand, usual) and not all(holds(demand, sizes) for sizes in corners):
                yield from (each for group in self.groups if involved(demand).intersection(group) for each in group)

    def _largest(self, volumes: Sequence[Dim]) -> dict[Symbol, int]:
        """The most generous maxima at which the tensors stay within bounds. If none do, thrift is no help."""
        tried: dict[tuple[int, ...], dict[Symbol, int]] = {}
        for thrift in range(MOST_THRIFT + 1):
            if (wanted := tuple(self._wanted(group, thrift).max for group in self.groups)) not in tried:
                sizes = tried[wanted] = self._corner(2, wanted)
                if all(holds(Demand(">=", _LARGEST_TENSOR, volume, ""), _floats(sizes)) for volume in volumes):
                    return sizes
        return next(iter(tried.values()))

    def _usual(self, group: Group, lo: int, hi: int) -> int:
        wanted = self._wanted(group, 0).opt
        if wanted <= hi or lo < 1:
            return wanted
        # The graph takes only a narrow band, and was most likely trained on a round size inside it.
        return min(max(round(math.sqrt(lo * hi) / _ROUND) * _ROUND, lo), hi) if lo >= _ROUND else hi

    def _wanted(self, group: Group, thrift: int) -> Range:
        members, role = [self.wishes[symbol] for symbol in group], _role(group, self.wishes)
        seen = [size for wish in members for size in wish.seen]
        corners = zip(*(wish.asked[self.index] for wish in members))
        smallest, usual, largest = (next((size for size in sizes if size is not None), None) for sizes in corners)
        known = [size for size in (smallest, usual, largest) if size is not None]
        if smallest is None:
            smallest = min([role.min, *seen, *known])
        if largest is None:
            ceilings = [wish.ceiling for wish in members if wish.ceiling is not None]
            largest = min([max([role.max(thrift), *seen, *known]), *ceilings])
        if usual is None:
            usual = min(max(seen[0] if seen else role.opt, smallest), largest)
        return Range(smallest, usual, largest)

    def _corner(self, corner: int, wanted: Sequence[int]) -> dict[Symbol, int]:
        name, side = _CORNERS[corner]
        asked = {symbol: wish.asked[self.index][corner] for symbol, wish in self.wishes.items()}
        given = {symbol: size for symbol, size in asked.items() if size is not None}
        sizes = solve(list(zip(self.groups, wanted)), given, self.demands, side)
        pinned = dict(given)
        while shut_out := self._shut_out(sizes, pinned, side):
            pinned |= shut_out
            sizes = solve(list(zip(self.groups, wanted)), pinned, self.demands, side)
        for demand in self.demands:
            if not involved(demand).isdisjoint(given) and not holds(demand, sizes):
                is_range = any(len({*self.wishes[each].asked[self.index]}) > 1 for each in involved(demand))
                where = f"at the {name}" if is_range else "at"
                where = f"in profile {self.index} {where}" if self.count > 1 else where
                raise RangeRefused(refusal(demand, self.demands, self.groups, sizes, given, where))
        return sizes

    def _shut_out(self, sizes: Mapping[Symbol, int], pinned: Collection[Symbol], side: Side) -> dict[Symbol, int]:
        """The sizes in the user's own inputs that this corner of a default range would refuse."""
        outermost = min if side == "above" else max
        seen = {symbol: outermost(wish.seen) for symbol, wish in self.wishes.items() if wish.seen and side != "either"}
        return {
            symbol: size
            for symbol, size in seen.items()
            if symbol not in pinned
            and outermost(size, sizes[symbol]) != sizes[symbol]
            and symbol.lo <= size <= symbol.hi
        }


def _floats(sizes: Mapping[Symbol, int]) -> dict[Symbol, float]:
    """As floats, whose products cannot wrap around."""
    return {symbol: float(size) for symbol, size in sizes.items()}
