"""Where float32 has too few digits for a float64 model, the answer is made right or refused."""

import json

import numpy as np
import pytest

import trtc
from support import assert_runs_alike, parse, saved_and_loaded, skip_on_old_onnxruntime, verified
from trtc.errors import UsageError, VerificationError
from typed_support import TARGETS, check

RATES = 10000.0 ** -np.linspace(0, 1, 4)[None]
POSITIONS = np.arange(0, 2_000_000, 9973)[:, None]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "product",
    [
        "Mul(p, rates)",
        "Mul(rates, p)",
        "Div(p, rates)",
        "MatMul(p, rates)",
        'Einsum <equation="kj,ik->kij"> (rates, p)',
    ],
)
def test_a_large_angle_keeps_its_phase(product, target):
    skip_on_old_onnxruntime("has no Cos of float64")
    model = parse(
        f"""g (int64[n, 1] i) => (double[] s, double[] c) {{
            p = Cast <to=11> (i)  a = {product}  twice = Concat <axis=-1> (a, a)  s = Sin(twice)  c = Cos(a) }}""",
        rates=RATES + 0.1,
    )
    check(model, target, i=POSITIONS)


@pytest.mark.parametrize("dtype", ["float16", "float", "int32"])
def test_a_cast_like_a_float64_is_a_cast(dtype):
    model = parse(f"g ({dtype}[n] x, double[1] like) => (double[n] y) {{ y = CastLike(x, like) }}")
    verified(model, "orin")


def test_a_cast_like_an_integer_is_checked_as_a_cast(tmp_path):
    model = parse("g (double[n] x, int32[1] like) => (int32[n] y) { y = CastLike(x, like) }")
    loaded = saved_and_loaded(verified(model, "orin"), tmp_path)
    assert_runs_alike(model, loaded, x=np.float64([2.5, -7]), like=np.int32([0]))
    with pytest.raises(UsageError, match="too few digits"):
        loaded.run({"x": np.float64([2**24 + 1.5]), "like": np.int32([0])})


def test_an_angle_that_is_also_read_as_a_number_keeps_its_turns():
    model = parse("g (double[n, 1] p) => (double[n, 4] s, double[n, 4] a) { a = Mul(p, r)  s = Sin(a) }", r=RATES)
    check(model, "orin", p=np.float64([[3], [20]]))


def test_an_angle_keeps_its_phase_where_what_follows_is_checked():
    skip_on_old_onnxruntime("has no Cos of float64")
    model = parse(
        """g (int64[n, 1] i) => (double[n, 4] y) {
            p = Cast <to=11> (i)  a = Mul(p, r)  s = Sin(a)  c = Cos(a)  y = Sub(s, c) }""",
        r=RATES + 0.1,
    )
    assert check(model, "orin", i=POSITIONS).manifest.stages[0].flags


def test_an_angle_is_refused_where_its_position_is_rounded(tmp_path):
    skip_on_old_onnxruntime("has no Cos of float64")
    model = parse("g (int64[n, 1] i) => (double[n, 4] y) { p = Cast <to=11> (i)  a = Mul(p, r)  y = Sin(a) }", r=RATES)
    result = trtc.compile(model, "rtx")
    assert len(result.model.graph.outputs) == 1
    with pytest.raises(UsageError, match=r'"i" holds 33554433.*too few digits'):
        saved_and_loaded(result, tmp_path).run({"i": [[2**25 + 1]]})


NOW = 1.7e9
TIMES = NOW + np.array([0.5, 30, 45.25])
USUAL = [0.1, -1.3, 2.7]
WEIGHTS = {"one": 1.0, "four": 4.0, "now": NOW, "day": 86400.0, "first": [0], "second": [1], "last": [-1], "end": [99]}
WEIGHTS["table"] = np.concatenate([[0.0], NOW + np.arange(1, 5000)])
STEPS = "a = Slice(x, second, end)  b = Slice(x, first, last)"
# Each has inputs that it must answer, and one that it must refuse.
ILL_CONDITIONED = {
    "epoch": ("y = Sub(x, now)", [USUAL, [NOW + 128, NOW]], TIMES),
    "tiny_difference": ("y = Sub(x, one)", [USUAL, [1, 1]], [1 + 1e-9]),
    "neighbours": (f"{STEPS}  y = Sub(a, b)", [USUAL], TIMES),
    "centred": ("m = ReduceMean(x)  y = Sub(x, m)", [USUAL], TIMES),
    "sum": ("y = ReduceSum(x)", [USUAL, TIMES], [NOW, 1, -NOW]),
    "variance": (
        "s = Mul(x, x)  a = ReduceMean(s)  m = ReduceMean(x)  b = Mul(m, m)  y = Sub(a, b)",
        [USUAL],
        [10000, 10001, 10002],
    ),
    "absorbed": ("a = Add(x, now)  y = Sub(a, now)", [[1e9 + 0.1]], [1, 2]),
    "softmax": ("y = Softmax(x)", [USUAL], TIMES),
    "time_of_day": ("y = Mod <fmod=1> (x, day)", [USUAL, [NOW]], TIMES),
    "fraction": ("f = Floor(x)  y = Sub(x, f)", [[3.0, 0.1], [5, 2**23]], TIMES),
    "count": ("f = Floor(x)  s = ReduceSum(f)  y = Floor(s)", [USUAL], TIMES),
    "next_to_a_step": ("y = Floor(x)", [[3.0, 0.1], [1, 2]], [1 - 1e-9]),
    "one_side_flat": ("a = Sub(x, one)  y = Relu(a)", [USUAL, [0.1]], [1 + 1e-9]),
    "to_integer": ("a = Add(x, x)  i = Cast <to=6> (a)  y = Cast <to=11> (i)", [USUAL, [3e6, 7]], TIMES / 4),
    "comparison": (f"{STEPS}  c = Less(b, a)  y = Cast <to=11> (c)", [[0.1, 0.1, 0.7], [2, 2]], TIMES),
    "ranking": ("i = ArgMax(x)  y = Cast <to=11> (i)", [USUAL, [0.1]], TIMES),
    "sine": ("y = Sin(x)", [USUAL], TIMES),
    "logarithm": ("a = Add(x, one)  y = Log(a)", [[0.1, -0.9, np.inf, np.nan], [-1, -1 + 2.0**-20]], [0.1, -1 + 1e-9]),
    "quotient": ("a = Sub(one, x)  y = Div(x, a)", [USUAL, [1, 1 + 2.0**-20]], [0.1, 1 + 1e-9]),
    "scaled_pole": ("a = Div(x, four)  b = Neg(a)  c = Sub(b, one)  y = Reciprocal(c)", [USUAL, [-4]], [-4 + 1e-9]),
    "overflow": ("a = Exp(x)  y = Log(a)", [USUAL], [100]),
    "square": ("a = Mul(x, x)  y = Sqrt(a)", [USUAL, [1e18, 0]], [1e25]),
    "underflow": ("p = ReduceProd(x)  y = Log(p)", [[0.1, 0.3], [0.5, 0]], [2.0**-60] * 3),
    "tiny_input": ("y = Log(x)", [[1e-30, 0.3]], [1e-50, 0.3]),
    "table": ("i = ArgMax(x)  a = Gather(table, i)  y = Sub(a, now)", [[9, 1]], [1, 9]),
    "scan": (
        """start = ReduceMin <keepdims=0> (x)  s, y = Scan(start, x) <num_scan_inputs=1,
            body = b (double before, double e) => (double after, double d) { after = Identity(e)  d = Sub(e, before) }>""",
        [[1, 2, 5]],
        TIMES,
    ),
    "branch": (
        """m = ReduceMax <keepdims=0> (x)  c = Greater(m, four)  y = If(c) <
            then_branch = t () => (double[n] a) { a = Sub(x, now) }, else_branch = e () => (double[n] b) { b = Neg(x) }>""",
        [USUAL],
        TIMES,
    ),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_an_input_for_which_float32_is_not_enough_is_refused(name, tmp_path):
    body, answered, refused = ILL_CONDITIONED[name]
    model = parse(f"g (double[n] x) => (double[] y) {{ {body} }}", **WEIGHTS)
    loaded = saved_and_loaded(trtc.compile(model, "orin", verify=False), tmp_path)
    for x in answered:
        assert_runs_alike(model, loaded, x=np.float64(x))
    with pytest.raises(UsageError, match="float32"):
        loaded.run({"x": np.float64(refused)})


@pytest.mark.parametrize("target", TARGETS)
def test_integers_lose_digits_in_float32_too(target, tmp_path):
    model = parse(
        "g (int64[n] i, int64[n] j) => (double[n] y) { a = Cast <to=11> (i)  b = Cast <to=11> (j)  y = Sub(a, b) }"
    )
    loaded = saved_and_loaded(trtc.compile(model, target), tmp_path)
    assert_runs_alike(model, loaded, i=[16_000_001, 5], j=[16_000_000, 5])
    with pytest.raises(UsageError, match="too few digits"):
        loaded.run({"i": [1_700_000_030], "j": [1_700_000_000]})


def test_a_network_in_float64_answers_ordinary_inputs(tmp_path):
    model = parse(
        """g (double[n, 64] x) => (double[n, 64] y) {
            a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Add(c, x)  y = Softmax(d) }""",
        w=np.random.default_rng(0).standard_normal((64, 64)) / 8,
    )
    loaded = saved_and_loaded(verified(model), tmp_path)
    for seed in range(20):
        assert_runs_alike(model, loaded, x=np.random.default_rng(seed).standard_normal((seed % 8 + 1, 64)))


@pytest.mark.parametrize("body", ["y = Cast <to=1> (x)", "a = Div(x, day)  b = Abs(a)  y = Cast <to=1> (b)"])
def test_what_only_rounds_needs_no_flag(body):
    result = check(parse(f"g (double[n] x) => (float[n] y) {{ {body} }}", **WEIGHTS), "orin", x=TIMES)
    assert len(result.model.graph.outputs) == 1


def test_given_inputs_whose_digits_cancel_are_an_error():
    model = parse("g (double[2] t, double[2] start) => (double[2] y) { y = Sub(t, start) }")
    with pytest.raises(VerificationError, match=r"--inputs: .* too few digits"):
        trtc.compile(model, "orin", inputs=[{"t": np.full(2, NOW + 3), "start": np.full(2, NOW)}])


def test_an_older_folder_still_refuses_an_input_next_to_its_poles(tmp_path):
    model = parse("g (double[n] x) => (double[n] y) { a = Add(x, one)  y = Log(a) }", **WEIGHTS)
    trtc.compile(model, "orin", disable="check_float64").save(tmp_path / "out")
    data = json.loads((path := tmp_path / "out/manifest.json").read_text())
    assert data["format"] == 1 and data["inputs"] == [{"name": "x", "dtype": "float64", "shape": ["n"]}]
    data["inputs"][0]["poles"] = [-1.0]
    path.write_text(json.dumps(data))
    loaded = trtc.load(tmp_path / "out", backend="onnxruntime")
    assert_runs_alike(model, loaded, x=[0.1, -0.9, -1, np.inf, np.nan])
    with pytest.raises(UsageError, match=r'"x" holds .* infinite at -1'):
        loaded.run({"x": [0.1, -1 + 1e-9]})
