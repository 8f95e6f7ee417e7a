"""Running one stage on its TensorRT engine."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtc.errors import TrtcError, UsageError
from trtc.runtime.binding import Binding
from trtc.runtime.copying import copy_into
from trtc.runtime.cuda import Stream
from trtc.runtime.device_array import DeviceArray
from trtc.runtime.engine import Engine, Port
from trtc.runtime.manifest import Manifest
from trtc.runtime.tensorrt import Library, has_gpu, release_for
from trtc.runtime.validate import converted

_MOST_GRAPHS, _BYTES_FOR_GRAPHS = 4, 256 << 20  # each graph after the first takes a context of its own


def load_engines(folder: Path, manifest: Manifest, cuda_graphs: bool) -> list[EngineRunner]:
    if (paths := manifest.engines_in(folder)) is None:
        can_build = all(stage.onnx for stage in manifest.stages)
        way_out = f"make one with `trtc build {folder}`" if can_build else "compile the model again"
        raise UsageError(f"{folder} has no engine; {way_out}")
    release = release_for(manifest.target)
    if not has_gpu():
        raise TrtcError("an engine needs a GPU to run, and there is none here")
    return load_on(Library(release), Stream(), paths, manifest, cuda_graphs)


def load_on(api: Library, stream: Stream, paths: list[Path], manifest: Manifest, record: bool) -> list[EngineRunner]:
    results = {each.name for each in manifest.outputs}
    results -= {each.output for each in manifest.state.pairs} if manifest.state else set()
    # The host reads these, so they come back along with the stage's own work.
    results.update(name for stage in manifest.stages for name in stage.read_by_host)
    # A recording is never tried on the off chance: one that fails inside a conditional aborts TensorRT 8.5.
    return [
        EngineRunner(api, str(path), path.read_bytes(), stream, results, record and bool(stage.cuda_graph))
        for stage, path in zip(manifest.stages, paths)
    ]


class EngineRunner:
    """Outputs named in `results` come back as arrays. The others stay on the device until the next run."""

    def __init__(
        self, api: Library, name: str, plan: bytes | Engine, stream: Stream, results: Container[str], cuda_graphs: bool
    ) -> None:
        self.stream, self._results = stream, results
        with stream.cuda:
            self.engine = plan if isinstance(plan, Engine) else Engine(api, name, plan)
            self._bindings = [Binding(self.engine, stream, cuda_graphs)]  # the latest to be used is last
        self._recent: deque[object] = deque(maxlen=2 * _MOST_GRAPHS)
        self._has_room = True

    def twin(self, stream: Stream) -> EngineRunner:
        """For another thread."""
        engine = self.engine
        return EngineRunner(engine.api, engine.name, engine, stream, self._results, self.binding.may_record)

    @property
    def binding(self) -> Binding:
        """That of the latest run."""
        return self._bindings[-1]

    @property
    def replays(self) -> bool:
        """Whether the latest run was a CUDA graph."""
        return self.binding.replay is not None

    def run(self, feed: Mapping[str, Any], profile: int = 0) -> Mapping[str, Any]:
        with self.stream.cuda:
            return self.queue(feed, profile)

    def queue(
        self,
        feed: Mapping[str, Any],
        profile: int,
        place: Callable[[Port, tuple[int, ...]], DeviceArray | None] | None = None,
    ) -> Mapping[str, Any]:
        """With `place`, which offers a tensor to write an output into, no result comes back or is waited for."""
        inputs = [_accepted(port, feed[port.tensor]) for port in self.engine.inputs]
        profile = profile if self.engine.profiles > 1 else 0  # a plan that trtexec built has no fixed batches
        key = profile, place is None, [_signature(*each) for each in zip(self.engine.inputs, inputs)]
        binding = self._bindings[-1]
        if binding.key == key:
            binding.is_kept = True
        else:
            binding = self._binding_for(key)
        try:
            if binding.key != key:
                binding.set_shapes(key, profile, inputs, () if place else self._results)
            return self._run(binding, inputs, place)
        except BaseException:
            binding.forget()
            self._recent.clear()
            raise

    def device_times(self, runs: int) -> list[float]:
        """Milliseconds for more runs on the latest inputs, with no copy to or from the host."""
        with self.stream.cuda:
            return self.stream.time(self.engine_alone(), runs)

    def engine_alone(self) -> Callable[[], object]:
        """A function that queues the engine's work on the latest inputs, and nothing else."""
        binding = self.binding
        return (binding.record(binding.execute) if binding.may_record else None) or binding.execute

    def layer_times(self, runs: int) -> dict[str, list[float]]:
        """Milliseconds by layer, in order, for more runs on the latest inputs. The runner is of no use afterwards."""
        times: dict[str, list[float]] = defaultdict(list)
        self.binding.context.profiler = profiler = self.engine.api.implement(
            "IProfiler", report_layer_time=lambda name, took: times[name].append(took)
        )
        for _ in range(runs):
            self.binding.execute()
            self.stream.wait()
        del profiler  # TensorRT has borrowed it until now
        return times

    def layers(self) -> list[Any]:
        """What TensorRT says of each layer, for the latest shapes."""
        inspector = self.binding.trt_engine.create_engine_inspector()
        inspector.execution_context = self.binding.context
        text = inspector.get_engine_information(self.engine.api.trt.LayerInformationFormat.JSON)
        return list(json.loads(text, strict=False)["Layers"])  # 8.6 joins metadata with bare control characters

    def memory(self) -> tuple[int, int]:
        """Bytes on the device: for activations and workspace, and for the latest inputs and outputs."""
        return self.engine.scratch_bytes, self.binding.device_bytes()

    def _binding_for(self, key: object) -> Binding:
        """Shapes that have come before are worth a context of their own, and others share one."""
        bindings = self._bindings
        found = next((each for each in bindings if each.key == key), None)
        has_come = found is not None or key in self._recent
        found = found or next((each for each in bindings if not each.is_kept), None)
        found = found or (self._further_binding() if has_come else None) or bindings[0]
        found.is_kept = has_come
        self._bindings = [*(each for each in bindings if each is not found), found]
        self._recent.append(key)
        return found

    def _further_binding(self) -> Binding | None:
        latest, count = self.binding, len(self._bindings)
        fits = count < _MOST_GRAPHS and count * (self.engine.context_bytes + latest.device_bytes()) <= _BYTES_FOR_GRAPHS
        if not (fits and latest.may_record and self._has_room):
            return None
        try:
            return Binding(self.engine, self.stream, may_record=True)
        except TrtcError:
            self._has_room = False
            return None

    def _run(self, binding: Binding, inputs: Sequence[Any], place: Callable[..., Any] | None) -> Mapping[str, Any]:
        outputs, pinned = list(enumerate(self.engine.outputs, len(inputs))), binding.pinned
        theirs = [each if type(each) is DeviceArray else None for each in inputs]
        theirs += [
            place(port, binding.shapes[at]) if place and binding.can_be_placed(at) else None for at, port in outputs
        ]
        binding.set_addresses([None if each is None else each.address for each in theirs])
        direct = binding.direct
        for at, value in enumerate(inputs):
            if at in pinned:
                copy_into(pinned[at], value)
            elif not direct[at]:
                self.stream.copy(binding.view(at).address, value.address, value.nbytes)
        binding.launch()
        if pinned or not place:
            self.stream.wait()
        found: dict[str, Any] = {}
        for at, port in outputs:
            value = pinned[at].copy() if at in pinned else theirs[at] if direct[at] else binding.view(at)
            found[port.name] = np.asarray(value) if not place and port.name in self._results else value
        return found


def _accepted(port: Port, value: Any) -> Any:
    """A tensor on the device as it is, unless the host must read or convert it."""
    if type(value) is DeviceArray and value.dtype == port.dtype and not port.on_host:
        return value
    return converted(port.name, np.asarray(value), port.dtype)


def _signature(port: Port, value: Any) -> object:
    return value.shape, value.tobytes() if port.on_host else type(value)
