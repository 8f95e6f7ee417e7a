"""Verification as a step of compiling."""

from __future__ import annotations

import attrs

from trtc.errors import VerificationError
from trtc.job import Job
from trtc.manifest import Manifest, Verification
from trtc.pipeline import REORDER_ARITHMETIC
from trtc.rewrite.selection import among
from trtc.stages.assemble import Assembly
from trtc.verify.original import Original
from trtc.verify.verifier import verify


@attrs.define(auto_exc=True)
class Retry(Exception):
    """The model is to be compiled again, as this job."""

    job: Job


def verification(job: Job, original: Original, assembly: Assembly, manifest: Manifest) -> Verification:
    optional = among(job.options.pipeline, REORDER_ARITHMETIC, manifest.rules)
    job.progress("verifying", None)
    try:
        outcome = verify(original, assembly, None if optional else job.replay)
    except VerificationError:
        if not optional:
            raise
        raise Retry(job.without(optional)) from None
    if not job.left_out:
        return outcome
    detail = f"{outcome.detail}, once {', '.join(job.left_out)} had been left out for rounding differently"
    return attrs.evolve(outcome, detail=detail)
