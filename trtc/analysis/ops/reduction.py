"""Operators that combine elements along an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from trtc.analysis import dims
from trtc.analysis.context import NotInferable, Site, infers, known
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Bounds, Fact, Shape
from trtc.ir.dtypes import I32, I64, LIMITS
from trtc.ir.traits import REDUCTIONS

_ON_INTEGERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceSum": operator.add,
    "ReduceProd": operator.mul,
    "ReduceMin": dims.minimum,
    "ReduceMax": dims.maximum,
}


def reduced_axes(site: Site) -> set[int]:
    """The axes that a Reduce operator, ArgMax or ArgMin combines."""
    rank = len(site.shape())
    named = [site.attr("axis")] if site.node.op_type.startswith("Arg") else site.ints(1) if site.has(1) else ()
    if named or site.attr("noop_with_empty_axes"):
        return {site.axis(axis, rank) for axis in named}
    return set(range(rank))


def _reduced(shape: Shape, axes: set[int], keep: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


def _sum_bounds(terms: Bounds | None, count: Dim) -> Bounds | None:
    """Bounds on a sum of up to `count` integers within `terms`."""
    return terms and dims.multiply_intervals((int(terms[0]), int(terms[1])), (0, dims.largest(count)))


@infers(*REDUCTIONS)
def reduce(site: Site) -> Fact:
    op, x, shape = site.node.op_type, site[0], site.shape()
    if site.has(1) and site[1].ints is None:
        rank = len(shape) if site.attr("keepdims") else len(shape) - len(site.dims(1))
        return Fact(shape=site.unknowns(rank, site[1]))
    axes = reduced_axes(site)
    count = dims.product(shape[axis] for axis in axes)
    content = bounds = None
    if op in _ON_INTEGERS and x.content and isinstance(count, int):
        rows = np.moveaxis(known(x.content_array()), sorted(axes), range(-len(axes), 0)).reshape(-1, count)
        content = tuple(functools.reduce(_ON_INTEGERS[op], row) for row in rows)
    if op in ("ReduceMin", "ReduceMax") and dims.at_most(1, count):
        bounds = x.bounds
    elif op == "ReduceSum" and x.dtype in LIMITS:
        bounds = _sum_bounds(x.value_range, count)
    return Fact(shape=_reduced(shape, axes, site.attr("keepdims")), content=content, bounds=bounds)


@infers("ArgMax ArgMin")
def arg_extreme(site: Site) -> Fact:
    shape = site.shape()
    axis = site.axis(site.attr("axis"), len(shape))
    return Fact(I64, _reduced(shape, {axis}, site.attr("keepdims")), bounds=_positions(shape[axis]))


@infers("TopK")
def top_k(site: Site) -> list[Fact]:
    shape, (k,) = site.shape(), site.dims(1)
    axis = site.axis(site.attr("axis"), len(shape))
    site.at_least(shape[axis], k)
    result = (*shape[:axis], k, *shape[axis + 1 :])
    return [Fact(shape=result, bounds=site[0].bounds), Fact(I64, result, bounds=_positions(shape[axis]))]


def _positions(size: Dim) -> Bounds:
    return 0, max(dims.largest(size) - 1, 0)


@infers("CumSum")
def cumulative_sum(site: Site) -> Fact:
    x = site[0]
    if x.dtype not in LIMITS or x.shape is None or not site[1].ints:
        return Fact(shape=x.shape)
    axis = site.axis(site.ints(1)[0], len(x.shape))
    if (terms := x.content_array()) is not None:
        sums = np.flip(np.flip(terms, axis).cumsum(axis), axis) if site.attr("reverse") else terms.cumsum(axis)
        return Fact(shape=x.shape, content=tuple((sums - terms if site.attr("exclusive") else sums).flat))
    return Fact(shape=x.shape, bounds=_sum_bounds(x.value_range, x.shape[axis]))


@infers("MatMul MatMulInteger")
def matmul(site: Site) -> Fact:
    left, right = site.shape(0), site.shape(1)
    inner = site.same(left[-1], right[-2] if len(right) > 1 else right[0])
    shape = site.broadcast([left[:-2], right[:-2]]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())
    if site.node.op_type == "MatMulInteger":
        return Fact(I32, shape, bounds=_sum_bounds((-(255**2), 255**2), inner))
    if site[0].dtype not in LIMITS:
        return Fact(shape=shape)
    first, second = ((int(lo), int(hi)) for lo, hi in (known(fact.value_range) for fact in site.facts))
    return Fact(shape=shape, bounds=_sum_bounds(dims.multiply_intervals(first, second), inner))


@infers("Gemm")
def gemm(site: Site) -> Fact:
    first = site.shape(0)
    *rows, left = (*first[:-2], *first[-2:][::-1]) if site.attr("transA") else first
    right, columns = site.shape(1)[:: -1 if site.attr("transB") else 1]
    site.same(left, right)
    site.broadcast([(*rows, columns), *(fact.shape or () for fact in site.facts[2:])])
    return Fact(shape=(*rows, columns))


@infers("Einsum")
def einsum(site: Site) -> Fact:
    operands, arrow, result = site.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for labels, fact in zip(operands.split(","), site.facts, strict=True):
        rest = known(fact.shape)
        spare = len(rest) - len(labels) + 1
        if spare < 0 or ("." not in labels and spare != 1):
            raise NotInferable
        for label in labels:
            width = spare if label == "." else 1
            sizes[label], rest = site.broadcast([sizes.get(label, ()), rest[:width]]), rest[width:]
    if not arrow:
        result = "." + "".join(sorted(label for label in sizes if label != "." and operands.count(label) == 1))
    return Fact(shape=tuple(size for label in result for size in sizes.get(label, ())))
