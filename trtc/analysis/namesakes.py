"""Axes of the inputs that share a name. Exporters reuse names, so two are one size only if the graph lines them up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol


class Namesakes:
    """Each axis starts with a symbol of its own. Inference reports the sizes that meet, and symbols are tied here."""

    def __init__(self) -> None:
        self.tied: dict[Symbol, Symbol] = {}  # from a symbol that is given up to the one that takes its place
        self.fresh: list[Symbol] = []  # those given up that facts may still hold
        self._families: dict[Symbol, list[Symbol]] = {}  # the untied symbols of one name, in the order of the inputs
        self._labels: dict[Symbol, str] = {}
        # Sizes that are equated or broadcast, directly or through others; by what each is if the names are true.
        self._met: dict[Dim, dict[Dim, Dim]] = {}

    def __bool__(self) -> bool:
        """Whether there is anything left to tie, or to rename."""
        return bool(self._families or self.fresh)

    def add(self, label: str, first: Symbol, other: Symbol) -> None:
        family = self._families[other] = self._families.setdefault(first, [first])
        family.append(other)
        self._labels |= {first: label, other: label}

    def close(self) -> None:
        """Tie no more, since rewrites keep the symbols that they have seen."""
        self._families, self._met = {}, {}

    def renamed(self, size: Dim) -> Dim:
        gone = {symbol: self.tied[symbol].dim for symbol in dims.symbols(size) if symbol in self.tied}
        return dims.substitute(size, gone) if gone else size

    def equate(self, *sizes: Dim) -> None:
        """These sizes are equal, or broadcast. Tie the namesakes in which alone two such sizes differ."""
        if not self._families:
            return
        merged: dict[Dim, Dim] = {}
        for size in sizes:
            key = self._if_names_hold(size)
            for named, each in (*self._met.get(key, {}).items(), (key, size)):
                if (other := merged.setdefault(named, each)) != each:
                    self._tie_differences(other, each)
        self._met.update(dict.fromkeys(merged, merged))

    def line_up(self, left: Iterable[Dim], right: Iterable[Dim]) -> None:
        """Tie the namesakes in which alone a size on the left differs from one on the right."""
        if self._families:
            named = {self._if_names_hold(size): size for size in left}
            for size in right:
                self._tie_differences(named.get(self._if_names_hold(size), size), size)

    def cover(self, size: Dim, reach: Dim) -> None:
        """Positions up to `reach` index an axis of `size`, as in `mask[arange(batch)]`. Tie namesakes that cancel."""
        spare = self.renamed(size - reach)
        if self._families and ((named := self._if_names_hold(spare)) == 0 or not dims.at_most(named, 0)):
            for symbol in sorted(used := dims.symbols(spare), key=str):
                if (family := self._families.get(symbol)) and family[0] not in dims.symbols(named):
                    self._tie([each for each in family if each in used])

    def trust(self, label: str) -> None:
        """Assume that axes with the same name are equal."""
        for symbol in (symbol for symbol, own in self._labels.items() if own == label):
            self._tie([*self._families.get(symbol, ())])

    def _tie_differences(self, left: Dim, right: Dim) -> None:
        """A symbol that both sides have is left alone: `min(a, b) == a` holds for any longer `b`."""
        ones, others = (dims.symbols(self.renamed(side)) for side in (left, right))
        for symbol in sorted(ones - others, key=str):
            self._tie([each for each in self._families.get(symbol, ()) if each is symbol or each in others - ones])

    def _tie(self, symbols: list[Symbol]) -> None:
        for symbol in symbols[1:]:
            kept, family = symbols[0], self._families.pop(symbol)
            family.remove(symbol)
            if family == [kept]:
                del self._families[kept]
            self.tied = {gone: kept if each is symbol else each for gone, each in self.tied.items()} | {symbol: kept}
            self.fresh.append(symbol)

    def _if_names_hold(self, size: Dim) -> Dim:
        with contextlib.suppress(ZeroDivisionError):
            size = self.renamed(size)
            firsts = {each: family[0].dim for each in dims.symbols(size) if (family := self._families.get(each))}
            return dims.substitute(size, firsts) if firsts else size
        return size
