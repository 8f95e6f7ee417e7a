"""An original that is invalid, or that onnxruntime cannot run, is called that, with the node and the cause."""

import numpy as np
import onnx
import pytest

import trtc
from support import floats, parse
from trtc.cli import main
from trtc.errors import UsageError
from trtc.pipeline.diagnosis import IllegalModel

IN_A_BRANCH = "y = If(c) <then_branch = a () => (t) {t = Neg(x)}, else_branch = b () => (e) {e = Mul(x, k)}>"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("z = Sqrt(k)  y = Neg(z)", r'Sqrt "z": .*unsupported type.*\n  its inputs are int64\[3\]'),
        ("[sum] y = Add(x, k)", 'Add "sum": B has inconsistent type'),
        ("y = MatMul(x, w)", r'MatMul "y": Incompatible.*\n  its inputs are float32\[n, 3\], float32\[99, 99\]'),
        ("y = Softmax<axis=4>(x)", "Softmax \"y\": 'axis' must be in"),
        (IN_A_BRANCH, 'Mul "e": B has inconsistent type'),
        ('y = Resize<mode="area">(x, , , k)', 'Resize "y" cannot have mode="area"'),
    ],
)
def test_an_invalid_node_is_named(body, message):
    model = parse(f"g (float[n, 3] x, int64[3] k, bool c) => (y) {{{body}}}", w=floats(99, 99))
    with pytest.raises(UsageError, match=f"the model is not valid ONNX: {message}") as raised:
        trtc.compile(model, "orin")
    assert "--rules" not in str(raised.value)


def test_check_calls_it_invalid_too(tmp_path, capsys):
    onnx.save(parse("g (bool[n] x) => (y) {y = Add(x, x)}"), tmp_path / "bad.onnx")
    assert main(["check", str(tmp_path / "bad.onnx"), "--target", "orin"]) == 2
    assert 'bad.onnx is not valid ONNX: Add "y"' in capsys.readouterr().err


def test_without_verification_mixed_floats_still_compile():
    model = parse("g (float[n, 3] x, float16[3, 3] w) => (y) {y = MatMul(x, w)}")
    assert not trtc.compile(model, "orin", verify=False).manifest.verification.verified


def test_a_stale_declaration_is_no_reason_to_refuse():
    found = trtc.compile(parse("g (float[n, 3] x) => (int64[n, 3] y) {y = Relu(x)}"), "orin").manifest.verification
    assert not found.verified and "does not match expected type" in found.detail


def test_a_node_that_fails_when_it_runs_is_named():
    model = parse("g (float[2, 3] x) => (y) <int64[2] s = {4, 2}> {y = Reshape(x, s)}")
    cause = 'onnxruntime fails at Reshape "y": The input tensor cannot be reshaped'
    assert cause in trtc.compile(model, "orin").manifest.verification.detail
    with pytest.raises(UsageError, match=cause):
        trtc.compile(model, "orin", inputs={"x": floats(2, 3)})


@pytest.mark.parametrize(
    ("row", "advice"), [(7, 'onnxruntime fails at Gather "z": indices element out'), (1, "--rules")]
)
def test_a_failure_of_the_original_takes_the_place_of_the_advice_to_write_a_rule(row, advice):
    model = parse("g (float[3, n, n] x) => (y) {z = Gather(x, row)  y = Det(z)}", row=np.int64(row))
    with pytest.raises(IllegalModel, match=f"help: .*{advice}"):
        trtc.compile(model, "orin")
