"""A DFT whose length is computed."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, parse, run, saved_and_loaded


@pytest.mark.parametrize("ranges", [{}, {"dims": "t=7:12:12"}])
@pytest.mark.parametrize("options", ["onesided = 1", "onesided = 0", "inverse = 1"])
@pytest.mark.parametrize("length", ["Identity(t)", "Add(t, three)", "Sub(t, three)"])
def test_the_result_has_the_length_asked_for(length, options, ranges, tmp_path):
    model = parse(
        f"""g (float[1, t, 1] x) => (float[] y, int64[] sizes) {{
            t = Size(x)  length = {length}  y = DFT <axis = 1, {options}> (x, length)  sizes = Shape(y)
        }}""",
        three=3,
    )
    loaded = saved_and_loaded(trtc.compile(model, "orin", **ranges), tmp_path)
    for x in (floats(1, 7, 1), floats(1, 12, 1)):
        assert_same(list(loaded.run({"x": x}).values()), run(model, x=x))


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize("length", ["Identity(n)", "ArgMax <keepdims = 0> (flat)"])
def test_a_length_from_an_input_or_from_data(length, target, tmp_path):
    model = parse(
        f"""g (float[1, 16, 1] x, int64 n) => (float[] y) {{
            flat = Squeeze(x)  length = {length}  y = DFT <axis = 1, onesided = 1> (x, length)
        }}"""
    )
    loaded = saved_and_loaded(trtc.compile(model, target, verify=False), tmp_path)
    for size in (5, 12):
        feed = {"x": np.where(np.arange(16)[:, None] == size, np.float32(9), floats(1, 16, 1)), "n": np.int64(size)}
        assert_same(list(loaded.run(feed).values()), run(model, **feed))
