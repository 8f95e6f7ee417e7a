"""A scalar passes from one stage to the next with the shape [1], since Triton has no tensors without axes."""

from __future__ import annotations

from collections.abc import Container

import attrs
import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import fresh_name
from trtc.runtime.manifest import Extent, Stage, StageInput


def pass_as_vectors(model: ir.Model, stage: Stage, outer: Container[str]) -> Stage:
    """Change a stage's ONNX, and give its new description. The whole model's `outer` tensors stay as they are."""
    graph = model.graph
    scalars = {
        value.name: value
        for value in (*graph.inputs, *graph.outputs)
        if value.name and value.name not in outer and value.shape is not None and value.shape.rank() == 0
    }
    for name, scalar in scalars.items():
        taken = {*graph.initializers, *(value.name or "" for node in graph.all_nodes() for value in node.outputs)}
        scalar.name = fresh_name(f"{name}_scalar", {*taken, *(value.name or "" for value in graph.inputs)})
        vector = ir.Value(name=name, type=scalar.type, shape=ir.Shape([1]))
        is_input = scalar.is_graph_input()
        sizes = ir.tensor(np.ones(0 if is_input else 1, np.int64), name=fresh_name(f"{name}_shape", taken))
        graph.register_initializer(shape := ir.Value(name=sizes.name, const_value=sizes))
        side = graph.inputs if is_input else graph.outputs
        side[side.index(scalar)] = vector
        if is_input:
            graph.insert_before(graph[0], ir.Node("", "Reshape", [vector, shape], outputs=[scalar], name=scalar.name))
        else:
            graph.append(ir.Node("", "Reshape", [scalar, shape], outputs=[vector], name=scalar.name))
    inputs = [_of_one_element(each) if each.name in scalars else each for each in stage.inputs]
    outputs = [attrs.evolve(each, shape=[1]) if each.name in scalars else each for each in stage.outputs]
    return attrs.evolve(stage, inputs=inputs, outputs=outputs)


def _of_one_element(scalar: StageInput) -> StageInput:
    further = [Extent([1], [1], [1], each.values) for each in scalar.further_profiles or ()]
    return attrs.evolve(scalar, min=[1], opt=[1], max=[1], further_profiles=further or None)
