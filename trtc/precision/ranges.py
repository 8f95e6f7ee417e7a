"""How large each tensor gets: measured on the inputs tried, and extended to the profile's largest shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.accuracy.samples import Sample
from trtc.analysis.work import Work
from trtc.errors import RunError
from trtc.ir.dtypes import BOOL, F32
from trtc.ir.flow import reads, reads_elements
from trtc.ir.nodes import constant_of, operands, producer
from trtc.ir.traits import GEMMS
from trtc.onnx_io.emit import emit
from trtc.reference.running import load_assembly
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Stage
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed

# The peak of a narrowed tensor: four times below fp16's largest number, and above where it starts to lose digits.
LARGEST, SMALLEST = 2.0**14, 2.0**-12

_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
BOUNDED = frozenset(
    """Cos Erf GroupNormalization HardSigmoid InstanceNormalization LayerNormalization LpNormalization Sigmoid Sign Sin
    Softmax Tanh GRU LSTM""".split()  # noqa: SIM905
)
_MOST_GROWTH = 1e12


@attrs.frozen
class Peak:
    seen: float = 0.0
    expected: float = 0.0  # at the largest shapes


Peaks: TypeAlias = dict[tuple[int, str], Peak]  # by stage and tensor


def constant_peak(value: ir.Value) -> float:
    """0 for a value that is not a constant."""
    array = constant_of(value)
    peak = 0.0 if array is None else max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return math.inf if math.isnan(peak) else peak


class Gauge:
    """Runs the stages, and reads the peak of every float32 tensor. `programs` are used up."""

    def __init__(self, assembly: Assembly, programs: Sequence[Program]) -> None:
        self.assembly, self.programs = assembly, programs
        self._probes: dict[str, tuple[int, ir.Value]] = {}
        for stage, program in enumerate(programs):
            # Each is read as soon as it is made, or onnxruntime would hold all of them to the end.
            nodes = [node for node in program.nodes() if node.graph is program.graph]
            for values, following in zip([program.graph.inputs, *(x.outputs for x in nodes)], [*nodes, None]):
                b = Builder(program, program.graph, following)
                for value in (each for each in values if b.fact(each).dtype == F32):
                    self._probes[name := f"trtc.peak.{len(self._probes)}"] = stage, value
                    b.output(b.ReduceMax(b.Abs(value), keepdims=0), name)
        self._run = load_assembly(attrs.evolve(assembly, models=list(map(emit, programs))))

    def read(self, feed: Feed, extends: bool = True) -> Peaks:
        """Empty if the inputs do not run. Only if it `extends` them are peaks expected to grow with the shapes."""
        try:
            seen = self._run(feed)
        except (SizeOutOfRange, RunError):
            return {}
        growth: dict[ir.Value, float] = {}
        for program, described in zip(self.programs, self.assembly.stages) if extends else ():
            growth |= _growth(program, described, seen, {value.name: each for value, each in growth.items()})
        peaks: Peaks = {}
        for name, (stage, value) in self._probes.items():
            peak = math.inf if math.isnan(found := float(seen[name])) else max(found, 0.0)
            peaks[stage, value.name or ""] = Peak(peak, peak * max(growth.get(value, 1.0), 1.0))
        return peaks


def measure_peaks(gauge: Gauge, samples: Sequence[Sample]) -> Peaks:
    """Empty if no sample runs."""
    # A tiny input says little about long sums, unless it is all that the user gave.
    largest = max(samples, key=lambda each: (not each.is_given, sum(x.size for x in each.feed.values())), default=None)
    return highest(gauge.read(each.feed, extends=each.is_given or each is largest) for each in samples)


def highest(readings: Iterable[Peaks]) -> Peaks:
    peaks: Peaks = {}
    for place, peak in (item for each in readings for item in each.items()):
        before = peaks.get(place, Peak())
        peaks[place] = Peak(max(before.seen, peak.seen), max(before.expected, peak.expected))
    return peaks


def _growth(
    program: Program, stage: Stage, seen: Mapping[str, object], handed: Mapping[str | None, float]
) -> dict[ir.Value, float]:
    """By how much each value may grow from the shapes that were run to the largest, as sums and counts do."""
    inputs = program.graph.inputs
    shapes = {each.name: seen[each.name].shape for each in stage.inputs}  # type: ignore[attr-defined]
    elements = {each.name: seen[each.name].ravel().tolist() for each in stage.inputs if each.values}  # type: ignore[attr-defined]
    tried = Work.at(program.analysis, inputs, shapes, elements)
    shapes = {each.name: _widest(extent.max for extent in each.extents) for each in stage.inputs}
    elements = {each.name: _widest(x.values.max for x in each.extents if x.values) for each in stage.inputs}
    most = Work.at(program.analysis, inputs, shapes, elements)
    growth = {value: handed.get(value.name, 1.0) for value in inputs}
    for node in program.graph:
        dtype = program.fact(node.outputs[0]).dtype
        is_data = [node.op_type == "Cast" or program.fact(value).dtype == dtype for value in reads(node)]
        given = [growth.get(value, 1.0) if counts else 1.0 for value, counts in zip(reads(node), is_data)]
        own, inherited = _own_growth(program, node, tried, most), _inherited(node, given)
        factor = 1.0 if dtype == BOOL else max(own, inherited) if node.op_type in ("Cast", "Range") else own * inherited
        # A normalization's factor shrinks as the tensor that it multiplies grows.
        least = 1 / _MOST_GROWTH if node.op_type in ("Pow", "Reciprocal") else 1.0
        growth.update(dict.fromkeys(node.outputs, min(max(factor, least), _MOST_GROWTH)))
    return growth


def _widest(sizes: Iterable[Sequence[int]]) -> list[int]:
    return [max(each) for each in zip(*sizes)]


def _own_growth(program: Program, node: ir.Node, tried: Work, most: Work) -> float:
    result = node.outputs[0]

    def terms(work: Work) -> float:
        if node.op_type in GEMMS:  # Softmax's weights make it a mean
            return 1 if any(_are_weights(value) for value in node.inputs) else work.depth(node)
        if node.op_type in _SUMS:
            return work.elements(operands(node)[0]) / max(work.elements(result), 1)
        if node.op_type == "CumSum" and (axis := program.fact(operands(node)[1]).ints) and work.shape(result):
            return work.shape(result)[axis[0]]
        if node.op_type == "Range":
            return work.elements(result)
        counts = program.fact(operands(node)[0]).content if node.op_type == "Cast" else None
        return max((abs(work.number(size)) for size in counts or ()), default=1)

    return max(terms(most), 1) / max(terms(tried), 1)


def _are_weights(value: ir.Value | None) -> bool:
    while node := producer(value, "Cast", "Reshape", "Transpose", "Where"):
        value = operands(node)[2 if node.op_type == "Where" else 0]
    if masking := producer(value, "Mul"):
        return any(producer(each, "Softmax") for each in masking.inputs)
    return producer(value, "Softmax") is not None


def _inherited(node: ir.Node, given: Sequence[float]) -> float:
    if node.op_type in BOUNDED or not reads_elements(node):
        return 1.0
    if node.op_type in (*GEMMS, "Mul"):
        return math.prod(given[:2])
    if node.op_type == "Div":
        return given[0] / given[1]
    if node.op_type == "Reciprocal":
        return 1 / given[0]
    if node.op_type == "Pow" and (exponent := constant_of(node.inputs[1])) is not None and exponent.size == 1:
        return float(given[0] ** min(max(exponent.item(), -8), 8))
    return math.sqrt(given[0]) if node.op_type == "Sqrt" else max(given, default=1.0)
