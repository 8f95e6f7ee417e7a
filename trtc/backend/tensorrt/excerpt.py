"""Some of a stage's nodes as a model of their own, with the profile that they have in the whole."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Origin
from trtc.ir.dtypes import BOOL, F16, F32, I32, I64, dtype_name
from trtc.ir.flow import Worklist, reads
from trtc.ir.nodes import fresh_name, is_anchor, use_count
from trtc.onnx_io.emit import Part, emit_part
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Extent, Stage, StageInput, Tensor, by_profile
from trtc.stages.manifest_entries import tensor
from trtc.stages.programs import work_at

_CORNERS = ("min", "opt", "max")


@attrs.frozen
class Excerpt:
    nodes: Sequence[ir.Node]  # those that were asked for
    model: ir.Model
    stage: Stage
    inputs: list[Tensor]


def data_nodes(program: Program) -> list[ir.Node]:
    """The nodes to choose from. Arithmetic on sizes comes along with those that need it."""
    return [x for x in program.graph if not is_anchor(x) and program.fact(x.outputs[0]).origin == Origin.DATA]


def excerpt(program: Program, stage: Stage, chosen: Sequence[ir.Node]) -> Excerpt:
    """What the other nodes would compute becomes an input, where a tensor of its type and shape can be one."""
    nodes, cut = set(chosen), list[ir.Value]()
    for value in (pending := Worklist(value for node in chosen for value in reads(node))):
        if value.const_value is not None or (source := value.producer()) in nodes:
            continue
        if source is None or _can_be_input(program, value):
            cut.append(value)
        else:
            nodes.add(source)
            pending.extend(reads(source))
    cut = [value for value in cut if value.producer() not in nodes]
    read = {value for node in nodes for value in reads(node)}
    results = [value for node in chosen for value in node.outputs if use_count(value) and value not in read]
    names: dict[str, ir.Value] = {value.name or "": value for value in cut if value.is_graph_input()}
    for value in (*(each for each in cut if not each.is_graph_input()), *results):
        names[fresh_name(value.name or "tensor", names)] = value
    inputs, outputs = ({name: each for name, each in names.items() if each in side} for side in (cut, results))
    model = emit_part(program, Part(inputs, [node for node in program.graph if node in nodes], outputs, []))
    described = [_stage_input(program, stage, name, value) for name, value in inputs.items()]
    starts, ends = ([tensor(name, program.fact(value)) for name, value in side.items()] for side in (inputs, outputs))
    return Excerpt(chosen, model, Stage("model.onnx", None, described, ends, tf32=stage.tf32), starts)


def _can_be_input(program: Program, value: ir.Value) -> bool:
    fact = program.fact(value)
    is_plain = fact.origin == Origin.DATA and fact.dtype in (BOOL, F16, F32, I32, I64)
    return is_plain and fact.shape is not None and all(each.is_input for each in dims.sources(*fact.shape))


def _stage_input(program: Program, stage: Stage, name: str, value: ir.Value) -> StageInput:
    if value.is_graph_input():
        return next(each for each in stage.inputs if each.name == name)
    fact, extents = program.fact(value), []
    for profile in by_profile(stage.inputs):
        at_corners = [list(map(work_at(program, profile, corner).number, fact.shape or ())) for corner in _CORNERS]
        by_axis = list(zip(*at_corners))
        extents.append(Extent([*map(min, by_axis)], at_corners[1], [*map(max, by_axis)]))
    first, *further = extents
    return StageInput(name, dtype_name(fact.dtype), first.min, first.opt, first.max, None, further or None)
