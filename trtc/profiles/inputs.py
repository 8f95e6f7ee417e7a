"""A symbol for each free dimension of the model's inputs, and what the user asked of it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.dims import MAX_SIZE, Dim, Origin, Ranges, Symbol, as_symbol, symbols
from trtc.analysis.engine import Analysis
from trtc.analysis.facts import MAX_CONTENT, Fact, all_known
from trtc.errors import UsageError, suggest
from trtc.ir.dtypes import INTEGERS, LIMITS
from trtc.ir.nodes import fresh_name
from trtc.profiles.choose import Wish, choose_ranges, sample_sizes
from trtc.profiles.request import Range, ShapeRequest

# Names that exporters give to any free axis, so that two axes with one of them need not be equal.
_PLACEHOLDER = re.compile(r"(?i)\W*(|-?1|none|null|unk|unknown|dyn|dynamic|dim|any|var|variable)\W*")
_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_COMPUTED = Range(0, 256, 4096)  # for a size that nothing bounds: 47 seconds of Piper's speech
_MAX_DEFAULT = 1 << 24


class Inputs:
    """A range that the user gave is a fact. One that trtc chose is not, unless a rewrite says that it relies on it."""

    def __init__(self, analysis: Analysis) -> None:
        self.request = ShapeRequest()
        self.symbols: dict[Symbol, Wish] = {}
        self.values: dict[Symbol, Wish] = {}  # the elements of small integer inputs
        self._analysis = analysis
        self._dim_names: set[str] = set()
        self._chosen: dict[Symbol, Range] = {}
        self._demand_count = -1

    def declare(self, declared: Sequence[ir.Value], request: ShapeRequest) -> list[ir.Value]:
        """The program's inputs, for those of the source."""
        self.request = request
        names = [value.name or "" for value in declared]
        for flag, shapes in zip(_FLAGS, (request.min, request.opt, request.max)):
            for name in shapes.keys() - set(names):
                raise UsageError(f'{flag}: the model has no input "{name}"' + suggest(name, names))
        by_name: dict[str, Dim] = {}
        return [self._declare(value, by_name) for value in declared]

    def choose(self) -> dict[Symbol, Range]:
        """A range for every free dimension, within what the graph demands."""
        if self._demand_count != len(self._analysis.demands):
            self._demand_count = len(self._analysis.demands)
            self._chosen = choose_ranges(self.symbols, list(self._analysis.demands))
        return self._chosen

    def sample_sizes(self) -> list[dict[Symbol, int]]:
        """A few different shapes within the ranges that the graph accepts."""
        return sample_sizes(self.choose(), list(self._analysis.demands))

    def ranges(self) -> Ranges:
        return {symbol: (each.min, each.max) for symbol, each in self.choose().items()}

    def rely_on(self, used: Iterable[Symbol]) -> list[str]:
        """Keep the chosen maxima of these from growing. Returns them as preconditions."""
        chosen = self.choose()
        relied = sorted((symbol for symbol in used if symbol in chosen), key=str)
        for symbol in relied:
            self.symbols[symbol] = attrs.evolve(self.symbols[symbol], ceiling=chosen[symbol].max)
        return [f"{symbol} is at most {chosen[symbol].max}" for symbol in relied]

    def use_as_shape(self, value: ir.Value) -> None:
        """Give the elements of an input ranges too, as it is a shape tensor."""
        for symbol in sorted(symbols(*self._analysis.fact(value).content or ()) - self.symbols.keys(), key=str):
            self.symbols[symbol] = self.values[symbol]
        self._demand_count = -1

    def computed_size(self, taken: Iterable[str], lo: int, hi: int, most: int) -> Symbol:
        """A name and a range for a size in `lo..hi` that the model computes. `most` bounds it within the profile."""
        name = fresh_name("length", {*taken, *self._dim_names})
        self._dim_names.add(name)
        lo, largest = max(lo, 0), most if most <= _MAX_DEFAULT else max(_COMPUTED.max, lo)
        wish = Wish(label=name, rank=1, default=Range(lo, min(max(_COMPUTED.opt, lo), largest), largest))
        if asked := self.request.dims.get(name):
            wish, lo, hi = attrs.evolve(wish, min=asked.min, opt=asked.opt, max=asked.max), asked.min, asked.max
        symbol = Symbol(name, lo, min(hi, MAX_SIZE), is_input=True)
        self.symbols[symbol] = wish
        self._demand_count = -1
        return symbol

    def give_range(self, lost: Symbol) -> None:
        """Treat a size that inference lost as a free dimension, since a stage's input has it."""
        if lost not in self.symbols:
            named = self.computed_size((), max(lost.lo, 1), lost.hi, lost.hi)
            lost.name, self.symbols[lost] = named.name, self.symbols.pop(named)

    def check_dim_names(self, others: Iterable[str] = ()) -> None:
        """Refuse a `--dim` that names neither a dimension of an input nor one of `others`."""
        known = {*self._dim_names, *others}
        for name in self.request.dims.keys() - known:
            hint = suggest(name, sorted(known)) or "; it has no free dimensions"
            raise UsageError(f'--dim: the model has no free dimension "{name}"' + hint)

    def _declare(self, declared: ir.Value, by_name: dict[str, Dim]) -> ir.Value:
        name = declared.name or ""
        value = ir.Value(name=name, type=declared.type, shape=declared.shape)
        if declared.type is None or declared.dtype is None:
            raise UsageError(f'input "{name}" has no type')
        if not isinstance(declared.type, ir.TensorType):
            self._analysis.set_fact(value, Fact(declared.dtype, is_tensor=False))
            return value
        given = [shapes.get(name) for shapes in (self.request.min, self.request.opt, self.request.max)]
        axes = self._axes(declared, given)
        values_given = _gives_values(declared, axes, given)
        for flag, asked in zip(_FLAGS, [] if values_given else given):
            _check_fits(flag, name, axes, asked)
        repeated = {label for label, count in Counter(axes).items() if count > 1}
        shape: tuple[Dim, ...] = tuple(
            label if isinstance(label, int) else self._dim(name, axis, label, len(axes), given, repeated, by_name)
            for axis, label in enumerate(axes)
        )
        content = self._content(name, declared.dtype, all_known(shape), given if values_given else [None] * 3)
        origin = Origin.DATA if content is None else Origin.INPUT
        self._analysis.set_fact(value, Fact(declared.dtype, shape, content, origin=origin))
        return value

    def _axes(self, declared: ir.Value, given: list[tuple[int, ...] | None]) -> list[int | str]:
        if declared.shape is not None:
            return [d if isinstance(d, int) and d >= 0 else getattr(d, "value", None) or "" for d in declared.shape]
        known = [
            shape
            for shape in (*given, *(s.get(declared.name or "") for s in self.request.samples))
            if shape is not None
        ]
        if not known:
            raise UsageError(
                f'input "{declared.name}" has no rank; give its shape with --opt-shapes {declared.name}:1x...'
            )
        return [""] * len(known[0])

    def _dim(
        self,
        input_name: str,
        axis: int,
        label: str,
        rank: int,
        given: list[tuple[int, ...] | None],
        repeated: set[int | str],
        by_name: dict[str, Dim],
    ) -> Dim:
        own_name = f"{input_name}.{axis}"
        anonymous = bool(_PLACEHOLDER.fullmatch(label)) or label in repeated
        self._dim_names |= {own_name if anonymous else label} | ({label, own_name} & self.request.dims.keys())
        named = self.request.dims.get(own_name) or self.request.dims.get(label)
        asked = [shape[axis] if shape else None for shape in given]
        if named:
            asked = [size if size is not None else default for size, default in zip(asked, attrs.astuple(named))]
        if (stated := [size for size in asked if size is not None]) != sorted(stated):
            raise UsageError(
                f'axis {axis} of "{input_name}" needs min <= opt <= max, and has {" > ".join(map(str, stated))}'
            )
        seen = tuple(
            sample[input_name][axis] for sample in self.request.samples if len(sample.get(input_name, ())) == rank
        )
        wish = Wish(asked[0], asked[1], asked[2], label=label, axis=axis, rank=rank, seen=seen)

        if not anonymous and label in by_name and (shared := self._share(by_name[label], wish)) is not None:
            return shared
        name = own_name if anonymous or label in by_name else label
        dim = self._symbol(name, wish)
        by_name.setdefault(name, dim)
        return dim

    def _share(self, first: Dim, wish: Wish) -> Dim | None:
        """The dimension that an earlier axis of the same name has, unless the user asked that they differ."""
        symbol = as_symbol(first)
        if symbol is None:
            return first if {wish.min, wish.opt, wish.max, *wish.seen} <= {None, first} else None
        earlier = self.symbols[symbol]
        if (merged := earlier.merged(wish)) is None:
            return None
        self.symbols[symbol] = merged
        symbol.lo, symbol.hi = self._limits(merged)
        return first

    def _symbol(self, name: str, wish: Wish) -> Dim:
        lo, hi = self._limits(wish)
        if lo == hi:
            return lo
        symbol = Symbol(name, lo, hi, is_input=True)
        self.symbols[symbol] = wish
        return symbol.dim

    def _limits(self, wish: Wish) -> tuple[int, int]:
        smallest = min(0 if self.request.allow_empty else 1, *wish.seen, wish.opt if wish.opt is not None else 1)
        return smallest if wish.min is None else wish.min, MAX_SIZE if wish.max is None else wish.max

    def _content(
        self, name: str, dtype: ir.DataType, shape: tuple[int, ...] | None, given: Sequence[tuple[int, ...] | None]
    ) -> tuple[Dim, ...] | None:
        """Symbols for the elements of an input that could serve as a shape tensor."""
        if dtype not in INTEGERS or shape is None or len(shape) > 1 or math.prod(shape) > MAX_CONTENT:
            return None
        content = []
        for index in range(math.prod(shape)):
            smallest, usual, largest = (values[index] if values else None for values in given)
            lo, hi = LIMITS[dtype]
            lo, hi = lo if smallest is None else smallest, hi if largest is None else largest
            symbol = Symbol(f"{name}[{index}]" if shape else name, lo, hi, Origin.INPUT, is_input=True, is_size=False)
            self.values[symbol] = Wish(smallest, usual, largest, label=name, rank=1)
            content.append(symbol.dim)
        return tuple(content)


def _gives_values(declared: ir.Value, axes: list[int | str], given: list[tuple[int, ...] | None]) -> bool:
    """For an integer vector of fixed length, trtexec's flags give values and not a shape."""
    if declared.dtype not in INTEGERS or len(axes) > 1 or not all(isinstance(size, int) for size in axes):
        return False
    stated = [shape for shape in given if shape is not None]
    length = axes[0] if axes else 1
    return any(list(shape) != axes for shape in stated) and all(len(shape) == length for shape in stated)


def _check_fits(flag: str, name: str, axes: list[int | str], shape: tuple[int, ...] | None) -> None:
    if shape is None:
        return
    expected = "x".join(str(size) or "?" for size in axes) or "a scalar"
    fits = len(shape) == len(axes) and all(isinstance(size, str) or size == got for size, got in zip(axes, shape))
    if not fits or not all(0 <= size <= MAX_SIZE for size in shape):
        raise UsageError(
            f'{flag}: input "{name}" is {expected}, which {"x".join(map(str, shape)) or "a scalar"} does not fit'
        )
