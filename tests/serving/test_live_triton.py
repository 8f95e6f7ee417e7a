"""Clients of a live Triton send and get what the original takes and gives. With no GPU, onnxruntime runs the stages."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtc
from state_support import decoder, empty_caches, lstm, tokens
from support import assert_same, floats, parse, run
from triton_support import live_triton

LAYER = "g (float[batch, 8] x) => (y) { y = MatMul(x, w) }"
TOKENS = "g (int64[batch, n] ids) => (y, z) { y = Gather(w, ids)  z = Abs(ids) }"
BOUNDED = "g (float[batch, 4] x) => (y) { r = Relu(x)  y = NonZero(r) }"
STAGED = """g (float[n] x, float[2] unused) => (y) <int64 zero = {0}, int64 one = {1}> {
    size = Abs(x)  total = ReduceSum<keepdims = 0>(size)  count = Cast<to = 7>(total)
    steps = Range(zero, count, one)  times = Cast<to = 1>(steps)  y = Mul(times, total) }"""
SHAPES = "g (float[1] x, int64[1] a, int64[2] b) => (y, z) { y = Expand(x, a)  z = Expand(x, b) }"
ECHO = "g (double[n] x) => (double[n] x, y) { y = Neg(x) }"
CASES = {
    "plain": (LAYER, "orin", lambda i: {"x": floats(1 + i % 3, 8, seed=i)}),
    "tokens": (TOKENS, "orin", lambda i: {"ids": np.full((1 + i % 3, 2 + i % 2), i % 8, np.int64)}),
    "bounded": (BOUNDED, "nano", lambda i: {"x": floats(2, 4, seed=i) * np.float32(i > 0)}),
    "native_non_zero": (BOUNDED, "orin-jp5", lambda i: {"x": floats(2, 4, seed=i)}),
    "staged": (STAGED, "orin", lambda i: {"x": np.float32([1 + i, 0.5]), "unused": floats(2)}),
    "shapes": (SHAPES, "orin", lambda i: {"x": floats(1, seed=i), "a": np.int64([1 + i % 4]), "b": np.int64([2, 3])}),
    "echo": (ECHO, "orin", lambda i: {"x": np.float64([i, 0.5])}),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with live_triton(tmp_path_factory.mktemp("triton")) as server:
        yield server


@pytest.fixture
def serve(triton, tmp_path):
    def load(name, graph, target="orin", waits=False, **settings):
        model = parse(graph, w=floats(8, 8)) if isinstance(graph, str) else graph
        trtc.compile(model, target, verify=False, **settings).save(tmp_path / "out")
        written = trtc.write_triton(tmp_path / "out", triton.repository, name)
        if written.backend == "tensorrt":
            shutil.copy(tmp_path / "out" / "model.onnx", written.plans[0])
        if waits:  # so that requests surely meet
            config = written.path / name / "config.pbtxt"
            delay = "dynamic_batching { max_queue_delay_microseconds: 500000 }"
            config.write_text(config.read_text().replace("dynamic_batching { }", delay))
        triton.client().load_model(name)
        return model, written

    return load


def at_once(function, items):
    with ThreadPoolExecutor(8) as clients:
        return list(clients.map(function, items))


@pytest.mark.parametrize("name", CASES)
def test_concurrent_clients_get_the_originals_outputs(name, serve, triton):
    graph, target, feed_of = CASES[name]
    model, written = serve(name, graph, target)
    assert (written.backend == "tensorrt") == (name == "plain")
    feeds, names = [feed_of(index) for index in range(24)], [each.name for each in model.graph.output]
    for feed, found in zip(feeds, at_once(lambda feed: triton.ask(name, feed), feeds)):
        assert sorted(found) == sorted(names)
        assert_same([found[each] for each in names], run(model, **feed))


def test_requests_are_joined_and_only_the_bad_one_is_refused(serve, triton):
    model, _ = serve("joined", TOKENS, waits=True)

    def ask(token):
        try:
            return triton.ask("joined", {"ids": np.int64([[token, 1]])})["y"]
        except triton.http.InferenceServerException as error:
            return error

    expected = [run(model, ids=np.int64([[token, 1]]))[0] for token in range(8)]
    assert_same(at_once(ask, range(8)), expected)
    (statistics,) = triton.client().get_inference_statistics("joined")["model_stats"]
    assert statistics["execution_count"] < statistics["inference_count"] == 8
    *good, bad = at_once(ask, [*range(7), 2**40])
    assert_same(good, expected[:7])
    assert bad.status() == "400" and 'input "ids" holds 1099511627776' in bad.message()


def test_each_sequence_has_its_own_cache(serve, triton):
    model, _ = serve("decoder", decoder(), state=True, capacity=12)

    def follow(sequence):
        state, counts = empty_caches(), (1 + sequence % 3, 1, 2, 1)
        for step, feed in enumerate(tokens(*counts, seed=sequence)):
            marks = {"sequence_id": sequence, "sequence_start": step == 0, "sequence_end": step == 3}
            if step == 2:
                with pytest.raises(triton.http.InferenceServerException, match="must cover"):
                    triton.ask("decoder", feed | {"mask": feed["mask"][:, 1:]}, **marks)
            y, state["k"], state["v"] = run(model, **feed, **state)
            assert_same(list(triton.ask("decoder", feed, **marks).values()), [y])

    with ThreadPoolExecutor(20) as clients:  # more than may be open at once
        list(clients.map(follow, range(1, 31)))


def test_a_sequence_may_bring_its_first_state(serve, triton):
    model, _ = serve("lstm", lstm(), state=True)
    x, state = floats(2, 1, 3), {"h0": floats(1, 1, 4), "c0": floats(1, 1, 4, seed=1)}
    first = triton.ask("lstm", {"x": x[:1], **state}, sequence_id="a name", sequence_start=True)["y"]
    second = triton.ask("lstm", {"x": x[1:]}, sequence_id="a name", sequence_end=True)["y"]
    assert_same([np.concatenate([first, second])], run(model, x=x, **state)[:1])


def test_a_scalar_is_a_tensor_of_one_element(serve, triton):
    serve("scalars", "g (float[n] x, float gain) => (y) { s = ReduceSum<keepdims = 0>(x)  y = Mul(s, gain) }")
    assert triton.ask("scalars", {"x": np.float32([1, 2]), "gain": np.float32([4])})["y"].tolist() == [12]


def test_the_cpu_is_announced_and_a_served_model_can_be_written_again(serve, triton):
    serve("again", STAGED)
    assert "again/1 runs on the CPU" in triton.log.read_text()
    serve("again", ECHO)
    assert triton.ask("again", {"x": np.float64([2])})["y"].tolist() == [-2]
