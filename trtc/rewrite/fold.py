"""Computing a node at compile time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import interval
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import BOOL, F16, F32, F64, INTEGERS, Array
from trtc.ir.nodes import attribute, is_anchor, is_random, op_of, operands, subgraphs, use_count
from trtc.ir.schema import schema_of

if TYPE_CHECKING:
    from trtc.rewrite.program import Program

FREE_BYTES = 1 << 14  # a result this small is always worth storing
MAX_FORCED_BYTES = 1 << 26  # the most that is stored because the target could not compute it

_NUMPY_TYPES = INTEGERS | {BOOL, F16, F32, F64}
# TensorRT makes int8 layers of these where they are legal. Elsewhere their patterns choose how to store the weights.
_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")

# Operators that numpy computes to the bit, given the node, the result's fact and the operands.
_KERNELS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda node, y, x, *_: x.reshape(y.shape)),
    "Identity": lambda node, y, x: x,
    "Add": lambda node, y, a, b: a + b,
    "Sub": lambda node, y, a, b: a - b,
    "Mul": lambda node, y, a, b: a * b,
    "Min": lambda node, y, *all: functools.reduce(np.minimum, all),
    "Max": lambda node, y, *all: functools.reduce(np.maximum, all),
    "Neg": lambda node, y, x: -x,
    "Sqrt": lambda node, y, x: np.sqrt(x),
    "Where": lambda node, y, condition, a, b: np.where(condition, a, b),
    "Cast": lambda node, y, x: x.astype(y.dtype.numpy()),
    "Concat": lambda node, y, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Transpose": lambda node, y, x: x.transpose(attribute(node, "perm")),
    "Expand": lambda node, y, x, _: np.broadcast_to(x, y.shape),
    "Gather": lambda node, y, x, indices: x.take(indices, attribute(node, "axis")),
    "ConstantOfShape": lambda node, y, _: np.full(y.shape, y.bounds[0], y.dtype.numpy()),
}


def fold(program: Program, node: ir.Node) -> Sequence[Array] | None:
    """The node's results, if they are known and storing them would not blow up the file."""
    results = [program.fact(value) for value in node.outputs]
    if is_anchor(node):
        return None
    if all(fact.ints is not None for fact in results):
        return [np.array(fact.ints, fact.dtype.numpy()).reshape(fact.static_shape or ()) for fact in results]
    inputs = operands(node)
    if any(value.const_value is None for value in inputs) or is_random(node) or subgraphs(node):
        return None
    if schema_of(op_of(node)) is None or not all(fact.is_tensor for fact in results):
        return None
    if node.op_type in _QUANTIZATION and program.target is not None:
        return None
    if not _worth_storing(program, node, sum(map(_bytes, results))):
        return None
    return _compute(program, node, results)


def _bytes(fact: Fact) -> float:
    return math.inf if fact.size is None else interval(fact.size)[1] * fact.dtype.itemsize


def _worth_storing(program: Program, node: ir.Node, size: float) -> bool:
    # Weights in other files take no memory until they are read, and a model that has them may not fit if they are.
    sole = [value.const_value for value in operands(node) if use_count(value) == 1]
    freed = sum(tensor.nbytes for tensor in sole if tensor is not None and not isinstance(tensor, ir.ExternalTensor))
    if size <= max(FREE_BYTES, freed):
        return True
    readers = [use.node for value in node.outputs for use in value.uses()]
    return size <= MAX_FORCED_BYTES and not all(map(program.is_legal, (node, *readers)))


def _compute(program: Program, node: ir.Node, results: list[Fact]) -> Sequence[Array] | None:
    facts = [*map(program.fact, operands(node)), *results]
    kernel = _KERNELS.get(node.op_type)
    if node.op_type == "ConstantOfShape" and results[0].bounds is None:
        kernel = None
    if kernel is None or results[0].static_shape is None or any(fact.dtype not in _NUMPY_TYPES for fact in facts):
        from trtc.rewrite.evaluate import evaluate_node

        return evaluate_node(program, node)
    arrays = [value.const_value.numpy() for value in operands(node) if value.const_value]
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(kernel(node, results[0], *arrays), order="C")]
    except (ValueError, IndexError):
        return None  # it would fail at run time too, but may be in a branch that never runs
