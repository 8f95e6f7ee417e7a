"""`--triton` and `--deepstream`."""

import json
import shlex
from pathlib import Path

import onnx
import pytest
from window_attention import swin

import trtc
from support import contents, corpus_cases, needs_gpu, needs_rtx, parse
from triton_support import (
    TYPES,
    assert_fits_network,
    assert_sound_ensemble,
    full_shape,
    read_config,
    shapes_agree,
    type_of,
)
from trtc.backend.tensorrt.api import load_api
from trtc.cli import main
from trtc.errors import TrtcError, UsageError
from trtc.runtime.manifest import read_manifest
from trtc.runtime.tensorrt import release_for

IMAGE = "g (float[batch, 3, height, 8] x) => (float[] y) { y = GlobalAveragePool(x) }"
TOKENS = """g (int64[batch, n] ids, int64[batch] offset) => (int64[] y, int64[] most) <int64[1] one = {1}> {
    column = Unsqueeze(offset, one)  y = Add(ids, column)  most = ReduceMax<keepdims = 0>(y, one)
}"""
STAGED = """g (float[n] x, float[2] unused) => (float[] y) <int64 zero = {0}, int64 one = {1}> {
    size = Abs(x)  total = ReduceSum<keepdims = 0>(size)  count = Cast<to = 7>(total)
    steps = Range(zero, count, one)  times = Cast<to = 1>(steps)  y = Mul(times, total)
}"""


@pytest.fixture
def serve(tmp_path):
    def write(model, target="rtx", name="m", deepstream=False, **settings):
        model = parse(model) if isinstance(model, str) else model
        trtc.compile(model, target, verify=False, **settings).save(tmp_path / "out")
        return trtc.write_triton(tmp_path / "out", tmp_path / "repo", name, deepstream)

    return write


def checked(written):
    """The configuration that clients see, once every one agrees with its network."""
    folder, config = written.path.parent / "out", read_config(written.path / written.name)
    for stage, plan in zip(read_manifest(folder).stages, written.plans, strict=True):
        assert_fits_network(read_config(plan.parent.parent), folder / stage.onnx)
    if config.platform == "ensemble":
        assert_sound_ensemble(config, written.path)
    return config


def test_a_freed_batch_is_batched_from_one_up(serve):
    config = checked(serve(swin(2), batch="1:4:8"))
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (8, True)
    assert [list(each.dims) for each in (*config.input, *config.output)] == [[3, 16, 16], [5]]


def test_tensors_that_are_only_a_batch_are_reshaped(serve):
    config = checked(serve(TOKENS))
    assert [each.HasField("reshape") for each in (*config.input, *config.output)] == [False, True, False, True]


@pytest.mark.parametrize(("target", "dtype"), [("orin-jp5", "INT32"), ("orin", "INT32"), ("orin-jp7", "INT64")])
def test_integers_are_as_wide_as_the_engines(serve, target, dtype):
    written = serve(TOKENS, target)
    config = read_config(written.path / "m")
    assert {type_of(each) for each in (*config.input, *config.output) if each.name != "trtc_flag"} == {dtype}
    assert any("writes them again" in note for note in written.notes) == (target == "orin")


@pytest.mark.parametrize(
    ("graph", "settings", "reason"),
    [
        (IMAGE, {"batch": "4:8"}, "no profile takes a batch of 1"),
        (IMAGE, {"profiles": [{"batch": 1}, {"batch": "4:8"}]}, "no profile takes a batch of 2"),
        (
            IMAGE,
            {"profiles": [{"batch": 1, "dims": "height=64"}, {"batch": "1:8", "dims": "height=8"}]},
            "different shapes",
        ),
        ("g (float[1, 4] x) => (float[] y) { y = Relu(x) }", {}, "fixed at 1"),
        ("g (float[batch, 4] x, float[4] w) => (float[] y) { y = Mul(x, w) }", {}, "differ in the range of axis 0"),
        ("g (float[3, n] x) => (float[] y) { y = Transpose(x) }", {}, 'axis 0 of output "y"'),
        ("g (float[batch, 4] x) => (float[] y) { y = Transpose(x) }", {}, 'axis 0 of output "y"'),
        ("g (float[batch, 4] x) => (float[] y) { y = Concat<axis = 0>(x, x) }", {}, "samples may affect each other"),
        ("g (float[batch, 4] x) => (float[] y) { y = Softmax<axis = 0>(x) }", {}, "samples may affect each other"),
        (
            "g (float[batch, 4] x) => (float[] y) { t = Transpose(x) y = MatMul(x, t) }",
            {},
            "samples may affect each other",
        ),
        ("g (float[batch, 9] x, int64[1] k) => (float[] y) { y, i = TopK(x, k) }", {}, '"k" has no batch axis'),
    ],
)
def test_requests_are_joined_only_where_that_changes_no_answer(serve, graph, settings, reason):
    written = serve(graph, **settings)
    assert checked(written).max_batch_size == 0
    assert reason in written.notes[0]


def test_several_profiles_are_all_loaded(serve):
    config = checked(serve(IMAGE, profiles=[{"batch": 1}, {"batch": "2:6:6"}]))
    assert (config.max_batch_size, list(config.instance_group[0].profile)) == (6, ["0", "1"])


@pytest.mark.parametrize("name", ["input_1:0", "a/b", 'say "x"', "it's,\\n", "größe"])
def test_awkward_names_survive(serve, name):
    model = parse(IMAGE)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.output[0].name = model.graph.node[0].output[0] = name * 2
    config = checked(serve(model))
    assert (config.input[0].name, config.output[0].name) == (name, name * 2)


def test_an_input_that_is_also_an_output(serve):
    written = serve("g (float[batch, 4] x) => (float[batch, 4] x, float[] y) { y = Relu(x) }")
    assert checked(written).input[0].name == "__x"
    assert 'clients send it as "__x"' in " ".join(written.notes)


def test_stages_become_an_ensemble(serve):
    written = serve(STAGED)
    config = checked(written)
    assert [step.model_name for step in config.ensemble_scheduling.step] == ["m_stage0", "m_stage1"]
    assert [each.name for each in config.output] == ["y", "length"]
    assert any(each.is_shape_tensor for each in read_config(written.path / "m_stage1").input)


def test_a_padded_output_comes_with_its_count(serve):
    written = serve("g (float[batch, 4] x) => (int64[2, ?] y) { y = NonZero(x) }")
    config = checked(written)
    assert (config.max_batch_size, len(config.output)) == (0, 2)
    assert f'clients keep the first "{config.output[1].name}" entries of "y" along axis 1' in written.notes


@pytest.mark.parametrize(
    "case", corpus_cases("models", ["citrinet-nemo1", "keras-ocr-recognizer-colon", "llama-dynamo"])
)
def test_exported_models(serve, case):
    assert checked(serve(case / "model.onnx")).max_batch_size == 8


def test_a_scalar_is_refused_and_nothing_is_written(serve, tmp_path):
    with pytest.raises(TrtcError, match='input "gain" is a scalar'):
        serve("g (float[batch, 4] x, float gain) => (float[] y) { y = Mul(x, gain) }")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_writing_again_replaces_its_own_stages_and_no_other_model(serve, tmp_path):
    theirs = tmp_path / "repo/m_stage7/config.pbtxt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    serve(IMAGE, name="other")
    serve(STAGED)
    serve(IMAGE)
    assert sorted(path.name for path in (tmp_path / "repo").iterdir()) == ["m", "m_stage7", "other"]
    assert theirs.read_text() == "theirs"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ("m/config.pbtxt", "has been changed since"),
        ("m/labels.txt", "is not trtc's"),
        ("m_stage0/1/model.plan", "is not trtc's"),
        ("m/.trtc.json", "trtc did not write it"),
    ],
)
def test_what_trtc_did_not_write_is_never_destroyed(serve, changed, message):
    root = serve(STAGED).path
    (root / changed).write_text("theirs")
    before = contents(root)
    with pytest.raises(UsageError, match=message):
        serve(IMAGE)
    assert contents(root) == before


@pytest.mark.parametrize("failing", range(1, 7))
def test_a_failure_half_way_leaves_the_repository_as_it_was(serve, tmp_path, monkeypatch, failing):
    root = serve(STAGED, dims="n=1:2:3").path
    before, rename, calls = contents(root), Path.rename, []
    trtc.compile(parse(STAGED), "rtx", dims="n=5", verify=False).save(tmp_path / "out")

    def flaky(path, destination):
        calls.append(path)
        if len(calls) == failing:
            raise OSError(28, "No space left on device")
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", flaky)
    with pytest.raises(UsageError, match="no space left"):
        trtc.write_triton(tmp_path / "out", root, "m")
    assert contents(root) == before


@needs_rtx
def test_the_printed_command_puts_the_plans_in_place(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(STAGED), "my model.onnx")
    assert main(["compile", "my model.onnx", "-t", "rtx", "--emit", "onnx", "--triton", "my repo", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    plans = [Path(plan) for plan in found["triton"]["plans"]]
    predicted = [read_config(plan.parent.parent) for plan in plans]
    assert not any(plan.exists() for plan in plans)
    assert main(shlex.split(found["next"])[1:]) == 0
    for index, plan in enumerate(plans):
        assert plan.read_bytes() == Path(f"my model.trtc/stage{index}.engine").read_bytes()
    assert [read_config(plan.parent.parent) for plan in plans] == predicted


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("graph", [TOKENS, STAGED], ids=["batched", "ensemble"])
def test_configurations_fit_the_deserialised_engines(graph, tmp_path):
    trtc.compile(parse(graph), "native").save(tmp_path / "out", engines=True)
    api = load_api(release_for("native"))
    runtime = api.trt.Runtime(api.logger)
    for plan in trtc.write_triton(tmp_path / "out", tmp_path / "repo").plans:
        config, engine = read_config(plan.parent.parent), runtime.deserialize_cuda_engine(plan.read_bytes())
        assert len(config.input) + len(config.output) == engine.num_io_tensors
        for each in (*config.input, *config.output):
            dtype = engine.get_tensor_dtype(each.name).name
            assert type_of(each) == TYPES.get(dtype, dtype)
            assert shapes_agree(full_shape(config, each), list(engine.get_tensor_shape(each.name)))
            assert each.is_shape_tensor == engine.is_shape_inference_io(each.name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model-name m", "give it with --triton"),
        ("--triton repo --model-name ../up", "must be letters"),
        ("--triton m.trtc/repo", "apart from the compiled folder"),
        ("--triton m.onnx", "not a directory"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(IMAGE), "m.onnx")
    assert main(["compile", "m.onnx", "-t", "orin", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (
            "float[batch, 3, height, 8]",
            ["max_batch_size: 8", "dims: [3, 224, 8]", "ORDER_LINEAR", "FORMAT_RGB", "0.0039"],
        ),
        (
            "uint8[batch, 6, 8, 1]",
            ["dims: [6, 8, 1]", "ORDER_NHWC", "FORMAT_GRAY", "scale_factor: 1.0", "offsets: [0.0]"],
        ),
        ("float[1, 3, 6, 8]", ["max_batch_size: 1", "dims: [3, 6, 8]"]),
    ],
)
def test_deepstream_pins_the_image(serve, declared, expected):
    written = serve(f"g ({declared} x) => (float[] y) {{ f = Cast<to = 1>(x) y = Relu(f) }}", "orin", deepstream=True)
    text = written.deepstream.read_text()
    assert [part for part in [*expected, 'model_name: "m"', 'root: ".."'] if part not in text] == []
    assert written.deepstream.parent.parent == written.path


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (TOKENS, "feeds one image"),
        ("g (float[batch, 5, 8, 8] x) => (float[] y) { y = Relu(x) }", "not NCHW or NHWC"),
        ("g (float[8, 3, 8, 8] x) => (float[] y) { y = Relu(x) }", "use --batch"),
        ("g (float[1, 3, 8, 8] x) => (bool[] y) { r = Relu(x) y = Less(x, r) }", '"y" is bool'),
    ],
)
def test_deepstream_refuses_what_it_cannot_feed(serve, graph, message, tmp_path):
    with pytest.raises(TrtcError, match=message):
        serve(graph, "orin", deepstream=True)
    assert not (tmp_path / "repo").exists()
