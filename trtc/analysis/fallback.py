"""Facts for operators that have no inference function: from ONNX's own inference, or from what the file declares."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from trtc.analysis.context import NotInferable, Site
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import op_of
from trtc.ir.schema import schema_of
from trtc.ir.traits import RECURRENT

_MAX_PASSED_CONSTANT = 1024  # elements
# Where ONNX's inference objects to a rank, onnxruntime fails too.
_STRICT_ABOUT_RANK = frozenset(
    {*RECURRENT, "AveragePool", "Concat", "Conv", "ConvTranspose", "Gemm", "MaxPool", "Transpose"}
)


def declared_fact(value: ir.Value) -> Fact:
    return Fact(value.dtype or UNDEFINED, is_tensor=value.type is None or isinstance(value.type, ir.TensorType))


def implied_dtype(site: Site, index: int) -> ir.DataType:
    """The type of a result that the schema fixes, or ties to an operand."""
    schema = schema_of(op_of(site.node))
    if schema is None:
        return UNDEFINED
    result = schema.output(index)
    if len(result.dtypes) == 1:
        return next(iter(result.dtypes))
    for position, value in enumerate(site.node.inputs):
        if value is not None and schema.input(position).type_name == result.type_name:
            return site[position].dtype
    return UNDEFINED


def infer_with_onnx(site: Site) -> list[Fact]:
    node = site.node
    schema = schema_of(op_of(node))
    if schema is None:
        return [_declared_result(site, value) for value in node.outputs]
    if any(fact.dtype == UNDEFINED for fact in site.facts):
        raise NotInferable

    names: dict[Dim, str] = {}
    types, constants = {}, {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        fact = site[index]
        shape = [d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in fact.shape or ()]
        tensor = onnx.helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else shape)
        types[f"i{index}"] = tensor if fact.is_tensor else onnx.helper.make_sequence_type_proto(tensor)
        if value.const_value is not None and value.const_value.size <= _MAX_PASSED_CONSTANT:
            constants[f"i{index}"] = ir.serde.serialize_tensor(value.const_value)
    proto = _node_proto(node)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema.onnx, proto, types, constants)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        raise NotInferable from None
    by_name = {name: dim for dim, name in names.items()}
    return [_from_type(site, inferred[name], by_name) if name in inferred else Fact() for name in proto.output]


def refuses_ranks(site: Site, opset: int) -> bool:
    """Whether the node, as `opset` defines it, fails on any operands of these ranks."""
    node, schema = site.node, schema_of(op_of(site.node), opset)
    if schema is None or node.op_type not in _STRICT_ABOUT_RANK:
        return False
    if any(fact.dtype == UNDEFINED or fact.rank is None for fact in site.facts):
        return False
    types = {
        f"i{index}": onnx.helper.make_tensor_type_proto(site[index].dtype, [None] * len(site.shape(index)))
        for index in range(len(node.inputs))
        if site.has(index)
    }
    try:
        onnx.shape_inference.infer_node_outputs(schema.onnx, _node_proto(node), types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return isinstance(error, onnx.shape_inference.InferenceError)
    return False


def _node_proto(node: ir.Node) -> onnx.NodeProto:
    inputs = ["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, [f"o{index}" for index in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(each) for each in node.attributes.values())
    return proto


def _from_type(site: Site, proto: onnx.TypeProto, by_name: dict[str, Dim]) -> Fact:
    if not proto.HasField("tensor_type"):
        container = ir.serde.deserialize_type_proto_for_type(proto)
        return Fact(container.dtype or UNDEFINED, is_tensor=False) if container else Fact()
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return Fact(ir.DataType(tensor.elem_type))
    # Only a short vector of integers can hold sizes; any other operand gives nothing but its shape.
    causes = [fact for fact in site.facts if fact.content is not None]
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") else by_name.get(dim.dim_param) or site.unknown(*causes)
        for dim in tensor.shape.dim
    )
    return Fact(ir.DataType(tensor.elem_type), shape)


def _declared_result(site: Site, value: ir.Value) -> Fact:
    fact = declared_fact(value)
    if value.shape is None or not fact.is_tensor:
        return fact
    # Only its declaration says anything of this result, so here equal names are taken for equal sizes.
    for dim in value.shape:
        site.analysis.namesakes.trust(str(dim))
    inputs = {symbol.name: symbol.dim for symbol in site.analysis.homes if symbol.is_input and symbol.is_size}
    sizes = (d if isinstance(d, int) and d >= 0 else inputs.get(str(d)) or site.unknown() for d in value.shape)
    return Fact(fact.dtype, tuple(sizes))
