"""Writing a plan into the stages' graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from trtc.accuracy.simulation import place_of
from trtc.precision import casts, splitting
from trtc.precision.plan import Plan
from trtc.rewrite.program import Program

RANK = "trtc.sensitivity"  # in a node's metadata: its layer's place in the plan, the most sensitive lowest


def apply_plan(programs: Sequence[Program], plan: Plan) -> casts.Remainders:
    remainders, fp16 = casts.Remainders(), set(plan.fp16)
    ranks = {place: rank for rank, layer in enumerate(plan.layers) for place in layer.places}
    for stage, program in enumerate(programs):
        for node in [node for node in program.graph if place_of(stage, node) in plan.split]:
            splitting.split(program, node, plan.splittable[place_of(stage, node)])
        casts.narrow(program, [node for node in program.graph if place_of(stage, node) in fp16], remainders)
        for node in casts.fp16_nodes(program):
            if (rank := ranks.get(place_of(stage, node))) is not None:
                node.metadata_props[RANK] = str(rank)
    return remainders


def layers_by_sensitivity(model: ir.Model) -> list[list[str]]:
    """The names of the nodes of each INT8 or fp16 layer of a compiled stage, less those that the user forced."""
    layers: dict[int, list[str]] = defaultdict(list)
    for node in model.graph:
        if (rank := node.metadata_props.get(RANK, "")).removeprefix("-").isdecimal():
            layers[int(rank)].append(node.name or "")
    return [layers[rank] for rank in sorted(layers)]
