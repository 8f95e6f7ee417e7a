"""About how much device memory an engine needs for its profiles. TensorRT allocates for the largest shapes."""

from __future__ import annotations

import functools
from collections import Counter

import attrs
import onnx_ir as ir

from trtc.analysis.dims import product
from trtc.analysis.solver import Analysis
from trtc.analysis.work import Work
from trtc.ir.dtypes import F32, UNDEFINED
from trtc.ir.flow import reads, reads_elements
from trtc.ir.traits import ELEMENTWISE, RESHAPES
from trtc.profiles.choose import Profile, corners

_IN_PLACE = ELEMENTWISE - {"Cast"} | RESHAPES | {"BatchNormalization", "Identity", "Softmax"}


@attrs.frozen
class DeviceMemory:
    """Bytes, before any fp16. TensorRT's workspace comes on top, and its fusions take some off."""

    weights: int
    tensors: int  # the most that are alive at once, with the inputs and outputs

    def describe(self, precision: str = "fp32") -> str:
        share = 1 if precision in ("fp32", "tf32") else 0.5
        total, tensors = (_spelled(each * share) for each in (self.weights + self.tensors, self.tensors))
        return f"about {total} on the device, of which {tensors} is for tensors at the largest shapes"


def device_memory(analysis: Analysis, graph: ir.Graph, profiles: list[Profile]) -> DeviceMemory:
    """One pass over the main graph, in which a tensor lives from its node to its last reader."""
    read = {node: dict.fromkeys(reads(node)) for node in graph if reads_elements(node)}
    stored = {value.const_value for values in read.values() for value in values if value.const_value is not None}
    peaks = (_peak(Work(analysis, corners(each)[2]), graph, read) for each in profiles)
    return DeviceMemory(sum(each.nbytes for each in stored), max(peaks))


def _peak(work: Work, graph: ir.Graph, read: dict[ir.Node, dict[ir.Value, None]]) -> int:
    count = functools.cache(lambda shape: work.number(product(shape)) if shape else 0)

    def size(value: ir.Value) -> int:
        fact = work.analysis.fact(value)
        return max(count(fact.shape), 0) * (
            (F32 if fact.dtype in (UNDEFINED, ir.DataType.STRING) else fact.dtype).bitwidth // 8
        )

    readers = Counter(value for values in read.values() for value in values)
    readers.update([*graph.inputs, *graph.outputs])  # the caller's buffers are never free
    alive = {value: size(value) for value in graph.inputs}
    peak = total = sum(alive.values())
    for node, values in read.items():
        readers.subtract(values.keys())
        freed = sum(alive.pop(value, 0) for value in values if not readers[value])
        made = {value: size(value) for value in node.outputs if readers[value]}
        alive.update(made)
        total += sum(made.values()) - freed
        peak = max(peak, total if node.op_type in _IN_PLACE else total + freed)
    return peak


def _spelled(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"
