"""Gathers and scatters that address the batch's own axis, and still keep each sample to itself."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import product
from trtc.analysis.facts import all_known
from trtc.batch.layout import Batched, Layout
from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, constant_of, op_of, operand
from trtc.rewrite.builder import Builder, Decline
from trtc.support.arrays import Array


def addressed_axis(node: ir.Node, rank: int) -> int | None:
    """The axis of operand 0 that the first coordinate of operand 1 counts along."""
    if op_of(node) == "Gather":
        return int(attribute(node, "axis")) % rank
    return 0 if op_of(node) in ("GatherND", "ScatterND") and not attribute(node, "batch_dims") else None


def pick_constant(b: Builder, node: ir.Node, data: Batched, exported: int) -> Batched | None:
    """The elements that constant indices gather, in order, if they take the same ones of each sample.

    `x[0]` on a batch of one is such a node. So are a strided view of a flattened tensor, and `mask[arange(n), at]`.
    """
    axis, indices = data.layout.axis, constant_of(operand(node, 1))
    if indices is None or not indices.size or op_of(node) == "ScatterND":
        return None
    if addressed_axis(node, len(data.shape)) != axis or data.layout.outer != 1:
        return None
    coordinates: Array = indices.reshape(-1, 1 if op_of(node) == "Gather" else indices.shape[-1])
    end = axis + coordinates.shape[1]
    sizes = all_known(data.shape[axis:end])
    if sizes is None or 0 in sizes or len(coordinates) % exported:
        return None
    length = int(np.prod(sizes)) // exported
    flat = np.ravel_multi_index(tuple(coordinates.T), sizes, mode="wrap")
    rows = np.reshape(flat, (exported, -1)) - length * np.arange(exported)[:, None]
    if (rows != rows[0]).any() or rows.max() >= length:
        return None
    lead, tail = data.shape[:axis], data.shape[end:]
    picked = b.Gather(b.reshape(data.value, (*lead, data.samples, length, *tail)), rows[0], axis=axis + 1)
    return attrs.evolve(data, value=picked, shape=(*lead, exported, rows.shape[1], *tail), layout=Layout(axis))


def offset_by_sample(b: Builder, node: ir.Node, operands: Sequence[Batched]) -> Batched:
    """For an export at batch 1, where any index stays within the one sample: move each sample's indices to its own."""
    data, indices, *updates = operands
    axis, samples = addressed_axis(node, len(data.shape)) or 0, data.samples
    length = data.shape[axis]
    table = data.moved(b, data.shape, Layout(axis, inner=length))
    at, *new = (each.moved(b, (1, *each.shape), Layout(0)).value for each in (indices, *updates))
    # Only the first coordinate changes: a negative one is counted from the front, and then the sample's start is added.
    depth = 1 if op_of(node) == "Gather" else indices.shape[-1]
    if not isinstance(depth, int):
        raise Decline("the number of coordinates in its indices is not fixed")
    starts = b.reshape(b.Range(b.constant(0), samples, 1), (samples, *[1] * len(indices.shape)))
    at = b.cast(at, I64)
    wrapped = b.Add(starts, b.cast(b.Less(at, 0), I64))
    steps = [length, *[0] * (depth - 1)]
    (result,) = b.copy(node, [table.value, b.Add(at, b.Mul(wrapped, steps)), *new])
    if updates:
        return attrs.evolve(table, value=result)
    shape = b.shape(result)
    flat = (*shape[:axis], 1, product(shape[axis + 1 :]))
    return attrs.evolve(table, value=result, shape=flat, layout=Layout(axis))
