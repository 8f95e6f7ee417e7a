"""Families of operators, by what they do to elements."""

from __future__ import annotations

# Every element of the result is an element of an operand, or 0.
MOVES = frozenset({
    "CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "Pad", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose",
    "Trilu", "Unsqueeze", "Where",
})  # fmt: skip

# Likewise, and which one depends on their order.
PICKS = frozenset({"Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "TopK"})

# On integers, the low bits of the result follow from the low bits of the operands.
WRAPS = frozenset({
    "Add", "CumSum", "Gemm", "MatMul", "Mul", "Neg", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Sub", "Sum",
})  # fmt: skip

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
