"""What the archive's modules use of attrs, on the standard library's dataclasses."""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

NOTHING: Any = dataclasses.MISSING
fields, has, astuple = dataclasses.fields, dataclasses.is_dataclass, dataclasses.astuple


class Factory:
    def __init__(self, factory: Callable[[], object]) -> None:
        self.factory = factory


def field(
    *,
    default: Any = NOTHING,
    factory: Callable[[], object] | None = None,
    kw_only: bool = False,
    eq: bool = True,
    **more: Any,
) -> Any:
    default = Factory(factory) if factory else default
    return dataclasses.field(default=default, compare=eq, metadata={"kw_only": kw_only}, **more)


def define(cls: type | None = None, *, kw_only: bool = False, slots: bool = True, **more: Any) -> Any:
    if cls is None:
        return functools.partial(define, kw_only=kw_only, **more)
    record: Any = dataclasses.dataclass(init=False, **more)(cls)
    record.__init__ = _initializer(record, kw_only)
    return record


frozen = functools.partial(define, frozen=True)


def evolve(record: Any, **changes: object) -> Any:
    kept = {each.name.lstrip("_"): getattr(record, each.name) for each in fields(record) if each.init}
    return type(record)(**{**kept, **changes})


def asdict(record: Any, filter: Callable[[Any, Any], bool] = lambda field, value: True) -> Any:
    if has(record):
        pairs = ((each, getattr(record, each.name)) for each in fields(record))
        return {each.name: asdict(value, filter) for each, value in pairs if filter(each, value)}
    if isinstance(record, dict):
        return {key: asdict(value, filter) for key, value in record.items()}
    return [asdict(each, filter) for each in record] if isinstance(record, (list, tuple, set, frozenset)) else record


@functools.lru_cache(maxsize=None)
def resolve_types(cls: type) -> type:
    """Annotations are text, with `list[int] | None` where Python 3.8 needs `Union[List[int], None]`."""
    scope = {**vars(sys.modules[cls.__module__]), "list": typing.List, "dict": typing.Dict}

    def evaluated(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return typing.Union[evaluated(node.left), evaluated(node.right)]
        if isinstance(node, ast.Subscript):
            return evaluated(node.value)[evaluated(node.slice)]
        if type(node).__name__ == "Index":  # which only 3.8 has
            return evaluated(node.value)
        if isinstance(node, ast.Tuple):
            return tuple(map(evaluated, node.elts))
        return eval(compile(ast.Expression(node), cls.__name__, "eval"), scope)

    for each in fields(cls):
        each.type = evaluated(ast.parse(str(each.type), mode="eval").body)
    return cls


def _initializer(cls: Any, all_by_keyword: bool) -> Any:
    """As source, like that of dataclasses, which have no keyword-only fields before Python 3.10."""
    defaults = {each.name: each.default for each in fields(cls)}
    positional: list[str] = []
    by_keyword: list[str] = []
    body = []
    for each in fields(cls):
        name, default = each.name.lstrip("_"), f"_defaults[{each.name!r}]"
        value = name if each.init else default
        if each.init:
            parameters = by_keyword if all_by_keyword or each.metadata.get("kw_only") else positional
            parameters.append(name if each.default is NOTHING else f"{name}={default}")
        if isinstance(each.default, Factory):
            value = f"{default}.factory() if {value} is {default} else {value}"
        if each.init or each.default is not NOTHING:
            body.append(f"self.__dict__[{each.name!r}] = {value}")
    body.append("self.__attrs_post_init__()" if hasattr(cls, "__attrs_post_init__") else "pass")
    signature = ", ".join(["self", *positional, *(["*", *by_keyword] if by_keyword else [])])
    scope: dict[str, Any] = {"_defaults": defaults}
    exec(f"def __init__({signature}): {'; '.join(body)}", scope)
    return scope["__init__"]
