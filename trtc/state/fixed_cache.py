"""A copy of a decoder whose caches have a fixed number of rows, so that no shape depends on how many are in use.

An axis of `past + k` elements is stored as `rows + k`: the past ones, then padding up to `rows`, then the other k. So
the Concat that appends to a cache stays as it is. `past` itself becomes data. Each node must be shown either to treat
the positions of such an axis separately, or to give the same result once the padding is filled with a neutral value.
Any other node declines the whole rewrite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.dims import Dim, Origin, Symbol
from trtc.analysis.facts import Shape
from trtc.analysis.ops.reduction import reduced_axes
from trtc.analysis.parallel_axes import follow
from trtc.ir.dtypes import FLOATS, I32, I64, LIMITS
from trtc.ir.nodes import attribute, constant_of, describe, is_anchor, operand, operands, producer, subgraphs
from trtc.ir.traits import KEEPS_ELEMENTS, RESHAPES
from trtc.onnx_io.evaluate import evaluate_node
from trtc.profiles.request import ShapeRequest
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.program import Program
from trtc.runtime.manifest import StatePair
from trtc.state.lengths import Lengths
from trtc.support.registry import ByOperator

_ALIGNMENT = 8  # of a row of attention scores, for tensor cores

_RULES: ByOperator[Callable[[_Copy, ir.Node], ir.Value | None]] = ByOperator()


def with_fixed_caches(lengths: Lengths, pairs: Sequence[StatePair], length_name: str) -> Program:
    """A cache's output holds only its new rows. Raises Decline."""
    if not isinstance(lengths.new, int) and not ((symbol := dims.as_symbol(lengths.new)) and symbol.is_input):
        raise Decline(f"a call adds {lengths.new} rows to a cache, which is not the size of an input")
    if lengths.past.lo > 0:
        raise Decline("the model takes no empty cache")
    lengths.simplify_facts()
    copy = _Copy(lengths, [each for each in pairs if each.axis is not None], length_name)
    for node in lengths.program.graph:
        try:
            copy.output(node) if is_anchor(node) else copy.visit(node)
        except Decline as decline:
            raise Decline(f"at {describe(node)}, {decline}") from None
    result = copy.b.program
    result.remove_dead(reversed(copy.b.created))
    taken = {each.name for each in result.named}
    for value in (x for node in result.graph for x in node.outputs if x not in result.named and not is_anchor(node)):
        value.name = f"{value.name}.new" if value.name in taken else value.name
    result.graph.outputs[:] = [copy.values[each] for each in lengths.program.graph.outputs]
    return result


class _Copy:
    def __init__(self, lengths: Lengths, caches: Sequence[StatePair], length_name: str) -> None:
        assert lengths.capacity
        self.lengths, self.old, self._caches = lengths, lengths.program, caches
        self.rows = lengths.capacity // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT - 1  # one new token aligns it
        program = Program(self.old.source, None, evaluate_node)
        self.b = b = Builder(program, program.graph)
        sizes = {each.input: (each.axis, self.rows) for each in caches}
        sizes |= {name: (axis, lengths.capacity) for name, axis in lengths.masks.items()}
        declared = [self._declaration(each, *sizes.get(each.name or "", (None, 0))) for each in self.old.graph.inputs]
        # Of rank 2, so that nothing takes it for a shape tensor.
        declared.append(ir.Value(name=length_name, type=ir.TensorType(I32), shape=ir.Shape([1, 1])))
        program.graph.inputs.extend(program.inputs.declare(declared, ShapeRequest()))
        self.values: dict[ir.Value, ir.Value] = dict(zip(self.old.graph.inputs, program.graph.inputs))
        self._symbols: dict[Symbol, Dim] = {
            symbol: size
            for old, new in self.values.items()
            for dim, size in zip(lengths.shape(old) or (), b.fact(new).shape or ())
            if (symbol := dims.as_symbol(dim))
        } | {lengths.past: self.rows}
        given = b.Reshape(b.Cast(program.graph.inputs[-1], to=I64), [1])
        # Whatever the input holds, every index stays within its tensor.
        self.length = b.Max(b.Min(given, b.constant([lengths.capacity - self.stored(lengths.new)])), [0])
        self.zeroed = {each for each in self.old.graph.inputs if any(each.name == x.input for x in caches)}
        self.merged: dict[ir.Value | None, Dim] = {}  # flattened tensors, with the size that their last axis had
        self.positions, self._is_real = functools.cache(self._positions), functools.cache(self._real)
        for value in self.old.graph.inputs:
            if (axis := lengths.masks.get(value.name or "")) is not None:
                self.values[value] = b.Gather(self.values[value], self.positions(self.shape(value)[axis]), axis=axis)

    def __getitem__(self, value: ir.Value | None) -> ir.Value:
        assert value is not None
        if value in self.merged:
            raise Decline("an operand has the tokens merged with another axis")
        if value not in self.values:
            assert value.const_value is not None
            self.values[value] = self.b.program.constants.of_tensor(value.const_value, value.name)
        return self.values[value]

    def shape(self, value: ir.Value | None) -> Shape:
        if (shape := self.lengths.shape(value)) is None:
            raise Decline("an operand's rank is unknown")
        return shape

    def ints(self, value: ir.Value | None) -> Shape:
        if (content := self.lengths.content(value)) is None:
            raise Decline("an operand's elements are unknown")
        return content

    def padded_axes(self, value: ir.Value | None) -> list[int]:
        return [axis for axis, size in enumerate(self.lengths.shape(value) or ()) if self.lengths.grows(size)]

    def stored(self, size: Dim) -> Dim:
        """An axis's size in the copy."""
        rest = size - self.lengths.past.dim
        if self.lengths.grows(size) and (self.lengths.grows(rest) or not dims.at_most(0, rest)):
            raise Decline(f"an axis is {size} long")
        if not dims.symbols(size) <= self._symbols.keys():
            raise Decline(f"the size {size} does not follow from the inputs' shapes")
        return dims.substitute(size, self._symbols)

    def computed(self, sizes: Sequence[Dim]) -> ir.Value:
        """A vector of their true values. Each must be linear in `past`."""
        past, b = self.lengths.past, self.b
        offsets = [dims.substitute(each, {past: 0}) for each in sizes]
        slopes = [dims.substitute(each, {past: 1}) - offset for each, offset in zip(sizes, offsets)]
        if any(each != offset + slope * past.dim for each, offset, slope in zip(sizes, offsets, slopes)):
            raise Decline(f"the sizes {list(sizes)} are not linear")
        start, slope = (b.constant(list(map(self.stored, each)), I64) for each in (offsets, slopes))
        return b.Add(start, b.Mul(slope, self.length)) if self.lengths.grows(*sizes) else start

    def stored_index(self, index: ir.Value, size: Dim) -> ir.Value:
        """Where the elements with these true indices are, on an axis of that size."""
        b, index = self.b, self.from_start(index, size)
        return b.Where(b.Less(index, self.length), index, b.Add(index, b.Sub([self.rows], self.length)))

    def from_start(self, index: ir.Value, size: Dim) -> ir.Value:
        b, index = self.b, self.b.cast(index, I64)
        bounds = b.fact(index).bounds
        return (
            index
            if bounds and bounds[0] >= 0
            else b.Where(b.Less(index, 0), b.Add(index, self.computed([size])), index)
        )

    def filled(self, value: ir.Value | None, axis: int, neutral: float) -> ir.Value:
        """The value, with `neutral` in the padding of this axis."""
        shape, b = self.shape(value), self.b
        axis %= len(shape)
        if not self.lengths.grows(shape[axis]) or (
            neutral == 0 and value in self.zeroed and self.padded_axes(value) == [axis]
        ):
            return self[value]
        is_real = self._is_real(shape[axis], len(shape) - 1 - axis)
        return b.Where(is_real, self[value], b.constant(neutral, b.fact(self[value]).dtype))

    def visit(self, node: ir.Node) -> None:
        b, lengths = self.b, self.lengths
        if subgraphs(node):
            raise Decline("there is control flow")
        b.name = node.name
        is_padded = any(map(self.padded_axes, (*node.inputs, *node.outputs)))
        reads_past = any(lengths.grows(*lengths.content(each) or ()) for each in node.inputs)
        if (is_padded or reads_past) and (found := self._of_sizes(node) or _RULES.get(node.op_type, _none)(self, node)):
            results: Sequence[ir.Value] = [found]
        else:
            results = self.separately(node, [each and self[each] for each in node.inputs])
        self.values.update(zip(node.outputs, results))
        for old, new in zip(node.outputs, results):  # so that verification can find the original's tensors
            if old in self.old.named and not self.padded_axes(old) and new.producer() and new not in b.program.named:
                new.name = old.name
                b.program.named.add(new)
        if (is_padded or reads_past) and any(b.fact(each).shape_origin > Origin.SHAPE for each in results):
            raise Decline("a shape would depend on how many tokens are past")
        keeps_zeros = node.op_type in KEEPS_ELEMENTS | {"Cast"} or _unscaled(node.outputs[0]) is not node.outputs[0]
        if keeps_zeros and node.inputs[0] in self.zeroed:
            self.zeroed.add(node.outputs[0])

    def separately(
        self,
        node: ir.Node,
        given: Sequence[ir.Value | None],
        done: Sequence[tuple[int, int]] = (),
        kept: int | None = None,
    ) -> Sequence[ir.Value]:
        """The node on these operands, once it is shown to treat padded positions separately.

        The caller answers for the operands' axes in `done`, and for the result's axis `kept`.
        """
        self.prove(node, done, kept)
        return self.b.copy(node, given)

    def prove(self, node: ir.Node, done: Sequence[tuple[int, int]] = (), kept: int | None = None) -> None:
        reached: set[tuple[int, int | None]] = {(0, kept)}
        for at, axis in ((at, axis) for at, each in enumerate(node.inputs) for axis in self.padded_axes(each)):
            if (at, axis) in done:
                continue
            if (lane := follow(self.old.analysis, node, {at: axis})) is None:
                raise Decline("it reads across the tokens")
            sizes = {self.shape(node.inputs[index])[its] for index, its in lane.operands.items()}
            sizes |= {self.shape(each)[its] for each, its in zip(node.outputs, lane.results)}
            if len(sizes) > 1:
                raise Decline(f"the sizes {' and '.join(sorted(map(str, sizes)))} meet")
            reached.update(enumerate(lane.results))
        for at, result in enumerate(node.outputs):
            if node.op_type != "Expand" and any((at, axis) not in reached for axis in self.padded_axes(result)):
                raise Decline("it makes an axis as long as the tokens")

    def output(self, anchor: ir.Node) -> None:
        (value,), name = operands(anchor), anchor.outputs[0].name
        if pair := next((each for each in self._caches if each.output == name), None):
            concat = producer(value, "Concat")
            if not concat or len(concat.inputs) != 2 or operands(concat)[0].name != pair.input:
                raise Decline(f'"{name}" is not "{pair.input}" with new rows after it')
            value = operands(concat)[1]
            if self.shape(value)[pair.axis or 0] != self.lengths.new:
                raise Decline(f'"{name}" grows by another number of rows than the first cache')
        if self.padded_axes(value):
            raise Decline(f'the output "{name}" grows with the tokens')
        self.values[anchor.outputs[0]] = self.b.output(self[value], name)

    def _declaration(self, value: ir.Value, axis: int | None, size: int) -> ir.Value:
        shape = [size if at == axis else dim for at, dim in enumerate(self.shape(value))]
        if self.lengths.grows(*shape):
            raise Decline(f'the input "{value.name}" is as long as the caches, and is not one')
        labels = [each if isinstance(each, int) else str(each) for each in shape]
        return ir.Value(name=value.name, type=value.type, shape=ir.Shape(labels))

    def _of_sizes(self, node: ir.Node) -> ir.Value | None:
        """Arithmetic on sizes is computed afresh."""
        fact, content = self.old.fact(node.outputs[0]), self.lengths.content(node.outputs[0])
        if content is None or len(node.outputs) > 1 or fact.shape is None:
            return None
        try:
            return self.b.cast(self.b.reshape(self.computed(content), fact.shape), fact.dtype)
        except Decline:
            return None

    def _real(self, size: Dim, trailing_axes: int = 0) -> ir.Value:
        b = self.b
        slots = b.Range(0, b.constant(self.stored(size), I64), 1)
        is_real = b.Or(b.Less(slots, self.length), b.Greater(slots, self.rows - 1))
        return b.reshape(is_real, [self.stored(size), *[1] * trailing_axes])

    def _positions(self, size: Dim) -> ir.Value:
        """The true index of each stored element. The padding repeats the first."""
        b = self.b
        slots = b.Range(0, b.constant(self.stored(size), I64), 1)
        if not self.lengths.grows(size):
            return slots
        later = b.Where(b.Greater(slots, self.rows - 1), b.Add(slots, b.Sub(self.length, self.rows)), 0)
        return b.within(b.Where(b.Less(slots, self.length), slots, later), 0, dims.largest(self.stored(size)))


def _none(c: _Copy, node: ir.Node) -> None:
    return None


def _stored_shape(c: _Copy, node: ir.Node) -> list[Dim]:
    return list(map(c.stored, c.shape(node.outputs[0])))


@_RULES.register("Range")
def _range(c: _Copy, node: ir.Node) -> ir.Value:
    b, (size,), dtype = c.b, c.shape(node.outputs[0]), c.old.fact(node.outputs[0]).dtype
    if dtype not in LIMITS:
        raise Decline("it counts in floats")
    return b.Add(b.Mul(b.cast(c.positions(size), dtype), c[node.inputs[2]]), c[node.inputs[0]])


@_RULES.register("ConstantOfShape")
def _fill(c: _Copy, node: ir.Node) -> ir.Value:
    return c.b.copy(node, [c.b.constant(_stored_shape(c, node), I64)])[0]


@_RULES.register("Expand")
def _expand(c: _Copy, node: ir.Node) -> ir.Value:
    before, after = c.shape(node.inputs[0]), c.shape(node.outputs[0])
    if any(old not in (1, new) and c.lengths.grows(old, new) for old, new in zip(before[::-1], after[::-1])):
        raise Decline("it may broadcast the tokens")
    return c.b.Expand(c[node.inputs[0]], c.b.constant(_stored_shape(c, node), I64))


@_RULES.register(*RESHAPES)
def _reshape(c: _Copy, node: ir.Node) -> ir.Value:
    source, before, after = node.inputs[0], c.shape(node.inputs[0]), c.shape(node.outputs[0])
    places = [
        {(dims.product(shape[:at]), size) for at, size in enumerate(shape) if c.lengths.grows(size)}
        for shape in (before, after)
    ]
    if places[0] == places[1]:
        return c.b.reshape(c[source], _stored_shape(c, node))
    if c.padded_axes(source) != [len(before) - 1] or not after or any(size != 1 for size in after[1:]):
        raise Decline("it merges the tokens with another axis")
    c.merged[node.outputs[0]] = before[-1]  # as `mask[batch, token]` is exported: only a Gather may read it
    return c.b.reshape(c[source], [dims.product(map(c.stored, before)), *after[1:]])


@_RULES.register("Gather")
def _gather(c: _Copy, node: ir.Node) -> ir.Value | None:
    b, (table, index) = c.b, operands(node)
    size = c.shape(table)[axis := attribute(node, "axis") % len(c.shape(table))]
    if not c.lengths.grows(size):
        return None
    if (width := c.merged.get(table)) is None:
        stored = c.stored_index(c[index], size)
    else:
        flat, true_width = c.from_start(c[index], size), c.computed([width])
        row = b.Div(flat, true_width)
        column = c.stored_index(b.Sub(flat, b.Mul(row, true_width)), width)
        stored = b.Add(b.Mul(row, b.constant([c.stored(width)], I64)), column)
    return c.separately(node, [c.values[table], b.reshape(stored, b.shape(c[index]))], [(0, axis)])[0]


@_RULES.register("Slice")
def _slice(c: _Copy, node: ir.Node) -> ir.Value:
    """A cut that moves with the tokens becomes a Gather."""
    b, lengths, result = c.b, c.lengths, c[node.inputs[0]]
    before, after, starts, ends = c.shape(node.inputs[0]), c.shape(node.outputs[0]), *map(c.ints, node.inputs[1:3])
    axes = c.ints(operand(node, 3)) if operand(node, 3) else range(len(starts))
    steps = c.ints(operand(node, 4)) if operand(node, 4) else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if not isinstance(axis, int) or not isinstance(step, int):
            raise Decline("its axes or steps are not constants")
        if not lengths.grows(size := before[axis], start, end):
            result = b.Slice(result, c.computed([start]), c.computed([end]), [axis], [step])
            continue
        start = start + size if lengths.at_most(start, -1) else start
        if step != 1 or not (lengths.at_most(0, start) and lengths.at_most(start + after[axis], size)):
            raise Decline(f"its start, {start}, may lie outside an axis of {size}")
        if after[axis] != size:
            index = b.Add(c.positions(after[axis]), c.computed([start]))
            result = b.Gather(result, c.stored_index(index, size) if lengths.grows(size) else index, axis=axis)
    return result


@_RULES.register("Concat")
def _concat(c: _Copy, node: ir.Node) -> ir.Value | None:
    axis = attribute(node, "axis") % len(c.shape(node.outputs[0]))
    if axis not in c.padded_axes(node.inputs[0]):
        return None
    c.zeroed.update(node.outputs if node.inputs[0] in c.zeroed and c.padded_axes(node.outputs[0]) == [axis] else ())
    return c.separately(node, [c[each] for each in node.inputs], [(0, axis)], axis)[0]


@_RULES.register("Softmax")
def _softmax(c: _Copy, node: ir.Node) -> ir.Value:
    axis = attribute(node, "axis") % len(c.shape(node.inputs[0]))
    c.zeroed.update(node.outputs if c.padded_axes(node.inputs[0]) == [axis] else ())
    add = producer(node.inputs[0], "Add")
    scores, mask = sorted(operands(add), key=lambda each: not _is_score_of_zeros(c, each)) if add else (None, None)
    is_last = c.padded_axes(node.inputs[0]) == [axis] == [len(c.shape(node.inputs[0])) - 1]
    if is_last and _is_score_of_zeros(c, scores) and c.padded_axes(mask):
        # The layers share one mask, and fused attention has room for one Add.
        masked = c.b.Add(c[scores], c.filled(mask, -1, -math.inf))
    else:
        masked = c.filled(node.inputs[0], axis, -math.inf)
    return c.separately(node, [masked], [(0, axis)], axis)[0]


def _is_score_of_zeros(c: _Copy, value: ir.Value | None) -> bool:
    """Then its padding is 0, unless the query is not finite, and that makes the whole row NaN in the original too."""
    matmul = producer(_unscaled(value), "MatMul")
    if not matmul or c.padded_axes(matmul.inputs[0]):
        return False
    return matmul.inputs[1] in c.zeroed and c.padded_axes(matmul.inputs[1]) == [len(c.shape(matmul.inputs[1])) - 1]


def _unscaled(value: ir.Value | None) -> ir.Value | None:
    """What it is a constant multiple of."""
    scaling = producer(value, "Mul", "Div")
    factor = constant_of(scaling.inputs[1]) if scaling else None
    is_plain = factor is not None and factor.size == 1 and np.isfinite(factor).all() and factor.all()
    return scaling.inputs[0] if scaling and is_plain else value


@_RULES.register("Where")
def _where(c: _Copy, node: ir.Node) -> None:
    """PyTorch's attention turns a row of NaN into zeros, which leaves the padding 0."""
    test, fallback = producer(node.inputs[0], "IsNaN"), constant_of(node.inputs[1])
    if test and test.inputs[0] is node.inputs[2] and node.inputs[2] in c.zeroed and fallback is not None:
        c.zeroed.update(() if np.any(fallback) else node.outputs)


@_RULES.register("MatMul")
def _matmul(c: _Copy, node: ir.Node) -> ir.Value | None:
    left, right = node.inputs
    axes = len(c.shape(left)) - 1, max(len(c.shape(right)) - 2, 0)
    if c.shape(left)[axes[0]] != c.shape(right)[axes[1]]:
        return None
    return c.separately(node, [c.filled(left, axes[0], 0), c.filled(right, axes[1], 0)], list(enumerate(axes)))[0]


@_RULES.register("ReduceSum ReduceMax ReduceMin")
def _reduction(c: _Copy, node: ir.Node) -> ir.Value | None:
    source, dtype = node.inputs[0], c.old.fact(node.outputs[0]).dtype
    across = [axis for axis in c.padded_axes(source) if axis in reduced_axes(Site(c.old.analysis, node))]
    if len(across) != 1 or not dims.at_most(1, c.shape(source)[across[0]]):
        return None
    lo, hi = (-math.inf, math.inf) if dtype in FLOATS else c.old.fact(operands(node)[0]).value_range or (0, 1)
    filled = c.filled(source, across[0], {"ReduceSum": 0, "ReduceMax": lo, "ReduceMin": hi}[node.op_type])
    return c.separately(node, [filled, *(each and c[each] for each in node.inputs[1:])], [(0, across[0])])[0]


@_RULES.register("CumSum")
def _cumulative_sum(c: _Copy, node: ir.Node) -> ir.Value | None:
    if not isinstance(axis := c.ints(node.inputs[1])[0], int):
        return None
    axis %= len(c.shape(node.inputs[0]))
    return c.separately(node, [c.filled(node.inputs[0], axis, 0), c[node.inputs[1]]], [(0, axis)], axis)[0]


@_RULES.register("Trilu")
def _triangle(c: _Copy, node: ir.Node) -> ir.Value:
    b, source, (*_, rows, columns) = c.b, c[node.inputs[0]], c.shape(node.inputs[0])
    offset = b.Sub(c.positions(columns), b.Unsqueeze(c.positions(rows), [1]))
    diagonal = c[node.inputs[1]] if operand(node, 1) else b.constant(0, I64)
    is_kept = b.op("GreaterOrEqual" if attribute(node, "upper") else "LessOrEqual", offset, diagonal)
    return b.Where(is_kept, source, b.constant(0, b.fact(source).dtype))
