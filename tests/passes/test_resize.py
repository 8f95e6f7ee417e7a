"""A Resize that is spelled out reads the pixels that onnxruntime reads, at every size."""

import numpy as np
import onnx_ir as ir
import pytest

import trtc
from support import assert_runs_alike, floats, parse, saved_and_loaded, skip_on_old_onnxruntime
from trtc.analysis.dims import Scaled, Symbol, evaluate, interval
from trtc.runtime.host import Reference

PLACES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def assert_alike_at(model, shapes, dtype, tolerance=0):
    result = trtc.compile(model, "orin", verify=False).model
    assert "Resize" not in [node.op_type for node in result.graph]
    before, after = Reference(model, threads=1), Reference(ir.to_proto(result), threads=1)
    for shape in shapes:
        feed = {"x": np.arange(np.prod(shape), dtype=dtype).reshape(shape)}
        np.testing.assert_allclose(after.run(feed)["y"], before.run(feed)["y"], 0, tolerance, err_msg=f"at {shape}")


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("given", [np.int64([1, 224]), np.int64([1, 6]), np.float32([1, 1.3]), np.float32([1, 2.6])])
def test_the_nearest_pixel_at_every_width(given, place, rounding):
    skip_on_old_onnxruntime("takes only an exact half for a tie", rounding.startswith("round"))
    options = f'coordinate_transformation_mode = "{place}", nearest_mode = "{rounding}"'
    operands = "x, , given" if given.dtype == np.float32 else "x, , , given"
    model = parse(f"g (int32[1, w] x) => (int32[] y) {{ y = Resize <{options}> ({operands}) }}", 19, given=given)
    assert_alike_at(model, [(1, width) for width in range(1, 260)], np.int32)


@pytest.mark.parametrize("options", ['mode = "linear"', 'mode = "cubic"', 'mode = "linear", antialias = 1'])
def test_a_scale_that_leaves_sizes_as_they_were(options):
    graph = f"g (float[1, 1, h, w] x) => (float[] y) {{ y = Resize <{options}> (x, , scales) }}"
    model = parse(graph, scales=np.float32([1, 1, 1.3, 1.1]))
    assert_alike_at(model, [(1, 1, h, w) for h in (2, 3, 4) for w in (2, 9, 10)], np.float32, 1e-4)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_an_aspect_policy(policy):
    options = f'mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}"'
    model = parse(f"g (float[1, 1, h, w] x) => (float[] y) {{ y = Resize <{options}> (x, , , to) }}", to=[9, 12])
    assert_alike_at(model, [(1, 1, h, w) for h in (3, 9, 10, 31) for w in (4, 12, 13)], np.float32, 1e-3)


@pytest.mark.parametrize("first", ['Resize <mode = "linear"> (x, , scales)', "Slice(x, starts, ends, axes, steps)"])
def test_the_short_side_of_an_image_whose_size_is_no_expression(first, tmp_path):
    model = parse(
        f"""g (float[1, 1, height, width] x) => (float[] y) {{
            own = Shape <start = 2> (x)  fractional = Cast <to = 1> (own)  root = Sqrt(fractional)
            ends = Cast <to = 7> (root)  small = {first}
            sides = Shape <start = 2> (small)  each = Cast <to = 1> (sides)
            short = ReduceMin(sides)  least = Cast <to = 1> (short)  ratio = Div(wanted, least)
            scaled = Mul(each, ratio)  whole = Cast <to = 7> (scaled)  sizes = Concat <axis = 0> (lead, whole)
            y = Resize <mode = "linear"> (small, , , sizes)
        }}""",
        scales=np.float32([1, 1, 0.7, 0.7]),
        wanted=np.float32([16]),
        **{"lead": [1, 1], "starts": [0, 0], "axes": [2, 3], "steps": [1, 1]},
    )
    loaded = saved_and_loaded(trtc.compile(model, "orin"), tmp_path)
    assert_runs_alike(model, loaded, x=floats(1, 1, 30, 50))


def test_a_scaled_size_is_rounded_as_float32_rounds_it():
    width = Symbol("width", 1, 100)
    scaled = Symbol("scaled", scaled=Scaled(width.dim, float(np.float32(1.3)))).dim
    assert (evaluate(scaled + 1, {width: 50}), interval(scaled), interval(scaled, {width: (10, 20)})) == (
        66,
        (1, 130),
        (13, 26),
    )
