"""Copying a program with a fixed batch into one with a dynamic batch, following the samples from node to node.

A value that no sample flows into is copied as it is, sizes included: it keeps the meaning that it had in one run of the
original. Every other value has a layout, and each node must have a lane along which the samples pass side by side.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import NotInferable, Site
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Shape
from trtc.analysis.parallel_axes import Lane, has_lanes, lanes
from trtc.batch.layout import Batched, Layout, placements, spread
from trtc.batch.lookups import addressed_axis, offset_by_sample, pick_constant
from trtc.batch.sample_axis import behind_sample_axis
from trtc.batch.uniform import is_uniform
from trtc.errors import TrtcError
from trtc.ir.nodes import captures, describe, is_anchor, is_random, op_of, operand, operands
from trtc.ir.traits import BROADCASTING, READS_SHAPE, RESHAPES
from trtc.rewrite.builder import Builder, Decline, Operand
from trtc.rewrite.program import Program


class BatchRefused(TrtcError):
    """The batch cannot be made dynamic. `node` is where the samples stop being apart."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(node, reason)
        self.node, self.reason = node, reason

    def __str__(self) -> str:
        way_out = "export the model with a dynamic batch, or compile it without --batch"
        return f"--batch: the batch cannot be made dynamic at {self.node}\n  {self.reason}\n  help: {way_out}"


def rebuild(original: Program, program: Program, axes: Mapping[str, int], exported: int) -> dict[str, int]:
    """Fill `program`, which has only its inputs. Returns the axis along which each batched tensor has the samples.

    Those are the outputs, and the inner tensors that are the original's runs joined, which keep their names.
    """
    return _Rebuild(original, program, axes, exported).outputs()


class _Rebuild:
    def __init__(self, original: Program, program: Program, axes: Mapping[str, int], exported: int) -> None:
        self.original, self.program, self.exported = original, program, exported
        self.shared: dict[ir.Value, ir.Value] = {}
        self.batched: dict[ir.Value, Batched] = {}
        self.sizes: dict[Symbol, Dim] = {}  # the original's symbols, in the new program's terms
        for old, new in zip(original.graph.inputs, program.graph.inputs):
            self._learn_sizes(old, new)
            if (axis := axes.get(old.name or "")) is None:
                self.shared[old] = new
            else:
                self.samples = (program.fact(new).shape or ())[axis]
                self.batched[old] = Batched(new, self._shape(old), Layout(axis), self.samples)

    def outputs(self) -> dict[str, int]:
        b, axes = Builder(self.program, self.program.graph), {}
        for old, source in zip(self.original.graph.outputs, self._nodes(b, self.original.graph)):
            try:
                value, axis = self._output(b, source)
            except Decline as decline:
                raise BatchRefused(f'the output "{old.name}"', str(decline)) from None
            b.output(value, old.name).type = old.type
            axes.update({} if axis is None else {old.name or "": axis})
        self.program.remove_dead(reversed(b.created))
        return self._keep_names() | axes

    def _keep_names(self) -> dict[str, int]:
        axes, named = {}, self.program.named
        for old, data in self.batched.items():
            is_joined = data.layout.outer == 1 and data.value.producer() is not None
            if is_joined and old in self.original.named and data.value not in named:
                named.add(data.value)
                data.value.name, axes[old.name or ""] = old.name, data.layout.axis
        self.program.reserve_names()
        outputs = {value.name for value in self.original.graph.outputs}
        return {name: axis for name, axis in axes.items() if name not in outputs}

    def _nodes(self, b: Builder, graph: ir.Graph) -> list[ir.Value]:
        """Copy the nodes of `graph`, and give the values that its anchors read."""
        for node in (node for node in graph if not is_anchor(node)):
            b.name = node.name
            try:
                self._node(b, node)
            except Decline as decline:
                raise BatchRefused(describe(node), str(decline)) from None
        return [source for value in graph.outputs if (anchor := value.producer()) and (source := anchor.inputs[0])]

    def _node(self, b: Builder, node: ir.Node) -> None:
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        batched = {index: self.batched[value] for index, value in enumerate(read) if value in self.batched}
        if not self.batched.keys().isdisjoint(captures(node)):
            raise Decline("trtc does not follow samples into an If, Loop or Scan")
        if is_random(node) and not node.domain:
            raise Decline("it draws random numbers for a fixed number of samples")
        if not batched:
            self._copy(b, node)
        elif op_of(node) in READS_SHAPE:
            fact = self.original.fact(node.outputs[0])
            sizes = self._translated(fact.content)
            self.shared[node.outputs[0]] = b.constant(sizes if fact.rank else sizes[0], fact.dtype)
        elif list(batched) == [0] and op_of(node) in RESHAPES:
            self._reshape(b, node, batched[0])
        elif list(batched) == [0] and (picked := pick_constant(b, node, batched[0], self.exported)):
            self._reshape(b, node, picked)
        elif self._looks_up_within_a_sample(node, batched):
            self._reshape(b, node, offset_by_sample(b, node, [self._as_batched(b, each) for each in operands(node)]))
        elif not self._with_sample_axis(b, node, batched):
            self._side_by_side(b, node, batched)

    def _with_sample_axis(self, b: Builder, node: ir.Node, batched: Mapping[int, Batched]) -> bool:
        """Give the samples their axis back, if the node works along the one that has absorbed it."""
        lead = next(iter(batched.values()))
        is_join = op_of(node) == "Concat"  # a pair of images may go through one encoder as a batch of two
        is_pair = is_join and self.exported == 1 and len(set(node.inputs)) == len(batched) == len(node.inputs)
        if not (lead.is_unbatched or is_pair) or (list(batched) != [0] and not is_join):
            return False
        with contextlib.suppress(Decline):
            self._find_lane(node, batched)
            return False

        def stacked(index: int) -> ir.Value:
            data = self._as_batched(b, operands(node)[index])
            return data.moved(b, (1, *data.shape), Layout(0)).value

        try:
            site = Site(self.original.analysis, node)
            results = behind_sample_axis(b, site, stacked, [*map(self._value, node.inputs[1:])])
        except NotInferable:
            return False
        for old, new in zip(node.outputs, results or ()):
            if not (shape := self._shape(old)):
                raise Decline("its output is a scalar, which has no batch dimension")
            data = Batched(new, (1, *shape), Layout(0), self.samples, is_guess=True, is_unbatched=True)
            self.batched[old] = data.moved(b, shape, Layout(0, inner=shape[0]))
        return results is not None

    def _copy(self, b: Builder, node: ir.Node) -> None:
        bodies = {
            name: self._subgraph(b, each.value)
            for name, each in node.attributes.items()
            if each.type == ir.AttributeType.GRAPH
        }
        b.name = node.name
        for old, new in zip(node.outputs, b.copy(node, [*map(self._value, node.inputs)], **bodies)):
            self._learn_sizes(old, new)
            self.shared[old] = new

    def _subgraph(self, b: Builder, graph: ir.Graph) -> ir.Graph:
        def body(inner: Builder, *inputs: ir.Value) -> list[ir.Value]:
            self.shared.update(zip(graph.inputs, inputs))
            return [new for old in self._nodes(inner, graph) if (new := self._value(old))]

        return b.subgraph([value.type for value in graph.inputs], body)

    def _looks_up_within_a_sample(self, node: ir.Node, batched: Mapping[int, Batched]) -> bool:
        """Whether the node indexes a tensor of the only sample in a way that no lane covers."""
        if self.exported > 1 or (axis := addressed_axis(node, self.original.fact(operands(node)[0]).rank or 1)) is None:
            return False
        return op_of(node) == "ScatterND" or (0 in batched and (1 in batched or batched[0].layout.axis == axis))

    def _as_batched(self, b: Builder, old: ir.Value) -> Batched:
        """For an export at batch 1: the value, with a copy for each sample if they share it."""
        if old in self.batched:
            return self.batched[old]
        shape = self._shape(old)
        copies = spread(b, b.reshape(self._value(old) or old, (1, *shape)), Layout(0), 1, self.samples)
        return Batched(copies, shape, Layout(0, inner=dims.product(shape[:1])), self.samples)

    def _reshape(self, b: Builder, node: ir.Node, data: Batched) -> None:
        shape = self._shape(node.outputs[0])
        found = placements(shape, data.layout.before(data.shape), self.exported)
        if not found:
            raise Decline(f"the shape {list(shape)} has no dimension that can be the batch")
        is_guess = data.is_guess or sum(each.is_alone for each in found) != 1
        drops_axis = self.exported == 1 and op_of(node) in ("Squeeze", "Gather") and not found[0].is_alone
        self.batched[node.outputs[0]] = attrs.evolve(
            data.moved(b, shape, found[0]), is_guess=is_guess, is_unbatched=data.is_unbatched or drops_axis
        )

    def _side_by_side(self, b: Builder, node: ir.Node, batched: dict[int, Batched]) -> None:
        lane, layout = self._find_lane(node, batched)
        inputs: list[Operand] = [
            self._aligned(b, node, index, batched[index], lane, layout)
            if index in batched
            else self._spread(b, value, layout.at(lane.operands[index]))
            if value is not None and index in lane.operands
            else self._value(value)
            for index, value in enumerate(node.inputs)
        ]
        self._resize_operands(b, node, inputs, layout.at(lane.results[0]))
        is_guess = all(each.is_guess for each in batched.values())
        is_unbatched = all(each.is_unbatched for each in batched.values())
        for old, new, axis in zip(node.outputs, b.copy(node, inputs), lane.results):
            self._learn_sizes(old, new, axis)
            self.batched[old] = Batched(new, self._shape(old), layout.at(axis), self.samples, is_guess, is_unbatched)

    def _find_lane(self, node: ir.Node, batched: Mapping[int, Batched]) -> tuple[Lane, Layout]:
        """The lane that the samples take, and their layout on it. An operand whose layout is certain decides."""
        if not has_lanes(op_of(node)):
            raise Decline(f"trtc cannot show that {op_of(node)} keeps the samples apart")
        index, lead = min(batched.items(), key=lambda each: (each[1].is_guess, -len(each[1].shape)))
        choices = [lead.layout]
        if lead.is_guess and self.exported == 1:
            choices += placements(lead.shape, lead.layout.before(lead.shape), 1)
            choices += [Layout(axis) for axis, size in enumerate(lead.shape) if size == 1]
        for layout in choices:
            for lane in lanes(self.original.analysis, node):
                if lane.operands.get(index) == layout.axis:
                    return lane, layout
                if lane.broadcast.get(index) == layout.axis:
                    return lane, attrs.evolve(layout, inner=self._shape(node.outputs[0])[lane.results[0]])
        raise Decline(f"samples would interact: they lie along axis {lead.layout.axis}, and it works across that axis")

    def _aligned(self, b: Builder, node: ir.Node, index: int, data: Batched, lane: Lane, layout: Layout) -> ir.Value:
        """A batched operand, with its samples where the lane has them."""
        shape, axis = data.shape, {**lane.operands, **lane.broadcast}.get(index)
        lacking = len(self._shape(node.outputs[0])) - len(shape)
        is_stack = op_of(node) == "MatMul" and len(shape) > 1 and lane.results[0] < lacking
        if axis is None and (is_stack or op_of(node) in BROADCASTING):
            shape, axis = (1,) * lacking + shape, lane.results[0]
        if axis is None or (self.exported > 1 and (index not in lane.operands or data.layout != layout.at(axis))):
            raise Decline(f"samples would interact: each would see input {index} of the others")
        if index in lane.operands:
            return data.moved(b, shape, layout.at(axis)).value
        return data.moved(b, shape, Layout(axis)).stretched(b, layout.at(axis))

    def _spread(self, b: Builder, old: ir.Value, layout: Layout) -> ir.Value:
        value = self._value(old)
        assert value is not None
        if not is_uniform(self.program.analysis, value, layout, self.exported):
            raise Decline(f"one of its inputs may differ among the {self.exported} samples of the exported batch")
        return spread(b, value, layout, self.exported, self.samples)

    def _resize_operands(self, b: Builder, node: ir.Node, inputs: list[Operand], layout: Layout) -> None:
        """Tell the operands that give the result's shape about the new batch size."""
        if (sizes := {"Expand": 1, "Resize": 3}.get(node.op_type)) and operand(node, sizes):
            inputs[sizes] = layout.sized(self._shape(node.outputs[0]), self.samples)
        elif node.op_type == "Slice":
            starts, named = self._value(node.inputs[1]), self._value(operand(node, 3))
            axes = b.ints(named) if named else range(len(b.fact(starts).content or ()))
            rank = len(self._shape(node.outputs[0]))
            if any(on_batch := [axis % rank == layout.axis for axis in axes]):
                for index, bound in ((1, 0), (2, dims.MAX_SIZE)):
                    given = b.fact(self._value(node.inputs[index]))
                    bounds = [bound if hit else each for hit, each in zip(on_batch, given.content or ())]
                    inputs[index] = b.constant(bounds, given.dtype)

    def _output(self, b: Builder, old: ir.Value) -> tuple[ir.Value, int | None]:
        """An output as the original's runs would give it, joined along one axis."""
        if (data := self.batched.get(old)) is None:
            if (self.original.fact(old).shape or ())[:1] == (self.exported,):
                return self._spread(b, old, Layout(0)), 0
            return self._value(old) or old, None
        if self.exported == 1 and (not data.layout.is_alone or (data.is_guess and data.shape[0] == 1)):
            data = data.moved(b, data.shape, Layout(0, inner=data.shape[0]))
        if data.layout.outer != 1:
            raise Decline(f"the samples are interleaved along its axis {data.layout.axis}")
        return data.value, data.layout.axis

    def _value(self, old: ir.Value | None) -> ir.Value | None:
        if old is None:
            return None
        if old.const_value is not None and old not in self.shared:
            self.shared[old] = self.program.constants.of_tensor(old.const_value, old.name)
        return self.batched[old].value if old in self.batched else self.shared[old]

    def _shape(self, old: ir.Value) -> Shape:
        return self._translated(self.original.fact(old).shape)

    def _translated(self, sizes: Sequence[Dim] | None) -> Shape:
        if sizes is None or not dims.symbols(*sizes) <= self.sizes.keys():
            raise Decline("its shape cannot be inferred, so the samples cannot be followed through it")
        return tuple(dims.evaluate(size, self.sizes) for size in sizes)

    def _learn_sizes(self, old: ir.Value, new: ir.Value, batch_axis: int | None = None) -> None:
        before, after = self.original.fact(old), self.program.fact(new)
        pairs = [pair for axis, pair in enumerate(zip(before.shape or (), after.shape or ())) if axis != batch_axis]
        for was, now in [*pairs, *zip(before.content or (), after.content or ())]:
            if symbol := dims.as_symbol(was):
                self.sizes.setdefault(symbol, now)
