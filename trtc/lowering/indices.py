"""Arithmetic on positions along an axis, for several families of converters."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import I32
from trtc.rewrite.builder import Builder


def step_count(start: Dim, end: Dim, step: Dim) -> Dim:
    """`len(range(start, end, step))`, whatever the sign of `step`."""
    sign = 1 - 2 * dims.is_negative(step)
    return dims.ceil_div(dims.maximum((end - start) * sign, 0), dims.maximum(step * sign, 1))


def positions(b: Builder, size: Dim, trailing: int = 0) -> ir.Value:
    """The int32 numbers below `size`, along an axis that has `trailing` axes after it."""
    numbers = b.Range(b.constant(0, I32), size, 1)
    return b.Unsqueeze(numbers, list(range(1, trailing + 1))) if trailing else numbers


def split(b: Builder, value: ir.Value, *shares: int, axis: int = -1) -> Sequence[ir.Value]:
    """Parts whose sizes are in that proportion."""
    unit = b.shape(value)[axis] // sum(shares)
    return b.ops("Split", len(shares), [value, [unit * n for n in shares]], {"axis": axis}) if shares[1:] else [value]


def axes_mask(*axes: int) -> int:
    return sum(1 << axis for axis in set(axes))
