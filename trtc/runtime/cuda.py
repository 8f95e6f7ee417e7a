"""The little of CUDA that running an engine needs: memory, a stream and graphs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from trtc.errors import TrtcError
from trtc.runtime.driver import Driver, Resource
from trtc.support.arrays import Array

_SMALLEST_BUFFER = 256  # TensorRT wants an address even for an empty tensor
_NON_BLOCKING, _CAPTURE_THIS_THREAD = 1, 1


class Buffer:
    """Memory on the device, with pinned memory on the host to copy through. It grows, and never shrinks."""

    def __init__(self, cuda: Driver) -> None:
        self._cuda, self._capacity = cuda, 0
        self._was_refused = False  # CUDA had no room for that capacity, so it is not kept
        self._device: Resource | None = None
        self._host: Resource | None = None
        self._bytes: memoryview | None = None

    def reserve(self, size: int) -> None:
        """Growing loses the contents, and moves the addresses."""
        kept = 0 if self._was_refused else self._capacity
        if size > kept or not kept:
            self._capacity, self._was_refused = max(size, kept * 3 // 2, _SMALLEST_BUFFER), False
            self._device = self._host = self._bytes = None

    @property
    def device(self) -> int:
        self._device = self._device or self._allocate("cuMemAlloc_v2", "cuMemFree_v2")
        return int(self._device.handle)

    @property
    def host(self) -> int:
        self._host = self._host or self._allocate("cuMemHostAlloc", "cuMemFreeHost", 0)
        return int(self._host.handle)

    @property
    def host_bytes(self) -> memoryview:
        self._bytes = self._bytes or memoryview((ctypes.c_char * self._capacity).from_address(self.host))
        return self._bytes

    def _allocate(self, allocate: str, free: str, *flags: int) -> Resource:
        try:
            return self._cuda.make(allocate, self._capacity, *flags, free=free)
        except TrtcError:
            self._was_refused = True
            raise


@attrs.frozen
class DeviceArray:
    """A tensor in a buffer. It holds until the engine that owns the buffer runs again."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: Stream

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pinned(self) -> Array:
        """A view of the host's side."""
        return np.ndarray(self.shape, self.dtype, self.buffer.host_bytes)

    def upload(self) -> None:
        self.stream.copy(self.buffer.device, self.buffer.host, self.nbytes)

    def download(self) -> None:
        self.stream.copy(self.buffer.host, self.buffer.device, self.nbytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self.stream.cuda:
            self.download()
            self.stream.wait()
        return np.array(self.pinned(), dtype)


class Stream:
    def __init__(self, cuda: Driver | None = None) -> None:
        self.cuda = cuda or Driver()
        self._own = self.cuda.make("cuStreamCreate", _NON_BLOCKING, free="cuStreamDestroy_v2")
        self.handle = self._own.handle

    def copy(self, to: int, source: int, size: int) -> None:
        if size:
            self.cuda.call("cuMemcpyAsync", to, source, size, self.handle)

    def wait(self) -> None:
        self.cuda.call("cuStreamSynchronize", self.handle)

    def time(self, work: Callable[[], object], runs: int) -> list[float]:
        """The device's milliseconds for each of so many runs of `work`, which are queued back to back."""
        marks = [self.cuda.make("cuEventCreate", 0, free="cuEventDestroy_v2") for _ in range(runs + 1)]
        for mark in marks:
            work()  # the first only keeps the device busy while the others are queued
            self.cuda.call("cuEventRecord", mark.handle, self.handle)
        self.wait()
        return [self.cuda.ask("cuEventElapsedTime", marks[at].handle, marks[at + 1].handle) for at in range(runs)]

    def record(self, work: Callable[[], bool]) -> Callable[[], None] | None:
        """A function that repeats what `work` puts on the stream. None if it fails, as it does if it has to wait."""
        cuda, graph = self.cuda, ctypes.c_void_p()
        cuda.call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_THIS_THREAD)
        try:
            worked = work()
        finally:
            status = cuda.library.cuStreamEndCapture(self.handle, ctypes.pointer(graph))
        if status:
            return None
        recording = Resource(cuda, graph.value or 0, "cuGraphDestroy")
        if not worked:
            return None
        executable = cuda.make("cuGraphInstantiateWithFlags", recording.handle, 0, free="cuGraphExecDestroy")
        return lambda: cuda.call("cuGraphLaunch", executable.handle, self.handle)
