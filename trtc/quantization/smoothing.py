"""Moving part of the differences between a tensor's channels into the weights that read it, where that costs less."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtc.quantization.rounding import can_compensate
from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import STEPS, grouped
from trtc.support.arrays import Array

_STRENGTHS = (0.35, 0.5, 0.7, 1.0)
_COMPENSATED = 0.25  # of the weights' noise is left, where their errors can be made to cancel
# A channel that was quiet in calibration may be loud on other inputs, so none gets less range than a quantile of them.
_STEADINESS, _QUANTILE = (0.3, 0.55), (0.9, 0.15)


class Reader:
    """A layer and its input, from which the noise of quantizing both is estimated."""

    def __init__(self, layer: ir.Node, seen: Statistics) -> None:
        weights = grouped(layer)
        self.seen, self._taps = seen, weights.shape[3] * (_COMPENSATED if can_compensate(layer) else 1)
        self._largest = np.ascontiguousarray(np.abs(weights).max(3))
        self.importance = np.einsum("goit,goit->gi", weights, weights).ravel()
        self.weight_peaks = self._largest.max(1).ravel()
        self._variance = seen.mean(np.square(seen.rows - seen.mean(seen.rows)))
        self._nonzero = seen.mean(seen.rows != 0)

    def noise(self, gain: Array, offset: Array | None = None) -> float:
        """As a share of the result's power, if the input is multiplied by `gain` after `offset` is added."""
        peaks = self.seen.peaks if offset is None else np.maximum(self.seen.high + offset, -offset - self.seen.low)
        of_input = (peaks * gain).max() ** 2 * (self.importance * self._nonzero / gain**2).sum()
        steps = np.square((self._largest / gain.reshape(len(self._largest), 1, -1)).max(2)).sum(1)
        of_weights = self._taps * steps @ (self._variance * gain**2).reshape(len(steps), -1).sum(1)
        return float(of_input + of_weights) / (12 * STEPS**2) / max(float(self.importance @ self._variance), 1e-30)


def best_gain(readers: Sequence[Reader], offset: Array | None = None) -> tuple[Array, float]:
    """For the channels that all of `readers` share; and the factor by which it changes their noise."""
    ones = np.ones_like(readers[0].importance)
    with np.errstate(all="ignore"):
        before = max(sum(each.noise(ones) for each in readers), 1e-30)
        gains = [ones, *_candidates(readers, offset)]
        noises = np.nan_to_num([sum(each.noise(gain, offset) for each in readers) for gain in gains], nan=np.inf)
    return gains[int(noises.argmin())], float(noises.min() / before)


def _candidates(readers: Sequence[Reader], offset: Array | None) -> Iterator[Array]:
    def relative(peaks: Sequence[Array], quiet: float = 0.5) -> Array:
        highest = np.max([each / each.max() for each in peaks], 0)
        return np.asarray(np.maximum(highest, max(float(np.quantile(highest, quiet)), 2.0**-10)))

    quiet = float(np.interp(min(each.seen.steadiness for each in readers), _STEADINESS, _QUANTILE))

    ranges = relative([each.seen.peaks if offset is None else each.seen.high + offset for each in readers], quiet)
    weights = relative([each.weight_peaks for each in readers])
    for strength in _STRENGTHS:
        gain = weights ** (1 - strength) / ranges**strength
        yield np.asarray(gain / (gain * ranges).max(), np.float32)  # the tensor's peak stays as it is
