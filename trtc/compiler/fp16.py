"""From stages in float32 to stages in mixed precision: measure, choose, and cast."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from trtc.accuracy.allowance import allowing_for_ties
from trtc.accuracy.budget import Budget
from trtc.accuracy.check_inputs import check_specs, generated_samples
from trtc.accuracy.deviation import Limit
from trtc.accuracy.samples import Answers, Sample
from trtc.accuracy.selections import row_axes
from trtc.accuracy.simulation import Alternative, Place, Simulation
from trtc.compiler.compiled import Compiled
from trtc.compiler.job import Job
from trtc.compiler.quantized import describe_dropping
from trtc.errors import RunError, TrtcError, UsageError
from trtc.onnx_io.emit import emit
from trtc.pipeline.diagnosis import Diagnosis, describe_ranges
from trtc.precision import casts, masks
from trtc.precision.apply import apply_plan
from trtc.precision.candidates import Reason
from trtc.precision.headroom import Headroom
from trtc.precision.plan import Plan, make_plan
from trtc.precision.ranges import Gauge, highest, measure_peaks
from trtc.precision.search import Outcome, Search
from trtc.reference.running import Run, load_assembly
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Accuracy, Manifest
from trtc.runtime.ranges import check_values
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.stages.programs import lift_stages
from trtc.stages.runnable import up_to_plugins
from trtc.state.narrowing import narrow_state
from trtc.support.arrays import Feed
from trtc.verify.original import Original

_ORIGINAL, _FLOAT32 = "the original", "the float32 result"
_QUIETER, _LARGE_INPUT = (1, 0.3, 0.1), 1024  # a smaller input may hold settings


def in_fp16(job: Job, original: Original, wide: Assembly, manifest: Manifest, diagnosis: Diagnosis) -> Compiled:
    """Without verification, the inputs still show which values fit, but the outputs are not compared."""
    budget = Budget.read(job.options.accuracy, [each.name for each in manifest.outputs])
    narrowing = Narrowing(job, original, wide, manifest)
    if job.quantized:
        narrowing.note(describe_dropping(job, original, narrowing.judged, narrowing.rows))
    outcome, checks = Outcome(narrowing.plan, True, [], None), None
    if job.options.verify and narrowing.judged:
        simulation = narrowing.simulation(lift_stages(narrowing.host, job.options.target), {})
        outcome = narrowing.search(simulation, budget)
        checks = narrowing.checks(simulation, outcome, budget)
    return narrowing.compiled(outcome, budget, checks, diagnosis, outcome.plan)


class Narrowing:
    """The steps, in order. Making one measures the ranges and plans by them. `further` count as the user's inputs."""

    def __init__(
        self, job: Job, original: Original, wide: Assembly, manifest: Manifest, further: Sequence[Sample] = ()
    ) -> None:
        options, target, self._progress, self._manifest = job.options, job.options.target, job.progress, manifest
        job.progress("measuring each tensor's range", None)
        programs = lift_stages(wide, target)
        for program in programs:
            masks.fit_masks(program)
        self._fitted_masks = sum(each.rule == masks.RULE for program in programs for each in program.journal)
        self._wide = wide = attrs.evolve(wide, models=list(map(emit, programs)))
        self.host = host = up_to_plugins(wide, target)
        self._standard, own, stored = _samples(original, host, manifest)
        self.own, self._stored = _unflagged(host, own), _unflagged(host, stored)
        given = [*further, *(each for each in self.own if each.is_given)]
        samples = [*further, *self.own, *self._stored]
        self.judged = given or samples
        gauge = Gauge(host, lift_stages(host, target))
        peaks = measure_peaks(gauge, samples)
        if not (samples or target.plugins):
            raise TrtcError("--precision fp16 has to see which values fit, and no generated input runs; give --inputs")
        self.programs = programs = lift_stages(wide, target)
        choices = options.fp16_nodes, options.fp32_nodes, options.verify, original.source.model.graph
        self._headroom = Headroom(gauge, samples, make_plan(programs, wide.stages, peaks, *choices).fp16)
        self.plan = make_plan(programs, wide.stages, highest([peaks, self._headroom.loudest()]), *choices)

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return row_axes(self.programs, self._wide.stages)

    def note(self, quantization: str) -> None:
        self._manifest = attrs.evolve(self._manifest, quantization=quantization)

    def quieten_stored(self, simulation: Simulation, switches: Sequence[Place]) -> None:
        """Noise at full size saturates INT8 ranges made for real inputs, and then any engine would pass the check."""

        def quieter(sample: Sample, factor: float) -> Sample:
            large = {name: x for name, x in sample.feed.items() if x.dtype.kind == "f" and x.size >= _LARGE_INPUT}
            if not large or factor == 1:
                return sample
            feed = sample.feed | {name: x * x.dtype.type(factor) for name, x in large.items()}
            for each in self._manifest.inputs:
                check_values(each, feed[each.name])
            found = simulation.run(feed)
            return Sample(feed, {name: found[name] for name in sample.expected})

        def noise(factor: float) -> float:
            sample = quieter(min(self._stored, key=lambda each: sum(x.size for x in each.feed.values())), factor)
            return sum(x.noise for x in sample.deviations(simulation.run(sample.feed, switches), self.rows).values())

        if self._stored and switches:
            with contextlib.suppress(RunError, SizeOutOfRange, UsageError):
                if (factor := min(_QUIETER, key=noise)) < 1:
                    self._stored, self._standard = [quieter(each, factor) for each in self._stored], _FLOAT32

    def simulation(self, programs: Sequence[Program], alternatives: Mapping[Place, Alternative]) -> Simulation:
        return Simulation(self.host, programs, self.plan.fp16, alternatives=alternatives)

    def fitting(self, simulation: Simulation) -> list[Sample]:
        return _fitting(self.judged, simulation)

    def search(self, simulation: Simulation, budget: Budget) -> Outcome:
        samples = self.fitting(simulation)
        return Search(self.plan, simulation, samples, self.rows, budget, self._manifest, self._progress).run()

    def checks(
        self, simulation: Simulation, outcome: Outcome, budget: Budget, switches: Sequence[Place] = ()
    ) -> Answers | None:
        """Where the budget was met on other inputs, an engine may be as far off on these as the simulation is."""
        if self._manifest.plugins:
            return None
        self._progress("allowing for near-equal scores", None)
        plan, is_elsewhere = outcome.plan, self.judged[0].is_given or budget.metric is not None or switches
        rounded = ([*plan.fp16, *switches], plan.tf32() if outcome.allows_tf32 else []) if is_elsewhere else ((), ())
        limited = []
        for sample in _fitting(self._stored, simulation):
            strict = {name: Limit(budget.snr_db[name], outliers=name in outcome.outliers) for name in sample.expected}
            limits = allowing_for_ties(strict, sample, self.rows, simulation, *rounded)
            limited.append(attrs.evolve(sample, limits=limits).thin(self.rows))
        return Answers(self._standard, limited, self.rows)

    def compiled(
        self, outcome: Outcome, budget: Budget, checks: Answers | None, diagnosis: Diagnosis, cast: Plan
    ) -> Compiled:
        """`cast` is the outcome's plan, less any nodes that are now in INT8."""
        self._progress("finding the inputs' ranges", None)
        chosen, manifest = set(outcome.plan.fp16), self._manifest
        inputs, outputs = self._headroom.ranges(chosen), self._headroom.output_ranges(chosen)
        remainders = apply_plan(self.programs, cast)
        tf32 = outcome.plan.tf32_stages() if outcome.allows_tf32 else set()
        fired = {masks.RULE: self._fitted_masks, casts.RULE: len(cast.fp16)}
        manifest = attrs.evolve(
            manifest,
            inputs=[each.restricted(inputs.get(each.name)) for each in manifest.inputs],
            outputs=[each.restricted(outputs.get(each.name)) for each in manifest.outputs],
            preconditions=[*manifest.preconditions, *describe_ranges(inputs)],
            stages=[attrs.evolve(stage, tf32=index in tf32 or None) for index, stage in enumerate(self._wide.stages)],
            rules=manifest.rules | {name: count for name, count in fired.items() if count},
            accuracy=_describe(attrs.evolve(outcome, plan=cast), budget, self.judged, manifest),
        )
        diagnosis = attrs.evolve(diagnosis, preconditions=manifest.preconditions)
        models = list(map(emit, self.programs))
        return Compiled(models, narrow_state(models, manifest), diagnosis, checks, remainders)


def _samples(original: Original, host: Assembly, manifest: Manifest) -> tuple[str, list[Sample], list[Sample]]:
    """The reference, the inputs that verification tried (the user's first), and those for checking engines."""
    if original.why_too_large:
        raise TrtcError(f"--precision fp16 has to see which values fit, and {original.why_too_large}")
    with contextlib.suppress(RunError):  # it has a custom operator that a rule has replaced
        if not manifest.plugins:  # else `host` stops at them
            trials = enumerate(original.runs.trials)
            tried = [Sample(each.feed, each.expected, is_given=at < len(original.feeds)) for at, each in trials]
            return _ORIGINAL, tried, original.runs.samples
    try:
        run = functools.partial(host_outputs, host, load_assembly(host), manifest)
        given = [Sample(feed, run(feed), is_given=True) for feed in original.feeds]
    except (RunError, SizeOutOfRange) as error:
        raise (UsageError if original.feeds else TrtcError)(
            f"--precision fp16 has to see which values fit, and {error}"
        ) from None
    return _FLOAT32, given, list(generated_samples(check_specs(original.program, original.roles), original.noise, run))


def _unflagged(host: Assembly, samples: list[Sample]) -> list[Sample]:
    """Without the generated inputs that the runtime would refuse."""
    if not any(stage.flags for stage in host.stages):
        return samples
    run, kept = load_assembly(host), []
    for sample in samples:
        with contextlib.suppress(SizeOutOfRange, RunError):
            run(sample.feed)
            kept.append(sample)
    return kept


def host_outputs(host: Assembly, run: Run, manifest: Manifest, feed: Feed) -> Feed:
    """The model's, or up to a plugin, all that the stages give."""
    found = run(feed)
    tensors = [each for stage in host.stages for each in stage.outputs] if manifest.plugins else manifest.outputs
    return {each.name: found[each.name] for each in tensors}


def _fitting(samples: Sequence[Sample], simulation: Simulation) -> list[Sample]:
    """Generated inputs can make a model with stages compute a size beyond its range."""

    def fits(sample: Sample) -> bool:
        try:
            return sample.is_given or not simulation.has_sizes or bool(simulation.run(sample.feed))
        except SizeOutOfRange:
            return False

    return list(filter(fits, samples))


def _describe(outcome: Outcome, budget: Budget, judged: Sequence[Sample], manifest: Manifest) -> Accuracy:
    plan, outputs, is_int8 = outcome.plan, [each.name for each in manifest.outputs], manifest.precision == "int8"
    layers = [each for each in plan.entries.values() if each.is_layer]
    narrowed = [each for each in layers if each.reason is None]
    work, given = sum(each.multiply_adds for each in layers), sum(each.is_given for each in judged)
    measured = [(name, each) for found in outcome.deviations for name, each in found.items() if name in outputs]
    return Accuracy(
        budget_db=dict(budget.snr_db),
        snr_db={name: round(each.snr_db, 1) for name, each in sorted(measured, key=lambda pair: -pair[1].snr_db)},
        judged_on={0: "generated inputs", 1: "1 given input"}.get(given, f"{given} given inputs"),
        multiply_adds=sum(each.multiply_adds for each in narrowed) / work if work else 0.0,
        fp16_layers=len(narrowed),
        layers=len(layers),
        float32=_by_reason(plan, is_int8),
        largest_error=outcome.largest_error if outcome.deviations else None,
        error_limit=outcome.error_limit,
        outliers=sorted(outcome.outliers) or None,
        probabilities=sorted(outcome.probabilities) or None,
        by_metric=budget.metric is not None or None,
    )


def _by_reason(plan: Plan, is_int8: bool) -> dict[str, list[str]]:
    """Reasons that keep the most multiply-adds in float32 come first, and under each, the layers."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for each in sorted(plan.entries.values(), key=lambda each: -each.multiply_adds):
        if each.reason and not (each.reason == Reason.QUANTIZED and is_int8):
            names[each.reason.value].update(dict.fromkeys(each.sources))
    return {reason: list(own) for reason, own in names.items()}
