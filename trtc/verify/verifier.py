"""Holding the whole result against the original, and telling a fault from rounding."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import numpy as np

from trtc.errors import UsageError, one_line
from trtc.reference.running import Loaded, Trial
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Array
from trtc.support.compare import Difference
from trtc.verify.levels import Level
from trtc.verify.original import Original
from trtc.verify.piecewise import Pieces, Piecewise


@attrs.frozen
class Fault:
    trial: Trial
    detail: str


@attrs.define
class Comparison:
    """What the trials showed, up to the first fault."""

    original: Original
    agreed: list[Trial] = attrs.field(factory=list)
    magnified: list[tuple[Trial, Piecewise]] = attrs.field(factory=list)  # those that agree only in pieces
    largest_error: float = 0.0  # at the outputs, from end to end, with nothing forgiven
    dropped: list[str] = attrs.field(factory=list)
    fault: Fault | None = None

    @property
    def level(self) -> Level:
        if self.why_unverified:
            return Level.UNVERIFIED
        if self.dropped or any(self._silent_outputs()):
            return Level.PARTIAL
        if any(pieces.ties for _, pieces in self.magnified):
            return Level.WITH_ALLOWANCE
        return Level.PIECEWISE if self.magnified else Level.END_TO_END

    @property
    def gaps(self) -> list[str]:
        silent = [
            f'output "{name}" was {how} on every input, so nothing in it was compared'
            for name, how in self._silent_outputs()
        ]
        return [*silent, *(f"not run on {each}" for each in (*self.dropped, *self.original.runs.unaffordable))]

    @property
    def why_unverified(self) -> str | None:
        if not self.agreed:
            return f"generated inputs do not fit: {self.dropped[-1]}"
        if len(list(self._silent_outputs())) == len(self.agreed[0].expected):
            return "every output was NaN or empty on every input; give real inputs with --inputs"
        if self._shapes() == 1 and self.original.runs.is_dynamic:
            return f"it is dynamic, and ran at only one shape ({self.agreed[0]}); give inputs of others with --inputs"
        return None

    def __str__(self) -> str:
        given = len(self.original.feeds)
        counts = {"given": given, "generated": len(self.agreed) - given}
        kinds = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        shapes = "1 shape" if self._shapes() == 1 else f"{self._shapes()} shapes"
        text = f"matches {self.original} in {self.original.runs.runtime} on {kinds} inputs, at {shapes}"
        if self.magnified:
            tensors = max(pieces.tensors for _, pieces in self.magnified)
            error = max(pieces.difference.error for _, pieces in self.magnified)
            inner = "1 inner tensor" if tensors == 1 else f"{tensors} inner tensors"
            text += f", in pieces, as it magnifies rounding: cut at {inner}, each piece is within {error:.1g}"
        if ties := sum(pieces.ties for _, pieces in self.magnified):
            text += f", but for rounding ties in {ties:,} of the elements"
        return text

    def _shapes(self) -> int:
        def shape(name: str, array: Array) -> object:
            return array.tobytes() if name in self.original.runs.shape_tensors else array.shape

        return len({tuple(shape(name, trial.feed[name]) for name in sorted(trial.feed)) for trial in self.agreed})

    def _silent_outputs(self) -> Iterator[tuple[str, str]]:
        for name in self.agreed[0].expected if self.agreed else ():
            outputs = [trial.expected[name] for trial in self.agreed]
            if all(self.original.says_nothing(name, each) for each in outputs):
                yield name, "NaN" if any(np.size(each) for each in outputs) else "empty"


def compare_models(original: Original, result: Assembly) -> Comparison:
    """Raises a RunError if the original cannot be run."""
    runs = original.runs
    found, pieces = Comparison(original, dropped=list(runs.dropped)), Pieces(original, original.program, result)
    loaded = Loaded(result)
    for index, trial in enumerate([*runs.trials, *runs.large_trials]):
        outcome = loaded.outcome(trial)
        if not isinstance(outcome, Difference):
            if index < len(original.feeds):
                raise UsageError(f"--inputs: {outcome}")
            found.dropped.append(f"inputs {trial}: {one_line(outcome)}")
            continue
        if not outcome.agrees:
            piecewise = pieces.compare(trial) if outcome.may_be_rounding else None
            if piecewise is None or not piecewise.difference.agrees:
                found.fault = Fault(trial, _fault_detail(outcome, piecewise))
                return found
            found.magnified.append((trial, piecewise))
        found.agreed.append(trial)
        found.largest_error = max(found.largest_error, outcome.error)
    return found


def _fault_detail(outcome: Difference, piecewise: Piecewise | None) -> str:
    if piecewise and piecewise.difference.detail.startswith("tensor"):
        return f"{outcome.detail}\n  first, {piecewise.difference.detail}"
    return outcome.detail
