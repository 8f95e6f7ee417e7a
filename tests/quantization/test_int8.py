"""`--precision int8`."""

import itertools
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import trtc
from support import floats, needs_builder, needs_gpu, needs_rtx, ops, parse, run
from trtc.accuracy.deviation import deviation
from trtc.backend.tensorrt import build_folder
from trtc.backend.tensorrt.api import load_api
from trtc.backend.tensorrt.builder import BuildOptions
from trtc.backend.tensorrt.building.check import Check
from trtc.backend.tensorrt.building.host import Host
from trtc.backend.tensorrt.constraints import _fused_with_int8
from trtc.bench.agreement import agreement
from trtc.cli import main
from trtc.errors import UsageError, VerificationError
from trtc.ir.nodes import producer
from trtc.onnx_io.emit import emit
from trtc.quantization import shifting
from trtc.quantization.budget import clear_labels, pooled
from trtc.quantization.dequantize import dequantizing_rules
from trtc.quantization.placement import placement_rules
from trtc.quantization.qdq import unquantize
from trtc.quantization.region import int8_layers, unconstrained
from trtc.quantization.rounding import compensated
from trtc.quantization.statistics import Statistics
from trtc.quantization.weights import rounded
from trtc.runtime.tensorrt import release_for
from trtc.serving.trtexec import commands
from trtc.verify.examples import run_examples

UNEVEN = np.float32(2) ** np.linspace(-4, 4, 32, dtype=np.float32)


def resnet():
    """The channels between its second and third convolutions differ 256-fold."""
    weights = {
        "w0": floats(32, 3, 3, 3) / 5,
        "w1": floats(32, 32, 3, 3, seed=1) / 12 * UNEVEN[:, None, None, None],
        "w2": floats(32, 32, 1, 1, seed=2) / 4 / UNEVEN[:, None, None],
        "b": floats(32, seed=3) / 10,
        "b1": floats(32, seed=3) / 10 * UNEVEN,
        "head": floats(32, 32, seed=4),
    }
    graph = """g (float[n, 3, 16, 16] x) => (float[n, 32] y) {
        [stem] c0 = Conv<pads=[1, 1, 1, 1]>(x, w0, b)  r0 = Relu(c0)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r0)
        [first] c1 = Conv<pads=[1, 1, 1, 1]>(p, w1, b1)  r1 = Relu(c1)
        [second] c2 = Conv(r1, w2, b)  [residual] s = Add(c2, p)  r2 = Relu(s)
        g = GlobalAveragePool(r2)  f = Flatten(g)  [head] y = Gemm<transB=1>(f, head, b) }"""
    return parse(graph, 17, **weights)


def stem(pads=0):
    """All that follows reads the pool's result, by two convolutions."""
    graph = f"""g (float[n, 3, 16, 16] x) => (float[n, 32, ?, ?] y) {{
        [stem] c0 = Conv<pads=[1, 1, 1, 1]>(x, w0)  r0 = Relu(c0)  p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r0)
        [left] c1 = Conv<pads={[pads] * 4}>(p, w1, b)  [right] c2 = Conv<pads={[pads] * 4}>(p, w2)  y = Mul(c1, c2) }}"""
    weights = {"w1": floats(32, 32, 1, 1, seed=1) / 6, "w2": floats(32, 32, 1, 1, seed=2) / 6}
    return parse(graph, 17, w0=floats(32, 3, 3, 3) / 5, b=floats(32), **weights)


def block():
    """A transformer's feed-forward half, with one channel of outliers."""
    gamma = np.where(np.arange(32) == 3, 60, 1).astype(np.float32)
    weights = {"up": floats(32, 64) / 6 / gamma[:, None], "down": floats(64, 32, seed=1) / 8, "gamma": gamma}
    graph = """g (float[n, 64, 32] x) => (float[n, 64, 32] y) {
        h = LayerNormalization(x, gamma, b32)  [up] u = MatMul(h, up)  a = Add(u, b64)
        s = Sigmoid(a)  act = Mul(a, s)  [down] d = MatMul(act, down)  e = Add(d, b32)  y = Add(e, x) }"""
    return parse(graph, 17, b32=floats(32) / 9, b64=floats(64) / 9, **weights)


SHAPES = {resnet: (3, 16, 16), stem: (3, 16, 16), block: (64, 32)}


def stream(make, count=12, start=0):
    scales = np.random.default_rng(start).uniform(0.5, 1.5, (count, SHAPES[make][0], *[1] * (len(SHAPES[make]) - 1)))
    return ({"x": floats(2, *SHAPES[make], seed=start + at) * scales[at].astype(np.float32)} for at in range(count))


def compiled(make, target="orin", **settings):
    return trtc.compile(make(), target, precision="int8", **{"calibrate": stream(make), "batch": "1:2:4"} | settings)


def snr(make, model):
    feed = next(stream(make, start=99))
    return deviation(run(make(), **feed)[0], run(model, **feed)[0]).snr_db


def in_int8(result):
    return sorted(each.name for each in result.manifest.accuracy.int8.layers if each.reason is None)


@pytest.fixture(scope="module", params=[resnet, block])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8") / "out"
    result = compiled(request.param)
    return request.param, result, Host(folder, result.save(folder))


@pytest.mark.parametrize("rule", [*placement_rules(), *dequantizing_rules()], ids=lambda rule: rule.name)
def test_a_rule_passes_its_examples(rule):
    outcomes = list(run_examples(rule))
    assert outcomes and [each.failure for each in outcomes if each.failure] == []


def test_the_form_is_one_that_tensorrt_8_fuses(saved):
    make, result, _ = saved
    assert in_int8(result) == (["first", "second", "stem"] if make is resnet else ["down", "up"])
    for node in result.model.graph:
        if node.op_type == "DequantizeLinear":
            assert producer(node.inputs[0], "QuantizeLinear") and "Cast" not in ops_reading(node)
            scale, zero = (each.const_value.numpy() for each in node.inputs[1:])
            assert scale.dtype == np.float32 and zero.dtype == np.int8 and not zero.any()
            assert (scale.ndim == 1) == ("axis" in node.attributes)
    if make is resnet:
        before_pool = ops(result.model)[: ops(result.model).index("GlobalAveragePool")]
        assert "Cast" not in before_pool
        (residual,) = (node for node in result.model.graph if node.name == "residual")
        assert [each.producer().op_type for each in residual.inputs] == ["Conv", "DequantizeLinear"]


def ops_reading(node):
    return [each.op_type for each in node.outputs[0].consumers()]


def test_uneven_channels_cost_little_and_the_reported_accuracy_is_true(saved):
    make, result, _ = saved
    assert snr(make, result.model) > 32
    unseen = [deviation(run(make(), **x)[0], run(result.model, **x)[0]) for x in stream(make, 6, start=99)]
    assert abs(pooled(unseen).snr_db - result.manifest.accuracy.snr_db["y"]) < 4
    assert result.manifest.accuracy.judged_on == "6 held-out inputs"
    assert result.manifest.accuracy.int8.calibrated_on == 18


def test_layers_return_to_fp16_with_their_true_weights(saved):
    make, _, host = saved
    (program,) = host._lift()
    first, *others = int8_layers(program.graph)
    unquantize(program, [first], host._remainders)
    assert list(int8_layers(program.graph)) == others and snr(make, emit(program)) > 32
    unquantize(program, others, host._remainders)
    assert "QuantizeLinear" not in ops(model := emit(program)) and snr(make, model) > 55
    assert snr(make, host.variant(0, BuildOptions(widened=host.fp16_names(0))).model) > 90


def test_the_engine_check_passes_int8_and_catches_a_wrong_scale(saved):
    make, result, host = saved
    wrong = onnx.load(host.folder / "model.onnx")
    pairs = [node for node in wrong.graph.node if node.op_type == "DequantizeLinear"]
    (scale,) = (each for each in wrong.graph.initializer if each.name == pairs[-2].input[1])
    wrong.graph.initializer.append(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 2, "twice"))
    pairs[-2].input[1] = "twice"
    for given in ([], list(stream(make, 1, start=50))):
        check = Check(host, given, None, host.run_stage)
        assert check.fault(lambda _, feed: {"y": run(result.model, **feed)[0]}) is None
        assert check.summary().startswith("agrees with the")
        assert check.fault(lambda _, feed: {"y": run(wrong, **feed)[0]})


def test_trtexec_pins_no_int8_layer(saved):
    _, result, host = saved
    flags = dict(x.partition("=")[::2] for x in commands(host.manifest, result.stages, host.folder)[0].arguments)
    pinned = {each.rpartition(":")[0] for each in flags.get("--layerPrecisions", "").split(",")}
    assert {"--int8", "--fp16"} <= flags.keys() and set(in_int8(result)) <= unconstrained(result.model.graph) - pinned


@needs_rtx
def test_only_what_fuses_with_int8_is_left_unpinned(saved):
    make, result, host = saved
    api = load_api(release_for("rtx"))
    network = api.create_network(False)
    parser = api.trt.OnnxParser(network, api.logger)
    assert parser.parse((host.folder / "model.onnx").read_bytes())
    free = _fused_with_int8(network, unconstrained(result.model.graph))
    assert set(in_int8(result)) <= free
    assert {"residual", "r2", "p"} <= free if make is resnet else not any(each.startswith("h") for each in free)


def test_the_most_harmful_layer_leaves_int8_first():
    budget = compiled(block).manifest.accuracy.snr_db["y"] + 1
    result = compiled(block, accuracy=budget)
    harmful, other = result.manifest.accuracy.int8.layers
    assert harmful.snr_db < other.snr_db and in_int8(result) == [other.name]
    assert result.manifest.accuracy.snr_db["y"] >= budget and snr(block, result.model) >= budget - 1
    assert in_int8(compiled(block, accuracy=lambda wanted, got: np.allclose(wanted["y"], got["y"], atol=0.01))) == []
    assert in_int8(compiled(block, fp16_nodes="up")) == ["down"]


def test_a_shifted_relu_is_left_to_saturation_and_comes_back_with_floats(tmp_path):
    result = compiled(stem)
    assert result.manifest.rules[shifting.RULE] == 1 and not {"Relu", "Clip"} & set(ops(result.model))
    assert len(in_int8(result)) == 3 and snr(stem, result.model) > 32
    host = Host(tmp_path / "out", result.save(tmp_path / "out"))
    for layers in (["left"], ["stem"], ["left", "right"]):
        assert snr(stem, host.variant(0, BuildOptions(unquantized=frozenset(layers))).model) > 32
    assert snr(stem, host.variant(0, BuildOptions(unquantized=frozenset(in_int8(result)))).model) > 50
    assert snr(stem, host.variant(0, BuildOptions(widened=host.fp16_names(0))).model) > 90
    assert snr(stem, compiled(stem, fp16_nodes="left").model) > 32


def test_a_tensor_that_is_padded_is_not_shifted():
    result = trtc.compile(stem(1), "orin", precision="int8", calibrate=stream(stem), batch="1:2:4", verify=False)
    assert shifting.RULE not in result.manifest.rules and "Relu" in ops(result.model)


def test_rounding_errors_cancel_on_channels_that_move_together():
    rows, weights = floats(500, 4) @ floats(4, 32, seed=1), floats(16, 32, 1, 1, seed=2)
    seen = Statistics(rows.min(0), rows.max(0), rows, np.ones(500), rows.max(0))
    scales = np.abs(weights).max((1, 2, 3), keepdims=True) / 127
    steps = compensated(weights, scales.ravel(), seen, False)
    ours, nearest = (np.std((each - weights)[:, :, 0, 0] @ rows.T) for each in (steps, rounded(weights, scales)))
    assert np.array_equal(rounded(steps, scales), steps) and ours < nearest / 2


def test_the_default_budget_keeps_labels_that_are_away_from_ties():
    """The classes share most of their weights, so noise that is small beside the logits decides between them."""
    weights = floats(32, 1) * 15 + floats(32, 32, seed=1) / 4
    model = parse("g (float[64, 32] x) => (y) { [head] y = MatMul(x, w) }", w=weights)
    wanted = np.array([[3.0, 0], [0.1, 0], [0.1, 0.9], [500, 501]])
    assert clear_labels(wanted, np.ones((4, 2))) == [True, False]
    feeds = [{"x": floats(64, 32, seed=at)} for at in range(2, 26)]
    settings = {"precision": "int8", "calibrate": feeds, "verify": False}
    assert in_int8(trtc.compile(model, "orin", accuracy=20, **settings)) == ["head"]
    assert in_int8(trtc.compile(model, "orin", **settings)) == []


@pytest.mark.parametrize(
    ("rows", "shared", "bias", "is_kept_out"),
    [("4", 4, 0, True), ("4", 4, -10, True), ("1, 4", 4, 0, False), ("4", 1, 0, False)],
    ids=["logits", "logits with a common bias", "features", "quiet logits"],
)
def test_a_classifier_keeps_a_small_noisy_layer_out_even_within_the_budget(rows, shared, bias, is_kept_out):
    """The first layer's input has a large part that all channels share, and that its weights cancel."""
    graph = f"""g (float[{rows}, 32] x) => (y) {{
        [small] a = MatMul(x, u)  t = Tanh(a)  [up] b = MatMul(t, v)  s = Tanh(b)  [down] d = MatMul(s, w)  y = Add(d, bias) }}"""
    u, shape = floats(32, 32) / 6, [int(each) for each in rows.split(",")]
    model = parse(
        graph, u=u - u.mean(0), v=floats(32, 256, seed=1) / 6, w=floats(256, 32, seed=2) / 8, bias=np.float32(bias)
    )
    feeds = [{"x": floats(*shape, 32, seed=at) + shared * floats(*shape, 1, seed=at + 99)} for at in range(64)]
    settings = {"precision": "int8", "calibrate": feeds, "verify": False}
    assert in_int8(trtc.compile(model, "orin", accuracy=20, **settings)) == ["down", "small", "up"]
    assert in_int8(trtc.compile(model, "orin", **settings)) == (
        ["down", "up"] if is_kept_out else ["down", "small", "up"]
    )


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        feeds = ({"x": floats(1, 64, 16, 16, seed=at)} for at in range(count))
        model = parse("g (float[1, 64, 16, 16] x) => (y) { y = Conv(x, w) }", w=floats(16, 64, 1, 1))
        trtc.compile(model, "orin", precision="int8", calibrate=feeds, verify=False)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(450)[0] < 1.1 * peak(150)[0] + 1e6


ONE = {"x": floats(1, 64, 32)}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "give --calibrate FOLDER"),
        ([], "no samples"),
        ("nowhere", "does not exist"),
        ([ONE], "only one sample"),
        ([{"x": ONE["x"] * (1 + 1e-4 * at)} for at in range(5)], "all alike"),
        ([ONE, {"x": floats(1, 9, 32)}], r"feed 1: .* has shape \[1, 9, 32\], and must be"),
        ([{"z": ONE["x"]}], 'no input "z"'),
        ([{"x": ONE["x"] * np.nan}], "holds NaN"),
        ([{"x": ONE["x"] * np.inf}], "holds infinity, for which the model gives NaN"),
        ([ONE["x"]], "maps input names to arrays"),
    ],
)
def test_useless_samples_are_refused(samples, message):
    with pytest.raises(UsageError, match=message):
        compiled(block, calibrate=samples, verify=False)


@pytest.mark.parametrize(
    ("body", "shape", "target", "is_int8"),
    [
        ("y = ConvTranspose(x, w)", (16, 16, 3, 3), "rtx", False),
        ("c = Conv<group=16>(x, w)  s = Sigmoid(c)  y = Mul(c, s)", (16, 1, 3, 3), "orin", False),
        ("c = Conv<group=16>(x, w)  s = Sigmoid(c)  y = Mul(c, s)", (16, 1, 3, 3), "thor", True),
        ("y = Conv(x, w)", (16, 16, 3, 3), "trt-7.1", False),
    ],
)
def test_a_releases_traps_stay_in_fp16(body, shape, target, is_int8):
    model = parse(f"g (float[1, 16, 8, 8] x) => (y) {{ {body} }}", 11, w=floats(*shape))
    feeds = [{"x": floats(1, 16, 8, 8, seed=at)} for at in range(6)]
    (layer,) = trtc.compile(model, target, precision="int8", calibrate=feeds).manifest.accuracy.int8.layers
    assert layer.reason is None if is_int8 else layer.reason.startswith("on TensorRT")


def test_a_detector_with_nms_in_two_stages():
    graph = """g (float[1, 50, 32] x) => (y) {
        raw = MatMul(x, w)  p = Sigmoid(raw)  boxes = Slice(p, zero, four, last)  rest = Slice(p, four, five, last)
        scores = Transpose<perm=[0, 2, 1]>(rest)  kept = NonMaxSuppression(boxes, scores, five, iou, iou)
        at = Gather<axis=1>(kept, two)  y = Gather<axis=1>(boxes, at) }"""
    numbers = {"zero": [0], "four": [4], "five": [5], "last": [2], "two": 2, "iou": np.float32([0.5])}
    model = parse(graph, w=floats(32, 16) / 5, **numbers)
    feeds = [{"x": floats(1, 50, 32, seed=at)} for at in range(24)]
    result = trtc.compile(model, "orin", precision="int8", calibrate=feeds)
    assert result.manifest.accuracy.int8.multiply_adds > 0.9 and result.manifest.accuracy.snr_db["y"] > 30


def test_near_ties_that_fp16_itself_turns_do_not_count_against_int8():
    """Each pair of classes is nearer than fp16 can tell."""
    pairs = np.repeat(floats(32, 16) / 5, 2, axis=1) + floats(32, 32, seed=1) * 1e-5
    model = parse("g (float[1, 50, 32] x) => (y) { s = MatMul(x, w)  y = ArgMax<axis=2>(s) }", w=pairs)
    feeds = [{"x": floats(1, 50, 32, seed=at)} for at in range(24)]
    result = trtc.compile(model, "orin", precision="int8", calibrate=feeds)
    (wanted,), (got,) = (run(each, x=floats(1, 50, 32, seed=99)) for each in (model, result.model))
    assert result.manifest.accuracy.int8.multiply_adds == 1 and (wanted // 2 == got // 2).mean() >= 0.9


def test_the_command(tmp_path, capsys):
    onnx.save(resnet(), tmp_path / "model.onnx")
    (tmp_path / "samples").mkdir()
    for at, feed in enumerate(stream(resnet)):
        np.savez(tmp_path / "samples" / f"{at}.npz", **feed)
    flags = ["--precision", "int8", "--calibrate", tmp_path / "samples", "--report", tmp_path / "report.html"]
    flags += ["-t", "orin", "-o", tmp_path / "out", "--triton", tmp_path / "repository"]
    assert main(["compile", str(tmp_path / "model.onnx"), *map(str, flags)]) == 0
    said = capsys.readouterr().out
    assert "of the multiply-adds, in 3 of 4" in said and "held-out inputs" in said and "--int8" in said
    assert "SNR with only it in INT8" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["precision"] == "int8"
    feed = next(stream(resnet, start=7))
    assert deviation(run(resnet(), **feed)[0], trtc.load(tmp_path / "out", "onnxruntime").run(feed)["y"]).snr_db > 30


@pytest.fixture(scope="module", params=["QDQ", "QOperator"])
def quantized(request, tmp_path_factory):
    """By onnxruntime, with zero points, and with each Relu left to saturation."""
    model, path = resnet(), tmp_path_factory.mktemp("quantized") / "model.onnx"
    for each in model.graph.initializer:
        factor = {"w1": 1 / UNEVEN[:, None, None, None], "w2": UNEVEN[:, None, None], "b1": 1 / UNEVEN}.get(
            each.name, 1
        )
        each.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each) * np.float32(factor), each.name))
    feeds = itertools.chain(stream(resnet), [None])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds)})()
    form = getattr(quantization.QuantFormat, request.param)
    quantization.quantize_static(model, path, reader, quant_format=form, activation_type=quantization.QuantType.QUInt8)
    return path


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_quantized_model_is_not_emulated(quantized, precision):
    feed = next(stream(resnet, start=30))
    result = trtc.compile(quantized, "orin", precision=precision, inputs=feed)
    assert "Round" not in ops(result.model) and ops(result.model).count("Relu") == 3
    assert result.manifest.source.path == str(quantized) and result.manifest.quantization
    assert deviation(run(onnx.load(quantized), **feed)[0], run(result.model, **feed)[0]).snr_db > 25
    assert len(in_int8(result)) == 3 if precision == "int8" else "QuantizeLinear" not in ops(result.model)


def test_a_quantized_model_is_held_to_the_budget(quantized, tmp_path, capsys):
    with pytest.raises(VerificationError, match="differs too much"):
        trtc.compile(quantized, "orin", precision="int8", accuracy=70, verify=False)
    assert main(["compile", str(quantized), "-t", "orin", "-o", str(tmp_path / "out"), "--no-verify"]) == 0
    assert "emulated in floats" in capsys.readouterr().out


def test_agreement_by_task():
    wanted, got = np.array([[3.0, 0], [0.1, 0], [0, 3]]), np.array([[3.0, 0], [0, 0.1], [3, 0]])
    assert list(agreement({}, {"y": wanted}, {"y": got}).values())[:3] == [0.5, 0.5, pytest.approx(1 / 3)]
    found = {"logits": np.array([[[5.0, 0], [5, 0]]]), "pred_boxes": np.array([[[0.3] * 4, [0.6] * 4]])}
    moved = found | {"pred_boxes": found["pred_boxes"] * [[1], [0.7]]}
    assert agreement({}, found, moved)["detections kept"] == 0.5


@needs_builder
@pytest.mark.parametrize("make", [resnet, stem, block])
def test_it_builds_both_ways(make, tmp_path):
    compiled(make, "native").save(tmp_path / "out")
    for parser in (False, True):
        assert build_folder(tmp_path / "out", parser=parser, check=False).stages[0].engine


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("make", "parser"), [(resnet, False), (resnet, True), (stem, False), (block, False), (block, True)]
)
def test_the_engine_is_right_without_repair(make, parser, tmp_path):
    compiled(make, "native").save(tmp_path / "out")
    (stage,) = build_folder(tmp_path / "out", parser=parser).stages
    assert stage.check.startswith("agrees") and not stage.repairs
    feed = next(stream(make, start=99))
    assert deviation(run(make(), **feed)[0], trtc.load(tmp_path / "out", "tensorrt").run(feed)["y"]).snr_db > 30
