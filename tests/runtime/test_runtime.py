import json

import numpy as np
import pytest

import trtc
from fake_gpu import load_on_fake_gpu
from support import assert_same, floats, needs_gpu, parse, run
from trtc.backend.tensorrt import build_folder
from trtc.cli import main
from trtc.errors import TrtcError, UsageError
from trtc.runtime.validate import converted

MASKED = """g (float[batch, 3] pixels, int64[batch] length) => (float[batch, 3] y, int64[batch] twice) {
    y = Relu(pixels)  twice = Add(length, length) }"""
RANGE = "g (int64 count) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, count, one) }"
on_gpu = [pytest.mark.gpu, needs_gpu]


@pytest.fixture(scope="module", params=["onnxruntime", "fake_gpu", pytest.param("tensorrt", marks=on_gpu)])
def loaded(request, tmp_path_factory):
    def compile_and_load(graph, **settings):
        folder = tmp_path_factory.mktemp("compiled")
        trtc.compile(parse(graph, 17), "native" if request.param == "tensorrt" else "orin", **settings).save(folder)
        if request.param == "tensorrt":
            build_folder(folder, in_process=True)
        return load_on_fake_gpu(folder) if request.param == "fake_gpu" else trtc.load(folder, request.param)

    return compile_and_load


@pytest.fixture(scope="module")
def masked(loaded):
    return loaded(MASKED, batch="1:2:4")


def feed(batch, seed=0):
    return {"pixels": floats(batch, 3, seed=seed), "length": np.arange(batch) + seed}


def test_answers_hold_as_shapes_and_data_change(masked):
    feeds = [feed(batch, seed) for seed, batch in enumerate([2, 2, 2, 2, 4, 1, 1, 1, 2, 2, 2])]
    results = [masked.run(each) for each in feeds]  # all kept, since a later run must not overwrite an earlier result
    for given, result in zip(feeds, results):
        assert list(result) == ["y", "twice"]
        assert_same(list(result.values()), run(parse(MASKED), **given))


def test_repeated_shapes_are_replayed(masked):
    if masked.backend != "tensorrt":
        pytest.skip("only engines are recorded")
    replayed = []
    for batch in (3, 3, 3, 4):
        masked.run(feed(batch))
        replayed.append(masked.runners[0].replays)
    assert replayed == [False, True, True, False]


def test_takes_lists_and_strided_arrays(masked):
    pixels = floats(3, 2).T
    assert_same([masked.run({"pixels": pixels, "length": [1, 2]})["y"]], [np.maximum(pixels, 0)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pixels": floats(2, 3)}, r'input "length" is missing; it is int64 of shape \[batch\]'),
        (feed(2) | {"lenght": 1}, 'no input "lenght"; did you mean "length"'),
        (feed(2) | {"pixels": np.zeros((2, 3))}, '"pixels" is float64, and must be float32'),
        (feed(2) | {"length": [0.5, 1]}, '"length" is float64, and must be int64'),
        (feed(2) | {"pixels": floats(2, 4)}, r'"pixels" has shape \[2, 4\], and must be \[batch, 3\]'),
        (feed(2) | {"pixels": floats(3, 3)}, 'axis 0 of "length" is 2 and axis 0 of "pixels" is 3'),
        (feed(5), r'"pixels" has shape \[5, 3\], outside the compiled range \[1, 3\] to \[4, 3\]'),
        ([floats(2, 3)], "maps input names to arrays"),
    ],
)
def test_refuses_bad_input_by_name(masked, given, message):
    with pytest.raises(UsageError, match=message):
        masked.run(given)


def test_shape_tensor_input(loaded):
    model = loaded(RANGE, min_shapes="count:0", opt_shapes="count:4", max_shapes="count:300")
    for count in (3, 3, 3, 300, 0, 5):
        assert_same([model.run({"count": count})["y"]], [np.arange(count)])
    with pytest.raises(UsageError, match=r'"count" holds \[301\], outside the compiled range'):
        model.run({"count": 301})


def test_output_with_the_name_of_an_input(loaded):
    model, x = loaded("g (float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }"), floats(2)
    assert_same(list(model.run({"x": x}).values()), [x, -x])


def test_noise_is_fresh_on_every_run(loaded):
    model = loaded("g (float[64] x) => (float[64] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }", verify=False)
    assert len({model.run({"x": floats(64)})["y"].tobytes() for _ in range(5)}) == 5


def test_refuses_integers_that_a_narrower_engine_would_wrap():
    assert converted("ids", np.array([-(2**31), 2**31 - 1]), np.dtype("int32")).dtype == np.int32
    with pytest.raises(UsageError, match='"ids" holds 2147483648, which does not fit the int32'):
        converted("ids", np.array([1, 2**31]), np.dtype("int32"))


@pytest.fixture
def folder(tmp_path):
    trtc.compile(parse(MASKED), "orin", verify=False).save(tmp_path / "out")
    return tmp_path / "out"


def test_chooses_onnxruntime_when_there_is_no_engine(folder):
    model = trtc.load(folder)
    assert model.backend == "onnxruntime"
    assert "trtc build" in model.why_not_tensorrt
    with pytest.raises(TrtcError, match="has no engine"):
        trtc.load(folder, "tensorrt")
    with pytest.raises(UsageError, match='did you mean "tensorrt"'):
        trtc.load(folder, "tensort")


def test_missing_stage_is_named(folder):
    (folder / "model.onnx").unlink()
    with pytest.raises(UsageError, match=r"model\.onnx is missing"):
        trtc.load(folder, "onnxruntime")


def test_command_keeps_awkward_names(tmp_path, capsys):
    model = parse("g (float[2] x) => (float[2] file, float[2] y) { file = Neg(x)  y = Abs(x) }")
    model.graph.node[1].output[0] = model.graph.output[1].name = "/head/out:0"
    trtc.compile(model, "orin").save(tmp_path / "out")
    np.savez(tmp_path / "feed.npz", x=floats(2))
    result = tmp_path / "result"
    assert main(["run", str(tmp_path / "out"), "--inputs", str(tmp_path / "feed.npz"), "-o", str(result)]) == 0
    with np.load(result) as saved:
        assert_same([saved["file"], saved["/head/out:0"]], [-floats(2), abs(floats(2))])
    assert "ran on onnxruntime" in capsys.readouterr().out


def two_stages(folder, target):
    """A folder in which `hidden` passes from one stage to the next."""
    graphs = ["g (float[n] x) => (float[n] hidden) { hidden = Neg(x) }",
              "g (float[n] hidden, float[n] x) => (float[n] y) { y = Mul(hidden, x) }"]  # fmt: skip
    manifests = []
    for index, graph in enumerate(graphs):
        part = folder.with_name(f"part{index}")
        manifests.append(json.loads(trtc.compile(parse(graph), target, dims={"n": "1:2:999"}).save(part).to_json()))
        folder.mkdir(exist_ok=True)
        (part / "model.onnx").rename(folder / f"stage{index}.onnx")
    stages = [each["stages"][0] | {"onnx": f"stage{index}.onnx"} for index, each in enumerate(manifests)]
    whole = manifests[0] | {"stages": stages, "outputs": stages[1]["outputs"], "answers": None}
    (folder / "manifest.json").write_text(json.dumps(whole))


@pytest.mark.parametrize("backend", ["onnxruntime", "fake_gpu", pytest.param("tensorrt", marks=on_gpu)])
def test_tensors_pass_between_stages(backend, tmp_path):
    two_stages(tmp_path / "out", "native" if backend == "tensorrt" else "orin")
    if backend == "tensorrt":
        build_folder(tmp_path / "out")
    model = load_on_fake_gpu(tmp_path / "out") if backend == "fake_gpu" else trtc.load(tmp_path / "out", backend)
    for seed, size in enumerate([3, 3, 3, 999, 999, 999, 3]):
        x = floats(size, seed=seed)
        assert_same([model.run({"x": x})["y"]], [-x * x])
