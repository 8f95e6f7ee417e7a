"""How well a model's outputs agree with the float model's, in the terms of its task. No labels are used."""

from __future__ import annotations

import numpy as np

from trtc.accuracy.deviation import deviation
from trtc.quantization.budget import LEAD
from trtc.support.arrays import Array, Feed

_LEAD_IN_PROBABILITY = 0.1  # of the float model's first class over its second, below which it is near a tie
_CONFIDENT, _FOUND, _SAME_PLACE = 0.7, 0.5, 0.75  # a detection's score on one side and on the other; their boxes' IoU


def agreement(feed: Feed, expected: Feed, actual: Feed) -> dict[str, float]:
    """Figures by name, the one that counts first. The task is told from the outputs; all have the batch on axis 0."""
    name, wanted = next(iter(expected.items()))
    figures = {}
    if {"logits", "pred_boxes"} <= expected.keys():
        figures = {"detections kept": _matched(expected, actual), "detections true": _matched(actual, expected)}
    elif wanted.ndim == 2:
        figures = _labels(wanted, actual[name])
    elif wanted.ndim == 3:
        mask = feed.get("attention_mask", np.ones(wanted.shape[:2]))[..., None]
        ours, theirs = ((each * mask).sum(1) for each in (wanted, actual[name]))
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        figures = {"mean cosine": float(cosines.mean())}
    return figures | {"SNR, dB": min(deviation(each, actual[name]).snr_db for name, each in expected.items())}


def _labels(wanted: Array, got: Array) -> dict[str, float]:
    same, ordered = wanted.argmax(1) == got.argmax(1), np.sort(wanted)
    scores = np.exp(ordered - np.logaddexp.reduce(ordered, 1, keepdims=True))
    among = {
        f"top-1, logit lead {LEAD}": ordered[:, -1] - ordered[:, -2] >= LEAD,
        f"top-1, probability lead {_LEAD_IN_PROBABILITY}": scores[:, -1] - scores[:, -2] >= _LEAD_IN_PROBABILITY,
        "top-1, all": np.ones_like(same),
    }
    return {name: float(same[clear].mean()) for name, clear in among.items() if clear.any()}


def _matched(ours: Feed, theirs: Feed) -> float:
    """The share of our confident detections that they find too, with the same label and at the same place."""
    found = []
    for image in range(len(ours["logits"])):
        labels, boxes = _detections(theirs, image, _FOUND)
        for label, box in zip(*_detections(ours, image, _CONFIDENT)):
            found.append(bool((_overlaps(box, boxes[labels == label]) >= _SAME_PLACE).any()))
    return float(np.mean(found)) if found else float("nan")


def _detections(outputs: Feed, image: int, least: float) -> tuple[Array, Array]:
    """DETR's last class is "no object"."""
    logits = outputs["logits"][image].astype(np.float64)
    scores = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :-1]
    kept = scores.max(1) >= least
    return scores.argmax(1)[kept], outputs["pred_boxes"][image][kept]


def _overlaps(box: Array, boxes: Array) -> Array:
    """Boxes are a centre and a size."""
    starts = np.maximum(box[:2] - box[2:] / 2, boxes[:, :2] - boxes[:, 2:] / 2)
    ends = np.minimum(box[:2] + box[2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2)
    shared = np.maximum(ends - starts, 0).prod(1)
    return np.asarray(shared / (box[2:].prod() + boxes[:, 2:].prod(1) - shared))
