"""Telling an execution context the shapes of its inputs, and asking for those of its outputs."""

from __future__ import annotations

import warnings
from typing import Any

import attrs

from trtc.runtime.devices import Release
from trtc.support.arrays import Array


@attrs.frozen
class Shapes:
    engine: Any
    context: Any
    profile: int

    def give(self, name: str, shape: tuple[int, ...], values: Array | None) -> bool:
        """`values` are those of a shape tensor."""
        # The engine's shape may be that of its first profile, which can be fixed where a later one is not.
        is_fixed = tuple(self.engine.get_tensor_shape(name)) == shape and self.profile == 0
        return is_fixed or bool(self.context.set_input_shape(name, shape))

    def ask(self, name: str) -> Any:
        return self.context.get_tensor_shape(name)


class _ShapesByBinding(Shapes):
    """Asked by name, 8.5 computes shapes as its first profile does, whichever is selected."""

    def give(self, name: str, shape: tuple[int, ...], values: Array | None) -> bool:
        if values is not None:
            return bool(self._call("set_shape_input", name, values.ravel().tolist()))
        return bool(self._call("set_binding_shape", name, shape))

    def ask(self, name: str) -> Any:
        return self._call("get_binding_shape", name)

    def _call(self, method: str, name: str, *arguments: object) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            binding = self.engine.get_binding_index(name) + self.profile * self.engine.num_io_tensors
            return getattr(self.context, method)(binding, *arguments)


def shapes_of(release: Release, engine: Any, context: Any, profile: int) -> Shapes:
    by_binding = release.version < (8, 6) and engine.num_optimization_profiles > 1
    return (_ShapesByBinding if by_binding else Shapes)(engine, context, profile)
