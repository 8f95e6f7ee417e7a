"""`--precision fp16`."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import floats, needs_rtx, parse, run
from trtc.backend.onnx import emit
from trtc.backend.tensorrt.folder import build_folder
from trtc.bench.models import fetch
from trtc.errors import TrtcError
from trtc.precision.casts import round_every_result
from trtc.precision.half import TOLERANCE
from trtc.rewrite.lifting import lift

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


def narrowed(graph, target="orin", **weights):
    result = trtc.compile(parse(graph, **{"w": W} | weights), target, precision="fp16")
    assert result.manifest.verification.verified
    return result


def with_rounding(model):
    program = lift(model)
    round_every_result(program)
    return emit(program)


def test_products_and_what_follows_them_are_narrowed_and_the_interface_is_not():
    result = narrowed("g (float[n, 8] x) => (y) { s = Tanh(x)  a = MatMul(s, w)  r = Relu(a)  y = MatMul(r, w) }")
    assert in_fp16(result) == ["MatMul", "Relu", "MatMul"]
    assert [node.op_type for node in result.model.graph].count("Cast") == 2
    assert [each.dtype for each in (*result.model.graph.inputs, *result.model.graph.outputs)] == [ir.DataType.FLOAT] * 2
    assert 1e-5 < result.manifest.verification.largest_error <= TOLERANCE
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)


def test_verification_rounds_and_overflows_between_nodes():
    graph = "g (float[2] x) => (y) { h = Cast<to=10>(x)  a = Add(h, c)  s = Sub(a, c)  y = Cast<to=1>(s) }"
    model = with_rounding(parse(graph, c=np.array([2048, 60000], np.float16)))
    np.testing.assert_array_equal(run(model, x=np.array([0.5, 10000], np.float32))[0], [0, np.inf])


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


def test_a_huge_mask_stays_wide_though_no_trial_shows_it():
    graph = """g (float[n, 8] x) => (y) <float far = {100}, float huge = {-3e38}> {
        a = MatMul(x, w)  beyond = Sub(x, far)  on = Relu(beyond)  mask = Mul(on, huge)  scores = Add(a, mask)
        p = Softmax(scores)  y = MatMul(p, w)
    }"""
    assert in_fp16(narrowed(graph)) == ["MatMul", "MatMul"]


def test_a_node_marked_full_precision_stays_wide():
    graph = "g (int32[n, 8] x) => (y) <int32 lo = {-9}, int32 hi = {9}> { c = Clip(x, lo, hi)  y = MatMul(c, w) }"
    assert in_fp16(narrowed(graph, w=(W * 9).astype(np.int32))) == []


def test_the_part_that_loses_accuracy_is_found_and_stays_wide():
    graph = """g (float[n, 8] x) => (y) <float far = {3000}> {
        up = Add(x, far)  a = MatMul(up, turn)  down = Sub(a, far)  y = Gemm(down, w)
    }"""
    result = narrowed(graph, turn=np.roll(np.eye(8, dtype=np.float32), 1, 0))
    assert in_fp16(result) == ["Gemm"]
    assert "fp16 serves 1 of 2" in result.manifest.preconditions[-1]


def test_branches_stay_wide_and_read_what_they_did():
    graph = """g (float[n, 8] x, bool c) => (y) {
        a = MatMul(x, w)
        y = If(c) <then_branch = yes () => (float[n, 8] t) { t = Gemm(a, w) },
                   else_branch = no () => (float[n, 8] e) { e = Relu(a) }>
    }"""
    assert in_fp16(narrowed(graph)) == ["MatMul"]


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


@pytest.mark.download
def test_piper_keeps_its_length_and_its_sound(tmp_path):
    result = trtc.compile(fetch("piper"), "orin", precision="fp16")
    assert {"Conv", "ConvTranspose"} <= set(in_fp16(result))
    result.save(tmp_path / "out")
    for stage, model in zip(result.manifest.stages, result.stages):
        ir.save(with_rounding(model), tmp_path / "out" / stage.onnx)
    compiled = trtc.load(tmp_path / "out", "onnxruntime")
    for count in (15, 100):
        ids = np.random.default_rng(count).integers(14, 60, (1, count)) * (np.arange(count) % 2)
        feed = {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}
        (wanted,), (got,) = run(fetch("piper"), **feed), compiled.run(feed).values()
        assert got.shape == wanted.shape
        snr = 10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2))
        assert snr >= 30
