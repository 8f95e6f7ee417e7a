"""The dense form of `x[mask]` has a row for every element of the mask, selected or not."""

from __future__ import annotations

import math

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Shape
from trtc.analysis.mask_groups import Selection, listed_mask
from trtc.analysis.parallel_axes import Lane, lanes
from trtc.ir.dtypes import BOOL, I64, INTEGERS
from trtc.ir.nodes import attribute, describe, op_of, operands, producer
from trtc.ir.traits import RECURRENT, RESHAPES
from trtc.lowering.tensor_ops import along, slice_operands
from trtc.rewrite.builder import Decline, Operand
from trtc.rewrite.program import Edit

_GATHERS = ("Gather", "GatherElements", "GatherND")


@attrs.frozen
class Rows:
    """A tensor in dense or padded form. Rows that are not selected hold garbage, NaN included."""

    value: ir.Value
    axis: int
    width: Dim


class DenseRows:
    """The dense forms built so far for one selection. Use it from the top of the graph down."""

    def __init__(self, b: Edit, selection: Selection) -> None:
        self.b = b
        self.selection = selection
        self.forms: dict[ir.Value, Rows] = {}
        self._total = dims.product(b.shape(selection.mask))

    def length(self, width: Dim) -> Dim:
        return self._total * width

    def flags(self, width: Dim) -> ir.Value:
        """Whether each position along a dense axis is selected."""
        b = self.b
        mask = b.cast(self.selection.mask, BOOL)
        if width != 1:
            mask = b.Expand(b.reshape(mask, [self._total, 1]), [self._total, width])
        return b.reshape(mask, [self.length(width)])

    def count(self, width: Dim) -> ir.Value:
        """The length of the sparse axis, as a vector of one element."""
        return self.b.Mul(self.b.ReduceSum(self.b.Cast(self.flags(1), to=I64), [0]), [width])

    def places(self, width: Dim) -> ir.Value:
        """Where each position along a dense axis is, or would be, along the sparse one."""
        return self.b.CumSum(self.b.Cast(self.flags(width), to=I64), 0, exclusive=1)

    def listed_mask(self, indices: ir.Value) -> ir.Value | None:
        """The mask, if the dense form of `indices` lists each of its positions in turn."""
        return listed_mask(self.b.program.analysis, indices)

    def flags_for(self, rows: Rows) -> ir.Value:
        """`flags`, shaped to broadcast against `rows`."""
        return along(self.b, self.flags(rows.width), rows.axis, len(self.b.shape(rows.value)))

    def masked(self, rows: Rows, fill: Operand) -> ir.Value:
        """The tensor with `fill` in place of its garbage."""
        return self.b.Where(self.flags_for(rows), rows.value, fill)

    def current(self, value: ir.Value) -> ir.Value:
        """The value, or its replacement in this edit. Declines for a tensor of selected rows."""
        if value in self.forms:
            raise Decline("selected rows are used as a whole")
        return next((new for old, new in self.b.replacements if old is value), value)

    def form(self, value: ir.Value, axis: int) -> Rows:
        """The dense form, also of a tensor that takes only its length from the selection: `zeros_like(x[mask])`."""
        b = self.b
        if (found := self.forms.get(value)) is not None:
            if found.axis != axis:
                raise Decline("selected rows along different axes are combined")
            return found
        width = self.selection.width(b.shape(value)[axis])
        node = value.producer()
        if width is None or node is None:
            raise Decline("selected rows are combined with a tensor whose length may differ")
        if node.op_type == "Range" and [b.fact(node.inputs[i]).content for i in (0, 2)] == [(0,), (1,)]:
            return Rows(b.cast(self.places(width), b.fact(value).dtype), axis, width)
        index = node.outputs.index(value)
        for lane in lanes(b.program.analysis, node):
            if lane.results[index] == axis:
                return self.along(node, lane)[index]
        raise Decline(f"{describe(node)} does not treat the selected rows independently")

    def spread(self, value: ir.Value, axis: int, width: Dim) -> Rows:
        """The dense form of a tensor that has one row for each that is selected in every run that does not fail."""
        b = self.b
        if value in self.forms or self.selection.width(b.shape(value)[axis]) is not None:
            return self.form(value, axis)
        if cut := producer(value, "Slice"):
            starts, _, axes, steps = slice_operands(b, cut)
            if (starts, axes, steps) == ([0], [axis], [1]):  # it takes the first rows
                return self.spread(operands(cut)[0], axis, width)
        if b.fact(value).shape_depends_on_data:
            raise Decline("the updates have a length that depends on other data")
        # Positions after the last selected one point just past the end.
        longer = with_spare_row(b, self.current(value), axis)
        return Rows(b.Gather(longer, self.places(width), axis=axis), axis, width)

    def along(self, node: ir.Node, lane: Lane) -> list[Rows]:
        """The dense forms of the node's results, by doing the same work on every row."""
        given = {index: self.form(known(node.inputs[index]), axis) for index, axis in lane.operands.items()}
        shape, width = self.dense_shape(node.outputs[0], lane.results[0])
        if node.op_type not in RESHAPES and any(rows.width != width for rows in given.values()):
            raise Decline(f"{describe(node)} changes the number of selected rows")
        inputs = [
            given[index].value if index in given else value and self.current(value)
            for index, value in enumerate(node.inputs)
        ]
        results = self._resized(node, inputs, shape, lane) or self.b.copy(node, self._guarded(node, inputs, given))
        return [Rows(value, axis, width) for value, axis in zip(results, lane.results)]

    def dense_shape(self, value: ir.Value, axis: int) -> tuple[Shape, Dim]:
        """The shape and width of a value's dense form."""
        shape = self.b.shape(value)
        width = self.selection.width(shape[axis])
        if width is None or self.selection.counts(*shape[:axis], *shape[axis + 1 :]):
            raise Decline("a size depends on the number of selected rows")
        return (*shape[:axis], self.length(width), *shape[axis + 1 :]), width

    def _resized(self, node: ir.Node, inputs: list[ir.Value | None], shape: Shape, lane: Lane) -> list[ir.Value]:
        """The result of an operator that has a shape operand; an empty list for any other."""
        b, op, x = self.b, op_of(node), known(inputs[0])
        if op in RESHAPES:
            return [b.reshape(x, shape)]
        if op == "Expand":
            return [b.Expand(x, list(shape))]
        if op == "ConstantOfShape":
            return [*b.copy(node, [list(shape)])]
        if op == "Resize" and len(inputs) == 4:
            return [*b.copy(node, [*inputs[:3], list(shape)])]
        if op == "Slice":
            cuts = [cut for cut in zip(*slice_operands(b, node)) if cut[2] != lane.results[0]]
            return [b.Slice(x, *map(list, zip(*cuts))) if cuts else x]
        return []

    def _guarded(self, node: ir.Node, inputs: list[ir.Value | None], given: dict[int, Rows]) -> list[ir.Value | None]:
        """The operands, with harmless values wherever garbage could make the operator fail."""
        b, op = self.b, op_of(node)
        harmless: dict[int, int] = {}
        if op in _GATHERS and 1 in given:
            _require_first_position(b, node, inputs[0])
        if op in (*_GATHERS, "ScatterElements", "GridSample") and 1 in given:
            harmless = {1: 0}
        elif op == "RoiAlign":
            harmless = {1: 0, 2: 0}
        elif op in RECURRENT and 4 in given:
            harmless = {4: 1}
        elif op in ("Div", "Mod") and (divisor := b.fact(inputs[1])).dtype in INTEGERS and given:
            lo, hi = divisor.value_range or (-math.inf, math.inf)
            if lo <= 0 and hi >= -1:  # the lowest integer over -1 overflows
                return [inputs[0], b.Where(self.flags_for(next(iter(given.values()))), inputs[1], 1)]
        return [self.masked(given[i], harmless[i]) if i in harmless else value for i, value in enumerate(inputs)]


def _require_first_position(b: Edit, gather: ir.Node, data: ir.Value | None) -> None:
    """Decline unless index 0, which stands in for garbage, is in range."""
    shape = b.shape(data)
    if gather.op_type == "GatherND":
        first = attribute(gather, "batch_dims")
        indexed = shape[first : first + dims.interval(b.shape(gather.inputs[1])[-1])[1]]
    else:
        indexed = (shape[attribute(gather, "axis")],)
    if not all(dims.at_most(1, size) for size in indexed):
        raise Decline(f"{describe(gather)} indexes an axis that may be empty")


def with_spare_row(b: Edit, value: ir.Value, axis: int) -> ir.Value:
    shape = b.shape(value)
    row = b.Expand(b.constant(0, b.fact(value).dtype), [*shape[:axis], 1, *shape[axis + 1 :]])
    return b.Concat(value, row, axis=axis)
