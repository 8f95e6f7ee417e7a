"""Measuring how much of the outputs' error each layer's rounding causes."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence

import attrs

from trtc.accuracy.simulation import Place

_FIRST_BLOCKS, _MOST_RUNS = 8, 48
_BARGAIN = 6  # a layer's share of the noise, over its share of the work


@attrs.frozen
class Layer:
    """A Conv or MatMul with the nodes that follow it, which TensorRT fuses into it. They change precision together."""

    places: list[Place]  # its own first
    cost: float  # an estimate of its time, in multiply-adds


def by_sensitivity(layers: Sequence[Layer], noise_of: Callable[[Sequence[Layer]], float]) -> list[tuple[Layer, float]]:
    """The layers with the noise that each causes, those with the most for their cost first.

    `noise_of` runs the model with only those layers in fp16. In a deep model neighbours are measured together, and the
    runs go to telling apart the layers of the noisiest blocks.
    """
    blocks: list[tuple[float, int, int]] = []

    def measure(start: int, end: int, parts: int) -> None:
        for first, last in itertools.pairwise(start + (end - start) * part // parts for part in range(parts + 1)):
            heapq.heappush(blocks, (-noise_of(layers[first:last]), first, last))

    runs = min(len(layers), _MOST_RUNS if len(layers) <= 2 * _FIRST_BLOCKS else _FIRST_BLOCKS)
    if layers:
        measure(0, len(layers), runs)
    single: list[tuple[float, int, int]] = []
    while blocks and runs < _MOST_RUNS:
        _, start, end = block = heapq.heappop(blocks)
        if end - start == 1:
            single.append(block)
        else:
            measure(start, end, parts := min(end - start, 3))
            runs += parts
    found = [(each, -noise / (end - start)) for noise, start, end in (*single, *blocks) for each in layers[start:end]]
    return sorted(found, key=lambda each: -each[1] / max(each[0].cost, 1))


def bargains(ranked: Sequence[tuple[Layer, float]]) -> int:
    """How many of the first layers are far noisier than they are costly, if together they cause half the noise."""
    noise, cost = sum(each for _, each in ranked), sum(layer.cost for layer, _ in ranked)
    cheap = [each for layer, each in ranked if each * cost >= _BARGAIN * layer.cost * noise]
    return len(cheap) if 2 * sum(cheap) > noise else 0
