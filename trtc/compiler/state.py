"""`--state` as a step of compiling: find the pairs, fix the caches' capacity, and run several steps on both models."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import onnx_ir as ir

from trtc.compiler.options import NARROW
from trtc.errors import RunError, UsageError, VerificationError
from trtc.ir.nodes import fresh_name
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.onnx_io.lift_nodes import fed_inputs
from trtc.onnx_io.load import Source
from trtc.onnx_io.repair import PRECONDITION
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.default import default_pipeline
from trtc.profiles.request import Range, ShapeRequest
from trtc.reference.running import Trial
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import PythonPattern
from trtc.rewrite.program import Program
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import FORMAT_WITH_STATE, Manifest, State, StatePair, Tensor, Verification
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.stages.manifest_entries import tensors
from trtc.state import ranges
from trtc.state.fixed_cache import with_fixed_caches
from trtc.state.indices import CheckIndices
from trtc.state.lengths import Axis, Lengths, tied_axes
from trtc.state.pairs import StateLike, find_pairs
from trtc.support.arrays import Feed
from trtc.verify.levels import Level
from trtc.verify.steps import compare_pieces, compare_session, original_steps

if TYPE_CHECKING:
    from trtc.compiler.job import Job

_LENGTH, _LONGEST = "cache_length", 1 << 24


@attrs.frozen
class Stateful:
    """What a job knows of its model's state."""

    state: State
    original: Source
    lengths: Lengths | None  # None if nothing grows
    ties: Mapping[Axis, Axis] = attrs.field(factory=dict)  # from an axis of the state to another input's
    steps: Sequence[Trial] = ()  # of the original, each with the state that the one before gave
    why_no_steps: str = ""
    padded: ir.Model | None = None  # with caches of fixed capacity
    shared: Collection[str] = ()  # the tensors that it has in common with the original

    def describe(self, manifest: Manifest, assembly: Assembly, required: Level | None) -> Manifest:
        """The manifest of the float32 result, with the state and what the steps showed."""
        if self.padded:
            declared = {each.name: each.shape for each in self.padded.graph.inputs}
            manifest = attrs.evolve(manifest, inputs=[_named_as(declared[x.name], x) for x in manifest.inputs])
        sizes = {(each.name, axis): size for each in manifest.inputs for axis, size in enumerate(each.shape or ())}
        ties = {str(sizes[own]): sizes[other] for own, other in self.ties.items() if isinstance(sizes[own], str)}
        state = attrs.evolve(self.state, sizes={own: other for own, other in ties.items() if own != other} or None)
        if state.capacity and self.lengths and (axes := self.lengths.axes_of(self.lengths.new)):
            step, tokens = (size, None) if isinstance(size := sizes[axes[0]], int) else (None, size)
            state = attrs.evolve(state, step=step, tokens=tokens)
        manifest = attrs.evolve(manifest, state=state)
        if state.capacity:
            manifest = attrs.evolve(manifest, format=FORMAT_WITH_STATE, source=self.original.identify())
        if manifest.verification and manifest.verification.verified:
            found = self._verified(manifest, assembly, manifest.verification)
            if required is not None and Level.named(found.level or "") < required:
                raise VerificationError(f"--require {required}: a session reached only the level {found.level}")
            manifest = attrs.evolve(manifest, verification=found)
        return manifest

    def _verified(self, manifest: Manifest, assembly: Assembly, found: Verification) -> Verification:
        def with_gap(gap: object) -> Verification:
            return attrs.evolve(found, level=str(Level.PARTIAL), gaps=[*(found.gaps or ()), f"a session: {gap}"])

        if self.why_no_steps:
            return with_gap(self.why_no_steps)
        level, how = Level.named(found.level or ""), ""
        try:
            whole = difference = compare_session(self.steps, manifest, assembly)
            if not whole.agrees and whole.may_be_rounding:
                if self.padded is None:  # each call on its own has been verified
                    return with_gap(f"it drifts {whole.detail}")
                difference = compare_pieces(self.steps, manifest, self.original, self.padded, self.shared)
                level, how = min(level, Level.PIECEWISE), ", in pieces"
        except (RunError, SizeOutOfRange, UsageError) as failure:
            return with_gap(failure)
        if not difference.agrees:
            raise VerificationError(f"the outputs changed {whole.detail}")
        detail = f"{found.detail}; a session agrees with the original over {len(self.steps)} steps{how}"
        return attrs.evolve(
            found, detail=detail, level=str(level), largest_error=max(whole.error, found.largest_error or 0)
        )


def _named_as(declared: ir.Shape | None, described: Tensor) -> Tensor:
    """Axes that the original ties keep one name, so that the runtime refuses two sizes. Padding can hide the tie."""
    pairs = zip(described.shape or (), declared or ())
    return attrs.evolve(described, shape=[size if isinstance(size, int) else str(label) for size, label in pairs])


def with_state(job: Job, given: StateLike, capacity: int | None) -> Job:
    """If the caches can have a fixed capacity, the job is for that model."""
    if not given:
        raise UsageError("--capacity goes with --state")
    if capacity is not None and (type(capacity) is not int or capacity < 1):
        raise UsageError(f"--capacity: {capacity!r} is not a positive whole number")
    job.progress("finding the state", None)
    pairs, request = find_pairs(program := _simplified(job), given), job.options.shapes
    stateful = Stateful(State(pairs), job.source, None, tied_axes(program, pairs))
    if all(each.axis is None for each in pairs):
        if capacity:
            raise UsageError("--capacity is for a cache that grows, and this model's state does not")
        return _with_steps(job, stateful)
    lengths = Lengths.find(program := _simplified(job, pairs), pairs)
    lengths = attrs.evolve(lengths, capacity=ranges.choose_capacity(lengths, pairs, request, capacity))
    name = fresh_name(_LENGTH, {x.name or "" for x in (*job.source.model.graph.inputs, *program.graph.outputs)})
    try:
        if assumed := next((each for each in program.preconditions if each != PRECONDITION), None):
            raise Decline(f"following the tokens assumes that {assumed}")
        fixed, request = with_fixed_caches(lengths, pairs, name), ranges.for_fixed(lengths, pairs, request)
    except Decline as decline:
        options = attrs.evolve(job.options, shapes=ranges.for_growing(lengths, pairs, request))
        stateful = attrs.evolve(stateful, state=State(pairs, why_growing=str(decline)), lengths=lengths)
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
    shared = {each.name or "" for each in fixed.named}
    stateful = attrs.evolve(stateful, state=state, lengths=lengths, padded=model, shared=shared)
    job = _with_steps(with_feeds(attrs.evolve(job, source=source), feeds), stateful)
    has_past = any(each[x.input].size for each in feeds for x in pairs if x.axis is not None)
    if _is_judged_on_feeds(job) and job.stateful and not has_past:  # random keys say little about real ones
        return with_feeds(job, [*feeds, *(each.feed for each in job.stateful.steps[-1:])])
    return job


def _simplified(job: Job, may_be_empty: Sequence[StatePair] = ()) -> Program:
    """With no range but the graph's own, frozen branches folded, and attention spelled out."""
    samples = [] if all(x.shape is not None for x in fed_inputs(job.source.model.graph)) else job.options.feeds
    lengths = {f"{each.input}.{each.axis}": Range(0, 1, _LONGEST) for each in may_be_empty if each.axis is not None}
    program = lift(job.source, job.options.target, ShapeRequest(dims=lengths, samples=samples))
    shipped = default_pipeline(disable=job.options.disabled).patterns
    patterns = [each for each in shipped if each.kind == "simplify" and not each.reassociates]
    bodies = (each for each in shipped if isinstance(each, PythonPattern) and each.group == "function_bodies")
    patterns += [attrs.evolve(each, roots=("Attention",)) for each in bodies]
    PassManager(patterns, []).run(program)
    program.refresh()
    return program


def _is_judged_on_feeds(job: Job) -> bool:
    return job.options.precision in NARROW and job.options.calibrate is None


def _with_steps(job: Job, stateful: Stateful) -> Job:
    if job.options.verify or _is_judged_on_feeds(job):
        job.progress("running the original for several steps", None)
        try:
            program, _ = attrs.evolve(job, recorder=None).lift()
            steps = original_steps(stateful.original, program, stateful.state, stateful.lengths)
            stateful = attrs.evolve(stateful, steps=steps)
        except RunError as error:
            stateful = attrs.evolve(stateful, why_no_steps=str(error))
    check, pipeline = CheckIndices(stateful.state.length), job.options.pipeline
    if check.group not in job.options.disabled:
        pipeline = attrs.evolve(pipeline, passes=[check, *pipeline.passes])
    return attrs.evolve(job, stateful=stateful, options=attrs.evolve(job.options, pipeline=pipeline))
