"""One case folder, one way to an engine, one verdict.

A case folder holds `model.onnx`, `feed*.npz`, and `case.json` with the profile under "shapes". The right outputs are
in `expected*.npz` if it is there, and else are onnxruntime's on the unmodified model. With "target_only" in
`case.json`, the compiler is not shown the feeds, so they must fit its default ranges.
"""

from __future__ import annotations

import contextlib
import json
import math
import queue
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import attrs

import trtc
from trtc.backend.tensorrt import build_folder
from trtc.errors import RunError, TrtcError, UsageError, one_line
from trtc.files.npz import read_feed
from trtc.ir.traits import RANDOM_OPS
from trtc.onnx_io.forked import Runnable
from trtc.onnx_io.lift import lift
from trtc.onnx_io.load import load
from trtc.onnx_io.save import save_model, to_proto
from trtc.profiles.request import ShapeRequest
from trtc.reference.with_kernels import WithKernels, load_standard, needs_kernels
from trtc.runtime.manifest import Manifest, Stage
from trtc.runtime.tensorrt import has_gpu
from trtc.stages.manifest_entries import stage_inputs, tensors
from trtc.stages.partition import partition
from trtc.support.arrays import Feed
from trtc.support.compare import Difference, compare
from trtc.support.progress import Progress, silent
from trtc.support.worker import CrashError, TimedOutError, Worker

PASSED = ("ok", "built")
_RUNS_PER_FEED = 3  # a plain run, the one that records a CUDA graph, and a replay


@attrs.frozen
class Trial:
    case: Path
    way: str  # direct, parser, stock or onnx
    target: str
    tolerance: float | None = None
    compiles: bool = True  # False gives the direct backend a model that is legal as it stands
    quick: bool = False

    @property
    def is_compiled(self) -> bool:
        return self.compiles and self.way != "stock"


@attrs.frozen
class Verdict:
    """`status` is ok, built (there is no GPU to run on), refused, build-fail, run-fail, wrong, crash or timeout.

    A case is disputed if its stored outputs are random, or are not onnxruntime's and the model's are.
    """

    case: str
    way: str
    status: str
    detail: str = ""
    error: float | None = None  # the largest, as a share of an output's peak
    build_seconds: float | None = None


def judge_all(trials: Sequence[Trial], jobs: int, timeout: float, time_limit: float | None = None) -> Iterator[Verdict]:
    """Verdicts as they are reached, by `jobs` processes that each take many trials. None come after `time_limit`."""
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()

    def attempt(trial: Trial) -> Verdict | None:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        worker = idle.get()
        try:
            verdict = judge_in(worker, trial, min(timeout, left))
        finally:
            idle.put(worker)
        return None if verdict.status == "timeout" and left < timeout else verdict

    with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as cleanup:
        for _ in range(jobs):
            idle.put(cleanup.enter_context(contextlib.closing(Worker())))
        cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        futures = [pool.submit(attempt, each) for each in trials]
        yield from filter(None, (future.result() for future in as_completed(futures)))


def judge_in(worker: Worker, trial: Trial, timeout: float | None = None) -> Verdict:
    steps = ["starting"]
    # Made here, since a worker that crashes cannot clean up.
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        try:
            verdict = worker.call(
                judge, trial, Path(scratch), what="it", progress=lambda step, _: steps.append(step), timeout=timeout
            )
        except (CrashError, TimedOutError) as error:
            status = "crash" if isinstance(error, CrashError) else "timeout"
            return Verdict(trial.case.name, trial.way, status, f"while {steps[-1]}, {error}")
        except Exception as error:  # a bug in trtc, which must not cost the other verdicts
            return Verdict(trial.case.name, trial.way, "crash", f"{one_line(error)}\n{error.__cause__ or ''}")
    if verdict.status == "run-fail":
        worker.close()  # after a fault in a kernel, CUDA refuses the whole process
    return verdict


def judge(trial: Trial, scratch: Path, progress: Progress = silent) -> Verdict:
    """In this process, which TensorRT may crash. Where no engine runs, the compiled ONNX is compared in its place."""
    verdict, folder = Verdict(trial.case.name, trial.way, "refused"), scratch / "compiled"
    builds = trial.way != "onnx"
    try:
        progress("compiling", None)
        write_folder(trial, folder)
        if builds:
            verdict, start = attrs.evolve(verdict, status="build-fail"), time.monotonic()
            parser, ours = trial.way != "direct", trial.way != "stock"
            built = build_folder(
                folder,
                parser=parser,
                quick=trial.quick,
                preview=ours,
                check=ours,
                recover=False,
                progress=progress,
                in_process=True,
            )
            checks = "; ".join(stage.check for stage in built.stages if stage.check)
            verdict = attrs.evolve(verdict, detail=checks, build_seconds=round(time.monotonic() - start, 2))
        runs_engine = builds and has_gpu()
        if not runs_engine and not trial.is_compiled:
            return attrs.evolve(verdict, status="built")
        progress("running", None)
        verdict = attrs.evolve(verdict, status="run-fail")
        model = trtc.load(folder, "tensorrt" if runs_engine else "onnxruntime")
        found = _difference(model.run, answers(trial.case), trial.tolerance, _RUNS_PER_FEED if runs_engine else 1)
        if found.agrees:
            return attrs.evolve(verdict, status="built" if builds and not runs_engine else "ok", error=found.error)
        doubt = _doubt(trial, model.run)
    except UsageError as error:  # the runtime refuses an input that it would answer wrongly
        return attrs.evolve(verdict, status="refused", detail=str(error))
    except TrtcError as error:
        return attrs.evolve(verdict, detail=str(error))
    return attrs.evolve(
        verdict, status="disputed" if doubt else "wrong", detail=doubt or found.detail, error=found.error
    )


def _difference(
    run: Callable[[Feed], Feed], cases: Iterable[tuple[Feed, Feed]], tolerance: float | None, runs: int = 1
) -> Difference:
    """The first run that is wrong, with every output that is; else the largest error."""
    largest = 0.0
    for feed, expected in cases:
        for _ in range(runs):
            actual = run(feed)
            found = [compare({name: array}, actual, tolerance) for name, array in expected.items()]
            largest = max(largest, *(each.error for each in found))
            if wrong := [each.detail for each in found if not each.agrees]:
                return Difference(False, largest, "; ".join(wrong))
    return Difference(True, largest)


def _doubt(trial: Trial, run: Callable[[Feed], Feed]) -> str | None:
    """Why stored outputs that a model misses are not the only right ones."""
    if not _has_stored_answers(trial.case):
        return None
    if any(node.op_type in RANDOM_OPS for node in load(trial.case / "model.onnx").model.graph.all_nodes()):
        return "the outputs are random"
    with contextlib.suppress(RunError):
        if _difference(run, answers(trial.case, stored=False), trial.tolerance).agrees:
            return "it agrees with onnxruntime on the original, and neither gives the stored outputs"
    return None


def answers(case: Path, stored: bool = True) -> Iterator[tuple[Feed, Feed]]:
    """Each of the case's feeds, with the right outputs."""
    paths, reference = sorted(case.glob("feed*.npz")), None
    if not paths:
        raise TrtcError(f"{case} has no feed*.npz to run on")
    for path in paths:
        feed, expected = read_feed(path), path.with_name(path.name.replace("feed", "expected"))
        if stored and expected.is_file():
            yield feed, read_feed(expected)
        else:
            reference = reference or _reference(case / "model.onnx")
            yield feed, reference.run(feed)


def _reference(path: Path) -> Runnable:
    model = load(path).model
    return WithKernels(to_proto(model), 1) if needs_kernels(model) else load_standard(path, 1)


def _has_stored_answers(case: Path) -> bool:
    return any(case.glob("expected*.npz"))


def _about(case: Path) -> dict[str, Any]:
    path = case / "case.json"
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def case_shapes(case: Path) -> dict[str, Any]:
    """The case's own profile, as keywords of `trtc.compile`."""
    shapes = _about(case).get("shapes") or {}
    return {f"{at}_shapes": {name: each[at] for name, each in shapes.items()} for at in ("min", "opt", "max")}


def write_folder(trial: Trial, folder: Path) -> None:
    model, shapes = trial.case / "model.onnx", case_shapes(trial.case)
    feeds = [read_feed(path) for path in sorted(trial.case.glob("feed*.npz"))]
    if trial.is_compiled:
        # A case has stored outputs because onnxruntime may be unable to run its feeds.
        usable = [] if _has_stored_answers(trial.case) or _about(trial.case).get("target_only") else feeds
        trtc.compile(model, trial.target, inputs=usable, **shapes).save(folder)
        return
    program = lift(model, request=attrs.evolve(ShapeRequest.parse(**shapes), samples=feeds))
    inputs, outputs = (tensors(program, values) for values in (program.graph.inputs, program.graph.outputs))
    stage = Stage(model.name, None, stage_inputs(program, partition(program)[0]), outputs)
    folder.mkdir()
    save_model(load(model).model, folder / model.name)
    Manifest(target=trial.target, inputs=inputs, outputs=outputs, stages=[stage]).write(folder)
