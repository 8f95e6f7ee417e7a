"""The engines that are compared, all built side by side in child processes."""

from __future__ import annotations

import filecmp
import functools
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import attrs

import trtc
from trtc.backend.tensorrt.api import release_for
from trtc.backend.tensorrt.engine import build_engine
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import Workload
from trtc.errors import TrtcError, one_line
from trtc.isolate import isolated
from trtc.manifest import Manifest, Stage, read_manifest
from trtc.pipeline import REORDER_ARITHMETIC

T = TypeVar("T")

BASELINE, PREVIEW, OURS = "baseline", "baseline with the preview", "trtc"

_TABLE = "time to an engine"
# What may be left out of a compilation that has only to be legal, from the most to the least.
_OPTIONAL = (
    ("simplify", "bidirectional", "projections"),
    (*REORDER_ARITHMETIC, "bidirectional", "glue"),
)


@attrs.frozen
class Plan:
    target: str
    precision: str
    batch: int  # the large one
    ablations: Sequence[str] = ()  # each is rules to disable together, split by commas
    rebuilds: bool = True  # whether to time a second build, with the timing cache
    usual_batch: int = 1  # that the engines are tuned for
    timing_cache: bytes = attrs.field(default=b"", repr=False)  # that every build starts from
    is_timed: bool = True  # whether the engines will be run


@attrs.frozen
class _Build:
    defining: float  # seconds
    in_all: float
    timing_cache: bytes
    can_replay: bool


class Builds:
    """`ready` holds a compiled folder with engines, by workload and contender, for each that was built in time."""

    def __init__(self, plan: Plan, scratch: Path, jobs: int, deadline: float | None, report: Report) -> None:
        self.ready: dict[tuple[Workload, str], Path] = {}
        self._plan, self._scratch, self._deadline, self._report = plan, scratch, deadline, report
        self._slots = threading.Semaphore(jobs)
        self._seconds: dict[tuple[Workload, str], float] = {}

    def run(self, workloads: Sequence[Workload]) -> None:
        contenders = {BASELINE: self._baseline, OURS: self._ours}
        if self._plan.is_timed and release_for(self._plan.target).pads_to_profile:
            contenders[PREVIEW] = self._baseline
        _side_by_side(
            functools.partial(self._attempt, build, each, name)
            for each in workloads
            for name, build in contenders.items()
        )
        for each in workloads:
            if (each, BASELINE) in self._seconds and (each, OURS) in self._seconds:
                gain = self._seconds[each, BASELINE] / self._seconds[each, OURS]
                self._report.add(_TABLE, each.name, "gain on the parser", gain, RATIO)

    def _attempt(self, build: Callable[[Workload, str], None], workload: Workload, contender: str) -> None:
        try:
            build(workload, contender)
        except Exception as error:  # a fault in one build must not cost the others
            self._report.skip(f"{workload.name}, {contender}", one_line(error))

    def _baseline(self, workload: Workload, contender: str) -> None:
        folder = self._scratch / workload.name / contender
        try:
            stages, source = self._call(write_stock, workload, self._plan, folder), "onnxslim's result"
            builds = self._build(folder, stages, contender)
        except TrtcError:
            stages = self._call(write_compiled, workload, self._plan, folder, _OPTIONAL)
            builds, source = self._build(folder, stages, contender), "trtc's result without its optional rewrites"
        self.ready[workload, contender] = folder
        if contender == BASELINE:
            self._record(workload, contender, "parser", builds)
            self._report.note(f"{workload.name}: the baseline is {source}")

    def _ours(self, workload: Workload, contender: str) -> None:
        folder = self._scratch / workload.name / contender
        stages = self._call(write_compiled, workload, self._plan, folder, [()])
        first = self._build(folder, stages)
        self.ready[workload, contender] = folder
        self._record(workload, contender, "direct", first)

        def again(workload: Workload, _: str) -> None:
            seconds = sum(each.in_all for each in self._build(folder, stages, earlier=first))
            self._report.add(_TABLE, workload.name, "direct, cached", seconds, "s")
            self._report.add(
                _TABLE, workload.name, "gain from the cache", self._seconds[workload, OURS] / seconds, RATIO
            )

        def ablate(workload: Workload, name: str) -> None:
            other = self._scratch / workload.name / name
            changed = self._call(write_compiled, workload, self._plan, other, [name.split()[1].split(",")])
            if _reuse_engines(folder, stages, other, changed) < len(changed):
                unbuilt = [None if (other / str(each.engine)).exists() else each for each in changed]
                self._build(other, unbuilt, earlier=first)
                self.ready[workload, name] = other

        later = [(again, "second build")] * self._plan.rebuilds + [
            (ablate, f"without {n}") for n in self._plan.ablations
        ]
        _side_by_side(functools.partial(self._attempt, build, workload, name) for build, name in later)

    def _build(
        self, folder: Path, stages: Sequence[Stage | None], contender: str = OURS, earlier: Sequence[_Build] = ()
    ) -> list[_Build]:
        """A stage that is None has the engine of the `earlier` build."""

        def build(index: int, stage: Stage | None) -> _Build:
            cache = earlier[index].timing_cache if index < len(earlier) else self._plan.timing_cache
            return self._call(build_stage, folder, stage, self._plan, contender, cache) if stage else earlier[index]

        builds = _side_by_side(functools.partial(build, *each) for each in enumerate(stages))
        manifest = read_manifest(folder)
        marked = [attrs.evolve(stage, cuda_graph=each.can_replay) for stage, each in zip(manifest.stages, builds)]
        attrs.evolve(manifest, stages=marked).write(folder)
        return builds

    def _record(self, workload: Workload, contender: str, way: str, builds: Sequence[_Build]) -> None:
        self._seconds[workload, contender] = seconds = sum(each.in_all for each in builds)
        self._report.add(_TABLE, workload.name, f"{way}, defining", sum(each.defining for each in builds), "s")
        self._report.add(_TABLE, workload.name, f"{way}, in all", seconds, "s")

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        with self._slots:
            return isolated(function, *arguments, what=function.__name__, timeout=seconds_until(self._deadline))


def seconds_until(deadline: float | None) -> float | None:
    if deadline is not None and deadline <= time.monotonic():
        raise TrtcError("the time limit was reached")
    return deadline and deadline - time.monotonic()


def _side_by_side(tasks: Iterable[Callable[[], T]]) -> list[T]:
    listed = list(tasks)
    with ThreadPoolExecutor(len(listed) or 1) as pool:
        return list(pool.map(lambda task: task(), listed))


def _reuse_engines(source: Path, built: Sequence[Stage], folder: Path, stages: Sequence[Stage]) -> int:
    """Copy the engine of each stage that is the same in both folders, and count them."""
    alike = (each for each, other in zip(stages, built) if each == other)
    same = [each for each in alike if filecmp.cmp(source / each.name, folder / each.name, False)]
    for each in same:
        shutil.copy(source / str(each.engine), folder)
    return len(same)


# These run in child processes.


def write_compiled(workload: Workload, plan: Plan, folder: Path, choices: Sequence[Sequence[str]]) -> list[Stage]:
    """Compile with the last of these sets of rules disabled, unless an earlier one leaves a single legal stage."""
    for disabled in choices:
        try:
            result = trtc.compile(workload.model, plan.target, disable=disabled, **_settings(workload, plan))
        except TrtcError:
            if disabled is choices[-1]:
                raise
        else:
            if len(result.stages) == 1:  # more might be cuts that simplifying avoids, which would flatter trtc
                break
    shutil.rmtree(folder, ignore_errors=True)
    return _name_engines(folder, result.save(folder))


def write_stock(workload: Workload, plan: Plan, folder: Path) -> list[Stage]:
    """onnxslim's result, under the profile that trtc's own engine gets."""
    if plan.precision == "fp16" or not workload.slim.is_file():
        raise TrtcError("there is no simplified model at this precision")
    result = trtc.compile(workload.slim, plan.target, **_settings(workload, plan))
    if len(result.stages) > 1:
        raise TrtcError("it needs stages, and the stock parser can take minutes to find that out")
    folder.mkdir(parents=True)
    shutil.copy(workload.slim, result.manifest.stages[0].onnx_in(folder))
    return _name_engines(folder, result.manifest)


def build_stage(folder: Path, stage: Stage, plan: Plan, contender: str, timing_cache: bytes) -> _Build:
    began: dict[str, float] = {}

    def mark(step: str, _: float | None) -> None:
        began.setdefault(step, time.perf_counter())

    job = stage.onnx_in(folder), stage.inputs, plan.target, plan.precision
    built = build_engine(*job, contender != OURS, timing_cache, mark, preview=contender != BASELINE)
    defining, in_all = (end - began["defining"] for end in (began["building"], time.perf_counter()))
    (fresh := folder / f"{stage.engine}.new").write_bytes(built.engine)
    fresh.replace(folder / str(stage.engine))  # a second build may be ended half way
    return _Build(defining, in_all, built.timing_cache, built.can_replay)


def _settings(workload: Workload, plan: Plan) -> dict[str, Any]:
    """A profile that is tuned for the usual batch, and reaches the large one."""
    sizes = plan.usual_batch, plan.batch
    feeds = workload.feeds(*sizes)
    usual, largest = ({name: array.shape for name, array in feeds.get(size, feeds[1]).items()} for size in sizes)
    return {
        "opt_shapes": usual,
        "max_shapes": largest,
        "inputs": feeds[1],
        "precision": plan.precision,
        "verify": False,
    }


def _name_engines(folder: Path, manifest: Manifest) -> list[Stage]:
    stages = [attrs.evolve(each, engine=f"{each.onnx}.engine") for each in manifest.stages]
    attrs.evolve(manifest, stages=stages).write(folder)
    return stages
