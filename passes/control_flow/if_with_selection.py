"""Moving data-dependent shapes out of an If, since a branch cannot be split into stages."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Origin, Symbol
from trtc.ir.dtypes import I64
from trtc.ir.flow import look_through
from trtc.ir.nodes import attribute, op_of, operands, producer
from trtc.ir.traits import ELEMENTWISE
from trtc.lowering.subgraphs import Copier, branch, inline, make_if
from trtc.lowering.tensor_ops import slice_operands
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit

# Operators with a data-dependent result, and the operand that makes it empty by being empty.
_SELECTS_FROM = {"NonZero": 0, "NonMaxSuppression": 1}
_TAKE_EMPTY = ELEMENTWISE - {"Div", "Mod"} | {*_SELECTS_FROM, "ReduceMax", "ReduceMin", "ReduceSum"}
_TAKE_EMPTY |= {"Concat", "Identity", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


@simplify(
    "If",
    example="""(x: f32[n]) => If(Equal(Size(NonZero(x)), 0),
        then_branch={=> Expand(0, [1, 0])}, else_branch={=> Neg(NonZero(x))})""",
)
def needless_empty_guard(b: Edit, node: ir.Node) -> Results:
    """Remove an `if count == 0` guard, like torchvision's around NMS, when the other branch handles empty input."""
    (condition,) = b.fact(node.inputs[0]).content or (0,)
    counts = dims.symbols(condition)  # several, where the rows of each class were joined
    if not counts or not all(count.is_size and count.origin == Origin.DATA for count in counts):
        return None
    zeros: dict[Symbol, Dim] = dict.fromkeys(counts, 0)
    if_none, some = dims.substitute(condition, zeros), Symbol("some", lo=1).dim
    if any({if_none, dims.substitute(condition, {count: some})} != {0, 1} for count in counts):
        return None
    work = branch(node, not if_none)

    def shape_if_none(value: ir.Value | None) -> list[Dim]:
        return [dims.substitute(size, zeros) for size in b.shape(value)]

    for each in work:
        is_safe_gather = op_of(each) == "Gather" and isinstance(b.shape(each.inputs[0])[attribute(each, "axis")], int)
        picks_nothing = op_of(each) in ("Gather", "GatherND") and 0 in shape_if_none(each.inputs[1])
        if (
            op_of(each) not in _TAKE_EMPTY
            and not (is_safe_gather and b.fact(each.inputs[1]).ints)
            and not picks_nothing
        ):
            return None
        if each.op_type in _SELECTS_FROM and 0 in shape_if_none(each.inputs[_SELECTS_FROM[each.op_type]]):
            zeros |= dict.fromkeys(dims.symbols(*b.shape(each.outputs[0])), 0)
    for skipped, worked in zip(branch(node, bool(if_none)).outputs, work.outputs):
        joined = producer(look_through(worked, "Identity"), "Concat")
        is_kept = joined and look_through(skipped, "Identity") in joined.inputs  # and nothing is appended to it
        if (0 not in shape_if_none(skipped) and not is_kept) or shape_if_none(skipped) != shape_if_none(worked):
            return None
    b.only_moves = True
    return inline(b, work)


@simplify(
    "If", example="(c: bool[], x: f32[n]) => If(c, then_branch={=> x}, else_branch={=> Slice(x, [0], ArgMax(x))})"
)
def trim_after_branches(b: Edit, node: ir.Node) -> Results:
    """Where a branch ends in `x[:count]`, return `x` and `count`, and slice after the If."""
    graphs = [branch(node, side) for side in (True, False)]
    for index, pair in enumerate(zip(*(graph.outputs for graph in graphs))):
        trims = [_trim(b, value) for value in pair]
        axes = {trim[2] for trim in trims if trim}
        if len(axes) != 1 or len({b.fact(value).rank for value in pair}) != 1:
            continue
        (axis,), copies = axes, []
        for graph, trim in zip(graphs, trims):
            copier = Copier(b.nested())
            results = copier.graph(graph)
            if trim:
                results[index], count = copier[trim[0]], copier.b.cast(copier[trim[1]], I64)
            else:
                count = copier.b.Gather(copier.b.Shape(results[index]), [axis])
            copies.append(copier.b.finish([*results, count]))
        b.only_moves = True
        *results, count = make_if(b, operands(node)[0], *copies)
        results[index] = b.Slice(results[index], [0], count, [axis])
        return results
    return None


def _trim(b: Edit, output: ir.Value) -> tuple[ir.Value, ir.Value, int] | None:
    """The tensor, count and axis, if a branch's output is `tensor[:count]` with a count that depends on data."""
    anchor = output.producer()
    cut = producer(anchor.inputs[0], "Slice") if anchor else None
    if cut is None or b.fact(cut.inputs[2]).origin != Origin.DATA:
        return None
    starts, ends, axes, steps = slice_operands(b, cut)
    is_trim = (starts, steps) == ([0], [1]) and dims.at_most(0, ends[0])
    return (operands(cut)[0], operands(cut)[2], axes[0]) if is_trim else None
