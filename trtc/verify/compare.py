"""Whether two sets of outputs are the same answers."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import numpy as np

from trtc.ir.dtypes import Array

# The error allowed in a float, as a share of the output's peak: room for rounding in another order, and no more.
TOLERANCE = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
HUGE = 1e30  # a mask's -3.4e38 is no peak to measure against, so such values are held to their own size


@attrs.frozen
class Difference:
    agrees: bool
    error: float = 0.0  # the largest, as a share of the output's peak
    detail: str = ""


def compare(expected: Mapping[str, Array], actual: Mapping[str, Array], tolerance: float | None = None) -> Difference:
    """Types, shapes, integers, NaN and infinities must be identical. `tolerance` can only widen a float's."""
    largest = 0.0
    for name, wanted in expected.items():
        found = (
            _compare_arrays(wanted, actual[name], tolerance or 0.0)
            if name in actual
            else Difference(False, 1, "is missing")
        )
        if not found.agrees:
            return attrs.evolve(found, detail=f'output "{name}" {found.detail}')
        largest = max(largest, found.error)
    return Difference(True, largest)


def peak(array: Array) -> float:
    """The magnitude that errors are measured against."""
    sizes = np.abs(np.asarray(array, np.float64))
    return max(float(sizes[sizes < HUGE].max(initial=0)), 1e-6)


def _compare_arrays(wanted: Array, got: Array, tolerance: float) -> Difference:
    wanted, got = np.asarray(wanted), np.asarray(got)
    if wanted.dtype != got.dtype or wanted.shape != got.shape:
        return Difference(
            False, 1, f"is {got.dtype}{list(got.shape)}, and should be {wanted.dtype}{list(wanted.shape)}"
        )
    if wanted.dtype.name not in TOLERANCE:
        wrong = int(np.count_nonzero(wanted != got))
        return Difference(not wrong, float(wrong > 0), f"differs in {wrong} of {wanted.size} elements")
    allowed = max(tolerance, TOLERANCE[wanted.dtype.name])
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    ordinary = np.abs(wanted) < HUGE
    if (
        not np.allclose(got[~ordinary], wanted[~ordinary], rtol=allowed, equal_nan=True)
        or not np.isfinite(got[ordinary]).all()
    ):
        return Difference(False, 1, "has NaN, infinite or huge values in other places")
    gap = float(np.abs(wanted[ordinary] - got[ordinary]).max(initial=0))
    error = gap / peak(wanted)
    return Difference(error <= allowed, error, f"is off by {gap:.3g}, which is {error:.2g} of its peak")
