"""The release in which TensorRT gained each operator. One that is not listed is in none, or is a plugin."""

from __future__ import annotations

from trtc.runtime.devices import Release, Version

_GAINED: dict[Version, str] = {
    (7, 1): """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Clip
        Concat ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand
        Flatten Floor Gather Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GRU HardSigmoid Identity If
        InstanceNormalization LeakyRelu Less Log LogSoftmax Loop LRN LSTM MatMul Max MaxPool Mean Min Mul Neg Not Or Pad
        Pow PRelu QuantizeLinear RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RNN Scan
        Selu Shape Sigmoid Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan
        Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Where""",
    (8, 2): """Celu CumSum Einsum EyeLike GatherElements GatherND GreaterOrEqual IsNaN LessOrEqual LpNormalization
        LpPool ReverseSequence Round ScatterElements ScatterND Sign""",
    (8, 5): """GridSample HardSwish MeanVarianceNormalization Mod NonMaxSuppression NonZero OneHot RandomNormal
        RandomNormalLike Shrink Trilu Xor""",
    (8, 6): "IsInf LayerNormalization",
    (10, 0): "CastLike Gelu Hardmax Mish",
    (10, 4): "BlackmanWindow HammingWindow HannWindow",
    (10, 5): "STFT",
    (10, 9): "GroupNormalization",
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding",
}

SINCE: dict[str, Version] = {op: version for version, ops in _GAINED.items() for op in ops.split()}

# These need a plugin or a kernel that TensorRT-RTX does not ship.
_MISSING_FROM_RTX = frozenset({"NonMaxSuppression", "NonZero"})


def has_operator(release: Release, op: str) -> bool:
    return op in SINCE and SINCE[op] <= release.version and not (release.rtx and op in _MISSING_FROM_RTX)
