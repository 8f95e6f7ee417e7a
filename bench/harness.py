"""One case folder, one way to an engine, one verdict.

A case folder holds `model.onnx`, `feed*.npz`, and `case.json` with the profile under "shapes". The right answers are
in `expected*.npz` if it is there, and else are onnxruntime's on the unmodified model.
"""

from __future__ import annotations

import contextlib
import json
import queue
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import attrs

import trtc
from trtc.backend.onnx import save_model
from trtc.backend.tensorrt import build_folder
from trtc.backend.tensorrt.api import has_gpu
from trtc.errors import TrtcError, one_line
from trtc.ir.load import load
from trtc.isolate import CrashError, TimedOutError, Worker
from trtc.manifest import FILE_NAME, Manifest, Stage
from trtc.profiles.describe import stage_inputs, tensors
from trtc.profiles.request import ShapeRequest
from trtc.progress import Progress, silent
from trtc.rewrite.lifting import lift
from trtc.verify.compare import compare
from trtc.verify.feeds import Feed, read_feed
from trtc.verify.reference import Reference

# Compiled, then the direct backend; compiled, then NVIDIA's parser; the unmodified model through that parser.
WAYS = ("direct", "parser", "stock")
PASSED = ("ok", "built")
_RUNS_PER_FEED = 3  # a plain run, the one that records a CUDA graph, and a replay


@attrs.frozen
class Trial:
    case: Path
    way: str
    target: str
    tolerance: float | None = None
    compiles: bool = True  # False gives the direct backend a model that is legal as it stands


@attrs.frozen
class Verdict:
    """`status` is ok, built (there is no GPU to run on), refused, build-fail, run-fail, wrong, crash or timeout."""

    case: str
    way: str
    status: str
    detail: str = ""
    error: float | None = None  # the largest, as a share of an output's peak
    build_seconds: float | None = None


def judge_all(trials: Sequence[Trial], jobs: int, timeout: float | None = None) -> Iterator[Verdict]:
    """Verdicts as they are reached, by `jobs` processes that each take many trials."""
    workers = [Worker() for _ in range(jobs)]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)

    def attempt(trial: Trial) -> Verdict:
        worker = idle.get()
        try:
            return judge_in(worker, trial, timeout)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as cleanup:
        for worker in workers:
            cleanup.callback(worker.close)
        cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        yield from (future.result() for future in as_completed([pool.submit(attempt, each) for each in trials]))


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
    """In this process, which TensorRT may crash."""
    verdict, folder = Verdict(trial.case.name, trial.way, "refused"), scratch / "compiled"
    try:
        progress("compiling", None)
        _write_folder(trial, folder)
        verdict, start = attrs.evolve(verdict, status="build-fail"), time.monotonic()
        build_folder(folder, parser=trial.way != "direct", progress=progress, in_process=True)
        verdict = attrs.evolve(verdict, status="run-fail", build_seconds=round(time.monotonic() - start, 2))
        if not has_gpu():
            return attrs.evolve(verdict, status="built")
        progress("running", None)
        model, largest = trtc.load(folder, "tensorrt"), 0.0
        for feed, expected in answers(trial.case):
            for _ in range(_RUNS_PER_FEED):
                actual = model.run(feed)
                found = [compare({name: array}, actual, trial.tolerance) for name, array in expected.items()]
                largest = max(largest, *(each.error for each in found))
                if wrong := [each.detail for each in found if not each.agrees]:
                    return attrs.evolve(verdict, status="wrong", detail="; ".join(wrong), error=largest)
    except TrtcError as error:
        return attrs.evolve(verdict, detail=str(error))
    return attrs.evolve(verdict, status="ok", error=largest)


def answers(case: Path) -> Iterator[tuple[Feed, Feed]]:
    """Each of the case's feeds, with the right outputs."""
    paths, reference = sorted(case.glob("feed*.npz")), None
    if not paths:
        raise TrtcError(f"{case} has no feed*.npz to run on")
    for path in paths:
        feed, stored = read_feed(path), path.with_name(path.name.replace("feed", "expected"))
        if stored.is_file():
            yield feed, read_feed(stored)
        else:
            reference = reference or Reference(case / "model.onnx", threads=1)
            yield feed, reference.run(feed)


def case_shapes(case: Path) -> dict[str, Any]:
    """The case's own profile, as keywords of `trtc.compile`."""
    path = case / "case.json"
    shapes = (json.loads(path.read_bytes()).get("shapes") if path.is_file() else None) or {}
    return {f"{at}_shapes": {name: each[at] for name, each in shapes.items()} for at in ("min", "opt", "max")}


def _write_folder(trial: Trial, folder: Path) -> None:
    model, shapes = trial.case / "model.onnx", case_shapes(trial.case)
    feeds = [read_feed(path) for path in sorted(trial.case.glob("feed*.npz"))]
    if trial.compiles and trial.way != "stock":
        trtc.compile(model, trial.target, inputs=feeds, **shapes).save(folder)
        return
    samples = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    program = lift(model, request=attrs.evolve(ShapeRequest.parse(**shapes), samples=samples))
    inputs, outputs = (tensors(program, values) for values in (program.graph.inputs, program.graph.outputs))
    stage = Stage(model.name, None, stage_inputs(program), outputs)
    folder.mkdir()
    save_model(load(model).model, folder / model.name)
    manifest = Manifest(target=trial.target, inputs=inputs, outputs=outputs, stages=[stage])
    (folder / FILE_NAME).write_text(manifest.to_json(), encoding="utf-8")
