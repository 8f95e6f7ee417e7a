"""Operators that pick elements, or put them, by position."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, infers, known
from trtc.analysis.dims import MAX_SIZE, Dim, Origin
from trtc.analysis.facts import Fact, Shape, all_known, join_bounds
from trtc.analysis.index_bounds import greatest_element
from trtc.analysis.ops.layout import moved
from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, operands, producer
from trtc.support.arrays import Array

FAR = 10**9  # no axis is this long; tf2onnx writes it for "to the end"
_PASS_INDICES = ("Cast", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def slice_extent(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim] | None:
    """The first position and the length of a Slice along one axis; None if the sign of a bound is unknown."""
    first = _position(size, start, 0, size if step > 0 else size - 1)
    # onnxruntime reads the largest integer as "to the far end" in either direction.
    backwards_to_end = step < 0 and end in (MAX_SIZE, 2**63 - 1)
    last = -1 if backwards_to_end else _position(size, end, 0 if step > 0 else -1, size if step > 0 else size - 1)
    if first is None or last is None:
        return None
    span = last - first if step > 0 else first - last
    return first, dims.ceil_div(span if span == size else dims.maximum(span, 0), abs(step))


def _position(size: Dim, index: Dim, lo: Dim, hi: Dim) -> Dim | None:
    least, most = dims.interval(index)
    if least >= FAR or index == size:
        return hi
    if index == 0 and hi == size:
        return 0
    if least >= 0:
        return dims.minimum(index, hi)
    if most < 0:
        return dims.minimum(lo if most <= -FAR else dims.maximum(index + size, lo), hi)
    return None


@infers("Slice")
def slice_(site: Site) -> Fact:
    shape, starts, ends = list(site.shape()), site.dims(1), site.dims(2)
    axes = site[3].ints if site.has(3) else range(len(starts))
    if axes is None:
        return Fact(shape=site.unknowns(len(shape), *site.facts[1:]), bounds=site[0].bounds)
    steps = site.dims(4) if site.has(4) else (1,) * len(starts)
    picks: dict[int, range] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = site.axis(axis, len(shape))
        extent = slice_extent(shape[axis], start, end, step) if isinstance(step, int) else None
        if extent is None:
            most = min(dims.interval(shape[axis])[1], MAX_SIZE)
            shape[axis] = site.unknown(dims.origin_of([start, end, step]), hi=most)
            continue
        shape[axis] = extent[1]
        if (static := all_known(extent)) and isinstance(step, int):
            picks[axis] = range(static[0], static[0] + static[1] * step, step)
    if len(picks) < len(starts) or site[0].content is None:
        return Fact(shape=tuple(shape), bounds=site[0].bounds)
    index = tuple(
        slice(picks[axis].start, picks[axis].stop if picks[axis].stop >= 0 else None, picks[axis].step)
        if axis in picks
        else slice(None)
        for axis in range(len(shape))
    )
    return moved(site[0], tuple(shape), lambda array: array[index])


@infers("Gather")
def gather(site: Site) -> Fact:
    shape, indices = site.shape(), site[1]
    axis = site.axis(site.attr("axis"), len(shape))
    result = (*shape[:axis], *site.shape(1), *shape[axis + 1 :])
    _line_up_with_mask(site, shape[axis : axis + 1])
    if indices.origin == Origin.CONSTANT and indices.bounds and indices.content:
        site.at_least(shape[axis], int(max(indices.bounds[1] + 1, -indices.bounds[0])))
    else:
        _require_room(site, shape[axis], known(site.node.inputs[1]))
    if indices.ints is None:
        return Fact(shape=result, bounds=site[0].bounds)
    return moved(site[0], result, lambda array: array.take(site.ints(1), axis) if site.ints(1) else array[:0])


def _line_up_with_mask(site: Site, indexed: Shape) -> None:
    """In `x[mask]`, the axes that are indexed are those of the mask."""
    indices = site.node.inputs[1]
    while site.analysis.namesakes and (node := producer(indices, *_PASS_INDICES)):
        indices = node.inputs[0]
    if non_zero := producer(indices, "NonZero"):
        site.line_up(indexed, Site(site.analysis, non_zero)[0].shape)


def _require_room(site: Site, size: Dim, positions: ir.Value) -> None:
    if (last := greatest_element(site.analysis, positions)) is not None:
        site.analysis.namesakes.cover(size, last + 1)
        site.at_least(*dims.cancelled(*map(site.analysis.namesakes.renamed, (size, last + 1))))


def _line_up_other_axes(site: Site) -> None:
    """Off its axis, an Elements operator pairs the positions of the data with those of the indices."""
    for axis, (size, count) in enumerate(zip(data := site[0].shape or (), site[1].shape or ())):
        if axis != site.axis(site.attr("axis"), len(data)):
            site.line_up([size], [count])


@infers("GatherElements")
def gather_elements(site: Site) -> Fact:
    _line_up_other_axes(site)
    if site[1].ints is None:
        return Fact(shape=site.shape(1), bounds=site[0].bounds)
    return moved(site[0], site.shape(1), lambda array: array[_addressed(site)])


@infers("GatherND")
def gather_nd(site: Site) -> Fact:
    *lead, depth = site.shape(1)
    (used,) = known(all_known([depth]))
    shape = (*lead, *site.shape()[site.attr("batch_dims") + used :])
    indices, skipped = known(site.node.inputs[1]), site.attr("batch_dims")
    site.line_up(site.shape()[:skipped], lead[:skipped])
    _line_up_with_mask(site, site.shape()[skipped : skipped + used])
    joined = producer(indices, "Concat")
    is_stacked = joined is not None and attribute(joined, "axis") in (-1, len(lead))
    coordinates = operands(joined) if joined and is_stacked else [indices]
    if len(coordinates) == used:
        for size, positions in zip(site.shape()[skipped:], coordinates):
            _require_room(site, size, positions)
    if site[1].ints is None or site.attr("batch_dims"):
        return Fact(shape=shape, bounds=site[0].bounds)
    return moved(site[0], shape, lambda array: array[_addressed(site)])


@infers("ScatterND ScatterElements")
def scatter(site: Site) -> Fact:
    accumulates = site.attr("reduction") in ("add", "mul")
    content = None
    if site.node.op_type == "ScatterElements":
        _line_up_other_axes(site)
        _require_updates(site, site[1].shape)
    elif (data := site[0].shape) and (indices := site[1].shape) and isinstance(depth := indices[-1], int):
        _line_up_with_mask(site, data[:depth])
        _require_updates(site, indices[:-1] + data[depth:])
    if site[0].content and site[1].ints and site[2].content and site.attr("reduction") == "none":
        array, updates = known(site[0].content_array()), known(site[2].content_array())
        array[_addressed(site)] = updates if updates.ndim else updates.item()
        content = tuple(array.flat)
    return Fact(shape=site[0].shape, content=content, bounds=None if accumulates else join_bounds([site[0], site[2]]))


def _require_updates(site: Site, shape: Shape | None) -> None:
    for sizes in zip(shape or (), site[2].shape or ()):
        site.same(*sizes)


def _addressed(site: Site) -> tuple[Array, ...]:
    """The known indices of an ND or Elements operator, as numpy takes them."""
    indices = known(site[1].content_array()).astype(np.int64)
    if site.node.op_type.endswith("ND"):
        return tuple(np.moveaxis(indices, -1, 0))
    grid: list[Array] = [*np.indices(indices.shape, sparse=True)]
    grid[site.attr("axis")] = indices
    return tuple(grid)


def _largest(size: Dim | None) -> int:
    return MAX_SIZE if size is None else min(dims.interval(size)[1], MAX_SIZE)


@infers("NonZero")
def non_zero(site: Site) -> Fact:
    shape = site.shape()
    count = site.unknown(Origin.DATA, hi=_largest(site[0].size))
    return Fact(I64, (max(len(shape), 1), count), bounds=(0, max([1, *map(_largest, shape)]) - 1))


@infers("Compress")
def compress(site: Site) -> Fact:
    count = site.unknown(Origin.DATA, hi=_largest(site[1].size))
    if site.attr("axis") is None:
        site.line_up([dims.product(site[0].shape or ())], site[1].shape)
        return Fact(shape=(count,), bounds=site[0].bounds)
    shape = site.shape()
    axis = site.axis(site.attr("axis"), len(shape))
    site.line_up([shape[axis]], site[1].shape)
    return Fact(shape=(*shape[:axis], count, *shape[axis + 1 :]), bounds=site[0].bounds)


@infers("Unique")
def unique(site: Site) -> list[Fact]:
    shape = site.shape() if site.attr("axis") is not None else (dims.product(site.shape()),)
    axis = site.axis(site.attr("axis", 0), len(shape))
    most = _largest(shape[axis])
    count = site.unknown(Origin.DATA, hi=most)
    values = Fact(shape=(*shape[:axis], count, *shape[axis + 1 :]), bounds=site[0].bounds)
    return [values, *(Fact(I64, (size,), bounds=(0, most)) for size in (count, shape[axis], count))]


@infers("NonMaxSuppression")
def non_max_suppression(site: Site) -> Fact:
    most = MAX_SIZE
    if (boxes := site[0].shape) and (scores := site[1].shape):
        site.same(boxes[0], scores[0])
        site.same(boxes[1], scores[2])
    if (scores := site[1].shape) and site.has(2) and (limit := site[2].content):
        most = _largest(scores[0] * scores[1] * dims.minimum(scores[2], dims.maximum(limit[0], 0)))
    return Fact(I64, (site.unknown(Origin.DATA, hi=most), 3), bounds=(0, MAX_SIZE))
