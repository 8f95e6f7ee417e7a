"""The little of CUDA that running an engine needs: memory, a stream and graphs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from trtc.errors import TrtcError
from trtc.runtime.driver import Driver, Resource

_SMALLEST_BUFFER = 256  # TensorRT wants an address even for an empty tensor
_NON_BLOCKING, _CAPTURE_THIS_THREAD, _DEVICE_MAP, _NO_TIMING = 1, 1, 2, 2


class Buffer:
    """Memory on the device, with pinned memory on the host to copy through. It grows, and never shrinks.

    In one that is mapped, the two are the same memory.
    """

    def __init__(self, cuda: Driver, size: int = 0, is_mapped: bool = False) -> None:
        self._cuda, self._capacity, self.is_mapped = cuda, max(size, _SMALLEST_BUFFER), is_mapped
        self._was_refused = False  # CUDA had no room for that capacity, so it is not kept
        self._device: Resource | None = None
        self._host: Resource | None = None

    def reserve(self, size: int) -> None:
        """Growing loses the contents, and moves the addresses."""
        kept = 0 if self._was_refused else self._capacity
        if size > kept or not kept:
            self._capacity, self._was_refused = max(size, kept * 3 // 2, _SMALLEST_BUFFER), False
            self._device = self._host = None

    @property
    def device(self) -> int:
        if self.is_mapped:
            return int(self._cuda.ask("cuMemHostGetDevicePointer_v2", self.host, 0))
        self._device = self._device or self._allocate("cuMemAlloc_v2", "cuMemFree_v2")
        return self._device.handle

    @property
    def host(self) -> int:
        self._host = self._host or self._allocate("cuMemHostAlloc", "cuMemFreeHost", _DEVICE_MAP * self.is_mapped)
        return self._host.handle

    @property
    def host_bytes(self) -> memoryview:
        return memoryview((ctypes.c_char * self._capacity).from_address(self.host))

    def _allocate(self, allocate: str, free: str, *flags: int) -> Resource:
        try:
            return self._cuda.make(allocate, self._capacity, *flags, free=free)
        except TrtcError:
            self._was_refused = True
            raise


class Stream:
    """Where work is queued: `handle` is a stream of its own, until it is switched to the caller's."""

    def __init__(self, cuda: Driver | None = None) -> None:
        self.cuda = cuda or Driver()
        self._made = self.cuda.make("cuStreamCreate", _NON_BLOCKING, free="cuStreamDestroy_v2")
        self._mark = self.cuda.make("cuEventCreate", _NO_TIMING, free="cuEventDestroy_v2")
        self.handle = self.own = self._made.handle

    def switch(self, handle: int | None = None) -> None:
        """To the caller's stream, or back to its own. Both would use the same buffers, so it waits."""
        if (handle := self.own if handle is None else handle) != self.handle:
            self.finish()
            self.handle = handle

    def leave(self) -> None:
        """After work that is not waited for. The caller may destroy its stream, and an event outlives that."""
        self.cuda.call("cuEventRecord", self._mark.handle, self.handle)

    def finish(self) -> None:
        """Wait for the work that was left."""
        self.cuda.call("cuEventSynchronize", self._mark.handle)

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
        cuda, graph, current = self.cuda, ctypes.c_void_p(), self.handle
        cuda.call("cuStreamBeginCapture_v2", self.own, _CAPTURE_THIS_THREAD)  # the default stream cannot be
        try:
            self.handle = self.own
            worked = work()
        finally:
            self.handle = current
            status = cuda.library.cuStreamEndCapture(self.own, ctypes.pointer(graph))
        if status:
            return None
        recording = Resource(cuda, graph.value or 0, "cuGraphDestroy")
        if not worked:
            return None
        executable = cuda.make("cuGraphInstantiateWithFlags", recording.handle, 0, free="cuGraphExecDestroy")
        return lambda: cuda.call("cuGraphLaunch", executable.handle, self.handle)


def order(cuda: Driver, first: int, then: int) -> None:
    """Have the stream `then` wait for what the stream `first` holds now."""
    with cuda:
        mark = cuda.make("cuEventCreate", _NO_TIMING, free="cuEventDestroy_v2")
        cuda.call("cuEventRecord", mark.handle, first)
        cuda.call("cuStreamWaitEvent", then, mark.handle, 0)
