"""Data-dependent shapes inside a Loop that end in an output of fixed size.

Mask R-CNN resizes each mask to its box, crops it, and surrounds it with zeros; Keypoint R-CNN resizes each heatmap to
its box, and finds the peak. A Loop cannot hold those tensors, so only what is read of them is computed: each position
is traced back to the elements that it comes from.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.parallel_axes import lanes
from trtc.ir.dtypes import FLOATS, I64, INT32_MAX
from trtc.ir.nodes import attribute, describe, op_of, operand, operands, producer, subgraphs
from trtc.ir.traits import UNARY
from trtc.lowering.subgraphs import Loop, make_loop
from trtc.lowering.tensor_ops import along, clamped, from_front, gathered_or_filled, positions, rank_of
from trtc.passes.ops.resize import resized_at
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

Places: TypeAlias = Mapping[int, ir.Value]  # a vector of positions for each of some axes
_TILE = 128  # elements along each axis
_AXIS_BY_AXIS = frozenset({*UNARY, "Cast", "Clip", "Gather", "Identity", "Squeeze", "Transpose", "Unsqueeze"})


@legalize(
    "Loop",
    example="""(x: f32[1, 4], ends: i64[n, 1] in 0..4) => Loop(n, true, x, body={i, go, rows => go,
        Concat(rows, Concat(Slice(x, Gather(ends, i), [4], [1]), Slice(x, [0], Gather(ends, i), [1]), axis=1), axis=0)
    })""",
)
def paste_on_canvas(b: Edit, node: ir.Node) -> Results:
    """Compute what a Loop appends by gathers at fixed sizes, without its data-dependent intermediate tensors."""
    for initial, concat in Loop.of(node).appends("Concat"):
        b.move_before(concat)
        tracer, growing = _Tracer(b, b.graph), attribute(concat, "axis") % rank_of(b, initial)
        for position, part in enumerate(operands(concat)[1:], 1):
            sizes = {axis: b.shape(initial)[axis] for axis, size in enumerate(b.shape(part)) if _is_data(size)}
            if sizes and growing not in sizes and not any(map(_is_data, sizes.values())):
                b.set_operand(concat, position, tracer.read(part, {axis: positions(b, n) for axis, n in sizes.items()}))
    return None


@legalize(
    "Loop",
    example="""(x: f32[n, 4, 4], k: i64[n, 2] in 1..400) => Loop(n, true, body={i: i64, go => go,
        ArgMax(Reshape(Resize(Gather(x, i), none, none, Gather(k, i), mode="cubic"), [-1]))})""",
)
def peak_by_tiles(b: Edit, node: ir.Node) -> Results:
    """Search a tensor of data-dependent size one tile at a time, and compute only the elements gathered from it."""
    body = Loop.of(node).body
    tracer = _Tracer(b, body)
    ends = [each for each in body if tracer.shrinks(each)]
    if any(each.op_type == "ArgMax" for each in ends):
        for each in ends:
            b.move_before(each)
            b.replace(each.outputs[0], tracer.plain(each.outputs[0]))
    return None


def _is_data(size: Dim) -> bool:
    return dims.origin_of([size]) == Origin.DATA


@attrs.frozen
class _Tracer:
    b: Builder
    body: ir.Graph
    _plain: dict[ir.Value, ir.Value] = attrs.field(factory=dict)
    _sizes: dict[tuple[ir.Value, int], ir.Value] = attrs.field(factory=dict)

    def read(self, x: ir.Value, at: Places) -> ir.Value:
        """`x` at these positions, on every data-dependent axis. A position outside `x` gives any value."""
        b = self.b
        if (node := self._source(x)) is None:
            return functools.reduce(lambda y, axis: gathered_or_filled(b, y, axis, at[axis]), at, self.plain(x))
        if any(_is_data(size) and axis not in at for axis, size in enumerate(b.shape(x))):
            raise Decline(f"all of an axis of {describe(node)} is read, and its size depends on data")
        if node.op_type == "ConstantOfShape":
            return b.copy(node, [[b.shape(at[i])[0] if i in at else size for i, size in enumerate(b.shape(x))]])[0]
        if node.op_type == "Resize":
            return resized_at(b, node, at)
        if node.op_type == "Slice":
            moves = {axis: first for axis, (first, _) in self._windows(node).items()}
            wanted = {**{axis: positions(b, b.shape(x)[axis]) for axis in moves.keys() - at.keys()}, **at}
            return self.read(operands(node)[0], {i: b.Add(p, moves[i]) if i in moves else p for i, p in wanted.items()})
        if node.op_type == "Concat":
            return self._read_joined(node, at)
        if node.op_type == "Gather" and _is_data(b.shape(node.inputs[0])[attribute(node, "axis")]):
            return self._read_gathered(node, at)
        source = self.read(operands(node)[0], {self._axis_before(node, axis): each for axis, each in at.items()})
        return b.copy(node, [source, *(each and self.plain(each) for each in node.inputs[1:])])[0]

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as a scalar that is computed without `x`."""
        if (x, axis) not in self._sizes:
            self._sizes[x, axis] = self._size(x, axis)
        return self._sizes[x, axis]

    def plain(self, value: ir.Value) -> ir.Value:
        """A value that depends on the traced tensors only through their sizes, computed without them."""
        b, node = self.b, value.producer()
        if node is None or node.graph is not self.body or subgraphs(node):
            return value
        if value not in self._plain:
            if node.op_type == "Shape" and self._source(x := operands(node)[0]):
                axes = range(rank_of(b, x))[attribute(node, "start") : attribute(node, "end")]
                self._plain[value] = b.Concat(*(b.Unsqueeze(self.size(x, axis), [0]) for axis in axes), axis=0)
            elif self.shrinks(node) and node.op_type in ("ArgMax", "Gather"):
                self._plain[value] = self._peak(node) if node.op_type == "ArgMax" else self._read_gathered(node, {})
            elif self._source(value):
                raise Decline(f"{describe(node)} has a data-dependent shape, and is not only pasted into the output")
            else:
                inputs = tuple(each and self.plain(each) for each in node.inputs)
                self._plain.update(zip(node.outputs, node.outputs if inputs == node.inputs else b.copy(node, inputs)))
        return self._plain[value]

    def shrinks(self, node: ir.Node) -> bool:
        """Whether the node reads a traced tensor, and gives one whose shape does not depend on data."""
        return any(map(self._source, operands(node))) and not any(map(self._source, node.outputs))

    def _read_gathered(self, node: ir.Node, at: Places) -> ir.Value:
        b, (x, indices) = self.b, operands(node)
        axis = attribute(node, "axis") % rank_of(b, x)
        if rank_of(b, indices) != 1:
            raise Decline(f"the indices of {describe(node)} are not a vector")
        wanted = from_front(b, b.cast(self.plain(indices), I64), self.size(x, axis))
        return self.read(x, {**at, axis: gathered_or_filled(b, wanted, 0, at[axis]) if axis in at else wanted})

    def _peak(self, node: ir.Node) -> ir.Value:
        """ArgMax over the last axes, which a Reshape may have merged. A tile repeats the elements at the edge."""
        b, (x,) = self.b, operands(node)
        lead = b.shape(x)[:-1]
        x = operands(merge)[0] if (merge := producer(x, "Reshape")) else x
        rank, dtype = rank_of(b, x), b.fact(x).dtype
        axes = list(range(len(lead), rank))
        sizes = {axis: self.size(x, axis) for axis in axes if b.shape(x)[axis] != 1}
        is_first_of_last = attribute(node, "axis") in (-1, len(lead)) and not attribute(node, "select_last_index")
        if not is_first_of_last or b.shape(x)[: len(lead)] != lead or dtype not in FLOATS or len(sizes) not in (1, 2):
            raise Decline(f"{describe(node)} is not the first maximum of floats along the last one or two axes")
        tiles = {axis: b.Div(b.Add(size, _TILE - 1), _TILE) for axis, size in sizes.items()}

        def search(inner: Builder, tile: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            at, numbers, tile = {}, inner.constant(0), inner.Reshape(tile, [1])
            for axis, size in sizes.items():
                tile, whole = inner.Div(tile, tiles[axis]), tile
                start = inner.Mul(inner.Sub(whole, inner.Mul(tile, tiles[axis])), _TILE)
                at[axis] = inner.Min(inner.Add(start, positions(inner, _TILE)), inner.Sub(size, 1))
                numbers = inner.Add(inner.Mul(numbers, size), along(inner, at[axis], axis, rank))
            values, (best, first) = _Tracer(inner, self.body).read(x, at), state
            top = inner.Max(inner.ReduceMax(values, axes), best)
            found = inner.ReduceMin(inner.Where(inner.Less(values, top), INT32_MAX, numbers), axes)
            return [inner.constant(True), top, inner.Where(inner.Less(best, top), found, inner.Min(found, first))]

        shape, lowest = [*lead, *[1] * len(axes)], np.finfo(dtype.numpy()).min
        initial = [b.Expand(lowest, shape), b.Expand(INT32_MAX, shape)]
        first = make_loop(b, functools.reduce(b.Mul, tiles.values()), b.constant(True), initial, search)[1]
        return b.reshape(first, b.shape(node.outputs[0]))

    def _source(self, x: ir.Value) -> ir.Node | None:
        """The node that gives `x`, if it is in the body and has a data-dependent shape."""
        node = x.producer()
        return node if node and node.graph is self.body and any(map(_is_data, self.b.shape(x))) else None

    def _size(self, x: ir.Value, axis: int) -> ir.Value:
        b, node, size = self.b, self._source(x), self.b.shape(x)[axis]
        if node is None or not _is_data(size):
            return b.Gather(b.Shape(x), axis) if _is_data(size) else b.constant(size)
        if node.op_type == "ConstantOfShape":
            return b.Gather(self.plain(operands(node)[0]), axis)
        if node.op_type == "Resize" and (sizes := operand(node, 3)) and attribute(node, "axes") is None:
            return b.Gather(self.plain(sizes), axis)
        if node.op_type == "Slice":
            window = self._windows(node).get(axis)
            return b.Max(b.Sub(window[1], window[0]), 0) if window else self.size(operands(node)[0], axis)
        if node.op_type == "Concat":
            parts = operands(node)[: None if axis == attribute(node, "axis") % rank_of(b, x) else 1]
            return functools.reduce(b.Add, (self.size(part, axis) for part in parts))
        return self.size(operands(node)[0], self._axis_before(node, axis))

    def _read_joined(self, node: ir.Node, at: Places) -> ir.Value:
        b, shape = self.b, self.b.shape(node.outputs[0])
        axis, (first, *others) = attribute(node, "axis") % len(shape), operands(node)
        place = at.get(axis) or positions(b, shape[axis])
        result = self.read(first, {**at, axis: place})
        for before, part in zip(operands(node), others):
            place = b.Sub(place, self.size(before, axis))
            is_earlier = along(b, b.Less(place, 0), axis, len(shape))
            result = b.Where(is_earlier, result, self.read(part, {**at, axis: place}))
        return result

    def _windows(self, node: ir.Node) -> dict[int, tuple[ir.Value, ir.Value]]:
        """Where a Slice starts and stops on each axis that it cuts."""
        b, (x, starts, ends, *_) = self.b, operands(node)
        if operand(node, 4) and set(b.ints(operand(node, 4))) != {1}:
            raise Decline(f"{describe(node)} skips elements")
        listed = b.ints(operand(node, 3)) if operand(node, 3) else range(len(b.fact(starts).content or ()))

        def position(bounds: ir.Value, index: int, axis: int) -> ir.Value:
            given, size = b.cast(b.Gather(self.plain(bounds), index), I64), self.size(x, axis)
            return b.Min(from_front(b, clamped(b, given, -INT32_MAX, INT32_MAX), size), size)

        axes = [axis % rank_of(b, x) for axis in listed]
        return {axis: (position(starts, at, axis), position(ends, at, axis)) for at, axis in enumerate(axes)}

    def _axis_before(self, node: ir.Node, axis: int) -> int:
        for lane in lanes(self.b.program.analysis, node):
            if op_of(node) in _AXIS_BY_AXIS and lane.results[0] == axis and lane.operands.keys() == {0}:
                return lane.operands[0]
        raise Decline(f"positions cannot be traced back through {describe(node)}")
