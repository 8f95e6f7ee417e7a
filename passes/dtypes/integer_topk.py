"""An exact TopK of integers, on releases that rank only floats."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from trtc.ir.dtypes import F32, I32, I64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.exact_int import EXACT_BITS, low_bits, magnitude, shift_left, shift_right
from trtc.lowering.tensor_ops import positions
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("TopK", example="(x: i32[n, 9] in -2**30..2**30) => TopK(x, [3]), TopK(x, [3])[1]")
def int_top_k(b: Edit, node: ir.Node) -> Results:
    """Rank integers as floats: at once if they fit 24 bits, else by a radix selection and then a radix sort."""
    (x, k), axis = operands(node), attribute(node, "axis")
    if b.fact(x).dtype not in (I32, I64):
        return None
    keys = x if attribute(node, "largest") else b.Sub(-1, x)
    width = magnitude(b, x).bit_length()
    if width <= EXACT_BITS:
        indices = _top(b, keys, k, axis)[1]
    else:
        chosen = _select(b, keys, k, axis, width)
        indices = _sort(b, b.GatherElements(keys, chosen, axis=axis), chosen, k, axis, width)
    return [b.GatherElements(x, indices, axis=axis), indices]


def _top(b: Edit, keys: ir.Value, k: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    values, indices = b.ops("TopK", 2, [b.Cast(keys, to=F32), k], {"axis": axis})
    return b.full_precision(values), indices


def _select(b: Edit, keys: ir.Value, k: ir.Value, axis: int, width: int) -> ir.Value:
    """The positions of the k largest, in no useful order. Each round finds one more digit of the k-th largest."""
    digit = EXACT_BITS - 1
    shifts = [*range(width - digit, 0, -digit), 0]
    prefix, digits = None, shift_right(b, keys, shifts[0])
    for previous, shift in itertools.pairwise(shifts):
        digit = previous - shift
        last = b.Cast(b.ReduceMin(_top(b, digits, k, axis)[0], [axis]), to=b.fact(keys).dtype)
        prefix = shift_left(b, last if prefix is None else b.Add(prefix, last), digit)
        leading = shift_right(b, keys, shift) if shift else keys
        capped = b.Where(b.Greater(leading, b.Add(prefix, 2**digit - 1)), 2**digit, b.Sub(leading, prefix))
        digits = b.Where(b.Less(leading, prefix), -1, capped)
    return _top(b, digits, k, axis)[1]


def _sort(b: Edit, keys: ir.Value, indices: ir.Value, k: ir.Value, axis: int, width: int) -> ir.Value:
    """`indices` by falling `keys`, lowest digit first. The position in each key keeps every round stable."""
    spread = b.upper(b.shape(keys)[axis]).bit_length()
    if (digit := EXACT_BITS - spread) < 1:
        raise Decline("K is too large to sort exactly in float32")
    places = positions(b, b.shape(keys)[axis], axis, len(b.shape(keys)), I32)
    for shift in range(0, width, digit):
        digits = keys if shift + digit >= width else low_bits(b, keys, digit)
        order = _top(b, b.Sub(b.Mul(b.cast(digits, I32), 2**spread), places), k, axis)[1]
        keys = shift_right(b, b.GatherElements(keys, order, axis=axis), digit)
        indices = b.GatherElements(indices, order, axis=axis)
    return indices
