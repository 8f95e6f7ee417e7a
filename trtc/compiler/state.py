"""`--state` as a step of compiling: find the pairs, fix the caches' capacity, and run several steps on both models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.errors import RunError, UsageError, VerificationError
from trtc.ir.nodes import fresh_name
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.onnx_io.lift_nodes import fed_inputs
from trtc.onnx_io.load import Source
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.default import default_pipeline
from trtc.profiles.request import Range, ShapeRequest
from trtc.reference.inputs import guesses, input_roles, input_specs, is_finite
from trtc.reference.running import Trial, load_reference, try_guesses
from trtc.rewrite.builder import Decline
from trtc.rewrite.program import Program
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import FORMAT_WITH_STATE, Manifest, State, StatePair, Verification
from trtc.runtime.model import Model, OnnxRunner
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.stages.manifest_entries import tensors
from trtc.state import ranges
from trtc.state.fixed_cache import with_fixed_caches
from trtc.state.lengths import Lengths
from trtc.state.pairs import StateLike, find_pairs
from trtc.support.arrays import Feed
from trtc.support.compare import compare
from trtc.verify.levels import Level

if TYPE_CHECKING:
    from trtc.compiler.job import Job
    from trtc.runtime.host import Reference

_TOKENS = (3, 1, 1, 2, 1)  # of each step that is verified
_LENGTH, _LONGEST = "cache_length", 1 << 24


@attrs.frozen
class Stateful:
    """What a job knows of its model's state."""

    state: State
    original: Source
    lengths: Lengths | None  # None if nothing grows
    steps: Sequence[Trial] = ()  # of the original, each with the state that the one before gave
    why_no_steps: str = ""

    def describe(self, manifest: Manifest, assembly: Assembly, required: Level | None) -> Manifest:
        """The manifest of the float32 result, with the state and what the steps showed."""
        state = self.state
        if state.capacity and self.lengths and (axes := ranges.axes_of(self.lengths, self.lengths.new)):
            size = next((each.shape or [])[axes[0][1]] for each in manifest.inputs if each.name == axes[0][0])
            state = (
                attrs.evolve(state, step=size, tokens=None)
                if isinstance(size, int)
                else attrs.evolve(state, tokens=size)
            )
        manifest = attrs.evolve(manifest, state=state)
        if state.capacity:
            manifest = attrs.evolve(manifest, format=FORMAT_WITH_STATE, source=self.original.identify())
        if manifest.verification and manifest.verification.verified:
            found = self._verified(manifest, assembly, manifest.verification)
            if required is not None and Level.named(found.level or "") < required:
                raise VerificationError(f"--require {required}: nothing was shown of {(found.gaps or [''])[-1]}")
            manifest = attrs.evolve(manifest, verification=found)
        return manifest

    def _verified(self, manifest: Manifest, assembly: Assembly, found: Verification) -> Verification:
        gap = self.why_no_steps
        try:
            error = 0.0 if gap else self._largest_error(manifest, assembly)
        except (RunError, SizeOutOfRange, UsageError, VerificationError) as failure:
            # A model that magnifies rounding was compared piecewise, and would fail here for that alone.
            if isinstance(failure, VerificationError) and found.level == str(Level.END_TO_END):
                raise
            gap = str(failure)
        if gap:
            gaps = [*(found.gaps or ()), f"a session: {gap}"]
            return attrs.evolve(found, level=str(Level.PARTIAL), gaps=gaps)
        detail = f"{found.detail}; a session agrees with the original over {len(self.steps)} steps"
        return attrs.evolve(found, detail=detail, largest_error=max(error, found.largest_error or 0))

    def _largest_error(self, manifest: Manifest, assembly: Assembly) -> float:
        runners = [
            OnnxRunner(stage, cast("Reference", load_reference(model)))
            for stage, model in zip(manifest.stages, assembly.models)
        ]
        session, pairs = Model(manifest, runners, "onnxruntime").session(), self.state.pairs
        kept, errors = {each.input for each in pairs}, []
        session.reset({name: x for name, x in self.steps[0].feed.items() if name in kept})
        for index, step in enumerate(self.steps):
            found = session.run({name: x for name, x in step.feed.items() if name not in kept})
            state = session.state
            difference = compare(step.expected, found | {each.output: state[each.input] for each in pairs})
            if not difference.agrees:
                raise VerificationError(f"the outputs changed in step {index + 1} of a session: {difference.detail}")
            errors.append(difference.error)
        return max(errors)


def with_state(job: Job, given: StateLike, capacity: int | None) -> Job:
    """If the caches can have a fixed capacity, the job is for that model."""
    if not given:
        raise UsageError("--capacity goes with --state")
    if capacity is not None and (type(capacity) is not int or capacity < 1):
        raise UsageError(f"--capacity: {capacity!r} is not a positive whole number")
    job.progress("finding the state", None)
    pairs, request = find_pairs(_simplified(job), given), job.options.shapes
    stateful = Stateful(State(pairs), job.source, None)
    if all(each.axis is None for each in pairs):
        if capacity:
            raise UsageError("--capacity is for a cache that grows, and this model's state does not")
        return _with_steps(job, stateful)
    lengths = Lengths.find(program := _simplified(job, pairs), pairs)
    lengths = attrs.evolve(lengths, capacity=ranges.choose_capacity(lengths, pairs, request, capacity))
    name = fresh_name(_LENGTH, {x.name or "" for x in (*job.source.model.graph.inputs, *program.graph.outputs)})
    try:
        fixed, request = with_fixed_caches(lengths, pairs, name), ranges.for_fixed(lengths, pairs, request)
    except Decline as decline:
        options = attrs.evolve(job.options, shapes=ranges.for_growing(lengths, pairs, request))
        stateful = Stateful(State(pairs, why_growing=str(decline)), job.source, lengths)
        return _with_steps(attrs.evolve(job, options=options), stateful)

    tokens, step = (None, lengths.new) if isinstance(lengths.new, int) else (str(lengths.new), None)
    state = State(pairs, lengths.capacity, name, dict(lengths.masks) or None, tokens, step)
    model, inputs = emit(fixed), tensors(fixed, fixed.graph.inputs)
    frozen = [each for each in fed_inputs(job.source.model.graph) if each.name in job.source.fixed]
    model.graph.inputs.extend(ir.Value(name=each.name, type=each.type, shape=each.shape) for each in frozen)

    def with_feeds(job: Job, feeds: Sequence[Feed]) -> Job:
        feeds = [padded_feed(state, inputs, each) for each in feeds]
        return attrs.evolve(
            job, options=attrs.evolve(job.options, feeds=feeds, shapes=attrs.evolve(request, samples=feeds))
        )

    feeds, source = job.options.feeds, attrs.evolve(job.source, model=model, path=None)
    job = _with_steps(with_feeds(attrs.evolve(job, source=source), feeds), Stateful(state, job.source, lengths))
    has_past = any(each[x.input].size for each in feeds for x in pairs if x.axis is not None)
    if job.options.precision == "fp16" and job.stateful and not has_past:  # random keys say little about real ones
        return with_feeds(job, [*feeds, *(each.feed for each in job.stateful.steps[-1:])])
    return job


def _simplified(job: Job, may_be_empty: Sequence[StatePair] = ()) -> Program:
    """With no range but the graph's own, frozen branches folded, and attention spelled out."""
    samples = [] if all(x.shape is not None for x in fed_inputs(job.source.model.graph)) else job.options.feeds
    lengths = {f"{each.input}.{each.axis}": Range(0, 1, _LONGEST) for each in may_be_empty if each.axis is not None}
    program = lift(job.source, job.options.target, ShapeRequest(dims=lengths, samples=samples))
    shipped = default_pipeline(disable=job.options.disabled).patterns
    patterns = [x for x in shipped if "Attention" in x.roots or (x.kind == "simplify" and not x.reassociates)]
    PassManager(patterns, []).run(program)
    program.refresh()
    return program


def _with_steps(job: Job, stateful: Stateful) -> Job:
    if job.options.verify or job.options.precision == "fp16":
        job.progress("running the original for several steps", None)
        try:
            stateful = attrs.evolve(stateful, steps=list(_steps(job, stateful)))
        except RunError as error:
            stateful = attrs.evolve(stateful, why_no_steps=str(error))
    return attrs.evolve(job, stateful=stateful)


def _steps(job: Job, stateful: Stateful) -> Iterator[Trial]:
    """From empty caches and a state of zeros, on generated inputs."""
    source, lengths, pairs = stateful.original, stateful.lengths, stateful.state.pairs
    original = load_reference(source.model, None if source.is_repaired else source.path)
    program, _ = attrs.evolve(job, recorder=None).lift()
    specs = [x for x in input_specs(program, input_roles(program))[0] if x.name != stateful.state.length]
    shapes = {x.name or "": lengths.shape(x) or () for x in lengths.program.graph.inputs} if lengths else {}
    past, least, most = 0, 1, 1
    if lengths:
        axes = ranges.axes_of(lengths, lengths.new)
        facts = {each.name: program.fact(each).shape or () for each in program.graph.inputs}
        least, most = dims.interval(facts[axes[0][0]][axes[0][1]] if axes else lengths.new, program.inputs.ranges())
        past = lengths.past.lo
    state: Feed = {}
    for seed, wanted in enumerate(_TOKENS):
        new = min(max(wanted, least), most)
        if lengths:
            if past + new > (lengths.capacity or 0) and seed:
                return
            sizes = {lengths.past.dim: past, lengths.new: new, lengths.past.dim + lengths.new: past + new}
            specs = [
                attrs.evolve(
                    x,
                    shape=tuple(
                        sizes.get(dim, n) if dims.symbols(dim) else n for dim, n in zip(shapes[x.name], x.shape)
                    ),
                )
                for x in specs
            ]
        state = state or {
            x.name: np.zeros(x.shape, x.dtype.numpy()) for x in specs if any(x.name == y.input for y in pairs)
        }
        masks = {x.name: _mask(x.shape, x.dtype) for x in specs if lengths and x.name in lengths.masks}
        feeds = (each | state | masks for each in guesses([x for x in specs if x.name not in state], seed))
        failures: dict[str, Exception] = {}
        tried = next(
            try_guesses([feeds], lambda feed: original.run({**feed, **source.fixed}), is_finite, failures), None
        )
        if not tried:
            raise RunError(
                f"the original rejects generated inputs in step {seed + 1} ({next(iter(failures.values()))})"
            )
        yield tried[0]
        state = {each.input: tried[0].expected[each.output] for each in pairs}
        past = next((state[x.input].shape[x.axis] for x in pairs if x.axis is not None), 0)


def _mask(shape: tuple[int, ...], dtype: ir.DataType) -> np.ndarray:
    """It leaves the second token out, so that a mask in the wrong place would show."""
    mask = np.ones(shape, dtype.numpy())
    mask[..., 1:2] = 0
    return mask
