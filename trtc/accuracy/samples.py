"""Inputs with the expected outputs, and the file in which a compiled folder keeps generated ones."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from trtc.accuracy.deviation import Deviation, Limit, deviations
from trtc.errors import UsageError, one_line
from trtc.files.npz import describe_feed, read_feed, write_arrays
from trtc.support.arrays import Array, Feed

PERIOD = 65521  # after which a generated input repeats, so that it is small to store. A prime: no axis repeats with it

_MOST_KEPT, _MOST_SELECTED = 1 << 16, 1 << 20  # elements of a stored output, and of one that holds selected rows
_INDEX = "index"


@attrs.frozen
class Sample:
    feed: Feed
    expected: Feed
    limits: Mapping[str, Limit] | None = None  # None until near ties and rounding have been allowed for
    thinned: Mapping[str, Sequence[int]] = attrs.field(factory=dict)  # the shapes of outputs that are kept in part
    is_given: bool = False  # by the user

    def __str__(self) -> str:
        return describe_feed(self.feed)

    def deviations(self, actual: Feed, rows: Mapping[str, int]) -> dict[str, Deviation]:
        return deviations(self.expected, self._comparable(actual), self._rows(rows))

    def judge(
        self, actual: Feed, rows: Mapping[str, int], limits: Mapping[str, Limit]
    ) -> tuple[dict[str, Deviation], list[str]]:
        """The deviations, and the outputs beyond their limits. Rows are paired only if they fail as they stand."""

        def beyond(found: Mapping[str, Deviation]) -> list[str]:
            return [name for name, each in found.items() if not limits[name].admits(each)]

        expected = {name: x.astype(np.float64) if limits[name].is_quantity else x for name, x in self.expected.items()}
        found = deviations(expected, actual := self._comparable(actual), {})
        if self._rows(rows).keys() & beyond(found):
            found = deviations(expected, actual, self._rows(rows))
        return found, beyond(found)

    def thin(self, rows: Mapping[str, int]) -> Sample:
        """With evenly spread elements in place of each large output."""
        large = {
            name: array
            for name, array in self.expected.items()
            if array.size > (_MOST_SELECTED if name in rows else _MOST_KEPT)
        }
        expected = {**self.expected, **{name: _spread(array) for name, array in large.items()}}
        return attrs.evolve(self, expected=expected, thinned={name: array.shape for name, array in large.items()})

    def _comparable(self, actual: Feed) -> Feed:
        alike = (name for name, shape in self.thinned.items() if actual[name].shape == tuple(shape))
        return {**actual, **{name: _spread(actual[name]) for name in alike}}

    def _rows(self, rows: Mapping[str, int]) -> dict[str, int]:
        return {name: axis for name, axis in rows.items() if name not in self.thinned}


@attrs.frozen
class Answers:
    standard: str  # whose they are
    samples: Sequence[Sample]
    rows: Mapping[str, int]  # the axis of each output that holds selected rows

    def write(self, path: Path) -> None:
        assert not any(each.is_given for each in self.samples), "the user's inputs are never stored"
        arrays: dict[str, Array] = {}

        def stored(named: Iterable[tuple[str, Array]]) -> dict[str, object]:
            entries: dict[str, object] = {}
            for name, array in named:
                entries[name] = len(arrays), array.dtype.name, array.shape
                arrays[str(len(arrays))] = np.frombuffer(_one_period(array).tobytes(), np.uint8)
            return entries

        samples: list[dict[str, object]] = [
            {
                "feed": stored(each.feed.items()),
                "expected": stored(each.expected.items()),
                "limits": each.limits and {name: attrs.asdict(limit) for name, limit in each.limits.items()},
                "thinned": each.thinned,
            }
            for each in self.samples
        ]
        index = json.dumps({"standard": self.standard, "rows": self.rows, "samples": samples})
        write_arrays(path, {_INDEX: np.frombuffer(index.encode(), np.uint8), **arrays})

    @classmethod
    def read(cls, path: Path) -> Answers:
        arrays = read_feed(path)

        def restored(entries: Mapping[str, tuple[int, str, list[int]]]) -> Feed:
            return {name: np.resize(arrays[str(at)].view(dtype), shape) for name, (at, dtype, shape) in entries.items()}

        try:
            index = json.loads(arrays[_INDEX].tobytes())
            samples = [
                Sample(
                    restored(each["feed"]),
                    restored(each["expected"]),
                    each["limits"] and {name: Limit(**limit) for name, limit in each["limits"].items()},
                    each["thinned"],
                )
                for each in index["samples"]
            ]
            return cls(index["standard"], samples, index["rows"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({one_line(error)}); compile the model again") from None


def _one_period(array: Array) -> Array:
    flat = array.ravel()
    return flat[:PERIOD] if np.array_equal(flat[PERIOD:], flat[:-PERIOD]) else flat


def _spread(array: Array) -> Array:
    step = -(-array.size // _MOST_KEPT)
    while math.gcd(step, array.size) > 1:  # or it would meet only some columns
        step += 1
    return array.ravel()[::step].copy()
