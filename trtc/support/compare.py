"""Whether two sets of outputs agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from trtc.support.arrays import Array

# The error allowed in a float, as a share of the peak: room for rounding in another order, and no more.
TOLERANCE = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
HUGE = 1e30  # a mask's -3.4e38 is no peak to measure against, so such values are held to their own size

_LEAST_PEAK = 1e-6
# A mask adds one large number, or a few times that, to some elements. It stands this far above the others.
_LEAST_MASK, _MASK_SPREAD, _MASK_GAP = 1e3, 4, 30
_LEAST_BESIDE_MASK = 1e-2  # what a mask leaves may be nothing but rounding
_LEAST_SLICE = 16  # elements, for a row or a channel to have a peak of its own
_QUIETEST_SLICE = 1e-2  # of the tensor's peak, whose rounding may leak into it


@attrs.frozen
class Difference:
    agrees: bool
    error: float = 0.0  # the largest, as a share of the peak
    detail: str = ""
    may_be_rounding: bool = True  # false for NaN or an infinity in another place, and for a failure to run


def compare(expected: Mapping[str, Array], actual: Mapping[str, Array], tolerance: float | None = None) -> Difference:
    """Types, shapes, integers, NaN and infinities must be identical. `tolerance` can only widen a float's."""

    def of_output(name: str) -> Difference:
        if name not in actual:
            return Difference(False, 1, f'output "{name}" is missing', may_be_rounding=False)
        found = compare_arrays(expected[name], actual[name], tolerance or 0.0)
        return attrs.evolve(found, detail=f'output "{name}" {found.detail}')

    return worst(map(of_output, expected))


def worst(differences: Iterable[Difference]) -> Difference:
    """The first that disagrees, with the largest error of all."""
    found = list(differences)
    error = max((each.error for each in found), default=0.0)
    faults = sorted((each for each in found if not each.agrees), key=lambda each: each.may_be_rounding)
    return attrs.evolve(faults[0], error=error) if faults else Difference(True, error)


def compare_arrays(wanted: Array, got: Array, tolerance: float = 0.0) -> Difference:
    wanted, got = np.asarray(wanted), np.asarray(got)
    if mismatch := other_form(wanted, got):
        return Difference(False, 1, mismatch)
    if np.array_equal(wanted, got):
        return Difference(True)
    if wanted.dtype.name not in TOLERANCE:
        error = float(gaps(wanted, got).max()) / max(peak(wanted), 1) if wanted.dtype.kind in "iu" else 1
        return Difference(False, error, f"differs in {np.count_nonzero(wanted != got)} of {wanted.size} elements")
    gap = gaps(wanted, got)
    if np.isinf(gap).any():
        return Difference(False, 1, "has NaN or infinite values in other places", may_be_rounding=False)
    errors = gap / scales(wanted)
    at = errors.argmax()
    error, allowed = float(errors.flat[at]), max(tolerance, TOLERANCE[wanted.dtype.name])
    return Difference(error <= allowed, error, f"is off by {gap.flat[at]:.3g}, which is {error:.2g} of its peak")


def is_telling(output: object) -> bool:
    """Whether agreeing with it shows anything: it is not empty, nor all NaN."""
    if not isinstance(output, np.ndarray):
        return bool(output)  # a sequence
    return output.size > 0 and not (output.dtype.name in TOLERANCE and np.isnan(output).all())


def other_form(wanted: Array, got: Array) -> str | None:
    if wanted.dtype == got.dtype and wanted.shape == got.shape:
        return None
    return f"is {got.dtype}{list(got.shape)}, and should be {wanted.dtype}{list(wanted.shape)}"


def gaps(wanted: Array, got: Array) -> Array:
    """How far each element is off: infinitely, where just one side is NaN."""
    left, right = _computable(wanted), _computable(got)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(left - right))
    if (undefined := np.isnan(gap)).any():
        is_same = (left == right) | (np.isnan(left) & np.isnan(right))
        gap[undefined] = np.where(is_same, 0, np.inf)[undefined]
    return gap


def peak(array: Array) -> float:
    """The largest magnitude, but for huge ones."""
    sizes = np.abs(np.asarray(array, np.float64))
    return max(float(sizes[sizes < HUGE].max(initial=0)), _LEAST_PEAK)


def scales(array: Array) -> Array:
    """The peak that each element's error is measured against.

    A large element earns room for itself, and not for the others: a mask is no peak, and scores beside coordinates
    have the peak of their own row or channel.
    """
    own = np.nan_to_num(np.abs(_computable(array)), nan=0, posinf=0)
    usual = np.where(own < _least_masked(own), own, 0)
    top = max(float(usual.max(initial=0)), _LEAST_PEAK)
    if top < own.max(initial=0) < HUGE:
        top = max(top, _LEAST_BESIDE_MASK)
    nearest, floor = np.asarray(top, own.dtype), max(min(top, 1.0), _QUIETEST_SLICE * top)
    for axis, length in enumerate(own.shape):
        if floor < top and 1 < length <= own.size // _LEAST_SLICE:
            others = tuple(each for each in range(own.ndim) if each != axis)
            nearest = np.minimum(nearest, usual.max(others, keepdims=True))
    return np.asarray(np.maximum(own, np.maximum(nearest, floor)))


def _least_masked(sizes: Array) -> float:
    """The magnitude from which elements are taken for masks."""
    limit = HUGE
    while (top := float(sizes.max(initial=0, where=sizes < limit))) >= _LEAST_MASK:
        below = sizes < top / _MASK_SPREAD
        if not below.any() or sizes.max(initial=0, where=below) > top / _MASK_GAP:
            break
        limit = top / _MASK_SPREAD
    return limit


def _computable(array: Array) -> Array:
    return array if array.dtype == np.float32 else np.asarray(array, np.float64)
