"""Files whose int64 tensors a script cast to int32."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import trtc
from support import assert_same, floats, parse, run
from trtc.bench.models import fetch
from trtc.errors import UsageError
from trtc.onnx_io.load import load

INT32 = np.iinfo(np.int32)


def clamp(array):
    return array.clip(INT32.min, INT32.max).astype(np.int32)


def wrap(array):
    return array.astype(np.int32)


def convert(model, narrow, interface=False, casts=False, fills=False):
    """What such scripts do: always initializers and Constant nodes, and sometimes more."""

    def tensor(proto):
        if proto.data_type == TensorProto.INT64:
            proto.CopyFrom(numpy_helper.from_array(narrow(numpy_helper.to_array(proto)), proto.name))

    def visit(graph):
        for proto in graph.initializer:
            tensor(proto)
        for value in (*graph.input, *graph.output, *graph.value_info) if interface else ():
            if value.type.tensor_type.elem_type == TensorProto.INT64:
                value.type.tensor_type.elem_type = TensorProto.INT32
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g)
                elif node.op_type == "Constant" or (fills and node.op_type == "ConstantOfShape"):
                    tensor(attribute.t)
                elif casts and attribute.name == "to" and attribute.i == TensorProto.INT64:
                    attribute.i = TensorProto.INT32

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    visit(copy.graph)
    return copy


MODEL = """g (float[n, 4] x, int64[n] lengths) => (float[n, ?] y, int64[n] longer, int64[1] rows) {
    minus = Constant <value = int64[1] {-1}> ()
    lowest = Constant <value = int64[1] {-9223372036854775807}> ()
    highest = Constant <value = int64[1] {9223372036854775807}> ()
    flipped = Slice(x, minus, lowest, one, minus)
    tail = Slice(flipped, one, highest, one)
    body = Slice(tail, zero, minus, one)
    shape = Shape(x)
    rows = Gather(shape, zero)
    target = Concat <axis = 0> (rows, minus)
    y = Reshape(body, target)
    ones = ConstantOfShape <value = int64[1] {1}> (rows)
    wide = Cast <to = 7> (lengths)
    longer = Add(wide, ones)
}"""
INDICES = {"zero": np.array([0]), "one": np.array([1])}
VARIANTS = list(itertools.product([False, True], repeat=3))


@pytest.mark.parametrize(("interface", "casts", "fills"), VARIANTS)
def test_clamped_file_is_repaired_and_keeps_its_declared_types(tmp_path, interface, casts, fills):
    original = parse(MODEL, **INDICES)
    onnx.save(convert(original, clamp, interface, casts, fills), tmp_path / "model.onnx")
    result = trtc.compile(tmp_path / "model.onnx", "orin")
    assert "integer types repaired" in result.manifest.verification.detail
    assert any("int32" in each for each in result.manifest.preconditions)

    result.save(tmp_path / "out")
    dtype = np.int32 if interface else np.int64
    x, lengths = floats(3, 4), np.array([1, 2, 3])
    actual = trtc.load(tmp_path / "out", backend="onnxruntime").run({"x": x, "lengths": lengths.astype(dtype)})
    y, *integers = run(original, x=x, lengths=lengths)
    assert_same(list(actual.values()), [y, *(each.astype(dtype) for each in integers)])


@pytest.mark.parametrize(("interface", "casts", "fills"), VARIANTS)
def test_wrapped_file_is_refused(interface, casts, fills):
    with pytest.raises(UsageError, match=r"(?s)damaged by a conversion.*runs backwards to 1.*use the original"):
        trtc.compile(convert(parse(MODEL, **INDICES), wrap, interface, casts, fills), "orin")


TAIL = """g (float[n, 4] x) => (float[?] y) {
    highest = Constant <value = int64 {9223372036854775807}> ()
    end = Unsqueeze(highest, zero)
    tail = Slice(x, one, end, one)
    y = Reshape(tail, flat)
}"""


def test_wrapped_open_end_is_refused_although_the_model_would_run():
    with pytest.raises(UsageError, match="bound of -1"):
        load(convert(parse(TAIL, flat=np.array([-1]), **INDICES), wrap))


def test_a_wrapped_last_element_is_refused_although_the_file_holds_the_largest_int32():
    model = parse(
        "g (int64[n] x) => (int64[?] y) { last = Slice(x, start, end)  y = Min(last, cap) }",
        start=[-1], end=[2**63 - 1], cap=[2**31 - 1],
    )  # fmt: skip
    with pytest.raises(UsageError, match="runs from -1 to -1"):
        load(convert(model, wrap))


def test_clamped_factor_is_refused():
    model = parse("g (int64[n] x) => (int64[n] y) { y = Mul(x, factor) }", factor=np.array(6364136223846793005))
    with pytest.raises(UsageError, match="computes with 2147483647"):
        load(convert(model, clamp))


@pytest.mark.parametrize("interface", [False, True])
def test_loop_is_repaired(interface):
    original = parse(
        """g (int64[2] x) => (int64[2] y) {
            y = Loop(three, "", x) <body = body (int64 i, bool go, int64[2] total) => (bool again, int64[2] next) {
                again = Identity(go)
                step = Mul(i, three)
                next = Add(total, step)
            }>
        }""",
        three=np.array(3),
    )
    dtype = np.int32 if interface else np.int64
    repaired = load(convert(original, clamp, interface)).model
    assert_same(run(repaired, x=np.array([1, 2], dtype)), [np.array([10, 11], dtype)])


def test_valid_file_with_int32_bounds_is_left_alone():
    bounds = {"start": np.array([0], np.int32), "end": np.array([-1], np.int32)}
    assert not load(parse("g (float[n] x) => (float[?] y) { y = Slice(x, start, end) }", **bounds)).is_repaired


@pytest.mark.download
@pytest.mark.parametrize("everything", [False, True])
def test_piper(everything):
    original = onnx.load(fetch("piper"))
    result = trtc.compile(convert(original, clamp, *[everything] * 3), "orin")
    assert "integer types repaired" in result.manifest.verification.detail
    with pytest.raises(UsageError, match="damaged by a conversion"):
        trtc.compile(convert(original, wrap, *[everything] * 3), "orin")
