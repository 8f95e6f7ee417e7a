"""Verification as a step of compiling: each of the user's rewrites, then the whole model, then the level reached."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import attrs

from trtc.compiler.job import Job
from trtc.errors import RunError, TrtcError, VerificationError
from trtc.reference.running import Loaded, Trial
from trtc.runtime.manifest import Manifest, Verification
from trtc.stages.assemble import Assembly, assemble
from trtc.support.compare import Difference
from trtc.verify.blame import blame
from trtc.verify.levels import Level
from trtc.verify.original import Original
from trtc.verify.verifier import compare_models


@attrs.define(auto_exc=True)
class Retry(Exception):
    """The model is to be compiled again, as this job."""

    job: Job


def verification(job: Job, original: Original, assembly: Assembly, manifest: Manifest) -> Verification:
    """Raises a VerificationError if the outputs differ, or less was shown than the job requires."""
    job.progress("verifying", None)
    unchecked = _unchecked_rules(job)
    level, found = _of_whole_model(job, original, assembly, manifest)
    level, gaps = min(level, Level.PARTIAL) if unchecked else level, [*unchecked, *(found.gaps or ())]
    if (required := job.options.required) is not None and level < required:
        causes = "".join(f"\n  {each}" for each in (found.detail, *gaps))
        raise VerificationError(f"--require {required}: verification reached only the level {level}{causes}")
    return attrs.evolve(found, level=str(level), gaps=gaps or None)


def _unchecked_rules(job: Job, is_strict: bool = False) -> list[str]:
    """Check the user's rewrites where they fired. Returns a line for each rule that could not be checked."""
    if not (job.recorder and job.recorder.firings):
        return []
    from trtc.verify.per_rewrite.check import check_rewrites

    unchecked = defaultdict(list)
    for verdict in check_rewrites(job.recorder.firings, is_strict):
        if verdict.fault:
            why = "is off by more than rounding, and the model magnifies that" if is_strict else "is wrong"
            raise VerificationError(f"the outputs changed: {verdict.firing}, {why}\n  {verdict.fault}")
        if verdict.obstacle:
            unchecked[verdict.firing.rewrite.rule].append(verdict)
    return [f"{first.firing}, was not checked on its own: {first.obstacle}" for first, *_ in unchecked.values()]


def _of_whole_model(job: Job, original: Original, assembly: Assembly, manifest: Manifest) -> tuple[Level, Verification]:
    if original.why_too_large:
        return Level.UNVERIFIED, Verification(False, original.why_too_large)
    try:
        found = compare_models(original, assembly)
    except RunError as error:
        return Level.UNVERIFIED, Verification(False, str(error))

    optional = [each.name for each in job.options.pipeline.steps if each.reassociates and each.name in manifest.rules]
    if found.fault:
        if optional:
            raise Retry(job.without(optional))
        culprit = blame(original, assembly, found.fault.trial, job.replay)
        raise VerificationError(
            f"the outputs changed: {found.fault.detail}\n  for inputs {found.fault.trial}\n  {culprit}"
        )
    if found.magnified:
        _unchecked_rules(job, is_strict=True)
        is_exact = job.options.precision == "fp32"  # else the engine rounds far more than those rewrites do
        if optional and is_exact and _agrees(job.without(optional), [trial for trial, _ in found.magnified]):
            raise Retry(job.without(optional))
    if found.why_unverified:
        return Level.UNVERIFIED, Verification(False, found.why_unverified, gaps=found.gaps)
    left_out = f", once {', '.join(job.left_out)} had been left out, since the outputs differed" if job.left_out else ""
    return found.level, Verification(True, f"{found}{left_out}", found.largest_error, gaps=found.gaps)


def _agrees(job: Job, trials: Sequence[Trial]) -> bool:
    """Whether the job's result gives the original's outputs from end to end."""
    try:
        program, before = job.lift()
        _, parts = job.legalize(program, before)
        if not parts:
            return False
        outcomes = map(Loaded(assemble(program, parts)).outcome, trials)
        return all(each.agrees for each in outcomes if isinstance(each, Difference))
    except TrtcError:
        return False
