"""Scatters with a reduction. TensorRT has no atomic update, so the updates that collide are combined first."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import FLOATS, I64, LIMITS
from trtc.ir.nodes import attribute, operands
from trtc.lowering.subgraphs import repeated
from trtc.lowering.tensor_ops import expected_size, extreme, from_front, moved, padded, positions, sliced
from trtc.passes.data_dependent.padded_rows import coordinates
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.targets.legality import MAX_RANK

_MAX_COMPARED = 1 << 22  # elements in the table of which update goes where
_MAX_CHUNK = 256  # updates a round: fewer make more rounds, each of which copies the data; more make a larger table
_OPERATORS = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}


def _nd_from_front(b: Builder, node: ir.Node) -> ir.Value:
    data, indices = operands(node)[:2]
    skipped, depth = attribute(node, "batch_dims", 0), b.shape(indices)[-1]
    if not isinstance(depth, int):
        raise Decline("the length of an index is not static")
    return from_front(b, b.cast(indices, I64), list(b.shape(data)[skipped : skipped + depth]))


@legalize("ScatterElements", "ScatterND", "GatherND", example="(x: f32[4, 3]) => GatherND(x, [[-1], [2]])")
def indices_from_front(b: Edit, node: ir.Node) -> Results:
    """Count negative indices from the front."""
    data, indices, *updates = operands(node)
    if "reduction" in node.attributes:
        return None
    if node.op_type == "ScatterElements":
        plain = from_front(b, indices, b.shape(data)[attribute(node, "axis")])
    else:
        plain = _nd_from_front(b, node)
    return None if plain is indices else b.copy(node, [data, plain, *updates])


@legalize("ScatterElements", example='(x: f32[2], u: f32[3]) => ScatterElements(x, [1, 0, 1], u, reduction="max")')
def scatter_elements_reduction(b: Edit, node: ir.Node) -> Results:
    """Combine the updates that go to one place, and then apply them."""
    if attribute(node, "reduction") not in _OPERATORS:
        return None
    axis = attribute(node, "axis")
    data, indices, updates = (moved(b, each, axis, 0) for each in operands(node))
    places = from_front(b, b.cast(indices, I64), b.shape(data)[0])
    return moved(b, _scattered(b, attribute(node, "reduction"), data, places, updates), 0, axis)


@legalize("ScatterND", example='(x: f32[3, n], u: f32[2, n]) => ScatterND(x, [[1], [-2]], u, reduction="add")')
def scatter_nd_reduction(b: Edit, node: ir.Node) -> Results:
    """Combine the updates that go to one row, and then apply them."""
    if attribute(node, "reduction") not in _OPERATORS:
        return None
    (data, _, updates), indices = operands(node), _nd_from_front(b, node)
    shape, (*lead, depth) = b.shape(data), b.shape(indices)
    assert isinstance(depth, int)
    count, rest = dims.product(lead), shape[depth:]
    strides = [dims.product(shape[axis + 1 : depth]) for axis in range(depth)]
    is_small = dims.at_most(1, count) and expected_size(b, count * dims.product(shape)) <= _MAX_COMPARED
    merges = any(map(_merges_dynamic, (lead, shape[:depth], rest)))
    if merges and is_small and lead and depth and len(shape) + len(lead) <= MAX_RANK:
        return _scattered_in_shape(b, attribute(node, "reduction"), data, indices, updates, strides)
    row = rest if _merges_dynamic(rest) else (dims.product(rest),)
    places = b.Max(b.ReduceSum(b.Mul(indices, strides), [len(lead)]), 0)
    places, updates = _listed(b, places, lead, [1] * len(row)), _listed(b, updates, lead, row)
    table = b.reshape(data, (dims.product(shape[:depth]), *row))  # it is only read from and written to
    return b.reshape(_scattered(b, attribute(node, "reduction"), table, places, updates), shape)


def _listed(b: Edit, x: ir.Value, lead: Sequence[Dim], row: Sequence[Dim]) -> ir.Value:
    """`x` with its `lead` axes as one, and the others as `row`, with no Reshape that merges a dynamic dimension."""
    count = dims.product(lead)
    if _merges_dynamic(lead):
        x = b.GatherND(x, b.Concat(*coordinates(b, positions(b, count, 0, 2), lead), axis=1))
    return b.reshape(x, (count, *row))


def _merges_dynamic(sizes: Sequence[Dim]) -> bool:
    return sum(size != 1 for size in sizes) > 1 and not all(isinstance(size, int) for size in sizes)


def _neutral(reduction: str, dtype: ir.DataType) -> float:
    if dtype not in FLOATS and dtype not in LIMITS:
        raise Decline("the type of the data is not a number")
    return {"add": 0, "mul": 1}.get(reduction, extreme(dtype, largest=reduction == "min"))


def _scattered_in_shape(
    b: Edit, reduction: str, data: ir.Value, indices: ir.Value, updates: ir.Value, strides: Sequence[Dim]
) -> ir.Value:
    """ScatterND with no Reshape: TensorRT 8.5 compares wrongly after one that merges a dynamic dimension."""
    shape, depth, lead = b.shape(data), len(strides), len(b.shape(indices)) - 1
    (apply, reduce), neutral = _OPERATORS[reduction], _neutral(reduction, b.fact(data).dtype)
    rank = len(shape) + lead  # the table's axes: those that are indexed, those of the indices, and the rest
    offsets = (b.Mul(positions(b, shape[axis], axis, rank), stride) for axis, stride in enumerate(strides))
    places = b.ReduceSum(b.Mul(indices, list(strides)), [lead], keepdims=0)
    places = b.Unsqueeze(places, [*range(depth), *range(depth + lead, rank)])
    table = b.Where(b.Equal(functools.reduce(b.Add, offsets), places), updates, neutral)
    return b.op(apply, data, b.op(reduce, table, list(range(depth, depth + lead)), keepdims=0))


def _scattered(b: Edit, reduction: str, data: ir.Value, places: ir.Value, updates: ir.Value) -> ir.Value:
    """ScatterElements on axis 0. `places` broadcasts to `updates`."""
    (rows, *widths), (count, *lanes), dtype = b.shape(data), b.shape(updates), b.fact(data).dtype
    (apply, reduce), neutral = _OPERATORS[reduction], _neutral(reduction, dtype)

    def totals(b: Builder, wanted: ir.Value, places: ir.Value, updates: ir.Value) -> ir.Value:
        """For each of `wanted`, all the updates that go there, combined."""
        matches = b.Equal(b.Unsqueeze(wanted, [1]), b.Unsqueeze(places, [0]))
        return b.op(reduce, b.Where(matches, b.Unsqueeze(updates, [0]), neutral), [1], keepdims=0)

    if (
        widths == lanes
        and dims.at_most(1, count)
        and expected_size(b, rows * count * dims.product(lanes)) <= _MAX_COMPARED
    ):
        return b.op(apply, data, totals(b, positions(b, rows, 0, 1 + len(lanes)), places, updates))

    affordable = math.isqrt(_MAX_COMPARED // max(expected_size(b, dims.product(lanes)), 1))
    chunk = max(min(_MAX_CHUNK, affordable, expected_size(b, count)), 1)
    rounds = dims.maximum(dims.ceil_div(count, chunk), 1)
    # What fills the last chunk is a neutral update to row 0.
    place_chunks, update_chunks = (
        b.reshape(padded(b, each, 0, 0, rounds * chunk - count, fill), (rounds, chunk, *b.shape(each)[1:]))
        for each, fill in ((places, 0), (updates, neutral))
    )

    def step(inner: Builder, index: ir.Value, so_far: ir.Value) -> ir.Value:
        here = inner.Max(inner.Gather(place_chunks, index), 0)
        every = inner.Expand(here, [chunk, *lanes])
        combined = totals(inner, here, here, inner.Gather(update_chunks, index))
        # Updates that collide now write the same value, so their order no longer matters.
        return inner.ScatterElements(so_far, every, inner.op(apply, inner.GatherElements(so_far, every), combined))

    if (lacking := chunk - dims.interval(rows)[0]) <= 0:
        return repeated(b, rounds, data, step)
    # In a loop, TensorRT takes no more updates than there are rows.
    return sliced(b, repeated(b, rounds, padded(b, data, 0, 0, lacking), step), 0, 0, rows)
