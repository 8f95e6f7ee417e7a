"""Seeing to it that no input gets a wrong answer. These act only in a compilation, as they need the runtime's help."""

from __future__ import annotations

import attrs

from trtc.ir.dtypes import I32, LIMITS
from trtc.ir.nodes import walk
from trtc.pass_manager.manager import Pass
from trtc.preconditions.enforce import Enforcer
from trtc.preconditions.float64 import float64_requirements, has_float64_data
from trtc.preconditions.int64 import Overflows, int64_limits, restrict_inputs
from trtc.preconditions.operands import has_operand_requirements, operand_requirements
from trtc.rewrite.program import Program
from trtc.stages.cuts import Cuts, Guards


def _first_turn(step: Pass, program: Program) -> Guards | None:
    """Where to keep the checks, unless this pass has added its own already."""
    cuts = program.attached(Cuts)
    name, guards = step.name, cuts.guards if cuts and program.target else None
    if guards is None or name in guards.done:
        return None
    guards.done.add(name)
    return guards


@attrs.frozen
class CheckFloat64(Pass):
    """Flags an input for which float32 has too few digits, or too small a range."""

    group = "preconditions"

    def goes_first(self, program: Program) -> bool:
        return program.attached(Cuts) is not None and has_float64_data(program)

    def run(self, program: Program) -> None:
        if (guards := _first_turn(self, program)) and has_float64_data(program):
            enforcer = Enforcer(program, guards)
            enforcer.enforce(float64_requirements(program, guards, enforcer.intervals()))
            program.remove_dead(reversed(list(walk(program.graph))))


@attrs.frozen
class CheckOperands(Pass):
    """Enforces what the rules for float Mod, Unique and a few others require."""

    group = "preconditions"

    def goes_first(self, program: Program) -> bool:
        return program.attached(Cuts) is not None and has_operand_requirements(program)

    def run(self, program: Program) -> None:
        if guards := _first_turn(self, program):
            enforcer = Enforcer(program, guards)
            enforcer.enforce(list(operand_requirements(program, enforcer.intervals())))


@attrs.frozen
class CheckInt64(Pass):
    """Enforces that int64 values fit, where the target keeps 32 bits. It is the last, to see what every rule built."""

    group = "preconditions"

    def run(self, program: Program) -> None:
        if program.target is None or program.target.has_int64 or not (guards := _first_turn(self, program)):
            return
        if not all(map(program.is_legal, program.nodes())):
            return  # the model is refused, and checks would only clutter the report
        program.refresh()
        enforcer, limits = Enforcer(program, guards, LIMITS[I32]), int64_limits(program)
        restrict_inputs(program, guards, limits)
        enforcer.enforce(Overflows(program, enforcer.intervals(), limits).requirements())
