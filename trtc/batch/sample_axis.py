"""Operators that work along an axis into which the only sample's axis has gone, as after `x[0]` or `squeeze()`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.analysis.ops.reduction import reduced_axes
from trtc.ir.nodes import attribute, op_of
from trtc.ir.traits import REDUCTIONS
from trtc.rewrite.builder import Builder, Operand

_ALONG_ONE_AXIS = frozenset(
    {"ArgMax", "ArgMin", "Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax"}
    | {"Split", "TopK"}
)


def behind_sample_axis(
    b: Builder, site: Site, stacked: Callable[[int], ir.Value], others: Sequence[Operand]
) -> Sequence[ir.Value] | None:
    """The node's results with a new first axis for the samples, if the operator is one that allows it.

    `stacked(i)` is operand i with that axis. `others` are the operands after the first, as all samples share them.
    """
    node, op, rank = site.node, op_of(site.node), len(site.shape())
    if op == "Concat":
        return [b.Concat(*map(stacked, range(len(node.inputs))), axis=attribute(node, "axis") % rank + 1)]
    if op in _ALONG_ONE_AXIS:
        return b.copy(node, [stacked(0), *others], axis=attribute(node, "axis") % rank + 1)
    if op in REDUCTIONS and (axes := reduced_axes(site)):
        return b.copy(node, [stacked(0), [axis + 1 for axis in sorted(axes)]])
    if op == "CumSum":
        return b.copy(node, [stacked(0), site.ints(1)[0] % rank + 1])
    if op == "Slice":
        named = site.ints(3) if site.has(3) else range(len(site.dims(1)))
        return b.copy(node, [stacked(0), *others[:2], [axis % rank + 1 for axis in named], *others[3:]])
    if op == "MatMul" and len(site.shape(1)) <= 2:
        return [b.MatMul(stacked(0), *others)]
    return None
