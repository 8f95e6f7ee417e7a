"""Computing a value of a Loop's body for all iterations at once, where it only picks and combines elements."""

from __future__ import annotations

import functools

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site
from trtc.analysis.ops.control import runs_every_trip, varies
from trtc.ir.nodes import attribute, is_random, op_of, operands, producer
from trtc.ir.traits import ELEMENTWISE, RESHAPES
from trtc.lowering.subgraphs import Loop
from trtc.lowering.tensor_ops import moved
from trtc.rewrite.builder import Builder, Decline


class AllIterations:
    """Builds outside the Loop."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        self._b, self._node, self._loop = b, node, Loop.of(node)
        trips = b.fact(self._loop.trips).content if runs_every_trip(node) else None
        self._count = dims.maximum(trips[0], 0) if trips else None
        self._stacked = functools.cache(self._stacked_afresh)

    def stack(self, value: ir.Value) -> ir.Value | None:
        """What `value` would be as a scan output. None if that takes the Loop."""
        try:
            return None if self._count is None else self._stacked(value)
        except Decline:
            return None

    def _stacked_afresh(self, value: ir.Value) -> ir.Value:
        b, body, node, count = self._b, self._loop.body, value.producer(), self._count or 0
        shape = b.shape(value)
        if value is body.inputs[0]:
            return b.Range(0, count, 1)
        if value.graph is not body:
            return b.Expand(b.Unsqueeze(value, [0]), [count, *[1] * len(shape)])
        if node is None or is_random(node) or any(varies(Site(b.program.analysis, self._node), n) for n in shape):
            raise Decline("it depends on earlier iterations, or changes its shape")
        if (content := b.fact(value).content) and dims.follows_inputs(*content):
            return self._stacked(b.reshape(b.constant(list(content), b.fact(value).dtype), shape))
        op, (x, *others) = op_of(node), operands(node)
        if op in RESHAPES:
            return b.reshape(self._stacked(x), [count, *shape])
        if op == "Expand":
            return b.Expand(self._at_rank(x, len(shape)), [count, *shape])
        if op == "Tile":
            return b.Tile(self._stacked(x), [1, *b.ints(others[0])])
        if op in ELEMENTWISE - {"Clip"}:
            return b.copy(node, [self._at_rank(each, len(shape)) for each in (x, *others)])[0]
        axis = attribute(node, "axis") % len(b.shape(x)) if op in ("Concat", "Gather") else 0
        if op == "Concat":
            return b.Concat(*map(self._stacked, (x, *others)), axis=axis + 1)
        if op == "Gather" and (table := self._hoisted(x)):
            return moved(b, b.Gather(table, self._stacked(others[0]), axis=axis), axis, 0)
        if op == "Gather" and others[0].graph is not body:
            return b.Gather(self._stacked(x), others[0], axis=axis + 1)
        raise Decline("it takes more than picking and combining elements")

    def _hoisted(self, value: ir.Value) -> ir.Value | None:
        """A value from outside, or one that the body only rearranges, as it is outside."""
        if value.graph is not self._loop.body:
            return value
        node = producer(value, "Transpose", *RESHAPES)
        if node is None or (x := self._hoisted(operands(node)[0])) is None:
            return None
        return self._b.copy(node, [x])[0] if node.op_type == "Transpose" else self._b.reshape(x, self._b.shape(value))

    def _at_rank(self, value: ir.Value, rank: int) -> ir.Value:
        b, shape = self._b, self._b.shape(value)
        if value.graph is not self._loop.body:
            return value
        return b.reshape(self._stacked(value), [self._count or 0, *[1] * (rank - len(shape)), *shape])
