"""NonZero, NonMaxSuppression and Unique give a padded tensor and a count, and the work after them stays padded.

So a detector's filtering and suppression need no data-dependent shape. Where a node cannot run on padding, or
padding would cost too much, it reads `padded[:count]`; that Slice becomes a trimmed output or a cut between stages.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import NotInferable
from trtc.analysis.dims import Dim, Origin
from trtc.analysis.parallel_axes import Lane, lanes
from trtc.ir.dtypes import BOOL
from trtc.ir.nodes import describe, is_anchor, op_of, operands, walk
from trtc.ir.traits import GEMMS, RECURRENT, RESHAPES
from trtc.lowering.subgraphs import stack
from trtc.lowering.tensor_ops import expected_size
from trtc.pass_manager.manager import Pass
from trtc.passes.data_dependent.dense_consumers import CONSUMERS
from trtc.passes.data_dependent.dense_rows import Rows
from trtc.passes.data_dependent.nms import padded_suppression
from trtc.passes.data_dependent.padded_consumers import ACROSS_ROWS
from trtc.passes.data_dependent.padded_rows import PaddedRows, coordinates, true_first
from trtc.passes.data_dependent.unique import padded_unique
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit, Program
from trtc.stages.cuts import Cuts

# With more rows than this, padding is kept only through light work on narrow rows.
_FEW_ROWS = 4096
_NARROW_ROW = 64
_MAX_ELEMENTS = 1 << 24
_HEAVY = GEMMS | RECURRENT | {"RoiAlign"}


@simplify("NonZero", example="(x: f32[n, 3]) => NonZero(Expand(1, Shape(x)))")
def every_position(b: Edit, node: ir.Node) -> Results:
    """With no zero among its elements NonZero lists every position, which is how old exporters write a Range."""
    x = b.fact(node.inputs[0])
    if not x.shape or not x.bounds or x.bounds[0] <= 0 <= x.bounds[1]:
        return None
    return stack(b, coordinates(b, b.Range(0, dims.product(x.shape), 1), x.shape))


def _padded_non_zero(padded: PaddedRows, node: ir.Node) -> list[Rows]:
    b, (x,) = padded.b, operands(node)
    mask = b.cast(padded.whole(x), BOOL)
    if x in padded.forms:
        mask = b.And(mask, padded.flags_for(padded.forms[x]))
    shape, size = b.shape(mask) or (1,), b.shape(node.outputs[0])[1]
    positions, count = true_first(b, b.reshape(mask, [dims.product(shape)]))
    padded.bound(size, dims.product(shape), count)
    return [Rows(stack(b, coordinates(b, positions, shape)), 1, size)]


_SOURCES: dict[str, Callable[[PaddedRows, ir.Node], Sequence[Rows | ir.Value]]] = {
    "NonZero": _padded_non_zero,
    "NonMaxSuppression": padded_suppression,
    "Unique": padded_unique,
}


@attrs.frozen
class BoundSelections(Pass):
    """Pad each data-dependent tensor to its maximum size, and keep a count of its valid rows."""

    group = "bounded"

    def run(self, program: Program) -> None:
        sources = list(program.nodes(*_SOURCES))
        if not sources or _runs_natively(program):
            return
        for graph in dict.fromkeys(node.graph for node in sources):
            program.refresh()
            if own := [node for node in sources if graph is not None and node.graph is graph]:
                with program.edit(own[0], "bound_selections", legalizes=True) as edit:
                    _pad(PaddedRows(edit, own))


def _runs_natively(program: Program) -> bool:
    def is_involved(node: ir.Node) -> bool:
        facts = [program.fact(value) for value in (*operands(node), *node.outputs)]
        sizes = [size for fact in facts for size in (*(fact.shape or ()), *(fact.content or ()))]
        return node.op_type in _SOURCES or any(s.is_size and s.origin == Origin.DATA for s in dims.symbols(*sizes))

    is_cut = (program.attached(Cuts) or Cuts()).sizes  # a stage's input needs a shape that is known beforehand
    return not is_cut and all(program.is_legal(node) for node in walk(program.graph) if is_involved(node))


def _pad(padded: PaddedRows) -> None:
    b = padded.b
    for node in [each for each in b.graph if not is_anchor(each)]:
        b.move_before(node)
        b.name = node.name
        with contextlib.suppress(Decline, NotInferable):
            results = _results(padded, node)
            replacements = [padded.trimmed(each) if isinstance(each, Rows) else each for each in results]
            for value, result, replacement in zip(node.outputs, results, replacements):
                b.replace(value, replacement)
                if isinstance(result, Rows):
                    padded.forms[value] = result


def _results(padded: PaddedRows, node: ir.Node) -> Sequence[Rows | ir.Value]:
    """For each result its padded form or, if its shape does not depend on a count, its replacement."""
    b, op = padded.b, op_of(node)
    if op in _SOURCES:
        if any(b.fact(padded.whole(value)).shape_depends_on_data for value in operands(node)):
            raise Decline("an operand's own length has to be read back first")
        return _SOURCES[op](padded, node)
    given = {index: padded.forms[value].axis for index, value in enumerate(node.inputs) if value in padded.forms}
    counted = [axis for axis, size in enumerate(b.shape(node.outputs[0])) if padded.selection.counts(size)]
    if not given and not counted:
        return ()
    if len(counted) == 1:
        _require_affordable(padded, node, padded.dense_shape(node.outputs[0], counted[0])[0], counted[0])
        if op == "Range":
            return [padded.form(node.outputs[0], 0)]
        if op in ("Gather", "GatherND") and 1 in given:
            with contextlib.suppress(Decline):
                return ACROSS_ROWS[op](padded, node)
        if lane := _lane(padded, node, given, counted[0]):
            return padded.along(node, lane)
    if op not in ACROSS_ROWS and op not in CONSUMERS:
        raise Decline(f"{describe(node)} cannot run on a padded tensor")
    return ACROSS_ROWS[op](padded, node) if op in ACROSS_ROWS else [CONSUMERS[op](padded, node)]


def _lane(padded: PaddedRows, node: ir.Node, given: dict[int, int], axis: int) -> Lane | None:
    b = padded.b
    if node.op_type in RESHAPES and given.keys() == {0}:
        # The valid rows stay in front as long as no outer axis is merged into theirs.
        before, after = b.shape(node.inputs[0]), b.shape(node.outputs[0])
        return Lane(given, [axis]) if dims.product(before[: given[0]]) == dims.product(after[:axis]) else None
    found = lanes(b.program.analysis, node)
    return next((lane for lane in found if lane.results[0] == axis and given.items() <= lane.operands.items()), None)


def _require_affordable(padded: PaddedRows, node: ir.Node, shape: Sequence[Dim], axis: int) -> None:
    b = padded.b

    def most(size: Dim | None) -> int:
        return 0 if size is None else expected_size(b, size)

    largest_operand = max(most(b.fact(padded.whole(value)).size) for value in operands(node))
    row = most(dims.product([*shape[:axis], *shape[axis + 1 :]]))
    is_large = row > _NARROW_ROW and most(shape[axis]) * row > max(_MAX_ELEMENTS, largest_operand)
    if most(shape[axis]) > _FEW_ROWS and (node.op_type in _HEAVY or is_large):
        raise Decline("the work on the padding would cost more than a second stage")
