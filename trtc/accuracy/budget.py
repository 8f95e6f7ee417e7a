"""The accuracy that a user asks for."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Callable, Iterable, Mapping, Union

import attrs

from trtc.errors import UsageError, suggest
from trtc.support.arrays import Feed

FP16_DB = 30.0

Metric = Callable[[Feed, Feed], bool]  # given the original's outputs and ours: are ours good enough?
BudgetLike = Union[float, str, Iterable[str], Mapping[str, float], Metric, None]


@attrs.frozen
class Budget:
    """The least signal-to-noise ratio of each output, in dB, or the user's own metric in its place."""

    snr_db: Mapping[str, float]
    metric: Metric | None = None
    is_default: bool = False

    @classmethod
    def read(cls, given: BudgetLike, outputs: Collection[str], default_db: float = FP16_DB) -> Budget:
        """A text is `DB` for every output, or `OUTPUT=DB`."""
        usual = dict.fromkeys(outputs, default_db)
        if given is None or callable(given):
            return cls(usual, given, is_default=given is None)
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            texts = [given] if isinstance(given, (str, int, float)) else given
            pairs = [str(text).rpartition("=")[::2] for text in texts]
        for name, number in sorted(pairs, key=lambda pair: bool(pair[0])):
            if name and name not in outputs:
                raise UsageError(f'--accuracy: the model has no output "{name}"' + suggest(name, outputs))
            usual.update(dict.fromkeys([name] if name else outputs, _decibels(number)))
        return cls(usual)


def _decibels(given: str | float) -> float:
    try:
        if 0 < (number := float(re.sub("db$", "", str(given).lower()))) < math.inf:
            return number
    except ValueError:
        pass
    raise UsageError(f'--accuracy: "{given}" is not a positive signal-to-noise ratio in dB, such as 40 or logits=40')
