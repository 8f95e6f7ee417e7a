"""int64 on TensorRT 8, which keeps 32 bits of it: the values that have to fit, and how to tell when one does not.

This reads the rewritten graph, as rules do int64 arithmetic of their own. A sum or a product has the right low bits
even when it wraps around, so it has to fit only if something goes on to read all of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Bounds
from trtc.analysis.intervals import Intervals, data_operands, is_within
from trtc.ir.dtypes import F32, FLOATS, I32, I64, LIMITS, U64
from trtc.ir.flow import Worklist, upstream
from trtc.ir.nodes import FULL_PRECISION, READ_BACK, attribute, describe, is_anchor, op_of, operands, subgraphs, walk
from trtc.ir.traits import COMPARISONS, ELEMENTWISE, INDEXED, LAYERS, MOVES, PICKS, READS_SHAPE, SCATTERS, WRAPS
from trtc.preconditions.requirement import USUAL, Requirement
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program, Rewrite
from trtc.runtime.manifest import ValueRange
from trtc.stages.cuts import Guards

_Choice: TypeAlias = tuple[ir.Value, int]  # the condition of a Where, and the position of the operand that it chooses

HELP = "choose a target whose TensorRT is 10 or later"
# Noted by a rule that has put a limit of int32 in the place of a larger constant. No real value may then equal it.
STRICTLY_WITHIN = "int64 values stay strictly within 32 bits, where larger constants stand for no limit"

# The largest or smallest of no elements is a limit of the type.
_GROWS = WRAPS | SCATTERS | {"Abs", "Cast", "Div", "ReduceL1", "ReduceMax", "ReduceMin"}
_EXTREMES = frozenset({"Max", "Min"})
_LARGEST_FLOAT = float(np.nextafter(np.float32(2**31), np.float32(0)))  # that fits
_USUAL_MASK, _NEARLY_ANY = 2**8, 2**31 - 2**20
_WRAPPED = 2.0**30  # a wrapped result is off by a multiple of 2**32, which no rounding explains


def int64_limits(program: Program) -> Bounds:
    lo, hi = LIMITS[I32]
    return (lo + 1, hi - 1) if STRICTLY_WITHIN in program.preconditions else (lo, hi)


def restrict_inputs(program: Program, guards: Guards, limits: Bounds) -> None:
    reason = f"on {known(program.target).name} integers have 32 bits"
    for value in program.graph.inputs:
        if program.fact(value).dtype == I64:
            lo = 0 if program.original_dtypes.get(value.name or "") == U64 else limits[0]
            guards.restrict(value.name or "", ValueRange(lo, limits[1], reason, HELP))


@attrs.define(slots=False)
class Overflows:
    """Finds the requirements from the outputs backwards."""

    program: Program
    intervals: Intervals
    limits: Bounds
    _whole: set[ir.Value] = attrs.field(factory=set)  # something reads all of their bits
    _used: set[ir.Value] = attrs.field(factory=set)  # something reads their low bits, at least

    def requirements(self) -> list[Requirement]:
        found = []
        for node in reversed(list(walk(self.program.graph))):
            result = node.outputs[0]
            if self._may_overflow(node) and not self._saturates(node):
                found.append(self._requirement(node))
            for value, is_whole in self._reads(node, result):
                self._used.add(value)
                if is_whole:
                    self._whole.add(value)
        return found[::-1]

    def _fits(self, value: ir.Value, margin: int = 0) -> bool:
        lo, hi = self.limits
        return is_within(self.intervals[value], (lo + margin, hi - margin))

    def _is_from_float(self, node: ir.Node) -> bool:
        return node.op_type == "Cast" and self.program.fact(operands(node)[0]).dtype in FLOATS

    def _may_overflow(self, node: ir.Node) -> bool:
        result, is_strict = node.outputs[0], self.limits != LIMITS[I32]
        if self.program.fact(result).dtype != I64 or op_of(node) not in (_GROWS | _EXTREMES if is_strict else _GROWS):
            return False
        if node.op_type in SCATTERS and attribute(node, "reduction") not in ("add", "mul"):
            return False
        # A float that is too large does not keep its low bits.
        return result in (self._used if self._is_from_float(node) else self._whole) and not self._fits(result)

    def _reads(self, node: ir.Node, result: ir.Value) -> Iterator[tuple[ir.Value, bool]]:
        """Each int64 operand that matters, and whether all of its bits do."""
        op, data = op_of(node), data_operands(node)
        for index, value in enumerate(node.inputs):
            if value is None or self.program.fact(value).dtype != I64 or op in READS_SHAPE:
                continue
            if op in INDEXED and index == 1:
                continue  # beyond 32 bits it is out of range, and there is no right answer
            if op in MOVES and value in data and not result.is_graph_output():
                if not self._used.isdisjoint(node.outputs):
                    yield value, any(each in self._whole and not self._fits(each) for each in node.outputs)
            elif op in WRAPS and value in data:
                yield value, result in self._whole and not self._fits(result)
            elif op == "Cast" and self._keeps_low_bits(result):
                yield value, any(op_of(reader) == READ_BACK for reader in result.consumers())
            else:
                yield value, True

    def _keeps_low_bits(self, result: ir.Value) -> bool:
        return self.program.fact(result).dtype == I32

    def _saturates(self, node: ir.Node) -> bool:
        """Clip a float that is cast to int64, if any number that large has the same effect. That spares a flag."""
        if not self._is_from_float(node) or self.program.fact(x := operands(node)[0]).dtype != F32:
            return False
        if not self._only_order_matters(node.outputs[0]):
            return False
        self.program.record(Rewrite("saturate_cast", describe(node)))
        b = Builder(self.program, known(node.graph), node)
        node.replace_input_with(0, b.full_precision(b.Clip(x, -_LARGEST_FLOAT, _LARGEST_FLOAT)))
        self.program.analysis.invalidate(node)
        return True

    def _only_order_matters(self, start: ir.Value) -> bool:
        """Whether it is only clipped, compared with smaller numbers, a trip count, or a size, which is checked."""
        margin = LIMITS[I32][1] - int(_LARGEST_FLOAT) + 1
        for value in (pending := Worklist([start])):
            if value.is_graph_output():
                return False
            for reader in value.consumers():
                op, result = op_of(reader), reader.outputs[0]
                if op in COMPARISONS:
                    if not any(self._fits(each, margin) for each in operands(reader)):
                        return False
                elif op in MOVES | (PICKS - {"MaxPool", "TopK"}) and value in data_operands(reader):
                    pending.extend(each for each in reader.outputs if not self._fits(each, margin))
                elif op == "Cast" and self._keeps_low_bits(result):
                    if any(op_of(each) != READ_BACK for each in result.consumers()):
                        return False
                elif op not in READS_SHAPE and not (op == "Loop" and value not in reader.inputs[1:]):
                    return False
        return True

    def _requirement(self, node: ir.Node) -> Requirement:
        result, target = node.outputs[0], known(self.program.target).name
        problem = f"int64 arithmetic at {{}} overflows the 32 bits that integers have on {target}"
        usual = _USUAL_MASK if self._is_length(result) else USUAL if self._has_layers else _NEARLY_ANY
        violations = functools.partial(self._violations, node, _choices(result))
        return Requirement(node, problem, HELP, violations, result, self.limits, usual=usual)

    @functools.cached_property
    def _has_layers(self) -> bool:
        """A neural network's integers are ids, masks and positions. Another model's may be times, keys or hashes."""
        nodes = (node for node in walk(self.program.graph) if FULL_PRECISION not in node.metadata_props)
        return any(node.op_type in LAYERS for node in nodes)

    def _is_length(self, start: ir.Value) -> bool:
        """Whether it ends up only as a position, or is only compared, as the sum of a mask is."""
        is_positional = False
        for value in (pending := Worklist([start])):
            for reader, index in value.uses():
                if is_anchor(reader) or subgraphs(reader):
                    return False
                if self._takes_position(reader, index):
                    is_positional = True
                elif reader.op_type not in COMPARISONS | READS_SHAPE:
                    pending.extend(reader.outputs)
        return is_positional

    def _takes_position(self, node: ir.Node, index: int) -> bool:
        if node.op_type in COMPARISONS:
            return self.program.fact(known(node.inputs[1 - index])).origin == Origin.SHAPE
        return node.op_type in INDEXED and index == 1

    def _violations(self, node: ir.Node, choices: Sequence[_Choice], b: Builder) -> ir.Value:
        is_chosen = (condition if position == 1 else b.Not(condition) for condition, position in choices)
        return functools.reduce(b.And, is_chosen, self._overflows(node, b))

    def _overflows(self, node: ir.Node, b: Builder) -> ir.Value:
        """The same whether the node was computed in 32 bits or in 64: its low bits, beside the result in floats."""
        lo, hi = self.limits
        if self._is_from_float(node):
            return b.Greater(b.Abs(b.cast(operands(node)[0], F32)), _LARGEST_FLOAT)
        low_bits, data = b.Cast(node.outputs[0], to=I32), data_operands(node)
        given = [b.Cast(each, to=F32) if each in data else each for each in node.inputs]
        in_floats = given[0] if node.op_type == "Cast" else b.copy(node, given)[0]
        found = b.Not(b.Less(b.Abs(b.Sub(in_floats, b.Cast(low_bits, to=F32))), _WRAPPED))
        if (lo, hi) != LIMITS[I32]:
            found = b.Or(found, b.Or(b.Less(low_bits, lo), b.Greater(low_bits, hi)))
        return found


def _choices(start: ir.Value) -> list[_Choice]:
    """Each Where that all of its effect goes through, element by element: a mask's, or one that has replaced an If."""
    found: dict[_Choice, list[ir.Value]] = defaultdict(list)
    for value in (pending := Worklist([start])):
        for reader, index in value.uses():
            if reader.graph is not start.graph or op_of(reader) not in ELEMENTWISE:
                return []
            if reader.op_type == "Where" and index > 0 and start not in upstream(reader.inputs[:1]):
                found[known(reader.inputs[0]), index] += reader.outputs
            else:
                pending.extend(reader.outputs)
    if len(found) != 1:
        return []
    ((choice, results),) = found.items()
    return [choice, *(_choices(results[0]) if len(results) == 1 else ())]
