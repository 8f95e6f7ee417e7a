"""The little of CUDA that running an engine needs: memory, a stream and graphs."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from trtc.errors import TrtcError
from trtc.support.arrays import Array

_SMALLEST_BUFFER = 256  # TensorRT wants an address even for an empty tensor


class _Resource:
    """Something that CUDA made, and frees when this is collected."""

    def __init__(self, handle: Any, free: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, free, handle).atexit = False


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if int(status):
        raise TrtcError(f"CUDA failed in {function.__name__}: {status.name}")
    return results[0] if results else None


class Buffer:
    """Memory on the device, with pinned memory on the host to copy through. It grows, and never shrinks."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._capacity = cuda, 0
        self._was_refused = False  # CUDA had no room for that capacity, so it is not kept
        self._device: _Resource | None = None
        self._host: _Resource | None = None
        self._bytes: memoryview | None = None

    def reserve(self, size: int) -> None:
        """Growing loses the contents, and moves the addresses."""
        kept = 0 if self._was_refused else self._capacity
        if size > kept or not kept:
            self._capacity, self._was_refused = max(size, kept * 3 // 2, _SMALLEST_BUFFER), False
            self._device = self._host = self._bytes = None

    @property
    def device(self) -> int:
        self._device = self._device or self._allocate(self._cuda.cudaMalloc, self._cuda.cudaFree)
        return int(self._device.handle)

    @property
    def host(self) -> int:
        self._host = self._host or self._allocate(self._cuda.cudaMallocHost, self._cuda.cudaFreeHost)
        return int(self._host.handle)

    @property
    def host_bytes(self) -> memoryview:
        self._bytes = self._bytes or memoryview((ctypes.c_char * self._capacity).from_address(self.host))
        return self._bytes

    def _allocate(self, allocate: Callable[[int], Any], free: Callable[[Any], object]) -> _Resource:
        try:
            return _Resource(_call(allocate, self._capacity), free)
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
        self.download()
        self.stream.wait()
        return np.array(self.pinned(), dtype)


class Stream(_Resource):
    """`cuda` is the module `cuda.bindings.runtime`, unless a stand-in for it is given."""

    def __init__(self, cuda: Any = None) -> None:
        try:
            self.cuda = cuda = cuda or importlib.import_module("cuda.bindings.runtime")
        except ImportError:
            raise TrtcError("running an engine needs cuda-bindings (pip install cuda-bindings)") from None
        super().__init__(_call(cuda.cudaStreamCreateWithFlags, cuda.cudaStreamNonBlocking), cuda.cudaStreamDestroy)

    def copy(self, to: int, source: int, size: int) -> None:
        if size:
            _call(self.cuda.cudaMemcpyAsync, to, source, size, self.cuda.cudaMemcpyKind.cudaMemcpyDefault, self.handle)

    def wait(self) -> None:
        _call(self.cuda.cudaStreamSynchronize, self.handle)

    def time(self, work: Callable[[], object], runs: int) -> list[float]:
        """The device's milliseconds for each of so many runs of `work`, which are queued back to back."""
        cuda = self.cuda
        marks = [_Resource(_call(cuda.cudaEventCreate), cuda.cudaEventDestroy) for _ in range(runs + 1)]
        for mark in marks:
            work()  # the first only keeps the device busy while the others are queued
            _call(cuda.cudaEventRecord, mark.handle, self.handle)
        self.wait()
        return [_call(cuda.cudaEventElapsedTime, start.handle, end.handle) for start, end in itertools.pairwise(marks)]

    def record(self, work: Callable[[], bool]) -> Callable[[], None] | None:
        """A function that repeats what `work` puts on the stream. None if it fails, as it does if it has to wait."""
        cuda = self.cuda
        _call(cuda.cudaStreamBeginCapture, self.handle, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            worked = work()
        finally:
            status, graph = cuda.cudaStreamEndCapture(self.handle)
        if int(status):
            cuda.cudaGetLastError()
            return None
        recording = _Resource(graph, cuda.cudaGraphDestroy)
        if not worked:
            return None
        executable = _Resource(_call(cuda.cudaGraphInstantiate, recording.handle, 0), cuda.cudaGraphExecDestroy)
        return lambda: _call(cuda.cudaGraphLaunch, executable.handle, self.handle)
