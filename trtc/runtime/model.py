"""A compiled model: its stages, run one after another."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trtc.errors import TrtcError, UsageError, suggest
from trtc.runtime.host import Reference
from trtc.runtime.manifest import Manifest, Stage, read_manifest
from trtc.runtime.ranges import check_result
from trtc.runtime.stages import run_stages
from trtc.runtime.tensorrt import Libraries, load_libraries
from trtc.runtime.validate import checked_feed, choose_profile, converted, without_fixed
from trtc.support.arrays import Array, numpy_dtype

BACKENDS = ("onnxruntime", "tensorrt")


class Runner(Protocol):
    """Runs one stage. A value has a `shape`, and `np.asarray` reads it: it may lie on the device."""

    def run(self, feed: Mapping[str, Any], profile: int = 0) -> Mapping[str, Any]: ...


class Model:
    """Make one with `load`. Calls from several threads take turns."""

    def __init__(self, manifest: Manifest, runners: Sequence[Runner], backend: str, reason: str | None = None) -> None:
        self.manifest = manifest
        self.backend = backend
        self.why_not_tensorrt = reason  # set when `load` was left to choose, and chose onnxruntime
        self.runners = runners
        self._turn = threading.Lock()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Takes and returns the names, dtypes and shapes of the original model."""
        if self.manifest.unused_inputs and isinstance(feed, Mapping):
            feed = {name: value for name, value in feed.items() if name not in self.manifest.unused_inputs}
        inputs = checked_feed(self.manifest.inputs, without_fixed(self.manifest.fixed_inputs or (), feed))
        with self._turn:
            values = run_stages(self.manifest.stages, self._run_stage, inputs)
            outputs = {
                each.name: np.asarray(values[each.name], numpy_dtype(each.dtype)) for each in self.manifest.outputs
            }
        for each in self.manifest.outputs:
            check_result(each, outputs[each.name], inputs.values())
        return outputs

    def _run_stage(self, index: int, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.runners[index].run(feed, choose_profile(self.manifest.stages[index].inputs, feed))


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
    plugin_libraries: Libraries = (),
) -> Model:
    """Load a compiled folder. With no `backend`, its engines are used if they can run here, and else onnxruntime.

    With `cuda_graphs`, an engine that is called again with the same shapes replays a recording of its kernels.
    """
    if backend not in (None, *BACKENDS):
        raise UsageError(f'unknown backend "{backend}"' + suggest(str(backend), BACKENDS))
    path = Path(folder)
    manifest = read_manifest(path)
    load_libraries(plugin_libraries)
    reason = None
    if backend != "onnxruntime":
        from trtc.runtime.engine_runner import load_engines

        try:
            return Model(manifest, load_engines(path, manifest, cuda_graphs), "tensorrt")
        except TrtcError as error:
            if backend:
                raise
            reason = str(error)
    for stage in manifest.stages:
        if stage.onnx is None or not stage.onnx_in(path).is_file():
            lack = f"{path / stage.onnx} is missing" if stage.onnx else f"{path} holds no ONNX for onnxruntime"
            raise UsageError(lack + (f", and {reason}" if reason else "; compile the model again with --emit both"))
    runners = [OnnxRunner(each, Reference(each.onnx_in(path))) for each in manifest.stages]
    return Model(manifest, runners, "onnxruntime", reason)
