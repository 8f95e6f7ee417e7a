"""Enforcing each requirement in the cheapest way: by proof, else by ranges for the inputs, else by a flag."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Ranges
from trtc.analysis.facts import Bounds
from trtc.analysis.intervals import Intervals, is_within
from trtc.ir.dtypes import F32, I32, I64, LIMITS, fits
from trtc.ir.flow import Worklist
from trtc.preconditions.flags import add_flags
from trtc.preconditions.requirement import Requirement, describe_problem
from trtc.rewrite.program import Program
from trtc.runtime.manifest import ValueRange
from trtc.runtime.ranges import outside
from trtc.stages.cuts import Guards

_WIDEST = int(F32.max)
_PRECISION_BITS = 32  # to which the widest range is found
_BY_FLAG = "; if such inputs do not cause that, compile with one as --inputs, and the network checks its own values"


@attrs.frozen
class Enforcer:
    program: Program
    guards: Guards
    int64: Bounds = LIMITS[I64]  # what an int64 that is read whole is held to

    def intervals(self, inputs: Iterable[ir.Value] = (), most: float = math.inf) -> Intervals:
        """Within the ranges so far, and with no element of `inputs` larger than `most`."""
        ranges, by_name = self.guards.ranges, {value.name: value for value in self.program.graph.inputs}
        given = {by_name[name]: (each.min, each.max) for name, each in ranges.items() if not each.infinite}
        for value in inputs:
            lo, hi = given.get(value, (-most, most))
            given[value] = max(lo, -most), min(hi, most)
        return Intervals(self.program.analysis, self._profile, given, self.int64)

    def enforce(self, requirements: Sequence[Requirement]) -> None:
        now = self.intervals()
        pending = [each for each in requirements if not _is_proved(now, each)]
        by_inputs: dict[frozenset[ir.Value], list[Requirement]] = defaultdict(list)
        for each in pending:
            by_inputs[self.inputs_behind(now, each.value)].append(each)
        restricted = {each for inputs, group in by_inputs.items() for each in self._restrict(inputs, group)}
        add_flags(self.program, self.guards, [each for each in pending if each not in restricted])

    def _profile(self, size: Dim) -> Ranges:
        inputs = self.program.inputs
        if not (used := dims.sources(size) & inputs.symbols.keys()):
            return {}
        inputs.rely_on(used)
        return inputs.ranges()

    def inputs_behind(self, intervals: Intervals, value: ir.Value | None) -> frozenset[ir.Value]:
        for each in (pending := Worklist([value] if value else [])):
            pending.extend(intervals.sources(each))
        return frozenset(pending.seen.intersection(self.program.graph.inputs))

    def _restrict(self, inputs: frozenset[ir.Value], group: Sequence[Requirement]) -> Sequence[Requirement]:
        """Give the inputs a range under which as many as can be hold, and return those."""
        narrowest = {usual: self.intervals(inputs, usual) for usual in {each.usual for each in group}}
        if not (held := [each for each in group if inputs and _is_proved(narrowest[each.usual], each)]):
            return []
        most = self._widest(inputs, held)
        beyond = self.intervals(inputs, 2 * most)
        first = next((each for each in held if not _is_proved(beyond, each)), held[0])
        reason = f"beyond that, {describe_problem(self.program, [first])}"
        is_infinite = all(each.allows_infinity for each in held)
        ranges = {
            value.name or "": ValueRange(-most, most, reason, first.help + _BY_FLAG, is_infinite or None)
            for value in self.program.graph.inputs
            if value in inputs and not is_within(self.program.fact(value).value_range or (0, math.inf), (-most, most))
        }
        given = (item for sample in self.program.inputs.request.samples for item in sample.items())
        if any(name in ranges and outside(ranges[name], array) is not None for name, array in given):
            return []
        for name, each in ranges.items():
            self.guards.restrict(name, each)
        return held

    def _widest(self, inputs: frozenset[ir.Value], held: Sequence[Requirement]) -> float:
        good, bad = min(each.usual for each in held), _WIDEST
        while bad - good > max(1, good >> _PRECISION_BITS):
            middle = max(math.isqrt(good * bad), good + 1)
            intervals = self.intervals(inputs, middle)
            if all(_is_proved(intervals, each) for each in held):
                good = middle
            else:
                bad = middle
        return good if fits((0, good), I32) else float(good)


def _is_proved(intervals: Intervals, requirement: Requirement) -> bool:
    return requirement.value is not None and is_within(intervals[requirement.value], requirement.limits)
