"""TopK with a K larger than TensorRT's layer takes. Ties keep their order."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.tensor_ops import accumulated, moved, positions, rank_of, sliced
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.targets.limits.operands import max_top_k

_MAX_ROUNDS = 64  # each is a TopK layer of its own


@legalize("TopK", example='on "nano" (x: f32[n, 1100]) => TopK(x, [1030])[1]')
def top_k_in_rounds(b: Edit, node: ir.Node) -> Results:
    """Take as many as one layer can, drop them from the candidates, and go on with the rest."""
    x, k = operands(node)
    assert b.program.target is not None
    axis, (wanted,), step = attribute(node, "axis"), b.ints(k), min(map(max_top_k, b.program.target.releases))
    if wanted <= step:
        return None
    if wanted > step * _MAX_ROUNDS:
        raise Decline(f"K is more than {step * _MAX_ROUNDS}")
    x = moved(b, x, axis, -1)
    origins: ir.Value | None = None  # where each candidate stood at first

    def traced(places: ir.Value) -> ir.Value:
        return places if origins is None else b.GatherElements(origins, places, axis=-1)

    values, indices = [], []
    for done in range(0, wanted, step):
        best, taken = b.copy(node, [x, [min(step, wanted - done)]], axis=-1)
        values.append(best)
        indices.append(traced(taken))
        if done + step < wanted:
            rest = _positions_left(b, x, taken, step)
            x, origins = b.GatherElements(x, rest, axis=-1), traced(rest)
    return [moved(b, b.Concat(*parts, axis=-1), -1, axis) for parts in (values, indices)]


def _positions_left(b: Edit, x: ir.Value, taken: ir.Value, count: int) -> ir.Value:
    """The positions along the last axis that are not `taken`, in order. Masking would confuse them with a real -inf."""
    shape = list(b.shape(x))
    zeros, ones = (b.Expand(b.constant(each, I64), sizes) for each, sizes in ((0, [*shape[:-1], count]), (1, shape)))
    is_left = b.ScatterElements(ones, taken, zeros, axis=-1)
    slots = b.Max(b.Mul(accumulated(b, "Add", is_left, rank_of(b, x) - 1, 0), is_left), 0)  # slot 0 takes the rest
    packed = b.ScatterElements(ones, slots, b.Expand(positions(b, shape[-1]), shape), axis=-1)
    return sliced(b, packed, -1, 1, shape[-1] - count + 1)
