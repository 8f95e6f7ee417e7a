"""A sequence of calls, in which outputs feed the next call without leaving the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtc.errors import UsageError, suggest
from trtc.runtime.capacity import check_room, new_tokens, original_inputs, padded, positioned
from trtc.runtime.executor import Delivery, Executor
from trtc.runtime.manifest import Tensor
from trtc.support.arrays import Array, numpy_dtype


class Session:
    """Make one with `Model.session`. A call that raises leaves the state as it was."""

    def __init__(self, executor: Executor, needed: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict) -> None:
        manifest = executor.manifest
        assert manifest.state
        self._executor, self._needed, self._state = executor, needed, manifest.state
        self._store = executor.state_store()
        self._padded = {each.name: each for each in manifest.inputs}
        self._inputs = {each.name: each for each in original_inputs(manifest.state, manifest.inputs)}
        self._pairs = {each.input: each for each in manifest.state.pairs}
        given = {each.output for each in manifest.state.pairs}
        self._outputs = [each for each in manifest.outputs if each.name not in given]
        self.reset()

    @property
    def length(self) -> int:
        """How many tokens the caches hold."""
        return self._length

    @property
    def state(self) -> dict[str, Array]:
        """A copy on the host, as the original takes it. `reset` takes it back."""
        with self._executor.turn:
            return {name: self._read(name) for name in self._pairs if name in self._store.tensors}

    def reset(self, start: Mapping[str, Any] | None = None) -> None:
        """Begin again, with empty caches and other state of zeros, except for what `start` has.

        Any other input in `start` holds for the whole sequence, and is left out of each feed.
        """
        if not isinstance(start := self._needed({} if start is None else start), Mapping):
            raise UsageError(f"reset() takes input names mapped to arrays, and this is a {type(start).__name__}")
        keepable = [name for name in self._inputs if name not in (self._state.masks or ())]
        for name in start:
            if name not in keepable:
                raise UsageError(f'"{name}" is not an input that can be kept' + suggest(str(name), keepable))
        with self._executor.turn:
            declared = [self._inputs[name] for name in start]
            on_host = {name: np.asarray(x) for name, x in self._executor.accept(declared, start, Delivery()).items()}
            arrays = self._executor.accept(declared, on_host, Delivery())
            axes = {name: pair.axis for name, pair in self._pairs.items() if pair.axis is not None}
            lengths = {arrays[name].shape[axis] if name in arrays else 0 for name, axis in axes.items()}
            if self._state.capacity and len(lengths) > 1:
                raise UsageError("give all of the caches, or none")
            check_room(self._state, length := max(lengths, default=0))
            self._store.clear()
            self._length, self._sizes, self._has_begun = length, self._named_sizes(declared, arrays), False
            self._fed = [each for name, each in self._inputs.items() if name not in arrays and name not in self._pairs]
            for name, array in arrays.items():
                is_padded = self._state.capacity and name in axes
                self._store.put(name, padded(array, self._padded[name], axes[name]) if is_padded else array)

    def run(
        self, feed: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """As `Model.run`, without the state's inputs and outputs."""
        feed, executor, state, store = self._needed(feed), self._executor, self._state, self._store
        with executor.turn:
            for name in feed if isinstance(feed, Mapping) else ():
                if name in self._pairs or name in store.tensors:
                    raise UsageError(f'the session keeps "{name}"; give it to reset(), and leave it out of the feed')
            inputs = executor.accept(self._fed, feed, delivery := Delivery(out, stream))
            sizes = self._named_sizes(self._fed, inputs)
            for label, size in sizes.items():
                if self._sizes.get(label, size) != size:
                    raise UsageError(f'"{label}" is {size} in this feed and {self._sizes[label]} in the session')
            zeros = {} if self._has_begun else self._begin(sizes)
            try:
                kept, new = store.tensors, 0
                if state.capacity:
                    new = new_tokens(state, list(self._inputs.values()), {**inputs, **kept})
                    inputs = {name: np.asarray(x) if name in (state.masks or ()) else x for name, x in inputs.items()}
                    kept = {**kept, **positioned(state, self._padded, inputs, self._length, new)}
                results, values = executor.run(inputs, kept, self._outputs, delivery)
                store.check()
            except BaseException:
                for name in zeros:  # the next feed may have another batch size
                    del store.tensors[name]
                raise
            store.advance(values, self._length)
            self._sizes.update(self._named_sizes([self._inputs[name] for name in zeros], store.tensors))
            self._length, self._has_begun = self._length + new if state.capacity else self._grown(), True
        return results

    def run_once(self, feed: Mapping[str, Any], delivery: Delivery) -> dict[str, Any]:
        """One call as the original takes and gives it."""
        if missing := [name for name in self._pairs if name not in feed]:
            raise UsageError(f'input "{missing[0]}" is missing; session() would keep it')
        self.reset({name: feed[name] for name in self._pairs})
        rest = {name: value for name, value in feed.items() if name not in self._pairs}
        results = self.run(rest, out=delivery.out, stream=delivery.stream)
        results.update({self._pairs[name].output: value for name, value in self.state.items()})
        return {each.name: results[each.name] for each in self._executor.manifest.outputs}

    def _read(self, name: str) -> Array:
        array, axis = self._store.read(name), self._pairs[name].axis
        if self._state.capacity and axis is not None:
            array = array[(slice(None),) * axis + (slice(self._length),)]
        return np.array(array, numpy_dtype(self._inputs[name].dtype))

    def _grown(self) -> int:
        lengths = (self._store.tensors[name].shape[x.axis] for name, x in self._pairs.items() if x.axis is not None)
        return int(next(lengths, 0))

    def _named_sizes(self, declared: Sequence[Tensor], arrays: Mapping[str, Any]) -> dict[str, int]:
        """Of the dynamic dimensions that do not grow."""
        return {
            label: size
            for each in declared
            for axis, (label, size) in enumerate(zip(each.shape or (), arrays[each.name].shape))
            if isinstance(label, str) and (each.name not in self._pairs or axis != self._pairs[each.name].axis)
        }

    def _begin(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        """Make the state that was not given. Returns its shapes."""
        missing = [name for name in self._pairs if name not in self._store.tensors]
        shapes = {name: self._first_shape(name, {**sizes, **self._sizes}) for name in missing}
        for name, shape in shapes.items():
            self._store.put_zeros(name, shape, numpy_dtype(self._padded[name].dtype))
        return shapes

    def _first_shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        shape, axis = list(self._padded[name].shape or ()), self._pairs[name].axis
        if axis is not None and not self._state.capacity:
            shape[axis] = 0
        labels = [(self._state.sizes or {}).get(each, each) if isinstance(each, str) else each for each in shape]
        if unknown := [each for each in labels if isinstance(each, str) and each not in sizes]:
            raise UsageError(f'no input says how long "{unknown[0]}" is in "{name}"; give its first value to reset()')
        return tuple(sizes[each] if isinstance(each, str) else each for each in labels)
