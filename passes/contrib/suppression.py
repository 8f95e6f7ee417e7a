"""The NMS plugins, as a greedy loop over the candidates of all classes. Their results have a fixed number of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.dtypes import F32, I64
from trtc.lowering.subgraphs import stack
from trtc.lowering.tensor_ops import clamped, padded, positions, sliced
from trtc.passes.contrib.operands import arguments, as_declared, plugin_settings
from trtc.passes.data_dependent.nms import OUT, at_most_boxes, greedy_picks, picked_in_turn
from trtc.passes.data_dependent.padded_rows import coordinates
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array
from trtc.targets.limits.operands import max_top_k

_MOST_CANDIDATES = 5000  # of an image, that EfficientNMS looks at
_MOST_BOXES = 2**24  # their numbers are floats inside the loop
_TINY = 1e-14  # a rotated box of less area overlaps every other
_VERTICES = np.array([[1, 1, -1, -1], [1, -1, -1, 1]], np.float32).reshape(2, 1, 4, 1) / 2

_Corners = Sequence[ir.Value]  # the low ends along both axes, and then the high ends; or a centre, sides and an angle


class _Detections(NamedTuple):
    """Each tensor is [batch, row]."""

    found: ir.Value  # whether the row is in use
    corners: _Corners
    scores: ir.Value
    classes: ir.Value
    boxes: ir.Value  # their numbers in the input

    def total(self, b: Builder) -> ir.Value:
        return b.ReduceSum(b.Where(self.found, 1.0, 0.0), [1])

    def filled(self, b: Builder, column: ir.Value, fill: float = 0.0) -> ir.Value:
        return b.Where(self.found, column, fill)

    def table(self, b: Builder, columns: Sequence[ir.Value]) -> ir.Value:
        return stack(b, [self.filled(b, each) for each in columns], axis=2)


@legalize(
    "EfficientNMS_TRT",
    example="""(b: f32[n, 9, 4], s: f32[n, 9, 3]) => EfficientNMS_TRT(
        b, s, max_output_boxes=5, score_threshold=0.3, iou_threshold=0.2)[1]""",
)
def efficient_nms(b: Edit, node: ir.Node) -> Results:
    """Decode the boxes, keep the best candidates, and pick from them in a loop."""
    flags = dict.fromkeys(("score_activation", "box_coding", "class_agnostic"), 0)
    required = dict.fromkeys(("score_threshold", "iou_threshold", "max_output_boxes"))
    given = plugin_settings(node, background_class=-1, **flags, **required)
    boxes, scores, anchors = arguments(node, 3, 2)
    batch, count, classes = b.shape(scores)[:3]
    threshold = np.float32(given["score_threshold"])
    if given["score_activation"]:
        with np.errstate(divide="ignore", invalid="ignore"):
            threshold = np.log(threshold / (1 - threshold)) if threshold > 0 else np.float32(-(2**15))
    scores = b.reshape(b.cast(scores, F32), [batch, count, classes])
    scores = _candidates(b, scores, b.GreaterOrEqual(scores, min(float(threshold), -OUT)), given["background_class"])
    scores, places = _best(b, b.reshape(scores, [batch, 1, count * classes]), _MOST_CANDIDATES)
    numbers = b.Div(places, classes)
    labels = b.Sub(places, b.Mul(numbers, classes))
    corners = _columns(b, boxes, numbers, labels)
    priors = None if anchors is None else _columns(b, b.Expand(anchors, [batch, count, 4]), numbers, labels)
    if given["box_coding"]:
        centres, extents = corners[:2], corners[2:]
        if priors:
            centres = [b.Add(b.Mul(*pair), at) for *pair, at in zip(centres, priors[2:], priors)]
            extents = [b.Mul(size, b.Exp(each)) for size, each in zip(priors[2:], extents)]
        corners = [b.op(op, at, b.Mul(size, 0.5)) for op in ("Sub", "Add") for at, size in zip(centres, extents)]
    elif priors:
        corners = [b.Add(*pair) for pair in zip(_ordered(b, corners), _ordered(b, priors))]

    def overlaps(inner: Builder, own: _Corners, others: _Corners) -> ir.Value:
        return inner.GreaterOrEqual(_iou(inner, own, others), given["iou_threshold"])

    groups = None if given["class_agnostic"] or classes == 1 else labels
    pick = _picker(b, scores, _ordered(b, corners), groups, overlaps, given["max_output_boxes"])
    rows = _detections(b, pick, corners, scores, labels, numbers)
    shown = b.Sigmoid(rows.scores) if given["score_activation"] else rows.scores
    results = rows.total(b), rows.table(b, rows.corners), rows.filled(b, shown), rows.filled(b, rows.classes)
    return as_declared(b, node, results)


@legalize(
    "BatchedNMS_TRT",
    "BatchedNMSDynamic_TRT",
    example="""(b: f32[n, 9, 1, 4], s: f32[n, 9, 3]) => BatchedNMSDynamic_TRT(
        b, s, topK=6, keepTopK=5, scoreThreshold=0.3, iouThreshold=0.2)[1]""",
)
def batched_nms(b: Edit, node: ir.Node) -> Results:
    """Keep the best candidates of each class, and pick from them in a loop."""
    flags = dict.fromkeys(("shareLocation", "isNormalized", "clipBoxes", "caffeSemantics"), 1)
    required = dict.fromkeys(("topK", "keepTopK", "scoreThreshold", "iouThreshold"))
    given = plugin_settings(node, backgroundLabelId=-1, numClasses=0, scoreBits=16, **flags, **required)
    pixel = 0.0 if given["isNormalized"] else 1.0

    def overlaps(inner: Builder, own: _Corners, others: _Corners) -> ir.Value:
        iou = _iou(inner, own, others, pixel, pixel if given["caffeSemantics"] else 0.0)
        return inner.Greater(iou, given["iouThreshold"])

    limits = (given[name] for name in ("topK", "keepTopK", "scoreThreshold", "backgroundLabelId", "clipBoxes"))
    rows = _class_by_class(b, node, _ordered, overlaps, *limits)
    results = rows.total(b), rows.table(b, rows.corners), rows.filled(b, rows.scores), rows.filled(b, rows.classes, -1)
    return as_declared(b, node, results)


@legalize(
    "TRTBatchedNMS",
    "TRTBatchedRotatedNMS",
    example="""(b: f32[n, 9, 1, 4], s: f32[n, 9, 3]) => TRTBatchedNMS(
        b, s, topk=6, keep_topk=5, score_threshold=0.3, iou_threshold=0.2)[1]
    example (b: f32[n, 40, 1, 5] in 0.1..4, s: f32[n, 40, 2]) => TRTBatchedRotatedNMS(
        b, s, topk=30, keep_topk=30, score_threshold=0.0, iou_threshold=0.2, clip_boxes=0)""",
)
def mmdeploy_batched_nms(b: Edit, node: ir.Node) -> Results:
    """Keep the best candidates of each class, and pick from them in a loop."""
    required = dict.fromkeys(("topk", "keep_topk", "score_threshold", "iou_threshold"))
    unused = dict.fromkeys(("num_classes", "is_normalized", "return_index"), 0)
    given = plugin_settings(node, background_label_id=-1, clip_boxes=1, **unused, **required)

    def overlaps(inner: Builder, own: _Corners, others: _Corners) -> ir.Value:
        iou = _rotated_iou if is_rotated else _iou
        return inner.Greater(iou(inner, own, others), given["iou_threshold"])

    is_rotated = node.op_type == "TRTBatchedRotatedNMS"
    limits = (given[name] for name in ("topk", "keep_topk", "score_threshold", "background_label_id", "clip_boxes"))
    rows = _class_by_class(b, node, _with_direction if is_rotated else lambda _, corners: corners, overlaps, *limits)
    table = rows.table(b, [*rows.corners, rows.scores])
    return as_declared(b, node, [table, rows.filled(b, rows.classes, -1), rows.filled(b, rows.boxes, -1)])


@legalize("NMSRotated", example="(b: f32[n, 9, 5] in 0.1..4, s: f32[n, 2, 9]) => NMSRotated(b, s, iou_threshold=0.1)")
def mmdeploy_rotated_nms(b: Edit, node: ir.Node) -> Results:
    """Pick from each class in a loop, and list the picks as NonMaxSuppression does."""
    limit, threshold = plugin_settings(node, iou_threshold=None, score_threshold=0.0).values()
    boxes, scores = (b.cast(each, F32) for each in arguments(node, 2, 2))
    batch, classes, count = b.shape(scores)
    copies = b.Expand(b.Unsqueeze(boxes, [1]), [1, classes, 1, 1])
    sets = b.reshape(copies, [batch * classes, 1, count, 5]), b.reshape(scores, [batch * classes, 1, count])
    corners, scores = _in_one_row(b, sets[0], b.Where(b.Greater(sets[1], threshold), sets[1], OUT))

    def overlaps(inner: Builder, own: _Corners, others: _Corners) -> ir.Value:
        return inner.Greater(_rotated_iou(inner, own, others), limit)

    most = b.upper(b.shape(scores)[2])
    picks = b.reshape(_picker(b, scores, _with_direction(b, corners), None, overlaps, most), [batch * classes * most])
    owners = coordinates(b, positions(b, batch * classes * most), (batch, classes, most))[:2]
    for each in b.created:
        b.full_precision(each.outputs[0])
    return b.Compress(stack(b, [*owners, b.cast(picks, I64)], axis=1), b.Greater(picks, -1.0), axis=0)


@legalize(
    "SoftNonMaxSuppression",
    example="""for method in [0, 1, 2] (b: f32[9, 4] in 0..3, s: f32[9] in 0..1) =>
        SoftNonMaxSuppression(b, s, iou_threshold=0.2, sigma=0.5, min_score=0.1, method=method, offset=1)""",
)
def soft_nms(b: Edit, node: ir.Node) -> Results:
    """Pick the best box in a loop, and lower the scores of those that it overlaps."""
    given = plugin_settings(node, iou_threshold=None, sigma=None, min_score=None, method=None, offset=0)
    boxes, scores = (b.cast(each, F32) for each in arguments(node, 2, 2))
    grown = b.Add(boxes, [0, 0, given["offset"], given["offset"]])
    corners, scores = _in_one_row(b, b.Unsqueeze(grown, [0, 1]), b.Unsqueeze(scores, [0, 1]))

    def rescored(inner: Builder, own: _Corners, is_chosen: ir.Value, left: ir.Value) -> ir.Value:
        iou = _iou(inner, own, corners)
        if given["method"] == 2:
            weight = inner.Exp(inner.Div(inner.Mul(iou, iou), -given["sigma"]))
        else:
            weight = inner.Where(
                inner.Less(iou, given["iou_threshold"]), 1.0, inner.Sub(1, iou) if given["method"] else 0.0
            )
        lowered = inner.Mul(left, weight)
        goes = inner.Or(inner.Or(is_chosen, inner.Equal(left, OUT)), inner.Less(lowered, given["min_score"]))
        return inner.Where(goes, OUT, lowered)

    most = b.upper(b.shape(scores)[2])
    found = picked_in_turn(b, corners, scores, rescored, b.constant(float(most)), most, with_scores=True)
    picks, best = (b.reshape(each, [most]) for each in found)
    for each in b.created:
        b.full_precision(each.outputs[0])
    kept = b.Squeeze(b.NonZero(b.Greater(picks, -1.0)), [0])
    numbers = b.Gather(b.cast(b.Max(picks, 0.0), I64), kept)
    rows = b.Concat(b.Gather(boxes, numbers), b.Unsqueeze(b.Gather(best, kept), [1]), axis=1)
    return [b.cast(rows, b.fact(node.inputs[0]).dtype), numbers][: len(node.outputs)]


def _in_one_row(b: Edit, boxes: ir.Value, scores: ir.Value) -> tuple[_Corners, ir.Value]:
    """From boxes [batch, 1, box, number], their columns and scores, of a static length that is not 0."""
    if not dims.at_most(1, b.shape(scores)[2]):
        boxes, scores = padded(b, boxes, 2, 0, 1), padded(b, scores, 2, 0, 1, OUT)
    if not isinstance(width := b.shape(boxes)[3], int) or b.upper(b.shape(scores)[2]) > _MOST_BOXES:
        raise Decline(f"it needs boxes of a static width, and at most {_MOST_BOXES} of them")
    columns = [b.Gather(boxes, at, axis=3) for at in range(width)]
    return (columns, scores) if isinstance(b.shape(scores)[2], int) else at_most_boxes(b, columns, scores)


_Overlaps = Callable[[Builder, _Corners, _Corners], ir.Value]


def _class_by_class(
    b: Edit,
    node: ir.Node,
    arranged: Callable[[Builder, _Corners], _Corners],
    overlaps: _Overlaps,
    most: int,
    wanted: int,
    threshold: float,
    background: int,
    clips: int,
) -> _Detections:
    """Suppressing in each class and then taking the best of all is the same as picking the best that is left."""
    boxes, scores = arguments(node, 2, 2)
    batch, count, classes = b.shape(scores)[:3]
    if not isinstance(classes, int):
        raise Decline("the number of classes must be static")
    scores = b.reshape(b.cast(scores, F32), [batch, count, classes])
    scores = b.Transpose(_candidates(b, scores, b.Greater(scores, threshold), background), perm=[0, 2, 1])
    scores, numbers = _best(b, scores, most if most > 0 else b.upper(count))
    each = b.shape(scores)[2]
    labels = b.Expand(positions(b, classes, 1, 3), [batch, classes, each])
    scores, numbers, labels = (b.reshape(x, [batch, 1, classes * each]) for x in (scores, numbers, labels))
    corners = _columns(b, boxes, numbers, labels, 5 if "Rotated" in node.op_type else 4)
    pick = _picker(b, scores, arranged(b, corners), None if classes == 1 else labels, overlaps, wanted)
    if b.shape(boxes)[2:-1] not in ((), (1,)):
        numbers = b.Add(b.Mul(labels, count), numbers)
    rows = _detections(b, pick, corners, scores, labels, numbers)
    return rows._replace(corners=[clamped(b, each, 0.0, 1.0) for each in rows.corners]) if clips else rows


def _candidates(b: Builder, scores: ir.Value, passes: ir.Value, background: int) -> ir.Value:
    scores = b.Where(passes, scores, OUT)
    return scores if background < 0 else b.Where(b.Equal(positions(b, b.shape(scores)[2]), background), OUT, scores)


def _best(b: Edit, scores: ir.Value, most: int) -> tuple[ir.Value, ir.Value]:
    """The highest scores along the last axis, and their places. How many is static, as TensorRT 8.5's loop needs."""
    *lead, length = b.shape(scores)
    if isinstance(length, int) and 0 < length <= most:
        return scores, b.Expand(positions(b, length), [*lead, length])
    least, longest = dims.interval(length)
    most = max(min(most, longest), 1)
    if least < most:
        scores = padded(b, scores, -1, 0, most - least, OUT)
    step = min(map(max_top_k, b.program.target.releases)) if b.program.target else most
    rounds: list[Sequence[ir.Value]] = []
    for done in range(0, most, step):
        if rounds:
            scores = b.ScatterElements(scores, rounds[-1][1], b.Expand(b.constant(OUT), [*lead, step]), axis=-1)
        rounds.append(b.ops("TopK", 2, [scores, [min(step, most - done)]]))
    best, places = (b.Concat(*parts, axis=-1) for parts in zip(*rounds))
    return best, b.Min(places, length - 1)


def _columns(b: Builder, boxes: ir.Value, numbers: ir.Value, labels: ir.Value, width: int = 4) -> _Corners:
    """The numbers of each candidate's box, which its class may share with the others."""
    if len(b.shape(boxes)) not in (3, 4) or dims.equal(b.shape(boxes)[-1], width) is False:
        raise Decline(f"its boxes must have 3 or 4 axes, and {width} numbers each")
    batch, count, *sets, _ = b.shape(boxes)
    kinds = dims.product(sets)
    if not isinstance(kinds, int):
        raise Decline("the number of classes must be static")
    rows = numbers if kinds == 1 else b.Add(b.Mul(numbers, kinds), labels)
    columns = b.Transpose(b.reshape(b.cast(boxes, F32), [batch, count * kinds, width]), perm=[0, 2, 1])
    if not dims.at_most(1, count):
        columns = padded(b, columns, 2, 0, 1)
    return [b.GatherElements(sliced(b, columns, 1, at, at + 1), rows, axis=2) for at in range(width)]


def _ordered(b: Builder, corners: _Corners) -> _Corners:
    return [b.op(op, corners[axis], corners[axis + 2]) for op in ("Min", "Max") for axis in range(2)]


def _iou(b: Builder, own: _Corners, others: _Corners, pixel: float = 0.0, shared_pixel: float = 0.0) -> ir.Value:
    """`pixel` is added to a box's sides, and `shared_pixel` to those of an intersection, even of an empty one."""

    def sides(corners: _Corners) -> list[ir.Value]:
        return [b.Sub(corners[axis + 2], corners[axis]) for axis in range(2)]

    def area(lengths: Sequence[ir.Value], extra: float) -> ir.Value:
        return b.Mul(*(b.Add(b.Max(each, 0.0), extra) if extra else b.Max(each, 0.0) for each in lengths))

    common = sides([b.op(*each) for each in zip(("Max", "Max", "Min", "Min"), own, others)])
    shared = area(common, shared_pixel)
    if shared_pixel:
        shared = b.Where(b.Less(b.Min(*common), 0.0), shared_pixel, shared)
    union = b.Sub(b.Add(area(sides(own), pixel), area(sides(others), pixel)), shared)
    return b.Div(shared, b.Max(union, float(np.finfo(np.float32).tiny)))


def _with_direction(b: Builder, box: _Corners) -> _Corners:
    return [*box[:4], b.Cos(box[4]), b.Sin(box[4])]


def _rotated_iou(b: Builder, own: _Corners, others: _Corners) -> ir.Value:
    """Seen from its own centre and direction, a box is upright, and clamping the other's outline to it bounds what
    they share. Green's theorem gives that area, with no special case for edges that touch. Axis 1 has the four edges.
    """

    def turned(x: ir.Value, y: ir.Value, cos: ir.Value, sin: ir.Value) -> tuple[ir.Value, ir.Value]:
        return b.Sub(b.Mul(x, cos), b.Mul(y, sin)), b.Add(b.Mul(x, sin), b.Mul(y, cos))

    def vertices(signs: Array) -> tuple[ir.Value, ir.Value]:
        x, y = turned(b.Mul(others[2], signs[0]), b.Mul(others[3], signs[1]), others[4], others[5])
        return turned(b.Add(x, b.Sub(others[0], own[0])), b.Add(y, b.Sub(others[1], own[1])), own[4], b.Neg(own[5]))

    def share(part: ir.Value, whole: ir.Value) -> ir.Value:
        return clamped(b, b.Div(part, b.Where(b.Less(b.Abs(whole), _TINY), _TINY, whole)), 0.0, 1.0)

    (x0, y0), (x1, y1) = vertices(_VERTICES), vertices(np.roll(_VERTICES, 1, axis=2))
    right, top = b.Mul(own[2], 0.5), b.Mul(own[3], 0.5)
    xs = [clamped(b, x, b.Neg(right), right) for x in (x0, x1)]
    ys = [b.Add(y0, b.Mul(share(b.Sub(x, x0), b.Sub(x1, x0)), b.Sub(y1, y0))) for x in xs]
    low, high, bottom = b.Min(*ys), b.Max(*ys), b.Neg(top)
    below, above = share(b.Sub(bottom, low), b.Sub(high, low)), share(b.Sub(high, top), b.Sub(high, low))
    middle = b.Mul(b.Add(*(clamped(b, y, bottom, top) for y in ys)), 0.5)
    height = b.Add(b.Mul(b.Sub(above, below), top), b.Mul(b.Sub(b.Sub(1.0, above), below), middle))
    shared = b.Abs(b.ReduceSum(b.Mul(b.Sub(*xs), height), [1]))
    areas = [b.Mul(box[2], box[3]) for box in (own, others)]
    return b.Where(b.Less(b.Min(*areas), _TINY), 1.0, b.Div(shared, b.Sub(b.Add(*areas), shared)))


def _picker(
    b: Edit, scores: ir.Value, corners: _Corners, groups: ir.Value | None, overlaps: _Overlaps, wanted: int
) -> ir.Value:
    """The candidate in each row, or -1. A box suppresses only those of its group."""
    if wanted < 1:
        raise Decline("it must keep at least one box")

    def suppresses(inner: Builder, own: _Corners, others: _Corners) -> ir.Value:
        close = overlaps(inner, own[: len(corners)], others[: len(corners)])
        return close if groups is None else inner.And(close, inner.Equal(own[-1], others[-1]))

    columns = corners if groups is None else [*corners, b.cast(groups, F32)]
    return greedy_picks(b, columns, scores, suppresses, b.constant(float(wanted)), wanted)


def _detections(b: Builder, picks: ir.Value, corners: _Corners, *others: ir.Value) -> _Detections:
    batch, _, count = b.shape(picks)
    places = b.within(b.cast(b.Max(picks, 0.0), I64), 0, dims.MAX_SIZE)
    taken = [b.reshape(b.GatherElements(b.cast(x, F32), places, axis=2), [batch, count]) for x in (*corners, *others)]
    return _Detections(b.Greater(b.reshape(picks, [batch, count]), -1.0), taken[: len(corners)], *taken[len(corners) :])
