"""The table of operator traits. A module that needs another family derives it from these by set algebra."""

from __future__ import annotations


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The result has the first operand's elements in their order.
RESHAPES = _ops("Flatten Reshape Squeeze Unsqueeze")
# It has all of them and no others, in any order and perhaps repeated.
KEEPS_ELEMENTS = RESHAPES | _ops("Expand Identity Tile Transpose")
# The layout operators that exporters put around arithmetic.
LAYOUT = RESHAPES | _ops("Concat Expand Gather Identity Slice Split Transpose")
GATHERS = _ops("Gather GatherElements GatherND")
SCATTERS = _ops("ScatterElements ScatterND")
INDEXED = GATHERS | SCATTERS  # the second operand holds indices
# Every element of the result is an element of an operand, or 0.
MOVES = KEEPS_ELEMENTS | LAYOUT | GATHERS
MOVES |= _ops("CenterCropPad Compress DepthToSpace Pad ReverseSequence SpaceToDepth Trilu Where")
# Likewise, and which one depends on their order.
PICKS = _ops("Clip Max MaxPool Min ReduceMax ReduceMin Relu TopK")
# The result says where the greatest or least elements are.
RANKS = _ops("ArgMax ArgMin Hardmax TopK")
# No element of the operand is read.
READS_SHAPE = _ops("Shape Size")

INEQUALITIES = _ops("Greater GreaterOrEqual Less LessOrEqual")
COMPARISONS = INEQUALITIES | {"Equal"}
ROUNDINGS = _ops("Ceil Floor Round")
BITWISE = _ops("BitwiseAnd BitwiseOr BitwiseXor")
UNARY = ROUNDINGS | _ops(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu"""
)
BROADCASTING = COMPARISONS | BITWISE | _ops("Add And BitShift Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor")
ELEMENTWISE = UNARY | BROADCASTING | {"Cast", "Clip"}

REDUCTIONS = frozenset(f"Reduce{kind}" for kind in _ops("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"))
# Conv and MatMul layers, which do nearly all of a model's multiply-adds.
GEMMS = _ops("Conv ConvTranspose Einsum Gemm MatMul")
RECURRENT = _ops("GRU LSTM RNN")
LAYERS = GEMMS | RECURRENT
RANDOM_OPS = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

# On integers, the low bits of the result follow from the low bits of the operands.
WRAPS = _ops("Add CumSum Gemm MatMul Mul Neg ReduceProd ReduceSum ReduceSumSquare Sub Sum")
