"""Holding a weakly typed release to the graph's types."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import attrs
import numpy as np

from trtc.backend.tensorrt.api import Api, Layer, reads_type
from trtc.support.onnx_types import F16, I8

# Layers that compute nothing, and that refuse a precision.
_PLUMBING = ("SHAPE", "TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT", "CONDITION", "CONDITIONAL_INPUT",
             "CONDITIONAL_OUTPUT", "IDENTITY", "CAST", "QUANTIZE", "DEQUANTIZE")  # fmt: skip


@attrs.frozen
class Types:
    entering: frozenset[int]  # the model, by ONNX's numbers
    in_int8: frozenset[str] = frozenset()  # nodes that are float32 only until TensorRT fuses them with their Q/DQ


def obey_types(api: Api, network: Any, config: Any, types: Types, pins_fp16: bool) -> None:
    """Have the builder use the graph's narrow types where the graph does, and nowhere else."""
    if api.is_strongly_typed:
        return
    trt = api.trt
    if I8 in types.entering:
        config.set_flag(trt.BuilderFlag.INT8)
    if F16 not in types.entering:
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    # All is read before anything is set, since each change makes TensorRT infer the network again.
    fused = _fused_with_int8(network, types.in_int8) if I8 in types.entering else ()
    narrow, wide = _by_precision(trt, network)
    # Myelin times a region in both precisions unless its MatMuls have one. On 8.6, pinning every layer does not build.
    matmuls = [each for each in narrow if pins_fp16 and each.type.name == "MATRIX_MULTIPLY"]
    for layer, gives_floats in [(x, x.get_output(0).dtype == trt.float32) for x in wide if x.name not in fused]:
        layer.precision = trt.float32
        if gives_floats:
            layer.set_output_type(0, trt.float32)
    for layer in matmuls:
        layer.precision = trt.float16


def allow_fp16_anywhere(api: Api, config: Any, types: Types) -> None:
    if api.has_precision_flags:
        config.set_flag(api.trt.BuilderFlag.FP16)
        if I8 in types.entering:
            config.set_flag(api.trt.BuilderFlag.INT8)


def _fused_with_int8(network: Any, nodes: Container[str]) -> set[str]:
    """The layers of these nodes. The parser names one of a node's layers, and leaves its Shuffles and bias unnamed."""
    names: set[str] = set()
    results: set[str] = set()
    shuffles: dict[str, str] = {}  # by their results
    for layer in network:
        given = [each.name for each in map(layer.get_input, range(layer.num_inputs)) if each is not None]
        kind, made = layer.type.name, [layer.get_output(at).name for at in range(layer.num_outputs)]
        is_unnamed = layer.name.startswith("(Unnamed Layer")
        is_named = layer.name in nodes or layer.name.rpartition("#")[0] in nodes
        if kind == "DEQUANTIZE" or is_named or (is_unnamed and kind not in _PLUMBING and results.intersection(given)):
            names.update([layer.name, *(shuffles[each] for each in given if each in shuffles)])
            results.update(made)
        elif kind == "SHUFFLE" and is_unnamed:
            shuffles[made[0]] = layer.name
    return names


def _by_precision(trt: Any, network: Any) -> tuple[list[Layer], list[Layer]]:
    """The layers in fp16, and those in float32. All read as float32 until the build, so fp16 is traced."""
    narrow, wide = [], []
    halves = {each.name for each in map(network.get_input, range(network.num_inputs)) if each.dtype == trt.float16}
    for layer in network:
        if _gives_fp16(trt, layer, halves):
            narrow.append(layer)
            outputs = map(layer.get_output, range(layer.num_outputs))
            halves.update(each.name for each in outputs if each.dtype in (trt.float16, trt.float32))
        elif layer.type.name not in _PLUMBING and reads_type(layer, trt.float32):
            wide.append(layer)
    return narrow, wide


def _gives_fp16(trt: Any, layer: Layer, halves: set[str]) -> bool:
    # The bindings give a layer its own class only as it is added.
    kind = layer.type.name
    if kind == "CONSTANT":
        layer.__class__ = trt.IConstantLayer
        return bool(getattr(layer.weights, "dtype", None) == np.float16)
    if kind == "CAST":
        layer.__class__ = trt.ICastLayer
        return bool(layer.to_type == trt.float16)
    if kind in ("IDENTITY", "FILL") and layer.output_type_is_set(0):
        return bool(layer.get_output_type(0) == trt.float16)
    return any(each is not None and each.name in halves for each in map(layer.get_input, range(layer.num_inputs)))
