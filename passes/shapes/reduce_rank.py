"""Computing at a lower rank, by merging the adjacent axes that an operator treats alike.

Each result is reshaped back to its own shape. A Reshape of a Reshape is one, so no tensor of too high a rank is left.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.nodes import attribute, operand, operands
from trtc.ir.traits import ELEMENTWISE, REDUCTIONS
from trtc.lowering.tensor_ops import rank_of, transposed
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.targets.legality import MAX_RANK


def _too_high(b: Edit, node: ir.Node) -> bool:
    return any((b.fact(value).rank or 0) > MAX_RANK for value in (*operands(node), *node.outputs))


def _runs(roles: Sequence[Hashable]) -> list[list[int]]:
    """The axes, in runs of one role."""
    return [list(run) for _, run in itertools.groupby(range(len(roles)), roles.__getitem__)]


def _merged(shape: Sequence[Dim], runs: Sequence[Sequence[int]]) -> list[Dim]:
    return [dims.product(shape[axis] for axis in run) for run in runs]


def _three_sizes(shape: Sequence[Dim], axis: int) -> list[Dim]:
    return [dims.product(shape[:axis]), shape[axis], dims.product(shape[axis:][1:])]


def _around(b: Edit, x: ir.Value, axis: int) -> ir.Value:
    return b.reshape(x, _three_sizes(b.shape(x), axis))


@legalize("Transpose", example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => Transpose(x)")
def transpose_at_lower_rank(b: Edit, node: ir.Node) -> Results:
    """Merge the axes that stay together. If too many remain, bring them to the front one at a time."""
    if not _too_high(b, node):
        return None
    (x,), perm = operands(node), attribute(node, "perm")
    shape = b.shape(x)
    real = [axis for axis, size in enumerate(shape) if size != 1]
    wanted = [real.index(axis) for axis in perm or range(len(shape))[::-1] if axis in real]
    blocks = [[real[wanted[at]] for at in run] for run in _runs([axis - at for at, axis in enumerate(wanted)])]
    order = sorted(blocks)
    if len(blocks) <= MAX_RANK:
        x = transposed(b, b.reshape(x, _merged(shape, order)), map(order.index, blocks))
    else:
        for block in reversed(blocks):
            at, sizes = order.index(block), _merged(shape, order)
            x = transposed(b, b.reshape(x, _three_sizes(sizes, at)), (1, 0, 2))
            order.insert(0, order.pop(at))
    return b.reshape(x, b.shape(node.outputs[0]))


@legalize(*ELEMENTWISE, "Expand", example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => Add(x, [1, 2])")
def broadcast_at_lower_rank(b: Edit, node: ir.Node) -> Results:
    """Merge the axes along which the same operands are broadcast."""
    if not _too_high(b, node):
        return None
    result = b.shape(node.outputs[0])
    tensors = operands(node)[: 1 if node.op_type in ("Clip", "Expand") else None]
    shapes = [(1,) * (len(result) - rank_of(b, each)) + b.shape(each) for each in tensors]
    roles: list[Hashable] = []
    for axis, (size, *sizes) in enumerate(zip(result, *shapes)):
        role = tuple(each == 1 for each in sizes) if set(sizes) <= {1, size} else axis
        roles.append(roles[-1] if size == 1 and roles else role)
    if len(runs := _runs(roles)) > MAX_RANK:
        raise Decline("its operands broadcast along too many separate axes")
    lowered = [b.reshape(each, _merged(shape, runs)) for each, shape in zip(tensors, shapes)]
    rest = [_merged(result, runs)] if node.op_type == "Expand" else node.inputs[len(tensors) :]
    return b.reshape(b.copy(node, [*lowered, *rest])[0], result)


@legalize(*REDUCTIONS, example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => ReduceSum(x, [1, 4])")
def reduce_at_lower_rank(b: Edit, node: ir.Node) -> Results:
    """Merge the axes that are reduced together, and those that are kept together."""
    if not _too_high(b, node) or attribute(node, "noop_with_empty_axes"):
        return None
    shape = b.shape(node.inputs[0])
    axes = {axis % len(shape) for axis in (b.ints(node.inputs[1]) if operand(node, 1) else ())} or range(len(shape))
    if len(runs := _runs([axis in axes for axis in range(len(shape))])) > MAX_RANK:
        raise Decline("it reduces too many separate axes")
    reduced = [at for at, run in enumerate(runs) if run[0] in axes]
    (y,) = b.copy(node, [b.reshape(operands(node)[0], _merged(shape, runs)), reduced])
    return b.reshape(y, b.shape(node.outputs[0]))


@legalize(
    "Softmax",
    "Concat",
    "Split",
    "Gather",
    "TopK",
    "ArgMax",
    "ArgMin",
    example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => Softmax(x, axis=4)",
)
def one_axis_at_rank_three(b: Edit, node: ir.Node) -> Results:
    """Merge the axes before the operator's axis, and those after it."""
    x, *rest = operands(node)
    axis, selects = attribute(node, "axis"), node.op_type in ("TopK", "ArgMax", "ArgMin")
    fills_rank = node.op_type == "Gather" and rank_of(b, node.outputs[0]) == MAX_RANK
    if not (_too_high(b, node) or fills_rank or (selects and rank_of(b, x) not in (2, 3, 4))):
        return None
    if node.op_type == "Concat":
        rest = [_around(b, each, axis) for each in rest]
    elif node.op_type == "Gather":
        rest = [b.reshape(rest[0], [dims.product(b.shape(rest[0]))])]
    results = b.copy(node, [_around(b, x, axis), *rest], axis=1)
    return [b.reshape(new, b.shape(old)) for new, old in zip(results, node.outputs)]


@legalize("Slice", example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => Slice(x, [1, 0], [3, 1], [4, -1])")
def slice_at_rank_three(b: Edit, node: ir.Node) -> Results:
    """Slice one axis at a time, with the axes on each side of it merged."""
    if not _too_high(b, node):
        return None
    x, starts, ends = operands(node)[:3]
    shape, steps = list(b.shape(x)), operand(node, 4)
    for at, axis in enumerate(b.ints(node.inputs[3]) if operand(node, 3) else range(len(b.ints(starts)))):
        start, end, step = (each and b.Gather(each, [at]) for each in (starts, ends, steps))
        part = b.Slice(_around(b, x, axis), start, end, [1], step)
        shape[axis] = b.shape(part)[1]
        x = b.reshape(part, shape)
    return x


@legalize("Pad", "Tile", example="(x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => padded(x, 4, 1, 2)")
def grow_at_rank_three(b: Edit, node: ir.Node) -> Results:
    """Pad or repeat one axis at a time, with the axes on each side of it merged."""
    if not _too_high(b, node) or operand(node, 3):
        return None
    x, amounts = operands(node)[0], b.fact(node.inputs[1]).content
    if amounts is None:
        raise Decline("the amounts are unknown")
    shape, neutral = list(b.shape(x)), int(node.op_type == "Tile")
    for axis in range(len(shape)):
        if set(own := amounts[axis :: len(shape)]) != {neutral}:
            lowered = [each for amount in own for each in (neutral, amount, neutral)]
            (part,) = b.copy(node, [_around(b, x, axis), lowered, operand(node, 2)])
            shape[axis] = b.shape(part)[1]
            x = b.reshape(part, shape)
    return x
