"""trtc's runtime as a model of Triton's Python backend. It runs there out of `trtc.pyz`."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtc.errors import TrtcError, UsageError
from trtc.runtime import load
from trtc.runtime.ranges import check_result
from trtc.runtime.tensorrt import has_gpu
from trtc.serving.sequences import Sequences
from trtc.support.arrays import Feed

MODEL_PY = '''"""Written by trtc. Triton runs the model through the runtime in trtc.pyz."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("trtc.pyz")))
from trtc.serving.python_backend import TritonPythonModel
'''


class TritonPythonModel:
    """Triton looks for this name, and for these two methods."""

    def initialize(self, args: Mapping[str, str]) -> None:
        self._triton = importlib.import_module("triton_python_backend_utils")
        # Beside a GPU, a plan that does not load is the operator's to mend.
        self._model = load(Path(args["model_repository"], args["model_version"]), "tensorrt" if has_gpu() else None)
        config = json.loads(args["model_config"])
        self._is_batched, self._sequences = config["max_batch_size"] > 0, None
        if sequences := config.get("sequence_batching"):
            self._sequences = Sequences(self._model, int(sequences["max_sequence_idle_microseconds"]) / 1e6)
        self._scalars = {each.name for each in self._model.manifest.inputs if each.shape == []}

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        if self._is_batched and len(feeds) > 1:
            with contextlib.suppress(TrtcError):  # each is then run alone, so that only the one at fault is refused
                return [self._response(each) for each in self._joined(feeds)]
        return [self._answer(*each) for each in zip(requests, feeds)]

    def _feed(self, request: Any) -> Feed:
        arrays = {each.name(): each.as_numpy() for each in request.inputs()}
        return {name: array.reshape(()) if name in self._scalars else array for name, array in arrays.items()}

    def _joined(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Each feed's outputs, from one run. Triton batches only requests whose other axes are alike."""
        outputs = self._model.run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        cuts = np.cumsum([len(next(iter(feed.values()))) for feed in feeds[:-1]])
        results = [dict(zip(outputs, parts)) for parts in zip(*(np.split(each, cuts) for each in outputs.values()))]
        for feed, result in zip(feeds, results):  # one client's NaN is no excuse for another's overflow
            for each in self._model.manifest.outputs:
                check_result(each, result[each.name], feed.values())
        return results

    def _answer(self, request: Any, feed: Feed) -> Any:
        try:
            if self._sequences is None:
                return self._response(self._model.run(feed))
            starts = bool(request.flags() & self._triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
            ends = bool(request.flags() & self._triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
            return self._response(self._sequences.run(request.correlation_id(), starts, ends, feed))
        except TrtcError as error:
            kind = self._triton.TritonError
            has_code = isinstance(error, UsageError) and hasattr(kind, "INVALID_ARG")  # not on JetPack 5
            return self._triton.InferenceResponse([], kind(str(error), *([kind.INVALID_ARG] if has_code else [])))

    def _response(self, outputs: Feed) -> Any:
        """A scalar becomes a tensor of one element."""
        tensors = [self._triton.Tensor(name, np.ascontiguousarray(array)) for name, array in outputs.items()]
        return self._triton.InferenceResponse(tensors)
