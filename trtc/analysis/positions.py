"""How far a tensor of positions reaches, where that follows from sizes, as for `table[arange(length)]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import op_of, operands

if TYPE_CHECKING:
    from trtc.analysis.engine import Analysis

_KEEPS_ELEMENTS = frozenset({"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze"})
_MAX_STEPS = 16


def greatest_element(analysis: Analysis, value: ir.Value) -> Dim | None:
    """The greatest element of a rising Range, seen through reshapes and added offsets."""
    offset: Dim = 0
    for _ in range(_MAX_STEPS):
        node, fact = value.producer(), analysis.fact(value)
        if node is None or fact.dtype not in (I32, I64) or fact.size is None or not dims.at_most(1, fact.size):
            return None
        sources = operands(node)
        scalars = [
            each[0] if (each := analysis.fact(source).content) and len(each) == 1 else None for source in sources
        ]
        match op_of(node), scalars:
            case "Range", [start, _, step] if start is not None and step is not None and dims.at_most(1, step):
                return offset + start + (fact.size - 1) * step
            case "Add", [None, added] | [added, None] if added is not None:
                offset, value = offset + added, sources[scalars.index(None)]
            case op, _ if op in _KEEPS_ELEMENTS:
                value = sources[0]
            case _:
                return None
    return None
