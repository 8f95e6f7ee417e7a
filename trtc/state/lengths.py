"""The sizes of a decoder: how many tokens are past, how many are new, and which inputs span both."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Shape
from trtc.ir.flow import Worklist
from trtc.ir.nodes import attribute
from trtc.rewrite.program import Program
from trtc.runtime.manifest import StatePair

Axis: TypeAlias = tuple[str, int]  # of an input


@attrs.frozen
class Lengths:
    """What a session holds to: all caches are `past` long, a mask is `past + new`, and that is at most `capacity`."""

    program: Program
    past: Symbol
    new: Dim
    masks: Mapping[str, int]
    equal: Mapping[Symbol, Dim]  # symbols of the inputs that stand for another size
    capacity: int | None = None

    @classmethod
    def find(cls, program: Program, pairs: Sequence[StatePair]) -> Lengths:
        inputs, outputs = ({x.name: x for x in side} for side in (program.graph.inputs, program.graph.outputs))
        caches = [(inputs[x.input], outputs[x.output], x.axis) for x in pairs if x.axis is not None]
        olds = [dims.as_symbol((program.fact(cache).shape or ())[axis]) for cache, _, axis in caches]
        past = olds[0]
        assert past is not None
        equal: dict[Symbol, Dim] = {each: past.dim for each in olds if each and each is not past}
        equal |= _lined_up(program, {past, *equal})
        _, result, axis = caches[0]
        after = program.fact(result).shape
        new = dims.substitute(after[axis], equal) - past.dim if after else _UNKNOWN.dim
        new = new if dims.follows_inputs(new) else _UNKNOWN.dim
        taken = dims.symbols(new, *(size for cache, _, _ in caches for size in program.fact(cache).shape or ()))
        masks = {}
        for value in (value for value in inputs.values() if all(value.name != each.input for each in pairs)):
            shape = program.fact(value).shape or ()
            last = dims.as_symbol(shape[-1]) if len(shape) > 1 else None
            is_free = last and taken.isdisjoint({last, *dims.symbols(equal.get(last, 0))})
            if last and is_free and _meets(program, value, last, {past, *olds}):
                masks[value.name or ""], equal[last] = len(shape) - 1, past.dim + new
        return cls(program, past, new, masks, equal)

    def size(self, dim: Dim) -> Dim:
        """As simple as it gets in a session."""
        values = {each: self.equal.get(each, each.dim) for each in dims.symbols(dim)}
        found: Dim = dims.evaluate(dim, values, {"//": dims.floor_div, "min": self._least, "max": self._most})
        return found

    def shape(self, value: ir.Value | None) -> Shape | None:
        shape = None if value is None else self.program.fact(value).shape
        return None if shape is None else tuple(map(self.size, shape))

    def content(self, value: ir.Value | None) -> Shape | None:
        content = None if value is None else self.program.fact(value).content
        return None if content is None else tuple(map(self.size, content))

    def simplify_facts(self) -> None:
        """Infer every shape again from these sizes. Else minima pile up layer by layer, until inference gives up."""
        analysis = self.program.analysis
        for node in (None, *self.program.graph):
            if node is not None:
                analysis.infer(node)
            for value in self.program.graph.inputs if node is None else node.outputs:
                fact = attrs.evolve(analysis.fact(value), shape=self.shape(value), content=self.content(value))
                analysis.set_fact(value, fact)

    def axes_of(self, size: Dim) -> list[Axis]:
        """The axes of the inputs that have this size, if it is dynamic."""
        shapes = {each.name or "": self.shape(each) or () for each in self.program.graph.inputs if dims.symbols(size)}
        return [(name, axis) for name, shape in shapes.items() for axis, each in enumerate(shape) if each == size]

    def grows(self, *sizes: Dim) -> bool:
        return self.past in dims.sources(*sizes)

    def at_most(self, left: Dim, right: Dim) -> bool:
        if dims.at_most(left, right):
            return True
        if self.capacity is None:
            return False
        when_full = {self.past: self.capacity - self.new - _SPARE.dim}
        return bool(dims.at_most(dims.substitute(left, when_full), dims.substitute(right, when_full)))

    def most_positions(self) -> int | None:
        """How many tokens the tables that are read by position have rows for. An engine would read past them."""
        return min((each for each in self._table_limits() if each > 0), default=None)

    def _table_limits(self) -> Iterator[int]:
        program, total = self.program, self.past.dim + self.new
        for node in program.nodes("Gather", "Slice"):
            shape = program.fact(node.inputs[0]).shape if node.inputs[0] else None
            if (
                shape
                and node.op_type == "Gather"
                and node.inputs[1]
                and (bounds := program.fact(node.inputs[1]).bounds)
            ):
                offset = int(bounds[1]) + 1 - dims.interval(total)[1]
                if isinstance(rows := shape[attribute(node, "axis")], int) and offset >= 0:
                    yield rows - offset
            elif shape and node.op_type == "Slice":
                axes = self.content(node.inputs[3]) if node.inputs[3:] and node.inputs[3] else range(len(shape))
                for axis, end in zip(axes or (), self.content(node.inputs[2]) or ()):
                    if (
                        isinstance(axis, int)
                        and isinstance(spare := shape[axis] - end + total, int)
                        and self.grows(end)
                    ):
                        yield spare

    def _least(self, left: Dim, right: Dim) -> Dim:
        return left if self.at_most(left, right) else right if self.at_most(right, left) else dims.minimum(left, right)

    def _most(self, left: Dim, right: Dim) -> Dim:
        return right if self.at_most(left, right) else left if self.at_most(right, left) else dims.maximum(left, right)


_UNKNOWN = Symbol("an unknown number of", lo=1)
_SPARE = Symbol("spare")  # the rows of a cache that are free after a call


def tied_axes(program: Program, pairs: Sequence[StatePair]) -> dict[Axis, Axis]:
    """For a dynamic axis of the state, such as its batch, one of another input that the graph lines it up with."""
    equal, kept = _lined_up(program, set()), {each.input: each.axis for each in pairs}
    sizes = {
        (value.name or "", axis): dims.substitute(size, equal)
        for value in program.graph.inputs
        for axis, size in enumerate(program.fact(value).shape or ())
        if dims.symbols(size) and kept.get(value.name or "") != axis
    }
    fed = {size: axis for axis, size in reversed(sizes.items()) if axis[0] not in kept}
    return {axis: fed[size] for axis, size in sizes.items() if axis[0] in kept and size in fed}


def _lined_up(program: Program, others: set[Symbol]) -> dict[Symbol, Dim]:
    """Dynamic dimensions that the graph equates or broadcasts, each with the first of its kind."""
    order = {symbol: at for at, symbol in enumerate(program.inputs.symbols) if symbol not in others}
    found: dict[Symbol, Dim] = {}
    for each in itertools.chain(program.analysis.constraints, *program.analysis.conditional_constraints.values()):
        sides = [dims.as_symbol(dims.substitute(side, found)) for side in (each.left, each.right)]
        if each.relation != ">=" and len(known := {side for side in sides if side in order and side}) == 2:
            first, second = sorted(known, key=order.__getitem__)
            found = {symbol: dims.substitute(size, {second: first.dim}) for symbol, size in found.items()}
            found[second] = first.dim
    return found


def _meets(program: Program, start: ir.Value, size: Symbol, others: set[Symbol | None]) -> bool:
    """Whether a tensor that has this size goes into one that has one of the others."""
    for value in (pending := Worklist([start])):
        for result in (each for node in value.consumers() for each in node.outputs):
            used = dims.symbols(*program.fact(result).shape or ())
            if not used.isdisjoint(others):
                return True
            pending.extend([result] if size in used else [])
    return False
