"""Reading a model, with one clear line for each way in which a file can be unusable."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import attrs
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtc.errors import UsageError, one_line, trying_to
from trtc.onnx_io.external import checked, external_tensors, replace_external
from trtc.onnx_io.frames import declare_frames
from trtc.onnx_io.lift_nodes import fed_inputs
from trtc.onnx_io.repair import repair_integer_types
from trtc.onnx_io.size_guard import check_expansion, too_deep
from trtc.onnx_io.wire import parse_model
from trtc.runtime.images.description import Image
from trtc.runtime.images.prepare import from_frames
from trtc.runtime.manifest import SourceFile
from trtc.support.arrays import Array, Feed
from trtc.support.checksums import file_checksum, json_checksum

ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@attrs.frozen
class Source:
    """The user's model, which trtc reads and never changes."""

    model: ir.Model
    path: Path | None = None
    is_repaired: bool = False  # `model` is the file's, with its integer types mended
    fixed: Mapping[str, Array] = attrs.field(factory=dict, kw_only=True)  # inputs to take as constants
    image: Image | None = attrs.field(default=None, kw_only=True)
    is_cut: bool = attrs.field(default=False, kw_only=True)  # `model` is what `--outputs` kept of the file's
    unused_inputs: Sequence[str] = attrs.field(default=(), kw_only=True)  # which went with the rest

    @property
    def file(self) -> Path | None:
        """The file that holds `model` as it is, if one does."""
        return None if self.is_repaired or self.is_cut else self.path

    @property
    def inputs(self) -> list[ir.Value]:
        """As the file declares them, but for an image that is to be given as frames."""
        image = self.image
        return [
            declare_frames(value, image.frames) if image and image.frames and value.name == image.input else value
            for value in fed_inputs(self.model.graph)
        ]

    def original_feed(self, feed: Mapping[str, Array]) -> Feed:
        """What `model` takes, for a feed of the compiled model."""
        whole = {**feed, **self.fixed}
        if (image := self.image) and image.frames:
            whole[image.input] = from_frames(image, image.frames, feed[image.input])
        return whole

    @property
    def label(self) -> str:
        return str(self.path) if self.path else "the model"

    def identify(self) -> SourceFile | None:
        """Fine-tunings of one model may differ in nothing but their external data."""
        if self.path is None:
            return None
        with trying_to(f"read {self.path}"):
            if not self.path.is_file():  # a pipe cannot be read again
                return None
            paths = dict.fromkeys([self.path, *(Path(each.path) for each in external_tensors(self.model))])
            checksums = [file_checksum(each.resolve()) for each in paths]
        return SourceFile(str(self.path.resolve()), json_checksum(checksums))


def load(model: ModelLike | Source) -> Source:
    if isinstance(model, Source):
        return model
    if isinstance(model, ir.Model):
        source = Source(model)
    elif isinstance(model, onnx.ModelProto):
        source = Source(_deserialize(model, "the model"))
    elif isinstance(model, (str, os.PathLike)):
        path = Path(model)
        source = Source(_read(path), path)
    else:
        raise UsageError(f"a model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    check_expansion(source.model, source.label)
    if external_tensors(source.model):
        source = Source(source.model.clone()) if source.model is model else source  # the user's stays as it is
        replace_external(source.model, lambda tensor: checked(tensor, source.path, source.label))
    repaired = repair_integer_types(source.model, source.label)
    return source if repaired is None else Source(repaired, source.path, is_repaired=True)


def _read(path: Path) -> ir.Model:
    if path.is_char_device():
        raise UsageError(f"{path} is a device, not an ONNX model")
    with trying_to(f"read {path}"):
        data = path.read_bytes()
    if not data:
        raise UsageError(f"{path} is empty")
    if data.startswith(_LFS_POINTER):
        raise UsageError(f"{path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    try:
        proto, weights = parse_model(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep(str(path)) from None
        # A model starts with its IR version: field 1, a small integer.
        starts_well = len(data) > 1 and data[0] == 0x08 and data[1] <= 2 * onnx.IR_VERSION
        problem = "is truncated or damaged; copy or download it again" if starts_well else "is not an ONNX model"
        raise UsageError(f"{path} {problem}") from None
    model = _deserialize(proto, str(path))
    for name, array in weights.items():
        model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    return model


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise UsageError(f"{label} is truncated or is not an ONNX model: it has no {missing}")
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, RecursionError, ValueError, TypeError, NotImplementedError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, RecursionError):
            raise too_deep(label) from None
        raise UsageError(f"{label} is not a valid ONNX model: {one_line(cause)}") from None
