"""Replacing boolean-mask indexing with a computation on every row, followed by a Where.

A NonZero starts a region of tensors that have one row for each selected element. Each gets a dense form. The region
ends at consumers that scatter, reduce or count the rows; if any other consumer reads them, nothing is changed.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import NotInferable
from trtc.analysis.mask_groups import Selection, find_selections, listed_mask
from trtc.analysis.parallel_axes import Lane, follow
from trtc.ir.nodes import attribute, describe, is_anchor, op_of, operands
from trtc.ir.traits import RESHAPES
from trtc.lowering.tensor_ops import expected_size, positions, slice_operands
from trtc.pass_manager.manager import Pass
from trtc.passes.data_dependent.dense_consumers import CONSUMERS
from trtc.passes.data_dependent.dense_rows import DenseRows, Rows
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit, Program

_WIDENING = ("Gather", "GatherND", "MatMul", "Gemm", "Einsum", "Expand", "Tile", "OneHot", "RoiAlign")
_MAX_ELEMENTS = 2**30  # in the dense result of one of those, at the profile's maximum


@legalize("Compress", example="(x: f32[n, 3], c: bool[n]) => Compress(x, c, axis=0)")
def compress_by_positions(b: Edit, node: ir.Node) -> Results:
    """Compress is a Gather at the positions that NonZero finds."""
    x, condition = operands(node)
    axis = attribute(node, "axis")
    if axis is None:
        x, axis = b.reshape(x, [dims.product(b.shape(x))]), 0
    if not dims.at_most(b.shape(condition)[0], length := b.shape(x)[axis]):
        condition = b.Slice(condition, [0], [length], [0])
    return b.Gather(x, b.Squeeze(b.NonZero(condition), [0]), axis=axis)


@attrs.frozen
class DenseMasks(Pass):
    """Compute on the whole tensor and apply the mask afterwards, in place of selecting rows with NonZero."""

    group = "dense_masks"

    def goes_first(self, program: Program) -> bool:
        return any(program.nodes("NonZero", "Compress"))

    def run(self, program: Program) -> None:
        # The NonZero nodes that these give are to be merged before they are followed.
        converted = [node for node in program.nodes("Compress") if compress_by_positions.apply(program, node) is None]
        if converted or not any(program.nodes("NonZero")):
            return
        # One change makes facts stale below it, so the selections are found anew after each.
        tried: set[ir.Node] = set()
        while selection := _next_selection(program, tried):
            tried.update(selection.sources)
            with program.edit(selection.sources[0], "dense_mask", legalizes=True) as edit:
                try:
                    _densify(DenseRows(edit, selection))
                except NotInferable:
                    raise Decline("too little is known of an operand") from None


def _next_selection(program: Program, tried: set[ir.Node]) -> Selection | None:
    found = find_selections(program.analysis, list(program.nodes("NonZero", "ReduceSum")))
    return next((each for each in reversed(found) if tried.isdisjoint(each.sources)), None)


def _densify(dense: DenseRows) -> None:
    b = dense.b
    nodes = list(b.graph)
    order = {node: place for place, node in enumerate(nodes)}
    queued = set(dense.selection.sources)
    pending = sorted(order[node] for node in queued)
    while pending:
        b.move_before(node := nodes[heapq.heappop(pending)])
        b.name = node.name
        for value, result in zip(node.outputs, _results(dense, node)):
            if isinstance(result, ir.Value):
                b.replace(value, result)
                continue
            dense.forms[value] = result
            for reader in set(value.consumers()) - queued:
                if reader not in order or is_anchor(reader):
                    raise Decline("selected rows leave the graph")
                queued.add(reader)
                heapq.heappush(pending, order[reader])
    if any(value in dense.forms for node in b.created for value in node.inputs):
        raise Decline("a size can be read from the selected rows only")


def _require_room(b: Edit, node: ir.Node, full: ir.Value) -> None:
    """Declines if the dense form is too large, as for a sparse mask over all pairs, with features for each."""
    size = dims.product(b.shape(full))
    if dims.follows_inputs(size) and (most := expected_size(b, size)) > _MAX_ELEMENTS:
        raise Decline(f"on every row, {describe(node)} would give {most} elements")


def _results(dense: DenseRows, node: ir.Node) -> Sequence[Rows | ir.Value]:
    """For each result its dense form or, where the region ends, its replacement."""
    if node in dense.selection.sources:
        return [_every_position(dense, node)]
    axes = {index: dense.forms[value].axis for index, value in enumerate(node.inputs) if value in dense.forms}
    if (picked := _picked_rows(dense, node, axes)) is not None:
        return [picked]
    if lane := _lane(dense, node, axes):
        results = dense.along(node, lane)
        if node.op_type in _WIDENING:
            _require_room(dense.b, node, results[0].value)
        return results
    if consumer := CONSUMERS.get(op_of(node)):
        return [consumer(dense, node)]
    raise Decline(f"{describe(node)} does not treat the selected rows independently")


def _every_position(dense: DenseRows, non_zero: ir.Node) -> Rows:
    b, shape = dense.b, dense.b.shape(non_zero.inputs[0])
    (_, length), width = dense.dense_shape(non_zero.outputs[0], 1)
    grids = (b.Expand(positions(b, size, axis, len(shape)), list(shape)) for axis, size in enumerate(shape))
    return Rows(b.Concat(*(b.reshape(grid, [1, length]) for grid in grids), axis=0), 1, width)


def _picked_rows(dense: DenseRows, node: ir.Node, axes: Mapping[int, int]) -> Rows | None:
    """For `x[mask]` itself, the dense form is `x`."""
    b = dense.b
    if node.op_type not in ("Gather", "GatherND") or axes != {1: 0} or attribute(node, "batch_dims"):
        return None
    x, indices = operands(node)
    mask = listed_mask(b.program.analysis, indices)
    if mask is None or b.shape(indices)[1:] != ((len(b.shape(mask)),) if node.op_type == "GatherND" else ()):
        return None
    axis = attribute(node, "axis", 0) % len(b.shape(x))
    if b.shape(x)[axis : axis + len(b.shape(mask))] != b.shape(mask):
        return None
    shape, width = dense.dense_shape(node.outputs[0], axis)
    return Rows(b.reshape(dense.current(x), shape), axis, width)


def _lane(dense: DenseRows, node: ir.Node, axes: Mapping[int, int]) -> Lane | None:
    """The axis along which the node treats rows independently. For a Reshape or Slice, the selection's widths tell."""
    b, width = dense.b, dense.selection.width
    if node.op_type in (*RESHAPES, "Slice") and axes.keys() == {0}:
        axis, before, after = axes[0], b.shape(node.inputs[0]), b.shape(node.outputs[0])
        if node.op_type == "Slice":
            forwards = all(step == 1 for _, _, at, step in zip(*slice_operands(b, node)) if at == axis)
            return Lane(axes, [axis]) if forwards and width(before[axis]) == width(after[axis]) else None
        for place, size in enumerate(after):
            if width(size) is not None and dims.product(after[:place]) == dims.product(before[:axis]):
                return Lane(axes, [place])
    return follow(b.program.analysis, node, axes)
