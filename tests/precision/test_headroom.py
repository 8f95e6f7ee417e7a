"""An input that would overflow a tensor in fp16 is refused, and the engine does no more work for that."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, ops, parse, run, saved_and_loaded
from trtc.errors import UsageError
from trtc.onnx_io.save import to_proto
from trtc.runtime.host import Evaluated

WEIGHTS = {"w": 3 * floats(8, 3, 3, 3), "v": 3 * floats(8, 8, 3, 3), "m": floats(64, 64), "ones": np.ones(64, "f4")}
IMAGE, ROWS = "g (float[1, 3, 16, 16] x) => (float[] y)", "g (float[4, 64] x) => (float[] y)"
CONVS = "h = Conv({}, w)  a = Relu(h)  y = Conv(a, v)"


def narrowed(graph, settings=None, **weights):
    model = parse(graph, **WEIGHTS | weights)
    return model, trtc.compile(model, "orin", precision="fp16", **settings or {})


def assert_right_in_true_fp16(model, result, loaded, **feed):
    """onnxruntime's CPU provider computes fp16 nodes in float32, which hides an overflow."""
    loaded.run(feed)
    assert_same(list(Evaluated(to_proto(result.model)).run(feed).values()), run(model, **feed), 2e-2)


def pixels(*shape):
    return np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("graph", "dtype"),
    [
        (f"{IMAGE} {{ {CONVS.format('x')} }}", np.float32),
        (f"{ROWS} {{ h = MatMul(x, m)  t = Transpose(h)  y = MatMul(h, t) }}", np.float32),
        (f"{ROWS} {{ h = MatMul(x, m)  s = Mul(h, h)  o = MatMul(s, m)  y = Softmax(o) }}", np.float32),
        ("g (int32[4, 64] x) => (float[] y) { f = Cast<to=1>(x)  h = MatMul(f, m)  y = MatMul(h, m) }", np.int32),
    ],
)
def test_every_input_is_answered_rightly_or_refused(graph, dtype, tmp_path):
    _, result = narrowed(graph, {"verify": False})
    loaded, (described,) = saved_and_loaded(result, tmp_path), result.manifest.inputs
    assert result.manifest.accuracy.fp16_layers and any(
        "fp16 may overflow" in x for x in result.diagnosis.preconditions
    )
    most = described.range.max
    for x in (pixels(*described.shape) / 255 * most, np.full(described.shape, -most)):
        loaded.run({"x": x.astype(dtype)})
        assert np.isfinite(Evaluated(to_proto(result.model)).run({"x": x.astype(dtype)})["y"]).all()
    with pytest.raises(UsageError, match=r'(?s)"x" holds .* fp16 may overflow.*--inputs'):
        loaded.run({"x": np.full(described.shape, most + 1, dtype)})
    # The range is not far short of the truth.
    loud = (np.sign(floats(*described.shape)) * 8 * most).astype(dtype)
    assert not np.isfinite(Evaluated(to_proto(result.model)).run({"x": loud})["y"]).all()


def test_giving_the_refused_input_makes_it_right(tmp_path):
    x, graph = pixels(1, 3, 16, 16), f"{IMAGE} {{ {CONVS.format('x')} }}"
    _, plain = narrowed(graph)
    assert ops(plain.model) == ["Cast", "Conv", "Relu", "Conv", "Cast"]
    with pytest.raises(UsageError, match="fp16 may overflow"):
        saved_and_loaded(plain, tmp_path).run({"x": x})
    model, result = narrowed(graph, {"inputs": [{"x": x}]})
    assert_right_in_true_fp16(model, result, saved_and_loaded(result, tmp_path), x=x)


def test_pixels_pass_where_the_headroom_is_large(tmp_path):
    model, result = narrowed(f"{IMAGE} {{ {CONVS.format('x')} }}", w=WEIGHTS["w"] / 15, v=WEIGHTS["v"] / 25)
    assert_right_in_true_fp16(model, result, saved_and_loaded(result, tmp_path), x=pixels(1, 3, 16, 16))


@pytest.mark.parametrize("first", ["n = LayerNormalization(x, ones)", "n = Tanh(x)", "n = Clip(x, lo, hi)"])
def test_an_input_that_is_normalized_first_can_be_of_any_size(first, tmp_path):
    graph = f"g (float[4, 64] x, float[4, 64] z) => (float[] y) {{ {first}  s = Add(n, z)  y = MatMul(s, m) }}"
    model, result = narrowed(graph, lo=np.float32(-3), hi=np.float32(3))
    assert [each.range is None for each in result.manifest.inputs] == [True, False]
    feed = {"x": floats(4, 64) * 1e7, "z": floats(4, 64)}
    assert_right_in_true_fp16(model, result, saved_and_loaded(result, tmp_path), **feed)


def test_token_ids_get_no_range_of_fp16():
    _, result = narrowed("g (int32[n] x) => (float[n, 64] y) { e = Gather(m, x)  y = MatMul(e, m) }")
    assert result.manifest.accuracy.fp16_layers == 1 and result.manifest.inputs[0].range is None


def test_a_sum_that_an_offset_would_overflow_stays_in_float32(tmp_path):
    """Noise cancels in it, and an input that is no larger but all positive does not."""
    model, result = narrowed("g (float[4, 4096] x) => (float[] y) { y = MatMul(x, k) }", k=np.full((4096, 8), 9, "f4"))
    assert_right_in_true_fp16(model, result, saved_and_loaded(result, tmp_path), x=np.full((4, 4096), 3, "f4"))


def test_an_output_may_hold_a_mask_beside_what_fp16_computed(tmp_path):
    graph = f"{ROWS} {{ h = MatMul(x, m)  keep = Greater(x, lo)  y = Where(keep, h, masked) }}"
    model, result = narrowed(graph, lo=np.float32(0), masked=np.float32(-np.inf))
    assert result.manifest.accuracy.fp16_layers == 1
    assert_right_in_true_fp16(model, result, saved_and_loaded(result, tmp_path), x=floats(4, 64))


def test_an_overflow_within_the_range_is_caught_at_the_output(tmp_path):
    k = floats(4096, 8)
    _, result = narrowed("g (float[1, 4096] x) => (float[] y) { y = MatMul(x, k) }", k=k)
    loaded, aligned = saved_and_loaded(result, tmp_path), np.sign(k[:, :1].T)
    with pytest.raises(UsageError, match='fp16 has overflowed: output "y"'):
        loaded.run({"x": aligned * np.float32(result.manifest.inputs[0].range.max)})
    assert np.isnan(loaded.run({"x": aligned * np.float32(np.nan)})["y"]).all()


def test_an_overflow_is_refused_where_it_reaches_a_float32_output_as_nan(tmp_path):
    _, result = narrowed(
        f"{ROWS} {{ h = MatMul(x, m)  y = LayerNormalization(h, ones) }}", {"fp32_nodes": "LayerNormalization"}
    )
    loaded, (x,) = saved_and_loaded(result, tmp_path), result.manifest.inputs
    loaded.runners[0].run = lambda feed, profile: Evaluated(to_proto(result.model)).run(feed)
    with pytest.raises(UsageError, match='fp16 has overflowed: output "y" holds nan'):
        loaded.run({"x": np.sign(WEIGHTS["m"].T[:4]) * np.float32(x.range.max)})


def test_an_output_that_is_often_nan_is_not_taken_for_an_overflow(tmp_path):
    _, result = narrowed(
        f"{ROWS} {{ h = MatMul(x, m)  y = Log(h) }}", {"verify": False, "inputs": {"x": floats(4, 64)}}
    )
    assert np.isnan(saved_and_loaded(result, tmp_path).run({"x": floats(4, 64)})["y"]).any()
