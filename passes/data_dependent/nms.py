"""NonMaxSuppression: the forms that a target's own layer takes, and a greedy loop of ordinary layers for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.analysis.dims import Dim
from trtc.analysis.parallel_axes import follow
from trtc.ir.dtypes import F32, I64, INT32_MAX
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.subgraphs import make_loop, stack
from trtc.lowering.tensor_ops import slice_operands
from trtc.passes.data_dependent.dense_rows import Rows, with_spare_row
from trtc.passes.data_dependent.padded_rows import PaddedRows, coordinates, count_true, true_first
from trtc.rewrite.builder import Builder, Decline, Operand
from trtc.rewrite.patterns import Results, legalize, simplify
from trtc.rewrite.program import Edit

_LOWEST = float(np.finfo(np.float32).min)
OUT = _LOWEST  # the score of a box that is picked or suppressed; finite, since TensorRT 8 misreads infinity
_LOWEST_IN = float(np.nextafter(np.float32(OUT), np.float32(0)))
_MAX_BOXES = 2**24  # their numbers are floats inside the loop

# From what describes the box just picked, and what describes all boxes, which of those it suppresses.
Suppresses: TypeAlias = Callable[[Builder, Sequence[ir.Value], Sequence[ir.Value]], ir.Value]


@simplify(
    "NonMaxSuppression",
    example="(b: f32[1, 9, 4], s: f32[1, 1, 9]) => sliced(NonMaxSuppression(b, s, [9], [0.5]), 0, 0, 2)",
)
def suppress_no_further_than_read(b: Edit, node: ir.Node) -> Results:
    """If only the first boxes are ever read, as in `nms(...)[:300]`, no more need be picked."""
    boxes, scores, limit, *thresholds = [*node.inputs, None][: max(len(node.inputs), 3)]
    read = _rows_read(b, node.outputs[0], 0)
    if limit is None or read is None or read >= b.ints(limit)[0]:
        return None
    b.only_moves = True
    return b.copy(node, [boxes, scores, [read], *thresholds])


def _rows_read(b: Edit, value: ir.Value, axis: int) -> int | None:
    """How many leading rows of `value` are read, if that is a constant."""
    most = 0
    for reader, index in value.uses():
        if reader.op_type == "Slice" and index == 0:
            cuts = [cut for cut in zip(*slice_operands(b, reader)) if cut[2] == axis]
            start, end, _, step = cuts[0] if cuts else (0, None, 0, 1)
            read = end if isinstance(end, int) and end >= 0 and (start, step) == (0, 1) else None
        elif reader.op_type in ("Gather", "Squeeze", "Unsqueeze", "Cast", "Transpose"):
            lane = follow(b.program.analysis, reader, {index: axis})
            read = _rows_read(b, reader.outputs[0], lane.results[0]) if lane else None
        else:
            return None
        if read is None:
            return None
        most = max(most, read)
    return most


@legalize("NonMaxSuppression", example="(b: f32[n, 9, 4], s: f32[n, 3, 9]) => NonMaxSuppression(b, s, [4], [0.5])")
def suppress_class_by_class(b: Edit, node: ir.Node) -> Results:
    """Move the classes into the batch axis, since TensorRT sorts each image by score, and give every threshold."""
    boxes, scores, limit, overlap, threshold = (operand(node, index) for index in range(5))
    images, classes, count = b.shape(scores)
    most = min(max(b.ints(limit)[0], 0), INT32_MAX) if limit else 0
    limits: list[Operand] = [[most], overlap or [0.0], threshold or [_LOWEST]]
    if classes == 1:
        (rows,) = b.copy(node, [boxes, scores, *limits])
    else:
        copies = b.reshape(b.Expand(b.Unsqueeze(boxes, [1]), [1, classes, 1, 1]), [images * classes, count, 4])
        (rows,) = b.copy(node, [copies, b.reshape(known(scores), [images * classes, 1, count]), *limits])
        pair, box = (b.Gather(rows, [column], axis=1) for column in (0, 2))
        rows = b.Concat(*coordinates(b, pair, (images, classes)), box, axis=1)
    b.require_legal()
    return rows


def padded_suppression(padded: PaddedRows, node: ir.Node) -> list[Rows]:
    b = padded.b
    start = len(b.created)
    corners, scores = _candidates(padded, node)
    batch, classes, boxes = b.shape(scores)
    given = operand(node, 2)
    limit = b.constant([0]) if given is None else padded.current(given)
    most = min(max(int((b.fact(limit).value_range or (0, 0))[1]), 1), INT32_MAX)
    slots = boxes if most >= b.upper(boxes) else dims.minimum(boxes, most)
    if b.upper(boxes) > _MAX_BOXES:  # a Reshape that fails if there are more, and that the profile has to suit
        b.assume(f'NonMaxSuppression "{node.name}" is given at most {_MAX_BOXES} boxes')
        scores = b.Reshape(scores, [batch, classes, dims.minimum(boxes, _MAX_BOXES)])
    fixed = b.fact(limit).ints
    wanted = b.constant(float(min(fixed[0], most))) if fixed else b.Cast(b.reshape(limit, []), to=F32)
    overlap = _scalar(padded, operand(node, 3)) or b.constant(0.0)

    def overlaps(inner: Builder, own: Sequence[ir.Value], others: Sequence[ir.Value]) -> ir.Value:
        low_y, high_y, low_x, high_x = (inner.op(*each) for each in zip(("Max", "Min") * 2, own, others))
        shared = inner.Mul(inner.Max(inner.Sub(high_y, low_y), 0.0), inner.Max(inner.Sub(high_x, low_x), 0.0))
        union = inner.Sub(inner.Add(_area(inner, own), _area(b, others)), shared)
        return inner.Greater(inner.Div(shared, union), overlap)

    if isinstance(boxes, int) or b.upper(boxes) > _MAX_BOXES:
        picks = greedy_picks(b, corners, scores, overlaps, wanted, slots)
    else:
        picks = greedy_picks(b, *at_most_boxes(b, corners, scores), overlaps, wanted, b.upper(slots))
        picks = b.Slice(picks, [0], [slots], [2])
    picks = b.reshape(picks, [batch * classes * slots])

    is_used, picks = b.Greater(picks, -1.0), b.within(b.Cast(b.Max(picks, 0.0), to=I64), 0, _MAX_BOXES)
    if batch * classes == 1:
        zeros = b.Mul(picks, 0)
        columns, count = [zeros, zeros, picks], count_true(b, is_used)
    else:
        order, count = true_first(b, is_used)
        columns = [*coordinates(b, order, (batch, classes, slots))[:2], b.Gather(picks, order)]
    for each in b.created[start:]:
        b.full_precision(each.outputs[0])
    size = b.shape(node.outputs[0])[0]
    padded.bound(size, batch * classes * slots, count)
    return [Rows(stack(b, columns, axis=1), 0, size)]


def _scalar(padded: PaddedRows, value: ir.Value | None) -> ir.Value | None:
    return value and padded.b.reshape(padded.current(value), [])


def _candidates(padded: PaddedRows, node: ir.Node) -> tuple[list[ir.Value], ir.Value]:
    """Each box's low and high ends along both axes, as [batch, 1, boxes]; and its scores, or `OUT`."""
    b, given = padded.b, operands(node)[:2]
    rows = [padded.forms.get(value) for value in given]
    if any(rows) and not (rows[0] and rows[1] and (rows[0].axis, rows[1].axis, rows[0].width) == (1, 2, rows[1].width)):
        raise Decline("the boxes and their scores are not padded alike")
    boxes, scores = map(padded.whole, given)
    threshold = _scalar(padded, operand(node, 4))
    raised = b.Max(scores, _LOWEST_IN)
    scores = raised if threshold is None else b.Where(b.Greater(scores, threshold), raised, OUT)
    if rows[1]:
        scores = padded.masked(Rows(scores, 2, rows[1].width), OUT)
    if not dims.at_most(1, b.shape(scores)[2]):  # nothing in the loop may be empty
        boxes = with_spare_row(b, boxes, 1)
        scores = b.Concat(scores, b.Expand(b.constant(OUT), [*b.shape(scores)[:2], 1]), axis=2)
    columns = b.Transpose(b.reshape(boxes, [b.shape(scores)[0], b.shape(scores)[2], 4]), perm=[0, 2, 1])
    first, second, third, fourth = (b.Slice(columns, [index], [index + 1], [1]) for index in range(4))
    pairs = ((first, third), (second, fourth))
    if attribute(node, "center_point_box"):
        return [b.op(op, centre, b.Div(extent, 2.0)) for centre, extent in pairs for op in ("Sub", "Add")], scores
    return [b.op(op, *pair) for pair in pairs for op in ("Min", "Max")], scores


def at_most_boxes(b: Edit, corners: Sequence[ir.Value], scores: ir.Value) -> tuple[list[ir.Value], ir.Value]:
    """Padded to the profile's maximum. On a dynamic dimension, TensorRT 8.5's loop keeps boxes that it should not."""
    boxes = b.shape(scores)[2]
    numbers = b.Range(0, b.upper(boxes), 1)
    sources = b.Min(numbers, boxes - 1)
    scores = b.Where(b.Less(numbers, boxes), b.Gather(scores, sources, axis=2), OUT)
    return [b.Gather(each, sources, axis=2) for each in corners], scores


def greedy_picks(
    b: Edit, columns: Sequence[ir.Value], scores: ir.Value, suppresses: Suppresses, wanted: ir.Value, slots: Dim
) -> ir.Value:
    """The boxes picked for each image and class, best first, and then -1."""

    def rescored(b: Builder, own: Sequence[ir.Value], is_chosen: ir.Value, left: ir.Value) -> ir.Value:
        return b.Where(b.Or(is_chosen, suppresses(b, own, columns)), OUT, left)

    return picked_in_turn(b, columns, scores, rescored, wanted, slots)[0]


def picked_in_turn(
    b: Edit,
    columns: Sequence[ir.Value],
    scores: ir.Value,
    rescored: Callable[[Builder, Sequence[ir.Value], ir.Value, ir.Value], ir.Value],
    wanted: ir.Value,
    slots: Dim,
    with_scores: bool = False,
) -> list[ir.Value]:
    """The picks, and perhaps the score that each had. `rescored` gives the scores that are left after a pick.

    An iteration picks one for every class and compares it with all the others, so memory is linear in the boxes. It
    uses elementwise layers and reductions only, and the loop ends when no box is left.
    """
    batch, classes, boxes = b.shape(scores)
    numbers, slot_numbers = (b.reshape(b.Cast(b.Range(0, size, 1), to=F32), [1, 1, size]) for size in (boxes, slots))

    def pick(b: Builder, _: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        left, *records, done = state
        best = b.ReduceMax(left, [2])
        chosen = b.ReduceMin(b.Where(b.Less(left, best), float(_MAX_BOXES), numbers), [2])  # the first of equals
        is_chosen = b.Equal(numbers, chosen)
        own = [b.ReduceMax(b.Where(is_chosen, each, OUT), [2]) for each in columns]
        left = rescored(b, own, is_chosen, left)
        counts = b.And(b.Greater(best, OUT), b.Less(done, wanted))
        is_next = b.And(counts, b.Equal(slot_numbers, done))
        records = [b.Where(is_next, new, old) for new, old in zip((chosen, best), records)]
        done = b.Add(done, 1.0)
        goes_on = b.And(b.Less(done, wanted), b.Greater(b.ReduceMax(left, [0, 1, 2], keepdims=0), OUT))
        for node in b.created:
            b.full_precision(node.outputs[0])
        return [goes_on, left, *records, done]

    initial = [scores, *[b.Expand(b.constant(-1.0), [batch, classes, slots])] * (1 + with_scores), b.constant(0.0)]
    return make_loop(b, None, b.constant(True), initial, pick)[1:-1]


def _area(b: Builder, corners: Sequence[ir.Value]) -> ir.Value:
    return b.Mul(b.Sub(corners[1], corners[0]), b.Sub(corners[3], corners[2]))
