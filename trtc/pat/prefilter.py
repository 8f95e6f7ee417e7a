"""What can be told of a rule without matching it, so that the driver need not try it where it cannot fire."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from trtc.pat import syntax as s
from trtc.pat.helpers import Helper
from trtc.rewrite.patterns import CONSTANT, REACH


class Prefilter(NamedTuple):
    feeders: frozenset[str]  # operators, or variables of the `for` clause, that must each give an operand of the root
    reach: int  # how many nodes above the root it looks

    @classmethod
    def of(cls, rule: s.Rule, helpers: Mapping[str, Helper]) -> Prefilter:
        roots = s.roots_of(rule.pattern)
        feeders = frozenset.intersection(*(frozenset(filter(None, map(_feeder, root.operands))) for root in roots))
        called = {each.callee.name for each in _parts((rule.steps, rule.results)) if isinstance(each, s.Call)}
        is_local = all(helpers[name].is_local for name in called & helpers.keys())
        return cls(feeders, _height(rule.pattern) - 1 if is_local else REACH)


def _feeder(operand: s.Syntax) -> str | None:
    def of(top: s.Syntax) -> str | None:
        match top:
            case s.Node(op=op):
                return op.name
            case s.Number() | s.Variable(type=s.TensorType(is_constant=True)):
                return CONSTANT
        return None

    first, *others = {*map(of, s.tops(operand))}
    return None if others else first


def _height(pattern: s.Syntax) -> int:
    """In nodes, at most."""
    match pattern:
        case s.Alias(pattern=inner) | s.Once(pattern=inner):
            return _height(inner)
        case s.Either(_, choices):
            return max(map(_height, choices))
        case s.Use(_, named, arguments):
            return _height(named.pattern) + max(map(_height, arguments), default=0)
        case s.Node(operands=operands):
            return 1 + max(map(_height, operands), default=0)
    return 0


def _parts(tree: object) -> Iterator[s.Syntax]:
    if isinstance(tree, s.Syntax):
        yield tree
        tree = attrs.astuple(tree, recurse=False)
    for each in tree if isinstance(tree, tuple) else ():
        yield from _parts(each)
