"""`python -m trtc.bench tokens [MODEL...]`: greedy decoding in a session, beside the best loop on a stock engine."""

from __future__ import annotations

import argparse
import math
import shutil
import time
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import trtc
from trtc.bench.contenders import BASELINE, OURS, Plan, build_stock
from trtc.bench.models import cache_folder
from trtc.bench.report import RATIO, Report
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError, one_line, suggest, trying_to
from trtc.runtime.manifest import FILE_NAME, Manifest, read_manifest
from trtc.support.arrays import Array, Feed
from trtc.support.worker import isolated

_REPOSITORIES = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "whisper-tiny": "openai/whisper-tiny",
}
_TABLE, _MODEL, _FEED, _ROUNDS = "tokens a second", "model.onnx", "feed.npz", 3
_PROMPT = 32  # the most that an engine takes at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"one of {', '.join(_REPOSITORIES)} (default: all), or a folder with {_MODEL} and its first {_FEED}"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=about)
    parser.add_argument("-t", "--target", default="native")
    parser.add_argument("-o", "--output", type=Path, default=Path("trtc-bench"), metavar="FOLDER", help="for results")
    parser.add_argument("--tokens", type=positive, default=128, help="how many to generate")
    parser.add_argument("--capacity", type=positive, default=256, help="of both sides' caches")
    parser.add_argument("--precision", default="fp16", choices=("fp32", "fp16"), help="of both sides")
    parser.add_argument(
        "--backend", default="tensorrt", choices=("tensorrt", "onnxruntime"), help="the latter is a dry run"
    )
    parser.add_argument("--engines", type=Path, metavar="FOLDER", help="keep them there, and reuse those it holds")
    parser.add_argument("--jobs", type=positive, default=6, help="builds side by side")
    parser.add_argument("--build-only", action="store_true", help="measure nothing")


def main(args: argparse.Namespace) -> int:
    if args.tokens + _PROMPT > args.capacity:
        raise UsageError(f"--capacity must be at least {args.tokens + _PROMPT}, for the prompt and the tokens")
    setting = {"target": f"{args.target}, {args.precision}, {args.backend}", "cache": f"{args.capacity} tokens"}
    report, models = (
        Report(args.output, setting),
        {Path(each).name: _find(each) for each in args.models or _REPOSITORIES},
    )
    with trying_to(f"write {args.output}"):
        args.output.mkdir(parents=True, exist_ok=True)
    place = (args.engines or args.output) / f"tokens-{args.target}-{args.precision}-{args.capacity}"
    plan = Plan(args.target, args.precision, 1, 1)

    def prepare(job: tuple[str, str]) -> None:
        name, side = job
        try:
            isolated(
                _prepare, side, models[name], place / name / side, plan, args.capacity, args.backend, what="the build"
            )
        except TrtcError as error:
            report.skip(f"{name}, {side}", one_line(error))

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(prepare, [(name, side) for name in models for side in (BASELINE, OURS)]))
    for name in () if args.build_only else models:
        runs = {}
        for side in (BASELINE, OURS):
            try:
                runs[side] = isolated(
                    _measure, side, models[name], place / name / side, args.backend, args.tokens, what="the engine"
                )
            except TrtcError as error:
                report.skip(f"timing {name}, {side}", one_line(error))
        _report(report, name, runs)
    say(str(report))
    return 0


@attrs.frozen
class _Run:
    rate: float  # of the steps after the prompt, with the choice of each token
    tokens: list[int]
    margins: list[float]  # by which each token's logit led
    device_ms: float | None  # of the last step's engine, as a CUDA graph


def _report(report: Report, name: str, runs: Mapping[str, _Run]) -> None:
    for side, run in runs.items():
        report.add(_TABLE, name, side, run.rate, "")
        if run.device_ms:
            report.add("device time of a step", name, side, run.device_ms, "ms")
    if len(runs) == 2:
        stock, ours = runs[BASELINE], runs[OURS]
        report.add(_TABLE, name, "gain", ours.rate / stock.rate, RATIO)
        at = next((at for at, (a, b) in enumerate(zip(stock.tokens, ours.tokens)) if a != b), None)
        if at is None:
            report.note(f"{name}: all {len(ours.tokens)} tokens are the same")
        else:
            leads = f"{stock.margins[at]:.2g} and {ours.margins[at]:.2g}"
            report.note(f"{name}: the tokens part at number {at + 1}, where the best logits lead by {leads}")


def _find(name: str) -> Path:
    if (Path(name) / _MODEL).is_file():
        return Path(name)
    if name not in _REPOSITORIES:
        raise UsageError(f'"{name}" is neither a folder with {_MODEL} nor a model' + suggest(name, _REPOSITORIES))
    if not ((folder := cache_folder() / "decoders" / name) / _FEED).is_file():
        isolated(_export, _REPOSITORIES[name], folder, what=f"exporting {name}")
    return folder


# These run in child processes.


def _export(repository: str, folder: Path) -> None:
    try:
        from trtc.bench.decoder_exports import export
    except ImportError as error:
        raise UsageError(f"{one_line(error)} (pip install 'trtc[bench,export]')") from None
    export(repository, folder)


def _prepare(side: str, source: Path, folder: Path, plan: Plan, capacity: int, backend: str) -> None:
    from trtc.backend.tensorrt import build_folder

    if not (folder / FILE_NAME).is_file():
        (_write_ours if side == OURS else _write_stock)(source / _MODEL, folder, plan, capacity)
    if backend == "tensorrt" and not read_manifest(folder).engines_in(folder):
        build_folder(folder) if side == OURS else build_stock(folder, plan)


def _write_ours(model: Path, folder: Path, plan: Plan, capacity: int) -> None:
    settings: dict[str, Any] = {"precision": plan.precision, "dims": {"tokens": (1, _PROMPT // 2, _PROMPT)}}
    trtc.compile(model, plan.target, state=True, capacity=capacity, **settings).save(folder)


def _write_stock(model: Path, folder: Path, plan: Plan, capacity: int) -> None:
    """The model made legal and no more, for single tokens alone. Its prompt, which is not timed, runs on the host."""
    from trtc.onnx_io.lift import lift
    from trtc.pipeline.default import GROUPS
    from trtc.runtime.manifest import State
    from trtc.state.pairs import find_pairs

    program, past = lift(model), np.array([1, capacity // 2, capacity - 1])
    dims = {"batch": 1, "tokens": 1, "past": past.tolist()}
    if any(each.name == "attention_mask" for each in program.graph.inputs):
        dims["past + tokens"] = (past + 1).tolist()
    optional = [*(each.name for each in GROUPS if each.reassociates), "projections", "glue"]
    result = trtc.compile(model, plan.target, verify=False, disable=optional, dims=dims)
    shutil.rmtree(folder, ignore_errors=True)
    attrs.evolve(result, manifest=attrs.evolve(result.manifest, state=State(find_pairs(program, True)))).save(folder)


def _measure(side: str, source: Path, folder: Path, backend: str, count: int) -> _Run:
    model, held = trtc.load(folder, backend), dict(np.load(source / _FEED))
    prompt, manifest = held.pop("input_ids"), model.manifest
    loop: Any = _StockLoop(model) if side == BASELINE and backend == "tensorrt" else model.session()
    first = _feed({each.name for each in manifest.inputs}, prompt, 0)
    logits, caches = _on_host(source / _MODEL, manifest, first | held) if side == BASELINE else (None, {})
    runs = []
    for _ in range(_ROUNDS):
        loop.reset(held | caches)
        start = loop.run(first)["logits"] if logits is None else logits
        runs.append(_generate(loop, first.keys(), start, prompt.shape[1], count))
    runner: Any = model.runners[0]
    device_ms = min(runner.device_times(30)) if backend == "tensorrt" else None
    return attrs.evolve(max(runs, key=lambda each: each.rate), device_ms=device_ms)


def _on_host(model: Path, manifest: Manifest, feed: Feed) -> tuple[Array, Feed]:
    """The prompt's logits and caches."""
    from trtc.runtime.host import Reference

    pairs, shapes = manifest.state.pairs if manifest.state else [], {x.name: x.min for x in manifest.stages[0].inputs}
    empty = {x.input: np.zeros(shapes[x.input], np.float32).take([], x.axis) for x in pairs}
    found = Reference(model).run(feed | empty)
    return found["logits"], {each.input: found[each.output] for each in pairs}


def _feed(names: Container[str], ids: Array, past: int) -> Feed:
    feed, total = {"input_ids": ids}, past + ids.shape[1]
    if "attention_mask" in names:
        feed["attention_mask"] = np.ones((1, total), np.int64)
    if "position_ids" in names:
        feed["position_ids"] = np.arange(past, total)[None]
    return feed


def _generate(loop: Any, names: Container[str], logits: Array, past: int, count: int) -> _Run:
    rows, tokens, start = [logits[0, -1]], [int(logits[0, -1].argmax())], time.perf_counter()
    for length in range(past, past + count - 1):
        rows.append(loop.run(_feed(names, np.array([tokens[-1:]]), length))["logits"][0, -1])
        tokens.append(int(rows[-1].argmax()))
    rate = (count - 1) / (time.perf_counter() - start)
    return _Run(rate, tokens, [float(np.ptp(np.partition(row, -2)[-2:])) for row in rows], None)


class _StockLoop:
    """As a careful user writes it: two buffers for each cache, which swap, and pinned memory for the rest.

    It calls TensorRT itself, so that none of a session's checks slow it down.
    """

    def __init__(self, model: Any) -> None:
        from trtc.runtime.cuda import Buffer

        runner, manifest = model.runners[0], model.manifest
        self._stream, self._binding, cuda = runner.stream, runner.binding, runner.stream.cuda
        self._dtypes = {each.name: each.dtype for each in (*runner.engine.inputs, *runner.engine.outputs)}
        shapes = {x.name: x.shape for x in manifest.stages[0].outputs} | {
            x.name: x.max for x in manifest.stages[0].inputs
        }
        self._pairs = [(each.input, each.output, shapes[each.input], each.axis) for each in manifest.state.pairs]
        shapes |= {result: shape for _, result, shape, _ in self._pairs}
        self._buffers = {name: Buffer(cuda, 8 * math.prod(shapes[name])) for name in self._dtypes}
        self._addresses = {name: each.device for name, each in self._buffers.items()}
        self._pinned = {name: each.host_bytes for name, each in self._buffers.items()}
        self._logits = np.ndarray(shapes["logits"], self._dtypes["logits"], self._pinned["logits"])
        self._length = 0

    def reset(self, start: Feed) -> None:
        for name, array in start.items():
            self._upload(name, array)
        for name, address in self._addresses.items():
            self._binding.context.set_tensor_address(name, address)
        self._stream.wait()
        self._length = next(start[name].shape[axis] for name, _, _, axis in self._pairs)

    def run(self, feed: Feed) -> Feed:
        context, addresses = self._binding.context, self._addresses
        for name, array in feed.items():
            self._upload(name, array)
        if "attention_mask" in feed:
            context.set_input_shape("attention_mask", feed["attention_mask"].shape)
        for source, result, largest, axis in self._pairs:
            context.set_input_shape(source, (*largest[:axis], self._length, *largest[axis + 1 :]))
            context.set_tensor_address(source, addresses[source])
            context.set_tensor_address(result, addresses[result])
            addresses[source], addresses[result] = addresses[result], addresses[source]
        if not self._binding.execute():
            raise TrtcError("the stock engine does not run")
        self._stream.copy(self._buffers["logits"].host, addresses["logits"], self._logits.nbytes)
        self._stream.wait()
        self._length += 1
        return {"logits": self._logits.copy()}

    def _upload(self, name: str, array: Array) -> None:
        (staged := np.ndarray(array.shape, self._dtypes[name], self._pinned[name]))[...] = array
        self._stream.copy(self._addresses[name], self._buffers[name].host, staged.nbytes)
