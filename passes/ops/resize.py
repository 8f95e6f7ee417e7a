"""Resizes that TensorRT's layer lacks or gets wrong, as weighted Gathers along one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import F32, FLOATS, I32, I64, U8
from trtc.ir.nodes import attribute, constant_of, operand, operands, producer
from trtc.lowering.exact_float import divided, halves, less_product, summed
from trtc.lowering.tensor_ops import along, clamped, gathered_or_filled, positions, rank_of
from trtc.passes.ops.grid_sample import SUPPORT, interpolation_weight
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_UNIT = 1 << 22  # bytes are antialiased in fixed point, and rounded after each axis, as in Pillow
_TIE = 1e-6  # onnxruntime takes a position this near to halfway between two pixels for a tie


@attrs.frozen
class _Axis:
    """One axis to resize. The tensors are scalars."""

    index: int
    size: Dim
    count: ir.Value  # the size afterwards
    scale: ir.Value
    region: tuple[ir.Value, ir.Value] | None  # what tf_crop_and_resize keeps, as shares of the axis


@legalize("Resize", example='(x: f32[n, 5]) => Resize(x, none, [1, 1.5], mode="cubic")')
def resize_by_gathers(b: Edit, node: ir.Node) -> Results:
    """Gather and weigh the pixels that each output reads, one axis at a time."""
    return resized_at(b, node, {})


def resized_at(b: Builder, node: ir.Node, at: Mapping[int, ir.Value]) -> ir.Value:
    """The result of a Resize; on the axes in `at`, only at those positions."""
    x, mode = operands(node)[0], attribute(node, "mode")
    in_fixed_point = b.fact(x).dtype == U8 and attribute(node, "antialias")
    if mode != "nearest" and b.fact(x).dtype not in FLOATS and not in_fixed_point:
        raise Decline("it interpolates floats only")
    axes, misses = _unless_copied(b, node, list(_axes(b, node))), []
    for kept in sorted(at.keys() - {axis.index for axis in axes}):
        x = gathered_or_filled(b, x, kept, at[kept])
    for axis in sorted(axes, key=lambda each: -each.index) if in_fixed_point else axes:
        source = _source(b, node, axis, b.cast(at.get(axis.index) or positions(b, axis.count), F32))
        x = _nearest(b, node, x, axis, source) if mode == "nearest" else _interpolated(b, node, x, axis, source)
        if axis.region:
            outside = b.Or(b.Less(source, 0), b.Greater(source, axis.size - 1))
            misses.append(along(b, outside, axis.index, rank_of(b, x)))
    return b.Where(functools.reduce(b.Or, misses), attribute(node, "extrapolation_value"), x) if misses else x


def _element(b: Builder, vector: ir.Value | None, index: int) -> ir.Value:
    """One element. That of a constant in a Concat is a constant, which tells the axes that do not change."""
    if concat := producer(vector, "Concat"):
        for part in operands(concat):
            if not isinstance(length := b.shape(part)[0], int):
                raise Decline("the number of axes to resize is unknown")
            if index < length:
                return _element(b, part, index)
            index -= length
    return b.Gather(vector, index)


def _division(b: Builder, node: ir.Node) -> Callable[[ir.Value, ir.Value], ir.Value]:
    """The last bit of a quotient can pick another nearest pixel."""
    return functools.partial(divided, b) if attribute(node, "mode") == "nearest" else b.Div


def _axes(b: Builder, node: ir.Node) -> Iterator[_Axis]:
    """The axes that change."""
    shape, result = b.shape(node.inputs[0]), b.shape(node.outputs[0])
    policy = attribute(node, "keep_aspect_ratio_policy")
    listed = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    sizes, crops = operand(node, 3), attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if sizes is None:
        scales = [_element(b, node.inputs[2], at) for at in range(len(listed))]
    else:
        divide = _division(b, node) if policy == "stretch" else b.Div  # otherwise a scale sets sizes, on the host
        counts = (b.cast(_element(b, sizes, at), F32) for at in range(len(listed)))
        scales = [divide(count, b.constant(shape[axis], F32)) for count, axis in zip(counts, listed)]
        if policy != "stretch":
            scales = [b.op("Min" if policy == "not_larger" else "Max", *scales)] * len(listed)
    for at, (axis, scale) in enumerate(zip(listed, scales)):
        size, region = shape[axis], None
        if crops:
            start, end = (b.cast(_element(b, node.inputs[1], each), F32) for each in (at, at + len(listed)))
            region = None if constant_of(start) == 0 and constant_of(end) == 1 else (start, end)
        if sizes is not None and policy == "stretch":
            count, stays = _element(b, sizes, at), dims.equal(result[axis], size)
        elif dims.symbols(result[axis]) <= dims.symbols(size):
            count, stays = b.constant(result[axis]), constant_of(scale) == 1
        else:
            scaled = b.Mul(scale, size) if sizes is None else b.Add(b.Mul(scale, size), 0.5)
            count, stays = b.cast(b.Floor(scaled), I64), constant_of(scale) == 1
        if not stays:
            yield _Axis(axis, size, count, scale, region)


def _unless_copied(b: Builder, node: ir.Node, axes: list[_Axis]) -> list[_Axis]:
    """onnxruntime copies a tensor whose shape a scale leaves as it was; with antialias, it copies each such axis."""
    if operand(node, 3) and attribute(node, "keep_aspect_ratio_policy") == "stretch":
        return axes  # such a scale is 1

    def may_stay(axis: _Axis) -> bool:
        if operand(node, 3) or (scale := constant_of(axis.scale)) is None:
            return True
        least = max(dims.interval(axis.size)[0], 1)
        return bool(dims.Scaled(least, float(scale)).at(least) == least)

    def copied_together(group: list[_Axis]) -> list[_Axis]:
        if not group or not all(map(may_stay, group)):
            return group
        if attribute(node, "antialias") and group[0].region:
            raise Decline("a cropped axis may keep its size, which onnxruntime neither resamples nor leaves alone")
        stays = functools.reduce(b.And, (b.Equal(axis.count, axis.size) for axis in group))
        return [attrs.evolve(axis, scale=b.Where(stays, 1, axis.scale)) for axis in group]

    groups = [[axis] for axis in axes] if attribute(node, "antialias") else [axes]
    return [axis for group in groups for axis in copied_together(group)]


def _source(b: Builder, node: ir.Node, axis: _Axis, output: ir.Value) -> ir.Value:
    """Where along the input each output lies, in onnxruntime's order of operations, which decides ties."""
    mode, last = attribute(node, "coordinate_transformation_mode"), axis.size - 1
    count, divide = b.cast(axis.count, F32), _division(b, node)
    steps, is_several = b.Max(b.Sub(count, 1), 1), b.Greater(count, 1)
    if mode == "tf_crop_and_resize":
        start, end = axis.region or (b.constant(0.0), b.constant(1.0))
        spread = b.Add(b.Mul(start, last), divide(b.Mul(b.Mul(output, b.Sub(end, start)), last), steps))
        cropped = b.Where(is_several, spread, b.Mul(b.Mul(b.Add(start, end), 0.5), last))
        return b.Where(b.Equal(axis.scale, 1), output, cropped)  # onnxruntime crops no axis that it does not scale
    if mode == "align_corners":
        return divide(b.Mul(output, last), steps)
    if mode == "asymmetric":
        return divide(output, axis.scale)
    middle = b.Add(output, 0.5)
    centre = divide(middle, axis.scale)
    if mode == "tf_half_pixel_for_nn":
        return centre
    if mode == "half_pixel_symmetric":
        lost = b.Sub(1, divide(count, b.Mul(axis.scale, axis.size)))
        offset = b.Mul(b.Mul(lost, axis.size), 0.5)
        if attribute(node, "mode") == "nearest":  # onnxruntime takes this one sum in float64
            rest = b.Div(less_product(b, middle, halves(b, centre), halves(b, axis.scale)), axis.scale)
            return summed(b, [centre, b.constant(-0.5), offset, rest])
        centre = b.Add(offset, centre)
    return b.Where(is_several, b.Sub(centre, 0.5), 0) if mode == "pytorch_half_pixel" else b.Sub(centre, 0.5)


def _pixels(b: Builder, x: ir.Value, axis: _Axis, pixels: ir.Value) -> ir.Value:
    return b.Gather(x, b.cast(clamped(b, pixels, 0, axis.size - 1), I64), axis=axis.index)


def _nearest(b: Builder, node: ir.Node, x: ir.Value, axis: _Axis, source: ir.Value) -> ir.Value:
    mode = attribute(node, "nearest_mode")
    if mode in ("floor", "ceil"):
        return _pixels(b, x, axis, b.op(mode.capitalize(), source))
    below = b.Floor(source)
    past_half, above = b.Sub(b.Sub(source, below), 0.5), b.Add(below, 1)
    if mode == "round_prefer_floor":
        return _pixels(b, x, axis, b.Where(b.Greater(past_half, _TIE), above, below))
    return _pixels(b, x, axis, b.Where(b.Less(past_half, -_TIE), below, above))


def _interpolated(b: Builder, node: ir.Node, x: ir.Value, axis: _Axis, source: ir.Value) -> ir.Value:
    mode = attribute(node, "mode")
    reach, squeeze = b.constant(SUPPORT[mode]), b.constant(1.0)
    if attribute(node, "antialias"):
        # The filter widens by 1 / scale, which is less than this however the size was rounded.
        widened = b.Div(2 * SUPPORT[mode] * axis.size, b.Max(b.Sub(b.Mul(axis.count, 2), 1), 1))
        reach, squeeze = b.Max(b.Add(widened, 1), reach), b.Min(axis.scale, 1)
    point = b.Unsqueeze(source, [1])
    pixels = b.Add(b.Floor(point), b.cast(b.Range(b.Sub(1, reach), b.Add(reach, 1), 1), F32))
    weights = interpolation_weight(b, mode, b.Mul(b.Sub(pixels, point), squeeze), attribute(node, "cubic_coeff_a"))
    if attribute(node, "exclude_outside"):
        weights = b.Where(b.And(b.Greater(pixels, -1), b.Less(pixels, axis.size)), weights, 0)
    if attribute(node, "exclude_outside") or attribute(node, "antialias"):
        weights = b.Mul(weights, b.Div(1, b.ReduceSum(weights, [1])))
    inner = list(range(2, rank_of(b, x) - axis.index + 1))
    weights, dtype = b.Unsqueeze(weights, inner) if inner else weights, b.fact(x).dtype

    def weighed(x: ir.Value, weights: ir.Value) -> ir.Value:
        return b.ReduceSum(b.Mul(_pixels(b, x, axis, pixels), weights), [axis.index + 1], keepdims=0)

    if dtype != U8:
        return weighed(x, b.cast(weights, dtype))
    total = weighed(b.cast(x, I32), b.cast(b.Floor(b.Add(b.Mul(weights, _UNIT), 0.5)), I32))
    return b.cast(clamped(b, b.Div(b.Add(total, _UNIT // 2), _UNIT), 0, 255), U8)
