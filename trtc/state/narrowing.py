"""State in fp16, where the network would only cast it to that."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32
from trtc.ir.traits import READS_SHAPE
from trtc.runtime.manifest import Manifest


def narrow_state(models: Sequence[ir.Model], manifest: Manifest) -> Manifest:
    """Changes the stages in place. The runtime rounds as the Cast did, so no result changes."""
    kept, stages = {each.input for each in manifest.state.pairs} if manifest.state else set(), []
    for model, stage in zip(models, manifest.stages):
        shared = {x.name for each in manifest.stages if each is not stage for x in each.inputs}
        narrowed = {x.name for x in model.graph.inputs if x.name in kept - shared and _narrow(model.graph, x)}
        inputs = [attrs.evolve(x, dtype="float16") if x.name in narrowed else x for x in stage.inputs]
        stages.append(attrs.evolve(stage, inputs=inputs))
    return attrs.evolve(manifest, stages=stages)


def _narrow(graph: ir.Graph, value: ir.Value) -> bool:
    casts = [each for each in value.consumers() if each.op_type not in READS_SHAPE]
    if value.dtype != F32 or not casts or value.is_graph_output():
        return False
    if any(x.op_type != "Cast" or x.graph is not graph or x.attributes.get_int("to") != F16 for x in casts):
        return False
    value.type = ir.TensorType(F16)
    for cast in (each for each in casts if not each.outputs[0].is_graph_output()):
        cast.outputs[0].replace_all_uses_with(value)
        graph.remove(cast, safe=True)
    return True
