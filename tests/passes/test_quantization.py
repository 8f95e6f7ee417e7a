"""Quantized models give onnxruntime's answers to the last step, and symmetric int8 stays int8."""

import numpy as np
import pytest

import trtc
from support import corpus_cases, corpus_feeds, floats, ops, parse
from trtc.errors import VerificationError
from typed_support import TARGETS, check, integers

TIES = np.float32(np.arange(-300, 300).reshape(2, 3, 100) / 8)  # with a scale of 0.25, every other one is a tie
QDQ = "g (float[2,3,100] x) => (float[2,3,100] y) {{ q = QuantizeLinear{0}(x, s, z) y = DequantizeLinear{0}(q, s, z) }}"


@pytest.mark.parametrize("zero_point", [np.uint8(117), np.int8(-3), np.int16(7), np.uint8([1, 2, 200])])
def test_asymmetric_ties_round_to_even_before_the_zero_point(zero_point):
    model = parse(QDQ.format(""), 21, s=np.full(zero_point.shape, 0.25, np.float32), z=zero_point)
    assert "QuantizeLinear" not in ops(check(model, "orin", tolerance=0, x=TIES).model)


@pytest.mark.parametrize("zero_point", [np.int8(0), np.uint8(128), np.int8([0, 0, 0])])
@pytest.mark.parametrize("target", TARGETS)
def test_symmetric_stays_int8(zero_point, target):
    model = parse(QDQ.format(""), s=np.full(zero_point.shape, 0.25, np.float32), z=zero_point)
    graph = check(model, target, tolerance=0, x=TIES).model.graph
    assert [node.op_type for node in graph] == ["QuantizeLinear", "DequantizeLinear"]
    assert graph[0].inputs[2].const_value.numpy().dtype == np.int8
    assert "axis" in graph[0].attributes or zero_point.size == 1 or target == "rtx"


def test_blocks():
    scale, zero_point = np.abs(floats(2, 3, 4)) + 0.1, integers("int8", 2, 3, 4) // 4
    check(parse(QDQ.format("<axis=2, block_size=32>"), 21, s=scale, z=zero_point), "orin", tolerance=0, x=TIES)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("target", TARGETS)
def test_at_the_boundary(dtype, target):
    model = parse(
        f"""g (float[2,3,100] x, {dtype}[9] q) => ({dtype}[2,3,100] y, float[9] z) {{
        y = QuantizeLinear(x, s, zero)
        z = DequantizeLinear(q, s, zero)
    }}""",
        s=np.float32(0.25),
        zero=np.zeros((), dtype),
    )
    check(model, target, tolerance=0, x=TIES, q=integers(dtype, 9))


@pytest.mark.parametrize("x", [floats(3, 5), np.abs(floats(3, 5)), np.zeros((3, 5), np.float32)])
def test_dynamic_quantization(x):
    model = parse("g (float[3,5] x) => (uint8[3,5] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    check(model, "orin", tolerance=0, x=x)


@pytest.mark.parametrize(("target", "bytes_each"), [("orin", 2), ("rtx", 1)])
def test_long_integer_sums_are_exact_and_weights_stay_small(target, bytes_each):
    x, w = np.full((2, 3000), 255, np.uint8), integers("int8", 3000, 8) | 64
    model = parse("g (uint8[2,3000] x) => (int32[2,8] y) { y = MatMulInteger(x, w, z) }", w=w, z=np.uint8(2))
    graph = check(model, target, [(x.astype(np.int32) - 2) @ w], x=x).model.graph
    assert sum(each.const_value.nbytes for each in graph.initializers.values()) < bytes_each * w.size + 100


def test_only_the_rows_of_an_embedding_that_are_used_are_dequantized():
    table = integers("uint8", 500, 16)
    model = parse(
        "g (int64[n] i) => (float[n,16] y) { rows = Gather(table, i) y = DequantizeLinear(rows, s, z) }",
        table=table,
        s=np.float32(0.1),
        z=np.uint8(131),
    )
    graph = check(model, "orin", tolerance=0, i=np.array([3, -1])).model.graph
    assert graph[0].op_type == "Gather"
    assert graph[0].inputs[0].const_value.nbytes == 2 * table.size


def test_operator_style_layers():
    model = parse(
        """g (uint8[1,4,6,6] x) => (uint8[1,6,3,5] y) {
        c = QLinearConv<pads=[1,1,1,1], strides=[2,2], group=2>(x, s, z, w, ws, wz, t, z, bias)
        y = QLinearMatMul(c, s, z, m, s, z, t, z)
    }""",
        s=np.float32(0.02),
        t=np.float32(0.09),
        z=np.uint8(121),
        w=integers("uint8", 6, 2, 3, 3),
        ws=np.float32(np.arange(1, 7) / 100),
        wz=np.full(6, 126, np.uint8),
        bias=np.int32(np.arange(6) * 300),
        m=integers("uint8", 3, 5),
    )
    check(model, "orin", x=integers("uint8", 1, 4, 6, 6))


def with_changed_scale(tmp_path, factor, x):
    """Compile with a rule that moves each value on its way into a quantizer."""
    rules = tmp_path / "moved.pat"
    rules.write_text(f"""simplify moved "Stands for a sum in another order."
        match Abs(x)
        rewrite Mul(Max(x, Neg(x)), {factor})
        example (x: f32[n]) => Abs(x)""")
    graph = "g (float[4] x) => (float[4] y) { a = Abs(x) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z) }"
    return trtc.compile(
        parse(graph, s=np.float32(1), z=np.uint8(3)), "orin", rules=rules, inputs=[{"x": np.float32(x)}]
    )


def test_verification_forgives_a_tipped_tie(tmp_path):
    verification = with_changed_scale(tmp_path, 1 + 2**-22, [2.5, 1, 7, 3]).manifest.verification
    assert verification.level == "piecewise"
    assert verification.largest_error == pytest.approx(1 / 7)


def test_verification_does_not_forgive_a_step_away_from_any_tie(tmp_path):
    with pytest.raises(VerificationError, match="moved"):
        with_changed_scale(tmp_path, 1.001, [2.499, 1, 7, 3])


@pytest.mark.parametrize("case", corpus_cases("idioms", ["qdq-int32-bias"]))
def test_only_the_bias_leaves_int8(case):
    result = trtc.compile(case / "model.onnx", "orin", inputs=corpus_feeds(case))
    assert ops(result.model).count("DequantizeLinear") == 2


def test_nan_becomes_the_lowest_step():
    graph = "g (float[n] x) => (float[n] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    model = parse(graph, s=np.float32(0.5), z=np.uint8(7))
    check(model, "orin", [np.float32([-3.5, 124, -3.5, 1])], x=np.float32([np.nan, np.inf, -np.inf, 1]))


def test_an_infinite_scale_gives_the_zero_point():
    graph = "g (float[n] x) => (uint8[n] y) { y = QuantizeLinear(x, s, z) }"
    check(parse(graph, s=np.float32("inf"), z=np.uint8(7)), "orin", x=np.float32([0, -np.inf, 5]))
