"""Finding the fewest layers to keep out of INT8 for the held-out samples to be within the budget."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
import numpy as np

from trtc.accuracy.budget import FP16_DB, Budget
from trtc.accuracy.deviation import Deviation, deviation
from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import Place, Simulation
from trtc.errors import RunError
from trtc.precision.search import least
from trtc.precision.sensitivity import Layer, bargains, by_sensitivity
from trtc.quantization.budget import clear_labels, constant_db, is_within, keeps_labels, pooled
from trtc.quantization.qdq import switch
from trtc.runtime.stages import SizeOutOfRange
from trtc.support.arrays import Feed
from trtc.support.progress import Progress


@attrs.frozen
class Measured:
    layers: Sequence[Place]  # in INT8
    deviations: Mapping[str, Deviation]
    is_good: bool


@attrs.frozen
class _Trial:
    deviations: Mapping[str, Deviation]
    is_accepted: bool  # by the user's metric
    labels: Sequence[bool]  # whether each is kept


@attrs.frozen(slots=False)
class Search:
    """`fp16` and `tf32` are how the nodes compute when they are not in INT8."""

    simulation: Simulation
    samples: Sequence[Sample]
    rows: Mapping[str, int]
    budget: Budget
    fp16: Sequence[Place]
    tf32: Sequence[Place]
    progress: Progress
    excuses_fp16: bool = False  # fp16 alone was accepted on these samples, so what it changes is a near tie

    def ranked(self, layers: Sequence[Layer], probes: int) -> list[tuple[Layer, float]]:
        """On the `probes` samples with the most noise. What is selected jumps, so its scores stand for it."""
        jumps = self.simulation.selections.selected if self.simulation.scores else ()

        def noise(found: Mapping[str, Deviation]) -> float:
            return sum(10 ** ((self._least_db(x) - min(self.budget.snr_db.values()) - found[x].snr_db) / 10)
                       + bool(found[x].misfit) + found[x].changed / max(found[x].total, 1)
                       for x in found if x not in jumps)  # fmt: skip

        def noise_of(some: Sequence[Layer]) -> float:
            self.progress("measuring each layer's sensitivity to INT8", None)
            switches = [switch(each.places[0]) for each in some]
            return sum(noise(self._compare(at, switches, ())[0]) for at in worst) / len(worst)

        first = self._each(tuple(each.places[0] for each in layers))
        worst = sorted(range(len(self.samples)), key=lambda at: -noise(first[at].deviations))[:probes]
        return by_sensitivity(layers, noise_of)

    def best(self, ranked: Sequence[tuple[Layer, float]]) -> Measured:
        """The most harmful come first. With none of them in INT8, the result is fp16's, good or not."""
        layers = [layer.places[0] for layer, _ in ranked]
        # So few samples cannot show that 98% of the labels are kept, so a margin that costs little is taken.
        if self.budget.is_default and any(each.labels for each in self._each(layers)):
            found = self.measure(layers).deviations
            if any(each.snr_db - constant_db(self.samples, name) < FP16_DB for name, each in found.items()):
                layers = layers[bargains(ranked) :]
        if (whole := self.measure(layers)).is_good:
            return whole
        return self.measure(layers[least(len(layers), lambda count: self.measure(layers[count:]).is_good) :])

    def measure(self, layers: Sequence[Place]) -> Measured:
        found = self._each(tuple(layers))
        together = {name: pooled([each.deviations[name] for each in found]) for name in found[0].deviations}
        if self.budget.metric:
            return Measured(layers, together, all(each.is_accepted for each in found))
        if layers and self.budget.is_default and not keeps_labels([x for each in found for x in each.labels]):
            return Measured(layers, together, False)
        in_fp16 = self._each(()) if self.excuses_fp16 else []
        beyond_ties = {
            name: attrs.evolve(x, changed=x.changed - sum(each.deviations[name].changed for each in in_fp16))
            for name, x in together.items()
        }
        return Measured(layers, together, all(is_within(x, self._least_db(name)) for name, x in beyond_ties.items()))

    def _each(self, layers: Collection[Place]) -> list[_Trial]:
        if (key := frozenset(layers)) not in self._known:
            self._known[key] = list(self._on_every_sample([*map(switch, layers), *self.fp16], len(layers)))
        return self._known[key]

    def _on_every_sample(self, places: Sequence[Place], count: int) -> Iterator[_Trial]:
        for at, sample in enumerate(self.samples):
            self.progress(f"simulating {count} layers in INT8", at / len(self.samples))
            found, actual = self._compare(at, places, self.tf32)
            metric = self.budget.metric
            accepted = bool(actual and metric and metric(sample.expected, {x: actual[x] for x in sample.expected}))
            scores = (sample.expected.keys() & actual.keys()).difference(self.simulation.selections.selected)
            yield _Trial(
                found, accepted, [each for x in scores for each in clear_labels(sample.expected[x], actual[x])]
            )

    def _compare(self, at: int, places: Sequence[Place], tf32: Sequence[Place]) -> tuple[dict[str, Deviation], Feed]:
        sample, scores, rounded = self.samples[at], self._scores[at], self.simulation.selections.rounded
        try:
            actual = self.simulation.run(sample.feed, places, tf32)
        except (RunError, SizeOutOfRange) as error:
            return dict.fromkeys((*sample.expected, *scores), Deviation(misfit=str(error))), {}
        expected = {name: x.astype(np.float64) if name in rounded else x for name, x in sample.expected.items()}
        found = Sample(sample.feed, expected).deviations(actual, self.rows)
        return found | {name: deviation(wanted, actual[name]) for name, wanted in scores.items()}, actual

    def _least_db(self, name: str) -> float:
        return self.budget.snr_db.get(name, min(self.budget.snr_db.values()))

    @functools.cached_property
    def _known(self) -> dict[frozenset[Place], list[_Trial]]:
        return {}

    @functools.cached_property
    def _scores(self) -> list[Feed]:
        exact = (self.simulation.run(each.feed) if self.simulation.scores else {} for each in self.samples)
        return [{name: each[name] for name in self.simulation.scores} for each in exact]
