"""Index grids, chains of slices, and needless broadcasts."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, ops, parse, run

CONSTANTS = {
    **{f"i{n}": np.array(n) for n in range(6)},
    **{f"v{n}": np.array([n]) for n in range(6)},
    "back": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "half": np.float32(0.5),
}
SIZES = "shape = Shape(x) n = Gather(shape, i0) t = Gather(shape, i1)"
# What PyTorch exports for x[:, columns].
GRID = """rows = Range(i0, n, i1) down = Unsqueeze(rows, v1) both = Add(down, columns) size = Shape(both)
    r = Expand(down, size) r1 = Unsqueeze(r, back) c = Expand(columns, size) c1 = Unsqueeze(c, back)
    grid = Concat <axis = -1> (r1, c1)"""


def compiled_ops(body, result="float[?, ?, 2]", **constants):
    model = parse(f"g (float[n, t, 2] x) => ({result} y) {{ {SIZES} {body} }}", **CONSTANTS, **constants)
    (stage,) = trtc.compile(model, "orin", verify=False, min_shapes={"x": [1, 5, 2]}).stages
    for shape in [(1, 5, 2), (3, 8, 2)]:
        assert_same(run(stage, x=floats(*shape)), run(model, x=floats(*shape)))
    return ops(stage)


REGULAR = [
    "columns = Range(i0, t, i1)",
    "columns = Range(i1, i3, i1)",
    "columns = Range(i1, t, i2)",
    "columns = Identity(back)",
    "all = Range(i0, t, i1) columns = Slice(all, v2, back)",
    "columns = Constant <value = int64[2] {-4, -1}> ()",
    "last = Sub(t, i1) columns = Unsqueeze(last, v0)",
]
IRREGULAR = [
    "columns = Constant <value = int64[3] {0, 1, 3}> ()",
    "columns = Constant <value = int64[3] {-1, 0, 1}> ()",
    "columns = Constant <value = int64[2] {3, 1}> ()",
]


@pytest.mark.parametrize("columns", REGULAR + IRREGULAR)
def test_gather_over_a_grid(columns):
    assert ("GatherND" in compiled_ops(f"{columns} {GRID} y = GatherND(x, grid)")) == (columns in IRREGULAR)


@pytest.mark.parametrize("columns", REGULAR + IRREGULAR)
def test_scatter_over_a_grid(columns):
    body = f"{columns} {GRID} old = Gather <axis = 1> (x, columns) new = Exp(old) y = ScatterND(x, grid, new)"
    assert ("ScatterND" in compiled_ops(body)) == (columns in IRREGULAR)


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
def test_accumulating_scatter_over_a_grid(reduction):
    body = (
        f"""{REGULAR[1]} {GRID} new = Slice(x, v0, v2, v1) y = ScatterND <reduction = "{reduction}"> (x, grid, new)"""
    )
    assert "ScatterND" not in compiled_ops(body)


def test_constant_grid_over_two_axes():
    grid = np.stack(np.meshgrid([0], [1, 2, 3], [1], indexing="ij"), -1)
    assert "ScatterND" not in compiled_ops("y = ScatterND(x, grid, new)", grid=grid, new=floats(1, 3, 1))


def test_diagonal_is_not_a_slice():
    assert "GatherND" in compiled_ops("y = GatherND(x, grid)", "float[2]", grid=np.array([[0, 0, 0], [0, 1, 1]]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("e = Exp(x) c = Concat <axis = 2> (x, e) y = Slice(c, v2, end, v2)", ["Exp"]),
        ("e = Exp(x) c = Concat <axis = 2> (x, e) y = Slice(c, v1, end, v2)", ["Exp", "Slice", "Concat"]),
        ("p = Pad(x, pads, half) y = Slice(p, v1, back, v2)", ["Identity"]),
        ("p = Pad(x, pads, half) y = Slice(p, v1, end, v2)", ["Pad"]),
        ("p = Pad(x, pads, half) y = Slice(p, v2, end, v2)", ["Pad", "Slice"]),
        ("s = Slice(x, v1, end, v1) y = Slice(s, v0, v1, v2)", ["Slice"]),
        ("s = Slice(x, v1, v5, v1) y = Slice(s, v1, back, v1)", ["Slice"]),
        ("a = Slice(x, v1, end, v2) e = Exp(a) b = Slice(x, v0, v1, v2) y = Add(e, b)", ["Split", "Exp", "Add"]),
        ("a = Slice(x, v1, end, v1) b = Slice(x, v0, v1, v1) y = Add(a, b)", ["Slice", "Slice", "Add"]),
        ("zeros = ConstantOfShape(shape) minus = Neg(zeros) ones = Exp(minus) e = Sin(x) y = Mul(e, ones)", ["Sin"]),
        ("s = Slice(x, v0, v1, v1) e = Expand(s, shape) y = Add(x, e)", ["Slice", "Add"]),
        (
            "s = Slice(x, v0, v1, v1) e = Expand(s, shape) y = Add(s, e)",
            ["Slice", "Shape", "Gather", "Concat", "Expand", "Add"],
        ),
    ],
)
def test_what_is_left(body, expected):
    assert sorted(compiled_ops(body, "float[?, ?, ?]", pads=np.array([0, 0, 1, 0, 0, 1]))) == sorted(expected)
