"""The sizes at which one rewrite is checked: small ones, the profile's corners, and each dimension at its largest."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from trtc.analysis import dims
from trtc.analysis.dims import Symbol
from trtc.analysis.facts import Constraint
from trtc.profiles.solve import count_at, decidable, holds, linked_groups, solve
from trtc.rewrite.program import Program
from trtc.verify.per_rewrite.excerpt import Excerpt

Sizes: TypeAlias = dict[Symbol, int]

_LARGEST_UNKNOWN = 4096  # for a size that has no range in the profile
_UNKNOWN = 64  # what is guessed for a size that only a run shows
_FAR_TOO_HIGH = 512
_SCATTERED = 4  # further sizes, to meet both parities and a few remainders


def cost(excerpt: Excerpt, sizes: Mapping[Symbol, int]) -> int:
    """About the number of elements that one run of both models computes."""

    @functools.cache
    def count(size: dims.Dim) -> int:
        guessed = {each: min(max(_UNKNOWN, each.lo), each.hi) for each in dims.sources(size)}
        return max(count_at(size, {**guessed, **sizes}), 0)

    return sum(times * math.prod(map(count, factors)) for factors, times in excerpt.work.items())


class SizeChooser:
    """Facts hold only at sizes that the whole graph accepts, so every choice meets its constraints."""

    def __init__(self, program: Program) -> None:
        self._profile = program.inputs.choose()
        self._all_constraints = program.inputs.constraints()
        self._constraints = decidable(self._all_constraints, self._profile)
        self._groups = linked_groups(list(self._profile), self._constraints)
        for symbol, span in self._profile.items():
            self._constraints += [
                Constraint(">=", symbol.dim, span.min, ""),
                Constraint(">=", span.max, symbol.dim, ""),
            ]
        self._samples = program.inputs.sample_sizes()
        self._solved: dict[tuple[int, ...], Sizes] = {}

    def choices(self, excerpt: Excerpt, most: int) -> list[Sizes]:
        """Values for the symbols that set a size in the excerpt: first small ones, then up to a `cost` of `most`."""
        shaping = excerpt.sizing_symbols
        symbols = [
            each
            for each in sorted(excerpt.given_symbols, key=str)
            if each.is_size or each in shaping or each in self._profile
        ]
        found: list[Sizes] = []
        for wanted in self._wishes(excerpt, symbols, most):
            sizes = self._accepted(wanted)
            if sizes is not None and (own := {each: sizes[each] for each in symbols}) not in found:
                found.append(own)
        return found

    def _wishes(self, excerpt: Excerpt, symbols: Sequence[Symbol], most: int) -> Iterator[Sizes]:
        spans = {each: self._span(each) for each in symbols}

        def within(sizes: Mapping[Symbol, int]) -> Sizes:
            return {each: min(max(sizes[each], lo), hi) for each, (lo, hi) in spans.items()}

        for index, sample in enumerate(self._samples):
            yield sample | within({each: sample.get(each, 3 + index * at) for at, each in enumerate(symbols)})
        least = {each: lo for each, (lo, _) in spans.items()}
        largest = {each: hi for each, (_, hi) in spans.items()}
        usual = within({each: self._profile[each].opt if each in self._profile else _UNKNOWN for each in symbols})
        yield least
        large = [usual, largest, *(within(dict.fromkeys(symbols, 1)) | each for each in self._each_alone(largest))]
        draw = random.Random(0)
        for _ in range(_SCATTERED):
            large.append({each: lo - 1 + int((hi - lo + 2) ** draw.random()) for each, (lo, hi) in spans.items()})
        for sizes in large:
            while (excess := cost(excerpt, sizes) // most) > 0 and any(sizes[x] > least[x] for x in sizes):
                sizes = _shrunk(sizes, least, excess)
            yield sizes

    def _each_alone(self, sizes: Sizes) -> Iterator[Sizes]:
        groups = [*self._groups, *([each] for each in sizes if each not in self._profile)]
        return filter(None, ({each: sizes[each] for each in group if each in sizes} for group in groups))

    def _span(self, symbol: Symbol) -> tuple[int, int]:
        if span := self._profile.get(symbol):
            return span.min, span.max
        lo = min(max(symbol.lo, 0), symbol.hi)
        return lo, min(max(lo, _LARGEST_UNKNOWN), symbol.hi)

    def _accepted(self, wanted: Sizes) -> Sizes | None:
        """Sizes near those wanted, if the graph accepts any."""
        sizes = self._samples[0] | wanted
        if not all(holds(each, sizes) for each in self._constraints):
            near = tuple(next((wanted[x] for x in group if x in wanted), sizes[group[0]]) for group in self._groups)
            if near not in self._solved:
                self._solved[near] = solve(list(zip(self._groups, near)), {}, self._constraints, "either")
            sizes |= self._solved[near]
        constraints = [*self._constraints, *decidable(self._all_constraints, sizes)]
        if not all(holds(each, sizes) for each in constraints):
            unknown = [each for each in wanted if each not in self._profile]
            groups = [*linked_groups(unknown, constraints), *self._groups]
            settled = {each: sizes[each] for each in self._profile}
            sizes = solve([(group, sizes[group[0]]) for group in groups], settled, constraints, "either")
        return sizes if all(holds(each, sizes) for each in constraints) else None


def _shrunk(sizes: Sizes, least: Sizes, excess: int) -> Sizes:
    """With the size that has the most room nearer to its least: by half, or by more while the cost is far too high."""
    longest = max(sizes, key=lambda each: sizes[each] - least[each])
    room = (sizes[longest] - least[longest]) // (2 if excess < _FAR_TOO_HIGH else 8)
    return sizes | {longest: least[longest] + room}
