"""Running one stage on its TensorRT engine."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from trtc.errors import TrtcError, UsageError
from trtc.runtime.cuda import Buffer, DeviceArray, Stream
from trtc.runtime.manifest import Manifest
from trtc.runtime.shapes import shapes_of
from trtc.runtime.tensorrt import Library, has_gpu, release_for, shadowed_input
from trtc.runtime.validate import converted


def load_engines(folder: Path, manifest: Manifest, cuda_graphs: bool) -> list[EngineRunner]:
    if (paths := manifest.engines_in(folder)) is None:
        can_build = all(stage.onnx for stage in manifest.stages)
        way_out = f"make one with `trtc build {folder}`" if can_build else "compile the model again"
        raise UsageError(f"{folder} has no engine; {way_out}")
    release = release_for(manifest.target)
    if not has_gpu():
        raise TrtcError("an engine needs a GPU to run, and there is none here")
    return load_on(Library(release), Stream(), paths, manifest, cuda_graphs)


def load_on(api: Library, stream: Stream, paths: list[Path], manifest: Manifest, record: bool) -> list[EngineRunner]:
    results = {each.name for each in manifest.outputs}
    for stage in manifest.stages:  # the host reads these, so they come back along with the stage's own work
        results |= {size.name for size in stage.sizes or ()} | {each.trim.count for each in stage.outputs if each.trim}
    # A recording is never tried on the off chance: one that fails inside a conditional aborts TensorRT 8.5.
    return [
        EngineRunner(api, str(path), path.read_bytes(), stream, results, record and bool(stage.cuda_graph))
        for stage, path in zip(manifest.stages, paths)
    ]


@attrs.define
class _Port:
    """One of an engine's inputs or outputs."""

    name: str
    dtype: np.dtype[Any]
    on_host: bool  # TensorRT reads and writes shape tensors there
    buffer: Buffer
    shape: tuple[int, ...] = ()
    allocator: object = None  # for an output whose shape depends on data


class EngineRunner:
    """Outputs named in `results` come back as arrays. The others stay on the device, for a later stage."""

    def __init__(
        self, api: Library, name: str, plan: bytes, stream: Stream, results: Container[str], cuda_graphs: bool
    ) -> None:
        self._api, self._name, self._stream, self._results = api, name, stream, results
        api.errors.clear()
        with stream.cuda:
            self._runtime = api.trt.Runtime(api.logger)
            self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
            self._context: Any = None if engine is None else engine.create_execution_context()
        if self._context is None:
            raise api.failure(
                f"cannot load {name}; an engine runs only on the release and kind of GPU it was built for"
            )
        api.quieten(self._context)
        self._inputs: list[_Port] = []
        self._outputs: list[_Port] = []
        for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            on_host = engine.get_tensor_location(tensor) == api.trt.TensorLocation.HOST
            ports = self._inputs if engine.get_tensor_mode(tensor) == api.trt.TensorIOMode.INPUT else self._outputs
            ports.append(_Port(tensor, api.numpy_dtype(engine.get_tensor_dtype(tensor)), on_host, Buffer(stream.cuda)))
        self._may_record = cuda_graphs
        self._profile = 0
        self._bound: object = None  # the shapes and addresses that the context has now
        # A recording holds only while the context is unchanged, so there is one, for the latest shapes.
        self._replay: Callable[[], None] | None = None

    @property
    def replays(self) -> bool:
        """Whether the latest run was a CUDA graph."""
        return self._replay is not None

    def run(self, feed: Mapping[str, Any], profile: int = 0) -> Mapping[str, Any]:
        with self._stream.cuda:
            return self._run(feed, profile)

    def _run(self, feed: Mapping[str, Any], profile: int) -> Mapping[str, Any]:
        self._api.errors.clear()
        bound, self._bound = self._bound, None  # a run that fails may have moved a buffer, so the next binds afresh
        if profile != self._profile:
            bound = self._replay = None
            if not self._context.set_optimization_profile_async(profile, int(self._stream.handle)):
                raise self._api.failure(f"cannot select profile {profile} of {self._name}")
            self._profile = profile
        feed = {**{shadowed_input(name): value for name, value in feed.items()}, **feed}
        inputs = [self._stage(port, feed[port.name]) for port in self._inputs]
        uploads = [each for port, each in zip(self._inputs, inputs) if each.buffer is port.buffer and not port.on_host]
        binding = [
            (each.shape, each.pinned().tobytes() if port.on_host else each.buffer.device)
            for port, each in zip(self._inputs, inputs)
        ]
        if binding != bound:
            self._replay = None
            self._bind(inputs)
        elif self._may_record and self._replay is None:
            if self._can_capture():
                self._replay = self._stream.record(lambda: self._enqueue(uploads))
            self._may_record = self._replay is not None
            self._api.errors.clear()
        if self._replay:
            self._replay()
        elif not self._enqueue(uploads):
            raise self._api.failure(f"cannot run {self._name}")
        self._stream.wait()
        self._bound = binding
        return {
            port.name: self._view(port).pinned().copy() if self._comes_back(port) else self._view(port)
            for port in self._outputs
        }

    def device_times(self, runs: int) -> list[float]:
        """Milliseconds for more runs on the latest inputs, with no copy to or from the host."""
        replay = self._stream.record(self._execute) if self._may_record and self._can_capture() else None
        return self._stream.time(replay or self._execute, runs)

    def layer_times(self, runs: int) -> dict[str, list[float]]:
        """Milliseconds by layer, in order, for more runs on the latest inputs. The runner is of no use afterwards."""
        times: dict[str, list[float]] = defaultdict(list)
        self._context.profiler = profiler = self._api.implement(
            "IProfiler", report_layer_time=lambda name, took: times[name].append(took)
        )
        for _ in range(runs):
            self._execute()
            self._stream.wait()
        del profiler  # TensorRT has borrowed it until now
        return times

    def layers(self) -> list[Any]:
        """What TensorRT says of each layer, for the latest shapes."""
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = self._context
        text = inspector.get_engine_information(self._api.trt.LayerInformationFormat.JSON)
        return list(json.loads(text, strict=False)["Layers"])  # 8.6 joins metadata with bare control characters

    def memory(self) -> tuple[int, int]:
        """Bytes on the device: for activations and workspace, and for the latest inputs and outputs."""
        ports = (port for port in (*self._inputs, *self._outputs) if not port.on_host)
        return self._api.scratch_bytes(self._engine), sum(self._view(port).nbytes for port in ports)

    def _can_capture(self) -> bool:
        """False where the release knows beforehand that a CUDA graph cannot be recorded."""
        context, stream = self._context, int(self._stream.handle)
        return not hasattr(context, "is_stream_capturable") or bool(context.is_stream_capturable(stream))

    def _execute(self) -> bool:
        return bool(self._context.execute_async_v3(int(self._stream.handle))) and not self._api.errors

    def _stage(self, port: _Port, value: Any) -> DeviceArray:
        """Where the engine is to read `value`: where it lies, or the port's own buffer."""
        if isinstance(value, DeviceArray) and value.dtype == port.dtype and not port.on_host:
            return value
        array = converted(port.name, np.asarray(value), port.dtype)
        port.shape = array.shape
        port.buffer.reserve(array.nbytes)
        staged = self._view(port)
        staged.pinned()[...] = array
        return staged

    def _bind(self, inputs: list[DeviceArray]) -> None:
        context, shapes = self._context, shapes_of(self._api.release, self._engine, self._context, self._profile)
        for port, each in zip(self._inputs, inputs):
            if not shapes.give(port.name, each.shape, each.pinned() if port.on_host else None):
                raise self._api.failure(f'refuses the shape {list(each.shape)} for "{port.name}"')
            context.set_tensor_address(port.name, each.buffer.host if port.on_host else each.buffer.device)
        for port in self._outputs:
            shape = shapes.ask(port.name)
            if self._api.errors:
                raise self._api.failure(f"cannot run {self._name} on inputs of these shapes")
            port.shape = tuple(shape)
            if port.allocator is not None or min(port.shape, default=0) < 0:
                self._allocate_on_demand(port)
            else:
                port.buffer.reserve(self._view(port).nbytes)
                if self._comes_back(port):
                    self._view(port).pinned()  # allocated now, which a recording could not do
                context.set_tensor_address(port.name, port.buffer.host if port.on_host else port.buffer.device)

    def _allocate_on_demand(self, port: _Port) -> None:
        def allocate(name: str, memory: object, size: int, *_: object) -> int | None:
            port.buffer.reserve(size)
            try:
                return port.buffer.device
            except TrtcError:
                return None  # TensorRT then fails the run

        def notify(name: str, shape: Any) -> None:
            port.shape = tuple(shape)

        if port.allocator is None:
            port.allocator = self._api.implement(
                "IOutputAllocator", reallocate_output=allocate, reallocate_output_async=allocate, notify_shape=notify
            )
            port.buffer.reserve(0)
            self._context.set_output_allocator(port.name, port.allocator)
            self._may_record = False

    def _enqueue(self, uploads: list[DeviceArray]) -> bool:
        for each in uploads:
            each.upload()
        if not self._execute():
            return False
        for port in self._outputs:
            if port.name in self._results and not port.on_host:
                self._view(port).download()
        return True

    def _comes_back(self, port: _Port) -> bool:
        return port.on_host or port.name in self._results

    def _view(self, port: _Port) -> DeviceArray:
        return DeviceArray(port.buffer, port.shape, port.dtype, self._stream)
