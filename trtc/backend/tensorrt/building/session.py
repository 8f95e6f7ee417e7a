"""One `trtc build`: build each stage, check, repair what is wrong, and keep a tuned engine where it is faster."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import attrs

from trtc.accuracy.budget import BudgetLike
from trtc.backend.tensorrt.builder import CannotBuild
from trtc.backend.tensorrt.building.check import Check, Fault
from trtc.backend.tensorrt.building.device import CannotRun
from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.backend.tensorrt.building.repair import Repair
from trtc.errors import TrtcError, UsageError
from trtc.ir.dtypes import F16, I8
from trtc.support.arrays import Feed

_WORTH_KEEPING = 1.02  # less is within the noise between two builds of one network


@attrs.define(slots=False)
class Session:
    engines: Engines
    feeds: Sequence[Feed]
    accuracy: BudgetLike
    tuning: Sequence[str]  # the rules to try
    processors: int | None  # of the GPU, on a release that has a preview of dynamic shapes
    _built: list[Engine] = attrs.field(factory=list)

    def run(self, checks: bool) -> list[Engine]:
        self._built = [self._first(index) for index in range(len(self.engines.host.manifest.stages))]
        if not checks:
            return self._built
        try:
            self.engines.device.check_can_run()
            self._make_right()
            found = self._check.summary()
        except CannotRun as reason:
            if self.feeds:
                raise UsageError(f"--inputs: the engine cannot be checked, as {reason}") from None
            found = f"not checked: {reason}"
        if self.tuning and found.startswith("agrees"):
            for index in range(len(self._built)):
                found = self._check.summary() if self._tune(index) else found
        return [attrs.evolve(each, stage=attrs.evolve(each.stage, check=found)) for each in self._built]

    @functools.cached_property
    def _check(self) -> Check:
        host = self.engines.host
        return Check(host, self.feeds, self.accuracy, self._float32_engine if host.manifest.plugins else host.run_stage)

    def _first(self, index: int) -> Engine:
        manifest = self.engines.host.manifest
        tf32 = manifest.precision == "tf32" or bool(manifest.stages[index].tf32)
        options = attrs.evolve(self.engines.options, tf32=tf32)
        try:
            return self.engines.build(index, options)
        except CannotBuild as error:
            if not (options.preview and self.processors):
                raise
            try:
                engine = self.engines.build(index, attrs.evolve(options, preview=False), " without the preview")
            except CannotBuild as second:
                raise TrtcError("\n".join(dict.fromkeys(map(str, (error, second))))) from None
        repairs = ["no preview of dynamic shapes, with which it does not build"]
        return attrs.evolve(engine, stage=attrs.evolve(engine.stage, repairs=repairs))

    def _make_right(self) -> None:
        """To tell which stage is wrong, those after it run on the host."""
        self.engines.progress("checking", 1.0)
        if (whole := self._fault(*self._built)) is None:
            return
        for index, engine in enumerate(self._built):
            fault_of = functools.partial(self._fault, *self._built[:index])
            if fault := whole if len(self._built) == 1 else fault_of(engine):
                feed = self._stage_feeds(index, [fault.sample.feed])[0]
                repair = Repair(self.engines, index, engine, fault, feed, fault_of, bool(self.processors))
                self._built[index] = repair.run()

    def _tune(self, index: int) -> bool:
        """Whether the rules give an engine that is right too, and faster at the optimum shapes."""
        engines, plain = self.engines, self._built[index]
        is_float32 = not plain.options.tf32 and not engines.host.dtypes[index] & {F16, I8}
        processors = self.processors if is_float32 and plain.options.preview else None
        options = attrs.evolve(plain.options, tuning=tuple(self.tuning), processors=processors)
        if not (variant := engines.host.variant(index, options)).fired:
            return False
        with contextlib.suppress(TrtcError):
            tuned = engines.build(index, options, " again, tuned", variant)
            feeds = self._stage_feeds(index, [each.feed for each in self._check.answers.samples])
            usual = min(feeds, key=functools.partial(_distance_from_optimum, plain))
            before, after = (engines.device.time(each.plan, each.stage, usual) for each in (plain, tuned))
            earlier, later = self._built[:index], self._built[index + 1 :]
            if before >= _WORTH_KEEPING * after and self._fault(*earlier, tuned, *later) is None:
                self._built[index] = attrs.evolve(tuned, stage=attrs.evolve(tuned.stage, repairs=plain.stage.repairs))
                return True
        return False

    def _fault(self, *engines: Engine) -> Fault | None:
        return self._check.fault(functools.partial(self._run_stage, engines))

    def _run_stage(self, engines: Sequence[Engine], index: int, feed: Feed) -> Feed:
        if index >= len(engines):
            return self._check.standard(index, feed)
        return self.engines.device.run(engines[index].plan, engines[index].stage, feed)

    def _stage_feeds(self, index: int, feeds: Sequence[Feed]) -> list[Feed]:
        """What the stage is given when the model is given these."""
        found = []

        def watched(at: int, feed: Feed) -> Feed:
            found.extend([feed] if at == index else [])
            return self._run_stage(self._built, at, feed)

        for feed in feeds:
            with contextlib.suppress(TrtcError):
                self._check.outputs(watched, feed)
        return found

    def _float32_engine(self, index: int, feed: Feed) -> Feed:
        """Only an engine can run a plugin."""
        return self._run_stage(self._float32_engines, index, feed)

    @functools.cached_property
    def _float32_engines(self) -> list[Engine]:
        host = self.engines.host
        if not any(map(host.fp16_names, range(len(self._built)))):
            raise CannotRun("it has plugins, which the host cannot run")
        widened = [attrs.evolve(x.options, widened=host.fp16_names(at), tf32=False) for at, x in enumerate(self._built)]
        return [self.engines.build(at, options, " in float32, to compare with") for at, options in enumerate(widened)]


def _distance_from_optimum(engine: Engine, feed: Feed) -> float:
    inputs = engine.stage.inputs
    sizes = [pair for each in inputs for pair in zip(feed[each.name].shape, each.opt)]
    sizes += [pair for each in inputs if each.values for pair in zip(feed[each.name].flat, each.values.opt)]
    return sum(abs(math.log(max(size, 1) / max(usual, 1))) for size, usual in sizes)
