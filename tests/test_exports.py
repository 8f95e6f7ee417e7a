"""Idioms of real exporters, compiled with no flag but the target and then run at realistic sizes."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, parse, run


@pytest.fixture
def agrees(tmp_path):
    def check(model, *feeds, target="orin", **settings):
        result = trtc.compile(model, target, **settings)
        assert result.manifest.verification.verified, result.manifest.verification.detail
        result.save(tmp_path / "out")
        loaded = trtc.load(tmp_path / "out", backend="onnxruntime")
        for feed in feeds:
            assert_same(list(loaded.run(feed).values()), run(model, **feed))
        return result

    return check


@pytest.mark.parametrize("past", ["past_length", "s14"])
def test_a_mask_that_is_cut_to_the_keys_leaves_room_for_a_past(agrees, past):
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
    agrees(model, *feeds)


def test_windows_that_tile_an_image_move_both_its_sides(agrees):
    model = parse(
        """g (float[height, width] x) => (float[] y) {
            size = Shape(x)
            windows = Div(size, eight)
            tiled = Mul(windows, eight)
            y = Reshape<allowzero = 1>(x, tiled)
        }""",
        eight=8,
    )
    (x,) = agrees(model, {"x": floats(16, 24)}).manifest.stages[0].inputs
    assert x.min == [8, 8]


@pytest.mark.parametrize(("name", "window"), [("x", 400), ("audio", 3)])
def test_a_waveform_gets_a_range_of_seconds(agrees, name, window):
    model = parse(
        f"g (float[batch, sequence] {name}) => (float[] y) {{ a = Unsqueeze({name}, one) y = Conv<strides = [320]>(a, w) }}",
        one=[1],
        w=floats(2, 1, window),
    )
    agrees(model, {name: floats(2, 80000)})


def test_a_bare_squeeze_keeps_a_free_batch_where_the_rank_is_restored(agrees):
    model = parse(
        "g (float[batch, 4, 1] x) => (float[] y) { s = Squeeze(x) m = MatMul(s, w) y = Reshape(m, rows) }",
        w=floats(4, 3),
        rows=[-1, 3],
    )
    agrees(model, {"x": floats(1, 4, 1)}, {"x": floats(5, 4, 1)})


def test_a_bare_squeeze_of_an_output_states_which_sizes_are_one(agrees):
    model = parse(
        "g (float[batch, 1, height, width] x) => (float[] y) { p = MaxPool<kernel_shape = [3, 3]>(x) y = Squeeze(p) }"
    )
    result = agrees(model, {"x": floats(1, 1, 30, 40)})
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
