"""What an engine is timed on: a model, its baseline, and inputs at batch 1 and at a large batch."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import attrs
import numpy as np

from trtc.bench.compile_time import PEERS, is_installed, run_python
from trtc.bench.samples import SAMPLES
from trtc.errors import RunError, TrtcError
from trtc.files.npz import read_feed, write_arrays
from trtc.onnx_io.lift import lift
from trtc.onnx_io.load import load
from trtc.reference.inputs import guesses, input_roles, input_specs
from trtc.runtime.host import Reference
from trtc.stages.assemble import describe_stages, give_ranges
from trtc.stages.partition import partition
from trtc.support.arrays import Feed


@attrs.frozen
class Workload:
    """A folder with `model.onnx`, `feed.npz` and, where onnxslim could make one, `slim.onnx`."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return (self.folder / "model.onnx").resolve()

    @property
    def slim(self) -> Path:
        return self.folder / "slim.onnx"

    def feeds(self, *batches: int) -> dict[int, Feed]:
        """By batch size, with the rows repeated if they are too few. A model with no dynamic batch has the one."""
        feed = read_feed(self.folder / "feed.npz")
        batched = _batched_inputs(self.model)
        return {
            size: {name: x[np.arange(size) % len(x)] if name in batched else x for name, x in feed.items()}
            for size in ((1, *batches) if batched else (1,))
        }


def write_workload(model: Path, folder: Path) -> Workload:
    feed = _sample(model, folder.name)
    workload = Workload(folder)
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to(model.absolute())
    write_arrays(folder / "feed.npz", feed)
    if model.with_name(workload.slim.name).is_file():
        workload.slim.symlink_to(model.with_name(workload.slim.name).absolute())
    elif is_installed("onnxslim"):
        with contextlib.suppress(TrtcError):  # the baseline is then trtc's own least rewriting, and the report says so
            run_python(PEERS["onnxslim"], model, workload.slim.absolute())
    return workload


def _sample(model: Path, name: str) -> Feed:
    """The last `feed*.npz` beside the model; else real inputs, for a model known by name; else generated ones."""
    if beside := sorted(model.parent.glob("feed*.npz")):
        return read_feed(beside[-1])
    if name in SAMPLES:
        try:
            return SAMPLES[name]()
        except ImportError as error:
            raise TrtcError(f"{error} (pip install 'trtc[bench,export]')") from None
    batched = _batched_inputs(model)
    program = lift(model)
    give_ranges(program, parts := partition(program))
    (stage,) = describe_stages(program, parts)
    usual = {each.name: (1, *each.opt[1:]) if each.name in batched else tuple(each.opt) for each in stage.inputs}
    specs = [attrs.evolve(each, shape=usual[each.name]) for each in input_specs(program, input_roles(program))[0]]
    reference = Reference(model)
    for feed in guesses(specs, seed=0):
        with contextlib.suppress(RunError):
            reference.run(feed)
            return feed
    raise TrtcError("it rejects generated inputs; put real ones in a feed.npz beside it")


@functools.cache
def _batched_inputs(model: Path) -> set[str | None]:
    inputs = load(model).model.graph.inputs
    return {value.name for value in inputs if value.shape and not isinstance(value.shape[0], int)}
