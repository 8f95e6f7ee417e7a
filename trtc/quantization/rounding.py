"""Rounding a convolution's weights so that their errors cancel on real inputs (GPTQ: Frantar and others, 2022)."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import STEPS, grouped
from trtc.support.arrays import Array

_MOST_INPUTS, _MOST_TERMS = 256, 600  # in each sum: a long one takes much time, and its errors average out anyway
_NEIGHBOURS = 0.8  # the correlation of adjacent pixels, which calibration does not measure
_DAMPING = 0.01  # of the mean variance, for inputs unlike the samples


def can_compensate(layer: ir.Node) -> bool:
    groups, _, inputs, taps = grouped(layer).shape
    return layer.op_type == "Conv" and groups == 1 and inputs <= _MOST_INPUTS and inputs * taps <= _MOST_TERMS


def compensated(weights: Array, scales: Array, seen: Statistics, has_bias: bool) -> Array:
    """Each weight is rounded in turn, and those that are left make up for it. A bias makes up for the mean."""
    rows = (seen.rows - seen.mean(seen.rows) * has_bias) / seen.peaks.max()
    moments = (rows.T * (seen.counts / seen.counts.sum())) @ rows
    moments += max(_DAMPING * moments.diagonal().mean(), 1e-12) * np.eye(len(moments))
    order = np.argsort(moments.diagonal())  # the loudest channels are rounded first, from the end
    shares = _shares(moments[np.ix_(order, order)])
    for size in weights.shape[2:]:
        shares = np.kron(shares, _shares(_NEIGHBOURS ** np.abs(np.arange(size) - np.arange(size)[:, None])))
    wanted = np.ascontiguousarray(weights[:, order].reshape(len(weights), -1).T / scales)
    steps, errors = np.zeros_like(wanted), np.zeros_like(wanted)
    for at in reversed(range(len(wanted))):
        steps[at] = np.rint(wanted[at] + np.einsum("i,io->o", shares[at, at:], errors[at:])).clip(-STEPS, STEPS)
        errors[at] = wanted[at] - steps[at]
    return np.ascontiguousarray((steps * scales).T.reshape(weights.shape)[:, np.argsort(order)])


def _shares(moments: Array) -> Array:
    """The Cholesky factor, with a diagonal of ones. LAPACK's threads take ten times as long where cores are busy."""
    upper = np.zeros_like(moments)
    for at in range(len(moments)):
        row = moments[at, at:] - np.einsum("i,ij->j", upper[:at, at], upper[:at, at:])
        upper[at, at:] = row / np.sqrt(row[0])
    return np.asarray(upper / upper.diagonal()[:, None], np.float32)
