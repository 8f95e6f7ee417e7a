"""Which nodes select by one and the same mask, and which sizes count what it selects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import BOOL
from trtc.ir.nodes import operands, producer
from trtc.ir.traits import RESHAPES


@attrs.frozen
class Selection:
    """The nonzero elements of `mask`, in row-major order.

    An axis of *width* w has w neighbouring positions for each of them, as `x[mask].flatten()` has.
    """

    mask: ir.Value
    sources: Sequence[ir.Node]  # the NonZero nodes
    widths: Mapping[Symbol, Dim]  # the symbols that are a multiple of the number selected

    def counts(self, *sizes: Dim) -> bool:
        """Whether any of these depends on the number selected."""
        return not self.widths.keys().isdisjoint(dims.symbols(*sizes))

    def width(self, size: Dim) -> Dim | None:
        """`size` divided by the number selected, if that is the same for every number."""
        if not self.counts(size):
            return None
        # Broadcasting and Reshape treat 0 and 1 apart, so those are tried apart.
        many = Symbol("selected", lo=2).dim
        try:
            none, one, more = (
                dims.substitute(size, {symbol: count * width for symbol, width in self.widths.items()})
                for count in (0, 1, many)
            )
        except ZeroDivisionError:
            return None
        return one if none == 0 and more == many * one else None


def find_selections(analysis: Analysis, nodes: Iterable[ir.Node]) -> list[Selection]:
    """Group NonZero nodes by their mask, along with the ReduceSum nodes that count it."""
    groups: dict[tuple[ir.Value, ir.Graph | None], tuple[list[ir.Node], dict[Symbol, Dim]]] = {}
    for node in nodes:
        if (count := _count(analysis, node)) is not None:
            mask, width = _plainest_mask(analysis, operands(node)[0])
            sources, widths = groups.setdefault((mask, node.graph), ([], {}))
            if node.op_type == "NonZero":
                sources.append(node)
            widths[count] = width
    return [Selection(mask, sources, widths) for (mask, _), (sources, widths) in groups.items() if sources]


def listed_mask(analysis: Analysis, indices: ir.Value) -> ir.Value | None:
    """The mask whose nonzero positions `indices` list one after the other, as Gather or GatherND takes them."""
    size, transposes, reshapes = analysis.fact(indices).size, 0, 0
    while node := producer(indices, *RESHAPES, "Transpose", "Cast", "Gather"):
        if node.op_type == "Gather" and analysis.fact(operands(node)[1]).ints not in ((0,), (-1,)):
            return None
        if node.op_type == "Cast" and analysis.fact(indices).dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            return None
        transposes += node.op_type == "Transpose"
        reshapes += node.op_type not in ("Transpose", "Cast")
        indices = operands(node)[0]
        if analysis.fact(indices).size != size:
            return None
    if (source := producer(indices, "NonZero")) is None:
        return None
    mask = operands(source)[0]
    return mask if analysis.fact(mask).rank == 1 or (transposes, reshapes) == (1, 0) else None


def _count(analysis: Analysis, node: ir.Node) -> Symbol | None:
    """The symbol for the number of nonzero elements that `node` finds."""
    x, result = analysis.fact(operands(node)[0]), analysis.fact(node.outputs[0])
    if node.op_type == "NonZero":
        return dims.as_symbol(result.shape[1]) if x.shape and result.shape else None
    is_count = x.shape is not None and x.value_range == (0, 1) and result.content and len(result.content) == 1
    return dims.as_symbol(result.content[0]) if is_count and result.content else None


def _plainest_mask(analysis: Analysis, mask: ir.Value) -> tuple[ir.Value, Dim]:
    """A mask and a width, such that `mask` is that one with each element repeated so many times."""
    width: Dim = 1
    while node := producer(mask, *RESHAPES, "Cast", "Expand", "Tile"):
        source = operands(node)[0]
        before, after = analysis.fact(source), analysis.fact(mask)
        if before.shape is None or after.shape is None:
            break
        if node.op_type == "Cast" and BOOL not in (before.dtype, after.dtype):
            break
        if node.op_type in ("Expand", "Tile"):
            aligned = (1,) * (len(after.shape) - len(before.shape)) + before.shape
            kept = max((axis + 1 for axis, size in enumerate(aligned) if size != 1), default=0)
            if aligned[:kept] != after.shape[:kept]:
                break
            width *= dims.product(after.shape[kept:])
        mask = source
    return mask, width
