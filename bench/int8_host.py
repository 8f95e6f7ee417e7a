"""The INT8 benchmark's work that needs no GPU. Each result is kept in the model's folder, and is made only once."""

from __future__ import annotations

import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

import trtc
from trtc.bench.agreement import agreement
from trtc.bench.compile_time import is_installed, run_python
from trtc.bench.contenders import Plan
from trtc.bench.quantizers import QUANTIZERS
from trtc.bench.report import Report
from trtc.bench.samples import STREAMS
from trtc.bench.workloads import Workload
from trtc.errors import TrtcError, suggest
from trtc.files.npz import read_feed, write_arrays
from trtc.runtime.host import Reference
from trtc.runtime.manifest import FILE_NAME
from trtc.support.arrays import Feed

_UNSEEN, _EXPECTED = "unseen.npz", "unseen-outputs.npz"

_Figure = tuple[str, float, str]  # its column, value and unit


def quantize_all(
    workload: Workload, plan: Plan, place: Path, tools: Sequence[str], samples: int, unseen: int, report: Report
) -> list[str]:
    """Returns the names of the compiled folders in `place`."""
    if not (place / _EXPECTED).is_file():
        feed = _joined(itertools.islice(_stream(workload, is_unseen=True), unseen))
        write_arrays(place / _UNSEEN, feed)
        write_arrays(place / _EXPECTED, _outputs(Reference(workload.model).run, feed, 1))
    names = []
    for tool in tools:
        folder, figures = place / f"int8-{tool}", place / f"int8-{tool}.json"
        try:
            if not (folder / FILE_NAME).is_file():
                cost = _quantize(workload, plan, tool, samples, folder)
                found = [(column, value, "") for column, value in agreement_of(folder, "onnxruntime", 1).items()]
                figures.write_text(json.dumps([*found, *cost]), encoding="utf-8")
        except (TrtcError, ImportError) as error:
            report.skip(f"{workload.name}, {tool}", error)
        for column, value, unit in json.loads(figures.read_bytes()) if figures.is_file() else ():
            report.add(f"{workload.name} on the host", tool, column, value, unit)
        names += [folder.name] if (folder / FILE_NAME).is_file() else []
    return names


def agreement_of(folder: Path, backend: str, batch: int) -> dict[str, float]:
    """With the float model, on the unseen inputs that are kept beside the compiled folder."""
    feed, expected = (read_feed(folder.with_name(each)) for each in (_UNSEEN, _EXPECTED))
    found = agreement(feed, expected, _outputs(trtc.load(folder, backend).run, feed, batch))
    return found | {"inputs": _rows(feed)}


def _quantize(workload: Workload, plan: Plan, tool: str, samples: int, folder: Path) -> list[_Figure]:
    if tool not in QUANTIZERS:
        raise TrtcError(f"there is no such tool, and no {folder}" + suggest(tool, QUANTIZERS))
    quantizer = QUANTIZERS[tool]
    if not is_installed(quantizer.module):
        raise TrtcError("it is not installed")
    # The peers ask for a simplified model.
    model = workload.slim if quantizer.module != "trtc" and workload.slim.is_file() else workload.model
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        given, result, count = Path(scratch, "samples"), Path(scratch, "result"), samples * quantizer.times_samples
        for index, feed in enumerate(itertools.islice(_stream(workload, is_unseen=False), count)):
            write_arrays(given / f"{index:06}.npz", feed)
        arguments = [tool, plan.target, str(plan.batch), "{model}", str(given), "{result}"]
        cost = run_python(["-m", "trtc.bench.quantizers", *arguments], model, result)
        seconds, of_cpu = map(float, result.with_suffix(".seconds").read_text().split())
        shutil.copytree(result, folder, dirs_exist_ok=True)
    times = {"calibration": seconds, "its CPU": of_cpu, "in all": cost.seconds}
    return [("samples", count, ""), *((*each, "s") for each in times.items()), ("peak memory", cost.megabytes, "MB")]


def _stream(workload: Workload, is_unseen: bool) -> Iterator[Feed]:
    if workload.name not in STREAMS:
        raise TrtcError(f"there are samples only for {', '.join(STREAMS)}")
    return STREAMS[workload.name](is_unseen)


def _outputs(run: Callable[[Feed], Feed], feed: Feed, batch: int) -> Feed:
    starts = range(0, _rows(feed), batch)
    return _joined(run({name: each[at : at + batch] for name, each in feed.items()}) for at in starts)


def _rows(feed: Feed) -> int:
    return len(next(iter(feed.values())))


def _joined(feeds: Iterable[Feed]) -> Feed:
    parts = list(feeds)
    return {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
