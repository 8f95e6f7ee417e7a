"""Pairing the rows that two runs selected, in whatever order each gave them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trtc.support.arrays import Array

_SAME_ROW = 0.05  # the most that a column may differ, as a share of its usual size
_MAX_FIELDS = 16  # columns that each mean something else, as a box's corners and its score do
_MAX_COLUMNS = 256  # of a wider row, which are enough to know it by
_MAX_SEARCHED = 2048  # rows on either side


def pair_rows(expected: Sequence[Array], actual: Sequence[Array]) -> Array:
    """Pairs of row numbers. Each side is matrices that describe the same rows, such as boxes, scores and labels."""
    (wanted_keys, wanted), (got_keys, got) = _features(expected, actual)
    by_key: dict[bytes, list[int]] = defaultdict(list)
    for row, key in enumerate(got_keys):
        by_key[key.tobytes()].append(row)
    groups = {key: np.array(rows) for key, rows in by_key.items()}
    taken, pairs = np.zeros(len(got_keys), bool), []
    for row, key in enumerate(wanted_keys):
        others = groups.get(key.tobytes(), np.empty(0, int))
        others = others[slice(*np.searchsorted(others, [row - _MAX_SEARCHED, row + _MAX_SEARCHED]))]
        if not (others := others[~taken[others]]).size:
            continue
        distances = np.max([_distance(ours[row], theirs[others]) for ours, theirs in zip(wanted, got)], 0)
        best = np.lexsort((np.abs(others - row), distances))[0]
        if distances[best] <= _SAME_ROW:
            taken[others[best]] = True
            pairs.append((row, others[best]))
    return np.array(pairs, int).reshape(-1, 2)


def _features(expected: Sequence[Array], actual: Sequence[Array]) -> list[tuple[Array, list[Array]]]:
    """For each side, the columns of whole numbers, which must be equal, and the others.

    Those are compared by distance, in groups that are each scaled to a usual size of 1.
    """
    sides: list[list[Array]] = [[np.zeros((len(each[0]), 1))] for each in (expected, actual)]
    keys = [list(side) for side in sides]
    for pair in zip(expected, actual):
        width = pair[0].shape[1]
        sampled = [np.nan_to_num(each[:, :: width // _MAX_COLUMNS + 1].astype(np.float32)) for each in pair]
        for columns in [slice(None)] if width > _MAX_FIELDS else [slice(at, at + 1) for at in range(width)]:
            parts = [each[:, columns].astype(np.float64) for each in sampled]
            is_label = width <= _MAX_FIELDS and all(np.array_equal(each, np.round(each)) for each in parts)
            scale = np.sqrt(np.sum(parts[0] ** 2) / max(parts[0].size, 1)) or 1.0
            for part, whole, own, side in zip(parts, pair, keys, sides):
                if is_label:
                    own.append(whole[:, columns].astype(np.float64) + 0.0)  # which makes -0 a 0
                else:
                    side.append(part / scale)
    return [(np.concatenate(own, 1), side) for own, side in zip(keys, sides)]


def _distance(row: Array, others: Array) -> Array:
    return np.asarray(np.sqrt(np.mean((others - row) ** 2, 1)))
