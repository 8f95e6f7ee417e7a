"""Operators that make a tensor from sizes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, infers, known
from trtc.analysis.facts import MAX_CONTENT, Fact, constant_fact
from trtc.analysis.ops.layout import moved
from trtc.ir.dtypes import F32, I64, LIMITS
from trtc.support.arrays import Array


@infers("Shape")
def shape_of(site: Site) -> Fact:
    if site[0].shape is None:
        return Fact(I64, site.unknowns(1), bounds=(0, dims.MAX_SIZE))
    sizes = site.shape()[site.attr("start") : site.attr("end")]
    return Fact(I64, (len(sizes),), sizes)


@infers("Size")
def size_of(site: Site) -> Fact:
    size = site[0].size
    return Fact(I64, (), None if size is None else (size,), (0, LIMITS[I64][1]))


@infers("ConstantOfShape")
def constant_of_shape(site: Site) -> Fact:
    value = site.attr("value")
    fill = Fact(F32, bounds=(0.0, 0.0)) if value is None else constant_fact(value)
    return Fact(fill.dtype, site[0].content, bounds=fill.bounds)


@infers("Range")
def range_(site: Site) -> Fact:
    if any(fact.content is None for fact in site.facts):
        return Fact(shape=site.unknowns(1, *site.facts))
    (start,), (limit,), (step,) = site.dims(0), site.dims(1), site.dims(2)
    first, last = dims.interval(start), dims.interval(limit)
    if dims.at_most(1, step):
        length, bounds = dims.ceil_div(limit - start, step), (first[0], max(first[0], last[1] - 1))
    elif dims.at_most(step, -1):
        length, bounds = dims.ceil_div(start - limit, -step), (min(first[1], last[0] + 1), first[1])
    else:
        return Fact(shape=site.unknowns(1, *site.facts))
    length = dims.maximum(length, 0)
    listed = isinstance(length, int) and length <= MAX_CONTENT
    content = tuple(start + step * index for index in range(length)) if isinstance(length, int) and listed else None
    return Fact(shape=(length,), content=content, bounds=bounds)


@infers("OneHot")
def one_hot(site: Site) -> Fact:
    shape = list(site.shape())
    depth = site[1].content[0] if site[1].content else None
    if (constant := site.constant(1)) is not None:
        depth = int(constant.item())
    axis = site.axis(site.attr("axis"), len(shape) + 1)
    shape.insert(axis, site.unknown(site[1]) if depth is None else depth)
    if site[0].ints is None or not isinstance(depth, int):
        return Fact(shape=tuple(shape), bounds=site[2].bounds)

    def place(values: Array) -> Array:
        indices = known(site[0].content_array()).astype(np.int64)[..., None]
        is_hot = np.where(indices < 0, indices + depth, indices) == np.arange(depth)
        return np.where(np.moveaxis(is_hot, -1, axis), values[1:], values[:1])

    return moved(site[2], tuple(shape), place)


@infers("RandomNormalLike RandomUniformLike EyeLike Bernoulli")
def like(site: Site) -> Fact:
    return Fact(ir.DataType(site.attr("dtype") or site[0].dtype), site[0].shape)


@infers("RandomNormal RandomUniform")
def random(site: Site) -> Fact:
    return Fact(ir.DataType(site.attr("dtype")), tuple(known(site.attr("shape"))))
