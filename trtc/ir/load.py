"""Reading a model, with one clear line for each way in which a file can be unusable."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import attrs
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtc.errors import UsageError, one_line
from trtc.ir.nodes import subgraphs

ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@attrs.frozen
class Source:
    """The user's model, which trtc reads and never changes."""

    model: ir.Model
    path: Path | None = None

    @property
    def label(self) -> str:
        return str(self.path) if self.path else "the model"


def load(model: ModelLike | Source) -> Source:
    if isinstance(model, Source):
        return model
    if isinstance(model, ir.Model):
        source = Source(model)
    elif isinstance(model, onnx.ModelProto):
        source = Source(_deserialize(model, "the model"))
    elif isinstance(model, (str, os.PathLike)):
        path = Path(model)
        source = Source(_deserialize(_read(path), str(path)), path)
        for tensor in external_tensors(source.model):
            tensor.base_dir = path.absolute().parent
    else:
        raise UsageError(f"a model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    for tensor in external_tensors(source.model):
        _check_external(tensor, source.label)
    return source


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors: list[object] = []
    pending: list[ir.Graph] = [model.graph, *(function.graph for function in model.functions.values())]
    while pending:
        graph = pending.pop()
        tensors += [value.const_value for value in graph.initializers.values()]
        for node in graph:
            tensors += [each.value for each in node.attributes.values()]
            pending += filter(None, subgraphs(node))
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _read(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {(error.strerror or one_line(error)).lower()}") from None
    if not data:
        raise UsageError(f"{path} is empty")
    if data.startswith(_LFS_POINTER):
        raise UsageError(f"{path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        # A model starts with its IR version: field 1, a small integer.
        starts_well = len(data) > 1 and data[0] == 0x08 and data[1] <= 2 * onnx.IR_VERSION
        problem = "is truncated or damaged; copy or download it again" if starts_well else "is not an ONNX model"
        raise UsageError(f"{path} {problem}") from None


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise UsageError(f"{label} is truncated or is not an ONNX model: it has no {missing}")
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError, NotImplementedError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UsageError(f"{label} is not a valid ONNX model: {one_line(cause)}") from None


def _check_external(tensor: ir.ExternalTensor, label: str) -> None:
    path = Path(tensor.path)
    if not path.is_file():
        raise UsageError(f"{label} keeps its weights in {path}, which is missing; copy it along with the model")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise UsageError(f"{label} keeps its weights in {path}, which is truncated; copy or download it again")
