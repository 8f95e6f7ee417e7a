"""Forms that TensorRT 8.5.2 builds and gets wrong are gone from what is compiled for it, and stay for other targets."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from operator_cases import CASES

import trtc
from support import assert_same, compiled_alike, corpus_feeds, floats, needs_gpu, ops, parse, run
from trtc.analysis import dims
from trtc.backend.tensorrt import build_folder
from trtc.bench.harness import Trial, case_shapes, judge_in
from trtc.errors import UsageError
from trtc.onnx_io.lift import lift

INF = np.float32("inf")
INFINITE = ["compared_with_infinity", "masked_with_infinity", "filled_with_infinity"]
SUPPRESSION = """g (float[1, n, 4] boxes, float[1, 2, n] scores) => (int64[k, 3] y) {
    y = NonMaxSuppression(boxes, scores, most, overlap) }"""


def emitted(model, tmp_path, target="orin", **settings):
    trtc.compile(model, target, **settings).save(tmp_path / target)
    return onnx.load(tmp_path / target / "model.onnx")


def lone_infinities(model):
    nodes = list(ir.from_proto(model).graph.all_nodes())
    tensors = [value.const_value for node in nodes for value in node.inputs if value is not None]
    tensors += [node.attributes["value"].value for node in nodes if "value" in node.attributes]
    return [each for each in tensors if each is not None and each.size == 1 and np.isinf(each.numpy()).all()]


@pytest.mark.parametrize("name", INFINITE)
def test_no_lone_infinity_is_left(name, tmp_path):
    assert not lone_infinities(emitted(CASES[name].model(), tmp_path))
    assert lone_infinities(emitted(CASES[name].model(), tmp_path, "rtx"))


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_row_that_is_all_masked_is_still_nan(name, dtype, tmp_path):
    model = parse(
        f"g ({name}[n, 2, 3] x, bool[n, 1, 3] c) => ({name}[n, 2, 3] y) {{ s = Where(c, low, x) y = Softmax(s) }}",
        low=dtype(-INF),
    )
    result = emitted(model, tmp_path)
    feed = {"x": floats(2, 2, 3).astype(dtype), "c": np.array([[[1, 1, 1]], [[0, 1, 0]]], bool)}
    assert_same(run(result, **feed), run(model, **feed))
    assert np.isnan(run(result, **feed)[0][0]).all()
    assert [node.op_type for node in result.graph.node if "x" in node.input] == ["Where"]  # the rest is mask-sized


@pytest.mark.parametrize(("lo", "hi", "kept"), [(0.5, INF, ["Max"]), (-INF, 0.5, ["Min"])])
def test_an_infinite_bound_is_dropped(lo, hi, kept, tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = Clip(x, lo, hi) }", lo=np.float32(lo), hi=np.float32(hi))
    result, x = emitted(model, tmp_path), np.float32([-INF, -1, 1, INF])
    assert ops(result) == kept
    assert_same(run(result, x=x), run(model, x=x))


def test_a_loop_starts_from_infinity(tmp_path):
    model = parse(
        """g (float[n] x) => (float y) {
            trips = Size(x)
            y = Loop(trips, , high) <body = b (int64 i, bool c, float least) => (bool go, float lower) {
                go = Identity(c)  one = Gather(x, i)  lower = Min(least, one) }> }""",
        high=INF,
    )
    result = emitted(model, tmp_path)
    assert not lone_infinities(result)
    assert run(result, x=np.float32([INF, INF]))[0] == INF


def test_pairs_are_counted_without_a_cast_of_bools(tmp_path):
    def casts_of_comparisons(model):
        made_by = {node.output[0]: node.op_type for node in model.graph.node}
        casts = [node for node in model.graph.node if node.op_type == "Cast"]
        return sum(made_by.get(node.input[0]) in ("Less", "Greater", "And") for node in casts)

    assert casts_of_comparisons(emitted(CASES["pairs_counted"].model(), tmp_path)) == 0
    assert casts_of_comparisons(emitted(CASES["pairs_counted"].model(), tmp_path, "rtx")) == 8


def test_scatter_nd_merges_no_free_axis(tmp_path):
    case = CASES["scatter_nd"].write(tmp_path / "case")
    result = emitted(case / "model.onnx", tmp_path, **case_shapes(case), inputs=corpus_feeds(case))
    inferred = onnx.shape_inference.infer_shapes(result).graph
    tensors = {each.name: each.type.tensor_type.shape.dim for each in (*inferred.input, *inferred.value_info)}
    assert all(len(tensors[node.input[0]]) == 1 for node in inferred.node if node.op_type == "Reshape")


LARGE_SCATTERS = {
    "rows": ("[k, 3]", "[n, m, 1]", "[n, m, 3]"),
    "cells": ("[k, j]", "[n, m, 2]", "[n, m]"),
    "blocks": ("[k, j, 2]", "[n, m, 1]", "[n, m, j, 2]"),
}
SCATTER_RANGES = {"n": "1:4:8", "m": "1:300:2000", "k": "1:500:4000", "j": "1:3:5"}


def large_scatter(form):
    x, i, u = LARGE_SCATTERS[form]
    return parse(f"""g (float{x} x, int64{i} i, float{u} u) => (float{x} sum, float{x} most) {{
        sum = ScatterND <reduction="add"> (x, i, u)  most = ScatterND <reduction="max"> (x, i, u) }}""")


def large_scatter_feeds(form):
    for sizes in [(4, 300, 500, 3), (1, 1, 1, 1), (3, 7, 5, 2), (2, 411, 37, 5), (8, 700, 4000, 4)]:
        named = dict(zip("nmkj", sizes))
        x, i, u = ([named.get(each) or int(each) for each in text[1:-1].split(", ")] for text in LARGE_SCATTERS[form])
        limits = np.array(x[: i[-1]])
        yield {"x": floats(*x), "i": np.random.default_rng(0).integers(-limits, limits, i), "u": floats(*u, seed=1)}


@pytest.mark.parametrize("form", LARGE_SCATTERS)
@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("tensorrt", marks=[pytest.mark.gpu, needs_gpu])])
def test_a_large_scatter_nd_merges_no_axis_of_what_it_compares(form, backend, tmp_path):
    model, target = large_scatter(form), "orin" if backend == "onnxruntime" else "native"
    ranges = {name: span for name, span in SCATTER_RANGES.items() if name in "".join(LARGE_SCATTERS[form])}
    result = trtc.compile(model, target, dims=ranges)
    assert "Loop" in ops(result.model)
    program = lift(result.model)
    for node in program.nodes("ScatterElements"):  # in a loop, the engine fails with fewer rows than updates
        assert dims.at_most(*(program.fact(node.inputs[index]).shape[0] for index in (1, 0)))
    for node in program.nodes("Reshape"):
        assert node.inputs[0].name == "x" or program.fact(node.outputs[0]).rank >= program.fact(node.inputs[0]).rank
    result.save(tmp_path / "out", engines=backend == "tensorrt")
    loaded = trtc.load(tmp_path / "out", backend)
    for feed in large_scatter_feeds(form):
        assert_same(list(loaded.run(feed).values()), run(model, **feed))


def suppression_feed(count):
    corners = np.random.default_rng(count).uniform(0, 50, (1, count, 2)).astype(np.float32)
    return {"boxes": np.concatenate([corners, corners + 20], axis=2), "scores": floats(1, 2, count).round(1)}


@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("tensorrt", marks=[pytest.mark.gpu, needs_gpu])])
def test_the_suppression_loop_has_static_shapes(backend, tmp_path):
    model = parse(SUPPRESSION, most=[50], overlap=np.float32([0.4]))
    target = "orin" if backend == "onnxruntime" else "native"
    trtc.compile(model, target, dims={"n": "1:200:6000"}).save(tmp_path / "out", engines=backend == "tensorrt")
    inferred = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out" / "model.onnx"))
    sizes = {
        each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in inferred.graph.value_info
    }
    (loop,) = (node for node in inferred.graph.node if node.op_type == "Loop")
    assert sizes[loop.input[2]][-1] == 6000
    loaded = trtc.load(tmp_path / "out", backend)
    for feed in map(suppression_feed, (1, 37, 200, 6000)):
        assert_same([loaded.run(feed)["y"]], run(model, **feed))


def test_given_inputs_beyond_32_bits_are_refused():
    model, feed = parse("g (int64[2] x) => (int64[2] y) { y = Neg(x) }"), {"x": np.array([1, 2**40])}
    with pytest.raises(UsageError, match=r'"x" holds 1099511627776.*32 bits'):
        trtc.compile(model, "orin", inputs=[feed])
    assert trtc.compile(model, "rtx", inputs=[feed]).manifest.verification.verified


IN_A_LOOP = {
    "conv": "t = Conv<pads=[1, 1, 1, 1]>(h, w)",
    "strided": "s = Conv<strides=[2, 2], pads=[1, 0, 1, 2]>(h, w)  t = Resize<mode='linear'>(s, , twice)",
    "transposed": "t = ConvTranspose<pads=[1, 1, 1, 1]>(h, w)",
    "counted": "t = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(h)",
    "filled": "p = Pad(h, pads, half)  t = Conv(p, w)",
    "edge": "p = Pad<mode='edge'>(h, pads)  t = Conv(p, w)",
    "reflect": "p = Pad<mode='reflect'>(h, pads)  t = Conv(p, w)",
}


def looping(name):
    image, body = "float[n, 2, 6, 6]", IN_A_LOOP[name].replace("'", '"')
    graph = f"""g ({image} x) => ({image} y) {{ y = Loop(trips, , x) <body = b (int64 i, bool go, {image} h) => (bool on, {image} next)
        {{ on = Identity(go)  {body}  u = Tanh(t)  next = Add(u, x) }}> }}"""
    constants = {"pads": [0, 0, 2, 1, 0, 0, 0, 1], "half": np.float32(0.5), "twice": np.float32([1, 1, 2, 2])}
    return parse(graph, trips=3, w=floats(2, 2, 3, 3) / 4, **constants)


@pytest.mark.parametrize("name", IN_A_LOOP)
def test_a_loop_keeps_nothing_that_myelin_lacks(name):
    lacking = {"Conv", "ConvTranspose", "Pad", "Resize", "AveragePool"}
    for target, keeps_some in (("orin", False), ("rtx", True)):
        result = compiled_alike(looping(name), {"x": floats(3, 2, 6, 6)}, target=target)
        assert any(node.op_type in lacking for node in result.model.graph.all_nodes()) == keeps_some


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", IN_A_LOOP)
def test_the_loop_builds_and_agrees(name, tmp_path):
    trtc.compile(looping(name), "native").save(tmp_path / "out")
    (stage,) = build_folder(tmp_path / "out", quick=True, recover=False).stages
    assert stage.check.startswith("agrees") and not stage.repairs


def test_an_average_with_no_padding_to_count_stays_a_layer():
    """Gathered windows have sizes that TensorRT 8 cannot tell from those of a Conv that they are added to."""
    graph = """g (float[n, 2, h, w] x) => (y) {
        y = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x) }"""
    assert ops(compiled_alike(parse(graph), {"x": floats(1, 2, 5, 8)}).model) == ["AveragePool"]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("way", ["direct", "parser"])
@pytest.mark.parametrize("name", [*INFINITE, "pairs_counted", "scatter_elements", "scatter_nd", "scatter_nd_in_a_loop"])
def test_the_engine_agrees(name, way, tmp_path, worker):
    verdict = judge_in(worker, Trial(CASES[name].write(tmp_path / name), way, "native"))
    assert verdict.status == "ok", verdict.detail
