"""What an engine is timed on: a model, its baseline, and inputs at batch 1 and at a large batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from trtc.bench.compile_time import PEERS, is_installed, run_python
from trtc.errors import TrtcError
from trtc.feeds import Feed, read_feed, write_arrays
from trtc.ir.load import load
from trtc.reference import Reference, RunError
from trtc.rewrite.lifting import lift
from trtc.stages.assemble import describe_stages, give_ranges
from trtc.stages.partition import partition
from trtc.verify.generate import guesses, input_roles, input_specs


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
        """By batch size. A model with no free first axis has the one."""
        feed = read_feed(self.folder / "feed.npz")
        batched = _batched_inputs(self.model)
        return {
            size: {name: np.repeat(array, size, 0) if name in batched else array for name, array in feed.items()}
            for size in ((1, *batches) if batched else (1,))
        }


def write_workload(model: Path, folder: Path) -> Workload:
    feed = _sample(model, folder.name)
    workload = Workload(folder)
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to(model.absolute())
    write_arrays(folder / "feed.npz", feed)
    if is_installed("onnxslim"):
        with contextlib.suppress(TrtcError):  # the baseline is then trtc's own least rewriting, and the report says so
            run_python(PEERS["onnxslim"], model, workload.slim.absolute())
    return workload


def _piper(random: np.random.Generator) -> Feed:
    """100 phonemes. With the noise off, every run gives the same number of frames."""
    ids = random.integers(14, 60, (1, 100)) * (np.arange(100) % 2)  # a blank before each, as Piper's own front end puts
    return {"input": ids, "input_lengths": np.array([100]), "scales": np.array([0, 1, 0], np.float32)}


def _minilm(random: np.random.Generator) -> Feed:
    ids = random.integers(1000, 30000, (1, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


_SAMPLES: dict[str, Callable[[np.random.Generator], Feed]] = {
    **dict.fromkeys(("piper", "piper-john", "piper-cori"), _piper),
    **dict.fromkeys(("minilm", "minilm-quantized"), _minilm),
    "ppocr-rec": lambda random: {"x": random.uniform(-1, 1, (1, 3, 48, 320)).astype(np.float32)},
}


def _sample(model: Path, name: str) -> Feed:
    """The usual inputs of a model known by name; else the first row of a `feed*.npz` beside it; else generated ones."""
    batched = _batched_inputs(model)
    if name in _SAMPLES:
        return _SAMPLES[name](np.random.default_rng(0))
    for path in sorted(model.parent.glob("feed*.npz"))[-1:]:
        return {key: array[:1] if key in batched else array for key, array in read_feed(path).items()}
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


def _batched_inputs(model: Path) -> set[str | None]:
    inputs = load(model).model.graph.inputs
    return {value.name for value in inputs if value.shape and not isinstance(value.shape[0], int)}
