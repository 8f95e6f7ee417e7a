"""What is rounded after a division does not depend on that division's last bits, nor on fused multiply-adds."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trtc
from support import floats, needs_gpu, parse, run
from trtc.onnx_io.save import to_proto
from typed_support import check, integers


def moved(x, units):
    """`x` with that many units added in the last place."""
    x = np.asarray(x, np.float32)
    return np.where(np.isfinite(x) & (x != 0), (x.view(np.int32) + np.int32(units)).view(np.float32), x)


def run_roughly(model, units, fuses, feed):
    """Every float quotient is off by `units`. If it `fuses`, a product is not rounded before an Add or Sub."""
    unrounded = {}

    def wide(x):
        return unrounded.get(id(x), (x, x))[1].astype(np.float64)

    class Div(OpRun):
        def _run(self, x, y):
            return (moved(x / y, units) if x.dtype.kind == "f" else np.trunc(x / y).astype(x.dtype),)

    class Reciprocal(OpRun):
        def _run(self, x):
            return (moved(1 / x, units),)

    class Mul(OpRun):
        def _run(self, x, y):
            product = np.asarray(x * y)
            unrounded[id(product)] = product, x.astype(np.float64) * y if fuses else product
            return (product,)

    class Add(OpRun):
        def _run(self, x, y):
            return (np.asarray(wide(x) + wide(y)).astype(x.dtype),)

    class Sub(OpRun):
        def _run(self, x, y):
            return (np.asarray(wide(x) - wide(y)).astype(x.dtype),)

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model, new_ops=[Div, Reciprocal, Mul, Add, Sub]).run(None, feed)


def near_ties(scale, steps):
    ties = (np.float32(steps) + np.float32(0.5)) * scale
    return np.concatenate([moved(ties, units) for units in range(-3, 4)])


# Some are a unit from a short number, where a quotient comes nearest to rounding onto a tie.
SCALES = [*np.exp(floats(12) * 8), *(moved(each, units) for each in (0.25, 0.75, 5 / 64) for units in (-1, 0, 1))]


def dynamic():
    model = parse("g (float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    ends = [np.float32([-127.5, 127.5]) * scale for scale in SCALES]
    samples = [np.concatenate([each, near_ties((each[1] - each[0]) / 255, range(-127, 127))]) for each in ends]
    return model, [{"x": x} for x in [*samples, np.float32([0, 2, -3, -2.5, 1.34, 0.5]), np.zeros(3, np.float32)]]


def static(dtype, steps):
    graph = f"g (float[n] x, float s) => ({dtype}[n] y) {{ y = QuantizeLinear(x, s, z) }}"
    wild = np.float32([np.inf, -np.inf, 1e30, -1e30, 0])
    feeds = [{"x": np.concatenate([near_ties(each, steps), wild]), "s": np.asarray(each)} for each in SCALES]
    return parse(graph, 21, z=np.array(3, dtype)), feeds


def per_axis():
    graph = "g (float[n, 21] x) => (uint8[n, 21] y) { y = QuantizeLinear(x, s, z) }"
    x = np.stack([near_ties(each, range(-10, 260)) for each in SCALES], axis=1)
    return parse(graph, s=np.float32(SCALES), z=np.full(21, 3, np.uint8)), [{"x": x}]


def computed_scales():
    graph = "g (uint8[n, 1] x, float s, float t) => (uint8[n, 1] y) { y = QLinearMatMul(x, s, z, w, half, z, t, z) }"
    x = np.arange(256, dtype=np.uint8)[:, None]
    feeds = [{"x": x, "s": np.asarray(each), "t": np.asarray(each)} for each in SCALES]
    return parse(graph, z=np.uint8(0), w=np.ones((1, 1), np.uint8), half=np.float32(0.5)), feeds


def concatenated():
    graph = "g (uint8[n] x) => (uint8[?] y) { y = com.microsoft.QLinearConcat <axis=0> (t, z, x, s, z, x, t, z) }"
    model = parse(graph, domains=["com.microsoft"], s=np.float32(0.11), t=np.float32(0.22), z=np.uint8(9))
    return model, [{"x": integers("uint8", 500)}]


def remainder():
    d = np.abs(floats(900, seed=1)) + np.float32(0.1)
    x = np.concatenate([d[:600] * np.arange(600, dtype=np.float32) ** 2, floats(300) * np.float32(1e8)])
    return parse("g (float[n] x, float[n] d) => (float[n] y) { y = Mod <fmod=1> (x, d) }"), [{"x": x, "d": d}]


def rounded(divisor):
    model = parse(
        f"""g (float[n] x, float d) => (float[n] down, float[n] up, float[n] near, int32[n] cut) {{
            q = Div(x, {divisor})  down = Floor(q)  up = Ceil(q)  near = Round(q)  cut = Cast <to=6> (q)
            }}""",
        fixed=np.float32(41),
    )
    steps = np.float32([*range(-50, 50), *range(5000, 4_000_000, 99991)]) / 2
    divisors = np.float32([41, -0.3, 7e5])[: 1 if divisor == "fixed" else 3]
    return model, [
        {"x": np.concatenate([moved(steps * d, k) for k in (-1, 0, 1)]), "d": np.asarray(d)} for d in divisors
    ]


def positions_modulo():
    graph = """g (float[n] x) => (float[n] y) {
        n = Size(x)  i = Range(zero, n, one)  f = Cast <to=1> (i)  y = Mod <fmod=1> (f, d) }"""
    return parse(graph, zero=0, one=1, d=np.float32(41)), [{"x": floats(500)}]


def nearest_pixels():
    graph = """g (float[1, n, 1, 1] x, float[1, m, 1, 1] like) => (float[] y) { sizes = Shape(like)
        y = Resize <axes=[0, 1, 2, 3], nearest_mode="floor",
            coordinate_transformation_mode="asymmetric"> (x, , , sizes) }"""
    sizes = [(3, 9), (7, 41), (41, 82), (30, 21)]
    return parse(graph), [{"x": floats(1, n, 1, 1), "like": floats(1, m, 1, 1)} for n, m in sizes]


CASES = {
    "rounded": lambda: rounded("d"),
    "rounded_by_a_constant": lambda: rounded("fixed"),
    "positions_modulo": positions_modulo,
    "nearest_pixels": nearest_pixels,
    "dynamic": dynamic,
    "uint8": lambda: static("uint8", range(-10, 260)),
    "int8": lambda: static("int8", range(-140, 140)),
    "uint16": lambda: static("uint16", range(-10, 66000, 127)),
    "per_axis": per_axis,
    "computed_scales": computed_scales,
    "concatenated": concatenated,
    "remainder": remainder,
}


@pytest.mark.parametrize("name", CASES)
def test_the_last_bits_of_a_division_change_nothing(name):
    model, feeds = CASES[name]()
    result = to_proto(trtc.compile(model, "orin", verify=False).model)
    for feed in feeds:
        expected = run(model, **feed)
        for units, fuses in [(0, False), (-3, False), (3, False), (-1, True), (2, True)]:
            results = run_roughly(result, units, fuses, feed)
            for got, wanted in zip(results[: len(expected)], expected, strict=True):
                np.testing.assert_array_equal(got, wanted)
            assert not any(flag.any() for flag in results[len(expected) :])


def test_a_quotient_that_is_not_finite_is_left_alone():
    model = parse("g (float[n] x, float[n] d) => (float[n] y) { q = Div(x, d)  y = Floor(q) }")
    x, d = np.float32([1, 0, np.inf, -5, 3e38, np.nan]), np.float32([0, 0, 3, np.inf, 7, 1])
    check(model, "orin", tolerance=0, x=x, d=d)


def test_sizes_and_powers_of_two_are_divided_plainly():
    model = parse(
        """g (float[n] x) => (float[n] y, float z) {
            q = Div(x, four)  y = Floor(q)  n = Size(x)  f = Cast <to=1> (n)  r = Div(f, three)  z = Ceil(r) }""",
        four=np.float32(4),
        three=np.float32(3),
    )
    assert "round_exact_quotient" not in trtc.compile(model, "orin").manifest.rules


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_the_engine_rounds_alike(name, tmp_path):
    model, feeds = CASES[name]()
    trtc.compile(model, "native", inputs=feeds, verify=False).save(tmp_path / "out", engines=True)
    loaded = trtc.load(tmp_path / "out", "tensorrt")
    for feed in feeds:
        for got, wanted in zip(loaded.run(feed).values(), run(model, **feed), strict=True):
            np.testing.assert_array_equal(got, wanted)
