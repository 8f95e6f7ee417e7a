"""From stages in float32 to stages in mixed precision: measure, choose, and cast."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs

from trtc.accuracy.allowance import allowing_for_ties
from trtc.accuracy.budget import Budget
from trtc.accuracy.check_inputs import check_specs, generated_samples
from trtc.accuracy.deviation import Limit
from trtc.accuracy.samples import Answers, Sample
from trtc.accuracy.selections import row_axes
from trtc.accuracy.simulation import Simulation
from trtc.compiler.compiled import Compiled
from trtc.compiler.job import Job
from trtc.errors import RunError, TrtcError, UsageError
from trtc.onnx_io.emit import emit
from trtc.pipeline.diagnosis import Diagnosis, describe_ranges
from trtc.precision import casts, masks
from trtc.precision.apply import apply_plan
from trtc.precision.headroom import Headroom
from trtc.precision.plan import Plan, make_plan
from trtc.precision.ranges import Gauge, highest, measure_peaks
from trtc.precision.search import Outcome, Search
from trtc.reference.running import Run, load_assembly
from trtc.runtime.manifest import Accuracy, Manifest
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.stages.programs import lift_stages
from trtc.stages.runnable import up_to_plugins
from trtc.state.narrowing import narrow_state
from trtc.support.arrays import Feed
from trtc.verify.original import Original

_ORIGINAL, _FLOAT32 = "the original", "the float32 result"


def in_fp16(job: Job, original: Original, wide: Assembly, manifest: Manifest, diagnosis: Diagnosis) -> Compiled:
    """Without verification, the inputs still show which values fit, but the outputs are not compared."""
    options, progress = job.options, job.progress
    target, budget = options.target, Budget.read(options.accuracy, [each.name for each in manifest.outputs])
    progress("measuring each tensor's range", None)
    programs = lift_stages(wide, target)
    for program in programs:
        masks.fit_masks(program)
    fitted_masks = sum(each.rule == masks.RULE for program in programs for each in program.journal)
    wide = attrs.evolve(wide, models=list(map(emit, programs)))
    host = up_to_plugins(wide, target)
    standard, samples, stored = _samples(original, host, manifest)
    samples, stored = _unflagged(host, samples), _unflagged(host, stored)
    gauge = Gauge(host, lift_stages(host, target))
    peaks = measure_peaks(gauge, [*samples, *stored])
    if not (samples or stored or target.plugins):
        raise TrtcError("--precision fp16 has to see which values fit, and no generated input runs; give --inputs")
    programs = lift_stages(wide, target)
    choices = options.fp16_nodes, options.fp32_nodes, options.verify, original.source.model.graph
    headroom = Headroom(gauge, [*samples, *stored], make_plan(programs, wide.stages, peaks, *choices).fp16)
    plan = make_plan(programs, wide.stages, highest([peaks, headroom.loudest()]), *choices)
    outcome, checks = Outcome(plan, True, [], None), None
    judged = [each for each in samples if each.is_given] or [*samples, *stored]
    if options.verify and judged:
        rows, simulation = row_axes(programs, wide.stages), Simulation(host, lift_stages(host, target), plan.fp16)
        outcome = Search(plan, simulation, _fitting(judged, simulation), rows, budget, manifest, progress).run()
        if not target.plugins:
            progress("allowing for near-equal scores", None)
            checks = Answers(standard, _with_limits(stored, rows, simulation, outcome, budget, judged), rows)

    progress("finding the inputs' ranges", None)
    chosen = set(outcome.plan.fp16)
    inputs, outputs = headroom.ranges(chosen), headroom.output_ranges(chosen)
    remainders = apply_plan(programs, outcome.plan)
    tf32 = outcome.plan.tf32_stages() if outcome.allows_tf32 else set()
    stages = [attrs.evolve(stage, tf32=index in tf32 or None) for index, stage in enumerate(wide.stages)]
    fired = {masks.RULE: fitted_masks, casts.RULE: len(chosen)}
    manifest = attrs.evolve(
        manifest,
        inputs=[each.restricted(inputs.get(each.name)) for each in manifest.inputs],
        outputs=[each.restricted(outputs.get(each.name)) for each in manifest.outputs],
        preconditions=[*manifest.preconditions, *describe_ranges(inputs)],
        stages=stages,
        rules=manifest.rules | {name: count for name, count in fired.items() if count},
        accuracy=_describe(outcome, budget, judged, [each.name for each in manifest.outputs]),
    )
    diagnosis = attrs.evolve(diagnosis, preconditions=manifest.preconditions)
    models = list(map(emit, programs))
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
        run = functools.partial(_outputs, host, load_assembly(host), manifest)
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


def _outputs(host: Assembly, run: Run, manifest: Manifest, feed: Feed) -> Feed:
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


def _with_limits(
    samples: Sequence[Sample],
    rows: Mapping[str, int],
    simulation: Simulation,
    outcome: Outcome,
    budget: Budget,
    judged: Sequence[Sample],
) -> list[Sample]:
    """Where the budget was met on other inputs, an engine may be as far off on these as the simulation is."""
    plan, is_elsewhere = outcome.plan, judged[0].is_given or budget.metric is not None
    rounded = (plan.fp16, plan.tf32() if outcome.allows_tf32 else []) if is_elsewhere else ((), ())
    limited = []
    for sample in _fitting(samples, simulation):
        strict = {name: Limit(budget.snr_db[name], outliers=name in outcome.outliers) for name in sample.expected}
        limited.append(attrs.evolve(sample, limits=allowing_for_ties(strict, sample, rows, simulation, *rounded)))
    return [each.thin(rows) for each in limited]


def _describe(outcome: Outcome, budget: Budget, judged: Sequence[Sample], outputs: Collection[str]) -> Accuracy:
    plan = outcome.plan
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
        float32=_by_reason(plan),
        largest_error=outcome.largest_error if outcome.deviations else None,
        error_limit=outcome.error_limit,
        outliers=sorted(outcome.outliers) or None,
        probabilities=sorted(outcome.probabilities) or None,
        by_metric=budget.metric is not None or None,
    )


def _by_reason(plan: Plan) -> dict[str, list[str]]:
    """Reasons that keep the most multiply-adds in float32 come first, and under each, the layers."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for each in sorted(plan.entries.values(), key=lambda each: -each.multiply_adds):
        if each.reason:
            names[each.reason.value].update(dict.fromkeys(each.sources))
    return {reason: list(own) for reason, own in names.items()}
