"""Sessions, on onnxruntime, on the stand-in for the GPU, and on a real one."""

import functools

import numpy as np
import pytest

import trtc
from fake_gpu import FakeLibrary, load_on_fake_gpu
from state_support import assert_follows, decoder, empty_caches, lstm, tokens
from support import assert_same, floats, needs_gpu, parse
from trtc.backend.tensorrt import build_folder
from trtc.errors import UsageError

GROWING = "weights = LpNormalization<axis=-1>(masked)"
SUM = "g (float[8, 8] x, float[8] by, float[8] old) => (float[8] y, float[8] kept) { y = MatMul(x, old)  kept = Add(old, by) }"
MODELS = {
    "fixed": (decoder(), {"capacity": 12, "batch": "1:1:2"}),
    "fp16": (decoder(), {"precision": "fp16", "fp16_nodes": ["MatMul", "Concat", "Transpose"], "accuracy": 30}),
    "growing": (decoder(weigh=GROWING), {}),
    "lstm": (lstm(), {}),
    "sum": (parse(SUM), {"state": "old=kept", "precision": "fp16", "fp16_nodes": "MatMul"}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def compiled(name, target="orin"):
        (model, settings), folder = MODELS[name], tmp_path_factory.mktemp(name)
        trtc.compile(model, target, **{"state": True, "verify": target == "native", **settings}).save(folder)
        if target == "native":
            build_folder(folder, in_process=True)
        return folder

    return compiled


@pytest.fixture(params=["onnxruntime", "fake_gpu", pytest.param("tensorrt", marks=[pytest.mark.gpu, needs_gpu])])
def load(request, folder_of):
    if request.param == "fake_gpu":
        return lambda name: load_on_fake_gpu(folder_of(name), FakeLibrary((8, 5)))
    return lambda name: trtc.load(folder_of(name, "native" if request.param == "tensorrt" else "orin"), request.param)


@pytest.mark.parametrize(("name", "tolerance"), [("fixed", 1e-5), ("growing", 1e-5), ("fp16", 1e-2)])
def test_a_session_follows_the_original_and_starts_again(load, name, tolerance):
    session = load(name).session()
    for seed, counts in enumerate([(3, 1, 1, 1, 2, 1), (2, 1, 1), (1, 1)]):
        session.reset()
        assert_follows(session, MODELS[name][0], tokens(*counts, seed=seed), empty_caches(), tolerance)
        assert session.length == sum(counts)


def test_recurrent_state_takes_its_batch_from_the_feed(load):
    session = load("lstm").session()
    for batch in (2, 1):
        session.reset()
        feeds = [{"x": floats(1, batch, 3, seed=seed)} for seed in range(4)]
        assert_follows(session, lstm(), feeds, dict.fromkeys(["h0", "c0"], np.zeros((1, batch, 4), np.float32)))


def test_sessions_of_one_model_are_apart(load):
    model = load("fixed")
    sessions, states = [model.session(), model.session()], [empty_caches(), empty_caches()]
    for feeds in zip(tokens(2, 1, 1, 1), tokens(3, 1, 1, 1, seed=1)):
        states = [assert_follows(each, decoder(), [feed], state) for each, feed, state in zip(sessions, feeds, states)]


def test_a_refused_call_loses_nothing(load):
    session, (first, second, third) = load("fixed").session(), tokens(10, 2, 1)
    with pytest.raises(UsageError, match="must cover 0 past and 2 new tokens"):
        session.run(list(tokens(1, 2, batch=2))[1])
    state = assert_follows(session, decoder(), [first], empty_caches())
    for feed, message in [
        (list(tokens(10, 3))[1], "would make 13 tokens, and the cache has room for 12"),
        (list(tokens(9, 2))[1], '"mask" is 11, and must cover 10 past and 2 new'),
        (list(tokens(10, 2, batch=2))[1], '"batch" is 2 in this feed and 1 in the session'),
        (second | state, 'the session keeps "k"'),
        ({"ids": second["ids"]}, '"mask" is missing'),
    ]:
        with pytest.raises(UsageError, match=message):
            session.run(feed)
    assert_follows(session, decoder(), [second], state)
    with pytest.raises(UsageError, match="would make 13 tokens"):
        session.run(third)


def test_a_saved_state_resumes(load):
    model, feeds = load("fixed"), list(tokens(3, 1, 1, 1))
    state = assert_follows(first := model.session(), decoder(), feeds[:2], empty_caches())
    (second := model.session()).reset(first.state)
    assert_follows(second, decoder(), feeds[2:], state)
    with pytest.raises(UsageError, match="all of the caches, or none"):
        second.reset({"k": state["k"]})


def test_an_input_can_be_held_and_state_keeps_to_its_range(load):
    session = (model := load("sum")).session()
    feed = {"x": np.eye(8, dtype=np.float32)}
    session.reset({"by": [2.0] * 8, "old": [10.0] * 8})
    assert [session.run(feed)["y"][0] for _ in range(3)] == [10, 12, 14]
    most = float(model.manifest.inputs[2].range.max)
    session.reset({"by": [most / 2] * 8, "old": [most * 0.75] * 8})
    session.run(feed)
    with pytest.raises(UsageError, match='input "old" holds'):
        session.run(feed)


def test_a_model_without_state_has_no_session(tmp_path):
    trtc.compile(lstm(), "orin", verify=False).save(tmp_path)
    with pytest.raises(UsageError, match="compile it with --state"):
        trtc.load(tmp_path, "onnxruntime").session()


def test_one_graph_serves_every_token_and_the_cache_stays_put(folder_of):
    api = FakeLibrary((8, 5))
    session, seen = load_on_fake_gpu(folder_of("fp16"), api).session(), []
    for _ in range(2):
        session.reset()
        for feed in tokens(3, *[1] * 6):
            api.cuda.calls.clear()
            session.run(feed)
            seen.append(list(api.cuda.calls))
    assert all(each == ["launch", "wait", "kernel"] for each in seen[3:7] + seen[10:])
    assert {each.dtype.name for each in session._store.tensors.values()} == {"float16"}


@pytest.mark.gpu
@needs_gpu
def test_steps_are_replayed_on_a_gpu(folder_of):
    session = (model := trtc.load(folder_of("fixed", "native"), "tensorrt")).session()
    results = [session.run(feed)["y"] for feed in tokens(3, 1, 1, 1)]
    assert model.runners[0].replays
    session.reset()
    assert_same([session.run(feed)["y"] for feed in tokens(3, 1, 1, 1)], results)
