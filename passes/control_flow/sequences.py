"""Sequences become tensors.

Every sequence is brought to one of two forms, from which its readers take tensors: a SequenceConstruct if its length is
a number, and otherwise a SplitToSequence. The form is dead once no reader is left.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.ops.control import returned
from trtc.ir.dtypes import F32, I64
from trtc.ir.nodes import attribute, operand, operands, producer, use_count
from trtc.lowering.subgraphs import Loop, concatenate, inline, make_loop, stack
from trtc.lowering.tensor_ops import mirrored, moved, sliced
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_MAX_LISTED = 1024  # the longest split that is written out part by part


@legalize("SequenceLength", example="(x: f32[n]) => SequenceLength(SplitToSequence(x, 2))")
def sequence_length(b: Edit, node: ir.Node) -> Results:
    """A sequence's length follows from how it was made."""
    return b.constant(_length(b, node.inputs[0]), I64)


@legalize("SequenceAt", example="(x: f32[n, 3]) => SequenceAt(SplitToSequence(x), -1)")
def sequence_at(b: Edit, node: ir.Node) -> Results:
    """An element of a sequence is one of the tensors listed, a part of the one split, or a row of their stack."""
    sequence, position = operands(node)
    index, split = b.fact(position).ints, producer(sequence, "SplitToSequence")
    if index is None:
        return b.Gather(_stacked(b, sequence), b.reshape(position, ()))
    length = _length(b, sequence)
    if isinstance(length, int) and not -length <= index[0] < length:
        raise Decline(f"position {index[0]} is outside a sequence of {length}")
    return _part(b, split, index[0] + length if index[0] < 0 else index[0]) if split else listed(b, sequence)[index[0]]


@legalize("ConcatFromSequence", example="(x: f32[n, 3]) => ConcatFromSequence(SplitToSequence(x), axis=1)")
def concat_from_sequence(b: Edit, node: ir.Node) -> Results:
    """Joining a sequence is a Concat, or a rearrangement of its stack."""
    sequence, axis, adds_axis = operands(node)[0], attribute(node, "axis"), attribute(node, "new_axis")
    if split := producer(sequence, "SplitToSequence"):
        rank = len(b.shape(split.inputs[0]))
        if not adds_axis and _keeps_axis(b, split) and axis % rank == attribute(split, "axis") % rank:
            return split.inputs[0]
        if _is_even(b, split):
            stacked = _stacked(b, sequence)
            return moved(b, stacked, 0, axis) if adds_axis else concatenate(b, stacked, axis)
    if not (parts := listed(b, sequence)):
        raise Decline("the sequence is empty")
    return stack(b, parts, axis) if adds_axis else b.Concat(*parts, axis=axis)


@legalize(
    "SequenceInsert",
    "SequenceErase",
    example="(x: f32[n, 3]) => SequenceAt(SequenceErase(SplitToSequence(x, axis=1), 0), 0)",
)
def edit_sequence(b: Edit, node: ir.Node) -> Results:
    """Inserting into or erasing from a known sequence gives another."""
    sequence, inserts = operands(node)[0], node.op_type == "SequenceInsert"
    length, position = _length(b, sequence), operand(node, 1 + inserts)
    index = length - (not inserts) if position is None else b.ints(position)[0]
    start = index + length if isinstance(index, int) and index < 0 else index
    end, added = start + (not inserts), operands(node)[1 : 1 + inserts]
    if dims.at_most(0, start) is False or dims.at_most(end, length) is False:
        raise Decline(f"position {index} is outside a sequence of {length}")
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int) and length <= _MAX_LISTED:
        parts = listed(b, sequence)
        return _construct(b, [*parts[:start], *added, *parts[end:]], b.fact(sequence).dtype)
    rows = _stacked(b, sequence)
    pieces = [sliced(b, rows, 0, 0, start), *(stack(b, [each]) for each in added), sliced(b, rows, 0, end, length)]
    return _unstacked(b, pieces)


@legalize(
    "SequenceMap", example="(x: f32[n]) => SequenceAt(SequenceMap(SplitToSequence(x), body={e: f32 => Neg(e)}), -1)"
)
def sequence_map(b: Edit, node: ir.Node) -> Results:
    """Mapping over a sequence is a copy of the body for each element, or a Loop over their stack."""
    body, given, length = attribute(node, "body"), operands(node), _length(b, node.inputs[0])
    if isinstance(length, int) and length <= _MAX_LISTED:
        columns = [[value] * length if b.fact(value).is_tensor else listed(b, value) for value in given]
        rows = [inline(b, body, *row) for row in zip(*columns)]
        return [_construct(b, [row[i] for row in rows], value.dtype or F32) for i, value in enumerate(body.outputs)]
    stacks = {value: _stacked(b, value) for value in given if not b.fact(value).is_tensor}

    def step(inner: Builder, iteration: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
        row = [inner.Gather(stacks[value], iteration) if value in stacks else value for value in given]
        return [inner.constant(True), *inline(inner, body, *row)]

    return [b.SplitToSequence(each, keepdims=0) for each in make_loop(b, b.constant(length, I64), None, [], step)]


@legalize(
    "Loop",
    example="""(x: f32[n]) =>
        SequenceAt(Loop(3, true, SequenceEmpty(), body={i, go, s => go, SequenceInsert(s, x)}), 2)""",
)
def appended_sequence(b: Edit, node: ir.Node) -> Results:
    """A sequence that a Loop only appends or prepends to is a scan output."""
    loop = Loop.of(node)
    for index, value in enumerate(loop.body.inputs[2:]):
        appended = inserted(b, value, returned(loop.body, index + 1), at_front=False)
        if added := appended or inserted(b, value, returned(loop.body, index + 1), at_front=True):
            break
    else:
        return None
    results, stacked = loop.collect(b, index, lambda inner, copy: stack(inner, [*map(copy, added)]))
    shapes = {b.shape(each) for each in added}
    if len(shapes) > 1 or dims.origin_of(*shapes) == dims.Origin.DATA:
        raise Decline("the tensors that it appends may differ in shape")
    earlier = [_stacked(b, loop.initial[index])] if _length(b, loop.initial[index]) != 0 else []
    later = concatenate(b, stacked, 0)
    pieces = [*earlier, later] if appended else [mirrored(b, later, 0), *earlier]
    results[index] = _unstacked(b, pieces)
    return results


def inserted(b: Builder, sequence: ir.Value, result: ir.Value, at_front: bool) -> list[ir.Value]:
    """What is added at one end of `sequence` to make `result`; nothing if more than that is done with either."""
    tensors: list[ir.Value] = []
    while use_count(result) == 1 and (insert := producer(result, "SequenceInsert")):
        position = operand(insert, 2)
        if b.fact(position).ints != (0,) if at_front else position is not None:
            return []
        result, tensor = operands(insert)[:2]
        tensors.insert(0, tensor)
    return tensors if result is sequence and use_count(sequence) == 1 else []


def _form(sequence: ir.Value | None) -> ir.Node:
    if (node := producer(sequence, "SequenceConstruct", "SequenceEmpty", "SplitToSequence")) is None:
        raise Decline("the sequence's elements are known only at run time")
    return node


def _length(b: Builder, sequence: ir.Value | None) -> Dim:
    node = _form(sequence)
    if node.op_type != "SplitToSequence":
        return len(node.inputs)
    sizes = _sizes(b, node)
    return len(sizes) if isinstance(sizes, tuple) else dims.ceil_div(_extent(b, node), sizes)


def listed(b: Builder, sequence: ir.Value) -> list[ir.Value]:
    node, length = _form(sequence), _length(b, sequence)
    if node.op_type != "SplitToSequence":
        return operands(node)
    if not isinstance(length, int) or length > _MAX_LISTED:
        raise Decline(f"the sequence has {length} tensors, which may differ in shape")
    return [_part(b, node, index) for index in range(length)]


def _stacked(b: Builder, sequence: ir.Value) -> ir.Value:
    """The elements along a new first axis."""
    node = _form(sequence)
    if node.op_type != "SplitToSequence" or not _is_even(b, node):
        parts = listed(b, sequence)
        if len({b.shape(part) for part in parts}) != 1:
            raise Decline("the sequence is empty, or its tensors may differ in shape")
        return stack(b, parts)
    whole, shape, length = operands(node)[0], b.shape(node.inputs[0]), _length(b, sequence)
    axis = attribute(node, "axis") % len(shape)
    if _keeps_axis(b, node) and not isinstance(size := _sizes(b, node), tuple):
        whole = b.reshape(whole, [*shape[:axis], length, size, *shape[axis + 1 :]])
    return moved(b, whole, axis, 0)


def _unstacked(b: Builder, stacks: Sequence[ir.Value]) -> ir.Value:
    """The sequence of the rows of all these tensors."""
    if len({b.shape(each)[1:] for each in stacks}) > 1:
        raise Decline("the tensors of the sequence may differ in shape")
    return b.SplitToSequence(b.Concat(*stacks, axis=0), keepdims=0)


def _construct(b: Builder, parts: Sequence[ir.Value], dtype: ir.DataType) -> ir.Value:
    return b.SequenceConstruct(*parts) if parts else b.SequenceEmpty(dtype=dtype)


def _extent(b: Builder, split: ir.Node) -> Dim:
    return b.shape(split.inputs[0])[int(attribute(split, "axis"))]


def _keeps_axis(b: Builder, split: ir.Node) -> bool:
    """ONNX says that sizes override `keepdims`. But PyTorch's `unbind` gives a scalar 1, and onnxruntime obliges."""
    return bool(attribute(split, "keepdims")) or _sizes(b, split) != 1


def _sizes(b: Builder, split: ir.Node) -> Dim | tuple[Dim, ...]:
    """The size of every part but perhaps the last, or a size for each."""
    if (given := operand(split, 1)) is None:
        return 1
    if (array := given.const_value) is not None and array.shape:
        return tuple(array.numpy().tolist())
    if (bounds := b.fact(given).bounds) and bounds[0] == bounds[1] > 0:
        return int(bounds[0])
    if (content := b.fact(given).content) is None:
        raise Decline("the number of parts is unknown")
    return content if b.shape(given) else content[0]


def _is_even(b: Builder, split: ir.Node) -> bool:
    sizes = _sizes(b, split)
    return not isinstance(sizes, tuple) and _extent(b, split) % sizes == 0


def _part(b: Builder, split: ir.Node, index: Dim) -> ir.Value:
    whole, axis, sizes = split.inputs[0], attribute(split, "axis"), _sizes(b, split)
    if not _keeps_axis(b, split):
        return b.Gather(whole, b.constant(index, I64), axis=axis)
    if not isinstance(sizes, tuple):
        return b.Slice(whole, [index * sizes], [(index + 1) * sizes], [axis])
    assert isinstance(index, int)
    start = sum(sizes[:index])
    return b.Slice(whole, [start], [start + sizes[index]], [axis])
