"""The element at a symbolic position of an index tensor that is built from ranges, of whatever size."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import NotInferable, Site, known
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Shape, all_known
from trtc.analysis.ops.indexing import slice_extent
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import constant_of, op_of
from trtc.ir.traits import RESHAPES
from trtc.support.arrays import Array

_MAX_STEPS = 200  # nodes looked at for one element, as shared operands could make that exponential
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def element_at(analysis: Analysis, value: ir.Value, position: Shape) -> Dim | None:
    """An expression for `value[position]`, where each entry of `position` lies within its axis."""
    try:
        return _Tracer(analysis).element(value, position)
    except NotInferable:
        return None


class _Tracer:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._steps = 0

    def element(self, value: ir.Value | None, position: Shape) -> Dim:
        self._steps += 1
        fact = self._analysis.fact(known(value))
        if fact.dtype not in (I32, I64) or fact.rank != len(position) or self._steps > _MAX_STEPS:
            raise NotInferable
        if fact.bounds and fact.bounds[0] == fact.bounds[1]:
            return int(fact.bounds[0])
        if fact.content:
            return _affine(known(fact.content_array()), position)
        if (array := constant_of(value)) is not None:
            return _affine(array.astype(np.int64), position)
        return self._computed(Site(self._analysis, known(known(value).producer())), known(fact.shape), position)

    def _computed(self, site: Site, shape: Shape, position: Shape) -> Dim:
        op, inputs = op_of(site.node), site.node.inputs
        if op == "Range":
            return site.dims(0)[0] + position[0] * site.dims(2)[0]
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*(self.element(inputs[i], _narrow(position, shape, site.shape(i))) for i in (0, 1)))
        if op in ("Cast", "Expand", "Tile"):
            return self.element(inputs[0], _narrow(position, shape, site.shape()))
        if op in RESHAPES:
            moving = [(size, at) for size, at in zip(shape, position) if size != 1]
            if [size for size, _ in moving] != [size for size in site.shape() if size != 1]:
                raise NotInferable
            return self.element(inputs[0], tuple(0 if size == 1 else moving.pop(0)[1] for size in site.shape()))
        if op == "Transpose":
            return self.element(inputs[0], tuple(at for _, at in sorted(zip(known(site.attr("perm")), position))))
        if op == "Slice":
            return self.element(inputs[0], _before_slice(site, position))
        if op == "Concat":
            inner, axis = list(position), site.attr("axis")
            for index, part in enumerate(inputs):
                if known(dims.at_most(inner[axis] + 1, site.shape(index)[axis])):
                    return self.element(part, tuple(inner))
                inner[axis] -= site.shape(index)[axis]
        raise NotInferable


def _narrow(position: Shape, shape: Shape, operand: Shape) -> Shape:
    """The position in an operand that is broadcast to `shape`."""
    skipped = len(shape) - len(operand)
    if any(size not in (1, full) for size, full in zip(operand, shape[skipped:])):
        raise NotInferable
    return tuple(0 if size == 1 else at for size, at in zip(operand, position[skipped:]))


def _before_slice(site: Site, position: Shape) -> Shape:
    starts, inner = site.dims(1), list(position)
    axes = site.ints(3) if site.has(3) else range(len(starts))
    steps = site.ints(4) if site.has(4) else (1,) * len(starts)
    for axis, start, end, step in zip(axes, starts, site.dims(2), steps):
        inner[axis] = known(slice_extent(site.shape()[axis], start, end, step))[0] + position[axis] * step
    return tuple(inner)


def _affine(array: Array, position: Shape) -> Dim:
    """`array[position]`, if the elements are evenly spaced along each axis where the position is not a number."""
    if not array.size:
        raise NotInferable
    array = array[(*(at if isinstance(at, int) else slice(None) for at in position), ...)]
    element: Dim = array.item(0)
    for axis, at in enumerate(at for at in position if all_known([at]) is None):
        steps = np.diff(array, axis=axis)
        if steps.size and not (steps == steps.flat[:1]).all():
            raise NotInferable
        element += at * steps.item(0) if steps.size else 0
    return element
