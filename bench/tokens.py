"""`python -m trtc.bench tokens [MODEL...]`: greedy decoding in a session, beside the best loop on a stock engine."""

from __future__ import annotations

import argparse
import itertools
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

import trtc
from trtc.bench.bundle import unpack
from trtc.bench.contenders import BASELINE, OURS, Plan, build_stock, seconds_until
from trtc.bench.models import cache_folder
from trtc.bench.report import RATIO, Report
from trtc.bench.steps import add_step_arguments, check_can_finish, read_plan, start
from trtc.cli.flags import positive
from trtc.cli.output import say
from trtc.errors import UsageError, one_line, suggest
from trtc.files.npz import read_feed, write_arrays
from trtc.runtime.manifest import FILE_NAME, TIMING_CACHE, Manifest, read_manifest
from trtc.support.arrays import Array, Feed
from trtc.support.worker import isolated

T = TypeVar("T")

_REPOSITORIES = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "whisper-tiny": "openai/whisper-tiny",
}
_TABLE, _MODEL, _FEED, _ROUNDS = "tokens a second", "model.onnx", "feed.npz", 3
_FLOAT, _TOKENS, _MARGINS = "the float model", "tokens generated", "their margins"
_PROMPT = 32  # the most tokens that the cache keeps room for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"one of {', '.join(_REPOSITORIES)} (default: all), or a folder with {_MODEL} and its first {_FEED}"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=about)
    parser.add_argument("--tokens", type=positive, default=128, help="how many to generate")
    parser.add_argument("--capacity", type=positive, default=256, help="of both sides' caches")
    parser.add_argument("--prompt", type=positive, default=_PROMPT, help="the most tokens in a call of trtc's engine")
    parser.add_argument("--precision", default="fp16", choices=("fp32", "fp16"), help="of both sides")
    parser.add_argument(
        "--backend", default="tensorrt", choices=("tensorrt", "onnxruntime"), help="the latter is a dry run"
    )
    parser.add_argument("--packed", type=Path, metavar="FILE", help="take the models from a bundle of `speed --pack`")
    add_step_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if args.tokens + _PROMPT > args.capacity:
        raise UsageError(f"--capacity must be at least {args.tokens + _PROMPT}, for the prompt and the tokens")
    report = start(args)
    check_can_finish(args)
    report.setting = {**report.setting, "cache": f"{args.capacity} tokens", "backend": args.backend}
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        if args.packed:
            sources = [x.folder for x in unpack(args.packed, Path(scratch)) if x.name in (args.models or [x.name])]
        else:
            sources = list(map(_find, args.models or _REPOSITORIES))
        plan = read_plan(args, args.precision, 1)
        place = (args.engines or args.output) / f"tokens-{args.target}-{args.precision}-{args.capacity}"
        cases = [_Case(x, place / x.absolute().name, plan, args.capacity, args.prompt, args.tokens) for x in sources]
        _prepare_and_measure(args, cases, report)
    say(str(report))
    return 0


@attrs.frozen
class _Case:
    source: Path  # with the first feed, and with the model unless `place` is prepared
    place: Path
    plan: Plan
    capacity: int
    prompt: int
    count: int

    def folder(self, side: str) -> Path:
        return self.place / (side if side == BASELINE or self.prompt == _PROMPT else f"{side}-{self.prompt}")

    @property
    def answers(self) -> Path:
        """The float model's logits and caches after the prompt, and its tokens."""
        return self.place / f"float-{self.count}.npz"


def _prepare_and_measure(args: argparse.Namespace, cases: Sequence[_Case], report: Report) -> None:
    builds = args.backend == "tensorrt" and not args.compile_only

    def attempt(step: Callable[..., T], case: _Case, side: str, how: object, deadline: float | None) -> T | None:
        try:
            return isolated(step, case, side, how, what="its process", timeout=seconds_until(deadline))
        except Exception as error:  # a fault in one engine must not cost the others
            report.skip(f"{'timing ' * (step is _measure)}{case.place.name}, {side}", one_line(error))
            return None

    with ThreadPoolExecutor(args.jobs if builds else 1) as pool:
        for case, side in itertools.product(cases, (OURS, BASELINE)):
            pool.submit(attempt, _prepare, case, side, builds, args.deadline)
    for case in () if args.build_only or args.compile_only else cases:
        runs = {side: attempt(_measure, case, side, args.backend, None) for side in (BASELINE, OURS)}
        _report(report, case, {side: run for side, run in runs.items() if run})


@attrs.frozen
class _Run:
    rate: float  # of the steps after the prompt, with the choice of each token
    tokens: list[int]
    margins: list[float]  # by which each token's logit led
    device_ms: float | None = None  # of the last step's engine, as a CUDA graph


def _report(report: Report, case: _Case, runs: dict[str, _Run]) -> None:
    name = case.place.name
    for side, run in runs.items():
        report.add(_TABLE, name, side, run.rate, "")
        if run.device_ms:
            report.add("device time of a step", name, side, run.device_ms, "ms")
    if len(runs) == 2:
        report.add(_TABLE, name, "gain", runs[OURS].rate / runs[BASELINE].rate, RATIO)
    if case.answers.is_file():  # a stock engine can overflow in fp16, and then says nothing of trtc's tokens
        answers = read_feed(case.answers)
        runs = runs | {_FLOAT: _Run(0, answers[_TOKENS].tolist(), answers[_MARGINS].tolist())}
    for (one, ours), (other, theirs) in itertools.combinations(runs.items(), 2):
        at = next((at for at, (a, b) in enumerate(zip(ours.tokens, theirs.tokens)) if a != b), None)
        if at is None:
            found = f"all {len(ours.tokens)} tokens are the same"
        else:
            leads = f"{ours.margins[at]:.2g} and {theirs.margins[at]:.2g}"
            found = f"the tokens part at number {at + 1}, where the best logits lead by {leads}"
        report.note(f"{name}, {one} and {other}: {found}")


def _find(name: str) -> Path:
    if (Path(name) / _FEED).is_file():
        return Path(name)
    if name not in _REPOSITORIES:
        raise UsageError(f'"{name}" is neither a folder with {_FEED} nor a model' + suggest(name, _REPOSITORIES))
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


def _prepare(case: _Case, side: str, builds: bool) -> None:
    from trtc.backend.tensorrt import build_folder

    if not ((folder := case.folder(side)) / FILE_NAME).is_file():
        (_write_ours if side == OURS else _write_stock)(case, folder)
    if side == BASELINE and not case.answers.is_file():
        write_arrays(case.answers, _on_host(case, read_manifest(folder)))
    if not builds or read_manifest(folder).engines_in(folder):
        return
    if side == BASELINE:
        build_stock(folder, case.plan)
    else:
        if case.plan.timing_cache:
            (folder / TIMING_CACHE).write_bytes(case.plan.timing_cache)
        build_folder(folder)


def _write_ours(case: _Case, folder: Path) -> None:
    tokens = 1, max(case.prompt // 2, 1), case.prompt
    settings: dict[str, Any] = {"precision": case.plan.precision, "dims": {"tokens": tokens}}
    trtc.compile(case.source / _MODEL, case.plan.target, state=True, capacity=case.capacity, **settings).save(folder)


def _write_stock(case: _Case, folder: Path) -> None:
    """The model made legal and no more, for single tokens alone. Its prompt, which is not timed, runs on the host."""
    from trtc.onnx_io.lift import lift
    from trtc.pipeline.default import GROUPS
    from trtc.runtime.manifest import State
    from trtc.state.pairs import find_pairs

    program, past = lift(model := case.source / _MODEL), np.array([1, case.capacity // 2, case.capacity - 1])
    dims = {"batch": 1, "tokens": 1, "past": past.tolist()}
    if any(each.name == "attention_mask" for each in program.graph.inputs):
        dims["past + tokens"] = (past + 1).tolist()
    optional = [*(each.name for each in GROUPS if each.reassociates), "projections", "glue"]
    result = trtc.compile(model, case.plan.target, verify=False, disable=optional, dims=dims)
    shutil.rmtree(folder, ignore_errors=True)
    attrs.evolve(result, manifest=attrs.evolve(result.manifest, state=State(find_pairs(program, True)))).save(folder)


def _measure(case: _Case, side: str, backend: str) -> _Run:
    model, held = trtc.load(case.folder(side), backend), read_feed(case.source / _FEED)
    prompt, names = held.pop("input_ids"), {each.name for each in model.manifest.inputs}
    loop: Any = _StockLoop(model) if side == BASELINE and backend == "tensorrt" else model.session()
    after_prompt, runs = read_feed(case.answers) if side == BASELINE else {}, []
    for _ in range(_ROUNDS):
        loop.reset(held | {name: each for name, each in after_prompt.items() if name in names})
        outputs = after_prompt
        for at in range(0, prompt.shape[1], case.prompt) if side == OURS else ():
            outputs = loop.run(_feed(names, prompt[:, at : at + case.prompt], at))
        runs.append(_generate(loop.run, names, outputs["logits"], prompt.shape[1], case.count))
    runner: Any = model.runners[0]
    device_ms = min(runner.device_times(30)) if backend == "tensorrt" else None
    return attrs.evolve(max(runs, key=lambda each: each.rate), device_ms=device_ms)


def _on_host(case: _Case, manifest: Manifest) -> Feed:
    from trtc.runtime.host import Reference

    original, kept = Reference(case.source / _MODEL), read_feed(case.source / _FEED)
    pairs, shapes = manifest.state.pairs if manifest.state else [], {x.name: x.min for x in manifest.stages[0].inputs}
    kept |= {x.input: np.zeros(shapes[x.input], np.float32).take([], x.axis) for x in pairs}

    def run(feed: Feed) -> Feed:
        found = original.run(feed | kept)
        kept.update(caches := {each.input: found[each.output] for each in pairs})
        return {"logits": found["logits"][:, -1:], **caches}

    after_prompt = run(_feed(shapes, prompt := kept.pop("input_ids"), 0))
    generated = _generate(run, shapes, after_prompt["logits"], prompt.shape[1], case.count)
    return after_prompt | {_TOKENS: np.array(generated.tokens), _MARGINS: np.array(generated.margins)}


def _feed(names: Container[str], ids: Array, past: int) -> Feed:
    feed, total = {"input_ids": ids}, past + ids.shape[1]
    if "attention_mask" in names:
        feed["attention_mask"] = np.ones((1, total), np.int64)
    if "position_ids" in names:
        feed["position_ids"] = np.arange(past, total)[None]
    return feed


def _generate(run: Callable[[Feed], Feed], names: Container[str], logits: Array, past: int, count: int) -> _Run:
    rows, tokens, began = [logits[0, -1]], [int(logits[0, -1].argmax())], time.perf_counter()
    for length in range(past, past + count - 1):
        rows.append(run(_feed(names, np.array([tokens[-1:]]), length))["logits"][0, -1])
        tokens.append(int(rows[-1].argmax()))
    rate = (count - 1) / (time.perf_counter() - began)
    return _Run(rate, tokens, [float(np.ptp(np.partition(row, -2)[-2:])) for row in rows])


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
        self._api, self._length = runner.engine.api, 0

    def reset(self, first: Feed) -> None:
        for name, array in first.items():
            self._upload(name, array)
        for name, address in self._addresses.items():
            self._binding.context.set_tensor_address(name, address)
        self._stream.wait()
        self._length = next(first[name].shape[axis] for name, _, _, axis in self._pairs)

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
            raise self._api.failure("cannot run the stock engine")
        self._stream.copy(self._buffers["logits"].host, addresses["logits"], self._logits.nbytes)
        self._stream.wait()
        self._length += 1
        return {"logits": self._logits.copy()}

    def _upload(self, name: str, array: Array) -> None:
        (staged := np.ndarray(array.shape, self._dtypes[name], self._pinned[name]))[...] = array
        self._stream.copy(self._addresses[name], self._buffers[name].host, staged.nbytes)
