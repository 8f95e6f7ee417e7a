"""Kinds of graph that the zoo's exports showed, each in a few nodes."""

import numpy as np
import pytest

import trtc
from support import compiled_alike, floats, ops, parse
from trtc.backend.tensorrt import build_folder

NUMBERS = {f"v{n}": np.array([n]) for n in (0, 1, 2, 4, 8)} | {"back": np.array([-1])}
SORT = "n = Shape <start = 1> (x) values, order = TopK <largest = 0> (x, n)"


@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_the_front_of_a_sort_longer_than_any_top_k(dtype):
    body = "y = Slice(values, v0, v4, v1) z = Slice(order, v1, v8, v1, v2) size = Shape(order)"
    model = parse(
        f"g ({dtype}[2, m] x) => ({dtype}[2, ?] y, int64[2, ?] z, int64[2] size) {{ {SORT} {body} }}", **NUMBERS
    )
    feeds = [{"x": (floats(2, m) * 3).round().astype(dtype.replace("float", "float32"))} for m in (1, 6, 5000)]
    compiled_alike(model, *feeds, max_shapes={"x": [2, 300_000]})


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(order, v0, back, v1)",
        "y = Slice(order, back, v8, v1)",
        "y = Slice(order, v0, v1, v0)",
        "y = Gather <axis = 1> (order, back)",
        "y = Gather(order, v0)",
        "y = Slice(order, v8, v1, v1, back)",
        "front = Slice(order, v0, v1, v1) y = Add(front, order)",
    ],
)
def test_a_sort_that_is_read_further_stays_whole(body):
    model = parse(f"g (float[2, 9] x) => (int64[?, ?] y) {{ {SORT} {body} }}", **NUMBERS)
    (stage,) = compiled_alike(model, {"x": floats(2, 9)}).stages
    assert "TopK" in ops(stage)


CENTRE = """n = Shape <end = 1> (x) spare = Sub(v8, n) start = Div(spare, v2) end = Add(start, n)
    crop = Slice(table, start, end, v0)"""


def test_a_centre_crop_of_a_table_bounds_the_default_range():
    model = parse(
        f"g (float[length, 3] x) => (float[?, 3] y) {{ {CENTRE} y = Add(x, crop) }}", table=floats(8, 3), **NUMBERS
    )
    result = compiled_alike(model, *({"x": floats(n, 3)} for n in (1, 5, 8)))
    assert result.manifest.stages[0].inputs[0].max == [8, 3]
    with pytest.raises(trtc.TrtcError, match="Add"):
        trtc.compile(model, "orin", max_shapes={"x": [20, 3]})


def test_the_size_of_a_crop_is_known_on_both_sides_of_zero():
    model = parse(f"g (float[length] x) => (int64[2] y) {{ {CENTRE} y = Shape(crop) }}", table=floats(8, 3), **NUMBERS)
    compiled_alike(model, *({"x": floats(n)} for n in range(1, 40)))


def joined(body):
    """A graph in which `size` is a sum too long to be written out."""
    inputs = ", ".join(f"float[1, n{index}] x{index}" for index in range(50))
    start = f"all = Concat <axis = 1> ({', '.join(f'x{index}' for index in range(50))}) size = Shape(all)"
    return parse(f"g ({inputs}, float[1, m] other) => (float[1, ?] y) {{ {start} {body} }}", **NUMBERS)


def test_a_size_too_long_to_rebuild_is_read_from_its_shape():
    model = joined("n = Gather(size, v1) count = Cast <to = 1> (n) y = Div(all, count)")
    compiled_alike(model, {f"x{index}": floats(1, index + 1) for index in range(50)} | {"other": floats(1, 1)})


def test_an_expand_to_a_size_too_long_for_a_fact_builds(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    trtc.compile(joined("y = Expand(other, size)"), "rtx", verify=False).save(tmp_path)
    assert len(build_folder(tmp_path, recover=False, check=False).stages) == 1


def test_one_place_in_a_sort_longer_than_any_top_k():
    model = parse(f"g (float[2, m] x) => (float[2, 1] y) {{ {SORT} y = Gather <axis = 1> (values, v4) }}", **NUMBERS)
    compiled_alike(model, {"x": floats(2, 5)}, {"x": floats(2, 5000)}, max_shapes={"x": [2, 300_000]})


def test_a_fixed_area_leaves_the_batch_free():
    body = "n = Shape <end = 1> (x) shape = Concat <axis = 0> (n, area) y = Reshape(x, shape)"
    model = parse(f"g (float[batch, height, width] x) => (float[?, ?] y) {{ {body} }}", area=np.array([24]))
    (x,) = trtc.compile(model, "orin").manifest.stages[0].inputs
    assert (x.min[0], x.max[0]) == (1, 8) and x.min[1:] == x.max[1:]


def test_a_table_of_relative_positions_fixes_the_default_size():
    sides = " ".join(
        f"{side} = Shape <start = {axis}, end = {axis + 1}> (x) {side}2 = Mul({side}, v2) {side}1 = Sub({side}2, v1)"
        for axis, side in enumerate("hw")
    )
    body = f"{sides} rows = Mul(h1, w1) shape = Concat <axis = 0> (rows, v2) y = Reshape(table, shape)"
    model = parse(f"g (float[height, width] x) => (float[?, 2] y) {{ {body} }}", table=floats(15, 23, 2), **NUMBERS)
    assert compiled_alike(model, {"x": floats(8, 12)}).manifest.stages[0].inputs[0].opt == [8, 12]


@pytest.mark.parametrize(("parts", "times"), [(2, 1), (70, 0)])
def test_a_scatters_data_is_lengthened_only_where_that_proves_it_long_enough(parts, times):
    names = [f"x{index}" for index in range(parts)]
    inputs = ", ".join(f"float[n_{name}] {name}" for name in names)
    body = f"all = Concat <axis = 0> ({', '.join(names)}) y = ScatterElements(all, at, new)"
    model = parse(f"g ({inputs}, int64[m] at, float[m] new) => (float[?] y) {{ {body} }}")
    feed = {name: floats(2) for name in names} | {"at": np.array([3, 0]), "new": floats(2)}
    assert compiled_alike(model, feed, target="rtx").manifest.rules.get("scatter_into_longer_axis", 0) == times


def test_a_long_vector_of_sizes_is_not_rebuilt_element_by_element():
    body = "n = Shape(x) low = Min(places, n) y = Add(z, low)"
    model = parse(f"g (float[length] x, int64[60] z) => (int64[60] y) {{ {body} }}", places=np.arange(60))
    result = compiled_alike(model, *({"x": floats(n), "z": np.arange(60)} for n in (1, 30, 70)), target="rtx")
    assert ops(result.model) == ["Shape", "Min", "Add"]
