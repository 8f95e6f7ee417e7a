"""What is known of one value, and the shape constraints that a node imposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypeGuard, cast

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import Dim, Origin, origin_of, product
from trtc.ir.dtypes import BOOL, FLOATS, LIMITS, UNDEFINED, dtype_name
from trtc.support.arrays import Array

MAX_CONTENT = 64  # elements; also the most that a TensorRT shape tensor holds
_MAX_SCANNED_FLOATS = 1024  # weights are never read just to be described

Shape: TypeAlias = tuple[Dim, ...]
Bounds: TypeAlias = tuple[float, float]  # exact integers for an integer type


@attrs.frozen
class Fact:
    """Holds in every run whose inputs meet the graph's shape constraints. None means unknown."""

    dtype: ir.DataType = UNDEFINED
    shape: Shape | None = None
    content: tuple[Dim, ...] | None = None  # the elements of a small integer or bool tensor, row by row
    bounds: Bounds | None = None  # every element lies within, so none is NaN
    origin: Origin = Origin.DATA  # what the elements depend on
    is_tensor: bool = True  # False for a sequence or an optional, whose `dtype` is that of its tensors

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def size(self) -> Dim | None:
        return None if self.shape is None else product(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        return all_known(self.shape)

    @property
    def fits_shape_tensor(self) -> bool:
        return (shape := self.static_shape) is not None and math.prod(shape) <= MAX_CONTENT

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The elements, if every one is a known number."""
        return all_known(self.content)

    @property
    def shape_origin(self) -> Origin:
        return Origin.DATA if self.shape is None else origin_of(self.shape)

    @property
    def shape_depends_on_data(self) -> bool:
        return self.shape_origin == Origin.DATA

    @property
    def value_range(self) -> Bounds | None:
        """`bounds`, or failing that the range of an integer type."""
        return self.bounds or LIMITS.get(self.dtype)

    def content_array(self) -> Array | None:
        if self.content is None:
            return None
        return np.array(self.content, dtype=object).reshape(cast("tuple[int, ...]", self.shape))

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{dtype_name(self.dtype)}[{dims}]" if self.is_tensor else f"sequence of {dtype_name(self.dtype)}"


@attrs.frozen
class Constraint:
    """A relation between sizes without which a node fails. `broadcast` is `==`, unless a side is 1."""

    relation: Literal["==", ">=", "broadcast"]
    left: Dim
    right: Dim
    node: str = attrs.field(eq=False)
    expands: bool = attrs.field(default=False, eq=False)  # the node is there to repeat a `left` of 1


def is_static(dims: Sequence[Dim]) -> TypeGuard[Sequence[int]]:
    return all(isinstance(dim, int) for dim in dims)


def all_known(dims: Sequence[Dim] | None) -> tuple[int, ...] | None:
    return tuple(dims) if dims is not None and is_static(dims) else None


def join_bounds(facts: Sequence[Fact]) -> Bounds | None:
    """Bounds for elements drawn from any of `facts`."""
    known = [bounds for fact in facts if (bounds := fact.value_range)]
    return (min(lo for lo, _ in known), max(hi for _, hi in known)) if known and len(known) == len(facts) else None


def constant_fact(tensor: ir.TensorProtocol) -> Fact:
    dtype, shape = tensor.dtype, cast("tuple[int, ...]", tuple(tensor.shape))
    size = math.prod(shape)
    content = bounds = None
    if dtype in LIMITS and size <= MAX_CONTENT:
        content = tuple((tensor.numpy().astype(np.uint8) if dtype == BOOL else tensor.numpy()).ravel().tolist())
        bounds = (min(content), max(content)) if content else None
    elif size and dtype in LIMITS:
        array = tensor.numpy()
        bounds = int(array.min()), int(array.max())
    elif 0 < size <= _MAX_SCANNED_FLOATS and dtype in FLOATS:
        array = tensor.numpy()
        lo, hi = float(array.min()), float(array.max())
        bounds = (lo, hi) if lo <= hi else None
    return Fact(dtype, shape, content, bounds, Origin.CONSTANT)
