"""Which parts of a network are slower in INT8, from the layers' times in an INT8 engine and in an fp16 one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

Timed = tuple[set[str], float]  # the quantized nodes that an engine's layer computes, and its time

_MARGIN = 1.1  # a part that goes back needs conversions at its edges


def slower_in_int8(int8: Sequence[Timed], fp16: Sequence[Timed]) -> frozenset[str]:
    """Nodes that either engine computes in one layer are a part. Slower neighbours are judged together."""
    parts: dict[str, frozenset[str]] = {}
    for nodes, _ in (*int8, *fp16):
        joined = frozenset(nodes).union(*(parts.get(each, ()) for each in nodes))
        parts.update(dict.fromkeys(joined, joined))
    ours, theirs = _by_part(int8, parts), _by_part(fp16, parts)
    slow: set[str] = set()
    for _, group in itertools.groupby((x for x in ours if x in theirs), lambda part: ours[part] > theirs[part]):
        run = list(group)
        if sum(ours[part] for part in run) > _MARGIN * sum(theirs[part] for part in run):
            slow.update(*run)
    return frozenset(slow)


def _by_part(layers: Sequence[Timed], parts: dict[str, frozenset[str]]) -> dict[frozenset[str], float]:
    """In the order in which they run. A reformat or a Q counts for the layer that follows it."""
    times: dict[frozenset[str], float] = {}
    pending = 0.0
    for nodes, took in layers:
        pending += took
        if nodes:
            part = parts[min(nodes)]
            times[part], pending = times.get(part, 0.0) + pending, 0.0
    return times
