"""Split precision: a layer that keeps float32's digits in an engine that allows TF32, which rounds operands to 11 bits.

Each operand is a high part, which TF32 holds exactly, plus a small low part. The three partial products are one layer
with sums three times as long. That is far cheaper than switching TF32 off, which only a whole engine can.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import attribute, constant_of, op_of, operands
from trtc.rewrite.program import Program

RULE = "split_precision"

_BITS = 11


def can_split(node: ir.Node) -> bool:
    return _summed_axes(node) is not None


def split(program: Program, node: ir.Node, peak: float) -> None:
    """`peak` is that of the layer's input. Larger values lose the gain, and the sum is still the same."""
    axes, (x, weights, *bias) = _summed_axes(node), operands(node)
    assert axes is not None
    step = 2.0 ** (math.frexp(peak)[1] - _BITS)
    with program.edit(node, RULE) as b:
        # TensorRT may drop a Cast to fp16 and back, so the high part is cut off with a Floor.
        high = b.Mul(b.Floor(b.Mul(x, 1 / step)), step)
        fractions, exponents = np.frexp(whole := b.array(weights))
        leading = np.ldexp(np.round(fractions * 2**_BITS), exponents - _BITS).astype(whole.dtype)
        parts = b.Concat(high, b.Sub(x, high), x, axis=axes[0])
        factors = b.constant(np.concatenate([leading, leading, whole - leading], axes[1]))
        b.replace_node(node, b.copy(node, [parts, factors, *bias]))


def _summed_axes(node: ir.Node) -> tuple[int, int] | None:
    """Of the input and of the weights."""
    if op_of(node) not in ("Conv", "Gemm", "MatMul") or (weights := constant_of(node.inputs[1])) is None:
        return None
    if node.op_type == "Conv":
        return (1, 1) if attribute(node, "group") == 1 else None
    if node.op_type == "Gemm":
        return 1 - attribute(node, "transA"), attribute(node, "transB")
    return -1, max(weights.ndim - 2, 0)
