"""What onnxruntime runs only on a GPU, after its CUDA kernels. A part that it has on the CPU is left to it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import helper

from trtc.reference.kernels.aten import rms_norm
from trtc.reference.kernels.layers import erf, group_norm, sigmoid, softmax, tanh_gelu
from trtc.reference.kernels.table import ONLY_IF, kernel
from trtc.runtime.host import Reference
from trtc.support.arrays import Array

_DOMAIN = "com.microsoft"
_NORM_WEIGHTS = 14  # the place of GroupQueryAttention's first

ONLY_IF[f"{_DOMAIN}.MultiHeadAttention"] = lambda operands, _: 2 not in operands
ONLY_IF[f"{_DOMAIN}.Attention"] = lambda _, given: bool(given.get("do_rotary"))
ONLY_IF[f"{_DOMAIN}.GroupQueryAttention"] = lambda operands, _: _NORM_WEIGHTS in operands


def _in_onnxruntime(op: str, operands: list[Array | None], results: int = 1, **given: Any) -> tuple[Array, ...]:
    domain, _, op_type = op.rpartition(".")
    names = ["" if each is None else f"x{index}" for index, each in enumerate(operands)]
    while not names[-1]:
        names.pop()
    feed = {name: np.asarray(each, order="C") for name, each in zip(names, operands) if each is not None}
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(results)], domain=domain, **given)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
    ]
    graph = helper.make_graph([node], op, inputs, list(map(helper.make_empty_tensor_value_info, node.output)))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)]
    return tuple(Reference(helper.make_model(graph, ir_version=8, opset_imports=opsets)).run(feed).values())


@kernel(f"{_DOMAIN}.NhwcConv")
def nhwc_conv(x: Array, w: Array, bias: Array | None = None, **given: Any) -> Array:
    (y,) = _in_onnxruntime("Conv", [np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias], **given)
    return np.moveaxis(y, 1, -1)


@kernel(f"{_DOMAIN}.GroupNorm")
def activated_group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    groups: int,
    activation: int = 0,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Array:
    axis = -1 if channels_last else 1
    y = np.moveaxis(group_norm(np.moveaxis(x, axis, 1), gamma, beta, eps=epsilon, num_groups=groups), 1, axis)
    return y * sigmoid(y) if activation else y


@kernel(f"{_DOMAIN}.SkipGroupNorm")
def skip_group_norm(
    x: Array, gamma: Array, beta: Array, skip: Array, bias: Array | None = None, **given: Any
) -> tuple[Array, Array]:
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + (0 if bias is None else bias)
    return activated_group_norm(total, gamma, beta, **given), total


@kernel(f"{_DOMAIN}.BiasAdd")
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return np.asarray(x + bias + skip)


@kernel(f"{_DOMAIN}.BiasSplitGelu")
def bias_split_gelu(x: Array, bias: Array) -> Array:
    left, right = np.split(x + bias, 2, -1)
    return np.asarray(left * right / 2 * (1 + erf(right / math.sqrt(2))))


@kernel(f"{_DOMAIN}.GemmFastGelu")
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    return tanh_gelu(x @ w + (0 if bias is None else bias))


@kernel(f"{_DOMAIN}.BiasSoftmax")
def bias_softmax(x: Array, bias: Array, *, axis: int = 1, is_inner_broadcast: int = 0) -> Array:
    rows, biases = (each.reshape(-1, math.prod(x.shape[axis:])) for each in (x, bias))
    numbers = np.arange(len(rows))
    picked = numbers // (len(rows) // len(biases)) if is_inner_broadcast else numbers % len(biases)
    return softmax(rows + biases[picked]).reshape(x.shape)


def _complex(x: Array) -> Array:
    return np.asarray(x[..., 0] + 1j * x[..., 1])


def _pairs(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1)


@kernel(f"{_DOMAIN}.ComplexMul")
def complex_product(x: Array, y: Array) -> Array:
    return _pairs(_complex(x) * _complex(y))


@kernel(f"{_DOMAIN}.ComplexMulConj")
def conjugate_product(x: Array, y: Array) -> Array:
    return _pairs(_complex(x) * _complex(y).conj())


@kernel(f"{_DOMAIN}.Rfft")
def rfft(x: Array, *, signal_ndim: int = 1, onesided: int = 1, normalized: int = 0) -> Array:
    return _pairs(np.fft.rfftn(x, axes=range(-signal_ndim, 0)))


@kernel(f"{_DOMAIN}.Irfft")
def irfft(x: Array, *, signal_ndim: int = 1, onesided: int = 1, normalized: int = 0) -> Array:
    return np.fft.irfftn(_complex(x), axes=range(-signal_ndim, 0))


@kernel(f"{_DOMAIN}.GemmaRotaryEmbedding")
def gemma_rotary_embedding(angles: Array, q: Array, turned_q: Array, k: Array, turned_k: Array) -> tuple[Array, Array]:
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    return q * cos + turned_q * sin, k * cos + turned_k * sin


@kernel(f"{_DOMAIN}.MultiHeadAttention")
def packed_attention(q: Array, k: Array | None = None, v: None = None, *rest: Array | None, **given: Any) -> Array:
    """A packed tensor is [batch, position, head, part, channel]."""
    packed = q if k is None else k
    parts = np.moveaxis(packed, 3, 0).reshape(packed.shape[3], *packed.shape[:2], -1)
    return _in_onnxruntime(f"{_DOMAIN}.MultiHeadAttention", [*([] if k is None else [q]), *parts, *rest], **given)[0]


@kernel(f"{_DOMAIN}.Attention")
def rotary_attention(
    x: Array, w: Array, bias: Any = None, mask: Any = None, past: Any = None, extra: Any = None, **given: Any
) -> tuple[Array, Array]:
    heads, start = given["num_heads"], 0 if past is None else past.shape[3]
    qkv = (x @ w + (0 if bias is None else bias)).reshape(*x.shape[:2], 3, heads, -1)
    half = (given.get("rotary_embedding_dim") or qkv.shape[-1]) // 2
    angles = np.arange(start, start + x.shape[1])[:, None, None, None] / 10000 ** (np.arange(half) / half)
    first, second = qkv[:, :, :2, :, :half], qkv[:, :, :2, :, half : 2 * half]
    turned = (first + 1j * second) * np.exp(1j * angles)
    first[...], second[...] = turned.real, turned.imag
    operands = [
        *np.moveaxis(qkv, 2, 0).reshape(3, *x.shape[:2], -1),
        None,
        mask,
        extra,
        *(() if past is None else past),
    ]
    kept = {
        name: given[name] for name in ("num_heads", "scale", "unidirectional", "mask_filter_value") if name in given
    }
    y, *present = _in_onnxruntime(f"{_DOMAIN}.MultiHeadAttention", operands, 1 if past is None else 3, **kept)
    return y, np.stack(present) if present else qkv[:, :, 1:].transpose(2, 0, 3, 1, 4)


@kernel(f"{_DOMAIN}.GroupQueryAttention")
def normalized_attention(*operands: Any, qk_norm_epsilon: float = 1e-6, **given: Any) -> tuple[Array, ...]:
    (q, k, v), (q_gain, k_gain) = operands[:3], operands[_NORM_WEIGHTS:]
    if k is None:
        q, k, v = np.split(q, np.cumsum([given["num_heads"], given["kv_num_heads"]]) * len(q_gain), -1)

    def normalized(x: Array, gain: Array) -> Array:
        return rms_norm(x.reshape(-1, len(gain)), gain.shape, gain, qk_norm_epsilon).reshape(x.shape)

    plain = [normalized(q, q_gain), normalized(k, k_gain), v, *operands[3:_NORM_WEIGHTS]]
    return _in_onnxruntime(f"{_DOMAIN}.GroupQueryAttention", plain, 3, **given)


@kernel(f"{_DOMAIN}.RelativePositionBias")
def relative_position_bias(
    table: Array, queries: Array, keys: Array, *, max_distance: int, is_bidirectional: int = 0
) -> Array:
    ahead = np.arange(keys.item()) - np.arange(queries.item())[:, None]
    count = len(table) // 2 if is_bidirectional else len(table)
    distance, exact = np.abs(ahead) if is_bidirectional else np.maximum(-ahead, 0), count // 2
    ratio = np.log(distance.clip(1) / exact).astype(np.float32) / np.float32(math.log(max_distance / exact))
    far = np.minimum(exact + (ratio * (count - exact)).astype(int), count - 1)
    buckets = np.where(distance < exact, distance, far) + count * bool(is_bidirectional) * (ahead > 0)
    return np.asarray(table.reshape(1, -1, len(table))[:, :, buckets])


@kernel(f"{_DOMAIN}.GatedRelativePositionBias")
def gated_position_bias(
    q: Array, q_bias: Array, given: Array, w: Array, bias: Array, gain: Array, *, num_heads: int
) -> Array:
    sums = (q + q_bias).reshape(*q.shape[:2], num_heads, -1).swapaxes(1, 2) @ w + bias
    update, reset = (sigmoid(half.sum(-1, keepdims=True)) for half in np.split(sums, 2, -1))
    return np.asarray((update * (reset * gain - 1) + 2) * given)
