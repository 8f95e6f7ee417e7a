"""The changes that a build may make to a stage, and the model that results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32
from trtc.onnx_io.emit import emit
from trtc.onnx_io.load import Source
from trtc.precision.casts import fp16_nodes, widen
from trtc.rewrite.builder import Builder
from trtc.runtime.manifest import Stage, Tensor
from trtc.stages.manifest_entries import tensors
from trtc.stages.programs import lift_stage, work_at
from trtc.support.arrays import Array
from trtc.targets import Target


@attrs.frozen
class Recipe:
    """Nodes go by their names in the stage's ONNX."""

    widened: frozenset[str] = frozenset()  # which compute in float32, although the ONNX says fp16
    exposed: tuple[str, ...] = ()  # whose results are further outputs
    tuning: tuple[str, ...] = ()  # rules
    processors: int | None = None  # of the GPU, for the rules that fill it
    preview: bool = True
    tf32: bool = False

    @property
    def changes_graph(self) -> bool:
        return bool(self.widened or self.exposed or self.tuning)


@attrs.frozen
class Variant:
    model: ir.Model
    exposed: Mapping[str, Sequence[Tensor]]  # by node
    fired: dict[str, int]


def variant(source: Source, stage: Stage, target: Target, recipe: Recipe, remainders: Mapping[str, Array]) -> Variant:
    program = lift_stage(source, stage.inputs, target)
    widen(program, [node for node in fp16_nodes(program) if node.name in recipe.widened], remainders)
    b, exposed = Builder(program, program.graph), {}
    for name, node in {node.name or "": node for node in program.nodes() if node.name in recipe.exposed}.items():
        b.name = f"{name}/Output"
        results = [b.cast(each, F32) if b.fact(each).dtype == F16 else each for each in node.outputs if each.uses()]
        at = recipe.exposed.index(name)
        exposed[name] = tensors(program, [b.output(x, f"trtc.exposed.{at}.{index}") for index, x in enumerate(results)])
    fired = {}
    if recipe.tuning:
        from trtc.tuning.apply import tune

        fired = tune(program, work_at(program, stage.inputs, "opt"), recipe.tuning, recipe.processors)
    return Variant(emit(program), exposed, fired)
