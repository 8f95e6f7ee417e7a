"""The way through: lift, rewrite, profile, emit, verify."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from trtc.analysis.dims import Origin
from trtc.batch.lifting import lift_as_asked
from trtc.blockers import IllegalModel, explain_remaining, find_blockers, with_fixes
from trtc.compiled import Compiled, Diagnosis
from trtc.errors import TrtcError, UsageError, VerificationError, suggest
from trtc.fixed_inputs import describe_fixed, fixed_preconditions, read_fixed
from trtc.ir.dtypes import I32, I64, LIMITS
from trtc.ir.load import ModelLike, Source, load
from trtc.ir.nodes import READ_BACK, is_anchor, op_of, walk
from trtc.manifest import Manifest, Verification
from trtc.options import Options, Settings
from trtc.pipeline import REORDER_ARITHMETIC
from trtc.plugins import read_plugins
from trtc.profiles.describe import as_declared, dimensions, shape_tensors, tensors
from trtc.progress import Progress, silent
from trtc.reference import RunError
from trtc.rewrite.program import OutOfFuel, Program
from trtc.rewrite.selection import among, without
from trtc.runtime.checks import without_fixed
from trtc.stages.assemble import assemble, describe_stages, model_outputs
from trtc.stages.cuts import Cuts
from trtc.stages.partition import partition
from trtc.targets import Target
from trtc.verify.generate import input_roles, input_specs, why_too_large
from trtc.verify.narrowing import may_overflow
from trtc.verify.verifier import find_trials, verify

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compile(
    model: ModelLike, target: str | Target, *, progress: Progress = silent, **settings: Unpack[Settings]
) -> Compiled:
    """Make `model` legal on `target`, and verify that its answers are unchanged. `model` is left as it was."""
    return _compile(_Job.read(model, target, settings, progress))


def _compile(job: _Job, left_out: Sequence[str] = ()) -> Compiled:
    program = job.lift()
    roles = input_roles(program)
    excuse = why_too_large(program) if job.options.verify else "verification was turned off"
    diagnosis = job.legalize(program)
    if diagnosis.remaining:
        raise IllegalModel(job.options.target.name, diagnosis.remaining)

    assembly = assemble(program)
    manifest = Manifest(
        target=job.options.target.name,
        precision=job.options.precision,
        inputs=as_declared(program, tensors(program, program.graph.inputs)),
        outputs=as_declared(program, model_outputs(program)),
        stages=assembly.stages,
        fixed_inputs=describe_fixed(job.source.fixed) or None,
        plugins=sorted(job.options.target.plugins) or None,
        rules=dict(Counter(each.rule for each in program.journal)),
        preconditions=list(diagnosis.preconditions),
        verification=Verification(False, excuse or ""),
    )
    if excuse is None:
        job.progress("verifying", None)
        specs = input_specs(program, roles)
        optional = among(job.options.pipeline, REORDER_ARITHMETIC, manifest.rules)
        try:
            replay, overflows = None if optional else job.replay, may_overflow(program)
            verification = verify(
                job.source, assembly, job.options.feeds, specs, program.journal, replay, program.stacking, overflows
            )
        except VerificationError:
            if not optional:
                raise
            return _compile(job.without(optional), [*left_out, *optional])
        if left_out:
            detail = f"{verification.detail}, once {', '.join(left_out)} had been left out for rounding differently"
            verification = attrs.evolve(verification, detail=detail)
        manifest = attrs.evolve(manifest, verification=verification)
    if job.options.precision == "fp16":
        from trtc.precision.half import in_half_precision

        job.progress("narrowing to fp16", None)
        try:
            trials, _ = find_trials(job.source, job.options.feeds, input_specs(program, roles), program.stacking)
        except RunError as error:
            raise TrtcError(f"--precision fp16 has to see which values fit, and {error}") from None
        assembly, manifest = in_half_precision(assembly, manifest, job.options.target, trials, job.options.verify)
    return Compiled(assembly.models, manifest, diagnosis)


def check(
    model: ModelLike, target: str | Target, *, progress: Progress = silent, **settings: Unpack[Settings]
) -> Diagnosis:
    """Every node that `target` cannot run, and what would fix it. Nothing is run or written."""
    job = _Job.read(model, target, settings, progress)
    return job.legalize(job.lift())


@attrs.frozen
class _Job:
    options: Options
    source: Source
    progress: Progress

    @classmethod
    def read(cls, model: ModelLike, target: str | Target, settings: Settings, progress: Progress) -> _Job:
        options, source = Options.read(target, settings), load(model)
        fixed = read_fixed(settings.get("fix_inputs") or (), source.model.graph)
        plugins = read_plugins(settings.get("plugins") or (), source.model)
        options = attrs.evolve(
            options,
            target=attrs.evolve(options.target, plugins=plugins),
            feeds=[dict(without_fixed(describe_fixed(fixed), feed)) for feed in options.feeds],
        )
        return cls(options, attrs.evolve(source, fixed=fixed), progress)

    def without(self, rules: Sequence[str]) -> _Job:
        return attrs.evolve(self, options=attrs.evolve(self.options, pipeline=without(self.options.pipeline, rules)))

    def lift(self, fuel: int | None = None) -> Program:
        program = lift_as_asked(self.source, self.options.target, self.options.shapes, self.options.pipeline, fuel)
        program.cuts = Cuts()
        supplied = [f"{op} is a plugin that you supply" for op in sorted(self.options.target.plugins)]
        program.preconditions.update(dict.fromkeys([*fixed_preconditions(self.source.fixed), *supplied]))
        program.inputs.roles = shape_tensors(program, walk(program.graph), program.graph.inputs)
        _check_feed_names(program, self.options)
        return program

    def legalize(self, program: Program) -> Diagnosis:
        self.progress("rewriting", None)
        pipeline = self.options.pipeline
        blockers, before = find_blockers(program), _count_operators(program)
        program.trace = self.options.trace
        pipeline.run(program)
        remaining = explain_remaining(program, pipeline.patterns)
        if not remaining:
            program.inputs.heed_branches()
            describe_stages(program, partition(program))  # finds the further sizes that need ranges
        program.inputs.check_dim_names()
        return Diagnosis(
            with_fixes(blockers, program, remaining),
            remaining,
            dimensions(program),
            [*program.preconditions, *_narrowing(program, self.options.target)],
            (self.source.model.opset_imports.get("", 0), self.options.target.opset),
            before,
            _count_operators(program),
        )

    def replay(self, rewrites: int) -> Program:
        program = self.lift(fuel=rewrites)
        with contextlib.suppress(OutOfFuel):
            self.options.pipeline.run(program)
        return program


def _check_feed_names(program: Program, options: Options) -> None:
    names = [value.name or "" for value in program.graph.inputs]
    for feed in options.feeds:
        for name in feed.keys() - set(names):
            raise UsageError(f'--inputs: the model has no input "{name}"' + suggest(name, names))
        for name in (name for name in names if name not in feed):
            raise UsageError(f'--inputs: there is no array for the input "{name}"')


def _count_operators(program: Program) -> dict[str, int]:
    ops = (op_of(node) for node in walk(program.graph) if not is_anchor(node))
    return dict(Counter(op for op in ops if op != READ_BACK).most_common())


def _narrowing(program: Program, target: Target) -> list[str]:
    """TensorRT 8 computes int64 in 32 bits. Sizes always fit; data may not."""
    lo, hi = LIMITS[I32]
    values = (*program.graph.inputs, *(value for node in walk(program.graph) for value in node.outputs))
    may_not_fit = any(
        fact.dtype == I64
        and fact.origin > Origin.SHAPE
        and not (fact.bounds and lo <= fact.bounds[0] and fact.bounds[1] <= hi)
        for fact in map(program.fact, values)
    )
    return ["int64 values fit in 32 bits, as TensorRT 8 has no wider integers"] * (may_not_fit and not target.has_int64)
