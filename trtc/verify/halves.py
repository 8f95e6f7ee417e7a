"""A float16 model with no rounding inside it.

On a CPU, onnxruntime computes most float16 operators in float32, and rounds only where the casts that it inserts do not
cancel. So dropping even an idle Cast moves the places that round. With none left, two right models agree again.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def has_halves(model: ir.Model) -> bool:
    values = (*model.graph.inputs, *model.graph.initializers.values())
    return any(value.dtype == F16 for value in values)


def in_single_precision(model: ir.Model) -> ir.Model:
    """A copy that computes in float32, and takes and gives the same types as before."""
    copy = model.clone()
    main = copy.graph
    inputs = [value for value in main.inputs if value.dtype == F16 and not value.is_initializer()]
    outputs = [(index, value) for index, value in enumerate(main.outputs) if value.dtype == F16 and value.producer()]
    for graph in copy.graphs():
        for node in graph:
            node.attributes.update({name: _widened(each) for name, each in node.attributes.items()})
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            if value.const_value is not None:
                value.const_value = _widened_tensor(value.const_value)
            if value.type == ir.TensorType(F16) and value not in inputs:
                value.type = ir.TensorType(F32)
    for value in inputs:
        readers, cast = value.uses(), _cast(value, F32, f"{value.name}.trtc.wide")
        main.insert_before(main[0], cast)
        for reader, position in readers:
            reader.replace_input_with(position, cast.outputs[0])
    for index, value in outputs:
        name, value.name = value.name, f"{value.name}.trtc.wide"
        main.append(cast := _cast(value, F16, name))
        main.outputs[index] = cast.outputs[0]
    return copy


def _cast(value: ir.Value, dtype: ir.DataType, name: str | None) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=f"{name}.trtc.cast")


def _widened(attribute: ir.Attr) -> ir.Attr:
    if attribute.type == ir.AttributeType.TENSOR:
        return ir.AttrTensor(attribute.name, _widened_tensor(attribute.value))
    is_half = attribute.name in _TYPE_ATTRIBUTES and attribute.value == F16
    return ir.AttrInt64(attribute.name, int(F32)) if is_half else attribute


def _widened_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != F16:
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.tensor(tensor.numpy().astype(np.float32)), F32, shape, name=tensor.name)
