"""Joining pieces whose lengths depend on data, with no tensor of such a length but the result.

A piece is a slice of a tensor of known shape, or that tensor repeated. So the tensors are joined whole, and the
result's rows are gathered from them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.parallel_axes import lanes
from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, describe, is_random, op_of, operands
from trtc.ir.traits import RESHAPES
from trtc.lowering.subgraphs import concatenate
from trtc.lowering.tensor_ops import slice_operands
from trtc.passes.control_flow.speculation import may_fail
from trtc.passes.data_dependent.cut_stages import slice_position
from trtc.passes.data_dependent.padded_rows import sums_before
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit

_MAX_DEPTH = 100
_MANY_LENGTHS = 3  # fewer are read back one by one, which keeps them related to other sizes


@attrs.frozen
class Piece:
    """The first `count` rows of `rows` along some axis. If it `repeats`, they start again once they run out."""

    rows: ir.Value
    count: ir.Value  # int64[1]
    repeats: bool


@attrs.define
class Pieces:
    """Builds the `Piece` of a value. `is_ragged` tells the sizes that its rows may not have."""

    b: Builder
    is_ragged: Callable[[Dim], bool]
    _known: dict[tuple[ir.Value, int], Piece] = attrs.field(factory=dict)
    _depth: int = 0

    def of(self, value: ir.Value, axis: int) -> Piece:
        if (value, axis) not in self._known:
            if self._depth == _MAX_DEPTH:
                raise Decline(f"more than {_MAX_DEPTH} nodes in a row work on a piece")
            self._depth += 1
            self._known[value, axis] = self._built(value, axis)
            self._depth -= 1
        return self._known[value, axis]

    def _built(self, value: ir.Value, axis: int) -> Piece:
        b, node, shape = self.b, value.producer(), self.b.shape(value)
        ragged = [each for each, size in enumerate(shape) if self.is_ragged(size)]
        if not ragged:
            return Piece(value, b.constant([shape[axis]], I64), repeats=False)
        if node is None or ragged != [axis]:
            raise Decline("the pieces may differ in more than their length")
        op = op_of(node)
        if op == "ConstantOfShape" or not any(map(self.is_ragged, b.shape(node.inputs[0]))):
            if op == "Slice":
                return self._cut(node, axis)
            if op in ("ConstantOfShape", "Expand", "Tile"):
                return self._repeated(node, axis)
        return self._reshaped(node, axis) if op in RESHAPES else self._row_wise(node, value, axis)

    def _cut(self, node: ir.Node, axis: int) -> Piece:
        b, x = self.b, operands(node)[0]
        cuts, size = list(zip(*slice_operands(b, node))), b.shape(x)[axis]
        index = next(index for index, cut in enumerate(cuts) if cut[2] == axis)
        start, _, _, step = cuts.pop(index)
        if step != 1:
            raise Decline(f"{describe(node)} has a step")
        x = b.Slice(x, *map(list, zip(*cuts))) if cuts else x
        first, last = (slice_position(b, bounds, index, size, 0, size) for bounds in node.inputs[1:3])
        if start == 0:
            return Piece(x, last, repeats=False)
        shifted = b.Gather(x, b.Min(b.Add(b.Range(0, size, 1), first), size - 1), axis=axis)
        return Piece(shifted, b.Max(b.Sub(last, first), 0), repeats=False)

    def _repeated(self, node: ir.Node, axis: int) -> Piece:
        b, given, shape = self.b, operands(node), self.b.shape(node.outputs[0])
        wanted, from_end = b.fact(given[-1]).content or (), axis - len(shape)
        if len(wanted) < -from_end:
            raise Decline(f"the shape operand of {describe(node)} is unknown")
        count = b.Max(b.Gather(given[-1], [len(wanted) + from_end]), 0)
        if node.op_type == "Tile":
            rows = b.Tile(given[0], _with(wanted, axis, 1))
            return Piece(rows, b.Mul(count, b.shape(rows)[axis]), repeats=True)
        if node.op_type == "Expand" and ((1,) * len(shape) + b.shape(given[0]))[from_end] != 1:
            raise Decline(f"{describe(node)} may not broadcast its operand")
        if not any(each.is_size and self.is_ragged(each.dim) for each in dims.symbols(wanted[from_end])):
            return Piece(b.copy(node, [*given[:-1], _with(shape, axis, 1)])[0], count, repeats=True)
        # As long as another piece, as in `full((len(boxes),), index)`.
        symbol = dims.as_symbol(wanted[from_end])
        home = b.program.analysis.homes.get(symbol) if symbol else None
        if home is None or not home.is_dimension or home.value.producer() is node:
            raise Decline(f"the length of {describe(node)} is that of no one tensor")
        other = self.of(home.value, home.index)
        (rows,) = b.copy(node, [*given[:-1], _with(shape, axis, b.shape(other.rows)[home.index])])
        return attrs.evolve(other, rows=rows)

    def _reshaped(self, node: ir.Node, axis: int) -> Piece:
        b, x = self.b, operands(node)[0]
        before, after = b.shape(x), b.shape(node.outputs[0])
        for source in range(len(before)):
            sides = ((before[:source], after[:axis]), (before[source + 1 :], after[axis + 1 :]))
            if self.is_ragged(before[source]) and all(dims.product(old) == dims.product(new) for old, new in sides):
                piece = self.of(x, source)
                return attrs.evolve(piece, rows=b.reshape(piece.rows, _with(after, axis, b.shape(piece.rows)[source])))
        raise Decline(f"{describe(node)} merges the rows with another axis")

    def _row_wise(self, node: ir.Node, value: ir.Value, axis: int) -> Piece:
        """The node runs on the rows that are cut off too, so it must not be able to fail on them."""
        b, result = self.b, node.outputs.index(value)
        lane = next((each for each in lanes(b.program.analysis, node) if each.results[result] == axis), None)
        if lane is None or not lane.operands or may_fail(b, node) or is_random(node):
            raise Decline(f"{describe(node)} is not a slice or a repetition, and does not keep to each row")
        if any(b.shape(node.inputs[index])[at] != b.shape(value)[axis] for index, at in lane.operands.items()):
            raise Decline(f"the operands of {describe(node)} may differ in length")
        parts = {
            index: self.of(each, lane.operands[index])
            for index, each in enumerate(node.inputs)
            if each and index in lane.operands
        }
        lengths = {b.shape(each.rows)[lane.operands[index]] for index, each in parts.items()} - {1}
        if len(lengths) > 1:
            raise Decline(f"the operands of {describe(node)} are taken from tensors of different lengths")
        inputs = list(node.inputs)
        for index, each in parts.items():
            inputs[index] = b.Expand(each.rows, _with(b.shape(each.rows), lane.operands[index], *lengths or [1]))
        return attrs.evolve(min(parts.values(), key=lambda each: each.repeats), rows=b.copy(node, inputs)[result])


def _with(shape: Sequence[Dim], axis: int, size: Dim) -> list[Dim]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def joined(b: Edit, pieces: Sequence[Piece], axis: int) -> ir.Value:
    """Along their `axis`, the pieces of one iteration after those of another. A leading axis holds the iterations."""
    table = concatenate(b, b.Concat(*(each.rows for each in pieces), axis=axis + 1), axis)
    iterations, lengths = b.shape(pieces[0].rows)[0], [b.shape(each.rows)[axis + 1] for each in pieces]
    if not any(each.repeats for each in pieces):  # the result has a bound, so it can stay padded in one engine
        flags = b.Concat(*(b.Less(b.Range(0, size, 1), each.count) for each, size in zip(pieces, lengths)), axis=1)
        return b.Compress(table, b.reshape(flags, [iterations * sum(lengths)]), axis=axis)
    counts = b.reshape(b.Concat(*(each.count for each in pieces), axis=1), [iterations * len(pieces)])
    starts, positions = sums_before(b, counts), b.Range(0, b.ReduceSum(counts, keepdims=0), 1)
    owners = _last_at_most(b, starts, positions)
    if set(lengths) == {1}:
        return b.Gather(table, owners, axis=axis)
    periods = b.reshape(b.Expand(b.constant(lengths, I64), [iterations, 1]), b.shape(counts))
    offsets = b.Mod(b.Max(b.Sub(positions, b.Gather(starts, owners)), 0), b.Max(b.Gather(periods, owners), 1))
    return b.Gather(table, b.Add(b.Gather(sums_before(b, periods), owners), offsets), axis=axis)


def _last_at_most(b: Edit, ascending: ir.Value, numbers: ir.Value) -> ir.Value:
    """A binary search, for each of `numbers`. None is below the first of `ascending`."""
    (length,), found = b.shape(ascending), b.Min(numbers, 0)
    for bit in reversed(range(max(b.upper(length) - 1, 0).bit_length())):
        further = b.Min(b.Add(found, 1 << bit), dims.maximum(length - 1, 0))
        found = b.Where(b.Greater(b.Gather(ascending, further), numbers), found, further)
    return found


def _depends_on_data(size: Dim) -> bool:
    return dims.origin_of([size]) == Origin.DATA


@simplify(
    "Concat",
    fed_by=["Expand", "Reshape", "Squeeze", "Tile"],
    example="""(x: f32[1, 2], a: f32[3], b: f32[4], c: f32[5]) =>
        Concat(*[Expand(x, Concat(ArgMax(k), [2], axis=0)) for k in [a, b, c]], axis=0)""",
)
def join_repetitions(b: Edit, node: ir.Node) -> Results:
    """Rows that are each repeated by a count of their own, as by `repeat_interleave`, are one Gather."""
    parts, axis = operands(node), attribute(node, "axis") % len(b.shape(node.outputs[0]))
    if len(set(filter(_depends_on_data, (b.shape(each)[axis] for each in parts)))) < _MANY_LENGTHS:
        return None
    pieces = [Pieces(b, _depends_on_data).of(each, axis) for each in parts]
    if not any(each.repeats for each in pieces):
        return None
    b.only_moves = True  # one size from data takes the place of many
    return joined(b, [Piece(b.Unsqueeze(x.rows, [0]), b.Unsqueeze(x.count, [0]), x.repeats) for x in pieces], axis)
