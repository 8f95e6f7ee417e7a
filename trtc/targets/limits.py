"""The forms of each operator that a release refuses, or builds and gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Origin
from trtc.analysis.site import Site, known
from trtc.ir.dtypes import BOOL, FLOATS, I8, INTEGERS
from trtc.ir.nodes import operand, use_count
from trtc.ir.schema import REDUCTIONS
from trtc.targets.devices import Release

Releases: TypeAlias = Callable[[Release], bool]
Test: TypeAlias = Callable[[Site], Any]


@attrs.frozen
class Limit:
    """On `releases`, a node of one of `ops` is illegal if `test` holds, or needs a fact that is unknown."""

    ops: str
    releases: Releases
    test: Test
    reason: str


def every(release: Release) -> bool:
    return True


def before(major: int, minor: int) -> Releases:
    return lambda release: release.version < (major, minor)


def computed(*indices: int) -> Test:
    return lambda site: any(v is not None and v.const_value is None for v in (operand(site.node, i) for i in indices))


def typed(dtypes: Container[ir.DataType], index: int = 0) -> Test:
    return lambda site: site[index].dtype in dtypes


def given(*names: str) -> Test:
    """Any of these attributes differs from its default."""
    return lambda site: any(name in site.node.attributes for name in names)


def uses_result(first: int) -> Test:
    return lambda site: any(use_count(value) for value in site.node.outputs[first:])


def _resizes_outer_axes(site: Site) -> bool:
    inner = {"nearest": 8, "linear": 3, "cubic": 2}[site.attr("mode")]
    result = site.analysis.fact(site.node.outputs[0]).shape
    return result is None or site.shape()[:-inner] != result[:-inner]


def _branches_differ(site: Site) -> bool:
    then, other = (map(site.analysis.fact, site.attr(name).outputs) for name in ("then_branch", "else_branch"))
    return any(left.shape is None or left.shape != right.shape for left, right in zip(then, other))


def _carried_shape_changes(site: Site) -> bool:
    results = [site.analysis.fact(value).shape for value in site.node.outputs]
    return any(site.shape(index) != results[index - 2] for index in range(2, len(site.node.inputs)))


def _scans_unknown_length(site: Site) -> bool:
    scans = site.node.outputs[len(site.node.inputs) - 2 :]
    return any(site.analysis.fact(value).shape_depends_on_data for value in scans)


def _is_symmetric_int8(site: Site) -> bool:
    quantized = site[0] if site.node.op_type == "DequantizeLinear" else site.analysis.fact(site.node.outputs[0])
    return quantized.dtype == I8 and (not site.has(2) or site[2].bounds == (0, 0))


def _plain_einsum(site: Site) -> bool:
    operands = site.attr("equation").replace(" ", "").partition("->")[0].split(",")
    return len(operands) <= 2 and all(
        each.isalpha() and each.islower() and len(set(each)) == len(each) for each in operands
    )


_REDUCTIONS = " ".join(REDUCTIONS)
_RNNS = "RNN GRU LSTM"
_POOLS = "MaxPool AveragePool LpPool"
_QDQ = "QuantizeLinear DequantizeLinear"
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
MAX_TOP_K = 3840

# fmt: off
LIMITS = (
    # Types
    Limit("MatMul Gemm Einsum PRelu", every, typed(INTEGERS), "it takes floats only"),
    Limit("ArgMax ArgMin", before(8, 6), typed(INTEGERS), "it takes floats only"),
    Limit("TopK", before(10, 0), typed(INTEGERS), "it takes floats only, or computes in them"),
    Limit("Pow", every, lambda s: s[0].dtype not in FLOATS or s[1].dtype != s[0].dtype,
          "it takes two floats of one type"),
    Limit("Relu", before(10, 0), typed(INTEGERS), "it takes floats only"),
    Limit("Clip Shrink Erf ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize", every, typed(INTEGERS),
          "it takes floats only, or rounds integers differently"),
    Limit(f"{_REDUCTIONS} DepthToSpace SpaceToDepth Resize Pad", every, typed({BOOL}), "it does not take bools"),
    Limit("Equal", before(10, 0), typed({BOOL}), "it does not take bools"),
    Limit("Gather GatherND GatherElements", before(8, 5), typed({BOOL}), "it does not take bools"),
    Limit("Where", before(8, 5), typed({BOOL}, 1), "it does not take bools"),
    Limit("Cast", before(8, 5), lambda s: s.attr("to") == BOOL, "it cannot give bools"),
    Limit("Mod", every, lambda s: s[0].dtype in INTEGERS and any(known(fact.value_range)[0] < 0 for fact in s.facts),
          "it gives a remainder of the wrong sign for negative integers"),
    Limit(_QDQ, every, lambda s: not _is_symmetric_int8(s), "only int8 with a zero point of 0 is supported"),
    # Operands that must be constants
    Limit(f"{_REDUCTIONS} Squeeze Unsqueeze", every, computed(1), "the axes must be a constant"),
    Limit("Slice", before(10, 3), computed(3), "the axes must be a constant"),
    Limit("CumSum", every, computed(1), "the axis must be a constant"),
    Limit("OneHot", every, computed(1), "the depth must be a constant"),
    Limit("TopK", before(8, 6), computed(1), "K must be a constant"),
    Limit("InstanceNormalization", before(10, 0), computed(1, 2), "the scale and bias must be constants"),
    Limit(_QDQ, every, computed(1, 2), "the scale and zero point must be constants"),
    Limit("Clip Pad", before(8, 2), computed(1, 2), "its limits must be constants"),
    Limit("If", before(8, 2), computed(0), "the condition must be a constant"),
    Limit("Conv ConvTranspose", before(8, 5), computed(1, 2), "the weights and bias must be constants"),
    Limit("Resize", before(8, 5), computed(2), "the scales must be a constant"),
    Limit("Range", before(8, 5), typed(FLOATS), "it takes integers only"),
    Limit("STFT", every, computed(1, 2, 3), "the step and window must be constants"),
    # Forms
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
    Limit(_RNNS, every, given("layout"), "it ignores layout"),
    Limit("LSTM", every, given("input_forget"), "it cannot couple the input and forget gates"),
    Limit("Einsum", every, lambda s: not _plain_einsum(s),
          "it takes two operands at most, with no ellipsis or diagonal"),
    Limit("Trilu", before(8, 6), lambda s: len(s.shape()) > 3, "it takes rank 2 or 3 only"),
    Limit("ReverseSequence", before(10, 0), lambda s: s[0].static_shape is None, "it takes static shapes only"),
    # Control flow
    Limit("If", every, _branches_differ, "both branches must give the same shapes"),
    Limit("Loop", every, _carried_shape_changes, "a carried value must keep its shape"),
    Limit("Loop", every, _scans_unknown_length, "a scan output needs a length that is known before the loop runs"),
    Limit("Loop", every, lambda s: not s.has(1), "it needs the condition to be given"),
)
# fmt: on

# The operands that TensorRT reads as shape tensors, which it must evaluate before any data.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
