"""What `trtc profile` measures, and how a terminal and a page show it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from trtc.files.html import details, section, table, tag, write_page
from trtc.support.arrays import Array


@attrs.frozen
class Latency:
    min: float
    p50: float
    p90: float
    p99: float
    mean: float

    @classmethod
    def of(cls, times: Sequence[float] | Array) -> Latency:
        array = np.asarray(times, float)
        return cls(*map(float, (*np.percentile(array, [0, 50, 90, 99]), array.mean())))

    def __str__(self) -> str:
        return "  ".join(f"{name} {took:.3f}" for name, took in attrs.asdict(self).items()) + " ms"


@attrs.frozen
class Memory:
    engines: int  # their size, which is nearly all weights
    activations: int  # with the workspace, for the profile's largest shapes
    buffers: int  # for these inputs and outputs

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in attrs.asdict(self).items())
        return f"{sum(attrs.astuple(self)) / 2**20:.1f} MiB on the device: {parts}"


@attrs.frozen
class LayerTime:
    stage: int
    name: str  # TensorRT's
    nodes: Sequence[str]  # the original's
    precision: str
    ms: float

    @property
    def label(self) -> str:
        if len(self.nodes) > 3:
            return f"{self.nodes[0]} ... {self.nodes[-1]} ({len(self.nodes)} nodes)"
        return ", ".join(self.nodes) or self.name


@attrs.frozen
class Profile:
    inputs: Mapping[str, Sequence[int]]
    runs: int
    latency_ms: Latency  # from arrays on the host to arrays on the host
    device_ms: Latency  # without the copies
    batch: int
    calls_per_second: float
    memory_bytes: Memory
    layers: Sequence[LayerTime]  # in the order in which they run

    def overview(self) -> Iterator[tuple[str, str]]:
        yield "inputs", ", ".join(f"{name} {list(shape)}" for name, shape in self.inputs.items())
        yield "latency", f"{self.latency_ms}, host to host"
        yield "device", str(self.device_ms)
        rate = self.calls_per_second
        yield "rate", f"{rate:.0f} calls a second" + f", {rate * self.batch:.0f} samples" * (self.batch > 1)
        yield "memory", str(self.memory_bytes)

    def share(self, layer: LayerTime) -> float:
        return layer.ms / (sum(each.ms for each in self.layers) or 1)

    def write_report(self, path: Path, title: str) -> None:
        longest = max((each.ms for each in self.layers), default=0) or 1

        def row(layer: LayerTime) -> list[object]:
            kind = layer.precision if layer.precision in ("fp16", "float32") else "other"
            bar = tag("div", class_=f"bar time {kind}", style=f"width:{100 * layer.ms / longest:.1f}%")
            names, bars = details(layer.label, [*layer.nodes, layer.name]), tag("div", bar, class_="bars")
            return [names, layer.precision, f"{layer.ms:.4f}", f"{self.share(layer):.1%}", bars]

        layers = table(["Nodes", "Precision", "ms", "Share", ""], map(row, self.layers))
        body = section("In all", table(["", ""], self.overview())) + section("Layers, in the order they run", layers)
        verdict = "good", f"A call takes {self.latency_ms.p50:.3f} ms, the median of {self.runs}."
        write_page(path, title, verdict, body)
