"""Element types that an operator does not take."""

from __future__ import annotations

from trtc.analysis.site import Site, known
from trtc.ir.dtypes import BOOL, FLOATS, I8, INTEGERS
from trtc.ir.schema import REDUCTIONS
from trtc.targets.limits.terms import Limit, before, computed, every, typed

_REDUCTIONS = " ".join(REDUCTIONS)
_QDQ = "QuantizeLinear DequantizeLinear"


def _is_symmetric_int8(site: Site) -> bool:
    quantized = site[0] if site.node.op_type == "DequantizeLinear" else site.analysis.fact(site.node.outputs[0])
    return quantized.dtype == I8 and (not site.has(2) or site[2].bounds == (0, 0))


# fmt: off
LIMITS = (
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
    Limit(_QDQ, every, computed(1, 2), "the scale and zero point must be constants"),
    Limit("Range", before(8, 5), typed(FLOATS), "it takes integers only"),
)
# fmt: on
