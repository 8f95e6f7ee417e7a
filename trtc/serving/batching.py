"""Whether a server may put requests together in one batch, and how many."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from trtc.batch.independence import Mixed, follow_samples
from trtc.batch.layout import Layout
from trtc.onnx_io.lift import lift
from trtc.runtime.manifest import Extent, Manifest, by_profile


class Unbatchable(Exception):
    """Requests must go to the engine one at a time, for the reason given."""


def largest_batch(folder: Path, manifest: Manifest, models: Sequence[ir.Model] = ()) -> int:
    """The batch up to which any requests of one shape can be joined along axis 0, and their outputs split again.

    `models` stand in for the ONNX of a folder that holds only engines.
    """
    if manifest.state:
        raise Unbatchable("each sequence has a state of its own")
    stage, *later = manifest.stages
    if later:
        raise Unbatchable("its stages pass on sizes that depend on the whole request")
    for each in stage.inputs:
        if each.values or not each.min:
            raise Unbatchable(f'input "{each.name}" has no batch axis')
    for output in stage.outputs:  # the proof would find it too, but no other profile would help, so it is said first
        first = output.shape[0] if output.shape else None
        if not any(_follows(first, each.shape[0]) for each in manifest.inputs if each.shape):
            raise _not_the_batch(output.name)
    profiles = by_profile(stage.inputs)
    largest = _covered([_batch_range(profile) for profile in profiles], len({*map(_other_axes, profiles)}) == 1)
    if not (stage.onnx or models):
        raise Unbatchable("whether samples affect each other cannot be told from a folder that holds no ONNX")
    program = lift(stage.onnx_in(folder) if stage.onnx else models[0])
    for name, kind in follow_samples(program, largest).items():
        if isinstance(kind, Mixed):
            raise Unbatchable(f"samples may affect each other: {kind.reason}")
        if kind != Layout(0):
            raise _not_the_batch(name)
    return largest


def _not_the_batch(output: str) -> Unbatchable:
    return Unbatchable(f'axis 0 of output "{output}" is not the batch')


def _follows(size: int | str | None, batch: int | str) -> bool:
    """After a broadcast the label is an expression, as in `max(a, b)`."""
    return batch in size if isinstance(size, str) and isinstance(batch, str) else size == batch


def _batch_range(profile: Mapping[str, Extent]) -> tuple[int, int]:
    spans = {(each.min[0], each.max[0]) for each in profile.values()}
    if len(spans) != 1:
        raise Unbatchable("its inputs differ in the range of axis 0")
    return spans.pop()


def _other_axes(profile: Mapping[str, Extent]) -> tuple[int, ...]:
    return tuple(size for each in profile.values() for size in (*each.min[1:], *each.max[1:]))


def _covered(spans: list[tuple[int, int]], are_alike: bool) -> int:
    """The largest batch, if the profiles take every batch from 1 to it, whatever the shape of a request."""
    if not are_alike and len(set(spans)) > 1:
        raise Unbatchable("its profiles take different batches at different shapes")
    reached = 0
    for lo, hi in sorted(spans):
        if lo > reached + 1:
            raise Unbatchable(f"no profile takes a batch of {reached + 1}; compile with --batch 1:OPT:MAX")
        reached = max(reached, hi)
    if reached < 2:
        raise Unbatchable("its batch is fixed at 1; compile with --batch 1:OPT:MAX")
    return reached
