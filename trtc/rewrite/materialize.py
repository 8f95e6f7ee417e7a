"""Turning symbolic sizes back into nodes, as plainly as they can be computed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.analysis.dims import Apply, Atom, Dim, Expr, Symbol
from trtc.analysis.solver import Home
from trtc.ir.dtypes import I64

if TYPE_CHECKING:
    from trtc.rewrite.builder import Builder

_MAX_RECOMPUTED = 60  # the complexity above which a size is read from a tensor that has it
_MAX_SHIFT = 2**20  # far from overflowing 32-bit shape arithmetic


class Unavailable(Exception):
    """A size cannot be read where it is needed."""


class Sizes:
    """Builds each size once, as an int64 vector of one element. Use it from the top of a graph down."""

    def __init__(self) -> None:
        self.holders: dict[Dim, Home] = {}  # earlier tensors, by the sizes of their axes
        self._built: dict[object, ir.Value] = {}

    def tensor(self, b: Builder, elements: Sequence[Dim], shape: tuple[int, ...], dtype: ir.DataType) -> ir.Value:
        key = (tuple(elements), shape, dtype)
        if not self._has(b, key):
            vector = self._vector(b, elements)
            if len(shape) != 1:
                vector = b.Reshape(vector, shape) if shape else b.Squeeze(vector, [0])
            self._built[key] = b.cast(vector, dtype)
        return self._built[key]

    def _has(self, b: Builder, key: object) -> bool:
        return key in self._built and b.program.is_visible(self._built[key], b.graph)

    def _vector(self, b: Builder, elements: Sequence[Dim]) -> ir.Value:
        parts = []
        for source, group in itertools.groupby(elements, lambda element: _source(b, element)):
            run = list(group)
            if source is int:
                parts.append(b.constant(run))
            elif source is None or len(run) == 1:
                parts += [self._element(b, element) for element in run]
            else:
                parts.append(self._read(b, *(_home(b, known(dims.as_symbol(element))) for element in run)))
        return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=0)

    def _element(self, b: Builder, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return b.constant(np.array([dim], np.int64))
        if not self._has(b, dim):
            holder = self.holders.get(dim)
            if holder and dims.complexity(dim) > _MAX_RECOMPUTED and b.program.is_visible(holder.value, b.graph):
                self._built[dim] = self._read(b, holder)
            else:
                self._built[dim] = self._atom(b, dim.atom) if dim.atom else self._polynomial(b, dim)
        return self._built[dim]

    def _polynomial(self, b: Builder, dim: Expr) -> ir.Value:
        if factors := dims.factored(dim):
            return b.Mul(*(self._element(b, factor) for factor in factors))
        total: ir.Value | None = None
        for monomial, factor in dim.sorted_terms():
            scale = factor if total is None else abs(factor)
            atoms = [self._element(b, Expr({(atom,): 1})) for atom in monomial]
            term = functools.reduce(b.Mul, atoms + [self._element(b, scale)] * (scale != 1 or not monomial))
            total = term if total is None else b.Add(total, term) if factor > 0 else b.Sub(total, term)
        assert total is not None
        return total

    def _atom(self, b: Builder, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol):
            return self._read(b, _home(b, atom))
        if atom.kind == "//":
            return self._floor_div(b, atom)
        return b.op(atom.kind.capitalize(), self._element(b, atom.left), self._element(b, atom.right))

    def _floor_div(self, b: Builder, atom: Apply) -> ir.Value:
        top, bottom = self._element(b, atom.left), self._element(b, atom.right)
        if not dims.at_most(0, atom.right):
            raise Unavailable(f"the sign of {atom.right} is unknown")
        if atom.left == 1:  # onnxruntime's optimizer takes (1 / n) * m for m / n, even of integers
            return b.Max(b.Sub([2], bottom), [0])
        if isinstance(atom.right, int) and -_MAX_SHIFT <= (least := dims.interval(atom.left)[0]) < 0:
            # Whole divisors make the dividend positive. Inference reads this back as the same expression.
            shift = -(least // atom.right)
            return b.Sub(b.Div(self._element(b, atom.left + shift * atom.right), bottom), [shift])
        if not dims.at_most(0, atom.left):
            # Div truncates, so a negative dividend is first moved down by almost one divisor.
            is_negative = b.Max(b.Min(top, [0]), [-1])
            top = b.Add(top, b.Mul(is_negative, self._element(b, atom.right - 1)))
        return b.Div(top, bottom)

    def _read(self, b: Builder, home: Home, *neighbours: Home) -> ir.Value:
        """Sizes from one and the same vector."""
        key = (home.value, home.is_dimension)
        if not self._has(b, key):
            flat = home.value if home.is_dimension or b.fact(home.value).rank == 1 else b.Reshape(home.value, [-1])
            self._built[key] = b.Shape(flat) if home.is_dimension else b.cast(flat, I64)
        vector, indices = self._built[key], [each.index for each in (home, *neighbours)]
        is_whole = b.fact(vector).shape == (len(indices),) and indices == [*range(len(indices))]
        return vector if is_whole else b.Gather(vector, indices)


def plain_reshape(before: Sequence[Dim], after: Sequence[Dim]) -> list[int] | None:
    """A constant operand for a Reshape between these shapes: 0 keeps a size, and one -1 takes what is left."""
    if 0 in after:
        return None
    target = [
        size if isinstance(size, int) else 0 if axis < len(before) and before[axis] == size else -1
        for axis, size in enumerate(after)
    ]
    divides = all(dims.at_most(1, size) for size, entry in zip(after, target) if entry == 0)
    return target if -1 not in target or (target.count(-1) == 1 and divides) else None


def _source(b: Builder, element: Dim) -> object:
    """What neighbouring elements must share to be fetched at once: `int`, or a tensor whose dimensions they are."""
    if isinstance(element, int):
        return int
    symbol = dims.as_symbol(element)
    return home.value if symbol and (home := _home(b, symbol)).is_dimension else None


def _home(b: Builder, symbol: Symbol) -> Home:
    home = b.program.analysis.homes.get(symbol)
    replaced = home is not None and b.before is not None and home.value.producer() is b.before
    if home is None or replaced or not b.program.is_visible(home.value, b.graph):
        raise Unavailable(f"size {symbol} is not known before this node runs")
    return home
