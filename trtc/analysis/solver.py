"""The side table of facts, kept up to date as the graph changes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import onnx_ir as ir

import trtc.analysis.ops  # noqa: F401  (fills INFERENCE)
from trtc.analysis import dims
from trtc.analysis.context import INFERENCE, NotInferable, Site
from trtc.analysis.dims import Dim, Expr, Origin, Symbol
from trtc.analysis.facts import MAX_CONTENT, Constraint, Fact, Shape, all_known, constant_fact
from trtc.analysis.fallback import declared_fact, implied_dtype, infer_with_onnx
from trtc.analysis.namesakes import Namesakes
from trtc.ir.dtypes import I32, I64, LIMITS, UNDEFINED, fits
from trtc.ir.nodes import is_random, op_of, subgraphs
from trtc.ir.plugins import PLUGINS, plain_op
from trtc.ir.traits import READS_SHAPE

_MAX_COMPLEXITY = 600  # a longer expression becomes a symbol, so no chain of nodes can make one explode
_MAX_OF_INPUTS = 1000  # for one of the inputs' sizes alone, which can narrow the profile
_MAX_NAMED_ELEMENTS = 16  # an integer vector this short gets a symbol for each unknown element
_MAX_LOWER_BOUND_STEPS = 20_000
# Sums and products of sizes with factors this small are taken not to overflow, as no tensor holds 2**31 elements.
_SAFE_FACTOR = {I32: 2**12, I64: 2**31}


@attrs.frozen
class Home:
    """Where a symbol can be read at run time: a dimension of `value`, or an element of it."""

    value: ir.Value
    index: int
    is_dimension: bool


class Analysis:
    """Facts by value. After a change, only `stale` nodes are inferred again."""

    def __init__(self, main: ir.Graph) -> None:
        self.constraints: dict[Constraint, None] = {}  # those of nodes that always run, in graph order
        # Those of nodes in a branch or loop body. They are not facts, but TensorRT checks them on every run.
        self.conditional_constraints: dict[ir.Node, list[Constraint]] = {}
        self.namesakes = Namesakes()
        self.homes: dict[Symbol, Home] = {}
        self.owners: dict[ir.Graph, ir.Node] = {}  # the If, Loop or Scan of each subgraph
        self.stale: set[ir.Node] = set()
        self.updated: set[ir.Node] = set()  # inferred since the driver last looked
        self._main = main
        self._facts: dict[ir.Value, Fact] = {}
        self._inherited: dict[ir.Value, Fact] = {}
        self._minted: dict[tuple[ir.Node, int], Symbol] = {}
        self._mint_count = 0
        self.certain: set[ir.Graph] = {main}  # the graphs that run whenever the model does

    def fact(self, value: ir.Value) -> Fact:
        fact = self._facts.get(value)
        if fact is None:
            tensor = value.const_value
            fact = self._facts[value] = declared_fact(value) if tensor is None else constant_fact(tensor)
        return fact

    def shapes(self) -> dict[Shape, ir.Value]:
        """Every shape that some value is known to have, and the first such value."""
        return {fact.shape: value for value, fact in reversed(self._facts.items()) if fact.shape is not None}

    def set_fact(self, value: ir.Value, fact: Fact) -> None:
        for is_dimension, entries in ((True, fact.shape), (False, fact.content)):
            for index, dim in enumerate(entries or ()):
                if isinstance(dim, Expr) and (symbol := dims.as_symbol(dim)) and symbol not in self.homes:
                    self.homes[symbol] = Home(value, index, is_dimension)
        if self._facts.get(value) != fact:
            self._facts[value] = fact
            for use in value.uses():
                self.invalidate(use.node)

    def invalidate(self, node: ir.Node) -> None:
        owner: ir.Node | None = node
        while owner is not None:
            self.stale.add(owner)
            owner = self.owners.get(owner.graph) if owner.graph is not None else None

    def inherit(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the place of `old`, so it keeps whatever was known of `old` and cannot be inferred again."""
        known, node = self.fact(old), new.producer()
        if node is not None and node.graph is old.graph and (merged := _merge(self.fact(new), known)) != self.fact(new):
            self._inherited[new] = merged
            self.set_fact(new, merged)

    def bound(self, value: ir.Value, lo: int, hi: int) -> None:
        """Keep bounds that the caller has proved for a computed value, and that inference cannot find."""
        if value.producer() is not None:
            self._inherited[value] = _merge(self.fact(value), Fact(bounds=(lo, hi)))
            self.set_fact(value, self._inherited[value])

    def forget(self, node: ir.Node) -> None:
        self.stale.discard(node)
        self.updated.discard(node)
        self.conditional_constraints.pop(node, None)
        for value in node.outputs:
            self._facts.pop(value, None)

    def refresh(self, graph: ir.Graph) -> None:
        """Bring every fact in `graph` up to date."""
        if self.stale:
            for node in graph:
                if node in self.stale:
                    self.infer(node)

    def revisit_extremes(self, graph: ir.Graph) -> None:
        """Infer again the sizes with a min or max, which later nodes' constraints may have decided. Ends lifting."""
        for node in graph:
            facts = [self.fact(value) for value in node.outputs]
            if any(dims.has_extreme(dim) for fact in facts for dim in (*(fact.shape or ()), *(fact.content or ()))):
                self.invalidate(node)
        self.refresh(graph)
        self.namesakes.close()

    def infer(self, node: ir.Node) -> None:
        site = Site(self, node)
        self.conditional_constraints.pop(node, None)
        for graph in subgraphs(node):
            self.owners[graph] = node
        results = _apply_inference(site)
        for index, value in enumerate(node.outputs):
            fact = self._complete(site, index, results[index] if index < len(results) else Fact())
            self.set_fact(value, _merge(fact, self._inherited[value]) if value in self._inherited else fact)
        self.stale.discard(node)
        self.updated.add(node)
        if self.namesakes.fresh and node.graph is self._main:
            self._drop_tied_symbols()

    def _drop_tied_symbols(self) -> None:
        """Rename them in the inputs' shapes, and infer again what follows from those."""
        gone, self.namesakes.fresh = set(self.namesakes.fresh), []
        self.constraints = {
            each: None for each in self.constraints if gone.isdisjoint(dims.sources(each.left, each.right))
        }
        for value in self._main.inputs:
            if shape := (fact := self.fact(value)).shape:
                self.set_fact(value, attrs.evolve(fact, shape=tuple(map(self.namesakes.renamed, shape))))
        self.refresh(self._main)

    def mint(self, node: ir.Node, count: int, lo: int, hi: int, origin: Origin, is_size: bool) -> Dim:
        """The node's `count`th unknown: the same symbol each time, unless what is known of it has changed."""
        symbol = self._minted.get((node, count))
        if symbol is None or (symbol.lo, symbol.hi, symbol.origin, symbol.is_size) != (lo, hi, origin, is_size):
            self._mint_count += 1
            symbol = self._minted[node, count] = Symbol(f"?{self._mint_count}", lo, hi, origin, is_size=is_size)
        symbol.scaled = None
        self.homes.pop(symbol, None)
        return symbol.dim

    def constraint(self, node: ir.Node, constraint: Constraint) -> None:
        if constraint in self.constraints:
            return
        if node.graph not in self.certain:
            self.conditional_constraints.setdefault(node, []).append(constraint)
            return
        self.constraints[constraint] = None
        slack = constraint.left - constraint.right
        if constraint.relation == ">=" and len(involved := dims.sources(slack)) == 1:
            _raise_lower_bound(next(iter(involved)), slack)

    def _complete(self, site: Site, index: int, fact: Fact) -> Fact:
        """Fill in what every inference function leaves out, and drop what the type cannot hold."""
        dtype = implied_dtype(site, index) if fact.dtype == UNDEFINED else fact.dtype
        shape, content, bounds = fact.shape, fact.content, fact.bounds
        origin = max([each.origin for each in site.facts], default=Origin.CONSTANT)
        if site.node.op_type in READS_SHAPE:
            origin = site.facts[0].shape_origin
        elif origin < Origin.DATA and (is_random(site.node) or subgraphs(site.node)):
            origin = Origin.DATA
        elif origin < Origin.DATA and fact.fits_shape_tensor and not all(x.fits_shape_tensor for x in _computed(site)):
            origin = Origin.DATA  # TensorRT works out sizes before it runs any layer on a longer tensor
        if shape is not None and max(map(dims.complexity, shape), default=0) > _MAX_COMPLEXITY:
            shape = tuple(_shortened(site, dim) for dim in shape)
        limits = LIMITS.get(dtype)
        if limits is None:
            return Fact(dtype, shape, None, bounds, origin, fact.is_tensor)

        if bounds is not None and (bounds == limits or not limits[0] <= bounds[0] <= bounds[1] <= limits[1]):
            bounds = None
        static = all_known(shape)
        size = MAX_CONTENT + 1 if static is None else math.prod(static)
        if content is not None and (size > MAX_CONTENT or size != len(content)):
            content = None
        exact: dict[int, Dim] = {}  # one element that may overflow leaves the others known
        if content is not None:
            spans = [dims.interval(element) for element in content]
            exact = {at: each for at, each in enumerate(content) if _holds(dtype, each, spans[at])}
            if len(exact) < size:
                content = None
            elif spans:
                bounds = max(min(lo for lo, _ in spans), limits[0]), min(max(hi for _, hi in spans), limits[1])
        if content is None and static is not None and len(static) <= 1 and size <= _MAX_NAMED_ELEMENTS:
            lo, hi = bounds or limits
            content = tuple(
                exact[at] if at in exact else site.unknown(origin, lo=int(lo), hi=int(hi), is_size=False)
                for at in range(size)
            )
        elif content is None and bounds is not None and bounds[0] == bounds[1] and size <= MAX_CONTENT:
            content = (int(bounds[0]),) * size
        origin = origin if content is None else dims.origin_of(content)
        return Fact(dtype, shape, content, bounds, origin, fact.is_tensor)


def _apply_inference(site: Site) -> Sequence[Fact]:
    if site.analysis.namesakes and (
        site.node.domain or plain_op(site.node) in PLUGINS or op_of(site.node) not in INFERENCE
    ):
        # Such an operator's constraints are unknown, so the names are all there is to go by.
        site.line_up(*((*(fact.shape or ()), *(fact.content or ())) for fact in site.facts))
    try:
        results = INFERENCE.get(plain_op(site.node), infer_with_onnx)(site)
    except (NotInferable, IndexError, ValueError, ZeroDivisionError):
        # Operands that do not fit the operator are no fault in a branch that never runs, so the result is only unknown.
        return infer_with_onnx(site) if plain_op(site.node) in PLUGINS else ()
    return (results,) if isinstance(results, Fact) else results


def _computed(site: Site) -> list[Fact]:
    return [fact for fact in site.facts if fact.origin > Origin.CONSTANT]


def is_too_long(dim: Dim) -> bool:
    """Whether inference puts a symbol in its place, of which it knows only the bounds."""
    length = dims.complexity(dim)
    return length > _MAX_COMPLEXITY and (length > _MAX_OF_INPUTS or not dims.follows_inputs(dim))


def _shortened(site: Site, dim: Dim) -> Dim:
    if not is_too_long(dim):
        return dim
    lo, hi = dims.interval(dim)
    return site.unknown(dims.origin_of([dim]), lo=max(lo, 0), hi=min(hi, dims.MAX_SIZE))


def _holds(dtype: ir.DataType, element: Dim, span: dims.Interval) -> bool:
    """Whether arithmetic in `dtype` really gives `element`, and does not wrap around."""
    if is_too_long(element):
        return False
    if fits(span, dtype):
        return True
    return (
        isinstance(element, Expr)
        and all(symbol.is_size for symbol in element.symbols)
        and all(abs(factor) <= _SAFE_FACTOR.get(dtype, 0) for factor in element.terms.values())
    )


def _raise_lower_bound(symbol: Symbol, slack: Dim) -> None:
    """Rule out the smallest sizes of an input for as long as they make `slack` negative."""
    if not (symbol.is_input and symbol.is_size):
        return
    for size in range(symbol.lo, min(symbol.hi, symbol.lo + _MAX_LOWER_BOUND_STEPS) + 1):
        try:
            if dims.evaluate(slack, {symbol: size}) >= 0:
                symbol.lo = size
                return
        except ZeroDivisionError:
            continue


def _merge(new: Fact, old: Fact) -> Fact:
    """`new`, with the parts of `old` that say more and rest on no node that a rewrite may have removed."""
    shape = new.shape
    if old.shape is not None and old.shape != shape:
        if shape is None:
            shape = old.shape if dims.follows_inputs(*old.shape) else None
        elif len(shape) == len(old.shape):
            shape = tuple(map(_plainer, shape, old.shape))
    bounds = new.bounds or old.bounds
    if new.bounds and old.bounds:
        bounds = max(new.bounds[0], old.bounds[0]), min(new.bounds[1], old.bounds[1])
    return new if (shape, bounds) == (new.shape, new.bounds) else attrs.evolve(new, shape=shape, bounds=bounds)


def _plainer(new: Dim, old: Dim) -> Dim:
    if not dims.follows_inputs(old):
        return new
    return new if dims.follows_inputs(new) and dims.complexity(new) <= dims.complexity(old) else old
