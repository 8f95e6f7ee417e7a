"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import NotInferable, Site, infers, known
from trtc.analysis.dims import Dim, Interval, Origin
from trtc.analysis.facts import MAX_CONTENT, Bounds, Fact, Shape, all_known, join_bounds
from trtc.ir.dtypes import BOOL, F32, F64, FLOATS, I32, I64, LIMITS
from trtc.ir.nodes import constant_of, producer
from trtc.ir.traits import BROADCASTING, UNARY

# Integers up to these sizes survive a cast to the type.
_EXACT_INTEGERS = {F32: 2**24, F64: 2**53, ir.DataType.FLOAT16: 2**11, ir.DataType.BFLOAT16: 2**8}


def _truncated_quotient(top: Dim, bottom: Dim) -> Dim:
    if dims.at_most(bottom, -1):
        top, bottom = -top, -bottom
    if not dims.at_most(0, bottom):
        return known(dims.exact_quotient(top, bottom))  # which holds whatever the signs
    if dims.at_most(0, top):
        return top // bottom
    exact = dims.exact_quotient(top, bottom)
    return exact if exact is not None else dims.maximum(top, 0) // bottom - dims.maximum(-top, 0) // bottom


def _less(left: Dim, right: Dim) -> Dim:
    return dims.minimum(dims.maximum(right - left, 0), 1)


def _equal(left: Dim, right: Dim) -> Dim:
    return 1 - _less(left, right) - _less(right, left)


def _clip(x: Dim, lo: Dim, hi: Dim) -> Dim:
    return dims.minimum(dims.maximum(x, lo), hi)


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= 4:
        raise NotInferable
    return dims.product([base] * exponent)


# What each operator does to integers, with 0 and 1 for bools.
_ON_INTEGERS: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _truncated_quotient,
    "Mod": lambda a, b: a % b,
    "Pow": _power,
    "Neg": lambda a: -a,
    "Abs": lambda a: dims.maximum(a, -a),
    "Sign": lambda a: _clip(a, -1, 1),
    "Relu": lambda a: dims.maximum(a, 0),
    "Min": lambda *all: functools.reduce(dims.minimum, all),
    "Max": lambda *all: functools.reduce(dims.maximum, all),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Equal": _equal,
    "Not": lambda a: 1 - a,
    "And": dims.minimum,
    "Or": dims.maximum,
    "Xor": lambda a, b: 1 - _equal(a, b),
    "Where": lambda condition, a, b: b + condition * (a - b),
}


@infers(*UNARY, *BROADCASTING)
def elementwise(site: Site) -> Fact:
    op = site.node.op_type
    shape = site.broadcast([known(fact.shape) for fact in site.facts])
    function = _ON_INTEGERS.get(op)
    if op == "Mod" and site.attr("fmod"):
        function = lambda a, b: a - b * _truncated_quotient(a, b)  # noqa: E731
    if function is None or any(fact.dtype not in LIMITS for fact in site.facts):
        return Fact(shape=shape, bounds=join_bounds(site.facts[1:]) if op == "Where" else None)
    content = _content(function, site.facts, shape)
    return Fact(shape=shape, content=content, bounds=None if content else _integer_bounds(op, function, site.facts))


@infers("Identity")
def identity(site: Site) -> Fact:
    return site[0]


@infers("Clip")
def clip(site: Site) -> Fact:
    x = site[0]
    if x.dtype not in LIMITS:
        return Fact(shape=x.shape)
    limits = [site[i] if site.has(i) else Fact(x.dtype, (), (n,), (n, n)) for i, n in enumerate(LIMITS[x.dtype], 1)]
    facts = [x, *limits]
    return Fact(x.dtype, x.shape, _content(_clip, facts, site.shape()), _integer_bounds("Clip", _clip, facts))


@infers("Cast CastLike")
def cast(site: Site) -> Fact:
    x = site[0]
    dtype = site[1].dtype if site.has(1) else ir.DataType(site.attr("to"))
    content, bounds = x.content, x.value_range
    if dtype == x.dtype:
        return x
    rounds_sizes = dtype in (I32, I64) and x.dtype == F32 and x.origin == Origin.SHAPE
    if rounds_sizes and (limits := clamp_limits(site.node.inputs[0])):
        content = tuple(site.unknown(lo=lo, hi=hi, is_size=lo >= 0) for lo, hi in limits)
    elif rounds_sizes and (scaled := _scaled_sizes(site)):
        content = scaled
    elif dtype == BOOL:
        content = content and tuple(1 - _equal(element, 0) for element in content)
        bounds = (1, 1) if bounds and (bounds[0] > 0 or bounds[1] < 0) else None
    elif bounds is None or not all(map(math.isfinite, bounds)):
        bounds = None
    elif dtype in LIMITS:
        bounds = int(bounds[0]), int(bounds[1])
    elif dtype not in FLOATS or x.dtype in FLOATS or max(map(abs, bounds)) > _EXACT_INTEGERS[dtype]:
        bounds = None
    return Fact(dtype, x.shape, content, bounds)


def _scaled_sizes(site: Site) -> Shape | None:
    """The elements of a Cast that is `int(size * scale)`, for constant scales."""
    floor = producer(site.node.inputs[0], "Floor")
    product = producer((floor or site.node).inputs[0], "Mul")
    if product is None:
        return None
    for left, right in (product.inputs, product.inputs[::-1]):
        widened, scales = producer(left, "Cast"), constant_of(right)
        sizes = Site(site.analysis, widened)[0].content_array() if widened else None
        if sizes is not None and scales is not None and np.all((scales > 0) & np.isfinite(scales)):
            pairs = list(np.broadcast(sizes, scales))
            if all(dims.at_most(0, size) for size, _ in pairs):
                return tuple(site.scaled(size, float(scale)) for size, scale in pairs)
    return None


def clamp_limits(value: ir.Value | None) -> list[Interval] | None:
    """If `value` is `Max(Min(x, most), least)` with constants that fit in 32 bits, each pair's whole parts."""
    outer = producer(value, "Max")
    inner = producer(outer.inputs[0], "Min") if outer and len(outer.inputs) == 2 else None
    if outer is None or inner is None or len(inner.inputs) != 2:
        return None
    least, most = constant_of(outer.inputs[1]), constant_of(inner.inputs[1])
    if least is None or most is None or least.shape != most.shape:
        return None
    fits = np.all((least > -dims.MAX_SIZE) & (least <= most) & (most < dims.MAX_SIZE))
    return [(int(lo), int(hi)) for lo, hi in zip(least.flat, most.flat)] if fits else None


def _content(function: Callable[..., Dim], facts: list[Fact], shape: Shape) -> tuple[Dim, ...] | None:
    static = all_known(shape)
    if static is None or math.prod(static) > MAX_CONTENT:
        return None
    size = math.prod(static)
    columns = []
    for fact in facts:
        if fact.content is None:
            return None
        if len(fact.content) in (1, size):
            columns.append(fact.content * size if len(fact.content) == 1 else fact.content)
        else:
            columns.append(tuple(np.broadcast_to(np.asarray(fact.content_array()), static).flat))
    try:
        return tuple(map(function, *columns))
    except (NotInferable, ZeroDivisionError):
        return None


def _integer_bounds(op: str, function: Callable[..., Dim], facts: list[Fact]) -> Bounds | None:
    """Bounds found by applying the operator to symbols that range over each operand's elements."""
    if op == "Where":
        return join_bounds(facts[1:])
    spans: list[Interval] = [(int(lo), int(hi)) for lo, hi in (fact.bounds or LIMITS[fact.dtype] for fact in facts)]
    elements = [lo if lo == hi else dims.Symbol(f"x{index}", lo, hi).dim for index, (lo, hi) in enumerate(spans)]
    try:
        return dims.interval(function(*elements))
    except (NotInferable, ZeroDivisionError):
        return None
