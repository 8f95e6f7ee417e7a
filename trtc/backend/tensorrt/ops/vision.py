"""Resampling and detection."""

from __future__ import annotations

import onnx_ir as ir

from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import F32, I32, I64, INT32_MAX
from trtc.ir.nodes import attribute, constant_of, operand, operands
from trtc.rewrite.builder import Builder, Decline

_COORDINATES = {"align_corners": "ALIGN_CORNERS", "asymmetric": "ASYMMETRIC"}  # the others are kinds of HALF_PIXEL
_ROUNDINGS = {"floor": "FLOOR", "ceil": "CEIL", "round_prefer_floor": "HALF_DOWN", "round_prefer_ceil": "HALF_UP"}
# tf_half_pixel_for_nn lies half a pixel beyond half_pixel, which another rounding makes up for.
_SHIFTED_ROUNDINGS = {"floor": "HALF_UP", "round_prefer_floor": "CEIL"}
_PADDINGS = {"zeros": "FILL", "border": "CLAMP", "reflection": "REFLECT"}


@converts("Resize")
def resize(net: Network, b: Builder, node: ir.Node) -> Result:
    x, scales, sizes = (operand(node, index) for index in (0, 2, 3))
    trt, mode, coordinates = net.trt, attribute(node, "mode"), attribute(node, "coordinate_transformation_mode")
    roundings = _SHIFTED_ROUNDINGS if coordinates == "tf_half_pixel_for_nn" else _ROUNDINGS
    if attribute(node, "nearest_mode") not in roundings:
        raise Decline(f"it lacks this nearest_mode for {coordinates}")
    layer = net.layer(
        "resize",
        net[x],
        resize_mode=getattr(trt.InterpolationMode, mode.upper()),
        coordinate_transformation=getattr(
            trt.ResizeCoordinateTransformation, _COORDINATES.get(coordinates, "HALF_PIXEL")
        ),
        nearest_rounding=getattr(trt.ResizeRoundMode, roundings[attribute(node, "nearest_mode")]),
        selector_for_single_pixel=getattr(trt.ResizeSelector, "UPPER" if "pytorch" in coordinates else "FORMULA"),
        exclude_outside=bool(attribute(node, "exclude_outside")),
        cubic_coeff=attribute(node, "cubic_coeff_a"),
    )
    if sizes is None and (factors := constant_of(scales)) is not None:
        layer.scales = factors.tolist()
    else:
        sizes = sizes or b.Cast(b.Floor(b.Mul(b.Cast(b.Shape(x), to=F32), scales)), to=I64)
        net.set_sizes(layer, 1, "shape", net.elements(sizes))
    return layer.get_output(0)


@converts("GridSample")
def grid_sample(net: Network, b: Builder, node: ir.Node) -> Result:
    x, grid = operands(node)
    return net.add(
        "grid_sample",
        net[x],
        net[b.cast(grid, b.fact(x).dtype)],
        interpolation_mode=getattr(net.trt.InterpolationMode, attribute(node, "mode").upper()),
        sample_mode=getattr(net.trt.SampleMode, _PADDINGS[attribute(node, "padding_mode")]),
        align_corners=bool(attribute(node, "align_corners")),
    )


@converts("NonMaxSuppression")
def non_max_suppression(net: Network, b: Builder, node: ir.Node) -> Result:
    boxes, scores, most, overlap, threshold = (operand(node, index) for index in range(5))
    formats = net.trt.BoundingBoxFormat
    layer = net.layer(
        "nms",
        net[boxes],
        net[b.Transpose(scores, perm=[0, 2, 1])],
        net.scalar(b.Cast(b.Min(most, INT32_MAX), to=I32) if most else b.constant(0, I32)),
        bounding_box_format=formats.CENTER_SIZES if attribute(node, "center_point_box") else formats.CORNER_PAIRS,
    )
    layer.set_input(3, net.scalar(overlap or b.constant(0.0)))
    layer.set_input(4, net.scalar(threshold))
    return net.cast(layer.get_output(0), I32, I64)
