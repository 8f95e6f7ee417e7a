"""A stage's model with the changes that a build's options ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.backend.tensorrt.builder import BuildOptions
from trtc.ir.dtypes import F16, F32
from trtc.onnx_io.emit import emit
from trtc.onnx_io.load import Source
from trtc.precision.casts import fp16_nodes, widen
from trtc.quantization.qdq import unquantize
from trtc.rewrite.builder import Builder
from trtc.runtime.manifest import Stage, Tensor
from trtc.stages.manifest_entries import tensors
from trtc.stages.programs import lift_stage, work_at_optimum
from trtc.support.arrays import Array
from trtc.targets import Target


@attrs.frozen
class Variant:
    model: ir.Model
    exposed: Mapping[str, Sequence[Tensor]]  # by node
    fired: dict[str, int]


def variant(
    source: Source, stage: Stage, target: Target, options: BuildOptions, remainders: Mapping[str, Array]
) -> Variant:
    program = lift_stage(source, stage.inputs, target)
    unquantize(program, options.unquantized - options.widened, remainders)
    unquantize(program, options.widened, remainders, to_fp16=False)
    widen(program, [node for node in fp16_nodes(program) if node.name in options.widened], remainders)
    b, exposed = Builder(program, program.graph), {}
    for name, node in {node.name or "": node for node in program.nodes() if node.name in options.exposed}.items():
        b.name = f"{name}/Output"
        results = [b.cast(each, F32) if b.fact(each).dtype == F16 else each for each in node.outputs if each.uses()]
        at = options.exposed.index(name)
        exposed[name] = tensors(program, [b.output(x, f"trtc.exposed.{at}.{index}") for index, x in enumerate(results)])
    fired = {}
    if options.tuning:
        from trtc.tuning.apply import tune

        fired = tune(program, work_at_optimum(program, stage.inputs), options.tuning, options.processors)
    return Variant(emit(program), exposed, fired)
