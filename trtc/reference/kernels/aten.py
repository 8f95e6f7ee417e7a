"""PyTorch's operators, with their arguments in PyTorch's order. An absent one is None."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from trtc.reference.kernels.layers import group_norm, sigmoid, softmax, standardized
from trtc.reference.kernels.table import KERNELS, kernel
from trtc.support.arrays import Array


def _or(given: Any, fallback: Any) -> Any:
    return fallback if given is None else given


def _in_first_type(function: np.ufunc, x: Array, y: Array) -> Array:
    return np.asarray(function(x, y), x.dtype)


def _accumulated(function: np.ufunc, x: Array, dim: Any) -> Array:
    return function.accumulate(x, int(dim), x.dtype if x.dtype.kind == "f" else np.int64)


def _running(function: np.ufunc, x: Array, dim: Any) -> tuple[Array, Array]:
    best = function.accumulate(x, int(dim))
    return best, np.maximum.accumulate(np.where(x == best, np.indices(x.shape)[int(dim)], 0), int(dim))


def _shifted(function: Any, x: Array, dims: Any = None) -> Any:
    return function(x, None if dims is None else tuple(dims))


def _resampled(x: Array, matrices: list[Array]) -> Array:
    """Each matrix has the weights of a new pixel in each row."""
    rows, columns = (each / each.sum(1, keepdims=True) for each in matrices)
    return np.asarray(rows @ x @ columns.T)


def _antialiased(is_cubic: bool, x: Array, sizes: Any, aligned: Any, scales: Any = None) -> Array:
    if aligned:
        raise ValueError("trtc has no reference for align_corners")
    matrices = []
    for axis, old in enumerate(x.shape[2:]):
        new = sizes[axis] if scales is None else int(old * scales[axis])
        step = old / new if scales is None else 1 / scales[axis]
        d = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * step) / max(step, 1)
        cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (((d - 5) * d + 8) * d - 4) * -0.5 * (d < 2))
        matrices.append(cubic if is_cubic else np.maximum(1 - d, 0))
    return _resampled(x, matrices)


_SHORT: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("sinh", "cosh", "expm1", "log1p", "hypot", "logaddexp", "copysign")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("fmax", "fmin", "exp2", "trunc", "deg2rad", "rad2deg", "flipud", "fliplr")},
    **{
        name: functools.partial(_in_first_type, getattr(np, f"bitwise_{kind}"))
        for kind in ("and", "or", "xor")
        for name in (f"__{kind}_", f"bitwise_{kind}")
    },
    **{f"fft_{name}": functools.partial(_shifted, getattr(np.fft, name)) for name in ("fftshift", "ifftshift")},
    "bitwise_not": np.invert,
    "mT": lambda x: x.swapaxes(-1, -2),
    "rot90": lambda x, turns, dims: np.rot90(x, int(turns), tuple(dims)),
    "diag": lambda x, offset: np.diag(x, int(offset)),
    "take_along_dim": lambda x, indices, dim: np.take_along_axis(x, indices, int(dim)),
    "isin": lambda x, among, _, inverts: np.isin(x, among, invert=bool(inverts)),
    "count_nonzero": lambda x, dims=None: np.count_nonzero(x, None if dims is None else tuple(np.ravel(dims))),
    "frac": lambda x: x - np.trunc(x),
    "diagonal": lambda x, *numbers: np.diagonal(x, *map(int, numbers)),
    "diff": lambda x, times, dim: np.diff(x, int(times), int(dim)),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "inverse": np.linalg.inv,
    "linalg_inv": np.linalg.inv,
    "triu": lambda x, diagonal=None: np.triu(x, int(_or(diagonal, 0))),
    "tril": lambda x, diagonal=None: np.tril(x, int(_or(diagonal, 0))),
    "cumsum": functools.partial(_accumulated, np.add),
    "cumprod": functools.partial(_accumulated, np.multiply),
    "cummax": functools.partial(_running, np.maximum),
    "cummin": functools.partial(_running, np.minimum),
    "roll": lambda x, shifts, dims: np.roll(x, np.ravel(shifts).tolist(), np.ravel(dims).tolist()),
    "embedding": lambda table, indices, *_: table[indices],
    "channel_shuffle": lambda x, groups: x[:, np.arange(x.shape[1]).reshape(int(groups), -1).T.ravel()],
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, False),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, True),
}
KERNELS.update({f"aten.{name}": function for name, function in _SHORT.items()})
KERNELS.update({f"mmcv.{name}": _SHORT[name] for name in ("cummax", "cummin")})


@kernel("aten.layer_norm")
def layer_norm(x: Array, sizes: Any, weight: Any = None, bias: Any = None, eps: Any = None, cudnn: Any = None) -> Array:
    unit = standardized(x, math.prod(x.shape[: -np.size(sizes)]), float(_or(eps, 1e-5)))
    return np.asarray(unit * _or(weight, 1) + _or(bias, 0))


@kernel("aten.rms_norm")
def rms_norm(x: Array, sizes: Any, weight: Any = None, eps: Any = None) -> Array:
    power = np.square(x).mean(tuple(range(-np.size(sizes), 0)), keepdims=True)
    return np.asarray(x / np.sqrt(power + float(_or(eps, np.finfo(np.float32).eps))) * _or(weight, 1))


@kernel("aten.group_norm")
def aten_group_norm(
    x: Array, groups: Any, weight: Any = None, bias: Any = None, eps: Any = None, cudnn: Any = None
) -> Array:
    return group_norm(x, _or(weight, 1), _or(bias, 0), eps=float(_or(eps, 1e-5)), num_groups=int(groups))


@kernel("aten.affine_grid_generator")
def affine_grid(theta: Array, sizes: Array, aligned: Any) -> Array:
    axes = (np.linspace(-1, 1, n) * (n > 1 if aligned else (n - 1) / n) for n in sizes[2:])
    points = np.meshgrid(*axes, indexing="ij")[::-1]
    return np.asarray(np.einsum("nij,j...->n...i", theta, np.stack([*points, np.ones_like(points[0])])))


@kernel("aten.scaled_dot_product_attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Any = None,
    dropout: Any = None,
    causal: Any = None,
    scale: Any = None,
    grouped: Any = None,
) -> Array:
    if grouped:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * float(_or(scale, q.shape[-1] ** -0.5))
    mask = np.tri(*scores.shape[-2:], dtype=bool) if causal else mask
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return np.asarray(np.where(np.isneginf(scores), 0, softmax(scores)) @ v)


@kernel("aten.col2im")
def col2im(x: Array, sizes: Array, window: Array, dilation: Array, padding: Array, stride: Array) -> Array:
    counts = (sizes + 2 * padding - dilation * (window - 1) - 1) // stride + 1
    blocks = x.reshape(*x.shape[:-2], -1, *window, *counts)
    y = np.zeros((*blocks.shape[:-4], *(sizes + 2 * padding)), x.dtype)
    for i, j in np.ndindex(*window):
        view = y[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
        view[..., : counts[0], : counts[1]] += blocks[..., i, j, :, :]
    return y[..., padding[0] : padding[0] + sizes[0], padding[1] : padding[1] + sizes[1]]


def _adaptive(reduce: Any, x: Array, sizes: Array) -> Array:
    for axis, new in enumerate(sizes, -len(sizes)):
        windows = (range(at * x.shape[axis] // new, -(-(at + 1) * x.shape[axis] // new)) for at in range(new))
        x = np.stack([reduce(x.take(each, axis), axis) for each in windows], axis)
    return x


kernel("aten.adaptive_max_pool2d")(functools.partial(_adaptive, np.max))
kernel("aten.adaptive_avg_pool1d aten.adaptive_avg_pool2d aten._adaptive_avg_pool2d aten.adaptive_avg_pool3d")(
    functools.partial(_adaptive, np.mean)
)


@kernel("aten._upsample_nearest_exact1d aten._upsample_nearest_exact2d aten._upsample_nearest_exact3d")
def nearest_exact(x: Array, sizes: Any = None, scales: Any = None) -> Array:
    for axis in range(-len(_or(sizes, scales)), 0):
        old = x.shape[axis]
        new = sizes[axis] if scales is None else int(old * scales[axis])
        step = np.float32(old / new if scales is None else 1 / scales[axis])
        x = x.take(((np.arange(new, dtype=np.float32) + 0.5) * step).astype(int).clip(0, old - 1), axis)
    return x


@kernel("aten.kthvalue")
def kth_value(x: Array, k: Any, dim: Any, keeps: Any) -> tuple[Array, ...]:
    at = int(k) - 1
    return tuple(each(x, int(dim), "stable").take([at] if keeps else at, int(dim)) for each in (np.sort, np.argsort))


@kernel("aten.median")
def median(x: Array, dim: Any = None, keeps: Any = False) -> tuple[Array, ...]:
    x, dim = (x.ravel(), 0) if dim is None else (x, dim)
    return kth_value(x, (x.shape[int(dim)] + 1) // 2, dim, keeps)


@kernel("aten.unfold")
def unfold(x: Array, dim: Any, length: Any, step: Any) -> Array:
    axis = int(dim) % x.ndim
    windows = np.lib.stride_tricks.sliding_window_view(x, int(length), axis)
    return windows.take(range(0, windows.shape[axis], int(step)), axis)


@kernel("aten.diag_embed")
def diag_embed(x: Array, offset: Any, first: Any, second: Any) -> Array:
    matrices = np.apply_along_axis(np.diag, -1, x, int(offset))
    return np.moveaxis(matrices, (-2, -1), (int(first), int(second)))


@kernel("aten.searchsorted")
def searchsorted(sequence: Array, x: Array, narrow: Any = None, right: Any = None) -> Array:
    if (np.diff(sequence) < 0).any():
        raise ValueError("the sequence is not sorted")
    rows = sequence.reshape(-1, sequence.shape[-1])
    found = [row.searchsorted(own, "right" if right else "left") for row, own in zip(rows, x.reshape(len(rows), -1))]
    return np.array(found, np.int32 if narrow else np.int64).reshape(x.shape)
