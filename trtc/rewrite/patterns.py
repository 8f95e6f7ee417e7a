"""A pattern is a local rewrite with one root. `.pat` rules and Python functions both become one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Literal, Protocol, TypeAlias

import attrs
import onnx_ir as ir

from trtc.ir.nodes import op_of
from trtc.rewrite.builder import Decline
from trtc.rewrite.program import Edit, Program

Kind: TypeAlias = Literal["legalize", "simplify"]
Results: TypeAlias = ir.Value | Sequence[ir.Value | None] | None
Function: TypeAlias = Callable[[Edit, ir.Node], Results]

ANY_OP = "*"
CONSTANT = "const"  # stands among `feeders` for a constant operand
REACH = 8  # how far above its root a pattern may look, and so how far down a change is noticed


@attrs.frozen
class Miss:
    """Why a pattern did not fire. `progress` says how far it got; 0 is for a node that is simply of another form."""

    reason: object  # its str() says why
    progress: int = 0


class Pattern(Protocol):
    """`legalize` is tried only on an illegal node. `simplify` is tried anywhere, and may not add an illegal node."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def description(self) -> str: ...
    @property
    def roots(self) -> Sequence[str]: ...
    @property
    def group(self) -> str: ...
    @property
    def reassociates(self) -> bool: ...

    def is_worth_trying(self, op: str, feeders: frozenset[str], distance: int) -> bool:
        """At a node whose operands come from `feeders`, when the nearest change is `distance` nodes above it."""

    def apply(self, program: Program, node: ir.Node, dry_run: bool = False) -> Miss | None:
        """Rewrite `node` and return None, or say why not. A dry run changes nothing."""


def feeders_of(node: ir.Node) -> frozenset[str]:
    """The operators that compute the node's operands."""
    found = set()
    for value in node.inputs:
        if value is not None and (source := value.producer()) is not None:
            found.add(op_of(source))
        elif value is not None and value.const_value is not None:
            found.add(CONSTANT)
    return frozenset(found)


def attempt(pattern: Pattern, program: Program, node: ir.Node, function: Function, dry_run: bool) -> str | None:
    """Replace `node` with what `function` builds. Returns why that is declined; "" if it builds nothing."""
    with program.edit(node, pattern.name, pattern.kind == "legalize") as edit:
        results = function(edit, node)
        if results is None and not edit.rewirings and not edit.replacements:
            raise Decline("")
        if results is not None:
            edit.replace_node(node, results)
        if pattern.kind == "simplify":
            edit.require_legal()
        if dry_run:
            raise Decline(_WOULD_FIRE)
    return None if edit.declined == _WOULD_FIRE else edit.declined


_WOULD_FIRE = "this is a dry run"
_OTHER_FORM = Miss("the node is of another form")


@attrs.frozen
class PythonPattern:
    """A function from a node to its replacement. It returns None for a node of another form, or raises Decline."""

    kind: Kind
    roots: Sequence[str]
    function: Function
    fed_by: frozenset[str] = frozenset()
    example: str = ""  # what follows the word `example` in a `.pat` rule; further examples and rejects may follow
    group: str = attrs.field(kw_only=True)  # a further name for `--disable`
    reassociates: bool = attrs.field(default=False, kw_only=True)  # it rounds in another order, and may be left out

    @group.default
    def _module_name(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]

    def is_worth_trying(self, op: str, feeders: frozenset[str], distance: int) -> bool:
        return not self.fed_by or not feeders.isdisjoint(self.fed_by)

    def apply(self, program: Program, node: ir.Node, dry_run: bool = False) -> Miss | None:
        reason = attempt(self, program, node, self.function, dry_run)
        return None if reason is None else Miss(reason, 1) if reason else _OTHER_FORM


def legalize(*ops: str, example: str = "") -> Callable[[Function], PythonPattern]:
    """Make a function a pattern for illegal nodes of `ops`, or of any operator if none is named."""
    return lambda function: PythonPattern("legalize", ops or (ANY_OP,), function, example=example)


def simplify(*ops: str, fed_by: Collection[str] = (), example: str = "") -> Callable[[Function], PythonPattern]:
    """Make a function a pattern for every node of `ops`, or of any operator if none is named.

    With `fed_by` it is tried only where one of those operators computes an operand, which saves time.
    """
    return lambda function: PythonPattern("simplify", ops or (ANY_OP,), function, frozenset(fed_by), example)
