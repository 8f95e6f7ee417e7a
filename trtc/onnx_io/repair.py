"""Repairing a file whose int64 tensors a script cast to int32, which breaks ONNX's type rules.

Casts put back the types that operators need; inputs and outputs keep those they declare. Values are another matter:
a script that clamped them did no harm, while one that let them wrap around made a different model.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.dtypes import I32, I64, INT32_MAX
from trtc.ir.flow import Worklist
from trtc.ir.nodes import describe, op_of, operand, operands, producer, subgraphs, walk
from trtc.ir.schema import Schema, schema_of
from trtc.ir.traits import BITWISE
from trtc.support.arrays import Array

PRECONDITION = "the script that cast this file's int64 tensors to int32 changed no value but the bounds that it clamped"

_MOVES = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape", "Concat")
_ARITHMETIC = BITWISE | {"Add", "Sub", "Mul", "Div", "Mod"}
# Operands where exporters write INT64_MAX for "no limit", which wraps to -1.
_OPEN_ENDED = {"Slice": (2,), "Loop": (0,), "NonMaxSuppression": (2,), "Clip": (2,), "Min": (0, 1)}


def repair_integer_types(model: ir.Model, label: str) -> ir.Model | None:
    """A valid copy of `model`, or None if its integer types break no rule."""
    if not _Typing.of(model).fixes:
        return None
    _check_values(model.graph, label)
    repaired = model.clone()
    _Typing.of(repaired).apply(repaired.graph)
    return repaired


@attrs.frozen
class _Fix:
    """The operand of a node, or the output of a graph, that must be cast."""

    reader: ir.Node | ir.Graph
    index: int
    dtype: ir.DataType


@attrs.define
class _Typing:
    """The type that each value has once the fixes are made, as far as it follows from schemas."""

    opset: int
    dtypes: dict[ir.Value | None, ir.DataType | None] = attrs.Factory(dict)
    fixes: list[_Fix] = attrs.Factory(list)

    @classmethod
    def of(cls, model: ir.Model) -> _Typing:
        typing = cls(model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0)))
        typing._graph(model.graph)
        return typing

    def apply(self, main: ir.Graph) -> None:
        for graph in (main, *main.subgraphs()):
            for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
                if value.dtype in (I32, I64) and isinstance(value.type, ir.TensorType) and not value.is_graph_output():
                    value.type = ir.TensorType(dtype) if (dtype := self.dtypes.get(value)) else None
        for count, fix in enumerate(self.fixes):
            _insert_cast(fix, f"trtc_retyped_{count}")

    def _graph(self, graph: ir.Graph, counts_trips: bool = False) -> None:
        self.dtypes.update({value: _declared(value) for value in graph.inputs})
        self.dtypes.update(dict.fromkeys(graph.inputs[:counts_trips], I64))
        self.dtypes.update({each: each.const_value.dtype for each in graph.initializers.values() if each.const_value})
        for node in graph:
            if (schema := schema_of(op_of(node), self.opset)) is not None:
                self._node(node, schema)
        for index, value in enumerate(graph.outputs):
            self._require(graph, index, value, _declared(value))

    def _node(self, node: ir.Node, schema: Schema) -> None:
        if bodies := subgraphs(node):
            return self._control_flow(node, bodies)
        bound: dict[str, ir.DataType] = {}
        given = [(index, value, schema.input(index)) for index, value in enumerate(node.inputs) if schema.inputs]
        for _, value, parameter in given:
            dtype = self.dtypes.get(value)
            if dtype in (I32, I64) and dtype not in parameter.dtypes:
                dtype = next(iter(parameter.dtypes & {I32, I64}), dtype)
            if dtype is not None and bound.get(parameter.type_name) != I64:
                bound[parameter.type_name] = dtype
        for index, value, parameter in given:
            self._require(node, index, value, bound.get(parameter.type_name))
        for index, value in enumerate(node.outputs):
            result = schema.output(index)
            only = next(iter(result.dtypes)) if len(result.dtypes) == 1 else None
            self.dtypes[value] = only or bound.get(result.type_name) or _attribute_dtype(node)
        return None

    def _control_flow(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> None:
        is_loop = node.op_type == "Loop"
        for body in bodies:
            self._graph(body, is_loop)
        for index, (value, inner) in enumerate(zip(node.inputs, bodies[0].inputs)):
            self._require(node, index, value, self.dtypes[inner])
        self.dtypes.update(zip(node.outputs, map(_declared, bodies[0].outputs[is_loop:])))

    def _require(self, reader: ir.Node | ir.Graph, index: int, value: ir.Value | None, to: ir.DataType | None) -> None:
        if to is not None and {self.dtypes.get(value), to} == {I32, I64}:
            self.fixes.append(_Fix(reader, index, to))


def _declared(value: ir.Value) -> ir.DataType | None:
    return value.dtype if isinstance(value.type, ir.TensorType) else None


def _attribute_dtype(node: ir.Node) -> ir.DataType | None:
    for name, each in node.attributes.items():
        if each.type == ir.AttributeType.TENSOR:
            return ir.DataType(each.value.dtype)
        if name in ("value_int", "value_ints"):
            return I64
        if name in ("to", "dtype") and each.type == ir.AttributeType.INT and each.value in (I32, I64):
            return ir.DataType(each.value)
    return None


def _insert_cast(fix: _Fix, name: str) -> None:
    reader = fix.reader
    source = reader.inputs[fix.index] if isinstance(reader, ir.Node) else reader.outputs[fix.index]
    assert source is not None
    cast = ir.node("Cast", [source], {"to": int(fix.dtype)}, name=name, outputs=[ir.Value(name=name)])
    (result,) = cast.outputs
    if isinstance(reader, ir.Node):
        reader.prepend(cast)
        reader.replace_input_with(fix.index, result)
        return
    reader.append(cast)
    reader.outputs[fix.index] = result
    result.type, result.shape = ir.TensorType(fix.dtype), source.shape
    if source.producer() is not None:
        source.name, result.name, source.type = name, source.name, None


def _check_values(graph: ir.Graph, label: str) -> None:
    """Refuse a file in which a value may have wrapped around, or was clamped where its size matters."""
    nodes = list(walk(graph))
    stored = {value: array for node in nodes for value in operands(node) if (array := _stored(value)) is not None}
    # A script may treat initializers and Constant nodes differently, so each kind has to show that it did not wrap.
    kept_highest = {value.is_initializer() for value, array in stored.items() if array.max() >= INT32_MAX}
    kept_lowest = {value.is_initializer() for value, array in stored.items() if array.min() <= -INT32_MAX}

    def find(node: ir.Node, index: int, numbers: Sequence[int], unless: set[bool]) -> int | None:
        sources = [each for each in _sources(operand(node, index)) if each in stored]
        arrays = [stored[each] for each in sources if each.is_initializer() not in unless]
        return next((n for n in numbers for array in arrays if array.dtype == np.int32 and n in array), None)

    def damage(node: ir.Node, finding: str) -> UsageError:
        return UsageError(
            f"{label} was damaged by a conversion of its int64 tensors to int32: {describe(node)} {finding}\n"
            "  help: use the original file; trtc narrows integers itself where the target needs it"
        )

    for node in nodes:
        steps = [stored[each] for each in _sources(operand(node, 4)) if each in stored]
        is_backwards = node.op_type == "Slice" and any(each.min() < 0 for each in steps)
        if is_backwards and (end := find(node, 2, (0, 1), kept_lowest)) is not None:
            raise damage(node, f"runs backwards to {end}, which is what an end near INT64_MIN wraps to")
    for node in nodes:
        bounds = [stored.get(each) for index in (1, 2) for each in _sources(operand(node, index))]
        # Nobody writes x[-1:-1], so this holds whatever else the file has kept.
        is_empty = node.op_type == "Slice" and all(each is not None and (each == -1).all() for each in bounds)
        if is_empty and find(node, 2, (-1,), set()) is not None:
            raise damage(node, "runs from -1 to -1, which is what x[-1:] wraps to")
        for index in _OPEN_ENDED.get(node.op_type, ()):
            if find(node, index, (-1,), kept_highest | kept_lowest) is not None:
                raise damage(node, "has a bound of -1, which is what INT64_MAX wraps to, and no value here was clamped")
        for index in (0, 1) if node.op_type in _ARITHMETIC else ():
            if (limit := find(node, index, (INT32_MAX, -INT32_MAX - 1), set())) is not None:
                raise damage(node, f"computes with {limit}, which is what any larger number is clamped to")


def _stored(value: ir.Value) -> Array | None:
    """The elements of an int32 or int64 initializer or Constant, if it has any."""
    node = producer(value, "Constant")
    tensor = value.const_value if node is None else node.attributes.get_tensor("value")
    return tensor.numpy() if tensor is not None and tensor.dtype in (I32, I64) and tensor.size else None


def _sources(value: ir.Value | None) -> Iterator[ir.Value]:
    """The values whose elements are moved, unchanged, into `value`."""
    for each in (pending := Worklist([value])):
        if node := producer(each, *_MOVES):
            pending.extend(node.inputs if node.op_type == "Concat" else node.inputs[:1])
        elif each is not None:
            yield each
