"""Switching rules off by name."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from trtc.errors import UsageError, suggest
from trtc.pass_manager.manager import Pass, PassManager
from trtc.rewrite.patterns import Pattern


def without(pipeline: PassManager, disabled: Collection[str], elsewhere: Collection[str] = ()) -> PassManager:
    """The pipeline less the rules and passes of these names. Those of `elsewhere` are valid, and not its own."""
    if not disabled:
        return pipeline
    known = {name for each in pipeline.steps for name in names_of(each)} | set(elsewhere)
    if unknown := sorted(set(disabled) - known):
        raise UsageError(
            f'--disable: there is no rule, pass or group named "{unknown[0]}"' + suggest(unknown[0], known)
        )
    return attrs.evolve(
        pipeline,
        patterns=[each for each in pipeline.patterns if names_of(each).isdisjoint(disabled)],
        passes=[each for each in pipeline.passes if names_of(each).isdisjoint(disabled)],
    )


def names_of(step: Pattern | Pass) -> set[str]:
    if isinstance(step, Pass):
        return {step.name, step.group or type(step).__module__.rpartition(".")[2]}
    return {step.name, step.kind, step.group}
