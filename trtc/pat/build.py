"""Evaluating expressions: numbers and conditions at compile time, operators as new nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Expr
from trtc.errors import one_line
from trtc.ir.nodes import constant_of
from trtc.ir.schema import schema_of
from trtc.pat import syntax as s
from trtc.pat.check import is_operator
from trtc.pat.helpers import MAX_LIST, Helper
from trtc.pat.types import BUILTINS, UNKNOWN
from trtc.rewrite.builder import Builder, Decline

_MAX_BITS = 4096  # of a number that a rule computes

Bindings = dict[str, Any]

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "negate": operator.neg,
    "not": operator.not_,
    "[]": operator.getitem,
    "[:]": lambda items, start, end: items[start:end],
}


@attrs.frozen
class Evaluator:
    b: Builder
    helpers: Mapping[str, Helper]
    names: Bindings

    def value(self, expression: s.Expression) -> Any:
        """UNKNOWN if the facts do not settle it."""
        match expression:  # the commonest first, and by class alone, as guards run at every node
            case s.Name():
                # A variable that only another alternative binds is absent.
                name = expression.name
                return self.names[name] if name in self.names else BUILTINS.get(name, (None, None))[1]
            case s.Call():
                if expression.definition:
                    return self._call_definition(expression, expression.definition)
                is_helper = not is_operator(expression.callee.name)
                return self._call_helper(expression) if is_helper else self.results(expression, 1)[0]
            case s.Operation():
                return self._operation(expression)
            case s.Constant():
                return expression.value
            case s.List():
                _check_length(_weight(found := self.items(expression.items)))
                return found
            case s.Comprehension():
                return self._comprehension(expression)
            case s.Subgraph():
                return self._subgraph(expression)

    def step(self, step: s.When | s.Let) -> None:
        """Declines unless a guard is true."""
        if isinstance(step, s.Let):
            self.names.update(zip((name.name for name in step.names), self.results(step.value, len(step.names))))
        elif (answer := self.value(step.condition)) is UNKNOWN or not answer:
            outcome = "could not be proved" if answer is UNKNOWN else "is false"
            raise Decline(step.reason or f"{step.condition.span.text} {outcome}")

    def each(self, each: s.Each, items: Sequence[Any]) -> Iterator[Evaluator]:
        """With the names bound to each item in turn."""
        for item in items:
            parts = item if len(each.names) > 1 else [item]
            if not isinstance(parts, list) or len(parts) != len(each.names):
                raise Decline(f"an item of {each.items.span.text} is not a list of {len(each.names)}")
            yield attrs.evolve(self, names=self.names | {name.name: part for name, part in zip(each.names, parts)})

    def results(self, expression: s.Expression, count: int) -> Sequence[Any]:
        """The first `count` results of an operator, or the items of a list."""
        if not (isinstance(expression, s.Call) and is_operator(expression.callee.name)):
            found = self.value(expression)
            if count > 1 and found is not UNKNOWN and len(found) != count:
                raise Decline(f"{expression.span.text} has {len(found)} items, not {count}")
            return [found] * count if count == 1 or found is UNKNOWN else list(found)
        op = self.names.get(expression.callee.name, expression.callee.name)
        operands = self.items(expression.arguments)
        given = dict(self.value(expression.other_attributes) or {}) if expression.other_attributes else {}
        given |= {name.name: self.value(value) for name, value in expression.keywords}
        if operands is UNKNOWN or any(value is UNKNOWN for value in given.values()):
            return [UNKNOWN] * count
        for name, value in given.items():
            if any(isinstance(each, Expr) for each in (value if isinstance(value, list) else [value])):
                raise Decline(f"the attribute {name} would be {value}, which is not a constant")
            if isinstance(value, ir.Value):
                given[name] = constant_of(value)
        schema = schema_of(op)
        least = given.get("num_outputs") or (schema.output_count.start if schema else 1)
        if op == "Split" and len(operands) > 1 and operands[1] is not None:
            sizes = self.b.fact(operands[1]).size if isinstance(operands[1], ir.Value) else len(operands[1])
            least = sizes if isinstance(sizes, int) else least
        return self.b.ops(op, max(count, least), operands, given)[:count]

    def _comprehension(self, form: s.Comprehension) -> Any:
        if (items := self.value(form.each.items)) is UNKNOWN:
            return UNKNOWN
        found: list[Any] = []
        for inner in self.each(form.each, _guarded(form, list, items)):
            is_kept = inner.value(form.condition) if form.condition else True
            if is_kept is UNKNOWN or (own := inner.items([form.item]) if is_kept else []) is UNKNOWN:
                return UNKNOWN
            found += own
            _check_length(len(found))
        _check_length(_weight(found))
        return found

    def _subgraph(self, form: s.Subgraph) -> ir.Graph:
        def body(b: Builder, *inputs: ir.Value) -> list[ir.Value]:
            names = self.names | {name.name: value for (name, _), value in zip(form.inputs, inputs)}
            if (outputs := Evaluator(b, self.helpers, names).items(form.outputs)) is UNKNOWN:
                raise Decline(f"{form.span.text} needs a fact that is unknown")
            return [each if isinstance(each, ir.Value) else b.constant(each) for each in outputs]

        return self.b.subgraph([ir.TensorType(self.value(dtype)) if dtype else None for _, dtype in form.inputs], body)

    def items(self, items: Sequence[s.Expression | s.Spread]) -> Any:
        found: list[Any] = []
        for item in items:
            value = self.value(item.items if isinstance(item, s.Spread) else item)
            if value is UNKNOWN:
                return UNKNOWN
            found += _guarded(item.items, list, value) if isinstance(item, s.Spread) else [value]
        _check_length(len(found))
        return found

    def _call_definition(self, call: s.Call, definition: s.Definition) -> Any:
        given = [self.value(each) for each in call.arguments if not isinstance(each, s.Spread)]
        inner = Evaluator(self.b, self.helpers, {each.name: x for each, x in zip(definition.parameters, given)})
        for step in definition.steps:
            inner.step(step)
        return inner.value(definition.result)

    def _call_helper(self, call: s.Call) -> Any:
        arguments = self.items(call.arguments)
        if arguments is UNKNOWN:
            return False if call.callee.name == "proved" else UNKNOWN
        result = _guarded(call, self.helpers[call.callee.name].function, self.b, *arguments)
        return UNKNOWN if result is None else list(result) if isinstance(result, (tuple, range)) else result

    def _operation(self, operation: s.Operation) -> Any:
        symbol, (first, *others) = operation.symbol, operation.operands
        if symbol == "[]" and isinstance(first, s.Call) and is_operator(first.callee.name):
            position = self.value(others[0])
            _check_length(position)
            return self.results(first, position + 1)[position]
        left = self.value(first)
        if symbol == "if":
            return UNKNOWN if left is UNKNOWN else self.value(others[0] if left else others[1])
        if symbol in ("and", "or"):
            settles = symbol == "or"
            if left is not UNKNOWN and bool(left) == settles:
                return settles
            right = self.value(others[0])
            return right if left is not UNKNOWN or (right is not UNKNOWN and bool(right) == settles) else UNKNOWN
        values = [left, *map(self.value, others)]
        if any(value is UNKNOWN for value in values):
            return UNKNOWN
        if symbol in _ARITHMETIC:
            return _guarded(operation, _arithmetic, symbol, *values)
        answer = _guarded(operation, _compare, symbol, *values)
        return UNKNOWN if answer is None else answer


def same(left: Any, right: Any) -> bool | None:
    """Whether two values are provably equal, provably not, or neither."""
    if isinstance(left, (int, str)) and isinstance(right, (int, str)):  # most are, and testing for a Value is slow
        return left == right
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        answers = {len(left) == len(right), *map(same, left, right)}
        return False if False in answers else None if None in answers else True
    if isinstance(left, Expr) or isinstance(right, Expr):
        return dims.equal(left, right) if isinstance(left, (int, Expr)) and isinstance(right, (int, Expr)) else None
    if isinstance(left, ir.Value) and isinstance(right, ir.Value):
        return left is right or None
    return bool(left == right)


def _compare(symbol: str, left: Any, right: Any) -> bool | None:
    if symbol == "in":
        answers = {same(left, item) for item in right}
        return True if True in answers else None if None in answers else False
    if symbol in ("==", "!="):
        answer = same(left, right)
        return answer if answer is None or symbol == "==" else not answer
    if symbol[0] == ">":
        left, right = right, left
    strict = len(symbol) == 1
    if not (isinstance(left, Expr) or isinstance(right, Expr)):
        return bool(left < right if strict else left <= right)
    if isinstance(left, float) or isinstance(right, float):
        return None
    return dims.at_most(left + int(strict), right)


def _arithmetic(symbol: str, *values: Any) -> Any:
    first, last = values[0], values[-1]
    is_symbolic = any(isinstance(value, Expr) for value in values)
    if is_symbolic and (symbol in ("/", "**", "[]", "[:]") or any(isinstance(v, (float, list)) for v in values)):
        return UNKNOWN
    if symbol == "*" and (isinstance(first, list) or isinstance(last, list)):
        _check_length(_weight(first) * last if isinstance(first, list) else first * _weight(last))
    elif symbol == "**" and isinstance(first, int) and first.bit_length() * last > _MAX_BITS:
        raise Decline("a number would be too large")
    result = _ARITHMETIC[symbol](*values)
    _check_length(_weight(result))
    if (isinstance(result, int) and result.bit_length() > _MAX_BITS) or (
        isinstance(result, Expr) and dims.complexity(result) > _MAX_BITS
    ):
        raise Decline("a number would be too large")
    return result


def _weight(value: Any) -> int:
    return max(sum(map(_weight, value)), 1) if isinstance(value, list) else len(value) if isinstance(value, str) else 1


def _check_length(length: int) -> None:
    if length > MAX_LIST:
        raise Decline(f"a list would have more than {MAX_LIST} items")


def _guarded(expression: s.Expression, function: Callable[..., Any], *arguments: Any) -> Any:
    """A rule whose arithmetic fails on this node, say by indexing past its rank, does not apply to it."""
    try:
        return function(*arguments)
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise Decline(f"{expression.span.text} cannot be computed: {one_line(error)}") from None
