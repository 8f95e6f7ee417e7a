"""What ONNX says about each operator.

The canonical form of an operator is its newest one, less every attribute that holds its default.
An operator is named by its type, after its domain if it has one: `Add`, `com.microsoft.BiasGelu`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
import onnx_ir as ir

CANONICAL_OPSET: int = onnx.defs.onnx_opset_version()

# Standard operators that some supported versions of onnx do not have yet.
RECENT_OPS = frozenset(
    {"BitCast", "CausalConvWithState", "CumProd", "DequantizePacked", "Expm1", "GeGLU", "GroupedMatMul"}
    | {"LinearAttention", "Log1p", "LogCumSumExp", "Pack", "SwiGLU", "Unpack"}
)
COMBINED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}  # by a scatter's `reduction`

# Lists whose default, a run of one number, ONNX gives only in prose.
_FILLED_WITH = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


@attrs.frozen
class Parameter:
    """An operand or result. Parameters with the same `type_name` have the same type."""

    name: str
    type_name: str
    dtypes: frozenset[ir.DataType]
    optional: bool


@attrs.frozen
class Schema:
    """One version of one operator."""

    since: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    input_count: range
    output_count: range
    attribute_types: Mapping[str, ir.AttributeType]
    defaults: Mapping[str, Any]
    required: frozenset[str]
    onnx: Any  # an onnx.defs.OpSchema, whose stubs lack what concerns functions

    @property
    def has_body(self) -> bool:
        """Whether ONNX defines the operator in terms of others."""
        return bool(self.onnx.has_function or self.onnx.has_context_dependent_function)

    def input(self, index: int) -> Parameter:
        return self.inputs[index if index < len(self.inputs) else -1]

    def output(self, index: int) -> Parameter:
        return self.outputs[index if index < len(self.outputs) else -1]


@functools.cache
def schema_of(op: str, opset: int = CANONICAL_OPSET) -> Schema | None:
    """The operator as `opset` defines it, or None if it is not a standard operator there."""
    try:
        found = onnx.defs.get_schema(op, opset, "")
    except onnx.defs.SchemaError:
        return None
    attributes: dict[str, Any] = found.attributes
    return Schema(
        since=found.since_version,
        inputs=_parameters(found.inputs),
        outputs=_parameters(found.outputs),
        input_count=range(found.min_input, found.max_input + 1),
        output_count=range(found.min_output, found.max_output + 1),
        attribute_types={name: ir.AttributeType(int(each.type)) for name, each in attributes.items()},
        defaults={
            name: ir.serde.deserialize_attribute(each.default_value).value
            for name, each in attributes.items()
            if each.default_value.name
        },
        required=frozenset(name for name, each in attributes.items() if each.required),
        onnx=found,
    )


def standard_ops() -> list[str]:
    return sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def is_default(schema: Schema, name: str, value: Any) -> bool:
    if name in _FILLED_WITH and isinstance(value, Sequence):
        return all(each == _FILLED_WITH[name] for each in value)
    default = schema.defaults.get(name)
    if isinstance(default, float) and isinstance(value, (int, float)):
        return bool(np.float32(value) == np.float32(default))
    if isinstance(default, (list, tuple)):
        return tuple(value) == tuple(default)
    return default is not None and bool(value == default)


def _parameters(formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> tuple[Parameter, ...]:
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return tuple(
        Parameter(each.name, each.type_str, _tensor_dtypes(frozenset(each.types)), each.option == optional)
        for each in formals
    )


@functools.cache
def _tensor_dtypes(type_names: frozenset[str]) -> frozenset[ir.DataType]:
    return frozenset(dtype for dtype in ir.DataType if f"tensor({dtype.name.lower()})" in type_names)
