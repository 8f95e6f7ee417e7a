"""Measuring a compiled folder's engines."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtc.backend.tensorrt.layers import nodes_of_layers, precision_of, timed_layers
from trtc.errors import UsageError
from trtc.files.npz import FeedLike
from trtc.onnx_io.typed_feeds import model_feeds
from trtc.profiling.results import Latency, LayerTime, Memory, Profile
from trtc.runtime import Model, load
from trtc.runtime.engine_runner import EngineRunner
from trtc.runtime.manifest import Manifest, by_profile
from trtc.runtime.tensorrt import Libraries
from trtc.standalone import HAS_COMPILER
from trtc.support.arrays import Feed

if TYPE_CHECKING or HAS_COMPILER:
    from trtc.backend.tensorrt.building.host import Host
    from trtc.rewrite.program import Program
else:
    from trtc.backend.tensorrt.building.stored import StoredHost as Host

_WARM_UP = 10


def profile(folder: Path, inputs: FeedLike | None, runs: int, plugin_libraries: Libraries = ()) -> Profile:
    """On `inputs`, or on generated ones at the optimum shapes. TensorRT can crash the process."""
    model = load(folder, "tensorrt", plugin_libraries=plugin_libraries)
    manifest, runners = model.manifest, [each for each in model.runners if isinstance(each, EngineRunner)]
    host = Host(folder, manifest)
    (feed,) = model_feeds(manifest, inputs, most=1) or [_usual_feed(host, model)]
    calls = call_times(model, feed, runs)
    on_device = np.sum([runner.device_times(runs) for runner in runners], 0)
    scratch, buffers = map(sum, zip(*(runner.memory() for runner in runners)))
    weights = sum(path.stat().st_size for path in manifest.engines_in(folder) or ())
    has_graphs = HAS_COMPILER and manifest.stages[0].onnx
    programs: Sequence[Program | None] = host.programs if has_graphs else [None] * len(runners)
    return Profile(
        inputs={name: list(array.shape) for name, array in feed.items()},
        runs=runs,
        latency_ms=Latency.of(calls),
        device_ms=Latency.of(on_device),
        batch=_batch(manifest, feed),
        calls_per_second=1e3 / statistics.fmean(calls),
        memory_bytes=Memory(weights, scratch, buffers),
        layers=[each for at, pair in enumerate(zip(runners, programs)) for each in _layer_times(at, *pair)],
    )


def _usual_feed(host: Host, model: Model) -> Feed:
    usual = by_profile(host.manifest.stages[0].inputs)[0]
    for feed in (each.feed for each in host.answers(model.run).samples):
        values = [(feed[name].ravel().tolist(), each.values.opt) for name, each in usual.items() if each.values]
        if all(list(feed[name].shape) == each.opt for name, each in usual.items()) and all(a == b for a, b in values):
            return feed
    raise UsageError("no generated input runs at the optimum shapes; give one with --inputs")


def call_times(model: Model, feed: Feed, runs: int) -> list[float]:
    times = []
    for _ in range(_WARM_UP + runs):
        start = time.perf_counter()
        model.run(feed)
        times.append(1e3 * (time.perf_counter() - start))
    return times[_WARM_UP:]


def _batch(manifest: Manifest, feed: Feed) -> int:
    """The length of a first axis that an input and an output share."""
    leading = {each.shape[0] for each in manifest.outputs if each.shape}
    return next((len(feed[each.name]) for each in manifest.inputs if each.shape and each.shape[0] in leading), 1)


def _layer_times(stage: int, runner: EngineRunner, program: Program | None) -> Iterator[LayerTime]:
    timed = timed_layers(runner)
    layers = [layer for layer, _ in timed]
    for (layer, took), nodes in zip(timed, nodes_of_layers(layers, program) if program else [[]] * len(layers)):
        if layer.get("LayerType") != "NoOp":
            sources = program.sources.of(node for node in nodes if node.op_type != "Cast") if program else []
            yield LayerTime(stage, layer["Name"], sources, precision_of(layer, nodes, program), took)
