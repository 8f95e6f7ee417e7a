"""Running the original and the result side by side, and finding the rewrite to blame when they differ."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
import onnx
import onnx_ir as ir

from trtc.batch.stacked import FREE_BATCH, Stacking
from trtc.errors import TrtcError, UsageError, VerificationError
from trtc.feeds import Feed
from trtc.ir.dtypes import Array
from trtc.ir.load import Source
from trtc.ir.save import is_large, save_model, to_proto
from trtc.manifest import Verification
from trtc.reference import Reference, RunError
from trtc.rewrite.program import Program, Rewrite
from trtc.runtime.stages import SizeOutOfRange, run_stages
from trtc.stages.assemble import Assembly, assemble
from trtc.verify import checkpoints as pieces
from trtc.verify.compare import Difference, compare
from trtc.verify.fourier import has_fourier, with_exact_fourier
from trtc.verify.generate import InputSpec, guesses
from trtc.verify.guarded import Runnable, TookTooLong, guarded
from trtc.verify.narrowing import fits_32_bits, in_32_bits
from trtc.verify.noise import has_noise, with_fixed_noise
from trtc.verify.ties import forgiven, has_quantizers, nudged, slack

MAX_LOOP_SECONDS = 20  # for one run of a model that has a Loop, which may never end


@attrs.frozen
class Trial:
    """Inputs, and the original's answers to them."""

    feed: Feed
    expected: Feed
    slack: Mapping[str, float] = attrs.field(factory=dict)  # the error in each output that rounding ties explain

    def __str__(self) -> str:
        return ", ".join(f"{name} {'x'.join(map(str, array.shape)) or 'scalar'}" for name, array in self.feed.items())


def verify(
    source: Source,
    result: Assembly,
    feeds: Sequence[Feed],
    specs: Sequence[list[InputSpec]],
    journal: Sequence[Rewrite],
    replay: Callable[[int], Program] | None,
    stacking: Stacking | None = None,
    may_overflow: bool = False,
) -> Verification:
    """`replay(n)` gives the program after the first n rewrites of `journal`.

    Without it the caller has a more faithful result to try, so no rule is blamed and no tipped tie is forgiven.
    With `may_overflow`, the result must also agree when its int64 values are held in 32 bits.
    """
    try:
        trials, runtime = find_trials(source, feeds, specs, stacking)
    except RunError as error:
        return Verification(False, str(error))
    largest, found = 0.0, list(differences(result, trials))
    checkpoints = [] if all(map(_is_no_fault, found)) or stacking else pieces.find_checkpoints(source.model, result)
    if in_pieces := checkpoints and _agrees_in_pieces(source, result, trials, checkpoints):
        found = in_pieces
    if tipped := replay is not None and not all(map(_is_no_fault, found)) and has_quantizers(source.model):
        largest = max(each.error for each in found if isinstance(each, Difference))
        trials = _with_slack(source, trials, stacking)
        found = list(differences(result, trials))
    for index, (trial, difference) in enumerate(zip(list(trials), found)):
        if isinstance(difference, SizeOutOfRange):
            if index < len(feeds):
                raise UsageError(f"--inputs: {difference}")
            trials = [each for each in trials if each is not trial]
            if not trials:
                return Verification(False, f"generated inputs do not fit: {difference}")
            continue
        if not difference.agrees:
            culprit = _blame(trial, journal, replay) if replay else ""
            raise VerificationError(f"the answers changed: {difference.detail}\n  for inputs {trial}\n  {culprit}")
        largest = max(largest, difference.error)
    if may_overflow and not in_pieces:
        _check_in_32_bits(result, trials[: len(feeds)] or trials, is_given=bool(feeds))
    shapes = len({str(trial) for trial in trials})
    kinds = " and ".join(
        [f"{len(feeds)} given"] * bool(feeds) + [f"{len(trials) - len(feeds)} generated"] * (len(trials) > len(feeds))
    )
    reference = "the original, with its integer types repaired," if source.is_repaired else "the original"
    reference = f"stacked batch-{stacking.exported} runs of {reference}" if stacking else reference
    detail = f"matches {reference} in {runtime} on {kinds} inputs, at {shapes} shape{'s' * (shapes > 1)}"
    if in_pieces:
        more = f" and {len(checkpoints) - 1} more tensors" * (len(checkpoints) > 1)
        detail += f', in pieces, as it magnifies rounding: at "{checkpoints[0]}"{more}'
    return Verification(True, detail + ", but for rounding ties that the original tips too" * tipped, largest)


def _is_no_fault(difference: Difference | SizeOutOfRange) -> bool:
    return isinstance(difference, SizeOutOfRange) or difference.agrees


def _agrees_in_pieces(
    source: Source, result: Assembly, trials: Sequence[Trial], checkpoints: Sequence[str]
) -> list[Difference | SizeOutOfRange]:
    """The differences at the checkpoints and at the outputs; nothing unless all agree."""
    try:
        original = load_reference(pieces.showing(source.model, checkpoints))
        seen = [_answer(original, source.fixed, None, trial.feed) for trial in trials]
    except RunError:
        return []
    del original
    guided = [
        Trial(t.feed | {pieces.given(name): own[name] for name in checkpoints}, own) for t, own in zip(trials, seen)
    ]
    found = list(differences(pieces.resumed(result, checkpoints), guided))
    return found if all(map(_is_no_fault, found)) else []


def _with_slack(source: Source, trials: list[Trial], stacking: Stacking | None) -> list[Trial]:
    try:
        sessions = (load_reference(ir.from_proto(model)) for model in nudged(to_proto(source.model)))
        runs = [[_answer(session, source.fixed, stacking, trial.feed) for trial in trials] for session in sessions]
    except RunError:
        return trials
    return [attrs.evolve(trial, slack=slack(trial.expected, others)) for trial, *others in zip(trials, *runs)]


def _check_in_32_bits(result: Assembly, trials: Sequence[Trial], is_given: bool) -> None:
    """Inputs that do not fit 32 bits themselves are left out, as the runtime refuses those."""
    narrow = attrs.evolve(result, models=[ir.from_proto(in_32_bits(to_proto(model))) for model in result.models])
    fitting = [trial for trial in trials if all(map(fits_32_bits, trial.feed.values()))]
    for trial, difference in zip(fitting, differences(narrow, fitting)):
        if not _is_no_fault(difference):
            way_out = "" if is_given else "; if real inputs are smaller than generated ones, give some with --inputs"
            raise VerificationError(
                f"int64 arithmetic overflows the 32 bits that TensorRT 8 has, for inputs {trial}\n"
                f"  help: choose a target whose TensorRT is 10 or later{way_out}"
            )


def find_trials(
    source: Source, feeds: Sequence[Feed], specs: Sequence[list[InputSpec]], stacking: Stacking | None = None
) -> tuple[list[Trial], str]:
    """At least one trial, and what ran the original."""
    try:
        original = load_reference(source.model, None if source.is_repaired else source.path)
    except RunError as error:
        raise RunError(f"the original cannot be run: {error}") from None
    failures: list[str] = []
    answer = functools.partial(_answer, original, source.fixed, stacking)
    trials = [*_given_trials(answer, feeds), *_generated_trials(answer, specs, failures)]
    if not trials:
        raise RunError(f"the original rejects generated inputs ({failures[0]}); give real ones with --inputs")
    return trials, original.runtime


def load_reference(model: ir.Model, path: Path | None = None) -> Runnable:
    """`path` is a file that holds the same model."""
    loops = any(node.op_type == "Loop" for node in model.graph.all_nodes())

    def load() -> Reference:
        with tempfile.TemporaryDirectory(prefix="trtc-", ignore_cleanup_errors=True) as scratch:
            return Reference(_prepared(model, path, Path(scratch)))

    return guarded(load, MAX_LOOP_SECONDS if loops else None)


def _prepared(model: ir.Model, path: Path | None, scratch: Path) -> Path | onnx.ModelProto:
    if has_noise(model) or has_fourier(model):
        proto = with_exact_fourier(to_proto(model))
        return with_fixed_noise(proto) if has_noise(model) else proto
    if path is None and is_large(model):
        path = scratch / "model.onnx"
        save_model(model, path)
    return path or to_proto(model)


def _answer(original: Runnable, fixed: Mapping[str, Array], stacking: Stacking | None, feed: Feed) -> Feed:
    whole = {**feed, **fixed}
    return stacking.run(original.run, whole) if stacking else original.run(whole)


def _given_trials(answer: Callable[[Feed], Feed], feeds: Sequence[Feed]) -> Iterator[Trial]:
    for feed in feeds:
        try:
            yield Trial(feed, answer(feed))
        except RunError as error:
            raise UsageError(f"the original model fails on the inputs given: {error}") from None


def _generated_trials(
    answer: Callable[[Feed], Feed], specs: Sequence[list[InputSpec]], failures: list[str]
) -> Iterator[Trial]:
    """For each shape, the first guess that gives finite answers; failing that, the first that runs."""
    for seed, shape in enumerate(specs if len(specs) > 1 else [*specs, *specs]):
        chosen = None
        for feed in guesses(shape, seed):
            try:
                trial = Trial(feed, answer(feed))
            except TookTooLong as error:
                failures.append(str(error))
                return
            except RunError as error:
                failures.append(str(error))
                continue
            is_finite = all(
                array.dtype.kind != "f" or np.isfinite(array).all()
                for array in map(np.asarray, trial.expected.values())
            )
            chosen = trial if is_finite or chosen is None else chosen
            if is_finite:
                break
        if chosen:
            yield chosen


def differences(
    result: Assembly, trials: Sequence[Trial], tolerance: float | None = None
) -> Iterator[Difference | SizeOutOfRange]:
    try:
        sessions = [load_reference(stage) for stage in result.models]
        for trial in trials:
            try:
                actual = forgiven(trial.expected, answers(result, sessions, trial.feed), trial.slack)
                yield compare(trial.expected, actual, tolerance)
            except SizeOutOfRange as error:
                yield error
    except RunError as error:
        yield Difference(False, 1, f"the result fails where the original runs: {error}")


def answers(result: Assembly, sessions: Sequence[Runnable], feed: Feed) -> Feed:
    """The outputs, with types converted on the way in and out as the runtime does."""

    def run(index: int, given: Feed) -> Feed:
        inputs = result.stages[index].inputs if result.original_dtypes else ()
        return sessions[index].run(given | {each.name: np.asarray(given[each.name], each.dtype) for each in inputs})

    found = run_stages(result.stages, run, feed)
    return found | {name: found[name].astype(dtype.numpy()) for name, dtype in result.original_dtypes.items()}


def _blame(trial: Trial, journal: Sequence[Rewrite], replay: Callable[[int], Program]) -> str:
    """Bisect on the number of rewrites made."""

    def agrees(count: int) -> bool:
        try:
            found = next(differences(assemble(replay(count), profiled=False), [trial]))
            return isinstance(found, Difference) and found.agrees
        except TrtcError:
            return False

    good, bad = -1, len(journal) + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if agrees(middle) else (good, middle)
    if bad == 0 and any(each.rule == FREE_BATCH for each in journal):
        return "--batch changes them, unless the model magnifies how onnxruntime rounds on a batch; see docs/shapes.md"
    if not 0 < bad <= len(journal):
        return "no rule is to blame: this is a fault in trtc itself; please report it"
    return f"the first rewrite to change them is rule {journal[bad - 1].rule}, at {journal[bad - 1].node}"
