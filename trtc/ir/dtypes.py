"""Element types: their short names, families and ranges."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from trtc.support.arrays import Array, holding

BOOL, UNDEFINED = DataType.BOOL, DataType.UNDEFINED
F16, BF16, F32, F64 = DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE
I8, I16, I32, I64 = DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64
U8, U16, U32, U64 = DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1

FLOATS = frozenset({F16, BF16, F32, F64})
SIGNED = frozenset({I8, I16, I32, I64})
UNSIGNED = frozenset({U8, U16, U32, U64})
INTEGERS = SIGNED | UNSIGNED

BY_SHORT_NAME = {
    "bool": BOOL, "f16": F16, "bf16": BF16, "f32": F32, "f64": F64,
    "i4": DataType.INT4, "i8": I8, "i16": I16, "i32": I32, "i64": I64,
    "u4": DataType.UINT4, "u8": U8, "u16": U16, "u32": U32, "u64": U64,
}  # fmt: skip

# The values that each integer type, and bool, can hold.
LIMITS: dict[DataType, tuple[int, int]] = {BOOL: (0, 1)} | {
    dtype: (int(np.iinfo(dtype.numpy()).min), int(np.iinfo(dtype.numpy()).max)) for dtype in INTEGERS
}


def fits(bounds: tuple[float, float], dtype: DataType) -> bool:
    """Whether the integer type holds every value within `bounds`."""
    return LIMITS[dtype][0] <= bounds[0] and bounds[1] <= LIMITS[dtype][1]


def dtype_name(dtype: DataType) -> str:
    """The name that numpy, the manifest and messages use."""
    return dtype.name.lower() if dtype in (UNDEFINED, DataType.STRING) else dtype.numpy().name


def fits_32_bits(array: Array) -> bool:
    is_wide = array.dtype.kind in "iu" and array.itemsize > I32.itemsize
    return not is_wide or fits((int(array.min(initial=0)), int(array.max(initial=0))), I32)


def in_dtype(array: Array, dtype: DataType) -> Array | None:
    return holding(array, dtype.numpy())
