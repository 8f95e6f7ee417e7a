"""An execution context, with its buffers and the CUDA graph of its latest shapes and addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from trtc.errors import TrtcError
from trtc.runtime.cuda import Buffer, Stream
from trtc.runtime.device_array import DeviceArray
from trtc.runtime.engine import CALLING_TENSORRT, Engine, Port
from trtc.runtime.shapes import shapes_of
from trtc.support.arrays import Array

_ALIGNMENT = 256  # that TensorRT asks of an address
_SETTLED = 16  # runs at the same addresses, after which recording a graph for them pays


class Binding:
    """A graph holds only while its context is unchanged, so each has one. Tensors are numbered, the inputs first."""

    def __init__(self, engine: Engine, stream: Stream, may_record: bool) -> None:
        self._engine, self._api, self._stream, self.may_record = engine, engine.api, stream, may_record
        self.trt_engine, self.context = engine.context()
        self._ports = [*engine.inputs, *engine.outputs]
        self._buffers = [Buffer(stream.cuda) for _ in self._ports]
        self._allocators: dict[int, object] = {}  # for the outputs whose shape depends on data
        self._profile = 0
        self.key: object = None  # stands for the profile and the shapes
        self.is_kept = False  # those have come more than once
        self.shapes: list[tuple[int, ...]] = []
        self.pinned: dict[int, Array] = {}  # the tensors that come from the host, or go there
        self.replay: Callable[[], None] | None = None
        self._views: dict[int, DeviceArray] = {}
        self._offered: list[int | None] = []
        self.direct: list[int | None] = []  # the address of each tensor that is used where the caller has it
        self._streak, self._is_warm = 0, False

    def set_shapes(self, key: object, profile: int, inputs: Sequence[Any], results: Container[str]) -> None:
        self.key, self.replay, self.direct, self._offered, self.pinned = None, None, [], [], {}
        self._views.clear()
        self.shapes[:] = [each.shape for each in inputs]
        with CALLING_TENSORRT:
            self._api.errors.clear()
            if profile != self._profile:
                if not self.context.set_optimization_profile_async(profile, self._stream.handle):
                    raise self._api.failure(f"cannot select profile {profile} of {self._engine.name}")
                self._profile = profile
            shapes = shapes_of(self._api.release, self.trt_engine, self.context, profile)
            for at, (port, value) in enumerate(zip(self._ports, inputs)):
                self._reserve(at, type(value) is not DeviceArray)
                if port.on_host:
                    self.pinned[at][...] = value
                if not shapes.give(port.name, value.shape, self.pinned[at] if port.on_host else None):
                    raise self._api.failure(f'refuses the shape {list(value.shape)} for "{port.name}"')
            for at, port in enumerate(self._engine.outputs, len(inputs)):
                shape = shapes.ask(port.name)
                if self._api.errors:
                    raise self._api.failure(f"cannot run {self._engine.name} on inputs of these shapes")
                self.shapes.append(tuple(shape))
                if at in self._allocators or min(self.shapes[at], default=0) < 0:
                    self._allocate_on_demand(at, port)
                else:
                    self._reserve(at, port.on_host or port.name in results)
        self.key = key

    def forget(self) -> None:
        """After a failure. A buffer may have moved, or have been too large, so the next run starts afresh."""
        self.key, self.is_kept, self._buffers[:] = None, False, [Buffer(self._stream.cuda) for _ in self._ports]

    def can_be_placed(self, at: int) -> bool:
        """Whether the engine could write this output where the caller says."""
        return at not in self._allocators and at not in self.pinned

    def set_addresses(self, offered: list[int | None]) -> None:
        """A graph holds addresses, so a tensor that moves between runs goes through a buffer that does not."""
        self._streak = self._streak + 1 if offered == self._offered else 0
        if self._streak not in (0, _SETTLED):
            return
        direct = [address if address and address % _ALIGNMENT == 0 else None for address in offered]
        if self.may_record and self.direct and not self._streak:
            direct = [new if new == old else None for new, old in zip(direct, self.direct)]
        if direct != self.direct:
            self.replay, self._is_warm = None, False
            for at, (port, address) in enumerate(zip(self._ports, direct)):
                if not port.on_host and at not in self._allocators:
                    self.context.set_tensor_address(port.name, address or self.view(at).address)
        self._offered, self.direct = offered, direct

    def view(self, at: int) -> DeviceArray:
        """A tensor in its own buffer. It holds until the next run."""
        if (view := self._views.get(at)) is None:
            buffer = self._buffers[at]
            view = DeviceArray(buffer.device, self.shapes[at], self._ports[at].dtype, self._stream.cuda, buffer)
            self._views[at] = view
        return view

    def launch(self) -> None:
        """The first run on these shapes and addresses cannot be captured. The second is, and later ones replay it."""
        if self.replay is None:
            with CALLING_TENSORRT:
                if self._is_warm and self.may_record:
                    self.replay = self.record(self._enqueue)
                    self.may_record = self.replay is not None
                self._api.errors.clear()
                if self.replay is None and not self._enqueue():
                    raise self._api.failure(f"cannot run {self._engine.name}")
            self._is_warm = True
        if self.replay:
            self.replay()

    def record(self, work: Callable[[], bool]) -> Callable[[], None] | None:
        """None too where the release knows beforehand that a CUDA graph cannot be recorded."""
        can_capture = getattr(self.context, "is_stream_capturable", None)
        return self._stream.record(work) if can_capture is None or can_capture(self._stream.own) else None

    def execute(self) -> bool:
        return bool(self.context.execute_async_v3(self._stream.handle)) and not self._api.errors

    def device_bytes(self) -> int:
        return sum(self._bytes(at) for at, port in enumerate(self._ports) if not port.on_host)

    def _bytes(self, at: int) -> int:
        return math.prod(self.shapes[at]) * self._ports[at].dtype.itemsize

    def _reserve(self, at: int, meets_host: bool) -> None:
        port, cuda = self._ports[at], self._stream.cuda
        if self._buffers[at].is_mapped != (is_mapped := meets_host and cuda.shares_memory):
            self._buffers[at] = Buffer(cuda, is_mapped=is_mapped)
        (buffer := self._buffers[at]).reserve(self._bytes(at))
        if meets_host:
            self.pinned[at] = np.ndarray(self.shapes[at], port.dtype, buffer.host_bytes)
        if port.on_host:
            self.context.set_tensor_address(port.name, buffer.host)

    def _allocate_on_demand(self, at: int, port: Port) -> None:
        buffers, shapes, views = self._buffers, self.shapes, self._views  # the context must not keep `self` alive

        def allocate(name: str, memory: object, size: int, *_: object) -> int | None:
            views.pop(at, None)
            buffers[at].reserve(size)
            try:
                return buffers[at].device
            except TrtcError:
                return None  # TensorRT then fails the run

        def notify(name: str, shape: Any) -> None:
            views.pop(at, None)
            shapes[at] = tuple(shape)

        if at not in self._allocators:
            self._allocators[at] = self._api.implement(
                "IOutputAllocator", reallocate_output=allocate, reallocate_output_async=allocate, notify_shape=notify
            )
            self.context.set_output_allocator(port.name, self._allocators[at])
            self.may_record = False

    def _enqueue(self) -> bool:
        count = len(self._engine.inputs)
        copied = [at for at in self.pinned if not (self._ports[at].on_host or self._buffers[at].is_mapped)]
        for at in (at for at in copied if at < count):
            self._stream.copy(self._buffers[at].device, self._buffers[at].host, self._bytes(at))
        if not self.execute():
            return False
        for at in (at for at in copied if at >= count):
            self._stream.copy(self._buffers[at].host, self._buffers[at].device, self._bytes(at))
        return True
