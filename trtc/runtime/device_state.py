"""The tensors that a session keeps between calls, on the GPU and in the engine's own types."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtc.runtime.cuda import Buffer, Stream
from trtc.runtime.device_array import DeviceArray
from trtc.runtime.kernels import Move, Mover, can_convert, input_check, suits_kernel
from trtc.runtime.manifest import Manifest
from trtc.runtime.ranges import check_values
from trtc.runtime.state_store import StateStore
from trtc.runtime.validate import converted
from trtc.support.arrays import Array


class DeviceStateStore(StateStore):
    """Buffers outlast a reset, so that their addresses, and the CUDA graphs that hold them, do too."""

    def __init__(self, manifest: Manifest, stream: Stream, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        super().__init__(manifest)
        self._stream, self._dtypes, self._mover = stream, dtypes, Mover(stream, 1)
        self._buffers: dict[str, Buffer] = {}
        self._latest: tuple[list[Any], Callable[[int], None]] | None = None  # outputs, with the launch that takes them

    def clear(self) -> None:
        with self._stream.cuda:
            self._stream.finish()
        super().clear()
        self._mover.alarms[:], self._latest = 0, None

    def put(self, name: str, array: Array) -> None:
        if not (self._is_state(name) or suits_kernel(self._declared[name])):
            return super().put(name, array)  # the host reads it in every call
        with self._stream.cuda:
            self._stream.finish()
        return self._allocate(name, array.shape).write(converted(name, array, self._dtypes[name]))

    def put_zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        with self._stream.cuda:
            self._stream.switch()
            if (tensor := self._allocate(name, shape)).size:
                self._stream.cuda.call("cuMemsetD8Async", tensor.address, 0, tensor.nbytes, self._stream.handle)
            self._stream.leave()

    def read(self, name: str) -> Array:
        with self._stream.cuda:
            self._stream.finish()
        return super().read(name)

    def advance(self, values: Mapping[str, Any], length: int) -> None:
        """One launch does it for all, while the caller reads the results."""
        given = [values[pair.output] for pair in self._state.pairs]
        with self._stream.cuda:
            if self._latest is None or any(new is not old for new, old in zip(given, self._latest[0])):
                moves = list(map(self._move, range(len(given)), given))
                self._latest = [each.source for each in moves], self._mover.prepare(moves)
            self._latest[1](length)
            self._stream.leave()

    def check(self) -> None:
        super().check()
        if self._mover.alarms[0]:
            for pair in self._state.pairs:
                check_values(self._declared[pair.input], self.read(pair.input))
            self._mover.alarms[0] = 0

    def _move(self, index: int, new: Any) -> Move:
        name, axis = self._state.pairs[index].input, self._state.pairs[index].axis if self._state.capacity else None
        declared = self._declared[name]
        target = self.tensors[name] if axis is not None else self._allocate(name, new.shape)
        if type(new) is DeviceArray and suits_kernel(declared) and can_convert(new.dtype, target.dtype):
            return Move(new, target, input_check(0, declared, new.dtype, target.dtype), axis)
        self._stream.wait()
        self._unchecked[name] = array = np.asarray(new, declared.dtype)
        staged = DeviceArray.empty(self._stream.cuda, array.shape, target.dtype)
        staged.write(converted(name, array, target.dtype))
        return Move(staged, target, None, axis)

    def _is_state(self, name: str) -> bool:
        return any(pair.input == name for pair in self._state.pairs)

    def _allocate(self, name: str, shape: tuple[int, ...]) -> DeviceArray:
        dtype, cuda = self._dtypes[name], self._stream.cuda
        (buffer := self._buffers.setdefault(name, Buffer(cuda))).reserve(math.prod(shape) * dtype.itemsize)
        tensor = self.tensors[name] = DeviceArray(buffer.device, shape, dtype, cuda, buffer)
        return tensor
