"""Which nodes of one stage may compute in fp16 as far as the graph tells, and why the others may not."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable

import onnx_ir as ir

from trtc.accuracy.selections import RANKING, rounds_to_integer
from trtc.analysis.work import Work
from trtc.ir.dtypes import F32
from trtc.ir.flow import contains, reads, reads_elements, upstream
from trtc.ir.nodes import FULL_PRECISION, attribute, op_of, operand, operands, producer
from trtc.ir.traits import GEMMS, INEQUALITIES, LAYOUT, REDUCTIONS
from trtc.precision.ranges import LARGEST, constant_peak
from trtc.rewrite.program import Program
from trtc.targets.limits import SHAPE_OPERANDS


class Reason(enum.Enum):
    """Why a node stays float32."""

    FORCED = "--fp32-nodes names it"
    SIZE = "a size is computed from it"
    INDEX = "an index, a coordinate or an angle is computed from it"
    EXACT = "a rule needs it exact"
    OPERATOR = "trtc keeps this operator in float32"
    NESTED = "it is inside a branch or a loop"
    PLUGIN = "it follows a plugin, so its values cannot be measured"
    QUANTIZED = "TensorRT runs it in INT8"
    STATISTIC = "it is a normalization's statistic, or a long sum"
    HUGE_CONSTANT = "it carries a constant beyond fp16's range"
    TOO_LARGE = "its values come near fp16's largest, or would at the profile's maximum"
    TOO_SMALL = "its values are so small that fp16 would lose their digits"
    SENSITIVE = "its rounding costs the most accuracy, as measured"
    NO_GAIN = "no Conv or MatMul in fp16 would gain from it"


# Under these a Conv or MatMul needs fp16's range, or a float32 sum, and not every digit of its operands.
ALLOWS_TF32 = frozenset({Reason.SENSITIVE, Reason.TOO_LARGE, Reason.TOO_SMALL, Reason.HUGE_CONSTANT})

# TensorRT fuses these into the Conv or MatMul before them, or they only move data.
_EPILOGUES = LAYOUT - {"Identity"} | {
    "Add", "AveragePool", "Clip", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool", "HardSwish", "LeakyRelu",
    "MaxPool", "Pad", "PRelu", "Relu", "Resize", "SpaceToDepth", "Tile",
}  # fmt: skip
# These are worth narrowing only on the way to another. LayerNormalization keeps its statistics in float32.
_BETWEEN = frozenset(
    """Abs BatchNormalization Div Elu Erf Exp Gelu HardSigmoid LayerNormalization Max Min Mish Mul Neg Pow ReduceMax
    ReduceMean ReduceMin Selu Sigmoid Softmax Softplus Sub Sum Tanh Where""".split()  # noqa: SIM905
)
NARROWABLE = GEMMS | _EPILOGUES | _BETWEEN

_POOLING = ("ReduceMax", "ReduceMean", "ReduceMin")
_SELECTING = RANKING | INEQUALITIES | {"NonZero"}
# The operand that is a position, a count or a phase: a small relative error in it is a large one in the result.
_POSITIONS = {"Mod": 0, "Sin": 0, "Cos": 0, "Tan": 0, "GridSample": 1, "RoiAlign": 1}
_SQUASHING = ("Softmax", "Sigmoid", "Tanh", "Exp", "Sin", "Cos")
_SHORT_SUM, _CORNERS = 15, 4  # terms: too few for tensor cores, and those of a MatMul that converts boxes


def data_operands(program: Program, node: ir.Node, dtype: ir.DataType = F32) -> list[ir.Value]:
    """The operands that change their type with the node's precision."""
    given = operands(node)[:1] if node.op_type == "Resize" else operands(node)
    return [value for value in given if program.fact(value).dtype == dtype]


def feeding_sizes(program: Program, outputs: Collection[str]) -> set[ir.Value]:
    """Every value on which a size or one of these outputs depends, back to a selection.

    A detector may keep one box more at a near tie. A voice whose rounded durations change is out of step from there on.
    """
    roots: list[ir.Value | None] = [value for value in program.graph.outputs if value.name in outputs]
    for node in program.graph:
        roots += [operand(node, index) for index in SHAPE_OPERANDS.get(node.op_type, ())]
    return upstream(roots, _passes_on)


def reasons(program: Program, work: Work, for_sizes: Collection[ir.Value]) -> dict[ir.Node, Reason | None]:
    """For each node of the main graph that computes with float32: None if it is safe in fp16, should its values fit."""
    by_result = {
        Reason.SIZE: for_sizes,
        Reason.INDEX: _index_arithmetic(program, work),
        Reason.STATISTIC: _statistics(program),
        Reason.HUGE_CONSTANT: carrying_huge_constants(program),
    }
    # Scores do not count: near 1, fp16 makes ties of what a Sigmoid gives.
    with_gemms = (node for node in program.graph if contains(node, _is_gemm))
    before_gemms = upstream((value for node in with_gemms for value in reads(node)), _passes_on)

    def reason(node: ir.Node) -> Reason | None:
        if FULL_PRECISION in node.metadata_props:
            return Reason.EXACT
        if any(producer(value, "DequantizeLinear") for value in node.inputs):
            return Reason.QUANTIZED
        if found := next((each for each, values in by_result.items() if node.outputs[0] in values), None):
            return found
        if not is_narrowable(node):
            return Reason.OPERATOR
        return Reason.NO_GAIN if node.op_type in _BETWEEN and node.outputs[0] not in before_gemms else None

    return {
        node: reason(node)
        for node in program.nodes()
        if node.graph is program.graph and program.fact(node.outputs[0]).dtype == F32 and data_operands(program, node)
    }


def is_narrowable(node: ir.Node) -> bool:
    """NVIDIA's parser gives a Gemm's alpha and beta as float32, which a strongly typed network refuses."""
    is_scaled = node.op_type == "Gemm" and (attribute(node, "alpha"), attribute(node, "beta")) != (1, 1)
    return op_of(node) in NARROWABLE and not is_scaled and not attribute(node, "training_mode")


def _is_gemm(node: ir.Node) -> bool:
    return node.op_type in GEMMS


def _selects(node: ir.Node) -> bool:
    return contains(node, lambda each: each.op_type in _SELECTING)


def _passes_on(node: ir.Node) -> bool:
    return reads_elements(node) and not _selects(node)


def _index_arithmetic(program: Program, work: Work) -> set[ir.Value]:
    """Back to the nearest Conv or MatMul. One of short sums is part of it, as when it makes a grid or rotary angles."""

    def leading_to(roots: Iterable[ir.Value | None], most_terms: int) -> set[ir.Value]:
        def is_arithmetic(node: ir.Node) -> bool:
            return not _is_gemm(node) or (not node.op_type.startswith("Conv") and work.depth(node) <= most_terms)

        chain = upstream(roots, lambda node: _passes_on(node) and is_arithmetic(node))
        return {value for value in chain if (node := value.producer()) and is_arithmetic(node)}

    positions = (
        node.inputs[_POSITIONS.get(node.op_type, 0)]
        for node in program.graph
        if node.op_type in _POSITIONS or rounds_to_integer(program, node)
    )
    # Exporters add a multiple of the class to each box. Where a release lacks NMS, a Loop compares the boxes.
    suppressing = (node for node in program.graph if node.op_type in ("NonMaxSuppression", "Loop") and _selects(node))
    boxes = (value for node in suppressing if not contains(node, _is_gemm) for value in reads(node))
    return leading_to(positions, _SHORT_SUM) | leading_to(boxes, _CORNERS)


def _statistics(program: Program) -> set[ir.Value]:
    """Sums, variances with the steps that lead to them, what is made of those alone, and the step that applies it."""
    leading: set[ir.Value] = set()
    statistics: set[ir.Value] = set()
    applied: set[ir.Value] = set()
    for node in program.graph:
        derived = [value in statistics for value in data_operands(program, node) if value.const_value is None]
        squares = _squares(operands(node)[0]) if node.op_type in REDUCTIONS else []
        if squares or (node.op_type in REDUCTIONS and node.op_type not in _POOLING):
            leading.update(squares)
            statistics.update(node.outputs)
        elif any(derived) and node.op_type not in GEMMS:
            (statistics if all(derived) else applied).update(node.outputs)
    return leading | statistics | applied


def _squares(value: ir.Value) -> list[ir.Value]:
    """If the value is a square: it, and the difference from a mean that was squared, and that mean."""
    node = producer(value, "Pow", "Mul")
    if node is None or (node.op_type == "Mul" and node.inputs[0] is not node.inputs[1]):
        return []
    gap = producer(node.inputs[0], "Sub")
    return [value, gap.outputs[0], operands(gap)[1]] if gap and producer(gap.inputs[1], "ReduceMean") else [value]


def carrying_huge_constants(program: Program) -> set[ir.Value]:
    """An attention mask holds -3.4e38 only where there is padding, which the inputs tried may lack."""
    huge: set[ir.Value] = set()
    squashed: set[ir.Value] = set()
    for node in (node for node in program.graph if program.fact(node.outputs[0]).dtype == F32):
        given = data_operands(program, node)
        if node.op_type not in (*GEMMS, "Clip") and any(constant_peak(each) > LARGEST for each in given):
            huge.update(node.outputs)
        elif not huge.isdisjoint(given):
            (squashed if node.op_type in _SQUASHING or _clips(node) else huge).update(node.outputs)
    return huge | squashed


def _clips(node: ir.Node) -> bool:
    return node.op_type in ("Clip", "Max") and all(value.const_value is not None for value in operands(node)[1:])
