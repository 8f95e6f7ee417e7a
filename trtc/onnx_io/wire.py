"""Protobuf's wire format, as far as is needed to read and write weights without copying them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx

from trtc.ir.dtypes import BF16, F16, F32, F64, I8, I32, I64, U8
from trtc.support.arrays import Array

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_MIN_SHARED_BYTES = 1 << 16
_WHOLE_BYTES = {int(dtype): dtype for dtype in (F32, F16, BF16, F64, I8, U8, I32, I64)}


def field_header(number: int, length: int) -> bytes:
    """What comes before a field of `length` bytes."""
    start = bytearray([number << 3 | _LENGTH_DELIMITED])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def parse_model(data: bytes) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model with its large initializers left empty, and their elements by name, as views of `data`."""
    weights: dict[str, Array] = {}

    def hollow_tensor(tensor: memoryview) -> bytes | memoryview:
        taken: list[memoryview] = []

        def take(raw: memoryview) -> bytes:
            taken.append(raw)
            return b""

        rest = _replace_fields(tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, take, at_least=0)
        described = onnx.TensorProto.FromString(rest)
        if not taken or described.data_location != onnx.TensorProto.DEFAULT:
            return tensor
        if (dtype := _WHOLE_BYTES.get(described.data_type)) is None or min(described.dims, default=0) < 0:
            return tensor
        try:
            weights[described.name] = np.frombuffer(taken[-1], dtype.numpy().newbyteorder("<")).reshape(described.dims)
        except ValueError:  # reported when the tensor is first read
            return tensor
        return rest

    def hollow_graph(graph: memoryview) -> bytes:
        return _replace_fields(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, hollow_tensor)

    model = onnx.ModelProto.FromString(
        _replace_fields(memoryview(data), onnx.ModelProto.GRAPH_FIELD_NUMBER, hollow_graph)
    )
    names = [each.name for each in model.graph.initializer]
    are_told_apart = all(names) and len(set(names)) == len(names)
    return (model, weights) if are_told_apart else (onnx.ModelProto.FromString(data), {})


def _replace_fields(
    message: memoryview,
    number: int,
    replace: Callable[[memoryview], bytes | memoryview],
    at_least: int = _MIN_SHARED_BYTES,
) -> bytes:
    """`message` with those of its fields replaced that have this number and length. Damage is left for protobuf."""
    parts: list[bytes | memoryview] = []
    copied = end = 0
    while end + at_least < len(message):
        start = end
        key, end = _varint(message, end)
        if key & 7 == _VARINT:
            _, end = _varint(message, end)
        elif key & 7 == _LENGTH_DELIMITED:
            length, body = _varint(message, end)
            end = body + length
            if key >> 3 == number and length >= at_least and end <= len(message):
                replacement = replace(message[body:end])
                parts += [message[copied:start], field_header(number, len(replacement)), replacement]
                copied = end
        else:
            end += _FIXED_WIDTHS.get(key & 7, len(message))
    return b"".join([*parts, message[copied:]])


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends: past the message if it is damaged."""
    number = 0
    for count, byte in enumerate(message[start : start + _MAX_VARINT_BYTES]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    return number, len(message) + 1
