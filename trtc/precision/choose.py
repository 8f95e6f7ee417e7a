"""Which nodes of one stage may compute in fp16."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import onnx_ir as ir

from trtc.analysis.axes import RESHAPES
from trtc.ir.dtypes import F32, FLOATS
from trtc.ir.nodes import FULL_PRECISION, captures, constant_of, op_of, operand, operands, producer, subgraphs
from trtc.ir.schema import REDUCTIONS
from trtc.rewrite.program import Program
from trtc.targets.limits import SHAPE_OPERANDS

# The peak of a narrowed tensor: four times below fp16's largest number, and above where it starts to lose digits.
LARGEST, SMALLEST = 2.0**14, 2.0**-12

# What fp16 makes faster.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# What follows a narrowed operand into fp16, to save the casts. LayerNormalization keeps its statistics in fp32.
_FOLLOWERS = frozenset(
    """Abs Add AveragePool Clip Concat DepthToSpace Div Elu Erf Expand Gather Gelu HardSigmoid HardSwish
    LayerNormalization LeakyRelu Max MaxPool Min Mul Neg PRelu Relu Resize Shape Sigmoid Slice Softmax SpaceToDepth
    Split Sub Sum Tanh Tile Transpose Where""".split()  # noqa: SIM905
) | set(RESHAPES)

_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
# The operand that is a position, a count or a phase: a small relative error in it is a large one in the result.
_POSITIONS = {"Floor": 0, "Ceil": 0, "Round": 0, "Mod": 0, "Sin": 0, "Cos": 0, "Tan": 0, "GridSample": 1, "RoiAlign": 1}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "TopK")
_SQUASHING = ("Softmax", "Sigmoid", "Tanh", "Exp")


def data_operands(program: Program, node: ir.Node) -> list[ir.Value]:
    """The operands that are cast when the node is narrowed."""
    given = operands(node)[:1] if node.op_type == "Resize" else operands(node)
    return [value for value in given if program.fact(value).dtype == F32]


def feeding_sizes(program: Program, outputs: Collection[str]) -> set[ir.Value]:
    """Every value on which a size, a branch or one of these outputs depends."""
    roots: list[ir.Value | None] = [value for value in program.graph.outputs if value.name in outputs]
    for node in program.graph:
        roots += [operand(node, index) for index in SHAPE_OPERANDS.get(node.op_type, ())]
        is_sized_inside = subgraphs(node) and any(program.fact(each).shape_depends_on_data for each in node.outputs)
        if node.op_type in _SIZED_BY_DATA or is_sized_inside:
            roots += [*node.inputs, *captures(node)]
        elif node.op_type in ("If", "Loop"):
            roots += node.inputs[:2]
    return _upstream(roots, lambda node: node.op_type not in ("Shape", "Size"))


def candidates(program: Program, for_sizes: Collection[ir.Value]) -> list[ir.Node]:
    """The nodes that are safe in fp16 if their values fit it. Those in branches and loops never are."""
    exact = {*for_sizes, *_index_arithmetic(program), *_statistics(program), *_carrying_huge_constants(program)}
    return [
        node
        for node in program.graph
        if op_of(node) in PRODUCTS | _FOLLOWERS
        and FULL_PRECISION not in node.metadata_props
        and not any(value in exact and program.fact(value).dtype == F32 for value in node.outputs)
        and not any(producer(value, "DequantizeLinear") for value in node.inputs)  # TensorRT makes these int8
        and (node.op_type != "Softmax" or all(each.op_type == "MatMul" for each in node.outputs[0].consumers()))
    ]


def narrowable(program: Program, nodes: Iterable[ir.Node], peaks: Mapping[ir.Value, float]) -> Iterator[ir.Node]:
    """Those of `nodes` that gain from fp16, and whose values fit it. `peaks` has each computed one's magnitude."""
    narrow: set[ir.Value] = set()
    for node in nodes:
        given = data_operands(program, node)
        if given and (node.op_type in PRODUCTS or not narrow.isdisjoint(given)):
            seen = [peaks.get(value, 0.0) for value in (*given, *node.outputs)]
            weights = [_peak(value) for value in given]
            # A bias that is next to nothing loses nothing that matters.
            if max(weights) <= LARGEST and all(
                map(_fits, [*seen, *weights[: 2 if node.op_type in PRODUCTS else None]])
            ):
                narrow.update(node.outputs)
                yield node


def _fits(peak: float) -> bool:
    return peak == 0 or SMALLEST <= peak <= LARGEST


def _peak(value: ir.Value) -> float:
    """Of a constant; 0 for any other value."""
    array = constant_of(value)
    peak = 0.0 if array is None else max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return math.inf if math.isnan(peak) else peak


def _upstream(roots: Iterable[ir.Value | None], passes: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """The roots, and what they are computed from by nodes that `passes` accepts."""
    found: set[ir.Value] = set()
    pending = list(roots)
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            if (node := value.producer()) and passes(node):
                pending += [*node.inputs, *(captures(node) if subgraphs(node) else ())]
    return found


def _back_to(roots: Iterable[ir.Value | None], stops: Collection[str]) -> set[ir.Value]:
    """The arithmetic between the roots and the nearest products, with those products unless they are of `stops`."""
    chain = _upstream(roots, lambda node: node.op_type not in (*PRODUCTS, "Shape", "Size"))
    return {value for value in chain if not producer(value, *stops)}


def _index_arithmetic(program: Program) -> set[ir.Value]:
    """A matrix product can be part of it, as when it makes a sampling grid or rotary angles."""
    positions: list[ir.Value | None] = []
    compared: list[ir.Value | None] = []
    for node in program.graph:
        if node.op_type in _POSITIONS or (node.op_type == "Cast" and program.fact(node.outputs[0]).dtype not in FLOATS):
            positions.append(node.inputs[_POSITIONS.get(node.op_type, 0)])
        elif node.op_type in _COMPARISONS:
            compared += node.inputs
    return _back_to(positions, ("Conv", "ConvTranspose")) | _back_to(compared, PRODUCTS)


def _statistics(program: Program) -> set[ir.Value]:
    """What leads up to a reduction, what is made of reductions alone, and the step that applies that."""
    reduced = [node.inputs[0] for node in program.graph if node.op_type in REDUCTIONS]
    statistics: set[ir.Value] = set()
    applied: set[ir.Value] = set()
    for node in program.graph:
        derived = [value in statistics for value in data_operands(program, node) if value.const_value is None]
        if node.op_type in REDUCTIONS or (any(derived) and node.op_type not in PRODUCTS):
            (statistics if node.op_type in REDUCTIONS or all(derived) else applied).update(node.outputs)
    return statistics | applied | _back_to(reduced, PRODUCTS)


def _carrying_huge_constants(program: Program) -> set[ir.Value]:
    """An attention mask holds -3.4e38 only where there is padding, which the inputs tried may lack."""
    carriers: set[ir.Value] = set()
    squashed: set[ir.Value] = set()
    for node in program.graph:
        if node.op_type not in (*PRODUCTS, "Clip") and any(
            _peak(each) > LARGEST for each in data_operands(program, node)
        ):
            carriers.update(node.outputs)
        elif not carriers.isdisjoint(data_operands(program, node)):
            (squashed if node.op_type in _SQUASHING else carriers).update(node.outputs)
    return carriers | squashed
