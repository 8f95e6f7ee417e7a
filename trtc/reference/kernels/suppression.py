"""The NMS plugins, after TensorRT's efficientNMSPlugin and batchedNMSPlugin, and mmdeploy's batched_nms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from trtc.reference.kernels.table import kernel
from trtc.support.arrays import Array

_SELECTED = 5000


def _ordered(boxes: Array) -> Array:
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def _jaccard(box: Array, boxes: Array, pixel: int = 0, shared_pixel: int = 0) -> Array:
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    sides = np.where((sides < 0).any(1, keepdims=True), 0, sides) + shared_pixel
    shared = sides.prod(1)
    union = (box[2:] - box[:2] + pixel).prod() + (boxes[:, 2:] - boxes[:, :2] + pixel).prod(1) - shared
    return np.where(shared > 0, shared / union, 0)


def _rotated_jaccard(box: Array, boxes: Array) -> Array:
    """The shared polygon has the points where edges cross, and each box's vertices that the other holds."""

    def outline(of: Array) -> Array:
        x, y, width, height, angle = of.astype(float).T[..., None]
        own = width / 2 * np.array([-1, -1, 1, 1]) + 1j * height / 2 * np.array([1, -1, -1, 1])
        return np.broadcast_to(x + 1j * y + own * np.exp(1j * angle), (len(boxes), 4))

    def cross(left: Array, right: Array) -> Array:
        return np.asarray((left.conj() * right).imag)

    def holds(corners: Array, points: Array) -> Array:
        along = [(points - corners[:, :1]) / (corners[:, at, None] - corners[:, :1]) for at in (1, 3)]
        return np.asarray((np.abs(np.real(along) - 0.5) <= 0.5 + 1e-9).all(0))

    a, b = outline(box), outline(boxes)
    da, db, gap = (np.roll(a, 1, 1) - a)[:, :, None], (np.roll(b, 1, 1) - b)[:, None], b[:, None] - a[:, :, None]
    s, t = cross(db, gap) / cross(db, da), cross(da, gap) / cross(db, da)
    crosses = (np.abs(cross(db, da)) > 1e-14) & (np.abs(s - 0.5) <= 0.5) & (np.abs(t - 0.5) <= 0.5)
    points = np.concatenate([(a[:, :, None] + da * s).reshape(-1, 16), a, b], 1)
    valid = np.concatenate([crosses.reshape(-1, 16), holds(b, a), holds(a, b)], 1)
    points = np.where(valid, points, points[np.arange(len(boxes)), valid.argmax(1)][:, None])
    points -= points.mean(1, keepdims=True)
    points = np.take_along_axis(points, np.angle(points).argsort(1), 1)
    shared = np.where(valid.any(1), cross(points, np.roll(points, -1, 1)).sum(1) / 2, 0)
    own, areas = box[2] * box[3], boxes[:, 2] * boxes[:, 3]
    return np.where(np.minimum(own, areas) < 1e-14, 1, shared / (own + areas - shared))


def _survivors(count: int, suppressed_by: Callable[[int], Array], most: int) -> list[int]:
    """Of candidates that are sorted by score."""
    kept: list[int] = []
    alive = np.ones(count, bool)
    while len(kept) < most and alive.any():
        kept.append(best := int(alive.argmax()))
        alive &= ~suppressed_by(best)
        alive[best] = False
    return kept


def _ranked(scores: Array, passes: Array) -> Array:
    places = np.flatnonzero(passes)
    return places[np.argsort(-scores.ravel()[places], kind="stable")]


def _for_each_class(boxes: Array, scores: Array) -> tuple[Array, Array]:
    """[batch, box, class, 4] and [batch, box, class]."""
    scores = scores.reshape(scores.shape[:3])
    return np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, boxes.shape[-1])), scores


@kernel("EfficientNMS_TRT")
def efficient_nms(
    boxes: Array,
    scores: Array,
    anchors: Array | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    box_coding: int = 0,
    class_agnostic: int = 0,
) -> tuple[Array, ...]:
    boxes, scores = _for_each_class(boxes, scores)
    if anchors is not None and box_coding:
        centres, sizes = anchors[:, :, None, :2], anchors[:, :, None, 2:]
        boxes = np.concatenate([boxes[..., :2] * sizes + centres, sizes * np.exp(boxes[..., 2:])], -1)
    elif anchors is not None:
        boxes = _ordered(boxes) + _ordered(anchors[:, :, None])
    threshold = np.float32(score_threshold)
    if score_activation:
        threshold = np.log(threshold / (1 - threshold)) if threshold > 0 else np.float32(-32768)
    rows = len(scores), max_output_boxes
    counts, classes = np.zeros((len(scores), 1), np.int32), np.zeros(rows, np.int32)
    corners, best = np.zeros((*rows, 4), np.float32), np.zeros(rows, np.float32)

    def detect(image: int) -> None:
        passes = (scores[image] >= threshold) & (np.arange(scores.shape[2]) != background_class)
        numbers, labels = np.divmod(_ranked(scores[image], passes)[:_SELECTED], scores.shape[2])
        found = boxes[image, numbers, labels]
        if box_coding:
            found = np.concatenate([found[:, :2] - found[:, 2:] / 2, found[:, :2] + found[:, 2:] / 2], 1)
        upright, groups = _ordered(found), labels * (not class_agnostic)
        kept = _survivors(
            len(found),
            lambda at: (_jaccard(upright[at], upright) >= np.float32(iou_threshold)) & (groups == groups[at]),
            max_output_boxes,
        )
        raw, used = scores[image, numbers, labels][kept], np.s_[image, : len(kept)]
        counts[image], corners[used], classes[used] = len(kept), found[kept], labels[kept]
        best[used] = 1 / (1 + np.exp(-raw)) if score_activation else raw

    for image in range(len(scores)):
        detect(image)
    return counts, corners, best, classes


def _batched(
    boxes: Array,
    scores: Array,
    suppresses: Callable[[Array, Array], Array],
    most: int,
    wanted: int,
    threshold: float,
    background: int,
    clips: int,
) -> tuple[Array, Array, Array]:
    """Rows of corners and a score; the classes; the boxes' numbers."""
    boxes, scores = _for_each_class(boxes, scores)
    table = np.zeros((len(scores), wanted, boxes.shape[-1] + 1), np.float32)
    classes, numbers = np.full((2, len(scores), wanted), -1, np.int32)

    def of_class(image: int, label: int) -> Array:
        own = scores[image, :, label]
        order = _ranked(own, own > np.float32(threshold))[: most if most > 0 else None]
        found = boxes[image, order, label]
        return order[_survivors(len(found), lambda at: suppresses(found[at], found), wanted)]

    for image, own in enumerate(scores):
        kept = [(box, label) for label in range(own.shape[1]) if label != background for box in of_class(image, label)]
        for row, (box, label) in enumerate(sorted(kept, key=own.__getitem__, reverse=True)[:wanted]):
            corners = boxes[image, box, label]
            table[image, row] = *(corners.clip(0, 1) if clips else corners), own[box, label]
            classes[image, row], numbers[image, row] = label, box
    return table, classes, numbers


@kernel("BatchedNMSDynamic_TRT")
def batched_nms(boxes: Array, scores: Array, **given: Any) -> tuple[Array, ...]:
    pixel = int(not given.get("isNormalized", 1))
    shared_pixel, limit = pixel * bool(given.get("caffeSemantics", 1)), np.float32(given["iouThreshold"])
    table, classes, _ = _batched(
        boxes,
        scores,
        lambda box, others: _jaccard(_ordered(box), _ordered(others), pixel, shared_pixel) > limit,
        given["topK"],
        given["keepTopK"],
        given["scoreThreshold"],
        given.get("backgroundLabelId", -1),
        given.get("clipBoxes", 1),
    )
    counts = (classes >= 0).sum(1, np.int32, keepdims=True)
    return counts, table[..., :4], table[..., 4], classes.astype(np.float32)


@kernel("BatchedNMS_TRT")
def static_batched_nms(boxes: Array, scores: Array, **given: Any) -> tuple[Array, ...]:
    counts, *rest = batched_nms(boxes, scores, **given)
    return counts[:, 0], *rest


@kernel("TRTBatchedNMS TRTBatchedRotatedNMS")
def mmdeploy_batched_nms(boxes: Array, scores: Array, **given: Any) -> tuple[Array, ...]:
    table, classes, numbers = _batched(
        boxes,
        scores,
        lambda box, others: (
            (_jaccard if len(box) == 4 else _rotated_jaccard)(box, others) > np.float32(given["iou_threshold"])
        ),
        given["topk"],
        given["keep_topk"],
        given["score_threshold"],
        given.get("background_label_id", -1),
        given.get("clip_boxes", 1),
    )
    is_shared = boxes.shape[2:-1] in ((), (1,))
    return table, classes, numbers if is_shared else np.where(classes < 0, -1, classes * boxes.shape[1] + numbers)


@kernel("mmcv.NonMaxSuppression")
def mmcv_nms(boxes: Array, scores: Array, *, iou_threshold: float, offset: int = 0) -> Array:
    order = np.argsort(-scores, kind="stable")
    found = boxes[order] + np.array([0, 0, offset, offset], np.float32)
    return order[_survivors(len(found), lambda at: _jaccard(found[at], found) > np.float32(iou_threshold), len(found))]


@kernel("NMSRotated")
def rotated_nms(boxes: Array, scores: Array, *, iou_threshold: float, score_threshold: float = 0.0) -> Array:
    def kept(found: Array, own: Array) -> Array:
        found = found[order := _ranked(own, own > np.float32(score_threshold))]
        return order[_survivors(len(found), lambda at: _rotated_jaccard(found[at], found) > iou_threshold, len(found))]

    rows = [(*pair, box) for pair in np.ndindex(scores.shape[:2]) for box in kept(boxes[pair[0]], scores[pair])]
    return np.array(rows, np.int64).reshape(-1, 3)


@kernel("SoftNonMaxSuppression")
def soft_nms(
    boxes: Array, scores: Array, *, iou_threshold: float, sigma: float, min_score: float, method: int, offset: int = 0
) -> tuple[Array, Array]:
    grown, scores = boxes + np.array([0, 0, offset, offset], np.float32), scores.copy()
    kept, left = [], np.arange(len(boxes))
    while left.size:
        kept.append(best := left[scores[left].argmax()])
        iou = _jaccard(grown[best], grown[left := left[left != best]])
        hard = np.where(iou >= np.float32(iou_threshold), 1 - iou if method else 0, 1)
        scores[left] *= np.exp(-iou * iou / sigma) if method == 2 else hard
        left = left[scores[left] >= np.float32(min_score)]
    return np.column_stack([boxes[kept], scores[kept]]), np.array(kept, np.int64)
