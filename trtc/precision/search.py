"""Finding the fewest layers to keep in float32 for the outputs to be within the budget."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs
import numpy as np

from trtc.accuracy.allowance import allowing_for_ties
from trtc.accuracy.budget import Budget
from trtc.accuracy.deviation import Deviation, Limit, deviation
from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import Place, Simulation
from trtc.errors import RunError, VerificationError
from trtc.precision.plan import Plan
from trtc.precision.sensitivity import Layer, bargains, by_sensitivity
from trtc.runtime.manifest import Manifest
from trtc.runtime.stages import SizeOutOfRange
from trtc.support.arrays import Feed
from trtc.support.progress import Progress

# A good ratio can hide a few gross errors. So under the default budget, if an error is above _GROSS of its output's
# peak, layers are kept in float32 until none is above _AIM, unless that takes more than _AIM_COST of the work. Then
# only bargains are.
_GROSS, _AIM, _AIM_COST = 0.02, 0.01, 1 / 3
_HEADROOM = 0.7  # a GPU rounds in another order, and its largest error is another draw
# How the layers that are kept compute, from the fastest: whether in TF32, and how many have split precision.
_FLOAT32_MODES = ((True, 0), (True, 1), (True, 4), (False, 0))
_DROWNED_DB = 10
_PROBED_ROWS, _PROBED_MULTIPLY_ADDS = 4, 3e10


@attrs.frozen
class Outcome:
    """Of one plan on every sample."""

    plan: Plan
    allows_tf32: bool
    deviations: Sequence[Mapping[str, Deviation]]
    fault: str | None  # how it misses the budget
    error_limit: float | None = None  # on an engine's largest error, as a share of the peak
    outliers: Collection[str] = ()  # the outputs whose worst elements do not count
    probabilities: Collection[str] = ()  # those that have no limit on their largest error

    @property
    def largest_error(self) -> float:
        return max((each.largest for found in self.deviations for each in found.values()), default=0.0)

    @property
    def noise(self) -> float:
        return max(map(_noise, self.deviations), default=0.0)

    def is_within(self, largest_error: float) -> bool:
        limited = (each for found in self.deviations for name, each in found.items() if name not in self.probabilities)
        return self.fault is None and all(each.largest <= largest_error for each in limited)


@attrs.define(slots=False)
class Search:
    plan: Plan
    simulation: Simulation
    samples: Sequence[Sample]
    rows: Mapping[str, int]
    budget: Budget
    manifest: Manifest
    progress: Progress
    _outliers: Collection[str] = ()

    def run(self) -> Outcome:
        self.progress("simulating fp16", None)
        first = self._try(self.plan, True)
        if first.fault is None and not self.budget.is_default:
            return first
        if first.is_within(_GROSS):
            return attrs.evolve(first, error_limit=2 * _GROSS)
        ranked = self._ranked(first)
        layers = [layer for layer, _ in ranked]
        in_order = attrs.evolve(self.plan, layers=layers)
        first = attrs.evolve(first, plan=in_order)

        @functools.cache
        def keeping(count: int, mode: tuple[bool, int] = _FLOAT32_MODES[0]) -> Outcome:
            self.progress(f"simulating fp16, with {count} layers kept in float32", None)
            return self._try(in_order.keeping(count, mode[1]), mode[0])

        def fewest(most: int, mode: tuple[bool, int], suffices: Callable[[Outcome], bool]) -> Outcome:
            return keeping(least(most, lambda count: suffices(keeping(count, mode))), mode)

        if self.budget.is_default:
            for mode in _FLOAT32_MODES:
                if keeping(most := self._affordable(layers), mode).is_within(_AIM):
                    found = fewest(most, mode, lambda each: each.is_within(_AIM * _HEADROOM))
                    return attrs.evolve(found, error_limit=_AIM)
                if not keeping(most, _FLOAT32_MODES[-1]).is_within(_GROSS):  # no coarser mode will then be within _AIM
                    break
            self._outliers = self._ill_conditioned()
            keeping.cache_clear()
            first = keeping(0) if first.fault else attrs.evolve(first, outliers=self._outliers)
            bargain = keeping(cheap) if (cheap := bargains(ranked)) else first
            if bargain.fault is None and 2 * bargain.noise < first.noise:
                return bargain
        if first.fault is None:
            return first
        for mode in _FLOAT32_MODES:
            if (widest := keeping(len(layers), mode)).fault is None:
                return fewest(len(layers), mode, lambda each: each.fault is None)
        cause = "the nodes of --fp16-nodes in fp16" if widest.plan.fp16 else "all in float32"
        raise VerificationError(f"the accuracy budget is missed even with {cause}: {widest.fault}")

    def _ill_conditioned(self) -> set[str]:
        """The outputs that have gross errors even in TF32, which is what TensorRT does with float32 by default."""
        layers = [place for place in self.plan.fp16 if self.plan.entries[place].is_layer]
        found = (self._judge(at, (), layers)[0] for at in range(len(self.samples)))
        return {name for deviations in found for name, each in deviations.items() if each.largest > _GROSS}

    def _affordable(self, layers: Sequence[Layer]) -> int:
        costs = list(itertools.accumulate(each.cost for each in layers))
        return bisect.bisect(costs, _AIM_COST * costs[-1]) if costs else 0

    def _try(self, plan: Plan, allows_tf32: bool) -> Outcome:
        judged = [self._judge(at, plan.fp16, plan.tf32() if allows_tf32 else ()) for at in range(len(self.samples))]
        fault = next((fault for _, fault in judged if fault), None)
        probabilities = self.simulation.selections.probabilities
        return Outcome(plan, allows_tf32, [each for each, _ in judged], fault, None, self._outliers, probabilities)

    def _judge(self, at: int, fp16: Sequence[Place], tf32: Sequence[Place]) -> tuple[dict[str, Deviation], str | None]:
        sample = self.samples[at]
        try:
            actual = self.simulation.run(sample.feed, fp16, tf32)
        except (RunError, SizeOutOfRange) as error:
            return dict.fromkeys(sample.expected, Deviation(misfit=str(error))), f"{error}, for inputs {sample}"
        found, beyond = self._judged(sample, actual, {name: Limit(self._least_db(name)) for name in sample.expected})
        if self.budget.metric:
            is_good = self.budget.metric(sample.expected, {name: actual[name] for name in sample.expected})
            return found, None if is_good else f"the metric refuses the outputs for inputs {sample}"
        if beyond:
            standard, limits = self._allowance(at)
            found, beyond = self._judged(standard, actual, limits)
        faults = [f'output "{name}" {found[name]}' for name in beyond]
        # Near ties excuse a selection only if its scores are within the budget too.
        for name, wanted in self._scores(at).items():
            if (of_scores := deviation(wanted, actual[name])).snr_db < self._least_db(name):
                faults.append(f'what "{self.simulation.scores[name]}" selects by {of_scores}')
        return found, f"{faults[0]}, for inputs {sample}" if faults else None

    def _judged(
        self, sample: Sample, actual: Feed, limits: Mapping[str, Limit]
    ) -> tuple[dict[str, Deviation], list[str]]:
        eased = {name: attrs.evolve(each, outliers=name in self._outliers) for name, each in limits.items()}
        return sample.judge(actual, self.rows, eased)

    def _least_db(self, name: str) -> float:
        return self.budget.snr_db.get(name, min(self.budget.snr_db.values()))

    @functools.cached_property
    def _allowance(self) -> Callable[[int], tuple[Sample, Mapping[str, Limit]]]:
        """Where float32's rounding drowns an output, any fp16 would pass. It is held to the float32 result instead."""

        def allowance(at: int) -> tuple[Sample, Mapping[str, Limit]]:
            sample, selected = self.samples[at], self.simulation.selections.selected
            strict = {name: Limit(self._least_db(name)) for name in sample.expected}
            limits = allowing_for_ties(strict, sample, self.rows, self.simulation)
            low = (x for x in limits if limits[x].snr_db < min(_DROWNED_DB, strict[x].snr_db))
            if drowned := [x for x in low if x not in selected and sample.expected[x].dtype.kind == "f"]:
                exact = self.simulation.run(sample.feed)
                sample = attrs.evolve(sample, expected=sample.expected | {x: exact[x] for x in drowned})
            return sample, limits | {x: attrs.evolve(limits[x], snr_db=strict[x].snr_db) for x in drowned}

        return functools.cache(allowance)

    @functools.cached_property
    def _scores(self) -> Callable[[int], Feed]:
        def scores(at: int) -> Feed:
            exact = self.simulation.run(self.samples[at].feed) if self.simulation.scores else {}
            return {name: exact[name] for name in self.simulation.scores}

        return functools.cache(scores)

    def _ranked(self, first: Outcome) -> list[tuple[Layer, float]]:
        """On the sample with the most noise. What is selected jumps, so its scores stand for it."""
        worst = max(zip(self.samples, first.deviations), key=lambda each: _noise(each[1]))[0]
        feed = self._worst_rows(worst)
        exact = self.simulation.run(feed)
        jumps = self.simulation.selections.selected if self.simulation.scores else ()
        probe = Sample(
            feed, {name: exact[name] for name in (*worst.expected, *self.simulation.scores) if name not in jumps}
        )

        def noise_of(layers: Sequence[Layer]) -> float:
            self.progress("measuring each layer's sensitivity to fp16", None)
            try:
                actual = self.simulation.run(feed, [place for each in layers for place in each.places])
            except (RunError, SizeOutOfRange):
                return 1.0
            return _noise(probe.deviations(actual, {}))

        return by_sensitivity(self.plan.layers, noise_of)

    def _worst_rows(self, sample: Sample) -> Feed:
        """A few rows of a batch rank the layers as well as all of them, in less time."""
        first_axes = {
            each.name: each.shape[0] for each in (*self.manifest.inputs, *self.manifest.outputs) if each.shape
        }
        name = next((name for name in sample.expected if isinstance(first_axes.get(name), str)), None)
        batched = [each for each in sample.feed if name and first_axes.get(each) == first_axes[name]]
        if name is None or not batched or len(wanted := sample.expected[name]) == 1:
            return sample.feed
        try:
            got = self.simulation.run(sample.feed, self.plan.fp16)[name]
            gaps = np.abs(got.astype(np.float64) - wanted).reshape(len(wanted), -1).max(1, initial=0)
            rows = np.argsort(np.nan_to_num(gaps, nan=np.inf))[-self._affordable_rows(batched[0]) :]
            self.simulation.run(fewer := sample.feed | {each: sample.feed[each][rows] for each in batched})
        except (RunError, SizeOutOfRange, ValueError):
            return sample.feed
        return fewer

    def _affordable_rows(self, name: str) -> int:
        usual = next((each.opt[0] for stage in self.manifest.stages for each in stage.inputs if each.name == name), 1)
        of_a_row = sum(each.multiply_adds for each in self.plan.entries.values()) / max(usual, 1)
        return int(min(max(_PROBED_MULTIPLY_ADDS / max(of_a_row, 1), 1), _PROBED_ROWS))


def _noise(deviations: Mapping[str, Deviation]) -> float:
    return sum(each.noise for each in deviations.values())


def least(most: int, suffices: Callable[[int], bool]) -> int:
    """0 does not suffice. Noise is uneven, so the result is a count that was seen to, or else `most`."""
    too_few = 0
    while most - too_few > max(most // 8, 1):
        too_few, most = (too_few, middle) if suffices(middle := (too_few + most) // 2) else (middle, most)
    return most
