"""Nodes may stay illegal because the model itself is at fault, and then no rule can help."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from trtc.onnx_io.load import Source
from trtc.pipeline.blockers import WRITE_A_RULE, Blocker
from trtc.rewrite.program import Program
from trtc.support.arrays import Feed
from trtc.verify.invalid import inconsistency
from trtc.verify.original import Original


def blaming_original(
    blockers: list[Blocker], source: Source, feeds: Sequence[Feed], lift: Callable[[], Program]
) -> list[Blocker]:
    """Refuses a model that is invalid. Where onnxruntime fails on it, that replaces the advice to write a rule."""
    if not any(WRITE_A_RULE in (each.help or "") for each in blockers) and not inconsistency(source):
        return blockers
    original = Original.of(source, feeds, lift())
    if original.why_too_large or (failure := original.why_unrunnable()) is None:
        return blockers
    return [attrs.evolve(each, help=each.help and each.help.replace(WRITE_A_RULE, failure)) for each in blockers]
