"""Slices of what was just joined, padded or sliced, as a chain of slice assignments leaves them."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import MAX_SIZE, Dim
from trtc.analysis.ops.indexing import FAR, slice_extent
from trtc.ir.nodes import attribute, operands, producer, use_count
from trtc.lowering.tensor_ops import slice_operands
from trtc.pass_manager.manager import Pass
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit, Program


@attrs.frozen
class _Cut:
    """A Slice along one axis with a step of 1, and bounds that lie within the axis."""

    axis: int
    start: int
    end: int


@simplify("Slice")
def idle_slice_axes(b: Edit, node: ir.Node) -> Results:
    """A Slice need not name the axes that it keeps whole."""
    before, after = b.shape(node.inputs[0]), b.shape(node.outputs[0])
    cuts = list(zip(*slice_operands(b, node)))
    busy = [cut for cut in cuts if before[cut[2]] != after[cut[2]] or cut[3] != 1]
    return b.Slice(node.inputs[0], *map(list, zip(*busy))) if 0 < len(busy) < len(cuts) else None


@simplify("Slice", fed_by=["Concat"])
def slice_of_concat(b: Edit, node: ir.Node) -> Results:
    """A Slice along a Concat's axis needs only the operands that it reaches."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or (cut := _cut(b, node)) is None:
        return None
    if attribute(concat, "axis") % len(b.shape(node.inputs[0])) != cut.axis:
        return None
    parts, offset = [], 0
    for part in operands(concat):
        length = _static(b.shape(part)[cut.axis])
        start, end = max(cut.start - offset, 0), min(cut.end - offset, length)
        if start < end:
            parts.append(part if end - start == length else b.Slice(part, [start], [end], [cut.axis]))
        offset += length
    if len(parts) > 1 and use_count(concat.outputs[0]) > 1:
        raise Decline("the Concat would be computed twice")
    return b.Concat(*parts, axis=cut.axis) if parts else None


@simplify("Slice", fed_by=["Pad"])
def slice_of_pad(b: Edit, node: ir.Node) -> Results:
    """A Slice that leaves out the padding along its axis needs none there."""
    pad = producer(node.inputs[0], "Pad")
    if pad is None or len(pad.inputs) > 3 or use_count(pad.outputs[0]) > 1 or (cut := _cut(b, node)) is None:
        return None
    x, pads = operands(pad)[0], list(b.ints(pad.inputs[1]))
    rank, length = len(pads) // 2, _static(b.shape(x)[cut.axis])
    before, after = pads[cut.axis] - cut.start, cut.end - pads[cut.axis] - length
    if attribute(pad, "mode") != "constant" or min(before, after) < 0 or min(pads) < 0:
        return None
    pads[cut.axis], pads[rank + cut.axis] = before, after
    return b.copy(pad, [x, pads, *pad.inputs[2:]])


@simplify("Slice", fed_by=["Slice"])
def slice_of_slice(b: Edit, node: ir.Node) -> Results:
    """Two Slices are one, if they cut different axes or the same axis at known places."""
    inner = producer(node.inputs[0], "Slice")
    if inner is None or use_count(inner.outputs[0]) > 1:
        return None
    first, second = _cut(b, inner), _cut(b, node)
    if first and second and first.axis == second.axis:
        return b.Slice(inner.inputs[0], [first.start + second.start], [first.start + second.end], [first.axis])
    starts, ends, axes, steps = zip(*zip(*slice_operands(b, inner)), *zip(*slice_operands(b, node)))
    if len(set(axes)) < len(axes) or not dims.follows_inputs(*starts, *ends, *steps):
        return None
    # Beside computed bounds, a constant has to fit TensorRT's 32-bit shape arithmetic.
    bounds = ([_within_32_bits(bound) for bound in each] for each in (starts, ends))
    return b.Slice(inner.inputs[0], *bounds, list(axes), list(steps))


@attrs.frozen
class SlicesIntoSplit(Pass):
    """Slices that share out a static axis become a Split, for which the parser builds far less shape arithmetic.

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
    x, own = operands(first)[0], _cut(b, first)
    readers = {each for each in x.consumers() if each.op_type == "Slice" and each.graph is first.graph}
    if own is None or len(readers) < 2:
        return
    cuts = [(cut, each) for each in readers if each.inputs[0] is x and (cut := _cut(b, each)) and cut.axis == own.axis]
    cuts.sort(key=lambda pair: pair[0].start)
    edges = [0, *(cut.end for cut, _ in cuts)]
    is_partition = all(edge == cut.start < cut.end for edge, (cut, _) in zip(edges, cuts))
    if len(cuts) > 1 and is_partition and edges[-1] == b.shape(x)[own.axis]:
        parts = b.ops("Split", len(cuts), [x, [cut.end - cut.start for cut, _ in cuts]], {"axis": own.axis})
        for (_, each), part in zip(cuts, parts):
            b.replace(each.outputs[0], part)


def _within_32_bits(bound: Dim) -> Dim:
    return min(max(bound, -FAR), MAX_SIZE) if isinstance(bound, int) else bound


def _cut(b: Edit, node: ir.Node) -> _Cut | None:
    starts, ends, axes, steps = slice_operands(b, node)
    if steps != [1]:
        return None
    extent = slice_extent(b.shape(node.inputs[0])[axes[0]], starts[0], ends[0], 1)
    start, count = extent or (None, None)
    return _Cut(axes[0], start, start + count) if isinstance(start, int) and isinstance(count, int) else None


def _static(size: Dim) -> int:
    if not isinstance(size, int):
        raise Decline("the axis has no static length")
    return size
