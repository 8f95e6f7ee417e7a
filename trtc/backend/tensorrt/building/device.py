"""The GPU, behind a child process: TensorRT can crash the process that it runs in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from trtc.backend.tensorrt.api import load_api
from trtc.backend.tensorrt.builder import BuildOptions, Built, CannotBuild, build_engine
from trtc.backend.tensorrt.layers import timed_layers
from trtc.errors import TrtcError, UsageError, one_line
from trtc.runtime.cuda import Stream
from trtc.runtime.engine_runner import EngineRunner
from trtc.runtime.manifest import Stage
from trtc.runtime.tensorrt import has_gpu, release_for
from trtc.runtime.validate import choose_profile
from trtc.support.arrays import Feed
from trtc.support.progress import Progress
from trtc.support.worker import Worker

T = TypeVar("T")

_TIMED_RUNS = 40
_runners: dict[str, tuple[Path, EngineRunner]] = {}  # in the child: the latest engine of each stage


class CannotRun(TrtcError):
    """No engine can run here, so nothing can be said about this one."""


@attrs.define
class Gpu:
    target: str
    timing_cache: bytes = attrs.field(repr=False)
    worker: Worker | None  # None for a caller that is itself a child process, and can afford to crash
    keep_timings: Callable[[bytes], None] | None = None  # hears the timing cache after each build

    def build(self, model: Path, stage: Stage, options: BuildOptions, progress: Progress) -> Built:
        job = model, stage.engine_inputs, self.target, options, self.timing_cache
        try:
            built = self._call(_build, *job, what=f"the TensorRT build of {stage.name}", progress=progress)
        except CannotBuild as error:
            self._learn(error.timing_cache or self.timing_cache)
            raise
        self._learn(built.timing_cache)
        return built

    def check_can_run(self) -> None:
        if not has_gpu():
            raise CannotRun("there is no GPU here")

    def run(self, plan: Path, stage: Stage, feed: Feed) -> Feed:
        """The stage's outputs, and those that it exposes."""
        return self._on_engine(_run, plan, stage, feed)

    def time(self, plan: Path, stage: Stage, feed: Feed) -> float:
        """The device's milliseconds for one run."""
        return self._on_engine(_time, plan, stage, feed)

    def layer_times(self, plan: Path, stage: Stage, feed: Feed) -> list[tuple[dict[str, Any], float]]:
        return self._on_engine(_layer_times, plan, stage, feed)

    def reads_timing_cache(self) -> bool:
        return self._call(_reads_cache, self.target, self.timing_cache, what="reading the timing cache")

    def close(self) -> None:
        self.worker.close() if self.worker else _runners.clear()

    def _learn(self, timings: bytes) -> None:
        self.timing_cache = timings
        if timings and self.keep_timings:
            self.keep_timings(timings)

    def _on_engine(self, function: Callable[..., T], plan: Path, stage: Stage, feed: Feed) -> T:
        try:
            return self._call(function, self.target, plan, stage, feed, what=f"the engine of {stage.name}")
        except (CannotRun, UsageError):
            raise
        except TrtcError:
            self.close()  # after a fault in a kernel, CUDA refuses the whole process
            raise

    def _call(self, function: Callable[..., T], *arguments: object, what: str, **progress: Any) -> T:
        call = functools.partial(self.worker.call, function, what=what) if self.worker else function
        return call(*arguments, **progress)


def _build(*arguments: Any, progress: Progress) -> Built:
    _runners.clear()  # a small board needs the memory
    return build_engine(*arguments, progress=progress)  # type: ignore[misc]


def _reads_cache(target: str, content: bytes) -> bool:
    api = load_api(release_for(target))
    return api.builder.create_builder_config().create_timing_cache(content) is not None and not api.errors


def _runner(target: str, plan: Path, stage: Stage) -> EngineRunner:
    if stage.name not in _runners or _runners[stage.name][0] != plan:
        _runners.pop(stage.name, None)
        names = {each.name for each in (*stage.outputs, *(stage.exposed or ()))}
        try:
            api = load_api(release_for(target))
            runner = EngineRunner(api, stage.name, plan.read_bytes(), Stream(), names, bool(stage.cuda_graph))
        except TrtcError as error:
            raise CannotRun(one_line(error)) from None
        _runners[stage.name] = plan, runner
    return _runners[stage.name][1]


def _run(target: str, plan: Path, stage: Stage, feed: Feed) -> Feed:
    found = _runner(target, plan, stage).run(feed, choose_profile(stage.engine_inputs, feed))
    return {each.name: np.asarray(found[each.name], each.dtype) for each in (*stage.outputs, *(stage.exposed or ()))}


def _time(target: str, plan: Path, stage: Stage, feed: Feed) -> float:
    """The least of many runs, which whatever else uses the GPU disturbs least."""
    _run(target, plan, stage, feed)
    return min(_runner(target, plan, stage).device_times(_TIMED_RUNS))


def _layer_times(target: str, plan: Path, stage: Stage, feed: Feed) -> list[tuple[dict[str, Any], float]]:
    _run(target, plan, stage, feed)
    return timed_layers(_runners.pop(stage.name)[1])
