"""Running float32 stages on the host as a GPU might: with chosen nodes in fp16, and with near ties flipped.

onnxruntime computes fp16 nodes in float32 and drops the casts between them, so the rounding is written into a copy of
the graph. Each node's rounding has a switch, so one session serves every experiment.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.samples import PERIOD
from trtc.accuracy.selections import RANKING, Selections, scores
from trtc.analysis.facts import Fact
from trtc.analysis.work import Work
from trtc.ir.dtypes import BOOL, F16, F32, INT32_MAX
from trtc.ir.nodes import attribute
from trtc.ir.traits import GEMMS, LAYOUT, SCATTERS
from trtc.onnx_io.emit import emit
from trtc.reference.running import load_assembly
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Edit, Program
from trtc.runtime.manifest import StageInput
from trtc.stages.assemble import Assembly
from trtc.stages.programs import work_at_optimum
from trtc.support.arrays import Feed

Place: TypeAlias = tuple[int, str]  # a stage, and a node's name there
Alternative: TypeAlias = tuple[Place, Callable[[Builder, ir.Node], ir.Value]]  # a switch, and what it makes of a node
_Build: TypeAlias = Callable[[Builder], ir.Value]


_OPERANDS, _RESULTS, _NOISE, _MARGIN = (f"trtc.{name}" for name in ("operands", "results", "noise", "margin"))
_EXACT = LAYOUT - {"Identity"} | {"MaxPool", "Neg", "Relu"}
_TENSOR_CORE_DEPTH = 16  # terms that are added before the sum is rounded
_GOLDEN_ANGLE = 2.399963  # whose multiples spread most evenly
_MASKED = 1e4  # a score this large is a mask's
_BREAKS_TIES = 1e-25  # even between zeros


def place_of(stage: int, node: ir.Node) -> Place:
    return stage, node.name or ""


class Simulation:
    """`programs` are those of the assembly's stages, and are used up. `places` are the nodes that may be in fp16."""

    def __init__(
        self,
        assembly: Assembly,
        programs: Sequence[Program],
        places: Collection[Place],
        is_coarse: bool = False,
        alternatives: Mapping[Place, Alternative] | None = None,
    ) -> None:
        """With `is_coarse`, every Conv and MatMul may round more than float32 does.

        A node is replaced by its alternative in a run that has the alternative's switch among its fp16 places.
        """
        further = dict.fromkeys(switch for switch, _ in (alternatives or {}).values())
        self._switches = {place: index for index, place in enumerate((*places, *further))}
        self.scores: dict[str, str] = {}  # further outputs: what each first selection selects by, and its node
        stage_of = {node: stage for stage, program in enumerate(programs) for node in program.graph}
        switches = {node: self._switches.get(place_of(stage, node)) for node, stage in stage_of.items()}
        self.selections = Selections.of(
            programs, lambda node: switches[node] is not None or (is_coarse and _sums(node))
        )
        self._alternatives = {
            node: found
            for node, stage in stage_of.items()
            if (found := (alternatives or {}).get(place_of(stage, node)))
        }
        self.has_sizes = any(stage.sizes for stage in assembly.stages)
        stages, idle = [], self._controls((), (), 0, 0)
        for program, stage in zip(programs, assembly.stages):
            work = work_at_optimum(program, stage.inputs)
            controls = {name: add_input(program, name, value) for name, value in idle.items()}
            self._instrument(program, work, controls, switches)
            added = [StageInput(name, like.dtype.name, [], [], []) for name, like in idle.items()]
            stages.append(attrs.evolve(stage, inputs=[*stage.inputs, *added]))
        self._run = load_assembly(attrs.evolve(assembly, models=list(map(emit, programs)), stages=stages))

    def run(
        self, feed: Feed, fp16: Iterable[Place] = (), tf32: Iterable[Place] = (), noise: float = 0, margin: float = 0
    ) -> Feed:
        """`noise` disturbs each Conv's and MatMul's result by that share, and `margin` those that give scores."""
        return self._run(feed | self._controls(fp16, tf32, noise, margin))

    def _controls(self, fp16: Iterable[Place], tf32: Iterable[Place], noise: float, margin: float) -> Feed:
        results, only_operands = np.zeros((2, len(self._switches) + 1), bool)
        results[[self._switches[place] for place in fp16]] = True
        only_operands[[self._switches[place] for place in tf32]] = True
        amounts = {_NOISE: np.array(noise, np.float32), _MARGIN: np.array(margin, np.float32)}
        return {_OPERANDS: results | only_operands, _RESULTS: results} | amounts

    def _instrument(
        self, program: Program, work: Work, controls: Mapping[str, ir.Value], switches: Mapping[ir.Node, int | None]
    ) -> None:
        """Near ties are pushed at the layers that give the scores. Further on, floats can stand for exact indices."""
        b = Builder(program, program.graph)
        for node in (node for node in self.selections.firsts if node.graph is program.graph):
            for index in scores(program, node):
                self.scores[name := f"trtc.scores.{len(self.scores)}"] = program.sources[node][0]
                b.output(b.Neg(node.inputs[index]), name)  # as it is, it could not be another output too
        for node in program.nodes():
            switch = switches.get(node)
            with program.edit(node, "simulate") as edit:
                if node.op_type in SCATTERS and attribute(node, "reduction") == "none":
                    _write_backwards(edit, node, controls[_NOISE])
                elif node.op_type in RANKING and node in self.selections.firsts:
                    # A GPU may order equal scores otherwise.
                    for index in scores(program, node):
                        edit.set_operand(node, index, _disturbed(edit, node.inputs[index], controls[_NOISE], True))
                elif node in self._alternatives or (
                    b.fact(node.outputs[0]).dtype == F32 and (_sums(node) or (switch is not None and _rounds(node)))
                ):
                    usual = functools.partial(_simulated, node=node, controls=controls, switch=switch, work=work)
                    result = self._or_alternative(edit, node, controls[_RESULTS], usual)
                    is_head = node in self.selections.heads
                    edit.replace_node(node, _disturbed(edit, result, controls[_MARGIN], True) if is_head else result)

    def _or_alternative(self, b: Builder, node: ir.Node, switches: ir.Value, usual: _Build) -> ir.Value:
        if node not in self._alternatives:
            return usual(b)
        switch, build = self._alternatives[node]
        return _either(b, b.Gather(switches, self._switches[switch]), lambda inner: build(inner, node), usual)


def _simulated(b: Builder, node: ir.Node, controls: Mapping[str, ir.Value], switch: int | None, work: Work) -> ir.Value:
    def plain(inner: Builder) -> ir.Value:
        return inner.copy(node)[0]

    def of_rounded_operands(inner: Builder) -> ir.Value:
        return inner.copy(node, [each and _rounded(inner, each) for each in node.inputs])[0]

    def rounded(inner: Builder) -> ir.Value:
        # TensorRT's fastest kernels keep the running sum in fp16, which on average has half the final one's power.
        gain = math.sqrt(work.depth(node) / _TENSOR_CORE_DEPTH / 2)
        near = _rounded(inner, result)
        return inner.Add(result, inner.Mul(inner.Sub(near, result), gain)) if gain > 1 else near

    if _sums(node) and switch is not None:
        result = _either(b, b.Gather(controls[_OPERANDS], switch), of_rounded_operands, plain)
    else:
        result = plain(b)
    if _sums(node):
        result = _disturbed(b, result, controls[_NOISE])
    return result if switch is None else _either(b, b.Gather(controls[_RESULTS], switch), rounded, lambda _: result)


def _rounds(node: ir.Node) -> bool:
    return node.op_type not in _EXACT and len(node.outputs) == 1


def _sums(node: ir.Node) -> bool:
    return node.op_type in GEMMS and not node.domain


def add_input(program: Program, name: str, like: np.ndarray) -> ir.Value:
    dtype = BOOL if like.dtype == bool else F32
    value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(like.shape))
    program.graph.inputs.append(value)
    program.analysis.set_fact(value, Fact(dtype, like.shape))
    return value


def _rounded(b: Builder, value: ir.Value) -> ir.Value:
    """onnxruntime drops no casts that an Identity keeps apart."""
    return b.Cast(b.Identity(b.Cast(value, to=F16)), to=F32)


def _disturbed(b: Builder, value: ir.Value | None, amount: ir.Value, is_score: bool = False) -> ir.Value:
    """A score near 0 is as far off as the others are."""

    def shaken(inner: Builder) -> ir.Value:
        def spread(period: ir.Value) -> ir.Value:
            return inner.Reshape(repeated(inner, period, count), inner.Shape(value), allowzero=1)

        count = inner.Reshape(inner.Size(value), [1])
        steps = inner.Range(0.0, inner.Cast(inner.Min(inner.Size(value), PERIOD), to=F32), 1.0)
        wave = inner.Mul(inner.Sin(inner.Mul(steps, _GOLDEN_ANGLE)), amount)
        result = inner.Mul(value, spread(inner.Add(wave, 1)))
        if not is_score:
            return result
        usual = inner.ReduceMean(inner.Where(inner.Less(size := inner.Abs(value), _MASKED), size, 0), keepdims=0)
        return inner.Add(result, spread(inner.Mul(wave, inner.Add(usual, _BREAKS_TIES))))

    return _unless_zero(b, amount, value, shaken)


def repeated(b: Builder, period: ir.Value, count: ir.Value) -> ir.Value:
    """`count` elements, from a vector that has PERIOD of them or enough. Copying is far cheaper than computing."""
    return b.Slice(b.Tile(period, b.Add(b.Div(count, PERIOD), 1)), [0], count)


def _write_backwards(b: Edit, node: ir.Node, amount: ir.Value) -> None:
    """Of two updates to one place, onnxruntime keeps the last, and a GPU either."""
    axes = (
        [attribute(node, "axis")] if node.op_type == "ScatterElements" else [*range(len(b.shape(node.inputs[1])) - 1)]
    )
    backwards = [[-1] * len(axes), [-INT32_MAX] * len(axes), axes, [-1] * len(axes)]
    for index in (1, 2) if axes else ():
        value = node.inputs[index]
        b.set_operand(node, index, _unless_zero(b, amount, value, lambda inner, x=value: inner.Slice(x, *backwards)))  # type: ignore[misc]


def _unless_zero(b: Builder, amount: ir.Value, value: ir.Value | None, change: _Build) -> ir.Value:
    assert value is not None
    return _either(b, b.Equal(amount, 0), lambda _: value, change)


def _either(b: Builder, condition: ir.Value, then: _Build, otherwise: _Build) -> ir.Value:
    """An If, unlike a Where, spares the work that most runs do not ask for."""
    branches = b.subgraph([], lambda inner: [then(inner)]), b.subgraph([], lambda inner: [otherwise(inner)])
    return b.If(condition, then_branch=branches[0], else_branch=branches[1])
