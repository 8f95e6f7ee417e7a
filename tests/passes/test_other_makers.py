"""Plugins and fallback operators: verified against reference kernels, batched, narrowed to fp16, and built."""

import attrs
import numpy as np
import pytest
from converter_cases import SIZES
from plugin_cases import BATCHED, CASES, case

import trtc
from support import (
    HAS_RTX,
    assert_same,
    corpus_cases,
    floats,
    needs_gpu,
    needs_rtx,
    ops,
    parse,
    saved_and_loaded,
    verified,
)
from trtc.backend.tensorrt import build_folder
from trtc.bench.harness import PASSED, Trial, judge_in
from trtc.errors import VerificationError
from trtc.pipeline.diagnosis import IllegalModel
from trtc.reference.with_kernels import WithKernels

REPORTS = [
    "aten-fallback",
    "deformable-attention-plugin",
    "efficient-nms-plugin",
    "mmcv-modulated-deform-conv",
    "mmdeploy-grid-sampler",
    "ms-groupnorm-nhwcconv",
]
SMALL = {"n": "1:2:2", "m": "7:7:10"}
BUILT = ("efficient_nms", "mmdeploy_nms", "deformable_attention", "point_pillars", "diffusion", "soft_nms")


def small(model):
    names = {dim.dim_param for each in model.graph.input for dim in each.type.tensor_type.shape.dim}
    return {"dims": {name: each for name, each in SMALL.items() if name in names}}


@pytest.mark.parametrize("name", CASES)
def test_it_is_decomposed_and_verified(name):
    model = CASES[name].model()
    result = verified(model, inputs=CASES[name].feed(SIZES[0], 0), **small(model))
    assert not any(node.domain for node in result.model.graph.all_nodes())


@pytest.mark.parametrize("name", BATCHED)
def test_a_fixed_batch_is_made_dynamic_in_fp16(name):
    model = attrs.evolve(BATCHED[name], inputs=BATCHED[name].inputs.replace("[n", "[1")).model()
    result = trtc.compile(model, "orin", batch="1:2:3", precision="fp16", **small(model))
    assert "stacked" in result.manifest.verification.detail and result.manifest.verification.verified
    assert result.manifest.stages[0].inputs[0].max[0] == 3


@pytest.mark.parametrize("folder", corpus_cases("reports", REPORTS))
def test_the_reports_give_their_stored_answers(folder, worker):
    verdict = judge_in(worker, Trial(folder, "onnx", "orin"))
    assert verdict.status == "ok", verdict.detail


@needs_rtx
@pytest.mark.parametrize("way", ["direct", "parser"])
@pytest.mark.parametrize("name", BUILT)
def test_it_builds(name, way, tmp_path, worker):
    verdict = judge_in(worker, Trial(CASES[name].write(tmp_path / name), way, "rtx"))
    assert verdict.status in PASSED, verdict.detail


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_the_engine_agrees_with_the_reference_kernels(name, tmp_path, worker):
    verdict = judge_in(worker, Trial(CASES[name].write(tmp_path / name), "direct", "native"))
    assert verdict.status == "ok", verdict.detail


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", ["efficient_nms", "batched_nms"])
def test_the_reference_kernel_agrees_with_nvidias_plugin(name, tmp_path):
    if HAS_RTX:
        pytest.skip("TensorRT-RTX ships no plugins")
    model, feed = CASES[name].model(), CASES[name].feed(SIZES[0], 0)
    trtc.compile(model, "native", plugins=model.graph.node[-1].op_type, **small(model)).save(tmp_path / "out")
    build_folder(tmp_path / "out", check=False)
    found = trtc.load(tmp_path / "out", "tensorrt").run(feed)
    assert_same(list(found.values()), list(WithKernels(model, 1).run(feed).values()))


# The second box has an IoU of exactly 0.5 with the first, and the last score is exactly the threshold.
BOXES, SCORES = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]), np.float32([[[0.9], [0.8], [0.25]]])


@pytest.mark.parametrize(
    ("call", "scores", "classes"),
    [
        ("EfficientNMS_TRT<score_threshold=0.25, iou_threshold=0.5, max_output_boxes=3>", [0.9, 0.25, 0], [0, 0, 0]),
        ("BatchedNMS_TRT<scoreThreshold=0.25, iouThreshold=0.5, topK=3, keepTopK=3>", [0.9, 0.8, 0], [0, 0, -1]),
    ],
)
def test_each_plugin_has_its_own_ties_and_padding(call, scores, classes, tmp_path):
    model = case("float[1, 3, 4] b, float[1, 3, 1] s", f"count, boxes, best, labels = {call}(b, s)").model()
    found = saved_and_loaded(verified(model, inputs={"b": BOXES, "s": SCORES}), tmp_path).run({"b": BOXES, "s": SCORES})
    assert (found["count"].item(), found["labels"].tolist()) == (2, [classes])
    assert_same([found["best"]], [np.float32([scores])])


@pytest.mark.parametrize(("limit", "kept"), [(0.3, 2), (0.4, 3), (0.8, 4)])
def test_rotated_boxes_whose_edges_coincide(limit, kept, tmp_path):
    """Against the first: itself, itself turned right round, an IoU of 1/3, a neighbour, and an octagon's 0.707."""
    centres, angles = [0, 0, 0, 1, -2, 0], [0, 0, np.pi, 0, 0, np.pi / 4]
    feed = {
        "b": np.float32([[[[x, 0, 2, 2, a]] for x, a in zip(centres, angles)]]),
        "s": np.float32([[[6], [5], [4], [3], [2], [1]]]),
    }
    call = f"d, labels = TRTBatchedRotatedNMS<topk=6, keep_topk=6, score_threshold=0.0, iou_threshold={limit}>(b, s)"
    result = verified(case("float[1, 6, 1, 5] b, float[1, 6, 1] s", call).model(), inputs=feed)
    assert np.count_nonzero(saved_and_loaded(result, tmp_path).run(feed)["labels"] == 0) == kept


def test_the_declared_type_of_a_result_holds(tmp_path):
    graph = """g (float[1, 3, 1, 4] b, float[1, 3, 1] s) => (int64[1, 3] y) <int64[1, 3] labels> {
        rows, labels = mmdeploy.TRTBatchedNMS<topk=3, keep_topk=3, score_threshold=0.3, iou_threshold=0.4>(b, s)
        y = Add(labels, one) }"""
    loaded = saved_and_loaded(verified(parse(graph, domains=["mmdeploy"], one=np.int64(1))), tmp_path)
    assert_same([loaded.run({"b": BOXES[:, :, None], "s": SCORES})["y"]], [np.int64([[1, 0, 0]])])


def test_a_width_that_is_declared_wrongly_is_ignored():
    graph = "g (float[n, 3] x) => (float[n, 2] y) { y = ai.onnx.ml.ArrayFeatureExtractor(x, at) }"
    assert verified(parse(graph, domains=["ai.onnx.ml"], at=np.int64([1]))).manifest.outputs[0].shape == ["n", 1]


def test_a_model_that_magnifies_rounding_is_compared_in_pieces():
    body = "a = GroupNormalizationPlugin<num_groups=2>(x, #(4,), #(4,))  b = Mul(a, #100000.0)  y = Sin(b)"
    verified(case("float[n, 4, 9] x", body).model(), level="piecewise")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_plugin_that_is_kept_has_shapes_and_is_verified(precision):
    result = verified(CASES["efficient_nms"].model(), plugins="EfficientNMS_TRT", precision=precision)
    assert ops(result.model) == ["EfficientNMS_TRT"]
    assert [each.shape for each in result.manifest.outputs] == [["n", 1], ["n", 9, 4], ["n", 9], ["n", 9]]


def test_a_users_rule_comes_first_and_is_held_to_the_kernel(tmp_path):
    (rules := tmp_path / "mine.pat").write_text(
        'legalize mine "Wrong." match acme.LReLU_TRT(x, **rest) rewrite Relu(x)'
    )
    with pytest.raises(VerificationError, match="mine"):
        trtc.compile(case("float[n, 4] x", "y = acme.LReLU_TRT<negSlope=0.5>(x)").model(), "orin", rules=rules)


def test_an_operator_with_no_kernel_beside_one_with_a_kernel_is_not_blamed_on_the_inputs(tmp_path):
    (rules := tmp_path / "mine.pat").write_text('legalize mine "Negate." match acme.Minus(x) rewrite Neg(x)')
    model = case("float[2, 4] x", "a = LReLU_TRT<negSlope=0.5>(x)  y = acme.Minus(a)").model()
    found = trtc.compile(model, "orin", rules=rules, inputs={"x": floats(2, 4)}).manifest.verification
    assert not found.verified and "no operator acme.Minus" in found.detail


def test_a_fallback_with_a_text_argument_is_named():
    body = 'how = Constant<value="linear">()  y = ATen<operator="quantile">(x, #0.5, #1, #False, how)'
    with pytest.raises(IllegalModel, match=r"aten\.quantile"):
        trtc.compile(case("float[n, 4] x", body).model(), "orin")


def test_an_unknown_fallback_is_named_and_a_rule_can_match_it(tmp_path):
    model = case("float[n, 4] x", 'y = org.pytorch.aten.ATen<operator="sinc", overload_name="">(x)').model()
    with pytest.raises(IllegalModel, match=r"(?s)aten\.sinc.*newer opset"):
        trtc.compile(model, "orin")
    (rules := tmp_path / "mine.pat").write_text(
        'legalize sinc "Sinc." match aten.sinc(x) rewrite Div(Sin(Mul(x, pi)), Mul(x, pi))'
    )
    assert "no reference for sinc" in trtc.compile(model, "orin", rules=rules).manifest.verification.detail


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("EfficientNMS_TRT<score_threshold=0.5, max_output_boxes=3>(b, s)", "lacks its attribute iou_threshold"),
        ("TRTBatchedNMS<topk=3, keep_topk=-1, score_threshold=0.1, iou_threshold=0.5>(b, s)", "at least one box"),
        ("TRT.EfficientNMS_TRT<novel=1>(b, s)", "attribute novel"),
        ("mmdeploy.grid_sampler<padding_mode=7>(b, s)", "no such mode"),
        ("PillarScatterPlugin(b, b, s)", "pillar_scatter"),
    ],
)
def test_another_form_is_refused_with_the_reason(call, reason):
    with pytest.raises(IllegalModel, match=reason):
        trtc.compile(case("float[1, 3, 4] b, float[1, 3, 1] s", f"y = {call}").model(), "orin")


def test_kernels_run_among_branches_functions_and_unsorted_nodes():
    graph = """g (float16[n, 4] x, float16 c) => (y, z) {
        y = If(yes) <then_branch = t () => (p) { p = Add(a, w) }, else_branch = f () => (q) { q = Neg(x) }>
        a = local.Leaky(x)  yes = Greater(c, zero)  z = LReLU_TRT<negSlope=0.25>(y) }
        <domain: "local", opset_import: ["": 18]> Leaky (x) => (y) { y = LReLU_TRT<negSlope=0.5>(x) }"""
    verified(parse(graph, domains=["local"], w=np.float16(floats(4)), zero=np.float16(0)))
