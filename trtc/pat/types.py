"""The types of `.pat` values, and the names that every rule can use."""

from __future__ import annotations

import collections.abc
import math
import types
import typing
from collections.abc import Collection
from typing import Any, Final

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Expr
from trtc.ir import dtypes
from trtc.ir.traits import BROADCASTING, COMPARISONS, MOVES, REDUCTIONS, UNARY


@attrs.frozen
class Type:
    name: str
    element: Type | None = None

    def __str__(self) -> str:
        return f"a list of {self.element.name.split()[-1]}s" if self.element and self.element != ANY else self.name


ANY, NONE, TENSOR = Type("anything"), Type("none"), Type("a tensor")
NUMBER, TRUTH, TEXT, DTYPE = Type("a number"), Type("a condition"), Type("a text"), Type("a dtype")
OPERATOR, ATTRIBUTES, SUBGRAPH = Type("an operator"), Type("a set of attributes"), Type("a subgraph")


def list_of(element: Type) -> Type:
    return Type("a list", element)


def fits(given: Type, wanted: Type) -> bool:
    if ANY in (given, wanted) or given == wanted or (given, wanted) == (OPERATOR, TEXT):
        return True
    return given.element is not None and wanted.element is not None and fits(given.element, wanted.element)


def is_operand(given: Type) -> bool:
    """A tensor, an absent one, or a number or list that can become a constant."""
    return (
        is_operand(given.element) and given.element != TENSOR
        if given.element
        else given in (ANY, NONE, TENSOR, NUMBER, TRUTH)
    )


def from_annotation(annotation: Any) -> Type:
    """The `.pat` type of a helper's parameter or result."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        choices = {from_annotation(each) for each in arguments if each is not type(None)}
        return choices.pop() if len(choices) == 1 else ANY
    if origin in (list, tuple, collections.abc.Sequence):
        return list_of(from_annotation(arguments[0]))
    return _BY_CLASS.get(annotation, ANY)


_BY_CLASS = {ir.Value: TENSOR, int: NUMBER, float: NUMBER, Expr: NUMBER, bool: TRUTH, str: TEXT, ir.DataType: DTYPE}

ATTRIBUTE_TYPES = {
    ir.AttributeType.INT: NUMBER,
    ir.AttributeType.FLOAT: NUMBER,
    ir.AttributeType.STRING: TEXT,
    ir.AttributeType.INTS: list_of(NUMBER),
    ir.AttributeType.FLOATS: list_of(NUMBER),
    ir.AttributeType.STRINGS: list_of(TEXT),
    ir.AttributeType.GRAPH: SUBGRAPH,
}
DTYPE_ATTRIBUTES = frozenset({"to", "dtype", "stash_type", "output_dtype", "output_datatype", "softmax_precision"})

FAMILIES: dict[str, frozenset[ir.DataType]] = {
    "float": dtypes.FLOATS,
    "int": dtypes.INTEGERS,
    "signed": dtypes.SIGNED,
    "unsigned": dtypes.UNSIGNED,
}

# What a rule's `for` clause can run over.
OPERATOR_CLASSES: dict[str, Collection[str]] = {
    "unary": UNARY,
    "broadcasting": BROADCASTING,
    "comparisons": COMPARISONS,
    "reductions": REDUCTIONS,
    "data_movement": MOVES,
}

# Each built-in name, with its type and value.
BUILTINS: dict[str, tuple[Type, Any]] = {
    **{name: (DTYPE, dtype) for name, dtype in dtypes.BY_SHORT_NAME.items()},
    **{name: (list_of(DTYPE), sorted(family)) for name, family in FAMILIES.items()},
    "true": (TRUTH, True),
    "false": (TRUTH, False),
    "none": (NONE, None),
    "inf": (NUMBER, math.inf),
    "nan": (NUMBER, math.nan),
    "pi": (NUMBER, math.pi),
    "END": (NUMBER, dtypes.INT32_MAX),
}


# What an expression gives when the facts do not settle it. It spreads to everything computed from it.
UNKNOWN: Final = object()
