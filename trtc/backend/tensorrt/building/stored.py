"""Building with no compiler at hand, as `trtc.pyz` does: all that is known of the ONNX was stored beside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import attrs

from trtc.accuracy.samples import Answers, Sample
from trtc.backend.tensorrt.building.check import Check
from trtc.backend.tensorrt.building.device import CannotRun
from trtc.backend.tensorrt.building.engines import Engine
from trtc.backend.tensorrt.building.session import Session
from trtc.backend.tensorrt.constraints import Types
from trtc.errors import TrtcError, UsageError, VerificationError
from trtc.runtime.manifest import Manifest
from trtc.standalone.archive import Facts
from trtc.support.arrays import Feed


@attrs.frozen(slots=False)
class StoredHost:
    """As much of a `Host` as needs no ONNX."""

    folder: Path
    manifest: Manifest

    @functools.cached_property
    def dtypes(self) -> list[set[int]]:
        return [set(each) for each in Facts.read(self.folder).dtypes]

    def answers(self, run: Callable[[Feed], Feed]) -> Answers:
        if not self.manifest.answers:
            raise CannotRun("the folder holds no generated inputs with their outputs")
        return Answers.read(self.folder / self.manifest.answers)


class _StoredCheck(Check):
    """Every stored sample has its limits, and was seen to fit the profiles."""

    def _fits(self, sample: Sample) -> bool:
        return True


class StoredSession(Session):
    """It cannot change the graph, so its one repair is the builder's other way to fuse."""

    def run(self, checks: bool) -> list[Engine]:
        if self.feeds:
            raise UsageError("--inputs: trtc.pyz has no float32 model to compare with; give them to `trtc compile`")
        return super().run(checks)

    @functools.cached_property
    def _check(self) -> Check:
        return _StoredCheck(self.engines.host, (), self.accuracy, _no_standard)

    def _first(self, index: int, parser: bool) -> Engine:
        facts = Facts.read(self.engines.host.folder)
        types = Types(frozenset(facts.dtypes[index]), frozenset(facts.in_int8[index]))
        self.engines.options = attrs.evolve(self.engines.options, types=types)
        return super()._first(index, parser)

    def _make_right(self) -> None:
        self.engines.progress("checking", 1.0)
        if (fault := self._fault(*self._built)) is None:
            return
        repairs = [f"no preview of dynamic shapes; without that, {fault}"]
        for index, engine in enumerate(self._built if self.processors else ()):
            if not engine.options.preview:
                continue
            try:
                other = self.engines.build(index, attrs.evolve(engine.options, preview=False), " again, to repair it")
            except TrtcError:
                continue
            self._built[index] = attrs.evolve(other, stage=attrs.evolve(other.stage, repairs=repairs))
            if self._fault(*self._built) is None:
                return
        raise VerificationError(
            f"the engine is wrong, and trtc.pyz cannot change the graph to repair it: {fault}\n"
            "  help: compile with narrower ranges, or in fp16 with a higher --accuracy; --no-check keeps the engine"
        )


def _no_standard(stage: int, feed: Feed) -> NoReturn:
    raise CannotRun("only the compiler can run a stage in float32")
