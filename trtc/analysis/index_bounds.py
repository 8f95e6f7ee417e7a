"""How far a tensor of positions reaches, where that follows from sizes, as for `table[arange(length)]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import op_of, operands
from trtc.ir.traits import KEEPS_ELEMENTS

if TYPE_CHECKING:
    from trtc.analysis.solver import Analysis

_KEEPS_ELEMENTS = KEEPS_ELEMENTS - {"Transpose"} | {"Cast"}
_MAX_STEPS = 32


def greatest_element(analysis: Analysis, value: ir.Value, steps: int = _MAX_STEPS) -> Dim | None:
    """The largest element of an increasing Range, through reshapes, sums and positive factors, which keep it last."""
    node, fact = value.producer(), analysis.fact(value)
    if fact.dtype not in (I32, I64) or fact.size is None or not dims.at_most(1, fact.size):
        return None
    if (only := _scalar(analysis, value)) is not None or node is None or not steps:
        return only
    sources = operands(node)
    scalars = [_scalar(analysis, source) for source in sources]
    match op_of(node), scalars:
        case "Range", [start, _, step] if start is not None and step is not None and dims.at_most(1, step):
            return start + (fact.size - 1) * step
        case "Add", _:
            left, right = (greatest_element(analysis, source, steps // 2) for source in sources)
            return None if left is None or right is None else left + right
        case "Mul", [None, factor] | [factor, None] if factor is not None and dims.at_most(0, factor):
            last = greatest_element(analysis, sources[scalars.index(None)], steps - 1)
            return None if last is None else last * factor
        case op, _ if op in _KEEPS_ELEMENTS:
            return greatest_element(analysis, sources[0], steps - 1)
    return None


def _scalar(analysis: Analysis, value: ir.Value) -> Dim | None:
    content = analysis.fact(value).content
    return content[0] if content and len(content) == 1 else None
