"""Looking for gross faults in an engine, which verifying its ONNX cannot see."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from trtc.errors import TrtcError, UsageError, one_line
from trtc.feeds import Feed
from trtc.guarded import TookTooLong, guarded
from trtc.ir.dtypes import Array
from trtc.ir.nodes import captures, is_random
from trtc.manifest import Stage
from trtc.reference import Reference, RunError
from trtc.rewrite.program import Program
from trtc.runtime.checks import choose_profile
from trtc.runtime.stages import run_stages
from trtc.verify.compare import compare, peak
from trtc.verify.generate import guesses, input_roles, input_specs, why_too_large

_GROSS = 0.02  # of an output's peak. A fault reads the wrong elements, which no rounding resembles
_NUDGE = 1e-5  # more than TensorRT's rounding
_MAX_UNSTEADY = 0.2  # of an output's elements
_WITNESSES = 2  # inputs of one shape, so that a near tie that tips the other way is not taken for a fault
_REFERENCE_SECONDS = 60

Run = Callable[[Feed], Mapping[str, Any]]


class NotChecked(TrtcError):
    """Nothing can be said about the engine."""


@attrs.frozen
class Sample:
    feed: Feed
    expected: Feed
    unsteady: Mapping[str, int]  # how many elements of each output change when the feed moves by a rounding error


def samples_of(stage: Stage, model: Path, program: Program) -> list[list[Sample]]:
    """For each of a few shapes, generated inputs with onnxruntime's answers."""
    if reason := why_too_large(program):
        raise NotChecked(reason)
    if not (names := _repeatable_outputs(program)):
        raise NotChecked("its outputs are random, or come from a plugin")
    try:
        reference = guarded(lambda: Reference(model), _REFERENCE_SECONDS)
        found = [
            list(itertools.islice(_answered(stage, reference.run, names, guesses(specs, seed)), _WITNESSES))
            for seed, specs in enumerate(input_specs(program, input_roles(program)))
        ]
    except RunError as error:
        raise NotChecked(str(error)) from None
    if not (complete := [each for each in found if len(each) == _WITNESSES]):
        raise NotChecked("no generated input gives it a steady answer")
    return complete


def first_fault(stage: Stage, run: Run, samples: Sequence[Sequence[Sample]]) -> str | None:
    """How the engine differs, at the first shape for which it is wrong on every input."""
    for of_one_shape in samples:
        if all(found := [_fault(stage, run, each) for each in of_one_shape]):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in of_one_shape[0].feed.items())
            return f"{found[0]}, for inputs {shapes}"
    return None


def _fault(stage: Stage, run: Run, sample: Sample) -> str | None:
    try:
        actual = _results(stage, run, sample.feed)
    except TrtcError as error:
        return one_line(error)
    for name, wanted in sample.expected.items():
        if _astray(wanted, actual[name]) > 2 * sample.unsteady[name]:
            return compare({name: wanted}, actual).detail
    return None


def _astray(wanted: Array, got: Array) -> int:
    """How many elements differ grossly."""
    if wanted.shape != got.shape:
        return max(wanted.size, 1)
    same = np.isclose(got, wanted, _GROSS, _GROSS * peak(wanted)) if wanted.dtype.kind == "f" else got == wanted
    return int(np.count_nonzero(~same))


def _results(stage: Stage, run: Run, feed: Feed) -> Feed:
    """Trimmed, since what lies past a count means nothing, and in the ONNX's own types."""
    found = run_stages([attrs.evolve(stage, sizes=None)], lambda _, inputs: run(inputs), feed)
    return {each.name: np.asarray(found[each.name], each.dtype) for each in stage.outputs}


def _repeatable_outputs(program: Program) -> list[str]:
    noisy: set[object] = set()
    for node in program.graph:
        if is_random(node) or not noisy.isdisjoint([*node.inputs, *captures(node)]):
            noisy.update(node.outputs)
    return [value.name or "" for value in program.graph.outputs if value not in noisy]


def _answered(stage: Stage, run: Run, names: Sequence[str], feeds: Iterator[Feed]) -> Iterator[Sample]:
    """The feeds whose answers are numbers, and mostly stay put when the inputs move by a rounding error."""
    random = np.random.default_rng(0)
    for feed in feeds:
        nudged = {
            name: np.asarray(x * random.uniform(1 - _NUDGE, 1 + _NUDGE, x.shape), x.dtype) if x.dtype.kind == "f" else x
            for name, x in feed.items()
        }
        try:
            choose_profile(stage.inputs, feed)
            first, second = (_results(stage, run, each) for each in (feed, nudged))
        except TookTooLong:
            raise
        except (RunError, UsageError):
            continue
        expected = {name: first[name] for name in names}
        unsteady = {name: _astray(wanted, second[name]) for name, wanted in expected.items()}
        if all(not np.isnan(each).any() and unsteady[n] <= _MAX_UNSTEADY * each.size for n, each in expected.items()):
            yield Sample(feed, expected, unsteady)
