"""Giving the inputs and outputs of a graph types that the target has. The runtime converts to and from those."""

from __future__ import annotations

import itertools

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import F32, LIMITS, U8, dtype_name, fits
from trtc.ir.nodes import describe, operands, subgraphs
from trtc.lowering.promotion import carrier_of, is_missing, narrowed, widened
from trtc.pass_manager.manager import Pass
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program, Rewrite

_RULE = "widen_boundary"


@attrs.frozen
class WidenBoundaries(Pass):
    """Give the inputs and outputs of the model, and of each If, Loop and Scan, a type that the target has."""

    group = "boundary_types"

    def run(self, program: Program) -> None:
        if program.target is None:
            return
        b = Builder(program, program.graph)
        for value in program.graph.inputs:
            stays = program.fact(value).dtype == U8 and program.target.has_uint8_boundary
            if _needs_carrier(b, value) and not stays:
                _announce(b, "input", value)
                _retype(program, value, next(iter(program.graph)))
            elif stays:
                _convert_outside_bodies(program, value)
        for value in program.graph.outputs:
            if _needs_carrier(b, value):
                _widen_output(program, value)
        for node in program.nodes("If", "Loop", "Scan"):
            edges = [value for graph in subgraphs(node) for value in (*graph.inputs, *graph.outputs)]
            if any(_needs_carrier(b, value) for value in edges) and all(b.fact(each).is_tensor for each in edges):
                _widen_control_flow(program, node)


def _needs_carrier(b: Builder, value: ir.Value) -> bool:
    return b.fact(value).is_tensor and is_missing(b, b.fact(value).dtype)


def _announce(b: Builder, role: str, value: ir.Value) -> None:
    dtype = b.fact(value).dtype
    b.program.record(Rewrite(_RULE, f'{role} "{value.name}"', legalizes=True))
    b.program.original_dtypes[value.name or ""] = dtype
    note = f'the network\'s {role} "{value.name}" is {dtype_name(carrier_of(b, dtype))}, not {dtype_name(dtype)}'
    b.program.preconditions[f"{note}; trtc's runtime converts it, and any other must"] = None


def _convert_outside_bodies(program: Program, value: ir.Value) -> None:
    """A uint8 input must become a float before a branch or a loop reads it."""
    if nested := [use for use in value.uses() if use.node.graph is not program.graph]:
        program.record(Rewrite(_RULE, f'input "{value.name}"', legalizes=True))
        b = Builder(program, program.graph, next(iter(program.graph)))
        converted = narrowed(b, b.Cast(value, to=F32), U8, lossless=True)
        for reader, index in nested:
            _set_operand(program, reader, index, converted)


def _widen_output(program: Program, output: ir.Value) -> None:
    anchor = output.producer()
    assert anchor is not None and program.target is not None
    b, (source,) = Builder(program, program.graph, anchor), operands(anchor)
    if b.fact(source).dtype != U8 or not program.target.has_uint8_boundary or source.const_value is not None:
        _announce(b, "output", output)
        _set_operand(program, anchor, 0, widened(b, source))
    elif not all(map(program.is_legal, (anchor, source.producer() or anchor))) and not _is_from_float(b, source):
        program.record(Rewrite(_RULE, f'output "{output.name}"', legalizes=True))
        _set_operand(program, anchor, 0, narrowed(b, b.Cast(source, to=F32), U8, lossless=True))


def _is_from_float(b: Builder, value: ir.Value) -> bool:
    cast = value.producer()
    return cast is not None and cast.op_type == "Cast" and b.fact(cast.inputs[0]).dtype == F32


def _widen_control_flow(program: Program, node: ir.Node) -> None:
    assert node.graph is not None
    b = Builder(program, node.graph, node)
    program.record(Rewrite(_RULE, describe(node), legalizes=True))
    inputs = [value for graph in subgraphs(node) for value in graph.inputs if _needs_carrier(b, value)]
    following = next(after for each, after in itertools.pairwise(node.graph) if each is node)
    for value in filter(lambda value: _needs_carrier(b, value), node.outputs):
        _retype(program, value, following)
    for value in inputs:
        _retype(program, value, next(iter(value.graph or ())))
    anchors = [value.producer() for graph in subgraphs(node) for value in graph.outputs]
    for reader in filter(None, (*anchors, node)):
        for index, operand in enumerate(reader.inputs):
            if operand is not None and reader.graph is not None and _needs_carrier(b, operand):
                _set_operand(program, reader, index, widened(Builder(program, reader.graph, reader), operand))
    program.refresh()


def _retype(program: Program, value: ir.Value, before: ir.Node) -> None:
    """Make `value` of its carrier's type, with a cast back for its readers."""
    assert before.graph is not None
    b, fact, readers = Builder(program, before.graph, before, folds=False), program.fact(value), value.uses()
    carrier = carrier_of(b, fact.dtype)
    by_value = fact.dtype in LIMITS and fits(LIMITS[fact.dtype], carrier)
    value.type = ir.TensorType(carrier)
    bounds, content = (fact.value_range, fact.content) if by_value else (None, None)
    program.analysis.set_fact(value, attrs.evolve(fact, dtype=carrier, bounds=bounds, content=content))
    original = narrowed(b, value, fact.dtype, lossless=True)
    for reader, index in readers:
        _set_operand(program, reader, index, original)
    program.remove_dead(b.created)


def _set_operand(program: Program, node: ir.Node, index: int, value: ir.Value) -> None:
    old = node.inputs[index]
    node.replace_input_with(index, value)
    program.analysis.invalidate(node)
    if old is not None and (source := old.producer()) is not None:
        program.remove_dead([source])
