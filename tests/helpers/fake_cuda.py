"""A stand-in for CUDA's driver library, in host memory.

It is as unforgiving as a GPU may be. Fresh memory holds garbage, a freed device address is the next to be given out,
queued work runs only when it is waited for, and a graph replays the addresses that it captured.
"""

import ctypes
import itertools
import threading

import numpy as np

import fake_ptx

OK, OUT_OF_MEMORY, CAPTURE_INVALIDATED = 0, 2, 901
GARBAGE = 0x5A
SPACING = 1 << 30  # of device addresses, which lie below all of the host's
DEVICE_END = 1 << 44
_CONTEXTS = itertools.count(1)


class FakeCuda:
    """Its streams share one queue. `calls` names each allocation, copy, wait, capture and launch, in order."""

    def __init__(self, is_integrated=False):
        self.is_integrated, self._context = is_integrated, next(_CONTEXTS)
        self.streams = []  # of each launch of a graph or a kernel
        self.ordinals = {}  # of the addresses that are on another GPU
        self.device, self.pinned, self.mapped = {}, {}, {}  # the live allocations, by address
        self.largest_allocation = 2**30  # on the device
        self.calls = []
        self._streams = itertools.count(100)
        self.clock = 0  # in milliseconds
        self.capture = None  # the work so far, while a graph is being captured
        self._is_capture_valid = True
        self._queue, self._recorded = [], set()
        self._handles = {}  # events and graphs
        self._contexts = threading.local()
        self._freed = []  # kept, so that a stale pinned address is never valid again

    def array(self, address, shape, dtype, memory=None):
        """A view of a live allocation in `memory`."""
        return np.ndarray(shape, dtype, self.bytes_at(address, memory))  # raises if the allocation is too small

    def bytes_at(self, address, memory=None):
        """From there to the end of its allocation. By default, in the memory that the device can reach."""
        memory = self.device | self.mapped if memory is None else memory
        start = next((each for each, block in memory.items() if each <= address < each + block.size), None)
        assert start is not None, f"{address:#x} is not allocated there"
        return memory[start][address - start :]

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
        context[0] = self._context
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
        address[0] = next(each for each in itertools.count(SPACING, SPACING) if each not in self.device)
        self.device[address[0]] = np.full(size, GARBAGE, np.uint8)
        return OK

    def cuMemHostAlloc(self, address, size, flags):
        self.calls.append("malloc_host")
        assert self._current, "the thread has no context"
        assert self.capture is None, "allocated during a capture"
        block = np.full(size, GARBAGE, np.uint8)
        self.pinned[block.ctypes.data] = block
        address[0] = block.ctypes.data
        if flags & 2:
            self.mapped[address[0]] = block
        return OK

    def cuMemHostGetDevicePointer_v2(self, address, host, flags):
        assert self._current and host in self.mapped
        address[0] = host
        return OK

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {18: self.is_integrated}[attribute]
        return OK

    def cuPointerGetAttribute(self, value, attribute, address):
        value[0] = {9: self.ordinals.get(address, 0)}[attribute]
        return OK

    def cuMemsetD8Async(self, address, value, size, stream):
        self.enqueue(lambda: self.array(address, size, np.uint8).fill(value))
        return OK

    def cuModuleLoadData(self, module, text):
        return self._new(module, text.decode())

    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self._handles[module]
        function[0] = module
        return OK

    def cuLaunchKernel(self, function, x, y, z, threads, _y, _z, shared, stream, parameters, extra):
        self.calls.append("kernel")
        self.streams.append(stream)
        self.enqueue(fake_ptx.launch(self._handles[function], (x, y), threads, parameters, self.bytes_at))
        return OK

    def cuStreamWaitEvent(self, stream, event, flags):
        self.calls.append(f"stream {stream} waits")
        return OK

    def cuEventSynchronize(self, event):
        if event in self._recorded:
            self.synchronize()
        return OK

    def cuMemFree_v2(self, address):
        self.synchronize()
        del self.device[address]
        return OK

    def cuMemFreeHost(self, address):
        self.synchronize()
        self._freed.append(self.pinned.pop(address))
        self.mapped.pop(address, None)
        return OK

    def cuMemcpyAsync(self, to, source, size, stream):
        assert self._current, "the thread has no context"
        self.calls.append("download" if to > DEVICE_END else "upload" if source > DEVICE_END else "copy")

        def view(address):
            if address < DEVICE_END or address in self.pinned:
                return self.array(address, size, np.uint8, self.device | self.pinned)
            assert all(address != each.ctypes.data for each in self._freed), "the pinned memory has been freed"
            return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

        def copy():
            view(to)[...] = view(source)

        self.enqueue(copy)
        return OK

    def cuStreamCreate(self, stream, flags):
        stream[0] = next(self._streams)
        return OK

    def cuStreamSynchronize(self, stream):
        self.calls.append("wait")
        return OK if self.synchronize() else CAPTURE_INVALIDATED

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.calls.append("capture")
        assert stream, "the default stream cannot be captured"
        self.capture, self._is_capture_valid = [], True
        return OK

    def cuStreamEndCapture(self, stream, graph):
        work, self.capture = self.capture, None
        return self._new(graph, work) if self._is_capture_valid else CAPTURE_INVALIDATED

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        return self._new(executable, list(self._handles[graph]))

    def cuGraphLaunch(self, graph, stream):
        self.calls.append("launch")
        self.streams.append(stream)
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
        self._recorded.add(event)
        self.enqueue(lambda: self._handles.update({event: self.clock}))
        return OK

    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = self._handles[end] - self._handles[start]
        return OK
