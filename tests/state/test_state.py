"""`--state`: finding the pairs, and when a cache gets a fixed capacity."""

import re

import numpy as np
import pytest

import trtc
from state_support import MASKS, WEIGH, assert_follows, decoder, empty_caches, lstm, tokens
from support import assert_same, floats, parse, run, saved_and_loaded
from trtc.cli import main
from trtc.errors import UsageError, VerificationError
from trtc.runtime.manifest import StatePair
from trtc.support.compare import Difference

DECAY = "g (float[1, 4] x, float[1, 4] old) => (float[1, 4] y, float[1, 4] kept) { kept = Add(x, old)  y = Tanh(kept) }"
WINDOW = """g (float[1, 1, n] x, float[1, 1, 2] old) => (float[1, 1, n] y, float[1, 1, 2] kept)
    <int64[1] from = {-2}, int64[1] to = {9223372036854775807}, int64[1] axis = {2}, float[1, 1, 3] w = {1, 2, 3}> {
    all = Concat<axis=2>(old, x)  y = Conv(all, w)  kept = Slice(all, from, to, axis) }"""


@pytest.mark.parametrize("mask", MASKS)
def test_a_cache_gets_a_fixed_capacity(mask, tmp_path):
    result = trtc.compile(model := decoder(mask), "orin", state=True, capacity=12, batch="1:1:2")
    state, (stage,) = result.manifest.state, result.manifest.stages
    assert (state.why_growing, state.capacity, state.masks, result.manifest.format) == (None, 12, {"mask": 1}, 3)
    assert state.pairs == [StatePair("k", "keys", 1), StatePair("v", "values", 1)]
    assert [(each.min[1], each.max[1]) for each in stage.inputs[0].extents] == [(1, 12), (1, 1)]
    assert not any(each.values for each in stage.inputs)
    assert "a session agrees with the original over 5 steps" in result.manifest.verification.detail
    session = saved_and_loaded(result, tmp_path).session()
    for counts in [(4, 1, 1, 3, 1, 2), (1, 1, 10), (12,)]:
        session.reset()
        assert_follows(session, model, tokens(*counts, batch=2), empty_caches(2))


@pytest.mark.parametrize(
    ("weigh", "reason"),
    [
        ("mean = ReduceMean<axes=[2]>(scores)  weights = Sub(scores, mean)", "ReduceMean.*reads across the tokens"),
        ("weights = LpNormalization<axis=-1>(scores)", "reads across the tokens"),
        (
            "last = Slice(scores, minus2, far, at2)  peak = ReduceMax<axes=[2]>(last)  weights = Sub(scores, peak)",
            "Slice",
        ),
    ],
)
def test_a_cache_that_padding_would_disturb_grows(weigh, reason, tmp_path):
    result = trtc.compile(
        model := decoder(
            weigh=f"plain = Softmax(masked)  {weigh.replace('weights', 'extra')}  weights = Add(plain, extra)"
        ),
        "orin",
        state=True,
    )
    assert result.manifest.state.capacity is None and re.search(reason, result.manifest.state.why_growing)
    assert_follows(saved_and_loaded(result, tmp_path).session(), model, tokens(3, 1, 1), empty_caches())


def test_weights_that_are_not_zero_in_the_padding_are_made_so(tmp_path):
    model = decoder(weigh="weights = Sigmoid(masked)")
    model.graph.node[-1].input[1] = "shifted"
    model.graph.node.insert(len(model.graph.node) - 1, parse("g () => () { shifted = Exp(values) }").graph.node[0])
    result = trtc.compile(model, "orin", state=True, verify=False)
    assert result.manifest.state.capacity
    assert_follows(saved_and_loaded(result, tmp_path).session(), model, tokens(3, 1, 1), empty_caches())


def test_a_wrong_rewrite_fails_the_steps(monkeypatch):
    monkeypatch.setattr("trtc.state.fixed_cache._Copy.filled", lambda self, value, axis, neutral: self[value])
    with pytest.raises(VerificationError, match=r'in step 1 of a session: output "y"'):
        trtc.compile(decoder(weigh=WEIGH), "orin", state=True)


def test_the_capacity_keeps_to_the_table_of_positions():
    def capacity(**settings):
        return trtc.compile(decoder(), "orin", state=True, verify=False, **settings).manifest.state.capacity

    assert (capacity(), capacity(dims={"past": "0:4:15"})) == (24, 16)
    with pytest.raises(UsageError, match="positions for 24 tokens, and not for 25"):
        capacity(capacity=25)
    with pytest.raises(UsageError, match="may have 20 tokens, and the cache has room for 8"):
        capacity(capacity=8, dims={"tokens": "1:20"})


def test_a_fixed_number_of_tokens_needs_one_profile(tmp_path):
    result = trtc.compile(model := decoder(), "orin", state=True, dims={"tokens": 1})
    assert result.manifest.state.step == 1 and not result.manifest.stages[0].inputs[0].further_profiles
    assert_follows(saved_and_loaded(result, tmp_path).session(), model, tokens(1, 1, 1), empty_caches())


def test_recurrent_and_streaming_state_is_found(tmp_path):
    result = trtc.compile(model := lstm(), "orin", state=True)
    assert result.manifest.state.pairs == [StatePair("h0", "h"), StatePair("c0", "c")] and result.manifest.format == 1
    feeds = [{"x": floats(steps, 2, 3, seed=steps)} for steps in (1, 3, 2)]
    zeros = dict.fromkeys(["h0", "c0"], np.zeros((1, 2, 4), np.float32))
    assert_follows(saved_and_loaded(result, tmp_path / "lstm").session(), model, feeds, zeros)
    result = trtc.compile(model := parse(WINDOW), "orin", state=True)
    feeds, zeros = [{"x": floats(1, 1, n, seed=n)} for n in (1, 5, 2)], {"old": np.zeros((1, 1, 2), np.float32)}
    assert_follows(saved_and_loaded(result, tmp_path / "window").session(), model, feeds, zeros)


@pytest.mark.parametrize("state", ["old=kept", ["o*=kept"], {"old": "kept"}])
def test_pairs_by_name(state):
    assert trtc.compile(parse(DECAY), "orin", state=state).manifest.state.pairs == [StatePair("old", "kept")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": True}, "the graph does not show which outputs feed the next call"),
        ({"state": "old"}, 'cannot read "old"'),
        ({"state": "olt=kept"}, 'no input "olt"; did you mean "old"'),
        ({"state": "old=z"}, 'no output "z"'),
        ({"state": "*=kept"}, '"kept" is in more than one pair'),
        ({"state": "old=kept", "capacity": 8}, "this model's state does not"),
        ({"capacity": 8}, "--capacity goes with --state"),
    ],
)
def test_bad_requests(settings, message):
    with pytest.raises(UsageError, match=message):
        trtc.compile(parse(DECAY), "orin", **settings)


def test_a_pair_must_have_one_shape():
    with pytest.raises(UsageError, match=r'"y" is float32\[.*so it cannot feed "h0"'):
        trtc.compile(lstm(), "orin", state="h0=y")


def test_the_command_line_takes_the_original_feed(tmp_path, capsys):
    (path := tmp_path / "decoder.onnx").write_bytes((model := decoder()).SerializeToString())
    feed = list(tokens(3, 2))[1] | {"k": floats(1, 3, 8), "v": floats(1, 3, 8, seed=1)}
    np.savez(tmp_path / "feed.npz", **feed)
    out, inputs = str(tmp_path / "out"), ["--inputs", str(tmp_path / "feed.npz")]
    assert main(["compile", str(path), "-t", "orin", "--state", "--capacity", "9", "-o", out, *inputs]) == 0
    assert "the caches hold 9 tokens" in capsys.readouterr().out
    assert trtc.load(out, "onnxruntime").manifest.source.path == str(path.resolve())
    assert main(["run", out, *inputs, "--backend", "onnxruntime", "-o", str(tmp_path / "result.npz")]) == 0
    assert_same(list(np.load(tmp_path / "result.npz").values()), run(model, **feed))


CELL = """g (float[n, 3] x, float[m, 4] old) => (float[n, 1] y, float[m, 4] kept) {
    mixed = MatMul(x, w)  sum = Add(mixed, old)  kept = Tanh(sum)  y = ReduceMax<axes=[1]>(kept) }"""


def test_a_decomposed_cell_is_found_if_the_shapes_leave_no_choice(tmp_path):
    result = trtc.compile(model := parse(CELL, 17, w=floats(3, 4)), "orin", state=True)
    feeds, zeros = [{"x": floats(3, 3, seed=seed)} for seed in range(3)], {"old": np.zeros((3, 4), np.float32)}
    assert_follows(saved_and_loaded(result, tmp_path).session(), model, feeds, zeros)


def test_a_size_that_no_input_gives_is_not_guessed(tmp_path):
    graph = "g (float[n] x, float[m] old) => (float[n] y, float[m] kept) { y = Neg(x)  kept = Abs(old) }"
    session = saved_and_loaded(trtc.compile(parse(graph), "orin", state="old=kept"), tmp_path).session()
    with pytest.raises(UsageError, match='no input says how long "m" is in "old"'):
        session.run({"x": floats(2)})


def test_the_attention_operator_gets_a_fixed_capacity():
    graph = """g (float[1, 2, s, 4] q, float[1, 2, p, 4] k, float[1, 2, p, 4] v)
        => (float[1, 2, s, 4] y, float[1, 2, t, 4] keys, float[1, 2, t, 4] values) {
        n = Neg(q)  r = Relu(q)  y, keys, values = Attention<is_causal=1>(q, n, r, , k, v) }"""
    manifest = trtc.compile(parse(graph, 23), "orin", state=True, capacity=9).manifest
    assert manifest.state.capacity == 9 and "over 5 steps" in manifest.verification.detail


def test_a_model_that_magnifies_rounding_is_compared_in_pieces(monkeypatch):
    drift = Difference(False, 2e-4, "in step 2 of a session")
    monkeypatch.setattr("trtc.compiler.state.compare_session", lambda *_: drift)
    found = trtc.compile(decoder(), "orin", state=True).manifest.verification
    assert found.level == "piecewise" and found.detail.endswith("over 5 steps, in pieces")
    with pytest.raises(VerificationError, match="--require end_to_end: a session reached only the level piecewise"):
        trtc.compile(decoder(), "orin", state=True, require="end_to_end")
