"""Constant scales and shifts next to a convolution or a Gemm go into its weights."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32
from trtc.ir.nodes import FULL_PRECISION, attribute, constant_of, operand, producer, use_count
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import simplify
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MAX_COPIED = 1 << 20  # elements; a larger weight stays where it is stored, and TensorRT folds into it

_Affine: TypeAlias = "tuple[Array | float, Array | float]"  # x * scale + shift, each a number or one a channel


@simplify(
    "BatchNormalization",
    "Mul",
    "Div",
    "Add",
    "Sub",
    fed_by=_LAYERS,
    example="(x: f32[n, 2], w: const f32[2, 3]) => Mul(Gemm(x, w), [1, 2, 3])",
)
def fold_into_weights(b: Edit, node: ir.Node) -> ir.Value | None:
    """A scale and shift of each channel that a Conv, ConvTranspose or Gemm gives changes its weights and bias."""
    for index in (0, 1) if node.op_type in ("Mul", "Add") else (0,):
        layer = producer(node.inputs[index], *_LAYERS)
        if layer is None or not _may_fold(b, layer, node, layer.outputs[0]):
            continue
        with np.errstate(all="ignore"):
            if (affine := _affine(b, node, index)) is not None:
                return _followed_by(b, layer, *affine)
    return None


@simplify("Conv", "ConvTranspose", fed_by=["Mul", "Div"], example="(x: f32[n, 1, 4]) => Conv(Div(x, 4), [[[1, 2]]])")
def fold_input_scale(b: Edit, node: ir.Node) -> ir.Value | None:
    """A convolution of a tensor times a number is a convolution with weights times that number."""
    scaling = producer(node.inputs[0], "Mul", "Div")
    if scaling is None or not _may_fold(b, node, scaling, scaling.outputs[0]):
        return None
    for index in (0, 1) if scaling.op_type == "Mul" else (0,):
        x, factor = scaling.inputs[index], constant_of(scaling.inputs[1 - index])
        if factor is not None and factor.size == 1 and b.fact(x).rank == b.fact(node.inputs[0]).rank:
            with np.errstate(all="ignore"):
                weights = _scaled(b, node, factor.ravel() if scaling.op_type == "Mul" else 1 / factor.ravel())
            return b.copy(node, [x, weights, operand(node, 2)])[0]
    return None


@simplify("Conv", fed_by=["Add"], example="(x: f32[n, 1, 4]) => Conv(Add(x, 0.5), [[[1, 2]]])")
def fold_input_shift(b: Edit, node: ir.Node) -> ir.Value | None:
    """Where nothing is padded, a number that is added before a convolution changes its bias."""
    shifting = producer(node.inputs[0], "Add")
    if shifting is None or not _may_fold(b, node, shifting, shifting.outputs[0]):
        return None
    if any(attribute(node, "pads", ())) or attribute(node, "auto_pad").startswith("SAME"):
        return None
    for x, other in (shifting.inputs, shifting.inputs[::-1]):
        shift, weights = constant_of(other), b.array(node.inputs[1])
        # A larger shift may centre large numbers, whose digits would be lost if they were summed first.
        if shift is not None and shift.size == 1 and abs(shift) <= 1 and b.fact(x).rank == weights.ndim:
            sums, old = weights.sum(tuple(range(1, weights.ndim)), np.float64), constant_of(operand(node, 2))
            return b.copy(node, [x, node.inputs[1], _finite(b, sums * shift.item() + (0 if old is None else old))])[0]
    return None


def _may_fold(b: Edit, layer: ir.Node, neighbour: ir.Node, between: ir.Value) -> bool:
    return (
        use_count(between) == 1
        and b.fact(between).dtype == F32
        and all(value is None or value.const_value is not None for value in layer.inputs[1:])
        and layer.graph is neighbour.graph
        and FULL_PRECISION not in {*layer.metadata_props, *neighbour.metadata_props}
    )


def _affine(b: Edit, node: ir.Node, index: int) -> _Affine | None:
    """What `node` does to its operand `index`, if that is the same throughout each channel."""
    if node.op_type == "BatchNormalization":
        if attribute(node, "training_mode"):
            return None
        gain, offset, mean, variance = (b.array(value).astype(np.float64) for value in node.inputs[1:])
        scale = gain / np.sqrt(variance + attribute(node, "epsilon"))
        return scale, offset - mean * scale
    other, shape = constant_of(node.inputs[1 - index]), b.shape(node.inputs[index])
    if other is None or other.ndim > len(shape):
        return None
    aligned = (1,) * (len(shape) - other.ndim) + other.shape
    if other.size != aligned[1] or other.size not in (1, shape[1]):
        return None
    c = other.astype(np.float64).ravel()
    affines: dict[str, _Affine] = {"Mul": (c, 0.0), "Div": (1 / c, 0.0), "Add": (1.0, c), "Sub": (1.0, -c)}
    return affines[node.op_type]


def _followed_by(b: Edit, layer: ir.Node, scale: Array | float, shift: Array | float) -> ir.Value:
    x, weights = layer.inputs[:2]
    channels = b.shape(layer.outputs[0])[1]
    if not isinstance(channels, int):
        raise Decline("the number of channels is unknown")
    if np.any(scale != 1):
        weights = _scaled(b, layer, np.ravel(scale))
    old = constant_of(operand(layer, 2))
    bias = np.zeros(channels) + shift + (0 if old is None else old * attribute(layer, "beta", 1) * scale)
    reset = {"beta": None} if layer.op_type == "Gemm" else {}
    return b.copy(layer, [x, weights, _finite(b, bias) if bias.any() else None], **reset)[0]


def _scaled(b: Edit, layer: ir.Node, scale: Array) -> ir.Value:
    """The layer's weights times one number, or one for each channel that it gives."""
    stored = layer.inputs[1]
    assert stored is not None and stored.const_value is not None
    if not 0 < stored.const_value.size <= _MAX_COPIED or use_count(stored) > 1:
        raise Decline("the weights are empty, shared, or too large to copy")
    weights = b.array(stored)
    if scale.size == 1:
        view, factors = weights, scale
    elif layer.op_type == "ConvTranspose":  # [group * inputs, outputs, ...]
        groups = attribute(layer, "group")
        view = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        factors = scale.reshape(groups, 1, -1, 1)
    elif layer.op_type == "Gemm" and not attribute(layer, "transB"):
        view, factors = weights, scale
    else:
        view, factors = weights.reshape(len(weights), -1), scale[:, None]
    return _finite(b, (view * factors.astype(np.float32)).reshape(weights.shape))


def _finite(b: Edit, array: Array) -> ir.Value:
    narrow = array.astype(np.float32, copy=False)
    if not np.isfinite(narrow).all():
        raise Decline("a folded weight would not be finite")
    return b.constant(narrow)
