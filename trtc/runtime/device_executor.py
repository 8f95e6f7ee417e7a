"""Calls whose inputs and outputs stay on the GPU."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtc.errors import UsageError, suggest
from trtc.runtime.cuda import Buffer, Stream
from trtc.runtime.device_array import DEFAULT_STREAM, DeviceArray, borrowed, stream_handle
from trtc.runtime.device_state import DeviceStateStore
from trtc.runtime.engine import Port
from trtc.runtime.executor import Delivery, Executor
from trtc.runtime.kernels import Move, Mover, can_convert, input_check, output_check, suits_kernel
from trtc.runtime.manifest import Manifest, Tensor
from trtc.runtime.ranges import check_result, check_values
from trtc.runtime.stages import run_stages
from trtc.runtime.validate import checked_feed, converted
from trtc.support.arrays import numpy_dtype

_MOST_SPARE, _MOST_REMEMBERED = 2, 64
_FEWEST_FOR_KERNEL = 1 << 17  # elements: the host checks fewer in less time than a launch takes


def executors(manifest: Manifest, runners: Sequence[Any], count: int) -> list[Executor]:
    """Each has a stream, and an execution context for every stage."""
    streams = [Stream(runners[0].stream.cuda) for _ in range(count - 1)]
    twins = ([each.twin(stream) for each in runners] for stream in streams)
    return [DeviceExecutor(manifest, each) for each in (runners, *twins)]


class _Lease:
    """A result's memory, which serves a later call once nothing refers to the result."""

    def __init__(self, spare: list[Buffer], buffer: Buffer) -> None:
        self._spare, self._buffer = spare, buffer

    def __del__(self) -> None:
        if len(self._spare) < _MOST_SPARE:
            self._spare.append(self._buffer)


class DeviceExecutor(Executor):
    def __init__(self, manifest: Manifest, runners: Sequence[Any]) -> None:
        super().__init__(manifest, runners)
        self._engines, self._stream = runners, runners[0].stream
        self._declared = {each.name: each for each in manifest.inputs}
        self._dtypes = {name: numpy_dtype(each.dtype) for name, each in self._declared.items()}
        self._dtypes.update({port.tensor: port.dtype for each in runners[::-1] for port in each.engine.inputs})
        self._results = {each.name: numpy_dtype(each.dtype) for each in manifest.outputs}
        self._trimmed = {each.name for stage in manifest.stages for each in stage.outputs if each.trim}
        self._is_read_between = len(manifest.stages) > 1 or bool(manifest.stages[0].read_by_host)
        self._watched = [*manifest.inputs, *manifest.outputs]  # by the number of their alarm
        self._input_checks = {
            each.name: input_check(at, each, numpy_dtype(each.dtype), self._dtypes[each.name])
            for at, each in enumerate(manifest.inputs)
            if suits_kernel(each) and can_convert(numpy_dtype(each.dtype), self._dtypes[each.name])
        }
        self._output_checks = {
            each.name: output_check(at, each)
            for at, each in enumerate(manifest.outputs, len(manifest.inputs))
            if suits_kernel(each)
        }
        self._float_ports = {  # where the engine holds a host array as it was given
            port.tensor: at
            for at, port in enumerate(runners[0].engine.inputs if manifest.state is None else ())
            if self._input_checks.get(port.tensor)
            and port.dtype == self._declared[port.tensor].dtype == "float32"
            and not port.on_host
        }
        self._mover: Mover | None = None
        self._launches: dict[object, Callable[[int], None]] = {}
        self._accepted: set[object] = set()  # names, shapes and types
        self._spare: dict[tuple[str, int], list[Buffer]] = defaultdict(list)  # by tensor and stream
        self._is_behind = False  # the latest call did not wait

    def accept(self, declared: Sequence[Tensor], feed: Mapping[str, Any], delivery: Delivery) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            return checked_feed(declared, feed)
        cuda, stream = self._stream.cuda, None if delivery.stream is None else stream_handle(delivery.stream)
        found = {name: array for name, value in feed.items() if (array := borrowed(name, value, cuda, stream))}
        signature = len(declared), *[(name, each.shape, each.dtype) for name, each in found.items()]
        if len(found) == len(feed) and signature in self._accepted:
            return found
        inputs = checked_feed(declared, {**feed, **found}, {*found, *self._large(feed)})
        if len(found) == len(feed) and len(self._accepted) < _MOST_REMEMBERED:
            self._accepted.add(signature)
        return inputs

    def run(
        self, inputs: Mapping[str, Any], kept: Mapping[str, Any], outputs: Sequence[Tensor], delivery: Delivery
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        with self._stream.cuda:
            if self._is_behind:
                self.wait() if delivery.wait else self._raise_late_alarm()
            if delivery.out is None and delivery.stream is None and DeviceArray not in map(type, inputs.values()):
                self._stream.switch()
                return super().run(inputs, kept, outputs, delivery)
            self._stream.switch(DEFAULT_STREAM if delivery.stream is None else stream_handle(delivery.stream))
            try:
                return self._run_on_device(inputs, kept, outputs, delivery)
            except BaseException:
                self._stream.wait()  # the caller may free its tensors now
                if self._mover and not self._is_behind:
                    self._mover.alarms[:] = 0
                raise

    def wait(self) -> None:
        with self._stream.cuda:
            self._stream.finish()
        self._is_behind = False
        self._raise_late_alarm()

    def state_store(self) -> DeviceStateStore:
        return DeviceStateStore(self.manifest, self._stream, self._dtypes)

    def _large(self, feed: Mapping[str, Any]) -> list[str]:
        """The host arrays whose range is checked on the device, where the engine has them anyway."""
        arrays = ((name, feed.get(name)) for name in self._float_ports)
        return [name for name, each in arrays if type(each) is np.ndarray and each.size >= _FEWEST_FOR_KERNEL]

    def _run_stage(self, index: int, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        found = super()._run_stage(index, feed)
        if index == 0 and (large := self._large(feed)):
            view = self._engines[0].binding.view
            self._launch([Move(view(self._float_ports[name]), None, self._input_checks[name]) for name in large])
            self._stream.wait()
            self._explain_alarm({name: feed[name] for name in large}, (), {})
        return found

    def _run_on_device(
        self, inputs: Mapping[str, Any], kept: Mapping[str, Any], outputs: Sequence[Tensor], delivery: Delivery
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """The checks come after the engine, so the host prepares them while that runs."""
        stream, checks = self._stream, self._input_checks
        results = self._targets(delivery, inputs, outputs) if delivery.out else {}
        given, conversions, moves = {**inputs, **kept}, [], []
        for name in self._large(inputs):
            check_values(self._declared[name], inputs[name])
        for name, value in inputs.items():
            if type(value) is not DeviceArray:
                continue
            if name not in checks:
                given[name] = np.asarray(value)
                check_values(self._declared[name], given[name])
            elif value.dtype != self._dtypes[name]:
                given[name] = self._leased(f"<{name}", value.shape, self._dtypes[name])
                conversions.append(Move(value, given[name], checks[name]))
            elif checks[name]:
                moves.append(Move(value, None, checks[name]))
        self._launch(conversions)

        def place(port: Port, shape: tuple[int, ...]) -> DeviceArray | None:
            if port.name in self._trimmed or all(port.name != each.name for each in outputs):
                return None
            return self._target(results, port.name, shape) if port.dtype == self._results[port.name] else None

        def run_stage(index: int, feed: Mapping[str, Any]) -> Mapping[str, Any]:
            found: Mapping[str, Any] = self._engines[index].queue(feed, self._profile(index, feed), place)
            if self._is_read_between:
                stream.wait()
            return found

        values = run_stages(self.manifest.stages, run_stage, given)
        for each in outputs:
            value = values[each.name]
            moves += self._delivered(each, value, self._target(results, each.name, value.shape), inputs)
        self._launch(moves)
        if delivery.wait:
            stream.wait()
            self._explain_alarm(inputs, outputs, results)
        else:
            stream.leave()
            self._is_behind = True
        found = {each.name: results[each.name] for each in outputs}
        for result in found.values():
            result.stream = None if delivery.wait else stream.handle
        return {**found, **(delivery.out or {})}, values

    def _targets(self, delivery: Delivery, inputs: Mapping[str, Any], outputs: Sequence[Tensor]) -> dict[str, Any]:
        targets: dict[str, Any] = {}
        taken = [each for each in inputs.values() if type(each) is DeviceArray]
        names, stream = [each.name for each in outputs], None if delivery.stream is None else self._stream.handle
        for name, given in (delivery.out or {}).items():
            if name not in names:
                raise UsageError(f'out: the model has no output "{name}"' + suggest(str(name), names))
            target = targets[name] = borrowed(name, given, self._stream.cuda, stream)
            if target is None or not target.is_writable:
                raise UsageError(f'out: "{name}" must be a tensor on the GPU that can be written')
            if target.dtype != self._results[name]:
                raise UsageError(f'out: "{name}" is {target.dtype}, and must be {self._results[name]}')
            start, end = target.address, target.address + target.nbytes
            if any(max(start, each.address) < min(end, each.address + each.nbytes) for each in taken):
                raise UsageError(f'out: "{name}" shares its memory with an input or another output')
            taken.append(target)
        return targets

    def _target(self, results: dict[str, DeviceArray], name: str, shape: tuple[int, ...]) -> DeviceArray:
        if (target := results.get(name)) is None:
            target = results[name] = self._leased(name, shape, self._results[name])
        elif target.shape != shape:
            raise UsageError(f'out: "{name}" has shape {list(target.shape)}, and must be {list(shape)}')
        return target

    def _leased(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        cuda, spare = self._stream.cuda, self._spare[name, self._stream.handle]
        (buffer := spare.pop() if spare else Buffer(cuda)).reserve(math.prod(shape) * dtype.itemsize)
        return DeviceArray(buffer.device, shape, dtype, cuda, _Lease(spare, buffer))

    def _delivered(self, declared: Tensor, value: Any, target: DeviceArray, inputs: Mapping[str, Any]) -> list[Move]:
        """What brings an output to its target, and checks it."""
        checks = self._output_checks
        if type(value) is DeviceArray and declared.name in checks and can_convert(value.dtype, target.dtype):
            move = Move(value, None if value is target else target, checks[declared.name])
            return [move] if move.target or move.check else []
        self._stream.wait()
        array = np.asarray(value, target.dtype)
        check_result(declared, array, inputs.values())
        target.write(array)
        return []

    def _launch(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        self._mover = self._mover or Mover(self._stream, len(self._watched))
        key = tuple([(x.address, x.shape, x.dtype, to and (to.address, to.dtype), check) for x, to, check, _ in moves])
        if key not in self._launches:
            if len(self._launches) > _MOST_REMEMBERED:
                self._launches.clear()
            self._launches[key] = self._mover.prepare(moves)
        self._launches[key](0)

    def _take_alarm(self) -> int | None:
        if self._mover is None or not any(self._mover.alarms.tobytes()):
            return None
        first = int(self._mover.alarms.argmax())
        self._mover.alarms[:] = 0
        return first

    def _explain_alarm(self, inputs: Mapping[str, Any], outputs: Sequence[Tensor], results: Mapping[str, Any]) -> None:
        """The host's own checks decide, and word the error."""
        if self._take_alarm() is not None:
            arrays = {name: np.asarray(each) for name, each in inputs.items()}
            for name, array in arrays.items():
                check_values(self._declared[name], array)
                converted(name, array, self._dtypes[name])
            for each in outputs:
                check_result(each, np.asarray(results[each.name]), arrays.values())

    def _raise_late_alarm(self) -> None:
        if (at := self._take_alarm()) is not None:
            tensor, side = self._watched[at], "input" if at < len(self.manifest.inputs) else "output"
            allowed = tensor.range
            problem = f"was not {allowed}: {allowed.reason}" if allowed else f"did not fit {self._dtypes[tensor.name]}"
            raise UsageError(f'a call that did not wait has wrong results, as its {side} "{tensor.name}" {problem}')
