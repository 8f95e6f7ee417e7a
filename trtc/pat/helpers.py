"""The functions that rules can call. A helper's annotations are its `.pat` signature; it returns None for unknown."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Expr, Origin
from trtc.ir.dtypes import LIMITS, UNDEFINED
from trtc.ir.nodes import constant_of, op_of, producer, use_count
from trtc.lowering import exact_float, limb_matmul, quantized, subgraphs, tensor_ops
from trtc.pat.types import Type, from_annotation
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.materialize import plain_reshape
from trtc.rewrite.program import Edit

_MAX_FACTORS = 16
_LOOK_UPSTREAM = ("filled_with", "rounds_inexact_quotient")
MAX_LIST = 1 << 16  # items in a list that a rule computes


@attrs.frozen
class Helper:
    """A function whose first parameter is the builder."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return self.function.__name__.rstrip("_")

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").partition("\n\n")[0].split())

    @property
    def is_local(self) -> bool:
        """Whether it is known to read no more of the graph than the tensors that it is given."""
        return HELPERS.get(self.name) == self and self.name not in _LOOK_UPSTREAM

    def signature(self) -> tuple[list[tuple[inspect.Parameter, Type]], Type]:
        hints = typing.get_type_hints(self.function)
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return [(each, from_annotation(hints.get(each.name))) for each in parameters], from_annotation(
            hints.get("return")
        )


HELPERS: dict[str, Helper] = {}


def _builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    HELPERS[Helper(function).name] = Helper(function)
    return function


# Facts about tensors


@_builtin
def rank(b: Builder, x: ir.Value) -> int | None:
    """The number of axes."""
    return b.fact(x).rank


@_builtin
def shape(b: Builder, x: ir.Value) -> Sequence[Dim] | None:
    """The size of each axis."""
    return b.fact(x).shape


@_builtin
def size(b: Builder, x: ir.Value) -> Dim | None:
    """The number of elements."""
    return b.fact(x).size


@_builtin
def dtype(b: Builder, x: ir.Value) -> ir.DataType | None:
    """The element type."""
    found = b.fact(x).dtype
    return None if found == UNDEFINED else found


@_builtin
def values(b: Builder, x: Any) -> Sequence[Dim | float] | None:
    """The elements of a small tensor, row by row; for an operand's default, that default."""
    if not isinstance(x, ir.Value):
        return x if x is None or isinstance(x, list) else [x]
    if (content := b.fact(x).content) is not None:
        return content
    small = x.const_value is not None and x.const_value.size <= MAX_LIST
    return b.array(x).astype(float if b.fact(x).dtype not in LIMITS else object).ravel().tolist() if small else None


@_builtin
def value(b: Builder, x: Any) -> Dim | float | None:
    """The one element of a tensor."""
    found: Sequence[Dim | float] | None = values(b, x)
    return found[0] if found is not None and len(found) == 1 else None


@_builtin
def filled_with(b: Builder, x: ir.Value) -> Dim | float | None:
    """The number or size that every element of a tensor equals."""
    while (node := producer(x, "Expand", "Tile", "Reshape", "Unsqueeze")) and node.inputs[0] is not None:
        x = node.inputs[0]
    fact = b.fact(x)
    if fact.content:
        return fact.content[0] if len(set(fact.content)) == 1 else None
    return fact.bounds[0] if fact.bounds and fact.bounds[0] == fact.bounds[1] else None


@_builtin
def constant(b: Builder, x: Any) -> bool:
    """Whether a tensor is a constant, or a size or list of sizes is a plain number."""
    if isinstance(x, ir.Value):
        return x.const_value is not None
    return all(constant(b, each) for each in x) if isinstance(x, list) else not isinstance(x, Expr)


@_builtin
def from_shapes(b: Builder, x: ir.Value) -> bool:
    """Whether the elements follow from the input shapes alone."""
    return b.fact(x).origin <= Origin.SHAPE


@_builtin
def present(b: Builder, x: Any) -> bool:
    """Whether an optional operand or attribute is there."""
    return x is not None


@_builtin
def results(b: Builder, x: ir.Value) -> Sequence[ir.Value] | None:
    """Every result of the node that computes a tensor."""
    return None if (node := x.producer()) is None else list(node.outputs)


@_builtin
def used(b: Builder, x: Any) -> bool:
    """Whether anything reads this result."""
    return isinstance(x, ir.Value) and use_count(x) > 0


@_builtin
def consumers(b: Builder, x: ir.Value) -> Sequence[str]:
    """The operators that read a tensor."""
    return [op_of(node) for node in x.consumers()]


@_builtin
def computed_by(b: Builder, x: ir.Value, op: str) -> bool:
    """Whether this operator computes a tensor."""
    return (node := x.producer()) is not None and op_of(node) == op


def _bounds(b: Builder, x: Any) -> tuple[float, float] | None:
    if not isinstance(x, ir.Value):
        return dims.interval(x) if isinstance(x, Expr) else (x, x)
    if b.fact(x).bounds is None and (array := constant_of(x)) is not None and array.size:
        lo, hi = array.min().item(), array.max().item()
        return (lo, hi) if lo <= hi else None
    return b.fact(x).value_range


@_builtin
def lower(b: Builder, x: Any) -> float | None:
    """The least that a size, or any element of a tensor, can be."""
    bounds = _bounds(b, x)
    return bounds and bounds[0]


@_builtin
def upper(b: Builder, x: Any) -> float | None:
    """The most that a size, or any element of a tensor, can be. Sizes stay within the profile."""
    sizes = b.fact(x).content if isinstance(x, ir.Value) else [x] if isinstance(x, Expr) else None
    if sizes and isinstance(b, Edit):
        return builtins.max(map(b.upper, sizes))
    bounds = _bounds(b, x)
    return bounds and bounds[1]


@_builtin
def magnitude(b: Builder, x: Any) -> float | None:
    """The most that the absolute value of a size, or of any element of a tensor, can be. Unknown if it can be NaN."""
    bounds = _bounds(b, x)
    return bounds and builtins.max(-bounds[0], bounds[1])


@_builtin
def legal(b: Builder, x: ir.Value) -> bool:
    """Whether the target can run every node that the rule has built for this tensor."""
    needed = {x.producer()}
    for node in reversed(b.created):
        if node in needed:
            needed.update(node.predecessors())
    return all(b.program.is_legal(node) for node in b.created if node in needed)


# Types


@_builtin
def lowest(b: Builder, of: ir.DataType) -> float:
    """The lowest value of a type; -inf for a float."""
    return LIMITS[of][0] if of in LIMITS else -math.inf


@_builtin
def highest(b: Builder, of: ir.DataType) -> float:
    """The highest value of a type; inf for a float."""
    return LIMITS[of][1] if of in LIMITS else math.inf


@_builtin
def largest(b: Builder, of: ir.DataType) -> float:
    """The highest finite value of a float type."""
    return float(of.max)


@_builtin
def is_integer(b: Builder, of: ir.DataType) -> bool:
    """Whether a type holds integers, even of 2 or 4 bits."""
    return of.is_integer()


@_builtin
def bits(b: Builder, of: ir.DataType) -> int:
    """The width of a type."""
    return of.bitwidth


@_builtin
def holds(b: Builder, wide: ir.DataType, x: ir.Value) -> bool:
    """Whether a cast to this type would change no element of the tensor."""
    fact = b.fact(x)
    if fact.dtype not in LIMITS or (bounds := fact.value_range) is None:
        return fact.dtype == wide or (
            wide.is_floating_point()
            and fact.dtype.is_floating_point()
            and wide.bitwidth >= builtins.max(fact.dtype.bitwidth, 32)
        )
    if wide in LIMITS:
        return LIMITS[wide][0] <= bounds[0] and bounds[1] <= LIMITS[wide][1]
    return wide.is_floating_point() and builtins.max(-bounds[0], bounds[1]) <= 2 ** (wide.mantissa_bitwidth + 1)


# Numbers and lists


@_builtin
def wrap(b: Builder, axis: Any, count: int) -> Any:
    """An axis, or a list of them, counted from the front of `count`."""
    if isinstance(axis, list):
        wrapped = [wrap(b, each, count) for each in axis]
        return None if None in wrapped else wrapped
    return axis % count if isinstance(axis, int) and -count <= axis < count else None


@_builtin
def range_(b: Builder, first: int, last: int | None = None, step: int = 1) -> Sequence[int]:
    """The numbers from 0 to `first`, or from `first` to `last`, without the end."""
    numbers = range(first) if last is None else range(first, last, step)
    if numbers[MAX_LIST:]:
        raise Decline(f"a list would have more than {MAX_LIST} items")
    return numbers


@_builtin
def len_(b: Builder, items: Sequence[Any]) -> int:
    """The length of a list."""
    return len(items)


def _extreme(exact: Callable[..., Any], symbolic: Callable[[Dim, Dim], Dim], items: Sequence[Any]) -> Any:
    numbers = items[0] if len(items) == 1 and isinstance(items[0], list) else items
    if not any(isinstance(each, Expr) for each in numbers):
        return exact(numbers, default=None)
    return None if any(isinstance(each, float) for each in numbers) else functools.reduce(symbolic, numbers)


@_builtin
def min_(b: Builder, *numbers: Any) -> Dim | float | None:
    """The smallest of some numbers, or of one list."""
    return typing.cast("Dim | float | None", _extreme(min, dims.minimum, numbers))


@_builtin
def max_(b: Builder, *numbers: Any) -> Dim | float | None:
    """The largest of some numbers, or of one list."""
    return typing.cast("Dim | float | None", _extreme(max, dims.maximum, numbers))


@_builtin
def product(b: Builder, numbers: Sequence[Dim]) -> Dim:
    """The product of a list."""
    if len(numbers) > _MAX_FACTORS:
        raise Decline(f"a product would have more than {_MAX_FACTORS} factors")
    return dims.product(numbers)


@_builtin
def abs_(b: Builder, number: Dim | float) -> Dim | float:
    """The absolute value."""
    return dims.maximum(number, -number) if isinstance(number, Expr) else abs(number)


@_builtin
def sqrt(b: Builder, number: float) -> float:
    """The square root."""
    return math.sqrt(number)


@_builtin
def sorted_(b: Builder, numbers: Sequence[int]) -> Sequence[int]:
    """A list in rising order."""
    return sorted(numbers)


@_builtin
def reversed_(b: Builder, items: Sequence[Any]) -> Sequence[Any]:
    """A list back to front."""
    return items[::-1]


@_builtin
def take(b: Builder, items: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    """The items at these positions."""
    return [items[position] for position in positions]


@_builtin
def put(b: Builder, items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> Sequence[Any]:
    """A list with the items at these positions replaced."""
    result = list(items)
    for position, item in zip(positions, new, strict=True):
        result[position] = item
    return result


@_builtin
def without(b: Builder, items: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    """A list less the items at these positions."""
    dropped = {position % len(items) for position in positions}
    return [item for position, item in enumerate(items) if position not in dropped]


@_builtin
def inverse(b: Builder, permutation: Sequence[int]) -> Sequence[int]:
    """The permutation that undoes this one."""
    return [int(position) for position in np.argsort(permutation)]


@_builtin
def zip_(b: Builder, *lists: Sequence[Any]) -> Sequence[Sequence[Any]]:
    """The first items of some lists, then the second ones, and so on."""
    return [list(items) for items in zip(*lists, strict=True)]


@_builtin
def chunks(b: Builder, items: Sequence[Any], length: int) -> Sequence[Sequence[Any]]:
    """A list cut into lists of this length."""
    return [items[start : start + length] for start in range(0, len(items), length)]


@_builtin
def sum_(b: Builder, numbers: Sequence[Dim]) -> Dim:
    """The sum of a list."""
    return sum(numbers)


@_builtin
def all_(b: Builder, conditions: Sequence[bool]) -> bool:
    """Whether every condition in a list is true."""
    return all(conditions)


@_builtin
def proved(b: Builder, condition: bool) -> bool:
    """Whether a condition is known to be true. Never unknown, so it can choose between a special and a general form."""
    return condition


@_builtin
def default(b: Builder, given: Any, fallback: Any) -> Any:
    """An optional operand or attribute, or the fallback if it is absent."""
    return fallback if given is None else given


# Building


@_builtin
def tensor(b: Builder, elements: Any, of: ir.DataType) -> ir.Value:
    """A number, size, list or tensor as a tensor of this type."""
    return b.cast(elements, of) if isinstance(elements, ir.Value) else b.constant(elements, of)


@_builtin
def reshaped(b: Builder, x: ir.Value, sizes: Sequence[Dim]) -> ir.Value:
    """The tensor in this shape, by the plainest Reshape that is right even for sizes of 0."""
    return b.reshape(x, sizes)


@_builtin
def positions(b: Builder, length: Dim, axis: int, count: int) -> ir.Value:
    """0, 1, ... up to the length, as int64, along one of `count` axes."""
    return tensor_ops.positions(b, length, axis, count)


@_builtin
def constant_target(b: Builder, before: Sequence[Dim], after: Sequence[Dim]) -> Sequence[int] | None:
    """A constant operand for a Reshape between these shapes, using 0 and -1."""
    return plain_reshape(before, after)


@_builtin
def full_precision(b: Builder, x: ir.Value) -> ir.Value:
    """Keeps the node that computes this from being narrowed to a smaller float."""
    return b.full_precision(x)


@_builtin
def assuming(b: Builder, x: ir.Value, precondition: str) -> ir.Value:
    """The tensor itself; the precondition is listed in the summary and the manifest."""
    if isinstance(b, Edit):
        b.assume(precondition)
    return x


# The lowering library. A function's docstring is its entry in the manual.
for _function in (
    exact_float.divided,
    exact_float.divided_near_ties,
    exact_float.divided_near_whole,
    exact_float.rounds_inexact_quotient,
    limb_matmul.exact_matmul,
    quantized.as_floats,
    quantized.centered,
    quantized.centered_floats,
    quantized.per_axis,
    quantized.quantized,
    tensor_ops.along,
    tensor_ops.sliced,
    tensor_ops.slice_range,
    tensor_ops.padded,
    tensor_ops.mirrored,
    tensor_ops.moved,
    tensor_ops.accumulated,
    tensor_ops.from_front,
    subgraphs.inline,
):
    _builtin(_function)
