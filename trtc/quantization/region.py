"""The nodes that TensorRT fuses into INT8 layers. They are float32 in the graph, and no precision is set on them."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from trtc.ir.nodes import INT8_LAYER, SMOOTHING, producer


def int8_layers(graph: ir.Graph) -> dict[str, list[ir.Node]]:
    """By the name of each INT8 Conv or MatMul: that node, and those fused into it, in graph order."""
    layers: dict[str, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if INT8_LAYER in node.metadata_props:
            layers[node.metadata_props[INT8_LAYER]].append(node)
    return dict(layers)


def unconstrained(graph: ir.Graph) -> set[str]:
    """The names of the nodes that a float32 precision constraint would keep from running in INT8."""
    return {
        node.name or ""
        for node in graph
        if {INT8_LAYER, SMOOTHING} & node.metadata_props.keys()
        or any(producer(x, "DequantizeLinear") for x in node.inputs)
    }
