"""How large the inputs may get before a tensor in fp16 overflows, which the runtime then holds them to.

Through a deep network, intervals grow too fast to say, and a flag would slow the engine down. So it is measured, on
inputs that are as loud as a range allows: every element is at one of its ends.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.samples import Sample
from trtc.accuracy.simulation import Place, place_of
from trtc.analysis.intervals import data_operands
from trtc.ir.dtypes import BOOL, F16, F32
from trtc.ir.flow import downstream, reads
from trtc.ir.nodes import constant_of, subgraphs
from trtc.ir.traits import MOVES
from trtc.precision.candidates import carrying_huge_constants
from trtc.precision.ranges import BOUNDED, LARGEST, Gauge, Peak, Peaks, highest
from trtc.runtime.manifest import ValueRange
from trtc.support.arrays import Array, Feed

_Signs: TypeAlias = Callable[[int, np.random.Generator], Array]
_Tensors: TypeAlias = Collection[tuple[int, str]]  # by stage and name

_FP16_MAX = float(F16.max)
_CEILING = _FP16_MAX / 2  # another input within the range may suit the weights better than those tried
# Octaves above the peak of the samples: what is always admitted, what is as good as any size, and the search's step.
_LEAST, _UNLIMITED, _STEP = 0.25, 32.0, 0.25
_ENOUGH_ELEMENTS = 1 << 17  # in an input: more samples in a batch take longer, and are no louder
_MOST_GROUPS = 4  # of inputs that get a search of their own
_ENDS = (-0.97, 1.0)  # unequal, or a sum that the model divides by could be exactly 0
_BLOCKS = 12  # so that channels and regions differ
_PATTERNS: Sequence[_Signs] = (
    lambda size, random: random.choice(_ENDS, size),
    lambda size, _: np.ones(size),
    lambda size, _: -np.ones(size),
    lambda size, random: random.choice(_ENDS, _BLOCKS)[np.arange(size) * _BLOCKS // max(size, 1)],
)
_HELP = "scale the input as the model expects it, or compile with such an input as --inputs"


@attrs.frozen(slots=False)
class Headroom:
    """`fp16` are the nodes that may be narrowed."""

    gauge: Gauge
    samples: Sequence[Sample]
    fp16: Collection[Place]

    def loudest(self) -> Peaks:
        """Within the narrowest ranges. They are scaled so that a plan gives up only the nodes that would overflow."""
        finite = ({at: each for at, each in found.items() if math.isfinite(each.expected)} for found in self._at_least)
        return {at: Peak(0, each.expected * LARGEST / _FP16_MAX) for at, each in highest(finite).items()}

    def ranges(self, fp16: Collection[Place]) -> dict[str, ValueRange]:
        """For the nodes that were narrowed in the end. An input that can be of any size gets none."""
        tensors = self._tensors(fp16)
        octaves = dict.fromkeys(self._reaching(fp16), _LEAST)
        groups = self._groups(list(octaves))
        for group in [list(octaves), *groups] if len(groups) > 1 else groups:
            octaves |= dict.fromkeys(group, self._widest(tensors, octaves, group))
        reason = "beyond that, a tensor in fp16 may overflow"
        limits = {name: self._limit(name, each) for name, each in octaves.items() if each < _UNLIMITED}
        return {
            name: ValueRange(-most, most, reason, _HELP)
            for name, most in limits.items()
            if most < _largest(self._base[name].dtype)
        }

    def output_ranges(self, fp16: Collection[Place]) -> dict[str, ValueRange]:
        """An overflow that the inputs' ranges miss shows in an fp16 output, and as NaN in a later one."""
        narrowed = {node for _, node in self._nodes(fp16)}
        graphs, ranges = [each.graph for each in self.gauge.programs], {}
        in_fp16 = downstream(graphs, narrowed.__contains__, _only_moves)
        for value in downstream(graphs, narrowed.__contains__) & {x for graph in graphs for x in graph.outputs}:
            if not any(np.isnan(each.expected.get(value.name or "", 0)).any() for each in self.samples):
                most, infinite = (_FP16_MAX, None) if value in in_fp16 else (float(F32.max), True)
                ranges[value.name or ""] = ValueRange(-most, most, "fp16 has overflowed", _HELP, infinite)
        return ranges

    @functools.cached_property
    def _base(self) -> Feed:
        """A sample of the optimum's size, or just large enough; the largest, if extending that overstates the peaks."""
        inputs = (each for stage in self.gauge.assembly.stages for each in stage.inputs)
        optimum = {each.name: min(math.prod(each.opt), _ENOUGH_ELEMENTS) for each in inputs}

        def distance(feed: Feed) -> float:
            return sum(abs(math.log((x.size + 1) / (optimum[name] + 1))) for name, x in feed.items() if name in optimum)

        feeds = [each.feed for each in self.samples]
        usual = min(feeds, key=distance, default={})
        peaks = self.gauge.read(usual) if feeds else {}
        if any(peaks[at].expected > LARGEST / 2 >= peaks[at].seen for at in self._tensors(self.fp16) & peaks.keys()):
            return max(feeds, key=lambda feed: sum(x.size for x in feed.values()))
        return usual

    @functools.cached_property
    def _elements(self) -> Mapping[str, list[int] | slice]:
        return self._reaching(self.fp16)

    @functools.cached_property
    def _at_least(self) -> list[Peaks]:
        octaves = dict.fromkeys(self._elements, _LEAST)
        return [self.gauge.read(self._feed(signs, octaves)) for signs in _PATTERNS] if octaves else []

    def _tensors(self, fp16: Collection[Place]) -> set[tuple[int, str]]:
        return {(stage, value.name or "") for stage, value in self._narrowed(fp16)}

    def _nodes(self, fp16: Collection[Place]) -> Iterator[tuple[int, ir.Node]]:
        places = set(fp16)
        for stage, program in enumerate(self.gauge.programs):
            yield from ((stage, node) for node in program.graph if place_of(stage, node) in places)

    def _narrowed(self, fp16: Collection[Place]) -> Iterator[tuple[int, ir.Value]]:
        return ((stage, value) for stage, node in self._nodes(fp16) for value in (*data_operands(node), *node.outputs))

    def _reaching(self, fp16: Collection[Place]) -> dict[str, list[int] | slice]:
        """The inputs whose magnitude bears on a narrowed tensor; of a vector of settings, the elements that do."""
        reached: dict[int, set[ir.Value]] = defaultdict(set)
        readers: dict[str | None, list[ir.Node]] = defaultdict(list)
        for stage, value in self._narrowed(fp16):
            reached[stage].add(value)
        for stage, program in reversed(list(enumerate(self.gauge.programs))):
            found, masks = reached[stage], carrying_huge_constants(program)
            found.update(value for value in program.graph.outputs if value.name in readers)
            for node in reversed(program.graph):
                if not found.isdisjoint(node.outputs) and node.op_type not in BOUNDED and node.outputs[0] not in masks:
                    given = reads(node) if subgraphs(node) else data_operands(node)
                    found.update(each for each in given if program.fact(each).dtype != BOOL)
            for value in found.intersection(program.graph.inputs):
                readers[value.name] += [node for node in value.consumers() if not found.isdisjoint(node.outputs)]
        return {name: _picked(readers[name], x) for name, x in self._base.items() if name in readers}

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Each input alone; or if they are many, as a decoder's caches are, those of one shape together."""
        groups = defaultdict(list)
        for name in names:
            groups[name if len(names) <= _MOST_GROUPS else self._base[name].shape].append(name)
        return list(groups.values()) if len(groups) <= _MOST_GROUPS else [names]

    def _widest(self, tensors: _Tensors, octaves: Mapping[str, float], group: Sequence[str]) -> float:
        """The octaves to which these inputs can rise together, while the others stay."""
        start, widest = octaves[group[0]], _UNLIMITED
        trials = []
        for signs, least in zip(_PATTERNS, self._at_least):
            # What overflows from the start was forced to fp16, or is infinite in the original too.
            watched = {at: least[at].expected for at in tensors if at in least and least[at].expected <= _FP16_MAX}
            trials.append((signs, watched))
        for signs, watched in sorted(trials, key=lambda each: -max(each[1].values(), default=0)):
            good, bad, tried = start, widest + _STEP, widest
            while watched and good < tried:
                peaks = self.gauge.read(self._feed(signs, {**octaves, **dict.fromkeys(group, tried)}))
                if peaks and all(peaks[at].expected <= _CEILING for at in watched):
                    good = tried
                else:
                    bad = tried
                widest, tried = good, good + (bad - good) // (2 * _STEP) * _STEP
        return widest

    def _limit(self, name: str, octaves: float) -> float:
        sizes = (np.abs(each.feed[name].astype(np.float64)) for each in self.samples)
        peak = max(float(each[np.isfinite(each)].max(initial=1)) for each in sizes)
        return math.ceil(peak * 2**octaves)

    def _feed(self, signs: _Signs, octaves: Mapping[str, float]) -> Feed:
        feed, random = dict(self._base), np.random.default_rng(0)
        for name, each in octaves.items():
            array, chosen = feed[name].copy(), self._elements[name]
            loud = signs(array.size, random) * float(min(self._limit(name, each), _largest(array.dtype)))
            array.flat[chosen] = np.maximum(loud[chosen], 0) if array.dtype.kind == "u" else loud[chosen]
            feed[name] = array
        return feed


def _only_moves(node: ir.Node) -> bool:
    return node.op_type in MOVES and len(data_operands(node)) == 1


def _picked(readers: Sequence[ir.Node], array: Array) -> list[int] | slice:
    indices = [constant_of(node.inputs[1]) if node.op_type == "Gather" else None for node in readers]
    known = [int(index) for each in indices if each is not None for index in each.flat]
    return known if array.ndim == 1 and all(each is not None for each in indices) else slice(None)


def _largest(dtype: np.dtype) -> float:
    """That a stage takes in this type, on any target."""
    if dtype.kind in "iu":
        return min(int(np.iinfo(dtype).max), 2**31 - 1)
    return _FP16_MAX if dtype == np.float16 else float(np.finfo(np.float32).max)
