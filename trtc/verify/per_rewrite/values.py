"""The values on which one rewrite is checked: every order of magnitude that the facts allow, and the edges.

Each draw keeps to one order of magnitude, so that its large elements do not hide an error in its small ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.facts import MAX_CONTENT, Bounds, Fact
from trtc.ir.dtypes import BOOL, F16, I32, LIMITS
from trtc.ir.nodes import operands
from trtc.profiles.solve import count_at
from trtc.support.arrays import Array, Feed
from trtc.verify.per_rewrite.excerpt import Excerpt
from trtc.verify.per_rewrite.sizes import Sizes

Style: TypeAlias = Callable[[np.random.Generator, int, Bounds], Array]  # so many elements, for one within these bounds

_PERIOD = 65521  # a prime: a larger tensor repeats, which is faster than drawing it
_LARGEST = 1e12  # whose cube still fits a float32, so that a product in another order does not overflow
_LARGEST_HALF = 3e4
_LARGEST_SETTING = 16  # for a few numbers that may set a size or a number of iterations
_MOST_CONSTANTS, _MOST_LENGTHS, _MOST_ALONE = 8, 3, 3
_UNKNOWN_SHAPES = ((3, 8), (2, 4, 8), (2, 4, 8, 8), (8,))  # for a tensor of unknown rank


def _normal(scale: float) -> Style:
    return lambda random, count, bounds: scale * random.standard_normal(count)


def _uniform(lo: float, hi: float) -> Style:
    return lambda random, count, bounds: random.uniform(lo, hi, count)


def _among(*numbers: float) -> Style:
    return lambda random, count, bounds: random.permutation(np.resize(random.permutation(numbers), count))


def _between(lo: int, hi: int, zero: int = 0) -> Style:
    def draw(random: np.random.Generator, count: int, bounds: Bounds) -> Array:
        first, last = (int(min(max(each, bounds[0]), bounds[1])) for each in (lo, hi))
        drawn = random.integers(first, last, count, np.int64 if last < 2**63 else np.uint64, endpoint=True)
        drawn[drawn == 0] = zero
        return drawn

    return draw


def _edges(random: np.random.Generator, count: int, bounds: Bounds) -> Array:
    return np.array(bounds, object if isinstance(bounds[0], int) else float)[random.integers(0, 2, count)]


def _whole_range(random: np.random.Generator, count: int, bounds: Bounds) -> Array:
    return random.uniform(*bounds, count)


_ORDINARY_FLOATS = (_normal(1), _uniform(0.25, 1))
_ORDINARY_INTEGERS = (_between(0, 2), _between(1, 1), _between(0, 0))
_FLOATS = (
    *_ORDINARY_FLOATS,
    _normal(100),
    _among(*np.arange(-7, 8) / 2),  # zeros, equal elements, and ties for rounding
    _normal(10),
    _normal(1e-2),
    _normal(5e3),
    _normal(1e-4),
    _uniform(1, 300),
    _uniform(-3, -0.1),
    _uniform(-300, -1),
    _among(0),
    _normal(1e-8),
    _normal(1e6),
    _normal(1e10),
    _whole_range,
    _edges,
)
_INTEGERS = (
    _between(-3, 3),
    _between(-100, 100, zero=1),
    _between(1, 100),
    *(_between(-(2**bits), 2**bits, zero=1) for bits in (26, 14, 30, 40, 64)),
    _between(2**24, 2**30),
    _between(-100, -1),
    _between(0, 1),
    _among(0),
    _among(1),
    _edges,
)
_NOT_FINITE = _among(np.nan, np.inf, -np.inf, -1.5, 0.5, 2)


@attrs.frozen
class Draw:
    """A style of values for some of the inputs. The others get ordinary values."""

    style: Style
    names: Collection[str]


class Drawer:
    """Feeds for an excerpt."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        has_loop = any(node.op_type == "Loop" for node in excerpt.before.graph.all_nodes())
        is_unbounded = any(fact.shape is None for fact in excerpt.computed)
        self._values_set_sizes = has_loop or is_unbounded or not excerpt.sizing_symbols <= excerpt.given_symbols
        self._constants = list(dict.fromkeys(_constants(excerpt.before, excerpt.after)))

    def draws(self, sizes: Sizes) -> list[Draw]:
        """The most telling first."""
        drawn_inputs = {name: fact for name, fact in self._excerpt.inputs.items() if not _is_fixed(fact, sizes)}
        integers = [name for name, fact in drawn_inputs.items() if fact.dtype in LIMITS]
        floats = [name for name in drawn_inputs if name not in integers]
        lengths = sorted({size for fact in self._excerpt.facts for size in _lengths(fact, sizes)})
        lengths = [*lengths[:_MOST_LENGTHS], *(each for each in self._weight_lengths() if each not in lengths)]
        near = [each for each in self._constants if abs(each) < _LARGEST][:_MOST_CONSTANTS]
        of_floats = [*_FLOATS, *(_among(c, -c, c / 2, 2 * c, c * 1.01, c * 0.99) for c in near if c)]
        of_floats += [_NOT_FINITE] if self._expects_not_finite() else []
        of_integers = [*_INTEGERS[:3], *(_between(lo, n - 1) for n in lengths if n for lo in (-n, 0)), *_INTEGERS[3:]]
        of_integers += [_among(int(c) - 1, int(c), int(c) + 1, -int(c)) for c in near]
        kinds = [(names, styles) for names, styles in ((floats, of_floats), (integers, of_integers)) if names]
        together = itertools.zip_longest(*([Draw(style, names) for style in styles] for names, styles in kinds))
        alone = [
            Draw(style, [name])
            for names, styles in kinds
            if len(names) > 1
            for style in styles
            for name in names[:_MOST_ALONE]
        ]
        return [*filter(None, itertools.chain(*together)), *alone] or [Draw(_edges, ())]

    def feeds(self, draw: Draw, sizes: Sizes, seed: int) -> Iterator[Feed]:
        """Attempts at one draw. Nothing says which values the other inputs accept, so those grow tamer."""
        inputs = self._excerpt.inputs
        others = [fact for name, fact in inputs.items() if name not in draw.names and not _is_fixed(fact, sizes)]
        is_guess = any(fact.dtype in LIMITS for fact in others) or any(fact.shape is None for fact in inputs.values())
        for attempt in range(len(_ORDINARY_INTEGERS) if is_guess else 1):
            random, known, feed = np.random.default_rng([seed, attempt]), dict(sizes), {}
            for name, fact in inputs.items():
                ordinary = _ORDINARY_INTEGERS[attempt] if fact.dtype in LIMITS else _ORDINARY_FLOATS[seed % 2]
                style = draw.style if name in draw.names else ordinary
                if fact.content is not None:
                    feed[name] = self._from_content(fact, style, random, known)
                    continue
                unknown = _UNKNOWN_SHAPES[(seed + attempt) % len(_UNKNOWN_SHAPES)]
                shape = unknown if fact.shape is None else tuple(_lengths(fact, sizes))
                feed[name] = self._array(fact, shape, style, random)
            yield feed

    def _array(self, fact: Fact, shape: tuple[int, ...], style: Style, random: np.random.Generator) -> Array:
        count = int(np.prod(shape))
        if fact.dtype == BOOL and fact.bounds is None:
            drawn = style(random, min(count, _PERIOD), LIMITS[I32]) > 0
        else:
            lo, hi = self._bounds(fact.dtype, fact.bounds, is_setting=len(shape) <= 1 and count <= MAX_CONTENT)
            drawn = style(random, min(count, _PERIOD), (lo, hi))
            if style is not _NOT_FINITE or fact.bounds is not None:
                drawn = _clipped(drawn, lo, hi, fact.dtype)
        with np.errstate(invalid="ignore"):
            return np.resize(drawn.astype(fact.dtype.numpy()), shape)

    def _from_content(self, fact: Fact, style: Style, random: np.random.Generator, known: Sizes) -> Array:
        """A symbol that is not a size is drawn here, once for all the inputs that hold it."""
        content = fact.content or ()
        for symbol in sorted(dims.sources(*content) - known.keys(), key=str):
            lo, hi = self._bounds(fact.dtype, (symbol.lo, symbol.hi), is_setting=True)
            known[symbol] = min(max(int(style(random, 1, (lo, hi))[0]), int(lo)), int(hi))
        least, most = LIMITS[fact.dtype]
        elements = [min(max(count_at(each, known), least), most) for each in content]
        return np.array(elements, fact.dtype.numpy()).reshape(fact.static_shape or ())

    def _bounds(self, dtype: ir.DataType, proved: Bounds | None, is_setting: bool) -> Bounds:
        most: float = _LARGEST_HALF if dtype == F16 else _LARGEST
        if dtype in LIMITS:
            most = 2**64 if self._excerpt.has_int64 or dtype.bitwidth < 64 else LIMITS[I32][1]
        if is_setting and self._values_set_sizes:
            most = _LARGEST_SETTING if dtype in LIMITS else float(_LARGEST_SETTING)
        lo, hi = proved or LIMITS.get(dtype) or (-float(most), float(most))
        return min(max(lo, -most), hi), max(min(hi, most), lo)

    def _weight_lengths(self) -> list[int]:
        """Of the tables that an input may index."""
        weights = (value.const_value for value in self._excerpt.before.graph.initializers.values())
        return sorted({each.shape.numpy()[0] for each in weights if each is not None and each.shape})[-_MOST_LENGTHS:]

    def _expects_not_finite(self) -> bool:
        """ONNX leaves open what most operators make of NaN, so only nodes that look for it are given any."""
        return any(
            node.op_type in ("IsNaN", "IsInf") or (node.op_type == "Equal" and len(set(operands(node))) == 1)
            for node in self._excerpt.before.graph.all_nodes()
        )


def _is_fixed(fact: Fact, sizes: Sizes) -> bool:
    return fact.content is not None and dims.sources(*fact.content) <= sizes.keys()


def _lengths(fact: Fact, sizes: Mapping[dims.Symbol, int]) -> Iterator[int]:
    return (max(count_at(size, sizes), 0) for size in fact.shape or () if dims.sources(size) <= sizes.keys())


def _clipped(drawn: Array, lo: float, hi: float, dtype: ir.DataType) -> Array:
    if dtype not in LIMITS:
        return np.asarray(np.clip(np.nan_to_num(drawn, nan=lo), lo, hi))
    # Through Python's integers, as no numpy type holds both int64 and uint64.
    return np.asarray(np.clip(drawn.astype(object), int(lo), int(hi)), dtype.numpy())


def _constants(*models: ir.Model) -> Iterator[float]:
    """The numbers at which a node may change its behaviour: the extremes of small constants, and attributes."""
    for model in models:
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and 0 < tensor.size <= MAX_CONTENT and tensor.numpy().dtype.kind in "iuf":
                yield from (tensor.numpy().min().item(), tensor.numpy().max().item())
        for node in model.graph.all_nodes():
            yield from (each.value for each in node.attributes.values() if each.type == ir.AttributeType.FLOAT)
