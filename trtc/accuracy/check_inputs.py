"""The generated inputs on which an engine is checked: at its smallest, its optimum and a large shape."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.samples import PERIOD, Sample
from trtc.analysis.dims import Symbol
from trtc.analysis.work import Work
from trtc.ir.dtypes import FLOATS
from trtc.ir.flow import contains, downstream, look_through
from trtc.ir.nodes import all_values, constant_of, is_random, operands, producer, subgraphs, walk
from trtc.ir.traits import KEEPS_ELEMENTS
from trtc.profiles.choose import Profile, corners, sample_sizes
from trtc.profiles.request import Range
from trtc.reference.inputs import MAX_ELEMENTS, InputSpec, Roles, guesses, is_finite, specs_at
from trtc.reference.running import Run, try_guesses
from trtc.rewrite.program import Program
from trtc.support.arrays import Feed

# A large shape may cost the host this much, or half as much again as the optimum.
_CHEAP_MULTIPLY_ADDS, _CHEAP_ELEMENTS, _GROWTH = 10**10, 1 << 26, 1.5
_STEPS = 8  # from the maximum down to the optimum
_MOVES = KEEPS_ELEMENTS - {"Tile"} | {"Cast"}


@attrs.frozen
class Noise:
    """What a model's random operators reach."""

    settings: Collection[tuple[str, int]]  # the elements of inputs that scale noise, so that 0 turns it off
    outputs: Collection[str]  # which are random even then

    @classmethod
    def of(cls, programs: Sequence[Program]) -> Noise:
        standard = ((program, node) for program in programs for node in program.graph if not node.domain)
        settings = {node: _scaling_input(program, node) for program, node in standard if is_random(node)}
        graphs = [program.graph for program in programs]
        noisy = downstream(graphs, lambda node: node in settings and settings[node] is None) if settings else set()
        outputs = {value.name or "" for graph in graphs for value in graph.outputs if value in noisy}
        return cls({each for each in settings.values() if each}, outputs)

    def silenced(self, feed: Feed) -> Feed:
        quiet = dict(feed)
        for name, index in (each for each in self.settings if each[0] in feed):
            quiet[name] = quiet[name].copy()
            quiet[name].flat[index] = 0
        return quiet

    def repeatable(self, outputs: Feed) -> Feed:
        return {name: array for name, array in outputs.items() if name not in self.outputs}


def check_specs(program: Program, roles: Mapping[ir.Value, Roles]) -> list[list[InputSpec] | None]:
    """The inputs at each shape, or None where the host cannot afford it. Every stage gives as many."""
    # First a few rows and an odd length, which show the most faults.
    shapes: list[Mapping[Symbol, int]] = [program.inputs.sample_sizes()[:2][-1]]
    for profile in program.inputs.profiles():
        smallest, usual, _ = corners(profile)
        shapes += [smallest, usual, _large(program, profile, usual)]
    return [specs_at(program, roles, each) if cost(program, each)[2] <= MAX_ELEMENTS else None for each in shapes]


def generated_samples(shapes: Sequence[Sequence[InputSpec] | None], noise: Noise, run: Run) -> Iterator[Sample]:
    """For each different shape, the first guess that has finite outputs; failing that, the first that runs."""
    distinct = dict.fromkeys(tuple(each) for each in shapes if each is not None)
    attempts = (map(noise.silenced, guesses(specs, seed, PERIOD)) for seed, specs in enumerate(distinct))
    for first, *_ in try_guesses(attempts, lambda feed: noise.repeatable(run(feed)), is_finite, {}):
        if first.expected and all(map(_is_telling, first.expected.values())):
            yield Sample(first.feed, first.expected)


def _is_telling(output: object) -> bool:
    """ONNX leaves open what most operators make of NaN."""
    return isinstance(output, np.ndarray) and output.dtype.kind not in "OSU" and not np.isnan(output).any()


def _large(program: Program, profile: Profile, usual: Mapping[Symbol, int]) -> Mapping[Symbol, int]:
    adds, elements, _ = cost(program, usual)
    most_adds, most_elements = max(_GROWTH * adds, _CHEAP_MULTIPLY_ADDS), max(_GROWTH * elements, _CHEAP_ELEMENTS)
    for step in range(_STEPS, 0, -1):
        sizes = {
            symbol: span.max if step == _STEPS else _between(span, step / _STEPS) for symbol, span in profile.items()
        }
        adds, elements, _ = cost(program, sizes)
        if adds <= most_adds and elements <= most_elements:
            break
    if step == _STEPS:
        return sizes
    above = {symbol: Range(sizes[symbol], sizes[symbol], span.max) for symbol, span in profile.items()}
    accepted = sample_sizes(above, program.inputs.symbols, program.inputs.constraints())
    return min(accepted, key=lambda each: sum(each.values()))


def _between(span: Range, share: float) -> int:
    """From the optimum to the maximum, in equal ratios."""
    start = max(span.opt, 1)
    return min(math.ceil(start * (max(span.max, 1) / start) ** share), span.max)


def cost(program: Program, sizes: Mapping[Symbol, int]) -> tuple[int, int, int]:
    """Multiply-adds, the elements of all tensors, and those of the largest."""
    work = Work(program.analysis, sizes)
    one_of_each = {program.fact(value).shape: value for value in all_values(program.graph)}
    counts = {shape: work.elements(value) for shape, value in one_of_each.items()}
    elements = [counts[program.fact(value).shape] for value in all_values(program.graph)]
    repeated = sum(
        max(work.number(rounds) - 1, 0) * sum(counts[program.fact(value).shape] for value in all_values(body))
        for node in walk(program.graph)
        if node.op_type == "Loop" and node.inputs[0]
        for rounds in program.fact(node.inputs[0]).content or ()
        if not isinstance(rounds, int)  # a constant may only be a limit, and does not grow with the shapes
        for body in subgraphs(node)
    )
    return sum(map(work.multiply_adds, walk(program.graph))), sum(elements) + repeated, max(elements, default=0)


def _scaling_input(program: Program, node: ir.Node) -> tuple[str, int] | None:
    """The element of a float input by which all of the node's result is multiplied, as a voice's noise is."""
    while not contains(node, lambda each: each.op_type in ("If", "Loop", "Scan")) and len(node.outputs) == 1:
        noise = node.outputs[0]
        if len(readers := [each for each in noise.consumers() if each.op_type != "Shape"]) != 1:
            break
        if (node := readers[0]).op_type == "Mul":
            if found := _element(program, node.inputs[node.inputs[0] is noise]):
                return found
        elif node.op_type not in _MOVES:
            break
    return None


def _element(program: Program, value: ir.Value | None, index: int | None = None) -> tuple[str, int] | None:
    value = value and look_through(value, *_MOVES - {"Transpose"})
    if value is None or (fact := program.fact(value)).dtype not in FLOATS:
        return None
    if value.is_graph_input():
        return (value.name or "", index or 0) if fact.size == 1 or index is not None else None
    node = producer(value, "Gather", "Slice")
    if node is None or fact.size != 1 or index is not None or (at := constant_of(node.inputs[1])) is None:
        return None
    source = operands(node)[0]
    is_vector_input = source.is_graph_input() and program.fact(source).rank == 1
    return _element(program, source, int(at.item())) if is_vector_input else None
