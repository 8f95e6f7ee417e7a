"""Tokens and positions past their tables, and `--state` in INT8."""

import numpy as np
import onnx.utils
import onnx_ir as ir
import pytest

import trtc
from fake_gpu import load_on_fake_gpu
from state_support import CONSTANTS, assert_follows, decoder as masked_decoder, empty_caches, tokens
from support import floats, parse, saved_and_loaded
from trtc.errors import UsageError
from trtc.runtime.capacity import padded_feed
from trtc.runtime.host import Reference

ROWS = 24
PLACED = {
    "learned": "placed = Gather(table, places)",
    "offset": "later = Add(places, one)  placed = Gather(table, later)",
    "cut": "cut = Slice(table, at0, total1, at0)  placed = Gather(cut, places)",
}


def decoder(placed=PLACED["learned"], weigh="weights = Softmax<axis=-1>(scores)", width=8):
    """Its positions are an input."""
    return parse(
        f"""g (int64[batch, tokens] ids, int64[batch, tokens] places,
               float[batch, past, {width}] k, float[batch, past, {width}] v)
            => (float[batch, tokens, {width}] y, float[batch, all, {width}] keys, float[batch, all, {width}] values)
            {CONSTANTS} {{
        past1 = Shape<start=1, end=2>(k)  new1 = Shape<start=1, end=2>(ids)  total1 = Add(past1, new1)
        words = Gather(vocabulary, ids)  {placed}  x = Add(words, placed)
        new_k = MatMul(x, wk)  new_v = MatMul(x, wv)  keys = Concat<axis=1>(k, new_k)  values = Concat<axis=1>(v, new_v)
        turned = Transpose<perm=[0, 2, 1]>(keys)  scores = MatMul(x, turned)  {weigh}  y = MatMul(weights, values) }}""",
        17,
        vocabulary=floats(20, width) / 2,
        table=floats(ROWS, width, seed=1) / 2,
        wk=floats(width, width, seed=2) / width,
        wv=floats(width, width, seed=3) / width,
    )


def step(ids, places):
    return {"ids": np.array([ids]), "places": np.array([places])}


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize(("kind", "last"), [("learned", ROWS - 1), ("offset", ROWS - 2)])
def test_a_position_or_token_past_its_table_is_refused_before_the_engine_runs(kind, last, target, tmp_path):
    model = decoder(PLACED[kind])
    trtc.compile(model, target, state=True, capacity=16).save(tmp_path / "out")
    session = load_on_fake_gpu(tmp_path / "out").session()
    state = assert_follows(session, model, [step([3, 19], [0, last])], empty_caches())
    with pytest.raises(UsageError, match=f'"places" holds {last + 1}.* outside the table'):
        session.run(step([3], [last + 1]))
    with pytest.raises(UsageError, match=r'"ids" holds 20.* outside the table'):
        session.run(step([20], [2]))
    assert_follows(session, model, [step([4], [2])], state)


def test_so_it_is_beside_a_cache_that_grows(tmp_path):
    model = decoder(weigh="mean = ReduceMean<axes=[2]>(scores)  weights = Sub(scores, mean)")
    loaded = saved_and_loaded(trtc.compile(model, "orin", state=True), tmp_path)
    assert loaded.manifest.state.why_growing
    with pytest.raises(UsageError, match="outside the table"):
        loaded.session().run(step([3], [ROWS]))


def test_a_table_that_is_cut_to_the_tokens_so_far_gets_a_flag(tmp_path):
    model = decoder(PLACED["cut"])
    compiled = trtc.compile(model, "orin", state=True)
    assert_follows(saved_and_loaded(compiled, tmp_path).session(), model, [step([3, 4], [0, 1])], empty_caches())
    # onnxruntime's own Gather refuses the index, so the flag is read from the graph without it.
    (flag,), network = compiled.manifest.stages[0].flags, compiled.stages[0]
    whole = onnx.shape_inference.infer_shapes(ir.to_proto(network))
    alone = Reference(onnx.utils.Extractor(whole).extract_model([x.name for x in whole.graph.input], [flag.name]))
    manifest, caches = compiled.manifest, dict.fromkeys("kv", floats(1, 2, 8))
    feeds = (padded_feed(manifest.state, manifest.inputs, step([3], [at]) | caches) for at in (0, 2, 3, 9))
    assert [bool(alone.run(each)[flag.name].any()) for each in feeds] == [False, False, True, True]


def sessions(model, count, seed):
    """Feeds of the original, each with the caches that the step before gave."""
    random, original = np.random.default_rng(seed), Reference(model, threads=1)
    for _ in range(count):
        state, past = dict.fromkeys("kv", np.zeros((1, 0, 64), np.float32)), 0
        for new in (5, 1, 1):
            yield (feed := step(random.integers(0, 20, new), range(past, past := past + new)) | state)
            state = dict(zip("kv", list(original.run(feed).values())[1:]))


def test_int8_calibrates_on_the_feeds_of_the_original(tmp_path):
    model = decoder(width=64)
    compiled = trtc.compile(model, "orin", state=True, capacity=16, precision="int8", calibrate=sessions(model, 8, 0))
    assert compiled.manifest.state.capacity == 16 and compiled.manifest.accuracy.int8.multiply_adds > 0.5
    feeds = [{name: each[name] for name in ("ids", "places")} for each in sessions(model, 1, 1)]
    empty = dict.fromkeys("kv", np.zeros((1, 0, 64), np.float32))
    assert_follows(saved_and_loaded(compiled, tmp_path).session(), model, feeds, empty, 0.05)
    with pytest.raises(UsageError, match='--calibrate: feed 0: input "k" is missing'):
        trtc.compile(model, "orin", state=True, precision="int8", calibrate=feeds, verify=False)


def test_a_mask_must_have_the_batch_that_it_is_declared_with(tmp_path):
    compiled = trtc.compile(masked_decoder("flattened"), "orin", state=True, batch=(1, 2, 2))
    session, (feed,) = saved_and_loaded(compiled, tmp_path).session(), tokens(3, batch=2)
    with pytest.raises(UsageError, match='"batch"'):
        session.run(feed | {"mask": feed["mask"][:1]})
    with pytest.raises(UsageError, match="this is a list"):
        session.reset([feed])
    assert_follows(session, masked_decoder("flattened"), [feed], empty_caches(2))
