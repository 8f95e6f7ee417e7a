"""One view of the weights and the bias of a Conv, a Gemm or a MatMul."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.ir.nodes import attribute, constant_of, operand, operands, use_count
from trtc.support.arrays import Array

STEPS = 127


def output_axis(layer: ir.Node) -> int:
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB") else 1


def grouped(layer: ir.Node, weights: Array | None = None) -> Array:
    """As [groups, outputs, inputs, taps]."""
    weights = known(constant_of(layer.inputs[1])) if weights is None else weights
    weights, groups = weights.T if output_axis(layer) else weights, attribute(layer, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def by_input(layer: ir.Node, factors: Array, weights: Array | None = None) -> Array:
    """The weights, with those of each input channel multiplied by its factor."""
    weights = known(constant_of(layer.inputs[1])) if weights is None else weights
    if output_axis(layer):
        return np.asarray(weights * factors[:, None])
    view = grouped(layer, weights)
    return np.asarray(view * factors.reshape(len(view), 1, -1, 1)).reshape(weights.shape)


def applied(layer: ir.Node, weights: Array | None, channels: Array) -> Array:
    """What each output channel sums to, for an input that has these values everywhere."""
    summed = grouped(layer, weights).sum(3)
    return np.asarray(summed @ channels.reshape(len(summed), -1, 1)).ravel()


def weight_scales(layer: ir.Node, weights: Array) -> Array:
    peaks = np.abs(grouped(layer, weights)).max((2, 3)).ravel()
    # TensorRT may multiply scales in fp16's range, so a dead channel's is not next to nothing.
    return np.asarray(np.maximum(peaks, max(float(peaks.max()), 1e-20) * 2.0**-16) / STEPS, np.float32)


def rounded(values: Array, scale: Array | float) -> Array:
    """What QuantizeLinear and then DequantizeLinear give."""
    steps = values / scale
    return np.asarray(np.multiply(np.clip(np.rint(steps, out=steps), -STEPS - 1, STEPS, out=steps), scale, out=steps))


def rounded_weights(layer: ir.Node, weights: Array, scales: Array) -> Array:
    return rounded(weights, scales.reshape(-1, *[1] * (weights.ndim - 1 - output_axis(layer))))


def bias_of(layer: ir.Node) -> tuple[ir.Node, int] | None:
    """The node and the operand that hold a constant for each output channel. A MatMul's is in the Add after it."""
    node, index, (result,) = layer, 2, layer.outputs
    if layer.op_type == "MatMul" and use_count(result) == 1 and result.consumers()[0].op_type == "Add":
        node = result.consumers()[0]
        index = 1 - operands(node).index(result)
    bias = constant_of(operand(node, index))
    return (node, index) if bias is not None and bias.ndim and bias.size == bias.shape[-1] > 1 else None
