"""CUDA's driver API through ctypes, so that running an engine needs no package but TensorRT."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from trtc.errors import TrtcError, one_line

_INTEGRATED = 18  # among a device's attributes

# The symbols that every driver from 11.4 on exports. Those without `_v2` beside one with it take 32-bit sizes.
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_uint64],  # of the attributes that are an int
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemHostGetDevicePointer_v2": [POINTER(c_uint64), c_void_p, c_uint],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "cuGraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}

_kernels: dict[tuple[int, str], int] = {}  # by context and source


@functools.lru_cache(None)
def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        for name, arguments in SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise TrtcError(f"running an engine needs NVIDIA's driver, for CUDA 11.4 or later: {one_line(error)}") from None
    return library


class Driver:
    """One CUDA context: the calling thread's, or else the first GPU's primary one, as TensorRT and PyTorch choose.

    `with` makes it current, which another thread, or one that has moved to another GPU, needs.
    """

    def __init__(self, library: Any = None) -> None:
        self.library = library or _load()
        self.call("cuInit", 0)
        self.context = self.ask("cuCtxGetCurrent")
        if not self.context:
            self.context = self.ask("cuDevicePrimaryCtxRetain", self.ask("cuDeviceGet", 0))
            self.call("cuCtxSetCurrent", self.context)
        self.device: int = self.ask("cuCtxGetDevice")
        self.shares_memory = bool(self.ask("cuDeviceGetAttribute", _INTEGRATED, self.device))  # as on a Jetson
        self._popped = ctypes.pointer(c_void_p())

    def __enter__(self) -> None:
        self.library.cuCtxPushCurrent_v2(self.context)

    def __exit__(self, *_: object) -> None:
        self.library.cuCtxPopCurrent_v2(self._popped)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            name = c_char_p()
            self.library.cuGetErrorName(status, ctypes.pointer(name))
            raise TrtcError(f"CUDA failed in {function}: {name.value.decode() if name.value else status}")

    def ask(self, function: str, *arguments: object) -> Any:
        """What the function writes through its first parameter."""
        result = SIGNATURES[function][0]._type_()
        self.call(function, ctypes.pointer(result), *arguments)
        return result.value

    def make(self, function: str, *arguments: object, free: str) -> Resource:
        with self:
            return Resource(self, self.ask(function, *arguments), free)

    def kernel(self, ptx: str, name: str) -> int:
        """Compiled once, and never unloaded."""
        if (key := (self.context, ptx)) not in _kernels:
            _kernels[key] = self.ask("cuModuleGetFunction", self.ask("cuModuleLoadData", ptx.encode()), name.encode())
        return _kernels[key]


class Resource:
    """Something that CUDA made, and frees when this is collected."""

    def __init__(self, cuda: Driver, handle: int, free: str) -> None:
        self.handle = handle
        weakref.finalize(self, _free, cuda, free, handle).atexit = False


def _free(cuda: Driver, function: str, handle: int) -> None:
    with cuda:
        getattr(cuda.library, function)(handle)
