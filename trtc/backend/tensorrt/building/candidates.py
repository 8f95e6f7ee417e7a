"""Building a stage in further ways, and keeping the fastest engine that is right."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import attrs

from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.errors import TrtcError
from trtc.ir.dtypes import F16, I8
from trtc.support.arrays import Feed
from trtc.tuning import UNFUSING

_NOISE = 1.02  # between the times of two builds of one network


@attrs.frozen(slots=False)
class Candidates:
    """`feeds` gives the stage's inputs in the check, the smallest first."""

    engines: Engines
    index: int
    feeds: Callable[[], Sequence[Feed]]
    is_right: Callable[[Engine], bool]

    def tuned(self, plain: Engine, rules: Sequence[str], processors: int | None) -> Engine:
        is_float32 = not plain.options.tf32 and not self.engines.host.dtypes[self.index] & {F16, I8}
        processors = processors if is_float32 and plain.options.preview else None
        built: list[Engine] = []
        tried: list[dict[str, int]] = [{}]
        for chosen in dict.fromkeys([tuple(name for name in rules if name != UNFUSING), tuple(rules)]):
            options = attrs.evolve(plain.options, tuning=chosen, processors=processors)
            if (variant := self.engines.host.variant(self.index, options)).fired not in tried:
                tried.append(variant.fired)
                with contextlib.suppress(TrtcError):
                    built.append(self.engines.build(self.index, options, " again, tuned", variant))
        return self._fastest(plain, built)

    def _fastest(self, current: Engine, others: Sequence[Engine]) -> Engine:
        """At the optimum shapes, and of those that are level there, at the smallest."""
        if not others:
            return current
        to_beat = self._time(current, self._usual) / _NOISE
        faster = {each: time for each in others if (time := self._time(each, self._usual)) < to_beat}
        while faster:
            level = [each for each, time in faster.items() if time <= _NOISE**2 * min(faster.values())]
            best = min(level, key=lambda each: self._time(each, self.feeds()[0]))
            if self.is_right(best):
                return attrs.evolve(best, stage=attrs.evolve(best.stage, repairs=current.stage.repairs))
            del faster[best]
        return current

    def _time(self, engine: Engine, feed: Feed) -> float:
        try:
            return self.engines.device.time(engine.plan, engine.stage, feed)
        except TrtcError:
            return math.inf

    @functools.cached_property
    def _usual(self) -> Feed:
        return min(self.feeds(), key=self._distance_from_optimum)

    def _distance_from_optimum(self, feed: Feed) -> float:
        inputs = self.engines.host.manifest.stages[self.index].inputs
        sizes = [pair for each in inputs for pair in zip(feed[each.name].shape, each.opt)]
        sizes += [pair for each in inputs if each.values for pair in zip(feed[each.name].flat, each.values.opt)]
        return sum(abs(math.log(max(size, 1) / max(usual, 1))) for size, usual in sizes)
