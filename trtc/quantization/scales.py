"""From what calibration saw to each tensor's scale, and each layer's weight scales and bias."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.simulation import Place, place_of
from trtc.analysis.context import known
from trtc.ir.flow import upstream
from trtc.ir.nodes import constant_of, is_anchor, operands
from trtc.quantization.placement import Channels, Operand, Placement
from trtc.quantization.rounding import can_compensate, compensated
from trtc.quantization.smoothing import Reader, best_gain
from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import STEPS, applied, bias_of, by_input, rounded, rounded_weights, weight_scales
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

_PERCENTILES = (99.999, 99.99)
_SHARES_OF_PEAK = (0.85, 0.7, 0.55, 0.42, 0.3, 0.2, 0.1)
_WORTH_A_STEP = 0.7  # of the noise: smoothing adds a Mul, and centring an Add, before the Q
_CLIPPING = 3.0  # its error counts this many times rounding's, since it does not average out
# Below this steadiness a tensor answers to what few samples show, and unseen inputs go beyond its range. It is widened.
_STEADY, _MOST_HEADROOM = 0.45, 4.0
_MOVES_Q = ("Concat", "MaxPool")  # TensorRT moves a Q above these


@attrs.frozen(eq=False)
class Encoding:
    """The tensor is multiplied by `gain`, `offset` is added, and the result is quantized."""

    scale: float
    method: str
    gain: Array | None = None
    offset: Array | None = None
    is_shifted: bool = False  # a Clip gives the tensor, and does only what Q's saturation does


@attrs.frozen(eq=False)
class Weights:
    scales: Array
    correction: Array | None  # which is added to the bias
    steps: Array | None = None  # the rounded weights, if they are not simply the nearest


@attrs.frozen
class Scales:
    operands: Sequence[Operand]
    encodings: Mapping[Channels, Encoding]
    weights: Mapping[Place, Weights]  # of the layers that can be INT8, in graph order


def nodes_by_place(programs: Sequence[Program]) -> dict[Place, ir.Node]:
    return {place_of(at, node): node for at, each in enumerate(programs) for node in each.graph if not is_anchor(node)}


def smoothed_weights(layer: ir.Node, encoding: Encoding) -> Array:
    return known(constant_of(layer.inputs[1])) if encoding.gain is None else by_input(layer, 1 / encoding.gain)


def choose_scales(
    programs: Sequence[Program],
    placement: Placement,
    statistics: Mapping[Channels, Statistics],
    carried: Mapping[str, float],
    settled: Mapping[Channels, Encoding],
) -> Scales:
    """A tensor with no statistics takes its range from `carried`, by name. With neither, it is not quantized."""
    nodes = nodes_by_place(programs)
    uses: dict[Channels, list[Operand]] = defaultdict(list)
    for each in placement.operands:
        uses[each.tensor].append(each)
    encodings = {x: Encoding(carried[x.name] / STEPS, "the model's own") for x in uses if x.name in carried}
    encodings |= settled
    for tensor in (each for each in uses if each in statistics and each not in settled):
        encodings[tensor] = encoding_for([nodes[each.reader] for each in uses[tensor]], statistics[tensor])
    _share_scales(nodes, uses, encodings)
    weights = {
        each.layer: _weights(nodes[each.layer], encodings[each.tensor], statistics.get(each.tensor))
        for each in placement.operands
        if each.reader == each.layer and each.tensor in encodings
        if np.isfinite(known(constant_of(nodes[each.layer].inputs[1]))).all()
    }
    return Scales([x for x in placement.operands if x.layer in weights and x.tensor in encodings], encodings, weights)


def encoding_for(nodes: Sequence[ir.Node], seen: Statistics) -> Encoding:
    readers = [Reader(node, seen) for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    importance = sum((x.importance / max(x.importance.sum(), 1e-30) for x in readers), np.zeros_like(seen.low))
    importance += (len(nodes) - len(readers)) / len(importance)
    gain = offset = None
    if all(node.op_type in ("Gemm", "MatMul") for node in nodes):  # a step before a Conv would break its fusion
        middle = -(seen.low + seen.high) / 2
        smooth, share = best_gain(readers)
        centred, centred_share = best_gain(readers, middle) if all(map(bias_of, nodes)) else (smooth, 1)
        if centred_share < _WORTH_A_STEP * min(share, 1):
            gain, offset = centred, middle * centred
        elif share < _WORTH_A_STEP:
            gain = smooth
    headroom = min(_STEADY / max(seen.steadiness, 1e-3), _MOST_HEADROOM) if readers else 1
    if gain is not None:
        seen, importance = seen.mapped(gain, 0 if offset is None else offset), importance / gain**2

    def error(candidate: tuple[str, float]) -> float:
        gaps = rounded(seen.rows, candidate[1] / STEPS) - seen.rows
        beyond = np.maximum(np.abs(seen.rows) - candidate[1], 0)
        return float(seen.mean((np.square(gaps) + (_CLIPPING - 1) * np.square(beyond)) @ importance))

    if headroom > 1:
        return Encoding(float(seen.peaks.max()) * headroom / STEPS, "min-max with headroom", gain, offset)
    method, limit = min(_ranges(seen), key=error)
    return Encoding(limit / STEPS, method, gain, offset)


def _ranges(seen: Statistics) -> Iterator[tuple[str, float]]:
    peak, sizes = max(float(seen.peaks.max()), 1e-20), np.abs(seen.rows)
    yield "min-max", peak
    rows, columns = np.nonzero(sizes > peak * _SHARES_OF_PEAK[-1])
    order = np.argsort(-sizes[rows, columns])
    beyond = 100 * np.cumsum(seen.counts[rows[order]]) / (seen.counts.sum() * sizes.shape[1])
    for percentile in _PERCENTILES:
        if (at := np.searchsorted(beyond, 100 - percentile)) < len(order):
            yield f"percentile {percentile}", float(sizes[rows[order[at]], columns[order[at]]])
    yield from (("MSE", peak * share) for share in _SHARES_OF_PEAK)


def _share_scales(
    nodes: Mapping[Place, ir.Node], uses: Mapping[Channels, Sequence[Operand]], encodings: dict[Channels, Encoding]
) -> None:
    """A Concat's inputs and its result get one scale, or each input would be quantized twice."""
    for tensor in 2 * [each for each in encodings if encodings[each].gain is None]:
        value = next(x for x in operands(nodes[uses[tensor][0].reader]) if x.name == tensor.name)
        above = (attrs.evolve(tensor, name=x.name or "") for x in upstream([value], lambda x: x.op_type in _MOVES_Q))
        joined = [each for each in above if each in encodings and encodings[each].gain is None]
        encodings.update(dict.fromkeys(joined, max(map(encodings.__getitem__, joined), key=lambda each: each.scale)))


def _weights(layer: ir.Node, encoding: Encoding, seen: Statistics | None) -> Weights:
    """The correction gives each output channel the mean that it has in floats."""
    weights = smoothed_weights(layer, encoding)
    scales = weight_scales(layer, weights)
    has_bias = bias_of(layer) is not None
    steps = compensated(weights, scales, seen, has_bias) if seen and can_compensate(layer) else None
    if seen is None or not has_bias:
        return Weights(scales, None, steps)
    scaled = seen.rows if encoding.gain is None else seen.rows * encoding.gain
    shifted = scaled if encoding.offset is None else scaled + encoding.offset
    used = rounded_weights(layer, weights, scales) if steps is None else steps
    actual = applied(layer, used, seen.mean(rounded(shifted, encoding.scale)))
    return Weights(scales, applied(layer, weights, seen.mean(scaled)) - actual, steps)
