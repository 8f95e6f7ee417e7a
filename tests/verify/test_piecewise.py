"""A model that magnifies rounding is compared at the tensors that it shares with the result."""

import numpy as np
import pytest

import trtc
from support import floats, ops, parse
from trtc.rewrite.patterns import simplify

pytestmark = pytest.mark.usefixtures("as_if_shipped")

# A vocoder's harmonic source: LayerNormalization is spelled out for orin, and the phase magnifies how that rounds.
SOURCE = """g (float[1, 64] x) => (float[1, 64] y) <int64 one = {1}, float turns = {100000.0}> {
    pitch = LayerNormalization(x, w)  steps = Abs(pitch)  sum = CumSum(steps, one)  phase = Mul(sum, turns)
    wave = Sin(phase)  y = Softsign(wave) }"""


def source():
    return parse(SOURCE, w=np.full(64, 1.1, np.float32))


def test_a_model_that_magnifies_rounding_is_verified_in_pieces():
    verification = trtc.compile(source(), "orin").manifest.verification
    assert verification.level == "piecewise" and "cut at 1 inner tensor," in verification.detail
    assert verification.largest_error > 0.01  # that of the outputs, from end to end


def test_a_later_stage_carries_on_from_the_originals_tensor_too():
    graph = """g (float[1, 64] x) => (float[1, ?] y)
        <int64 zero = {0}, int64 one = {1}, float turns = {100000.0}, float most = {20.0}> {
        pitch = LayerNormalization(x, w)  steps = Abs(pitch)  top = ReduceMax<keepdims=0>(steps)
        scaled = Mul(top, most)  frames = Cast<to=7>(scaled)  r = Range(zero, frames, one)  i = Mod(r, bins)
        long = Gather<axis=1>(steps, i)  sum = CumSum(long, one)  phase = Mul(sum, turns)  y = Sin(phase) }"""
    result = trtc.compile(parse(graph, w=np.full(64, 1.1, np.float32), bins=np.int64(64)), "orin")
    assert len(result.stages) == 2 and result.manifest.verification.level == "piecewise"


@pytest.mark.parametrize("op", ["Abs", "Softsign"])
def test_a_wrong_rule_on_either_side_is_still_found(op):
    @simplify(op)
    def wrong(b, node):
        return b.Tanh(node.inputs[0])

    with pytest.raises(trtc.VerificationError):
        trtc.compile(source(), "orin", rules=[wrong])


def recurrent():
    graph = """g (float[30, 1, 16] x) => (float[30, 1, 1, 16] y) {
        normal = LayerNormalization(x, gain)  steps = Softsign(normal)  y = RNN<hidden_size=16>(steps, w, r) }"""
    return parse(graph, gain=np.full(16, 1.1, np.float32), w=floats(1, 16, 16) / 9, r=floats(1, 16, 16, seed=1) * 2)


def test_a_recurrent_layer_starts_from_the_originals_tensor():
    assert trtc.compile(recurrent(), "orin").manifest.verification.level == "piecewise"


@pytest.mark.parametrize("op", ["Softsign", "RNN"])
def test_a_wrong_rule_at_or_before_a_recurrent_layer_is_still_found(op):
    @simplify(op)
    def wrong(b, node):
        return b.reshape(b.Tanh(node.inputs[0]), b.shape(node.outputs[0]))

    with pytest.raises(trtc.VerificationError):
        trtc.compile(recurrent(), "orin", rules=[wrong])


def deep(blocks=24):
    """No block magnifies an error much, but together they do."""
    steps = " ".join(
        f"n{i} = LayerNormalization(h{i}, gain)  a{i} = Softsign(n{i})  p{i} = Mul(a{i}, turns)  s{i} = Sin(p{i})"
        f"  m{i} = MatMul(s{i}, w{i})  h{i + 1} = Add(h{i}, m{i})"
        for i in range(blocks)
    )
    graph = f"g (float[8, 16] h0) => (float[8, 16] y) {{ {steps}  y = LayerNormalization(h{blocks}, gain) }}"
    weights = {f"w{i}": floats(16, 16, seed=i) for i in range(blocks)}
    return parse(graph, gain=np.full(16, 1.1, np.float32), turns=np.float32(12), **weights)


def test_a_deep_network_is_verified_block_by_block():
    verification = trtc.compile(deep(), "orin").manifest.verification
    assert verification.level == "piecewise" and "24 inner tensors" in verification.detail


def test_a_large_trial_is_cut_at_as_many_tensors_as_fit_in_memory(monkeypatch):
    monkeypatch.setattr("trtc.verify.piecewise.MOST_ELEMENTS", 23 * 8 * 16)
    verification = trtc.compile(deep(), "orin").manifest.verification
    assert verification.level == "piecewise" and "23 inner tensors" in verification.detail


def test_a_freed_batch_is_verified_block_by_block_too():
    model = deep()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    detail = trtc.compile(model, "orin", batch="1:2:4").manifest.verification.detail
    assert "stacked" in detail and "in pieces" in detail


def test_a_slightly_wrong_rule_in_one_block_is_still_found():
    @simplify("Softsign")
    def wrong(b, node):
        (x,) = node.inputs
        return b.Div(x, b.Add(b.Abs(x), 1.001)) if node.outputs[0].name == "a9" else None

    with pytest.raises(trtc.VerificationError, match=r'(?s)first, tensor "a9" is off.*rule wrong, at Softsign "a9"'):
        trtc.compile(deep(), "orin", rules=[wrong])


def test_shrinking_by_a_whole_factor_stays_a_resize():
    model = parse("""g (float[1, 2, n] x) => (float[1, 2, n] y)
        <float[3] up = {1, 1, 300}, float[3] down = {1, 1, 0.0033333334}> {
        long = Resize(x, , up)  wave = Sin(long)  y = Resize<mode="linear">(wave, , down) }""")
    result = trtc.compile(model, "rtx")
    assert ops(result.model).count("Resize") == 2
    assert result.manifest.outputs[0].shape == [1, 2, "n"]


def test_a_resize_after_a_recurrent_layer_builds_on_rtx(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    graph = """g (float[n, 1, 4] x) => (float[1, 4, ?] y) <float[3] twice = {1, 1, 2}, int64[1] one = {1}> {
        h = LSTM<hidden_size=4>(x, w, w)  s = Squeeze(h, one)  t = Transpose<perm=[1, 2, 0]>(s)  y = Resize(t, , twice) }"""
    manifest = trtc.compile(parse(graph, w=floats(1, 16, 4)), "rtx").save(tmp_path / "out", engines=True)
    assert manifest.verification.verified and manifest.stages[0].engine
