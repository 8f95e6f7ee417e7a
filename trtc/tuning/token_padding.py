"""A count of tokens that tensor cores can take.

With 257 tokens the rows of an attention's scores are not aligned, and its MatMuls fall back to much slower kernels. So
the tokens are padded to a multiple of 8 before the first attention, and cut back where something reads across them.
The padding repeats the last token, which keeps it in range, and Softmax gives it no weight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtc.analysis.parallel_axes import follow, lanes
from trtc.ir.dtypes import F16
from trtc.ir.flow import look_through
from trtc.ir.nodes import SMOOTHING, attribute, is_anchor, operands, producer
from trtc.ir.traits import RESHAPES
from trtc.rewrite.builder import Decline
from trtc.rewrite.program import Edit, Program

_MULTIPLE, _FEWEST_TOKENS = 8, 32
_SIZED_BY_OPERAND = ("ConstantOfShape", "Expand", "Resize", "Slice", "Tile")


def pad_tokens(program: Program) -> None:
    starts: dict[ir.Value, set[int]] = defaultdict(set)
    for value, axis in (each for node in program.nodes("Softmax") for each in _token_sources(program, node)):
        starts[value].add(axis)
    if not starts:
        return
    padding = _Padding(program, starts)
    for node in list(program.graph):
        if not is_anchor(node):
            padding.visit(node)


def _token_sources(program: Program, softmax: ir.Node) -> Iterator[tuple[ir.Value, int]]:
    """For an attention in fp16 whose keys are not aligned: what its projections read, with the axis of the tokens."""
    shape, scores = program.fact(softmax.outputs[0]).shape or (), softmax.inputs[0]
    while node := producer(scores, "Add", "Cast", "Div", "Mul"):
        scores = next((each for each in operands(node) if program.fact(each).shape == shape), None)
    weighing = next((each for each in _consumers(softmax.outputs[0]) if each.op_type == "MatMul"), None)
    scoring = producer(scores, "MatMul")
    if not (scoring and weighing and _is_over_last_axis(program, softmax) and softmax.graph is program.graph):
        return
    if _is_unaligned(shape[-1]) and program.fact(weighing.outputs[0]).dtype == F16:
        (queries, keys), values = operands(scoring), operands(weighing)[1]
        of_queries = [(queries, 2)] if _is_unaligned(shape[-2]) else []
        for value, back in [(keys, 1), (values, 2), *of_queries]:
            if (rank := program.fact(value).rank or 0) >= 2:
                yield _before_projection(program, value, rank - back)


def _consumers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield from _consumers(node.outputs[0]) if node.op_type == "Cast" else [node]


def _is_unaligned(size: object) -> bool:
    return isinstance(size, int) and size >= _FEWEST_TOKENS and size % _MULTIPLE != 0


def _is_over_last_axis(program: Program, softmax: ir.Node) -> bool:
    return attribute(softmax, "axis") in (-1, (program.fact(softmax.outputs[0]).rank or 0) - 1)


def _before_projection(program: Program, value: ir.Value, axis: int) -> tuple[ir.Value, int]:
    while (node := value.producer()) and node.op_type not in _SIZED_BY_OPERAND:
        lane = next((each for each in lanes(program.analysis, node) if each.results[0] == axis), None)
        along = [(operands(node)[at], its) for at, its in lane.operands.items()] if lane else []
        if len(computed := [each for each in along if each[0].const_value is None]) != 1:
            break
        value, axis = computed[0]
        if node.op_type == "MatMul":
            value = _before_quantizing(value)
            break
    return value, axis


def _before_quantizing(value: ir.Value) -> ir.Value:
    """Nothing may come between an INT8 layer and the steps that quantize its input."""
    if not producer(value, "DequantizeLinear"):
        return value
    value = look_through(value, "DequantizeLinear", "QuantizeLinear")
    while (step := value.producer()) and SMOOTHING in step.metadata_props:
        value = operands(step)[0]
    return look_through(value, "Cast")


class _Padding:
    """Each visit puts a node on padded operands, and hands its consumers a Slice, which goes when they are visited."""

    def __init__(self, program: Program, starts: Mapping[ir.Value, set[int]]) -> None:
        self._program = program
        self._axes: dict[ir.Value | None, frozenset[int]] = {value: frozenset(axes) for value, axes in starts.items()}
        self._padded: dict[tuple[ir.Value | None, frozenset[int]], ir.Value] = {}
        self._weights: set[ir.Value] = set()  # results of Softmax, which are 0 in the padding of their last axis

    def visit(self, node: ir.Node) -> None:
        marks = {(at, axis) for at, value in enumerate(node.inputs) for axis in self._axes.get(value, ())}
        if not marks or node.op_type in _SIZED_BY_OPERAND:
            return
        wanted: dict[int, set[int]] = defaultdict(set)
        results: list[set[int]] = [set() for _ in node.outputs]
        last = (self._program.fact(operands(node)[0]).rank or 0) - 1
        is_masked = node.op_type == "Softmax" and (0, last) in marks and _is_over_last_axis(self._program, node)
        if is_masked:
            wanted[0].add(last)
            results[0].add(last)
        elif node.op_type == "MatMul" and node.inputs[0] in self._weights:
            wanted[0].add(last)
            wanted[1].add(max((self._program.fact(operands(node)[1]).rank or 0) - 2, 0))
        for at, axis in sorted(marks):
            if axis not in wanted[at]:
                if (lane := follow(self._program.analysis, node, {at: axis})) is None:
                    return
                for index, its in lane.operands.items():
                    wanted[index].add(its)
                for axes, its in zip(results, lane.results):
                    axes.add(its)
        with self._program.edit(node, "pad_tokens") as b:
            padded = self._copy(b, node, wanted, results[0], is_masked)
            cut = [self._cut(b, old, new, axes) for old, new, axes in zip(node.outputs, padded, results)]
            b.replace_node(node, cut)
            if is_masked or (node.op_type == "Cast" and node.inputs[0] in self._weights):
                self._weights.add(cut[0])

    def _copy(
        self, b: Edit, node: ir.Node, wanted: Mapping[int, set[int]], axes: set[int], is_masked: bool
    ) -> Sequence[ir.Value]:
        given = [value and self._pad(b, value, wanted.get(at, ())) for at, value in enumerate(node.inputs)]
        assert given[0] is not None
        if node.op_type in RESHAPES:
            shape = list(b.shape(result := node.outputs[0]))
            for axis in axes:
                shape[axis] = _rounded_up(_tokens(b, result, axis))
            return [b.reshape(given[0], shape)]
        if is_masked:
            given[0] = _masked(b, given[0], _tokens(b, node.outputs[0], -1))
        return b.copy(node, given)

    def _pad(self, b: Edit, value: ir.Value, axes: Collection[int]) -> ir.Value:
        if (known := self._padded.get(key := (value, frozenset(axes)))) is None or known.graph is None:
            known, has = value, self._axes.get(value, frozenset())
            if has and has < key[1]:
                known = self._pad(b, value, has)
            for axis in sorted(axes):
                if (size := _tokens(b, known, axis)) != (whole := _rounded_up(size)):
                    known = _gathered(b, known, np.minimum(np.arange(whole), size - 1), axis)
            self._padded[key] = known
        return known

    def _cut(self, b: Edit, old: ir.Value, padded: ir.Value, axes: set[int]) -> ir.Value:
        ends = [b.shape(old)[axis] for axis in sorted(axes)]
        cut = b.Slice(padded, [0] * len(axes), ends, sorted(axes)) if axes else padded
        self._axes[cut], self._padded[cut, frozenset(axes)] = frozenset(axes), padded
        return cut


def _tokens(b: Edit, value: ir.Value, axis: int) -> int:
    if not isinstance(size := b.shape(value)[axis], int):
        raise Decline("the number of tokens is dynamic")
    return size


def _rounded_up(size: int) -> int:
    return -(-size // _MULTIPLE) * _MULTIPLE


def _gathered(b: Edit, value: ir.Value, positions: np.ndarray, axis: int) -> ir.Value:
    """Myelin fuses a Gather, and not a Pad."""
    if value.const_value is not None:
        return b.constant(b.array(value).take(positions, axis))
    return b.Gather(value, positions, axis=axis)


def _masked(b: Edit, scores: ir.Value, keys: int) -> ir.Value:
    """A mask that is there already takes the padding's too, as fused attention has room for one Add."""
    mask = np.where(np.arange(_rounded_up(keys)) < keys, 0, -np.inf).astype(b.fact(scores).dtype.numpy())
    if (add := producer(scores, "Add")) and b.shape(add.inputs[0]) == b.shape(scores):
        return b.Add(add.inputs[0], b.Add(add.inputs[1], mask))
    return b.Add(scores, mask)
