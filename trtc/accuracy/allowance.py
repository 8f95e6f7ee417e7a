"""How far near ties and rounding alone move each output."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from trtc.accuracy.deviation import Deviation, Limit
from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import FLOAT32_NOISE, Place, Simulation
from trtc.ir.dtypes import Array
from trtc.reference import RunError
from trtc.runtime.stages import SizeOutOfRange

_NEAR_TIE = 0.01  # of a score: the most by which a row that is selected may trail one that is not


def allowing_for_ties(
    limits: Mapping[str, Limit],
    sample: Sample,
    rows: Mapping[str, int],
    simulation: Simulation,
    fp16: Collection[Place] = (),
    tf32: Collection[Place] = (),
    noise: float = FLOAT32_NOISE,
) -> dict[str, Limit]:
    """The limits, widened by what happens when every score is pushed one way, and then the other."""
    margin = min(_NEAR_TIE, 10 ** (-max(each.snr_db for each in limits.values()) / 20) / 2)
    found: list[Mapping[str, Deviation]] = []
    for sign in (1, -1):
        feed = {name: _nudged(array, sign * noise) for name, array in sample.feed.items()}
        try:
            found.append(sample.deviations(simulation.run(feed, fp16, tf32, sign * noise, sign * margin), rows))
        except (RunError, SizeOutOfRange):
            continue
    return {name: limits[name].widened(each[name] for each in found) for name in sample.expected}


def _nudged(array: Array, share: float) -> Array:
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        return np.asarray(array * (1 + share * np.random.default_rng(0).uniform(-1, 1, array.shape)), array.dtype)
