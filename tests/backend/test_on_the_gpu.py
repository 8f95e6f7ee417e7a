"""fp16, the check, the repair and the profile, in real engines."""

import json

import numpy as np
import onnx
import pytest

import trtc
from support import assert_same, corpus_cases, corpus_feeds, corpus_shapes, floats, needs_gpu, parse, run
from trtc.accuracy.deviation import deviation
from trtc.backend.tensorrt import build_folder, builder
from trtc.cli import main
from trtc.errors import VerificationError
from trtc.profiling.measure import profile
from trtc.runtime.devices import installed_releases
from trtc.runtime.manifest import read_manifest
from trtc.serving.trtexec import commands
from tuning_support import encoder

pytestmark = [pytest.mark.gpu, needs_gpu]

CONVOLUTIONS = """g (float[n, 64, 56, 56] x) => (y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, w)  [bend] r = Relu(a)  [second] b = Conv<pads = [1, 1, 1, 1]>(r, w)
    [last] y = Conv<pads = [1, 1, 1, 1]>(b, w) }"""


def convolutions(folder, **settings):
    model = parse(CONVOLUTIONS, w=floats(64, 64, 3, 3) / 24)
    trtc.compile(model, "native", precision="fp16", batch="1:8:8", **settings).save(folder)


@pytest.mark.parametrize("parser", [False, True])
def test_the_engines_own_layers_are_fp16_where_the_graph_is(parser, tmp_path):
    convolutions(tmp_path / "out", fp32_nodes="last")
    (stage,) = build_folder(tmp_path / "out", parser=parser, workspace=256, in_process=True).stages
    assert stage.check.startswith("agrees with the original at") and not stage.repairs
    found = {node: layer.precision for layer in profile(tmp_path / "out", None, 5).layers for node in layer.nodes}
    assert found == {"first": "fp16", "bend": "fp16", "second": "fp16", "last": "float32"}


def test_myelin_keeps_fp16_weights_where_tf32_would_be_faster(tmp_path):
    """A Myelin region is one layer, which does not tell its precision. Unaligned fp16 GEMMs are slow."""
    layers = "  ".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Softmax(m{n})" for n in range(4))
    weights = {f"w{n}": floats(1021, 1021, seed=n) for n in range(4)}
    model = parse(f"g (float[n, 65, 1021] h0) => (h4) {{ {layers} }}", **weights)
    trtc.compile(model, "native", precision="fp16", fp16_nodes="MatMul").save(tmp_path / "out")
    build_folder(tmp_path / "out", check=False, in_process=True)
    assert (tmp_path / "out" / "model.engine").stat().st_size < 0.7 * sum(each.nbytes for each in weights.values())


def test_profile_gives_a_table_json_and_a_page(tmp_path, capsys):
    trtc.compile(encoder(), "native", precision="fp16").save(tmp_path / "out")
    build_folder(tmp_path / "out", disable="tuning", in_process=True)
    assert main(["profile", str(tmp_path / "out"), "--json", "--report", str(tmp_path / "page.html")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert 0 < found["device_ms"]["min"] <= found["latency_ms"]["p50"] <= found["latency_ms"]["p99"]
    assert {"p0", "o1"} <= {node for layer in found["layers"] for node in layer["nodes"]}
    assert 'class="bar time fp16"' in (tmp_path / "page.html").read_text()
    assert main(["profile", str(tmp_path / "out")]) == 0
    assert "calls a second" in capsys.readouterr().out


def test_a_tuned_attention_is_right_whatever_is_masked(tmp_path):
    feed = {"x": floats(3, 257, 64), "keep": np.arange(257) < np.reshape([257, 5, 0], (3, 1, 1, 1))}
    trtc.compile(model := encoder(257, masked=True), "native", precision="fp16", batch="1:32:32").save(tmp_path / "out")
    (stage,) = build_folder(tmp_path / "out", inputs=feed, in_process=True).stages
    assert "with 1 given input" in stage.check and not stage.repairs
    assert_same(list(trtc.load(tmp_path / "out", "tensorrt").run(feed).values()), run(model, **feed), 1e-2)


def test_the_trtexec_lines_constraints_keep_the_statistics_from_overflowing(tmp_path, monkeypatch):
    """PyPI has no trtexec, so its flags are applied to the parser's network here as it applies them."""
    if installed_releases()[0].version >= (10, 0):
        pytest.skip("a strongly typed network needs no constraints")
    model, feed = encoder(40, scale=300), {"x": floats(2, 40, 64)}
    result = trtc.compile(model, "native", precision="fp16")
    (command,) = commands(result.save(tmp_path / "out"), result.stages, tmp_path)
    flags = dict(each.partition("=")[::2] for each in command.arguments)

    def as_trtexec(api, network, config, types, pins_fp16):
        config.set_flag(api.trt.BuilderFlag.FP16)
        config.set_flag(api.trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        for layer in network:
            if f"{layer.name}:fp32" in flags["--layerPrecisions"].split(","):
                layer.precision = api.trt.float32
            if f"{layer.name}:fp32" in flags["--layerOutputTypes"].split(","):
                layer.set_output_type(0, api.trt.float32)

    monkeypatch.setattr(builder, "obey_types", as_trtexec)
    build_folder(tmp_path / "out", parser=True, check=False, in_process=True)
    assert deviation(run(model, **feed)[0], trtc.load(tmp_path / "out", "tensorrt").run(feed)["h2"]).snr_db > 50


def test_an_overflow_on_the_users_inputs_is_found_and_repaired(tmp_path):
    graph = "g (float[n, 512] x) => (y) { [wide] a = MatMul(x, w)  [bend] r = Relu(a)  [fine] y = MatMul(r, v) }"
    model = parse(graph, w=floats(512, 512), v=floats(512, 512) / 999)
    (x,) = trtc.compile(model, "native", precision="fp16", batch="1:256:256").save(tmp_path / "out").inputs
    feed = {"x": np.sign(floats(512, 512).T[:256]) * np.float32(x.range.max)}  # in its range, and like the weights
    (stage,) = build_folder(tmp_path / "out", inputs=feed, in_process=True).stages
    assert stage.repairs[0].startswith("float32") and "for given inputs" in stage.repairs[0]
    assert_same([trtc.load(tmp_path / "out", "tensorrt").run(feed)["y"]], run(model, **feed), 1e-2)


def test_a_wrong_engine_is_not_kept(tmp_path):
    graph = "g (float[n, 4] x) => (float[n, 4] y) {{ y = {}(x) }}"
    trtc.compile(parse(graph.format("Relu")), "native").save(tmp_path / "out")
    onnx.save(parse(graph.format("Abs"), 17), tmp_path / "out" / "model.onnx")
    with pytest.raises(VerificationError, match="is wrong"):
        build_folder(tmp_path / "out", in_process=True)
    assert read_manifest(tmp_path / "out").stages[0].engine is None


@pytest.mark.parametrize("case", corpus_cases("architectures", ["voxel-dynamo"]))
def test_a_model_that_tensorrt_86_gets_wrong_comes_out_right(case, tmp_path):
    (feed,) = corpus_feeds(case)
    trtc.compile(case / "model.onnx", "native", inputs=feed, **corpus_shapes(case)).save(tmp_path / "out")
    print(build_folder(tmp_path / "out", in_process=True).stages)
    assert_same(
        list(trtc.load(tmp_path / "out", "tensorrt").run(feed).values()), run(case / "model.onnx", **feed), 1e-4
    )
