"""Copying ONNX nodes of any opset into a program in canonical form, with functions inlined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError, one_line
from trtc.ir.dtypes import F32, I64
from trtc.ir.nodes import SOURCES, describe, keep_marks, op_of
from trtc.ir.schema import Schema, schema_of
from trtc.onnx_io.upgrade import upgrade
from trtc.rewrite.builder import Builder

_CONSTANT_TYPES = {"value_int": I64, "value_ints": I64, "value_float": F32, "value_floats": F32}
# What a string attribute can be in any opset. Schemas give this only in prose.
_CHOICES = {
    "DepthToSpace.mode": "CRD DCR",
    "GridSample.mode": "bicubic bilinear cubic linear nearest",
    "GridSample.padding_mode": "border reflection zeros",
    "Pad.mode": "constant edge reflect wrap",
    "Resize.mode": "cubic linear nearest",
    "Resize.nearest_mode": "ceil floor round_prefer_ceil round_prefer_floor",
    "ScatterElements.reduction": "add max min mul none",
    "ScatterND.reduction": "add max min mul none",
}


@attrs.frozen
class Lifter:
    """Copies the nodes of one graph or function body. `values` maps its values to those of the program."""

    opset: int
    functions: Mapping[ir.OperatorIdentifier, ir.Function] = attrs.field(factory=dict)
    values: dict[ir.Value, ir.Value | None] = attrs.field(factory=dict)
    arguments: Mapping[str, ir.Attr] = attrs.field(factory=dict)  # what attribute references stand for
    prefix: str = ""

    def graph(self, b: Builder, graph: ir.Graph, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
        """Copy `graph` to where `b` builds, with `inputs` for those of its inputs that have no initializer."""
        for value in graph.initializers.values():
            self.values[value] = self._constant(b, value.const_value, value.name)
        self.values.update(zip(fed_inputs(graph), inputs))
        for node in _in_order(graph):
            self.values.update(zip(node.outputs, self._node(b, node)))
        results = [self._operand(value, "a graph output") for value in graph.outputs]
        if None in results:
            raise UsageError(f'graph "{graph.name}" has an output that nothing computes')
        return [value for value in results if value is not None]

    def call(
        self, b: Builder, function: ir.Function, node: ir.Node, inputs: Sequence[ir.Value | None]
    ) -> list[ir.Value]:
        """Inline `function` as `node` calls it."""
        defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
        inner = Lifter(
            function.opset_imports.get("", self.opset),
            self.functions,
            arguments=defaults | self._attributes(node),
            prefix=f"{self._name(node)}/",
        )
        return inner.graph(b, function.graph, [*inputs, *[None] * (len(function.inputs) - len(inputs))])

    def _node(self, b: Builder, node: ir.Node) -> Sequence[ir.Value]:
        op = op_of(node)
        if op == "Constant":
            return [self._constant_node(b, node)]
        inputs = [self._operand(value, node) for value in node.inputs]
        if function := self.functions.get(node.op_identifier()):
            return self.call(b, function, node, inputs)
        given: dict[str, Any] = dict(self._attributes(node))
        schema = schema_of(op, self.opset)
        if schema:
            _check_form(node, schema, inputs, given)
        for name, each in given.items():
            if each.type == ir.AttributeType.GRAPH:
                given[name] = self._subgraph(b, each.value)
        count = len(node.outputs)
        while count > 1 and not node.outputs[count - 1].name and not node.outputs[count - 1].uses() and schema:
            count -= 1
        b.name, earlier = self._name(node), len(b.created)
        if schema is None:
            results = b.ops(op, count, inputs, given, declared=node.outputs)
        else:
            results = upgrade(b, op, self.opset, count, inputs, given)
        keep_marks(node, results[0])
        for made in b.created[earlier:] if SOURCES in node.metadata_props else ():
            b.program.sources[made] = node.metadata_props[SOURCES].split("\n")
        for old, new in zip(node.outputs, results):
            if old.name and new.producer() is not None and not self.prefix:
                new.name = old.name
        return results

    def _subgraph(self, b: Builder, graph: ir.Graph) -> ir.Graph:
        types = [value.type for value in fed_inputs(graph)]
        return b.subgraph(types, lambda inner, *inputs: self.graph(inner, graph, inputs))

    def _name(self, node: ir.Node) -> str:
        return self.prefix + node_name(node)

    def _operand(self, value: ir.Value | None, reader: ir.Node | str) -> ir.Value | None:
        if value is not None and value not in self.values:
            where = reader if isinstance(reader, str) else f'{op_of(reader)} "{node_name(reader)}"'
            raise UsageError(f'{where} reads "{value.name}", which nothing computes')
        return None if value is None else self.values[value]

    def _attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        resolved = {}
        for name, each in node.attributes.items():
            if not each.is_ref():
                resolved[name] = each
            elif (argument := self.arguments.get(each.ref_attr_name or "")) is not None:
                resolved[name] = ir.Attr(name, argument.type, argument.value)
        return resolved

    def _constant_node(self, b: Builder, node: ir.Node) -> ir.Value:
        given = self._attributes(node)
        if len(given) != 1:
            raise UsageError(f"{describe(node)} must have one value")
        ((name, each),) = given.items()
        if name in _CONSTANT_TYPES:
            return b.constant(np.array(each.value, _CONSTANT_TYPES[name].numpy()))
        is_tensor = each.type == ir.AttributeType.TENSOR  # PyTorch gives the `value` of a text argument as a string
        return self._constant(b, each.value if is_tensor else ir.tensor(each.value), node.outputs[0].name)

    def _constant(self, b: Builder, tensor: ir.TensorProtocol | None, name: str | None) -> ir.Value:
        if tensor is None:
            raise UsageError(f'initializer "{name}" has no value')
        try:
            return b.program.constants.of_tensor(tensor, name)
        except ValueError as error:
            raise UsageError(f'tensor "{name}" is damaged: {one_line(error)}') from None


def node_name(node: ir.Node) -> str:
    # onnx-ir names a nameless node after its type, which says less than the tensor that it computes.
    unnamed = not node.name or node.name.startswith(f"node_{node.op_type}_")
    return (node.outputs[0].name if node.outputs and unnamed else None) or node.name or node.op_type


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """An input that has an initializer is a constant: TensorRT cannot override it."""
    return [value for value in graph.inputs if not value.is_initializer()]


def _in_order(graph: ir.Graph) -> list[ir.Node]:
    """The nodes with each after those that it reads, as some tools do not save them."""
    ordered: dict[ir.Node, None] = {}
    for root in graph:
        path, on_path = [(root, iter(_sources(root, graph)))], {root}
        while path and root not in ordered:
            node, sources = path[-1]
            source = next((each for each in sources if each not in ordered), None)
            if source is None:
                ordered[node] = None
                on_path.remove(path.pop()[0])
            elif source in on_path:
                raise UsageError(f"the graph has a cycle through {describe(source)}")
            else:
                path.append((source, iter(_sources(source, graph))))
                on_path.add(source)
    return list(ordered)


def _sources(node: ir.Node, graph: ir.Graph) -> list[ir.Node]:
    read = list(node.inputs)
    for each in node.attributes.values():
        if each.type == ir.AttributeType.GRAPH and each.value is not None:
            read += [*each.value.outputs, *(value for inner in each.value.all_nodes() for value in inner.inputs)]
    return [source for value in read if value is not None and (source := value.producer()) and source.graph is graph]


def _check_form(node: ir.Node, schema: Schema, inputs: Sequence[ir.Value | None], given: Mapping[str, ir.Attr]) -> None:
    problem = None
    if len(inputs) not in schema.input_count or len(node.outputs) not in schema.output_count:
        problem = f"cannot have {len(inputs)} inputs and {len(node.outputs)} outputs"
    elif absent := [i for i, value in enumerate(inputs) if value is None and not schema.input(i).optional]:
        problem = f"lacks its input {schema.input(absent[0]).name}"
    elif missing := schema.required - given.keys():
        problem = f"lacks its attribute {min(missing)}"
    elif wrong := [name for name, each in given.items() if schema.attribute_types.get(name) != each.type]:
        problem = f"cannot have an attribute {wrong[0]} of type {given[wrong[0]].type.name}"
    elif odd := [name for name, each in given.items() if not _is_choice(node.op_type, name, each)]:
        problem = f'cannot have {odd[0]}="{given[odd[0]].value}"'
    if problem:
        raise UsageError(f'the model is not valid ONNX: {node.op_type} "{node_name(node)}" {problem}')


def _is_choice(op: str, name: str, given: ir.Attr) -> bool:
    choices = _CHOICES.get(f"{op}.{name}")
    return choices is None or given.value in choices.split()
