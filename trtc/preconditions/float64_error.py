"""float64 in float32: telling, for each input, whether the digits that are lost reach an output.

The float64 part of the graph gets a shadow: a copy in which each rounding is done on purpose, and magnified. Where
the two part by more than the tolerance allows, the computation is ill-conditioned for this input, as a difference of
two timestamps is, or a logarithm next to its pole. It is an estimate, as in stochastic arithmetic, and no proof.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Shape
from trtc.analysis.intervals import Intervals, data_operands, is_within
from trtc.ir.dtypes import BOOL, F32, F64, FLOATS, LIMITS
from trtc.ir.flow import upstream
from trtc.ir.nodes import attribute, constant_of, is_anchor, is_random, operands, subgraphs, walk
from trtc.ir.traits import COMPARISONS, ELEMENTWISE, MOVES, PICKS, RANKS, READS_SHAPE, SCATTERS, WRAPS
from trtc.lowering.exact_float import in_full_precision, roughly_divided
from trtc.lowering.exact_int import EXACT_BITS
from trtc.preconditions.operands import is_finite
from trtc.preconditions.requirement import Requirement
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

_GAIN = 256  # of the shadow's roundings, so that its own do not drown them
_NUDGE = _GAIN * 2.0**-EXACT_BITS
_TOLERANCE = 1e-4  # of a tensor's peak, as in verification
_TIE = 1e-3  # of a step: nearer than this, any float32 model may round either way
_GOLDEN = 0.6180339887  # the fractions of whose multiples spread most evenly
_SMALLEST, _LARGEST, _WHOLE = float(F32.tiny), float(F32.max), 2.0**EXACT_BITS
_USUAL_FACTORS = (2.0**-24, 2.0**24)

_EXACT = MOVES | PICKS | SCATTERS | {"Abs", "Neg"}
_NEVER_FLAT = MOVES | WRAPS | {"Abs", "Div", "ReduceMean"}
_KEEPS_WHOLE = frozenset({"Add", "CumSum", "Div", "Mul", "ReduceSum", "Sub", "Sum"})
UNDERFLOWS = frozenset({"Div", "Exp", "MatMul", "Mul", "Pow", "ReduceProd", "ReduceSumSquare"})
_STEPS = {"Cast": 0.0, "Ceil": 0.0, "Floor": 0.0, "Round": 0.5}  # how far from a whole number each jumps
IGNORES_DIGITS = READS_SHAPE | {"EyeLike", "IsInf", "IsNaN"}
_TOO_FEW_DIGITS = "float32, which float64 runs in, has too few digits for {}"
HELP = "shift or scale the input so that the numbers that matter are near 1, or do this step outside the model"


def is_float64_data(program: Program, value: ir.Value) -> bool:
    if (fact := program.fact(value)).dtype != F64 or not fact.is_tensor or value.const_value is not None:
        return False
    return not (fact.origin <= Origin.SHAPE and fact.fits_shape_tensor)  # other passes see to sizes


@attrs.define
class Shadow:
    program: Program
    intervals: Intervals
    angle_nodes: Mapping[ir.Node, tuple[ir.Value, Array]]  # each with its operand and its turns
    rounded: list[ir.Value]  # the inputs that are taken to have lost digits
    _values: dict[ir.Value, ir.Value] = attrs.field(factory=dict)  # none for a value that is exact
    _tame: set[ir.Value] = attrs.field(factory=set)  # off by a few units in their own last place at most
    _integers: set[ir.Value] = attrs.field(factory=set)  # exact while they have no more than 24 bits
    _angles: set[ir.Value] = attrs.field(factory=set)  # they get twice the digits while only Sin and Cos read them
    _waves: dict[tuple[object, Shape], ir.Value] = attrs.field(factory=dict)
    _turns: Iterator[int] = attrs.field(factory=lambda: itertools.count(1))
    _found: list[Requirement] = attrs.field(factory=list)

    def requirements(self, nodes: list[ir.Node]) -> list[Requirement]:
        main = self.program.graph
        graphs = [main, *(graph for node in walk(main) for graph in subgraphs(node))]
        following = {node: after for graph in graphs for node, after in itertools.pairwise(graph)}
        for graph in graphs:
            b = Builder(self.program, graph, next(iter(graph)))
            with in_full_precision(b):
                self._enter(b, self.rounded if graph is main else graph.inputs)
        for node in nodes:
            b = Builder(self.program, known(node.graph), following.get(node))
            b.name = f"{node.name}/shadow"
            with in_full_precision(b):
                self._visit(b, node)
        return self._found

    def _visit(self, b: Builder, node: ir.Node) -> None:
        op, result = node.op_type, node.outputs[0]
        given = [each for each in operands(node) if b.fact(each).dtype == F64 and b.fact(each).is_tensor]
        if op == "CastLike" and given != operands(node):  # of its second operand, only the type counts
            op, given = "Cast", [each for each in given if each is node.inputs[0]]
        if op in RANKS:
            self._require(node, given, functools.partial(self._reorders, node))
        if op in IGNORES_DIGITS or _counts(node) or (op in RANKS and op != "TopK"):
            return
        if node in self.angle_nodes:
            self._follow_angle(node, *self.angle_nodes[node])
        elif not self._angles.isdisjoint(given):
            self._read_angle(b, node, given)
        elif op == "Cast" and not given:
            self._convert(b, node)
        elif op in COMPARISONS or op in ("NonZero", "Sign") or (op == "Cast" and b.fact(result).dtype == BOOL):
            if op in COMPARISONS or not self._is_tame(given[0]):
                self._require(node, given, functools.partial(self._flips, given))
        elif op in _STEPS and (op != "Cast" or b.fact(result).dtype in LIMITS):
            self._require(node, given, functools.partial(self._rounds_otherwise, given[0], _STEPS[op]))
        elif given and _can_be_copied(node) and is_float64_data(self.program, result):
            self._follow(b, node, given)
        else:  # the shadow ends here, and starts anew
            for value in (each for each in given if not self._is_tame(each)):
                self._require(node, [value], functools.partial(self._strays, value))
            if not is_anchor(node) and (subgraphs(node) or any(b.fact(each).dtype == F64 for each in operands(node))):
                self._enter(b, node.outputs)

    def _enter(self, b: Builder, values: Iterable[ir.Value]) -> None:
        """Take these to have been rounded once. Unless inputs were, a short whole number is taken to be exact."""
        for value in (each for each in values if is_float64_data(self.program, each)):
            nudged = self._nudged(b, narrow := b.Cast(value, to=F32))
            self._values[value] = nudged if self.rounded else b.Where(_is_whole(b, narrow), narrow, nudged)
            self._tame.add(value)

    def _convert(self, b: Builder, node: ir.Node) -> None:
        x, (result,) = operands(node)[0], node.outputs
        if b.fact(x).dtype not in FLOATS and not is_within(self.intervals[x], (-_WHOLE, _WHOLE)):
            narrow = b.Cast(result, to=F32)
            self._values[result] = b.Where(b.Less(b.Abs(narrow), _WHOLE), narrow, self._nudged(b, narrow))
            self._tame.add(result)
            self._integers.add(result)

    def _follow(self, b: Builder, node: ir.Node, given: list[ir.Value]) -> None:
        op, result = node.op_type, node.outputs[0]
        is_exact = op == "Mod" or _shifts(node) or (op in _EXACT and attribute(node, "reduction") not in ("add", "mul"))
        if is_exact and not any(map(self._is_rounded, given)):
            return
        if op == "Mod":
            self._follow_remainder(b, node)
            return
        sums = not is_exact and op not in ELEMENTWISE
        # Each term of a sum is rounded as it is added. That stands for the weights' rounding too, and spares a copy.
        shadow_of = self._of_data if sums else self._shadow
        inputs = [shadow_of(b, each) if each in given else each for each in node.inputs]
        if sums:
            first = next((at for at, each in enumerate(node.inputs) if each in given and constant_of(each) is None), 0)
            nudged = self._nudged(b, terms := known(inputs[first]))
            inputs[first] = b.Where(_is_whole(b, terms), terms, nudged) if op in _KEEPS_WHOLE else nudged
        for value, shadow in zip(node.outputs, self._results(b, node, inputs)):
            if is_float64_data(self.program, value):
                self._values[value] = shadow if is_exact else self._with_rounding(b, node, value, shadow)
        b.full_precision(result)  # or fp16's rounding would be taken for float32's
        if self._stays_tame(node, given, is_exact):
            self._tame.update(node.outputs)
        if op in MOVES and self._integers.issuperset(given):
            self._integers.update(node.outputs)

    def _results(self, b: Builder, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """Magnified, an error could go round a period, or run into a flat stretch while the other side is steep."""
        op, x, narrow = node.op_type, operands(node)[0], b.Cast(node.outputs[0], to=F32)
        if op in ("Cos", "Sin"):
            return [b.Add(narrow, b.Mul(self._drift(b, x), 2))]
        first, *others = b.copy(node, inputs)
        if op in _NEVER_FLAT or (op not in PICKS and all(map(self._is_tame, operands(node)))):
            return [first, *others]
        mirrored = [
            b.Sub(b.Mul(b.Cast(value, to=F32), 2), shadow) if value in self._values else shadow
            for value, shadow in zip(node.inputs, inputs)
        ]
        second = b.copy(node, mirrored)[0]
        return [b.Where(b.Greater(b.Abs(b.Sub(second, narrow)), b.Abs(b.Sub(first, narrow))), second, first), *others]

    def _with_rounding(self, b: Builder, node: ir.Node, value: ir.Value, shadow: ir.Value) -> ir.Value:
        rounded, data = self._nudged(b, shadow), data_operands(node)
        if node.op_type in UNDERFLOWS and not _scales(node):
            signs = [b.Abs(b.Sign(b.cast(each, F32))) if each in data else each for each in node.inputs]
            if node.op_type in ("Div", "Pow"):
                is_nonzero = known(signs[0])
            else:
                is_nonzero = b.constant(1.0) if node.op_type == "Exp" else b.Min(b.copy(node, signs)[0], 1)
            rounded = b.Add(rounded, b.Mul(is_nonzero, _GAIN * _SMALLEST))
        if node.op_type not in _KEEPS_WHOLE:
            return rounded
        alike = data if node.op_type in ELEMENTWISE else []
        are_whole = (_is_whole(b, b.Cast(each, to=F32)) for each in (*alike, value))
        return b.Where(functools.reduce(b.And, are_whole), shadow, rounded)

    def _follow_angle(self, node: ir.Node, x: ir.Value, turns: Array) -> None:
        """No shadow may read the product, so its operand is checked."""
        self._angles.update(node.outputs)
        fastest = max(math.tau * float(np.abs(turns).max(initial=0)), _SMALLEST)
        most = min(_TOLERANCE * _WHOLE**2 / fastest, _WHOLE if x in self._integers else _LARGEST)

        def is_too_large(b: Builder) -> ir.Value:
            return b.Greater(b.Abs(b.Cast(x, to=F32)), most)

        if not self.rounded:
            self._found.append(Requirement(node, _TOO_FEW_DIGITS, HELP, is_too_large, x, (-most, most)))
        if x not in self._integers:
            self._require(node, [x], functools.partial(self._drifts, x, _TOLERANCE / fastest))

    def _read_angle(self, b: Builder, node: ir.Node, given: list[ir.Value]) -> None:
        if node.op_type not in MOVES:
            self._enter(b, node.outputs)
            return
        self._angles.update(node.outputs)
        for other in (each for each in given if each not in self._angles):
            self._require(node, [other], functools.partial(self._drifts, other, _TOLERANCE))

    def _drifts(self, value: ir.Value, most: float, b: Builder) -> ir.Value:
        return b.Greater(self._drift(b, value), _GAIN * most)

    def _follow_remainder(self, b: Builder, node: ir.Node) -> None:
        """Next to a whole quotient the shadow's own remainder would jump."""
        (x, y), result = operands(node), node.outputs[0]
        top, bottom = b.Cast(x, to=F32), b.Cast(y, to=F32)
        turns = b.Mul(b.Abs(roughly_divided(b, top, bottom)), self._drift(b, y))
        self._values[result] = b.Add(b.Cast(result, to=F32), b.Add(b.Sub(self._shadow(b, x), top), _or_zero(b, turns)))
        self._require(node, [x, y], functools.partial(self._wraps_otherwise, node))

    def _stays_tame(self, node: ir.Node, given: list[ir.Value], is_exact: bool) -> bool:
        if node.op_type in ELEMENTWISE - UNDERFLOWS - {"Mean", "Sum"} and not any(map(self._is_rounded, given)):
            return True
        return (is_exact or node.op_type == "Sqrt" or _scales(node)) and all(map(self._is_tame, given))

    def _is_rounded(self, value: ir.Value) -> bool:
        if (array := constant_of(value)) is None:
            return value in self._values
        return not np.array_equal(_in_float32(array), array, equal_nan=True)

    def _is_tame(self, value: ir.Value) -> bool:
        return value in self._tame or value not in self._values

    def _of_data(self, b: Builder, value: ir.Value) -> ir.Value:
        return self._values.get(value) or b.Cast(value, to=F32)

    def _shadow(self, b: Builder, value: ir.Value) -> ir.Value:
        if (array := constant_of(value)) is None or not self._is_rounded(value):
            return self._of_data(b, value)
        narrow, shares = _in_float32(array), (np.arange(array.size) + next(self._turns)) * _GOLDEN % 1
        nudged = narrow * (1 - _NUDGE * (0.25 + shares.reshape(array.shape)))
        return b.constant(np.where(narrow == array, narrow, nudged).astype(np.float32))

    def _nudged(self, b: Builder, x: ir.Value) -> ir.Value:
        """Towards 0, which keeps it within any function's domain, and by another share for each value and element."""
        share, fact = next(self._turns) * _GOLDEN % 1, b.fact(x)
        if fact.shape is None or fact.shape_origin == Origin.DATA or fact.size == 1:
            return b.Mul(x, 1 - _NUDGE * (0.25 + share))
        if (key := (b.graph, fact.shape)) not in self._waves:
            steps = b.Mul(b.Cast(b.Range(0, b.Size(x), 1), to=F32), _GOLDEN)
            self._waves[key] = b.Reshape(b.Sub(steps, b.Floor(steps)), b.Shape(x))
        return b.Mul(x, b.Sub(1 - _NUDGE * (0.25 + share), b.Mul(self._waves[key], _NUDGE)))

    def _drift(self, b: Builder, value: ir.Value) -> ir.Value:
        """How far the shadow is from the value. Two equal infinities, or two NaNs, are not apart."""
        narrow, shadow = b.Cast(value, to=F32), self._shadow(b, value)
        gap = _or_zero(b, b.Abs(b.Sub(shadow, narrow)))
        return b.Where(b.Xor(b.IsNaN(shadow), b.IsNaN(narrow)), _LARGEST, gap)

    def _require(self, node: ir.Node, read: list[ir.Value], violations: Callable[[Builder], ir.Value]) -> None:
        if any(each in self._values for each in read) or (not self.rounded and any(map(self._is_rounded, read))):
            sources = upstream(read) if node.graph is self.program.graph else self.rounded
            inputs = tuple(value.name or "" for value in self.rounded if value in sources)
            if inputs or not self.rounded:  # else the other shadow has it
                self._found.append(Requirement(node, _TOO_FEW_DIGITS, HELP, violations, unless_exact=inputs))

    def _strays(self, value: ir.Value, b: Builder) -> ir.Value:
        return _exceeds(b, self._drift(b, value), b.Cast(value, to=F32), _TOLERANCE)

    def _flips(self, given: list[ir.Value], b: Builder) -> ir.Value:
        """One operand is compared with 0."""
        narrow = [b.Cast(each, to=F32) for each in given]
        gap = functools.reduce(b.Sub, narrow)
        drift = functools.reduce(b.Add, (self._drift(b, each) for each in given))
        return b.And(_may_cross(b, drift, b.Abs(gap)), _exceeds(b, drift, gap, _TIE))

    def _rounds_otherwise(self, value: ir.Value, offset: float, b: Builder) -> ir.Value:
        return self._crosses_whole(b, b.Sub(b.Cast(value, to=F32), offset), self._drift(b, value))

    def _wraps_otherwise(self, node: ir.Node, b: Builder) -> ir.Value:
        """A quotient near 0 is left out, as the remainder does not jump there."""
        x, y = operands(node)
        quotient = b.Abs(roughly_divided(b, b.Cast(x, to=F32), step := b.Abs(b.Cast(y, to=F32))))
        drift = roughly_divided(b, self._drift(b, node.outputs[0]), step)
        return self._crosses_whole(b, b.Max(quotient, 0.5), drift)

    def _crosses_whole(self, b: Builder, x: ir.Value, drift: ir.Value) -> ir.Value:
        """Near ties pass, unless the inputs were rounded and every element is one."""
        gap = b.Abs(b.Sub(x, b.Round(x)))
        is_large = _exceeds(b, drift, gap, _TIE) if self.rounded else b.Greater(drift, _GAIN * _TIE)
        return b.And(_may_cross(b, drift, gap), is_large)

    def _reorders(self, node: ir.Node, b: Builder) -> ir.Value:
        x, axes = operands(node)[0], [attribute(node, "axis")]
        narrow, drift = b.Cast(x, to=F32), self._drift(b, x)
        gaps = b.Sub(b.ReduceMax(narrow, axes), narrow)
        has_rival = b.Greater(b.ReduceSum(b.Cast(is_finite(b, narrow), to=F32), axes), 1)
        return b.And(has_rival, _exceeds(b, drift, gaps, _TIE))


def _can_be_copied(node: ir.Node) -> bool:
    """Whether a copy on other numbers gives a result of the same shape, and does nothing else."""
    return not (is_anchor(node) or subgraphs(node) or is_random(node) or node.op_type in ("Range", "Unique"))


def _counts(node: ir.Node) -> bool:
    """Whether it is a Range of positions, which float32 holds exactly."""
    arrays = [constant_of(node.inputs[index]) for index in (0, 2)] if node.op_type == "Range" else [None]
    return all(each is not None and each.item() in (0, 1) for each in arrays)


def _factor(node: ir.Node) -> Array | None:
    """The sizes of a constant that it multiplies or divides by, if they are far from float32's limits."""
    factors = node.inputs if node.op_type == "Mul" else node.inputs[1:] if node.op_type == "Div" else ()
    sizes = (np.abs(array[array != 0]) for each in factors if (array := constant_of(each)) is not None)
    return next((each for each in sizes if np.array_equal(each, each.clip(*_USUAL_FACTORS))), None)


def _scales(node: ir.Node) -> bool:
    return _factor(node) is not None


def _shifts(node: ir.Node) -> bool:
    """Whether it scales by powers of two, which rounds nothing."""
    return (factor := _factor(node)) is not None and bool((np.frexp(factor)[0] == 0.5).all())


def _is_whole(b: Builder, x: ir.Value) -> ir.Value:
    return b.Equal(b.Round(b.Clip(x, 1 - _WHOLE, _WHOLE - 1)), x)


def _in_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _or_zero(b: Builder, size: ir.Value) -> ir.Value:
    """In the place of NaN."""
    return b.Where(b.Greater(size, 0), size, 0)


def _may_cross(b: Builder, drift: ir.Value, gap: ir.Value) -> ir.Value:
    """The least of the nudges is a quarter of the usual one. A gap of NaN does not rule it out."""
    return b.Not(b.LessOrEqual(drift, b.Mul(gap, _GAIN / 4)))


def _exceeds(b: Builder, drift: ir.Value, values: ir.Value, share: float) -> ir.Value:
    """Where the error that the drift stands for is more than a share of the values' finite peak."""
    peak = b.ReduceMax(b.Where(is_finite(b, values), b.Abs(values), 0), keepdims=0)
    return b.Greater(drift, b.Mul(b.Max(peak, 0), _GAIN * share))
