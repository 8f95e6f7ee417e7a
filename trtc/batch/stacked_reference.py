"""What a batch made dynamic must give: the original's outputs, run a few samples at a time and joined."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs
import numpy as np

from trtc.support.arrays import Array

DYNAMIC_BATCH = "dynamic_batch"  # the name of the change, among the rules that fired


@attrs.frozen
class Stacking:
    exported: int  # how many samples the original takes
    inputs: Mapping[str, int]  # the batch axis of each input and output that has one
    outputs: Mapping[str, int]  # and of the inner tensors that verification may ask for

    def run(
        self, original: Callable[[dict[str, Array]], dict[str, Array]], feed: Mapping[str, Array]
    ) -> dict[str, Array]:
        count = next(feed[name].shape[axis] for name, axis in self.inputs.items())
        runs = []
        for start in range(0, count, self.exported):
            picks = np.arange(start, start + self.exported) % count  # the last run is filled up from the first samples
            samples = {name: feed[name].take(picks, axis) for name, axis in self.inputs.items()}
            runs.append(original({**feed, **samples}))
        joined = dict(runs[0])
        for name, axis in ((name, axis) for name, axis in self.outputs.items() if name in joined):
            length = joined[name].shape[axis] // self.exported * count
            joined[name] = np.concatenate([each[name] for each in runs], axis).take(np.arange(length), axis)
        return joined
