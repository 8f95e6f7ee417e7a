"""Pads with negative or computed amounts, that wrap, or that are in a loop."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import known
from trtc.ir.nodes import attribute, operand, operands
from trtc.lowering.tensor_ops import along, clamped, positions, sliced
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Pad", example="(x: f32[n, 4]) => Pad(x, [1, -1, 0, 2])")
def pad_and_crop(b: Edit, node: ir.Node) -> Results:
    """Slice off the negative amounts, and pad by the positive ones."""
    x, pads = operands(node)[:2]
    amounts = b.fact(pads).content
    if operand(node, 3) or amounts is None or all(dims.at_most(0, each) for each in amounts):
        return None

    def cropped(y: ir.Value) -> ir.Value:
        for axis, (size, before, after) in enumerate(zip(b.shape(y), amounts, amounts[len(amounts) // 2 :])):
            if not (dims.at_most(0, before) and dims.at_most(0, after)):
                y = sliced(b, y, axis, dims.maximum(-before, 0), size + dims.minimum(after, 0))
        return y

    def grown(y: ir.Value) -> ir.Value:
        return b.copy(node, [y, [dims.maximum(each, 0) for each in amounts], operand(node, 2)])[0]

    # A cut may reach into a constant added at the other end; the other modes repeat only what is left after it.
    return cropped(grown(x)) if attribute(node, "mode") == "constant" else grown(cropped(x))


@legalize("Pad", example='(x: f32[n, 4]) => Pad(x, [0, 1, 1, 2], mode="wrap")')
def pad_by_wrapping(b: Edit, node: ir.Node) -> Results:
    """Gather each element from its position modulo the size."""
    x, pads = operands(node)[:2]
    if attribute(node, "mode") != "wrap":
        return None
    amounts = b.fact(pads).content
    if operand(node, 3) or amounts is None or not all(dims.at_most(0, each) for each in amounts):
        raise Decline("the amounts must be given for every axis, and not be negative")
    for axis, (size, before, after) in enumerate(zip(b.shape(x), amounts, amounts[len(amounts) // 2 :])):
        if before != 0 or after != 0:
            shifted = b.Add(positions(b, before + size + after), before * (size - 1))  # as - before, and not negative
            x = b.Gather(x, b.Sub(shifted, b.Mul(b.Div(shifted, size), size)), axis=axis)
    return x


@legalize("Pad", example="(x: f32[n, 4]) => Pad(x, [0, n, 0, 1], 0.5)")
def pad_by_gathers(b: Edit, node: ir.Node) -> Results:
    """Pad by one element, and gather that as often as computed amounts ask."""
    x, pads = operands(node)[:2]
    amounts = b.fact(pads).content
    if operand(node, 3) or amounts is None or attribute(node, "mode") not in ("constant", "edge"):
        return None
    if b.fact(pads).origin != dims.Origin.SHAPE or not all(dims.at_most(0, each) for each in amounts):
        return None
    shape = b.shape(x)
    (y,) = b.copy(node, [x, [int(each != 0) for each in amounts], operand(node, 2)])
    for axis, (size, before, after) in enumerate(zip(shape, amounts, amounts[len(shape) :])):
        if before != 0 or after != 0:
            places = b.Sub(positions(b, before + size + after), before - 1 if before != 0 else 0)
            y = b.Gather(y, clamped(b, places, 0, b.shape(y)[axis] - 1), axis=axis)
    return y


@legalize(
    "Pad",
    example="(x: f32[n, 4]) => Loop(3, true, body={i: i64, go => go, Pad(Add(x, Cast(i, to=f32)), [0, 1, 0, 2])})",
)
def pad_without_layer(b: Edit, node: ir.Node) -> Results:
    """Gather the nearest or the mirrored element, and select the constant outside."""
    (x, pads), mode = operands(node)[:2], attribute(node, "mode")
    amounts, shape = b.fact(pads).content, b.shape(x)
    if node.graph is b.program.graph or operand(node, 3) or amounts is None or mode == "wrap":
        return None
    fill = b.reshape(operand(node, 2) or b.constant(np.zeros((), known(b.fact(x).dtype).numpy())), ())
    for axis, (size, before, after) in enumerate(zip(shape, amounts, amounts[len(shape) :])):
        if before == 0 and after == 0:
            continue
        if not (dims.at_most(1, size) and dims.at_most(0, before) and dims.at_most(0, after)):
            raise Decline("the axis must not be empty, nor the amounts negative")
        places = b.Sub(positions(b, before + size + after), before)
        nearest = clamped(b, places, 0, size - 1)
        x = b.Gather(x, b.Sub(b.Add(nearest, nearest), places) if mode == "reflect" else nearest, axis=axis)
        if mode == "constant":
            x = b.Where(along(b, b.Equal(nearest, places), axis, len(shape)), x, fill)
    return x
