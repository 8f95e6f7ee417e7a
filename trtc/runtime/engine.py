"""A deserialized engine, which hands out execution contexts."""

from __future__ import annotations

import threading
from typing import Any

import attrs
import numpy as np

from trtc.runtime.tensorrt import Library, shadowed_input

# TensorRT has one logger for all threads, so only one at a time may call it and read what it logged.
CALLING_TENSORRT = threading.RLock()


@attrs.frozen
class Port:
    """One of an engine's inputs or outputs."""

    name: str
    tensor: str  # the stage's name for it
    dtype: np.dtype[Any]
    on_host: bool  # TensorRT reads and writes shape tensors there


class Engine:
    def __init__(self, api: Library, name: str, plan: bytes) -> None:
        self.api, self.name = api, name
        self._runtime = api.trt.Runtime(api.logger)
        self._engine = engine = self._deserialize(plan)
        self._has_context, self.profiles = False, engine.num_optimization_profiles
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [each for each in names if engine.get_tensor_mode(each) == api.trt.TensorIOMode.INPUT]
        self.outputs = [self._port(each, each) for each in names if each not in inputs]
        shadowed = {shadowed_input(each.name): each.name for each in self.outputs}
        self.inputs = [self._port(each, shadowed.get(each, each)) for each in inputs]
        is_dynamic = any(each.on_host or -1 in tuple(engine.get_tensor_shape(each.name)) for each in self.inputs)
        # Before TensorRT 10, no two contexts of an engine can use the same profile.
        self._is_exclusive = api.release.version < (10, 0) and (is_dynamic or self.profiles > 1)
        self.scratch_bytes = api.scratch_bytes(engine)
        self.context_bytes = self.scratch_bytes + len(plan) * self._is_exclusive  # what each further context takes

    def context(self) -> tuple[Any, Any]:
        """A new context, after the engine that it belongs to: this one, or where it must be, a copy."""
        with CALLING_TENSORRT:
            is_copied = self._is_exclusive and self._has_context
            engine = self._deserialize(self._engine.serialize()) if is_copied else self._engine
            if (context := engine.create_execution_context()) is None:
                raise self.api.failure(f"cannot make an execution context for {self.name}")
            self.api.quieten(context)
            self._has_context = True
        return engine, context

    def _deserialize(self, plan: Any) -> Any:
        with CALLING_TENSORRT:
            self.api.errors.clear()
            if (engine := self._runtime.deserialize_cuda_engine(plan)) is None:
                raise self.api.failure(
                    f"cannot load {self.name}; an engine runs only on the release and kind of GPU it was built for"
                )
        return engine

    def _port(self, name: str, tensor: str) -> Port:
        on_host = self._engine.get_tensor_location(name) == self.api.trt.TensorLocation.HOST
        return Port(name, tensor, self.api.numpy_dtype(self._engine.get_tensor_dtype(name)), on_host)
