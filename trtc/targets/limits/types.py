"""Element types that an operator does not take."""

from __future__ import annotations

import math

import onnx_ir as ir

from trtc.analysis.context import Site, known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Fact, constant_fact
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import BF16, BOOL, F32, FLOATS, I8, I32, I64, INTEGERS, fits
from trtc.ir.nodes import operands, producer
from trtc.ir.traits import REDUCTIONS
from trtc.targets.limits.predicates import Limit, always, before, computed, every, given, typed

_REDUCTIONS = " ".join(sorted(REDUCTIONS))
_QDQ = "QuantizeLinear DequantizeLinear"
_WITHOUT_BFLOAT16 = "ConvTranspose GridSample GRU HardSwish LpNormalization LSTM Mish RNN"
_NARROW = 2**16  # bounds this tight come from a narrow type or a table, and not from the most that a size can be


def wide_constants(site: Site) -> list[int]:
    """The operands that are int64 constants beyond 32 bits. A Slice clamps its bounds anyway."""
    inputs = site.node.inputs[:1] if site.node.op_type == "Slice" else site.node.inputs
    return [i for i, value in enumerate(inputs) if value and value.const_value is not None and _is_wide(site[i])]


def _is_wide(fact: Fact) -> bool:
    return fact.dtype == I64 and fact.bounds is not None and not fits(fact.bounds, I32)


def _overflows(site: Site) -> bool:
    """Whether a Mul of narrow data, such as bytes being packed into a word, can go beyond 32 bits."""
    if site[0].dtype != I64 or site.result.origin <= Origin.SHAPE:
        return False
    sizes = [max(map(abs, known(fact.value_range))) for fact in site.facts]
    is_tight = all(size <= _NARROW or fact.origin == Origin.CONSTANT for size, fact in zip(sizes, site.facts))
    return is_tight and math.prod(sizes) > 2**31


def _has_negatives(site: Site) -> bool:
    return site[0].dtype in INTEGERS and any(known(fact.value_range)[0] < 0 for fact in site.facts)


def _is_plain_fmod(site: Site) -> bool:
    return bool(site.attr("fmod")) and site[1].bounds is not None and all(map(math.isfinite, site[1].bounds))


def _divides_roughly(site: Site) -> bool:
    """A power of two divides exactly, and so does the host, which computes sizes."""
    if site.result.origin < Origin.DATA and site.result.fits_shape_tensor:
        return False
    divisor = site.constant(1)
    return divisor is None or any(abs(math.frexp(each)[0]) != 0.5 for each in divisor.flat)


def rough_quotient(analysis: Analysis, node: ir.Node) -> ir.Node | None:
    """The float32 Div whose result `node` rounds to an integer, if its last bits may be off."""
    division, (result,) = producer(node.inputs[0], "Div"), node.outputs
    if division is None or analysis.fact(division.outputs[0]).dtype != F32:
        return None
    rounds = node.op_type != "Cast" or analysis.fact(result).dtype in INTEGERS
    return division if rounds and _divides_roughly(Site(analysis, division)) else None


def _is_symmetric_int8(site: Site) -> bool:
    return site.has(2) and site[2].dtype == I8 and site[2].bounds == (0, 0)


def _has_plain_scale(site: Site) -> bool:
    real = site[0] if site.node.op_type == "QuantizeLinear" else site.result
    scale = site.constant(1)
    return real.dtype == site[1].dtype and scale is not None and bool((scale > 0).all()) and len(site.shape()) > 0


def _reads_loose_int8(site: Site) -> bool:
    source: ir.Value = operands(site.node)[0]
    return source.const_value is None and producer(source, "QuantizeLinear") is None


# fmt: off
LIMITS = (
    Limit("MatMul Gemm Einsum PRelu Relu", every, typed(INTEGERS), "integer inputs are not supported"),
    Limit("ArgMax ArgMin TopK", before(10, 0), typed(INTEGERS),
          "integer inputs are rejected, or compared in float32, which is inexact above 2^24"),
    Limit("Sign", before(10, 0), typed(INTEGERS), "integer inputs are not supported"),
    Limit("Pow", every, lambda s: s[0].dtype not in FLOATS or s[1].dtype != s[0].dtype,
          "the base and the exponent must have the same floating-point type"),
    Limit("Clip Shrink Erf ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize", every, typed(INTEGERS),
          "integer inputs are rejected, or rounded differently from ONNX"),
    Limit(f"{_REDUCTIONS} DepthToSpace SpaceToDepth Resize Pad", every, typed({BOOL}), "bool inputs are not supported"),
    Limit("Equal ScatterND ScatterElements Trilu ReverseSequence", before(10, 0), typed({BOOL}),
          "bool inputs are not supported"),
    Limit("Gather GatherND GatherElements", before(8, 5), typed({BOOL}), "bool inputs are not supported"),
    Limit("Where", before(8, 5), typed({BOOL}, 1), "bool inputs are not supported"),
    Limit("Cast", before(8, 5), lambda s: s.attr("to") == BOOL, "casting to bool is not supported"),
    Limit("Mod", every, _has_negatives, "the remainder of negative integers can be wrong"),
    Limit("Mod", every, lambda s: s[0].dtype in FLOATS and not _is_plain_fmod(s),
          "floating-point inputs need fmod=1, and an infinite divisor gives NaN"),
    Limit("Mod", every, lambda s: s[0].dtype in FLOATS and _divides_roughly(s),
          "the floating-point remainder loses precision as the quotient grows"),
    Limit("Floor Ceil Round Cast", every, lambda s: rough_quotient(s.analysis, s.node),
          "float32 Div is approximate, so rounding an exact quotient can be off by one"),
    Limit("GridSample", every, lambda s: s[0].dtype not in FLOATS or s[1].dtype != s[0].dtype,
          "the input and the grid must have the same floating-point type"),
    Limit(_WITHOUT_BFLOAT16, every, typed({BF16}), "bfloat16 inputs are not supported"),
    Limit("Range", before(8, 5), typed(FLOATS), "floating-point inputs are not supported, only integer ones"),
    Limit("Mul", before(9, 0), _overflows, "int64 is cast down to int32, and this multiplication can overflow it"),
    Limit("ConstantOfShape", before(9, 0), lambda s: s.attr("value") and _is_wide(constant_fact(s.attr("value"))),
          "int64 is cast down to int32, and the fill value does not fit"),
    Limit(_QDQ, every, computed(1, 2), "the scale and the zero point must be constants (initializers)"),
    Limit(_QDQ, every, lambda s: not _is_symmetric_int8(s),
          "only symmetric int8 Q/DQ is supported: the zero point must be given, and be 0"),
    Limit(_QDQ, every, lambda s: not _has_plain_scale(s),
          "the scale must be positive and of the data's type, and the data must not be a scalar"),
    Limit(_QDQ, every, given("block_size", "precision"), "block_size and precision are not supported for int8"),
    Limit(_QDQ, before(10, 0), lambda s: s[1].dtype != F32, "the scale must be float32"),
    Limit(_QDQ, before(10, 0), lambda s: s[1].size != 1 and "axis" not in s.node.attributes,
          "per-channel Q/DQ defaults to axis=0, where ONNX defaults to axis=1"),
    Limit(_QDQ, before(8, 0), always, "explicit quantization (Q/DQ) is not supported"),
    Limit("DequantizeLinear", every, _reads_loose_int8, "the int8 input must be a constant or a QuantizeLinear"),
)
# fmt: on
