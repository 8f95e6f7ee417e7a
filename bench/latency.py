"""Engine latency, one engine at a time, with CUDA graphs on both sides."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Mapping
from pathlib import Path

import attrs

import trtc
from trtc.accuracy.deviation import Deviation, deviations
from trtc.bench.contenders import BASELINE, OURS, seconds_until
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import Workload
from trtc.errors import one_line
from trtc.profiling.measure import call_times
from trtc.runtime import Model
from trtc.runtime.engine_runner import EngineRunner
from trtc.runtime.host import Reference
from trtc.support.arrays import Feed
from trtc.support.worker import Worker

_SIDES = (BASELINE, OURS)
_RUNS, _ROUNDS = 30, 3
_LOOSEST_DB = 10  # an engine that is noisier is not computing the model


@attrs.frozen
class Timing:
    """At one batch size."""

    device_ms: float  # without the copies to and from the host
    call_ms: float
    replays: bool  # whether every stage could be recorded as a CUDA graph
    deviation: Deviation  # of the noisiest output from the original's in onnxruntime


def measure_latency(
    ready: Mapping[tuple[Workload, str], Path],
    batch: int,
    deadline: float | None,
    report: Report,
    backend: str = "tensorrt",
) -> None:
    timings: dict[tuple[Workload, str, int], Timing] = {}
    # The sides of every model come before any ablation, in case time runs out.
    order = sorted(ready, key=lambda key: (key[1] not in _SIDES, key[0].name, key[1]))
    with contextlib.closing(Worker()) as worker:
        for workload, contender in order:
            job = ready[workload, contender], workload, batch, backend
            try:
                by_size = worker.call(time_folder, *job, what="the engine", timeout=seconds_until(deadline))
            except Exception as error:  # a fault in one engine must not cost the others
                report.skip(f"timing {workload.name}, {contender}", one_line(error))
                worker.close()  # after a fault in a kernel, CUDA refuses the whole process
                continue
            for size, timing in by_size.items():
                if timing.deviation.misfit or timing.deviation.snr_db < _LOOSEST_DB:
                    report.skip(f"{workload.name}, {contender}, batch {size}", f"an output {timing.deviation}")
                    continue
                timings[workload, contender, size] = timing
                other = timings.get((workload, BASELINE if contender == OURS else OURS, size))
                _report(report, workload.name, contender, size, timing, other)


def time_folder(folder: Path, workload: Workload, batch: int, backend: str) -> dict[int, Timing]:
    model = trtc.load(folder, backend)
    return {size: _time(model, feed, _expected(workload, batch)[size]) for size, feed in workload.feeds(batch).items()}


@functools.lru_cache(1)
def _expected(workload: Workload, batch: int) -> dict[int, Feed]:
    original = Reference(workload.model)
    return {size: original.run(feed) for size, feed in workload.feeds(batch).items()}


def _time(model: Model, feed: Feed, expected: Feed) -> Timing:
    """Each is the best of a few medians."""
    call = min(statistics.median(call_times(model, feed, _RUNS)) for _ in range(_ROUNDS))
    runners = [each for each in model.runners if isinstance(each, EngineRunner)]
    device = sum(min(statistics.median(each.device_times(_RUNS)) for _ in range(_ROUNDS)) for each in runners)
    noisiest = max(deviations(expected, model.run(feed), {}).values(), key=lambda each: each.noise)
    return Timing(device or call, call, all(each.replays for each in runners), noisiest)


def _report(report: Report, name: str, contender: str, size: int, timing: Timing, other: Timing | None) -> None:
    """`other` is the baseline's for trtc, and trtc's for an ablation."""
    if not timing.replays:
        report.note(f"{name}, {contender}, batch {size}: a stage could not be recorded as a CUDA graph")
    if contender not in _SIDES:
        if other:
            gain = timing.device_ms / other.device_ms
            report.add(f"gain from a rule, batch {size}", name, contender.removeprefix("without "), gain, RATIO)
        return
    report.add(f"device time, batch {size}", name, contender, timing.device_ms, "ms")
    if contender == OURS and other:
        report.add(f"device time, batch {size}", name, "gain", other.device_ms / timing.device_ms, RATIO)
    report.add(f"host to host, batch {size}", name, contender, timing.call_ms, "ms")
    report.add(f"accuracy, batch {size}", name, f"{contender}, SNR", timing.deviation.snr_db, "dB")
    report.add(f"accuracy, batch {size}", name, f"{contender}, largest error", 100 * timing.deviation.largest, "%")
