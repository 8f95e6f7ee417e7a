"""Computing in a type that the target has, in place of one that it lacks.

Each node is widened on its own: its operands are cast to their promoted types, and its results back. Where a cast
back meets the next cast up, the pair becomes the wrap-around or rounding that it stands for.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from trtc.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, LIMITS, U8, U64, UNDEFINED, dtype_name
from trtc.ir.nodes import attribute, op_of, operands, producer, subgraphs
from trtc.ir.schema import schema_of
from trtc.ir.traits import INEQUALITIES, MOVES, READS_SHAPE, WRAPS
from trtc.lowering.exact_float import last_place, nearest_multiple
from trtc.lowering.exact_int import divide_unsigned, has_int64, indicator, less_unsigned, shift_left
from trtc.lowering.promotion import (
    LOSSLESS,
    as_integer_type,
    is_missing,
    may_look_negative,
    narrowed,
    promoted_array,
    promoted_type,
    widened,
)
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

# fmt: off
# The same bits come out whether or not the top one is taken for a sign.
_IGNORES_SIGN = MOVES | READS_SHAPE | WRAPS - {"Neg", "Sum"}
_IGNORES_SIGN |= {"ConstantOfShape", "CumProd", "Einsum", "Equal", "EyeLike", "NonZero", "OneHot", "Pow"}
# These depend on the width of a type, so they have patterns of their own.
_READS_WIDTH = frozenset({
    "BitCast", "BitShift", "Cast", "CastLike", "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear",
    "MatMulInteger", "QLinearConv", "QLinearMatMul", "QuantizeLinear",
})
# fmt: on
_COMPARE_OR_DIVIDE = ("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Min", "Max", "Div", "Mod")
_RANK = ("ArgMax", "ArgMin", "TopK", "ReduceMax", "ReduceMin")
_TYPE_ATTRIBUTES = ("dtype", "output_datatype")


@legalize(example='on "orin" (x: i16[n, 4]) => Add(x, x)')
def widen(b: Edit, node: ir.Node) -> Results:
    """Compute in a wider type than one that the target lacks, or than bfloat16, which many of its layers lack."""
    facts = [b.fact(value) for value in (*operands(node), *node.outputs)]
    missing = {fact.dtype for fact in facts if is_missing(b, fact.dtype) or fact.dtype == BF16}
    if not missing or node.op_type in _READS_WIDTH or schema_of(op_of(node)) is None or subgraphs(node):
        return None
    if not all(fact.is_tensor and fact.dtype != UNDEFINED for fact in facts):
        return None
    ignores_sign = node.op_type in _IGNORES_SIGN or (
        node.op_type.startswith(("Bitwise", "Scatter")) and attribute(node, "reduction") not in ("min", "max")
    )
    if not ignores_sign and any(may_look_negative(b, value) for value in operands(node)):
        raise Decline("an unsigned operand may be too large for the signed type that it is promoted to")
    promotions = {dtype: _promoted_type_at(b, node, dtype) for dtype in missing}
    for dtype in missing:
        _note_precision(b, dtype)
    inputs = [value and widened(b, value, promotions.get(b.fact(value).dtype)) for value in node.inputs]
    results = b.copy(node, inputs, **_retyped_attributes(node, promotions))
    if any(b.fact(value).dtype in missing for value in results):
        raise Decline("its result has that type whatever its operands are")
    dtypes = [b.fact(value).dtype for value in node.outputs]
    return [narrowed(b, x, dtype, node.op_type in MOVES or dtype == BF16) for x, dtype in zip(results, dtypes)]


@legalize("Cast", example='on "orin" (x: i32[n, 4] in -10**6..10**6) => Cast(Cast(x, to=i16), to=f32)')
def cast_through_missing_type(b: Edit, node: ir.Node) -> Results:
    """Replace a cast to a missing type and on to another by the wrap-around or rounding that it does."""
    (middle,), (result,) = operands(node), node.outputs
    dtype, wanted = b.fact(middle).dtype, b.fact(result).dtype
    if not is_missing(b, dtype):
        return None
    if middle.const_value is not None and dtype == F64:
        return b.cast(widened(b, middle), wanted)
    if (first := producer(middle, "Cast")) is None:
        return None
    (x,) = operands(first)
    if dtype not in LIMITS:
        _note_precision(b, dtype)
        rounds = dtype != F64 and LOSSLESS not in first.metadata_props
        return b.cast(_rounded(b, b.cast(x, F32), dtype, attribute(first, "saturate")) if rounds else x, wanted)
    if LOSSLESS in first.metadata_props and not may_look_negative(b, middle):
        return b.cast(x, wanted)
    held = as_integer_type(b, x, dtype)
    keeps_bits = wanted == BOOL or (wanted in LIMITS and wanted.bitwidth <= dtype.bitwidth)
    if keeps_bits or not may_look_negative(b, middle):
        return b.cast(held, wanted)
    if wanted in LIMITS:
        wide = b.cast(held, promoted_type(b, wanted))
        return b.cast(b.Add(wide, shift_left(b, indicator(b, b.Less(wide, 0), wide), dtype.bitwidth)), wanted)
    signed = b.cast(held, F32)
    return b.cast(b.Where(b.Less(signed, 0), b.Add(signed, 2.0**dtype.bitwidth), signed), wanted)


@legalize("Cast", example="(x: u8[n, 4]) => Cast(x, to=i32)")
def read_uint8_input(b: Edit, node: ir.Node) -> Results:
    """A uint8 input can be cast only to a float."""
    (x,), wanted = operands(node), attribute(node, "to")
    if x.graph is not b.program.graph or not x.is_graph_input() or b.fact(x).dtype != U8 or wanted in (F32, F16):
        return None
    return b.Cast(b.Cast(x, to=F32), to=wanted)


@legalize(*_COMPARE_OR_DIVIDE, example='on "orin" (x: u32[n, 4] in 0..2**32) => Less(x, 2**31), Div(x, 7)')
def unsigned_arithmetic(b: Edit, node: ir.Node) -> Results:
    """Compare and divide unsigned integers that are promoted to signed ones of the same width."""
    if len(node.inputs) < 2 or not any(may_look_negative(b, value) for value in operands(node)):
        return None
    op, dtype = node.op_type, b.fact(node.outputs[0]).dtype
    x, y, *others = (widened(b, value) for value in operands(node))
    if op in INEQUALITIES:
        less = less_unsigned(b, x, y) if op in ("Less", "GreaterOrEqual") else less_unsigned(b, y, x)
        return b.Not(less) if op.endswith("Equal") else less
    if op in ("Div", "Mod"):
        quotient = divide_unsigned(b, x, y)
        return narrowed(b, quotient if op == "Div" else b.Sub(x, b.Mul(quotient, y)), dtype)
    for other in (y, *others):
        x = b.Where(less_unsigned(b, x, other), *((x, other) if op == "Min" else (other, x)))
    return narrowed(b, x, dtype)


@legalize(
    *_RANK, example='on "orin" (x: u32[n, 9] in 0..2**32) => ArgMax(x, axis=1) gives ArgMax(Cast(x, to=f64), axis=1)'
)
def unsigned_order(b: Edit, node: ir.Node) -> Results:
    """Order unsigned integers as signed ones, by flipping the top bit."""
    x, *others = node.inputs
    if x is None or not may_look_negative(b, x):
        return None
    dtype, signed = b.fact(x).dtype, widened(b, x)
    top_bit = LIMITS[b.fact(signed).dtype][0]
    if dtype == U64 and not has_int64(b):
        b.assume("uint64 values that are ranked fit in 31 bits, as TensorRT 8 has no wider integers")
        top_bit = 0
    first, *indices = b.copy(node, [b.Add(signed, top_bit), *others])
    return first if node.op_type.startswith("Arg") else [narrowed(b, b.Add(first, top_bit), dtype), *indices]


def _promoted_type_at(b: Edit, node: ir.Node, dtype: ir.DataType) -> ir.DataType:
    """Images and tables of bytes are moved as floats, which is what they are about to become."""
    schema, promoted = schema_of(op_of(node)), F32 if dtype == BF16 else promoted_type(b, dtype)
    assert schema is not None
    typed = [schema.input(i) for i, value in enumerate(node.inputs) if value and b.fact(value).dtype == dtype]
    moves_bytes = node.op_type in MOVES and dtype.bitwidth <= 8
    return F32 if promoted == I32 and (moves_bytes or any(I32 not in each.dtypes for each in typed)) else promoted


def _retyped_attributes(node: ir.Node, promotions: dict[ir.DataType, ir.DataType]) -> dict[str, Any]:
    changes: dict[str, Any] = {
        name: promotions[dtype] for name in _TYPE_ATTRIBUTES if (dtype := attribute(node, name)) in promotions
    }
    if node.op_type == "ConstantOfShape" and (value := attribute(node, "value")) and value.dtype in promotions:
        changes["value"] = promoted_array(value.numpy(), promotions[value.dtype])
    return changes


def _note_precision(b: Edit, dtype: ir.DataType) -> None:
    if dtype == F64:
        b.assume("float32's 7 digits and range are enough where the model uses float64, which no TensorRT has")
    elif dtype == BF16:
        b.assume("bfloat16 arithmetic may be done in float32, which rounds less")


def _rounded(b: Edit, x: ir.Value, dtype: ir.DataType, saturates: bool) -> ir.Value:
    """The float32 `x`, rounded to the nearest value of a smaller float type."""
    if dtype.is_integer() or (dtype != BF16 and (not saturates or dtype.mantissa_bitwidth == 0)):
        raise Decline(f"a cast to {dtype_name(dtype)} that wraps around, or does not saturate, is not supported")
    if dtype != BF16:
        x = b.Clip(x, -float(dtype.max), float(dtype.max))
    return nearest_multiple(b, x, last_place(b, x, dtype.mantissa_bitwidth + 1, dtype))
