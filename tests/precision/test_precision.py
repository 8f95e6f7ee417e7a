"""`--precision fp16`."""

import re

import attrs
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import ROOT, corpus_cases, corpus_shapes, floats, needs_rtx, ops, parse, run
from trtc.accuracy.deviation import deviations
from trtc.backend.tensorrt import build_folder
from trtc.bench.models import fetch
from trtc.bench.samples import SAMPLES
from trtc.cli import main
from trtc.compiler.describe_precision import describe_accuracy
from trtc.errors import TrtcError, UsageError, VerificationError
from trtc.onnx_io.lift import lift
from trtc.precision.candidates import Reason
from trtc.serving.trtexec import commands

W = floats(8, 8) / 3


def in_fp16(result):
    """The operators that read fp16, in order."""
    found = []
    for model in result.stages:
        program = lift(model)
        reads = (
            node for node in program.nodes() if any(v and program.fact(v).dtype.name == "FLOAT16" for v in node.inputs)
        )
        found += [node.op_type for node in reads if node.op_type != "Cast"]
    return found


def narrowed(graph, target="orin", settings=None, **weights):
    result = trtc.compile(parse(graph, **{"w": W} | weights), target, precision="fp16", **settings or {})
    assert result.manifest.verification.verified
    return result


def kept(result, reason):
    return result.manifest.accuracy.float32.get(reason.value, [])


def test_products_and_what_follows_them_are_narrowed_and_the_interface_is_not():
    result = narrowed("g (float[n, 8] x) => (y) { s = Tanh(x)  a = MatMul(s, w)  r = Relu(a)  y = MatMul(r, w) }")
    assert in_fp16(result) == ["MatMul", "Relu", "MatMul"]
    assert [node.op_type for node in result.model.graph].count("Cast") == 2
    assert [each.dtype for each in (*result.model.graph.inputs, *result.model.graph.outputs)] == [ir.DataType.FLOAT] * 2
    assert 1e-5 < result.manifest.accuracy.largest_error <= 1e-2
    assert 50 < result.manifest.accuracy.snr_db["y"] < 75
    assert result.manifest.accuracy.multiply_adds == 1
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)


def test_statistics_stay_wide():
    graph = """g (float[n, 8] x) => (y) <int64[1] last = {-1}, float eps = {1e-3}> {
        a = MatMul(x, w)  square = Mul(a, a)  mean = ReduceMean(square, last)  safe = Add(mean, eps)
        root = Sqrt(safe)  unit = Div(a, root)  y = MatMul(unit, w)
    }"""
    assert in_fp16(narrowed(graph)) == ["MatMul", "MatMul"]


def test_index_arithmetic_stays_wide():
    graph = """g (float[n, 8] x) => (y) <float lo = {0}, float hi = {7}> {
        a = MatMul(x, w)  c = Clip(a, lo, hi)  i = Cast<to=6>(c)  rows = Gather(w, i)  y = Relu(rows)
    }"""
    assert in_fp16(narrowed(graph)) == []


def test_everything_that_feeds_a_size_stays_wide():
    graph = """g (float[1, 8] x) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        a = MatMul(x, w)  r = Relu(a)  d = MatMul(r, w)  p = Sigmoid(d)  total = ReduceSum<keepdims=0>(p)
        up = Ceil(total)  count = Cast<to=7>(up)  steps = Range(zero, count, one)
        f = Cast<to=1>(steps)  column = Unsqueeze(f, last)  rows = Mul(column, d)  y = Gemm(rows, w)
    }"""
    result = narrowed(graph)
    assert len(result.stages) == 2
    assert in_fp16(result) == ["Gemm"]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("scale", "expected"), [(1, ["MatMul"]), (1e5, [])])
def test_what_is_seen_not_to_fit_stays_wide(scale, expected, verify):
    model = parse("g (float[2, 8] x) => (y) { y = MatMul(x, w) }", w=W)
    result = trtc.compile(
        model, "orin", precision="fp16", inputs={"x": floats(2, 8) * np.float32(scale)}, verify=verify
    )
    assert in_fp16(result) == expected


def test_a_huge_mask_is_clipped_though_no_trial_shows_it():
    graph = """g (float[n, 8] x) => (y) <float far = {100}, float huge = {-3e38}> {
        a = MatMul(x, w)  beyond = Sub(x, far)  on = Relu(beyond)  mask = Mul(on, huge)  scores = Add(a, mask)
        p = Softmax(scores)  y = MatMul(p, w)
    }"""
    result, x = narrowed(graph), floats(2, 8)
    x[0, 3] = 101
    assert in_fp16(result) == ["MatMul", "Add", "Softmax", "MatMul"]
    np.testing.assert_allclose(run(result.model, x=x)[0], run(parse(graph, w=W), x=x)[0], atol=0.01)


def test_a_node_marked_full_precision_stays_wide():
    graph = "g (int32[n, 8] x) => (y) <int32 lo = {-9}, int32 hi = {9}> { c = Clip(x, lo, hi)  y = MatMul(c, w) }"
    assert in_fp16(narrowed(graph, w=(W * 9).astype(np.int32))) == []


def test_the_part_that_loses_accuracy_is_found_and_stays_wide():
    graph = """g (float[n, 8] x) => (y) <float far = {3000}> {
        up = Add(x, far)  a = MatMul(up, turn)  down = Sub(a, far)  y = Gemm(down, w)
    }"""
    result = narrowed(graph, turn=np.roll(np.eye(8, dtype=np.float32), 1, 0))
    assert in_fp16(result) == ["Gemm"]
    assert kept(result, Reason.SENSITIVE) == ["a", "down"]
    assert (result.manifest.accuracy.fp16_layers, result.manifest.accuracy.layers) == (1, 2)


def test_branches_stay_wide_and_read_what_they_did():
    graph = """g (float[n, 8] x, bool c) => (y) {
        a = MatMul(x, w)
        y = If(c) <then_branch = yes () => (float[n, 8] t) { t = Gemm(a, w) },
                   else_branch = no () => (float[n, 8] e) { e = Relu(a) }>
    }"""
    result = narrowed(graph)
    assert in_fp16(result) == ["MatMul"]
    assert kept(result, Reason.NESTED) == ["t"]


def test_a_model_that_cannot_be_run_is_refused():
    graph = "g (float[n, 8] x) => (y) { i = Cast<to=7>(x)  j = Add(i, far)  y = Gather(w, j) }"
    with pytest.raises(TrtcError, match=r"fp16 has to see which values fit.*--inputs"):
        narrowed(graph, far=np.int64(1000))


@needs_rtx
@pytest.mark.parametrize("parser", [False, True])
def test_it_builds_on_a_strongly_typed_release(parser, tmp_path):
    graph = """g (float[n, 8, 8] x) => (y) {
        c = Conv(x, k)  r = LeakyRelu(c)  n = LayerNormalization(r, s)  a = MatMul(n, w)  p = Softmax(a)  y = MatMul(p, n)
    }"""
    result = narrowed(graph, "rtx", k=W[..., None], s=floats(8))
    assert in_fp16(result) == ["Conv", "LeakyRelu", "LayerNormalization", "MatMul", "Softmax", "MatMul"]
    result.save(tmp_path / "out")
    assert build_folder(tmp_path / "out", parser=parser).stages[0].engine


def chain(depth=24, fragile=(5, 17)):
    """Layers that each keep the norm. The fragile ones work on a large offset, which their rounding swamps."""
    lines, weights = [], {"far": np.float32(400)}
    for at in range(depth):
        turn = np.linalg.qr(floats(8, 8, seed=at))[0]
        weights |= {f"w{at}": turn, f"back{at}": turn.sum(0) * 400}
        plain = f"[layer{at}] h{at + 1} = MatMul(h{at}, w{at})"
        offset = (
            f"up{at} = Add(h{at}, far)  [layer{at}] m{at} = MatMul(up{at}, w{at})  h{at + 1} = Sub(m{at}, back{at})"
        )
        lines.append(offset if at in fragile else plain)
    return parse(f"g (float[n, 8] h0) => (float[n, 8] h{depth}) {{ {'  '.join(lines)} }}", **weights)


def sensitive_layers(result):
    return {name for name in kept(result, Reason.SENSITIVE) if name.startswith("layer")}


def test_sensitive_layers_are_found_wherever_they_are():
    result = trtc.compile(chain(), "orin", precision="fp16")
    assert {"layer5", "layer17"} <= sensitive_layers(result) <= {"layer4", "layer5", "layer16", "layer17"}
    assert result.manifest.accuracy.snr_db["h24"] > 50
    # TF32 alone would round their operands as fp16 does.
    assert result.manifest.stages[0].tf32 and ops(result.model).count("Floor") >= 2


def test_a_stricter_budget_keeps_more_in_float32():
    found = [
        trtc.compile(chain(fragile=()), "orin", precision="fp16", accuracy=db).manifest.accuracy for db in (40, 62, 90)
    ]
    assert 24 == found[0].fp16_layers > found[1].fp16_layers > found[2].fp16_layers == 0
    assert all(each.snr_db["h24"] >= each.budget_db["h24"] for each in found)


def test_probabilities_at_a_near_tie_keep_no_layer_in_float32():
    x = floats(2000, 8) * 30
    x[0] = [200.06, 199.94, 0, 0, 0, 0, 0, 0]  # equal in fp16
    graph = "g (float[n, 8] x) => (y) { a = MatMul(x, w)  p = Softmax(a)  y = Transpose(p) }"
    found = narrowed(graph, settings={"inputs": {"x": x}}, w=2 * np.eye(8, dtype=np.float32)).manifest.accuracy
    assert (found.multiply_adds, found.probabilities) == (1, ["y"])
    assert found.largest_error > 0.02 and found.snr_db["y"] > 30


def test_a_model_that_drowns_float32s_rounding_is_no_excuse_for_fp16():
    layers = "  ".join(f"[m{at}] a{at} = MatMul(x{at}, w)  x{at + 1} = Tanh(a{at})" for at in range(40))
    graph, feed = f"g (float[4, 64] x0) => (y) {{ {layers}  [last] y = MatMul(x40, w) }}", {"x0": floats(4, 64)}
    result = narrowed(graph, settings={"inputs": feed}, w=floats(64, 64, seed=1))
    wide = kept(result, Reason.SENSITIVE)
    assert "m0" in wide and "last" not in wide
    assert result.manifest.accuracy.snr_db["y"] >= 30


@pytest.mark.parametrize(
    ("changes", "is_explained"),
    [({}, True), ({"snr_db": {"y": 31}}, False), ({"by_metric": True}, False), ({"outliers": ["y"]}, False)],
)
def test_the_summary_says_why_an_output_below_its_budget_passes(changes, is_explained):
    found = narrowed("g (float[n, 8] x) => (y) { y = MatMul(x, w) }").manifest.accuracy
    lines = describe_accuracy(attrs.evolve(found, **{"snr_db": {"y": 26}} | changes))
    assert any('near ties or rounding move "y"' in line for line in lines) == is_explained


def test_each_output_can_have_its_own_budget():
    graph = "g (float[n, 8] x) => (y, z) { [first] y = MatMul(x, w)  t = Tanh(x)  [second] z = MatMul(t, w) }"
    result = narrowed(graph, settings={"accuracy": ["40", "z=100dB"]})
    assert result.manifest.accuracy.budget_db == {"y": 40, "z": 100}
    assert "second" in kept(result, Reason.SENSITIVE)


def test_a_metric_takes_the_budgets_place():
    def close(tolerance):
        return lambda wanted, got: np.abs(wanted["h24"] - got["h24"]).max() < tolerance

    lax, strict = (trtc.compile(chain(), "orin", precision="fp16", accuracy=close(each)) for each in (10, 0.05))
    assert (sensitive_layers(lax), {"layer5", "layer17"} <= sensitive_layers(strict)) == (set(), True)


def test_an_operator_that_was_decomposed_can_be_forced():
    graph = "g (float[n, 8] x) => (y) { a = MatMul(x, w)  [bend] r = Mish(a)  y = MatMul(r, w) }"
    result = narrowed(graph, settings={"fp32_nodes": "Mish"})
    assert kept(result, Reason.FORCED) == ["bend"] and in_fp16(result) == ["MatMul", "MatMul"]


def test_nodes_can_be_forced_either_way():
    result = trtc.compile(chain(fragile=()), "orin", precision="fp16", fp32_nodes=["layer2?", "layer3"])
    assert sorted(kept(result, Reason.FORCED)) == ["layer20", "layer21", "layer22", "layer23", "layer3"]
    graph = "g (float[n, 8] x) => (y) { a = MatMul(x, w)  y = Sigmoid(a) }"
    assert in_fp16(narrowed(graph)) == ["MatMul"]
    assert in_fp16(narrowed(graph, settings={"fp16_nodes": "Sigmoid"})) == ["MatMul", "Sigmoid"]
    with pytest.raises(VerificationError, match=r"missed even with the nodes of --fp16-nodes.*h24"):
        trtc.compile(chain(), "orin", precision="fp16", fp16_nodes="layer5")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp32_nodes": "layer_5"}, 'no node is named "layer_5"; did you mean "layer5"'),
        ({"accuracy": "high"}, "not a positive signal-to-noise ratio"),
        ({"accuracy": float("nan")}, "not a positive signal-to-noise ratio"),
        ({"accuracy": {"h": 40}}, 'no output "h"'),
        ({"accuracy": 40, "precision": "fp32"}, "goes with --precision fp16"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        trtc.compile(chain(), "orin", **{"precision": "fp16"} | settings)


def test_the_users_inputs_are_what_is_judged():
    graph = "g (float[n, 8] x) => (y) <float far = {900}> { a = MatMul(x, turn)  b = Sub(a, far)  y = Gemm(b, w) }"
    turn = np.roll(np.eye(8, dtype=np.float32), 1, 0)
    assert in_fp16(narrowed(graph, turn=turn)) == ["MatMul", "Sub", "Gemm"]
    assert in_fp16(narrowed(graph, settings={"inputs": {"x": floats(4, 8) + 900}}, turn=turn)) == ["Gemm"]


@pytest.mark.parametrize(("longest", "expected"), [(64, []), (2**22, ["gram", "y"])])
def test_ranges_hold_up_to_the_profiles_maximum(longest, expected):
    graph = "g (float[t, 8] x) => (y) { s = Transpose(x)  gram = MatMul(s, x)  y = Gemm(gram, w) }"
    result = narrowed(graph, settings={"dims": {"t": (1, 16, longest)}, "inputs": {"x": floats(16, 8)}})
    assert kept(result, Reason.TOO_LARGE) == expected


RMS = "gram = MatMul(s, x)  square = Mul(gram, gram)  mean = ReduceMean(square)  "


@pytest.mark.parametrize(
    "middle",
    [
        RMS + "root = Sqrt(mean)  factor = Reciprocal(root)  a = Mul(gram, factor)",
        RMS + "factor = Pow(mean, exponent)  a = Mul(gram, factor)",
        "p = Softmax(s)  keep = Greater(s, exponent)  mask = Cast<to=1>(keep)  masked = Mul(p, mask)  a = MatMul(masked, x)",
    ],
    ids=["Reciprocal", "Pow", "masked weights"],
)
def test_what_is_normalized_does_not_grow_with_the_profile(middle):
    graph = f"g (float[t, 8] x) => (y) {{ s = Transpose(x)  {middle}  [last] y = MatMul(a, w) }}"
    settings = {"dims": {"t": (1, 16, 1 << 20)}, "inputs": {"x": floats(16, 8)}}
    assert "last" not in kept(narrowed(graph, settings=settings, exponent=np.float32(-0.5)), Reason.TOO_LARGE)


ATTENTION = """g (float[n, 6, 8] x, bool[n, 1, 6] keep) => (y) <float zero = {{0}}, float two = {{2}}> {{
    q = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  raw = MatMul(q, k)  scores = Div(raw, two)
    mask = Where(keep, zero, masked)  both = Add(scores, mask)  p = Softmax(both)  {} }}"""
GUARDED = "bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, x)"


@pytest.mark.parametrize(
    ("masked", "ending"), [(-3.4e38, "y = MatMul(p, x)"), (-1e9, "y = MatMul(p, x)"), (-np.inf, GUARDED)]
)
def test_masked_attention_is_all_fp16_and_right_where_every_key_is_masked(masked, ending):
    graph, masked = ATTENTION.format(ending), np.float32(masked)
    result = narrowed(graph, masked=masked)
    start = (order := in_fp16(result)).index("Div") - 1
    assert order[start : start + 5] == ["MatMul", "Div", "Add", "Softmax", "MatMul"]
    assert "IsNaN" not in ops(result.model)
    feed = {"x": floats(3, 6, 8), "keep": np.arange(6) < np.reshape([6, 2, 0], (3, 1, 1))}
    (wanted,), (got,) = run(parse(graph, w=W, masked=masked), **feed), run(result.model, **feed)
    np.testing.assert_allclose(got, wanted, atol=0.01)


def test_an_attention_with_no_mask_needs_no_guard_against_masked_rows():
    graph = ATTENTION.format(GUARDED).replace("Add(scores, mask)", "Identity(scores)")
    result = narrowed(graph, masked=np.float32(0))
    assert in_fp16(result)[-4:] == ["MatMul", "Div", "Softmax", "MatMul"] and "IsNaN" not in ops(result.model)


def test_a_detector_is_narrowed_up_to_its_selection():
    graph = """g (float[1, 200, 8] x) => (rows) <int64[1] most = {50}, float[1] overlap = {0.5}, float[1] least = {0.6}> {
        boxes = MatMul(x, corners)  logits = MatMul(x, w)  turned = Transpose<perm = [0, 2, 1]>(logits)
        scores = Sigmoid(turned)  rows = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    assert narrowed(graph, corners=floats(8, 4)).manifest.accuracy.multiply_adds == 1


@pytest.mark.parametrize("target", ["orin", "rtx"])
def test_boxes_with_their_class_offsets_stay_wide(target):
    """The last class, which no input tried has, would put its boxes where fp16 steps by 8."""
    graph = """g (float[1, 200, 8] x) => (rows) <int64[1] most = {50}, float[1] overlap = {0.5}, float apart = {2000}> {
        boxes = MatMul(x, corners)  logits = MatMul(x, w)  biased = Add(logits, prior)  scores = Sigmoid(biased)
        label = ArgMax<axis = 2>(scores)  number = Cast<to = 1>(label)  offset = Mul(number, apart)
        moved = Add(boxes, offset)  best = ReduceMax(scores, last)  turned = Transpose<perm = [0, 2, 1]>(best)
        rows = NonMaxSuppression(moved, turned, most, overlap)
    }"""
    prior, last = np.float32([0, *[-20] * 7]), np.array([2])
    assert in_fp16(narrowed(graph, target, corners=floats(8, 4), prior=prior, last=last)) == ["MatMul", "MatMul"]


def test_scores_stay_wide_though_what_they_select_meets_a_product():
    graph = """g (float[200, 8] x) => (y) <int64[1] k = {20}, int64[1] flat = {200}> {
        logits = MatMul(x, column)  scores = Sigmoid(logits)  row = Reshape(scores, flat)  top, at = TopK(row, k)
        chosen = Gather(x, at)  y = MatMul(chosen, w)
    }"""
    assert in_fp16(narrowed(graph, column=floats(8, 1) * 2)) == ["MatMul", "MatMul"]


def test_a_selection_is_judged_by_its_scores_too():
    graph = "g (float[n, 8] x) => (y) <float far = {3000}> { up = Add(x, far)  a = MatMul(up, turn)  b = Sub(a, far)  y = ArgMax<axis = 1>(b) }"
    assert in_fp16(narrowed(graph, turn=np.eye(8, dtype=np.float32))) == []
    assert in_fp16(narrowed("g (float[n, 8] x) => (y) { a = MatMul(x, w)  y = ArgMax<axis = 1>(a) }")) == ["MatMul"]


@pytest.mark.parametrize("case", corpus_cases("architectures", ["detector-with-nms", "rtdetr-script", "qwen2-dynamo"]))
def test_nine_layers_in_ten_are_narrowed(case):
    accuracy = trtc.compile(
        case / "model.onnx", "orin", precision="fp16", inputs=case / "feed0.npz", **corpus_shapes(case)
    ).manifest.accuracy
    assert accuracy.fp16_layers >= 0.9 * accuracy.layers


@pytest.mark.parametrize(("swaps", "moved"), [(1, 0), (3, 297)])
def test_a_pair_of_look_alike_rows_among_hundreds_is_no_wrong_order(swaps, moved):
    rows = floats(1, 300, 6)
    swapped = rows.copy()
    for at in range(swaps):
        swapped[:, [at, 299 - at]] = rows[:, [299 - at, at]]
    assert deviations({"y": rows}, {"y": swapped}, {"y": 1})["y"].moved == moved


CUSTOM = "g (float[n, 8] x) => (float[n, 8] y) <float[n, 8] s> { a = MatMul(x, w)  s = acme.Snake<alpha = 2.0>(a)  y = Gemm(s, w) }"


def test_what_comes_before_a_plugin_is_narrowed():
    result = trtc.compile(parse(CUSTOM, domains=["acme"], w=W), "orin", precision="fp16", plugins="Snake")
    assert (in_fp16(result), kept(result, Reason.PLUGIN)) == (["MatMul"], ["y"])


def test_a_custom_operator_that_a_rule_replaces_does_not_stand_in_the_way():
    result = trtc.compile(
        parse(CUSTOM, domains=["acme"], w=W), "orin", precision="fp16", rules=ROOT / "examples/snake.pat"
    )
    assert "Gemm" in in_fp16(result)
    assert result.answers.standard == "the float32 result"


def test_the_summary_and_the_report_say_what_is_not_fp16(tmp_path, capsys):
    onnx.save(chain(), model := tmp_path / "chain.onnx")
    flags = f"-t orin --precision fp16 --fp32-nodes layer0 --accuracy 45 -o {tmp_path}/out --report {tmp_path}/r.html"
    assert main(["compile", str(model), *flags.split()]) == 0
    assert re.search(r"fp16 +\d\d% of the multiply-adds, in \d\d of 24 Conv and MatMul layers", capsys.readouterr().out)
    page = (tmp_path / "r.html").read_text()
    assert all(text in page for text in (Reason.FORCED.value, "layer0", Reason.SENSITIVE.value, "layer17"))


def test_the_trtexec_line_holds_the_float32_layers(tmp_path):
    graph = "g (float[n, 8] x) => (y) { a = MatMul(x, w)  [sum] s = ReduceSum(a)  [scale] u = Div(a, s)  [last] y = MatMul(u, w) }"
    result = narrowed(graph)
    old, _, new = commands(result.manifest, result.stages, tmp_path)
    assert {"--fp16", "--precisionConstraints=obey", "--layerPrecisions=sum:fp32,scale:fp32"} <= {*old.arguments}
    assert "--layerOutputTypes=sum:fp32,scale:fp32" in old.arguments
    assert "--stronglyTyped" in new.arguments and "--precisionConstraints=obey" not in new.arguments


@pytest.mark.download
def test_piper_keeps_its_length_and_its_sound():
    result = trtc.compile(fetch("piper"), "orin", precision="fp16", inputs=SAMPLES["piper"]())
    assert {"Conv", "ConvTranspose"} <= set(in_fp16(result))
    assert result.manifest.accuracy.multiply_adds > 0.9
    assert result.manifest.accuracy.snr_db["output"] >= 30
    assert all("output" in each.expected for each in result.answers.samples)
