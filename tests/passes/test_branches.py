"""If, and axes that are known only at run time."""

import numpy as np
import pytest

import trtc
from control_support import compiled_ops
from support import (
    HAS_RTX,
    assert_same,
    compiled_alike,
    corpus_cases,
    corpus_feeds,
    corpus_shapes,
    floats,
    ops,
    parse,
    run,
)
from trtc.bench.models import fetch
from trtc.errors import UsageError, VerificationError
from trtc.pipeline.diagnosis import IllegalModel
from trtc.rewrite.patterns import simplify

both_targets = pytest.mark.parametrize("target", ["orin", "rtx"])
FLAGS = [{"x": floats(2, 4), "flag": True}, {"x": floats(3, 4), "flag": False}]
IDIOMS = """if-runtime-rank if-squeeze-rank loop-growing-state loop-maxint-trip-count loop-omitted-condition
    loop-sequence-append split-to-sequence lstm-input-forget lstm-peepholes lstm-sequence-lens local-function-axes
    cumsum-runtime-axis""".split()  # noqa: SIM905


@pytest.mark.parametrize("case", corpus_cases("idioms", IDIOMS))
def test_idiom(case):
    compiled_ops(case / "model.onnx", corpus_feeds(case), "orin", **corpus_shapes(case))


@pytest.mark.download
@both_targets
@pytest.mark.parametrize("fixed", [{}, {"sr": 16000}])
def test_silero_vad(fixed, target, tmp_path):
    model = fetch("silero")
    manifest = trtc.compile(model, target, fix_inputs=fixed).save(tmp_path / "out", engines=target == "rtx" and HAS_RTX)
    assert manifest.verification.verified
    compiled = trtc.load(tmp_path / "out", "onnxruntime")
    for rate, samples in [(16000, 576), (8000, 288)][: 2 - len(fixed)]:
        feed = {"input": floats(3, samples), "state": floats(2, 3, 128), "sr": np.array(rate)}
        assert_same(list(compiled.run(feed).values()), run(model, **feed))


def test_a_decided_branch_may_hold_illegal_nodes():
    model = parse("""g (float[n, 4] x) => (float[n, 4] y) <int64[1] four = {4}> {
        width = Shape<start = 1>(x)
        c = Equal(width, four)
        y = If(c) <then_branch = t () => (float[] a) { a = Mish(x) }, else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    assert not {"If", "Mish", "Neg"} & set(compiled_ops(model, [{"x": floats(2, 4)}]))


@both_targets
def test_cheap_branches_become_where_and_nan_stays_on_its_side(target):
    model = parse("""g (float[n, 4] x, bool flag) => (float[n, 4] y) {
        y = If(flag) <then_branch = t () => (float[] a) { m = Abs(x) k = Neg(m) a = Sqrt(k) },
                      else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    assert "If" not in compiled_ops(model, FLAGS, target)


@both_targets
def test_a_branch_that_can_fail_stays_conditional(target):
    model = parse("""g (float[3, 4] x, int64 i, bool flag) => (float[4] y) <int64 zero = {0}> {
        y = If(flag) <then_branch = t () => (float[] a) { a = Gather(x, i) },
                      else_branch = e () => (float[] b) { b = Gather(x, zero) }>
    }""")
    feeds = [{"x": floats(3, 4), "i": 2, "flag": True}, {"x": floats(3, 4), "i": 7, "flag": False}]
    assert "If" in compiled_ops(model, feeds, target)


def test_results_leave_a_branch_last_and_in_order():
    model = parse(
        """g (float[n, 4] x, bool flag) => (float[n, 4] y, float[n, 4] z) {
        y, z = If(flag) <then_branch = t () => (float[] a, float[] b) { b = MatMul(x, w) a = Relu(b) },
                         else_branch = e () => (float[] c, float[] d) { c = Neg(x) d = Abs(x) }>
    }""",
        w=floats(4, 4),
    )
    (node,) = (each for each in trtc.compile(model, "orin").stages[0].graph if each.op_type == "If")
    for branch in (each.value for each in node.attributes.values()):
        names = [each.name for each in branch]
        assert [value.producer() for value in branch.outputs] == list(branch)[-2:]
        assert not any(value.uses() for value in branch.outputs)
        assert not any(one != other and one.startswith(other) for one in names for other in names)


@both_targets
def test_sizes_that_follow_from_shapes_may_differ(target):
    model = parse("""g (float[n, t] x) => (float[n, ?] y) <int64[1] four = {4}, int64[1] zero = {0}, int64[1] one = {1}> {
        length = Shape<start = 1>(x)
        long = Greater(length, four)
        r = If(long) <then_branch = t () => (float[] a) { a = Slice(x, zero, four, one) },
                      else_branch = e () => (float[] b) { b = Concat<axis = 1>(x, x) }>
        y = Relu(r)
    }""")
    compiled_ops(model, [{"x": floats(2, 3)}, {"x": floats(3, 9)}], target)


@both_targets
def test_sizes_that_a_flag_decides_are_trimmed_at_run_time(target):
    model = parse("""g (float[n, 4] x, bool flag) => (float[?, ?] y) {
        r = If(flag) <then_branch = t () => (float[] a) { a = Concat<axis = 1>(x, x) },
                      else_branch = e () => (float[] b) { b = Concat<axis = 0>(x, x) }>
        y = Relu(r)
    }""")
    compiled_ops(model, FLAGS, target)


@both_targets
def test_the_default_profile_suits_both_branches_and_both_are_verified(target):
    model = parse(
        """g (float[?, 1, ?] x, float[?, 1] state, int64 rate) => (float[?, 1] y) <int64 high = {16000}, int64[1] last = {2}> {
        c = Equal(rate, high)
        y = If(c) <
            then_branch = t () => (float[] a) { p = Conv(x, wide)  q = ReduceMax<keepdims = 0>(p, last)  a = Add(q, state) },
            else_branch = e () => (float[] b) { r = Conv(x, slim)  s = ReduceMax<keepdims = 0>(r, last)  b = Add(s, state) }>
    }""",
        wide=floats(1, 1, 40),
        slim=floats(1, 1, 20),
    )
    x, state, _ = trtc.compile(model, target).manifest.stages[0].inputs
    assert x.min[2] == 40
    assert (x.min[0], x.max[0]) == (state.min[0], state.max[0])
    with pytest.raises(UsageError, match="Conv"):
        trtc.compile(model, target, min_shapes="x:1x1x20")
    for broken in (20, 40):

        @simplify("Conv")
        def wrong(b, node, width=broken):
            return (
                b.Conv(node.inputs[0], floats(1, 1, width, seed=1), [0.0])
                if len(node.inputs) == 2 and b.shape(node.inputs[1])[2] == width
                else None
            )

        with pytest.raises(VerificationError):
            trtc.compile(model, target, rules=[wrong])


@both_targets
def test_an_input_that_decides_a_branch_and_a_size(target):
    model = parse(
        """g (float[n, 4] x, int64 mode) => (float[n, ?] y) <int64 wide = {2}> {
        c = Equal(mode, wide)
        y = If(c) <then_branch = t () => (float[] a) { a = MatMul(x, w) }, else_branch = e () => (float[] b) { b = Neg(x) }>
    }""",
        w=floats(4, 6),
    )
    ops = compiled_ops(model, [{"x": floats(2, 4), "mode": mode} for mode in (2, 0, -7)], target)
    assert ("If" in ops) == (target == "orin")


@pytest.mark.parametrize("steps", [1, 3])
def test_a_recurrence_in_a_branch_of_which_only_the_state_is_used(steps):
    model = parse(
        f"""g (float[{steps}, n, 3] x, float[1, n, 2] h, bool flag) => (float[1, n, 2] y) {{
        y = If(flag) <then_branch = t () => (float[] a) {{ all, a = GRU<hidden_size = 2>(x, w, r, "", "", h) }},
                      else_branch = e () => (float[] b) {{ b = Neg(h) }}>
    }}""",
        w=floats(1, 6, 3),
        r=floats(1, 6, 2),
    )
    ops = compiled_ops(model, [{"x": floats(steps, 2, 3), "h": floats(1, 2, 2), "flag": True}], "rtx")
    assert ops.count("Tanh") == steps


@both_targets
def test_followers_sink_until_the_shapes_agree(target):
    model = parse("""g (float[n, 4] x, bool flag) => (float[n] y, float[n, 4] z) <int64[1] one = {1}> {
        r, z = If(flag) <then_branch = t () => (float[] a, float[] c) { a = Concat<axis = 1>(x, x) c = Neg(x) },
                         else_branch = e () => (float[] b, float[] d) { b = Abs(x) d = Exp(x) }>
        late = ReduceMax(x, one)
        s = Mul(r, late)
        y = ReduceSum<keepdims = 0>(s, one)
    }""")
    assert "If" not in compiled_ops(model, FLAGS, target)


@both_targets
def test_a_branch_after_which_the_model_fails_is_dropped(target):
    model = parse(
        """g (float[n, 4, t] x) => (float[n, 3] y) <int64[1] one = {1}, int64[1] two = {2}> {
        last = Shape<start = 2>(x)
        c = Equal(last, one)
        r = If(c) <then_branch = t () => (float[] a) { a = Squeeze(x, two) },
                   else_branch = e () => (float[] b) { b = Identity(x) }>
        y = Gemm(r, w)
    }""",
        w=floats(4, 3),
    )
    assert "If" not in compiled_ops(model, [{"x": floats(2, 4, 1)}], target)


@pytest.mark.parametrize(("axis", "good", "bad"), [(0, (1, 5), (2, 5)), (1, (2, 5), (2, 1))])
def test_squeezing_a_free_dimension_narrows_its_default_range(axis, good, bad, tmp_path):
    model = parse(f"""g (float[batch, length] x) => (float[] y) <int64[1] one = {{1}}, int64[1] axis = {{{axis}}}> {{
        shape = Shape(x)  size = Gather(shape, axis)  c = Equal(size, one)
        y = If(c) <then_branch = t () => (float[] a) {{ a = Squeeze(x, axis) }},
                   else_branch = e () => (float[] b) {{ b = Identity(x) }}>
    }}""")
    assert trtc.compile(model, "orin").save(tmp_path / "out").verification.verified
    compiled = trtc.load(tmp_path / "out", "onnxruntime")
    assert_same(list(compiled.run({"x": floats(*good)}).values()), run(model, x=floats(*good)))
    with pytest.raises(UsageError, match='input "x"'):
        compiled.run({"x": floats(*bad)})
    with pytest.raises(IllegalModel, match="sizes on both sides"):
        trtc.compile(model, "orin", dims=["batch=1:2:4", "length=1:2:4"])


def test_an_output_of_two_ranks_is_refused_with_a_way_out():
    model = parse("""g (float[n, 4] x, bool flag) => (float[] y) <int64[1] one = {1}> {
        y = If(flag) <then_branch = t () => (float[] a) { a = Unsqueeze(x, one) },
                      else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    with pytest.raises(IllegalModel, match=r"(?s)same rank.*--fix-input"):
        trtc.compile(model, "orin")


def test_branches_that_no_one_shape_suits_are_refused():
    model = parse(
        """g (float[1, t] x, bool flag) => (float[1, 2] y) {
        y = If(flag) <then_branch = t () => (float[] a) { a = MatMul(x, v) },
                      else_branch = e () => (float[] b) { b = MatMul(x, w) }>
    }""",
        v=floats(3, 2),
        w=floats(5, 2),
    )
    with pytest.raises(IllegalModel, match=r"(?s)no input shape satisfies both.*--fix-input"):
        trtc.compile(model, "rtx")


@both_targets
@pytest.mark.parametrize(
    ("declared", "node", "values"),
    [
        ("int64", "CumSum<reverse = 1>(x, axes)", [0, -1, 1, -3]),
        ("int64[1]", "ReduceMax<keepdims = 0>(x, axes)", [[0], [-1], [1]]),
        ("int64[2]", "ReduceSum(x, axes)", [[0, 1], [-1, 0], [2, 1]]),
        ("int64[1]", "Unsqueeze(x, axes)", [[0], [-1], [2]]),
    ],
)
def test_runtime_axes(declared, node, values, target):
    model = parse(f"g (float[n, 3, 4] x, {declared} axes) => (float[] y) {{ y = {node} }}")
    compiled_ops(model, [{"x": floats(2, 3, 4), "axes": np.array(each)} for each in values], target)


@both_targets
@pytest.mark.parametrize(("sizes", "is_dropped"), [("-1, 2", True), ("0, -1", False)])
def test_a_reshape_needs_no_squeeze_before_it_unless_it_copies_a_dimension(sizes, is_dropped, target):
    graph = f"""g (float[n, 4] x) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] to = {{{sizes}}}> {{
        s = Shape<end=1>(x)  c = Equal(s, one)
        r = If(c) <then_branch = a () => (t) {{ t = Squeeze(x, zero) }}, else_branch = b () => (e) {{ e = Identity(x) }}>
        y = Reshape(r, to) }}"""
    result = compiled_alike(parse(graph), {"x": floats(1, 4)}, {"x": floats(3, 4)}, target=target)
    assert (ops(result.model) == ["Reshape"]) == is_dropped
