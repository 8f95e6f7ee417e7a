"""The syntax tree of a `.pat` file. Slots would slow unpickling the cached rules, and `eq` and `repr` every start."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from trtc.errors import UsageError

_CONTEXT = 120  # characters shown on each side of a fault


@attrs.frozen(slots=False, eq=False, repr=False)
class File:
    name: str
    text: str


@attrs.frozen(slots=False, eq=False, repr=False)
class Span:
    """A stretch of a file, by character."""

    file: File
    start: int
    end: int

    @functools.cached_property
    def text(self) -> str:
        return " ".join(self.file.text[self.start : self.end].split())

    @property
    def line(self) -> int:
        return self.file.text.count("\n", 0, self.start) + 1

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line}"


class PatError(UsageError):
    """A fault in a rule file, shown under the line that has it."""

    def __init__(self, span: Span, message: str) -> None:
        text = span.file.text
        line_start = text.rfind("\n", 0, span.start) + 1
        line = text[line_start:].partition("\n")[0]
        column = span.start - line_start
        shown_from = max(column - _CONTEXT, 0)
        line = line[: column + _CONTEXT]
        indent = len(line[shown_from:column].expandtabs(4))
        carets = "^" * max(min(span.end - span.start, len(line) - column), 1)
        super().__init__(
            f"{span}:{column + 1}: {message}\n  {line[shown_from:].expandtabs(4)}\n  {' ' * indent}{carets}"
        )


@attrs.frozen(slots=False, eq=False, repr=False)
class Syntax:
    span: Span


# Expressions


@attrs.frozen(slots=False, eq=False, repr=False)
class Constant(Syntax):
    value: int | float | str


@attrs.frozen(slots=False, eq=False, repr=False)
class Name(Syntax):
    name: str


@attrs.frozen(slots=False, eq=False, repr=False)
class Spread(Syntax):
    items: Expression


@attrs.frozen(slots=False, eq=False, repr=False)
class List(Syntax):
    items: tuple[Expression | Spread, ...]


@attrs.frozen(slots=False, eq=False, repr=False)
class Call(Syntax):
    """A helper, a definition, or an operator to build."""

    callee: Name
    arguments: tuple[Expression | Spread, ...]
    keywords: tuple[tuple[Name, Expression], ...]
    other_attributes: Name | None
    definition: Definition | None = None


@attrs.frozen(slots=False, eq=False, repr=False)
class Comprehension(Syntax):
    item: Expression | Spread
    each: Each
    condition: Expression | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Subgraph(Syntax):
    """A branch or a loop body."""

    inputs: tuple[tuple[Name, Name | None], ...]  # each with its dtype, unless it is a sequence
    outputs: tuple[Expression, ...]


@attrs.frozen(slots=False, eq=False, repr=False)
class Operation(Syntax):
    """An infix or prefix operator; `[]` is indexing, `[:]` slicing, and `if` takes (condition, then, else)."""

    symbol: str
    operands: tuple[Expression, ...]


Expression: TypeAlias = Constant | Name | List | Call | Comprehension | Subgraph | Operation


# Patterns


@attrs.frozen(slots=False, eq=False, repr=False)
class Run(Syntax):
    """Any number of operands or dimensions."""

    name: str


@attrs.frozen(slots=False, eq=False, repr=False)
class TensorType(Syntax):
    is_constant: bool
    dtypes: tuple[Name, ...]  # types, families of them, or one variable
    dims: tuple[Constant | Name | Run, ...] | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Variable(Syntax):
    name: str
    type: TensorType | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Optional(Syntax):
    variable: Variable
    default: Expression | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Number(Syntax):
    """A constant operand with this value: exactly, or within rounding."""

    value: Expression
    is_exact: bool


@attrs.frozen(slots=False, eq=False, repr=False)
class Node(Syntax):
    op: Name
    operands: tuple[Operand | Run | Optional, ...]
    attributes: tuple[tuple[Name, Expression], ...]
    other_attributes: Name | None
    commutes: bool
    result: int = 0
    result_names: tuple[Name, ...] = ()


@attrs.frozen(slots=False, eq=False, repr=False)
class Alias(Syntax):
    name: str
    pattern: Operand


@attrs.frozen(slots=False, eq=False, repr=False)
class Once(Syntax):
    pattern: Operand


@attrs.frozen(slots=False, eq=False, repr=False)
class Either(Syntax):
    choices: tuple[Operand, Operand]


@attrs.frozen(slots=False, eq=False, repr=False)
class NamedPattern(Syntax):
    parameters: tuple[Name, ...]
    pattern: Operand


@attrs.frozen(slots=False, eq=False, repr=False)
class Use(Syntax):
    """A named pattern. Each argument is matched against what its parameter was bound to."""

    named: NamedPattern
    arguments: tuple[Operand, ...]


Operand: TypeAlias = Variable | Number | Node | Alias | Once | Either | Use


# Rules


@attrs.frozen(slots=False, eq=False, repr=False)
class Each(Syntax):
    """One copy of a rule or example for each item."""

    names: tuple[Name, ...]
    items: Expression


@attrs.frozen(slots=False, eq=False, repr=False)
class When(Syntax):
    condition: Expression
    reason: str | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Let(Syntax):
    names: tuple[Name, ...]
    value: Expression


@attrs.frozen(slots=False, eq=False, repr=False)
class Definition(Syntax):
    parameters: tuple[Name, ...]
    steps: tuple[When | Let, ...]
    result: Expression


@attrs.frozen(slots=False, eq=False, repr=False)
class Input(Syntax):
    name: str
    is_constant: bool
    dtype: Name
    dims: tuple[Expression, ...]
    limits: tuple[Expression, Expression] | None


@attrs.frozen(slots=False, eq=False, repr=False)
class Example(Syntax):
    fires: bool
    target: str | None
    each: Each | None
    inputs: tuple[Input, ...]
    outputs: tuple[Expression, ...]
    expected: tuple[Expression, ...]  # what the outputs mean, for an operator that onnxruntime lacks


@attrs.frozen(slots=False, eq=False, repr=False)
class Rule(Syntax):
    kind: Literal["legalize", "simplify"]
    name: Name
    description: str
    each: Each | None
    pattern: Operand
    steps: tuple[When | Let, ...]
    results: tuple[Expression | Spread, ...]
    examples: tuple[Example, ...]
    declared: Mapping[str, Node]  # the operators that its file has declared so far


def tops(pattern: Syntax) -> list[Syntax]:
    """What the value itself must match, in each alternative."""
    match pattern:
        case Alias(pattern=inner) | Once(pattern=inner) | Use(named=NamedPattern(pattern=inner)):
            return tops(inner)
        case Either(_, choices):
            return [top for each in choices for top in tops(each)]
    return [pattern]


def roots_of(pattern: Syntax) -> list[Node]:
    return [top for top in tops(pattern) if isinstance(top, Node)]
