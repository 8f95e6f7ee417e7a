"""A checked rule, as a pattern for the driver."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import op_of, use_count
from trtc.ir.schema import schema_of
from trtc.pat import syntax as s
from trtc.pat.build import Bindings, Evaluator
from trtc.pat.check import is_operator
from trtc.pat.helpers import Helper
from trtc.pat.match import Matcher
from trtc.pat.types import UNKNOWN
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Kind, Miss, attempt
from trtc.rewrite.program import Edit, Program

_OTHER_FORM = Miss("an operand comes from another operator")


@attrs.frozen(slots=False)
class Rule:
    """Its syntax tree stays packed until a node of its root operator turns up, as most rules never meet one."""

    name: str
    kind: Kind
    description: str
    file: str
    copies: Mapping[str, Sequence[Bindings]]  # what the `for` clause binds, by the root operator that results
    feeders: frozenset[str]  # operators that must each compute an operand of the root
    helpers: Mapping[str, Helper] = attrs.field(repr=False)
    _packed: bytes = attrs.field(repr=False)

    @classmethod
    def of(cls, rule: s.Rule, helpers: Mapping[str, Helper], copies: Mapping[str, Sequence[Bindings]]) -> Rule:
        root = s.root_of(rule.pattern)
        nested = [s.root_of(each) for each in root.operands if isinstance(each, s.Operand)] if root else []
        variables = {name.name for name in rule.each.names} if rule.each else set()
        feeders = frozenset(each.op.name for each in nested if each) - variables
        name, file = rule.name.name, rule.span.file.name
        return cls(name, rule.kind, rule.description, file, copies, feeders, helpers, pickle.dumps(rule))

    @functools.cached_property
    def syntax(self) -> s.Rule:
        return cast(s.Rule, pickle.loads(self._packed))

    @property
    def roots(self) -> Sequence[str]:
        return tuple(self.copies)

    def apply(self, program: Program, node: ir.Node, dry_run: bool = False) -> Miss | None:
        if self.feeders and not dry_run and not self.feeders.issubset(_feeders(node)):
            return _OTHER_FORM

        def evaluate(expression: s.Expression, names: Bindings) -> Any:
            return Evaluator(Builder(program, program.graph), self.helpers, names).value(expression)

        matcher, nearest = Matcher(program, evaluate), None
        for given in self.copies.get(op_of(node), ()):
            for names in matcher.operand(self.syntax.pattern, node.outputs[0], given):
                rewrite = _Rewrite(self, dict(names))
                reason = attempt(self, program, node, rewrite, dry_run)
                if reason is None:
                    return None
                if nearest is None or rewrite.progress > nearest.progress:
                    nearest = Miss(reason, rewrite.progress)
        return nearest or Miss(_Mismatch(matcher))


def _feeders(node: ir.Node) -> list[str]:
    return [op_of(source) for value in node.inputs if value is not None and (source := value.producer()) is not None]


@attrs.frozen
class _Mismatch:
    """Most misses are never shown, so the words are put together only when asked for."""

    matcher: Matcher

    def __str__(self) -> str:
        if self.matcher.failure is None:
            return "the node is of another operator"
        pattern, why = self.matcher.failure
        return f"`{pattern.span.text}` does not match: {why()}"


@attrs.define
class _Rewrite:
    """The clauses after `match`, for one set of bindings."""

    rule: Rule
    names: Bindings
    progress: int = 0

    def __call__(self, edit: Edit, node: ir.Node) -> Sequence[ir.Value | None]:
        evaluator = Evaluator(edit, self.rule.helpers, self.names)
        for step in self.rule.syntax.steps:
            self.progress += 1
            if isinstance(step, s.Let):
                self.names.update(
                    zip((name.name for name in step.names), evaluator.results(step.value, len(step.names)))
                )
            elif (answer := evaluator.value(step.condition)) is UNKNOWN or not answer:
                raise Decline(
                    f"{step.condition.span.text} {'could not be proved' if answer is UNKNOWN else 'is false'}"
                )
        self.progress += 1
        expressions = self.rule.syntax.results
        if len(expressions) == 1:
            results = evaluator.results(expressions[0], self._result_count(expressions[0], node))
        else:
            results = [evaluator.value(expression) for expression in expressions]
        if any(result is UNKNOWN for result in results):
            raise Decline("the rewrite needs a fact that is unknown")
        return [_as_tensor(edit, result, old) for result, old in zip(results, node.outputs)]

    def _result_count(self, expression: s.Expression, node: ir.Node) -> int:
        """One operator in place of another of the same type gives all of its results."""
        is_op = isinstance(expression, s.Call) and is_operator(expression.callee.name)
        op = self.names.get(expression.callee.name, expression.callee.name) if isinstance(expression, s.Call) else ""
        schema = schema_of(op) if is_op else None
        return (
            len(node.outputs)
            if op == op_of(node) and (schema is None or len(node.outputs) in schema.output_count)
            else 1
        )


def _as_tensor(edit: Edit, result: Any, old: ir.Value) -> ir.Value | None:
    if result is None or isinstance(result, ir.Value):
        return result
    if edit.fact(old).dtype == UNDEFINED:
        raise Decline("the result's type is unknown")
    return edit.constant(result, edit.fact(old).dtype) if use_count(old) else None
