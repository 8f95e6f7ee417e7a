"""The model as the user gave it, and its outputs for the inputs that verification tries."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.check_inputs import Noise, check_specs, cost, generated_samples
from trtc.accuracy.samples import PERIOD, Answers, Sample
from trtc.accuracy.selections import row_axes
from trtc.analysis.dims import interval
from trtc.analysis.facts import Fact
from trtc.analysis.work import Work
from trtc.batch.stacked_reference import Stacking
from trtc.errors import RunError, UsageError
from trtc.files.npz import describe_feed
from trtc.ir.dtypes import BF16, F16, F32
from trtc.ir.flow import look_through
from trtc.onnx_io.forked import Runnable
from trtc.onnx_io.load import Source
from trtc.profiles.choose import corners
from trtc.reference.inputs import (
    MAX_ELEMENTS,
    InputSpec,
    Roles,
    guesses,
    input_roles,
    input_specs,
    is_finite,
    specs_at,
    why_too_large,
)
from trtc.reference.running import Run, Trial, load_reference, try_guesses
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Stage
from trtc.support.arrays import Feed
from trtc.support.compare import TOLERANCE, is_telling
from trtc.verify.invalid import inconsistency, lacks_node_name, lacks_operator, located, with_named_nodes

# The most that a run beyond the optimum may cost. It is counted and not timed, so every host tries the same shapes.
_CHEAP_MULTIPLY_ADDS, _CHEAP_ELEMENTS = 12 * 10**9, 1 << 27


@attrs.define
class Runs:
    """What running the original gave."""

    runtime: str
    is_dynamic: bool  # whether the profile has more than one shape
    shape_tensors: Collection[str]  # the inputs whose elements are part of the shape
    trials: list[Trial] = attrs.field(factory=list)  # the user's inputs, and generated ones at small shapes
    large_trials: list[Trial] = attrs.field(factory=list)  # at each optimum, and at or near each maximum
    samples: list[Sample] = attrs.field(factory=list)  # generated across the profile, for checking engines
    dropped: list[str] = attrs.field(factory=list)  # the shapes at which it did not run, each with the cause
    unaffordable: list[str] = attrs.field(factory=list)  # the maxima that were not tried


@attrs.frozen(slots=False)
class Original:
    source: Source
    feeds: Sequence[Feed]  # the user's own inputs, which are the first trials
    program: Program  # what it is being compiled to, whose profile the generated inputs keep to
    roles: Mapping[ir.Value, Roles]
    why_too_large: str | None
    coarseness: Mapping[str, float]  # the tolerance of each tensor that only widens a narrower float
    empty_outputs: frozenset[str]  # those that never have an element
    noise: Noise

    @classmethod
    def of(cls, source: Source, feeds: Sequence[Feed], program: Program) -> Original:
        """To be called before `program` is rewritten."""
        coarseness = dict(_coarseness(program))
        empty = frozenset(value.name or "" for value in program.graph.outputs if _is_empty(program.fact(value)))
        roles, noise = input_roles(program), Noise.of([program])
        return cls(source, feeds, program, roles, why_too_large(program), coarseness, empty, noise)

    def answers(self, stages: Sequence[Stage]) -> Answers:
        """The samples, as a folder keeps them."""
        rows = row_axes([self.program], stages)
        return Answers("the original", [each.thin(rows) for each in self.runs.samples], rows)

    def __str__(self) -> str:
        name = "the original, with its integer types repaired," if self.source.is_repaired else "the original"
        stacking = self.program.attached(Stacking)
        return f"stacked batch-{stacking.exported} runs of {name}" if stacking else name

    def outputs(self, run: Run, feed: Feed, inner: Mapping[str, str] | None = None) -> Feed:
        """`run` is of the original or a variant of it, and `feed` is for the compiled model.

        `inner` has the variant's further inputs, each with the tensor that it stands for.
        """
        whole, stacking = self.source.original_feed(feed), self.program.attached(Stacking)
        if stacking is None:
            return run(whole)
        further = {name: stacking.outputs[tensor] for name, tensor in (inner or {}).items()}
        return attrs.evolve(stacking, inputs={**stacking.inputs, **further}).run(run, whole)

    def says_nothing(self, name: str, output: object) -> bool:
        """Whether any result of the right shape would agree with this output."""
        return not is_telling(output) and name not in self.empty_outputs

    @functools.cached_property
    def runs(self) -> Runs:
        """With at least one trial, or a RunError. They are made on first use, by when the profile must be final."""
        session = self._load()
        run, small = _remembering(functools.partial(self.outputs, session.run)), input_specs(self.program, self.roles)
        is_dynamic = len({tuple((each.shape, each.elements) for each in specs) for specs in small}) > 1
        runs = Runs(session.runtime, is_dynamic, {each.name for each in small[0] if each.elements is not None})
        runs.trials += self._given_trials(session)
        attempts = (guesses(specs, seed) for seed, specs in enumerate(small if len(small) > 1 else [*small, *small]))
        failures: dict[str, Exception] = {}
        runs.trials += map(self._best, try_guesses(attempts, run, self._is_informative, failures))
        if not runs.trials:
            raise self._rejection(next(iter(failures.values())), small[0])

        # The samples for engines are at these shapes and on these values, so the original runs once for both.
        shapes = check_specs(self.program, self.roles)
        distinct = list(dict.fromkeys(tuple(each) for each in shapes if each is not None))
        large = [(seed, specs) for seed, specs in enumerate(distinct) if list(specs) not in small]
        usual = [specs_at(self.program, self.roles, corners(each)[1]) for each in self.program.inputs.profiles()]
        large = [(seed, specs) for seed, specs in large if list(specs) in usual or self._is_cheap(specs)]
        attempts = (map(self.noise.silenced, guesses(specs, seed, PERIOD)) for seed, specs in large)
        runs.large_trials += map(self._best, try_guesses(attempts, run, is_finite, failures))
        runs.samples += generated_samples(shapes, self.noise, run)
        ran = {str(each) for each in (*runs.trials, *runs.large_trials)}
        runs.dropped += [f"inputs {at}: on the original, {why}" for at, why in failures.items() if at not in ran]
        self._note_missed_corners(runs, [*small, *(specs for _, specs in large)])
        return runs

    def why_unrunnable(self) -> str | None:
        """A cheaper question than `runs`, for a model that has not compiled. It too refuses an invalid one."""
        try:
            session, small = self._load(), input_specs(self.program, self.roles)
            failures: dict[str, Exception] = {}
            attempts = (guesses(specs, seed) for seed, specs in enumerate(small))
            trials = try_guesses(attempts, functools.partial(self.outputs, session.run), bool, failures)
            runs = self._given_trials(session) or any(trials)
            return None if runs else str(self._rejection(next(iter(failures.values())), small[0]))
        except RunError as error:
            return str(error)

    def _load(self) -> Runnable:
        try:
            return load_reference(self.source.model, self.source.file)
        except RunError as error:
            invalid = None if lacks_operator(error) else inconsistency(self.source)
            raise invalid or RunError(f"the original cannot be run: {self._cause(error)}") from None

    def _given_trials(self, session: Runnable) -> list[Trial]:
        trials = []
        for feed in self.feeds:
            try:
                trials.append(Trial(feed, self.outputs(session.run, feed), self.coarseness))
            except RunError as error:
                raise UsageError(f"the original model fails on the inputs given: {self._cause(error, feed)}") from None
        return trials

    def _rejection(self, error: Exception, specs: Sequence[InputSpec]) -> RunError:
        cause = self._cause(error, next(guesses(specs, 0)))
        return RunError(
            f"the original rejects generated inputs ({cause}); if it is sound, give real ones with --inputs"
        )

    def _cause(self, error: Exception, feed: Feed | None = None) -> str:
        """A node with no name fails again in a copy that gives it one."""
        if lacks_node_name(error):
            try:
                session = load_reference(with_named_nodes(self.source.model))
                if feed is not None:
                    self.outputs(session.run, feed)
            except RunError as again:
                error = again
        return located(error)

    def _best(self, tried: Sequence[Trial]) -> Trial:
        """The one with the fewest NaN."""
        return attrs.evolve(min(tried, key=self._weakness), tolerances=self.coarseness)

    def _is_cheap(self, specs: Sequence[InputSpec]) -> bool:
        elements = {each.name: each.elements for each in specs if each.elements}
        work = work_on(self.program, {each.name: each.shape for each in specs}, elements)
        multiply_adds, computed, _ = cost(self.program, work.sizes)
        return multiply_adds <= _CHEAP_MULTIPLY_ADDS and computed <= _CHEAP_ELEMENTS

    def _is_informative(self, outputs: Feed) -> bool:
        return is_finite(outputs) and not any(self.says_nothing(*each) for each in outputs.items())

    def _weakness(self, trial: Trial) -> tuple[bool, int]:
        return not is_finite(trial.expected), sum(self.says_nothing(*each) for each in trial.expected.items())

    def _note_missed_corners(self, runs: Runs, tried: Sequence[Sequence[InputSpec]]) -> None:
        for profile in self.program.inputs.profiles():
            _, usual, largest = (specs_at(self.program, self.roles, sizes) for sizes in corners(profile))
            if not any(list(each) == usual for each in tried):
                cause = f"a tensor there may have more than {MAX_ELEMENTS:,} elements"
                runs.dropped.append(f"the optimum, {_describe(usual)}: {cause}")
            if not any(list(each) == largest for each in tried):
                runs.unaffordable.append(f"the maximum, {_describe(largest)}: it is too much work for the host")


def work_on(program: Program, shapes: Mapping[str, Sequence[int]], elements: Mapping[str, Sequence[int]]) -> Work:
    """A computed size counts at its optimum."""
    work = Work.at(program.analysis, program.graph.inputs, shapes, elements)
    return attrs.evolve(work, sizes={**corners(program.inputs.choose())[1], **work.sizes})


def _is_empty(fact: Fact) -> bool:
    return fact.size is not None and interval(fact.size)[1] == 0


def _describe(specs: Sequence[InputSpec]) -> str:
    return describe_feed({each.name: np.broadcast_to(0, each.shape) for each in specs})


def _remembering(run: Run) -> Run:
    """`run`, which runs only once for equal inputs."""
    known: dict[object, tuple[Feed, Feed | RunError]] = {}

    def remembered(feed: Feed) -> Feed:
        key = tuple((array.shape, zlib.crc32(array.ravel()[:PERIOD].tobytes())) for array in feed.values())
        if key not in known or not all(np.array_equal(known[key][0][name], feed[name]) for name in feed):
            try:
                known[key] = feed, run(feed)
            except RunError as error:
                known[key] = feed, error
        if isinstance(outcome := known[key][1], RunError):
            raise outcome
        return outcome

    return remembered


def _coarseness(program: Program) -> Iterator[tuple[str, float]]:
    """A float16 model with float32 inputs and outputs is no more precise than one without."""
    for node in program.graph:
        if node.op_type in ("Identity", "Cast") and program.fact(wide := node.outputs[0]).dtype == F32:
            dtype = program.fact(look_through(wide, "Identity", "Cast")).dtype
            if dtype in (F16, BF16):
                yield wide.name or "", TOLERANCE[dtype.numpy().name]
