"""The INT8 benchmark's engines: built beside the two in fp16, timed, and compared with the float model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from trtc.bench.contenders import BASELINE, OURS, Builds, build_ours, build_stock
from trtc.bench.int8_host import agreement_of
from trtc.bench.latency import time_folder
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import Workload
from trtc.errors import one_line
from trtc.runtime.manifest import read_manifest
from trtc.support.worker import Worker

_IN_FP16 = {BASELINE: "stock fp16", OURS: "trtc's fp16"}


class Int8Builds(Builds):
    def run_beside_fp16(self, quantized: Mapping[Workload, Sequence[str]]) -> None:
        """`quantized` names each workload's compiled folders."""
        further = [(workload, name) for workload, names in quantized.items() for name in names]
        with ThreadPoolExecutor(len(further) or 1) as pool:
            for workload, name in further:
                pool.submit(self._attempt, self._quantized, workload, name)
            self.run(list(quantized))

    def _quantized(self, workload: Workload, folder: Path) -> None:
        """trtc's is checked and timed against fp16, and a peer's is built as `trtexec --int8 --fp16` does."""
        if read_manifest(folder).precision == "int8":
            self._call(build_ours, workload, self._plan, folder, self._timings(folder), True)
        else:
            self._call(build_stock, folder, attrs.evolve(self._plan, timing_cache=self._timings(folder)))


def measure_engines(
    ready: Mapping[tuple[Workload, str], Path], batch: int, report: Report, backend: str = "tensorrt"
) -> None:
    """An engine that disagrees with the float model is timed too, since its agreement is shown."""
    device_ms: dict[tuple[Workload, str, int], float] = {}
    order = sorted(ready, key=lambda key: (key[0].name, key[1] not in _IN_FP16, key[1]))
    with contextlib.closing(Worker()) as worker:
        call = functools.partial(worker.call, what="the engine")
        for workload, contender in order:
            folder, row = ready[workload, contender], _IN_FP16.get(contender, contender)
            try:
                for size, timing in call(time_folder, folder, workload, batch, backend).items():
                    device_ms[workload, contender, size] = timing.device_ms
                    table = f"device time, batch {size}"
                    report.add(table, workload.name, row, timing.device_ms, "ms")
                    for side, label in _IN_FP16.items():
                        if side != contender and (other := device_ms.get((workload, side, size))):
                            gain = other / timing.device_ms
                            report.add(f"gain on {label}, batch {size}", workload.name, row, gain, RATIO)
                for column, value in call(agreement_of, folder, backend, batch).items():
                    report.add(f"{workload.name} as an engine", row, column, value, "")
            except Exception as error:  # a fault in one engine must not cost the others
                report.skip(f"running {workload.name}, {row}", one_line(error))
                worker.close()  # after a fault in a kernel, CUDA refuses the whole process
            for stage in read_manifest(folder).stages if contender not in _IN_FP16 else ():
                for finding in filter(None, (stage.int8, *(stage.repairs or ()))):
                    report.note(f"{workload.name}, {row}: {finding}")
