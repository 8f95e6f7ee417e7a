"""The operators that numpy computes to the bit. Folding any other takes a process that runs onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.analysis.facts import Fact, all_known
from trtc.analysis.ops.indexing import slice_extent
from trtc.analysis.site import known
from trtc.ir.dtypes import BOOL, F16, F32, F64, INTEGERS, Array
from trtc.ir.nodes import attribute

Kernel: TypeAlias = Callable[..., object]  # of the node, the result's fact and the operands

_NUMPY_TYPES = INTEGERS | {BOOL, F16, F32, F64}
_UFUNCS: dict[str, Callable[..., object]] = {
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
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def _sliced(x: Array, starts: Array, ends: Array, *rest: Array | None) -> Array:
    axes, steps = (*rest, None, None)[:2]
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        step = 1 if steps is None else int(steps[index])
        first, length = known(all_known(slice_extent(x.shape[axis], int(starts[index]), int(ends[index]), step)))
        x = x.swapaxes(0, axis)[first::step][:length].swapaxes(0, axis)
    return x


_MOVES: dict[str, Kernel] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda node, y, x, *_: x.reshape(y.shape)),
    "Identity": lambda node, y, x: x,
    "Where": lambda node, y, condition, a, b: np.where(condition, a, b),
    "Concat": lambda node, y, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Transpose": lambda node, y, x: x.transpose(attribute(node, "perm")),
    "Expand": lambda node, y, x, _: np.broadcast_to(x, y.shape),
    "Tile": lambda node, y, x, repeats: np.tile(x, repeats),
    "Slice": lambda node, y, *all: _sliced(*all),
    "Gather": lambda node, y, x, indices: x.take(indices, attribute(node, "axis")),
}
_KERNELS: dict[str, Kernel] = {
    **_MOVES,
    **dict.fromkeys(_UFUNCS, lambda node, y, *all: _UFUNCS[node.op_type](*all)),
    "Min": lambda node, y, *all: functools.reduce(np.minimum, all),
    "Max": lambda node, y, *all: functools.reduce(np.maximum, all),
    "Sum": lambda node, y, *all: functools.reduce(np.add, all),
    "Clip": lambda node, y, x, lo, hi: np.where(hi < (raised := np.where(x < lo, lo, x)), hi, raised).reshape(y.shape),
    "Cast": lambda node, y, x: x.astype(y.dtype.numpy()),
    "Range": lambda node, y, start, _, step: start.ravel() + step.ravel() * np.arange(y.size, dtype=start.dtype),
    "ConstantOfShape": lambda node, y, _: np.full(y.shape, y.bounds[0], y.dtype.numpy()),
}
# Where a kernel is right for only some nodes, given the facts of the operands and of the result.
_CONDITIONS: dict[str, Callable[[Sequence[Fact], Fact], bool]] = {
    "Clip": lambda given, y: len(given) == 3 and all(each.size == 1 and each.bounds for each in given[1:]),
    "ConstantOfShape": lambda given, y: y.bounds is not None,
    "Div": lambda given, y: y.dtype not in INTEGERS,
    "Range": lambda given, y: y.dtype in INTEGERS,
    "Sign": lambda given, y: given[0].bounds is not None,  # no NaN
    "Sum": lambda given, y: y.dtype != F16,  # whose partial sums onnxruntime does not round
}


def kernel_for(node: ir.Node, given: Sequence[Fact], result: Fact) -> Kernel | None:
    if result.static_shape is None or any(fact.dtype not in _NUMPY_TYPES for fact in (*given, result)):
        return None
    condition = _CONDITIONS.get(node.op_type)
    return _KERNELS.get(node.op_type) if condition is None or condition(given, result) else None
