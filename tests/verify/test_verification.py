"""Verification where the reference needs care, and failures that are not the compiler's."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, ops, parse, run, verified
from trtc.reference.with_kernels import load_standard
from trtc.rewrite.patterns import simplify
from trtc.runtime.host import Reference

pytestmark = pytest.mark.usefixtures("as_if_shipped")


def test_a_row_that_is_all_padding_attends_evenly():
    graph = """g (float[1, 1, 2, 2] q, float[1, 1, 3, 2] k, float[1, 1, 2, 3] mask) => (float[1, 1, 2, 2] y) {
        y = Attention(q, k, k, mask) }"""
    lowest = np.finfo(np.float32).min
    feed = {"q": floats(1, 1, 2, 2), "k": floats(1, 1, 3, 2), "mask": np.float32([[[[lowest] * 3, [0, lowest, 0]]]])}
    result = verified(parse(graph, opset=23), inputs=feed)
    np.testing.assert_allclose(run(result.model, **feed)[0][0, 0, 0], feed["k"][0, 0].mean(0), rtol=1e-5)


def test_an_infinite_scale_is_named():
    @simplify("Relu")
    def other_answer(b, node):
        return b.Abs(node.inputs[0])

    graph = "g (float[8] x) => (float[8] y, uint8[8] q) { y = Relu(x)  q = QuantizeLinear(x, scale) }"
    with pytest.raises(trtc.VerificationError, match='"q" is quantized with a scale that is not finite'):
        trtc.compile(parse(graph, scale=np.float32("inf")), "orin", rules=[other_answer])


def test_a_fault_of_onnxruntime_is_not_called_ours(monkeypatch):
    run = Reference.run

    def wrong_on_the_original(self, feed):
        is_faulty = self.runtime == "onnxruntime" and self._session.get_modelmeta().producer_name == "exporter"
        return {name: array + is_faulty for name, array in run(self, feed).items()}

    monkeypatch.setattr(Reference, "run", wrong_on_the_original)
    model = parse("g (float[8] x) => (float[8] y) { y = Relu(x) }")
    model.producer_name = "exporter"
    with pytest.raises(trtc.VerificationError, match="matches the original in ONNX's reference evaluator"):
        trtc.compile(model, "orin")


def test_only_the_node_that_onnxruntime_lacks_goes_to_the_evaluator(monkeypatch):
    graph = """g (float[n, 4] x) => (float[n, 4] y, float[n, 4] a) {
        a = Abs(x)  wide = Cast<to=11>(a)  t = Asinh(wide)  narrow = Cast<to=1>(t)  y = Add(narrow, a) }"""
    evaluated, evaluate = [], Reference._evaluate
    monkeypatch.setattr(Reference, "_evaluate", lambda self, part: (evaluated.append(ops(part)), evaluate(self, part)))
    found = load_standard(parse(graph), 1).run({"x": (x := floats(3, 4))})
    assert_same(list(found.values()), [np.arcsinh(abs(x)) + abs(x), abs(x)])
    assert evaluated == [["Asinh"]]
    assert "in onnxruntime and ONNX's reference evaluator" in verified(parse(graph)).manifest.verification.detail


def test_heavy_weights_are_verified_with_or_without_room_for_a_copy(monkeypatch, tmp_path):
    monkeypatch.setattr("trtc.reference.running._MOST_IN_MEMORY", 1000)
    model = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    for folder in (tmp_path, tmp_path / "missing"):
        monkeypatch.setattr("tempfile.tempdir", str(folder))
        verified(model)


def off_by_a_little(op):
    @simplify(op)
    def wrong(b, node):
        return b.Mul(b.Sin(b.Add(node.inputs[0], np.pi / 2)), 1.05)

    return wrong


ROTARY = parse(
    """g (float16[64] x) => (float16[64] y) {
        angle = Mul(x, turns)  row = Transpose(angle)  same = Cast<to = 10>(row)  wave = Cos(same)  y = Mul(wave, x) }""",
    turns=np.float16(777),
)


def test_float16_that_onnxruntime_rounds_elsewhere_is_compared_in_pieces():
    verified(ROTARY, level="piecewise")
    with pytest.raises(trtc.VerificationError):
        trtc.compile(ROTARY, "orin", rules=[off_by_a_little("Cos")])


def test_ties_tipped_by_a_spelled_out_layer_need_no_allowance():
    model = parse(
        """g (float[512, 256] x) => (float[512, 256] y) {
            normal = LayerNormalization(x, gain)  q = QuantizeLinear(normal, step)  y = DequantizeLinear(q, step) }""",
        gain=np.linspace(1, 2, 256, dtype=np.float32),
        step=np.float32(0.01),
    )
    assert verified(model, level="piecewise").manifest.verification.largest_error > 1e-3


def test_a_float16_attention_with_every_key_masked_attends_evenly():
    graph = """g (float16[1, 3, 8] x, int32[1, 3] mask) => (float16[1, 3, 8] y) {
        y = com.microsoft.Attention<num_heads = 2, mask_filter_value = -3.4e38>(x, w, b, mask) }"""
    model = parse(graph, domains=["com.microsoft"], w=np.float16(floats(8, 24) / 3), b=np.float16(floats(24)))
    verified(model, inputs={"x": np.float16(floats(1, 3, 8)), "mask": np.zeros((1, 3), np.int32)})
