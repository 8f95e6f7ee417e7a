"""What TensorRT-RTX cannot build inside a branch leaves it, and is harmless on the side that is not taken."""

import numpy as np
import pytest
from converter_cases import Case

import trtc
from control_support import compiled_ops
from support import assert_runs_alike, floats, needs_rtx, ops, parse, saved_and_loaded
from trtc.bench.harness import PASSED, Trial, judge_in

MATRIX = "float[n, m] x"
LOOP = "p, r = Loop({}, #True, x, #0.0) <body = b (int64 i, bool g, float[] s, float d) => (bool go, float[] u, float e) {{{}}}>"


def branched(inputs, then, otherwise="q = Neg(x)", dtype="float"):
    branches = (
        f"then_branch = t () => ({dtype}[] p) {{ {then} }}, else_branch = f () => ({dtype}[] q) {{ {otherwise} }}"
    )
    return Case(f"{inputs}, float c", f"yes = Greater(c, #0.0)  y = If(yes) <{branches}>", opset=18)


CASES = {
    "suppression": branched(
        "float[1, m, 4] x<0..4>, float[1, 1, m] s<0..1>",
        "p = NonMaxSuppression(x, s, #[5], #[0.1], #[0.2])",
        "q = Identity(#[[0, 0, 0]])",
        "int64",
    ),
    "roi_align": branched(
        "float[2, 2, m, k] x, float[2, 4] corners<0..4>, int64[2] images<0..1>",
        "regions = Add(corners, #[0.0, 0.0, 5.0, 5.0])  p = RoiAlign(x, regions, images)",
        "q = GlobalMaxPool(x)",
    ),
    "counter": branched(MATRIX, LOOP.format("", "e = Add(d, #1.0)  u = Add(s, d)  go = Less(e, #5.0)")),
    "if": branched(
        MATRIX,
        """low = Less(c, #1.0)  p = If(low) <then_branch = t2 () => (float[] a) { a = Softmax(x) },
            else_branch = f2 () => (float[] b) { b = Neg(x) }>""",
    ),
    "top_k": branched(MATRIX, "all = Shape <start=1> (x)  p, i = TopK(x, all)"),
    "sliced_by_input": branched(
        f"{MATRIX}, int64[1] size<1..4>", "a = Slice(x, #[0], size, #[1])  z = ReduceSum(a)  p = Add(x, z)"
    ),
    "free_kernel": branched(
        "float[n, 4, m] x, float[4, 4, k] w", "a = Conv(x, w)  p = ReduceMax(a, #[2])", "q = ReduceMin(x, #[2])"
    ),
    "slice": branched(
        f"{MATRIX}, float[k] w", "size = Shape(w)  a = Slice(x, #[0], size, #[1])  z = ReduceSum(a)  p = Add(x, z)"
    ),
    "elu": branched(MATRIX, "a = Elu(x)  b = Selu(x)  p = Add(a, b)", "q = Softmax(x)"),
}


@needs_rtx
@pytest.mark.parametrize("way", ["direct", "parser"])
@pytest.mark.parametrize("name", CASES)
def test_it_builds(name, way, tmp_path, worker):
    verdict = judge_in(worker, Trial(CASES[name].write(tmp_path / name), way, "rtx"))
    assert verdict.status in PASSED, verdict.detail


def test_the_side_not_taken_neither_fails_nor_loops_for_ever(tmp_path):
    step = "e = Add(d, c)  u = Add(s, rows)  go = Less(e, #5.0)"
    then = f"whole = Div(at, by)  rows = Gather(x, whole)  {LOOP.format('', step)}"
    model = branched(f"{MATRIX}, int64 at<0..0>, int64 by<1..2>", then).model()
    result = trtc.compile(model, "rtx")
    assert "If" not in ops(result.model)
    loaded = saved_and_loaded(result, tmp_path)
    for c, at, by in [(1, 2, 2), (0, 99, 1), (-1, 1, 0)]:
        assert_runs_alike(model, loaded, x=floats(2, 3), at=at, by=by, c=np.float32(c))


def test_a_branch_that_may_fail_is_refused_with_both_reasons():
    then = "a = Slice(x, #[0], size, #[1])  b = Tile(a, times)  p = ReduceSum(b)"
    model = branched(f"{MATRIX}, int64[1] size, int64[2] times", then, "q = ReduceSum(x)").model()
    with pytest.raises(
        trtc.TrtcError, match=r"(?s)Slice in a branch.*Tile.*may fail when its branch is not the one taken"
    ):
        trtc.compile(model, "rtx")


def test_other_targets_keep_the_branch():
    assert "If" in ops(trtc.compile(CASES["counter"].model(), "orin").model)


@pytest.mark.parametrize("test", ["Less", "LessOrEqual", "Equal"])
def test_a_resize_in_a_branch_that_float_sizes_choose_builds(test):
    model = parse(f"""g (float[1, 1, h, w] x) => (float[1, 1, ?, ?] y)
        <int64 two = {{2}}, int64 three = {{3}}, int64[4] wide = {{1, 1, 4, 8}}, int64[4] tall = {{1, 1, 8, 4}}> {{
        s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)  h = Gather(r, two)  w = Gather(r, three)  c = {test}(h, w)
        y = If(c) <then_branch = a () => (float[1, 1, ?, ?] t) {{t = Resize(x, , , wide)}},
                   else_branch = b () => (float[1, 1, ?, ?] e) {{e = Resize(x, , , tall)}}>
    }}""")
    assert "Resize" in compiled_ops(model, [{"x": floats(1, 1, *size)} for size in ((3, 4), (4, 4), (5, 4))], "rtx")
