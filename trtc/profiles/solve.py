"""Finding sizes that meet a graph's shape constraints, by trying many at once."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Constraint
from trtc.support.arrays import Array

Constraints: TypeAlias = Collection[Constraint]
Sizes: TypeAlias = Mapping[Symbol, int]
Group: TypeAlias = Sequence[Symbol]
Side: TypeAlias = Literal["above", "either", "below"]  # where to look first for a size near a wanted one

SEARCHED = 1 << 15  # every size up to this is tried; above it, only those near a wanted one
_NEAR = 1 << 11
_CLOSE = _NEAR // 2
_PAIRED = 1 << 11  # every pair of sizes up to this is tried, when nothing else is left
_PARTS = 1 << 10  # how finely a budget is shared
ARRAY_OPERATIONS = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}  # for `dims.evaluate`
_NUMBER_OPERATIONS: Mapping[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}


def involved(constraint: Constraint) -> frozenset[Symbol]:
    return dims.sources(constraint.left, constraint.right)


def decidable(constraints: Constraints, known: Collection[Symbol]) -> list[Constraint]:
    return [each for each in constraints if (used := involved(each)) and used.issubset(known)]


def confined(constraints: Constraints, group: Collection[Symbol]) -> list[Constraint]:
    """Those that involve no symbol outside `group`."""
    return [each for each in constraints if involved(each).issubset(group)]


def holds(constraint: Constraint, sizes: Mapping[Symbol, Any], strictly: bool = False) -> Any:
    """Whether `sizes`, numbers or arrays of them, meet a constraint. `strictly` rules out broadcasting a 1."""
    with np.errstate(all="ignore"):
        left, right = (dims.evaluate(side, sizes, ARRAY_OPERATIONS) for side in (constraint.left, constraint.right))
    if constraint.relation == ">=":
        return left >= right
    return left == right if constraint.relation == "==" or strictly else (left == right) | (left == 1) | (right == 1)


def count_at(volume: Dim, sizes: Sizes) -> int:
    """A number of elements, in Python's integers, which cannot wrap around. It is 0 where it is undefined."""
    try:
        return int(dims.evaluate(volume, sizes, _NUMBER_OPERATIONS))
    except ZeroDivisionError:
        return 0


def linked_groups(symbols: Sequence[Symbol], constraints: Constraints) -> list[Group]:
    """Dimensions that the graph equates or broadcasts against each other, and that therefore share a range."""
    group_of = {symbol: [symbol] for symbol in symbols}
    for constraint in decidable(constraints, group_of):
        groups = [group_of[first] for first in {group_of[symbol][0] for symbol in involved(constraint)}]
        if constraint.relation != ">=" and len(groups) == 2 and _equates(constraint, *groups):
            merged = sorted(itertools.chain(*groups), key=symbols.index)
            group_of.update(dict.fromkeys(merged, merged))
    return list({id(group): group for group in group_of.values()}.values())


def _equates(constraint: Constraint, one: Group, other: Group) -> bool:
    """Whether equal sizes meet the constraint and others do not. After a broadcast, a side may hold both."""
    sizes = max(each.lo for each in involved(constraint)) + np.arange(1, _CLOSE)

    def met(first: Array, second: Array) -> bool:
        return bool(np.all(holds(constraint, dict.fromkeys(one, first) | dict.fromkeys(other, second), strictly=True)))

    return met(sizes, sizes) and not (met(sizes, 2 * sizes) and met(2 * sizes, sizes))


def solve(wanted: Sequence[tuple[Group, int]], given: Sizes, constraints: Constraints, side: Side) -> dict[Symbol, int]:
    """Sizes near `wanted` that meet every constraint, found one group at a time. Those `given` stay."""
    sizes = {symbol: given.get(symbol, size) for group, size in wanted for symbol in group}
    # A size that follows from others, as a mask's length does from the past and the new tokens, is adjusted first.
    derived = {symbol for each in constraints for symbol in _followers(each)}
    order = sorted(wanted, key=lambda each: not derived.isdisjoint(each[0]))[::-1]

    def move(group: Group, size: int, rules: Constraints, may_broadcast: bool = True) -> bool:
        if not (movable := [symbol for symbol in group if symbol not in given]):
            return False
        found = _search(movable, rules, sizes, size, side, strictly=True)
        if found is None and may_broadcast:
            found = _search(movable, rules, sizes, size, side, strictly=False)
        if found is not None:
            sizes.update(dict.fromkeys(movable, found))
        return found is not None

    def settle() -> None:
        """A size drops to 1, to be broadcast, only after every other has had the chance to meet it."""
        shared = [involved(each) for each in constraints]
        tied = [
            each for each in order if any(used.intersection(each[0]) and used.difference(each[0]) for used in shared)
        ]
        for group, size in [each for each in tied if not move(*each, constraints, may_broadcast=False)]:
            move(group, size, constraints)

    # First each group meets its own constraints; then those that it shares, with the others as they stand.
    for group, size in order:
        move(group, size, confined(constraints, group))
    if side == "below":
        for constraint in constraints:
            sizes.update(_shares(constraint, wanted, given, sizes))
    # A table of 196 patches is for an image of 14 by 14, and not 1 by 196.
    for constraint in constraints:
        is_open = not holds(constraint, sizes, strictly=True) and not any(_followers(constraint))
        if is_open and (pair := _interchangeable(constraint, given)):
            both = [each for each in order if not pair.isdisjoint(each[0])]
            joined = [symbol for group, _ in both for symbol in group]
            rules = [constraint, *confined(constraints, joined)]
            if not move(joined, both[0][1], rules) and len(both) == 2 and given.keys().isdisjoint(joined):
                sizes.update(_search_pair(both[::-1], rules, sizes))  # the nearest to a square
    settle()
    # A window that must tile an image needs the height and the width to move at once.
    if stuck := {symbol for each in constraints if not holds(each, sizes) for symbol in involved(each)}:
        movable = [each for each in order if not stuck.isdisjoint(each[0]) and given.keys().isdisjoint(each[0])]
        for count in (2, 3):
            for groups in itertools.combinations(movable, count):
                if move([symbol for group, _ in groups for symbol in group], groups[0][1], constraints):
                    settle()
                    return sizes
        # Tables for several scales of one image may leave only a few pairs of a height and a width.
        failing = [involved(each) for each in constraints if not holds(each, sizes)]
        for groups in itertools.combinations(movable[::-1], 2):
            can_mend = all(used.intersection(group) for used in failing for group, _ in groups)
            if can_mend and (found := _search_pair(groups, constraints, sizes)):
                return sizes | found
    return sizes


def _search_pair(pair: Sequence[tuple[Group, int]], constraints: Constraints, sizes: Sizes) -> dict[Symbol, int]:
    """The accepted sizes for two groups whose ratios to the wanted ones are nearest to 1; in a tie, landscape."""
    moved = {symbol for group, _ in pair for symbol in group}
    rules = [each for each in constraints if not involved(each).isdisjoint(moved)]
    grid = np.ix_(*(_passing(np.arange(1, _PAIRED + 1), each, confined(rules, each), sizes, True) for each, _ in pair))
    tried = {symbol: axis for (group, _), axis in zip(pair, grid) for symbol in group}
    for constraint in sorted(rules, key=lambda each: holds(each, sizes)):  # one that fails rules out the most
        fits, *columns = np.broadcast_arrays(holds(constraint, {**sizes, **tried}, strictly=True), *tried.values())
        tried = {symbol: column[fits] for symbol, column in zip(tried, columns)}
    distance = sum(np.log(tried[group[0]] / max(size, 1)) ** 2 for group, size in pair)
    return {symbol: int(column[np.argmin(distance)]) for symbol, column in tried.items() if column.size}


def _shares(
    constraint: Constraint, wanted: Sequence[tuple[Group, int]], given: Collection[Symbol], sizes: Sizes
) -> dict[Symbol, int]:
    """Sizes that draw on one budget, as a past and new tokens do on a table of positions, cut down in proportion."""
    drawing = [each for each in wanted if involved(constraint).intersection(each[0]).difference(given)]
    if len(drawing) < 2 or any(_followers(constraint)) or holds(constraint, sizes, strictly=True):
        return {}
    parts = np.arange(_PARTS + 1)
    scaled = {
        symbol: np.clip(size * parts // _PARTS, symbol.lo, sizes[symbol])
        for group, size in drawing
        for symbol in group
        if symbol not in given
    }
    fits = holds(constraint, {**sizes, **scaled}, strictly=True)
    count = int(fits.sum())
    if count < 2 or not fits[:count].all():
        return {}
    shares = {symbol: int(each[count - 1]) for symbol, each in scaled.items()}
    # Any one may take less of a budget. That is not so of `half == whole // 2`, which the smallest sizes meet too.
    less = ({symbol: max(each.lo for each in group) for symbol in group if symbol in shares} for group, _ in drawing)
    is_budget = all(
        each.items() - shares.items() and holds(constraint, {**sizes, **shares, **each}, True) for each in less
    )
    return shares if is_budget else {}


def _interchangeable(constraint: Constraint, given: Collection[Symbol]) -> set[Symbol]:
    """Two open sizes that can swap places in a constraint, as a height and a width do in an area."""
    for one, other in itertools.combinations(sorted(involved(constraint).difference(given), key=str), 2):
        swap = {one: other.dim, other: one.dim}
        with contextlib.suppress(ZeroDivisionError):  # one may be too small to take the other's place
            if all(dims.substitute(side, swap) == side for side in (constraint.left, constraint.right)):
                return {one, other}
    return set()


def _followers(constraint: Constraint) -> Iterator[Symbol]:
    """The symbols that others determine: `total` in `total == past + new`, or in `total >= past + new`."""
    sides = dims.symbols(constraint.left), dims.symbols(constraint.right)
    if constraint.relation != ">=":
        for one, other in (sides, sides[::-1]):
            if len(other) > 1 and len(one - other) == 1:
                yield from one - other
    elif dims.as_symbol(constraint.left) and sides[1]:
        yield from sides[0] - sides[1]


def _search(
    group: Group, constraints: Constraints, sizes: Sizes, wanted: int, side: Side, strictly: bool
) -> int | None:
    """The accepted size nearest to `wanted`. There mostly is one close by, and then no other need be tried."""
    last = wanted if side == "below" else wanted + _CLOSE
    close = np.arange(wanted if side == "above" else wanted - _CLOSE, last + 1)
    found = _passing(close, group, constraints, sizes, strictly)
    return nearest(found if found.size else accepted(group, constraints, sizes, wanted, strictly), wanted, side)


def accepted(group: Group, constraints: Constraints, sizes: Sizes, near: int, strictly: bool) -> Array:
    """The sizes, in order, that `group` can take while the other symbols keep `sizes`."""
    around = np.arange(near - _NEAR, near + _NEAR)
    tried = np.concatenate([around[around < 0], np.arange(SEARCHED), around[around >= SEARCHED]])
    return _passing(tried, group, constraints, sizes, strictly)


def _passing(tried: Array, group: Group, constraints: Constraints, sizes: Sizes, strictly: bool) -> Array:
    found: Array = tried[(tried >= max(each.lo for each in group)) & (tried <= min(each.hi for each in group))]
    for constraint in constraints:
        if not involved(constraint).isdisjoint(group):
            found = found[holds(constraint, {**sizes, **dict.fromkeys(group, found)}, strictly)]
    return found


def nearest(sizes: Array, wanted: int, side: Side) -> int | None:
    preferred = sizes if side == "either" else sizes[sizes >= wanted if side == "above" else sizes <= wanted]
    pool = preferred if preferred.size else sizes
    return int(pool[np.abs(pool - wanted).argmin()]) if pool.size else None
