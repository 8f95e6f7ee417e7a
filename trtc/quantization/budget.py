"""The accuracy budget as it applies to INT8, whose noise varies much from one input to the next."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from trtc.accuracy.budget import FP16_DB, Budget
from trtc.accuracy.deviation import Deviation, Limit
from trtc.accuracy.samples import Sample
from trtc.support.arrays import Array
from trtc.support.compare import HUGE

_ONE_INPUT_DB = 6.0  # by which a single input may fall short of a budget that was met on average
INT8_DB = 20.0
_VARYING_DB = 15.0  # against the part of an output that changes from one sample, token or row to the next
LEAD = 0.5  # of the first logit over the second, below which a label is near a tie
_LABELS_KEPT, _LARGEST_LOGIT = 0.98, 100


def default_budget(samples: Sequence[Sample], outputs: Collection[str]) -> Budget:
    needed = {name: min(max(_VARYING_DB + constant_db(samples, name), INT8_DB), FP16_DB) for name in outputs}
    return Budget({name: round(each, 1) for name, each in needed.items()}, None, True)


def constant_db(samples: Sequence[Sample], name: str) -> float:
    """By how much a constant part, such as a bias on every logit, raises an output's SNR and so hides its noise."""
    arrays = [each.expected[name] for each in samples if name in each.expected]
    if not arrays or len({each.shape[-1:] for each in arrays}) > 1 or not all(each.size for each in arrays):
        return 0
    rows = np.concatenate([each.reshape(-1, *each.shape[-1:]) for each in arrays]).astype(np.float64)
    rows = np.where(np.abs(rows) < HUGE, rows, 0)
    varying = float(rows.var(0).mean())
    return 10 * math.log10(np.square(rows).mean() / varying) if varying else 0


def pooled(found: Sequence[Deviation]) -> Deviation:
    """Each sample's noise counts alike, as a share of its own signal."""
    noise = sum(10 ** (-each.snr_db / 10) for each in found) / len(found)
    return Deviation(
        -10 * math.log10(noise),
        max(each.largest for each in found),
        changed=sum(each.changed for each in found),
        total=sum(each.total for each in found),
        misfit=next((each.misfit for each in found if each.misfit), None),
    )


def is_within(found: Deviation, snr_db: float) -> bool:
    """As large a share of labels, or of selected rows, may change as the noise is of the signal."""
    return not found.misfit and found.snr_db >= snr_db and found.changed <= found.total * 10 ** (-snr_db / 20)


def clear_labels(wanted: Array, got: Array) -> list[bool]:
    """If the output can be a classifier's logits or probabilities: whether each label away from a tie is kept."""
    if wanted.dtype.kind != "f" or wanted.ndim != 2 or wanted.shape != got.shape or wanted.shape[1] < 2:
        return []
    ordered = np.sort(wanted)
    second, first = ordered[:, -2:].T
    are_probabilities = (ordered[:, 0] >= 0) & (np.abs(wanted.sum(1) - 1) < 0.01)
    leads = np.where(are_probabilities, first >= second * math.exp(LEAD), first >= second + LEAD)
    return list((wanted.argmax(1) == got.argmax(1))[leads & (np.abs(first) < _LARGEST_LOGIT)])


def keeps_labels(kept: Sequence[bool]) -> bool:
    return sum(kept) >= _LABELS_KEPT * len(kept)


def int8_limit(snr_db: float, wanted: Array) -> Limit:
    """For an engine's output on one input."""
    least = snr_db - _ONE_INPUT_DB
    return Limit(least, changed=math.ceil(wanted.size * 10 ** (-least / 20)), moved=wanted.size)
