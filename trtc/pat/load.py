"""Reading rule files."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtc.errors import UsageError, trying_to
from trtc.ir.schema import RECENT_OPS, schema_of
from trtc.pat import syntax as s, types as t
from trtc.pat.build import Bindings
from trtc.pat.check import Checker
from trtc.pat.declared import declared_schema, find_schema, literal
from trtc.pat.helpers import HELPERS, Helper
from trtc.pat.rule import Rule
from trtc.pat.syntax import File, PatError
from trtc.rewrite.patterns import PythonPattern

_LITERAL_TYPES: dict[type, t.Type] = {str: t.TEXT, list: t.list_of(t.ANY)}


def load_rules(paths: Iterable[str | os.PathLike[str]], helpers: Sequence[Callable[..., Any]] = ()) -> list[Rule]:
    """The rules of these files, and of the `.pat` files in these folders, in order."""
    files = [file for path in map(Path, paths) for file in (sorted(path.glob("*.pat")) if path.is_dir() else [path])]
    return _distinct([rule for file in dict.fromkeys(files) for rule in parse_rules(_read(file), str(file), helpers)])


def parse_rules(text: str, file_name: str = "<rules>", helpers: Sequence[Callable[..., Any]] = ()) -> list[Rule]:
    from trtc.pat.parse import parse  # lark is slow to start, and the shipped rules are cached

    known = HELPERS | {Helper(function).name: Helper(function) for function in helpers}
    rules, declared = [], {}
    for item in parse(File(file_name, text)):
        match item:
            case s.Node(op=op):
                declared_schema(item)
                declared[op.name] = item
            case s.NamedPattern():
                Checker(known, declared).named_pattern(item)
            case s.Definition():
                Checker(known, declared).definition(item, itertools.repeat(t.ANY))
            case s.Rule() if not _is_too_new(item):
                rules.append(_checked(item, known))
    return _distinct(rules)


def parse_examples(pattern: PythonPattern) -> list[s.Example]:
    """Those of `@legalize(..., example=...)`. They can name the pattern's own operators, whoever defines those."""
    from trtc.pat.parse import parse

    file = File(f"the example of {pattern.name}", f"example {pattern.example}")
    examples = parse(file, "examples") if pattern.example else []
    for example in examples:
        Checker(HELPERS, {}, {op: f".{op}" for op in pattern.roots if not schema_of(op)}).example(example)
    return examples


def _is_too_new(rule: s.Rule) -> bool:
    """The installed onnx lacks the operator that the rule matches, so no model that it reads can have one."""
    ops = [root.op.name for root in s.roots_of(rule.pattern)]
    return any(op in RECENT_OPS and find_schema(op, rule.declared) is None for op in ops)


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
        Checker(helpers, rule.declared, operators, {name: kind for name, (kind, _) in bound.items()}).rule(rule)
        for op in dict.fromkeys(operators.get(root.op.name, root.op.name) for root in s.roots_of(rule.pattern)):
            copies.setdefault(op, []).append({name: value for name, (_, value) in bound.items()})
    return Rule.of(rule, helpers, copies)


def _copies(each: s.Each | None) -> list[dict[str, tuple[t.Type, Any]]]:
    if each is None:
        return [{}]
    copies = []
    for item in _items(each.items):
        parts = item.items if isinstance(item, s.List) and len(each.names) > 1 else (item,)
        if len(parts) != len(each.names):
            raise PatError(item.span, f"expected a list of {len(each.names)}")
        copies.append({name.name: _literal(part) for name, part in zip(each.names, parts)})
    return copies


def _items(listed: s.Syntax) -> list[s.Syntax]:
    match listed:
        case s.Name(span, name) if name in t.OPERATOR_CLASSES:
            return [s.Name(span, op) for op in sorted(t.OPERATOR_CLASSES[name]) if schema_of(op)]
        case s.List(_, items) if items:
            return [x for item in items for x in (_items(item.items) if isinstance(item, s.Spread) else [item])]
    raise PatError(listed.span, f"expected a list, as in [Add, Sub], or one of {', '.join(t.OPERATOR_CLASSES)}")


def _literal(item: s.Syntax) -> tuple[t.Type, Any]:
    if isinstance(item, s.Name):
        return t.BUILTINS.get(item.name, (t.OPERATOR, item.name))
    return _LITERAL_TYPES.get(type(value := literal(item)), t.NUMBER), value
