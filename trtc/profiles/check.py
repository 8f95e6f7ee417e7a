"""Refusing a profile that TensorRT cannot build: the graph fails at a corner, or a tensor is too large there."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.ir.nodes import describe
from trtc.profiles.choose import CORNER_NAMES, Profile, RangeRefused, corners
from trtc.profiles.dim_request import Requests
from trtc.profiles.explain import needs
from trtc.profiles.solve import Constraints, Sizes, accepted, confined, count_at, holds, involved, linked_groups
from trtc.targets.legality import MAX_ELEMENTS


def check_corners(profile: Profile, requests: Requests, constraints: Constraints) -> None:
    """Constraints on computed sizes are skipped: their node may have run in an earlier stage, or be gone."""
    for name, sizes in zip(CORNER_NAMES, corners(profile)):
        for constraint in constraints:
            if holds(constraint, sizes):
                continue
            used = [symbol for symbol in requests if symbol in involved(constraint)]
            if used and not any(requests[symbol].is_computed for symbol in used):
                flags = " ".join(f"--dim {symbol}=MIN:OPT:MAX" for symbol in used)
                raise RangeRefused(
                    f"no range was found for {' and '.join(map(str, used))}: {needs(constraint)}, "
                    f"which fails at the {name} {_listed(used, sizes)}\n"
                    f"  help: give sizes that the model runs at, with {flags} or one --inputs file"
                )


def oversized(profile: Profile, volumes: Collection[Dim]) -> tuple[Dim, dict[Symbol, int]] | None:
    """The largest number of elements above TensorRT's limit, and the corner at which it is reached."""
    found = [(volume, sizes) for sizes in corners(profile) for volume in volumes]
    worst = max(found, key=lambda each: count_at(*each), default=None)
    return worst if worst and count_at(*worst) > MAX_ELEMENTS else None


def check_volumes(profile: Profile, volumes: Mapping[Dim, ir.Value], constraints: Constraints) -> None:
    """`volumes` has each number of elements, and a tensor that has it."""
    if (worst := oversized(profile, volumes)) is None:
        return
    volume, sizes = worst
    used = [symbol for symbol in profile if symbol in dims.sources(volume)]
    groups = [group for group in linked_groups(list(profile), constraints) if not set(group).isdisjoint(used)]
    # The longest axes shrink together, as the sides of an image do. Shorter ones join them if that is not enough.
    way_out = "use smaller sizes"
    for shortest in sorted({sizes[symbol] for symbol in used}, reverse=True):
        moved = [symbol for group in groups for symbol in group if sizes[symbol] >= shortest]
        if (size := _largest_fitting(moved, sizes, volumes, constraints)) is not None:
            way_out = f"{' = '.join(map(str, moved))} = {size} is the largest that fits"
            break
    tensor = f"the output of {describe(node)}" if (node := volumes[volume].producer()) else f'"{volumes[volume].name}"'
    raise RangeRefused(
        f"at {_listed(used, sizes)}, {tensor} has {count_at(volume, sizes):,} elements, "
        f"and the most that TensorRT allows is {MAX_ELEMENTS:,}; {way_out}"
    )


def _largest_fitting(
    moved: list[Symbol], sizes: Sizes, volumes: Collection[Dim], constraints: Constraints
) -> int | None:
    changing = [volume for volume in volumes if not dims.sources(volume).isdisjoint(moved)]

    def is_too_large(size: int) -> bool:
        return any(count_at(volume, {**sizes, **dict.fromkeys(moved, size)}) > MAX_ELEMENTS for volume in changing)

    most = bisect.bisect(range(1, max(sizes[symbol] for symbol in moved) + 1), False, key=is_too_large)
    stand_ins = {symbol: Symbol(symbol.name, 1).dim for symbol in moved}  # without the bounds that the user gave
    # A size that only follows from these, as a mask's length does, is left to shrink too.
    unbounded = [
        attrs.evolve(each, left=dims.substitute(each.left, stand_ins), right=dims.substitute(each.right, stand_ins))
        for each in confined(constraints, moved)
    ]
    working = accepted([*dims.symbols(*stand_ins.values())], unbounded, sizes, most, strictly=True)
    return int(working[working <= most].max(initial=0)) or None


def _listed(used: Sequence[Symbol], sizes: Sizes) -> str:
    return " and ".join(f"{symbol} = {sizes[symbol]}" for symbol in used)
