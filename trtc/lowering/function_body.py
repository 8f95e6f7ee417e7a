"""Decomposing an operator into the function body by which ONNX defines it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.errors import UsageError, one_line
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import op_of, use_count
from trtc.ir.schema import CANONICAL_OPSET, Schema, schema_of
from trtc.onnx_io.lift_nodes import Lifter
from trtc.rewrite.builder import Builder, Decline

_CANCELS = "takes the variance as a difference of two large sums, which loses precision"
_UNFAITHFUL = {
    "Bernoulli": "draws 1 with the probability of 0",
    "GroupNormalization": _CANCELS,
    "LayerNormalization": _CANCELS,
    "Range": "is a loop whose length depends on data",
    "ReduceLogSumExp": "overflows for large elements",
    "Softplus": "overflows for large elements",
}


def inline_body(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    """The node's results, built as ONNX defines them. None if it has no body; declines if the body will not do."""
    schema = schema_of(op_of(node))
    if schema is None or not schema.has_body:
        return None
    if flaw := _UNFAITHFUL.get(node.op_type):
        raise Decline(f"ONNX's body for it {flaw}")
    used = [index for index, value in enumerate(node.outputs) if index == 0 or use_count(value)]
    given = {
        name: ir.convenience.convert_attribute(name, value, schema.attribute_types[name])
        for name, value in schema.defaults.items()
    } | dict(node.attributes)
    call = ir.Node(
        "",
        node.op_type,
        [value and ir.Value(name=f"input{index}") for index, value in enumerate(node.inputs)],
        list(given.values()),
        outputs=[ir.Value(name=f"output{index}" if index in used else "") for index in range(used[-1] + 1)],
        name=node.name,
    )
    body = _body(schema, call, [b.fact(value) if value else None for value in node.inputs])
    body.output[:] = [body.output[index] for index in used]
    try:
        results = Lifter(CANONICAL_OPSET).call(b, ir.serde.deserialize_function(body), call, node.inputs)
    except UsageError as error:
        raise Decline(f"ONNX's body for it is not valid: {one_line(error)}") from None
    by_index = dict(zip(used, results))
    return [by_index.get(index) for index in range(len(node.outputs))]


def _body(schema: Schema, call: ir.Node, facts: Sequence[Fact | None]) -> onnx.FunctionProto:
    """The oldest version of the body: newer ones compute in float64, which no TensorRT has."""
    definition = schema.onnx
    if definition.has_function:
        return onnx.FunctionProto.FromString(
            definition.get_function_with_opset_version(min(definition.function_opset_versions))
        )
    if any(fact and fact.dtype == UNDEFINED for fact in facts):
        raise Decline("an operand's type is unknown")
    try:
        body = definition.get_context_dependent_function_with_opset_version(
            min(definition.context_dependent_function_opset_versions),
            ir.serde.serialize_node(call).SerializeToString(),
            [_type_of(fact).SerializeToString() for fact in facts],
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise Decline(f"ONNX has no body for this form of it: {one_line(error)}") from None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Decline("ONNX has no body for this form of it")
    return function


def _type_of(fact: Fact | None) -> onnx.TypeProto:
    if fact is None:
        return onnx.TypeProto()
    shape = None if fact.shape is None else [size if isinstance(size, int) else None for size in fact.shape]
    tensor = onnx.helper.make_tensor_type_proto(fact.dtype, shape)
    return tensor if fact.is_tensor else onnx.helper.make_sequence_type_proto(tensor)
