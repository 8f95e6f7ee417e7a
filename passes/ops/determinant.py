"""Det, by Gaussian elimination."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.dtypes import F32
from trtc.ir.nodes import operands
from trtc.lowering.tensor_ops import matrix_order, positions, sliced
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Det", example="(x: f32[n, 3, 3]) => Det(x)")
def determinant(b: Edit, node: ir.Node) -> Results:
    """Eliminate one column at a time, with the largest element as the pivot, and multiply the pivots."""
    (x,) = operands(node)
    lead, order = b.shape(x)[:-2], matrix_order(b, x)
    count = dims.product(lead)
    matrix, product = b.reshape(b.cast(x, F32), (count, order, order)), b.constant(1.0)
    for size in range(order, 1, -1):
        chosen = b.ArgMax(b.Abs(sliced(b, matrix, 2, 0, 1)), axis=1)
        row = b.GatherElements(matrix, b.Expand(chosen, [count, 1, size]), axis=1)
        swapped = b.Where(b.Equal(positions(b, size, 1, 3), chosen), sliced(b, matrix, 1, 0, 1), matrix)
        others, pivot = sliced(b, swapped, 1, 1, size), sliced(b, row, 2, 0, 1)
        factors = b.Div(sliced(b, others, 2, 0, 1), b.Where(b.Equal(pivot, 0), 1, pivot))
        matrix = sliced(b, b.Sub(others, b.Mul(factors, row)), 2, 1, size)
        product = b.Mul(product, b.Where(b.Equal(chosen, 0), pivot, b.Neg(pivot)))
    return b.cast(b.reshape(b.Mul(product, matrix), lead), b.fact(x).dtype)
