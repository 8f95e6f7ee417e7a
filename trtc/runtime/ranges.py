"""Refusing values that would get a wrong answer: those outside an input's range, and those that the network flags."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trtc.errors import UsageError
from trtc.runtime.manifest import Flag, Tensor, ValueRange, Values
from trtc.support.arrays import are_equal

_MAX_DRIFT = 1e-3  # of a value's distance from a pole. A logarithm is then off by about 1e-4 of its size


def outside(allowed: ValueRange, given: Any) -> float | None:
    """An element that the range does not admit, if there is one. NaN is in every range."""
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":  # bfloat16 and its like
        array = array.astype(np.float32)
    if not array.size:
        return None
    lo, hi = array.min().item(), array.max().item()
    if not (math.isfinite(lo) and math.isfinite(hi)):
        kept = array[np.isfinite(array) if allowed.infinite else ~np.isnan(array)]
        return outside(allowed, kept) if kept.size < array.size else max(lo, hi, key=abs)
    if lo < allowed.min or hi > allowed.max:
        return hi if hi > allowed.max else lo  # type: ignore[no-any-return]
    if allowed.smallest and (tiny := array[(array != 0) & (np.abs(array) < allowed.smallest)]).size:
        return tiny[0].item()  # type: ignore[no-any-return]
    return None


def element_misfit(name: str, limits: Values | None, value: Any) -> str | None:
    if limits is None:
        return None
    elements = np.asarray(value).ravel().tolist()
    if all(lo <= n <= hi for lo, n, hi in zip(limits.min, elements, limits.max)):
        return None
    return f'input "{name}" holds {elements}, outside the compiled range {limits.min} to {limits.max}'


def check_values(declared: Tensor, array: Any) -> None:
    if (allowed := declared.range) and (found := outside(allowed, array)) is not None:
        raise UsageError(
            f'input "{declared.name}" holds {found}, and must be {allowed}: {allowed.reason}\n  help: {allowed.help}'
        )
    if misfit := element_misfit(declared.name, declared.values, array):
        raise UsageError(f"{misfit}; compile with --min-shapes or --max-shapes to widen it")
    for pole in declared.poles or ():
        with np.errstate(all="ignore"):
            gap = array - pole
            is_lost = np.abs(array.astype(np.float32) - np.float32(pole) - gap) > _MAX_DRIFT * np.abs(gap)
        if is_lost.any():
            raise UsageError(
                f'input "{declared.name}" holds {float(array[is_lost][0])}, and the model is infinite at {pole}: '
                "float32, which it runs in, has too few digits for the distance between them\n"
                "  help: clip the input, or change the model to take that distance as its input"
            )


def check_result(declared: Tensor, array: Any, inputs: Iterable[Any]) -> None:
    if (allowed := declared.range) is None or not array.size:
        return
    lo, hi = array.min().item(), array.max().item()
    is_within = lo <= hi if allowed.infinite else allowed.min <= lo <= hi <= allowed.max  # neither holds of NaN
    if not is_within and all(np.isfinite(each).all() for each in inputs):
        raise UsageError(
            f'for this input {allowed.reason}: output "{declared.name}" holds {max(lo, hi, key=abs):g}\n'
            f"  help: {allowed.help}"
        )


def is_raised(flag: Flag, value: Any, inputs: Mapping[str, Any]) -> bool:
    """`inputs` are the model's, in their own types. An output of the same name has been rounded."""
    if not np.asarray(value).any():
        return False
    return not flag.unless_exact or not all(_is_exact(inputs[name]) for name in flag.unless_exact)


def _is_exact(array: Any) -> bool:
    with np.errstate(over="ignore"):
        return are_equal(np.asarray(array, np.float32), np.asarray(array))
