"""Operators that rearrange, join or repeat elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np

from trtc.analysis import dims
from trtc.analysis.context import NotInferable, Site, infers, known
from trtc.analysis.dims import Dim
from trtc.analysis.facts import MAX_CONTENT, Fact, Shape, all_known, join_bounds
from trtc.support.arrays import Array


def moved(source: Fact, shape: Shape, move: Callable[[Array], Array]) -> Fact:
    """The fact of a tensor made of `source`'s elements, placed as `move` places them."""
    static, content = all_known(shape), None
    if source.content is not None and static is not None and math.prod(static) <= MAX_CONTENT:
        content = tuple(np.asarray(move(known(source.content_array())), dtype=object).flat)
    return Fact(source.dtype, shape, content, source.bounds)


def _reshaped(site: Site, shape: Shape) -> Fact:
    return Fact(site[0].dtype, shape, site[0].content, site[0].bounds)


@infers("Reshape")
def reshape(site: Site) -> Fact:
    before, requested = site[0].shape, site.dims(1)
    shape = [None if size == -1 else _requested_size(site, size, axis) for axis, size in enumerate(requested)]
    total = site[0].size
    given = dims.product(size for size in shape if size is not None)
    if None not in shape:
        if total is not None:
            site.same(total, given)
        return _reshaped(site, tuple(map(known, shape)))
    if total is None or before is None or given == 0:
        rest = site.unknown(site[1])
    else:
        # Sizes on both sides cancel first, which keeps the quotient plain when they are not monomials.
        left, right = list(before), []
        for size in filter(None, shape):
            left.remove(size) if size in left else right.append(size)
        site.at_least(given, 1)
        total, given = dims.product(left), dims.product(right)
        # onnxruntime runs some reshapes of empty tensors that ONNX forbids, so nothing may divide by 0 here.
        divides = dims.at_most(1, given) or dims.exact_quotient(total, given) is not None
        rest = total // given if divides else site.unknown(site[1])
        site.same(rest * given, total)
    return _reshaped(site, tuple(rest if size is None else size for size in shape))


def _requested_size(site: Site, size: Dim, axis: int) -> Dim:
    """The size that an entry of Reshape's shape stands for, given that it may be 0 (keep) or -1 (infer)."""
    before = site[0].shape
    lo, _ = dims.interval(size)
    if lo < 0 and not (before and size in before):
        return site.unknown(site[1])
    if lo > 0 or site.attr("allowzero"):
        return size
    if before is None:
        return site.unknown(site[1])
    if axis >= len(before) or before[axis] == size:
        return size
    return before[axis] if size == 0 else size + before[axis] * (1 - dims.minimum(size, 1))


@infers("Flatten")
def flatten(site: Site) -> Fact:
    shape, axis = site[0].shape, site.attr("axis")
    if shape is None:
        return _reshaped(site, site.unknowns(2))
    return _reshaped(site, (dims.product(shape[:axis]), dims.product(shape[axis:])))


@infers("Squeeze")
def squeeze(site: Site) -> Fact:
    shape = site.shape()
    if site.has(1) and site.ints(1):
        axes = {site.axis(axis, len(shape)) for axis in site.ints(1)}
        for axis in sorted(axes):
            site.same(shape[axis], 1)
    else:
        axes = {axis for axis, size in enumerate(shape) if known(dims.equal(size, 1))}
    return _reshaped(site, tuple(size for axis, size in enumerate(shape) if axis not in axes))


@infers("Unsqueeze")
def unsqueeze(site: Site) -> Fact:
    shape, axes = list(site.shape()), site.ints(1)
    for axis in sorted([site.axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return _reshaped(site, tuple(shape))


@infers("Transpose")
def transpose(site: Site) -> Fact:
    perm = site.attr("perm")
    shape = site.unknowns(len(perm)) if perm and site[0].shape is None else site.shape()
    order = tuple(perm or reversed(range(len(shape))))
    if len(order) != len(shape):
        raise NotInferable
    return moved(site[0], tuple(shape[axis] for axis in order), lambda array: array.transpose(order))


@infers("Expand")
def expand(site: Site) -> Fact:
    shape = site.broadcast([site.shape(), site.dims(1)])
    return moved(site[0], shape, lambda array: np.broadcast_to(array, known(all_known(shape))))


@infers("Tile")
def tile(site: Site) -> Fact:
    shape = tuple(size * repeats for size, repeats in zip(site.shape(), site.dims(1), strict=True))
    if site[1].ints is None:
        return Fact(shape=shape, bounds=site[0].bounds)
    return moved(site[0], shape, lambda array: np.tile(array, site.ints(1)))


@infers("Concat")
def concat(site: Site) -> Fact:
    shapes = [known(fact.shape) for fact in site.facts]
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        raise NotInferable
    axis = site.axis(site.attr("axis"), len(shapes[0]))
    # onnxruntime does not hold an operand with no elements to the others' sizes.
    filled = [shape for shape in shapes if 0 not in shape] or shapes
    result = list(filled[0])
    for shape in filled[1:]:
        result = [size if index == axis else site.same(size, shape[index]) for index, size in enumerate(result)]
    result[axis] = sum((shape[axis] for shape in shapes[1:]), shapes[0][axis])
    content = None
    if all(fact.content is not None for fact in site.facts):
        content = tuple(np.concatenate([known(fact.content_array()) for fact in site.facts], axis).flat)
    return Fact(shape=tuple(result), content=content, bounds=join_bounds(site.facts))


@infers("Split")
def split(site: Site) -> list[Fact]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = site.axis(site.attr("axis"), len(shape))
    if site.has(1):
        given = site.constant(1)  # which may be too long for a fact
        sizes = site.dims(1) if given is None else tuple(given.ravel().tolist())
        site.same(sum(sizes[1:], sizes[0]), shape[axis])
    else:
        chunk = dims.ceil_div(shape[axis], count)
        sizes = (chunk,) * (count - 1) + (shape[axis] - chunk * (count - 1),)
    results = [Fact(shape=(*shape[:axis], size, *shape[axis + 1 :]), bounds=site[0].bounds) for size in sizes]
    if site[0].content is not None and (static := all_known(sizes)):
        parts = np.split(known(site[0].content_array()), np.cumsum(static)[:-1], axis)
        return [attrs.evolve(fact, content=tuple(part.flat)) for fact, part in zip(results, parts)]
    return results


@infers("Pad")
def pad(site: Site) -> Fact:
    shape, pads = list(site.shape()), site[1].content
    if pads is None:
        return Fact(shape=site.unknowns(len(shape), site[1]))
    axes = [site.axis(axis, len(shape)) for axis in site.ints(3)] if site.has(3) else range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if site.attr("mode") == "reflect" and (before, after) != (0, 0):
            site.at_least(shape[axis] - 1, dims.maximum(before, after))
        elif site.attr("mode") != "constant" and (dims.at_most(1, before) or dims.at_most(1, after)):
            site.at_least(shape[axis], 1)
        shape[axis] = shape[axis] + before + after
        site.at_least(shape[axis], 0)
    fill = [site[2] if site.has(2) else Fact(bounds=(0, 0))] if site.attr("mode") == "constant" else []
    content = None
    if fill and len(shape) == 1 and site[0].content and (amounts := site[1].ints) and min(amounts) >= 0:
        element = fill[0].content if site.has(2) else (0,)
        if element and max(amounts) <= MAX_CONTENT:
            content = element * amounts[0] + site[0].content + element * amounts[1]
    return Fact(shape=tuple(shape), content=content, bounds=join_bounds([site[0], *fill]))


@infers("DepthToSpace")
def depth_to_space(site: Site) -> Fact:
    (batch, channels, height, width), block = site.shape(), site.attr("blocksize")
    site.same(channels % block**2, 0)
    return Fact(shape=(batch, channels // block**2, height * block, width * block), bounds=site[0].bounds)


@infers("SpaceToDepth")
def space_to_depth(site: Site) -> Fact:
    (batch, channels, height, width), block = site.shape(), site.attr("blocksize")
    site.same(height % block, 0)
    site.same(width % block, 0)
    return Fact(shape=(batch, channels * block**2, height // block, width // block), bounds=site[0].bounds)


@infers("Trilu ReverseSequence")
def same_elements_or_zero(site: Site) -> Fact:
    site.line_up(*(fact.shape for fact in site.facts))
    return Fact(shape=site[0].shape, bounds=join_bounds([site[0], Fact(bounds=(0, 0))]))
