"""The model as the user gave it, and its answers to the inputs that verification tries."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.accuracy.feeds import Noise, check_specs, generated_samples
from trtc.accuracy.samples import Answers, Sample
from trtc.accuracy.selections import row_axes
from trtc.errors import UsageError
from trtc.feeds import Feed
from trtc.guarded import Runnable, TookTooLong
from trtc.ir.dtypes import BF16, F16, F32
from trtc.ir.load import Source
from trtc.ir.nodes import operands, producer
from trtc.manifest import Stage
from trtc.reference import RunError
from trtc.rewrite.program import Program
from trtc.verify.compare import TOLERANCE, peak
from trtc.verify.generate import Roles, guesses, input_roles, input_specs, is_finite, why_too_large
from trtc.verify.running import Trial, load_reference


@attrs.frozen(slots=False)
class Original:
    source: Source
    feeds: Sequence[Feed]  # the user's own inputs, which are the first trials
    program: Program  # what it is being compiled to, whose profile the generated inputs keep to
    roles: Mapping[ir.Value, Roles]
    why_too_large: str | None
    coarse_outputs: Mapping[str, str]  # those that only widen a narrower float, with the name of its type
    noise: Noise

    @classmethod
    def of(cls, source: Source, feeds: Sequence[Feed], program: Program) -> Original:
        """To be called before `program` is rewritten."""
        coarse = dict(_coarse_outputs(program))
        return cls(source, feeds, program, input_roles(program), why_too_large(program), coarse, Noise.of([program]))

    @property
    def trials(self) -> list[Trial]:
        """At least one, or a RunError. They are made on first use, by when the profile must be final."""
        return self._runs[0]

    @property
    def runtime(self) -> str:
        return self._runs[1]

    @property
    def samples(self) -> list[Sample]:
        """Generated inputs across the profile, for checking engines. A RunError, if there are no trials."""
        return self._runs[2]

    def answers(self, stages: Sequence[Stage]) -> Answers:
        """The samples, as a folder keeps them."""
        rows = row_axes([self.program], stages)
        return Answers("the original", [each.thin(rows) for each in self.samples], rows)

    def __str__(self) -> str:
        name = "the original, with its integer types repaired," if self.source.is_repaired else "the original"
        return f"stacked batch-{stacking.exported} runs of {name}" if (stacking := self.program.stacking) else name

    def answer(self, session: Runnable, feed: Feed) -> Feed:
        """`session` holds the original or a variant of it, and `feed` is for the compiled model."""
        whole, stacking = {**feed, **self.source.fixed}, self.program.stacking
        return stacking.run(session.run, whole) if stacking else session.run(whole)

    @functools.cached_property
    def _runs(self) -> tuple[list[Trial], str, list[Sample]]:
        try:
            session = load_reference(self.source.model, None if self.source.is_repaired else self.source.path)
        except RunError as error:
            raise RunError(f"the original cannot be run: {error}") from None
        try:
            trials = [Trial(feed, self.answer(session, feed)) for feed in self.feeds]
        except RunError as error:
            raise UsageError(f"the original model fails on the inputs given: {error}") from None
        failures: list[str] = []
        trials += self._generated_trials(session, failures)
        if not trials:
            raise RunError(f"the original rejects generated inputs ({failures[0]}); give real ones with --inputs")
        trials = [attrs.evolve(each, slack=self._coarseness(each.expected)) for each in trials]
        shapes = check_specs(self.program, self.roles)
        samples = generated_samples(shapes, self.noise, functools.partial(self.answer, session))
        return trials, session.runtime, list(samples)

    def _coarseness(self, expected: Feed) -> dict[str, float]:
        return {name: TOLERANCE[dtype] * peak(expected[name]) for name, dtype in self.coarse_outputs.items()}

    def _generated_trials(self, session: Runnable, failures: list[str]) -> Iterator[Trial]:
        """For each shape, the first guess that gives finite answers; failing that, the first that runs."""
        specs = input_specs(self.program, self.roles)
        for seed, shape in enumerate(specs if len(specs) > 1 else [*specs, *specs]):
            chosen = None
            for feed in guesses(shape, seed):
                try:
                    trial = Trial(feed, self.answer(session, feed))
                except RunError as error:
                    failures.append(str(error))
                    if isinstance(error, TookTooLong):
                        return
                    continue
                if is_finite(trial.expected):
                    chosen = trial
                    break
                chosen = chosen or trial
            if chosen:
                yield chosen


def _coarse_outputs(program: Program) -> Iterator[tuple[str, str]]:
    """A float16 model with float32 inputs and outputs is no more precise than one without."""
    for output in program.graph.outputs:
        value = output
        while node := producer(value, "Identity", "Cast"):
            value = operands(node)[0]
        if program.fact(output).dtype == F32 and (dtype := program.fact(value).dtype) in (F16, BF16):
            yield output.name or "", dtype.numpy().name
