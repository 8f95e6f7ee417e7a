"""Proving that each sample of a dynamic batch gets the outputs that it would get alone.

Each value is one of three kinds. A shared one is the same whatever the samples are, and however many. One with a layout
holds a part for each sample, which depends on that sample alone: not on the others, their number, or its place among
them. Any other is mixed. That does no harm unless it reaches an output: the size of the batch may be part of a shape,
and a sample's place may find its own row.
"""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.parallel_axes import has_lanes, lanes
from trtc.batch.layout import Layout, placements
from trtc.batch.lookups import addressed_axis
from trtc.batch.offsets import Offset, Offsets
from trtc.ir.nodes import attribute, captures, describe, is_random, op_of, operand, operands
from trtc.ir.traits import READS_SHAPE, RESHAPES
from trtc.rewrite.program import Program

# The operand that only gives the result's shape.
_SIZES = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3, "Tile": 1}


@attrs.frozen
class Mixed:
    reason: str  # names the node at which the samples stop being apart


def follow_samples(program: Program, largest: int) -> dict[str, Layout | Mixed | None]:
    """What each output is, None for shared, once axis 0 of every input is one batch of 1 to `largest`."""
    batch = Symbol("the batch", 1, largest, is_input=True)
    for value in program.graph.inputs:
        fact = program.fact(value)
        program.analysis.set_fact(value, attrs.evolve(fact, shape=(batch.dim, *(fact.shape or ())[1:])))
    program.refresh()
    proof = _Proof(program, batch)
    for node in program.graph:
        proof.visit(node)
    return {value.name or "": proof.kinds.get(value) for value in program.graph.outputs}


class _Proof:
    def __init__(self, program: Program, batch: Symbol) -> None:
        self.program, self.batch = program, batch
        self.kinds: dict[ir.Value, Layout | Mixed] = dict.fromkeys(program.graph.inputs, Layout(0))
        # The sizes that a sample would have alone too.
        self.steady = {*dims.symbols(*(size for value in self.kinds for size in self._shape(value)))} - {batch}
        self.offsets = Offsets(program.analysis)
        self.indices: dict[ir.Value, Layout] = {}  # of the mixed values that have an offset
        self.rows: dict[ir.Value, Layout] = {}  # of coordinates that are mixed only by starting with the sample's place

    def visit(self, node: ir.Node) -> None:
        self.offsets.note_bounds(node)
        inputs = node.inputs[:1] if op_of(node) == "CastLike" else node.inputs
        read = {index: self.kinds[value] for index, value in enumerate(inputs) if value in self.kinds}
        hidden = [self.kinds[value] for value in captures(node) if value in self.kinds]
        if not (read or hidden or is_random(node)):
            for fact in map(self.program.fact, node.outputs):
                self.steady |= dims.symbols(*fact.shape or (), *fact.content or ()) - {self.batch}
            return
        layouts = None if hidden else self._looked_up(node, read) or self._layouts(node, read)
        if layouts and all(map(self._fits, node.outputs, layouts)):
            self.kinds.update(zip(node.outputs, layouts))
            return
        mixed = self._blame(node, [each for index, each in read.items() if index != _SIZES.get(op_of(node))] + hidden)
        for value in node.outputs:
            if (content := self.program.fact(value).content) is None or not self._are_steady(*content):
                self.kinds[value] = mixed
        self._follow_places(node, read)

    def _follow_places(self, node: ir.Node, read: dict[int, Layout | Mixed]) -> None:
        """Note a result that is mixed only in that it counts the samples."""
        op, result = op_of(node), node.outputs[0]
        if op == "Range":
            start, _, step = (self.program.fact(value).content for value in operands(node))
            if start and step and self._are_steady(*start, *step) and self._fits(result, Layout(0)):
                self.indices[result], self.offsets.known[result] = Layout(0), Offset(*step, *start, *start)
            return
        places = {index: self.indices[value] for index, value in enumerate(node.inputs) if value in self.indices}
        layouts = self._layouts(node, {**read, **places}) if places else None
        if not layouts or not self._fits(result, layouts[0]):
            return
        if offset := self.offsets.after(node):
            self.indices[result], self.offsets.known[result] = layouts[0], offset
        elif op == "Concat" and list(places) == [0] and self.offsets.known[operands(node)[0]] == Offset(1):
            shape = self._shape(node.inputs[0])
            if shape[-1] == 1 and attribute(node, "axis") in (-1, len(shape) - 1):
                self.rows[result] = layouts[0]

    def _looked_up(self, node: ir.Node, read: dict[int, Layout | Mixed]) -> list[Layout] | None:
        """The layout of the result of indexing the batch's own axis, if each sample reaches only its own part."""
        op, data, at = op_of(node), read.get(0), operand(node, 1)
        if not isinstance(data, Layout) or at is None or data.outer != 1:
            return None
        if addressed_axis(node, len(self._shape(node.inputs[0]))) != data.axis:
            return None
        if op == "Gather":
            is_own = at in self.indices and self.offsets.known[at].stays_within(data.inner)
            return [self.indices[at].at(data.axis + self.indices[at].axis)] if is_own else None
        if at not in self.rows or not data.is_alone:
            return None
        return [self.rows[at]] if op == "GatherND" else [data] if read.get(2) == self.rows[at] else None

    def _blame(self, node: ir.Node, read: list[Layout | Mixed]) -> Mixed:
        if earlier := next((each for each in read if isinstance(each, Mixed)), None):
            return earlier
        if op_of(node) in READS_SHAPE:
            return Mixed(f"the batch size, which {describe(node)} reads, affects the outputs")
        if has_lanes(op_of(node)):
            return Mixed(f"{describe(node)} works across the batch")
        return Mixed(f"trtc does not follow them through {describe(node)}")

    def _layouts(self, node: ir.Node, read: dict[int, Layout | Mixed]) -> list[Layout] | None:
        """The results' layouts, if the node keeps the samples apart and the results' shapes confirm it."""
        op = op_of(node)
        data = {index: each for index, each in read.items() if index != _SIZES.get(op)}
        if op == "Slice" and isinstance(first := read.get(0), Layout) and self._cuts_steadily(node, first.axis):
            data = {0: first}
        batched = {index: each for index, each in data.items() if isinstance(each, Layout)}
        if len(batched) < len(data):
            return None
        if not batched:
            return self._repeated(node)
        index, lead = next(iter(batched.items()))
        if op in RESHAPES and index == 0 and len(batched) == 1:
            before = lead.before(self._shape(node.inputs[0]))
            return placements(self._shape(node.outputs[0]), before, self.batch.dim)[:1]
        for lane in lanes(self.program.analysis, node):
            if batched == {index: lead.at(axis) for index, axis in lane.operands.items()}:
                return [lead.at(axis) for axis in lane.results]
        return None

    def _repeated(self, node: ir.Node) -> list[Layout] | None:
        """A copy of a shared value for each sample, such as a class token or a first state."""
        shape, op = self._shape(node.outputs[0]), op_of(node)
        if op not in ("Expand", "ConstantOfShape", "Tile"):
            return None
        copied = [lane.results[0] for lane in lanes(self.program.analysis, node) if not lane.operands]
        for axis in range(len(shape)) if op == "Tile" else copied:
            if inner := dims.exact_quotient(shape[axis], self.batch.dim):
                return [Layout(axis, inner=inner)]
        return None

    def _cuts_steadily(self, node: ir.Node, batch_axis: int) -> bool:
        """Whether the size of the batch is in no bound of a Slice but those of the batch's own axis."""
        if any(value in self.kinds for value in node.inputs[3:]):
            return False
        starts, ends = (self.program.fact(value).content for value in node.inputs[1:3] if value)
        named, rank = operand(node, 3), len(self._shape(node.inputs[0]))
        axes = self.program.fact(named).ints if named else range(len(starts or ()))
        if starts is None or ends is None or axes is None:
            return False
        return all(axis % rank == batch_axis or self._are_steady(*bounds) for axis, *bounds in zip(axes, starts, ends))

    def _fits(self, value: ir.Value, layout: Layout) -> bool:
        """Whether the batch is on the layout's axis, and in no other size."""
        shape = self._shape(value)
        if layout.axis >= len(shape) or shape != layout.sized(shape, self.batch.dim):
            return False
        sizes = (*shape[: layout.axis], layout.outer, layout.inner, *shape[layout.axis + 1 :])
        node = value.producer()
        assert node is not None
        # A size that inference lost is steady if nothing mixed decides it, or if a Reshape's volume leaves no choice.
        lost = [size for size in sizes if not self._are_steady(size)]
        mixed = [each for each in operands(node) if isinstance(self.kinds.get(each), Mixed)]
        if not mixed or (op_of(node) == "Reshape" and len(lost) == 1 and dims.as_symbol(lost[0])):
            self.steady |= dims.symbols(*lost) - {self.batch}
        return self._are_steady(*sizes)

    def _are_steady(self, *sizes: Dim) -> bool:
        return dims.symbols(*sizes) <= self.steady

    def _shape(self, value: ir.Value | None) -> tuple[Dim, ...]:
        return (self.program.fact(value).shape if value else None) or ()
