"""Layers that a release runs in floats, and fails on or gets wrong in INT8. They are from reports, and were not run."""

from __future__ import annotations

from trtc.analysis.context import Site
from trtc.targets.limits.predicates import Limit, always, before, every


def _is_depthwise_with_swish(site: Site) -> bool:
    readers = {node.op_type for node in site.node.outputs[0].consumers()}
    return site.attr("group") > 1 and bool(readers & {"Sigmoid", "Swish"})


# fmt: off
INT8_LIMITS = (
    Limit("Conv Gemm MatMul", before(8, 0), always, "explicit quantization (Q/DQ) is not supported"),
    Limit("ConvTranspose", every, always, "in INT8 it is refused with groups or unequal channels, and wrong before Q"),
    Limit("Conv", before(10, 0), _is_depthwise_with_swish, "a depthwise Conv with Swish has no INT8 implementation"),
)
# fmt: on
