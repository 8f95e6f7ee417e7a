"""The plugins of TensorRT and mmdeploy that normalize, activate or move data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trtc.reference.kernels.table import kernel
from trtc.support.arrays import Array


def standardized(x: Array, rows: int, epsilon: float) -> Array:
    """Each of so many equal runs of the elements gets a mean of 0 and a variance of 1."""
    flat = x.reshape(rows, -1)
    gap = flat - flat.mean(1, keepdims=True, dtype=np.float64).astype(x.dtype)
    variance = np.square(gap).mean(1, keepdims=True, dtype=np.float64)
    return np.asarray(gap / np.sqrt(variance + epsilon).astype(x.dtype)).reshape(x.shape)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def erf(x: Array) -> Array:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x.astype(np.float64)))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return np.asarray(np.sign(x) * (1 - series * np.exp(-np.square(x))))


def tanh_gelu(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


@kernel("GroupNormalizationPlugin")
def group_norm(x: Array, scale: Any, bias: Any, *, eps: float = 1e-5, num_groups: int = 1) -> Array:
    gain, shift = (np.asarray(each, x.dtype).reshape(-1, *[1] * (x.ndim - 2)) for each in (scale, bias))
    return np.asarray(standardized(x, len(x) * num_groups, eps) * gain + shift)


@kernel("TRTInstanceNormalization")
def instance_norm(x: Array, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Array:
    return group_norm(x, scale, bias, eps=epsilon, num_groups=x.shape[1])


@kernel("InstanceNormalization_TRT")
def instance_norm_plugin(x: Array, *, scales: Any, bias: Any, relu: int = 0, alpha: float = 0.0, **given: Any) -> Array:
    return leaky_relu(instance_norm(x, scales, bias, **given), negSlope=alpha if relu > 0 else 1)


@kernel("CustomSkipLayerNormPluginDynamic")
def skip_layer_norm(
    x: Array, skip: Array, *, gamma: Any, beta: Any, bias: Any = 0, ld: int = 0, type_id: int = 0
) -> Array:
    rows = (x + skip).reshape(-1, np.size(gamma)) + np.ravel(bias)
    return np.reshape(standardized(rows, len(rows), 2**-23) * np.ravel(gamma) + np.ravel(beta), x.shape)


@kernel("CustomGeluPluginDynamic")
def gelu(x: Array, *, bias: Any = 0, type_id: int = 0) -> Array:
    return tanh_gelu(x.reshape(-1, np.size(bias)) + np.ravel(bias)).reshape(x.shape)


@kernel("CustomEmbLayerNormPluginDynamic")
def embed_layer_norm(ids: Array, segments: Array, mask: Array, **given: Any) -> tuple[Array, Array]:
    weights = {name.removeprefix("bert_embeddings_"): np.ravel(each).astype("f4") for name, each in given.items()}
    gamma, rows = (
        weights["layernorm_gamma"],
        {"word": ids, "token_type": segments, "position": np.indices(ids.shape)[0]},
    )
    total = np.sum([weights[f"{name}_embeddings"].reshape(-1, gamma.size)[at] for name, at in rows.items()], 0)
    y = standardized(total, ids.size, 0) * gamma + weights["layernorm_beta"]
    return y[..., None, None], np.cumprod(mask != 0, 0).sum(0, np.int32)[:, None]


@kernel("CustomQKVToContextPluginDynamic")
def qkv_to_context(x: Array, lengths: Array | None = None, *, num_heads: int = 1, **_: Any) -> Array:
    packed = x.reshape(*x.shape[:2], num_heads, 3, -1)
    y = np.zeros_like(packed[:, :, :, 0])
    for sample, count in enumerate([len(x)] * x.shape[1] if lengths is None else lengths.ravel()):
        q, k, v = packed[:, sample].transpose(2, 1, 0, 3)
        if count > 0:
            y[:, sample] = attention(q, k[:, :count], v[:, :count])[0].swapaxes(0, 1)
    return y.reshape(*x.shape[:2], -1, *x.shape[3:])


@kernel("CustomFCPluginDynamic")
def fully_connected(x: Array, *, out_dims: int, **given: Any) -> Array:
    return np.asarray(x.reshape(x.shape[:3]) @ np.reshape(given["W"], (-1, out_dims)))[..., None, None]


@kernel("DisentangledAttention_TRT")
def disentangled_attention(c2c: Array, c2p: Array, p2c: Array, *, span: int, factor: float = 1.0) -> Array:
    (query, key), mid = np.indices(c2c.shape[1:]), span // 2
    gap, slope = query - key, (mid - 1) / math.log((c2p.shape[2] - 1) / mid) * (1 - 1e-7)
    bucket = np.where(abs(gap) <= mid, gap, np.sign(gap) * (np.ceil(np.log(abs(gap) / mid) * slope) + mid))
    at = (bucket.astype(int) + span).clip(0, 2 * span - 1)
    return np.asarray((c2c + c2p[:, query, at] + p2c[:, key, at]) * factor)


@kernel("LReLU_TRT")
def leaky_relu(x: Array, **given: float) -> Array:
    return np.where(x > 0, x, x * given.get("negSlope", 0))


@kernel("Clip_TRT")
def clip(x: Array, **given: float) -> Array:
    return x.clip(given.get("clipMin", 0), given.get("clipMax", 0))


@kernel("GatherTopk")
def gather_top_k(x: Array, indices: Array) -> Array:
    if indices.min(initial=0) < 0:
        raise ValueError("an index is negative")
    return np.take_along_axis(x, indices.reshape(indices.shape + (1,) * (x.ndim - indices.ndim)), indices.ndim - 1)


@kernel("GridPriorsTRT")
def grid_priors(anchors: Array, rows: Array, columns: Array, *, stride_h: int = 1, stride_w: int = 1) -> Array:
    y, x = np.indices((len(rows), len(columns))).reshape(2, -1, 1)
    return np.reshape(anchors + np.stack([x * stride_w, y * stride_h] * 2, -1), (-1, 4))


@kernel("ScaledDotProductAttentionTRT")
def attention(q: Array, k: Array, v: Array, mask: Array | None = None) -> tuple[Array, Array]:
    weights = softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2]) + (0 if mask is None else mask))
    return weights @ v, weights


@kernel("MMCVCornerPool")
def corner_pool(x: Array, *, mode: int = 0) -> Array:
    axis, backwards = {0: (2, True), 1: (2, False), 2: (3, True), 3: (3, False)}[mode]
    return np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis) if backwards else np.maximum.accumulate(x, axis)


@kernel("MMCVCARAFE MMCVCARAFENaive")
def carafe(x: Array, masks: Array, *, kernel_size: int = 1, group_size: int = 1, scale_factor: float = 1) -> Array:
    rows, columns = np.indices(masks.shape[2:]) // int(scale_factor)
    bordered = np.pad(x, [(0, 0)] * 2 + [(kernel_size // 2,) * 2] * 2)
    weights = masks.reshape(len(x), group_size, kernel_size, kernel_size, *rows.shape)
    taps = (
        bordered[:, :, rows + i, columns + j] * weights[:, :, i, j].repeat(x.shape[1] // group_size, 1)
        for i, j in np.ndindex(kernel_size, kernel_size)
    )
    return np.asarray(sum(taps))
