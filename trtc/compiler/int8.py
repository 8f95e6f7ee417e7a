"""From stages in float32 to INT8 and fp16: calibrate, choose the layers by the budget, and write Q/DQ."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from trtc.accuracy.budget import Budget
from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import Place
from trtc.analysis.context import known
from trtc.compiler.compiled import Compiled
from trtc.compiler.fp16 import Narrowing, host_outputs
from trtc.compiler.job import Job
from trtc.compiler.quantized import TooFar, as_quantized
from trtc.errors import RunError, UsageError, VerificationError
from trtc.ir.traits import LAYERS
from trtc.onnx_io.emit import emit
from trtc.onnx_io.typed_feeds import source_feeds
from trtc.pipeline.diagnosis import Diagnosis
from trtc.precision.candidates import Reason
from trtc.precision.plan import Plan
from trtc.precision.sensitivity import Layer
from trtc.quantization import equalization, qdq, shifting
from trtc.quantization.budget import INT8_DB, default_budget
from trtc.quantization.feeds import calibration_feeds
from trtc.quantization.placement import Channels, Placement, place
from trtc.quantization.samples import HeldOut, checked_samples, takes_rows
from trtc.quantization.scales import Scales, choose_scales
from trtc.quantization.search import Measured, Search
from trtc.quantization.statistics import Observer, Statistics
from trtc.runtime.manifest import Int8, Int8Layer, Manifest
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.stages.programs import lift_stages, work_at_optimum
from trtc.stages.runnable import up_to_plugins
from trtc.support.arrays import Feed
from trtc.verify.original import Original

_FP16_MARGIN_DB = 1.0  # more would put layers in float32 to make room for INT8, which is slower than all in fp16
# Samples that are held out, and those that rank the layers: the fewest, the most, and the multiply-adds to spend.
_HELD_OUT, _PROBES = (8, 32, 2.5e11), (1, 4, 1.5e10)


@attrs.frozen
class Calibration:
    statistics: dict[Channels, Statistics] = attrs.field(factory=dict)
    held_out: Sequence[Sample] = ()
    loudest: Sequence[Sample] = ()
    count: int = 0


def in_int8(job: Job, original: Original, wide: Assembly, manifest: Manifest, diagnosis: Diagnosis) -> Compiled:
    """Accuracy is measured even without verification."""
    options, target, names = job.options, job.options.target, [each.name for each in manifest.outputs]
    asked = Budget.read(options.accuracy, names, INT8_DB)
    job.progress("placing Q/DQ", None)
    host = up_to_plugins(wide, target)
    placement, work = place(lift_stages(host, target), host.stages), _multiply_adds(job, host)
    seen = Calibration() if options.calibrate is None else calibrate(job, host, manifest, placement, work)

    job.progress("choosing scales", None)
    programs = lift_stages(wide, target)
    equalized = sum(equalization.equalize(each, at, seen.statistics) for at, each in enumerate(programs))
    shifted = ChainMap(*(shifting.shift(each, at, seen.statistics) for at, each in enumerate(programs)))
    scales = choose_scales(programs, placement, seen.statistics, {} if seen.count else job.carried, shifted)
    wide = attrs.evolve(wide, models=list(map(emit, programs)))
    del programs
    seen.statistics.clear()

    narrowing = Narrowing(job, original, wide, manifest, [*seen.held_out[:1], *seen.loudest])
    programs = lift_stages(narrowing.host, target)
    simulation = narrowing.simulation(programs, qdq.alternatives(programs, scales))
    held_out = [*seen.held_out, *(each for each in narrowing.own if each.is_given)]
    held_out = held_out or narrowing.fitting(simulation)
    if job.quantized:
        held_out = as_quantized(job.quantized, original, held_out)
        narrowing.note(
            "was converted; accuracy is against the quantized model, and verification against its float form"
        )
    budget = default_budget(held_out, names) if asked.is_default and not job.quantized else asked
    finer = Budget({name: each + _FP16_MARGIN_DB for name, each in budget.snr_db.items()}, budget.metric)

    # One or two samples choose the layers in float32. If that choice fails on the others, all of them choose again.
    for judged in (narrowing.judged, held_out):
        narrowing.judged = judged
        outcome = narrowing.search(simulation, finer)
        plan, tf32 = outcome.plan, outcome.plan.tf32() if outcome.allows_tf32 else []
        free = [at for at in scales.weights if plan.entries[at].reason is None and not plan.entries[at].is_forced]
        is_excused = judged is held_out and not job.quantized
        search = Search(simulation, held_out, narrowing.rows, budget, plan.fp16, tf32, job.progress, is_excused)
        layers = [Layer([at], plan.entries[at].multiply_adds) for at in free]
        ranked = search.ranked(layers, _affordable(work, *_PROBES))
        chosen = search.best(ranked)
        if chosen.is_good or job.quantized:
            break
    if not chosen.is_good:
        raise TooFar(chosen.deviations, budget) if job.quantized else _missed(chosen)
    switches = [qdq.switch(at) for at in chosen.layers]
    narrowing.quieten_stored(simulation, switches)
    checks = narrowing.checks(simulation, outcome, budget, switches)
    del simulation, search

    fused, originals = qdq.quantize(narrowing.programs, scales, chosen.layers, set(plan.fp16))
    entries = {at: attrs.evolve(plan.entries[at], reason=Reason.QUANTIZED) for at in fused if at in plan.entries}
    outcome = attrs.evolve(outcome, deviations=[chosen.deviations], error_limit=None)
    compiled = narrowing.compiled(
        outcome, budget, checks, diagnosis, attrs.evolve(plan, entries={**plan.entries, **entries})
    )

    described = list(_layers(plan, placement, scales, ranked, chosen))
    accuracy = attrs.evolve(
        known(compiled.manifest.accuracy),
        judged_on=_judged_on(held_out, seen),
        int8=Int8(sum(each.multiply_adds for each in described if each.reason is None), seen.count, described),
    )
    fired = {equalization.RULE: equalized, shifting.RULE: len(shifted), qdq.RULE: len(chosen.layers)}
    rules = compiled.manifest.rules | {name: count for name, count in fired.items() if count}
    manifest = attrs.evolve(compiled.manifest, accuracy=accuracy, rules=rules)
    return attrs.evolve(compiled, manifest=manifest, remainders=ChainMap(originals, compiled.remainders))  # type: ignore[arg-type]


def _missed(found: Measured) -> VerificationError:
    name, worst = min(found.deviations.items(), key=lambda each: each[1].snr_db)
    return VerificationError(
        f'the accuracy budget is missed on the held-out samples even with no layer in INT8: "{name}" {worst}\n'
        "  help: a choice inside the model may flip at a near tie; --fp32-nodes can name what it is made from"
    )


def calibrate(job: Job, host: Assembly, manifest: Manifest, placement: Placement, work: float) -> Calibration:
    """One pass over the samples, which are never all in memory."""
    assert job.options.calibrate is not None
    feeds, total = calibration_feeds(job.options.calibrate, job.source, job.options.shapes)
    fitted = source_feeds(job.source, job.options.shapes, None).finish
    by_rows, label = takes_rows(host), ""
    held = HeldOut(_affordable(work, *_HELD_OUT))
    observer = Observer(host, lift_stages(host, job.options.target), (each.tensor for each in placement.operands))

    def samples() -> Iterator[Feed]:
        nonlocal label
        for index, (label, feed) in enumerate(feeds):
            job.progress("calibrating", index / total if total else None)
            try:
                yield from map(without_harmful_infinity, checked_samples(fitted(feed), manifest, by_rows))
            except UsageError as error:
                raise UsageError(f"--calibrate: {label}: {error}") from None

    def without_harmful_infinity(feed: Feed) -> Feed:
        """That of an additive mask does no harm."""
        infinite = [name for name, each in feed.items() if each.dtype.kind == "f" and np.isinf(each).any()]
        if infinite and any(x.dtype.kind == "f" and np.isnan(x).any() for x in with_outputs(feed).expected.values()):
            raise UsageError(f'input "{infinite[0]}" holds infinity, for which the model gives NaN')
        return feed

    def with_outputs(feed: Feed) -> Sample:
        return Sample(feed, host_outputs(host, observer.run, manifest, feed), is_given=True)

    try:
        for sample in held.rest(samples()):
            observer.observe(sample)
        kept = list(map(with_outputs, held.samples)), [with_outputs(held.loudest)]
    except (RunError, SizeOutOfRange) as error:
        raise UsageError(f"--calibrate: the model fails on {label} or a sample before it: {error}") from None
    return Calibration(observer.finish(), *kept, held.seen - len(held.samples))


def _multiply_adds(job: Job, host: Assembly) -> float:
    """Of one sample, taking axis 0 to be the batch."""
    total = 0
    for program, stage in zip(lift_stages(host, job.options.target), host.stages):
        total += sum(map(work_at_optimum(program, stage.inputs).multiply_adds, program.graph))
    return total / max((each.opt[0] for stage in host.stages[:1] for each in stage.inputs if each.opt), default=1)


def _affordable(work: float, fewest: int, most: int, spent: float) -> int:
    return int(min(max(spent / max(work, 1), fewest), most))


def _judged_on(held_out: Sequence[Sample], seen: Calibration) -> str:
    if not held_out[0].is_given:
        return "generated inputs"
    return f"{len(held_out)} {'held-out' if seen.count else 'given'} input{'s' * (len(held_out) > 1)}"


def _layers(
    plan: Plan, placement: Placement, scales: Scales, ranked: Sequence[tuple[Layer, float]], chosen: Measured
) -> Iterator[Int8Layer]:
    """The most harmful first, and then those that were not tried."""
    noises: Mapping[Place, float] = {layer.places[0]: noise for layer, noise in ranked}
    encodings = {each.layer: scales.encodings[each.tensor] for each in scales.operands if each.reader == each.layer}
    entries = {at: each for at, each in plan.entries.items() if each.op in LAYERS}
    total = max(sum(each.multiply_adds for each in entries.values()), 1)
    for at in dict.fromkeys([*noises, *entries]):
        entry, reason = entries[at], None
        if at in noises:
            reason = None if at in chosen.layers else "its noise costs the most accuracy, as measured"
        elif entry.reason or entry.is_forced:
            reason = entry.reason.value if entry.reason else "--fp16-nodes names it"
        elif at in placement.layers:
            reason = "its input has no finite range"
        else:
            reason = placement.refused.get(at, "it has no constant weights, or too few channels for INT8 kernels")
        snr_db = round(-10 * math.log10(max(noises[at], 1e-20)), 1) if at in noises else None
        method = encodings[at].method + ", smoothed" * (encodings[at].gain is not None) if at in noises else None
        yield Int8Layer(entry.sources[0], at[0], at[1], entry.multiply_adds / total, snr_db, method, reason)
