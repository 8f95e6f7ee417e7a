"""Which nodes are narrowed before accuracy is measured: by the graph, by the tensors' ranges and by the user's word."""

from __future__ import annotations

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.accuracy.simulation import Place, place_of
from trtc.errors import UsageError, suggest
from trtc.ir.nodes import describe, subgraphs, walk
from trtc.ir.traits import GEMMS, LAYERS
from trtc.precision.candidates import ALLOWS_TF32, Reason, data_operands, feeding_sizes, is_narrowable, reasons
from trtc.precision.ranges import LARGEST, SMALLEST, Peaks, constant_peak
from trtc.precision.sensitivity import Layer
from trtc.precision.splitting import can_split
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Stage
from trtc.stages.programs import work_at_optimum

_ELEMENT_COST = 150  # multiply-adds that tensor cores do while memory gives one element
_LARGE_TABLE = 1 << 20  # elements; an embedding table is narrowed to halve its size


@attrs.frozen
class Entry:
    """A node that computes with floats."""

    op: str
    sources: Sequence[str]
    multiply_adds: int
    reason: Reason | None  # None for fp16
    is_forced: bool = False

    @property
    def is_layer(self) -> bool:
        return self.op in LAYERS


@attrs.frozen
class Plan:
    entries: Mapping[Place, Entry]
    layers: Sequence[Layer]  # that accuracy may send back to float32; once measured, the most sensitive first
    splittable: Mapping[Place, float]  # the layers that can have split precision, with the peak of their input
    split: Collection[Place] = ()

    @property
    def fp16(self) -> list[Place]:
        return [place for place, each in self.entries.items() if each.reason is None]

    def keeping(self, count: int, split: int = 0) -> Plan:
        """With the first `count` layers in float32, and split precision for the first `split` of those that can."""
        places = [place for layer in self.layers[:count] for place in layer.places]
        kept = {place: attrs.evolve(self.entries[place], reason=Reason.SENSITIVE) for place in places}
        exact = [place for place in places if place in self.splittable][:split]
        return attrs.evolve(self, entries={**self.entries, **kept}, split=exact)

    def tf32_stages(self) -> set[int]:
        """Those that have float32 layers, none of which needs more. TF32 is switched on for a whole engine."""
        kept: dict[int, set[Reason]] = defaultdict(set)
        for (stage, _), each in self.entries.items():
            if each.is_layer and each.reason:
                kept[stage].add(each.reason)
        return {stage for stage, found in kept.items() if found <= ALLOWS_TF32}

    def tf32(self) -> list[Place]:
        """The layers that TF32 rounds, less those whose values fp16 could not stand in for."""
        stages = self.tf32_stages()
        kept = (at for at, each in self.entries.items() if each.reason == Reason.SENSITIVE)
        return [at for at in kept if at[0] in stages and at not in self.split]


def make_plan(
    programs: Sequence[Program],
    stages: Sequence[Stage],
    peaks: Peaks,
    fp16_nodes: Sequence[str],
    fp32_nodes: Sequence[str],
    is_measured: bool,
    original: ir.Graph,
) -> Plan:
    """Where accuracy `is_measured`, that shows whether the digits that tiny values lose matter."""
    named = functools.partial(_named, programs, original)
    to_fp16, to_fp32 = named(fp16_nodes, "--fp16-nodes"), named(fp32_nodes, "--fp32-nodes")
    entries: dict[Place, Entry] = {}
    layers: list[Layer] = []
    splittable: dict[Place, float] = {}
    for index, (program, for_sizes) in enumerate(zip(programs, _feeding_sizes(programs, stages))):
        work = work_at_optimum(program, stages[index].inputs)
        layer_of: dict[ir.Value, int] = {}  # for each narrowed value
        for node, reason in reasons(program, work, for_sizes).items():
            place, given = place_of(index, node), data_operands(program, node)
            earlier = [layer_of[value] for value in given if value in layer_of]
            is_forced = node in to_fp16 and node not in to_fp32 and is_narrowable(node)
            if node in to_fp32:
                reason = Reason.FORCED
            elif is_forced:
                reason = None
            elif reason is None:
                gains = earlier or node.op_type in GEMMS or _reads_large_table(node)
                reason = _misfit(index, node, given, peaks, is_measured) or (None if gains else Reason.NO_GAIN)
            entries[place] = Entry(node.op_type, program.sources[node], work.multiply_adds(node), reason, is_forced)
            if reason is None:
                if can_split(node) and (peak := peaks.get((index, given[0].name or ""))):
                    splittable[place] = peak.seen
                if node.op_type in GEMMS or not earlier:
                    traffic = sum(map(work.elements, (*given, *node.outputs)))
                    layers.append(Layer([], work.multiply_adds(node) + _ELEMENT_COST * traffic))
                    earlier = [len(layers) - 1]
                layer_of.update(dict.fromkeys(node.outputs, max(earlier)))
                layers[max(earlier)].places.extend([] if is_forced else [place])
        for node in _nested_layers(program):
            place = place_of(index, node)
            entries[place] = Entry(node.op_type, program.sources[node], work.multiply_adds(node), Reason.NESTED)
    _check_forced(programs, to_fp16 - to_fp32, entries)
    return Plan(entries, [each for each in layers if each.places], splittable)


def _feeding_sizes(programs: Sequence[Program], stages: Sequence[Stage]) -> list[set[ir.Value]]:
    names = {size.name for stage in stages for size in stage.sizes or ()}
    names |= {each.trim.count for stage in stages for each in stage.outputs if each.trim}
    found: list[set[ir.Value]] = []
    for program in reversed(programs):
        found.insert(0, feeding_sizes(program, names))
        names |= {value.name or "" for value in program.graph.inputs if value in found[0]}
    return found


def _reads_large_table(node: ir.Node) -> bool:
    table = node.inputs[0].const_value if node.op_type == "Gather" and node.inputs[0] else None
    return table is not None and table.size >= _LARGE_TABLE


def _misfit(stage: int, node: ir.Node, given: Sequence[ir.Value], peaks: Peaks, is_measured: bool) -> Reason | None:
    computed = [peaks.get((stage, each.name or "")) for each in (*given, *node.outputs) if each.const_value is None]
    if None in computed:
        return Reason.PLUGIN
    weights = [constant_peak(value) for value in given]
    if max(*weights, *(each.expected for each in computed if each)) > LARGEST:
        return Reason.TOO_LARGE
    # A bias that is next to nothing loses nothing that matters.
    seen = [*(each.seen for each in computed if each), *weights[: 2 if node.op_type in GEMMS else None]]
    return Reason.TOO_SMALL if not is_measured and any(0 < peak < SMALLEST for peak in seen) else None


def _nested_layers(program: Program) -> Iterator[ir.Node]:
    bodies = (body for node in program.graph for body in subgraphs(node))
    return (node for body in bodies for node in walk(body) if node.op_type in LAYERS)


def _named(programs: Sequence[Program], original: ir.Graph, patterns: Sequence[str], flag: str) -> set[ir.Node]:
    """A pattern is an operator, a name in the original, or a name with the shell's wildcards."""
    names = {node: {node.op_type, *each.sources[node]} for each in programs if patterns for node in each.nodes()}
    ops = {node.op_type for node in names}
    # An operator that was decomposed stands for what it became. An unnamed node goes by its first result.
    gone = {name: x.op_type for x in original if x.op_type not in ops for name in (x.name, x.outputs[0].name)}
    names = {node: own | {gone[name] for name in own if name in gone} for node, own in names.items()}
    known = {name for own in names.values() for name in own}
    matched: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in known else [name for name in known if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise UsageError(f'{flag}: no node is named "{pattern}"' + suggest(pattern, sorted(known)))
        matched.update(found)
    return {node for node, own in names.items() if not own.isdisjoint(matched)}


def _check_forced(programs: Sequence[Program], nodes: Collection[ir.Node], entries: Mapping[Place, Entry]) -> None:
    """A wildcard also takes in nodes that have no precision, so only a layer, or a flag with no effect, is refused."""
    named = [
        (node, entries.get(place_of(at, node))) for at, x in enumerate(programs) for node in x.nodes() if node in nodes
    ]
    is_idle = not any(entry and entry.is_forced for _, entry in named)
    for node, entry in named:
        if is_idle or (entry and entry.is_layer and entry.reason):
            why = entry.reason.value if entry and entry.reason else "it does not compute with float32 in the main graph"
            raise UsageError(f"--fp16-nodes: {describe(node)} cannot be narrowed: {why}")
