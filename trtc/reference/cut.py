"""Cutting a model at some of its tensors, so that it gives its own value of each and carries on from another."""

from __future__ import annotations

from collections.abc import Collection

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import F32, dtype_name
from trtc.runtime.manifest import StageInput
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed


def given(name: str) -> str:
    """The input that holds the value of a checkpoint to carry on from."""
    return f"{name}.trtc.given"


def showing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy with the checkpoints as further outputs."""
    copy = model.clone()
    copy.graph.outputs.extend(value for value in _computed(copy, names) if not value.is_graph_output())
    return copy


def cut(model: ir.Model, names: Collection[str], like: Feed | None = None) -> ir.Model:
    """A copy that gives its own value of each checkpoint, and carries on from the one given.

    `like` has an array of each checkpoint's type and rank, which the model may not declare.
    """
    copy = showing(model, names)
    for value in copy.graph.inputs:
        value.name = given(value.name) if value.name and value.name in names else value.name
    for value in _computed(copy, names):
        name = value.name or ""
        stand_in = ir.Value(name=given(name), type=value.type or ir.TensorType(F32), shape=value.shape)
        if like:
            stand_in.type = ir.TensorType(ir.DataType.from_numpy(like[name].dtype))
            stand_in.shape = ir.Shape([None] * like[name].ndim)
        if like and value.type is None:
            value.type, value.shape = stand_in.type, stand_in.shape
        for reader, index in value.uses():
            reader.replace_input_with(index, stand_in)
        copy.graph.inputs.append(stand_in)
    return copy


def resumed(result: Assembly, values: Feed) -> Assembly:
    """A copy of the result with every stage `cut` at these tensors."""
    models, stages = [cut(model, values, like=values) for model in result.models], []
    for whole, model, stage in zip(result.models, models, result.stages):
        inputs = [attrs.evolve(each, name=given(each.name)) if each.name in values else each for each in stage.inputs]
        for value in model.graph.inputs[len(whole.graph.inputs) :]:
            inputs.append(StageInput(value.name or "", dtype_name(value.dtype or F32), [], [], []))
        stages.append(attrs.evolve(stage, inputs=inputs))
    return attrs.evolve(result, models=models, stages=stages)


def _computed(model: ir.Model, names: Collection[str]) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs if value.name in names]
