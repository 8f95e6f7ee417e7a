"""Writing a model with its weights inside, straight from where they are stored.

Serializing it as one protobuf would copy every weight three times.
"""

from __future__ import annotations

import copy
from typing import BinaryIO

import onnx
import onnx_ir as ir

_LENGTH_DELIMITED = 2


def write_model(model: ir.Model, file: BinaryIO) -> None:
    """A field's place in a protobuf is free, so the weights can come last, each with its bytes at the end."""
    graph = model.graph
    weights = [
        (value.name, value.const_value) for value in graph.initializers.values() if value.const_value is not None
    ]
    view = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, name=graph.name, opset_imports=graph.opset_imports)
    proto = onnx.ModelProto()
    ir.serde.serialize_model_into(proto, _with_graph(model, view))
    structure = proto.graph.SerializeToString()
    proto.ClearField("graph")

    headers = [_tensor_header(name or "", tensor) for name, tensor in weights]
    length = len(structure) + sum(map(len, headers)) + sum(tensor.nbytes for _, tensor in weights)
    file.write(proto.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + structure)
    for header, (_, tensor) in zip(headers, weights):
        file.write(header)
        tensor.tofile(file) if isinstance(tensor, (ir.LazyTensor, ir.ExternalTensor)) else file.write(tensor.tobytes())


def _with_graph(model: ir.Model, graph: ir.GraphView) -> ir.Model:
    bare = copy.copy(model)
    bare.graph = graph  # type: ignore[assignment]
    return bare


def _tensor_header(name: str, tensor: ir.TensorProtocol) -> bytes:
    described = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy()).SerializeToString()
    described += _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
    return _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(described) + tensor.nbytes) + described


def _field(number: int, length: int) -> bytes:
    """What comes before a field of `length` bytes."""
    start = bytearray([number << 3 | _LENGTH_DELIMITED])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])
