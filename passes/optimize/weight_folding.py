"""Constant scales and shifts next to a convolution or a Gemm go into its weights."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, U8
from trtc.ir.flow import look_through
from trtc.ir.nodes import FULL_PRECISION, attribute, constant_of, operand, producer, use_count
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import simplify
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_BRIGHTEST = 255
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
    """A convolution of a tensor times a number, or one for each channel of an image, has that in its weights."""
    scaling = producer(node.inputs[0], "Mul", "Div")
    if scaling is None or not _may_fold(b, node, scaling, scaling.outputs[0]):
        return None
    for index in (0, 1) if scaling.op_type == "Mul" else (0,):
        x, factor = scaling.inputs[index], constant_of(scaling.inputs[1 - index])
        if factor is None or b.fact(x).rank != b.fact(node.inputs[0]).rank:
            continue
        with np.errstate(all="ignore"):
            if factor.size == 1:
                weights = _scaled(b, node, factor.ravel() if scaling.op_type == "Mul" else 1 / factor.ravel())
            elif _reads_image(b, node, x) and (affine := _affine(b, scaling, index)):
                weights = _finite(b, _own_weights(b, node) * np.reshape(affine[0], (-1, 1, 1)))
            else:
                continue
        return b.copy(node, [x, weights, operand(node, 2)])[0]
    return None


@simplify("Conv", fed_by=["Add", "Sub"], example="(x: f32[n, 1, 4]) => Conv(Add(x, 0.5), [[[1, 2]]])")
def fold_input_shift(b: Edit, node: ir.Node) -> ir.Value | None:
    """Where nothing is padded, a number that is added before a convolution, or the mean of pixels, changes its bias."""
    shifting = producer(node.inputs[0], "Add", "Sub")
    if shifting is None or not _may_fold(b, node, shifting, shifting.outputs[0]):
        return None
    if any(attribute(node, "pads", ())) or attribute(node, "auto_pad").startswith("SAME"):
        return None
    for index in (0, 1) if shifting.op_type == "Add" else (0,):
        x, weights = shifting.inputs[index], b.array(node.inputs[1])
        if x is None or b.fact(x).rank != weights.ndim or (affine := _affine(b, shifting, index)) is None:
            continue
        shift = np.reshape(affine[1], (-1,) + (1,) * (weights.ndim - 2))
        # A larger shift may centre large numbers, whose digits would be lost if they were summed first.
        is_small = shift.size == 1 and abs(shift.item()) <= 1
        if is_small or (_reads_image(b, node, x) and _are_bytes(b, x) and np.abs(shift).max() <= _BRIGHTEST):
            sums, old = (weights * shift).sum(tuple(range(1, weights.ndim))), constant_of(operand(node, 2))
            return b.copy(node, [x, node.inputs[1], _finite(b, sums + (0 if old is None else old))])[0]
    return None


@simplify(
    "Conv",
    fed_by=["Gather"],
    example="(x: f32[n, 3, 4, 4], w: const f32[2, 3, 3, 3]) => Conv(Gather(x, [1, 2, 0], axis=1), w)",
)
def fold_channel_order(b: Edit, node: ir.Node) -> ir.Value | None:
    """A convolution of an image with its channels in another order, as BGR has, has that order in its weights."""
    gather = producer(node.inputs[0], "Gather")
    if gather is None or not _may_fold(b, node, gather, gather.outputs[0]):
        return None
    x, order = gather.inputs[0], b.array(gather.inputs[1])
    if not _reads_image(b, node, x) or attribute(gather, "axis") not in (1, -3) or order.ndim != 1:
        return None
    if sorted(order) != list(range(b.array(node.inputs[1]).shape[1])):
        return None
    return b.copy(node, [x, _finite(b, _own_weights(b, node)[:, np.argsort(order)]), operand(node, 2)])[0]


def _reads_image(b: Edit, layer: ir.Node, x: ir.Value | None) -> bool:
    """Whether `layer` is a plain Conv of as many channels as `x` has, which are those of an image."""
    shape = b.shape(x)
    is_plain = layer.op_type == "Conv" and attribute(layer, "group") == 1
    return is_plain and len(shape) == 4 and shape[1] in (1, 3) and shape[1] == b.shape(layer.inputs[1])[1]


def _are_bytes(b: Edit, x: ir.Value) -> bool:
    return b.fact(look_through(x, "Cast", "Clip", "Pad", "Resize", "Slice", "Transpose", "Unsqueeze")).dtype == U8


def _own_weights(b: Edit, layer: ir.Node) -> Array:
    stored = layer.inputs[1]
    assert stored is not None and stored.const_value is not None
    if not 0 < stored.const_value.size <= _MAX_COPIED or use_count(stored) > 1:
        raise Decline("the weights are empty, shared, or too large to copy")
    return b.array(stored)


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
    weights = _own_weights(b, layer)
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
