"""What TensorRT-RTX 1.7 parses inside the branches of an If, and then fails on with an internal error or a crash."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.dims import Origin
from trtc.analysis.ops.control import runs_every_trip
from trtc.ir.nodes import captures, is_anchor, operand, operands, subgraphs, use_count, walk
from trtc.ir.traits import READS_SHAPE
from trtc.targets.limits.predicates import Limit, rtx
from trtc.targets.limits.shapes import shape_operands


def _inside(node: ir.Node, *ops: str) -> Iterator[ir.Node]:
    return (each for graph in subgraphs(node) for each in walk(graph) if not ops or each.op_type in ops)


def _is_data(site: Site, value: ir.Value) -> bool:
    return site.analysis.fact(value).origin == Origin.DATA


def _uses_more_than_data(site: Site, loop: ir.Node) -> bool:
    """The builder places a layer in a branch by the data that reaches it, and none reaches these parts of a loop."""
    (body,), states = subgraphs(loop), loop.inputs
    if loop.op_type == "Loop":
        trips, states = operand(loop, 0), states[2:]
        if use_count(body.inputs[0]) or (trips and trips.const_value is None and not runs_every_trip(loop)):
            return True
    if not all(value and _is_data(site, value) for value in states):
        return True
    working = (node for node in walk(body) if not is_anchor(node) and _is_data(site, node.outputs[0]))
    read = (value for node in working for value in operands(node) if value not in shape_operands(node))
    return any(value.const_value is None and not _is_data(site, value) for value in read)


def _holds_fragile_loop(site: Site) -> bool:
    loops = list(_inside(site.node, "Loop", "Scan"))
    return bool(loops) and (any(_inside(site.node, "Range")) or any(_uses_more_than_data(site, each) for each in loops))


def _holds_dynamic_if(site: Site) -> bool:
    results = (value for node in _inside(site.node, "If") for value in node.outputs)
    return any(site.analysis.fact(value).static_shape is None for value in results)


def _holds_varying_top_k(site: Site) -> bool:
    return any(operands(node)[1].const_value is None for node in _inside(site.node, "TopK"))


def _holds_dynamic_kernel(site: Site) -> bool:
    kernels = (operands(node)[1] for node in _inside(site.node, "Conv", "ConvTranspose"))
    return any(site.analysis.fact(value).static_shape is None for value in kernels)


def _slices_to_unread_size(site: Site) -> bool:
    bounds = (site.analysis.fact(value) for node in _inside(site.node, "Slice") for value in shape_operands(node))
    wanted = {each for fact in bounds if fact.origin < Origin.DATA for each in dims.symbols(*fact.content or ())}
    if not wanted:
        return False
    read = {value for node in _inside(site.node) if node.op_type not in READS_SHAPE for value in operands(node)}
    shapes = (site.analysis.fact(value).shape or () for value in captures(site.node) if value in read)
    return any(each.is_input for each in wanted.difference(*(dims.symbols(*shape) for shape in shapes)))


# fmt: off
LIMITS = (
    Limit("If", rtx, _holds_fragile_loop,
          "the build fails on a Loop or Scan in a branch that uses a counter, a constant initial value or shapes"),
    Limit("If", rtx, _holds_dynamic_if, "the build fails on a nested If whose outputs have dynamic shapes"),
    Limit("If", rtx, _holds_varying_top_k, "the build fails on a TopK in a branch unless K is a constant"),
    Limit("If", rtx, _holds_dynamic_kernel,
          "the builder crashes on a Conv or ConvTranspose in a branch whose weights have a dynamic shape"),
    Limit("If", rtx, _slices_to_unread_size,
          "the builder crashes on a Slice in a branch whose bounds use a dimension that no tensor read there has"),
)
# fmt: on
