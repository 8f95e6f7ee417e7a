"""Tokens and positions that the caller gives must lie within their tables, as TensorRT would read past the end."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Dim
from trtc.ir.dtypes import I64, LIMITS
from trtc.ir.nodes import attribute, operands
from trtc.pass_manager.manager import Pass
from trtc.preconditions.enforce import Enforcer
from trtc.preconditions.requirement import Requirement
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.stages.cuts import Cuts

_PROBLEM = "an index is outside the table that {} reads"
_HELP = "give only tokens and positions that the model has rows for"


@attrs.frozen
class CheckIndices(Pass):
    """Enforces that a Gather's indices are within its axis, where they are computed from the inputs' elements."""

    group = "preconditions"

    length: str | None = None  # the input that counts the cached tokens, which the session gives

    def run(self, program: Program) -> None:
        if (cuts := program.attached(Cuts)) is None or self.name in cuts.guards.done:
            return
        cuts.guards.done.add(self.name)
        intervals, found = (enforcer := Enforcer(program, cuts.guards)).intervals(), []
        for node in program.nodes("Gather"):
            table, index = operands(node)
            behind = enforcer.inputs_behind(intervals, index)
            given = {each.name for each in behind if program.fact(each).dtype in LIMITS}
            if given - {self.length} and (shape := program.fact(table).shape):
                found.append(_requirement(node, shape[attribute(node, "axis")], self.length not in given))
        enforcer.enforce(found)


def _requirement(node: ir.Node, rows: Dim, allows_range: bool) -> Requirement:
    index = operands(node)[1]

    def violations(b: Builder) -> ir.Value:
        wide = b.cast(index, I64)
        return b.Or(b.Greater(wide, b.constant([rows - 1], I64)), b.Less(wide, b.constant([-rows], I64)))

    if not (allows_range and isinstance(rows, int)):
        return Requirement(node, _PROBLEM, _HELP, violations)
    return Requirement(node, _PROBLEM, _HELP, violations, index, (-rows, rows - 1), usual=1)
