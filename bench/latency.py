"""Engine latency, from arrays on the host to arrays on the host, one engine at a time."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

import attrs

import trtc
from trtc.bench.contenders import BASELINE, OURS, PREVIEW, seconds_until
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import Workload
from trtc.errors import one_line
from trtc.feeds import Feed
from trtc.isolate import Worker
from trtc.runtime import Model
from trtc.verify.compare import Difference, compare

_SIDES = (BASELINE, PREVIEW, OURS)
_WARM_UP, _LEAST_RUNS, _LEAST_SECONDS, _ROUNDS = 10, 20, 0.05, 5
_LOOSEST = 0.05  # of an output's peak: an engine that is off by more is not computing the model


@attrs.frozen
class Timing:
    """Milliseconds by batch size."""

    replayed: Mapping[int, float]  # with CUDA graphs
    launched: Mapping[int, float]  # without
    replays: bool  # whether every stage could be recorded
    difference: Difference  # from onnxruntime on the same ONNX, at batch 1


def measure_latency(
    ready: Mapping[tuple[Workload, str], Path],
    batch: int,
    deadline: float | None,
    report: Report,
    backend: str = "tensorrt",
) -> None:
    timings: dict[tuple[Workload, str], Timing] = {}
    # The sides of every model come before any ablation, in case time runs out.
    order = sorted(ready, key=lambda key: (key[1] not in _SIDES, key[0].name, key[1]))
    with contextlib.closing(Worker()) as worker:
        for workload, contender in order:
            job = ready[workload, contender], workload, batch, backend
            try:
                timing = worker.call(time_folder, *job, what="the engine", timeout=seconds_until(deadline))
            except Exception as error:  # a fault in one engine must not cost the others
                report.skip(f"timing {workload.name}, {contender}", one_line(error))
                worker.close()  # after a fault in a kernel, CUDA refuses the whole process
                continue
            _report_times(report, workload.name, contender, timing)
            if not timing.difference.agrees:
                report.skip(f"the gains of {workload.name}, {contender}", timing.difference.detail)
                continue
            timings[workload, contender] = timing
            if contender == OURS and (baseline := timings.get((workload, BASELINE))):
                _report_gains(report, workload.name, baseline, timings.get((workload, PREVIEW)), timing)
            elif contender not in _SIDES and (ours := timings.get((workload, OURS))):
                for size, took in timing.replayed.items():
                    rules = contender.removeprefix("without ")
                    report.add(
                        f"gain from a rule, batch {size}", workload.name, rules, took / ours.replayed[size], RATIO
                    )


def time_folder(folder: Path, workload: Workload, batch: int, backend: str) -> Timing:
    feeds = workload.feeds(batch)
    model = trtc.load(folder, backend, cuda_graphs=False)
    launched = {size: _best_median(model, feed) for size, feed in feeds.items()}
    model = trtc.load(folder, backend, cuda_graphs=True)
    replayed = {size: _best_median(model, feed) for size, feed in feeds.items()}
    replays = all(getattr(each, "replays", False) for each in model.runners)
    expected = trtc.load(folder, "onnxruntime").run(feeds[1])
    return Timing(replayed, launched, replays, compare(expected, model.run(feeds[1]), _LOOSEST))


def _best_median(model: Model, feed: Feed) -> float:
    """The host's own speed drifts, and launching layer by layer is bound by it."""
    for _ in range(_WARM_UP):
        model.run(feed)
    return min(_median(model, feed) for _ in range(_ROUNDS))


def _median(model: Model, feed: Feed) -> float:
    samples: list[float] = []
    while len(samples) < _LEAST_RUNS or sum(samples) < _LEAST_SECONDS:
        start = time.perf_counter()
        model.run(feed)
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)


def _report_times(report: Report, name: str, contender: str, timing: Timing) -> None:
    if contender in _SIDES:
        for size, took in timing.launched.items():
            report.add(f"latency, batch {size}", name, contender, took, "ms")
            report.add(f"latency, batch {size}", name, f"{contender}, CUDA graphs", timing.replayed[size], "ms")
    report.add("error against onnxruntime, of the peak", name, contender, timing.difference.error, "")
    if not timing.replays:
        report.note(f"{name}, {contender}: a stage could not be recorded as a CUDA graph")


def _report_gains(report: Report, name: str, baseline: Timing, preview: Timing | None, ours: Timing) -> None:
    for size, took in ours.replayed.items():
        table = f"latency, batch {size}"
        report.add(table, name, "graph gain", (preview or baseline).replayed[size] / took, RATIO)
        if preview:
            report.add(table, name, "preview gain", baseline.replayed[size] / preview.replayed[size], RATIO)
        report.add(table, name, "runtime gain", baseline.launched[size] / baseline.replayed[size], RATIO)
        report.add(table, name, "in all", baseline.launched[size] / took, RATIO)
