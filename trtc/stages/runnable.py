"""The part of a model with plugins that the host can run."""

from __future__ import annotations

import attrs

from trtc.ir.dtypes import F32
from trtc.ir.flow import contains, downstream, reads
from trtc.ir.nodes import op_of
from trtc.onnx_io.emit import emit
from trtc.rewrite.builder import Builder
from trtc.stages.assemble import Assembly
from trtc.stages.manifest_entries import tensors
from trtc.stages.programs import lift_stages
from trtc.targets import Target


def up_to_plugins(assembly: Assembly, target: Target) -> Assembly:
    """The nodes that depend on no plugin. The float tensors that the other nodes read from them become outputs."""
    if not target.plugins:
        return assembly
    for index, program in enumerate(lift_stages(assembly, target)):
        graph = program.graph
        after = downstream([graph], lambda node: contains(node, lambda x: op_of(x) in target.plugins), lambda _: True)
        if not after:
            continue
        b, beyond = Builder(program, graph), [node for node in graph if node.outputs[0] in after]
        handed = (value for node in beyond for value in reads(node) if value not in after and value.const_value is None)
        for value in dict.fromkeys(value for value in handed if b.fact(value).dtype == F32):
            b.output(b.Neg(value), f"trtc.handed.{len(graph.outputs)}")  # as it is, it would lose its own name
        for value in [value for value in graph.outputs if value in after]:
            graph.outputs.remove(value)
        for node in reversed(beyond):
            program.remove(node)
        kept = index + bool(graph.outputs)
        last = attrs.evolve(assembly.stages[index], outputs=tensors(program, graph.outputs), sizes=None, flags=None)
        models, stages = [*assembly.models[:index], emit(program)][:kept], [*assembly.stages[:index], last][:kept]
        names = {each.name for stage in stages for each in stage.outputs}
        dtypes = {name: each for name, each in assembly.original_dtypes.items() if name in names}
        return Assembly(models, stages, dtypes)
    return assembly
