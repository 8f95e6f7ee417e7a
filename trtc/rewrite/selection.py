"""Switching rules off by name."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

import attrs

from trtc import tuning
from trtc.errors import UsageError, suggest
from trtc.pat.rule import Rule
from trtc.rewrite.manager import Pass, PassManager
from trtc.rewrite.patterns import Pattern, PythonPattern


def without(pipeline: PassManager, disabled: Collection[str]) -> PassManager:
    """The pipeline less the rules and passes that answer to any of these names."""
    if not disabled:
        return pipeline
    steps: list[Pattern | Pass] = [*pipeline.patterns, *pipeline.passes]
    known = {name for each in steps for name in names_of(each)} | {tuning.GROUP, *tuning.RULES}
    for name in sorted(set(disabled) - known):
        raise UsageError(f'--disable: there is no rule, pass or file of them named "{name}"' + suggest(name, known))
    return attrs.evolve(
        pipeline,
        patterns=[each for each in pipeline.patterns if names_of(each).isdisjoint(disabled)],
        passes=[each for each in pipeline.passes if names_of(each).isdisjoint(disabled)],
    )


def among(pipeline: PassManager, files: Collection[str], rules: Collection[str]) -> list[str]:
    """Those of `rules` that the pipeline has from these files."""
    steps: list[Pattern | Pass] = [*pipeline.patterns, *pipeline.passes]
    inside = {name for names in map(names_of, steps) if not names.isdisjoint(files) for name in names}
    return [name for name in rules if name in inside]


def names_of(step: Pattern | Pass) -> set[str]:
    """A rule answers to its name, its kind and its file's name less the suffix; a pass likewise."""
    if isinstance(step, Pass):
        return {re.sub(r"\B(?=[A-Z])", "_", type(step).__name__).lower(), type(step).__module__.rpartition(".")[2]}
    names = {step.name, step.kind}
    if isinstance(step, Rule):
        names.add(Path(step.file).stem)
    elif isinstance(step, PythonPattern):
        names.add(step.function.__module__.rpartition(".")[2])
    return names
