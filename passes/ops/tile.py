"""Tile along a dynamic dimension, which TensorRT 8 refuses or gets wrong where it fuses layers."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.nodes import operands
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Tile", example="(x: f32[n, 2]) => Tile(x, [3, 2])")
def tile_by_gathering(b: Edit, node: ir.Node) -> Results:
    """Along each dynamic dimension, gather the elements from their positions modulo its size."""
    x, repeats = operands(node)
    counts = list(b.fact(repeats).content or ())
    dynamic = [axis for axis, (size, n) in enumerate(zip(b.shape(x), counts)) if n != 1 and not isinstance(size, int)]
    for axis in dynamic:
        size = b.shape(x)[axis]
        steps, period = b.Range(0, size * counts[axis], 1), dims.maximum(size, 1)
        x, counts[axis] = b.Gather(x, b.Sub(steps, b.Mul(b.Div(steps, period), period)), axis=axis), 1
    return b.Tile(x, counts) if dynamic else None
