"""Lifting a model with the batch that the user asked for."""

from __future__ import annotations

import attrs

from trtc.analysis.dims import as_symbol
from trtc.analysis.parallel_axes import has_lanes
from trtc.batch.inputs import BatchAxes
from trtc.batch.rebuild import rebuild
from trtc.batch.stacked_reference import DYNAMIC_BATCH, Stacking
from trtc.errors import UsageError
from trtc.onnx_io.evaluate import evaluate_node
from trtc.onnx_io.lift import free_inputs, lift, lift_checked
from trtc.onnx_io.load import Source
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.diagnosis import Survey
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.patterns import ANY_OP
from trtc.rewrite.program import Program, Rewrite
from trtc.targets import Target


def lift_with_batch(
    source: Source, target: Target, request: ShapeRequest, pipeline: PassManager, fuel: int | None = None
) -> tuple[Program, Survey | None]:
    """A program with the batch of `request`, whatever the file fixes; and, if it had to be rebuilt, what it was."""
    declared = free_inputs(source)
    batch = BatchAxes.find(declared, request)
    exported = batch.exported
    if exported is None:
        program = lift(source, target, batch.ranged(request), fuel)
        if not program.inputs.seem_refused():
            return program, None
        if (exported := _only_batch(source, batch, request)) is None:
            return lift_checked(source, target, batch.ranged(request), fuel), None
    if exported < 1:
        raise UsageError("--batch: the model's first axis is empty")

    made_dynamic = batch.made_dynamic(declared)
    original = lift_checked(source, target, batch.pinned(request, exported), declarations=made_dynamic)
    survey = Survey.of(original)
    _decompose(original, pipeline)
    program = Program(source.model, target, evaluate_node, fuel)
    program.graph.inputs.extend(program.inputs.declare(made_dynamic, batch.ranged(request)))
    outputs = rebuild(original, program, batch.axes, exported)
    program.journal += [*original.journal, Rewrite(DYNAMIC_BATCH, "the inputs")]
    program.preconditions |= original.preconditions
    shared = [f'all samples share the input "{value.name}"' for value in made_dynamic if value.name not in batch.axes]
    program.preconditions |= dict.fromkeys(shared)
    _keep_ceilings(original, program)
    program.attach(Stacking(exported, batch.axes, outputs))
    return program, survey


def _decompose(original: Program, pipeline: PassManager) -> None:
    """Rewrite only the operators that samples cannot be followed through: other rules may exploit the fixed batch."""
    specific = (each for each in pipeline.patterns if ANY_OP not in each.roots or each.group == "plugins")
    patterns = [each for each in specific if not any(map(has_lanes, each.roots))]
    PassManager(patterns, [each for each in pipeline.passes if each.goes_first(original)]).run(original)
    original.refresh()


def _only_batch(source: Source, batch: BatchAxes, request: ShapeRequest) -> int | None:
    """The one size that works, where the file calls the batch dynamic and the graph has it baked in."""
    program = lift(source, request=attrs.evolve(request, is_fact=False, further=(), min={}, opt={}, max={}, dims={}))
    ranges = program.inputs.choose()
    for value in (value for value in program.graph.inputs if value.name in batch.axes):
        symbol = as_symbol((program.fact(value).shape or ())[batch.axes[value.name or ""]])
        if symbol is not None and ranges[symbol].min == ranges[symbol].max:
            return ranges[symbol].min
    return None


def _keep_ceilings(original: Program, program: Program) -> None:
    ceilings = {symbol.name: requested.ceiling for symbol, requested in original.inputs.symbols.items()}
    for symbol, requested in program.inputs.symbols.items():
        program.inputs.symbols[symbol] = attrs.evolve(requested, ceiling=ceilings.get(symbol.name))
