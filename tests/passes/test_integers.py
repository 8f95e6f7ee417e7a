"""Integer arithmetic is exact, over the whole range of each type."""

import numpy as np
import pytest

import trtc
from support import corpus_cases, corpus_feeds, ops, parse
from trtc.errors import VerificationError
from trtc.pipeline.diagnosis import IllegalModel
from typed_support import TARGETS, check, integers

ALL = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
@pytest.mark.parametrize(
    ("left", "right"), [((3, 300), (300, 2)), ((2, 3, 4), (4, 5)), ((40,), (2, 40, 3)), ((3, 40), (40,))]
)
def test_matmul_wraps_around(dtype, left, right):
    a, b = integers(dtype, *left), integers(dtype, *right, seed=1)
    graph = f"g ({dtype}{list(left)} a) => ({dtype}{list((a @ b).shape)} y) {{ y = MatMul(a, b) }}"
    check(parse(graph, b=b), "rtx", [a @ b], a=a)


def test_matmul_factors_survive_tf32_and_sums_survive_float32():
    a, b = integers("int32", 4, 5000), integers("int32", 5000, 4, seed=1)
    model = parse("g (int32[4,5000] a) => (int32[4,4] y) { y = MatMul(a, b) }", b=b)
    graph = check(model, "orin", [a @ b], a=a).model.graph
    weights = [each.const_value.numpy() for each in graph.initializers.values() if each.const_value.size > 1]
    assert max(np.abs(each).max() for each in weights) <= 2048
    assert "Unsqueeze" not in {node.op_type for node in graph}


def test_gemm_and_einsum():
    a, b, c = integers("int32", 20, 3), integers("int32", 20, 4, seed=1), integers("int32", 4, seed=2)
    model = parse("""g (int32[20,3] a, int32[20,4] b, int32[4] c) => (int32[3,4] y, int32[4,3] z) {
        y = Gemm<transA=1, alpha=2.0>(a, b, c)
        z = Einsum<equation="ki,kj->ji">(a, b)
    }""")
    check(model, "orin", [2 * (a.T @ b) + c, b.T @ a], a=a, b=b, c=c)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_arg_extreme_tells_neighbours_above_24_bits_apart(op, last):
    x = np.random.default_rng(0).integers(2**30, 2**30 + 3, (7, 5), np.int32)
    model = parse(f"g (int32[n,5] x) => (int64[1,5] y) {{ y = {op}<select_last_index={last}>(x) }}")
    check(model, "orin", x=x)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "uint32"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_exact_and_stable(dtype, largest):
    x = integers(dtype, 40, 3, target="orin")
    x[5:30] = x[4] + np.random.default_rng(0).integers(0, 9, (25, 3)).astype(dtype)
    order = np.argsort(~x if largest else x, axis=0, kind="stable")[:24]
    graph = (
        f"g ({dtype}[40,3] x) => ({dtype}[24,3] v, int64[24,3] i) {{ v, i = TopK<axis=0, largest={largest}>(x, k) }}"
    )
    check(parse(graph, k=[24]), "orin", [np.take_along_axis(x, order, 0), order], x=x)


def test_power():
    base = np.array([3, -3, 0, 0, 1, -1, -1, 2, 7, 46340], np.int32)
    exponent = np.array([19, 19, 0, 64, -5, -5, 1000, -1, 0, 2], np.int64)
    model = parse("g (int32[10] a, int64[10] b) => (int32[10] y) { y = Pow(a, b) }")
    check(model, "orin", [np.int32([3**19, -(3**19), 1, 0, 1, -1, 1, 0, 1, 46340**2])], a=base, b=exponent)
    model = parse("g (int64[3] a, float[3] b) => (int64[3] y, int64[3] z) { y = Pow(a, b) z = Pow(a, c) }", c=5)
    check(model, "rtx", a=np.array([49, 3, 10]), b=np.float32([0.5, 30, 1.5]))


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("target", TARGETS)
def test_bitwise(dtype, target):
    a, b = integers(dtype, 3, 9, target=target), integers(dtype, 9, seed=3, target=target)
    mask = np.array(-0b1011001).astype(dtype) if dtype[0] == "i" else np.array(0b1101100, dtype)
    model = parse(
        f"""g ({dtype}[3,9] a, {dtype}[9] b) => ({dtype}[3,9] x, {dtype}[3,9] y, {dtype}[3,9] z) {{
        x = BitwiseXor(a, b)
        y = BitwiseOr(a, mask)
        z = BitwiseNot(a)
    }}""",
        mask=mask,
    )
    check(model, target, [a ^ b, a | mask, ~a], a=a, b=b)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("target", TARGETS)
def test_shifts(dtype, target):
    x, n = integers(dtype, 4, 1), np.arange(66).astype(dtype)
    if (dtype, target) == ("uint64", "orin"):  # which refuses a result beyond 31 bits
        x, n = x >> np.uint64(50), n % np.uint64(18)
    model = parse(
        f"""g ({dtype}[4,1] x, {dtype}[66] n) => ({dtype}[4,66] left, {dtype}[4,66] right, {dtype}[4,1] fixed) {{
        left = BitShift<direction="LEFT">(x, n)
        right = BitShift<direction="RIGHT">(x, n)
        fixed = BitShift<direction="RIGHT">(x, three)
    }}""",
        three=np.array(3, dtype),
    )
    check(model, target, [x << n, x >> n, x >> np.array(3, dtype)], x=x, n=n)


def test_bit_cast_between_float32_and_int32():
    special = np.float32([0.0, -0.0, np.inf, -np.inf, 1, -2, 1e-40, 3.4e38, 2.0**-126])
    x = np.concatenate([special, np.nan_to_num(integers("int32", 55).view(np.float32))])
    model = parse(
        "g (float[64] x, int32[64] i) => (int32[64] y, float[64] z) { y = BitCast<to=6>(x) z = BitCast<to=1>(i) }", 26
    )
    check(model, "orin", [x.view(np.int32), x], tolerance=0, x=x, i=x.view(np.int32))


def test_bool_reductions_of_nothing():
    model = parse(
        "g (bool[2,0] x) => (bool[2,1] a, bool[2,1] b) { a = ReduceMax(x, k) b = ReduceMin(x, k) }", 20, k=[1]
    )
    check(model, "orin", [np.zeros((2, 1), bool), np.ones((2, 1), bool)], x=np.zeros((2, 0), bool))


def test_int64_limits_shrink_where_they_only_bound():
    model = parse(
        """g (int64[2,3] x, bool[2,3] m) => (int64[2,3] y, int64[2,1] z) {
        y = Clip(x, zero, most)
        filled = Where(m, x, most)
        z = ReduceMin(filled, axes)
    }""",
        zero=0,
        most=2**63 - 1,
        axes=[1],
    )
    compiled = check(model, "orin", x=np.arange(6).reshape(2, 3) - 2, m=np.array([[0, 1, 1], [1, 0, 0]], bool))
    assert any("32 bits" in each for each in compiled.manifest.preconditions)


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, big)",
        "y = Max(x, big)",
        "y = BitwiseAnd(x, big)",
        "m = Less(x, small) y = Where(m, x, most)",
        "byte = Cast<to=2>(x) wide = Cast<to=7>(byte) y = Mul(wide, small)",
    ],
)
def test_int64_that_needs_64_bits_is_refused_only_where_there_are_32(body):
    model = parse(f"g (int64[3] x) => (int64[3] y) {{ {body} }}", big=2**40 + 5, small=2**24, most=2**63 - 1)
    check(model, "rtx", x=np.array([5, -7, 2**35]))
    with pytest.raises(IllegalModel, match="32"):
        trtc.compile(model, "orin")


@pytest.mark.parametrize("case", corpus_cases("idioms", ["matmul-int64"]))
def test_wide_matmul_is_exact_or_refused(case):
    result = trtc.compile(case / "model.onnx", "rtx", inputs=corpus_feeds(case))
    assert result.manifest.verification.verified
    assert "MatMul" not in ops(result.model)
    with pytest.raises(IllegalModel, match="32 bits"):
        trtc.compile(case / "model.onnx", "orin")


def test_given_inputs_that_overflow_32_bits_are_refused():
    model = parse("g (int64[3] x) => (int64[3] y) { h = Mul(x, prime) y = Mod(h, size) }", prime=1_000_003, size=977)
    assert trtc.compile(model, "orin", inputs=[{"x": np.array([1, 5, 2000])}]).manifest.verification.verified
    with pytest.raises(VerificationError, match="overflows the 32 bits"):
        trtc.compile(model, "orin", inputs=[{"x": np.array([1, 5, 30000])}])
