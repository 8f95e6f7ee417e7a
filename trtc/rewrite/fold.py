"""Computing a node at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.dims import interval
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import F32
from trtc.ir.nodes import constant_of, is_anchor, is_random, op_of, operands, subgraphs, use_count
from trtc.ir.schema import schema_of
from trtc.rewrite.numpy_fold import POINTWISE, is_exact, kernel_for
from trtc.support.arrays import Array

if TYPE_CHECKING:
    from trtc.rewrite.program import Program

FREE_BYTES = 1 << 14  # a result this small is always worth storing
MAX_FORCED_BYTES = 1 << 26  # the most that is stored because the target could not compute it

# TensorRT makes int8 layers of these where they are legal. Elsewhere their patterns choose how to store the weights.
_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")


def fold(program: Program, node: ir.Node) -> Sequence[Array] | None:
    """The node's results, if they are known and storing them would not blow up the file."""
    if is_anchor(node):
        return None
    results = [program.fact(value) for value in node.outputs]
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
    return compute(program, node)


def fold_pointwise(program: Program, op: str, inputs: Sequence[ir.Value | None]) -> Array | None:
    """The same for small float32 arithmetic, without the node, which takes far longer to make than its result."""
    if op not in POINTWISE:
        return None
    facts = [program.fact(value) for value in inputs if value is not None and value.const_value is not None]
    if not 0 < len(facts) == len(inputs) or facts[-1].dtype != F32 or not is_exact(op, facts):
        return None
    is_small = math.prod(size for fact in facts for size in known(fact.static_shape)) * F32.itemsize <= FREE_BYTES
    return _quietly(POINTWISE[op], *map(constant_of, inputs)) if is_small else None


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


def compute(program: Program, node: ir.Node) -> Sequence[Array] | None:
    """The results of a node whose operands are constant, whatever their size."""
    result = program.fact(node.outputs[0])
    if (kernel := kernel_for(node, [*map(program.fact, operands(node))], result)) is None:
        return program.evaluate(program, node)
    array = _quietly(kernel, node, result, *map(constant_of, node.inputs))
    return None if array is None else [array]


def _quietly(kernel: Callable[..., object], *arguments: object) -> Array | None:
    try:
        with np.errstate(all="ignore"):
            return np.asarray(kernel(*arguments), order="C")
    except (ValueError, IndexError):
        return None  # it would fail at run time too, but may be in a branch that never runs
