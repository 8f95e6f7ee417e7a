"""Choosing a range for each dynamic dimension, within the user's request and the graph's shape constraints."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Constraint
from trtc.errors import UsageError
from trtc.profiles.defaults import BATCH, LAST_SHRINK_LEVEL, Axis, Role
from trtc.profiles.dim_request import Requests
from trtc.profiles.explain import refusal
from trtc.profiles.request import Range
from trtc.profiles.solve import (
    Constraints,
    Group,
    Side,
    Sizes,
    count_at,
    decidable,
    holds,
    involved,
    linked_groups,
    solve,
)
from trtc.targets.legality import MAX_ELEMENTS

Profile: TypeAlias = dict[Symbol, Range]

CORNER_NAMES = ("minimum", "optimum", "maximum")
_SIDES: tuple[Side, ...] = ("above", "either", "below")
# Default maxima keep every tensor within this many elements: a quarter of TensorRT's limit, and 2 GiB of floats.
_LARGEST_TENSOR = 2**29
_ROUND = 16


class RangeRefused(UsageError):
    """The graph does not accept sizes that the user asked for."""


def choose_profiles(
    requests: Requests, constraints: Constraints, volumes: Collection[Dim], count: int
) -> list[Profile]:
    """Ranges whose smallest, usual and largest shapes the graph accepts. `volumes` count its tensors' elements."""
    usable = decidable(constraints, requests)
    groups = _groups(requests, usable)
    return [_Chooser(requests, usable, groups, index, count).profile(volumes) for index in range(count)]


def corners(profile: Profile) -> list[dict[Symbol, int]]:
    """The sizes at the minimum, the optimum and the maximum."""
    return [{symbol: attrs.astuple(span)[at] for symbol, span in profile.items()} for at in range(len(CORNER_NAMES))]


def sample_sizes(ranges: Profile, requests: Requests, constraints: Constraints) -> list[dict[Symbol, int]]:
    """Small sizes that differ from one dimension to the next, so that mixing two up shows; then the smallest."""
    usable = decidable(constraints, ranges)
    # Axes of one name and range stay equal here, in case the model needs that in a way that the analysis cannot see.
    namesakes = ((each, requests[each].namesake or each) for each in ranges)
    alike = [Constraint("==", each.dim, first.dim, "") for each, first in namesakes if ranges[each] == ranges[first]]
    groups = _groups({symbol: requests[symbol] for symbol in ranges}, [*usable, *alike])
    for symbol, span in ranges.items():
        usable += [Constraint(">=", symbol.dim, span.min, ""), Constraint(">=", span.max, symbol.dim, "")]
    # What size the model will compute is unknown, so only 1 is sure to be expanded to it.
    computed = {symbol for symbol in ranges if requests[symbol].is_computed}
    expanded = (each for each in usable if each.expands and computed & dims.sources(each.right))
    ones = {axis: 1 for each in expanded if (axis := dims.as_symbol(each.left)) and ranges[axis].min == 1}
    samples: list[dict[Symbol, int]] = []
    for batch_step, step in ((1, 10), (2, 37), (0, 0)):
        wanted = []
        for index, group in enumerate(groups):
            span = ranges[group[0]]
            if span.min < 0:
                size = span.opt + batch_step if step else span.min
            elif span.max <= BATCH.max() or _role(group, requests) == BATCH:
                size = span.min + batch_step
            else:
                size = span.min + step + 3 * index + span.min // 2 if step else span.min
            wanted.append((group, size))
        if (sizes := solve(wanted, ones, usable, "either")) not in samples:
            samples.append(sizes)
    return samples


def _groups(requests: Requests, constraints: Constraints) -> list[Group]:
    """The linked dimensions. A mask that the graph only sums is linked to the input that it masks."""
    tied = {symbol for constraint in constraints if len(involved(constraint)) > 1 for symbol in involved(constraint)}
    axes = {symbol: requested.place for symbol, requested in requests.items() if isinstance(requested.place, Axis)}
    masks = {symbol: axis for symbol, axis in axes.items() if "mask" in axis.input.lower() and not axis.is_float}
    others = {symbol: (axis.index, axis.rank) for symbol, axis in axes.items() if symbol not in masks}
    likely = []
    for symbol, mask in masks.items():
        alike = [each for each, place in others.items() if place == (mask.index, mask.rank)]
        if symbol not in tied and len(alike) == 1:
            likely.append(Constraint("==", symbol.dim, alike[0].dim, ""))
    return linked_groups(list(requests), [*constraints, *likely])


def _role(group: Group, requests: Requests) -> Role:
    """The role in the input of highest rank, the best hint: `length[n]` follows `audio[n, 80, frames]`."""
    named = [requests[symbol].namesake or symbol for symbol in group]
    telling = max(named, key=lambda symbol: getattr(requests[symbol].place, "rank", 0))
    return requests[telling].role(telling.lo)


@attrs.frozen
class _Chooser:
    """Chooses profile `index` of `count`."""

    requests: Requests
    constraints: Constraints
    groups: Sequence[Group]
    index: int
    count: int

    def profile(self, volumes: Collection[Dim]) -> Profile:
        smallest = self._corner(0, [self._wanted(group, 0).min for group in self.groups])
        largest = self._largest(volumes)
        usual = self._corner(1, [self._usual(group, smallest[group[0]], largest[group[0]]) for group in self.groups])
        spans = {symbol: (smallest[symbol], max(smallest[symbol], largest[symbol])) for symbol in self.requests}
        ranges = {symbol: Range(lo, min(max(usual[symbol], lo), hi), hi) for symbol, (lo, hi) in spans.items()}
        while True:
            fixed = ranges | {symbol: Range(*[usual[symbol]] * 3) for symbol in self._without_room(ranges, usual)}
            if fixed == ranges:
                return ranges
            ranges = fixed

    def _without_room(self, ranges: Profile, usual: Sizes) -> Iterator[Symbol]:
        """The dimensions for which no range is valid at min, opt and max, such as the factors of a fixed volume."""
        chosen = corners(ranges)
        for constraint in self.constraints:
            requests = [self.requests[symbol] for symbol in involved(constraint)]
            is_open = all(len({*requested.stated, *requested.seen}) <= 1 for requested in requests)
            if is_open and holds(constraint, usual) and not all(holds(constraint, sizes) for sizes in chosen):
                groups = [group for group in self.groups if involved(constraint).intersection(group)]
                # A batch is often a factor of both sides, and then may stay free.
                sides = {
                    each: usual[each] for group in groups if _role(group, self.requests) != BATCH for each in group
                }
                is_enough = all(holds(constraint, sizes | sides) for sizes in chosen)
                yield from sides if is_enough else itertools.chain(*groups)

    def _largest(self, volumes: Collection[Dim]) -> dict[Symbol, int]:
        """The most generous maxima that keep the tensors small; if none do, that keep them within TensorRT's limit."""
        tried: dict[tuple[int, ...], dict[Symbol, int]] = {}
        for shrink_level in range(LAST_SHRINK_LEVEL + 1):
            if (wanted := tuple(self._wanted(group, shrink_level).max for group in self.groups)) not in tried:
                sizes = tried[wanted] = self._corner(2, wanted)
                if not _above(_LARGEST_TENSOR, volumes, sizes):
                    return sizes
        fitting = (sizes for sizes in tried.values() if not _above(MAX_ELEMENTS, volumes, sizes))
        return next(fitting, None) or self._shrunk(wanted, volumes)

    def _shrunk(self, wanted: Sequence[int], volumes: Collection[Dim]) -> dict[Symbol, int]:
        """Maxima below those of any role, as for attention over every pixel. They still admit what the user gave."""
        floors = [self._least_maximum(group) for group in self.groups]
        is_small_enough = not _above(_LARGEST_TENSOR, volumes, self._corner(2, floors))
        while True:
            sizes = self._corner(2, wanted)
            crowded = dims.sources(*_above(_LARGEST_TENSOR if is_small_enough else MAX_ELEMENTS, volumes, sizes))
            spare = [
                0 if crowded.isdisjoint(group) else size - floor
                for group, size, floor in zip(self.groups, wanted, floors)
            ]
            # Long axes shrink first, by an eighth at a time.
            steps = [min(size // 8, room) for size, room in zip(wanted, spare)]
            if not any(steps := steps if any(steps) else [min(room, 1) for room in spare]):
                return sizes
            wanted = [size - step for size, step in zip(wanted, steps)]

    def _least_maximum(self, group: Group) -> int:
        members = [self.requests[symbol] for symbol in group]
        given = (size for requested in members for size in (*requested.asked[self.index], *requested.seen))
        span = self._wanted(group, LAST_SHRINK_LEVEL)
        return min(max([span.min, 1, *filter(None, given)]), span.max)

    def _usual(self, group: Group, lo: int, hi: int) -> int:
        wanted = self._wanted(group, 0).opt
        if wanted <= hi or lo < 1:
            return wanted
        # The graph takes only a narrow band, and was most likely trained on a round size inside it.
        return min(max(round(math.sqrt(lo * hi) / _ROUND) * _ROUND, lo), hi) if lo >= _ROUND else hi

    def _wanted(self, group: Group, shrink_level: int) -> Range:
        members, role = [self.requests[symbol] for symbol in group], _role(group, self.requests)
        seen = [size for requested in members for size in requested.seen]
        asked = zip(*(requested.asked[self.index] for requested in members))
        smallest, usual, largest = (next((size for size in sizes if size is not None), None) for sizes in asked)
        known = [size for size in (smallest, usual, largest) if size is not None]
        if smallest is None:
            smallest = min([role.min, *seen, *known])
        if largest is None:
            ceilings = [requested.ceiling for requested in members if requested.ceiling is not None]
            largest = min([max([role.max(shrink_level), *seen, *known]), *ceilings])
        if usual is None:
            usual = min(max(seen[0] if seen else role.opt, smallest), largest)
        return Range(smallest, usual, largest)

    def _corner(self, corner: int, wanted: Sequence[int]) -> dict[Symbol, int]:
        name, side = CORNER_NAMES[corner], _SIDES[corner]
        asked = {symbol: requested.asked[self.index][corner] for symbol, requested in self.requests.items()}
        given = {symbol: size for symbol, size in asked.items() if size is not None}
        pinned = self._unexpanded() | given if side == "above" else dict(given)
        sizes = solve(list(zip(self.groups, wanted)), pinned, self.constraints, side)
        while excluded := self._excluded_samples(sizes, pinned, side):
            pinned |= excluded
            sizes = solve(list(zip(self.groups, wanted)), pinned, self.constraints, side)
        for constraint in self.constraints:
            if not involved(constraint).isdisjoint(given) and not holds(constraint, sizes):
                is_range = any(len({*self.requests[each].asked[self.index]}) > 1 for each in involved(constraint))
                where = f"at the {name}" if is_range else "at"
                where = f"in profile {self.index} {where}" if self.count > 1 else where
                raise RangeRefused(refusal(constraint, self.constraints, self.groups, sizes, given, where))
        return sizes

    def _unexpanded(self) -> dict[Symbol, int]:
        """Dimensions that may be 1, as in an initial state: only an Expand to a fixed size constrains them."""
        expanded = {
            dims.as_symbol(each.left) for each in self.constraints if each.expands and isinstance(each.right, int)
        }
        return {
            symbol: 1
            for symbol in self.requests
            if symbol in expanded and symbol.lo <= 1
            if all(holds(each, {symbol: 1}) for each in self.constraints if involved(each) == {symbol})
            if not any(involved(each) > {symbol} for each in self.constraints)
        }

    def _excluded_samples(self, sizes: Sizes, pinned: Collection[Symbol], side: Side) -> dict[Symbol, int]:
        """The sizes in the user's own inputs that this corner of a default range would refuse."""
        if side == "either":
            return {}
        outermost = min if side == "above" else max
        needed = {symbol: outermost((sizes[symbol], *requested.seen)) for symbol, requested in self.requests.items()}
        return {
            symbol: size
            for symbol, size in needed.items()
            if symbol not in pinned and size != sizes[symbol] and symbol.lo <= size <= symbol.hi
        }


def _above(limit: int, volumes: Iterable[Dim], sizes: Sizes) -> list[Dim]:
    return [volume for volume in volumes if count_at(volume, sizes) > limit]
