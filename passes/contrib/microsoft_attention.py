"""onnxruntime's fused attention, as MatMul, Softmax, MatMul. Heads are laid out [batch, head, position, channel]."""

from __future__ import annotations

import itertools
import math
from typing import Any

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import F32, I32, I64
from trtc.lowering.tensor_ops import positions, sliced
from trtc.passes.contrib.operands import arguments, ms, settings
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_COMMON = {"num_heads": 0, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}


@legalize(*ms("Attention"))
def ms_attention(b: Edit, node: ir.Node) -> Results:
    """Project to queries, keys and values, and attend."""
    unsupported = ("do_rotary", "rotary_embedding_dim", "past_present_share_buffer")
    given = settings(node, unsupported, qkv_hidden_sizes=None, **_COMMON)
    x, weights, bias, mask, past, extra = arguments(node, 6, 2)
    projected = b.MatMul(x, weights) if bias is None else b.Add(b.MatMul(x, weights), bias)
    return _self_attention(b, projected, mask, past, extra, given)


@legalize(*ms("QAttention"))
def ms_quantized_attention(b: Edit, node: ir.Node) -> Results:
    """Project as integers, and attend as floats."""
    given = settings(node, ("do_rotary", "past_present_share_buffer"), **_COMMON)
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = arguments(node, 9, 5)
    sums = b.Cast(b.MatMulInteger(x, weights, x_zero, w_zero), to=F32)
    projected = b.cast(b.Mul(sums, b.Mul(b.cast(x_scale, F32), b.cast(w_scale, F32))), b.fact(bias).dtype)
    return _self_attention(b, b.Add(projected, bias), mask, past, None, given)


def _self_attention(
    b: Edit,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    extra: ir.Value | None,
    given: dict[str, Any],
) -> Results:
    parts = _parts(b, projected, given.get("qkv_hidden_sizes") or [b.shape(projected)[-1] // 3] * 3)
    q, k, v = (_split_heads(b, part, given["num_heads"]) for part in parts)
    if past is not None:
        k, v = (b.Concat(b.Gather(past, index), new, axis=2) for index, new in enumerate((k, v)))
    y = _masked_attention(b, q, k, v, mask, extra, 0 if past is None else b.shape(past)[3], given)
    return [y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]


@legalize(*ms("MultiHeadAttention"))
def ms_multi_head_attention(b: Edit, node: ir.Node) -> Results:
    """Add the biases, split into heads, and attend."""
    given = settings(node, **_COMMON)
    q, k, v, bias, mask, extra, past_k, past_v = arguments(node, 8, 3)
    ranks = [len(b.shape(each)) for each in (q, k, v)]
    if ranks not in ([3, 3, 3], [3, 4, 4]):
        raise Decline("packed queries, keys and values are not supported")
    if bias is not None:
        width = b.shape(q)[2]
        biases = _parts(b, bias, [width, width, b.shape(bias)[0] - 2 * width])
        # Keys and values that are already in heads come from a cache, which has the bias in it.
        q, k, v = (b.Add(x, part) if rank == 3 else x for x, part, rank in zip((q, k, v), biases, ranks))
    q, k, v = (_split_heads(b, x, given["num_heads"]) if rank == 3 else x for x, rank in zip((q, k, v), ranks))
    if past_k is not None:
        k, v = b.Concat(past_k, k, axis=2), b.Concat(past_v, v, axis=2)
    return [_masked_attention(b, q, k, v, mask, extra, 0 if past_k is None else b.shape(past_k)[2], given), k, v]


@legalize(*ms("GroupQueryAttention"))
def ms_group_query_attention(b: Edit, node: ir.Node) -> Results:
    """Write the new keys and values into the cache, and attend causally with several query heads to each of them."""
    sizes = {"num_heads": 0, "kv_num_heads": 0, "local_window_size": -1}
    rest = {"scale": 0.0, "softcap": 0.0, "do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": -1}
    given = settings(node, ("qk_output",), **sizes, **rest)
    q, k, v, past_k, past_v, last, total, cos, sin, position_ids, extra = arguments(node, 11, 1)
    heads, groups = given["num_heads"], given["kv_num_heads"]
    if given["smooth_softmax"] == 1 or last is None or not (lengths := b.fact(total).content):
        raise Decline("it needs the sequence lengths, and a plain softmax")
    if k is None:
        head_size = b.shape(q)[2] // max(heads + 2 * groups, 1)
        q, k, v = _parts(b, q, [count * head_size for count in (heads, groups, groups)])
    q, k, v = _split_heads(b, q, heads), _split_heads(b, k, groups), _split_heads(b, v, groups)
    batch, _, count, head_size = b.shape(q)
    last = b.reshape(b.cast(last, I32), (batch, 1, 1, 1))
    start = b.Max(b.Sub(last, count - 1), 0)  # a first prompt starts at 0, and may be padded on the right
    own = b.Add(start, positions(b, count, 2, 4, I32))
    if given["do_rotary"]:
        ids = b.Cast(b.reshape(own, (batch, count)), to=I64) if position_ids is None else position_ids
        if cos is None or sin is None or len(b.shape(ids)) != 2:
            raise Decline("its rotary embedding needs both tables, and a position for every token")
        turn = {"interleaved": given["rotary_interleaved"], "rotary_embedding_dim": 2 * _static(b.shape(cos)[1])}
        q, k = (b.RotaryEmbedding(x, cos, sin, ids, **turn) for x in (q, k))
    length = count if past_k is None else dims.maximum(lengths[0], b.shape(past_k)[2])
    if past_k is not None:
        k, v = _cached(b, past_k, k, start, length), _cached(b, past_v, v, start, length)

    # The queries of one group are stacked, so that the keys and values need not be repeated.
    stacked = b.reshape(q, (batch, groups, heads // groups * count, head_size))
    scores = b.reshape(_scores(b, stacked, k, given["scale"]), (batch, heads, count, length))
    if cap := given["softcap"]:
        scores = b.Mul(b.Tanh(b.Div(scores, cap)), cap)
    if extra is not None:
        if cap or b.shape(extra)[3] != length:
            raise Decline("its attention bias must be as long as the cache, with no softcap")
        scores = b.Add(scores, extra)
    others = positions(b, length, 3, 4, I32)
    hidden = b.Greater(others, b.Min(own, last))
    if (window := given["local_window_size"]) >= 0:
        hidden = b.Or(hidden, b.Less(others, b.Sub(own, window - 1)))
    weights = b.reshape(b.Softmax(_hide(b, scores, hidden)), (batch, groups, heads // groups * count, length))
    return [_merge_heads(b, b.reshape(b.MatMul(weights, v), (batch, heads, count, head_size))), k, v]


def _static(size: Dim) -> int:
    if not isinstance(size, int):
        raise Decline("the size of a head must be static")
    return size


def _parts(b: Edit, x: ir.Value, widths: list[Dim]) -> list[ir.Value]:
    edges = itertools.accumulate(widths, initial=0)
    return [sliced(b, x, len(b.shape(x)) - 1, start, end) for start, end in itertools.pairwise(edges)]


def _split_heads(b: Edit, x: ir.Value, heads: int) -> ir.Value:
    if len(shape := b.shape(x)) != 3 or heads < 1 or _static(shape[2]) % heads:
        raise Decline("an operand cannot be split into that many heads")
    return b.Transpose(b.reshape(x, (*shape[:2], heads, shape[2] // heads)), perm=[0, 2, 1, 3])


def _merge_heads(b: Edit, x: ir.Value) -> ir.Value:
    batch, heads, count, head_size = b.shape(x)
    return b.reshape(b.Transpose(x, perm=[0, 2, 1, 3]), (batch, count, heads * head_size))


def _scores(b: Edit, q: ir.Value, k: ir.Value, scale: float) -> ir.Value:
    factor = scale or 1 / math.sqrt(_static(b.shape(q)[3]))
    return b.MatMul(b.Mul(q, factor), b.Transpose(k, perm=[0, 1, 3, 2]))


def _hide(b: Edit, scores: ir.Value, hidden: ir.Value) -> ir.Value:
    return b.Where(hidden, float(b.fact(scores).dtype.min), scores)


def _masked_attention(
    b: Edit,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    extra: ir.Value | None,
    past: Dim,
    given: dict[str, Any],
) -> ir.Value:
    scores = _scores(b, q, k, given["scale"])
    batch, _, count, length = b.shape(scores)
    others = positions(b, length, 3, 4, I32)
    if extra is not None:
        scores = b.Add(scores, extra)
    if mask is not None:
        dtype, penalty = b.fact(scores).dtype, given["mask_filter_value"]
        masked = _masked_keys(b, b.cast(mask, I32), batch, others)
        if penalty < float(dtype.min):  # it would swamp the scores, and adding the lowest float16 can overflow
            scores = _hide(b, scores, masked)
        else:
            scores = b.Add(scores, b.cast(b.Mul(b.Cast(masked, to=F32), penalty), dtype))
    if given["unidirectional"] and count != 1:
        hidden = b.Greater(others, b.Add(positions(b, count, 2, 4, I32), past))
        # A lone query sees every key, even where the keys are not its own past.
        is_own_past = length == past + count
        scores = _hide(b, scores, hidden if is_own_past else b.And(hidden, b.Greater(b.constant(count), 1)))
    return _merge_heads(b, b.MatMul(b.Softmax(scores), v))


def _masked_keys(b: Edit, mask: ir.Value, batch: Dim, keys: ir.Value) -> ir.Value:
    """From a flag for each key, or each pair; or from each sequence's end, and then perhaps each one's start."""
    shape = b.shape(mask)
    if len(shape) in (2, 3):
        return b.Less(b.Unsqueeze(mask, [1, 2][: 4 - len(shape)]), 1)
    if shape not in ((batch,), (2 * batch,)):
        raise Decline(f"its mask has the shape {list(shape)}, which is of no supported form")
    limits = b.Unsqueeze(mask, [1, 2, 3])
    if shape == (batch,):
        return b.Not(b.Less(keys, limits))
    ends, starts = sliced(b, limits, 0, 0, batch), sliced(b, limits, 0, batch, 2 * batch)
    return b.Or(b.Not(b.Less(keys, ends)), b.Less(keys, starts))


def _cached(b: Edit, past: ir.Value, new: ir.Value, start: ir.Value, length: Dim) -> ir.Value:
    """The first `start` positions of `past`, then `new`, then zeros."""
    batch, groups, count, head_size = b.shape(new)
    places = positions(b, length, 2, 4, I32)
    offsets = b.Sub(places, start)
    sources = b.Where(b.Less(offsets, 0), places, b.Add(b.Min(offsets, count - 1), b.shape(past)[2]))
    taken = b.GatherElements(b.Concat(past, new, axis=2), b.Expand(sources, [batch, groups, length, head_size]), axis=2)
    return b.Where(b.Less(offsets, count), taken, 0)
