"""Merging Slices: one after another into a single Slice, side by side into a Split, and into the sort above them."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import MAX_SIZE
from trtc.analysis.ops.indexing import FAR
from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, constant_of, operands, producer, use_count
from trtc.lowering.tensor_ops import slice_operands, slice_range, sliced
from trtc.pass_manager.manager import Pass
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit, Program


@simplify("Slice", fed_by=["Slice"], example="(x: f32[n, 6]) => sliced(sliced(x, 1, 1, 5), 1, 1, -1)")
def slice_of_slice(b: Edit, node: ir.Node) -> Results:
    """Two Slices are one, if they cut different axes or the same axis at known places."""
    inner = producer(node.inputs[0], "Slice")
    if inner is None or use_count(inner.outputs[0]) > 1:
        return None
    first, second = slice_range(b, inner.outputs[0]), slice_range(b, node.outputs[0])
    if first and second and first.axis == second.axis:
        return sliced(b, inner.inputs[0], first.axis, first.start + second.start, first.start + second.end)
    starts, ends, axes, steps = zip(*zip(*slice_operands(b, inner)), *zip(*slice_operands(b, node)))
    if len(set(axes)) < len(axes) or not dims.follows_inputs(*starts, *ends, *steps):
        return None
    # Beside computed bounds, a constant has to fit TensorRT's 32-bit shape arithmetic.
    bounds = ([min(max(x, -FAR), MAX_SIZE) if isinstance(x, int) else x for x in each] for each in (starts, ends))
    return b.Slice(inner.inputs[0], *bounds, list(axes), list(steps))


@simplify("TopK", example="(x: f32[n, 60]) => sliced(TopK(x, [60])[1], 1, 1, 5)")
def partial_sort(b: Edit, node: ir.Node) -> Results:
    """A sort of which only the front is read, as in `argsort()[:, :k]`, need not order the rest."""
    x, k = operands(node)
    readers = dict.fromkeys(each for value in node.outputs for each, _ in value.uses())
    count, axis = b.fact(k).content, attribute(node, "axis") % len(b.shape(x))
    if count is None or not attribute(node, "sorted") or any(each.is_graph_output() for each in node.outputs):
        return None
    most = max((_front_read(b, each, node, axis) for each in readers), default=0)
    if not 0 < most < min(dims.largest(count[0]), FAR):
        return None
    b.only_moves = not b.program.is_legal(node)
    fewer = dict(zip(node.outputs, b.copy(node, [x, [dims.minimum(count[0], most)]])))
    for each in readers:  # their other operands may be computed further down, so they are built again here
        front, (result,) = fewer[operands(each)[0]], each.outputs
        if each.op_type == "Slice":
            b.replace(result, b.Slice(front, *slice_operands(b, each)))
        elif each.op_type == "Gather":
            b.replace(result, b.copy(each, [front, each.inputs[1]])[0])
        else:
            b.replace(result, b.constant(b.fact(result).content, I64))
    return None


def _front_read(b: Edit, reader: ir.Node, sort: ir.Node, axis: int) -> int:
    """How many elements at the front of the sorted axis decide the reader's result."""
    if [each for each in reader.inputs if each in sort.outputs] != [reader.inputs[0]]:
        return FAR
    if reader.op_type == "Shape" and b.fact(reader.outputs[0]).content is not None:
        return 0
    if reader.op_type == "Gather" and attribute(reader, "axis") % len(b.shape(reader.inputs[0])) == axis:
        places = constant_of(reader.inputs[1])
        return FAR if places is None or not places.size or places.min() < 0 else int(places.max()) + 1
    for start, end, own, step in zip(*slice_operands(b, reader)) if reader.op_type == "Slice" else ():
        if own == axis and all(dims.at_most(*pair) for pair in ((0, start), (1, end), (1, step))):
            return dims.largest(end)
    return FAR


@attrs.frozen
class SlicesIntoSplit(Pass):
    """Slices that partition a static axis become a Split, for which the parser builds far less shape arithmetic.

    It is a pass so that it comes after every pattern that looks for a Slice.
    """

    group = "slices"

    def run(self, program: Program) -> None:
        for node in program.nodes("Slice"):
            with program.edit(node, "slices_into_split") as edit:
                _split(edit, node)
                edit.require_legal()


def _split(b: Edit, first: ir.Node) -> None:
    """Slices are visited in order, so a Split put before the first of a group is above them all."""
    x, own = operands(first)[0], slice_range(b, first.outputs[0])
    readers = {each for each, at in x.uses() if each.op_type == "Slice" and at == 0 and each.graph is first.graph}
    if own is None or len(readers) < 2:
        return
    cuts = [(cut, each) for each in readers if (cut := slice_range(b, each.outputs[0])) and cut.axis == own.axis]
    cuts.sort(key=lambda pair: pair[0].start)
    edges = [0, *(cut.end for cut, _ in cuts)]
    is_partition = all(edge == cut.start < cut.end for edge, (cut, _) in zip(edges, cuts))
    if len(cuts) > 1 and is_partition and edges[-1] == b.shape(x)[own.axis]:
        parts = b.ops("Split", len(cuts), [x, [cut.end - cut.start for cut, _ in cuts]], {"axis": own.axis})
        for (_, each), part in zip(cuts, parts):
            b.replace(each.outputs[0], part)
