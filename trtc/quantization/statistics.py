"""What calibration keeps of each tensor, in memory that does not grow: each channel's extremes, and a sample of rows.

A row is the channels at one pixel or token. Rows are drawn by priority sampling (Duffield, Lund and Thorup, 2007), in
proportion to their peak: the rare rows that hold outliers are all kept, and each other one stands for many.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.samples import PERIOD
from trtc.accuracy.simulation import add_input, repeated
from trtc.ir.nodes import producer
from trtc.onnx_io.emit import emit
from trtc.quantization.placement import Channels
from trtc.reference.running import load_assembly
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.runtime.manifest import StageInput
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Array, Feed

_ELEMENTS, _FEWEST_ROWS, _MOST_ROWS = 1 << 18, 256, 4096  # that are kept of a tensor
_SHARE_OF_ONE = 8  # one sample offers at most an eighth of the rows
_UNIFORM = "trtc.uniform"
_PARTS = ("low", "high", "rows", "priorities")


@attrs.define
class Statistics:
    low: Array
    high: Array
    rows: Array
    counts: Array  # how many rows each stands for
    usual: Array  # each channel's peak in a sample, on average

    @classmethod
    def empty(cls, channels: int) -> Statistics:
        nothing = np.zeros((0, channels), np.float32)
        return cls(
            np.full(channels, np.inf, np.float32),
            np.full(channels, -np.inf, np.float32),
            nothing,
            np.zeros(0),
            np.zeros(channels, np.float32),
        )

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def steadiness(self) -> float:
        """Near 1 if a channel is about as loud in every sample, and near 0 if it answers to what few samples show."""
        return float(self.usual.sum() / self.peaks.sum())

    @property
    def is_usable(self) -> bool:
        return bool(len(self.rows) and np.isfinite(self.peaks).all() and self.peaks.max() > 0)

    def mean(self, values: Array) -> Array:
        """Of something that was computed for each row."""
        return np.asarray((self.counts / self.counts.sum()).astype(np.float32) @ values)

    def mapped(self, gain: Array, offset: Array | float = 0) -> Statistics:
        """Those of the tensor times a positive gain, plus an offset."""
        low, high, rows = (each * gain + offset for each in (self.low, self.high, self.rows))
        return Statistics(low, high, rows, self.counts, self.usual * gain)


class Observer:
    """Runs the stages, which reduce each tensor themselves. `programs` are used up."""

    def __init__(self, assembly: Assembly, programs: Sequence[Program], tensors: Iterable[Channels]) -> None:
        self.statistics: dict[Channels, Statistics] = {}
        self._priorities: dict[Channels, Array] = {}
        self._least: dict[Channels, float] = {}  # the highest priority that was left out
        self._random, self._count = np.random.default_rng(0), 0
        values = [{x.name: x for node in each.graph for x in node.inputs if x is not None} for each in programs]
        draws = [add_input(program, _UNIFORM, np.zeros(PERIOD, np.float32)) for program in programs]
        for tensor in dict.fromkeys(tensors):
            b, value = Builder(programs[tensor.stage], programs[tensor.stage].graph), values[tensor.stage][tensor.name]
            if isinstance(channels := b.shape(value)[tensor.axis], int):
                self.statistics[tensor], self._priorities[tensor] = Statistics.empty(channels), np.zeros(0)
                for part, result in zip(
                    _PARTS, _reduced(b, _telling(b, value), tensor.axis, channels, draws[tensor.stage])
                ):
                    b.output(result, f"trtc.{part}.{len(self.statistics) - 1}")
        added = StageInput(_UNIFORM, "float32", [], [], [])
        stages = [attrs.evolve(stage, inputs=[*stage.inputs, added]) for stage in assembly.stages]
        self._run = load_assembly(attrs.evolve(assembly, models=list(map(emit, programs)), stages=stages))

    def run(self, feed: Feed) -> Feed:
        return self._run(feed | {_UNIFORM: 1 - self._random.random(PERIOD, np.float32)})

    def observe(self, feed: Feed) -> None:
        found, self._count = self.run(feed), self._count + 1
        for index, (tensor, kept) in enumerate(self.statistics.items()):
            low, high, rows, priorities = (found[f"trtc.{part}.{index}"] for part in _PARTS)
            if not len(rows):
                continue
            kept.low, kept.high = np.minimum(kept.low, low), np.maximum(kept.high, high)
            if not np.isfinite(priorities).all():
                kept.high += np.inf
                continue
            kept.usual += (np.maximum(high, -low) - kept.usual) / self._count
            least, most = 0.0, _rows_kept(len(low))
            if len(rows) > most // _SHARE_OF_ONE:
                least, rows = priorities[-1], rows[:-1]
            peaks = np.abs(rows).max(1)
            rows, peaks = rows[peaks > 0], peaks[peaks > 0]
            self._add(tensor, rows, np.maximum(least / peaks, 1), peaks, most)

    def _add(self, tensor: Channels, rows: Array, counts: Array, peaks: Array, most: int) -> None:
        """The rows that a sample offers are sampled in their turn. One that comes in takes the place of the lowest."""
        kept, drawn = self.statistics[tensor], counts * peaks / (1 - self._random.random(len(rows)))
        priorities, counts = np.concatenate([self._priorities[tensor], drawn]), np.concatenate([kept.counts, counts])
        order = np.argsort(-priorities)
        self._least[tensor] = max(self._least.get(tensor, 0), priorities[order[most:]].max(initial=0))
        kept.rows = np.concatenate([kept.rows, rows])[order[:most]]
        self._priorities[tensor], kept.counts = priorities[order[:most]], counts[order[:most]]

    def finish(self) -> dict[Channels, Statistics]:
        usable = {tensor: each for tensor, each in self.statistics.items() if each.is_usable}
        return {
            tensor: attrs.evolve(x, counts=np.maximum(x.counts, self._least[tensor] / np.abs(x.rows).max(1)))
            for tensor, x in usable.items()
        }


def _rows_kept(channels: int) -> int:
    return min(max(_ELEMENTS // channels, _FEWEST_ROWS), _MOST_ROWS)


def _telling(b: Builder, value: ir.Value) -> ir.Value:
    """A residual input may saturate below the point at which the Relu after its Add gives 0 anyway."""
    add, *others = value.consumers()
    if others or add.op_type != "Add" or [each.op_type for each in add.outputs[0].consumers()] != ["Relu"]:
        return value
    return b.Max(value, b.Neg(b.Relu(add.inputs[1 - add.inputs.index(value)])))


def _reduced(b: Builder, value: ir.Value, axis: int, channels: int, draws: ir.Value) -> list[ir.Value]:
    """As a matrix with its channels along whichever axis spares a copy."""
    others = [each for each in range(len(b.shape(value))) if each != axis]
    across = int(axis != len(others))
    is_signed = not producer(value, "Relu")
    if across and any(b.shape(value)[each] != 1 for each in range(axis)):
        value = b.Transpose(value, perm=[axis, *others])
    matrix = b.Reshape(value, [channels, -1] if across else [-1, channels])
    peaks = b.ReduceMax(b.Abs(matrix) if is_signed else matrix, [1 - across], keepdims=0)
    size = b.Shape(peaks)
    uniform = repeated(b, draws, size)
    count = b.Min(size, [_rows_kept(channels) // _SHARE_OF_ONE + 1])
    priorities, chosen = b.ops("TopK", 2, [b.Div(peaks, uniform), count])
    if across:  # onnxruntime's Gather is slow on single elements
        everywhere = b.Expand(chosen, b.Concat(np.array([channels]), count, axis=0))
        rows = b.Transpose(b.GatherElements(matrix, everywhere, axis=1), perm=[1, 0])
    else:
        rows = b.Gather(matrix, chosen)
    return [b.ReduceMin(matrix, [across], keepdims=0), b.ReduceMax(matrix, [across], keepdims=0), rows, priorities]
