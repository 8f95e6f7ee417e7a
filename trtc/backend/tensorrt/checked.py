"""Building an engine that is seen to be right.

TensorRT 8.5 has two ways to fuse layers of free shapes. Each answers wrongly on some networks, and the faster one, a
preview, cannot build some. So each engine is compared with onnxruntime, and the other way is taken if need be.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from trtc.backend.tensorrt.api import Api, load_api, release_for
from trtc.backend.tensorrt.engine import Built, CannotBuild, build_engine
from trtc.backend.tensorrt.prepare import lift_stage
from trtc.errors import TrtcError, UsageError, one_line
from trtc.feeds import Feed
from trtc.guarded import TookTooLong, guarded
from trtc.ir.dtypes import F16, I8
from trtc.ir.load import load
from trtc.ir.nodes import captures, entering_dtypes, is_random
from trtc.manifest import Manifest, Stage
from trtc.plugins import Libraries
from trtc.progress import Progress, silent
from trtc.reference import Reference, RunError
from trtc.rewrite.program import Program
from trtc.runtime.checks import choose_profile
from trtc.runtime.cuda import Stream
from trtc.runtime.engine import EngineRunner
from trtc.runtime.stages import run_stages
from trtc.targets import find_target
from trtc.verify.compare import compare
from trtc.verify.generate import guesses, input_roles, input_specs, why_too_large

_GROSS = 0.02  # of an output's peak. A fault reads the wrong elements, which no rounding resembles
_NUDGE = 1e-5  # more than TensorRT's rounding
_WITNESSES = 2  # inputs of one shape, so that a near tie that tips the other way is not taken for a fault
_REFERENCE_SECONDS = 60

_Run = Callable[[Feed], Mapping[str, Any]]
_Samples = Sequence[Sequence[tuple[Feed, Feed]]]  # for each shape, inputs with their answers


class NotChecked(TrtcError):
    """Nothing can be said about the engine."""


def build_checked(
    model: Path,
    stage: Stage,
    manifest: Manifest,
    timing_cache: bytes,
    *,
    parser: bool,
    quick: bool,
    preview: bool,
    check: bool,
    plugin_libraries: Libraries,
    progress: Progress = silent,
) -> tuple[Built, str | None]:
    """The engine, and what checking it found."""
    api = load_api(release_for(manifest.target))
    settings = model, stage.inputs, manifest.target, manifest.precision, parser
    samples = functools.cache(lambda: _samples(model, stage, manifest))
    faults: list[str] = []
    for previews in (True, False) if preview and api.release.pads_to_profile else (False,):
        try:
            built = build_engine(*settings, timing_cache, progress, plugin_libraries, quick, previews)
        except CannotBuild as error:
            faults.append(str(error))
            timing_cache = error.timing_cache
            continue
        if not (check and api.release.pads_to_profile):
            return built, None
        progress("checking", None)
        how = ", built without the preview of dynamic shapes" if faults else ""
        try:
            if (fault := first_fault(stage, _runner(api, stage, built), samples())) is None:
                return built, f"agrees with onnxruntime at {len(samples())} shape(s){how}"
        except NotChecked as reason:
            return built, f"not checked: {reason}{how}"
        faults.append(
            f"{api.release} builds {model.name}, and the engine is wrong: {fault}\n"
            "  help: narrower ranges or fixed shapes may avoid the fault; `trtc build --no-check` keeps the engine"
        )
        timing_cache = built.timing_cache
    raise TrtcError(faults[-1])


def first_fault(stage: Stage, run: _Run, samples: _Samples) -> str | None:
    """How the engine differs, at the first shape for which it is wrong on every input."""

    def fault(feed: Feed, expected: Feed) -> str | None:
        try:
            found = compare(expected, _results(stage, run, feed), _GROSS)
        except TrtcError as error:
            return one_line(error)
        return None if found.agrees else found.detail

    for cases in samples:
        if all(found := [fault(*each) for each in cases]):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in cases[0][0].items())
            return f"{found[0]}, for inputs {shapes}"
    return None


def _runner(api: Api, stage: Stage, built: Built) -> _Run:
    try:
        names = {each.name for each in stage.outputs}
        runner = EngineRunner(api, stage.name, built.engine, Stream(), names, cuda_graphs=False)
    except TrtcError as error:
        raise NotChecked(one_line(error)) from None
    return lambda feed: runner.run(feed, choose_profile(stage.inputs, feed))


def _results(stage: Stage, run: _Run, feed: Feed) -> Feed:
    """Trimmed, since what lies past a count means nothing, and in the ONNX's own types."""
    found = run_stages([attrs.evolve(stage, sizes=None)], lambda _, inputs: run(inputs), feed)
    return {each.name: np.asarray(found[each.name], each.dtype) for each in stage.outputs}


def _samples(model: Path, stage: Stage, manifest: Manifest) -> _Samples:
    source = load(model)
    if manifest.precision != "fp32" or entering_dtypes(source.model) & {F16, I8}:
        raise NotChecked("it rounds more coarsely than float32")
    program = lift_stage(source, stage.inputs, find_target(manifest.target))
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
    if not (complete := [cases for cases in found if len(cases) == _WITNESSES]):
        raise NotChecked("no generated input gives it a steady answer")
    return complete


def _repeatable_outputs(program: Program) -> list[str]:
    noisy: set[object] = set()
    for node in program.graph:
        if is_random(node) or not noisy.isdisjoint([*node.inputs, *captures(node)]):
            noisy.update(node.outputs)
    return [value.name or "" for value in program.graph.outputs if value not in noisy]


def _answered(stage: Stage, run: _Run, names: Sequence[str], feeds: Iterator[Feed]) -> Iterator[tuple[Feed, Feed]]:
    """The feeds whose answers are numbers, and stay put when the inputs move by a rounding error."""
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
        if (
            not any(np.isnan(each).any() for each in expected.values())
            and compare(expected, second, _GROSS / 10).agrees
        ):
            yield feed, expected
