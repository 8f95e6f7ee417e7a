"""Reading rule files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtc.errors import UsageError, trying_to
from trtc.ir.schema import RECENT_OPS, schema_of
from trtc.pat import syntax as s
from trtc.pat import types as t
from trtc.pat.build import Bindings
from trtc.pat.check import check_rule
from trtc.pat.helpers import HELPERS, Helper
from trtc.pat.rule import Rule
from trtc.pat.syntax import File, PatError


def load_rules(paths: Iterable[str | os.PathLike[str]], helpers: Sequence[Callable[..., Any]] = ()) -> list[Rule]:
    """The rules of these files, and of the `.pat` files in these folders, in order."""
    files = [file for path in map(Path, paths) for file in (sorted(path.glob("*.pat")) if path.is_dir() else [path])]
    return _distinct([rule for file in dict.fromkeys(files) for rule in parse_rules(_read(file), str(file), helpers)])


def parse_rules(text: str, file_name: str = "<rules>", helpers: Sequence[Callable[..., Any]] = ()) -> list[Rule]:
    from trtc.pat.parse import parse  # lark is slow to start, and the shipped rules are cached

    known = HELPERS | {Helper(function).name: Helper(function) for function in helpers}
    return _distinct([_checked(rule, known) for rule in parse(File(file_name, text)) if not _is_too_new(rule)])


def _is_too_new(rule: s.Rule) -> bool:
    """The installed onnx lacks the operator that the rule matches, so no model that it reads can have one."""
    root = s.root_of(rule.pattern)
    return root is not None and root.op.name in RECENT_OPS and schema_of(root.op.name) is None


def _read(path: Path) -> str:
    try:
        with trying_to(f"read {path}"):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _distinct(rules: list[Rule]) -> list[Rule]:
    first: dict[str, Rule] = {}
    for rule in rules:
        if (earlier := first.setdefault(rule.name, rule)) is not rule:
            raise PatError(rule.syntax.name.span, f'there is already a rule "{rule.name}", at {earlier.syntax.span}')
    return rules


def _checked(rule: s.Rule, helpers: Mapping[str, Helper]) -> Rule:
    copies: dict[str, list[Bindings]] = {}
    for bound in _copies(rule.each):
        operators = {name: value for name, (kind, value) in bound.items() if kind == t.OPERATOR}
        check_rule(rule, operators, {name: kind for name, (kind, _) in bound.items()}, helpers)
        root = s.root_of(rule.pattern)
        assert root is not None
        values = {name: value for name, (_, value) in bound.items()}
        copies.setdefault(operators.get(root.op.name, root.op.name), []).append(values)
    return Rule.of(rule, helpers, copies)


def _copies(each: s.Each | None) -> list[dict[str, tuple[t.Type, Any]]]:
    if each is None:
        return [{}]
    if not isinstance(each.items, s.List) or not each.items.items:
        raise PatError(each.items.span, "expected a list, as in [Add, Sub]")
    copies = []
    for item in each.items.items:
        parts = item.items if isinstance(item, s.List) and len(each.names) > 1 else (item,)
        if len(parts) != len(each.names):
            raise PatError(item.span, f"expected a list of {len(each.names)}")
        copies.append({name.name: _literal(part) for name, part in zip(each.names, parts)})
    return copies


def _literal(item: s.Expression | s.Spread) -> tuple[t.Type, Any]:
    match item:
        case s.Name(_, name):
            return t.BUILTINS.get(name, (t.OPERATOR, name))
        case s.Constant(_, value):
            return t.TEXT if isinstance(value, str) else t.NUMBER, value
        case s.Operation(_, "negate", (inner,)) if _literal(inner)[0] == t.NUMBER:
            return t.NUMBER, -_literal(inner)[1]
    raise PatError(item.span, "expected an operator, a dtype, a number or a text")
