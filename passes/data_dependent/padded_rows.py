"""The padded form of a data-dependent tensor: a maximum-size buffer and a row count.

The valid rows come first, in order. The capacity is the worst case for the inputs' shapes, so nothing can overflow.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.mask_groups import Selection
from trtc.ir.dtypes import I32, I64, INT32_MAX
from trtc.passes.data_dependent.dense_rows import DenseRows, Rows
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Edit

_RADIX = 8  # a running sum takes one step for each digit of the length, and this many times its memory


@attrs.frozen
class _Capacities(Selection):
    """`widths` has each count's capacity. The *width* of an axis is simply its size, in terms of the counts."""

    def width(self, size: Dim) -> Dim | None:
        return size if self.counts(size) and self._grows(size) else None

    def _grows(self, size: Dim) -> bool:
        """Whether larger counts never make `size` smaller, so that it is largest at their capacities."""
        if isinstance(size, int):
            return True
        for monomial, factor in size.terms.items():
            atoms = [dims.Expr({(atom,): 1}) for atom in monomial]
            if self.counts(*atoms) and (factor < 0 or (len(atoms) > 1 and not all(dims.at_most(0, a) for a in atoms))):
                return False
            for atom in monomial:
                if isinstance(atom, dims.Apply) and self.counts(atom.left, atom.right):
                    is_fair_divisor = not self.counts(atom.right) and dims.at_most(0, atom.right)
                    right_fits = is_fair_divisor if atom.kind == "//" else self._grows(atom.right)
                    if not (right_fits and self._grows(atom.left)):
                        return False
        return True


class PaddedRows(DenseRows):
    """The padded forms of every selection in one graph. Use it from the top of the graph down."""

    def __init__(self, b: Edit, sources: Sequence[ir.Node]) -> None:
        self.b = b
        self.forms = {}
        self._capacities: dict[Symbol, Dim] = {}
        self._counts: dict[Symbol, Dim] = {}
        self.selection = _Capacities(known(sources[0].inputs[0]), sources, self._capacities)

    def bound(self, size: Dim, capacity: Dim, count: ir.Value) -> None:
        """Record the capacity of a data-dependent `size`, and the one-element tensor that holds its count."""
        symbol = known(dims.as_symbol(size))
        self._capacities[symbol], (self._counts[symbol],) = capacity, known(self.b.fact(count).content)

    def length(self, width: Dim) -> Dim:
        return dims.substitute(width, self._capacities)

    def count(self, width: Dim) -> ir.Value:
        return self.b.constant([dims.substitute(width, self._counts)])

    def flags(self, width: Dim) -> ir.Value:
        return self.b.Less(self.b.Range(0, self.length(width), 1), self.count(width))

    def places(self, width: Dim) -> ir.Value:
        return self.b.Where(self.flags(width), self.b.Range(0, self.length(width), 1), 0)

    def listed_mask(self, indices: ir.Value) -> ir.Value | None:
        return None

    def whole(self, value: ir.Value) -> ir.Value:
        """The padded form of a value, padding included; or the value, if it has none."""
        return self.forms[value].value if value in self.forms else self.current(value)

    def trimmed(self, rows: Rows) -> ir.Value:
        return self.b.Slice(rows.value, [0], self.count(rows.width), [rows.axis])


def count_true(b: Builder, flags: ir.Value) -> ir.Value:
    """How many of a vector of bools are true, as a vector of one element."""
    return b.ReduceSum(b.Cast(flags, to=I64), [0])


def sums_before(b: Edit, counts: ir.Value) -> ir.Value:
    """The exclusive prefix sum of a vector of bools or counts. CumSum would be a loop in most releases."""
    (length,) = b.shape(counts)
    sums = b.Slice(b.Concat([0, 0], b.Cast(counts, to=I32), axis=0), [0], [length + 1], [0])
    positions = b.Unsqueeze(b.cast(b.Range(0, length + 1, 1), I32), [1])
    reach, most = 1, min(b.upper(length), INT32_MAX)
    while reach < most:
        # A position before the start reads the leading zero.
        earlier = b.Max(b.Sub(positions, [min(reach * step, INT32_MAX) for step in range(_RADIX)]), 0)
        sums = b.ReduceSum(b.Gather(sums, earlier), [1], keepdims=0)
        reach *= _RADIX
    return b.Cast(b.Slice(sums, [1], [length + 1], [0]), to=I64)


def true_first(b: Edit, flags: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A stable partition of a bool vector: its indices with the true ones first, and the number of those."""
    positions, before, count = b.Range(0, b.shape(flags)[0], 1), sums_before(b, flags), count_true(b, flags)
    places = b.Where(flags, before, b.Add(count, b.Sub(positions, before)))
    return b.ScatterElements(b.Expand(0, b.shape(flags)), places, positions), count


def coordinates(b: Builder, flat: ir.Value, shape: Sequence[Dim]) -> list[ir.Value]:
    """Positions in a flattened tensor, as one vector for each of its axes."""
    found = []
    for size in reversed(shape[1:]):
        outer = b.Div(flat, divisor := dims.maximum(size, 1))
        found.append(b.Sub(flat, b.Mul(outer, divisor)))
        flat = outer
    return [flat, *reversed(found)]
