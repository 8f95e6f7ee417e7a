"""Writing a program as an ONNX model, at an opset that its target reads correctly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import onnx
import onnx_ir as ir

from trtc.analysis import dims
from trtc.errors import TrtcError
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import (
    READ_BACK,
    SOURCES,
    attribute,
    constant_of,
    describe,
    is_anchor,
    op_of,
    operand,
    operands,
    subgraphs,
    use_count,
    walk,
)
from trtc.ir.schema import CANONICAL_OPSET, is_default, schema_of
from trtc.ir.traits import RANDOM_OPS
from trtc.onnx_io.emit_subgraphs import mark_branch_edges
from trtc.onnx_io.external import Stored
from trtc.rewrite.program import Program
from trtc.targets.opsets import GRID_SAMPLE_RENAMED_IN, OLD_GRID_SAMPLE_MODES, still_attributes, why_inexpressible

_BASE_OPSET = 17  # for a program with no target: the oldest that has every common operator
_LAST_RANDOM_OPSET = 21  # for which onnxruntime has the random operators


@attrs.frozen
class Part:
    """One stage or subgraph, with its inputs and outputs by name."""

    inputs: dict[str, ir.Value]
    nodes: list[ir.Node]
    outputs: dict[str, ir.Value]
    sizes: list[str]  # the outputs that the host reads

    def all_nodes(self) -> list[ir.Node]:
        return [*self.nodes, *(each for node in self.nodes for graph in subgraphs(node) for each in walk(graph))]


def emit(program: Program) -> ir.Model:
    """A model that shares the program's weights."""
    program.refresh()
    graph = program.graph
    inputs, outputs = ({value.name or "": value for value in side} for side in (graph.inputs, graph.outputs))
    return emit_part(program, Part(inputs, list(graph), outputs, []))


def emit_part(program: Program, part: Part) -> ir.Model:
    """The model of one stage."""
    emitter = _Emitter(program, part.all_nodes(), reserved=[*part.inputs, *part.outputs])
    return emitter.model(emitter.graph(program.graph.name, part))


def emit_node(program: Program, node: ir.Node) -> ir.Model:
    """A model of just this node, whose operands are constants."""
    emitter = _Emitter(program, [node])
    graph = ir.Graph([], [], nodes=[emitter.node(node, keep_unused=True)], name="node")
    for index, value in enumerate(node.outputs):
        emitter.expose(graph, value, f"result{index}")
    return emitter.model(graph)


def _choose_opset(program: Program, nodes: list[ir.Node]) -> int:
    """The target's opset. An illegal node, as in a program that is only partly compiled, may need a later one."""
    opset = program.target.opset if program.target else _BASE_OPSET
    if any(node.op_type in RANDOM_OPS for node in nodes):
        opset = min(opset, _LAST_RANDOM_OPSET)
    for node in nodes:
        if schema_of(op_of(node)) is None:
            continue
        while reason := why_inexpressible(node, opset, program.fact):
            opset += 1
            if opset > CANONICAL_OPSET:
                raise TrtcError(f"{describe(node)} is not valid ONNX: {reason}")
    return opset


class _Emitter:
    def __init__(self, program: Program, nodes: list[ir.Node], reserved: Iterable[str] = ()) -> None:
        self._program = program
        self._opset = _choose_opset(program, nodes)
        self._values: dict[ir.Value, ir.Value] = {}
        self._weights: list[ir.Value] = []
        self._domains: set[str] = set()
        self._names = dict.fromkeys(reserved, 0)
        self._node_names: dict[str, int] = {}
        self._dim_names: dict[dims.Dim, str] = {}

    def model(self, graph: ir.Graph) -> ir.Model:
        source, target = self._program.source, self._program.target
        if target and not all(release.rtx for release in target.releases):
            mark_branch_edges(graph)
        for weight in self._weights:
            graph.register_initializer(weight)
        graph.opset_imports.update(
            {"": self._opset} | {d: source.opset_imports.get(d, 1) for d in sorted(self._domains)}
        )
        return ir.Model(
            graph,
            ir_version=max(onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self._opset)]), 7),
            producer_name="trtc",
            domain=source.domain,
            model_version=source.model_version,
            doc_string=source.doc_string,
            metadata_props=dict(source.metadata_props),
        )

    def _subgraph(self, source: ir.Graph) -> ir.Graph:
        inputs = {_unique(self._names, "input"): value for value in source.inputs}
        outputs = {_unique(self._names, "output"): value for value in source.outputs}
        return self.graph(source.name, Part(inputs, list(source), outputs, []))

    def graph(self, name: str | None, part: Part) -> ir.Graph:
        self._values.update({value: self._typed(value, each) for each, value in part.inputs.items()})
        graph = ir.Graph([self._values[value] for value in part.inputs.values()], [], nodes=[], name=name)
        for counter in filter(self._is_counter, part.inputs.values()):
            self._read_as_scalar(counter, graph)
        for node in part.nodes:
            if op_of(node) == READ_BACK:
                self._values[node.outputs[0]] = self._value(operands(node)[0])
            elif not is_anchor(node):
                graph.append(self.node(node))
        for each, value in part.outputs.items():
            anchor = value.producer() if value.is_graph_output() else None
            self.expose(graph, operands(anchor)[0] if anchor else value, each, value)
        return graph

    def expose(self, graph: ir.Graph, value: ir.Value, name: str | None, declared: ir.Value | None = None) -> None:
        """Make `value` an output named `name`: by renaming it, unless it has another role."""
        result = self._value(value)
        is_nested = declared is not None and declared.graph in self._program.enclosing
        if result.name != name and (result.producer() is None or result.graph is not graph or result.is_graph_output()):
            copy = ir.Node("", "Identity", [result], name=self._node_name(name, is_nested))
            graph.append(copy)
            result = copy.outputs[0]
        typed = self._typed(declared or value, name)
        result.name, result.type, result.shape = name, typed.type, typed.shape
        graph.outputs.append(result)

    def node(self, node: ir.Node, keep_unused: bool = False) -> ir.Node:
        op = op_of(node)
        inputs, given = list(node.inputs), dict(node.attributes)
        count = len(node.outputs)
        if schema := schema_of(op, self._opset):
            self._lower(node, inputs, given)
            fewest = count if keep_unused or "training_mode" in given else 1
            while count > fewest and schema.output(count - 1).optional and not use_count(node.outputs[count - 1]):
                count -= 1
        elif node.domain:
            self._domains.add(node.domain)
        for name, each in given.items():
            if each.type == ir.AttributeType.GRAPH:
                given[name] = ir.AttrGraph(name, self._subgraph(each.value))
            elif isinstance(each.value, ir.ExternalTensor):
                given[name] = ir.AttrTensor(name, ir.Tensor(each.value.numpy()))
        while inputs and inputs[-1] is None and (schema is None or len(inputs) > schema.input_count.start):
            inputs.pop()
        outputs = [ir.Value(name=_unique(self._names, value.name)) for value in node.outputs[:count]]
        if schema is None:
            outputs = [self._typed(value, new.name) for value, new in zip(node.outputs, outputs)]
        self._values.update(zip(node.outputs, outputs))
        name, sources = self._node_name(node.name, node.graph in self._program.enclosing), self._program.sources[node]
        metadata = dict(node.metadata_props) | ({} if sources == (name,) else {SOURCES: "\n".join(sources)})
        return ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self._value(value) for value in inputs],
            [given[name] for name in sorted(given)],
            outputs=outputs,
            name=name,
            metadata_props=metadata or None,
        )

    def _node_name(self, wanted: str | None, is_nested: bool) -> str:
        """In a branch, NVIDIA's parser confuses two nodes if one's name begins the other's. Hence the end mark."""
        return _unique(self._node_names, wanted and wanted.replace(";", "")) + ";" * is_nested

    def _is_counter(self, value: ir.Value) -> bool:
        owner = self._program.analysis.owners.get(value.graph) if isinstance(value.graph, ir.Graph) else None
        return bool(owner and owner.op_type == "Loop" and value is attribute(owner, "body").inputs[0] and value.uses())

    def _read_as_scalar(self, counter: ir.Value, body: ir.Graph) -> None:
        """NVIDIA's parser gives a Loop's iteration number the shape [1]."""
        no_axes = self._value(self._program.constants.of_array(np.empty(0, np.int64)))
        scalar = ir.Value(name=_unique(self._names, "iteration"))
        name = self._node_name(scalar.name, is_nested=True)
        body.append(ir.Node("", "Reshape", [self._values[counter], no_axes], outputs=[scalar], name=name))
        self._values[counter] = scalar

    def _lower(self, node: ir.Node, inputs: list[ir.Value | None], given: dict[str, ir.Attr]) -> None:
        """Write a canonical node the way that this opset does."""
        op, schema = node.op_type, schema_of(node.op_type, self._opset)
        assert schema is not None
        values: dict[str, Any] = {name: attribute(node, name) for name in schema.defaults if name not in given}
        for moved in still_attributes(op, self._opset):
            if (array := constant_of(operand(node, moved.index))) is not None:
                inputs[moved.index] = None
                values[moved.attribute] = (array.ravel().tolist() or None) if moved.form == "ints" else array.item()
            elif op == "DFT":
                values["axis"] = -2
        if op == "GridSample" and self._opset < GRID_SAMPLE_RENAMED_IN:
            values["mode"] = OLD_GRID_SAMPLE_MODES.get(attribute(node, "mode"), attribute(node, "mode"))
        elif op in ("Conv", "ConvTranspose") and (weight := self._program.fact(operands(node)[1]).static_shape):
            values["kernel_shape"] = weight[2:]
        elif op == "Resize" and self._opset < 13:
            inputs[1:3] = [each or self._program.constants.of_array(np.empty(0, np.float32)) for each in inputs[1:3]]
        for name in [name for name in given if name not in schema.attribute_types or name in values]:
            del given[name]
        for name, value in values.items():
            if value is not None and not is_default(schema, name, value):
                given[name] = ir.convenience.convert_attribute(name, value, schema.attribute_types[name])

    def _value(self, value: ir.Value) -> ir.Value:
        if value not in self._values:
            assert value.const_value is not None, f"{value.name} is read before it is computed"
            name = _unique(self._names, value.name or "constant")
            self._values[value] = ir.Value(name=name, const_value=_renamed(value.const_value, name))
            self._weights.append(self._values[value])
        return self._values[value]

    def _typed(self, value: ir.Value, name: str | None) -> ir.Value:
        fact = self._program.fact(value)
        if fact.dtype == UNDEFINED or not fact.is_tensor:
            container = ir.SequenceType(ir.TensorType(fact.dtype)) if fact.dtype != UNDEFINED else None
            return ir.Value(name=name, type=value.type or container, shape=value.shape)
        shape = value.shape if fact.shape is None else ir.Shape([self._dim(dim) for dim in fact.shape])
        return ir.Value(name=name, type=ir.TensorType(fact.dtype), shape=shape)

    def _dim(self, dim: dims.Dim) -> int | str:
        """Axes get the same name only if they are the same size, since TensorRT takes the names at their word."""
        if isinstance(dim, int):
            return dim
        symbol = dims.as_symbol(dim)
        if symbol is not None and symbol.is_input and symbol.is_size:
            return symbol.name
        if dim not in self._dim_names:
            taken = dict.fromkeys([*map(str, self._program.inputs.symbols), *self._dim_names.values()], 0)
            self._dim_names[dim] = _unique(taken, "size")
        return self._dim_names[dim]


def _unique(taken: dict[str, int], wanted: str | None) -> str:
    name = base = wanted or "value"
    while name in taken:
        taken[base] += 1
        name = f"{base}_{taken[base]}"
    taken[name] = 0
    return name


def _renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """The same storage under another name: serializing renames a tensor, and this one may be the user's."""
    if isinstance(tensor, ir.ExternalTensor):
        stored = Stored(tensor)
        stored.name = name
        return stored
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy().astype(np.bytes_), name=name)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=name)
