"""The engines that are compared, all built side by side in child processes."""

from __future__ import annotations

import filecmp
import functools
import itertools
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import attrs

import trtc
from trtc import tuning
from trtc.backend.tensorrt.builder import BuildOptions, build_engine
from trtc.backend.tensorrt.building.build_folder import build_folder
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import Workload
from trtc.errors import TrtcError, one_line
from trtc.pipeline.default import GROUPS
from trtc.runtime.manifest import FILE_NAME, TIMING_CACHE, read_manifest
from trtc.runtime.tensorrt import has_gpu, release_for
from trtc.support.worker import isolated

T = TypeVar("T")

BASELINE, OURS = "baseline", "trtc"

_TABLE = "time to an engine"
# What may be left out of a compilation that has only to be legal, from the most to the least.
_OPTIONAL = (
    ("simplify", "bidirectional", "projections"),
    (*(each.name for each in GROUPS if each.reassociates), "projections", "bidirectional", "glue"),
)


@attrs.frozen
class Plan:
    target: str
    precision: str
    batch: int  # the large one
    usual_batch: int  # that the engines are tuned for
    ablations: Sequence[str] = ()  # each is rules to disable together, split by commas
    times_builds: bool = True  # if not, trtc starts from the baseline's timings, so that like layers get like kernels
    timing_cache: bytes = attrs.field(default=b"", repr=False)  # that every build starts from


@attrs.frozen
class _Seconds:
    defining: float
    building: float  # with defining, up to the first engine of each stage
    in_all: float  # with the check, and any further builds


class Builds:
    """`ready` holds a compiled folder with engines, by workload and contender, for each that was built in time.

    Engines that `place` holds already are not built again.
    """

    def __init__(self, plan: Plan, place: Path, jobs: int, deadline: float | None, report: Report) -> None:
        self.ready: dict[tuple[Workload, str], Path] = {}
        self._plan, self._place, self._deadline, self._report = plan, place, deadline, report
        self._slots = threading.Semaphore(jobs)
        self._seconds: dict[tuple[Workload, str], float] = {}

    def run(self, workloads: Sequence[Workload]) -> None:
        _side_by_side(self._both, workloads)

    def compile(self, workloads: Sequence[Workload]) -> None:
        """The step that needs no GPU. One model at a time, as each takes all the cores."""
        for workload in workloads:
            self._attempt(self._compile_once, workload, OURS)

    def _compile_once(self, workload: Workload, folder: Path) -> None:
        if not (folder / FILE_NAME).is_file():
            self._call(write_compiled, workload, self._plan, folder, ())

    def _both(self, workload: Workload) -> None:
        with ThreadPoolExecutor(1) as pool:
            baseline = pool.submit(self._attempt, self._baseline, workload, BASELINE)
            self._attempt(functools.partial(self._ours, baseline=baseline), workload, OURS)
            baseline.result()
        if (workload, BASELINE) in self._seconds and (workload, OURS) in self._seconds:
            gain = self._seconds[workload, BASELINE] / self._seconds[workload, OURS]
            self._report.add(_TABLE, workload.name, "gain on the parser", gain, RATIO)
        if (workload, OURS) in self.ready:
            self._describe(workload)
            names = [f"without {each}" for each in self._plan.ablations]
            _side_by_side(functools.partial(self._attempt, self._ablation, workload), names)

    def _attempt(self, build: Callable[[Workload, Path], object], workload: Workload, contender: str) -> None:
        folder = self._place / workload.name / contender
        try:
            if not _has_engines(folder):
                build(workload, folder)
        except Exception as error:  # a fault in one build must not cost the others
            self._report.skip(f"{workload.name}, {contender}", one_line(error))
        if _has_engines(folder):
            self.ready[workload, contender] = folder

    def _baseline(self, workload: Workload, folder: Path) -> None:
        try:
            self._call(write_stock, workload, self._plan, folder)
            seconds, source = self._call(build_stock, folder, self._plan), "onnxslim's result"
        except TrtcError:
            self._call(write_legal, workload, self._plan, folder)
            seconds, source = self._call(build_stock, folder, self._plan), "trtc's result without its optional rewrites"
        self._record(workload, BASELINE, "parser", seconds)
        self._report.note(f"{workload.name}: the baseline is {source}")

    def _ours(self, workload: Workload, folder: Path, baseline: Future[None]) -> None:
        self._compile_once(workload, folder)
        if not self._plan.times_builds:
            baseline.result()
            self._call(build_ours, workload, self._plan, folder, self._timings(folder.with_name(BASELINE)), True)
            return
        seconds = self._call(build_ours, workload, self._plan, folder, self._plan.timing_cache, True)
        self._record(workload, OURS, "direct", seconds)
        self._report.add(_TABLE, workload.name, "checked and tuned", seconds.in_all, "s")
        shutil.copytree(folder, again := folder.with_name("again"), dirs_exist_ok=True)
        cached = self._call(build_ours, workload, self._plan, again, self._timings(folder), False).building
        self._report.add(_TABLE, workload.name, "direct, cached", cached, "s")
        self._report.add(_TABLE, workload.name, "gain from the cache", seconds.building / cached, RATIO)

    def _ablation(self, workload: Workload, folder: Path) -> None:
        """Only rules that change something get an engine."""
        ours, rules = folder.with_name(OURS), folder.name.removeprefix("without ").split(",")
        self._call(write_compiled, workload, self._plan, folder, rules)
        stages = read_manifest(ours).stages
        fired = {name for stage in stages if stage.tuning for name in (*stage.tuning, tuning.GROUP)}
        _, differing, lacking = filecmp.cmpfiles(ours, folder, [stage.name for stage in stages], False)
        if differing or lacking or fired.intersection(rules):
            self._call(build_ours, workload, self._plan, folder, self._timings(ours), True)

    def _timings(self, folder: Path) -> bytes:
        return (folder / TIMING_CACHE).read_bytes() if (folder / TIMING_CACHE).is_file() else self._plan.timing_cache

    def _describe(self, workload: Workload) -> None:
        manifest = read_manifest(self.ready[workload, OURS])
        if accuracy := manifest.accuracy:
            self._report.add("in fp16", workload.name, "multiply-adds", 100 * accuracy.multiply_adds, "%")
            self._report.add(
                "in fp16", workload.name, "layers", 100 * accuracy.fp16_layers / max(accuracy.layers, 1), "%"
            )
        for stage in manifest.stages:
            for change in (*(stage.repairs or ()), *(f"tuned by {rule}" for rule in stage.tuning or ())):
                self._report.note(f"{workload.name}, {stage.engine}: {change}")

    def _record(self, workload: Workload, contender: str, way: str, seconds: _Seconds) -> None:
        if self._plan.times_builds:
            self._seconds[workload, contender] = seconds.building
            self._report.add(_TABLE, workload.name, f"{way}, defining", seconds.defining, "s")
            self._report.add(_TABLE, workload.name, f"{way}, in all", seconds.building, "s")

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        with self._slots:
            return isolated(function, *arguments, what=function.__name__, timeout=seconds_until(self._deadline))


def seconds_until(deadline: float | None) -> float | None:
    if deadline is not None and deadline <= time.monotonic():
        raise TrtcError("the time limit was reached")
    return deadline and deadline - time.monotonic()


def _side_by_side(task: Callable[[T], None], items: Sequence[T]) -> None:
    with ThreadPoolExecutor(len(items) or 1) as pool:
        list(pool.map(task, items))


def _has_engines(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file() and read_manifest(folder).engines_in(folder) is not None


# These run in child processes.


class _Stopwatch:
    """Hears a build's progress."""

    def __init__(self) -> None:
        self._marks: list[tuple[str, float]] = []

    def __call__(self, step: str, done: float | None) -> None:
        self._marks.append((step.split()[0], time.perf_counter()))

    def seconds(self) -> _Seconds:
        marks = [*self._marks, ("checking", time.perf_counter())]
        first = marks[: [step for step, _ in marks].index("checking") + 1]
        defining = sum(end - start for (step, start), (_, end) in itertools.pairwise(first) if step == "defining")
        return _Seconds(defining, first[-1][1] - marks[0][1], marks[-1][1] - marks[0][1])


def write_compiled(workload: Workload, plan: Plan, folder: Path, disabled: Sequence[str]) -> None:
    """As a user would: with the workload's inputs, and verified."""
    settings: dict[str, Any] = _profile(workload, plan) | {"inputs": workload.feeds(plan.batch).popitem()[1]}
    shutil.rmtree(folder, ignore_errors=True)
    trtc.compile(workload.model, plan.target, precision=plan.precision, disable=disabled, **settings).save(folder)


def build_ours(workload: Workload, plan: Plan, folder: Path, timings: bytes, check: bool) -> _Seconds:
    (folder / TIMING_CACHE).write_bytes(timings)
    inputs, stopwatch = workload.feeds(plan.batch).values() if check and has_gpu() else None, _Stopwatch()
    build_folder(folder, check=check, inputs=inputs, progress=stopwatch)
    return stopwatch.seconds()


def write_stock(workload: Workload, plan: Plan, folder: Path) -> None:
    """onnxslim's result, under the profile that trtc's own engine gets."""
    if _needs_casts(plan) or not workload.slim.is_file():
        raise TrtcError("there is no simplified model at this precision")
    result = trtc.compile(workload.slim, plan.target, verify=False, **_profile(workload, plan))
    if len(result.stages) > 1:
        raise TrtcError("it needs stages, and the stock parser can take minutes to find that out")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(workload.slim, result.manifest.stages[0].onnx_in(folder))
    result.manifest.write(folder)


def write_legal(workload: Workload, plan: Plan, folder: Path) -> None:
    """trtc's result with the last set of optional rules disabled, unless an earlier one leaves a single legal stage."""
    precision = "fp16" if _needs_casts(plan) else "fp32"
    settings: dict[str, Any] = _profile(workload, plan) | {"inputs": workload.feeds()[1], "precision": precision}
    for disabled in _OPTIONAL:
        try:
            result = trtc.compile(workload.model, plan.target, verify=False, disable=disabled, **settings)
        except TrtcError:
            if disabled is _OPTIONAL[-1]:
                raise
        else:
            if len(result.stages) == 1:  # more might be cuts that simplifying avoids, which would flatter trtc
                break
    shutil.rmtree(folder, ignore_errors=True)
    result.save(folder)


def build_stock(folder: Path, plan: Plan) -> _Seconds:
    """As trtexec builds: through the parser, and in fp16 with each layer's precision left to TensorRT."""
    options = BuildOptions(parser=True, tf32=plan.precision != "fp32", fp16_anywhere=plan.precision == "fp16")
    manifest, timings, stopwatch, stages = read_manifest(folder), plan.timing_cache, _Stopwatch(), []
    for stage in manifest.stages:
        built = build_engine(stage.onnx_in(folder), stage.inputs, plan.target, options, timings, stopwatch)
        stages.append(attrs.evolve(stage, engine=f"{stage.onnx}.engine", cuda_graph=built.can_replay))
        (folder / f"{stage.onnx}.engine").write_bytes(built.engine)
        (folder / TIMING_CACHE).write_bytes(timings := built.timing_cache)
    attrs.evolve(manifest, stages=stages).write(folder)
    return stopwatch.seconds()


def _needs_casts(plan: Plan) -> bool:
    """TensorRT 11 and TensorRT-RTX have no FP16 flag."""
    return plan.precision == "fp16" and release_for(plan.target).version >= (11, 0)


def _profile(workload: Workload, plan: Plan) -> dict[str, Any]:
    """From batch 1 to the large one, tuned for the usual one."""
    feeds = workload.feeds(plan.usual_batch, plan.batch)
    sizes = {"min_shapes": 1, "opt_shapes": plan.usual_batch, "max_shapes": plan.batch}
    return {key: {name: x.shape for name, x in feeds.get(size, feeds[1]).items()} for key, size in sizes.items()}
