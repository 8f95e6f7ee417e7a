"""A stand-in for CUDA's driver library, in host memory.

It is as unforgiving as a GPU may be. Fresh memory holds garbage, a freed device address is the next to be given out,
queued work runs only when it is waited for, and a graph replays the addresses that it captured.
"""

import itertools
import threading

import numpy as np

OK, OUT_OF_MEMORY, CAPTURE_INVALIDATED = 0, 2, 901
GARBAGE = 0x5A


class FakeCuda:
    """It has one stream. `calls` names each allocation, copy, wait, capture and launch, in order."""

    def __init__(self):
        self.device, self.pinned = {}, {}  # the live allocations, by address
        self.largest_allocation = 2**30  # on the device
        self.calls = []
        self.clock = 0  # in milliseconds
        self.capture = None  # the work so far, while a graph is being captured
        self._is_capture_valid = True
        self._queue = []
        self._handles = {}  # events and graphs
        self._contexts = threading.local()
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

    def _new(self, result, thing):
        result[0] = len(self._handles) + 1
        self._handles[result[0]] = thing
        return OK

    @property
    def _current(self):
        return vars(self._contexts).setdefault("stack", [])

    def _succeed(self, *arguments):
        return OK

    cuInit = cuDeviceGet = cuCtxGetDevice = cuStreamDestroy_v2 = cuEventDestroy_v2 = _succeed

    def cuGetErrorName(self, status, name):
        name[0] = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY"}.get(status, b"CUDA_ERROR_UNKNOWN")
        return OK

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 1
        return OK

    def cuCtxGetCurrent(self, context):
        context[0] = self._current[-1] if self._current else None
        return OK

    def cuCtxPushCurrent_v2(self, context):
        self._current.append(context)
        return OK

    cuCtxSetCurrent = cuCtxPushCurrent_v2

    def cuCtxPopCurrent_v2(self, context):
        self._current.pop()
        return OK

    def cuMemAlloc_v2(self, address, size):
        self.calls.append("malloc")
        assert self._current, "the thread has no context"
        assert self.capture is None, "allocated during a capture"
        if size > self.largest_allocation:
            return OUT_OF_MEMORY
        address[0] = next(each for each in itertools.count(256, 256) if each not in self.device)
        self.device[address[0]] = np.full(size, GARBAGE, np.uint8)
        return OK

    def cuMemHostAlloc(self, address, size, flags):
        self.calls.append("malloc_host")
        assert self._current, "the thread has no context"
        assert self.capture is None, "allocated during a capture"
        block = np.full(size, GARBAGE, np.uint8)
        self.pinned[block.ctypes.data] = block
        address[0] = block.ctypes.data
        return OK

    def cuMemFree_v2(self, address):
        self.synchronize()
        del self.device[address]
        return OK

    def cuMemFreeHost(self, address):
        self.synchronize()
        self._freed.append(self.pinned.pop(address))
        return OK

    def cuMemcpyAsync(self, to, source, size, stream):
        self.calls.append("upload" if to in self.device else "download")

        def copy():
            memory = self.device | self.pinned
            self.array(to, size, np.uint8, memory)[...] = self.array(source, size, np.uint8, memory)

        self.enqueue(copy)
        return OK

    def cuStreamCreate(self, stream, flags):
        stream[0] = 100
        return OK

    def cuStreamSynchronize(self, stream):
        self.calls.append("wait")
        return OK if self.synchronize() else CAPTURE_INVALIDATED

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.calls.append("capture")
        self.capture, self._is_capture_valid = [], True
        return OK

    def cuStreamEndCapture(self, stream, graph):
        work, self.capture = self.capture, None
        return self._new(graph, work) if self._is_capture_valid else CAPTURE_INVALIDATED

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        return self._new(executable, list(self._handles[graph]))

    def cuGraphLaunch(self, graph, stream):
        self.calls.append("launch")
        assert self._handles[graph], "the graph has been destroyed"
        self._queue += self._handles[graph]
        return OK

    def cuGraphDestroy(self, graph):
        self._handles[graph].clear()
        return OK

    cuGraphExecDestroy = cuGraphDestroy

    def cuEventCreate(self, event, flags):
        return self._new(event, None)

    def cuEventRecord(self, event, stream):
        self.enqueue(lambda: self._handles.update({event: self.clock}))
        return OK

    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = self._handles[end] - self._handles[start]
        return OK
