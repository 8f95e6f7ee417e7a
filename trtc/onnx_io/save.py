"""Serializing a model, wherever its weights are stored and however large they are."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import BinaryIO, cast

import onnx
import onnx_ir as ir

from trtc.onnx_io.external import Stored, external_tensors, replace_external
from trtc.onnx_io.wire import field_header

_MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit on a file, less room for the graph
_MIN_EXTERNAL_BYTES = 1024


def save_model(model: ir.Model, path: Path) -> None:
    """One file if it fits in one, and otherwise the weights beside it in `<name>.data`."""
    if is_large(model):
        save_apart(model, path)
    else:
        with path.open("wb") as file:
            _stream(model, file)


def save_apart(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=_MIN_EXTERNAL_BYTES)


def is_large(model: ir.Model) -> bool:
    return weight_bytes(model) > _MAX_INLINE_BYTES


def weight_bytes(model: ir.Model) -> int:
    weights = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in weights if tensor is not None)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with its weights inside, wherever they were stored."""
    if external_tensors(model):
        model = model.clone()
        replace_external(
            model, lambda each: ir.LazyTensor(lambda: Stored(each), each.dtype, each.shape, name=each.name)
        )
    return ir.to_proto(model)


def _stream(model: ir.Model, file: BinaryIO) -> None:
    """Write the weights straight from where they are stored: one protobuf would copy each of them three times.

    A field's place in a protobuf is free, so the weights can come last, each with its bytes at the end.
    """
    graph = model.graph
    weights = [(name, value.const_value) for name, value in graph.initializers.items() if value.const_value is not None]
    view = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, name=graph.name, opset_imports=graph.opset_imports)
    bare = copy.copy(model)
    bare.graph = cast(ir.Graph, view)  # a view serializes as a graph does
    proto = ir.serde.serialize_model(bare)
    structure = proto.graph.SerializeToString()
    proto.ClearField("graph")

    headers = [_tensor_header(name, tensor) for name, tensor in weights]
    length = len(structure) + sum(map(len, headers)) + sum(tensor.nbytes for _, tensor in weights)
    file.write(proto.SerializeToString() + field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + structure)
    for header, (_, tensor) in zip(headers, weights):
        file.write(header)
        tensor.tofile(file) if isinstance(tensor, (ir.LazyTensor, ir.ExternalTensor)) else file.write(tensor.tobytes())


def _tensor_header(name: str, tensor: ir.TensorProtocol) -> bytes:
    described = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy()).SerializeToString()
    described += field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
    return field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(described) + tensor.nbytes) + described
