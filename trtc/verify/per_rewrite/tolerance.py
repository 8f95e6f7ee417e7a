"""Which elements of a replacement's outputs are wrong, and not merely different.

An element may differ where the original is undefined, and by as much as rounding could move that very element.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import RunError
from trtc.onnx_io.forked import Runnable
from trtc.reference.running import Variant, load_reference
from trtc.support.arrays import Array, Feed
from trtc.support.compare import TOLERANCE, gaps, is_telling, other_form, peak, scales
from trtc.verify.per_rewrite.excerpt import Excerpt
from trtc.verify.per_rewrite.variants import fills, noises, with_noise, with_undefined_filled

LOOP_SECONDS = 2  # for one run: a drawn value may keep a Loop from ending

_MARGIN = 2  # on what noise was seen to do
_STRICTNESS = 100  # how much finer the tolerance is, where nothing but rounding may differ
_SUBNORMAL = {"float16": 2.0**-22}  # a few of the steps between the smallest numbers


@attrs.frozen(slots=False)
class _Runs:
    """A variant of a model, with each setting of its further input. It is loaded only if an element needs it."""

    model: ir.Model
    variant: Variant
    settings: Callable[[], Iterable[Feed]]

    def on(self, feed: Feed) -> Iterator[Feed]:
        for setting in self.settings():
            with contextlib.suppress(RunError):
                if self._session:
                    yield self._session.run(feed | setting)

    @functools.cached_property
    def _session(self) -> Runnable | None:
        try:
            return load_reference(self.model, variant=self.variant, loop_seconds=LOOP_SECONDS)
        except RunError:
            return None


class Excuses:
    """With `is_strict`, the usual tolerance is no excuse."""

    def __init__(self, excerpt: Excerpt, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._filled = _Runs(
            excerpt.before, functools.partial(with_undefined_filled, has_int64=excerpt.has_int64), fills
        )
        self._noisy = _Runs(excerpt.before, with_noise, noises)
        self._noisy_replacement = _Runs(excerpt.after, with_noise, noises)
        self._ordinary: dict[str, float] = {}  # each result's peak on the first values drawn, which are ordinary

    def has_unsteady_form(self, feed: Feed, expected: Feed) -> bool:
        """Whether the original is undefined anywhere, or rounding changes the shape of a result."""
        filled, noisy = self._filled.on(feed), self._noisy.on(feed)
        return any(not np.array_equal(run[name], expected[name]) for run in filled for name in expected) or any(
            other_form(expected[name], run[name]) for run in noisy for name in expected
        )

    def wrong_elements(self, feed: Feed, name: str, wanted: Array, got: Array) -> Array:
        wrong = np.asarray(wanted != got)
        if wanted.dtype.name in TOLERANCE:
            if is_telling(wanted):
                self._ordinary.setdefault(name, peak(wanted))
            if not wrong.any():
                return wrong
            wrong, excuses = self._for_floats(feed, name, wanted, got)
        elif wanted.dtype.kind in "biu":
            excuses = [
                (self._filled, lambda other: other != wanted),
                (self._noisy, lambda other: (np.minimum(wanted, other) <= got) & (got <= np.maximum(wanted, other))),
            ]
        else:
            return wrong
        for runs, excused in excuses:
            for run in runs.on(feed) if wrong.any() else ():
                if not other_form(wanted, run[name]):
                    wrong = np.asarray(wrong & ~excused(run[name]))
                if not wrong.any():
                    break
        return wrong

    def _for_floats(
        self, feed: Feed, name: str, wanted: Array, got: Array
    ) -> tuple[Array, list[tuple[_Runs, Callable[[Array], Array]]]]:
        """The elements beyond the tolerance, and what may excuse them."""
        tolerance, gap = TOLERANCE[wanted.dtype.name], gaps(wanted, got)
        share = tolerance / _STRICTNESS if self._is_strict else tolerance
        allowed = share * scales(wanted) + _SUBNORMAL.get(wanted.dtype.name, 0)
        # The replacement's own cancellation is rounding too, while it is small beside ordinary results or the operands.
        operands = (peak(array) for array in feed.values() if array.dtype.name in TOLERANCE)
        most = tolerance * max([self._ordinary.get(name, 0.0), *operands])
        return np.asarray((gap > allowed) & ~np.isnan(wanted)), [
            (self._filled, lambda other: gaps(wanted, other) > allowed),
            (self._noisy, lambda other: gap <= allowed + _MARGIN * gaps(wanted, other)),
            (self._noisy_replacement, lambda other: gap <= allowed + np.minimum(_MARGIN * gaps(got, other), most)),
        ]
