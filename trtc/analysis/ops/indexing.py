"""Operators that pick elements, or put them, by position."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, infers, known
from trtc.analysis.dims import MAX_SIZE, Dim, Origin
from trtc.analysis.facts import Fact, Shape, all_known, join_bounds
from trtc.analysis.ops.layout import moved
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import attribute, op_of, operands, producer
from trtc.ir.traits import KEEPS_ELEMENTS
from trtc.support.arrays import Array

FAR = 10**9  # no axis is this long; tf2onnx writes it for "to the end"
_PASS_INDICES = ("Cast", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_KEEPS_ELEMENTS = KEEPS_ELEMENTS - {"Transpose"} | {"Cast"}
_MAX_STEPS = 32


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


def _from_front(size: Dim, index: Dim) -> Dim:
    """A bound that changes sign with the inputs' sizes, as a centre crop's does, as one that is never negative."""
    least, most = dims.interval(index)
    if not least < 0 <= most or dims.origin_of([index]) > Origin.SHAPE or not dims.follows_inputs(size, index):
        return index
    return dims.maximum(index + size * dims.is_negative(index), 0)


@infers("Slice")
def slice_(site: Site) -> Fact:
    shape, starts, ends = list(site.shape()), site.dims(1), site.dims(2)
    axes = site[3].ints if site.has(3) else range(len(starts))
    if axes is None:
        return Fact(shape=site.unknowns(len(shape), *site.facts[1:]), bounds=site[0].bounds)
    steps = site.dims(4) if site.has(4) else (1,) * len(starts)
    picks: dict[int, slice] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = site.axis(axis, len(shape))
        if isinstance(step, int) and step > 0:
            start, end = _from_front(shape[axis], start), _from_front(shape[axis], end)
        extent = slice_extent(shape[axis], start, end, step) if isinstance(step, int) else None
        if extent is None:
            shape[axis] = site.unknown(dims.origin_of([start, end, step]), hi=dims.largest(shape[axis]))
            continue
        shape[axis] = extent[1]
        if (static := all_known(extent)) and isinstance(step, int):
            stop = static[0] + static[1] * step
            picks[axis] = slice(static[0], stop if stop >= 0 else None, step)
    if len(picks) < len(starts) or site[0].content is None:
        return Fact(shape=tuple(shape), bounds=site[0].bounds)
    index = tuple(picks.get(axis, slice(None)) for axis in range(len(shape)))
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
    """An axis must be as long as its positions reach, where that follows from sizes, as in `table[arange(n)]`."""
    if (last := _greatest_element(site, positions)) is not None:
        site.analysis.namesakes.cover(size, last + 1)
        site.at_least(*dims.cancelled(*map(site.analysis.namesakes.renamed, (size, last + 1))))


def _greatest_element(site: Site, value: ir.Value, steps: int = _MAX_STEPS) -> Dim | None:
    """The largest element of an increasing Range, through reshapes, sums and positive factors, which keep it last."""
    node, fact = value.producer(), site.analysis.fact(value)
    if fact.dtype not in (I32, I64) or fact.size is None or not dims.at_most(1, fact.size):
        return None
    if (only := _scalar(site, value)) is not None or node is None or not steps:
        return only
    sources = operands(node)
    scalars = [_scalar(site, source) for source in sources]
    match op_of(node), scalars:
        case "Range", [start, _, step] if start is not None and step is not None and dims.at_most(1, step):
            return start + (fact.size - 1) * step
        case "Add", _:
            left, right = (_greatest_element(site, source, steps // 2) for source in sources)
            return None if left is None or right is None else left + right
        case "Mul", [None, factor] | [factor, None] if factor is not None and dims.at_most(0, factor):
            last = _greatest_element(site, sources[scalars.index(None)], steps - 1)
            return None if last is None else last * factor
        case op, _ if op in _KEEPS_ELEMENTS:
            return _greatest_element(site, sources[0], steps - 1)
    return None


def _scalar(site: Site, value: ir.Value) -> Dim | None:
    content = site.analysis.fact(value).content
    return content[0] if content and len(content) == 1 else None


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
    indices, skipped = known(site.node.inputs[1]), site.attr("batch_dims")
    shape = (*lead, *site.shape()[skipped + used :])
    site.line_up(site.shape()[:skipped], lead[:skipped])
    _line_up_with_mask(site, site.shape()[skipped : skipped + used])
    joined = producer(indices, "Concat")
    is_stacked = joined is not None and attribute(joined, "axis") in (-1, len(lead))
    coordinates = operands(joined) if joined and is_stacked else [indices]
    if len(coordinates) == used:
        for size, positions in zip(site.shape()[skipped:], coordinates):
            _require_room(site, size, positions)
    if site[1].ints is None or skipped:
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


@infers("NonZero")
def non_zero(site: Site) -> Fact:
    shape = site.shape()
    count = site.unknown(Origin.DATA, hi=dims.largest(site[0].size))
    return Fact(I64, (max(len(shape), 1), count), bounds=(0, max([1, *map(dims.largest, shape)]) - 1))


@infers("Compress")
def compress(site: Site) -> Fact:
    count = site.unknown(Origin.DATA, hi=dims.largest(site[1].size))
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
    most = dims.largest(shape[axis])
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
        most = dims.largest(scores[0] * scores[1] * dims.minimum(scores[2], dims.maximum(limit[0], 0)))
    return Fact(I64, (site.unknown(Origin.DATA, hi=most), 3), bounds=(0, MAX_SIZE))
