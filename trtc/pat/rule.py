"""A checked rule, as a pattern for the driver."""

from __future__ import annotations

import functools
import pickle
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import FULL_PRECISION, op_of, use_count
from trtc.ir.schema import schema_of
from trtc.pat import syntax as s
from trtc.pat.build import Bindings, Evaluator
from trtc.pat.helpers import Helper
from trtc.pat.match import MATCHED, Matcher
from trtc.pat.prefilter import Prefilter
from trtc.pat.types import UNKNOWN
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import REACH, Kind, Miss, attempt
from trtc.rewrite.program import Edit, Program

_MAX_QUOTED = 80  # characters of a pattern in a message


@attrs.frozen(slots=False)
class Rule:
    """Its syntax tree stays packed until a node of its root operator turns up, as most rules never meet one."""

    name: str
    kind: Kind
    description: str
    group: str  # its file's name, unless the pipeline declares another
    copies: Mapping[str, Sequence[Bindings]]  # what the `for` clause binds, by the root operator that results
    prefilter: Prefilter
    helpers: Mapping[str, Helper] = attrs.field(repr=False)
    _packed: bytes = attrs.field(repr=False)
    reassociates: bool = False

    @classmethod
    def of(cls, rule: s.Rule, helpers: Mapping[str, Helper], copies: Mapping[str, Sequence[Bindings]]) -> Rule:
        name, group = rule.name.name, Path(rule.span.file.name).stem
        return cls(
            name, rule.kind, rule.description, group, copies, Prefilter.of(rule, helpers), helpers, pickle.dumps(rule)
        )

    @functools.cached_property
    def syntax(self) -> s.Rule:
        return cast(s.Rule, pickle.loads(self._packed))

    @property
    def roots(self) -> Sequence[str]:
        return tuple(self.copies)

    def is_worth_trying(self, op: str, feeders: frozenset[str], distance: int) -> bool:
        return distance <= self.prefilter.reach and any(
            feeders.issuperset(given.get(name, name) for name in self.prefilter.feeders) for given in self.copies[op]
        )

    def apply(self, program: Program, node: ir.Node, dry_run: bool = False) -> Miss | None:
        def evaluate(expression: s.Expression, names: Bindings) -> Any:
            return Evaluator(Builder(program, program.graph), self.helpers, names).value(expression)

        matcher, nearest = Matcher(program, self.syntax.declared, evaluate), None
        for given in self.copies.get(op_of(node), ()):
            for names in matcher.operand(self.syntax.pattern, node.outputs[0], given):
                rewrite = _Rewrite(self, dict(names))
                reason = attempt(self, program, node, rewrite, dry_run)
                if reason is None:
                    return None
                if nearest is None or rewrite.progress > nearest.progress:
                    nearest = Miss(reason, rewrite.progress)
        # A declared operator has no other lowering, so even a mismatch is worth reporting.
        return nearest or Miss(_Mismatch(matcher), int(op_of(node) in self.syntax.declared))


@attrs.frozen
class _Mismatch:
    """Most misses are never shown, so the words are put together only when asked for."""

    matcher: Matcher

    def __str__(self) -> str:
        if self.matcher.failure is None:
            return "the node is of another operator"
        pattern, why = self.matcher.failure
        return f"`{textwrap.shorten(pattern.span.text, _MAX_QUOTED, placeholder=' ...')}` does not match: {why()}"


@attrs.define
class _Rewrite:
    """The clauses after `match`, for one set of bindings."""

    rule: Rule
    names: Bindings
    progress: int = 0

    def __call__(self, edit: Edit, node: ir.Node) -> Sequence[ir.Value | None]:
        if self.rule.prefilter.reach < REACH:  # else a helper may look at further nodes
            edit.matched = self.names[MATCHED]
        evaluator = Evaluator(edit, self.rule.helpers, self.names)
        for step in self.rule.syntax.steps:
            self.progress += 1
            evaluator.step(step)
        self.progress += 1
        expressions = self.rule.syntax.results
        results: Any
        if len(expressions) == 1 and not isinstance(expressions[0], s.Spread):
            results = evaluator.results(expressions[0], self._result_count(expressions[0], node))
        else:
            results = evaluator.items(expressions)
        if results is UNKNOWN or any(result is UNKNOWN for result in results):
            raise Decline("the rewrite needs a fact that is unknown")
        if FULL_PRECISION in node.metadata_props:  # as in `Builder.copy`
            for again in (each for each in edit.created if op_of(each) == op_of(node)):
                edit.full_precision(again.outputs[0])
        return [_as_tensor(edit, result, old) for result, old in zip(results, node.outputs)]

    def _result_count(self, expression: s.Expression, node: ir.Node) -> int:
        """One operator in place of another of the same type gives all of its results."""
        if not isinstance(expression, s.Call) or self.names.get(name := expression.callee.name, name) != op_of(node):
            return 1
        schema = schema_of(op_of(node))
        return len(node.outputs) if schema is None or len(node.outputs) in schema.output_count else 1


def _as_tensor(edit: Edit, result: Any, old: ir.Value) -> ir.Value | None:
    if result is None or isinstance(result, ir.Value):
        return result
    if edit.fact(old).dtype == UNDEFINED:
        raise Decline("the result's type is unknown")
    return edit.constant(result, edit.fact(old).dtype) if use_count(old) else None
