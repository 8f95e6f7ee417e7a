"""Passes, and the manager that runs them to a fixpoint."""

from __future__ import annotations

import abc
import re
from collections.abc import Sequence
from typing import ClassVar

import attrs
import onnx_ir as ir

from trtc.errors import TrtcError
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.driver import Driver
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.rewrite.trace import Trace
from trtc.targets import Target, find_target

_MAX_ROUNDS = 100


@attrs.frozen
class Pass(ir.passes.FunctionalPass):
    """A change to a whole program. Called on an `onnx_ir.Model`, it returns a new one and leaves that one as it was.

    `target` and `shapes` serve such a call only. Inside trtc's own manager the program has both.
    """

    target: str | Target | None = attrs.field(default=None, kw_only=True)
    shapes: ShapeRequest | None = attrs.field(default=None, kw_only=True)
    group: ClassVar[str | None] = None  # a further name for `--disable`; by default, its module's
    reassociates: ClassVar[bool] = False  # it rounds in another order, and may be left out

    @property
    def name(self) -> str:
        return re.sub(r"\B(?=[A-Z])", "_", self.title).lower()

    @property
    def title(self) -> str:
        """What a trace calls it."""
        return type(self).__name__

    @property
    def description(self) -> str:
        return (self.__doc__ or "").partition("\n")[0]

    @abc.abstractmethod
    def run(self, program: Program) -> None:
        """Change `program`, through `program.edit`."""

    def goes_first(self, program: Program) -> bool:
        """Whether to be tried before any legalization too, which could hide what the pass looks for."""
        return False

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        shapes = attrs.evolve(self.shapes or ShapeRequest(), trusts_names=False)
        program = lift(model, find_target(self.target) if self.target else None, shapes)
        self.run(program)
        return ir.passes.PassResult(emit(program), modified=bool(program.journal))


@attrs.frozen
class PassManager(Pass):
    """Applies `patterns` until none fires, then tries `passes` in order; a pass that changes anything starts it over.

    So a pass always sees a simplified graph, and a later one runs only when no earlier one has work to do.
    """

    patterns: Sequence[Pattern] = ()
    passes: Sequence[Pass] = ()

    @property
    def steps(self) -> list[Pattern | Pass]:
        return [*self.patterns, *self.passes]

    def run(self, program: Program) -> None:
        trace = program.trace or Trace()
        trace.finished(program, "start")
        with program.sharing():
            if first := [each for each in self.passes if each.goes_first(program)]:
                simplifications = [each for each in self.patterns if each.kind == "simplify"]
                PassManager(simplifications, first)._settle(program, trace)
            self._settle(program, trace, is_simplified=bool(first))

    def _settle(self, program: Program, trace: Trace, is_simplified: bool = False) -> None:
        driver = Driver(program, self.patterns)
        for round_ in range(_MAX_ROUNDS):
            driver.run(round_ == 0, is_simplified)
            trace.finished(program, "rules")
            before = len(program.journal)
            for each in self.passes:
                with trace.timing(each.title):
                    each.run(program)
                if len(program.journal) > before:
                    program.passes.update({rewrite.rule: each.name for rewrite in program.journal[before:]})
                    trace.finished(program, each.title)
                    break
            else:
                return
        rules = ", ".join(sorted({each.rule for each in program.journal[before:]}))
        raise TrtcError(f"rewriting never ends; these passes are undone and run again: {rules}")
