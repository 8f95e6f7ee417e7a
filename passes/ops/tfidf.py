"""TfIdfVectorizer over integer tokens."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, I64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.tensor_ops import expected_size, padded, positions, sliced
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_MAX_COMPARED = 1 << 26  # tokens times n-grams


@legalize(
    "TfIdfVectorizer",
    example="""(x: i64[n, 9] in 1..2) => TfIdfVectorizer(x, mode="TF", pool_int64s=[1, 2], ngram_counts=[0, 0],
        ngram_indexes=[0], min_gram_length=2, max_gram_length=2, max_skip_count=1)""",
)
def count_ngrams(b: Edit, node: ir.Node) -> Results:
    """Compare every run of tokens with every n-gram of the pool."""
    (x,), pool, targets = operands(node), attribute(node, "pool_int64s"), attribute(node, "ngram_indexes")
    if not pool or len(set(targets)) < len(targets):
        raise Decline("the pool must hold integers, and each n-gram have a count of its own")
    if expected_size(b, b.fact(x).size or 0) * len(targets) > _MAX_COMPARED:
        raise Decline(f"it would compare more than {_MAX_COMPARED:,} pairs of a token and an n-gram")
    lengths = range(attribute(node, "min_gram_length"), attribute(node, "max_gram_length") + 1)
    parts, columns = [], np.zeros(max(targets) + 1, np.int64)  # column 0 of the counts is for n-grams that are left out
    first = counted = 0
    for length, tokens in enumerate(np.split(np.array(pool), attribute(node, "ngram_counts")[1:]), 1):
        grams = tokens.reshape(-1, length)
        if length in lengths and len(grams):
            strides = range(1, attribute(node, "max_skip_count") + 2 if length > 1 else 2)
            parts.append(functools.reduce(b.Add, (_occurrences(b, x, grams, stride) for stride in strides)))
            columns[list(targets[first : first + len(grams)])] = 1 + counted + np.arange(len(grams))
            counted += len(grams)
        first += len(grams)
    if not parts:
        raise Decline("no n-gram of the pool has a length that is counted")
    counts = b.Gather(padded(b, b.Concat(*parts, axis=-1), -1, 1, 0), columns, axis=-1)
    mode, weights = attribute(node, "mode"), attribute(node, "weights")
    counts = b.Min(counts, 1) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return counts
    by_column = np.zeros(len(columns), np.float32)
    by_column[list(targets)] = weights
    return b.Mul(counts, by_column)


def _occurrences(b: Edit, x: ir.Value, grams: Array, stride: int) -> ir.Value:
    """How often each of `grams` occurs along the last axis, with its tokens `stride` apart."""
    size, span = b.shape(x)[-1], (grams.shape[1] - 1) * stride
    tokens = b.Unsqueeze(padded(b, b.cast(x, I64), -1, 0, span), [-1])
    matches = b.Less(positions(b, size, 0, 2), size - span)
    for at, wanted in enumerate(grams.T):
        matches = b.And(matches, b.Equal(sliced(b, tokens, -2, at * stride, at * stride + size), wanted))
    return b.ReduceSum(b.cast(matches, F32), [-2], keepdims=0)
