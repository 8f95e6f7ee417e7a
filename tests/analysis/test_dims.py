"""Symbolic integers agree with Python's."""

import itertools
import operator
import random

import pytest

from trtc.analysis import dims
from trtc.analysis.dims import Symbol

A, B = Symbol("a", 0, 9), Symbol("b", -4, 6)
POINTS = [{A: a, B: b} for a, b in itertools.product(range(10), range(-4, 7))]
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (dims.minimum, min),
    (dims.maximum, max),
]


def random_expression(rng, depth):
    """An expression, and its value at each point."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([A.dim, A.dim, B.dim, rng.randint(-5, 8), rng.randint(2, 4)])
        return leaf, [dims.evaluate(leaf, point) for point in POINTS]
    (left, lefts), (right, rights) = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    if plain in (operator.floordiv, operator.mod) and 0 in rights:
        return left, lefts
    return symbolic(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("seed", range(8))
def test_simplified_expressions_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(60):
        expression, values = random_expression(rng, 4)
        assert [dims.evaluate(expression, point) for point in POINTS] == values, expression
        lo, hi = dims.interval(expression)
        assert lo <= min(values) and max(values) <= hi, expression


def test_a_symbol_may_be_zero():
    n = Symbol("n").dim
    assert dims.at_most(1, n) is None
    assert dims.at_most(0, n) is True


def test_unknowns_are_not_equal_for_having_one_name():
    assert dims.equal(Symbol("?").dim, Symbol("?").dim) is None


def test_stacked_strides_are_one_division():
    n = Symbol("n").dim
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4


def test_terms_that_share_a_symbol_are_compared_together():
    n = Symbol("n").dim
    assert dims.interval(n % 4) == (0, 3)
    assert dims.minimum(n // 2, n) == n // 2
    assert (n * n + n) // n == n + 1


def test_bounds_follow_a_symbol_that_is_narrowed_later():
    size = Symbol("n", 0, 100)
    half = size.dim // 2
    assert dims.interval(half) == (0, 50) and dims.interval(half, {size: (4, 9)}) == (2, 4)
    size.lo = 10
    assert dims.interval(half) == (5, 50)


def test_a_size_cannot_be_divided_by_zero():
    with pytest.raises(ZeroDivisionError):
        A.dim // 0


def test_a_sum_that_is_a_product_shows_its_sign():
    n, t = Symbol("n", 1).dim, Symbol("t", 1).dim
    assert dims.at_most(0, n * t - n) and dims.maximum(n * t - n, 0) == n * t - n
