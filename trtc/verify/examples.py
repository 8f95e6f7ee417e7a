"""Running the examples that a rule carries: it fires and the outputs stay, or it does not fire."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import Expr
from trtc.errors import RunError, TrtcError
from trtc.ir.dtypes import LIMITS
from trtc.ir.nodes import op_of
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.pat import syntax as s
from trtc.pat.build import Bindings, Evaluator
from trtc.pat.helpers import HELPERS
from trtc.pat.load import parse_examples
from trtc.pat.rule import Rule
from trtc.pat.types import BUILTINS, UNKNOWN
from trtc.reference.running import load_reference
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.driver import Driver
from trtc.rewrite.patterns import ANY_OP, Pattern, PythonPattern
from trtc.rewrite.program import Program
from trtc.stages.cuts import Cuts
from trtc.support.arrays import Array
from trtc.support.compare import compare
from trtc.targets import find_target

_SIZES = ((3, 5, 2, 4), (1, 1, 1, 1), (6, 2, 7, 3))  # of the dynamic dimensions, in each run
_USUAL_INTEGERS = (-100, 100)
_MAX_ELEMENTS = 1 << 24


@attrs.frozen
class Outcome:
    example: s.Example
    variant: str  # what the `for` clauses bind
    failure: str | None


def examples_of(pattern: Pattern) -> Sequence[s.Example]:
    if isinstance(pattern, Rule):
        return pattern.syntax.examples
    return parse_examples(pattern) if isinstance(pattern, PythonPattern) else ()


def run_examples(pattern: Pattern) -> Iterator[Outcome]:
    copies = [each for own in pattern.copies.values() for each in own] if isinstance(pattern, Rule) else [{}]
    for example, given in itertools.product(examples_of(pattern), {repr(each): each for each in copies}.values()):
        static = _evaluator(pattern, given)
        for each in static.each(example.each, static.value(example.each.items)) if example.each else [static]:
            variant = ", ".join(f"{name} = {getattr(value, 'name', value)}" for name, value in each.names.items())
            try:
                failure = _Case(pattern, example, each).run()
            except (TrtcError, Decline) as error:
                failure = str(error)
            yield Outcome(example, variant, failure)


def _evaluator(pattern: Pattern, names: Bindings) -> Evaluator:
    program = lift(_model([]))
    return Evaluator(Builder(program, program.graph), pattern.helpers if isinstance(pattern, Rule) else HELPERS, names)


def _model(inputs: Sequence[ir.Value]) -> ir.Model:
    return ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={}), ir_version=10)


class _Case:
    def __init__(self, rule: Pattern, example: s.Example, static: Evaluator) -> None:
        self._rule, self._example, self._static, self._names = rule, example, static, static.names
        self._fed = [each for each in example.inputs if not each.is_constant]
        labels = (dim.name for each in self._fed for dim in each.dims if isinstance(dim, s.Name))
        self._dynamic = [
            label for label in dict.fromkeys(labels) if label not in static.names and label not in BUILTINS
        ]

    def run(self) -> str | None:
        program = self._program(self._example.outputs, self._example.target)
        meaning = self._program(self._example.expected or self._example.outputs)
        candidates = [node for node in program.nodes() if not {op_of(node), ANY_OP}.isdisjoint(self._rule.roots)]
        misses = [
            self._rule.apply(program, node, dry_run=True) or self._rule.apply(program, node)
            for node in candidates
            if node.graph is not None
        ]
        fired = None in misses
        if not self._example.fires:
            return "the rule fired" if fired else None
        if not fired:
            nearest = max(filter(None, misses), key=lambda miss: miss.progress, default=None)
            return f"the rule did not fire: {nearest.reason if nearest else 'no node is of its root operator'}"
        return self._compare(meaning, program)

    def _compare(self, meaning: Program, program: Program) -> str | None:
        try:
            before = load_reference(emit(meaning))
        except RunError as error:
            return f"{error}; say what a custom operator means by ending the example with `gives EXPRESSION`"
        program.target = None  # after one rule, other nodes may still need a newer opset than the target's
        after = load_reference(emit(program))
        smallest = {symbol.name: symbol.lo for symbol in meaning.inputs.symbols}
        for seed, sizes in enumerate(_SIZES):
            chosen = {
                label: smallest.get(label, 1) - 1 + size for label, size in zip(self._dynamic, itertools.cycle(sizes))
            }
            random = np.random.default_rng(seed)
            feed = {each.name: self._sample(each, chosen, random) for each in self._fed}
            difference = compare(before.run(feed), after.run(feed))
            if not difference.agrees:
                at = ", ".join(f"{label} = {size}" for label, size in chosen.items())
                return f"the outputs differ{' at ' + at if at else ''}: {difference.detail}"
        return None

    def _program(self, outputs: Sequence[s.Expression], target: str | None = None) -> Program:
        dynamic = {label: label for label in self._dynamic}
        declared = [
            ir.Value(
                name=each.name,
                type=ir.TensorType(self._static.value(each.dtype)),
                shape=ir.Shape(self._shape(each, dynamic)),
            )
            for each in self._fed
        ]
        program = lift(_model(declared), find_target(target) if target else None)
        program.attach(Cuts())  # as in a compilation, a rule may count on a later stage
        b = Builder(program, program.graph, folds=False)
        names = self._names | {value.name or "": value for value in program.graph.inputs}
        names |= {symbol.name: symbol.dim for symbol in program.inputs.symbols}
        random = np.random.default_rng(len(self._example.inputs))
        names |= {
            each.name: b.constant(self._sample(each, {}, random)) for each in self._example.inputs if each.is_constant
        }
        evaluator = Evaluator(b, self._static.helpers, names)
        for index, expression in enumerate(outputs):
            if (value := evaluator.value(expression)) is UNKNOWN:
                raise Decline(f"{expression.span.text} needs a fact that is unknown")
            b.output(value, f"result{index}")
        # Two outputs may name the same node, to take two of its results.
        Driver(program, [], folds=False).run()
        return program

    def _shape(self, declared: s.Input, sizes: Bindings) -> list[int | str]:
        evaluator = attrs.evolve(self._static, names=self._names | sizes)
        shape = [evaluator.value(dim) for dim in declared.dims]
        if any(isinstance(size, (float, Expr)) or size is UNKNOWN for size in shape):
            raise Decline(f"the sizes of {declared.name} must be whole numbers or names")
        return shape

    def _sample(self, declared: s.Input, sizes: Bindings, random: np.random.Generator) -> Array:
        dtype, shape = self._static.value(declared.dtype), list(map(int, self._shape(declared, sizes)))
        if np.prod(shape, dtype=float) > _MAX_ELEMENTS or min(shape, default=0) < 0:
            raise Decline(f"{declared.name} must have between 0 and {_MAX_ELEMENTS} elements")
        limits = declared.limits and tuple(map(self._static.value, declared.limits))
        if dtype not in LIMITS:
            return np.asarray(
                random.uniform(limits[0], limits[1], shape) if limits else random.standard_normal(shape), dtype.numpy()
            )
        lo, hi = limits or _USUAL_INTEGERS
        lo, hi = max(int(lo), LIMITS[dtype][0]), min(int(hi), LIMITS[dtype][1])
        if lo > hi:
            raise Decline(f"the range of {declared.name} is empty")
        return np.asarray(random.integers(lo, hi, shape, dtype.numpy(), endpoint=True))
