"""From the user's model to a program."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.nodes import op_of
from trtc.ir.schema import CANONICAL_OPSET, schema_of
from trtc.onnx_io.evaluate import evaluate_node
from trtc.onnx_io.frames import prepare_frames
from trtc.onnx_io.lift_nodes import Lifter, fed_inputs
from trtc.onnx_io.load import ModelLike, Source, load
from trtc.onnx_io.repair import PRECONDITION
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.targets import Target
from trtc.targets.opsets import OLDEST_OPSET


def lift(
    model: ModelLike | Source,
    target: Target | None = None,
    request: ShapeRequest | None = None,
    fuel: int | None = None,
    declarations: Sequence[ir.Value] | None = None,
) -> Program:
    """A canonical copy of `model`, with every fact inferred. External weights are not read.

    `declarations` of the model's inputs take the place of the file's own.
    """
    loaded = load(model)
    source = loaded.model
    opset = source.opset_imports.get("", source.opset_imports.get("ai.onnx", CANONICAL_OPSET))
    if opset < OLDEST_OPSET and all(_is_unchanged(op_of(node), opset) for node in source.graph.all_nodes()):
        opset = OLDEST_OPSET
    if opset < OLDEST_OPSET:
        raise UsageError(f"{loaded.label} uses opset {opset}, and the oldest supported is {OLDEST_OPSET}")
    if opset > CANONICAL_OPSET:
        raise UsageError(f"{loaded.label} uses opset {opset}, which the installed onnx lacks: pip install -U onnx")
    program = Program(source, target, evaluate_node, fuel)
    program.preconditions.update(dict.fromkeys([PRECONDITION] * loaded.is_repaired))
    free = free_inputs(loaded) if declarations is None else declarations
    program.graph.inputs.extend(program.inputs.declare(free, request or ShapeRequest()))
    by_name = {value.name: value for value in program.graph.inputs}
    by_name.update({name: program.constants.of_array(array, name) for name, array in loaded.fixed.items()})
    b = Builder(program, program.graph, folds=False)
    if (image := loaded.image) and image.frames:
        by_name[image.input] = prepare_frames(b, by_name[image.input], image, image.frames)
    inputs = [by_name[value.name] for value in fed_inputs(source.graph)]
    results = Lifter(opset, source.functions).graph(b, source.graph, inputs)
    for declared, result in zip(source.graph.outputs, results):
        output = b.output(result, declared.name)
        output.type, output.shape = declared.type, declared.shape
    program.remove_dead(reversed(b.created))
    program.named.update(value for node in program.graph for value in node.outputs)
    program.reserve_names()
    program.analysis.revisit_extremes(program.graph)
    return program


def lift_checked(
    source: Source,
    target: Target,
    request: ShapeRequest,
    fuel: int | None = None,
    declarations: Sequence[ir.Value] | None = None,
) -> Program:
    """Refuse ranges that the graph does not accept. Only a program that ignores them can say what would work."""
    program = lift(source, target, request, fuel, declarations)
    if program.inputs.seem_refused():
        doubted = attrs.evolve(program.inputs.request, is_fact=False)
        lift(source, request=doubted, declarations=declarations).inputs.profiles()
    return program


def _is_unchanged(op: str, opset: int) -> bool:
    """Whether an operator of an opset that is too old means the same in the oldest one supported."""
    schema = schema_of(op, OLDEST_OPSET)
    return schema is not None and schema.since <= opset


def free_inputs(source: Source) -> list[ir.Value]:
    """The inputs that are fed at run time, as the file declares them."""
    return [value for value in source.inputs if value.name not in source.fixed]
