"""How far near ties and rounding alone move each output."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Mapping

import attrs
import numpy as np

from trtc.accuracy.deviation import FLOAT32_NOISE, Deviation, Limit
from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import Place, Simulation
from trtc.errors import RunError
from trtc.runtime.stages import SizeOutOfRange
from trtc.support.arrays import Array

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
    """The limits, widened by what happens when every result, and then every score, is pushed one way and the other.

    It is measured from the simulation's own outputs, since how those differ from the sample's is what is being judged.
    """
    margin = min(_NEAR_TIE, 10 ** (-max(each.snr_db for each in limits.values()) / 20) / 2)
    rounded = simulation.selections.rounded
    widened = {name: attrs.evolve(limits[name], is_quantity=name in rounded) for name in sample.expected}
    try:
        calm = simulation.run(sample.feed)
    except (RunError, SizeOutOfRange):
        return widened
    own = Sample(sample.feed, {x: calm[x].astype(np.float64) if x in rounded else calm[x] for x in widened})
    own = own.thin(rows) if sample.thinned else own
    for sign, push in itertools.product((1, -1), (0.0, margin) if simulation.selections.heads else (0.0,)):
        feed = {name: _nudged(array, sign * noise) for name, array in sample.feed.items()}
        with contextlib.suppress(RunError, SizeOutOfRange):
            found = own.deviations(simulation.run(feed, fp16, tf32, sign * noise, sign * push), rows)
            for name, each in found.items():
                # A near tie excuses what was selected, and not noise in whatever is computed from that.
                is_excused = not push or name in rows or np.array_equal(calm[name], np.round(calm[name] * 1.0))
                widened[name] = widened[name].widened(each if is_excused else Deviation(misfit=each.misfit))
    return widened


def _nudged(array: Array, share: float) -> Array:
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        return np.asarray(array * (1 + share * np.random.default_rng(0).uniform(-1, 1, array.shape)), array.dtype)
