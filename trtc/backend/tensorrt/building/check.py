"""Holding engines to the original model's outputs, end to end."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Callable

import attrs
import numpy as np

from trtc.accuracy.budget import FP16_DB, Budget, BudgetLike
from trtc.accuracy.deviation import FLOAT32_NOISE, Deviation, Limit
from trtc.accuracy.samples import Answers, Sample
from trtc.backend.tensorrt.building.device import CannotRun
from trtc.errors import RunError, TrtcError, UsageError, one_line
from trtc.quantization.budget import int8_limit
from trtc.runtime.stages import SizeOutOfRange, run_stages
from trtc.runtime.validate import choose_profile
from trtc.support.arrays import Feed
from trtc.support.onnx_types import BF16, F16, I8

if TYPE_CHECKING:
    from trtc.backend.tensorrt.building.host import Host

RunStage = Callable[[int, Feed], Feed]

_FLOAT32_DB = 60.0
_TF32_NOISE, _BF16_NOISE = 2.0**-10, 2.0**-7
_SLIGHT_DB = 10.0
_TELLING_DB = 6.0  # an output that rounding alone takes below this shows nothing


@attrs.frozen
class Fault:
    sample: Sample
    detail: str
    is_slight: bool = False  # a little more rounding than the host foresaw would explain it

    def __str__(self) -> str:
        return f"{self.detail}, for {'given' if self.sample.is_given else 'generated'} inputs {self.sample}"


@attrs.define(slots=False)
class Check:
    """`given` are the user's inputs. `standard` runs a stage in float32, for the samples that the folder lacks."""

    host: Host
    given: Sequence[Feed]
    accuracy: BudgetLike
    standard: RunStage
    _limits: dict[int, Mapping[str, Limit]] = attrs.field(factory=dict)  # once near ties have been allowed for
    _passed: list[tuple[Sample, Mapping[str, Deviation]]] = attrs.field(factory=list)

    @functools.cached_property
    def answers(self) -> Answers:
        """Raises CannotRun if there are none. The smallest come first."""
        try:
            stored = self.host.answers(self._standard_outputs)
            samples = [*stored.samples, *map(self._given_sample, self.given)]
        except RunError as error:
            raise CannotRun(f"the host cannot run the model: {error}") from None
        if not (samples := [each for each in samples if each.expected]):
            why = "its outputs are random" if self.host.noise.outputs else "no generated input runs; give --inputs"
            raise CannotRun(why)
        return attrs.evolve(stored, samples=sorted(samples, key=lambda each: sum(x.size for x in each.feed.values())))

    def settled(self) -> Answers:
        """The samples that fit the profiles, each with its limits, so that judging them needs no host."""
        rows, fitting = self.answers.rows, filter(self._fits, self.answers.samples)
        thinned = (each if each.thinned else each.thin(rows) for each in fitting)
        samples = [attrs.evolve(each, limits=each.limits or self._allowing_for_ties(each)) for each in thinned]
        return attrs.evolve(self.answers, samples=samples)

    def fault(self, run: RunStage) -> Fault | None:
        """The first sample on which the stages, run in this way, are wrong."""
        passed = []
        for index, sample in enumerate(self.answers.samples):
            try:
                actual = self.outputs(run, sample.feed)
            except CannotRun:
                raise
            except (SizeOutOfRange, UsageError) as error:
                if self._fits(sample):
                    return Fault(sample, one_line(error))
                continue
            except TrtcError as error:
                return Fault(sample, one_line(error))
            found, detail = self._judge(index, sample, actual)
            limits = self._limits.get(index) or self._strict(sample)
            if detail:
                return Fault(sample, detail, all(_is_near(each, limits[name]) for name, each in found.items()))
            passed.append((sample, {name: each for name, each in found.items() if _tells(each, limits[name])}))
        self._passed = [each for each in passed if each[1]]
        return None

    def summary(self) -> str:
        """Of the latest check that passed."""
        if not self._passed:
            return "not checked: rounding alone changes its outputs for every input tried; give real ones with --inputs"
        samples, compared = [each for each, _ in self._passed], {name for _, each in self._passed for name in each}
        shapes = len({tuple(x.shape for x in each.feed.values()) for each in samples})
        given = sum(each.is_given for each in samples)
        inputs = f", with {_counted(given, 'given input')}" if given else ""
        least = min(each.snr_db for _, found in self._passed for each in found.values())
        left_out = ", ".join(f'"{each.name}"' for each in self.host.manifest.outputs if each.name not in compared)
        text = f"agrees with {self.answers.standard} at {_counted(shapes, 'shape')}{inputs}, to {least:.0f} dB"
        return f"{text}; not compared, as noise or rounding decides it: {left_out}" if left_out else text

    def outputs(self, run: RunStage, feed: Feed) -> Feed:
        stages = self.host.manifest.stages

        def checked(index: int, given: Feed) -> Feed:
            choose_profile(stages[index].inputs, given)
            return run(index, given)

        found = run_stages(stages, checked, feed)
        return {each.name: np.asarray(found[each.name], each.dtype) for each in self.host.manifest.outputs}

    def _standard_outputs(self, feed: Feed) -> Feed:
        return self.outputs(self.standard, feed)

    def _given_sample(self, feed: Feed) -> Sample:
        quiet = self.host.noise.silenced(feed)
        try:
            return Sample(quiet, self.host.noise.repeatable(self._standard_outputs(quiet)), is_given=True)
        except (RunError, SizeOutOfRange) as error:
            raise UsageError(f"--inputs: {error}") from None

    def _fits(self, sample: Sample) -> bool:
        """A generated input can lie between two profiles, or make the model compute a size beyond its range."""
        try:
            return bool(self._standard_outputs(sample.feed))
        except (SizeOutOfRange, UsageError, RunError):
            return False

    def _judge(self, index: int, sample: Sample, actual: Feed) -> tuple[Mapping[str, Deviation], str | None]:
        rows = self.answers.rows
        found, beyond = sample.judge(actual, rows, self._limits.get(index) or self._strict(sample))
        if sample.is_given and self._budget.metric:
            is_good = self._budget.metric(sample.expected, {name: actual[name] for name in sample.expected})
            return found, None if is_good else "the metric refuses its outputs"
        if beyond and sample.limits is None and index not in self._limits:
            self._limits[index] = self._allowing_for_ties(sample)
            found, beyond = sample.judge(actual, rows, self._limits[index])
        return found, f'output "{beyond[0]}" {found[beyond[0]]}' if beyond else None

    def _strict(self, sample: Sample) -> Mapping[str, Limit]:
        budget, compiled = self._budget.snr_db, self.host.manifest.accuracy
        if sample.limits:  # which a laxer budget widens; a stricter one is for the user's own inputs
            return {name: attrs.evolve(x, snr_db=min(x.snr_db, budget[name])) for name, x in sample.limits.items()}
        if compiled and compiled.int8 and self.accuracy is None:
            return {name: int8_limit(budget[name], wanted) for name, wanted in sample.expected.items()}
        if compiled is None or self.accuracy is not None:
            return {name: Limit(budget[name]) for name in sample.expected}
        largest, outliers = compiled.error_limit if sample.is_given else None, compiled.outliers or ()
        most = {name: None if name in (compiled.probabilities or ()) else largest for name in sample.expected}
        return {name: Limit(budget[name], most[name], outliers=name in outliers) for name in sample.expected}

    def _allowing_for_ties(self, sample: Sample) -> Mapping[str, Limit]:
        """fp16's own rounding is no excuse where a budget was met with it: on the user's inputs."""
        from trtc.accuracy.allowance import allowing_for_ties

        compiled = self.host.manifest.accuracy
        is_promised = sample.is_given and (self.accuracy is not None or (compiled and not compiled.by_metric))
        try:
            simulation, fp16 = self.host.simulation, () if is_promised else self.host.fp16
        except RunError:
            return self._strict(sample)
        return allowing_for_ties(self._strict(sample), sample, self.answers.rows, simulation, fp16, noise=self._noise)

    @functools.cached_property
    def _noise(self) -> float:
        """What each layer's rounding may add, besides fp16's, which is simulated."""
        dtypes = set().union(*self.host.dtypes)
        is_coarse = I8 in dtypes or self.host.manifest.precision == "tf32"
        return _BF16_NOISE if BF16 in dtypes else _TF32_NOISE if is_coarse else FLOAT32_NOISE

    @functools.cached_property
    def _budget(self) -> Budget:
        manifest = self.host.manifest
        if manifest.accuracy and self.accuracy is None:
            return Budget(manifest.accuracy.budget_db)
        is_coarse = self._noise > FLOAT32_NOISE or any(F16 in each for each in self.host.dtypes)
        names = [each.name for each in manifest.outputs]
        return Budget.read(self.accuracy, names, FP16_DB if is_coarse else _FLOAT32_DB)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _is_near(found: Deviation, limit: Limit) -> bool:
    return limit.any_shape if found.misfit else found.snr_db >= limit.snr_db - _SLIGHT_DB


def _tells(found: Deviation, limit: Limit) -> bool:
    return not found.misfit and limit.snr_db >= _TELLING_DB and (not found.total or limit.changed < found.total)
