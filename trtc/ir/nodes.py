"""Reading canonical nodes and graphs.

A constant is a value with a `const_value` and no producer; it belongs to no graph until emission.
Every graph output comes from an Identity of its own, its anchor, so a rewrite never has to touch the output list.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtc.ir.schema import is_default, schema_of
from trtc.ir.traits import RANDOM_OPS
from trtc.support.arrays import Array

# Node metadata for arithmetic that must never be narrowed to a smaller float.
FULL_PRECISION = "trtc.full_precision"
# Node metadata in an emitted model: the original's nodes that it comes from, a line each, unless that is its own name.
SOURCES = "trtc.sources"
# Node metadata for an int64 result that fits in 32 bits whenever the operands of the rule that built it do.
KEEPS_WIDTH = "trtc.keeps_width"
# Node metadata: the INT8 layer that TensorRT fuses a node into; and a mark on the steps that lead to a Q.
INT8_LAYER, SMOOTHING = "trtc.int8", "trtc.smoothing"
# The operator at which a program is cut into stages.
READ_BACK = "trtc.ReadBack"
_GRAPH = ir.AttributeType.GRAPH


def op_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def keep_marks(node: ir.Node, result: ir.Value) -> None:
    """Hand on the metadata that bears on precision to the node that takes this one's place."""
    if node.metadata_props and (made := result.producer()) is not None:
        marks = (FULL_PRECISION, INT8_LAYER, SMOOTHING)
        made.metadata_props.update({key: text for key, text in node.metadata_props.items() if key in marks})


def describe(node: ir.Node) -> str:
    return f'{op_of(node)} "{node.name}"'


def attribute(node: ir.Node, name: str, fallback: Any = None) -> Any:
    """The attribute's value, else its default, else `fallback`."""
    if (found := node.attributes.data.get(name)) is not None:
        return found.value
    schema = schema_of(op_of(node))
    return schema.defaults.get(name, fallback) if schema else fallback


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that differ from their defaults, as `Builder.op` takes them."""
    return {name: each.value for name, each in node.attributes.items()}


def operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The operands that are present."""
    return [value for value in node.inputs if value is not None]


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of `ops`."""
    node = value.producer() if value is not None else None
    return node if node is not None and op_of(node) in ops else None


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def use_count(value: ir.Value) -> int:
    # Value.uses() copies the list, which is quadratic over the many readers of one shape.
    return len(value._uses)


def is_anchor(node: ir.Node) -> bool:
    return node.outputs[0].is_graph_output()


def is_random(node: ir.Node) -> bool:
    """Whether two runs on the same operands may differ. An unknown operator may."""
    if node.op_type == "Dropout":
        training = constant_of(operand(node, 2))
        return operand(node, 2) is not None and (training is None or bool(training))
    if node.domain or node.op_type in RANDOM_OPS:
        return node.domain != "com.microsoft"
    return any(is_random(inner) for graph in subgraphs(node) for inner in graph)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    held = node.attributes.data  # the plain dict, as this is asked of every node many times
    return [each.value for each in held.values() if each.type is _GRAPH] if held else []


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, those of a subgraph before the node that owns it."""
    for node in graph:
        for inner in subgraphs(node):
            yield from walk(inner)
        yield node


def captures(node: ir.Node) -> list[ir.Value]:
    """The values that the node's subgraphs read from outside it, constants included."""
    if not (graphs := subgraphs(node)):
        return []
    inside = [inner for graph in graphs for inner in walk(graph)]
    own = {value for inner in inside for value in inner.outputs}
    own.update(value for owner in (node, *inside) for graph in subgraphs(owner) for value in graph.inputs)
    return list(dict.fromkeys(value for inner in inside for value in operands(inner) if value not in own))


def fresh_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or failing that `wanted_2`, `wanted_3`..."""
    names = itertools.chain([wanted], (f"{wanted}_{count}" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)


def make_attributes(op: str, values: Mapping[str, Any]) -> list[ir.Attr]:
    """Typed attributes in canonical form. None stands for an absent one."""
    schema = schema_of(op)
    made = []
    for name, value in values.items():
        plain = value.value if isinstance(value, ir.Attr) else value
        if plain is None or (schema and name not in schema.required and is_default(schema, name, plain)):
            continue
        if isinstance(value, ir.Attr):
            made.append(value)
        else:
            made.append(_make_attribute(name, value, schema.attribute_types.get(name) if schema else None))
    return made


def _make_attribute(name: str, value: Any, kind: ir.AttributeType | None) -> ir.Attr:
    if isinstance(value, (np.ndarray, np.generic)) and kind in (ir.AttributeType.TENSOR, None):
        value = ir.Tensor(np.asarray(value))
    elif kind == ir.AttributeType.INT:
        value = int(value)
    elif kind == ir.AttributeType.INTS:
        value = tuple(int(each) for each in value)
    elif kind == ir.AttributeType.FLOAT:
        value = float(np.float32(value))
    return ir.convenience.convert_attribute(name, value, kind)


def entering_dtypes(model: ir.Model) -> set[ir.DataType]:
    """The types that enter the model as an input, a weight, a cast or a quantization."""
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    casts = {ir.DataType(attribute(node, "to")) for node in model.graph.all_nodes() if node.op_type == "Cast"}
    quantized = {ir.DataType.INT8 for node in model.graph.all_nodes() if node.op_type == "QuantizeLinear"}
    return {value.dtype for value in values if value.dtype is not None} | casts | quantized


def bodies(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and that of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The inputs, and the results of every node at any depth."""
    yield from graph.inputs
    for node in walk(graph):
        yield from node.outputs
