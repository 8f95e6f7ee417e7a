"""Holding the result against the original, and telling a fault from rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from trtc.errors import UsageError, VerificationError
from trtc.ir.dtypes import fits_32_bits
from trtc.ir.save import to_proto
from trtc.manifest import Verification
from trtc.reference import RunError
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.verify import checkpoints as pieces
from trtc.verify.blame import Replay, blame
from trtc.verify.compare import Difference
from trtc.verify.halves import has_halves, in_single_precision
from trtc.verify.narrowing import in_32_bits, may_overflow
from trtc.verify.original import Original
from trtc.verify.running import Outcome, Trial, differences, is_fault, load_reference
from trtc.verify.ties import has_quantizers, nudged, slack


@attrs.frozen
class _Comparison:
    """The outcome of each trial, and what allowance for rounding was made."""

    trials: Sequence[Trial]
    outcomes: Sequence[Outcome]
    checkpoints: Sequence[str] = ()  # where the result was given the original's own tensors
    tipped_error: float | None = None  # the largest error before rounding ties were forgiven
    is_unrounded: bool = False  # float16 was run as float32

    @classmethod
    def of(cls, result: Assembly, trials: Sequence[Trial]) -> _Comparison:
        return cls(trials, list(differences(result, trials)))

    @property
    def has_fault(self) -> bool:
        return any(map(is_fault, self.outcomes))

    @property
    def largest_error(self) -> float:
        return max([self.tipped_error or 0.0, *(each.error for each in self.outcomes if isinstance(each, Difference))])

    @property
    def allowance(self) -> str:
        if self.is_unrounded:
            return ", with float16 run as float32 in both, as it rounds in other places"
        if self.checkpoints and self.tipped_error is not None:
            return ", but for rounding ties, which vanish when its float layers give the original's last digits"
        if self.checkpoints:
            more = f" and {len(self.checkpoints) - 1} more tensors" * (len(self.checkpoints) > 1)
            return f', in pieces, as it magnifies rounding: at "{self.checkpoints[0]}"{more}'
        return "" if self.tipped_error is None else ", but for rounding ties that the original tips too"


def verify(original: Original, result: Assembly, replay: Replay | None) -> Verification:
    """Raise a VerificationError if the answers differ.

    Without `replay` the caller has a more faithful result to try, so no rule is blamed, and neither depth nor a tipped
    tie is allowed for.
    """
    if original.why_too_large:
        return Verification(False, original.why_too_large)
    try:
        trials = original.trials
    except RunError as error:
        return Verification(False, str(error))
    found = _Comparison.of(result, trials)
    if found.has_fault:
        found = _in_pieces(original, result, pieces.find_checkpoints) or found
    if found.has_fault and replay and has_halves(original.source.model):
        found = _unrounded(original, result) or found
    if found.has_fault and replay and has_quantizers(original.source.model):
        untipped = _in_pieces(original, result, pieces.find_respelled) or _Comparison.of(result, _with_slack(original))
        found = attrs.evolve(untipped, tipped_error=found.largest_error)
    if found.has_fault and replay:
        found = _in_pieces(original, result, pieces.find_residuals) or found

    given, fitting = len(original.feeds), []
    for index, (trial, outcome) in enumerate(zip(found.trials, found.outcomes)):
        if isinstance(outcome, SizeOutOfRange):
            if index < given:
                raise UsageError(f"--inputs: {outcome}")
        elif outcome.agrees:
            fitting.append(trial)
        else:
            culprit = blame(original, result, trial, replay) if replay else ""
            raise VerificationError(f"the answers changed: {outcome.detail}\n  for inputs {trial}\n  {culprit}")
    if not fitting:
        return Verification(False, f"generated inputs do not fit: {found.outcomes[-1]}")
    if not found.checkpoints and may_overflow(original.program):
        _check_in_32_bits(result, fitting[:given] or fitting, is_given=given > 0)
    detail = f"matches {original} in {original.runtime} on {_describe(fitting, given)}{found.allowance}"
    return Verification(True, detail, found.largest_error)


def _describe(trials: Sequence[Trial], given: int) -> str:
    counts = {"given": given, "generated": len(trials) - given}
    kinds = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    shapes = len({tuple(array.shape for array in trial.feed.values()) for trial in trials})
    return f"{kinds} inputs, at {shapes} shape{'s' * (shapes > 1)}"


def _in_pieces(
    original: Original, result: Assembly, find: Callable[[ir.Model, Assembly], list[str]]
) -> _Comparison | None:
    """The comparison at the checkpoints and at the outputs, if all agree."""
    model, stacking = original.source.model, original.program.stacking
    if not (checkpoints := [name for name in find(model, result) if not stacking or name in stacking.outputs]):
        return None
    try:
        session = load_reference(pieces.showing(model, checkpoints))
        seen = [original.answer(session, trial.feed) for trial in original.trials]
    except RunError:
        return None
    del session  # before the result is loaded
    guided = [
        Trial(trial.feed | {pieces.given(name): own[name] for name in checkpoints}, own)
        for trial, own in zip(original.trials, seen)
    ]
    found = _Comparison.of(pieces.resumed(result, checkpoints), guided)
    return None if found.has_fault else _Comparison(original.trials, found.outcomes, checkpoints)


def _unrounded(original: Original, result: Assembly) -> _Comparison | None:
    """The comparison with no float16 inside either model, if all agree."""
    try:
        session = load_reference(in_single_precision(original.source.model))
        trials = [attrs.evolve(each, expected=original.answer(session, each.feed)) for each in original.trials]
    except RunError:
        return None
    del session  # before the result is loaded
    found = _Comparison.of(attrs.evolve(result, models=list(map(in_single_precision, result.models))), trials)
    return None if found.has_fault else _Comparison(original.trials, found.outcomes, is_unrounded=True)


def _with_slack(original: Original) -> list[Trial]:
    trials = original.trials
    try:
        sessions = (load_reference(ir.from_proto(model)) for model in nudged(to_proto(original.source.model)))
        runs = [[original.answer(session, trial.feed) for trial in trials] for session in sessions]
    except RunError:
        return trials
    return [attrs.evolve(trial, slack=slack(trial.expected, others)) for trial, *others in zip(trials, *runs)]


def _check_in_32_bits(result: Assembly, trials: Sequence[Trial], is_given: bool) -> None:
    """Inputs that do not fit 32 bits themselves are left out, as the runtime refuses those."""
    narrow = attrs.evolve(result, models=[ir.from_proto(in_32_bits(to_proto(model))) for model in result.models])
    fitting = [trial for trial in trials if all(map(fits_32_bits, trial.feed.values()))]
    for trial, outcome in zip(fitting, differences(narrow, fitting)):
        if is_fault(outcome):
            way_out = "" if is_given else "; if real inputs are smaller than generated ones, give some with --inputs"
            raise VerificationError(
                f"int64 arithmetic overflows the 32 bits that TensorRT 8 has, for inputs {trial}\n"
                f"  help: choose a target whose TensorRT is 10 or later{way_out}"
            )
