"""Checking the user's samples as they stream past, and keeping some apart from calibration."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from trtc.batch.independence import follow_samples
from trtc.batch.layout import Layout
from trtc.errors import UsageError
from trtc.onnx_io.lift import lift
from trtc.quantization.feeds import NEEDS
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import Manifest
from trtc.runtime.validate import checked_feed, choose_profile
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed
from trtc.support.compare import peak

_ONE_IN = 4  # samples is held out, until there are enough
_ALIKE = 1e-4  # the power of the difference between two samples, as a share of their own


def takes_rows(assembly: Assembly) -> bool:
    """Whether each row of a batch is a sample of its own."""
    stage, *later = assembly.stages
    if later or not all(x.min[:1] == [1] and x.max[0] > 1 and not x.values for x in stage.inputs):
        return False
    largest = min(each.max[0] for each in stage.inputs)
    return all(kind == Layout(0) for kind in follow_samples(lift(assembly.models[0]), largest).values())


def checked_samples(feed: Feed, manifest: Manifest, by_rows: bool) -> list[Feed]:
    feed = checked_feed(manifest.inputs, padded_feed(manifest.state, manifest.inputs, feed))
    for name, array in feed.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise UsageError(f'input "{name}" holds NaN')
    if not by_rows or len(lengths := {len(each) for each in feed.values()}) > 1:
        samples = [feed]
    else:
        samples = [{name: x[row : row + 1] for name, x in feed.items()} for row in range(lengths.pop())]
    for sample in samples[:1]:
        choose_profile(manifest.stages[0].inputs, sample)
    return samples


@attrs.define
class HeldOut:
    """Up to `most` samples, drawn evenly from a stream of any length, and none of them twice."""

    most: int
    samples: list[Feed] = attrs.field(factory=list)
    loudest: Feed = attrs.field(factory=dict)  # of all, which the fp16 layers must be able to hold
    seen: int = 0

    def rest(self, stream: Iterable[Feed]) -> Iterator[Feed]:
        """The samples for calibration. One that is held gives way to a later one, and is then among them."""
        random, first, loudness, differ = np.random.default_rng(0), None, -1.0, False
        for given in stream:
            sample = {name: np.array(x) for name, x in given.items()}  # a generator may reuse its buffers
            first = sample if first is None else first
            differ = differ or not _are_alike(first, sample)
            if (own := max((peak(x) for x in sample.values() if x.dtype.kind == "f"), default=0)) > loudness:
                self.loudest, loudness = sample, own
            if any(_are_equal(sample, each) for each in self.samples):
                continue
            self.seen += 1
            if len(self.samples) < min(self.most, (self.seen + _ONE_IN - 2) // _ONE_IN) and sample is not first:
                self.samples.append(sample)
            elif (at := int(random.integers(self.seen))) < len(self.samples):
                yield self.samples[at]
                self.samples[at] = sample
            else:
                yield sample
        if first is None:
            raise UsageError(f"--calibrate gives no samples; INT8 needs {NEEDS}")
        if not differ:
            found = "there is only one sample" if self.seen == 1 else "the samples are all alike"
            raise UsageError(
                f"--calibrate: {found}, so ranges and accuracy would say nothing of other inputs\n"
                "  help: give different real inputs, as varied as those in use: a hundred or more is usual"
            )


def _are_equal(one: Feed, other: Feed) -> bool:
    return all(np.array_equal(array, other[name]) for name, array in one.items())


def _are_alike(one: Feed, other: Feed) -> bool:
    for name, array in one.items():
        if array.shape != other[name].shape or (array.dtype.kind != "f" and (array != other[name]).any()):
            return False
        ours, theirs = (np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64) for x in (array, other[name]))
        if np.square(ours - theirs).sum() > _ALIKE * np.square(ours).sum():
            return False
    return True
