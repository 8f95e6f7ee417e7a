"""From the text of a `.pat` file to its syntax tree."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import lark

from trtc.errors import suggest
from trtc.pat import syntax as s
from trtc.pat.syntax import File, PatError, Span

_MAX_NESTING = 60
_TOKEN_WORDS = {
    "NAME": "a name",
    "OP": "an operator",
    "QUALIFIED": "a name",
    "STRING": "a quoted text",
    "INT": "a number",
    "FLOAT": "a number",
}
_TOKEN_WORDS |= {"KIND": "a new rule", "TEST": "an example", "$END": "the end of the file"}
_INFIX = {"OR", "AND", "IN", "PLUS", "MINUS", "STAR", "POWER", "DIVIDE", "COMPARE", "IF", "VBAR"}


def parse(file: File, start: str = "start") -> list[Any]:
    """The rules and definitions of a file; from the start "examples", the examples of a Python pattern."""
    try:
        tree = _parser().parse(file.text, start=start)
    except lark.UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        what = "this quote is never closed" if error.char == '"' else f"unexpected character {error.char!r}"
        raise PatError(Span(file, at, at + 1), what) from None
    except lark.UnexpectedToken as error:
        raise _unexpected(file, error) from None
    _check_nesting(file, tree)
    try:
        rules: list[Any] = _Builder(file).transform(tree)
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
    return rules


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark.open(
        "grammar.lark", rel_to=__file__, parser="lalr", start=["start", "examples"], propagate_positions=True
    )


def _unexpected(file: File, error: lark.UnexpectedToken) -> PatError:
    expected = error.accepts or error.expected
    words = {
        _TOKEN_WORDS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`"
        for name in expected - _INFIX or expected
    }
    token = error.token
    at_end = token.type == "$END"
    start, end = (token.end_pos or 0, 0) if at_end else (token.start_pos or 0, token.end_pos or 0)
    found = "the file ends" if at_end else f"found `{token}`"
    return PatError(Span(file, start, end), f"expected {' or '.join(sorted(words))}, but {found}")


def _check_nesting(file: File, root: lark.Tree[lark.Token]) -> None:
    level = [root]
    for _ in range(_MAX_NESTING):
        level = [child for tree in level for child in tree.children if isinstance(child, lark.Tree)]
    if level:
        raise PatError(
            Span(file, level[0].meta.start_pos, 0), "this is nested too deeply; name a part of it with `let`"
        )


@attrs.frozen
class _Keyword:
    name: s.Name
    value: s.Expression


@attrs.frozen
class _Others:
    name: s.Name


@lark.v_args(wrapper=lambda method, data, children, meta: method(meta, *children))
class _Builder(lark.Transformer[lark.Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, file: File) -> None:
        super().__init__(visit_tokens=False)
        self._file = file
        # Each is known from where it stands on, so none can refer to itself.
        self._named: dict[str, s.NamedPattern | s.Definition] = {}
        self._declared: dict[str, s.Node] = {}

    def _at(self, place: Any) -> Span:
        return Span(self._file, place.start_pos, place.end_pos)

    def _name(self, token: lark.Token) -> s.Name:
        return s.Name(self._at(token), str(token))

    def _split(
        self, items: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], tuple[tuple[s.Name, s.Expression], ...], s.Name | None]:
        """Positional items, keywords, and the name after `**`."""
        others = [item.name for item in items if isinstance(item, _Others)]
        if len(others) > 1:
            raise PatError(others[1].span, "there can be only one `**`")
        positional = tuple(item for item in items if item is not None and not isinstance(item, (_Keyword, _Others)))
        keywords = tuple((item.name, item.value) for item in items if isinstance(item, _Keyword))
        return positional, keywords, others[0] if others else None

    def _define(self, name: lark.Token, named: s.NamedPattern | s.Definition) -> s.Syntax:
        if self._named.setdefault(str(name), named) is not named:
            raise PatError(self._at(name), f'"{name}" is already defined, at {self._named[name].span}')
        if not name[0].islower():
            raise PatError(self._at(name), "start this name with a small letter, as only operators have a capital")
        return named

    def start(self, meta: Any, *items: s.Syntax) -> list[s.Syntax]:
        return list(items)

    examples = start

    def named_pattern(self, meta: Any, name: lark.Token, parameters: Any, pattern: s.Operand) -> s.Syntax:
        return self._define(name, s.NamedPattern(self._at(meta), parameters or (), pattern))

    def definition(self, meta: Any, name: lark.Token, parameters: Any, *parts: Any) -> s.Syntax:
        return self._define(name, s.Definition(self._at(meta), parameters or (), parts[:-1], parts[-1]))

    def declaration(self, meta: Any, node: s.Node) -> s.Node:
        self._declared = self._declared | {node.op.name: node}
        return node

    def rule(self, meta: Any, kind: Any, name: lark.Token, description: str, *parts: Any) -> s.Rule:
        each, (pattern, *clauses) = (parts[0], parts[1:]) if isinstance(parts[0], s.Each) else (None, parts)
        return s.Rule(
            self._at(meta),
            kind.value,
            self._name(name),
            description[1:-1],
            each,
            pattern,
            tuple(clause for clause in clauses if isinstance(clause, (s.When, s.Let))),
            next(clause for clause in clauses if isinstance(clause, tuple)),
            tuple(clause for clause in clauses if isinstance(clause, s.Example)),
            self._declared,
        )

    def each(self, meta: Any, names: tuple[s.Name, ...], items: s.Expression) -> s.Each:
        return s.Each(self._at(meta), names, items)

    def when(self, meta: Any, condition: s.Expression, reason: str | None) -> s.When:
        return s.When(self._at(meta), condition, reason and reason[1:-1])

    def let(self, meta: Any, names: tuple[s.Name, ...], value: s.Expression) -> s.Let:
        return s.Let(self._at(meta), names, value)

    def rewrite(self, meta: Any, *results: s.Expression) -> tuple[s.Expression, ...]:
        return results

    gives = rewrite

    def example(self, meta: Any, keyword: str, target: str | None, *parts: Any) -> s.Example:
        return s.Example(
            self._at(meta),
            keyword == "example",
            target and target[1:-1],
            parts[0] if isinstance(parts[0], s.Each) else None,
            tuple(part for part in parts if isinstance(part, s.Input)),
            tuple(part for part in parts if isinstance(part, s.Expression)),
            parts[-1] if isinstance(parts[-1], tuple) else (),
        )

    def input(self, meta: Any, name: str, const: str | None, dtype: lark.Token, *rest: Any) -> s.Input:
        *dims, lo, hi = rest
        limits = None if lo is None else (lo, hi)
        return s.Input(self._at(meta), str(name), bool(const), self._name(dtype), tuple(filter(None, dims)), limits)

    def names(self, meta: Any, *names: lark.Token) -> tuple[s.Name, ...]:
        return tuple(map(self._name, names))

    def alias(self, meta: Any, name: str, pattern: s.Operand) -> s.Alias:
        return s.Alias(self._at(meta), str(name), pattern)

    def results(self, meta: Any, names: tuple[s.Name, ...], pattern: s.Operand) -> s.Node:
        if not isinstance(pattern, s.Node):
            raise PatError(pattern.span, "only an operator has several results")
        return attrs.evolve(pattern, result_names=names)

    def once(self, meta: Any, pattern: s.Operand) -> s.Once:
        return s.Once(self._at(meta), pattern)

    def either(self, meta: Any, first: s.Operand, second: s.Operand) -> s.Either:
        return s.Either(self._at(meta), (first, second))

    def use(self, meta: Any, name: lark.Token, *arguments: s.Operand | None) -> s.Use:
        if not isinstance(named := self._named.get(name), s.NamedPattern):
            raise PatError(self._at(name), f"there is no `pattern {name}` above" + suggest(name, self._named))
        return s.Use(self._at(meta), named, tuple(filter(None, arguments)))

    def nth_result(self, meta: Any, node: s.Node, index: str) -> s.Node:
        return attrs.evolve(node, result=int(index))

    def near(self, meta: Any, value: s.Expression) -> s.Number:
        return s.Number(self._at(meta), value, is_exact=False)

    def exactly(self, meta: Any, value: s.Expression) -> s.Number:
        return s.Number(self._at(meta), value, is_exact=True)

    def ordered(self, meta: Any, op: lark.Token, *arguments: Any) -> s.Node:
        return s.Node(self._at(meta), self._name(op), *self._split(arguments), commutes=False)

    def unordered(self, meta: Any, op: lark.Token, *arguments: Any) -> s.Node:
        return s.Node(self._at(meta), self._name(op), *self._split(arguments), commutes=True)

    def variable(self, meta: Any, name: str, type_: s.TensorType | None) -> s.Variable:
        return s.Variable(self._at(meta), str(name), type_)

    def type(self, meta: Any, const: str | None, *rest: Any) -> s.TensorType:
        return s.TensorType(self._at(meta), bool(const), tuple(map(self._name, rest[:-1])), rest[-1])

    def any_constant(self, meta: Any, const: str) -> s.TensorType:
        return s.TensorType(self._at(meta), True, (), None)

    def dims(self, meta: Any, *dims: Any) -> tuple[Any, ...]:
        return tuple(filter(None, dims))

    def any_run(self, meta: Any) -> s.Run:
        return s.Run(self._at(meta), "_")

    def run(self, meta: Any, name: str) -> s.Run:
        return s.Run(self._at(meta), str(name))

    def other_attributes(self, meta: Any, name: lark.Token) -> _Others:
        return _Others(self._name(name))

    def optional(self, meta: Any, name: lark.Token, type_: s.TensorType | None, default: Any) -> s.Optional:
        return s.Optional(self._at(meta), s.Variable(self._at(name), str(name), type_), default)

    def attribute_variable(self, meta: Any, name: lark.Token, variable: lark.Token) -> _Keyword:
        return _Keyword(self._name(name), self._name(variable))

    def keyword(self, meta: Any, name: lark.Token, value: s.Expression) -> _Keyword:
        return _Keyword(self._name(name), value)

    attribute_literal = keyword

    def conditional(self, meta: Any, then: s.Expression, condition: s.Expression, other: s.Expression) -> s.Operation:
        return s.Operation(self._at(meta), "if", (condition, then, other))

    def binary(self, meta: Any, left: s.Expression, symbol: str, right: s.Expression) -> s.Operation:
        return s.Operation(self._at(meta), str(symbol), (left, right))

    def logical_not(self, meta: Any, value: s.Expression) -> s.Operation:
        return s.Operation(self._at(meta), "not", (value,))

    def negative(self, meta: Any, value: s.Expression) -> s.Operation:
        return s.Operation(self._at(meta), "negate", (value,))

    def index(self, meta: Any, items: s.Expression, position: s.Expression) -> s.Operation:
        return s.Operation(self._at(meta), "[]", (items, position))

    def slice(self, meta: Any, items: s.Expression, start: Any, end: Any) -> s.Operation:
        absent = s.Name(self._at(meta), "none")
        return s.Operation(self._at(meta), "[:]", (items, start or absent, end or absent))

    def call(self, meta: Any, callee: lark.Token, *items: Any) -> s.Call:
        named = self._named.get(callee)
        definition = _as_definition(named) if isinstance(named, s.NamedPattern) else named
        return s.Call(self._at(meta), self._name(callee), *self._split(items), definition)

    def comprehension(self, meta: Any, item: Any, names: Any, items: Any, condition: Any) -> s.Comprehension:
        if isinstance(item, (_Keyword, _Others)):
            raise PatError(self._at(meta), "a list cannot hold attributes")
        return s.Comprehension(self._at(meta), item, self.each(meta, names, items), condition)

    def subgraph(self, meta: Any, *parts: Any) -> s.Subgraph:
        inputs = tuple(part for part in parts if isinstance(part, tuple))
        return s.Subgraph(self._at(meta), inputs, tuple(part for part in parts if isinstance(part, s.Expression)))

    def parameter(self, meta: Any, name: lark.Token, dtype: lark.Token | None) -> tuple[s.Name, s.Name | None]:
        return self._name(name), None if dtype is None else self._name(dtype)

    def items(self, meta: Any, *items: Any) -> s.List:
        positional, keywords, others = self._split(items)
        if keywords or others:
            raise PatError(self._at(meta), "a list cannot hold attributes")
        return s.List(self._at(meta), positional)

    def spread(self, meta: Any, items: s.Expression) -> s.Spread:
        return s.Spread(self._at(meta), items)

    def name(self, meta: Any, token: lark.Token) -> s.Name:
        return self._name(token)

    def string(self, meta: Any, text: str) -> s.Constant:
        return s.Constant(self._at(meta), text[1:-1])

    def integer(self, meta: Any, digits: str) -> s.Constant:
        return s.Constant(self._at(meta), int(digits))

    def real(self, meta: Any, digits: str) -> s.Constant:
        return s.Constant(self._at(meta), float(digits))


def _as_definition(named: s.NamedPattern) -> s.Definition:
    return s.Definition(named.span, named.parameters, (), _as_expression(named.pattern))


def _as_expression(pattern: s.Syntax) -> s.Expression:
    """What builds a graph that the pattern matches, by its first alternatives."""
    match pattern:
        case s.Variable(span, name, _):
            return s.Name(span, name)
        case s.Number(_, value):
            return value
        case s.Alias(pattern=inner) | s.Once(pattern=inner) | s.Either(choices=(inner, _)):
            return _as_expression(inner)
        case s.Use(span, named, arguments):
            given = tuple(map(_as_expression, arguments))
            return s.Call(span, s.Name(span, "pattern"), given, (), None, _as_definition(named))
        case s.Node(span, op, operands, attributes, others, result=0):
            return s.Call(span, op, tuple(map(_as_expression, operands)), attributes, others)
    raise PatError(pattern.span, "a pattern with this in it can be matched, but not built")
