"""Running a model as verification needs it: guarded, and with its noise and its Fourier transforms made repeatable."""

from __future__ import annotations

import functools
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

import attrs
import numpy as np
import onnx
import onnx_ir as ir

from trtc.errors import RunError, UsageError, trying_to
from trtc.files.npz import describe_feed
from trtc.onnx_io.forked import Runnable, guarded
from trtc.onnx_io.save import is_large, save_apart, to_proto, weight_bytes
from trtc.reference.exact_fourier import has_fourier, with_exact_fourier
from trtc.reference.finite_masks import has_added_masks, with_finite_masks
from trtc.reference.fixed_noise import has_noise, with_fixed_noise
from trtc.reference.with_kernels import WithKernels, load_standard, needs_kernels
from trtc.runtime.stages import SizeOutOfRange, run_stages
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed
from trtc.support.compare import Difference, compare, worst
from trtc.support.worker import TimedOutError

MAX_LOOP_SECONDS = 20  # for one run of a model that has a Loop, which may never end
_MOST_IN_MEMORY = 1 << 26  # bytes of weights: onnxruntime maps a file of them, and copies a protobuf four times

Run: TypeAlias = Callable[[Feed], Feed]
Variant: TypeAlias = Callable[[onnx.ModelProto], onnx.ModelProto]  # it may change its argument


@attrs.frozen
class Trial:
    """Inputs, and the original's outputs for them."""

    feed: Feed
    expected: Feed
    tolerances: Mapping[str, float] = attrs.field(factory=dict)  # of the outputs that are coarser than their type

    def __str__(self) -> str:
        return describe_feed(self.feed)

    def judge(self, actual: Feed) -> Difference:
        return worst(compare({name: each}, actual, self.tolerances.get(name)) for name, each in self.expected.items())


def try_guesses(
    attempts: Iterable[Iterable[Feed]], run: Run, is_good: Callable[[Feed], bool], failures: dict[str, Exception]
) -> Iterator[list[Trial]]:
    """For each shape, the first guess whose outputs are good; failing that, all that run. A timeout ends it."""
    for feeds in attempts:
        tried = []
        for feed in feeds:
            try:
                tried.append(Trial(feed, run(feed)))
            except (RunError, SizeOutOfRange, UsageError) as error:
                failures.setdefault(describe_feed(feed), error)
                if isinstance(error, TimedOutError):
                    return
                continue
            if is_good(tried[-1].expected):
                tried = tried[-1:]
                break
        if tried:
            yield tried


def load_reference(
    model: ir.Model, path: Path | None = None, variant: Variant | None = None, loop_seconds: float | None = None
) -> Runnable:
    """`path` is a file that holds the same model. A `variant` of it is made in the guarded process."""
    ops = {node.op_type for node in model.graph.all_nodes()}
    seconds = (loop_seconds or MAX_LOOP_SECONDS) if "Loop" in ops else None
    threads = 1 if "DynamicQuantizeLSTM" in ops else 0  # each thread would quantize its share of a batch on its own
    if has_added_masks(model):
        model, path = with_finite_masks(model), None
    if needs_kernels(model):
        return guarded(
            lambda: WithKernels(variant(_repeatable(model)) if variant else _repeatable(model), threads), seconds
        )
    if variant:
        return guarded(lambda: load_standard(variant(_repeatable(model)), threads), seconds)
    if has_noise(model) or has_fourier(model):
        return guarded(lambda: load_standard(_repeatable(model), threads), seconds)
    if not path and (is_large(model) or weight_bytes(model) > _MOST_IN_MEMORY):
        try:
            return _from_scratch_file(model, threads, seconds)
        except UsageError:  # there is no room for the copy
            if is_large(model):
                raise
    return guarded(lambda: load_standard(path or to_proto(model), threads), seconds)


def _from_scratch_file(model: ir.Model, threads: int, seconds: float | None) -> Runnable:
    with ExitStack() as scratch:  # made here, since the guarded process is killed and cannot clean up
        with trying_to("write a temporary copy of the model"):
            copy = Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="trtc-")), "model.onnx")
            save_apart(model, copy)
        runnable = guarded(lambda: load_standard(copy, threads), seconds)
        weakref.finalize(runnable, scratch.pop_all().close)
    return runnable


def _repeatable(model: ir.Model) -> onnx.ModelProto:
    proto = with_exact_fourier(to_proto(model))
    return with_fixed_noise(proto) if has_noise(model) else proto


@attrs.frozen(slots=False)
class Loaded:
    """The result, which is loaded at its first trial."""

    result: Assembly

    def outcome(self, trial: Trial) -> Difference | SizeOutOfRange:
        try:
            return trial.judge(self._run(trial.feed))
        except SizeOutOfRange as error:
            return error
        except RunError as error:
            return Difference(False, 1, f"the result fails where the original runs: {error}", may_be_rounding=False)

    @functools.cached_property
    def _run(self) -> Run:
        return load_assembly(self.result)


def load_assembly(result: Assembly) -> Run:
    """Its stages in turn, with types converted on the way in and out as the runtime does."""
    sessions = [load_reference(model) for model in result.models]

    def run_stage(index: int, given: Feed) -> Feed:
        inputs = result.stages[index].inputs if result.original_dtypes else ()
        return sessions[index].run(given | {each.name: np.asarray(given[each.name], each.dtype) for each in inputs})

    def run(feed: Feed) -> Feed:
        found = run_stages(result.stages, run_stage, feed)
        return found | {name: found[name].astype(dtype.numpy()) for name, dtype in result.original_dtypes.items()}

    return run
