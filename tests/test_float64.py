"""Where float32 has too few digits for a float64 model, the answer is made right or refused."""

import numpy as np
import pytest

import trtc
from support import assert_runs_alike, parse, saved_and_loaded, skip_on_old_onnxruntime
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


def test_an_angle_that_is_also_read_as_a_number_keeps_its_turns():
    model = parse("g (double[n, 1] p) => (double[n, 4] s, double[n, 4] a) { a = Mul(p, r)  s = Sin(a) }", r=RATES)
    check(model, "orin", p=np.float64([[3], [20]]))


@pytest.mark.parametrize(
    ("body", "poles"),
    [
        ("a = Add(x, one)  y = Log(a)", [-1]),
        ("a = Sub(one, x)  y = Div(x, a)", [1]),
        ("a = Div(x, four)  b = Neg(a)  c = Sub(b, one)  d = Transpose(c)  y = Reciprocal(d)", [-4]),
    ],
)
def test_an_input_next_to_a_pole_is_refused(body, poles, tmp_path):
    model = parse(f"g (double[n] x) => (double[n] y) {{ {body} }}", one=1.0, four=4.0)
    loaded = saved_and_loaded(trtc.compile(model, "orin", verify=False), tmp_path)
    assert loaded.manifest.inputs[0].poles == poles
    assert_runs_alike(model, loaded, x=[0.1, poles[0] + 0.1, poles[0], np.inf, np.nan])
    assert_runs_alike(model, loaded, x=[poles[0] + 2.0**-20])
    with pytest.raises(UsageError, match=f'"x" holds .* infinite at {poles[0]}'):
        loaded.run({"x": [0.1, poles[0] + 1e-9]})


def test_a_pole_at_zero_is_not_listed():
    model = parse("g (double[n] x) => (double[n] y) { y = Log(x) }")
    assert check(model, "orin", x=np.float64([1e-30, 0.3])).manifest.inputs[0].poles is None


def test_digits_that_cancel_fail_verification():
    model = parse("g (double[2] t, double[2] start) => (double[2] y) { y = Sub(t, start) }")
    with pytest.raises(VerificationError):
        trtc.compile(model, "orin", inputs=[{"t": np.full(2, 1.7e9 + 3), "start": np.full(2, 1.7e9)}])
