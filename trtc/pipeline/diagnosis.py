"""What was wrong with a model, what rewriting did about it, and what the result assumes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs

from trtc.analysis.context import known
from trtc.analysis.dims import Origin
from trtc.errors import TrtcError
from trtc.ir.dtypes import F32, I32, I64, fits
from trtc.ir.nodes import READ_BACK, all_values, is_anchor, op_of, walk
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.blockers import BY_OPERANDS, Blocker, explain, find_blockers, grouped, with_fixes
from trtc.pipeline.costs import costs
from trtc.preconditions.int64 import int64_limits
from trtc.profiles.memory import DeviceMemory, device_memory
from trtc.rewrite.driver import FOLD, MERGE
from trtc.rewrite.program import Program
from trtc.runtime.manifest import ValueRange
from trtc.stages.cuts import Cuts
from trtc.stages.manifest_entries import Dimension, dimensions
from trtc.targets import Target

_FITS_32_BITS = "int64 values fit in 32 bits, as TensorRT 8 casts them down to int32"
_WITHOUT_A_RULE = {
    BY_OPERANDS: "It is legal, or unused, once the nodes around it are rewritten.",
    FOLD: "Fold it into a constant.",
    MERGE: "Merge it with an identical node.",
}


@attrs.frozen
class Diagnosis:
    """What stands between a model and a target, and what trtc does about it."""

    fixed: Sequence[Blocker]
    remaining: Sequence[Blocker]
    dimensions: Sequence[Dimension]
    preconditions: Sequence[str]
    opsets: tuple[int, int]  # of the original, and the newest that the target reads correctly
    operators_before: Mapping[str, int]
    operators_after: Mapping[str, int]
    memory: DeviceMemory | None = None  # for a model that has dynamic dimensions


@attrs.frozen
class Survey:
    """A program as it was before it was rewritten."""

    blockers: Sequence[Blocker]
    operators: Mapping[str, int]

    @classmethod
    def of(cls, program: Program) -> Survey:
        return cls(find_blockers(program), _count_operators(program))

    def continued_in(self, program: Program) -> Survey:
        """For a program rebuilt from this one: its own blockers, after those that were rewritten on the way."""
        rewritten = {each.node for each in program.journal}
        gone = [each for each in self.blockers if each.subject in rewritten]
        return attrs.evolve(self, blockers=list(dict.fromkeys([*gone, *find_blockers(program)])))


def diagnose(program: Program, pipeline: PassManager, before: Survey, remaining: Sequence[Blocker]) -> Diagnosis:
    target = known(program.target)
    return Diagnosis(
        fixed=list(_described(with_fixes(before.blockers, program, remaining), program, pipeline)),
        remaining=remaining,
        dimensions=dimensions(program),
        preconditions=[*program.preconditions, *_checked(program, target)],
        opsets=(program.source.opset_imports.get("", 0), target.opset),
        operators_before=before.operators,
        operators_after=_count_operators(program),
        memory=device_memory(program.analysis, program.graph, program.inputs.profiles())
        if program.inputs.symbols
        else None,
    )


def _described(fixed: Sequence[Blocker], program: Program, pipeline: PassManager) -> Iterator[Blocker]:
    steps = {each.name: each for each in pipeline.steps}
    steps = {rule: steps[name] for rule, name in program.passes.items() if name in steps} | steps
    cost = costs(program, {each.node: each.op for each in fixed}) if fixed else {}
    for each in fixed:
        rule = each.fixed_by or ""
        if rule in steps and rule not in _WITHOUT_A_RULE:
            yield attrs.evolve(each, step=steps[rule].name, fix=steps[rule].description, cost=cost[each.node])
        else:
            yield attrs.evolve(each, fix=_WITHOUT_A_RULE.get(rule, rule), cost=cost[each.node])


def _checked(program: Program, target: Target) -> Iterator[str]:
    """What the runtime enforces of values."""
    if not target.has_int64 and _has_wide_data(program):
        yield _FITS_32_BITS
    guards = (program.attached(Cuts) or Cuts()).guards
    of_types = (*int64_limits(program), F32.max)  # which have been mentioned
    yield from describe_ranges({name: each for name, each in guards.ranges.items() if each.max not in of_types})
    names: dict[str, list[str]] = defaultdict(list)
    for flag in guards.flags:
        names[flag.reason].append(f'"{flag.name}"')
    for reason, flags in names.items():
        yield f"the extra output {' or '.join(flags)} is set when {reason}; trtc's runtime then refuses the input"


def describe_ranges(ranges: Mapping[str, ValueRange]) -> Iterator[str]:
    """One line for each reason, which gives the narrowest range if there are many."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name in sorted(ranges, key=lambda name: ranges[name].max):
        by_reason[ranges[name].reason].append(name)
    for reason, (first, *others) in by_reason.items():
        more = f", and the manifest has ranges for {len(others)} more" if others else ""
        yield f'input "{first}" is {ranges[first]}{more}: {reason}, and trtc\'s runtime refuses it'


def _count_operators(program: Program) -> dict[str, int]:
    ops = (op_of(node) for node in walk(program.graph) if not is_anchor(node))
    return dict(Counter(op for op in ops if op != READ_BACK).most_common())


def _has_wide_data(program: Program) -> bool:
    """Whether an int64 value may not fit in 32 bits. Sizes always do."""
    return any(
        fact.dtype == I64 and fact.origin > Origin.SHAPE and not (fact.bounds and fits(fact.bounds, I32))
        for fact in map(program.fact, all_values(program.graph))
    )


class IllegalModel(TrtcError):
    """Some nodes stay illegal whatever the rules do. `blockers` has them all, and `diagnosis` the details."""

    def __init__(self, target: str, diagnosis: Diagnosis) -> None:
        self.target, self.diagnosis, self.blockers = target, diagnosis, tuple(diagnosis.remaining)
        super().__init__("\nerror: ".join(explain(target, group) for group in grouped(self.blockers)))

    def __reduce__(self) -> tuple[type[IllegalModel], tuple[str, Diagnosis]]:
        return IllegalModel, (self.target, self.diagnosis)
