"""Less usual forms of operators and control flow: each keeps its answers, and builds where there is a builder."""

import numpy as np
import pytest

import trtc
from control_support import compiled_ops
from support import floats, parse, run

both_targets = pytest.mark.parametrize("target", ["orin", "rtx"])
ROWS = [{"x": floats(2, 4)}, {"x": floats(11, 4)}]
CONSTANTS = """<int64 zero = {0}, int64 last = {-1}, bool yes = {1}, int64[1] first = {0}, int64[1] ones = {1},
    int64[1] back = {-1}, int64[1] eight = {8}, int64[1] end = {9223372036854775807}, float many = {30}>"""


def of_rows(body, result="float[?, 4] y"):
    return parse(f"""g (float[t, 4] x) => ({result}) {CONSTANTS} {{
        shape = Shape(x)  t = Gather(shape, zero)  head = Slice(x, first, ones, first)  {body}
    }}""")


@both_targets
@pytest.mark.parametrize(
    "read",
    [
        "r = ReduceMean(s, first)",
        "r = ReduceMax(s, first)",
        "r = Slice(s, back, end, first)",
        "a = Gather(s, last)  b = ReduceSum(s, first)  r = Sub(a, b)",
    ],
)
def test_a_loop_reads_a_summary_of_what_it_appends_to(read, target):
    model = of_rows(f"""y = Loop(t, yes, head) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {{
        go = Identity(c)  {read}  row = Cos(r)  u = Concat <axis=0> (s, row) }}>""")
    assert "Loop" in compiled_ops(model, ROWS, target)


def test_a_loop_ends_on_the_sum_of_what_it_has_appended():
    model = of_rows("""y = Loop(t, yes, head) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {
        r = Slice(s, back, end, first)  row = Cosh(head)  step = Max(r, row)  u = Concat <axis=0> (s, step)
        total = ReduceSum <keepdims=0> (u)  go = Less(total, many) }>""")
    compiled_ops(model, ROWS)


def test_a_loop_reads_the_last_tensor_of_its_sequence():
    model = of_rows("""start = SequenceConstruct(head)
        all = Loop(t, yes, start) <body = b (int64 i, bool c, seq(float[]) s) => (bool go, seq(float[]) u) {
            go = Identity(c)  r = SequenceAt(s, last)  row = Cos(r)  u = SequenceInsert(s, row) }>
        y = ConcatFromSequence <axis=0> (all)""")
    compiled_ops(model, ROWS)


def test_softmax_of_a_vector_builds():
    compiled_ops(of_rows("v = Reshape(x, back)  y = Softmax(v)", "float[?] y"), ROWS, "rtx")


def test_a_branch_that_truncates_builds():
    model = of_rows("""long = Greater(t, eight)  y = If(long) <
        then_branch = a () => (float[] u) { cut = Slice(x, first, eight, first)  u = Softmax(cut) },
        else_branch = b () => (float[] v) { v = Identity(x) }>""")
    compiled_ops(model, ROWS, "rtx")


@both_targets
def test_a_float_remainder_is_exact_for_large_quotients(target):
    model = parse("g (float[n] x, float[n] d) => (float[n] y) { y = Mod <fmod=1> (x, d) }")
    x = floats(500) * np.logspace(-2, 8, 500, dtype=np.float32)
    d = np.concatenate([floats(496, seed=1) + 4, np.float32([np.inf, -np.inf, 0, -0.37])])
    y, flag = run(trtc.compile(model, target).model, x=x, d=d)
    assert not flag.any()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, np.fmod(x, d))


@both_targets
def test_max_roi_pool(target):
    model = parse("""g (float[n, 3, h, w] x, float[r, 5] boxes) => (float[r, 3, 2, 3] y) {
        y = MaxRoiPool <pooled_shape=[2, 3], spatial_scale=0.5> (x, boxes) }""")
    boxes = np.float32([[0, 1, 3, 13, 9], [1, -5, -3, 4, 30], [1, 40, 40, 50, 50], [0, 6, 6, 2, 2]])
    compiled_ops(model, [{"x": floats(2, 3, 7, 9), "boxes": boxes}], target)


@pytest.mark.parametrize("node", ["Pad(high, pads)", "Tile(high, repeats)", "CumSum(high, axis)", "MatMul(high, high)"])
def test_rank_nine(node):
    model = parse(
        f"g (float[n, 256] x) => (float[n, ?] y) {{ high = Reshape(x, sizes)  z = {node}  y = Flatten(z) }}",
        sizes=[0] + [2] * 8, pads=[0] * 8 + [1, 0, 2] + [0] * 7, repeats=[1, 2] + [1] * 6 + [3], axis=-4,
    )  # fmt: skip
    compiled_ops(model, [{"x": floats(3, 256)}])


def test_a_reducing_scatter_takes_int32_indices():
    model = parse("""g (float[5] x, int32[n] i, float[n] u) => (float[5] y) {
        y = ScatterElements <reduction="add"> (x, i, u) }""")
    compiled_ops(model, [{"x": floats(5), "i": np.int32([1, -4, 3]), "u": floats(3)}])


def test_a_dilated_window_may_hold_only_padding():
    model = parse("""g (float[1, 2, t] x) => (float[1, 2, ?] y) {
        y = MaxPool <kernel_shape=[2], dilations=[2], pads=[1, 1]> (x) }""")
    compiled_ops(model, [{"x": floats(1, 2, 1)}, {"x": floats(1, 2, 6)}])


def test_generated_shifts_are_short():
    model = parse("""g (int64[n, t] x, int64[t] s) => (int64[n, t] y) {
        a = Cast <to=13> (x)  b = Cast <to=13> (s)  c = BitShift <direction="LEFT"> (a, b)  y = Cast <to=7> (c) }""")
    assert trtc.compile(model, "orin").manifest.verification.verified


def test_free_channels_leave_room_for_a_batch():
    model = parse("g (float[batch, C, H, W] x) => (float[batch, C, H, W] y) { y = Relu(x) }")
    assert trtc.compile(model, "orin").manifest.stages[0].inputs[0].max[0] > 1


@both_targets
def test_a_loop_prepends_to_a_tensor_and_a_sequence(target):
    model = of_rows("""start = SequenceConstruct(head)
        joined, all = Loop(t, yes, head, start) <body = b (int64 i, bool c, float[] s, seq(float[]) q)
            => (bool go, float[] u, seq(float[]) r) {
            go = Identity(c)  at = Unsqueeze(i, first)  row = Gather(x, at)  other = Cos(row)
            u = Concat <axis=0> (row, other, s)  p = SequenceInsert(q, row, zero)  r = SequenceInsert(p, other, zero) }>
        listed = ConcatFromSequence <axis=0> (all)  y = Concat <axis=0> (joined, listed)""")
    compiled_ops(model, ROWS, target)


@both_targets
def test_a_loop_with_no_condition_runs_as_often_as_data_says(target):
    model = of_rows("""sizes = Abs(x)  peak = ReduceMax <keepdims=0> (sizes)  trips = Cast <to=7> (peak)
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {
            go = Identity(c)  u = Cos(s) }>""")
    compiled_ops(model, ROWS, target)


def test_a_slice_along_an_axis_that_is_an_input_builds():
    model = parse("g (float[n, t] x, int64[1] axis) => (float[?, ?] y) { y = Slice(x, a, b, axis) }", a=[1], b=[3])
    feeds = [{"x": floats(4, 5), "axis": np.int64([axis])} for axis in (0, -1)]
    compiled_ops(model, feeds, "rtx", level="partial")  # some generated values of `axis` are no axis


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_bytes_are_rounded_after_each_axis(mode):
    model = parse(
        f"""g (uint8[n, 3, 32, 24] x) => (uint8[n, 3, 8, 12] y) {{
            y = Resize <mode="{mode}", antialias=1, axes=[2, 3]> (x, , , sizes) }}""",
        sizes=[8, 12],
    )
    compiled_ops(model, [{"x": np.random.default_rng(0).integers(0, 256, (2, 3, 32, 24), np.uint8)}])


@both_targets
def test_a_loop_body_reads_a_uint8_input(target):
    model = parse(f"""g (uint8[t, 4] x, float[4] start) => (float[4] y) {CONSTANTS} {{
        shape = Shape(x)  t = Gather(shape, zero)
        y = Loop(t, yes, start) <body = b (int64 i, bool c, float[] s) => (bool go, float[] u) {{
            go = Identity(c)  row = Gather(x, i)  wide = Cast <to=1> (row)  u = Add(s, wide) }}> }}""")
    compiled_ops(model, [{"x": np.arange(200, 212, dtype=np.uint8).reshape(3, 4), "start": floats(4)}], target)


@both_targets
def test_an_empty_sequence_ends_in_zeros_and_not_in_its_initial_state(target):
    model = parse(
        """g (float[t, n, 3] x, int32[n] lengths, float[1, n, 4] start) => (float[t, 1, n, 4] y, float[1, n, 4] last) {
            y, last = GRU <hidden_size=4> (x, w, r, , lengths, start) }""",
        w=floats(1, 12, 3), r=floats(1, 12, 4),
    )  # fmt: skip
    feed = {"x": floats(5, 3, 3), "lengths": np.int32([2, 0, 5]), "start": floats(1, 3, 4)}
    assert {"GRU", "Where"} <= set(compiled_ops(model, [feed], target))
