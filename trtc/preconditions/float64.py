"""What must hold for float64 to run in float32: its range must be enough, and so must its digits."""

from __future__ import annotations

import functools

import onnx_ir as ir

from trtc.analysis.intervals import Intervals
from trtc.ir.dtypes import F32, F64
from trtc.ir.nodes import operands, walk
from trtc.ir.traits import ELEMENTWISE
from trtc.lowering.angles import reduced_angle
from trtc.preconditions.float64_error import HELP, IGNORES_DIGITS, UNDERFLOWS, Shadow, is_float64_data
from trtc.preconditions.operands import is_finite
from trtc.preconditions.requirement import Requirement
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.runtime.manifest import ValueRange
from trtc.stages.cuts import Guards

_LARGEST = float(F32.max)
_SMALLEST_INPUT = 2.0**-100  # which leaves room for a constant factor
_OVERFLOWS = UNDERFLOWS | {
    "Add", "Conv", "Cosh", "CumSum", "Einsum", "Expm1", "Gemm", "Reciprocal", "ReduceSum", "Sinh", "Sub", "Sum",
}  # fmt: skip


def has_float64_data(program: Program) -> bool:
    return bool(_nodes(program))


def float64_requirements(program: Program, guards: Guards, intervals: Intervals) -> list[Requirement]:
    """Builds the shadows. Those of their nodes that no requirement reads are for the caller to remove.

    Only the host knows whether an input was rounded. So there is one shadow for when it was, and one for when not.
    """
    nodes = _nodes(program)
    inputs = [value for value in program.graph.inputs if is_float64_data(program, value)]
    for value in inputs:
        if any(node.op_type != "Cast" and node.op_type not in IGNORES_DIGITS for node in value.consumers()):
            reason = "it runs in float32, whose range is narrower"
            guards.restrict(value.name or "", ValueRange(-_LARGEST, _LARGEST, reason, HELP, True, _SMALLEST_INPUT))
    b = Builder(program, program.graph)
    angles = {node: parts for node in nodes if (parts := reduced_angle(b, node))}
    overflowing = (node for node in nodes if node.op_type in _OVERFLOWS and node not in angles)
    found = [_finite(program, node) for node in overflowing if is_float64_data(program, node.outputs[0])]
    for rounded in ([], inputs) if inputs else ([],):
        found += Shadow(program, intervals, angles, rounded).requirements(nodes)
    return found


def _nodes(program: Program) -> list[ir.Node]:
    """Those that read or compute float64 data."""
    is_data = functools.partial(is_float64_data, program)
    return [node for node in walk(program.graph) if any(map(is_data, (*operands(node), *node.outputs)))]


def _finite(program: Program, node: ir.Node) -> Requirement:
    result, given = node.outputs[0], [each for each in operands(node) if program.fact(each).dtype == F64]

    def violations(b: Builder) -> ir.Value:
        def usual(value: ir.Value) -> ir.Value:
            finite, is_divisor = is_finite(b, narrow := b.Cast(value, to=F32)), value is given[-1]
            if (node.op_type in ("Div", "Reciprocal") and is_divisor) or (node.op_type == "Pow" and value is given[0]):
                return b.And(finite, b.Greater(b.Abs(narrow), 0))
            return finite

        is_usual = [usual(each) if node.op_type in ELEMENTWISE else _all(b, usual(each)) for each in given]
        return functools.reduce(b.And, is_usual, b.Not(is_finite(b, b.Cast(result, to=F32))))

    problem = "the float64 result of {} overflows the float32 that it runs in"
    return Requirement(node, problem, HELP, violations, result, (-_LARGEST, _LARGEST), allows_infinity=True)


def _all(b: Builder, conditions: ir.Value) -> ir.Value:
    return b.Less(b.ReduceSum(b.Cast(b.Not(conditions), to=F32), keepdims=0), 0.5)
