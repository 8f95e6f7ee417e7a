"""What the summary says of a fix: what was done, the name that switches it off, and what it costs."""

import json

import onnx
import pytest

import trtc
from support import parse
from trtc.cli import main
from trtc.pipeline.default import default_pipeline

LAYER_NORM = "g (float[n,4] x, float[4] s) => (float[n,4] y) { y = LayerNormalization(x, s) }"
ROI_ALIGN = """g (float[1,2,8,8] x, float[3,4] r, int64[3] i) => (float[3,2,1,1] y) {
    y = RoiAlign<sampling_ratio=2>(x, r, i) }"""
INTEGER_MATMUL = "g (int32[n,64] a, int32[64,8] b) => (int32[n,8] y) { y = MatMul(a, b) }"
COMPUTED_LENGTH = """g (float[n] x) => (float[m] y) <int64 zero = {0}, int64 one = {1}> {
    s = ReduceSum<keepdims=0>(x)  k = Cast<to=7>(s)  r = Range(zero, k, one)  y = Cast<to=1>(r) }"""
SUPPRESSION = """g (float[1,50,4] b, float[1,1,50] s) => (int64[m,3] y)
    <int64[1] most = {10}, float[1] t = {0.5}, int64[1] one = {1}> {
    rows = NonMaxSuppression(b, s, most, t, t)  y = Add(rows, one) }"""
CLIPPED_LSTM = "g (float[t,1,1] x, float[1,4,1] w) => (float[t,1,1,1] y) { y = LSTM<hidden_size=1, clip=1.0>(x, w, w) }"


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    def run(graph, command):
        monkeypatch.chdir(tmp_path)
        onnx.save(parse(graph), "m.onnx")
        assert main(command.split()) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ["check m.onnx -t orin", "compile m.onnx -t orin --no-verify --emit onnx"])
def test_a_cheap_fix_is_described_and_has_no_cost(printed, command):
    (rule,) = (each for each in default_pipeline().patterns if each.name == "layer_norm")
    text = printed(LAYER_NORM, command)
    assert f"-> {rule.description} [layer_norm]" in text and "Cost:" not in text


@pytest.mark.parametrize(
    ("graph", "words", "key"),
    [
        (ROI_ALIGN, "nodes in place of 1", "nodes"),
        (INTEGER_MATMUL, "MatMul/Conv layers in place of 1", "added_matmuls"),
        (COMPUTED_LENGTH, "adds an engine", "added_read_backs"),
        (SUPPRESSION, "adds a Loop", "added_loops"),
    ],
    ids=["nodes", "matmuls", "stage", "loop"],
)
def test_a_material_cost_is_shown(printed, graph, words, key):
    assert words in printed(graph, "check m.onnx -t rtx").partition("Cost:")[2]
    assert json.loads(printed(graph, "check m.onnx -t rtx --json"))["fixed"][0]["cost"][key] > 0


def test_a_cost_is_charged_only_to_the_node_that_has_it():
    graph = SUPPRESSION.replace("rows = Non", "at = NonZero(s)  rows = Non").replace("Add(rows, one)", "Relu(rows)")
    model = parse(graph.replace("int64[m,3] y", "int64[3,k] at, int64[m,3] y"))
    assert [each.op for each in trtc.check(model, "rtx").fixed if each.cost.added_loops] == ["NonMaxSuppression"]


def test_a_recurrent_layer_was_a_loop_already():
    (fixed,) = trtc.check(parse(CLIPPED_LSTM), "rtx").fixed
    assert fixed.fixed_by == "recurrence_as_loop" and fixed.cost.added_loops == 0


def test_the_name_shown_for_a_pass_switches_it_off():
    model = parse("""g (float[n] x, bool[n] m) => (float y) {
        at = NonZero(m)  rows = Transpose(at)  c = GatherND(x, rows)  y = ReduceSum<keepdims=0>(c) }""")
    (fixed,) = trtc.check(model, "rtx").fixed
    assert (fixed.fixed_by, fixed.step) == ("dense_mask", "dense_masks") and fixed.fix
    assert "dense_mask" not in [each.fixed_by for each in trtc.check(model, "rtx", disable=fixed.step).fixed]


def test_every_node_that_one_rewrite_replaces_is_credited_to_it():
    graph = SUPPRESSION.replace(
        "y = Add(rows, one)", "more = NonMaxSuppression(b, s, one, t, t)  y = Concat<axis=0>(rows, more)"
    )
    fixed = trtc.check(parse(graph), "rtx").fixed
    assert [each.step for each in fixed if each.op == "NonMaxSuppression"] == ["bound_selections"] * 2
