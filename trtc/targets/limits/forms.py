"""Operands that must be constants, and attributes that are refused or ignored."""

from __future__ import annotations

from trtc.analysis.dims import Origin
from trtc.analysis.site import Site, known
from trtc.ir.schema import REDUCTIONS
from trtc.targets.limits.terms import Limit, before, computed, every, given, uses_result

_REDUCTIONS = " ".join(REDUCTIONS)
_POOLS = "MaxPool AveragePool LpPool"
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
MAX_TOP_K = 3840


def _resizes_outer_axes(site: Site) -> bool:
    inner = {"nearest": 8, "linear": 3, "cubic": 2}[site.attr("mode")]
    result = site.analysis.fact(site.node.outputs[0]).shape
    return result is None or site.shape()[:-inner] != result[:-inner]


def _plain_einsum(site: Site) -> bool:
    operands = site.attr("equation").replace(" ", "").partition("->")[0].split(",")
    return len(operands) <= 2 and all(
        each.isalpha() and each.islower() and len(set(each)) == len(each) for each in operands
    )


# fmt: off
LIMITS = (
    Limit(f"{_REDUCTIONS} Squeeze Unsqueeze", every, computed(1), "the axes must be a constant"),
    Limit("Slice", before(10, 3), computed(3), "the axes must be a constant"),
    Limit("CumSum", every, computed(1), "the axis must be a constant"),
    Limit("OneHot", every, computed(1), "the depth must be a constant"),
    Limit("TopK", before(8, 6), computed(1), "K must be a constant"),
    Limit("InstanceNormalization", before(10, 0), computed(1, 2), "the scale and bias must be constants"),
    Limit("Clip Pad", before(8, 2), computed(1, 2), "its limits must be constants"),
    Limit("Conv ConvTranspose", before(8, 5), computed(1, 2), "the weights and bias must be constants"),
    Limit("Resize", before(8, 5), computed(2), "the scales must be a constant"),
    Limit("STFT", every, computed(1, 2, 3), "the step and window must be constants"),
    Limit("Shape", before(10, 0), given("start", "end"), "it ignores start and end"),
    Limit("Reshape", before(8, 5), given("allowzero"), "it ignores allowzero"),
    Limit(_REDUCTIONS, every, given("noop_with_empty_axes"), "it ignores noop_with_empty_axes"),
    Limit("Squeeze", every, lambda s: not s.has(1), "it needs the axes to be given"),
    Limit("Softmax LogSoftmax", before(8, 2), lambda s: s.attr("axis") not in (-1, len(s.shape()) - 1),
          "it flattens the axes from `axis` on"),
    Limit("ScatterND ScatterElements", every, given("reduction"), "it has no reductions, or ignores them"),
    Limit("Pad", every, lambda s: s.has(3), "it does not take axes"),
    Limit("Pad", before(10, 0), lambda s: s.attr("mode") == "wrap", "it has no wrap mode"),
    Limit("Pad", before(10, 0), lambda s: s[1].origin == Origin.CONSTANT and min(s.ints(1)) < 0,
          "it does not take negative amounts"),
    Limit("TopK", every, lambda s: known(s[1].value_range)[1] > MAX_TOP_K, f"K must be at most {MAX_TOP_K}"),
    Limit("TopK", before(8, 5), lambda s: known(s[1].value_range)[1] > 1024, "K must be at most 1024"),
    Limit("Resize", every, given("antialias", "axes", "keep_aspect_ratio_policy"),
          "it refuses or ignores antialias, axes and keep_aspect_ratio_policy"),
    Limit("Resize", every, lambda s: s.attr("coordinate_transformation_mode") not in _COORDINATE_MODES,
          "it lacks this coordinate_transformation_mode"),
    Limit("Resize", every, _resizes_outer_axes, "it interpolates along the innermost axes only"),
    Limit("Resize", before(8, 5), lambda s: s.attr("mode") == "cubic", "it has no cubic mode"),
    Limit("GridSample", every, lambda s: len(s.shape()) != 4, "it takes rank 4 only"),
    Limit("ConvTranspose", every, given("output_shape", "auto_pad"),
          "it misplaces the result unless pads are explicit"),
    Limit("Conv ConvTranspose", every, lambda s: not isinstance(s.shape()[1], int) or s[1].static_shape is None,
          "the channel count and the kernel's shape must be static"),
    Limit(_POOLS, every, given("dilations"), "it has no dilation"),
    Limit("MaxPool", every, uses_result(1), "it cannot give indices"),
    Limit("BatchNormalization", every, given("training_mode"), "it has no training mode"),
    Limit("LayerNormalization", every, uses_result(1), "it cannot give the mean or deviation"),
    Limit("Einsum", every, lambda s: not _plain_einsum(s),
          "it takes two operands at most, with no ellipsis or diagonal"),
    Limit("Trilu", before(8, 6), lambda s: len(s.shape()) > 3, "it takes rank 2 or 3 only"),
    Limit("ReverseSequence", before(10, 0), lambda s: s[0].static_shape is None, "it takes static shapes only"),
)
# fmt: on
