"""Weights that a model keeps in other files: which files those may be, and reading any number of them."""

from __future__ import annotations

import io
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError, one_line, trying_to
from trtc.ir.nodes import bodies
from trtc.onnx_io.size_guard import nodes_by_depth
from trtc.support.arrays import Array

_MOST_MAPPED = 64  # files; each map holds one open, and a process may be allowed only 256
_maps: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()


class Stored(ir.ExternalTensor):
    """onnx-ir's own keeps a file open for each tensor that has been read. These share a few."""

    def __init__(self, like: ir.ExternalTensor, path: Path | None = None) -> None:
        location, base = (path.name, path.parent) if path else (like.location, like.base_dir)
        super().__init__(
            location, like.offset, like.length, like.dtype, shape=like.shape, name=like.name, base_dir=base
        )
        self._elements: Array | None = None

    def numpy(self) -> Array:
        if self._elements is None:
            data = np.frombuffer(self._mapped() or self.tobytes(), np.uint8)
            if self.dtype.bitwidth % 8:
                self._elements = ir.PackedTensor(data, self.dtype, shape=self.shape).numpy()
            else:
                self._elements = data.view(self.dtype.numpy()).reshape(self.shape.numpy())
        return self._elements

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        with trying_to(f"read {self.path}"), io.BytesIO() as buffer:
            self.tofile(buffer)
            return buffer.getvalue()

    def release(self) -> None:
        self._elements = None

    def _mapped(self) -> memoryview | None:
        if self.nbytes < mmap.PAGESIZE:
            return None
        with trying_to(f"read {self.path}"), Path(self.path).open("rb") as file:
            status = os.fstat(file.fileno())
            key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
            if (whole := _maps.get(key)) is None and len(_maps) < _MOST_MAPPED:
                whole = _maps[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None if whole is None else memoryview(whole)[self.offset or 0 :][: self.nbytes]


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    held = (each.const_value if isinstance(each, ir.Value) else each.value for each, _ in _holders(model))
    return [tensor for tensor in held if isinstance(tensor, ir.ExternalTensor)]


def replace_external(model: ir.Model, replacement: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    for each, node in list(_holders(model)):
        if isinstance(each, ir.Value):
            if isinstance(each.const_value, ir.ExternalTensor):
                each.const_value = replacement(each.const_value)
        elif node is not None and isinstance(each.value, ir.ExternalTensor):
            node.attributes[each.name] = ir.AttrTensor(each.name, replacement(each.value))


def _holders(model: ir.Model) -> Iterator[tuple[ir.Value | ir.Attr, ir.Node | None]]:
    """Every initializer, and every tensor attribute with its node."""
    graphs = bodies(model)
    held = [
        (each, node) for graph in graphs for node, _ in nodes_by_depth(graph) for each in node.attributes.data.values()
    ]
    graphs += [each.value for each, _ in held if each.type is ir.AttributeType.GRAPH and each.value is not None]
    yield from (pair for pair in held if pair[0].type is ir.AttributeType.TENSOR)
    yield from ((value, None) for graph in graphs for value in graph.initializers.values())


def checked(tensor: ir.ExternalTensor, model: Path | None, label: str) -> Stored:
    """The tensor, once its file is known to belong to the model at this path and to hold it."""
    if not (base := model.absolute().parent if model else tensor.base_dir):
        raise UsageError(
            f"{label} keeps its weights in other files, and does not say where it came from; pass its path"
        )
    path = Path(base, tensor.location)
    if "\0" in str(path) or not _belongs(path, Path(base), model):
        raise UsageError(
            f'{label} keeps its weights in "{tensor.location}", which leads out of its folder; put a real copy there'
        )
    with trying_to(f"read {path}"):
        if not path.is_file():
            raise UsageError(f"{label} keeps its weights in {path}, which is missing; copy it along with the model")
        if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise UsageError(f"{label} keeps its weights in {path}, which is truncated; copy or download it again")
    stored = Stored(tensor, path.resolve())
    try:
        if tensor.length and tensor.length != tensor.nbytes:
            raise ValueError(f'"{tensor.name}" takes {tensor.nbytes} bytes, and is given {tensor.length}')
        ir.ExternalTensor.numpy(stored)  # onnx-ir's own checks. It maps the file, and reads none of it
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{label} keeps its weights in {path}, which cannot be used: {one_line(error)}") from None
    ir.ExternalTensor.release(stored)
    return stored


def _belongs(path: Path, folder: Path, model: Path | None) -> bool:
    """In Hugging Face's cache the model and its weights are links to files that lie side by side in `blobs`."""
    if not Path(os.path.normpath(path)).is_relative_to(os.path.normpath(folder)):
        return False
    real = Path(os.path.realpath(path))
    is_blob = model is not None and real.parent == model.resolve().parent and real.parent.name == "blobs"
    return is_blob or real.is_relative_to(folder.resolve())
