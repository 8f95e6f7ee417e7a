"""Outputs by which a network says that its results are wrong. Each counts the elements that break a requirement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis.context import known
from trtc.errors import TrtcError
from trtc.ir.dtypes import F32
from trtc.ir.nodes import attribute, describe, fresh_name, subgraphs
from trtc.lowering.exact_float import in_full_precision
from trtc.preconditions.requirement import Requirement, describe_problem
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.program import Program, Rewrite
from trtc.runtime.manifest import Flag
from trtc.stages.cuts import Cuts, Guards
from trtc.stages.partition import levels

RULE = "flag_precondition"


def add_flags(program: Program, guards: Guards, requirements: Sequence[Requirement]) -> None:
    """One flag for each kind of problem in each stage, however many nodes can have it."""
    if not requirements:
        return
    stages, alike = levels(program.graph), defaultdict(list)
    for each in requirements:
        alike[each.problem, each.unless_exact, stages[program.ancestor_in(program.graph, each.node).outputs[0]]].append(
            each
        )
    # All are described and built first, as bringing a count out of a loop replaces the loop.
    flags = [
        (describe_problem(program, group), group[0], [_build(program, each) for each in group])
        for group in alike.values()
    ]
    for reason, first, counts in flags:
        b = Builder(program, program.graph)
        taken = {each.name or "" for each in (*program.graph.inputs, *program.graph.outputs)}
        b.name = name = fresh_name("trtc_flag", taken)
        with in_full_precision(b):
            total = b.constant([0.0])  # Triton has no scalars
            for count in counts:
                total = b.Add(total, _in_main_graph(program, count))
        known(program.attached(Cuts)).extra_outputs.append(b.output(total, name))
        guards.flags.append(Flag(name, reason, first.help, list(first.unless_exact) or None))
    program.refresh()


def _build(program: Program, requirement: Requirement) -> ir.Value:
    program.record(Rewrite(RULE, describe(requirement.node)))
    b = Builder(program, known(requirement.node.graph))
    b.name = f"{requirement.node.name}/check"
    try:
        with in_full_precision(b):
            return _count(b, requirement.violations(b))
    except Decline as decline:
        problem = describe_problem(program, [requirement])
        raise TrtcError(f"for some inputs {problem}, and that cannot be checked: {decline}") from None


def _count(b: Builder, violations: ir.Value) -> ir.Value:
    """By sample, if it has the batch as its first axis, so that a server can still join requests."""
    ones, shape = b.Cast(violations, to=F32), b.fact(violations).shape
    batches = [sizes[0] for value in b.program.graph.inputs if (sizes := b.fact(value).shape)]
    if not shape or b.graph is not b.program.graph or not batches or shape[0] != batches[0]:
        return ones if shape == () else b.ReduceSum(ones, keepdims=0)
    return b.ReduceSum(ones, list(range(1, len(shape))), keepdims=0) if len(shape) > 1 else ones


def _in_main_graph(program: Program, count: ir.Value) -> ir.Value:
    while count.const_value is None and count.graph is not program.graph:
        assert isinstance(count.graph, ir.Graph)
        owner = program.analysis.owners[count.graph]
        count = _out_of_branch(program, owner, count) if owner.op_type == "If" else _out_of_loop(program, owner, count)
    return count


def _out_of_branch(program: Program, node: ir.Node, count: ir.Value) -> ir.Value:
    for graph in subgraphs(node):
        b = Builder(program, graph)
        b.output(count if graph is count.graph else b.constant(0.0))
    node.resize_outputs(len(node.outputs) + 1)
    program.analysis.infer(node)
    return node.outputs[-1]


def _out_of_loop(program: Program, node: ir.Node, count: ir.Value) -> ir.Value:
    """Added up in one more carried value, which comes after the others."""
    (body,), is_loop = subgraphs(node), node.op_type == "Loop"
    position = len(body.inputs) - attribute(node, "num_scan_inputs", 0)
    carried = position - 2 if is_loop else position
    b, so_far = Builder(program, body), ir.Value(type=ir.TensorType(F32), shape=ir.Shape([]))
    body.inputs.insert(position, so_far)
    b.output(b.full_precision(b.Add(so_far, count)))
    body.outputs.insert(position - 1 if is_loop else position, body.outputs.pop())

    inputs = [*node.inputs, *[None] * (position - len(node.inputs))]
    inputs.insert(position, b.constant(0.0))
    longer = ir.Node("", node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs) + 1)
    longer.name, program.sources[longer] = node.name, program.sources[node]
    known(node.graph).insert_before(node, longer)
    node.attributes.clear()  # the body has a new owner
    program.analysis.infer(longer)
    results = list(longer.outputs)
    total = results.pop(carried)
    for old, new in zip(node.outputs, results):
        new.name = old.name
        program.replace(old, new)
    program.remove_dead([node])
    return total
