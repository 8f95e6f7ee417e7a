"""A stand-in for `cuda.bindings.runtime`, in host memory.

It is as unforgiving as a GPU may be. Fresh memory holds garbage, a freed device address is the next to be given out,
queued work runs only when it is waited for, and a graph replays the addresses that it captured.
"""

import enum
import itertools
from types import SimpleNamespace

import numpy as np

Status = enum.IntEnum("Status", "cudaSuccess cudaErrorMemoryAllocation cudaErrorStreamCaptureInvalidated", start=0)
OK = Status.cudaSuccess
GARBAGE = 0x5A


class FakeCuda:
    """It has one stream. `calls` names each allocation, copy, wait, capture and launch, in order."""

    cudaStreamNonBlocking = 1
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)

    def __init__(self):
        self.device, self.pinned = {}, {}  # the live allocations, by address
        self.largest_allocation = 2**30  # on the device
        self.calls = []
        self.clock = 0  # in milliseconds
        self.capture = None  # the work so far, while a graph is being captured
        self._is_capture_valid = True
        self._queue = []
        self._freed = []  # kept, so that a stale pinned address is never valid again

    def array(self, address, shape, dtype, memory):
        """A view of a live allocation in `memory`."""
        assert address in memory, f"{address:#x} is not allocated there"
        return np.ndarray(shape, dtype, memory[address])  # raises if the allocation is too small

    def enqueue(self, work):
        (self._queue if self.capture is None else self.capture).append(work)

    def synchronize(self):
        """False, and the end of the capture, if there is one."""
        if self.capture is not None:
            self._is_capture_valid = False
            return False
        while self._queue:
            self._queue.pop(0)()
        return True

    def cudaMalloc(self, size):
        self.calls.append("malloc")
        assert self.capture is None, "allocated during a capture"
        if size > self.largest_allocation:
            return Status.cudaErrorMemoryAllocation, 0
        address = next(each for each in itertools.count(256, 256) if each not in self.device)
        self.device[address] = np.full(size, GARBAGE, np.uint8)
        return OK, address

    def cudaMallocHost(self, size):
        self.calls.append("malloc_host")
        assert self.capture is None, "allocated during a capture"
        block = np.full(size, GARBAGE, np.uint8)
        self.pinned[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cudaFree(self, address):
        self.synchronize()
        del self.device[address]

    def cudaFreeHost(self, address):
        self.synchronize()
        self._freed.append(self.pinned.pop(address))

    def cudaMemcpyAsync(self, to, source, size, kind, stream):
        self.calls.append("upload" if to in self.device else "download")

        def copy():
            memory = self.device | self.pinned
            self.array(to, size, np.uint8, memory)[...] = self.array(source, size, np.uint8, memory)

        self.enqueue(copy)
        return (OK,)

    def cudaStreamCreateWithFlags(self, flags):
        return OK, 1

    def cudaStreamSynchronize(self, stream):
        self.calls.append("wait")
        return (OK if self.synchronize() else Status.cudaErrorStreamCaptureInvalidated,)

    def cudaStreamBeginCapture(self, stream, mode):
        self.calls.append("capture")
        self.capture, self._is_capture_valid = [], True
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        graph, self.capture = self.capture, None
        return (OK, graph) if self._is_capture_valid else (Status.cudaErrorStreamCaptureInvalidated, None)

    def cudaGetLastError(self):
        return (OK,)

    def cudaGraphInstantiate(self, graph, flags):
        return OK, list(graph)

    def cudaGraphLaunch(self, graph, stream):
        self.calls.append("launch")
        assert graph, "the graph has been destroyed"
        self._queue += graph
        return (OK,)

    def cudaGraphDestroy(self, graph):
        graph.clear()

    cudaGraphExecDestroy = cudaGraphDestroy

    def cudaEventCreate(self):
        return OK, SimpleNamespace()

    def cudaEventRecord(self, event, stream):
        self.enqueue(lambda: setattr(event, "time", self.clock))
        return (OK,)

    def cudaEventElapsedTime(self, start, end):
        return OK, end.time - start.time

    def cudaStreamDestroy(self, handle):
        pass

    cudaEventDestroy = cudaStreamDestroy
