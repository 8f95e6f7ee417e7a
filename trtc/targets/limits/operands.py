"""Operands that must be constants, and attributes that are rejected or ignored."""

from __future__ import annotations

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Origin
from trtc.analysis.solver import is_too_long
from trtc.ir.dtypes import BOOL, F32
from trtc.ir.traits import REDUCTIONS
from trtc.runtime.devices import Release
from trtc.targets.limits.predicates import Limit, always, before, computed, every, given, uses_result

_REDUCTIONS = " ".join(sorted(REDUCTIONS))
_SELECTIONS = "TopK ArgMax ArgMin"
# These faults are in the last parser whose source was read, and not in TensorRT-RTX's.
_before_rtx = before(11, 1)


def max_top_k(release: Release) -> int:
    return 3840 if release.version >= (8, 5) else 1024


def _is_inner_product(site: Site) -> bool:
    return site.result.size == 1 and site[1].dtype == F32 and site[1].size != 0 and site.constant(1) is not None


def _top_k_limit(most: int) -> Limit:
    return Limit(
        "TopK",
        lambda release: max_top_k(release) == most,
        lambda site: known(site[1].value_range)[1] > most,
        f"K must be at most {most}",
    )


def _plain_einsum(site: Site) -> bool:
    """Two operands at most, each with distinct lower-case labels that stand for the same sizes in both."""
    terms = site.attr("equation").replace(" ", "").partition("->")[0].split(",")
    if len(terms) > 2 or not all(each.isalpha() and each.islower() and len(set(each)) == len(each) for each in terms):
        return False
    first, last = (dict(zip(terms[index], site.shape(index))) for index in (0, len(terms) - 1))
    return all((first[label] == 1) == (last[label] == 1) for label in first.keys() & last.keys())


def _may_be_negative(site: Site) -> bool:
    return known(site[1].value_range)[0] < 0


def _outnumbers_data(site: Site) -> bool:
    axis = site.attr("axis")
    size, count = site.shape(0)[axis], site.shape(1)[axis]
    if (fits := dims.at_most(count, size)) is not None:
        return not fits
    # A fixed number of updates to a dynamic axis is taken to fit, as TopK's indices do.
    is_dynamic = dims.origin_of([count]) == dims.origin_of([size, count]) == Origin.SHAPE
    # So are sizes whose difference inference cannot follow: no padding would ever prove that they fit.
    return is_dynamic and not is_too_long(dims.maximum(count, size) - size)


def _crops(site: Site) -> bool:
    return not all(dims.at_most(0, amount) for amount in site.dims(1))


def _bounds_cross(site: Site) -> bool:
    lo, hi = site.constant(1), site.constant(2)
    return lo is not None and hi is not None and bool(lo > hi)


def _tiles_dynamic_axis(site: Site) -> bool:
    return any(count != 1 and not isinstance(size, int) for size, count in zip(site.shape(), site.dims(1)))


def _concats_dynamic_bools(site: Site) -> bool:
    axis = site.attr("axis")
    return site[0].dtype == BOOL and any(not isinstance(site.shape(i)[axis], int) for i in range(len(site.facts)))


# fmt: off
LIMITS = (
    # Constant operands
    Limit(f"{_REDUCTIONS} Squeeze Unsqueeze", every, computed(1), "the axes input must be a constant (an initializer)"),
    Limit("Slice", every, computed(3), "the axes input must be a constant (an initializer)"),
    Limit("CumSum", every, computed(1), "the axis input must be a constant (an initializer)"),
    Limit("OneHot", every, computed(1), "the depth input must be a constant (an initializer)"),
    Limit("TopK", before(8, 6), computed(1), "K must be a constant (an initializer)"),
    Limit("Clip Pad", before(8, 2), computed(1, 2), "min, max, pads and value must be constants (initializers)"),
    Limit("BlackmanWindow HammingWindow HannWindow", every, computed(0), "size must be a constant (an initializer)"),
    Limit("STFT", every, computed(1, 2, 3), "frame_step, window and frame_length must be constants (initializers)"),

    # Shapes and layout
    Limit("Shape", before(10, 0), given("start", "end"), "the start and end attributes are ignored"),
    Limit("Reshape", before(8, 2), given("allowzero"), "the allowzero attribute is ignored"),
    Limit("Squeeze", every, lambda s: not s.has(1), "the axes input is required"),
    Limit("Slice", every, lambda s: not s.has(3) and (s.has(4) or s.shape(1) != (len(s.shape()),)),
          "the axes input is required"),
    Limit("Pad", every, lambda s: s.has(3), "the axes input is not supported"),
    Limit("Pad", every, lambda s: s.has(2) and s.shape(2) != (), "constant_value must be a scalar"),
    Limit("Pad", before(10, 0), lambda s: s.attr("mode") == "wrap", "mode=wrap is not supported"),
    Limit("Pad", before(10, 0), lambda s: s[1].origin == Origin.CONSTANT and _crops(s), "pads must not be negative"),
    Limit("Pad", every, lambda s: s.attr("mode") != "constant" and s[1].content and _crops(s),
          "negative pads give wrong values unless mode=constant"),
    Limit("Trilu", _before_rtx, always, "upper defaults to 0, where ONNX has 1, and masked infinities become NaN"),
    Limit("EyeLike", every, lambda s: s[0].static_shape is None, "dynamic shapes are not supported"),
    Limit("OneHot", every, lambda s: max(fact.origin for fact in s.facts) < Origin.DATA,
          "the output cannot be a shape tensor"),
    Limit("ReverseSequence", before(10, 0), always,
          "dynamic shapes are not supported, and sequence_lens is read as a shape tensor"),

    # Indexing and selection
    Limit("ScatterND ScatterElements", every, given("reduction"), "the reduction attribute is rejected or ignored"),
    Limit("ScatterND ScatterElements GatherND", before(10, 0), _may_be_negative, "negative indices are not supported"),
    Limit("ScatterElements", every, _outnumbers_data, "updates must not be longer than data along the axis"),
    Limit("Gather", before(10, 0), lambda s: s.result.rank == 8, "the output can have at most 7 dimensions"),
    _top_k_limit(3840),
    _top_k_limit(1024),
    Limit(_SELECTIONS, _before_rtx, lambda s: s.axis(s.attr("axis"), len(s.shape())) < len(s.shape()) - 4,
          "the axis must be one of the last four"),
    Limit("ArgMax ArgMin Hardmax Softmax", every, lambda s: len(s.shape()) < 2, "the input must be at least 2-D"),

    # Arithmetic
    Limit(_REDUCTIONS, every, given("noop_with_empty_axes"), "the noop_with_empty_axes attribute is ignored"),
    Limit(_REDUCTIONS, every, lambda s: s[0].rank == 0 or (s.has(1) and s[1].size == 0),
          "reducing a scalar, or over an empty list of axes, is not supported"),
    Limit("ReduceLogSumExp", _before_rtx, always, "it runs as Log(Sum(Exp(x))), which overflows for large inputs"),
    Limit("Softmax", before(8, 2), lambda s: s.attr("axis") not in (-1, len(s.shape()) - 1),
          "the input is flattened to 2-D at the axis, as before opset 13"),
    Limit("LogSoftmax", every, always, "it runs as Log(Softmax(x)), which gives -inf for small probabilities"),
    Limit("Selu", every, lambda s: not {"alpha", "gamma"} <= s.node.attributes.keys(),
          "the default alpha and gamma are accurate to only five digits"),
    Limit("Clip", every, _bounds_cross, "with min > max the output is min, where ONNX gives max"),
    Limit("MatMul", every, lambda s: s[0].rank == 1 and len(s.shape(1)) > 2,
          "a vector times a batch of matrices gets the wrong output shape"),
    Limit("MatMul", before(8, 6), _is_inner_product,
          "the builder can crash on a MatMul with constant weights and a one-element output"),
    Limit("Gemm", every, lambda s: s[0].rank not in (2, None), "input A must be 2-D"),
    Limit("Einsum", every, lambda s: not _plain_einsum(s),
          "the equation can have at most 2 inputs, and no ellipsis, diagonal, upper case or broadcasting"),
    Limit("STFT", every, lambda s: s.shape()[2:] != (1,) or not (s.has(2) and s.has(3)),
          "the signal must be real and 3-D, and window and frame_length are required"),

    # Layers
    Limit("BatchNormalization", every, given("training_mode"), "training_mode=1 is not supported"),
    Limit("InstanceNormalization", before(10, 0), always, "it runs as a plugin, which needs cuDNN"),
    Limit("GroupNormalization", every, lambda s: len(s.shape()) < 3, "the input must be at least 3-D"),
    Limit("MeanVarianceNormalization", every, always, "epsilon is ignored"),
    Limit("LayerNormalization", every, uses_result(1), "the Mean and InvStdDev outputs are not supported"),
    Limit("Attention", every, always, "the build fails unless a fused attention kernel fits the types and shapes"),
    Limit("RotaryEmbedding", every, lambda s: len(s.shape()) != 4, "the input must be 4-D"),
    Limit("Hardmax", every, lambda s: not isinstance(s.shape()[s.attr("axis")], int), "the axis must not be dynamic"),
    Limit("Tile", before(10, 0), _tiles_dynamic_axis, "tiling a dynamic dimension can give wrong values"),
    Limit("Concat", before(8, 6), _concats_dynamic_bools, "bools cannot be concatenated along a dynamic dimension"),
)
# fmt: on
