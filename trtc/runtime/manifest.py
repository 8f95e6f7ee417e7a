"""`manifest.json`: what a compiled folder holds, and how its stages connect."""

from __future__ import annotations

import json
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from trtc.errors import UsageError, one_line
from trtc.runtime.images.description import Image
from trtc.support.checksums import file_checksum, json_checksum

FORMAT = 1
FORMAT_WITH_FLAGS = 2  # a reader that ignored them would return outputs that the network says are wrong
FORMAT_WITH_STATE = 3  # an older reader would take the new rows of a cache for the whole of it
FILE_NAME = "manifest.json"
TIMING_CACHE = "timing.cache"
ANSWERS = "answers.npz"
REMAINDERS = "remainders.npz"
STANDALONE = "trtc.pyz"


@attrs.frozen
class Trim:
    """The model's output is `tensor[:count]` along `axis`. The rest is padding."""

    axis: int
    count: str  # another output, which holds one integer


@attrs.frozen
class Values:
    """The range of each element of a small integer input, such as one that TensorRT reads as a shape tensor."""

    min: list[int]
    opt: list[int]
    max: list[int]


@attrs.frozen
class ValueRange:
    """The elements that an input may hold besides NaN, or an output if the inputs are finite. Others mean a fault."""

    min: float
    max: float
    reason: str
    help: str
    infinite: bool | None = None  # whether it may hold infinities too
    smallest: float | None = None  # the least magnitude of an element that is not 0

    def intersected(self, other: ValueRange) -> ValueRange:
        """With the reason of the narrower."""
        return attrs.evolve(
            min(self, other, key=lambda each: each.max - each.min),
            min=max(self.min, other.min),
            max=min(self.max, other.max),
            infinite=self.infinite and other.infinite,
            smallest=max(self.smallest or 0, other.smallest or 0) or None,
        )

    def __str__(self) -> str:
        lo, hi = (f"{end:.10g}" if abs(end) < 1e10 else f"{end:.3g}" for end in (self.min, self.max))
        return f"from {lo} to {hi}" + (f", and 0 or at least {self.smallest:.1g} in size" if self.smallest else "")


@attrs.frozen
class Tensor:
    """An input or output. A dynamic axis has a name, and axes with one name are the same size."""

    name: str
    dtype: str
    shape: list[int | str] | None
    trim: Trim | None = None  # on a stage's output only
    poles: list[float] | None = None  # in older folders: where the answer to a float64 input is infinite
    range: ValueRange | None = None  # on the model's own inputs and outputs only
    values: Values | None = None  # on the model's input, if its elements have ranges and it is no shape tensor

    def restricted(self, added: ValueRange | None) -> Tensor:
        return attrs.evolve(self, range=self.range.intersected(added) if self.range and added else added or self.range)


@attrs.frozen
class FixedInput:
    """An input of the original model that is a constant here. `values` are its elements, row by row."""

    name: str
    dtype: str
    shape: list[int]
    values: list[float | int | bool]


@attrs.frozen
class Extent:
    """The shapes that an input may have in one profile."""

    min: list[int]
    opt: list[int]
    max: list[int]
    values: Values | None = None


@attrs.frozen
class StageInput:
    """An input, with its extent in the first profile.

    `dtype` is that of the stage's ONNX. An engine of TensorRT 8 has int32 where this says int64.
    """

    name: str
    dtype: str
    min: list[int]
    opt: list[int]
    max: list[int]
    values: Values | None = None
    further_profiles: list[Extent] | None = None

    @property
    def extents(self) -> list[Extent]:
        """Its extent in each profile."""
        return [Extent(self.min, self.opt, self.max, self.values), *(self.further_profiles or ())]

    def also_fixed_at(self, batches: Sequence[int]) -> StageInput:
        shapes = [self.opt if self.min == self.max else [batch, *self.opt[1:]] for batch in batches]
        return attrs.evolve(self, further_profiles=[*self.extents[1:], *(Extent(x, x, x) for x in shapes)])


def by_profile(inputs: Sequence[StageInput]) -> list[dict[str, Extent]]:
    """For each profile, the extent of each input by name."""
    names = [each.name for each in inputs]
    return [dict(zip(names, extents)) for extents in zip(*(each.extents for each in inputs))] or [{}]


@attrs.frozen
class Size:
    """An output of one int32 that later stages take as a size. They are right only while it is in this range."""

    name: str
    min: int
    opt: int
    max: int


@attrs.frozen
class Flag:
    """An output of float32 that is all 0 unless the outputs are wrong for this input."""

    name: str
    reason: str
    help: str
    unless_exact: list[str] | None = None  # float64 inputs: it does not count if float32 holds all of them exactly


@attrs.frozen
class Port:
    """An input or output as the engine has it."""

    name: str
    dtype: str
    is_shape_tensor: bool


@attrs.frozen
class Stage:
    """One network. Each input is the model's input, or an earlier stage's output, of the same name."""

    onnx: str | None  # None in a folder that holds only engines
    engine: str | None
    inputs: list[StageInput]
    outputs: list[Tensor] = attrs.field(factory=list)
    sizes: list[Size] | None = None
    flags: list[Flag] | None = attrs.field(default=None, kw_only=True)
    tf32: bool | None = None  # whether the float32 layers of an fp16 stage may use TF32
    # The rest is set when it is built.
    cuda_graph: bool | None = None  # whether the engine's work can be recorded as one
    ports: list[Port] | None = None
    check: str | None = None  # what comparing the engines with the original's outputs found
    repairs: list[str] | None = None  # what was changed because an engine was wrong
    exposed: list[Tensor] | None = None  # further outputs of the engine, which keep TensorRT from fusing across them
    tuning: dict[str, int] | None = None  # the rules that made the engine faster on this GPU, and how often each fired
    int8: str | None = None  # what timing its INT8 layers against fp16 found
    fixed_batches: list[int] | None = None  # the engine has a further profile for each, with no dynamic dimension

    @property
    def engine_inputs(self) -> list[StageInput]:
        """With the engine's own profiles after those that were compiled."""
        return [each.also_fixed_at(self.fixed_batches) for each in self.inputs] if self.fixed_batches else self.inputs

    @property
    def read_by_host(self) -> list[str]:
        """The outputs that a runtime must act on."""
        counts = [each.trim.count for each in self.outputs if each.trim]
        return [*counts, *(each.name for each in self.sizes or ()), *(each.name for each in self.flags or ())]

    @property
    def name(self) -> str:
        return self.onnx or self.engine or "a stage"

    def onnx_in(self, folder: Path) -> Path:
        if self.onnx is None:
            raise UsageError(f"{folder} holds engines and no ONNX; compile the model again with --emit both")
        return folder / self.onnx


@attrs.frozen
class StatePair:
    """An output that is an input of the next call."""

    input: str
    output: str
    axis: int | None = None  # along which it grows, from 0


@attrs.frozen
class State:
    """With a `capacity`, a growing input is padded with zeros, and its output holds only the rows to append."""

    pairs: list[StatePair]
    capacity: int | None = None  # in tokens
    length: str | None = None  # a further input: how many tokens the caches hold
    masks: dict[str, int] | None = None  # the inputs that span past and new tokens, each with that axis, padded too
    tokens: str | None = None  # the dynamic dimension that counts a call's new tokens
    step: int | None = None  # their number, if it is fixed
    sizes: dict[str, str | int] | None = None  # for a dynamic dimension that only the state has, what it equals
    why_growing: str | None = None  # what kept the caches from getting a fixed capacity


@attrs.frozen
class Verification:
    verified: bool
    detail: str  # what was compared, or why nothing was
    largest_error: float | None = None  # as a share of the output's peak
    level: str | None = None  # how much was shown; older folders have none
    gaps: list[str] | None = None  # each shape that was dropped and each output that compared nothing, with its cause


@attrs.frozen
class Int8Layer:
    """A Conv or MatMul of a model that was compiled with `--precision int8`."""

    name: str  # in the original
    stage: int
    node: str  # its name in that stage's ONNX
    multiply_adds: float  # its share
    snr_db: float | None = None  # of the outputs, with only this layer in INT8
    range: str | None = None  # how the range of its input was chosen
    reason: str | None = None  # why it is not in INT8


@attrs.frozen
class Int8:
    multiply_adds: float  # the share that is in INT8, at the optimum shapes
    calibrated_on: int  # samples; 0 if the scales are the model's own
    layers: list[Int8Layer]  # the most harmful for their cost first


@attrs.frozen
class Accuracy:
    """What `--precision fp16` chose, and what that costs in the host's simulation."""

    budget_db: dict[str, float]  # the least signal-to-noise ratio of each output
    snr_db: dict[str, float]  # the lowest that was measured; empty if nothing was compared
    judged_on: str  # which inputs
    multiply_adds: float  # the share that is in fp16, at the optimum shapes
    fp16_layers: int  # convolutions and MatMuls
    layers: int
    float32: dict[str, list[str]]  # the original's nodes that stay float32, by reason
    largest_error: float | None = None  # that was measured, as a share of an output's peak
    error_limit: float | None = None  # on that, where it is held to one
    probabilities: list[str] | None = None  # the outputs that are not, as near ties decide their largest error
    outliers: list[str] | None = None  # outputs whose worst 1% of elements do not count, as TF32 moves them too
    by_metric: bool | None = None  # whether the user's own metric took the budget's place
    int8: Int8 | None = None


@attrs.frozen
class SourceFile:
    """The file that was compiled."""

    path: str  # absolute, with links followed
    checksum: str  # of it and its external data

    def is_same_model(self, other: SourceFile | None) -> bool:
        """A model may be exported again in its place, or be moved."""
        return other is not None and (self.path == other.path or self.checksum == other.checksum)


@attrs.frozen(kw_only=True)
class Manifest:
    """`inputs` and `outputs` are those of the original model."""

    format: int = FORMAT
    target: str
    precision: str = "fp32"
    inputs: list[Tensor]
    outputs: list[Tensor]
    stages: list[Stage]
    fixed_inputs: list[FixedInput] | None = None
    state: State | None = None
    unused_inputs: list[str] | None = None  # of the original, which went with what `--outputs` dropped
    image: Image | None = None
    deepstream: str | None = None  # the file that configures nvinfer
    plugins: list[str] | None = None  # the operators that the user supplies
    rules: dict[str, int] = attrs.field(factory=dict)
    preconditions: list[str] = attrs.field(factory=list)
    verification: Verification | None = None
    accuracy: Accuracy | None = None
    quantization: str | None = None  # what became of that of a quantized original, under fp16 or int8
    answers: str | None = None  # the file of generated inputs and the original's outputs, which engines are held to
    remainders: str | None = None  # the file of what rounding to fp16 took off the weights
    standalone: str | None = None  # the file that builds and runs the folder where trtc is not installed
    disabled: list[str] | None = None  # what `--disable` named, which holds for the build too
    source: SourceFile | None = None  # None for a model in memory
    checksums: dict[str, str] | None = attrs.field(default=None, eq=False)  # by file name; older folders have none

    def own_files(self) -> set[str]:
        """The files that trtc may have written beside this manifest. Any other there is the user's."""
        of_stages = (name for stage in self.stages for name in (stage.onnx, stage.engine))
        external_data = (f"{stage.onnx}.data" for stage in self.stages if stage.onnx)
        return {
            name
            for name in (*of_stages, *external_data, self.answers, self.remainders, self.standalone, self.deepstream)
            if name
        }

    def allows_tf32(self, stage: Stage) -> bool:
        return self.precision == "tf32" or bool(stage.tf32)

    def to_json(self) -> str:
        return json.dumps(as_data(self), indent=2, ensure_ascii=False) + "\n"

    def engines_in(self, folder: Path) -> list[Path] | None:
        """The engine of each stage, if all are there."""
        paths = [folder / stage.engine for stage in self.stages if stage.engine and (folder / stage.engine).is_file()]
        return paths if len(paths) == len(self.stages) else None

    def write(self, folder: Path) -> None:
        """Write it into a folder of fresh files, with their checksums. Its other files keep those that they had."""
        sealed = self
        if self.checksums is not None:
            own = sorted(self.own_files())
            sums = {name: self.checksums[name] for name in own if name in self.checksums}
            sums.update({name: file_checksum(folder / name) for name in own if (folder / name).exists()})
            sums[FILE_NAME] = manifest_checksum(as_data(self))
            sealed = attrs.evolve(self, checksums=sums)
        (folder / FILE_NAME).write_text(sealed.to_json(), encoding="utf-8", errors="backslashreplace")


def manifest_checksum(data: dict[str, Any]) -> str:
    """Of a manifest as JSON has it, less the part that holds the result."""
    return json_checksum({**data, "checksums": None})


def as_data(entry: attrs.AttrsInstance) -> dict[str, Any]:
    """A manifest or a part of one as JSON has it, less the optional keys that are unset."""
    return attrs.asdict(entry, filter=lambda field, value: not (value is None and field.default is None))


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        problem = (
            f"it has no {FILE_NAME}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        )
        raise UsageError(f"{folder} is not a folder that `trtc compile` made: {problem}")
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT_WITH_STATE:
            raise UsageError(
                f"{path} has format {data['format']}, and this trtc reads up to {FORMAT_WITH_STATE}; upgrade trtc"
            )
        manifest: Manifest = _structure(Manifest, data, "the manifest")
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {one_line(error)}") from None
    for name in sorted(manifest.own_files()):
        if folder.resolve() not in (folder / name).resolve().parents:
            raise UsageError(f'{path} names "{name}", which is outside its folder')
    if loose_end := _loose_end(manifest):
        raise UsageError(f"{path} is damaged: {loose_end}")
    return manifest


def _loose_end(manifest: Manifest) -> str | None:
    """A size, count or flag that no stage gives, or an input that the model lacks."""
    given = {each.name for stage in manifest.stages for each in stage.outputs}
    for name in (name for stage in manifest.stages for name in stage.read_by_host):
        if name not in given:
            return f'no stage gives "{name}"'
    for name in (name for stage in manifest.stages for flag in stage.flags or () for name in flag.unless_exact or ()):
        if all(name != each.name for each in manifest.inputs):
            return f'the model has no input "{name}"'
    for pair in manifest.state.pairs if manifest.state else ():
        if pair.output not in given or all(pair.input != each.name for each in manifest.inputs):
            return f'the model has no state "{pair.input}"'
    return None


def _structure(kind: Any, data: Any, where: str) -> Any:
    """`data` as the annotated type `kind`. Keys that the type lacks are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is getattr(types, "UnionType", typing.Union) or origin is typing.Union:
        if type(data) in arguments:
            return data
        return _structure(arguments[0], data, where)
    if attrs.has(kind) and isinstance(data, dict):
        fields = attrs.fields(attrs.resolve_types(kind))
        if missing := [each.name for each in fields if each.default is attrs.NOTHING and each.name not in data]:
            raise ValueError(f'{where} lacks "{missing[0]}"')
        return kind(**{f.name: _structure(f.type, data[f.name], f'"{f.name}"') for f in fields if f.name in data})
    if origin is list and isinstance(data, list):
        return [_structure(arguments[0], each, where) for each in data]
    if origin is dict and isinstance(data, dict):
        return {key: _structure(arguments[1], each, where) for key, each in data.items()}
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{where} holds a value of the wrong type")
