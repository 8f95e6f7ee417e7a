"""Sizes that take a detour through floats, as in `int(math.ceil(width / 4))`, computed in integers instead.

Each float is followed as an exact fraction of sizes, with a bound on how far rounding has moved it from that.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.facts import MAX_CONTENT
from trtc.ir.dtypes import F32, F64, I32, I64
from trtc.ir.nodes import attribute, operands, producer
from trtc.ir.traits import COMPARISONS, RESHAPES
from trtc.lowering.tensor_ops import clamped
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize, simplify
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array
from trtc.targets.limits.shapes import compares_float_sizes

_EXACT = 2**24  # float32 holds every integer up to this, and float64 is held to the same
_MAX_DEPTH = 12


@attrs.frozen
class _Ratio:
    """`top / bottom`, with a positive `bottom`. Where that is a whole number, the float is exactly it."""

    top: Dim
    bottom: Dim = 1
    roundings: int = 0  # each moves the float by at most `largest / bottom / 2**24`
    largest: int = 0  # the magnitude of `top`, here or at any step before


@simplify("Cast", example="(x: f32[n]) => Cast(Ceil(Div(Cast(Shape(x), to=f32), 4)), to=i64)")
def integer_sizes(b: Edit, node: ir.Node) -> Results:
    """Float arithmetic on sizes that is cast back to an integer is integer arithmetic, where that is exact."""
    x, dtype = operands(node)[0], b.fact(node.outputs[0]).dtype
    if dtype not in (I32, I64) or not _is_float_size(b, x):
        return None
    return b.constant(each_element(_truncated, _Exact(b).elements(x)).tolist(), dtype)


@simplify("Range", example="(x: f32[n]) => Range(0, Cast(n, to=f32), 1)")
def integer_range(b: Edit, node: ir.Node) -> Results:
    """A float Range between whole sizes counts in integers, so its length is known."""
    if not all(_is_float_size(b, value) for value in operands(node)):
        return None
    bounds = [_Exact(b).elements(value).item() for value in operands(node)]
    if any(bound.bottom != 1 for bound in bounds) or 2 * max(bound.largest for bound in bounds) > _EXACT:
        return None
    return b.Cast(b.Range(*(b.constant(bound.top, I64) for bound in bounds)), to=b.fact(node.outputs[0]).dtype)


@legalize(*sorted(COMPARISONS), example="(x: f32[n]) => Expand(x, Where(Less(Sqrt(Cast(Shape(x), to=f32)), 2), 1, n))")
def integer_comparison(b: Edit, node: ir.Node) -> Results:
    """Compare two float sizes by their difference, rounded away from zero to an integer."""
    if not compares_float_sizes(Site(b.program.analysis, node)):
        return None
    gap = b.Sub(*node.inputs)
    sign = b.Cast(b.Add(b.Ceil(clamped(b, gap, 0, 1)), b.Floor(clamped(b, gap, -1, 0))), to=I64)
    results = b.copy(node, [sign, 0])
    b.require_legal()
    return results


def _is_float_size(b: Edit, value: ir.Value) -> bool:
    fact = b.fact(value)
    is_small = isinstance(fact.size, int) and 0 < fact.size <= MAX_CONTENT
    return fact.dtype in (F32, F64) and fact.origin <= Origin.SHAPE and is_small


def _truncated(x: _Ratio) -> Dim:
    if dims.at_most(0, x.top):
        return x.top // x.bottom
    return dims.maximum(x.top, 0) // x.bottom - dims.maximum(-x.top, 0) // x.bottom


def each_element(function: Callable[..., object], *arrays: Array) -> Array:
    """An array of objects, which may be arrays themselves."""
    given = np.broadcast(*arrays)
    return np.fromiter(itertools.starmap(function, given), object, given.size).reshape(given.shape)


class Interpreter(abc.ABC):
    """Follows each element of a small float tensor back to sizes and constants. A subclass says what a number is."""

    operators: ClassVar[Collection[str]]  # the elementwise ones that it can `apply`

    def __init__(self, b: Edit) -> None:
        self._b = b
        self._known: dict[ir.Value, Array] = {}

    @abc.abstractmethod
    def leaf(self, value: ir.Value, depth: int) -> Array | None:
        """The elements of a size or a constant, or None for a float to follow further. Declines anything else."""

    @abc.abstractmethod
    def apply(self, op: str, *numbers: Any) -> object: ...

    def elements(self, value: ir.Value, depth: int = 0) -> Array:
        if value not in self._known:
            leaf = self.leaf(value, depth)
            self._known[value] = self._computed(value, depth) if leaf is None else leaf
        return self._known[value]

    def _computed(self, value: ir.Value, depth: int) -> Array:
        if (node := producer(value, *RESHAPES, "Cast", "Concat", "Gather", *self.operators)) is None:
            raise Decline("it is not plain arithmetic on sizes")
        op, inputs, shape = node.op_type, operands(node), self._b.fact(value).static_shape or ()
        follow = functools.partial(self.elements, depth=depth + 1)
        if op in RESHAPES:
            return follow(inputs[0]).reshape(shape)
        if op == "Concat":
            return np.concatenate([follow(each) for each in inputs], attribute(node, "axis"))
        if op == "Gather":
            return follow(inputs[0]).take(self._b.array(inputs[1]).ravel(), attribute(node, "axis")).reshape(shape)
        return each_element(functools.partial(self.apply, op), *map(follow, inputs))


class _Exact(Interpreter):
    operators = ("Add", "Sub", "Mul", "Div", "Floor", "Ceil")

    def leaf(self, value: ir.Value, depth: int) -> Array | None:
        b = self._b
        if (content := b.fact(value).content_array()) is not None:
            return each_element(self._ratio, content)
        if not _is_float_size(b, value) or depth > _MAX_DEPTH:
            raise Decline("an operand is not a size")
        if value.const_value is not None and np.isfinite(array := b.array(value)).all():
            return each_element(lambda number: self._ratio(*number.as_integer_ratio()), array.astype(object))
        return None

    def apply(self, op: str, *numbers: _Ratio) -> _Ratio:
        return self._rounded_again(*numbers) if op == "Cast" else self._arithmetic(op, *numbers)

    def _rounded_again(self, x: _Ratio) -> _Ratio:
        return self._ratio(x.top, x.bottom, x.roundings + 1, x.largest) if x.roundings else x

    def _arithmetic(self, op: str, x: _Ratio, y: _Ratio | None = None) -> _Ratio:
        if y is None:
            return self._ratio(x.top // x.bottom if op == "Floor" else dims.ceil_div(x.top, x.bottom))
        if op in ("Add", "Sub"):
            # Adding a whole number keeps a rounded quotient exact wherever it is whole.
            if (x.roundings and y.bottom != 1) or (y.roundings and x.bottom != 1):
                raise Decline("rounding errors would add up")
            top = x.top * y.bottom + y.top * x.bottom * (1 if op == "Add" else -1)
            roundings = x.roundings + y.roundings
            return self._ratio(top, x.bottom * y.bottom, roundings + bool(roundings), max(x.largest, y.largest))
        if x.roundings or y.roundings:
            raise Decline("a rounding error would be scaled")
        if op == "Mul":
            return self._ratio(x.top * y.top, x.bottom * y.bottom)
        if not dims.at_most(1, y.top):
            raise Decline("a divisor may not be positive")
        bottom = x.bottom * y.top
        is_power_of_two = isinstance(bottom, int) and bottom.bit_count() == 1
        return self._ratio(x.top * y.bottom, bottom, 0 if is_power_of_two else 1)

    def _ratio(self, top: Dim, bottom: Dim = 1, roundings: int = 0, largest: int = 0) -> _Ratio:
        """Declines unless the error stays below `1 / bottom`, the least gap from a fraction to a whole number."""
        largest = max(largest, self._b.upper(top), 0 if dims.at_most(0, top) else self._b.upper(-top))
        if largest * max(roundings, 1) >= _EXACT or self._b.upper(bottom) > dims.MAX_SIZE:
            raise Decline("float32 may round the result")
        return _Ratio(top, bottom, roundings, largest)
