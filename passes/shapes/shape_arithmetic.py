"""However a size was computed, compute it again from the inputs' dimensions in a few operations."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.analysis.solver import Home
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import is_anchor, walk
from trtc.pass_manager.manager import Pass
from trtc.rewrite.materialize import Sizes
from trtc.rewrite.program import Program

_REBUILT = "trtc.rebuilt_sizes"  # on a reader: the operands done already, so that the pass reaches a fixpoint
_MAX_COMPLEXITY = 400
_MAX_SIZES = 16  # a vector is rebuilt element by element, so one with more, like Min(arange(64), n), would only grow


@attrs.frozen
class FoldShapeArithmetic(Pass):
    """Compute each shape tensor directly from the inputs' shapes, or fold it into a constant."""

    group = "shape_arithmetic"

    def run(self, program: Program) -> None:
        program.refresh()
        scopes: dict[ir.Graph | None, Sizes] = {}
        for node in list(walk(program.graph)):
            if node.graph is None:
                continue
            sizes = scopes.setdefault(node.graph, Sizes())
            if is_anchor(node) or not all(_holds_sizes(program, value) for value in node.outputs):
                _rebuild_operands(program, node, sizes)
                _offer_axes(program, node, sizes)


def _holds_sizes(program: Program, value: ir.Value) -> bool:
    """Whether a value is arithmetic on symbols that exist without it."""
    fact = program.fact(value)
    if fact.dtype not in (I32, I64) or not fact.content or value.producer() is None:
        return False
    if len({element for element in fact.content if not isinstance(element, int)}) > _MAX_SIZES:
        return False
    homes = program.analysis.homes
    # Each element counts alone, or the Gather that reads a long one from its Shape would be rebuilt without end.
    return max(map(dims.complexity, fact.content)) <= _MAX_COMPLEXITY and all(
        symbol.is_size and symbol in homes and homes[symbol].value is not value
        for symbol in dims.symbols(*fact.content)
    )


def _rebuild_operands(program: Program, node: ir.Node, sizes: Sizes) -> None:
    for index, value in enumerate(node.inputs):
        if value is None or not _holds_sizes(program, value):
            continue
        fact = program.fact(value)
        done = node.meta.setdefault(_REBUILT, set())
        if (index, fact.content) in done:
            continue
        done.add((index, fact.content))
        with program.edit(node, "fold_shape_arithmetic") as edit:
            edit.sizes = sizes
            rebuilt = edit.constant(known(fact.content_array()).tolist(), fact.dtype)
            if rebuilt is not value:
                edit.set_operand(node, index, rebuilt)


def _offer_axes(program: Program, node: ir.Node, sizes: Sizes) -> None:
    for value in node.outputs:
        for axis, size in enumerate(program.fact(value).shape or ()):
            if isinstance(size, dims.Expr) and size not in sizes.holders:
                sizes.holders[size] = Home(value, axis, is_dimension=True)
