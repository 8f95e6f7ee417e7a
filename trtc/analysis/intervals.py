"""Interval analysis of integers and floats, within given ranges of the inputs and of the dynamic dimensions.

A fact's bounds hold for any input and any size. These are tighter, and hold only while the runtime enforces the ranges.
An interval says nothing of NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Ranges
from trtc.analysis.facts import Bounds, Fact
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import BF16, F16, F64, FLOATS, I64, LIMITS, fits
from trtc.ir.nodes import KEEPS_WIDTH, attribute, constant_of, op_of, operand, producer, subgraphs
from trtc.ir.traits import MOVES, PICKS, ROUNDINGS, SCATTERS, WRAPS
from trtc.support.registry import ByOperator

ANY: Bounds = (-math.inf, math.inf)

_LONGEST_AXIS = 10**9  # as the facts assume
_ROUNDING = {F16: 2.0**-9, BF16: 2.0**-6}  # relative, of one operator
_FLOAT32_ROUNDING = 2.0**-21
_SUM_ROUNDING = 1.01  # however the terms are ordered


@attrs.define
class Intervals:
    """Each is computed when it is first asked for, so a query costs only the arithmetic that leads to its value."""

    analysis: Analysis
    sizes: Callable[[Dim], Ranges]  # the ranges of the symbols in a size, as far as they have any
    inputs: Mapping[ir.Value, Bounds] = attrs.field(factory=dict)
    int64: Bounds = LIMITS[I64]  # of an int64 that is read whole, and not only added to or multiplied
    _known: dict[ir.Value, Bounds] = attrs.field(init=False, factory=dict)

    def __getitem__(self, wanted: ir.Value) -> Bounds:
        pending = [wanted]
        while pending:
            value = pending[-1]
            if missing := [each for each in self.sources(value) if each not in self._known]:
                pending += missing
            elif pending.pop() not in self._known:
                self._known[value] = self._compute(value)
        return self._known[wanted]

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """The values that its interval is computed from."""
        node = value.producer()
        if node is None or not self._has_rule(node):
            return []
        if node.op_type == "If":
            return [graph.outputs[value.index() or 0] for graph in subgraphs(node)]
        return data_operands(node)

    def of_size(self, size: Dim) -> Bounds:
        usual = {each: (each.lo, min(each.hi, _LONGEST_AXIS)) for each in dims.symbols(size) if each.is_size}
        return dims.interval(size, {**usual, **self.sizes(size)})

    def fact(self, value: ir.Value | None) -> Fact:
        return Fact() if value is None else self.analysis.fact(value)

    def _has_rule(self, node: ir.Node) -> bool:
        if node.op_type in _PRODUCTS:  # through a network's float layers, intervals grow too fast to prove anything
            return self.fact(node.outputs[0]).dtype in (F64, *LIMITS) and not node.domain
        return op_of(node) in _RULES

    def _compute(self, value: ir.Value) -> Bounds:
        fact, node = self.fact(value), value.producer()
        found = self.inputs.get(value, ANY)
        if (array := constant_of(value) if fact.dtype in FLOATS and not fact.bounds else None) is not None:
            found = float(array.min(initial=0)), float(array.max(initial=0))
        elif node is not None and self._has_rule(node):
            given = [self._read(node, each) for each in self.sources(value)]
            found = _RULES[op_of(node)](_Step(self, node, value), *given)
            if fact.dtype in FLOATS and node.op_type not in MOVES | PICKS | _EXACT:
                found = _scaled(found, 1 + _ROUNDING.get(fact.dtype, _FLOAT32_ROUNDING))
            if KEEPS_WIDTH in node.metadata_props and fact.dtype == I64:
                found = _common(found, self.int64)
        elif fact.dtype == I64 and value.const_value is None:
            found = _common(found, self.int64)
        if fact.dtype in LIMITS and not fits(found, fact.dtype):
            found = LIMITS[fact.dtype]
        elif math.isnan(found[0]) or math.isnan(found[1]):
            found = ANY
        if fact.content and value.const_value is None:
            found = _common(found, _joined(*map(self.of_size, fact.content)))
        return _common(found, fact.bounds or ANY)

    def _read(self, node: ir.Node, value: ir.Value) -> Bounds:
        is_whole = self.fact(value).dtype == I64 and node.op_type not in MOVES | WRAPS | {"Cast"}
        return _common(self._known[value], self.int64) if is_whole else self._known[value]


def data_operands(node: ir.Node) -> list[ir.Value]:
    """The operands whose elements the result is made of, as against indices, axes, sizes and conditions."""
    if (positions := _DATA_POSITIONS.get(node.op_type)) is None:
        has_one = node.op_type in MOVES - {"Concat"} or node.op_type.startswith("Reduce")
        positions = (0,) if has_one else range(len(node.inputs))
    return [value for index in positions if (value := operand(node, index))]


def is_within(bounds: Bounds, limits: Bounds) -> bool:
    return limits[0] <= bounds[0] and bounds[1] <= limits[1]


_DATA_POSITIONS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("CumSum", "MaxPool", "Resize", "TopK"), (0,)),
    **dict.fromkeys(("Pad", *SCATTERS), (0, 2)),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"), ()),
    **dict.fromkeys(("Cos", "HardSigmoid", "Erf", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"), ()),
    "OneHot": (2,),
    "Where": (1, 2),
}
_PRODUCTS = ("Gemm", "MatMul")
_EXACT = ROUNDINGS | {"Abs", "Neg"}


@attrs.frozen
class _Step:
    """One result of one node."""

    intervals: Intervals
    node: ir.Node
    result: ir.Value

    @property
    def is_integer(self) -> bool:
        return self.intervals.fact(self.result).dtype in LIMITS

    def longest(self, axes: Sequence[int] | None, position: int = 0) -> float:
        """The most elements that an operand has along these axes together. None stands for all."""
        if (shape := self.intervals.fact(self.node.inputs[position]).shape) is None:
            return dims.MAX_SIZE
        chosen = shape if axes is None else [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
        return min(self.intervals.of_size(dims.product(chosen))[1], dims.MAX_SIZE)

    def terms(self) -> float:
        """Of a reduction or a running sum."""
        return self.longest(self.intervals.fact(operand(self.node, 1)).ints or None)

    def summed(self, term: Bounds, count: float) -> Bounds:
        return _times(term, (0, count if self.is_integer else count * _SUM_ROUNDING))


_Rule: TypeAlias = Callable[..., Bounds]
_RULES: ByOperator[_Rule] = ByOperator()
_rule = _RULES.register


def _common(one: Bounds, other: Bounds) -> Bounds:
    """The intersection. Disjoint intervals occur only in a run that is refused, so then either will do."""
    lo, hi = max(one[0], other[0]), min(one[1], other[1])
    return (lo, hi) if lo <= hi else one


def _joined(*all: Bounds) -> Bounds:
    return min(lo for lo, _ in all), max(hi for _, hi in all)


def _largest(x: Bounds) -> float:
    return max(-x[0], x[1])


def _times(x: Bounds, y: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


def _scaled(x: Bounds, factor: float) -> Bounds:
    return _times(x, (1 / factor, factor))


def _absolute(x: Bounds) -> Bounds:
    return max(x[0], -x[1], 0), _largest(x)


def _inverse(x: Bounds) -> Bounds:
    return (1 / x[1], 1 / x[0]) if x[0] > 0 or x[1] < 0 else ANY


def _raised(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        return math.inf


def _rising(function: Callable[[float], float]) -> _Rule:
    return lambda _, x: (function(x[0]), function(x[1]))


def _whole(function: Callable[[float], float]) -> _Rule:
    return _rising(lambda end: function(end) if math.isfinite(end) else end)


_rule(*(MOVES - {"CenterCropPad", "Pad", "Trilu"}), "If", "OneHot")(lambda _, *given: _joined(*given))
_rule("CenterCropPad Pad Trilu")(lambda _, *given: _joined((0, 0), *given))
_rule("Cos Erf Sign Sin Softsign Tanh")(lambda _: (-1, 1))
_rule("HardSigmoid Sigmoid Softmax")(lambda _: (0, 1))
_rule("Add Sum")(lambda _, *given: (sum(lo for lo, _ in given), sum(hi for _, hi in given)))
_rule("Neg")(lambda _, x: (-x[1], -x[0]))
_rule("Abs")(lambda _, x: _absolute(x))
_rule("Reciprocal")(lambda _, x: _inverse(x))
_rule("Max")(lambda _, *given: (max(lo for lo, _ in given), max(hi for _, hi in given)))
_rule("Min")(lambda _, *given: (min(lo for lo, _ in given), min(hi for _, hi in given)))
_rule("Relu")(_rising(lambda end: max(end, 0)))
_rule("Sqrt")(_rising(lambda end: math.sqrt(max(end, 0))))
_rule("Exp")(_rising(lambda end: _raised(math.e, end)))
_rule("Log")(_rising(lambda end: math.log(end) if end > 0 else -math.inf))
_rule("Floor")(_whole(math.floor))
_rule("Ceil")(_whole(math.ceil))
_rule("Round")(_whole(round))
_rule("ReduceMean")(lambda step, x: step.summed(x, 1))
_rule("CumSum ReduceSum")(lambda step, x: step.summed(x, step.terms()))
_rule("ReduceL1 ReduceL2")(lambda step, x: step.summed(_absolute(x), step.terms()))
_rule("ReduceSumSquare")(lambda step, x: step.summed(_times(_absolute(x), _absolute(x)), step.terms()))
_rule("ArgMax ArgMin")(lambda step: (0, step.longest([attribute(step.node, "axis")])))
_rule("NonMaxSuppression")(lambda step: (0, max(step.longest([axis], 1) for axis in range(3))))
_rule("NonZero")(lambda step: (0, step.longest(None)))
_rule("Range")(lambda _, start, limit, stride: _joined(start, limit))


@_rule("ReduceMax ReduceMin")
def _extreme(step: _Step, x: Bounds) -> Bounds:
    """The min or max of an empty tensor is the limit of its type, which differs between int64 and int32."""
    source, result = step.intervals.fact(step.node.inputs[0]), step.intervals.fact(step.result)
    may_be_empty = source.size is None or step.intervals.of_size(source.size)[0] < 1
    return ANY if may_be_empty and result.dtype == I64 else x


@_rule("MaxPool TopK")
def _picked(step: _Step, x: Bounds) -> Bounds:
    if step.result.index() == 0:
        return x
    return 0, step.longest([attribute(step.node, "axis")] if step.node.op_type == "TopK" else None)


@_rule("Sub")
def _difference(step: _Step, x: Bounds, y: Bounds) -> Bounds:
    if step.is_integer and (divisor := _remainder_by(step.node)):
        most = max(_largest(step.intervals[divisor]) - 1, 0)
        return _common(_joined((0, 0), x), (-most, most))
    return x[0] - y[1], x[1] - y[0]


def _remainder_by(subtraction: ir.Node) -> ir.Value | None:
    """The `n` of `x - x / n * n`."""
    product = producer(subtraction.inputs[1], "Mul")
    if product is None:
        return None
    for quotient, divisor in (product.inputs, product.inputs[::-1]):
        division = producer(quotient, "Div")
        if division and tuple(division.inputs) == (subtraction.inputs[0], divisor):
            return divisor
    return None


@_rule("Mod")
def _modulo(step: _Step, x: Bounds, y: Bounds) -> Bounds:
    return _joined((0, 0), x if attribute(step.node, "fmod") else y)


@_rule("Mul")
def _product(step: _Step, x: Bounds, y: Bounds) -> Bounds:
    is_square = step.node.inputs[0] is step.node.inputs[1]
    return _times(_absolute(x), _absolute(x)) if is_square else _times(x, y)


@_rule("Div")
def _quotient(step: _Step, x: Bounds, y: Bounds) -> Bounds:
    if not step.is_integer:
        return _times(x, _inverse(y))
    if y[0] < 0:
        return -_largest(x), _largest(x)
    least = max(y[0], 1)
    return -(max(-x[0], 0) // least), max(x[1], 0) // least


@_rule("Pow")
def _power(_: _Step, x: Bounds, exponent: Bounds) -> Bounds:
    most = max(_raised(base, power) for base in _absolute(x) for power in exponent)
    return 0 if x[0] >= 0 else -most, most


@_rule("ReduceProd")
def _reduced_product(step: _Step, x: Bounds) -> Bounds:
    most = _raised(max(_largest(x), 1), step.terms())
    return 0 if x[0] >= 0 else -most, most


@_rule("Clip")
def _clipped(step: _Step, x: Bounds, *_: Bounds) -> Bounds:
    least, most = (
        step.intervals[value] if (value := operand(step.node, index)) else (absent, absent)
        for index, absent in enumerate(ANY, 1)
    )
    return min(max(x[0], least[0]), most[0]), min(max(x[1], least[1]), most[1])


@_rule("Cast")
def _converted(step: _Step, x: Bounds) -> Bounds:
    source, result = (step.intervals.fact(each).dtype for each in (step.node.inputs[0], step.result))
    if result in FLOATS:
        x = _common(x, step.intervals.int64) if source == I64 else x
        return x if _largest(x) <= float(result.max) else ANY
    if result not in LIMITS:
        return ANY
    if result == ir.DataType.BOOL:
        return 0, 1
    return _whole(math.trunc)(step, x) if source in FLOATS else x


@_rule("ScatterElements ScatterND")
def _scattered(step: _Step, x: Bounds, updates: Bounds) -> Bounds:
    if (reduction := attribute(step.node, "reduction")) == "add":
        added = step.summed(updates, step.longest(None, 2))
        return x[0] + added[0], x[1] + added[1]
    return ANY if reduction == "mul" else _joined(x, updates)


@_rule(*_PRODUCTS)
def _matrix_product(step: _Step, x: Bounds, y: Bounds, bias: Bounds = (0, 0)) -> Bounds:
    alpha, beta = (attribute(step.node, name, 1) for name in ("alpha", "beta"))
    terms = step.longest([0 if attribute(step.node, "transA") else -1])
    lo, hi = step.summed(_times(_times(x, y), (alpha, alpha)), terms)
    added = _times(bias, (beta, beta))
    return lo + added[0], hi + added[1]
