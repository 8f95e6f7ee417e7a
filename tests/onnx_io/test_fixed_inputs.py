"""--fix-input."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, ops, parse, run
from trtc.cli import main
from trtc.errors import UsageError

MODEL = parse("""g (float[n, 4] x, int64 rate, bool[1] flag, int64[2] order, float gain) => (float[] y)
    <int64 high = {16000}> {
    c = Equal(rate, high)
    r = If(c) <then_branch = t () => (float[] a) { a = Gather<axis = 1>(x, order) },
               else_branch = e () => (float[] b) { b = ReduceMax<keepdims = 0>(x) }>
    s = Mul(r, gain)
    y = Where(flag, s, r)
}""")
VALUES = {"rate": 16000, "flag": True, "order": [3, 0], "gain": 0.1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("fixed")
    (root / "m.onnx").write_bytes(MODEL.SerializeToString())
    flags = [f"--fix-input={each}" for each in ("rate=16000", "flag=True", "order=3,0", "gain=0.1")]
    assert main(["check", str(root / "m.onnx"), "-t", "orin"]) == 1
    assert main(["check", str(root / "m.onnx"), "-t", "orin", *flags]) == 0
    assert main(["compile", str(root / "m.onnx"), "-t", "orin", "-o", str(root / "out"), *flags]) == 0
    return root / "out"


def test_frozen_inputs_leave_the_graph_and_are_verified():
    result = trtc.compile(MODEL, "orin", fix_inputs=VALUES, inputs={"x": floats(2, 4), "rate": np.array(16000)})
    assert [value.name for value in result.model.graph.inputs] == ["x"]
    assert ops(result.model) == ["Gather", "Mul"]
    assert result.manifest.verification.verified
    assert 'input "order" is [3, 0]' in result.manifest.preconditions


def test_the_runtime_takes_a_feed_with_or_without_them(folder):
    model, x = trtc.load(folder, "onnxruntime"), floats(3, 4)
    expected = run(MODEL, x=x, rate=16000, flag=[True], order=[3, 0], gain=np.float32(0.1))
    for feed in ({"x": x}, {"x": x, **VALUES}, {"x": x, "rate": np.array(16000)}):
        assert_same(list(model.run(feed).values()), expected)


def test_another_value_is_refused(folder):
    with pytest.raises(UsageError, match=r'"rate" was frozen to 16000.*8000'):
        trtc.load(folder, "onnxruntime").run({"x": floats(3, 4), "rate": 8000})
    with pytest.raises(UsageError, match="frozen"):
        trtc.check(MODEL, "orin", fix_inputs=VALUES, inputs={"x": floats(2, 4), "rate": np.array(8000)})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("rat=1", 'no input "rat".*rate'),
        ("rate", "NAME=VALUE"),
        ("rate=fast", "NAME=VALUE"),
        ("rate=1.5", "cannot hold"),
        ("rate=99999999999999999999", "cannot hold"),
        ("rate=null", "cannot hold"),
        ("flag=2", "cannot hold"),
        ("gain=1e60", "cannot hold"),
        ("order=[[1],2]", "cannot hold"),
        ("order=1,2,3", "shape"),
        ("rate=", "shape"),
        (["rate=1", "rate=2"], "twice"),
    ],
)
def test_bad_values(given, message):
    with pytest.raises(UsageError, match=message):
        trtc.check(MODEL, "orin", fix_inputs=given)
