"""int64 constants beyond 32 bits, on TensorRT 8. Only those that stand for "no limit" can shrink."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.ir.dtypes import I32, I64, LIMITS
from trtc.ir.nodes import attribute
from trtc.ir.traits import COMPARISONS, MOVES
from trtc.lowering.exact_int import has_int64
from trtc.preconditions.int64 import STRICTLY_WITHIN
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array
from trtc.targets.limits.types import wide_constants

_NEAR_THE_LIMIT = 2**62  # such a constant means infinity, and no quantity


@legalize(example='on "orin" (x: i64[n]) => Min(x, highest(i64))')
def shrink_limit(b: Edit, node: ir.Node) -> Results:
    """Use the limit of int32 for a constant that is only ever compared with."""
    if has_int64(b):
        return None
    if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) and fill.dtype == I64:
        return _copy_with_fill(b, node, fill.numpy())
    if not (wide := wide_constants(Site(b.program.analysis, node))):
        return None
    inputs = list(node.inputs)
    for index in wide:
        inputs[index] = b.constant(_shrunk(b, node, index, b.array(inputs[index])))
    return b.copy(node, inputs)


def _copy_with_fill(b: Edit, node: ir.Node, fill: Array) -> Results:
    return None if fill == fill.clip(*LIMITS[I32]) else b.copy(node, value=_shrunk(b, node, 0, fill))


def _shrunk(b: Edit, node: ir.Node, index: int, array: Array) -> Array:
    shrunk: Array = np.asarray(array.clip(*LIMITS[I32]))
    wide = array[array != shrunk]
    for sign in set(np.sign(wide).tolist()):
        is_infinity = bool((np.abs(wide.astype(float)) >= _NEAR_THE_LIMIT).all())
        if not (_absorbs(node, index, sign) or (is_infinity and _is_absorbed_later(node, sign))):
            raise Decline(f"{wide.flat[0]} is used as a number, and not just as a limit; choose a target with int64")
    b.assume(STRICTLY_WITHIN)
    return shrunk


def _absorbs(node: ir.Node, index: int, sign: int) -> bool:
    """Whether the size of a huge operand of this sign makes no difference to the result."""
    extreme = "Min" if sign > 0 else "Max"
    orders = node.op_type in (*COMPARISONS, "ArgMin", "ArgMax", extreme, f"Reduce{extreme}")
    return orders or (node.op_type == "Slice" and index > 0)


def _is_absorbed_later(start: ir.Node, sign: int) -> bool:
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        if node.op_type not in (*MOVES, "ConstantOfShape") or node.outputs[0].is_graph_output():
            return False
        for consumer, index in (use for value in node.outputs for use in value.uses()):
            if consumer not in seen and not _absorbs(consumer, index, sign):
                seen.add(consumer)
                pending.append(consumer)
    return True
