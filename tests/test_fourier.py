"""A DFT whose length is computed."""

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
