"""Large weights are views of the file's bytes, and the model is the one that protobuf reads."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from support import floats, parse
from trtc.onnx_io.load import load
from trtc.onnx_io.wire import parse_model

WEIGHTS = {"w": floats(200, 100), "small": floats(100), "half": floats(400, 100).astype(np.float16)}
MODEL = parse("g (float[n,200] x) => (float[n,100] y) { m = MatMul(x, w)  y = Add(m, small) }", **WEIGHTS)


def refilled(data):
    model, weights = parse_model(data)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].tobytes()
    return model


def test_large_weights_are_not_copied():
    data = MODEL.SerializeToString()
    model, weights = parse_model(data)
    assert weights.keys() == {"w", "half"} and model.ByteSize() < 1000
    assert all(np.shares_memory(each, np.frombuffer(data, np.uint8)) for each in weights.values())


def test_a_loaded_file_has_its_weights_even_once_it_is_overwritten(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    loaded = load(path).model.graph.initializers
    path.write_bytes(b"")
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(loaded[name].const_value.numpy(), array, strict=True)


def test_a_name_that_is_used_twice_is_left_to_protobuf():
    twice = onnx.ModelProto.FromString(MODEL.SerializeToString())
    twice.graph.initializer[1].name = "w"
    assert parse_model(twice.SerializeToString()) == (twice, {})


def test_a_damaged_file_reads_as_protobuf_reads_it():
    whole, random = MODEL.SerializeToString(), np.random.default_rng(0)
    headers = [whole.index(WEIGHTS[name].tobytes()) for name in ("w", "half")]
    for position in [*range(12), *(start - back for start in headers for back in range(1, 24))]:
        changed = [whole[:position] + bytes([byte]) + whole[position + 1 :] for byte in random.integers(256, size=8)]
        for data in (*changed, whole[: position + 70_000]):
            try:
                expected = onnx.ModelProto.FromString(data)
            except DecodeError:
                with pytest.raises(DecodeError):
                    parse_model(data)
            else:
                assert refilled(data) == expected
