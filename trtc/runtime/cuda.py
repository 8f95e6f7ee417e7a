"""The little of CUDA that running an engine needs: memory, a stream and graphs."""

from __future__ import annotations

import ctypes
import functools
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


@functools.cache
def _runtime() -> Any:
    try:
        return importlib.import_module("cuda.bindings.runtime")
    except ImportError:
        raise TrtcError("running an engine needs cuda-bindings (pip install cuda-bindings)") from None


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_runtime(), function)(*arguments)
    if int(status):
        raise TrtcError(f"CUDA failed in {function}: {status.name}")
    return results[0] if results else None


class _Resource:
    """Something that CUDA made, and frees when this is collected."""

    def __init__(self, handle: Any, free: str) -> None:
        self.handle = handle
        weakref.finalize(self, getattr(_runtime(), free), handle).atexit = False


class Buffer:
    """Memory on the device, with pinned memory on the host to copy through. It grows, and never shrinks."""

    def __init__(self) -> None:
        self._capacity = 0
        self._device: _Resource | None = None
        self._host: _Resource | None = None
        self._bytes: memoryview | None = None

    def reserve(self, size: int) -> None:
        """Growing loses the contents, and moves the addresses."""
        if size > self._capacity or not self._capacity:
            self._capacity = max(size, self._capacity * 3 // 2, _SMALLEST_BUFFER)
            self._device = self._host = self._bytes = None

    @property
    def device(self) -> int:
        self._device = self._device or _Resource(_call("cudaMalloc", self._capacity), "cudaFree")
        return int(self._device.handle)

    @property
    def host(self) -> int:
        self._host = self._host or _Resource(_call("cudaMallocHost", self._capacity), "cudaFreeHost")
        return int(self._host.handle)

    @property
    def host_bytes(self) -> memoryview:
        self._bytes = self._bytes or memoryview((ctypes.c_char * self._capacity).from_address(self.host))
        return self._bytes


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
    def __init__(self) -> None:
        super().__init__(_call("cudaStreamCreateWithFlags", _runtime().cudaStreamNonBlocking), "cudaStreamDestroy")

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            _call(
                "cudaMemcpyAsync", destination, source, size, _runtime().cudaMemcpyKind.cudaMemcpyDefault, self.handle
            )

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self.handle)

    def time(self, work: Callable[[], object], runs: int) -> list[float]:
        """The device's milliseconds for each of so many runs of `work`, which are queued back to back."""
        marks = [_Resource(_call("cudaEventCreate"), "cudaEventDestroy") for _ in range(runs + 1)]
        for mark in marks:
            work()  # the first only keeps the device busy while the others are queued
            _call("cudaEventRecord", mark.handle, self.handle)
        self.wait()
        return [_call("cudaEventElapsedTime", start.handle, end.handle) for start, end in itertools.pairwise(marks)]

    def record(self, work: Callable[[], bool]) -> Callable[[], None] | None:
        """A function that repeats what `work` puts on the stream. None if it fails, as it does if it has to wait."""
        runtime = _runtime()
        _call("cudaStreamBeginCapture", self.handle, runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            worked = work()
        finally:
            status, graph = runtime.cudaStreamEndCapture(self.handle)
        if int(status):
            runtime.cudaGetLastError()
            return None
        recording = _Resource(graph, "cudaGraphDestroy")
        if not worked:
            return None
        executable = _Resource(_call("cudaGraphInstantiate", recording.handle, 0), "cudaGraphExecDestroy")
        return lambda: _call("cudaGraphLaunch", executable.handle, self.handle)
