"""`python -m trtc.bench tokens [MODEL...]`: greedy decoding in a session, beside the best loop on a stock engine."""

from __future__ import annotations

import argparse
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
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

Step = Callable[[Feed], Array]  # from a feed without the cache to the logits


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
    """The model made legal and no more, with a profile each for the prompt and for the steps."""
    from trtc.onnx_io.lift import lift
    from trtc.pipeline.default import GROUPS
    from trtc.runtime.manifest import State
    from trtc.state.pairs import find_pairs

    program, half = lift(model), capacity // 2
    has_mask = any(each.name == "attention_mask" for each in program.graph.inputs)
    ranges = [((1, _PROMPT // 2, _PROMPT), (0, 0, 0)), ((1, 1, 1), (1, half, capacity - 1))]
    profiles: list[Any] = [
        {
            "dims": {"batch": 1, "tokens": new, "past": past}
            | ({"past + tokens": np.add(new, past).tolist()} if has_mask else {})
        }
        for new, past in ranges
    ]
    optional = [*(each.name for each in GROUPS if each.reassociates), "projections", "glue"]
    result = trtc.compile(model, plan.target, verify=False, disable=optional, profiles=profiles)
    shutil.rmtree(folder, ignore_errors=True)
    attrs.evolve(result, manifest=attrs.evolve(result.manifest, state=State(find_pairs(program, True)))).save(folder)


def _measure(side: str, source: Path, folder: Path, backend: str, count: int) -> _Run:
    model, first = trtc.load(folder, backend), dict(np.load(source / _FEED))
    prompt, held = first.pop("input_ids"), first
    session = model.session()
    stock = _StockLoop(model, held) if side == BASELINE and backend == "tensorrt" else None
    runs = []
    for _ in range(_ROUNDS):
        stock.reset() if stock else session.reset(held)
        runs.append(_generate(stock or (lambda feed: session.run(feed)["logits"]), model.manifest, prompt, count))
    runner: Any = model.runners[0]
    device_ms = min(runner.device_times(30)) if backend == "tensorrt" else None
    return attrs.evolve(max(runs, key=lambda each: each.rate), device_ms=device_ms)


def _generate(step: Step, manifest: Manifest, ids: Array, count: int) -> _Run:
    names, length, rows, tokens, start = {each.name for each in manifest.inputs}, 0, [], [], 0.0
    for index in range(count):
        start = time.perf_counter() if index == 1 else start
        feed, total = {"input_ids": ids}, length + ids.shape[1]
        if "attention_mask" in names:
            feed["attention_mask"] = np.ones((1, total), np.int64)
        if "position_ids" in names:
            feed["position_ids"] = np.arange(length, total)[None]
        rows.append(step(feed)[0, -1])
        tokens.append(int(rows[-1].argmax()))
        ids, length = np.array([tokens[-1:]]), total
    rate = (count - 1) / (time.perf_counter() - start)
    return _Run(rate, tokens, [float(np.ptp(np.partition(row, -2)[-2:])) for row in rows], None)


class _StockLoop:
    """As a careful user writes it: two buffers for each cache, which swap, and pinned memory for the rest.

    It calls TensorRT itself, so that none of the session's checks slow it down.
    """

    def __init__(self, model: Any, held: Feed) -> None:
        from trtc.runtime.cuda import Buffer

        runner, manifest = model.runners[0], model.manifest
        self._stream, self._binding, cuda = runner.stream, runner.binding, runner.stream.cuda
        engine, context = self._binding.trt_engine, self._binding.context
        inputs = [each.name for each in runner.engine.inputs]
        if runner.engine.api.release.version < (8, 6):  # by name, it would size the tensors as in its first profile
            warnings.simplefilter("ignore", DeprecationWarning)
            self._set_shape, count = context.set_binding_shape, engine.num_io_tensors
            self._keys: list[Any] = [{x: engine.get_binding_index(x) + at * count for x in inputs} for at in range(2)]
        else:
            self._set_shape, self._keys = context.set_input_shape, [{x: x for x in inputs}] * 2
        self._profile: int | None = None
        self._dtypes = {each.name: each.dtype for each in (*runner.engine.inputs, *runner.engine.outputs)}
        largest = {each.name: each.extents[-1].max for each in manifest.stages[0].inputs}
        self._pairs = [(each.input, each.output, largest[each.input], each.axis) for each in manifest.state.pairs]
        self._owned = [[Buffer(cuda, 8 * int(np.prod(shape))) for _, _, shape, _ in self._pairs] for _ in range(2)]
        self._sides = [[each.device for each in side] for side in self._owned]
        self._width = next(each.shape[-1] for each in manifest.outputs if each.name == "logits")
        sizes = {name: 4 * _PROMPT * self._width for name in self._dtypes if name not in held} | {
            x: held[x].nbytes for x in held
        }
        caches = {name for pair in self._pairs for name in pair[:2]}
        self._buffers = {name: Buffer(cuda, size) for name, size in sizes.items() if name not in caches}
        self._pinned = {name: each.host_bytes for name, each in self._buffers.items()}
        self._held, self._length = held, 0

    def reset(self) -> None:
        self._length = 0
        for name, array in self._held.items():
            self._upload(name, array)

    def __call__(self, feed: Feed) -> Array:
        context, stream, new = self._binding.context, self._stream, feed["input_ids"].shape[1]
        keys = self._keys[profile := min(self._length, 1)]
        if profile != self._profile:
            self._profile = profile
            context.set_optimization_profile_async(profile, stream.handle)
            for name, array in self._held.items():
                self._set_shape(keys[name], array.shape)
            for name, buffer in self._buffers.items():
                context.set_tensor_address(name, buffer.device)
        for name, array in feed.items():
            self._set_shape(keys[name], array.shape)
            self._upload(name, array)
        for (source, result, largest, axis), old, fresh in zip(self._pairs, *self._sides):
            self._set_shape(keys[source], (*largest[:axis], self._length, *largest[axis + 1 :]))
            context.set_tensor_address(source, old)
            context.set_tensor_address(result, fresh)
        if not self._binding.execute():
            raise TrtcError("the stock engine does not run")
        logits = np.ndarray((1, new, self._width), self._dtypes["logits"], self._pinned["logits"])
        stream.copy(self._buffers["logits"].host, self._buffers["logits"].device, logits.nbytes)
        stream.wait()
        self._sides.reverse()
        self._length += new
        return logits[:, -1:].copy()

    def _upload(self, name: str, array: Array) -> None:
        (staged := np.ndarray(array.shape, self._dtypes[name], self._pinned[name]))[...] = array
        self._stream.copy(self._buffers[name].device, self._buffers[name].host, staged.nbytes)
