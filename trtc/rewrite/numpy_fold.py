"""The operators that numpy computes to the bit. Folding any other takes a process that runs onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.facts import Fact, all_known
from trtc.analysis.ops.indexing import slice_extent
from trtc.ir.dtypes import BOOL, F16, F32, F64, FLOATS, INTEGERS
from trtc.ir.nodes import attribute
from trtc.support.arrays import Array

Kernel: TypeAlias = Callable[..., object]  # of the node, the result's fact and the operands

_NUMPY_TYPES = INTEGERS | {BOOL, F16, F32, F64}
POINTWISE: dict[str, Callable[..., object]] = {  # of the operands alone
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *all: functools.reduce(np.maximum, all),
    "Min": lambda *all: functools.reduce(np.minimum, all),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *all: functools.reduce(np.add, all),
    "Where": np.where,
}


def _sliced(x: Array, starts: Array, ends: Array, *rest: Array | None) -> Array:
    axes, steps = (*rest, None, None)[:2]
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        step = 1 if steps is None else int(steps[index])
        first, length = known(all_known(slice_extent(x.shape[axis], int(starts[index]), int(ends[index]), step)))
        x = x.swapaxes(0, axis)[first::step][:length].swapaxes(0, axis)
    return x


def _extreme(pick: Callable[..., Array], node: ir.Node, y: Fact, x: Array, axes: Array | None = None) -> Array:
    chosen = tuple(axes.tolist()) if axes is not None and axes.size else None
    return x if chosen is None and attribute(node, "noop_with_empty_axes") else pick(x, chosen).reshape(y.shape)


_MOVES: dict[str, Kernel] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda node, y, x, *_: x.reshape(y.shape)),
    "Identity": lambda node, y, x: x,
    "Concat": lambda node, y, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Transpose": lambda node, y, x: x.transpose(attribute(node, "perm")),
    "Expand": lambda node, y, x, _: np.broadcast_to(x, y.shape),
    "Tile": lambda node, y, x, repeats: np.tile(x, repeats),
    "Slice": lambda node, y, *all: _sliced(*all),
    "Gather": lambda node, y, x, indices: x.take(indices, attribute(node, "axis")),
}
_KERNELS: dict[str, Kernel] = {
    **_MOVES,
    **dict.fromkeys(POINTWISE, lambda node, y, *all: POINTWISE[node.op_type](*all)),
    "Clip": lambda node, y, x, lo, hi: np.where(hi < (raised := np.where(x < lo, lo, x)), hi, raised).reshape(y.shape),
    "Cast": lambda node, y, x: x.astype(y.dtype.numpy()),
    "Range": lambda node, y, start, _, step: start.ravel() + step.ravel() * np.arange(y.size, dtype=start.dtype),
    "ConstantOfShape": lambda node, y, _: np.full(y.shape, y.bounds[0], y.dtype.numpy()),
    "ReduceMax": functools.partial(_extreme, np.max),
    "ReduceMin": functools.partial(_extreme, np.min),
}
# Where a kernel is right for only some operands. Those that have bounds hold no NaN, and are not empty.
_CONDITIONS: dict[str, Callable[[Sequence[Fact]], bool]] = {
    **dict.fromkeys(("ReduceMax", "ReduceMin", "Sign"), lambda given: given[0].bounds is not None),
    **dict.fromkeys(("Ceil", "Div", "Floor", "Reciprocal", "Round"), lambda given: given[0].dtype in FLOATS),
    "Clip": lambda given: len(given) == 3 and all(each.size == 1 and each.bounds for each in given[1:]),
    "Range": lambda given: given[0].dtype in INTEGERS,
    "Sum": lambda given: given[0].dtype != F16,  # whose partial sums onnxruntime does not round
}


def is_exact(op: str, given: Sequence[Fact]) -> bool:
    """Whether the operator's kernel, if it has one, serves for operands with these facts."""
    return all(fact.dtype in _NUMPY_TYPES for fact in given) and (op not in _CONDITIONS or _CONDITIONS[op](given))


def kernel_for(node: ir.Node, given: Sequence[Fact], result: Fact) -> Kernel | None:
    if result.static_shape is None or result.dtype not in _NUMPY_TYPES or not is_exact(node.op_type, given):
        return None
    return None if node.op_type == "ConstantOfShape" and result.bounds is None else _KERNELS.get(node.op_type)
