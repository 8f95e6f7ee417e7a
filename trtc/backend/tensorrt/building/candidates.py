"""Building a stage in further ways, and keeping the fastest engine that is right."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Sequence

import attrs

from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.backend.tensorrt.building.int8_parts import Timed, slower_in_int8
from trtc.backend.tensorrt.layers import nodes_of_layers
from trtc.errors import TrtcError, one_line
from trtc.ir.dtypes import F16, I8
from trtc.quantization.region import int8_layers
from trtc.runtime.manifest import StageInput
from trtc.stages.programs import lift_stage
from trtc.support.arrays import Feed
from trtc.tuning import FIXING, UNFUSING, UNQUANTIZING

_NOISE = 1.02  # between the times of two builds of one network
_WORTH_MEMORY, _LARGEST_COPIED = 1.05, 256 << 20  # each profile may hold its own copy of the weights


@attrs.frozen(slots=False)
class Candidates:
    """`feeds` gives the stage's inputs in the check, the smallest first."""

    engines: Engines
    index: int
    feeds: Callable[[], Sequence[Feed]]
    is_right: Callable[[Engine], bool]

    def tuned(self, plain: Engine, rules: Sequence[str], processors: int | None) -> Engine:
        dtypes = self.engines.host.dtypes[self.index]
        is_float32 = not plain.options.tf32 and not dtypes & {F16, I8}
        processors = processors if is_float32 and plain.options.preview else None
        built: list[Engine] = []
        tried = [{}, plain.stage.tuning]
        choices = [_keeping_fusions(rules), tuple(rules)] if F16 in dtypes else [_keeping_fusions(rules)]
        for chosen in dict.fromkeys(choices):
            options = attrs.evolve(plain.options, tuning=chosen, processors=processors)
            if (variant := self.engines.host.variant(self.index, options)).fired not in tried:
                tried.append(variant.fired)
                with contextlib.suppress(TrtcError):
                    built.append(self.engines.build(self.index, options, " again, tuned", variant))
        return self._fastest(plain, built, _NOISE)

    def without_slow_int8(self, current: Engine, rules: Sequence[str]) -> Engine:
        """Of INT8 as compiled, fp16 throughout, and fp16 for the parts that are faster so. A tie goes to fp16."""
        layers = frozenset(int8_layers(self.engines.host.programs[self.index].graph)) - current.options.widened
        if UNQUANTIZING not in rules or not layers:
            return current
        tuning = current.options.tuning or _keeping_fusions(rules)
        try:
            options = attrs.evolve(current.options, unquantized=layers, tuning=tuning)
            built = [self.engines.build(self.index, options, " again, in fp16")]
        except TrtcError as error:
            return _noted(current, f"not timed against fp16: {one_line(error)}")
        with contextlib.suppress(TrtcError):
            slow = slower_in_int8(*(self._layer_times(each, layers) for each in (current, built[0])))
            if slow and slow != layers:
                options = attrs.evolve(current.options, unquantized=slow)
                built.append(self.engines.build(self.index, options, " again, with less INT8"))
        best = self._fastest(current, built, 1 / _NOISE)
        gain, back = self._time(built[0], self._usual) / self._time(best, self._usual), len(best.options.unquantized)
        if back == len(layers):
            return _noted(best, "all layers went back to fp16, as INT8 is no faster on this GPU")
        returned = f"; {back} of {len(layers)} layers went back to fp16, in which they are faster" if back else ""
        return _noted(best, f"{gain:.2f} times as fast as fp16{returned}")

    def with_fixed_batches(self, current: Engine) -> Engine:
        """TensorRT picks kernels at one shape of a profile, and folds and fuses more where no dimension is dynamic."""
        batches = _usual_batches(current.stage.inputs)
        if not batches or self.engines.host.manifest.state or current.plan.stat().st_size > _LARGEST_COPIED:
            return current
        try:
            options = attrs.evolve(current.options, fixed_batches=batches)
            fixed = self.engines.build(self.index, options, " again, with fixed batches")
        except TrtcError:
            return current
        gains = [self._time(current, feed) / self._time(fixed, feed) for feed in (self.feeds()[0], self._usual)]
        # Other batches, and servers that load the plan themselves, run its first profile at these shapes too.
        as_dynamic = attrs.evolve(fixed, stage=attrs.evolve(fixed.stage, fixed_batches=None))
        is_faster = max(gains) >= _WORTH_MEMORY and min(gains) * _NOISE >= 1
        if not (is_faster and self.is_right(as_dynamic) and self.is_right(fixed)):
            return current
        tuning = {**(fixed.stage.tuning or {}), FIXING: len(batches)}
        kept = attrs.evolve(fixed.stage, tuning=tuning, repairs=current.stage.repairs, int8=current.stage.int8)
        return attrs.evolve(fixed, stage=kept)

    def _layer_times(self, engine: Engine, wanted: Collection[str]) -> list[Timed]:
        host = self.engines.host
        program = lift_stage(host.variant(self.index, engine.options).model, engine.stage.inputs, host.target)
        timed = self.engines.device.layer_times(engine.plan, engine.stage, self._usual)
        nodes = nodes_of_layers([layer for layer, _ in timed], program)
        return [({x.name for x in own if x.name and x.name in wanted}, took) for own, (_, took) in zip(nodes, timed)]

    def _fastest(self, current: Engine, others: Sequence[Engine], least_gain: float) -> Engine:
        """At the optimum shapes, and of those that are level there, at the smallest."""
        if not others:
            return current
        to_beat = self._time(current, self._usual) / least_gain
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


def _usual_batches(inputs: Sequence[StageInput]) -> tuple[int, ...]:
    """The smallest and the optimum, if the batch is the only dynamic dimension. Other sizes seldom come twice."""
    dynamic = [each for each in inputs if each.min != each.max]
    ranges = {(each.min[0], each.opt[0], each.max[0]) for each in dynamic}
    has_more = any(each.values or each.further_profiles or each.min[1:] != each.max[1:] for each in inputs)
    return () if has_more or len(ranges) != 1 else tuple(sorted({*ranges.pop()[:2]} - {0}))


def _keeping_fusions(rules: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in rules if name != UNFUSING)


def _noted(engine: Engine, int8: str) -> Engine:
    return attrs.evolve(engine, stage=attrs.evolve(engine.stage, int8=int8))
