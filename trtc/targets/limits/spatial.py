"""Limits on convolutions, pools and resampling."""

from __future__ import annotations

import contextlib
import math
from fractions import Fraction

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Dim, Origin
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


def _resizes_table_by_difference(site: Site) -> bool:
    """Myelin takes such a size for negative, as it would be for an empty input."""
    sizes = site.result.shape or () if site[0].origin == Origin.CONSTANT else ()
    with contextlib.suppress(ZeroDivisionError):
        return any(dims.evaluate(size, dict.fromkeys(dims.symbols(size), 0)) < 0 for size in sizes)
    return False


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
    Limit(f"{_CONVOLUTIONS} {_POOLS}", every, lambda s: len(s.shape()) > 5, "at most 3 spatial axes are supported"),
    Limit(_CONVOLUTIONS, before(8, 5), computed(1, 2), "the weights and the bias must be constants (initializers)"),
    Limit(_CONVOLUTIONS, every, lambda s: not isinstance(s.shape()[1], int) or s[1].static_shape is None,
          "the channel dimension and the shape of the weights must be static"),
    Limit("ConvTranspose", every, given("output_shape", "auto_pad"),
          "output_shape and auto_pad give a shifted output; only explicit pads work"),
    Limit("ConvTranspose", every, lambda s: given("strides")(s) and given("dilations")(s),
          "strides and dilations cannot be combined"),
    Limit("ConvTranspose", every, _pads_after_bias, "a non-constant bias is not added to the output_padding region"),
    Limit(_POOLS, every, given("dilations"), "dilations are not supported"),
    Limit(_POOLS, every, _overhangs,
          "with ceil_mode=1, a last window that extends past the input is handled differently from ONNX"),
    Limit(_POOLS, every, lambda s: math.prod(s.attr("kernel_shape")) >= _MAX_POOL_VOLUME,
          f"the kernel volume must be less than {_MAX_POOL_VOLUME:,}"),
    Limit("MaxPool", every, uses_result(1), "the Indices output is not supported"),
    Limit("LpPool", every, lambda s: s.attr("p") not in (1, 2), "p must be 1 or 2"),
    Limit("GlobalLpPool", every, lambda s: s.attr("p") % 2, "an odd p gives wrong values for negative inputs"),
    Limit("LRN", every, lambda s: not _is_plain_lrn(s),
          "the input must be 4-D, size odd and at most 15, beta in 0.01..1e5 and bias in 1e-5..1e10"),
    Limit("Resize", every, given("antialias", "axes", "keep_aspect_ratio_policy"),
          "the antialias, axes and keep_aspect_ratio_policy attributes are rejected or ignored"),
    Limit("Resize", every, lambda s: s.attr("coordinate_transformation_mode") not in _COORDINATE_MODES,
          "this coordinate_transformation_mode is not supported"),
    Limit("Resize", before(8, 5), computed(2), "the scales input must be a constant (an initializer)"),
    Limit("Resize", before(8, 5), lambda s: s.attr("mode") == "cubic", "mode=cubic is not supported"),
    Limit("Resize", every, _resizes_outer_axes,
          "only the innermost dimensions can be interpolated: 3 with mode=linear, 2 with mode=cubic"),
    Limit("Resize", every, _rounds_size, "the sampling positions are wrong unless size * scale is a whole number"),
    Limit("Resize", rtx, lambda s: len(s.shape()) < 4 and s[0].static_shape is None,
          "a dynamic input of fewer than 4 dimensions fails to build after an RNN, GRU or LSTM"),
    Limit("Resize", rtx, _resizes_table_by_difference,
          "the build can fail on a constant that is resized to a size such as 2 * n - 1"),
    Limit("GridSample", every, lambda s: len(s.shape()) != 4, "the input must be 4-D"),
    Limit("GridSample", every, lambda s: s.attr("mode") == "cubic", "mode=cubic uses different weights from ONNX"),
)
# fmt: on
