"""Workloads in one small file, for a GPU machine that has no network and no peers.

Large float32 weights are stored once, at 8 bits. Timing does not depend on them, and the sizes that a model computes
stay near the real ones.
"""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from onnx import numpy_helper

from trtc.bench.workloads import Workload
from trtc.errors import UsageError, one_line

_FILES = ("model.onnx", "slim.onnx", "feed.npz")
_MIN_ROUNDED = 1 << 12  # elements
_STORED_AS = "trtc.bench:"  # then the entry and the scale, in the doc string of a tensor that has been emptied


def pack(workloads: Sequence[Workload], path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (each.folder / name for each in workloads for name in _FILES):
            if file.is_file():
                content = _emptied(onnx.load(file.resolve()), archive) if file.suffix == ".onnx" else file.read_bytes()
                archive.writestr(f"{file.parent.name}/{file.name}", content)


def unpack(path: Path, folder: Path) -> list[Workload]:
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in map(PurePosixPath, archive.namelist()):
                if entry.name in _FILES and len(entry.parts) == 2:
                    file = Path(archive.extract(str(entry), folder))
                    if file.suffix == ".onnx":
                        file.write_bytes(_refilled(onnx.load_from_string(file.read_bytes()), archive))
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a bundle that --pack wrote: {one_line(error)}") from None
    return [Workload(model.parent) for model in sorted(folder.glob("*/model.onnx"))]


def _weights(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    yield from (each.t for node in model.graph.node for each in node.attribute if each.HasField("t"))


def _emptied(model: onnx.ModelProto, archive: zipfile.ZipFile) -> bytes:
    for tensor in _weights(model):
        if tensor.data_type != onnx.TensorProto.FLOAT or np.prod(tensor.dims) < _MIN_ROUNDED:
            continue
        array = numpy_helper.to_array(tensor)
        if 0 < (scale := float(np.abs(array).max()) / 127) < np.inf:
            levels = np.round(array / scale).astype(np.int8).tobytes()
            if (entry := hashlib.sha256(levels).hexdigest()) not in archive.namelist():
                archive.writestr(entry, levels)
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
            tensor.doc_string = f"{_STORED_AS}{entry} {scale!r}"
    return bytes(model.SerializeToString())


def _refilled(model: onnx.ModelProto, archive: zipfile.ZipFile) -> bytes:
    for tensor in _weights(model):
        if tensor.doc_string.startswith(_STORED_AS):
            entry, scale = tensor.doc_string.removeprefix(_STORED_AS).split()
            tensor.raw_data = (np.frombuffer(archive.read(entry), np.int8) * np.float32(scale)).tobytes()
            tensor.ClearField("doc_string")
    return bytes(model.SerializeToString())
