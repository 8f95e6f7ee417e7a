import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import (
    assert_runs_alike,
    assert_same,
    corpus_cases,
    corpus_feeds,
    floats,
    ops,
    parse,
    run,
    saved_and_loaded,
    verified,
)

SELECTIONS = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
MASKS = [floats(9, 4), floats(1, 4, seed=1), np.ones((5, 4), np.float32), -np.ones((3, 4), np.float32)]


def loaded(model, folder, target="rtx", **settings):
    result = verified(model, target, **settings)
    return result, saved_and_loaded(result, folder)


def after_selection(tail, result="float[?, ?] y"):
    """`rows` are those of x whose first element is positive, and `head` is that element."""
    return parse(f"""g (float[count, 4] x) => ({result})
        <float nought = {{0.0}}, int64 zero = {{0}}, int64 one = {{1}}, int64 last = {{-1}}, int64[1] z = {{0}},
         int64[1] o = {{1}}, int64[1] three = {{3}}, int64[1] nine = {{9}}, int64[1] flat = {{-1}}, int64[2] zz = {{0, 0}}> {{
        first = Gather<axis=1>(x, zero)  mask = Greater(first, nought)  found = NonZero(mask)  kept = Squeeze(found, z)
        rows = Gather(x, kept)  head = Gather(first, kept)  n = Shape(head)  {tail} }}""")


# Each stays one network.
PADDED = {
    "rows": "y = Tanh(rows)",
    "flattened": "f = Reshape(rows, flat)  y = Unsqueeze(f, o)",
    "first three": "y = Slice(rows, z, three, z)",
    "every third": "y = Slice(rows, z, nine, z, three)",
    "less their maximum": "m = ReduceMax(rows, z)  y = Sub(rows, m)",
    "over their number": "k = Cast<to=1>(n)  y = Div(rows, k)",
    "selected again": "s = Gather<axis=1>(rows, one)  m = Less(s, nought)  y = Compress<axis=0>(rows, m)",
    "joined": "y = Concat<axis=0>(rows, x, rows)",
    "padded to nine": "s = Slice(rows, z, nine, z)  m = Shape<end=1>(s)"
    "  e = Sub(nine, m)  q = Concat<axis=0>(zz, e, z)  y = Pad(s, q)",
    "best three": "k = Min(n, three)  v, i = TopK<axis=0>(head, k)  y = Gather(rows, i)",
    "numbered": "k = Squeeze(n, z)  r = Range(zero, k, one)  f = Cast<to=1>(r)  u = Unsqueeze(f, o)  y = Add(rows, u)",
    "from the end": "k = Squeeze(n, z)  r = Range(zero, k, one)  i = Sub(last, r)  y = Gather(rows, i)",
    "softmax": "y = Softmax<axis=0>(rows)",
}
# These need the real length.
CUT = {
    "pairs": "t = Transpose(rows)  y = MatMul(rows, t)",
    "last three": "m = Neg(three)  y = Slice(rows, m, nine, z)",
    "columns flattened": "t = Transpose(rows)  f = Reshape(t, flat)  y = Unsqueeze(f, o)",
    "unique": "r = Round(head)  u = Unique(r)  y = Unsqueeze(u, o)",
}


@pytest.mark.parametrize("name", [*PADDED, *CUT])
def test_work_after_a_selection(name, tmp_path):
    model = after_selection((PADDED | CUT)[name])
    result, compiled = loaded(model, tmp_path)
    assert len(result.stages) == (1 if name in PADDED else 2)
    for x in MASKS:
        assert_runs_alike(model, compiled, x=x)


def test_garbage_in_the_padding_stays_there(tmp_path):
    model = after_selection("l = Log(rows)  m = ReduceSum(l, z)  y = Sub(l, m)")
    assert_runs_alike(
        model, loaded(model, tmp_path)[1], x=np.float32([[1, 2, 3, 4], [-1, np.nan, np.inf, 0], [2, 2, 2, 2]])
    )


def test_heavy_work_on_many_rows_is_cut_not_padded(tmp_path):
    model = after_selection("t = Transpose(x)  w = MatMul(t, x)  y = MatMul(rows, w)")
    result, compiled = loaded(model, tmp_path, dims={"count": "1:100:100000"})
    assert [size.max for size in result.manifest.stages[0].sizes] == [100000]
    assert_runs_alike(model, compiled, x=MASKS[0])


def test_non_zero_is_native_where_the_target_has_it():
    assert "NonZero" in ops(trtc.compile(after_selection(PADDED["rows"]), "orin").model)


@pytest.mark.parametrize("shape", [(), (700,), (9, 70), (2, 3, 5)])
def test_non_zero_of_any_rank(shape, tmp_path):
    model = parse(
        f"g (float[{', '.join(map(str, shape))}] x) => (int64[?, ?] y) {{ y = NonZero(x) }}".replace("[]", "")
    )
    compiled = loaded(model, tmp_path)[1]
    for x in (np.maximum(floats(*shape), 0), np.zeros(shape), np.full(shape, np.nan)):
        assert_runs_alike(model, compiled, x=np.asarray(x, np.float32))


@pytest.mark.parametrize("most", [40, 5000])
@pytest.mark.parametrize("form", ["", "<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(form, most, tmp_path):
    values = "int64[?, ?]" if "axis" in form else "int64[?]"
    model = parse(f"""g (int64[n, 3] x) => ({values} y, int64[?] first, int64[?] inverse, int64[?] counts) {{
        y, first, inverse, counts = Unique{form}(x) }}""")
    result, compiled = loaded(model, tmp_path, "orin", dims={"n": (1, 8, most)})
    assert ("Loop" in ops(result.model)) == (most > 40 and "-1" not in form)
    for rows in (1, 7, min(most, 130)):
        assert_runs_alike(model, compiled, x=np.random.default_rng(rows).integers(-1, 2, (rows, 3)))


def suppression(operands, centred=0, shape="b, c"):
    return parse(f"""g (float[{shape.partition(",")[0]}, n, 4] boxes, float[{shape}, n] scores) => (int64[?, 3] y)
        <int64[1] five = {{5}}, int64[1] all = {{9223372036854775807}}, float[1] iou = {{0.3}}, float[1] least = {{0.0}}> {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores{operands}) }}""")


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("operands", ["", ", five", ", five, iou, least", ", all, iou"])
def test_suppression_by_a_loop_is_exact(operands, centred, tmp_path):
    model = suppression(operands, centred)
    result = trtc.compile(model, "rtx", dims={"c": "1:2:4", "n": "0:8:64"})
    assert result.manifest.verification.verified == bool(operands)  # with no limit it selects nothing
    compiled = saved_and_loaded(result, tmp_path)
    for images, classes, count in ((2, 3, 40), (1, 1, 1), (1, 2, 0)):
        # Rounded, so that scores tie and some boxes are the same or have no area.
        boxes, scores = np.round(2 * floats(images, count, 4)), np.round(floats(images, classes, count, seed=1))
        assert_runs_alike(model, compiled, boxes=boxes, scores=scores)


@pytest.mark.parametrize(
    ("shape", "most", "is_native"), [("b, 1", 5000, True), ("b, 1", 8400, False), ("b, 2", 9, True)]
)
def test_suppression_is_native_only_where_that_is_right(shape, most, is_native):
    result = trtc.compile(suppression(", all, iou", shape=shape), "orin", dims={"n": (1, 8, most)})
    assert ("NonMaxSuppression" in ops(result.model)) == is_native


def test_suppression_at_a_detectors_size_is_linear_in_memory(tmp_path):
    model = suppression(", five, iou, least", shape="1, 1")
    result, compiled = loaded(model, tmp_path, dims={"n": 8400})

    inferred = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(result.model)))
    shapes = [value.shape for node in inferred.graph.all_nodes() for value in node.outputs]
    assert max(np.prod(shape.numpy()) for shape in shapes if shape is not None and shape.is_static()) <= 4 * 8400
    assert_runs_alike(model, compiled, boxes=floats(1, 8400, 4), scores=floats(1, 1, 8400))


def test_a_guard_against_no_boxes_is_dropped(tmp_path):
    model = after_selection(
        """none = Equal(n, z)  y = If(none) <
        then_branch = t () => (int64[0] a) { a = Constant<value=int64[0] {}>() },
        else_branch = e () => (int64[?] b) {
            boxes = Unsqueeze(rows, z)  s = Unsqueeze(head, z)  scores = Unsqueeze(s, z)
            picked = NonMaxSuppression(boxes, scores, nine)  b = Gather<axis=1>(picked, last) }>""",
        "int64[?] y",
    )
    result, compiled = loaded(model, tmp_path, "orin")
    assert "If" not in ops(result.model)
    for x in MASKS:
        assert_runs_alike(model, compiled, x=x)


@pytest.mark.parametrize("target", ["orin", "rtx"])
def test_a_selection_can_leave_a_branch(target, tmp_path):
    model = parse("""g (float[count, 4] x, bool c) => (float[?] y) <float nought = {0.0}, int64[1] flat = {-1}> {
        v = Reshape(x, flat)  y = If(c) <
            then_branch = t () => (float[?] p) { positive = Greater(v, nought)  p = Compress(v, positive) },
            else_branch = e () => (float[?] q) { q = Concat<axis=0>(v, v) }> }""")
    compiled = loaded(model, tmp_path, target)[1]
    for x in MASKS:
        for c in (True, False):
            assert_runs_alike(model, compiled, x=x, c=np.array(c))


def test_non_zero_of_ones_is_a_range():
    model = parse("""g (float[n, m] x) => (int64[2, ?] y) {
        shape = Shape(x)  ones = ConstantOfShape<value=int32[1] {1}>(shape)  y = NonZero(ones) }""")
    result = trtc.compile(model, "orin")
    assert result.manifest.verification.verified and result.manifest.outputs[0].shape == [2, "m*n"]


CASES = corpus_cases("idioms", ["nms-boxes", "nonzero-output", "unique-inverse"])
DETECTORS = corpus_cases("models", ["yolo-nms-dynamic", "faster-rcnn"])


@pytest.mark.parametrize("case", [*CASES, *DETECTORS])
def test_corpus_cases_are_one_network_of_ordinary_layers(case, tmp_path):
    result, compiled = loaded(case / "model.onnx", tmp_path)
    assert SELECTIONS.isdisjoint(ops(result.model))
    for feed in corpus_feeds(case):
        assert_same(list(compiled.run(feed).values()), run(case / "model.onnx", **feed), tolerance=1e-4)


def test_a_ratio_of_sizes_gets_its_true_limits(tmp_path):
    model = parse("""g (float[1, 1, height, width] x) => (float[1, 1, ?, ?] y)
        <float short = {32.0}, float long = {48.0}, int64[2] lead = {1, 1}, int64 zero = {0}, int64 one = {1}> {
        sides = Shape<start=2>(x)  f = Cast<to=1>(sides)  h = Gather(f, zero)  w = Gather(f, one)
        least = Min(h, w)  most = Max(h, w)  r = Reciprocal(least)  a = Mul(r, short)  c = Div(long, most)
        scale = Min(a, c)  scaled = Mul(f, scale)  whole = Floor(scaled)  new = Cast<to=7>(whole)
        sizes = Concat<axis=0>(lead, new)  y = Resize(x, , , sizes) }""")
    result, compiled = loaded(model, tmp_path, dims={"height": "8:20:300", "width": "8:20:300"})
    constants = [each.const_value.numpy().tolist() for each in result.model.graph.initializers.values()]
    assert [48, 48] in constants and "Reciprocal" not in ops(result.model)
    for shape in ((8, 300), (300, 8), (97, 96), (8, 8)):
        assert_runs_alike(model, compiled, x=floats(1, 1, *shape))
