"""Operands that must be constants, and attributes that are refused or ignored."""

from __future__ import annotations

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Origin
from trtc.ir.dtypes import BOOL, F32
from trtc.ir.schema import REDUCTIONS
from trtc.runtime.devices import Release
from trtc.targets.limits.predicates import Limit, always, before, computed, every, given, uses_result

_REDUCTIONS = " ".join(REDUCTIONS)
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
    """Two operands at most, each with distinct small letters that stand for the same sizes in both."""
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
    return isinstance(size, int) and isinstance(count, int) and count > size


def _crops(site: Site) -> bool:
    return not all(dims.at_most(0, amount) for amount in site.dims(1))


def _bounds_cross(site: Site) -> bool:
    lo, hi = site.constant(1), site.constant(2)
    return lo is not None and hi is not None and bool(lo > hi)


def _repeats_free_axis(site: Site) -> bool:
    return any(count != 1 and not isinstance(size, int) for size, count in zip(site.shape(), site.dims(1)))


def _joins_bools_on_free_axis(site: Site) -> bool:
    axis = site.attr("axis")
    return site[0].dtype == BOOL and any(not isinstance(site.shape(i)[axis], int) for i in range(len(site.facts)))


# fmt: off
LIMITS = (
    # Constant operands
    Limit(f"{_REDUCTIONS} Squeeze Unsqueeze", every, computed(1), "the axes must be a constant"),
    Limit("Slice", every, computed(3), "the axes must be a constant"),
    Limit("CumSum", every, computed(1), "the axis must be a constant"),
    Limit("OneHot", every, computed(1), "the depth must be a constant"),
    Limit("TopK", before(8, 6), computed(1), "K must be a constant"),
    Limit("Clip Pad", before(8, 2), computed(1, 2), "its limits must be constants"),
    Limit("BlackmanWindow HammingWindow HannWindow", every, computed(0), "the size must be a constant"),
    Limit("STFT", every, computed(1, 2, 3), "the step and window must be constants"),

    # Shapes and layout
    Limit("Shape", before(10, 0), given("start", "end"), "it ignores start and end"),
    Limit("Reshape", before(8, 2), given("allowzero"), "it ignores allowzero"),
    Limit("Squeeze", every, lambda s: not s.has(1), "it needs the axes to be given"),
    Limit("Slice", every, lambda s: not s.has(3) and (s.has(4) or s.shape(1) != (len(s.shape()),)),
          "it needs the axes to be given"),
    Limit("Pad", every, lambda s: s.has(3), "it does not take axes"),
    Limit("Pad", every, lambda s: s.has(2) and s.shape(2) != (), "the value must be a scalar"),
    Limit("Pad", before(10, 0), lambda s: s.attr("mode") == "wrap", "it has no wrap mode"),
    Limit("Pad", before(10, 0), lambda s: s[1].origin == Origin.CONSTANT and _crops(s),
          "it does not take negative amounts"),
    Limit("Pad", every, lambda s: s.attr("mode") != "constant" and s[1].content and _crops(s),
          "it repeats elements that a negative amount should have cut off"),
    Limit("Trilu", _before_rtx, always, "it takes the lower half by default, and clears infinities to NaN"),
    Limit("EyeLike", every, lambda s: s[0].static_shape is None, "it takes static shapes only"),
    Limit("OneHot", every, lambda s: max(fact.origin for fact in s.facts) < Origin.DATA, "it cannot give a size"),
    Limit("ReverseSequence", before(10, 0), always, "it takes static shapes only, and reads the lengths as sizes"),

    # Indexing and selection
    Limit("ScatterND ScatterElements", every, given("reduction"), "it has no reductions, or ignores them"),
    Limit("ScatterND ScatterElements GatherND", before(10, 0), _may_be_negative,
          "it does not define negative indices"),
    Limit("ScatterElements", every, _outnumbers_data, "it takes no more updates than the axis is long"),
    Limit("Gather", before(10, 0), lambda s: s.result.rank == 8, "its result can have seven axes at most"),
    _top_k_limit(3840),
    _top_k_limit(1024),
    Limit(_SELECTIONS, _before_rtx, lambda s: s.axis(s.attr("axis"), len(s.shape())) < len(s.shape()) - 4,
          "the axis must be one of the last four"),
    Limit("ArgMax ArgMin Hardmax Softmax", every, lambda s: len(s.shape()) < 2, "it needs two axes at least"),

    # Arithmetic
    Limit(_REDUCTIONS, every, given("noop_with_empty_axes"), "it ignores noop_with_empty_axes"),
    Limit(_REDUCTIONS, every, lambda s: s[0].rank == 0 or (s.has(1) and s[1].size == 0), "it needs an axis to reduce"),
    Limit("ReduceLogSumExp", _before_rtx, always, "it overflows for large elements"),
    Limit("Softmax", before(8, 2), lambda s: s.attr("axis") not in (-1, len(s.shape()) - 1),
          "it flattens the axes from `axis` on"),
    Limit("LogSoftmax", every, always, "it takes the Log of a Softmax, which gives -inf for a small probability"),
    Limit("Selu", every, lambda s: not {"alpha", "gamma"} <= s.node.attributes.keys(),
          "its default coefficients have five digits only"),
    Limit("Clip", every, _bounds_cross, "it gives the minimum where that is above the maximum"),
    Limit("MatMul", every, lambda s: s[0].rank == 1 and len(s.shape(1)) > 2,
          "it drops the wrong axis from a vector times a batch of matrices"),
    Limit("MatMul", before(8, 6), _is_inner_product,
          "the builder can crash on a product with weights that gives one number"),
    Limit("Gemm", every, lambda s: s[0].rank not in (2, None), "it takes matrices only"),
    Limit("Einsum", every, lambda s: not _plain_einsum(s),
          "it takes two operands at most, with no ellipsis, diagonal or broadcasting"),
    Limit("STFT", every, lambda s: s.shape()[2:] != (1,) or not (s.has(2) and s.has(3)),
          "it needs a real signal of rank 3, a window and a length"),

    # Layers
    Limit("BatchNormalization", every, given("training_mode"), "it has no training mode"),
    Limit("InstanceNormalization", before(10, 0), always, "it is a plugin there, which needs cuDNN"),
    Limit("GroupNormalization", every, lambda s: len(s.shape()) < 3, "it needs three axes at least"),
    Limit("MeanVarianceNormalization", every, always, "it ignores epsilon"),
    Limit("LayerNormalization", every, uses_result(1), "it cannot give the mean or deviation"),
    Limit("Attention", every, always, "it builds only where a fused kernel fits the types and sizes"),
    Limit("RotaryEmbedding", every, lambda s: len(s.shape()) != 4, "it takes rank 4 only"),
    Limit("Hardmax", every, lambda s: not isinstance(s.shape()[s.attr("axis")], int), "the axis must be static"),
    Limit("Tile", before(10, 0), _repeats_free_axis, "it can repeat a free axis at the wrong period"),
    Limit("Concat", before(8, 6), _joins_bools_on_free_axis, "it cannot join bools along a free axis"),
)
# fmt: on
