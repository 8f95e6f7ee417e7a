"""Choosing a range for each free dimension, by trying sizes against what the graph demands."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from trtc.analysis import dims
from trtc.analysis.dims import Symbol
from trtc.analysis.facts import Demand
from trtc.errors import UsageError
from trtc.ir.dtypes import Array
from trtc.profiles.request import Range

_SEARCHED = 1 << 15  # every size up to this is tried; above it, only those near a wanted one
_NEAR = 1 << 11
_ARRAY_OPERATIONS = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}

# Defaults by the role that an axis seems to have. They are generous, since an input outside them is refused.
_BATCH = Range(1, 1, 8)
_IMAGE_SIDE = Range(1, 224, 1280)
_LENGTH = Range(1, 128, 512)
_FRAMES = Range(1, 256, 4096)
_SAMPLES = Range(1, 16000, 480000)
_MIN_WAVEFORM = 64  # a model that needs this many elements along its only long axis reads a waveform


@attrs.frozen
class Wish:
    """What the user asked of one dimension, and where it stands in the first input that has it."""

    min: int | None = None
    opt: int | None = None
    max: int | None = None
    label: str = ""
    axis: int = 0
    rank: int = 0
    seen: tuple[int, ...] = ()  # its sizes in the user's sample inputs
    default: Range | None = None  # in place of one that its role suggests
    ceiling: int | None = None  # a default maximum that a rewrite relies on

    @property
    def asked(self) -> tuple[int | None, int | None, int | None]:
        return self.min, self.opt, self.max

    def merged(self, other: Wish) -> Wish | None:
        """One wish for two axes, unless the user gave them different sizes."""
        pairs = list(zip(self.asked, other.asked))
        if any(None not in pair and pair[0] != pair[1] for pair in pairs) or (
            self.seen and other.seen and self.seen != other.seen
        ):
            return None
        smallest, usual, largest = (second if first is None else first for first, second in pairs)
        return attrs.evolve(self, min=smallest, opt=usual, max=largest, seen=self.seen or other.seen)


def choose_ranges(wishes: Mapping[Symbol, Wish], demands: Sequence[Demand]) -> dict[Symbol, Range]:
    """Ranges whose smallest, usual and largest shapes the graph accepts."""
    usable = _decidable(demands, wishes)
    groups = linked_groups(list(wishes), usable)
    wanted = [_wanted(group, wishes) for group in groups]
    corners = []
    for corner in range(3):
        given = {symbol: size for symbol, wish in wishes.items() if (size := wish.asked[corner]) is not None}
        corners.append(_solve(groups, given, usable, [each[corner] for each in wanted], corner))
        for demand in usable:
            asked = sorted(dims.symbols(demand.left, demand.right) & given.keys(), key=str)
            if asked and not holds(demand, corners[-1]):
                raise UsageError(_refusal(demand, asked, usable, corners[-1], corner))
    chosen = {}
    for symbol in wishes:
        smallest, usual, largest = (corner[symbol] for corner in corners)
        largest = max(smallest, largest)
        chosen[symbol] = Range(smallest, min(max(usual, smallest), largest), largest)
    return chosen


def sample_sizes(ranges: Mapping[Symbol, Range], demands: Sequence[Demand]) -> list[dict[Symbol, int]]:
    """Small sizes that differ from one dimension to the next, so that mixing two up shows; then the smallest."""
    usable = _decidable(demands, ranges)
    for symbol, span in ranges.items():
        usable += [Demand(">=", symbol.dim, span.min, ""), Demand(">=", span.max, symbol.dim, "")]
    groups = linked_groups(list(ranges), usable)
    samples: list[dict[Symbol, int]] = []
    for batch_step, step in ((1, 10), (2, 37), (0, 0)):
        spans = [ranges[group[0]] for group in groups]
        wanted = [
            span.min + (batch_step if span.max <= _BATCH.max else step + (step > 0) * (3 * index + span.min // 2))
            for index, span in enumerate(spans)
        ]
        if (sizes := _solve(groups, {}, usable, wanted, 1)) not in samples:
            samples.append(sizes)
    return samples


def _decidable(demands: Sequence[Demand], known: Mapping[Symbol, object]) -> list[Demand]:
    return [each for each in demands if (used := dims.symbols(each.left, each.right)) and used <= known.keys()]


def linked_groups(symbols: Sequence[Symbol], demands: Sequence[Demand]) -> list[list[Symbol]]:
    """Dimensions that the graph equates or broadcasts against each other, and that therefore share a range."""
    group_of = {symbol: [symbol] for symbol in symbols}
    for demand in demands:
        left, right = (dims.symbols(side) for side in (demand.left, demand.right))
        if demand.relation == ">=" or len(left | right) < 2 or not (left | right) <= group_of.keys():
            continue
        # After a broadcast a side may hold both symbols, so the test is that equal sizes make the sides equal.
        first, *others = sorted(left | right, key=symbols.index)
        as_one = dict.fromkeys(left | right, first.dim)
        if dims.evaluate(demand.left, as_one) == dims.evaluate(demand.right, as_one) and len(others) == 1:
            merged = sorted({*group_of[first], *group_of[others[0]]}, key=symbols.index)
            group_of.update(dict.fromkeys(merged, merged))
    return list({id(group): group for group in group_of.values()}.values())


def holds(demand: Demand, sizes: Mapping[Symbol, Any], strictly: bool = False) -> Any:
    """Whether `sizes`, numbers or arrays of them, meet a demand. `strictly` rules out broadcasting a 1."""
    with np.errstate(all="ignore"):
        left, right = (dims.evaluate(side, sizes, _ARRAY_OPERATIONS) for side in (demand.left, demand.right))
    if demand.relation == ">=":
        return left >= right
    return left == right if demand.relation == "==" or strictly else (left == right) | (left == 1) | (right == 1)


def _wanted(group: Sequence[Symbol], wishes: Mapping[Symbol, Wish]) -> tuple[int, int, int]:
    members = [wishes[symbol] for symbol in group]
    default = members[0].default or _default(group[0], members[0])
    seen = [size for wish in members for size in wish.seen]
    smallest, usual, largest = (next((w.asked[i] for w in members if w.asked[i] is not None), None) for i in range(3))
    known = [size for size in (smallest, usual, largest) if size is not None]
    if smallest is None:
        smallest = min([default.min, *seen, *known])
    if largest is None:
        largest = min([max([default.max, *seen, *known]), *(wish.ceiling for wish in members if wish.ceiling)])
    if usual is None:
        usual = min(max(seen[0] if seen else default.opt, smallest), largest)
    return smallest, usual, largest


def _default(symbol: Symbol, wish: Wish) -> Range:
    label = wish.label.lower()
    if re.search(r"batch|^(b|n|bs)$", label) and (wish.axis == 0 or label != "n"):
        return _BATCH
    if re.search(r"height|width|^[hw]$", label) or (wish.rank == 4 and wish.axis > 0):
        return _IMAGE_SIDE
    if wish.axis == 0:
        return _LENGTH if wish.rank == 1 or re.search(r"seq|len|time|num|count|^[a-z]$", label) else _BATCH
    if "sample" in label or (wish.rank <= 3 and wish.axis == wish.rank - 1 and symbol.lo >= _MIN_WAVEFORM):
        return _SAMPLES
    return _FRAMES if wish.rank == 3 and wish.axis == 2 else _LENGTH


def _solve(
    groups: Sequence[Sequence[Symbol]],
    given: Mapping[Symbol, int],
    demands: Sequence[Demand],
    wanted: Sequence[int],
    corner: int,
) -> dict[Symbol, int]:
    """Sizes near `wanted` that meet every demand, found one group at a time. Those `given` stay."""
    sizes = {symbol: given.get(symbol, size) for group, size in zip(groups, wanted) for symbol in group}
    for joint in (False, True):
        # First each group meets the demands on it alone; then those that it shares, with the others as they stand.
        for group, size in reversed(list(zip(groups, wanted))):
            free = [symbol for symbol in group if symbol not in given]
            mine = [each for each in demands if _involves(each, group, joint)]
            if free and (found := _nearest(free, mine, sizes, size, corner)) is not None:
                sizes.update(dict.fromkeys(free, found))
    return sizes


def _involves(demand: Demand, group: Sequence[Symbol], joint: bool) -> bool:
    used = dims.symbols(demand.left, demand.right)
    return not used.isdisjoint(group) if joint else used.issubset(group)


def _nearest(
    free: Sequence[Symbol], demands: Sequence[Demand], sizes: Mapping[Symbol, int], wanted: int, corner: int
) -> int | None:
    """The accepted size nearest to `wanted`, on the inner side of it for a minimum or maximum if there is one."""
    candidates: Array = np.concatenate([np.arange(_SEARCHED), np.arange(max(wanted - _NEAR, 0), wanted + _NEAR)])
    candidates = candidates[(candidates >= max(s.lo for s in free)) & (candidates <= min(s.hi for s in free))]
    for strictly in (True, False):
        accepted = candidates
        for demand in demands:
            passes = holds(demand, {**sizes, **dict.fromkeys(free, accepted)}, strictly)
            accepted = accepted[np.broadcast_to(passes, accepted.shape)]
        if accepted.size:
            inner = (
                accepted[accepted >= wanted]
                if corner == 0
                else accepted[accepted <= wanted]
                if corner == 2
                else accepted
            )
            pool = inner if inner.size else accepted
            return int(pool[np.abs(pool - wanted).argmin()])
    return None


def _refusal(
    demand: Demand, asked: Sequence[Symbol], demands: Sequence[Demand], sizes: Mapping[Symbol, int], corner: int
) -> str:
    which = ("minimum", "optimum", "maximum")[corner]
    stated = " and ".join(f"{symbol} = {sizes[symbol]}" for symbol in asked)
    relation = ">=" if demand.relation == ">=" else "=="
    text = f"the model cannot run at the {which} {stated}: {demand.node} needs {demand.left} {relation} {demand.right}"
    symbol = asked[-1]
    unbounded = Symbol(symbol.name)
    mine = [each for each in demands if _involves(each, [symbol], joint=True)]
    renamed = [
        attrs.evolve(each, left=dims.evaluate(each.left, swap), right=dims.evaluate(each.right, swap))
        for each in mine
        for swap in [{**sizes, symbol: unbounded.dim}]
    ]
    found = _nearest([unbounded], renamed, {}, sizes[symbol], corner)
    return text if found is None else f"{text}; {symbol} = {found} would work"
