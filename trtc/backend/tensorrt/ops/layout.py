"""Operators that rearrange, join or repeat elements."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.nodes import attribute, operand, operands
from trtc.rewrite.builder import Builder

_PAD_MODES = {"constant": "FILL", "edge": "CLAMP", "reflect": "REFLECT", "wrap": "WRAP"}


@converts("Reshape")
def reshape(net: Network, b: Builder, node: ir.Node) -> Result:
    x, requested = node.inputs
    before, after = b.fact(x).shape, b.fact(node.outputs[0]).shape
    if before is not None and after is not None and net.knows(after):
        return net.reshape(net[x], before, after)
    layer = net.layer("shuffle", net[x], zero_is_placeholder=not attribute(node, "allowzero"))
    layer.set_input(1, net[requested])
    return layer.get_output(0)


@converts("Flatten Squeeze Unsqueeze")
def regroup(net: Network, b: Builder, node: ir.Node) -> Result:
    x = node.inputs[0]
    before, after = b.shape(x), b.shape(node.outputs[0])
    return net.reshape(net[x], before, after)


@converts("Transpose")
def transpose(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,) = node.inputs
    order = list(attribute(node, "perm") or reversed(range(len(b.shape(x)))))
    return x if order == sorted(order) else net.add("shuffle", net[x], first_transpose=order)


@converts("Concat")
def concat(net: Network, b: Builder, node: ir.Node) -> Result:
    parts = [value for value in operands(node) if b.fact(value).size != 0]
    if b.fact(node.outputs[0]).size == 0:
        parts = operands(node)
    axis = attribute(node, "axis") % len(b.shape(parts[0]))
    return parts[0] if len(parts) == 1 else net.add("concatenation", [net[part] for part in parts], axis=axis)


@converts("Split")
def split(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    x = node.inputs[0]
    shape = list(b.shape(x))
    axis = attribute(node, "axis") % len(shape)
    given = operand(node, 1)
    start: list[Dim] = [0] * len(shape)
    parts = []
    for size in [b.shape(value)[axis] for value in node.outputs] if given is None else net.elements(given):
        shape[axis] = size
        parts.append(net.slice(net[x], start, shape))
        start[axis] += size
    return parts


@converts("Expand")
def expand(net: Network, b: Builder, node: ir.Node) -> Result:
    x = node.inputs[0]
    after = b.shape(node.outputs[0])
    before = (1,) * (len(after) - len(b.shape(x))) + b.shape(x)
    if not net.knows(after):  # a size too long for a fact; an empty axis wins over a 1, and otherwise the larger does
        wanted = ((1,) * len(after) + net.elements(node.inputs[1]))[-len(after) :]
        after = tuple(dims.maximum(*pair) * dims.minimum(dims.minimum(*pair), 1) for pair in zip(before, wanted))
    if before == after:
        return net.at_rank(x, len(after))
    # A stride of 0 repeats an axis of one element.
    strides = [1 if old == new else dims.minimum(dims.maximum(old - 1, 0), 1) for old, new in zip(before, after)]
    return net.slice(net.at_rank(x, len(after)), [0] * len(after), after, strides)


@converts("Tile")
def tile(net: Network, b: Builder, node: ir.Node) -> Result:
    x, repeats = node.inputs
    shape = [size * count for size, count in zip(b.shape(x), net.elements(repeats))]
    return net.slice(net[x], [0] * len(shape), shape, mode="WRAP") if shape else x


@converts("Pad")
def pad(net: Network, b: Builder, node: ir.Node) -> Result:
    x, pads, mode = node.inputs[0], net.elements(node.inputs[1]), attribute(node, "mode")
    if all(amount == 0 for amount in pads):
        return x
    shape = list(b.shape(x))
    start: list[Dim] = [0] * len(shape)
    axes = range(len(shape)) if operand(node, 3) is None else b.ints(operand(node, 3))
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        start[axis], shape[axis] = -before, shape[axis] + before + after
    fill = net.scalar(operand(node, 2) or b.constant(0, b.fact(x).dtype)) if mode == "constant" else None
    return net.slice(net[x], start, shape, mode=_PAD_MODES[mode], fill=fill)


@converts("DepthToSpace")
def depth_to_space(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,), block, result = operands(node), attribute(node, "blocksize"), b.shape(node.outputs[0])
    batch, _, height, width = b.shape(x)
    if attribute(node, "mode") == "DCR":
        depth, order = [block, block, result[1]], [0, 3, 4, 1, 5, 2]
    else:
        depth, order = [result[1], block, block], [0, 1, 4, 2, 5, 3]
    blocks = b.reshape(x, [batch, *depth, height, width])
    return b.reshape(b.Transpose(blocks, perm=order), result)


@converts("SpaceToDepth")
def space_to_depth(net: Network, b: Builder, node: ir.Node) -> Result:
    (x,), block, result = operands(node), attribute(node, "blocksize"), b.shape(node.outputs[0])
    blocks = b.reshape(x, [*b.shape(x)[:2], result[2], block, result[3], block])
    order = [0, 3, 5, 1, 2, 4] if attribute(node, "mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    return b.reshape(b.Transpose(blocks, perm=order), result)
