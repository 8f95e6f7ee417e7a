"""The tensors that a session keeps between calls, on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtc.runtime.manifest import Manifest
from trtc.runtime.ranges import check_values
from trtc.support.arrays import Array


class StateStore:
    """`tensors` are by the name of their input."""

    def __init__(self, manifest: Manifest) -> None:
        assert manifest.state
        self._state, self._declared = manifest.state, {each.name: each for each in manifest.inputs}
        self.tensors: dict[str, Any] = {}
        self._unchecked: dict[str, Any] = {}

    def clear(self) -> None:
        self.tensors, self._unchecked = {}, {}

    def put(self, name: str, array: Array) -> None:
        self.tensors[name] = array.copy()

    def put_zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.tensors[name] = np.zeros(shape, dtype)

    def read(self, name: str) -> Array:
        return np.array(self.tensors[name])

    def advance(self, values: Mapping[str, Any], length: int) -> None:
        """Take the state from a call's outputs. A cache of fixed capacity gets them after its first `length` rows."""
        for pair in self._state.pairs:
            new = self._unchecked[pair.input] = values[pair.output]
            if self._state.capacity and pair.axis is not None:
                rows = slice(length, length + new.shape[pair.axis])
                self.tensors[pair.input][(slice(None),) * pair.axis + (rows,)] = new
            else:
                self.tensors[pair.input] = np.array(new)

    def check(self) -> None:
        """Refuse a state that the latest call read, and that a feed could not have held."""
        for name, array in self._unchecked.items():
            check_values(self._declared[name], array)
