"""The steps of a compilation: lift, rewrite, cut into stages, profile, emit, verify."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import attrs

from trtc.analysis.context import known
from trtc.compiler.compiled import Compiled
from trtc.compiler.given_inputs import check_given
from trtc.compiler.job import Job
from trtc.compiler.options import NARROW, Settings
from trtc.onnx_io.fixed_inputs import describe_fixed
from trtc.onnx_io.frames import pixel_range
from trtc.onnx_io.load import ModelLike
from trtc.pipeline.diagnosis import Diagnosis, IllegalModel
from trtc.rewrite.program import Program
from trtc.runtime.manifest import FORMAT, FORMAT_WITH_FLAGS, Manifest, Tensor, Verification
from trtc.stages.assemble import Assembly, assemble, model_outputs
from trtc.stages.cuts import Cuts
from trtc.stages.manifest_entries import as_declared, element_ranges, tensors
from trtc.support.progress import Progress, silent
from trtc.targets import Target

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compile(
    model: ModelLike, target: str | Target, *, progress: Progress = silent, **settings: Unpack[Settings]
) -> Compiled:
    """Make `model` legal on `target`, and verify that its outputs are unchanged. `model` is left as it was."""
    job = _read(model, target, settings, progress)
    if job.options.precision in NARROW:
        from trtc.compiler.quantized import from_floats

        return from_floats(job, _compile)
    return _compile(job)


def check(
    model: ModelLike, target: str | Target, *, progress: Progress = silent, **settings: Unpack[Settings]
) -> Diagnosis:
    """Every node that `target` cannot run, and what would fix it. Nothing is written."""
    job = _read(model, target, settings, progress)
    diagnosis, _ = job.legalize(*job.lift())
    return diagnosis


def _read(model: ModelLike, target: str | Target, settings: Settings, progress: Progress) -> Job:
    job, capacity = Job.read(model, target, settings, progress), settings.get("capacity")
    if not settings.get("state") and capacity is None:
        return job
    from trtc.compiler.state import with_state

    return with_state(job, settings.get("state"), capacity)


def _compile(job: Job) -> Compiled:
    options = job.options
    program, before = job.lift()
    original = None
    if options.verify or options.precision in NARROW:
        from trtc.verify.original import Original

        original = Original.of(job.source, options.feeds, program)

    diagnosis, parts = job.legalize(program, before)
    if diagnosis.remaining:
        raise IllegalModel(options.target.name, diagnosis)

    assembly = assemble(program, parts)
    manifest = _describe(job, program, assembly, diagnosis)
    check_given(options.feeds, assembly, manifest)

    if original and options.verify:
        from trtc.compiler.verification import Retry, verification

        try:
            manifest = attrs.evolve(manifest, verification=verification(job, original, assembly, manifest))
        except Retry as retry:
            return _compile(retry.job)

    if job.stateful:
        manifest = job.stateful.describe(manifest, assembly, options.required)
    if original and options.precision == "int8":
        from trtc.compiler.int8 import in_int8

        return in_int8(job, original, assembly, manifest, diagnosis)
    if original and options.precision == "fp16":
        from trtc.compiler.fp16 import in_fp16

        return in_fp16(job, original, assembly, manifest, diagnosis)
    is_verified = manifest.verification is not None and manifest.verification.verified
    answers = original.answers(assembly.stages) if original and is_verified else None
    return Compiled(assembly.models, manifest, diagnosis, answers)


def _describe(job: Job, program: Program, assembly: Assembly, diagnosis: Diagnosis) -> Manifest:
    return Manifest(
        format=FORMAT_WITH_FLAGS if any(stage.flags for stage in assembly.stages) else FORMAT,
        target=job.options.target.name,
        precision=job.options.precision,
        inputs=[each.restricted(pixel_range(job.source.image, each.name)) for each in _inputs(program, assembly)],
        outputs=as_declared(program, model_outputs(program)),
        stages=assembly.stages,
        fixed_inputs=describe_fixed(job.source.fixed) or None,
        unused_inputs=list(job.source.unused_inputs) or None,
        image=job.source.image,
        plugins=sorted(job.options.target.plugins) or None,
        disabled=list(job.options.disabled) or None,
        rules=dict(Counter(each.rule for each in program.journal)),
        preconditions=list(diagnosis.preconditions),
        verification=Verification(False, "verification was turned off"),
        source=job.source.identify(),
    )


def _inputs(program: Program, assembly: Assembly) -> list[Tensor]:
    """With what the runtime must check of their elements, besides what the stages' profiles say."""
    values, ranges = program.graph.inputs, known(program.attached(Cuts)).guards.ranges
    shape_tensors = {each.name for stage in assembly.stages for each in stage.inputs if each.values}
    elements = {each.name: element_ranges(program, each) for each in values if each.name not in shape_tensors}
    described = as_declared(program, tensors(program, values))
    return [attrs.evolve(each, range=ranges.get(each.name), values=elements.get(each.name)) for each in described]
