"""An operator that ONNX does not define is looked up in TensorRT's plugin registry, as NVIDIA's parser does."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from trtc.backend.tensorrt.api import Tensor
from trtc.backend.tensorrt.network import PLUGIN, Network, Result, converts
from trtc.ir.dtypes import I32, I64
from trtc.ir.nodes import attribute
from trtc.rewrite.builder import Builder, Decline
from trtc.support.arrays import Array
from trtc.targets.limits.shapes import plugin_shape_operands

_FIELD_TYPES = {
    "FLOAT16": "f2",
    "FLOAT32": "f4",
    "FLOAT64": "f8",
    "INT8": "i1",
    "INT16": "i2",
    "INT32": "i4",
    "INT64": "i8",
}
# NVIDIA's own plugins that take no int64.
_INT32_ONLY = frozenset(
    """CustomEmbLayerNormPluginDynamic CustomQKVToContextPluginDynamic EfficientNMS_Explicit_TF_TRT
    EfficientNMS_Implicit_TF_TRT EfficientNMS_ONNX_TRT EfficientNMS_TRT MultiscaleDeformableAttnPlugin_TRT
    PillarScatterPlugin ROIAlign_TRT ScatterND VoxelGeneratorPlugin""".split()  # noqa: SIM905
)


@converts(PLUGIN)
def plugin(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    version = str(attribute(node, "plugin_version", "1"))
    registry = net.trt.get_plugin_registry()
    find = registry.get_creator if hasattr(registry, "get_creator") else registry.get_plugin_creator
    creator = find(node.op_type, version, attribute(node, "plugin_namespace", ""))
    if creator is None and node.domain:
        net.api.errors.clear()  # the registry logs a miss as an error
        creator = find(node.op_type, version, node.domain)
    if creator is None:
        raise Decline(f"no plugin {node.op_type} of version {version} is registered; give its --plugin-library")
    # The fields only point to these arrays.
    arrays = [
        (each, _data(node.attributes[each.name], each))
        for each in creator.field_names or ()
        if each.name in node.attributes
    ]
    fields = net.trt.PluginFieldCollection([net.trt.PluginField(each.name, data, each.type) for each, data in arrays])
    is_v3 = isinstance(creator, getattr(net.trt, "IPluginCreatorV3One", ()))
    kind = "plugin_v3" if is_v3 else "plugin_v2"
    if not hasattr(net.definition, f"add_{kind}"):
        raise Decline("its Python API has no plugin layers; try --parser")
    made = creator.create_plugin(node.name, fields, *([net.trt.TensorRTPhase.BUILD] if is_v3 else []))
    if made is None:
        raise Decline("the plugin refuses the node's attributes")
    net.borrowed += [made, arrays]
    tensors, marked = [_input(net, b, node, value) for value in node.inputs], plugin_shape_operands(node)
    data = [tensor for index, tensor in enumerate(tensors) if index not in marked]
    layer = net.layer(kind, *([data, [tensors[index] for index in marked]] if is_v3 else [tensors]), made)
    if layer.num_outputs < len(node.outputs):
        raise Decline(f"the plugin has {layer.num_outputs} outputs, and the node has {len(node.outputs)}")
    return [layer.get_output(index) for index in range(len(node.outputs))]


def _input(net: Network, b: Builder, node: ir.Node, value: ir.Value | None) -> Tensor:
    """An omitted input keeps its place, as a null pointer."""
    if value is None:
        return None
    return net.cast(net[value], I64, I32) if node.op_type in _INT32_ONLY and b.fact(value).dtype == I64 else net[value]


def _data(given: ir.Attr, field: Any) -> Array:
    if given.type == ir.AttributeType.STRING:
        text = given.value if isinstance(given.value, bytes) else given.value.encode()
        return np.frombuffer(text + b"\0", np.int8)[:-1]  # terminated, for a plugin that ignores the length
    if field.type.name not in _FIELD_TYPES:
        raise Decline(f'the plugin\'s field "{field.name}" is of type {field.type.name}, and the attribute is not')
    value = given.value.numpy() if given.type == ir.AttributeType.TENSOR else given.value
    return np.ascontiguousarray(value, _FIELD_TYPES[field.type.name]).ravel()
