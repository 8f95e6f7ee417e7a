"""One `trtc build`: build each stage, check, repair what is wrong, and keep a tuned engine where it is faster."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import attrs

from trtc.accuracy.budget import BudgetLike
from trtc.backend.tensorrt.builder import BuildOptions, CannotBuild
from trtc.backend.tensorrt.building.check import Check, Fault
from trtc.backend.tensorrt.building.device import CannotRun
from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.errors import TrtcError, UsageError
from trtc.support.arrays import Feed
from trtc.support.onnx_types import F16


@attrs.define(slots=False)
class Session:
    engines: Engines
    feeds: Sequence[Feed]
    accuracy: BudgetLike
    tuning: Sequence[str]  # the rules to try
    processors: int | None  # of the GPU, on a release that has a preview of dynamic shapes
    recovers: bool = False
    is_weakly_typed: bool = False
    _built: list[Engine] = attrs.field(factory=list)

    def run(self, checks: bool) -> list[Engine]:
        self._built = list(map(self._build, range(len(self.engines.host.manifest.stages))))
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
                self._tune(index)
            self._fault(*self._built)  # the summary is of the latest to pass, which may not have been kept
            found = self._check.summary()
        return [attrs.evolve(each, stage=attrs.evolve(each.stage, check=found)) for each in self._built]

    @functools.cached_property
    def _check(self) -> Check:
        host = self.engines.host
        return Check(host, self.feeds, self.accuracy, self._float32_engine if host.manifest.plugins else host.run_stage)

    def _build(self, index: int) -> Engine:
        if not self.recovers:
            return self._first(index, self.engines.options.parser)
        from trtc.backend.tensorrt.recovery import recovering

        return recovering(self.engines, index, self._first)

    def _first(self, index: int, parser: bool) -> Engine:
        manifest = self.engines.host.manifest
        tf32 = manifest.allows_tf32(manifest.stages[index])
        options = attrs.evolve(self.engines.options, tf32=tf32, parser=parser)
        errors = []
        for changed, why in [(options, ""), *self._fallbacks(index, options)]:
            try:
                engine = self.engines.build(index, changed, why and f" with {why}")
            except CannotBuild as error:
                errors.append(error)
                continue
            repairs = [f"{why}, as it does not build otherwise"] if why else None
            return attrs.evolve(engine, stage=attrs.evolve(engine.stage, repairs=repairs))
        raise errors[0] if len(errors) == 1 else TrtcError("\n".join(dict.fromkeys(map(str, errors))))

    def _fallbacks(self, index: int, options: BuildOptions) -> Iterator[tuple[BuildOptions, str]]:
        if self.is_weakly_typed and F16 in self.engines.host.dtypes[index]:
            yield attrs.evolve(options, pins_fp16=False), "no precision set on its fp16 MatMuls"
        if options.preview and self.processors:
            yield attrs.evolve(options, preview=False), "no preview of dynamic shapes"

    def _make_right(self) -> None:
        """To tell which stage is wrong, those after it run on the host."""
        from trtc.backend.tensorrt.building.repair import Repair

        self.engines.progress("checking", 1.0)
        if (whole := self._fault(*self._built)) is None:
            return
        for index, engine in enumerate(self._built):
            fault_of = functools.partial(self._fault, *self._built[:index])
            if fault := whole if len(self._built) == 1 else fault_of(engine):
                feed = self._stage_feeds(index, [fault.sample.feed])[0]
                repair = Repair(self.engines, index, engine, fault, feed, fault_of, bool(self.processors), self.tuning)
                self._built[index] = repair.run()

    def _tune(self, index: int) -> None:
        from trtc.backend.tensorrt.building.candidates import Candidates
        from trtc.tuning import FIXING

        earlier, later = self._built[:index], self._built[index + 1 :]
        candidates = Candidates(
            self.engines,
            index,
            functools.cache(lambda: self._stage_feeds(index, [each.feed for each in self._check.answers.samples])),
            lambda engine: self._fault(*earlier, engine, *later) is None,
        )
        tuned = candidates.tuned(self._built[index], self.tuning, self.processors)
        tuned = candidates.without_slow_int8(tuned, self.tuning)
        self._built[index] = candidates.with_fixed_batches(tuned) if FIXING in self.tuning else tuned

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
