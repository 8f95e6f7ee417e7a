"""onnxruntime's fused layers, as the standard operators that they were made from. Simpler ones are in microsoft.pat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.nodes import attributes
from trtc.ir.schema import schema_of
from trtc.lowering.tensor_ops import matrix_order, positions, sliced
from trtc.passes.contrib.operands import arguments, ms, settings
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

# The attributes that an activation's parameters stand for.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_STANDARDIZED = ms("QuantizeLinear", "DequantizeLinear", "GatherND", "GridSample", "Range", "Trilu")
_CONV = dict.fromkeys(("auto_pad", "dilations", "group", "pads", "strides"))


@legalize(*_STANDARDIZED, example="(x: f32[n, 4]) => com.microsoft.Trilu(x, upper=0)")
def ms_standard_operator(b: Edit, node: ir.Node) -> Results:
    """An operator that ONNX has since taken over."""
    schema, given = schema_of(node.op_type), attributes(node)
    assert schema is not None
    settings(node, **dict.fromkeys(schema.attribute_types))
    inputs = arguments(node, schema.input_count.stop - 1, min(schema.input_count.start, 2))
    if node.op_type == "GridSample":
        given["mode"] = given.get("mode", "bilinear").removeprefix("bi")
    if node.op_type == "Range":
        inputs[2] = inputs[2] or 1
    return b.op(node.op_type, *inputs, **given)


@legalize(
    *ms("FusedConv"),
    example='(x: f32[n, 2, 4, 4], w: f32[3, 2, 2, 2]) => com.microsoft.FusedConv(x, w, activation="Tanh")',
)
def ms_fused_conv(b: Edit, node: ir.Node) -> Results:
    """Convolve, add any residual, and activate."""
    given = settings(node, activation="", activation_params=(), kernel_shape=None, **_CONV)
    x, weights, bias, residual = arguments(node, 4, 2)
    y = b.Conv(x, weights, bias, **{name: given[name] for name in _CONV})
    y = y if residual is None else b.Add(y, residual)
    name, parameters = given["activation"], given["activation_params"]
    if name == "Clip" and len(parameters) == 2:
        return b.Clip(y, *parameters)
    return _activated(b, y, name, parameters)


@legalize(*ms("FusedGemm"), example='(x: f32[2, 2]) => com.microsoft.FusedGemm(x, x, activation="Relu")')
def ms_fused_gemm(b: Edit, node: ir.Node) -> Results:
    """Gemm, and then the activation."""
    extras = {f"activation_{name}": None for name in ("alpha", "beta", "gamma")}
    given = settings(node, activation="", alpha=1.0, beta=1.0, transA=0, transB=0, **extras)
    name = given.pop("activation")
    parameters = [given[f"activation_{each}"] for each in _ACTIVATIONS.get(name, ())]
    y = b.Gemm(*arguments(node, 3, 2), **{key: value for key, value in given.items() if key not in extras})
    return _activated(b, y, name, parameters)


@legalize(*ms("Inverse"), example="(x: f32[n, 2, 2] in 0..1) => com.microsoft.Inverse(Add(x, [[0, 3], [3, 0]]))")
def ms_inverse(b: Edit, node: ir.Node) -> Results:
    """Gauss-Jordan elimination, with the largest element of each column as the pivot."""
    settings(node)
    (x,) = arguments(node, 1, 1)
    shape = b.shape(x)
    order, rank = matrix_order(b, x), len(shape)
    rows = positions(b, order, rank - 2, rank)
    # Each round finishes the first column of [x | identity], and drops it.
    matrix = b.Concat(b.cast(x, F32), b.Expand(np.eye(order, dtype=np.float32), list(shape)), axis=-1)
    for step in range(order):
        sizes = b.Where(b.Less(rows, step), -1, b.Abs(sliced(b, matrix, rank - 1, 0, 1)))
        is_pivot = b.Equal(rows, b.ArgMax(sizes, axis=rank - 2))
        row = b.ReduceSum(b.Where(is_pivot, matrix, 0), [rank - 2])
        row = b.full_precision(b.Div(row, sliced(b, row, rank - 1, 0, 1)))
        swapped = b.Where(is_pivot, sliced(b, matrix, rank - 2, step, step + 1), matrix)
        cleared = b.full_precision(b.Sub(swapped, b.Mul(sliced(b, swapped, rank - 1, 0, 1), row)))
        matrix = sliced(b, b.Where(b.Equal(rows, step), row, cleared), rank - 1, 1, 2 * order - step)
    return b.cast(matrix, b.fact(x).dtype)


def _activated(b: Edit, x: ir.Value, name: str, parameters: Sequence[float | None]) -> ir.Value:
    if not name:
        return x
    if name not in _ACTIVATIONS or len(parameters) > len(_ACTIVATIONS[name]):
        raise Decline(f"its activation {name} is not supported")
    return b.op(name, x, **dict(zip(_ACTIVATIONS[name], parameters)))
