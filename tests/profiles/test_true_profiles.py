"""A profile is true: the model runs at its corners, TensorRT can build for it, and it admits the user's inputs."""

import numpy as np
import pytest

import trtc
from support import assert_runs_alike, floats, ops, parse, run, saved_and_loaded, verified
from trtc.errors import UsageError
from trtc.profiles.request import Range


def ranges(model, **settings):
    return {each.name: each.range for each in trtc.check(model, "orin", **settings).dimensions}


def two_axes(body):
    graph = f"g (float[batch, n] a, float[batch, n] b) => (float[] y) {{ {body} }}"
    return parse(graph, zero=[0], one=[1], none=np.float32(0))


def labels(model, **settings):
    return [each.shape for each in trtc.compile(model, "orin", verify=False, **settings).manifest.inputs]


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat <axis = 1> (a, b)",
        "s = Shape <start = 1> (b)  c = Cast <to = 1> (s)  y = Div(a, c)",
        "t = Transpose(a)  y = MatMul(t, b)",
        "s = Shape <start = 1> (a)  cut = Slice(b, zero, s, one)  y = Add(a, cut)",
        "s = Shape <start = 1> (a)  end = Shape <start = 1> (b)  cut = Slice(b, s, end, one)  y = ReduceSum(cut)",
    ],
)
def test_axes_that_only_share_a_name_may_differ(body, tmp_path):
    model, feed = two_axes(body), {"a": floats(2, 4), "b": floats(2, 9)}
    result = verified(model)
    assert_runs_alike(model, saved_and_loaded(result, tmp_path), **feed)
    np.testing.assert_allclose(run(result.model, **feed)[0], run(model, **feed)[0], 1e-6)
    assert len({str(each.shape[1]) for each in result.model.graph.inputs}) == 2  # or TensorRT would equate them


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(a, b)",
        "s = Shape(a)  y = Reshape(b, s)",
        "c = Greater(b, none)  at = NonZero(c)  rows = Transpose(at)  x = GatherND(a, rows)  y = ReduceSum(x)",
        "top = ReduceMax <keepdims = 0> (a)  c = Greater(top, none)"
        "  y = If(c) <then_branch = t () => (float[] p) { p = Relu(a) },"
        " else_branch = e () => (float[] q) { q = Abs(b) }>",
    ],
)
def test_namesakes_that_the_graph_lines_up_are_one_size(body):
    assert labels(two_axes(body)) == [["batch", "n"]] * 2


def test_namesakes_are_tied_through_a_third_size():
    model = parse(
        """g (float[new] x, float[total] mask, float[past] k, float[past] v) => (float[] y) {
            keys = Concat <axis = 0> (k, x)  values = Concat <axis = 0> (v, x)
            scores = Add(keys, mask)  y = MatMul(scores, values)
        }"""
    )
    assert labels(model)[2:] == [["past"]] * 2


def test_a_constraint_on_one_namesake_leaves_the_other_its_range():
    model = parse("g (float[n] a, float[n] b) => (float[] p, float[] q) { p = Add(a, t)  q = Relu(b) }", t=floats(77))
    assert ranges(model) == {"n": Range(77, 77, 77), "b.0": Range(1, 128, 512)}
    verified(model)


def test_a_state_at_half_the_size_is_not_held_to_its_name(tmp_path):
    model = parse(
        """g (float[1, 1, width] x, float[1, 1, width] state) => (float[] y) {
            half = MaxPool <kernel_shape = [2], strides = [2]> (x)  y = Concat <axis = 1> (half, state)
        }"""
    )
    found = ranges(model)
    assert [found["width"].opt // 2, found["width"].max // 2] == [found["state.2"].opt, found["state.2"].max]
    assert_runs_alike(model, saved_and_loaded(verified(model), tmp_path), x=floats(1, 1, 20), state=floats(1, 1, 10))


def test_a_state_that_is_expanded_may_start_as_one_element(tmp_path):
    model = parse(
        "g (float[n, 4] x, float[n, c] state) => (float[] y) { s = Shape(x)  h = Expand(state, s)  y = Add(x, h) }"
    )
    assert ranges(model)["c"] == Range(1, 4, 4)
    assert_runs_alike(model, saved_and_loaded(verified(model), tmp_path), x=floats(3, 4), state=floats(3, 1))


@pytest.mark.parametrize(
    "settings", [{"dims": "n=2:3:5"}, {"min_shapes": "a:1x2", "opt_shapes": "a:1x3", "max_shapes": "a:1x5"}]
)
def test_a_range_holds_for_every_axis_of_its_name(settings):
    found = ranges(two_axes("y = Concat <axis = 1> (a, b)"), **settings)
    assert found["n"] == found["b.1"] == Range(2, 3, 5)


def test_the_batch_flag_gives_one_batch():
    model = parse("g (float[batch, 2] a, float[batch, 3] b) => (float[] p, float[] q) { p = Relu(a)  q = Abs(b) }")
    assert labels(model, batch="1:2:4") == [["batch", 2], ["batch", 3]]


@pytest.mark.parametrize("join", ["Add(a, flat)", "Concat <axis = 1> (a, flat)"])
def test_namesakes_when_a_fixed_batch_is_freed(join):
    model = parse(
        f"""g (float[1, n] a, float[1, n] b) => (float[] y) {{
            flat = Reshape(b, row)  both = {join}  y = Reshape(both, row)
        }}""",
        row=[1, -1],
    )
    first, second = (each.shape for each in verified(model, batch="1:2:4").manifest.inputs)
    assert first[0] == second[0] and (first == second) == join.startswith("Add")


def test_many_namesakes_become_one_size():
    names = [f"x{index}" for index in range(200)]
    inputs = ", ".join(f"float[n] {name}" for name in names)
    assert labels(parse(f"g ({inputs}) => (float[] y) {{ y = Sum({', '.join(names)}) }}")) == [["n"]] * 200


def pyramid(positions):
    levels = "".join(
        f"p{s} = MaxPool <kernel_shape = [{s}, {s}], strides = [{s}, {s}]> (x)  f{s} = Flatten(p{s})  "
        for s in (8, 16, 32)
    )
    return parse(
        f"""g (float[batch, 1, height, width] x) => (float[] y) {{
            {levels}  all = Concat <axis = 1> (f8, f16, f32)  y = Add(all, table)
        }}""",
        table=floats(positions),
    )


@pytest.mark.parametrize(("height", "width"), [(256, 320), (480, 640), (96, 352), (200, 304)])
def test_sizes_are_found_for_a_table_that_was_traced_at_one(height, width):
    model = pyramid(sum((height // s) * (width // s) for s in (8, 16, 32)))
    (x,) = verified(model).manifest.stages[0].inputs
    assert all(run(model, x=floats(*shape))[0].size for shape in (x.min, x.opt, x.max))


def test_sizes_are_asked_for_when_none_are_found():
    model = parse("g (float[n] x) => (float[] y) { z = Concat <axis = 0> (x, x)  y = Add(z, table) }", table=floats(7))
    with pytest.raises(UsageError, match=r'no range was found for n: Add "y" needs 2\*n == 7.*\n.*--dim n='):
        ranges(model)


@pytest.mark.parametrize("shrink", ["small = Resize(x, , scales)", "small = Resize(x, , , sizes)"])
def test_a_constraint_reaches_through_a_float_scale(shrink):
    model = parse(
        f"""g (float[1, 1, length] x) => (float[] y) {{
            own = Shape(x)  wide = Cast <to = 1> (own)  scaled = Mul(wide, scales)  sizes = Cast <to = 7> (scaled)
            {shrink}  y = Conv(small, w)
        }}""",
        scales=np.float32([1, 1, 0.7]),
        w=floats(1, 1, 7),
    )
    assert ranges(model)["length"].min == 10
    assert run(model, x=floats(1, 1, 10))[0].size == 1


ATTENTION = parse(
    """g (float[batch, 1, h, w] x) => (float[] y) {
        row = Reshape(x, flat)  column = Transpose <perm = [0, 2, 1]> (row)
        scores = MatMul(column, row)  y = MatMul(row, scores)
    }""",
    flat=[0, 1, -1],
)


def test_default_maxima_keep_to_tensorrts_limit():
    batch, h, w = (span.max for span in ranges(ATTENTION).values())
    assert 2**28 < batch * (h * w) ** 2 <= 2**29


def test_a_default_gives_way_to_the_sizes_that_were_given():
    assert ranges(ATTENTION, dims=["h=8:200", "w=8:200"])["batch"] == Range(1, 1, 1)


@pytest.mark.parametrize(
    ("settings", "way_out"),
    [
        ({"dims": ["h=8:256", "w=8:256"]}, "h = w = 215"),
        ({"dims": ["batch=2", "h=8:300", "w=8:128"]}, "h = 255"),
        ({"dims": ["batch=1:64", "h=8:100", "w=8:100"]}, "h = w = 76"),
        ({"dims": ["h=256", "w=256"]}, "h = w = 215"),
        ({"max_shapes": "x:1x1x256x256", "min_shapes": "x:1x1x250x250"}, "h = w = 215"),
        ({"inputs": {"x": floats(1, 1, 256, 256)}}, "h = w = 215"),
        ({"profiles": [{"dims": ["h=8", "w=8"]}, {"dims": ["h=8:256", "w=8:256"]}]}, "h = w = 215"),
    ],
)
def test_a_maximum_above_tensorrts_limit_is_refused_with_the_largest_that_fits(settings, way_out):
    with pytest.raises(UsageError, match=f'MatMul "scores" has .* elements.*; {way_out} is the largest that fits'):
        ranges(ATTENTION, **settings)


def test_newer_releases_take_a_larger_maximum_if_it_is_asked_for():
    asked, usual = (trtc.compile(ATTENTION, "rtx", dims=dims) for dims in (["h=8:256", "w=8:256"], []))
    assert asked.manifest.stages[0].inputs[0].max[2:] == [256, 256]
    assert max(usual.manifest.stages[0].inputs[0].max[2:]) <= 215


def test_the_largest_size_that_fits_is_one_that_runs():
    model = parse(
        """g (float[1, 1, h, w] x) => (float[] y) {
            d = SpaceToDepth <blocksize = 32> (x)  y = Tile(d, many)
        }""",
        many=[1, 1000, 1, 1],
    )
    with pytest.raises(UsageError, match="h = w = 1440 is the largest"):
        ranges(model, dims=["h=32:2048", "w=32:2048"])


def test_two_counts_that_are_broadcast_keep_their_whole_range(tmp_path):
    model = parse(
        """g (float[points, 2] x) => (float[] y) {
            cells = Floor(x)  voxels, first, at, counts = Unique <axis = 0> (cells)
            size = Shape(voxels)  zeros = Expand(none, size)  places = Unsqueeze(at, one)
            sums = ScatterND <reduction = "add"> (zeros, places, x)
            column = Unsqueeze(counts, one)  divisor = Cast <to = 1> (column)  y = Div(sums, divisor)
        }""",
        none=np.float32(0),
        one=[1],
    )
    loaded = saved_and_loaded(trtc.compile(model, "orin", verify=False), tmp_path)
    assert_runs_alike(model, loaded, x=floats(300, 2) * 4)


def test_a_part_and_the_rest_of_an_axis_are_one_computed_size(tmp_path):
    model = parse(
        """g (float[n] x) => (float[] y) {
            at = ArgMax(x)  end = Shape(x)  head = Slice(x, zero, at)  tail = Slice(x, at, end)
            rolled = Concat <axis = 0> (tail, head)  y = Add(rolled, x)
        }""",
        zero=[0],
    )
    loaded = saved_and_loaded(verified(model), tmp_path)
    for peak in (0, 100, 511):
        assert_runs_alike(model, loaded, x=np.where(np.arange(512) == peak, np.float32(9), floats(512)))


FRAMES = parse(
    """g (float[n] x) => (float[] y) {
        total = ReduceSum <keepdims = 0> (x)  count = Cast <to = 7> (total)
        steps = Range(zero, count, one)  frames = Cast <to = 1> (steps)  y = Sin(frames)
    }""",
    **{"zero": 0, "one": 1},
)


@pytest.mark.parametrize("verify", [True, False])
def test_sample_inputs_widen_a_computed_size(verify, tmp_path):
    feeds = [{"x": np.float32([3, 4])}, {"x": np.float32([5000, 1000])}]
    result = trtc.compile(FRAMES, "orin", inputs=feeds, verify=verify)
    (length,) = result.manifest.stages[0].sizes
    assert (length.opt, length.max) == (7, 16384) and "Range" in ops(result.stages[1])
    assert_runs_alike(FRAMES, saved_and_loaded(result, tmp_path), **feeds[1])


def test_sample_inputs_do_not_widen_a_computed_size_that_was_given():
    with pytest.raises(UsageError, match='computes the size "length" as 6000, outside'):
        trtc.compile(FRAMES, "orin", inputs={"x": np.float32([6000])}, dims="length=1:100")
