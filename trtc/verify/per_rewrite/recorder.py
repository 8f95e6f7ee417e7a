"""Keeping what each of the user's rewrites did, for verification to check once the profile is final."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import onnx_ir as ir

from trtc.errors import TrtcError, one_line
from trtc.pass_manager.manager import Pass, PassManager
from trtc.pipeline.default import PASSES, shipped_patterns
from trtc.rewrite.patterns import Miss, Pattern
from trtc.rewrite.program import Edit, Program, Rewrite

if TYPE_CHECKING:
    from trtc.verify.per_rewrite.excerpt import Excerpt


@attrs.frozen
class Firing:
    """One rewrite, at one node."""

    rewrite: Rewrite
    program: Program  # for the ranges of its sizes
    excerpts: Sequence[Excerpt]
    is_conditional: bool  # it states a precondition, which drawn values cannot be held to
    obstacle: str | None = None  # why there are no excerpts

    def __str__(self) -> str:
        return f"rule {self.rewrite.rule}, at {self.rewrite.node}"


@attrs.define
class Recorder:
    """It records every rewrite of a rule that is not `trusted`."""

    trusted: Sequence[Pattern | Pass] = attrs.field(factory=lambda: [*shipped_patterns(), *PASSES])
    firings: list[Firing] = attrs.field(factory=list, init=False)

    def watching(self, pipeline: PassManager) -> PassManager:
        trusted = set(map(id, self.trusted))
        patterns = [each if id(each) in trusted else _WatchedPattern(each, self.record) for each in pipeline.patterns]
        passes = [each if id(each) in trusted else _WatchedPass(each, self.record) for each in pipeline.passes]
        return attrs.evolve(pipeline, patterns=patterns, passes=passes)

    def record(self, edit: Edit, rewrite: Rewrite) -> None:
        from trtc.verify.per_rewrite.excerpt import excerpts

        try:
            self.firings.append(Firing(rewrite, edit.program, excerpts(edit), edit.is_conditional))
        except TrtcError as error:
            self.firings.append(Firing(rewrite, edit.program, (), edit.is_conditional, one_line(error)))


Observer = Callable[[Edit, Rewrite], None]


@contextmanager
def _observed(program: Program, observer: Observer) -> Iterator[None]:
    outer, program.observer = program.observer, observer
    try:
        yield
    finally:
        program.observer = outer


@attrs.frozen
class _WatchedPattern:
    inner: Pattern
    observer: Observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def apply(self, program: Program, node: ir.Node, dry_run: bool = False) -> Miss | None:
        with _observed(program, self.observer):
            return self.inner.apply(program, node, dry_run)


@attrs.frozen
class _WatchedPass(Pass):
    inner: Pass
    observer: Observer

    @property
    def title(self) -> str:
        return self.inner.title

    def goes_first(self, program: Program) -> bool:
        return self.inner.goes_first(program)

    def run(self, program: Program) -> None:
        with _observed(program, self.observer):
            self.inner.run(program)
