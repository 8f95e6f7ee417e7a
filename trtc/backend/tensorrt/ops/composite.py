"""Operators that have no layer, and that ONNX itself defines in terms of others."""

from __future__ import annotations

import onnx_ir as ir

from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.lowering.function_body import inline_body
from trtc.rewrite.builder import Builder


@converts(
    "Attention BlackmanWindow Celu HammingWindow HannWindow HardSwish LogSoftmax",
    "MeanVarianceNormalization Mish ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare RMSNormalization RotaryEmbedding",
    "Shrink",
)
def by_definition(net: Network, b: Builder, node: ir.Node) -> Result:
    return inline_body(b, node)
