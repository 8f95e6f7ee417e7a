"""Saying which sizes a graph accepts."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from trtc.analysis.dims import Symbol
from trtc.analysis.facts import Constraint
from trtc.profiles.solve import Constraints, Group, Sizes, accepted, confined, involved
from trtc.support.arrays import Array

_LONGEST_STEP = 512


def refusal(
    broken: Constraint,
    constraints: Constraints,
    groups: Sequence[Group],
    sizes: Sizes,
    given: Collection[Symbol],
    where: str,
) -> str:
    """Why `sizes` fail, and the nearest that would not. `given` are the symbols whose sizes the user chose."""
    blamed = [each for group in groups if involved(broken).intersection(group) for each in group if each in given]
    stated = " and ".join(f"{symbol} = {sizes[symbol]}" for symbol in blamed)
    text = f"the model cannot run {where} {stated}: {needs(broken)}"
    for symbol in reversed(blamed):
        whole = next(group for group in groups if symbol in group)
        for moved in ([each for each in whole if each is symbol or each not in given], whole):
            # A constraint that fails for the sake of another dimension is left for the next message.
            mine = [broken, *confined(constraints, whole)]
            working, size = accepted(moved, mine, sizes, sizes[symbol], strictly=True), sizes[symbol]
            if working.size:
                neighbours = [*working[working < size][-1:], *working[working > size][:1]]
                pattern = f" ({rhythm})" if (rhythm := gaps(working[working < 8 * _LONGEST_STEP])) else ""
                return f"{text}; {symbol} = {' or '.join(map(str, neighbours))} would work{pattern}"
    return text


def needs(constraint: Constraint) -> str:
    relation = ">=" if constraint.relation == ">=" else "=="
    return f"{constraint.node} needs {constraint.left} {relation} {constraint.right}"


def gaps(working: Array) -> str | None:
    """Which sizes work, if not all between the first and the last of `working` do."""
    if not working.size or working[-1] - working[0] + 1 == working.size:
        return None
    works = np.zeros(working[-1] + 1, bool)
    works[working[working >= 0]] = True
    for step in range(2, _LONGEST_STEP + 1):
        multiples = works[-(-max(working[0], 1) // step) * step :: step]
        if multiples.size > 1 and multiples.all():
            return f"multiples of {step} work"
    return f"only some sizes work: {', '.join(map(str, working[:3]))}, ..."
