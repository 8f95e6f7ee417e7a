"""Comparing the original and the result at the tensors that both have, each carrying on from the original's value.

Some models magnify rounding: the sine of a long sum, a trained recurrent layer, a quantizer, or simply depth. No two
runtimes agree at the outputs of those. Piece by piece nothing is magnified, so each is held to the tolerance.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import Origin
from trtc.analysis.facts import Fact
from trtc.batch.stacked_reference import Stacking
from trtc.errors import RunError
from trtc.ir.dtypes import F16, FLOATS, LIMITS
from trtc.ir.nodes import entering_dtypes
from trtc.reference.cut import cut, given, resumed, showing
from trtc.reference.running import Run, Trial, load_assembly, load_reference
from trtc.rewrite.program import Program, widened_name
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed
from trtc.support.compare import Difference, compare_arrays, worst
from trtc.verify.original import Original, work_on
from trtc.verify.rounding_ties import has_quantizers, nudged, without_flips

MOST_ELEMENTS = 1 << 28  # in all the tensors that are cut at


@attrs.frozen
class _Peer:
    """The result's tensor that holds the values of one of the original's."""

    name: str
    dtype: ir.DataType
    value: ir.Value  # in the program

    def stands_for(self, name: str, seen: object) -> bool:
        return isinstance(seen, np.ndarray) and (self.name != name or seen.dtype == self.dtype.numpy())


@attrs.frozen
class Piecewise:
    difference: Difference
    tensors: int = 0  # how many were compared, besides the outputs
    ties: int = 0  # the elements that were forgiven for lying on a rounding tie


@attrs.frozen(slots=False)
class Pieces:
    """`result` is `program`, assembled."""

    original: Original
    program: Program
    result: Assembly
    _loaded: dict[object, Run] = attrs.field(factory=dict, init=False)

    def compare(self, trial: Trial) -> Piecewise:
        try:
            return self._compare(trial)
        except (RunError, SizeOutOfRange) as error:
            return Piecewise(Difference(False, 1, f"the two cannot be compared in pieces: {error}"))

    def _compare(self, trial: Trial) -> Piecewise:
        names = self._affordable(trial.feed)
        if (key := ("showing", *names)) not in self._loaded:
            self._loaded[key] = load_reference(showing(self.original.source.model, set(names))).run
        seen = self.original.outputs(self._loaded[key], trial.feed)
        cuts = [name for name in names if self._shared[name].stands_for(name, seen[name])]
        values = {name: seen[name] for name in cuts}
        if self._has_halves:  # onnxruntime hands on more digits than the tensors that it shows have
            seen = self._run_original(trial.feed, values)
        expected, actual = {name: seen[name] for name in (*cuts, *trial.expected)}, self._run_result(trial.feed, values)
        found = worst(self._differences(trial, expected, actual))
        if found.agrees or not has_quantizers(self.original.source.model):
            return Piecewise(found, len(cuts))
        nudged_runs = [self._run_original(trial.feed, values, sign) for sign in (1, -1)]
        settled, ties = without_flips(expected, actual, nudged_runs)
        return Piecewise(worst(self._differences(trial, expected, settled)), len(cuts), ties)

    def _affordable(self, feed: Feed) -> list[str]:
        """All are held at once, so of a large trial's tensors the largest are left inside longer pieces."""
        work = work_on(self.program, {name: array.shape for name, array in feed.items()}, {})
        sizes = {name: work.elements(peer.value) for name, peer in self._shared.items()}
        rising = sorted(sizes, key=sizes.__getitem__)
        kept = set(rising[: bisect.bisect(list(itertools.accumulate(map(sizes.__getitem__, rising))), MOST_ELEMENTS)])
        return [name for name in self._shared if name in kept]

    def _run_original(self, feed: Feed, values: Feed, nudge: int = 0) -> Feed:
        """With `values` to carry on from."""
        if (key := ("original", nudge, *values)) not in self._loaded:
            variant = functools.partial(nudged, sign=nudge) if nudge else None
            model = cut(self.original.source.model, values, like=values)
            self._loaded[key] = load_reference(model, variant=variant).run
        inner = {given(name): name for name in values}
        return self.original.outputs(self._loaded[key], feed | {given(name): values[name] for name in values}, inner)

    def _run_result(self, feed: Feed, values: Feed) -> Feed:
        """With the original's `values` to carry on from. Its own are given in the original's names and types."""
        peers = {name: self._shared[name] for name in values}
        own = {peer.name: values[name].astype(peer.dtype.numpy(), copy=False) for name, peer in peers.items()}
        if (key := ("result", *values)) not in self._loaded:
            self._loaded[key] = load_assembly(resumed(self.result, own))
        found = self._loaded[key](feed | {given(name): array for name, array in own.items()})
        return found | {name: found[peer.name].astype(values[name].dtype, copy=False) for name, peer in peers.items()}

    def _differences(self, trial: Trial, expected: Feed, actual: Feed) -> Iterator[Difference]:
        for name in (name for name in self._shared if name in expected):
            found = compare_arrays(expected[name], actual[name], self.original.coarseness.get(name, 0.0))
            yield attrs.evolve(found, detail=f'tensor "{name}" {found.detail}')
        yield attrs.evolve(trial, expected={name: expected[name] for name in trial.expected}).judge(actual)

    @functools.cached_property
    def _has_halves(self) -> bool:
        return F16 in entering_dtypes(self.original.source.model)

    @functools.cached_property
    def _shared(self) -> dict[str, _Peer]:
        """The original's tensors to cut at, in order. A tensor keeps its name only while it keeps its value."""
        named = {value.name: value for value in self.program.named if value.graph is not None}
        facts = {name: self.program.fact(value) for name, value in named.items()}
        theirs = {value.name: node for model in self.result.models for node in model.graph for value in node.outputs}
        handed = {each.name for stage in self.result.stages for each in stage.outputs}
        facts = {name: fact for name, fact in facts.items() if fact.rank or name not in handed}  # these become vectors
        shared = {}
        for node in self.original.source.model.graph:
            for name in (value.name for value in node.outputs if value.name and not value.is_graph_output()):
                peer = next((each for each in (name, widened_name(name)) if each in facts and each in theirs), None)
                if peer and _is_data(facts[peer]) and self._may_differ(name, node, theirs[peer]):
                    shared[name] = _Peer(peer, facts[peer].dtype, named[peer])
        return shared

    def _may_differ(self, name: str, ours: ir.Node, theirs: ir.Node) -> bool:
        """A node that is as it was gives what it gave, so there is no need to cut after it."""
        if stacking := self.program.attached(Stacking):  # any node may round differently on a batch
            return name in stacking.outputs
        return self._has_halves or _form(ours) != _form(theirs)


def _is_data(fact: Fact) -> bool:
    """Sizes are never rounded."""
    return fact.is_tensor and (fact.dtype in FLOATS or (fact.dtype in LIMITS and fact.origin == Origin.DATA))


def _form(node: ir.Node) -> object:
    """A subgraph may have changed in any way."""
    has_subgraph = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
    return node if has_subgraph else (node.domain, node.op_type, [value and value.name for value in node.inputs])
