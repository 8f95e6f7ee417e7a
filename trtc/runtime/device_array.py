"""A tensor in GPU memory, and the two protocols for exchanging one: DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
import functools
import math
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np

from trtc.errors import UsageError, one_line
from trtc.runtime.cuda import Buffer, order
from trtc.runtime.driver import Driver
from trtc.support.arrays import Array, numpy_dtype

DEFAULT_STREAM = 0
_LEGACY, _UNORDERED = 1, -1  # how both protocols spell the default stream; how DLPack asks for no synchronization
_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's devices
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}  # by DLPack's code
_DEVICE_ORDINAL = 9  # among a pointer's attributes


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@attrs.define(eq=False, repr=False)
class DeviceArray:
    """A contiguous tensor. `np.asarray` copies it to the host; PyTorch, CuPy and JAX take it where it lies."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    cuda: Driver
    owner: object  # keeps the memory alive
    stream: int | None = None  # that may still be writing it
    is_writable: bool = True

    @classmethod
    def empty(cls, cuda: Driver, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        buffer = Buffer(cuda, math.prod(shape) * dtype.itemsize)
        return cls(buffer.device, shape, dtype, cuda, buffer)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on GPU {self.cuda.device})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy(array.ctypes.data, self.address)
        return array if dtype is None else array.astype(dtype, copy=False)

    def write(self, array: Any) -> None:
        """Fill it from the host."""
        whole = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.dtype)
        self._copy(self.address, whole.ctypes.data)

    def _copy(self, to: int, source: int) -> None:
        if self.nbytes:
            with self.cuda:
                self.cuda.call("cuMemcpyAsync", to, source, self.nbytes, self.stream)
                self.cuda.call("cuStreamSynchronize", self.stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, False),
            "strides": None,
            "stream": _LEGACY if self.stream == DEFAULT_STREAM else self.stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.cuda.device

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        """numpy makes the capsule, of an array that it never reads, since its deleter is safe on any thread."""
        if self.stream is not None and stream != _UNORDERED and (stream or _LEGACY) != (self.stream or _LEGACY):
            order(self.cuda, self.stream, stream or DEFAULT_STREAM)
        layout = {
            "version": 3,
            "shape": self.shape,
            "typestr": f"<u{self.dtype.itemsize}",
            "data": (self.address, False),
        }
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor, kind = (
            _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")),
            self.dtype.name.rstrip("0123456789"),
        )
        if kind not in _KINDS.values():
            raise BufferError(f"DLPack has no {self.dtype}")
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = next(code for code, name in _KINDS.items() if name == kind)
        return capsule


def stream_handle(stream: Any) -> int:
    """Of a stream of PyTorch, CuPy or cuda-core, or of the number itself."""
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    else:
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "ptr", stream)
    if type(handle) is not int or handle < 0:
        raise UsageError(f"a stream is one of PyTorch or CuPy, or its handle, and this is a {type(stream).__name__}")
    return DEFAULT_STREAM if handle == _LEGACY else handle


def borrowed(name: str, given: Any, cuda: Driver, stream: int | None) -> DeviceArray | None:
    """`given` where it lies, ready for work on `stream`. None if it is on the host.

    With no stream named, DLPack is preferred: only there does PyTorch wait for its current stream.
    """
    if isinstance(given, np.ndarray):
        return None
    handle = stream or DEFAULT_STREAM
    if type(given) is DeviceArray:
        found, writer = given, given.stream
    else:
        try:
            has_dlpack = hasattr(given, "__dlpack__")
            layout = None if has_dlpack and stream is None else getattr(given, "__cuda_array_interface__", None)
            if layout is not None and "V" not in layout["typestr"]:  # which says no more of bfloat16 than its size
                found, writer = _of_interface(name, given, layout, cuda, handle), layout.get("stream")
            elif has_dlpack and given.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED):
                found, writer = _of_capsule(name, given.__dlpack__(stream=handle or _LEGACY), cuda, handle), None
            else:
                return None
        except (BufferError, RuntimeError, TypeError, KeyError) as error:
            raise UsageError(f'"{name}" cannot be read where it lies: {one_line(error)}') from None
    if found is not given or found.cuda is not cuda:
        with cuda:
            device = cuda.ask("cuPointerGetAttribute", _DEVICE_ORDINAL, found.address) if found.size else cuda.device
        if device != cuda.device:
            raise UsageError(f'"{name}" is on GPU {device}, and the model was loaded on GPU {cuda.device}')
    if writer is not None and (writer or _LEGACY) != (handle or _LEGACY):
        order(cuda, writer, handle)
    return found


def _of_interface(name: str, given: object, layout: dict[str, Any], cuda: Driver, stream: int) -> DeviceArray:
    shape, dtype, (address, is_read_only) = tuple(layout["shape"]), np.dtype(layout["typestr"]), layout["data"]
    if layout.get("mask") is not None:
        raise UsageError(f'"{name}" is a masked array')
    if strides := layout.get("strides"):
        _check_contiguous(name, shape, strides, dtype.itemsize)
    return DeviceArray(address, shape, dtype, cuda, given, stream, not is_read_only)


def _of_capsule(name: str, capsule: object, cuda: Driver, stream: int) -> DeviceArray:
    """The capsule is kept unconsumed, so that its own destructor releases the tensor."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        _check_contiguous(name, shape, tensor.strides[: tensor.ndim], 1)
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise UsageError(f'"{name}" has a type that no engine takes')
    return DeviceArray(tensor.data + tensor.byte_offset, shape, _dtype(tensor.code, tensor.bits), cuda, capsule, stream)


@functools.lru_cache(None)
def _dtype(code: int, bits: int) -> np.dtype[Any]:
    return numpy_dtype("bool" if _KINDS[code] == "bool" else f"{_KINDS[code]}{bits}")


def _check_contiguous(name: str, shape: tuple[int, ...], strides: Any, step: int) -> None:
    for size, stride in zip(shape[::-1], strides[::-1]):
        if size > 1 and stride != step and all(shape):
            raise UsageError(f'"{name}" is not contiguous; call contiguous() or ascontiguousarray on it')
        step *= size
