"""A runner for each stage, which serve one call at a time."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from trtc.errors import UsageError
from trtc.runtime.manifest import Manifest, Tensor
from trtc.runtime.ranges import check_result
from trtc.runtime.stages import run_stages
from trtc.runtime.state_store import StateStore
from trtc.runtime.validate import checked_feed, choose_profile
from trtc.support.arrays import numpy_dtype

_MOST_REMEMBERED = 256


class Runner(Protocol):
    """Runs one stage. A value has a `shape`, and `np.asarray` reads it: it may lie on the device."""

    def run(self, feed: Mapping[str, Any], profile: int = 0) -> Mapping[str, Any]: ...


class Delivery(NamedTuple):
    """What a call asks besides its feed."""

    out: Mapping[str, Any] | None = None
    stream: Any = None
    wait: bool = True


class Executor:
    def __init__(self, manifest: Manifest, runners: Sequence[Runner]) -> None:
        self.manifest, self.runners, self.turn = manifest, runners, threading.RLock()
        self._profiles: dict[object, int] = {}  # by stage and shapes
        self._has_values = [any(each.values for each in stage.inputs) for stage in manifest.stages]

    def accept(self, declared: Sequence[Tensor], feed: Mapping[str, Any], delivery: Delivery) -> dict[str, Any]:
        """The feed as arrays, once it fits."""
        if delivery.out is not None or delivery.stream is not None:
            raise UsageError("`out` and `stream` are for an engine on a GPU, and this model runs on onnxruntime")
        return checked_feed(declared, feed)

    def run(
        self, inputs: Mapping[str, Any], kept: Mapping[str, Any], outputs: Sequence[Tensor], delivery: Delivery
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """These outputs, and what every stage gave. `kept` has the further inputs of a session, which it checks."""
        values = run_stages(self.manifest.stages, self._run_stage, {**inputs, **kept})
        results = {each.name: np.asarray(values[each.name], numpy_dtype(each.dtype)) for each in outputs}
        for each in outputs:
            check_result(each, results[each.name], inputs.values())
        return results, values

    def wait(self) -> None:
        """For the calls that did not."""

    def state_store(self) -> StateStore:
        return StateStore(self.manifest)

    def _run_stage(self, index: int, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.runners[index].run(feed, self._profile(index, feed))

    def _profile(self, index: int, feed: Mapping[str, Any]) -> int:
        key = index, *[each.shape for each in feed.values()]
        if self._has_values[index] or key not in self._profiles:
            if len(self._profiles) > _MOST_REMEMBERED:
                self._profiles.clear()
            self._profiles[key] = choose_profile(self.manifest.stages[index].engine_inputs, feed)
        return self._profiles[key]
