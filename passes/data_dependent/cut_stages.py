"""Where a size depends on data, the host reads it between two stages. After that it is a size like any other."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Origin
from trtc.ir.dtypes import F32, FLOATS, I32, I64, INT32_MAX
from trtc.ir.nodes import READ_BACK, fresh_name, operands, producer
from trtc.lowering.tensor_ops import expected_size, slice_operands
from trtc.pass_manager.manager import Pass
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.program import Edit, Program
from trtc.runtime.manifest import Trim
from trtc.stages.cuts import Cuts
from trtc.stages.measure import admit_samples
from trtc.targets.limits import SHAPE_OPERANDS, shape_operands


@attrs.frozen
class CutStages(Pass):
    """Output the data-dependent size, for the runtime to trim a result by or to feed to the next engine.

    Acts only in a compilation, since the result of a cut is no longer one ONNX model.
    """

    group = "cut_stages"

    def run(self, program: Program) -> None:
        cuts = program.attached(Cuts)
        if cuts is None or not any(_data_operands(program, node) for node in program.nodes(*SHAPE_OPERANDS)):
            return
        for output in list(program.graph.outputs):
            _trim_at_run_time(program, cuts, output)
        cutter, known = _Cutter(program, cuts), set(program.inputs.symbols)
        for node in program.nodes(*SHAPE_OPERANDS):
            if values := _data_operands(program, node):
                cutter.cut(node, values)
                program.refresh()
        # Now, before a rewrite comes to rely on their ranges.
        admit_samples(program, [symbol for symbol in program.inputs.symbols if symbol not in known])
        if cutter.known:  # a later node may have shown that a size is positive, which simplifies earlier facts
            program.analysis.stale.update(program.graph.all_nodes())


def _data_operands(program: Program, node: ir.Node) -> list[ir.Value]:
    """Shape operands that depend on data. None do if one is the length of a tensor: that has to be bounded first."""
    values = [value for value in shape_operands(node) if program.fact(value).origin == Origin.DATA]
    contents = (dim for value in values for dim in program.fact(value).content or ())
    return [] if any(each.is_size and each.origin == Origin.DATA for each in dims.symbols(*contents)) else values


def _names(program: Program) -> set[str]:
    return {value.name or "" for value in (*program.graph.inputs, *program.graph.outputs)}


def _trim_at_run_time(program: Program, cuts: Cuts, output: ir.Value) -> None:
    """An output that is `x[:count]` needs no further stage: the runtime gets both, and does the slicing."""
    anchor = output.producer()
    assert anchor is not None
    cut = producer(anchor.inputs[0], "Slice")
    if cut is None or output in cuts.trims or _data_operands(program, cut) != [cut.inputs[2]]:
        return
    x, _, count, *_ = operands(cut)
    with program.edit(anchor, "trim_at_run_time", legalizes=True) as b:
        starts, _, axes, steps = slice_operands(b, cut)
        if (starts, steps) != ([0], [1]):
            raise Decline("it is not the start of one axis")
        counts = {operands(node)[0]: each for each in cuts.extra_outputs if (node := each.producer())}
        if count not in counts:
            counts[count] = Builder(program, program.graph).output(count, fresh_name("count", _names(program)))
            cuts.extra_outputs.append(counts[count])
        b.set_operand(anchor, 0, x)
    if b.declined is None:
        cuts.trims[output] = Trim(axes[0], counts[count].name or "")


@attrs.define
class _Cutter:
    program: Program
    cuts: Cuts
    known: dict[Dim, ir.Value] = attrs.field(factory=dict)  # what has been read back, so that nothing is twice
    _fresh: dict[Dim, ir.Value] = attrs.field(factory=dict)

    def cut(self, node: ir.Node, values: list[ir.Value]) -> None:
        self._fresh = {}
        with self.program.edit(node, "cut_stages", legalizes=True) as b:
            if node.op_type == "Slice":
                b.replace_node(node, self._slice(b, node))
            elif node.op_type == "Range" and (values != [node.inputs[1]] or not _counts_up(b, node)):
                b.replace_node(node, self._range(b, node))
            else:
                self._operand(b, values[0])
        if b.declined is None:
            for size in self._fresh.values():
                symbol = dims.as_symbol((b.fact(size).content or (0,))[0])
                assert symbol is not None
                self.cuts.sizes.append(size)
                self.cuts.extra_outputs.append(Builder(self.program, self.program.graph).output(size, symbol.name))
            self.known |= self._fresh

    def _operand(self, b: Edit, value: ir.Value) -> None:
        """Read a single number where it is first computed, so that every size made of it stays related to it."""
        content = b.fact(value).content
        if not content:
            raise Decline("it is not a short vector of integers")
        unknowns = [each for each in dims.symbols(*content) if each.origin == Origin.DATA]
        home = b.program.analysis.homes.get(unknowns[0]) if len(unknowns) == 1 else None
        is_single = home is not None and b.program.is_visible(home.value, b.graph) and b.fact(home.value).size == 1
        if home and is_single and (unknowns[0].lo >= 0 or unknowns[0].dim in content):
            value = home.value
        if value.graph is not b.program.graph:
            raise Decline("a branch or loop cannot be cut")
        nodes, source = list(b.program.graph), value.producer()
        b.move_before(nodes[0 if source is None else nodes.index(source) + 1])
        flat = b.reshape(value, [len(content := b.fact(value).content or ())])
        parts = [b.Gather(flat, [index]) for index in range(len(content))]
        parts = [b.cast(self._read_back(b, part), b.fact(value).dtype) for part in parts]
        b.replace(value, b.reshape(b.Concat(*parts, axis=0), b.shape(value)))

    def _range(self, b: Edit, node: ir.Node) -> ir.Value:
        """Only the length is a size. Where the numbers start, and their step, stay data."""
        start, limit, step = operands(node)
        dtype, (length,) = b.fact(start).dtype, b.shape(node.outputs[0])
        if dims.origin_of([length]) < Origin.DATA:
            count = b.constant(length)
        elif dtype in FLOATS:
            steps = b.full_precision(b.Div(b.cast(b.Sub(limit, start), F32), b.cast(step, F32)))
            count = b.Cast(b.Clip(b.Ceil(steps), 0.0, 2.0**30), to=I64)
        else:
            count = _steps(b, *(b.cast(each, I64) for each in (start, limit, step)))
        count = b.reshape(self._read_back(b, b.reshape(count, [1])), [])
        return b.Add(b.Mul(b.cast(b.Range(0, count, 1), dtype), step), start)

    def _slice(self, b: Edit, node: ir.Node) -> ir.Value:
        """Only the length is a size, and it is at most that of the axis."""
        x = operands(node)[0]
        for index, (start, end, axis, step) in enumerate(zip(*slice_operands(b, node))):
            if not isinstance(step, int):
                raise Decline("a step is not a constant")
            size = b.shape(x)[axis]
            if dims.origin_of([start, end]) < Origin.DATA:
                x = b.Slice(x, [start], [end], [axis], [step])
                continue
            first = slice_position(b, node.inputs[1], index, size, 0, size - (step < 0))
            last = slice_position(b, node.inputs[2], index, size, -(step < 0), size - (step < 0))
            length = self._read_back(b, _steps(b, first, last, b.constant([step])), most=size)
            if (start, step) == (0, 1):
                x = b.Slice(x, [0], length, [axis])
            else:
                x = b.Gather(x, b.Add(b.Mul(b.Range(0, b.reshape(length, []), 1), step), first), axis=axis)
        return x

    def _read_back(self, b: Edit, number: ir.Value, most: Dim = dims.MAX_SIZE) -> ir.Value:
        """`number`, a vector of one integer, as an int64 that a later stage can take as a size."""
        (element,) = b.fact(number).content or (0,)
        if b.fact(number).origin < Origin.DATA:
            return b.cast(number, I64)
        if b.graph is not b.program.graph:
            raise Decline("a branch or loop cannot be cut")
        # Two sizes with a known sum are read back as one: separate profile ranges could not relate them.
        for part, read in (self.known | self._fresh).items():
            if dims.origin_of([whole := element + part]) < Origin.DATA and _comes_before(read, b.before):
                (counted,), (least, _) = b.fact(read).content or (), dims.interval(element)
                return b.constant([dims.maximum(whole - counted, least) if least >= 0 else whole - counted], I64)
        size = self.known.get(element) or self._fresh.get(element)
        if size is None or not _comes_before(size, b.before):
            lo, hi = dims.interval(element)
            if b.fact(number).dtype == I64 and b.program.target and b.program.target.has_int64:
                number = b.Max(b.Min(number, INT32_MAX), -1)  # so that no size wraps into the range
            usual = min(hi, expected_size(b, most))
            size = self._fresh[element] = b.op(READ_BACK, b.cast(number, I32))
            node = b.created[-1]
            node.meta[READ_BACK] = b.program.inputs.computed_size(_names(b.program), lo, hi, usual)
            b.program.analysis.infer(node)
        return b.Cast(size, to=I64)


def _comes_before(value: ir.Value, node: ir.Node | None) -> bool:
    nodes: list[ir.Node | None] = list(value.graph or ())
    return nodes.index(value.producer()) < nodes.index(node)


def _counts_up(b: Edit, node: ir.Node) -> bool:
    """Whether a Range is 0, 1, 2... so that its limit is its length."""
    return [b.fact(node.inputs[index]).content for index in (0, 2)] == [(0,), (1,)]


def slice_position(b: Builder, bounds: ir.Value | None, index: int, size: Dim, lo: Dim, hi: Dim) -> ir.Value:
    """One of a Slice's starts or ends, counted from the front and clamped."""
    element = (b.fact(bounds).content or ())[index]
    if isinstance(element, int):
        position = b.constant([max(min(element, INT32_MAX), -INT32_MAX)])
    else:
        position = b.Cast(b.Gather(bounds, [index]), to=I64)
    if not dims.at_most(0, element):
        position = b.Max(b.Add(position, b.Mul(b.Cast(b.Less(position, 0), to=I64), [size])), [lo])
    return b.Min(position, [hi])


def _steps(b: Edit, start: ir.Value, limit: ir.Value, step: ir.Value) -> ir.Value:
    """How many numbers an integer Range holds."""
    almost_a_step = b.Sub(step, b.Max(b.Min(step, 1), -1))
    return b.Max(b.Div(b.Add(b.Sub(limit, start), almost_a_step), step), 0)
