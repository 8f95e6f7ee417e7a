"""Applying the placement rules and the target's limits: which layers can be INT8, and which operands each needs so."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import onnx_ir as ir

from trtc.accuracy.simulation import Place, place_of
from trtc.analysis.context import Site
from trtc.analysis.work import Work
from trtc.ir.flow import look_through
from trtc.ir.nodes import is_anchor, operands, producer
from trtc.ir.traits import GEMMS
from trtc.pat.load import load_rules
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Stage
from trtc.stages.programs import work_at_optimum
from trtc.targets.limits.int8 import INT8_LIMITS

_MARK = "Identity"  # a lifted stage has none of its own
_SMALL_HEAD = 0.005  # of the multiply-adds


@attrs.frozen
class Channels:
    """A tensor that gets Q/DQ, and the axis of its channels."""

    stage: int
    name: str
    axis: int


@attrs.frozen
class Operand:
    reader: Place
    tensor: Channels
    layer: Place  # it is quantized if this layer is


@attrs.frozen
class Placement:
    operands: Sequence[Operand]
    refused: Mapping[Place, str]  # layers that a rule marked, and why they stay out all the same

    @property
    def layers(self) -> list[Place]:
        return [each.reader for each in self.operands if each.reader == each.layer]


@functools.cache
def placement_rules() -> list[Pattern]:
    return list(load_rules([Path(__file__).with_name("placement.pat")]))


def place(programs: Sequence[Program], stages: Sequence[Stage]) -> Placement:
    """`programs` are used up."""
    found: list[Operand] = []
    refused: dict[Place, str] = {}
    works = [work_at_optimum(program, stage.inputs) for program, stage in zip(programs, stages)]
    total = sum(work.multiply_adds(node) for program, work in zip(programs, works) for node in program.graph)
    for stage, (program, work) in enumerate(zip(programs, works)):
        names = {value: value.name or "" for node in program.graph for value in operands(node)}
        copied = {node.name: names.get(node.outputs[0], "") for node in program.graph if not is_anchor(node)}
        for node in list(program.graph):
            any(rule.apply(program, node) is None for rule in placement_rules() if node.op_type in rule.roots)
        layers = [node for node in program.graph if node.op_type in GEMMS and producer(node.inputs[0], _MARK)]
        reasons = dict.fromkeys(
            _small_head(layers, work, total), "it is part of a small head, where INT8 gains nothing"
        )
        reasons |= {node: reason for node in layers if (reason := _limit(program, node))}
        refused |= {place_of(stage, node): reason for node, reason in reasons.items()}
        layer_of: dict[ir.Value, ir.Node] = {}
        for node in (node for node in program.graph if not is_anchor(node)):
            marked = [value for value in operands(node) if producer(value, _MARK)]
            earlier = [layer_of[x] for x in sorted(operands(node), key=marked.__contains__) if x in layer_of]
            if layer := node if node.op_type in GEMMS else next(iter(earlier), None):
                layer_of.update(dict.fromkeys(node.outputs, layer))
            for value in marked if layer in layers and layer not in reasons and node.op_type != _MARK else ():
                source = look_through(value, _MARK)
                name = names.get(source) or copied[getattr(source.producer(), "name", None)]
                axis = len(program.fact(value).shape or ()) - 1 if node.op_type == "MatMul" else 1
                assert layer is not None
                found.append(Operand(place_of(stage, node), Channels(stage, name, axis), place_of(stage, layer)))
    return Placement(found, refused)


def _small_head(layers: Sequence[ir.Node], work: Work, total: int) -> list[ir.Node]:
    """The last layers, such as a classifier, whose noise goes straight to the outputs."""
    head: list[ir.Node] = []
    for node in reversed(layers):
        if sum(map(work.multiply_adds, (*head, node))) > _SMALL_HEAD * total:
            break
        head.append(node)
    return head


def _limit(program: Program, node: ir.Node) -> str | None:
    releases = program.target.releases if program.target else ()
    for limit in (each for each in INT8_LIMITS if node.op_type in each.ops.split()):
        if (release := next(filter(limit.releases, releases), None)) and limit.test(Site(program.analysis, node)):
            return f"on {release}, {limit.reason}"
    return None
