"""Rewrites that make an engine smaller or faster. Each compile here is also verified against the original."""

import numpy as np
import pytest

import trtc
from support import floats, ops, parse, verified
from trtc.errors import UsageError


def compiled(model, target="orin", **settings):
    return ops(verified(model, target, **settings).model)


def statistics(channels):
    return {name: np.abs(floats(channels, seed=seed)) + 0.1 for seed, name in enumerate(("g", "o", "m", "v"))}


@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        ("Conv<group=2, pads=[1, 1]>(x, w, b)", "n, 4, 7", (6, 2, 3)),
        ("Conv(x, w)", "n, 4, 5, 5", (6, 4, 3, 3)),
        ("ConvTranspose<group=2, strides=[2]>(x, w, b)", "n, 4, 7", (4, 3, 3)),
        ("Gemm<alpha=0.5, beta=2.0>(x, w, b)", "n, 6", (6, 6)),
        ("Gemm<transB=1>(x, w)", "n, 6", (6, 6)),
    ],
)
def test_batch_norm_and_arithmetic_go_into_the_weights(layer, x, w):
    graph = f"""g (float[{x}] x) => (y) {{
        a = {layer}  n = BatchNormalization(a, g, o, m, v)  s = Mul(c, n)  t = Sub(s, c)  d = Div(t, k)  y = Add(d, k)
    }}"""
    c = floats(6, *[1] * (len(w) - 2), seed=9)
    model = parse(graph, w=floats(*w), b=floats(6, seed=8), c=c, k=np.float32(3), **statistics(6))
    assert compiled(model) == [layer.partition("(")[0].partition("<")[0]]


@pytest.mark.parametrize(
    "factor", [floats(4), floats(1, 1, 1, 1), np.float32(np.inf)], ids=["by position", "adds an axis", "infinite"]
)
def test_other_factors_stay_outside_the_weights(factor):
    model = parse("g (float[n, 4, 4] x) => (y) { a = Conv(x, w)  y = Mul(a, c) }", w=floats(4, 4, 1), c=factor)
    assert compiled(model, "rtx") == ["Conv", "Mul"]


def test_shared_weights_are_not_copied():
    graph = "g (float[n, 4, 4] x) => (y) { a = Conv(x, w)  s = Mul(a, c)  r = Relu(s)  y = Conv(r, w) }"
    assert compiled(parse(graph, w=floats(4, 4, 1), c=np.float32(2))) == ["Conv", "Mul", "Relu", "Conv"]


def test_a_scale_before_a_convolution_goes_into_the_weights():
    graph = "g (float[n, 4, 7] x) => (y) { s = Div(x, c)  y = Conv<pads=[1, 1]>(s, w, b) }"
    assert compiled(parse(graph, w=floats(6, 4, 3), b=floats(6), c=np.float32(255))) == ["Conv"]


@pytest.mark.parametrize(
    ("padding", "shift", "expected"),
    [
        ("", 0.25, ["Conv"]),
        ("<pads=[1, 0]>", 0.25, ["Mul", "Add", "Conv"]),
        ('<auto_pad="SAME_UPPER">', 0.25, ["Mul", "Add", "Conv"]),
        ("", -1e6, ["Mul", "Add", "Conv"]),
    ],
)
def test_a_small_shift_before_a_convolution_that_pads_nothing_goes_into_the_bias(padding, shift, expected):
    graph = f"g (float[n, 4, 7] x) => (y) {{ s = Mul(c, x)  t = Add(s, d)  y = Conv{padding}(t, w, b) }}"
    assert compiled(parse(graph, w=floats(6, 4, 3), b=floats(6), c=np.float32(3), d=np.float32(shift))) == expected


CHANNEL_NORM = """g (float[n, 6, t] x) => (y) <int64[1] last = {-1}, float two = {2}, float eps = {1e-5}> {
    a = Transpose<perm=[0, 2, 1]>(x)
    mean = ReduceMean(a, last)  gap = Sub(a, mean)  square = Pow(gap, two)  variance = ReduceMean(square, last)
    safe = Add(variance, eps)  deviation = Sqrt(safe)  unit = Div(gap, deviation)
    scaled = Mul(unit, g)  shifted = Add(scaled, o)
    y = Transpose<perm=[0, 2, 1]>(shifted)
}"""


def test_layer_norm_is_one_operator_where_the_target_has_it():
    assert compiled(parse(CHANNEL_NORM, **statistics(6)), "rtx") == ["Transpose", "LayerNormalization", "Transpose"]


def test_layer_norm_stays_on_the_last_axis_elsewhere():
    assert compiled(parse(CHANNEL_NORM, **statistics(6))).count("Transpose") == 2


@pytest.mark.parametrize(
    ("work", "cancels"),
    [
        ("Softmax(a)", False),
        ("Softmax<axis=2>(a)", True),
        ("Softmax<axis=1>(a)", True),
        ("ReduceMean(a, channels)", False),
        ("ReduceMean(a, image)", True),
    ],
)
def test_no_sum_is_moved_off_the_last_axis(work, cancels):
    graph = f"""g (float[n, 2, 3, 4] x) => (y) <int64[1] channels = {{-1}}, int64[2] image = {{1, 2}}> {{
        a = Transpose<perm=[0, 2, 3, 1]>(x)  s = {work}  y = Transpose<perm=[0, 3, 1, 2]>(s)
    }}"""
    assert (len(compiled(parse(graph))) == 1) == cancels


def test_transposes_cancel_around_a_join():
    graph = """g (float[n, 2, 3, 4] x, float[n, 5, 3, 4] z) => (y) {
        a = Transpose<perm=[0, 2, 3, 1]>(x)  b = Transpose<perm=[0, 2, 3, 1]>(z)
        r = Mul(a, c)  j = Concat<axis=-1>(r, b)  y = Transpose<perm=[0, 3, 1, 2]>(j)
    }"""
    assert compiled(parse(graph, c=floats(4, 2))) == ["Mul", "Concat"]


def test_transposes_stay_when_the_work_between_has_another_reader():
    graph = """g (float[n, 2, 3] x) => (y, r) {
        a = Transpose<perm=[0, 2, 1]>(x)  r = Relu(a)  y = Transpose<perm=[0, 2, 1]>(r)
    }"""
    assert compiled(parse(graph)) == ["Transpose", "Relu", "Transpose"]


@pytest.mark.parametrize(
    ("layers", "shape", "op"),
    [
        ("p = MatMul(x, wq)  q = Add(b, p)  k = MatMul(x, wk)", (8, 4), "MatMul"),
        ("q = Conv(x, wq, b)  k = Conv(x, wk)", (4, 8, 1), "Conv"),
    ],
)
def test_projections_are_merged(layers, shape, op):
    graph = f"""g (float[n, 8, 8] x) => (y, z) <int64[3] heads = {{0, 2, 16}}> {{
        {layers}  y = Reshape(q, heads)  z = Reshape(k, heads)
    }}"""
    model = parse(graph, wq=floats(*shape), wk=floats(*shape, seed=1), b=floats(4))
    assert compiled(model).count(op) == 1
    assert compiled(model, disable="projections").count(op) == 2


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize("order", [1, -1])
def test_opposite_recurrences_are_merged(op, gates, order):
    layers = [f"y, h = {op}<hidden_size=3>(x, w, r, b)", f"z, k = {op}<hidden_size=3>(back, w2, r2, b2)"][::order]
    graph = f"""g (float[t, n, 2] x) => (y, h, z, k)
        <int64[1] last = {{-1}}, int64[1] before = {{-9223372036854775807}}, int64[1] time = {{0}}> {{
        back = Slice(x, last, before, time, last)  {" ".join(layers)}
    }}"""
    shapes = {"w": (1, gates * 3, 2), "r": (1, gates * 3, 3), "b": (1, gates * 6)}
    weights = {name + end: floats(*shape, seed=len(end)) for name, shape in shapes.items() for end in ("", "2")}
    assert compiled(parse(graph, **weights)).count(op) == 1


@pytest.mark.parametrize("name", ["fold_into_weights", "weight_folding", "simplify"])
def test_a_rule_is_disabled_by_its_name_its_file_or_its_kind(name):
    model = parse("g (float[n, 4, 4] x) => (y) { a = Conv(x, w)  y = Add(a, c) }", w=floats(4, 4, 1), c=floats(4, 1))
    assert compiled(model) == ["Conv"]
    assert compiled(model, disable=[name]) == ["Conv", "Add"]


def test_an_unknown_rule_cannot_be_disabled():
    with pytest.raises(UsageError, match='did you mean "fusion"'):
        trtc.compile(parse("g (float[n] x) => (y) { y = Relu(x) }"), "orin", disable="fuson")


def test_a_rewrite_whose_rounding_the_model_magnifies_is_left_out():
    graph = "g (float[n, 4, 64] x) => (y) { a = Conv(x, w)  s = Mul(a, c)  y = Sin(s) }"
    result = trtc.compile(model := parse(graph, w=floats(4, 4, 3), c=np.float32(1e5 / 3)), "orin")
    assert ops(result.model) == ["Conv", "Mul", "Sin"]
    assert "fold_into_weights had been left out" in result.manifest.verification.detail
    with pytest.raises(AssertionError, match="left out"):  # else every test here would pass with its rule broken
        verified(model)


POSITIONS = """g (float[n, 3, 4] x) => (y) {
    size = Shape(x)  ones = Expand(one, size)  wide = Unsqueeze(ones, last)  half = Resize(wide, , scales)
    mask = Gather<axis = 3>(half, first)  count = CumSum(mask, axis)  total = Slice(count, last, far, rows)
    share = Div(count, total)  s = Sin(share)  c = Cos(share)  both = Concat<axis = 2>(s, c)  y = Add(x, both) }"""


@pytest.mark.parametrize(("axis", "is_folded"), [(1, True), (0, False)])
def test_positions_from_a_mask_of_ones_are_a_constant_unless_they_count_the_batch(axis, is_folded):
    constants = {"one": np.float32(1), "last": [-1], "far": [99], "rows": [axis], "first": 0, "axis": axis}
    model = parse(POSITIONS, scales=np.float32([1, 1, 0.5, 1]), **constants)
    found = compiled(model, dims={"n": (1, 3, 5)})
    assert (found == ["Add"]) if is_folded else "CumSum" in found
