"""Loop and Scan."""

import time

import numpy as np
import pytest

import trtc
from control_support import compiled_ops
from support import floats, parse
from trtc.pipeline.diagnosis import IllegalModel

both_targets = pytest.mark.parametrize("target", ["orin", "rtx"])
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}, bool yes = {1}, float half = {0.5},
    int64 endless = {9223372036854775807}, int64[1] first = {0}, int64[1] ones = {1}>"""
STEPS = [{"x": floats(1, 4)}, {"x": floats(2, 4)}, {"x": floats(7, 4)}]


def over_rows(results, body):
    """A model of `x[t, 4]`, in which `t` and the first `row` are at hand."""
    return parse(f"""g (float[t, 4] x) => ({results}) {CONSTANTS} {{
        shape = Shape(x)  t = Gather(shape, zero)  row = Gather(x, zero)
        {body}
    }}""")


@both_targets
@pytest.mark.parametrize(
    ("start", "update", "test"),
    [
        ("zero", "Add(k, one)", "go = Less(next, t)"),
        ("one", "Add(two, k)", "go = LessOrEqual(next, t)"),
        ("t", "Sub(k, one)", "go = Greater(next, zero)"),
        ("zero", "Add(k, three)", "stop = GreaterOrEqual(k, t)  go = Not(stop)"),
        ("zero", "Add(k, one)", "a = Less(next, t)  b = Less(i, three)  go = And(a, b)"),
    ],
)
def test_a_counting_condition_becomes_a_trip_count(start, update, test, target):
    model = over_rows(
        "float[?, 4] y, int64 last",
        f"""last, h, y = Loop(endless, yes, {start}, row) <body = b (int64 i, bool c, int64 k, float[] s)
            => (bool go, int64 next, float[] u, float[] o) {{ next = {update}  {test}  u = Sin(s)  o = Identity(u) }}>""",
    )
    assert not {"Less", "LessOrEqual", "Greater", "Not"} & set(compiled_ops(model, STEPS, target))


@both_targets
@pytest.mark.parametrize(("trips", "condition"), [("endless", "yes"), ('""', "yes"), ("three", '""'), ("t", "yes")])
def test_a_condition_on_data_stays(trips, condition, target):
    model = over_rows(
        "float[4] y",
        f"""y = Loop({trips}, {condition}, row) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {{
            n = Cast<to = 1>(i)  d = Add(n, half)  e = Add(d, half)  u = Div(s, e)
            size = ReduceL1<keepdims = 0>(u)  go = Greater(size, half) }}>""",
    )
    assert "Loop" in compiled_ops(model, STEPS, target)


@both_targets
def test_scan_outputs_of_a_loop_that_data_ends(target):
    model = over_rows(
        "float[4] h, float[?, 4] y",
        """h, all = Loop(endless, yes, row) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u, float[] o) {
            u = Mul(s, half)  o = Neg(u)  size = ReduceL1<keepdims = 0>(u)  go = Greater(size, half) }>
        y = Tanh(all)""",
    )
    feeds = [{"x": floats(2, 4) * scale} for scale in (0.01, 1, 100)]
    assert compiled_ops(model, feeds, target).count("Loop") == 2


@both_targets
def test_a_slice_at_the_iteration_becomes_a_gather_and_appending_a_scan_output(target):
    model = over_rows(
        "float[?, 4] y",
        """y = Loop(t, yes, x) <body = b (int64 i, bool c, float[] all) => (bool go, float[] more) {
            go = Identity(c)  from = Unsqueeze(i, first)  to = Add(from, ones)
            part = Slice(x, from, to, first)  new = Tanh(part)  more = Concat<axis = 0>(all, new) }>""",
    )
    assert "Loop" in compiled_ops(model, STEPS, target)


@both_targets
def test_a_state_that_broadcasts_once_is_peeled(target):
    model = over_rows(
        "float[t, 4] y, float[t, t, 4] z",
        """y, z = Loop(t, yes, half) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u, float[] o) {
            go = Identity(c)  n = Cast<to = 1>(i)  m = Mul(s, x)  u = Add(m, n)  o = Neg(u) }>""",
    )
    assert "Loop" in compiled_ops(model, STEPS, target)


GROWING = """y = Loop({trips}, yes, x) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {{
    go = Identity(c)  m = ReduceMean(s, first)  u = Concat<axis = 0>(m, s) }}>"""


@both_targets
@pytest.mark.parametrize("trips", ["zero", "three"])
def test_a_growing_state_is_unrolled(trips, target):
    assert "Loop" not in compiled_ops(over_rows("float[?, 4] y", GROWING.format(trips=trips)), STEPS, target)


@pytest.mark.parametrize(("trips", "reason"), [("many", "more than 10000 nodes"), ("t", "--dim")])
def test_what_cannot_be_unrolled_is_declined_at_once(trips, reason):
    model = over_rows("float[?, 4] y", "many = Constant<value_int = 1000000000>()" + GROWING.format(trips=trips))
    trtc.check(over_rows("float[t, 4] y", "y = Neg(x)"), "orin")  # loads the rules
    start = time.process_time()
    with pytest.raises(IllegalModel, match=f"(?s)must keep its shape.*{reason}"):
        trtc.compile(model, "orin")
    assert time.process_time() - start < 1


@both_targets
def test_shapes_that_follow_the_iteration_are_unrolled(target):
    model = over_rows(
        "float[3, 4] y",
        """y = Loop(three, yes) <body = b (int64 i, bool c) => (bool go, float[] o) {
            go = Identity(c)  to = Add(i, ones)  part = Slice(x, first, to, first)
            o = ReduceSum<keepdims = 0>(part, first) }>""",
    )
    assert "Loop" not in compiled_ops(model, STEPS, target)


@both_targets
@pytest.mark.parametrize(
    "ways",
    [
        "scan_input_axes = [1]",
        "scan_input_axes = [-1], scan_output_axes = [-1]",
        "scan_input_axes = [-2], scan_input_directions = [1], scan_output_directions = [1]",
    ],
)
def test_scan(ways, target):
    model = parse(f"""g (float[t, 4] x) => (float y, float[?, ?] z) {CONSTANTS} {{
        y, z = Scan(half, x) <num_scan_inputs = 1, {ways}, body = b (float s, float[] r) => (float u, float[] o) {{
            o = Mul(r, s)  u = ReduceMax<keepdims = 0>(o) }}>
    }}""")
    compiled_ops(model, STEPS, target)


@both_targets
def test_scan_without_state(target):
    model = parse("""g (float[t, 4] x) => (float[t, 4] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[4] r) => (float[4] o) { o = Sin(r) }>
    }""")
    assert "Scan" not in compiled_ops(model, STEPS, target)


@both_targets
def test_batched_scan_of_opset_8(target):
    model = parse(
        """g (float[2, 4] h, float[2, 3, 4] x) => (float[2, 4] y, float[2, 3, 4] z) {
        y, z = Scan("", h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[4] s, float[4] r) => (float[4] u, float[4] o) { u = Add(s, r)  o = Neg(u) }>
    }""",
        opset=8,
    )
    compiled_ops(model, [{"h": floats(2, 4), "x": floats(2, 3, 4)}], target)


@both_targets
def test_slicing_a_table_bounds_the_trip_count(target):
    model = over_rows(
        "float[t, 2] y",
        """table = Constant<value_floats = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]>()
        y = Loop(t, yes) <body = b (int64 i, bool c) => (bool go, float[] o) {
            go = Identity(c)  from = Unsqueeze(i, first)  to = Add(from, two)  o = Slice(table, from, to) }>""",
    )
    assert "Slice" not in compiled_ops(model, STEPS, target)
    assert trtc.compile(model, target).manifest.stages[0].inputs[0].max == [7, 4]


def test_a_loop_that_may_not_start():
    model = parse(f"""g (float[4] x, int64 n) => (float[?, 4] y) {CONSTANTS} {{
        starts = Less(zero, n)
        k, y = Loop(endless, starts, zero) <body = b (int64 i, bool c, int64 j) => (bool go, int64 next, float[4] o) {{
            next = Add(j, one)  go = Less(next, n)  f = Cast<to = 1>(j)  o = Mul(x, f) }}>
    }}""")
    feeds = [{"x": floats(4), "n": np.array(n)} for n in (0, 1, 5)]
    compiled_ops(model, feeds, "rtx", min_shapes="n:0", max_shapes="n:9")


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize("joined", ["so_far, piece", "piece, so_far"])
@pytest.mark.parametrize("piece", ["Compress <axis = 0> (row, positive)", "Slice(row, zero, count)"])
def test_pieces_of_different_lengths_are_joined_and_not_stacked(piece, joined, target):
    model = parse(
        f"""g (float[3, 5] x) => (float[] y) {{
            y = Loop(three, , nothing) <body = b (int64 i, bool c, float[] so_far) => (bool go, float[] more) {{
                go = Identity(c)  row = Gather(x, i)  positive = Greater(row, none)  count = Add(i, one)
                piece = {piece}  more = Concat <axis = 0> ({joined})
            }}>
        }}""",
        nothing=floats(0),
        none=np.float32(0),
        **{"three": 3, "zero": [0], "one": [1]},
    )
    x = np.float32([[1, 2, 3, 4, 5], [-1, 6, -1, -1, -1], [7, -1, 8, -1, 9]])
    assert "Loop" not in compiled_ops(model, [{"x": x}, {"x": -x}], target)
