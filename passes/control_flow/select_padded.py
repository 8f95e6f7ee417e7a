"""Choosing at run time among tensors of one rank whose sizes may differ.

TensorRT selects only between equal shapes, so each tensor is padded to the largest, and the chosen one is sliced to
its own shape. Where that would square the memory, as for [n, 1] and [1, n], they are flattened first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.facts import Shape
from trtc.rewrite.builder import Builder, Decline


@attrs.frozen
class Packing:
    """For tensors of `shapes`. Each is chosen if its condition is the first to hold, and the last if none does."""

    conditions: Sequence[ir.Value]
    shapes: Sequence[Shape] = attrs.field()

    @shapes.validator
    def _check_ranks(self, _: object, shapes: Sequence[Shape]) -> None:
        if len(set(map(len, shapes))) > 1:
            raise Decline("the ranks differ, and a tensor has one rank in TensorRT")

    @property
    def is_needed(self) -> bool:
        return not all(all(map(dims.equal, self.shapes[0], shape)) for shape in self.shapes)

    def pack(self, b: Builder, value: ir.Value, which: int) -> ir.Value:
        if not self.is_needed:
            return value
        if self._keeps_axes(b):
            return _padded(b, value, self.shapes[which], self._padded_shape())
        sizes = [dims.product(shape) for shape in self.shapes]
        return _padded(b, b.Reshape(value, [-1]), [sizes[which]], [functools.reduce(dims.maximum, sizes)])

    def unpack(self, b: Builder, packed: ir.Value) -> ir.Value:
        if not self.is_needed:
            return packed
        sizes = [self._size(b, candidates) for candidates in zip(*self.shapes)]
        if self._keeps_axes(b):
            for axis, candidates in enumerate(zip(*self.shapes)):
                packed = b.Slice(packed, [0], sizes[axis], [axis]) if len(set(candidates)) > 1 else packed
            return packed
        kept = b.Slice(packed, [0], functools.reduce(b.Mul, sizes), [0])
        may_be_empty = not all(dims.at_most(1, size) for shape in self.shapes for size in shape)
        return b.Reshape(kept, b.Concat(*sizes, axis=0), allowzero=int(may_be_empty))

    def _padded_shape(self) -> Shape:
        return tuple(functools.reduce(dims.maximum, candidates) for candidates in zip(*self.shapes))

    def _keeps_axes(self, b: Builder) -> bool:
        """Whether padding each axis on its own leaves the memory in proportion to that of the largest tensor."""
        if _dynamic_axes(self._padded_shape()) <= max(map(_dynamic_axes, self.shapes)):
            return True
        if any(b.fact(each).origin == dims.Origin.DATA for each in self.conditions):
            raise Decline("which axis is the long one depends on data")  # a later stage could not relate the sizes
        return False

    def _size(self, b: Builder, candidates: Sequence[dims.Dim]) -> ir.Value:
        vectors = [b.constant([size]) for size in candidates]
        return vectors[0] if len(set(candidates)) == 1 else _first_true(b, self.conditions, vectors)


def choose(b: Builder, conditions: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
    """The first of `values` whose condition holds, or else the last, which has none."""
    packing = Packing([b.reshape(each, ()) for each in conditions], [b.shape(value) for value in values])
    packed = [packing.pack(b, value, which) for which, value in enumerate(values)]
    return packing.unpack(b, _first_true(b, packing.conditions, packed))


def _first_true(b: Builder, conditions: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
    chosen = values[-1]
    for condition, value in reversed(list(zip(conditions, values))):
        chosen = b.Where(condition, value, chosen)
    return chosen


def _dynamic_axes(shape: Shape) -> int:
    return sum(not isinstance(size, int) for size in shape)


def _padded(b: Builder, value: ir.Value, shape: Sequence[dims.Dim], larger: Sequence[dims.Dim]) -> ir.Value:
    amounts = [0 if dims.equal(size, wanted) else wanted - size for size, wanted in zip(shape, larger)]
    if all(amount == 0 for amount in amounts):
        return value
    return b.Pad(value, [*[0] * len(amounts), *amounts])
