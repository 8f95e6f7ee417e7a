"""What the rules for some operators require of their operands. This reads the graph before those rules have fired."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from trtc.analysis.intervals import Intervals
from trtc.ir.dtypes import F32, FLOATS, I32, INTEGERS, U64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.exact_float import LARGEST_QUOTIENT
from trtc.lowering.exact_int import EXACT_BITS
from trtc.preconditions.requirement import Requirement
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.support.registry import ByOperator

_Finder: TypeAlias = Callable[[Program, Intervals, ir.Node], Requirement | None]
_FINDERS: ByOperator[_Finder] = ByOperator()

_EXACT = 2**EXACT_BITS


def operand_requirements(program: Program, intervals: Intervals) -> Iterator[Requirement]:
    for node in program.nodes(*_FINDERS):
        is_rewritten = not node.domain and not program.is_legal(node)
        if is_rewritten and (requirement := _FINDERS[node.op_type](program, intervals, node)):
            yield requirement


def has_operand_requirements(program: Program) -> bool:
    return any(operand_requirements(program, Intervals(program.analysis, lambda _: {})))


def is_finite(b: Builder, x: ir.Value) -> ir.Value:
    return b.LessOrEqual(b.Abs(x), float(F32.max))


@_FINDERS.register("Mod")
def _quotient_is_short(program: Program, intervals: Intervals, node: ir.Node) -> Requirement | None:
    x, y = operands(node)
    if program.fact(x).dtype not in FLOATS:
        return None

    def violations(b: Builder) -> ir.Value:
        size, step = (b.Abs(b.cast(each, F32)) for each in (x, y))
        is_long = b.Greater(b.Mul(size, 1 / LARGEST_QUOTIENT), step)
        return b.And(is_long, b.And(is_finite(b, size), b.Greater(step, 0)))

    lo, hi = intervals[y]
    most = max(lo, -hi, 0) * LARGEST_QUOTIENT
    problem = "the quotient of Mod {} is too large for its remainder to be exact"
    help = "take whole multiples of the divisor off the input"
    return Requirement(node, problem, help, violations, x, (-most, most), allows_infinity=True)


@_FINDERS.register("ReduceL2 ReduceLogSum ReduceLogSumExp Resize Shrink")
def _integers_fit_floats(program: Program, _: Intervals, node: ir.Node) -> Requirement | None:
    x = operands(node)[0]
    if program.fact(x).dtype not in INTEGERS or (node.op_type == "Resize" and attribute(node, "mode") == "nearest"):
        return None
    # The norm is larger than any element, and is a float too before it is an integer.
    value = node.outputs[0] if node.op_type == "ReduceL2" else x

    def violations(b: Builder) -> ir.Value:
        size = b.Cast(x, to=F32)
        return b.GreaterOrEqual(b.Abs(b.copy(node, [size, *node.inputs[1:]])[0] if value is not x else size), _EXACT)

    problem = f"{node.op_type} {{}} computes in float32, which rounds integers of more than {EXACT_BITS} bits"
    return Requirement(node, problem, "scale the integers down", violations, value, (1 - _EXACT, _EXACT - 1))


@_FINDERS.register("BitCast Unique")
def _holds_no_nan(program: Program, _: Intervals, node: ir.Node) -> Requirement | None:
    x = operands(node)[0]
    if (fact := program.fact(x)).dtype not in FLOATS or fact.bounds or attribute(node, "to") in FLOATS:
        return None
    problem = f"{node.op_type} {{}} is given a NaN, which its replacement cannot tell from another"
    return Requirement(node, problem, "replace NaN by a number", lambda b: b.IsNaN(b.cast(x, F32)))


@_FINDERS.register("ArgMax ArgMin ReduceMax ReduceMin TopK")
def _ranks_small_unsigned(program: Program, _: Intervals, node: ir.Node) -> Requirement | None:
    x, target = operands(node)[0], program.target
    if program.fact(x).dtype != U64 or target is None or target.has_int64:
        return None
    problem = f"{node.op_type} {{}} ranks a uint64 of more than 31 bits, and on {target.name} integers have 32"
    help = "choose a target whose TensorRT is 10 or later"
    return Requirement(node, problem, help, lambda b: b.Less(b.Cast(x, to=I32), 0), x, (0, 2**31 - 1))
