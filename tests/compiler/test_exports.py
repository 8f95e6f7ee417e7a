"""Idioms of real exporters, compiled with no flag but the target and then run at realistic sizes."""

import numpy as np
import pytest

import trtc
from control_support import compiled_ops
from support import assert_same, compiled_alike, floats, parse, run


@pytest.mark.parametrize("past", ["past_length", "s14"])
def test_a_mask_that_is_cut_to_the_keys_leaves_room_for_a_past(past):
    model = parse(
        f"""g (float[1, 1, tokens, 2] new, int64[1, 1, total, 1] mask, float[1, 1, {past}, 2] past) => (float[] y) {{
            keys = Concat<axis = 2>(past, new)
            length = Shape<start = 2, end = 3>(keys)
            cut = Slice(mask, zero, length, two)
            weights = Cast<to = 1>(cut)
            y = Mul(keys, weights)
        }}""",
        zero=[0],
        two=[2],
    )
    feeds = [
        {"new": floats(1, 1, new, 2), "mask": np.ones((1, 1, old + new, 1), np.int64), "past": floats(1, 1, old, 2)}
        for old, new in ((0, 17), (1000, 1))
    ]
    compiled_alike(model, *feeds)


def test_windows_that_tile_an_image_move_both_its_sides():
    model = parse(
        """g (float[height, width] x) => (float[] y) {
            size = Shape(x)
            windows = Div(size, eight)
            tiled = Mul(windows, eight)
            y = Reshape<allowzero = 1>(x, tiled)
        }""",
        eight=8,
    )
    (x,) = compiled_alike(model, {"x": floats(16, 24)}).manifest.stages[0].inputs
    assert x.min == [8, 8]


@pytest.mark.parametrize(("name", "window"), [("x", 400), ("audio", 3)])
def test_a_waveform_gets_a_range_of_seconds(name, window):
    model = parse(
        f"g (float[batch, sequence] {name}) => (float[] y) {{ a = Unsqueeze({name}, one) y = Conv<strides = [320]>(a, w) }}",
        one=[1],
        w=floats(2, 1, window),
    )
    compiled_alike(model, {name: floats(2, 80000)})


def test_a_bare_squeeze_keeps_a_free_batch_where_the_rank_is_restored():
    model = parse(
        "g (float[batch, 4, 1] x) => (float[] y) { s = Squeeze(x) m = MatMul(s, w) y = Reshape(m, rows) }",
        w=floats(4, 3),
        rows=[-1, 3],
    )
    compiled_alike(model, {"x": floats(1, 4, 1)}, {"x": floats(5, 4, 1)})


def test_a_bare_squeeze_of_an_output_states_which_sizes_are_one():
    model = parse(
        "g (float[batch, 1, height, width] x) => (float[] y) { p = MaxPool<kernel_shape = [3, 3]>(x) y = Squeeze(p) }"
    )
    result = compiled_alike(model, {"x": floats(1, 1, 30, 40)})
    assert [text.partition(",")[0] for text in result.manifest.preconditions] == [
        "batch is 1",
        "height - 2 is not 1",
        "width - 2 is not 1",
    ]


def test_generated_inputs_reach_every_class_of_a_one_hot(tmp_path):
    rule = tmp_path / "wrong.pat"
    rule.write_text(
        """simplify only_two_classes "Right only for 0 and 1."
          match   Abs(x)
          rewrite Min(x, 1)
          example (x: f32[2] in 0..1) => Abs(x)
        """
    )
    model = parse(
        "g (int32[1, 64, 1] x) => (float[] y) { e = Equal(x, classes) h = Cast<to = 1>(e) m = MatMul(h, w) y = Abs(m) }",
        classes=np.arange(5, dtype=np.int32),
        w=np.float32([0, 1, 2, 3, 4]),
    )
    with pytest.raises(trtc.TrtcError, match="only_two_classes"):
        trtc.compile(model, "orin", rules=rule)


PASTE = """g (float[n, 1, 1, 4, 5] masks, float[n, 4] corners, float[height, width] image) => (float[] y) {
    boxes = Cast<to = 7>(corners)
    n = Shape<end = 1>(masks)
    count = Squeeze(n, zero)
    size = Shape(image)
    none = Concat<axis = 0>(zero, size)
    empty = ConstantOfShape(none)
    y = Loop(count, true, empty) <body = body (int64 i, bool go, float[] done) => (bool on, float[] more) {
        mask = Gather(masks, i)
        box = Gather(boxes, i)
        corner, signed = Split<num_outputs = 2>(box)
        magnitude = Abs(signed)
        extent = Add(magnitude, one)
        sizes = Concat<axis = 0>(one, one, extent)
        resized = Resize<mode = "MODE">(mask, , , sizes)
        flat = Squeeze(resized, leading)
        offset = Abs(corner)
        cropped = Slice(flat, offset, far)
        rows, columns = Split<num_outputs = 2>(offset)
        across = Shape<start = 1>(cropped)
        top = Concat<axis = 0>(rows, across)
        above = ConstantOfShape(top)
        h, w = Split<num_outputs = 2>(size)
        bottom = Concat<axis = 0>(h, across)
        below = ConstantOfShape<value = float[1] {7}>(bottom)
        tall = Concat<axis = 0>(above, cropped, below)
        down = Shape<end = 1>(tall)
        side = Concat<axis = 0>(down, w)
        right = ConstantOfShape<value = float[1] {9}>(side)
        wide = Concat<axis = -1>(tall, right)
        canvas = Slice(wide, origin, size)
        part = Unsqueeze(canvas, zero)
        more = Concat<axis = 0>(done, part)
        on = Identity(go)
    }>
}"""


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_masks_are_resized_to_their_boxes_and_pasted(mode):
    constants = {"zero": [0], "one": [1], "leading": [0, 1], "origin": [0, 0], "far": [2**63 - 1] * 2, "true": True}
    corners = np.float32([[0, 0, 3, 4], [2, 1, 8, 6], [1, 3, 30, 40], [0, 0, 0, 0]])
    feed = {"masks": floats(4, 1, 1, 4, 5), "corners": corners, "image": floats(12, 10)}
    assert "paste_on_canvas" in compiled_alike(parse(PASTE.replace("MODE", mode), **constants), feed).manifest.rules


def test_a_guard_on_the_joined_rows_of_several_classes_is_dropped():
    model = parse(
        """g (float[6] a, float[6] b) => (float[] y) {
            in_a = Greater(a, none)
            in_b = Greater(b, none)
            from_a = Compress(a, in_a)
            from_b = Compress(b, in_b)
            joined = Concat<axis = 0>(from_a, from_b)
            count = Size(joined)
            is_empty = Equal(count, zero)
            y = If(is_empty) <
                then_branch = t () => (float[] e) { e = Identity(nothing) },
                else_branch = f () => (float[] r) { r = Sqrt(joined) }
            >
        }""",
        none=np.float32(0),
        zero=0,
        nothing=np.float32([]),
    )
    low = -np.ones(6, np.float32)
    assert (
        "needless_empty_guard" in compiled_alike(model, {"a": low, "b": floats(6)}, {"a": low, "b": low}).manifest.rules
    )


def test_an_unknown_operator_is_not_blamed_on_the_nodes_after_it():
    model = parse(
        """g (float[n, 4, 8] x) => (float[] y, float[] z) {
            warped = acme.Warp(x)
            size = Shape(warped)
            like = Reshape(x, size)
            y, at = TopK(like, two)
            z = acme.Blur(y)
        }""",
        domains=["acme"],
        two=[2],
    )
    diagnosis = trtc.check(model, "orin")
    assert [each.op for each in diagnosis.remaining] == ["acme.Warp", "acme.Blur"]
    assert not diagnosis.fixed


def test_float32_outputs_of_a_float16_model_are_as_precise_as_float16():
    model = parse(
        """g (float[n, 4, length] x) => (float[] y) {
            half = Cast<to = 10>(x)
            normal = InstanceNormalization(half, scale, bias)
            y = Cast<to = 1>(normal)
        }""",
        scale=floats(4).astype(np.float16),
        bias=floats(4, seed=1).astype(np.float16),
    )
    assert trtc.compile(model, "orin").manifest.verification.verified


def test_a_fixed_batch_is_freed_through_work_on_its_squeezed_sample():
    model = parse(
        """g (float[1, 4, 1] x) => (float[] best, int64[] at, float[] total) {
            vector = Squeeze(x)
            logits = MatMul(vector, w)
            p = Softmax(logits)
            tail = Slice(p, one, far)
            joined = Concat<axis = 0>(w0, tail, vector)
            running = CumSum(joined, zero)
            best, at = TopK(running, two)
            total = ReduceSum(joined)
        }""",
        **{"w": floats(4, 6), "w0": floats(2), "one": [1], "two": [2], "far": [99], "zero": 0},
    )
    result, x = trtc.compile(model, "orin", batch="1:4:8"), floats(3, 4, 1)
    each = [run(model, x=sample[None]) for sample in x]
    assert_same(run(result.model, x=x), [np.concatenate(parts) for parts in zip(*each)])


def test_a_fixed_batch_is_freed_through_a_pair_that_shares_an_encoder():
    model = parse(
        """g (float[1, 2, 5] left, float[1, 2, 5] right) => (float[] y) {
            pair = Concat<axis = 0>(left, right)
            features = Conv(pair, w)
            a, b = Split<num_outputs = 2>(features)
            y = Sub(a, b)
        }""",
        w=floats(3, 2, 2),
    )
    result, left, right = trtc.compile(model, "orin", batch="1:4:8"), floats(3, 2, 5), floats(3, 2, 5, seed=1)
    each = [run(model, left=a[None], right=b[None])[0] for a, b in zip(left, right)]
    assert_same(run(result.model, left=left, right=right), [np.concatenate(each)])


def test_a_mask_that_is_only_summed_is_as_long_as_its_waveform():
    model = parse(
        """g (float[s0, s1] audio, int64[s0, s2] mask) => (float[] y) {
            total = ReduceMax(audio, one)
            count = ReduceSum(mask, one)
            length = Cast<to = 1>(count)
            y = Div(total, length)
        }""",
        one=[1],
    )
    compiled_alike(model, {"audio": floats(2, 16000), "mask": np.ones((2, 16000), np.int64)})


def test_an_elu_after_a_recurrent_layer_builds_on_rtx():
    model = parse(
        """g (float[steps, batch, 4] x) => (float[] y) {
            first = LSTM<hidden_size = 4>(x, w, w)
            flat = Squeeze(first, one)
            between = Elu(flat)
            second = LSTM<hidden_size = 4>(between, w, w)
            y = Elu(second)
        }""",
        w=floats(1, 16, 4),
        one=[1],
    )
    assert "Elu" not in compiled_ops(model, [{"x": floats(5, 2, 4)}], "rtx")


def test_a_loop_in_a_branch_with_an_unread_result_builds_on_rtx():
    model = parse(
        """g (float[4] x, bool skip) => (float[] y) {
            y = If(skip) <then_branch = t () => (float[] e) { e = Neg(x) }, else_branch = f () => (float[] r) {
                start = Abs(x)
                stride = ReduceMax<keepdims = 0>(start)
                r, unread = Loop("", true, start, stride) <
                    body = body (int64 i, bool go, float[4] v, float k) => (bool on, float[4] w, float next) {
                        w = Add(v, k)
                        next = Add(k, one)
                        top = ReduceMax<keepdims = 0>(w)
                        on = Less(top, ten)
                    }
                >
            }>
        }""",
        **{"true": True, "one": np.float32(1), "ten": np.float32(10)},
    )
    assert "Loop" in compiled_ops(model, [{"x": floats(4), "skip": np.array(skip)} for skip in (True, False)], "rtx")
