"""What an `operator` declaration says of an operator that the installed onnx does not define."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from trtc.ir.schema import Parameter, Schema, schema_of
from trtc.pat import syntax as s
from trtc.pat.syntax import PatError
from trtc.pat.types import BUILTINS

_ANY_COUNT = 1 << 31
_ATTRIBUTE_TYPES = {int: ir.AttributeType.INT, float: ir.AttributeType.FLOAT, str: ir.AttributeType.STRING}


def find_schema(op: str, declared: Mapping[str, s.Node]) -> Schema | None:
    return schema_of(op) or (declared_schema(declared[op]) if op in declared else None)


def declared_schema(node: s.Node) -> Schema:
    defaults = {name.name: literal(value) for name, value in node.attributes}
    is_variadic = any(isinstance(each, s.Run) for each in node.operands)
    required = [index for index, each in enumerate(node.operands, 1) if isinstance(each, s.Variable)]
    return Schema(
        since=1,
        inputs=tuple(map(_parameter, node.operands)),
        outputs=(),
        input_count=range(max(required, default=0), _ANY_COUNT if is_variadic else len(node.operands) + 1),
        output_count=range(1, _ANY_COUNT),
        attribute_types={
            name: _ATTRIBUTE_TYPES.get(type(value), ir.AttributeType.UNDEFINED) for name, value in defaults.items()
        },
        defaults=defaults,
        required=frozenset(),
        onnx=None,
    )


def literal(item: s.Syntax) -> Any:
    match item:
        case s.Name(_, name) if name in BUILTINS:
            return BUILTINS[name][1]
        case s.Constant(_, value):
            return value
        case s.List(_, items):
            return list(map(literal, items))
        case s.Operation(_, "negate", (inner,)) if isinstance(number := literal(inner), (int, float)):
            return -number
    raise PatError(item.span, "expected a dtype, a number, a text or `none`")


def _parameter(operand: s.Syntax) -> Parameter:
    match operand:
        case s.Variable(name=name) | s.Run(name=name) | s.Optional(variable=s.Variable(name=name)):
            return Parameter(name, name, frozenset(), isinstance(operand, s.Optional))
    raise PatError(operand.span, "a declaration names its operands, as in (x, bias?, *rest)")
