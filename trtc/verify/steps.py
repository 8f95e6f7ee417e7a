"""Several calls of a model with state, each on the state that the one before gave."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.errors import RunError
from trtc.onnx_io.load import Source
from trtc.profiles.choose import corners
from trtc.reference.cut import cut, given, showing
from trtc.reference.inputs import InputSpec, guesses, input_roles, is_finite, specs_at
from trtc.reference.running import Run, Trial, load_reference, try_guesses
from trtc.rewrite.program import Program
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import Manifest, State
from trtc.runtime.model import Model, OnnxRunner
from trtc.stages.assemble import Assembly
from trtc.state.lengths import Lengths
from trtc.support.arrays import Array, Feed
from trtc.support.compare import Difference, compare, worst

if TYPE_CHECKING:
    from trtc.runtime.host import Reference

_TOKENS = (3, 1, 1, 2, 1)  # of each step, as far as the profile allows


def original_steps(original: Source, program: Program, state: State, lengths: Lengths | None) -> list[Trial]:
    """From empty caches and a state of zeros, on generated inputs within the first profile of `program`."""
    reference = load_reference(original.model, None if original.is_repaired else original.path)
    profile, roles = program.inputs.profiles()[0], input_roles(program)
    limits = {symbol: (each.min, each.max) for symbol, each in profile.items()}
    tokens = (1, 1)
    if lengths:
        shapes = {each.name: program.fact(each).shape or () for each in program.graph.inputs}
        tokens = dims.interval(next((shapes[x][at] for x, at in lengths.axes_of(lengths.new)), lengths.new), limits)
    fitting = [x for x in program.inputs.sample_sizes() if all(lo <= x[at] <= hi for at, (lo, hi) in limits.items())]
    for sizes in (*fitting, *corners(profile)[:2]):
        specs = [each for each in specs_at(program, roles, sizes) if each.name != state.length]
        try:
            return list(_steps(lambda feed: reference.run({**feed, **original.fixed}), specs, state, lengths, tokens))
        except RunError as error:
            failure = error
    raise failure


def compare_session(steps: Sequence[Trial], manifest: Manifest, assembly: Assembly) -> Difference:
    """Its outputs and its state, after each step."""
    references = (cast("Reference", load_reference(each)) for each in assembly.models)
    session = Model(manifest, list(map(OnnxRunner, manifest.stages, references)), "onnxruntime").session()
    kept, found = {each.input: each.output for each in manifest.state.pairs} if manifest.state else {}, []
    session.reset({name: steps[0].feed[name] for name in kept})
    for index, step in enumerate(steps):
        outputs = session.run({name: x for name, x in step.feed.items() if name not in kept})
        found.append(_in_step(index, compare(step.expected, outputs | {kept[x]: y for x, y in session.state.items()})))
    return worst(found)


def compare_pieces(
    steps: Sequence[Trial], manifest: Manifest, original: Source, padded: ir.Model, shared: Collection[str]
) -> Difference:
    """For a model that magnifies rounding: the padded one carries on from the original's shared tensors."""
    computed = [
        {x.name for node in each.graph for x in node.outputs if not x.is_graph_output()}
        for each in (original.model, padded)
    ]
    names = {name for name in shared if all(name in each for each in computed)}
    shown = load_reference(showing(original.model, names))
    seen = [shown.run({**step.feed, **original.fixed}) for step in steps]
    del shown
    names = {name for name in names if seen[0][name].dtype.kind == "f"}
    resumed, found = load_reference(cut(padded, names, like=seen[0])), []
    pairs = manifest.state.pairs if manifest.state else []
    for index, (step, values) in enumerate(zip(steps, seen)):
        feed = padded_feed(manifest.state, manifest.inputs, step.feed) | {given(name): values[name] for name in names}
        outputs = resumed.run({**feed, **original.fixed})
        for pair in (each for each in pairs if each.axis is not None):
            outputs[pair.output] = np.concatenate([step.feed[pair.input], outputs[pair.output]], pair.axis)
        found.append(
            _in_step(index, compare({name: values[name] for name in (*sorted(names), *step.expected)}, outputs))
        )
    return worst(found)


def _in_step(index: int, difference: Difference) -> Difference:
    return attrs.evolve(difference, detail=f"in step {index + 1} of a session: {difference.detail}")


def _steps(
    run: Run, specs: Sequence[InputSpec], state: State, lengths: Lengths | None, tokens: dims.Interval
) -> Iterator[Trial]:
    kept, past = {each.input: each for each in state.pairs}, lengths.past.lo if lengths else 0
    values: Feed = {}
    for seed, wanted in enumerate(_TOKENS):
        if lengths:
            new = min(max(wanted, tokens[0]), tokens[1])
            if seed and past + new > (lengths.capacity or 0):
                return
            specs = [_sized(each, lengths, past, new) for each in specs]
        values = values or {x.name: np.zeros(x.shape, x.dtype.numpy()) for x in specs if x.name in kept}
        known = values | {each.name: _mask(each) for each in specs if lengths and each.name in lengths.masks}
        feeds = (each | known for each in guesses([each for each in specs if each.name not in known], seed))
        failures: dict[str, Exception] = {}
        if not (tried := next(try_guesses([feeds], run, is_finite, failures), None)):
            cause = next(iter(failures.values()))
            raise RunError(f"the original rejects generated inputs in step {seed + 1} ({cause})")
        yield tried[0]
        values = {name: tried[0].expected[each.output] for name, each in kept.items()}
        past = next((values[name].shape[each.axis] for name, each in kept.items() if each.axis is not None), 0)


def _sized(spec: InputSpec, lengths: Lengths, past: int, new: int) -> InputSpec:
    sizes = {lengths.past.dim: past, lengths.new: new, lengths.past.dim + lengths.new: past + new}
    shape = lengths.shape(next(each for each in lengths.program.graph.inputs if each.name == spec.name)) or ()
    return attrs.evolve(spec, shape=tuple(sizes.get(x, n) if dims.symbols(x) else n for x, n in zip(shape, spec.shape)))


def _mask(spec: InputSpec) -> Array:
    """It leaves the second token out, so that a mask in the wrong place would show."""
    mask = np.ones(spec.shape, spec.dtype.numpy())
    mask[..., 1:2] = 0
    return mask
