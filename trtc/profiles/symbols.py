"""A symbol for each dynamic dimension of the model's inputs, and the ranges that those symbols get."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.dims import MAX_SIZE, Dim, Origin, Ranges, Symbol, as_symbol, interval, product, sources, symbols
from trtc.analysis.facts import MAX_CONTENT, Constraint, Fact, all_known
from trtc.analysis.solver import Analysis
from trtc.errors import UsageError, suggest
from trtc.ir.dtypes import INTEGERS, LIMITS
from trtc.ir.nodes import fresh_name
from trtc.profiles.check import check_corners, check_volumes, oversized
from trtc.profiles.choose import Profile, RangeRefused, choose_profiles, sample_sizes
from trtc.profiles.declared import Declared
from trtc.profiles.defaults import SIZE, SWITCH, Role, computed_role
from trtc.profiles.dim_request import RequestedRange
from trtc.profiles.request import CORNER_FLAGS, Range, ShapeRequest, check_input_names
from trtc.profiles.solve import decidable, holds, involved
from trtc.targets.legality import MAX_ELEMENTS


class Inputs:
    """A range that the user gave is a fact. One that trtc chose is not, unless a rewrite says that it relies on it."""

    def __init__(self, analysis: Analysis) -> None:
        self.request = ShapeRequest()
        self._symbols: dict[Symbol, RequestedRange] = {}
        self.values: dict[Symbol, RequestedRange] = {}  # the elements of small integer inputs
        self.roles: dict[ir.Value, Role] = {}  # what the original uses its shape tensors as, which rewriting hides
        self._analysis = analysis
        self._by_name: dict[str, Dim] = {}
        self._dim_names: set[str] = set()  # what `--dim` may name
        self._in_branches: list[Constraint] = []
        self._of_defaults: dict[Constraint, None] = {}
        self._chosen: list[Profile] = []
        self._constraint_count: int | None = None  # when `_chosen` was chosen

    @property
    def symbols(self) -> dict[Symbol, RequestedRange]:
        """The dynamic dimensions. One that the analysis has tied to a namesake is no longer among them."""
        for symbol in self._analysis.namesakes.tied.keys() & self._symbols.keys():
            del self._symbols[symbol]
            self._constraint_count = None
        return self._symbols

    def declare(self, declared: Sequence[ir.Value], request: ShapeRequest) -> list[ir.Value]:
        """The program's inputs, for those of the source."""
        self.request = request
        names = [value.name or "" for value in declared]
        for flag, shapes in (pair for each in request.profiles for pair in zip(CORNER_FLAGS, each.corners)):
            check_input_names(flag, shapes, names)
        return [self._declare(value) for value in declared]

    def heed_branches(self) -> None:
        """Have the ranges suit every branch and loop body that is left, as TensorRT checks all of them on each run."""
        self._in_branches = list(itertools.chain(*self._analysis.conditional_constraints.values()))

    def constraints(self) -> list[Constraint]:
        return [*self._analysis.constraints, *self._in_branches, *self._of_defaults]

    def profiles(self) -> list[Profile]:
        """For each profile, a range for every dynamic dimension, within the graph's shape constraints."""
        requests = self.symbols
        if self._constraint_count != len(constraints := self.constraints()):
            self._chosen = choose_profiles(requests, constraints, self._volumes(), len(self.request.profiles))
            self._constraint_count = len(constraints)
        return self._chosen

    def check_profiles(self, has_large_tensors: bool = False) -> None:
        """Once rewriting is over: refuse ranges that TensorRT cannot build for."""
        volumes, constraints = self._volumes(), decidable(self.constraints(), self.symbols)
        if any(oversized(profile, volumes) for profile in self.profiles()):
            self._constraint_count = None  # a rewrite may have added the tensor since the defaults were chosen
            for profile in () if has_large_tensors else self.profiles():
                check_volumes(profile, volumes, constraints)
        for profile in self.profiles():
            check_corners(profile, self.symbols, constraints)

    def has_oversized_tensor(self) -> bool:
        """Whether a tensor is too large for TensorRT at any sizes."""
        return any(interval(product(shape))[0] > MAX_ELEMENTS for shape in self._analysis.shapes())

    def choose(self) -> Profile:
        """Ranges that span all the profiles, tuned as the first is."""
        profiles = self.profiles()
        return {
            symbol: Range(
                min(each[symbol].min for each in profiles), first.opt, max(each[symbol].max for each in profiles)
            )
            for symbol, first in profiles[0].items()
        }

    def seem_refused(self) -> bool:
        """Whether the user's ranges break a shape constraint. Analysing again without them can suggest valid ones."""
        if not self.request.is_fact or not any(each.dims or any(each.corners) for each in self.request.profiles):
            return False
        try:
            self.profiles()
        except RangeRefused:
            return True
        return not all(involved(constraint) or holds(constraint, {}) for constraint in self._analysis.constraints)

    def forced_axes(self, inputs: Iterable[ir.Value]) -> dict[str, Range]:
        """Dynamic dimensions that the graph fixes, as a Conv does its channels. A batch is left, to be reported."""
        equated = [(each.left, each.right) for each in self._analysis.constraints if each.relation == "=="]
        shapes = {value.name: self._analysis.fact(value).shape or () for value in inputs}
        leading = {shape[0] for shape in shapes.values() if shape}
        forced = {
            dim: Range(size, size, size)
            for sides in equated
            for dim, size in (sides, sides[::-1])
            if isinstance(size, int) and (symbol := as_symbol(dim)) and (requested := self.symbols.get(symbol))
            if {*requested.stated, *requested.seen} <= {size} and symbol.lo <= size and dim not in leading
        }
        return {
            f"{name}.{axis}": forced[dim]
            for name, shape in shapes.items()
            for axis, dim in enumerate(shape)
            if dim in forced
        }

    def sample_sizes(self) -> list[dict[Symbol, int]]:
        """A few different shapes within the ranges that the graph accepts."""
        return sample_sizes(self.choose(), self.symbols, self.constraints())

    def ranges(self) -> Ranges:
        return {symbol: (each.min, each.max) for symbol, each in self.choose().items()}

    def rely_on(self, used: Iterable[Symbol]) -> list[str]:
        """Keep the chosen maxima of these from growing. Returns them as preconditions."""
        chosen = self.choose()
        relied = sorted(sources(*(symbol.dim for symbol in used)).intersection(chosen), key=str)
        for symbol in relied:
            self.symbols[symbol] = attrs.evolve(self.symbols[symbol], ceiling=chosen[symbol].max)
        return [f"{symbol} is at most {chosen[symbol].max}" for symbol in relied]

    def use_as_shape(self, value: ir.Value, role: Role = SIZE) -> None:
        """Give the elements of an input ranges too, as it is a shape tensor."""
        used = symbols(*self._analysis.fact(value).content or ())
        for symbol, requested in self.values.items():
            if symbol in used:
                place = self.roles.get(value, role)
                self.symbols[symbol] = attrs.evolve(self.symbols.get(symbol, requested), place=place)
                self._constraint_count = None

    def keep_volume(self, before: Dim, shape: Sequence[Dim], where: str) -> None:
        """Make the default values of a Reshape's shape input keep the volume. Unlike facts, they exclude 0 and -1."""
        requests = [self.symbols.get(each) for each in symbols(*shape) if not each.is_size]
        if requests and all(
            requested and not requested.stated and min((requested.role().min, *requested.seen)) > 0
            for requested in requests
        ):
            after = product(size for size in shape if size != -1)
            volume = before // after * after if -1 in shape else after
            self._of_defaults[Constraint("==", before, volume, where)] = None

    def is_switch(self, symbol: Symbol) -> bool:
        """Whether an element of a shape tensor is only compared, and may be any number."""
        return self.symbols[symbol].place == SWITCH and not self.symbols[symbol].stated

    def computed_size(self, taken: Iterable[str], lo: int, hi: int, most: int) -> Symbol:
        """A name and a range for a size in `lo..hi` that the model computes. `most` bounds it within the profile."""
        name = fresh_name("length", {*taken, *self._dim_names})
        self._dim_names.add(name)
        spans = [each.dims.get(name) for each in self.request.profiles]
        asked = [attrs.astuple(span) if span else (None,) * 3 for span in spans]
        requested = RequestedRange(asked, computed_role(max(lo, 0), most), is_computed=True)
        lo, hi = self._narrowed(requested, max(lo, 0), hi)
        symbol = Symbol(name, lo, min(hi, MAX_SIZE), is_input=True)
        self.symbols[symbol] = requested
        self._constraint_count = None
        return symbol

    def give_range(self, lost: Symbol) -> None:
        """Treat a size that inference lost as a dynamic dimension, since a stage's input has it."""
        if lost not in self.symbols:
            named = self.computed_size((), max(lost.lo, 1), lost.hi, lost.hi)
            lost.name, self.symbols[lost] = named.name, self.symbols.pop(named)

    def admit(self, computed: Symbol, size: int, is_random: bool) -> None:
        """Have the default range of a computed size hold `size`. A random one does not set the optimum exactly."""
        requested, rounded = self.symbols[computed], 1 << (size - 1).bit_length()
        if requested.stated or not computed.lo <= size <= computed.hi:
            return
        if size <= requested.role().max():
            sizes = [] if is_random else [size]
        else:  # with room to spare, since other inputs of the same shapes give other sizes
            sizes = [min(each, computed.hi) for each in (rounded if is_random else size, 2 * rounded)]
        self.symbols[computed] = attrs.evolve(requested, seen=(*requested.seen, *sizes))
        self._constraint_count = None

    def check_dim_names(self, others: Iterable[str] = ()) -> None:
        """Refuse a `--dim` that names neither a dimension of an input nor one of `others`."""
        shown = sorted({*self._by_name, *(symbol.name for symbol in self.symbols), *others})
        for name in (name for each in self.request.profiles for name in each.dims):
            if name not in self._dim_names and name not in shown:
                hint = suggest(name, shown) if shown else "; it has none, but --batch makes a fixed batch dynamic"
                raise UsageError(f'--dim: the model has no dynamic dimension "{name}"' + hint)

    def _volumes(self) -> dict[Dim, ir.Value]:
        """The numbers of elements that follow from the dynamic dimensions, each with a tensor that has so many."""
        requests = self.symbols
        volumes = {product(shape): value for shape, value in self._analysis.shapes().items()} if requests else {}
        return {size: value for size, value in volumes.items() if sources(size) and sources(size) <= requests.keys()}

    def _declare(self, original: ir.Value) -> ir.Value:
        value = ir.Value(name=original.name or "", type=original.type, shape=original.shape)
        if original.type is None or original.dtype is None:
            raise UsageError(f'input "{value.name}" has no type')
        if not isinstance(original.type, ir.TensorType):
            self._analysis.set_fact(value, Fact(original.dtype, is_tensor=False))
            return value
        declared = Declared.read(original, self.request)
        declared.check_flags()
        shape = tuple(
            size if isinstance(size, int) else self._dim(declared, axis) for axis, size in enumerate(declared.axes)
        )
        content = self._content(declared, all_known(shape))
        origin = Origin.DATA if content is None else Origin.INPUT
        self._analysis.set_fact(value, Fact(declared.dtype, shape, content, origin=origin))
        return value

    def _dim(self, declared: Declared, axis: int) -> Dim:
        requested, label = declared.axis_range(axis), declared.shared_name(axis)
        self._dim_names |= {declared.own_name(axis), str(declared.axes[axis])}
        if label is not None and label in self._by_name:
            if (shared := self._share(label, declared.own_name(axis), requested)) is not None:
                return shared
            label = None
        name, (lo, hi) = label or declared.own_name(axis), self._limits(requested)
        if lo == hi:
            return self._by_name.setdefault(name, lo)
        symbol = Symbol(name, lo, hi, is_input=True)
        self.symbols[symbol] = requested
        self._by_name[name] = symbol.dim
        return symbol.dim

    def _share(self, label: str, name: str, requested: RequestedRange) -> Dim | None:
        """A dimension with the range of the earlier axes of its name, unless the user asked that they differ."""
        first = self._by_name[label]
        symbol = as_symbol(first)
        if symbol is None:
            return first if {*requested.stated, *requested.seen} <= {first} else None
        if (merged := self.symbols[symbol].merged(requested)) is None:
            return None
        family = [each for each, own in self._symbols.items() if symbol in (each, own.namesake)]
        limits = self._limits(merged)
        is_batch = any(each.batch and name in each.dims for each in self.request.profiles)  # --batch is one for all
        is_own = not (self.request.trusts_names or is_batch)
        if is_own:
            family.append(Symbol(name, is_input=True))
            self._symbols[family[-1]] = requested
            self._analysis.namesakes.add(label, symbol, family[-1])
        for each in family:
            self._symbols[each] = attrs.evolve(merged, place=self._symbols[each].place, namesake=symbol)
            each.lo, each.hi = limits
        return family[-1].dim if is_own else first

    def _limits(self, requested: RequestedRange) -> tuple[int, int]:
        smallest = min(0 if self.request.allow_empty else 1, requested.role().min, *requested.seen, *requested.stated)
        return self._narrowed(requested, smallest, MAX_SIZE)

    def _narrowed(self, requested: RequestedRange, lo: int, hi: int) -> tuple[int, int]:
        if not self.request.is_fact:
            return lo, hi
        return lo if requested.least is None else requested.least, hi if requested.most is None else requested.most

    def _content(self, declared: Declared, shape: tuple[int, ...] | None) -> tuple[Dim, ...] | None:
        """Symbols for the elements of an input that could serve as a shape tensor."""
        if declared.dtype not in INTEGERS or shape is None or len(shape) > 1 or math.prod(shape) > MAX_CONTENT:
            return None
        content, requests = [], [declared.element_range(index) for index in range(math.prod(shape))]
        for index, requested in enumerate(requests):
            lo, hi = self._narrowed(requested, *LIMITS[declared.dtype])
            symbol = Symbol(declared.element_name(index), lo, hi, Origin.INPUT, is_input=True, is_size=False)
            self.values[symbol] = requested
            if any(each.stated for each in requests):
                self.symbols[symbol] = requested
            content.append(symbol.dim)
        return tuple(content)
