"""Holding a weakly typed release to the graph's types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from trtc.backend.tensorrt.api import Api, Layer, reads_type
from trtc.support.onnx_types import F16, I8

if TYPE_CHECKING:
    import onnx_ir as ir

# Layers that compute nothing, and that refuse a precision.
_PLUMBING = ("SHAPE", "TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT", "CONDITION", "CONDITIONAL_INPUT",
             "CONDITIONAL_OUTPUT", "IDENTITY", "CAST", "QUANTIZE", "DEQUANTIZE")  # fmt: skip


def obey_types(api: Api, network: Any, config: Any, dtypes: set[ir.DataType]) -> None:
    """Have the builder use the graph's narrow `dtypes` where the graph does, and nowhere else."""
    if api.is_strongly_typed:
        return
    trt = api.trt
    if I8 in dtypes:
        config.set_flag(trt.BuilderFlag.INT8)
    if F16 in dtypes:
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        # All is read before anything is set, since each change makes TensorRT infer the network again.
        for layer, gives_floats in [(x, x.get_output(0).dtype == trt.float32) for x in _float32_layers(trt, network)]:
            layer.precision = trt.float32
            if gives_floats:
                layer.set_output_type(0, trt.float32)


def allow_fp16_anywhere(api: Api, config: Any, dtypes: set[ir.DataType]) -> None:
    if api.has_precision_flags:
        config.set_flag(api.trt.BuilderFlag.FP16)
        if I8 in dtypes:
            config.set_flag(api.trt.BuilderFlag.INT8)


def _float32_layers(trt: Any, network: Any) -> Iterator[Layer]:
    """Until the build every float tensor reads as float32, so fp16 is followed from where it enters."""
    halves = {each.name for each in map(network.get_input, range(network.num_inputs)) if each.dtype == trt.float16}
    for layer in network:
        if _gives_fp16(trt, layer, halves):
            outputs = map(layer.get_output, range(layer.num_outputs))
            halves.update(each.name for each in outputs if each.dtype in (trt.float16, trt.float32))
        elif layer.type.name not in _PLUMBING and reads_type(layer, trt.float32):
            yield layer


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
