"""Where the samples lie in a tensor, and the nodes that put them elsewhere."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Dim, exact_quotient, product
from trtc.analysis.facts import Shape
from trtc.rewrite.builder import Builder


@attrs.frozen
class Layout:
    """`axis` is `outer` x samples x `inner` long: the batch may share an axis with heads, windows or time."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    @property
    def is_alone(self) -> bool:
        return self.outer == 1 and self.inner == 1

    def at(self, axis: int) -> Layout:
        return attrs.evolve(self, axis=axis)

    def before(self, shape: Shape) -> Dim:
        """The size of all that varies more slowly than the sample. No reshape changes it."""
        return product(shape[: self.axis]) * self.outer

    def after(self, shape: Shape) -> Dim:
        return self.inner * product(shape[self.axis + 1 :])

    def sized(self, shape: Shape, samples: Dim) -> Shape:
        return (*shape[: self.axis], self.outer * samples * self.inner, *shape[self.axis + 1 :])


def placements(shape: Shape, before: Dim, samples: Dim) -> list[Layout]:
    """The layouts of `shape` that have `before` elements ahead of the samples, the likeliest first.

    A batch of one fits on either side of a boundary between axes, so then there may be several.
    """
    return sorted(_placements(shape, before, samples), key=lambda each: (not each.is_alone, each.outer != 1))


def _placements(shape: Shape, before: Dim, samples: Dim) -> Iterator[Layout]:
    for axis, size in enumerate(shape):
        if size == 0:
            return
        outer = exact_quotient(before, product(shape[:axis]))
        if outer is not None and (inner := exact_quotient(size, outer * samples)) is not None:
            yield Layout(axis, outer, inner)


@attrs.frozen
class Batched:
    """A value of the new program that holds `samples` samples. `shape` is the one that it had in the original."""

    value: ir.Value
    shape: Shape
    layout: Layout
    samples: Dim
    is_guess: bool = False  # a reshape left several layouts to choose from
    is_unbatched: bool = False  # the model took the only sample out of its batch, and works on that alone

    def moved(self, b: Builder, shape: Shape, layout: Layout) -> Batched:
        """The same samples, each reshaped to `shape`, laid out as `layout`."""
        value = self.value
        if (before := self.layout.before(self.shape)) != (wanted := layout.before(shape)):
            if before != 1:
                value = _swap(b, value, (before, self.samples, self.layout.after(self.shape)))
            if wanted != 1:
                value = _swap(b, value, (self.samples, wanted, layout.after(shape)))
        return attrs.evolve(self, value=b.reshape(value, layout.sized(shape, self.samples)), shape=shape, layout=layout)

    def stretched(self, b: Builder, layout: Layout) -> ir.Value:
        """With each sample, which has its axis to itself, broadcast to fill `layout` on that axis."""
        if layout.is_alone:
            return self.value
        view = b.reshape(
            self.value, (self.layout.before(self.shape), 1, self.samples, 1, self.layout.after(self.shape))
        )
        return b.reshape(b.Expand(view, [1, layout.outer, 1, layout.inner, 1]), layout.sized(self.shape, self.samples))


def spread(b: Builder, value: ir.Value, layout: Layout, exported: int, samples: Dim) -> ir.Value:
    """A value that is the same for each of `exported` samples, such as a class token, for `samples` of them."""
    shape = b.shape(value)
    view, axis = (shape, layout.axis) if layout.is_alone else ((layout.before(shape), exported, layout.after(shape)), 1)
    one = b.reshape(value, view)
    if exported > 1:
        one = b.Slice(one, [0], [1], [axis])
    many = b.Expand(one, [samples if index == axis else size for index, size in enumerate(view)])
    return b.reshape(many, layout.sized(shape, samples))


def _swap(b: Builder, value: ir.Value, view: Shape) -> ir.Value:
    return b.Transpose(b.reshape(value, view), perm=(1, 0, 2))
