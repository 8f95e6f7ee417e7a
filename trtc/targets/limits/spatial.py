"""Limits on convolutions, pools and resampling."""

from __future__ import annotations

import math
from fractions import Fraction

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Dim
from trtc.analysis.ops.neural import whole_quotient
from trtc.analysis.windows import sliding_windows
from trtc.targets.limits.predicates import Limit, before, computed, every, given, rtx, uses_result

_CONVOLUTIONS, _POOLS = "Conv ConvTranspose", "MaxPool AveragePool LpPool"
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_MAX_POOL_VOLUME = 100_000


def _resizes_outer_axes(site: Site) -> bool:
    inner = {"nearest": 8, "linear": 3, "cubic": 2}[site.attr("mode")]
    result = known(site.result.shape)
    return not all(map(dims.equal, site.shape()[:-inner], result[:-inner]))


def _scales_whole(size: Dim, scale: float) -> bool:
    if isinstance(size, int):
        return math.isclose(size * scale, math.floor(size * scale * (1 + 1e-7)), rel_tol=1e-7)
    ratio = Fraction(scale)
    return size * ratio.numerator % ratio.denominator == 0 or whole_quotient(size, scale) is not None


def _rounds_size(site: Site) -> bool:
    """The layer places its samples by the ratio of the sizes, which is not the scale once a size is rounded."""
    if site.has(3) or site.attr("coordinate_transformation_mode") == "align_corners":
        return False
    return not all(map(_scales_whole, site.shape(), known(site.constant(2)).tolist()))


def _overhangs(site: Site) -> bool:
    """Whether ceil_mode can give a last window that the layer keeps where ONNX drops it, or counts differently."""
    if not site.attr("ceil_mode") or site.attr("auto_pad").startswith("SAME"):
        return False
    counts_padding = site.node.op_type == "LpPool" or site.attr("count_include_pad")
    sizes = site.shape()[2:]
    for size, window in zip(sizes, sliding_windows(site.node, sizes, site.attr("kernel_shape"))):
        fits = (size + window.before + window.after - window.reach) % window.stride == 0
        starts_inside = dims.at_most(window.after + window.stride, window.reach)
        if not fits and (counts_padding or not starts_inside):
            return True
    return False


def _pads_after_bias(site: Site) -> bool:
    extra = site.attr("output_padding", ())
    cropped = site.attr("pads", (0,) * 2 * len(extra))[len(extra) :]
    return computed(2)(site) and any(more > less for more, less in zip(extra, cropped))


def _is_plain_lrn(site: Site) -> bool:
    sized = len(site.shape()) == 4 and site.attr("size") in range(1, 16, 2)
    return sized and 0.01 <= site.attr("beta") <= 1e5 and 1e-5 <= site.attr("bias") <= 1e10


# fmt: off
LIMITS = (
    Limit(f"{_CONVOLUTIONS} {_POOLS}", every, lambda s: len(s.shape()) > 5, "it takes three spatial axes at most"),
    Limit(_CONVOLUTIONS, before(8, 5), computed(1, 2), "the weights and bias must be constants"),
    Limit(_CONVOLUTIONS, every, lambda s: not isinstance(s.shape()[1], int) or s[1].static_shape is None,
          "the channel count and the kernel's shape must be static"),
    Limit("ConvTranspose", every, given("output_shape", "auto_pad"),
          "it misplaces the result unless pads are explicit"),
    Limit("ConvTranspose", every, lambda s: given("strides")(s) and given("dilations")(s),
          "it takes strides or dilations, and not both"),
    Limit("ConvTranspose", every, _pads_after_bias, "it leaves a computed bias out of the output padding"),
    Limit(_POOLS, every, given("dilations"), "it has no dilation"),
    Limit(_POOLS, every, _overhangs, "with ceil_mode, it gets a window that hangs over the end wrong"),
    Limit(_POOLS, every, lambda s: math.prod(s.attr("kernel_shape")) >= _MAX_POOL_VOLUME,
          f"a window must have fewer than {_MAX_POOL_VOLUME:,} elements"),
    Limit("MaxPool", every, uses_result(1), "it cannot give indices"),
    Limit("LpPool", every, lambda s: s.attr("p") not in (1, 2), "p must be 1 or 2"),
    Limit("GlobalLpPool", every, lambda s: s.attr("p") % 2, "it does not take the absolute value"),
    Limit("LRN", every, lambda s: not _is_plain_lrn(s), "it takes rank 4, an odd size up to 15 and usual factors only"),
    Limit("Resize", every, given("antialias", "axes", "keep_aspect_ratio_policy"),
          "it refuses or ignores antialias, axes and keep_aspect_ratio_policy"),
    Limit("Resize", every, lambda s: s.attr("coordinate_transformation_mode") not in _COORDINATE_MODES,
          "it lacks this coordinate_transformation_mode"),
    Limit("Resize", before(8, 5), computed(2), "the scales must be a constant"),
    Limit("Resize", before(8, 5), lambda s: s.attr("mode") == "cubic", "it has no cubic mode"),
    Limit("Resize", every, _resizes_outer_axes, "it interpolates along the innermost axes only"),
    Limit("Resize", every, _rounds_size, "it misplaces the samples unless each scaled size is a whole number"),
    Limit("Resize", rtx, lambda s: len(s.shape()) < 4 and s[0].static_shape is None,
          "after a recurrent layer it builds only at rank 4, or with static shapes"),
    Limit("GridSample", every, lambda s: len(s.shape()) != 4, "it takes rank 4 only"),
    Limit("GridSample", every, lambda s: s.attr("mode") == "cubic", "it weighs a cubic sample differently"),
)
# fmt: on
