"""onnxruntime's quantized operators whose weights are repacked. The others are in microsoft_quantized.pat."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, U8
from trtc.lowering.exact_float import divided
from trtc.lowering.promotion import compact_floats
from trtc.lowering.quantized import quantized
from trtc.passes.contrib.operands import arguments, ms, settings
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array


@legalize(*ms("QGemm"), example="(x: u8[3, 3], z: u8[]) => com.microsoft.QGemm(x, 0.1, z, x, 0.2, z, transB=1)")
def ms_quantized_gemm(b: Edit, node: ir.Node) -> Results:
    """Multiply as integers, add the bias, and scale."""
    given = settings(node, alpha=1.0, transA=0, transB=0)
    x, x_scale, x_zero, y, y_scale, y_zero, bias, scale, zero_point = arguments(node, 9, 6)
    x, y = (_transposed(b, each) if given[name] else each for each, name in ((x, "transA"), (y, "transB")))
    sums = b.MatMulInteger(x, y, x_zero, y_zero)
    sums = b.Cast(sums if bias is None else b.Add(sums, bias), to=F32)
    ratio = b.Mul(b.Mul(x_scale, given["alpha"]), y_scale)
    if scale is None or zero_point is None:
        return b.Mul(sums, ratio)
    return quantized(b, b.Mul(sums, divided(b, ratio, scale)), zero_point, b.fact(zero_point).dtype)


@legalize(
    *ms("MatMulNBits"),
    example="""(x: f32[n, 16], w: const u8[2, 1, 8]) =>
        com.microsoft.MatMulNBits(x, w, [0.1, 0.2], K=16, N=2, bits=4, block_size=16)""",
)
def ms_matmul_n_bits(b: Edit, node: ir.Node) -> Results:
    """Unpack the weights, scale each block of them, and multiply as floats."""
    given = settings(node, ("weight_prepacked",), K=0, N=0, bits=4, block_size=0, accuracy_level=0)
    x, packed, scales, zero_points, groups, bias = arguments(node, 6, 3)
    inner, columns, bits, block = (given[name] for name in ("K", "N", "bits", "block_size"))
    if groups is not None or bits not in (2, 4, 8) or min(inner, columns, block) < 1:
        raise Decline("only blocks of 2, 4 or 8 bits in their natural order are supported")
    blocks, dtype = math.ceil(inner / block), b.fact(x).dtype
    if b.array(packed).size * 8 != columns * blocks * block * bits or b.array(scales).size != columns * blocks:
        raise Decline("its weights do not have the size that its attributes give")

    def by_block(array: Array) -> Array:
        return np.ascontiguousarray(array.reshape(columns, blocks, -1).transpose(1, 2, 0))

    middle = 2 ** (bits - 1)
    weights = compact_floats(b, by_block(_unpacked(b.array(packed), bits)) - middle)
    if zero_points is not None:
        offsets = b.array(zero_points).reshape(columns, -1)
        offsets = _unpacked(offsets, bits)[:, :blocks] if b.fact(zero_points).dtype == U8 else offsets
        weights = b.Sub(weights, by_block(offsets).astype(np.float32) - middle)
    weights = b.Reshape(b.Mul(weights, by_block(b.array(scales)).astype(np.float32)), [-1, columns])
    y = b.MatMul(x, b.cast(b.Slice(weights, [0], [inner], [0]), dtype))
    return y if bias is None else b.Add(y, bias)


@legalize(
    *ms("GatherBlockQuantized"),
    example="""(i: i64[n] in 0..1, w: const u8[2, 8], s: const f32[2, 1]) =>
        com.microsoft.GatherBlockQuantized(w, i, s, block_size=16)""",
)
def ms_gather_blocks(b: Edit, node: ir.Node) -> Results:
    """Look up rows of a table and of its scales, and dequantize only those."""
    given = settings(node, bits=4, block_size=128, gather_axis=0, quantize_axis=1)
    table, indices, scales, zero_points = arguments(node, 4, 3)
    if len(b.shape(table)) != 2 or given["gather_axis"] % 2 != 0 or given["quantize_axis"] % 2 != 1:
        raise Decline("only a matrix whose rows are looked up, and are in blocks, is supported")
    is_packed, bits, blocks = b.fact(table).dtype == U8, given["bits"], b.array(scales).shape[1]
    if bits not in (2, 4, 8) or given["block_size"] < 1:
        raise Decline("only blocks of 2, 4 or 8 bits are supported")

    def integers(value: ir.Value) -> Array:
        return _unpacked(b.array(value), bits) if is_packed else b.array(value).astype(np.int16)

    def rows(array: Array) -> ir.Value:
        return b.Gather(compact_floats(b, array, as_int8=False), indices)

    weights = integers(table)
    block_of = np.arange(weights.shape[1]) // given["block_size"]
    if zero_points is None:
        offsets = b.constant(2.0 ** (bits - 1) * is_packed)
    else:
        offsets = b.Gather(rows(integers(zero_points)[:, :blocks]), block_of, axis=-1)
    factors = b.Gather(b.cast(b.Gather(scales, indices), F32), block_of, axis=-1)
    return b.cast(b.Mul(b.Sub(rows(weights), offsets), factors), b.fact(scales).dtype)


def _transposed(b: Edit, x: ir.Value) -> ir.Value:
    """Weights stay a constant, however large."""
    return b.Transpose(x) if x.const_value is None else b.constant(np.ascontiguousarray(b.array(x).T))


def _unpacked(array: Array, bits: int) -> Array:
    """The fields of each byte, lowest first, along the last axis."""
    fields = (array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(fields.reshape(*array.shape[:-1], -1), np.int16)
