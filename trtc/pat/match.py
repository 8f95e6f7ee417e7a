"""Matching a pattern against the graph. Each way in which it matches is one set of bindings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.ir.dtypes import BF16, BY_SHORT_NAME, F16, FLOATS, UNDEFINED
from trtc.ir.nodes import attribute, constant_of, op_of, operands, use_count
from trtc.ir.schema import is_default
from trtc.pat import syntax as s
from trtc.pat.build import Bindings, same
from trtc.pat.declared import find_schema
from trtc.pat.types import BUILTINS, DTYPE_ATTRIBUTES, FAMILIES
from trtc.rewrite.program import Program

Matches = Iterator[Bindings]

MATCHED = "matched nodes"  # among the bindings, under a name that no variable can have

# Exporters write constants such as sqrt(2/pi) to seven digits or so, and narrow types round them further.
_ROUNDING = {F16: 2**-10, BF16: 2**-7}
_USUAL_ROUNDING = 1e-6


class Matcher:
    """Remembers the failure that came latest in the pattern, which is the one worth reporting."""

    def __init__(
        self, program: Program, declared: Mapping[str, s.Node], evaluate: Callable[[s.Expression, Bindings], Any]
    ) -> None:
        self._program = program
        self._declared = declared
        self._evaluate = evaluate
        self.failure: tuple[s.Syntax, Callable[[], str]] | None = None

    def operand(
        self, pattern: s.Operand | s.Optional, value: ir.Value | None, names: Bindings, reader: ir.Node | None = None
    ) -> Matches:
        if isinstance(pattern, s.Optional):
            if value is None:
                default = pattern.default and self._evaluate(pattern.default, names)
                return self._bind(pattern, pattern.variable.name, default, names)
            pattern = pattern.variable
        if isinstance(pattern, s.Either):
            return (y for each in pattern.choices for y in self.operand(each, value, names, reader))
        if value is None:
            if isinstance(pattern, s.Variable) and pattern.name == "_":
                return iter((names,))
            return self._fail(pattern, lambda: "the operand is absent")
        match pattern:
            case s.Node():
                return self._result(pattern, value, names)
            case s.Variable(_, name, type_):
                bound = self._bind(pattern, name, value, names)
                return bound if type_ is None else (y for x in bound for y in self._typed(type_, value, x))
            case s.Alias(_, name, inner):
                return (
                    y for x in self._bind(pattern, name, value, names) for y in self.operand(inner, value, x, reader)
                )
            case s.Once(_, inner):
                if use_count(value) > 1:
                    return self._fail(pattern, lambda: "the value has other uses")
                return self.operand(inner, value, names, reader)
            case s.Use():
                return self._use(pattern, value, names, reader)
            case s.Number():
                if self._is_number(pattern, value, names, reader):
                    return iter((names,))
                return self._fail(pattern, lambda: "the operand is not that constant")

    def _use(self, use: s.Use, value: ir.Value, names: Bindings, reader: ir.Node | None) -> Matches:
        def match_one(argument: s.Operand, found: Any, names: Bindings) -> Matches:
            if isinstance(argument, s.Variable) and argument.type is None:
                return self._bind(argument, argument.name, found, names)
            return self.operand(argument, found, names)

        for inner in self.operand(use.named.pattern, value, {MATCHED: names.get(MATCHED, ())}, reader):
            found = [inner.get(each.name) for each in use.named.parameters]
            yield from self._sequence(use, use.arguments, found, {**names, MATCHED: inner[MATCHED]}, match_one)

    def _result(self, pattern: s.Node, value: ir.Value, names: Bindings) -> Matches:
        node = value.producer()
        if (
            node is None
            or op_of(node) != names.get(pattern.op.name, pattern.op.name)
            or value.index() != pattern.result
        ):
            return self._fail(
                pattern, lambda: f"the operand comes from {op_of(node) if node else 'an input or a constant'}"
            )
        return self._node(pattern, node, {**names, MATCHED: (*names.get(MATCHED, ()), node)})

    def _node(self, pattern: s.Node, node: ir.Node, names: Bindings) -> Matches:
        for index, result in enumerate(pattern.result_names):
            names = {**names, result.name: node.outputs[index] if index < len(node.outputs) else None}
        inputs = node.inputs
        match_one = functools.partial(self.operand, reader=node)
        for order in (inputs, inputs[::-1]) if pattern.commutes else (inputs,):
            for matched in self._sequence(pattern, pattern.operands, order, names, match_one, pads=True):
                yield from self._attributes(pattern, node, matched)

    def _sequence(
        self,
        whole: s.Syntax,
        patterns: Sequence[Any],
        items: Sequence[Any],
        names: Bindings,
        match_one: Callable[[Any, Any, Bindings], Matches],
        pads: bool = False,
    ) -> Matches:
        """Operands or dimensions, some of the patterns being runs. With `pads`, items past the end are absent."""
        if not patterns:
            yield from self._fail(whole, lambda: f"it has {len(items)} more than that") if items else (names,)
            return
        first, rest = patterns[0], patterns[1:]
        if isinstance(first, s.Run):
            lengths = range(len(items) + 1) if rest else (len(items),)
            for length in lengths:
                for bound in self._bind(first, first.name, list(items[:length]), names):
                    yield from self._sequence(whole, rest, items[length:], bound, match_one, pads)
        elif items or pads:
            for matched in match_one(first, items[0] if items else None, names):
                yield from self._sequence(whole, rest, items[1:], matched, match_one, pads)
        else:
            self._fail(whole, lambda: "it has fewer than that")

    def _attributes(self, pattern: s.Node, node: ir.Node, names: Bindings) -> Matches:
        others, defaults = dict(node.attributes), dict[str, Any]()
        if op_of(node) in self._declared and (schema := find_schema(op_of(node), self._declared)):
            others = {name: each for name, each in others.items() if not is_default(schema, name, each.value)}
            defaults.update(schema.defaults)
            if unknown := others.keys() - schema.attribute_types.keys():
                return self._fail(pattern, lambda: f"its attribute {min(unknown)} is not supported")
        for key, wanted in pattern.attributes:
            others.pop(key.name, None)
            found = _attribute_value(node, key.name, defaults.get(key.name))
            if isinstance(wanted, s.Name) and wanted.name not in BUILTINS:
                bound = next(self._bind(wanted, wanted.name, found, names), None)
            else:
                expected = self._evaluate(wanted, names)
                equal = np.float32(expected) == np.float32(found) if isinstance(found, float) else same(found, expected)
                bound = names if equal else None
            if bound is None:
                return self._fail(wanted, functools.partial("{} is {}".format, key.name, found))
            names = bound
        if pattern.other_attributes:
            return self._bind(pattern, pattern.other_attributes.name, others, names)
        if others:
            return self._fail(pattern, lambda: f"its attribute {min(others)} is not the default")
        return iter((names,))

    def _typed(self, pattern: s.TensorType, value: ir.Value, names: Bindings) -> Matches:
        fact = self._program.fact(value)
        if pattern.is_constant and value.const_value is None:
            return self._fail(pattern, lambda: "the operand is not a constant")
        bound = self._dtype(pattern, fact, names)
        if bound is None or not fact.is_tensor or (pattern.dims is not None and fact.shape is None):
            return self._fail(pattern, lambda: f"the operand is {fact}")
        if pattern.dims is None or fact.shape is None:
            return iter((bound,))
        return self._sequence(pattern, pattern.dims, fact.shape, bound, self._dim)

    def _dtype(self, pattern: s.TensorType, fact: Fact, names: Bindings) -> Bindings | None:
        for each in pattern.dtypes:
            if each.name not in BUILTINS:
                is_known = fact.dtype != UNDEFINED or each.name == "_"
                return next(self._bind(each, each.name, fact.dtype, names), None) if is_known else None
            if fact.dtype in FAMILIES.get(each.name, (BY_SHORT_NAME.get(each.name),)):
                return names
        return None if pattern.dtypes else names

    def _dim(self, pattern: s.Constant | s.Name, size: Any, names: Bindings) -> Matches:
        if isinstance(pattern, s.Name):
            return self._bind(pattern, pattern.name, size, names)
        return iter((names,)) if same(size, pattern.value) else self._fail(pattern, lambda: f"the size is {size}")

    def _is_number(self, pattern: s.Number, value: ir.Value, names: Bindings, reader: ir.Node | None) -> bool:
        fact = self._program.fact(value)
        wanted = self._evaluate(pattern.value, names)
        # One element counts as a scalar unless its axes would raise the rank of the result.
        others = [
            self._program.fact(each).rank or 0 for each in (operands(reader) if reader else ()) if each is not value
        ]
        is_scalar = fact.size == 1 and (fact.rank or 0) <= max(others, default=0)
        fits = fact.shape == (len(wanted),) if isinstance(wanted, list) else is_scalar
        if not fits or (array := constant_of(value)) is None or not isinstance(wanted, (int, float, list)):
            return False
        if fact.dtype not in FLOATS:
            return bool(array.ravel().tolist() == np.ravel(np.array(wanted, object)).tolist())
        tolerance = 0 if pattern.is_exact else _ROUNDING.get(fact.dtype, _USUAL_ROUNDING)
        return bool(np.allclose(array.astype(float), wanted, rtol=tolerance, atol=0))

    def _bind(self, pattern: s.Syntax, name: str, value: Any, names: Bindings) -> Matches:
        if name == "_":
            return iter((names,))
        if name not in names:
            return iter(({**names, name: value},))
        if same(names[name], value):
            return iter((names,))
        return self._fail(pattern, lambda: f"{name} cannot be shown to be the same in both places")

    def _fail(self, pattern: s.Syntax, why: Callable[[], str]) -> Matches:
        if self.failure is None or pattern.span.start >= self.failure[0].span.start:
            self.failure = pattern, why
        return iter(())


def _attribute_value(node: ir.Node, name: str, default: Any) -> Any:
    found = attribute(node, name, default)
    if name in DTYPE_ATTRIBUTES and isinstance(found, int):
        return ir.DataType(found)
    if name in node.attributes and node.attributes[name].type == ir.AttributeType.TENSOR:
        return found.numpy()
    return list(found) if isinstance(found, tuple) else found
