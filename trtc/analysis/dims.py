"""Integer expressions over sizes: polynomials whose atoms are symbols, floor divisions, minima and maxima.

`==` is structural, so equal expressions have equal values but not the reverse. To compare values use `equal` and
`at_most`, which answer True, False or None for unknown. No symbol is assumed to be positive.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from trtc.ir.dtypes import INT32_MAX

MAX_SIZE = INT32_MAX  # TensorRT's limit on a dimension
_CASE_SPLIT_DEPTH = 3
_MAX_RISING_DEGREE = 3  # the work doubles with each


class Origin(enum.IntEnum):
    """The most that must be known to compute something."""

    CONSTANT = 0
    SHAPE = 1  # the shapes of the model's inputs
    INPUT = 2  # the values of its small integer inputs, which TensorRT can take as shape tensors
    DATA = 3


@attrs.define(eq=False)
class Symbol:
    """An unknown integer in `lo..hi`."""

    name: str
    lo: int = 0
    hi: int = MAX_SIZE
    origin: Origin = Origin.SHAPE
    is_input: bool = False  # read off a model input, and not made up for a size that inference lost
    is_size: bool = True  # a dimension, and not an element of a tensor
    scaled: Scaled | None = None  # how it follows from another size, where no expression can say that

    @property
    def dim(self) -> Expr:
        return Expr({(self,): 1})

    def __str__(self) -> str:
        return self.name


@attrs.frozen
class Scaled:
    """`size` times a positive `scale` in float32, rounded down. The product is rounded first, so 50 * 1.3 is 65."""

    size: Dim
    scale: float

    def at(self, size: Any) -> Any:
        """The value for a number, or for an array of them."""
        scaled = np.floor(np.float32(size) * np.float32(self.scale), dtype=np.float64).clip(0, MAX_SIZE)
        return scaled.astype(np.int64) if isinstance(size, np.ndarray) else int(scaled)

    def interval(self, ranges: Ranges | None = None) -> Interval:
        lo, hi = interval(self.size, ranges)
        return self.at(lo), self.at(hi)


@attrs.frozen(cache_hash=True)
class Apply:
    """An operation that polynomials cannot express."""

    kind: Literal["//", "min", "max"]
    left: Dim
    right: Dim
    name: str = attrs.field(init=False, eq=False)
    symbols: frozenset[Symbol] = attrs.field(init=False, eq=False, repr=False)
    # Its bounds, by those of its symbols, which change. Expressions share their atoms, so each is bounded once.
    intervals: dict[tuple[Interval, ...], Interval] = attrs.field(init=False, eq=False, repr=False, factory=dict)

    @symbols.default
    def _gather(self) -> frozenset[Symbol]:
        return symbols(self.left, self.right)

    @name.default
    def _format(self) -> str:
        if self.kind == "//":
            return f"({_grouped(self.left)} // {_grouped(self.right)})"
        return f"{self.kind}({self.left}, {self.right})"


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]
Interval: TypeAlias = tuple[int, int]
Ranges: TypeAlias = Mapping[Symbol, Interval]


class Expr:
    """A polynomial that is not a plain integer. Immutable."""

    __slots__ = ("_complexity", "_hash", "_symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._symbols: frozenset[Symbol] | None = None
        self._complexity: int | None = None

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            atoms = [atom for monomial in self.terms for atom in monomial]
            self._symbols = frozenset().union(*({atom} if isinstance(atom, Symbol) else atom.symbols for atom in atoms))
        return self._symbols

    @property
    def complexity(self) -> int:
        if self._complexity is None:
            atoms = [atom for monomial in self.terms for atom in monomial]
            self._complexity = len(self.terms) + sum(8 + len(a.name) if isinstance(a, Apply) else 8 for a in atoms)
        return self._complexity

    def sorted_terms(self) -> list[tuple[Monomial, int]]:
        """Terms in an order that does not depend on how they were computed: added ones first, the constant last."""
        return sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0], [a.name for a in term[0]]))

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other, 1)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else _polynomial({m: factor * other for m, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in other.terms.items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.name))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _sum(self, other, -1)

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floor_div(self, other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * floor_div(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.sorted_terms():
            parts = [atom.name for atom in monomial]
            if abs(factor) != 1 or not monomial:
                parts.insert(0, str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + "*".join(parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]


Dim: TypeAlias = int | Expr


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*[dim.symbols for dim in dims if isinstance(dim, Expr)])


def sources(*dims: Dim) -> frozenset[Symbol]:
    """The symbols that `evaluate` needs values for: a scaled size follows from others."""
    used = symbols(*dims)
    if scaled := {each: each.scaled.size for each in used if each.scaled}:
        return used.difference(scaled) | sources(*scaled.values())
    return used


def as_symbol(dim: Dim) -> Symbol | None:
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom if isinstance(atom, Symbol) else None


def origin_of(dims: Iterable[Dim]) -> Origin:
    return max((each.origin for dim in dims if isinstance(dim, Expr) for each in dim.symbols), default=Origin.CONSTANT)


def has_extreme(dim: Dim) -> bool:
    """Whether a minimum or maximum occurs in it."""
    atoms = (atom for monomial in _terms(dim) for atom in monomial if isinstance(atom, Apply))
    return any(atom.kind != "//" or has_extreme(atom.left) or has_extreme(atom.right) for atom in atoms)


def follows_inputs(*dims: Dim) -> bool:
    """Whether these can be computed from the model's inputs without running any of it."""
    return all(symbol.is_input for symbol in symbols(*dims))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def floor_div(top: Dim, bottom: Dim) -> Dim:
    if isinstance(bottom, int):
        if isinstance(top, int):
            return top // bottom
        if bottom == 0:
            raise ZeroDivisionError(f"{top} // 0")
        return _divide_by_constant(top, bottom) if bottom > 0 else floor_div(-top, -bottom)
    quotient = exact_quotient(top, bottom)
    return _apply("//", top, bottom) if quotient is None else quotient


def ceil_div(top: Dim, bottom: Dim) -> Dim:
    """For a positive `bottom`."""
    return floor_div(top + bottom - 1, bottom)


def exact_quotient(top: Dim, bottom: Dim) -> Dim | None:
    """`top / bottom` if the polynomials divide with nothing left over."""
    lead, lead_factor = max(_terms(bottom).items(), key=_degree_order)
    quotient: Dim = 0
    while top != 0:
        monomial, factor = max(_terms(top).items(), key=_degree_order)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if not lead_factor or factor % lead_factor:
            return None
        step = _polynomial({tuple(rest): factor // lead_factor})
        quotient, top = quotient + step, top - step * bottom
    return quotient


def cancelled(left: Dim, right: Dim) -> tuple[Dim, Dim]:
    """The sides of a relation, with each symbolic term on the one side where it is positive."""
    surplus = _polynomial({m: factor for m, factor in _terms(left - right).items() if m and factor > 0})
    kept = surplus + _terms(left).get((), 0)
    return kept, right - left + kept


def minimum(left: Dim, right: Dim) -> Dim:
    return _extreme("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    return _extreme("max", left, right)


def is_negative(number: Dim) -> Dim:
    """1 or 0."""
    return -maximum(minimum(number, 0), -1)


def at_most(left: Dim, right: Dim) -> bool | None:
    lo, hi = interval(right - left)
    return True if lo >= 0 else False if hi < 0 else None


def equal(left: Dim, right: Dim) -> bool | None:
    if left == right:
        return True
    lo, hi = interval(right - left)
    return True if lo == hi == 0 else False if lo > 0 or hi < 0 else None


def interval(dim: Dim, ranges: Ranges | None = None, depth: int = _CASE_SPLIT_DEPTH) -> Interval:
    """Bounds on the value. `ranges` narrows symbols further than their own bounds."""
    if isinstance(dim, int):
        return dim, dim
    lo = hi = 0
    linear: tuple[Apply, int] | None = None
    for monomial, factor in dim.terms.items():
        span = _atom_interval(monomial[0], ranges) if monomial else (1, 1)
        for atom in monomial[1:]:
            span = multiply_intervals(span, _atom_interval(atom, ranges))
        lo, hi = lo + factor * span[factor < 0], hi + factor * span[factor >= 0]
        alone = monomial[0] if len(monomial) == 1 else None
        if isinstance(alone, Apply) and (not linear or len(alone.name) > len(linear[0].name)):
            linear = alone, factor
    if linear and depth and lo < hi and len(dim.terms) > 1 + (() in dim.terms):
        # Terms that share a symbol move together, which adding their intervals forgets.
        finer = _interval_by_cases(dim, *linear, ranges, depth - 1)
        lo, hi = max(lo, finer[0]), min(hi, finer[1])
    if depth == _CASE_SPLIT_DEPTH and lo < 0 < hi and (factors := factored(dim)):
        finer = multiply_intervals(*(interval(each, ranges, depth - 1) for each in factors))
        lo, hi = max(lo, finer[0]), min(hi, finer[1])
    if depth == _CASE_SPLIT_DEPTH and lo < 0 < hi and (least := _least_if_rising(dim, ranges)) is not None:
        lo = max(lo, least)
    return lo, hi


def _least_if_rising(dim: Expr, ranges: Ranges | None) -> int | None:
    """The value at the atoms' lower bounds, if it only grows from there, as `(2*h - 1) * (2*w - 1)` does."""
    degree = max(map(len, dim.terms))
    if not 2 <= degree <= _MAX_RISING_DEGREE or any(len(m) == degree and factor < 0 for m, factor in dim.terms.items()):
        return None
    shifted: Dim = 0  # in which each atom stands for its excess over its lower bound
    for monomial, factor in dim.terms.items():
        shifted += factor * product(Expr({(atom,): 1}) + _atom_interval(atom, ranges)[0] for atom in monomial)
    terms = _terms(shifted)
    return terms.get((), 0) if all(factor > 0 for monomial, factor in terms.items() if monomial) else None


def largest(size: Dim | None) -> int:
    """An upper bound on a dimension. None stands for an unknown one."""
    return MAX_SIZE if size is None else min(interval(size)[1], MAX_SIZE)


def multiply_intervals(left: Interval, right: Interval) -> Interval:
    corners = (left[0] * right[0], left[0] * right[1], left[1] * right[0], left[1] * right[1])
    return min(corners), max(corners)


def evaluate(dim: Dim, values: Mapping[Symbol, Any], operations: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """The value when symbols take `values`, which may be integers, other dims, or arrays with `operations` to suit."""
    return _evaluate(dim, values, operations or _OPERATIONS, {})


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """The expression with some of its symbols replaced."""
    result: Dim = evaluate(dim, {symbol: values.get(symbol, symbol.dim) for symbol in symbols(dim)})
    return result


def complexity(dim: Dim) -> int:
    """About the length of the expression's text."""
    return 0 if isinstance(dim, int) else dim.complexity


_OPERATIONS: Mapping[str, Callable[..., Any]] = {"//": floor_div, "min": minimum, "max": maximum}


def _evaluate(
    dim: Dim, values: Mapping[Symbol, Any], operations: Mapping[str, Callable[..., Any]], done: dict[Apply, Any]
) -> Any:
    """Nested sizes repeat their atoms, and arrays are large, so no step is taken twice or for nothing."""
    if isinstance(dim, int):
        return dim
    terms = []
    for monomial, factor in dim.terms.items():
        factors: list[Any] = [] if factor == 1 and monomial else [factor]
        for atom in monomial:
            if isinstance(atom, Apply) and atom not in done:
                sides = [_evaluate(side, values, operations, done) for side in (atom.left, atom.right)]
                done[atom] = operations[atom.kind](*sides)
            if isinstance(atom, Symbol) and atom.scaled and atom not in values:
                factors.append(atom.scaled.at(_evaluate(atom.scaled.size, values, operations, done)))
            else:
                factors.append(values[atom] if isinstance(atom, Symbol) else done[atom])
        terms.append(functools.reduce(operator.mul, factors))
    return functools.reduce(operator.add, terms)


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def _sum(left: Expr, right: Dim, sign: int) -> Dim:
    if isinstance(right, int) and right == 0:
        return left
    terms = dict(left.terms)
    for monomial, factor in _terms(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return _polynomial(terms)


def _polynomial(terms: dict[Monomial, int]) -> Dim:
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return terms.get((), 0) if len(terms) == (() in terms) else Expr(terms)


def _degree_order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.name for atom in term[0]]


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or dim.atom else f"({dim})"


def _apply(kind: Literal["//", "min", "max"], left: Dim, right: Dim) -> Dim:
    atom = Apply(kind, left, right)
    lo, hi = _atom_interval(atom, None)
    return lo if lo == hi else Expr({(atom,): 1})


def _divide_by_constant(top: Expr, bottom: int) -> Dim:
    whole = _polynomial({monomial: factor // bottom for monomial, factor in top.terms.items()})
    rest = _polynomial({monomial: factor % bottom for monomial, factor in top.terms.items()})
    if isinstance(rest, int):
        return whole
    if (common := math.gcd(bottom, *(factor for monomial, factor in rest.terms.items() if monomial))) > 1:
        reduced = _polynomial({monomial: factor // common for monomial, factor in rest.terms.items()})
        return whole + floor_div(reduced, bottom // common)
    for monomial, factor in rest.sorted_terms():
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if isinstance(inner, Apply) and inner.kind == "//" and isinstance(inner.right, int):
            # (a // b + c) // d is (a + b*c) // (b*d), so a stack of strided layers stays one division.
            others = rest - Expr({monomial: 1})
            return whole + floor_div(inner.left + others * inner.right, inner.right * bottom)
    return whole + _apply("//", rest, bottom)


def _extreme(kind: Literal["min", "max"], left: Dim, right: Dim) -> Dim:
    lo, hi = (0, 0) if left is right else interval(right - left)
    if lo >= 0 or hi <= 0:
        return left if (lo >= 0) == (kind == "min") else right
    # With the constant term taken outside, max(a + 1, b + 1) and max(a, b) + 1 are one expression.
    left, right = sorted((left, right), key=lambda dim: (isinstance(dim, int), str(dim - _terms(dim).get((), 0))))
    offset = _terms(left).get((), 0)
    return _apply(kind, left - offset, right - offset) + offset


def factored(dim: Dim) -> tuple[Dim, Dim] | None:
    """A sum as a product, if its terms share an atom. `n * (t - 1)` shows its sign, and `n*t - n` does not."""
    first, *others = _terms(dim)
    if not others:
        return None
    for atom in sorted(first, key=lambda each: each.name):
        if all(atom in monomial for monomial in others) and (rest := exact_quotient(dim, shared := Expr({(atom,): 1}))):
            return shared, rest
    return None


def _atom_interval(atom: Atom, ranges: Ranges | None) -> Interval:
    if isinstance(atom, Symbol):
        if ranges and atom in ranges:
            return ranges[atom]
        return atom.scaled.interval(ranges) if atom.scaled else (atom.lo, atom.hi)
    given = tuple([_atom_interval(symbol, ranges) for symbol in atom.symbols])
    if given not in atom.intervals:
        atom.intervals[given] = _operation_interval(atom, ranges)
    return atom.intervals[given]


def _operation_interval(atom: Apply, ranges: Ranges | None) -> Interval:
    left, right = interval(atom.left, ranges, 1), interval(atom.right, ranges, 1)
    if atom.kind != "//":
        pick = min if atom.kind == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    # Dividing by zero fails, so the divisors nearest to it are -1 and 1.
    divisors = [each for each in (*right, -1, 1) if each and right[0] <= each <= right[1]] or [1]
    corners = [top // bottom for top in left for bottom in divisors]
    return min(corners), max(corners)


def _interval_by_cases(dim: Expr, atom: Apply, factor: int, ranges: Ranges | None, depth: int) -> Interval:
    rest = dim - Expr({(atom,): factor})
    if atom.kind != "//":
        first, second = (interval(rest + side * factor, ranges, depth) for side in (atom.left, atom.right))
        pick = max if (atom.kind == "max") == (factor > 0) else min
        return pick(first[0], second[0]), pick(first[1], second[1])
    if not isinstance(atom.right, int):
        return interval(dim, ranges, 0)
    # k * (a // k) is a, less a remainder in 0..k-1.
    lo, hi = interval(rest * atom.right + atom.left * factor, ranges, depth)
    slack = multiply_intervals((0, atom.right - 1), (-factor, -factor))
    return -(-(lo + slack[0]) // atom.right), (hi + slack[1]) // atom.right
