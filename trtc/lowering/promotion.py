"""A value of a type that the target lacks is computed in its promoted type, which the target has.

A narrow integer keeps its value. One as wide as its promoted type, such as uint64 in int64, keeps its bit pattern.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32, F64, I8, I32, I64, LIMITS, U32, U64, fits
from trtc.ir.nodes import constant_of
from trtc.lowering.exact_int import has_int64, wrapped
from trtc.rewrite.builder import Builder
from trtc.rewrite.fold import FREE_BYTES
from trtc.support.arrays import Array
from trtc.targets.legality import computes_in

# Metadata of a Cast to a missing type that need not wrap or round its operand.
LOSSLESS = "trtc.lossless"

_HALF_EXACT = 2**11


def promoted_type(b: Builder, dtype: ir.DataType) -> ir.DataType:
    """The type itself, if the target has it or nothing can stand in for it."""
    target = b.program.target
    if target is None or computes_in(target, dtype):
        return dtype
    if dtype in LIMITS:
        return I64 if dtype == U64 or (dtype == U32 and has_int64(b)) else I32
    return F32 if dtype.is_floating_point() or dtype.is_integer() else dtype  # the integers here have 2 or 4 bits


def is_missing(b: Builder, dtype: ir.DataType) -> bool:
    return promoted_type(b, dtype) != dtype


def may_look_negative(b: Builder, x: ir.Value) -> bool:
    """Whether `x` is promoted as a bit pattern whose top bit may be set."""
    fact = b.fact(x)
    return fact.dtype in LIMITS and not fits(fact.bounds or LIMITS[fact.dtype], promoted_type(b, fact.dtype))


def widened(b: Builder, x: ir.Value, promoted: ir.DataType | None = None) -> ir.Value:
    dtype = b.fact(x).dtype
    promoted = promoted or promoted_type(b, dtype)
    if dtype == promoted or (array := constant_of(x)) is None:
        return b.cast(x, promoted)
    if dtype.is_integer() and promoted == F32:
        return compact_floats(b, array if dtype in LIMITS else array.astype(np.int8), as_int8=False)
    return b.constant(promoted_array(array, promoted))


def narrowed(b: Builder, x: ir.Value, dtype: ir.DataType, lossless: bool = False) -> ir.Value:
    """`x` as `dtype`. The cast goes away when whatever reads it has been widened too."""
    result = b.cast(x, dtype)
    if lossless and result is not x and (cast := result.producer()) is not None:
        cast.metadata_props[LOSSLESS] = "1"
    return result


def promoted_array(array: Array, promoted: ir.DataType) -> Array:
    """A float64 beyond float32's range stays finite, and one too small for it stays above zero."""
    if array.dtype == F64.numpy():
        limits = np.finfo(np.float32)
        held = np.copysign(np.clip(np.abs(array), limits.tiny, limits.max), array)
        array = np.where(np.isfinite(array) & (array != 0), held, array)
    return array.astype(promoted.numpy())


def compact_floats(b: Builder, integers: Array, as_int8: bool = True) -> ir.Value:
    """Integers as a float32 tensor. A large one is stored in the smallest type that the target can read it from."""
    if integers.size * F32.itemsize > FREE_BYTES:
        lo, hi = int(integers.min()), int(integers.max())
        target = b.program.target
        if as_int8 and fits((lo, hi), I8) and target and target.is_strongly_typed:
            return b.DequantizeLinear(integers.astype(np.int8), np.float32(1), np.int8(0))
        if max(-lo, hi) <= _HALF_EXACT:
            return b.Cast(b.constant(integers.astype(F16.numpy())), to=F32)
    return b.constant(integers.astype(np.float32))


def as_integer_type(b: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """What the promoted type of `dtype` holds after a cast of `x` to `dtype`."""
    promoted, source = promoted_type(b, dtype), b.fact(x).dtype
    if source.is_floating_point() and dtype.bitwidth == promoted.bitwidth:
        x = b.cast(x, F32)
        x = b.Where(b.Less(x, 2.0 ** (dtype.bitwidth - 1)), x, b.Sub(x, 2.0**dtype.bitwidth))
    if source == I64:
        return b.cast(wrapped(b, x, dtype), promoted)
    return wrapped(b, b.cast(x, promoted), dtype)
