"""How an output differs from the original's, and whether that is within a limit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import attrs
import numpy as np

from trtc.accuracy.rows import pair_rows
from trtc.support.arrays import Array, Feed
from trtc.support.compare import HUGE, peak

EXACT_DB, BROKEN_DB = 200.0, -200.0  # which JSON can hold, as it cannot infinities
FLOAT32_NOISE = 2e-5  # relative, in each Conv and MatMul: several times what summing in another order gives

_MARGIN = 2  # on the error that near ties and rounding were seen to cause
_MARGIN_DB = 20 * math.log10(_MARGIN)
_OUTLIERS, _MOST_FOR_OUTLIERS_DB = 0.01, 12  # their share of an output's elements, and the most that they excuse
_FEW = 0.2  # of an output's integers. If more than these may change, they are quantities and not labels


@attrs.frozen
class Deviation:
    """Where rows were selected, the first two are over the rows that both runs have."""

    snr_db: float = EXACT_DB
    largest: float = 0.0  # as a share of the peak
    changed: int = 0  # integers that differ, or rows that only one run selected
    moved: int = 0  # the most places by which a selected row is out of order, but for one in a hundred
    total: int = 0  # integers, or rows
    misfit: str | None = None  # another shape, which leaves nothing to compare
    outliers_db: float = 0.0  # by how much the ratio rises without the worst elements

    @property
    def noise(self) -> float:
        """One number to rank by. Those of independent causes add up."""
        return (
            min(10 ** (-self.snr_db / 10) + self.largest**2, 1e3)
            + bool(self.misfit)
            + self.changed / max(self.total, 1)
        )

    def __str__(self) -> str:
        if self.misfit or self.snr_db == BROKEN_DB:
            return self.misfit or "has NaN, infinite or huge values in other places"
        if self.changed:
            return f"differs in {self.changed} of {self.total} integers or selected rows"
        order = f", and a row is {self.moved} places out of order" if self.moved else ""
        return f"has {self.snr_db:.1f} dB of signal to noise, and errors up to {self.largest:.2g} of its peak{order}"


@attrs.frozen
class Limit:
    snr_db: float
    largest: float | None = None
    changed: int = 0
    moved: int = 0
    any_shape: bool = False  # a near tie decides the shape
    outliers: bool = False  # the model magnifies any rounding in a few elements, which do not count
    is_quantity: bool = False  # its integers are rounded floats, such as pixels, and are judged as floats

    def admits(self, found: Deviation) -> bool:
        if found.misfit:
            return self.any_shape
        if found.changed > self.changed or found.moved > self.moved:
            return False
        snr_db = found.snr_db + (min(found.outliers_db, _MOST_FOR_OUTLIERS_DB) if self.outliers else 0)
        return snr_db >= self.snr_db and (self.largest is None or found.largest <= self.largest)

    def widened(self, harmless: Deviation) -> Limit:
        """With room for a deviation like this, which near ties or rounding were seen to cause."""
        changed = max(self.changed, _MARGIN * harmless.changed)
        return attrs.evolve(
            self,
            snr_db=min(self.snr_db, harmless.snr_db - _MARGIN_DB),
            largest=self.largest and max(self.largest, _MARGIN**2 * harmless.largest),  # an extreme varies more
            changed=changed,
            moved=max(self.moved, _MARGIN * harmless.moved + changed),
            any_shape=self.any_shape or harmless.misfit is not None,
        )


def deviations(expected: Feed, actual: Feed, rows: Mapping[str, int]) -> dict[str, Deviation]:
    """`rows` has the axis of each output along which a TopK or a NonMaxSuppression chose."""
    found = {name: deviation(wanted, actual[name]) for name, wanted in expected.items()}
    groups: dict[object, list[str]] = defaultdict(list)
    for name, axis in rows.items():
        if name in expected and _fits_but_for(axis, wanted := expected[name], got := actual[name]):
            groups[wanted.shape[: axis + 1], got.shape[axis]].append(name)
    for names in groups.values():
        if any(found[name] != Deviation(total=found[name].total) for name in names):
            found.update(_by_rows({name: (expected[name], actual[name]) for name in names}, rows[names[0]]))
    return found


def deviation(wanted: Array, got: Array) -> Deviation:
    wanted, got = np.asarray(wanted), np.asarray(got)
    if wanted.shape != got.shape:
        return Deviation(misfit=f"has shape {list(got.shape)}, and should have {list(wanted.shape)}")
    if wanted.dtype.kind not in "iub":
        return _of_numbers(wanted, got)
    changed = int(np.count_nonzero(wanted != got))
    sizes = _of_numbers(wanted, got) if changed > _FEW * wanted.size else Deviation()
    return attrs.evolve(sizes, changed=changed, total=wanted.size)


def _of_numbers(wanted: Array, got: Array) -> Deviation:
    wanted, got = wanted.astype(np.float64).ravel(), got.astype(np.float64).ravel()
    if not (ordinary := np.abs(wanted) < HUGE).all():
        if not np.allclose(got[~ordinary], wanted[~ordinary], rtol=0.01, equal_nan=True):
            return Deviation(BROKEN_DB, 1.0)
        wanted, got = wanted[ordinary], got[ordinary]
    gap = np.abs(got - wanted)
    if not (largest := float(gap.max(initial=0))) < HUGE:
        return Deviation(BROKEN_DB, 1.0)
    top = peak(wanted)
    signal, noise = max(float(wanted @ wanted), top**2), float(gap @ gap)
    if not noise:
        return Deviation()
    kept = gap.size - int(_OUTLIERS * gap.size)
    gap.partition(kept - 1)
    outliers_db = 10 * math.log10(noise / max(float(gap[:kept] @ gap[:kept]), noise * 1e-9))
    return Deviation(min(10 * math.log10(signal / noise), EXACT_DB), largest / top, outliers_db=outliers_db)


def _fits_but_for(axis: int, wanted: Array, got: Array) -> bool:
    others = {(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (wanted, got)}
    return axis < wanted.ndim == got.ndim and len(others) == 1


def _by_rows(outputs: Mapping[str, tuple[Array, Array]], axis: int) -> dict[str, Deviation]:
    def tables(array: Array) -> Array:
        return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))

    wanted, got = ([tables(pair[side]) for pair in outputs.values()] for side in (0, 1))
    images, rows = len(wanted[0]), max(wanted[0].shape[1], got[0].shape[1])
    paired = [pair_rows([each[at] for each in wanted], [each[at] for each in got]) for at in range(images)]
    counts = {
        "changed": images * rows - sum(map(len, paired)),
        "moved": max(map(_farthest_move, paired), default=0),
        "total": images * rows,
    }
    image = np.repeat(np.arange(images), [len(pairs) for pairs in paired])
    places = np.concatenate([np.empty((0, 2), int), *paired]).T
    return {
        name: attrs.evolve(_of_numbers(ours[image, places[0]], theirs[image, places[1]]), **counts)
        for name, ours, theirs in zip(outputs, wanted, got)
    }


def _farthest_move(pairs: Array) -> int:
    """Among hundreds of rows, a few that are nearly alike get each other's partners."""
    moves = np.sort(np.abs(pairs[:, 0] - pairs[:, 1]))
    return int(moves[: len(moves) - int(_OUTLIERS * len(moves))].max(initial=0))
