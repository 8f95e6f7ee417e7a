"""A compiled model: its stages, run one after another."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtc.errors import TrtcError, UsageError, suggest
from trtc.runtime.executor import Delivery, Executor, Runner
from trtc.runtime.host import Reference, falling_back
from trtc.runtime.manifest import Manifest, Stage, read_manifest
from trtc.runtime.session import Session
from trtc.runtime.tensorrt import Libraries, load_libraries
from trtc.runtime.validate import converted, without_fixed
from trtc.support.arrays import numpy_dtype

BACKENDS = ("onnxruntime", "tensorrt")


class Model:
    """Make one with `load`. Calls from several threads take turns at its `contexts`."""

    def __init__(
        self, manifest: Manifest, runners: Sequence[Runner], backend: str, reason: str | None = None, contexts: int = 1
    ) -> None:
        self.manifest = manifest
        self.backend = backend
        self.why_not_tensorrt = reason  # set when `load` was left to choose, and chose onnxruntime
        self.runners = runners
        if isinstance(runners[0], OnnxRunner):
            self._executors = [Executor(manifest, runners) for _ in range(contexts)]
        else:
            from trtc.runtime.device_executor import executors

            self._executors = executors(manifest, runners, contexts)
        self._next = itertools.cycle(self._executors)

    def run(
        self, feed: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, stream: Any = None, wait: bool = True
    ) -> dict[str, Any]:
        """Takes and returns the names, dtypes and shapes of the original model.

        The outputs stay on the GPU if an input is there, or if there is a `stream` to run on or tensors in `out` to
        write into. Without `wait`, such a call returns once its work is queued.
        """
        feed, delivery = self._needed(feed), Delivery(out, stream, wait)
        if (state := self.manifest.state) and state.length and isinstance(feed, Mapping) and state.length not in feed:
            return self.session().run_once(feed, delivery)
        executor = self._free_executor()
        try:
            inputs = executor.accept(self.manifest.inputs, feed, delivery)
            return executor.run(inputs, {}, self.manifest.outputs, delivery)[0]
        finally:
            executor.turn.release()

    def wait(self) -> None:
        """For the calls that did not. Raises what their range checks found."""
        for executor in self._executors:
            with executor.turn:
                executor.wait()

    def session(self) -> Session:
        """A sequence of calls that keeps the model's state. Each session has its own."""
        if self.manifest.state is None:
            raise UsageError("the model has no state; compile it with --state")
        return Session(next(self._next), self._needed)

    def _needed(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.manifest.unused_inputs and isinstance(feed, Mapping):
            feed = {name: value for name, value in feed.items() if name not in self.manifest.unused_inputs}
        return without_fixed(self.manifest.fixed_inputs or (), feed)

    def _free_executor(self) -> Executor:
        for executor in self._executors:
            if executor.turn.acquire(blocking=False):
                return executor
        (executor := next(self._next)).turn.acquire()
        return executor


class OnnxRunner:
    def __init__(self, stage: Stage, reference: Reference) -> None:
        self._dtypes = {each.name: numpy_dtype(each.dtype) for each in stage.inputs}
        self._reference = reference

    def run(self, feed: Mapping[str, Any], profile: int = 0) -> Mapping[str, Any]:
        return self._reference.run({name: converted(name, feed[name], dtype) for name, dtype in self._dtypes.items()})


def load(
    folder: str | os.PathLike[str],
    backend: str | None = None,
    *,
    cuda_graphs: bool = True,
    contexts: int = 1,
    plugin_libraries: Libraries = (),
) -> Model:
    """Load a compiled folder. With no `backend`, its engines are used if they can run here, and else onnxruntime.

    With `cuda_graphs`, an engine that is called again with the same shapes replays a recording of its kernels.
    As many threads as there are `contexts` can run the model at once.
    """
    if backend not in (None, *BACKENDS):
        raise UsageError(f'unknown backend "{backend}"' + suggest(str(backend), BACKENDS))
    if type(contexts) is not int or contexts < 1:
        raise UsageError(f"contexts is {contexts!r}, and must be a positive whole number")
    path = Path(folder)
    manifest = read_manifest(path)
    load_libraries(plugin_libraries)
    reason = None
    if backend != "onnxruntime":
        from trtc.runtime.engine_runner import load_engines

        try:
            return Model(manifest, load_engines(path, manifest, cuda_graphs), "tensorrt", None, contexts)
        except TrtcError as error:
            if backend:
                raise
            reason = str(error)
    for stage in manifest.stages:
        if stage.onnx is None or not stage.onnx_in(path).is_file():
            lack = f"{path / stage.onnx} is missing" if stage.onnx else f"{path} holds no ONNX for onnxruntime"
            raise UsageError(lack + (f", and {reason}" if reason else "; compile the model again with --emit both"))
    with falling_back(path, reason):
        runners = [OnnxRunner(each, Reference(each.onnx_in(path))) for each in manifest.stages]
    return Model(manifest, runners, "onnxruntime", reason, contexts)
