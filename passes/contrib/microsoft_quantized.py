"""onnxruntime's own quantized operators."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.dtypes import F32, U8
from trtc.lowering.exact_float import divided
from trtc.lowering.promotion import compact_floats
from trtc.lowering.quantized import as_floats, centered_floats, quantized, quantized_by, saturated
from trtc.passes.contrib.operands import MICROSOFT, arguments, ms, settings
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_POOL = dict.fromkeys(("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"))
# The attributes, with their defaults, of each operator that is dequantized, computed and quantized again.
_UNARY: dict[str, dict[str, object]] = {"Sigmoid": {}, "LeakyRelu": {"alpha": 0.01}, "AveragePool": _POOL}


@legalize(*ms("QLinearAdd", "QLinearMul"))
def ms_quantized_arithmetic(b: Edit, node: ir.Node) -> Results:
    """Work in the result's steps. Unlike QuantizeLinear, these add the zero point before they round."""
    settings(node)
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = arguments(node, 8, 2)
    if node.op_type == "QLinearMul":
        product = b.Mul(centered_floats(b, x, x_zero), centered_floats(b, y, y_zero))
        steps = b.Add(b.Mul(product, divided(b, b.Mul(x_scale, y_scale), scale)), _offset(b, zero_point))
    else:
        left, right = divided(b, x_scale, scale), divided(b, y_scale, scale)
        fixed = b.Sub(_offset(b, zero_point), b.Add(b.Mul(left, _offset(b, x_zero)), b.Mul(right, _offset(b, y_zero))))
        steps = b.Add(b.Mul(as_floats(b, x), left), b.Add(b.Mul(as_floats(b, y), right), fixed))
    return saturated(b, b.Round(b.full_precision(steps)), b.fact(x).dtype)


@legalize(*ms(*(f"QLinear{op}" for op in _UNARY)))
def ms_quantized_unary(b: Edit, node: ir.Node) -> Results:
    """Dequantize, compute and quantize."""
    op = node.op_type.removeprefix("QLinear")
    x, x_scale, x_zero, scale, zero_point = arguments(node, 5, 2)
    y = b.op(op, _real(b, x, x_scale, x_zero), **settings(node, ("channels_last",), **_UNARY[op]))
    if op == "AveragePool":
        return saturated(b, b.Round(b.Add(divided(b, y, scale), _offset(b, zero_point))), b.fact(x).dtype)
    return quantized_by(b, y, scale, zero_point, b.fact(x).dtype)


@legalize(*ms("QLinearSoftmax"))
def ms_quantized_softmax(b: Edit, node: ir.Node) -> Results:
    """Dequantize, Softmax and quantize. Before opset 13, every axis from `axis` on counts as one."""
    given = settings(node, axis=-1, opset=13)
    x, x_scale, x_zero, scale, zero_point = arguments(node, 5, 2)
    real, axis = _real(b, x, x_scale, x_zero), given["axis"]
    y = b.Softmax(real, axis=axis) if given["opset"] >= 13 else b.Softmax(b.Flatten(real, axis=axis))
    steps = b.Mul(b.reshape(y, b.shape(x)), b.Floor(divided(b, b.constant(1.0), scale)))
    return quantized(b, steps, zero_point, b.fact(x).dtype)


@legalize(*ms("QLinearGlobalAveragePool"))
def ms_quantized_global_pool(b: Edit, node: ir.Node) -> Results:
    """Add up the integers, and scale the sums to the result's steps."""
    x, x_scale, x_zero, scale, zero_point = arguments(node, 5, 5)
    shape = b.shape(x)
    axes = range(1, len(shape) - 1) if settings(node, channels_last=0)["channels_last"] else range(2, len(shape))
    sums = b.full_precision(b.ReduceSum(centered_floats(b, x, x_zero), list(axes)))
    ratio = divided(b, x_scale, b.Mul(scale, dims.product(shape[axis] for axis in axes)))
    return quantized(b, b.Mul(sums, ratio), zero_point, b.fact(x).dtype)


@legalize(*ms("QLinearConcat"))
def ms_quantized_concat(b: Edit, node: ir.Node) -> Results:
    """Dequantize, Concat and quantize."""
    scale, zero_point, *rest = arguments(node, len(node.inputs), len(node.inputs))
    parts = [_real(b, *each) for each in zip(rest[::3], rest[1::3], rest[2::3])]
    return quantized_by(b, b.Concat(*parts, **settings(node, axis=0)), scale, zero_point, b.fact(zero_point).dtype)


@legalize(*ms("QLinearWhere"))
def ms_quantized_where(b: Edit, node: ir.Node) -> Results:
    """Dequantize, Where and quantize."""
    settings(node)
    condition, *both, scale, zero_point = arguments(node, 9, 9)
    chosen = b.Where(condition, _real(b, *both[:3]), _real(b, *both[3:]))
    return quantized_by(b, chosen, scale, zero_point, b.fact(zero_point).dtype)


@legalize(*ms("QGemm"))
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


@legalize(*ms("MatMulIntegerToFloat", "DynamicQuantizeMatMul"))
def ms_quantized_matmul(b: Edit, node: ir.Node) -> Results:
    """Multiply as integers, scale, and add the bias."""
    settings(node)
    if node.op_type == "DynamicQuantizeMatMul":
        x, y, y_scale, y_zero, bias = arguments(node, 5, 3)
        x, x_scale, x_zero = b.ops("DynamicQuantizeLinear", 3, [x])
    else:
        x, y, x_scale, y_scale, x_zero, y_zero, bias = arguments(node, 7, 4)
    ratio = b.Mul(b.cast(x_scale, F32), b.cast(y_scale, F32))
    real = b.cast(b.Mul(b.Cast(b.MatMulInteger(x, y, x_zero, y_zero), to=F32), ratio), b.fact(y_scale).dtype)
    return real if bias is None else b.Add(real, bias)


@legalize(*ms("MatMulNBits"))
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


@legalize(*ms("QEmbedLayerNormalization"))
def ms_quantized_embedding(b: Edit, node: ir.Node) -> Results:
    """Dequantize the three tables, the scale and the bias, which leaves an EmbedLayerNormalization."""
    given = arguments(node, 18, 1)
    ids, segments, weights, mask, scales, zero_points = *given[:2], given[2:7], given[7], given[8:13], given[13:]
    real = [x and _real(b, x, scale, zero_point) for x, scale, zero_point in zip(weights, scales, zero_points)]
    return b.ops(f"{MICROSOFT}.EmbedLayerNormalization", 2, [ids, segments, *real, mask], settings(node, epsilon=1e-12))


@legalize(*ms("GatherBlockQuantized"))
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


def _offset(b: Edit, zero_point: ir.Value | None) -> ir.Value:
    return b.constant(0.0) if zero_point is None else as_floats(b, zero_point)


def _real(b: Edit, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    return b.Mul(centered_floats(b, x, zero_point), scale)


def _transposed(b: Edit, x: ir.Value) -> ir.Value:
    """Weights stay a constant, however large."""
    return b.Transpose(x) if x.const_value is None else b.constant(np.ascontiguousarray(b.array(x).T))


def _unpacked(array: Array, bits: int) -> Array:
    """The fields of each byte, lowest first, along the last axis."""
    fields = (array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(fields.reshape(*array.shape[:-1], -1), np.int16)
