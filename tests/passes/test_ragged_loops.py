"""Joining pieces whose lengths depend on data, in a Loop or out of one."""

import numpy as np
import pytest

import trtc
from control_support import compiled_ops
from support import assert_same, compiled_alike, floats, needs_gpu, ops, parse, run
from trtc.backend.tensorrt import build_folder
from trtc.pipeline.diagnosis import IllegalModel

CONSTANTS = """<int64 zero = {0}, int64 two = {2}, bool yes = {1}, int64[1] first = {0}, int64[1] ones = {1},
    int64[1] four = {4}, int64[1] back = {-1}, int64[2] front = {0, 1}, int64[2] rows = {-1, 4}, int64[1] most = {3},
    float[1] half = {0.5}, float[0, 4] none = {}>"""
FEEDS = [
    {"x": floats(len(counts), 5, 4), "k": np.array(counts)} for counts in ([2, 0, 5, 1, 0], [3], [0, 0], [0, 0, 7, 1])
]
# Each gives `piece`, from `image[5, 4]` and `count[1]`.
PIECES = {
    "nms": """boxes = Unsqueeze(image, first)  column = Gather<axis=1>(image, zero)  scores = Unsqueeze(column, front)
        kept = NonMaxSuppression(boxes, scores, most, half, half)  at = Gather<axis=1>(kept, two)
        piece = Gather(image, at)""",
    "mask": "column = Gather<axis=1>(image, zero)  mask = Greater(column, half)  piece = Compress<axis=0>(image, mask)",
    "prefix": "cut = Slice(image, first, count)  piece = Tanh(cut)",
    "window": "start = Neg(count)  piece = Slice(image, start, back, first)",
    "numbered": """cut = Slice(image, first, count)  size = Shape(cut)  number = Cast<to=1>(i)
        numbers = Expand(number, size)  piece = Add(cut, numbers)""",
    "expand": "row = Gather(image, two)  size = Concat<axis=0>(count, four)  piece = Expand(row, size)",
    "tile": "times = Concat<axis=0>(count, ones)  piece = Tile(image, times)",
}
# Neither slices nor repetitions.
OTHERS = {
    "softmax": "cut = Slice(image, first, count)  piece = Softmax<axis=0>(cut)",
    "stepped": "piece = Slice(image, first, count, first, most)",
    "sum": "cut = Slice(image, first, count)  piece = ReduceSum(cut, first)",
}
# The initial value, the next one, and the result.
JOINS = {
    "tensor": ("start = Identity(none)", "Concat<axis=0>(so_far, piece)", "Identity(all)"),
    "prepended": ("start = Gather(x, zero)", "Concat<axis=0>(piece, image, piece, so_far)", "Neg(all)"),
    "list": ("start = SequenceEmpty()", "SequenceInsert(so_far, piece)", "ConcatFromSequence<axis=0>(all)"),
    "stack": (
        "start = SequenceEmpty()",
        "SequenceInsert(so_far, piece)",
        "ConcatFromSequence<axis=0, new_axis=1>(all)",
    ),
    "list_front": ("start = SequenceEmpty()", "SequenceInsert(so_far, piece, zero)", "ConcatFromSequence<axis=0>(all)"),
}


def joining(piece, join="tensor", goes_on="Identity(go)", update=None):
    start, usual, result = JOINS[join]
    kind = "seq(float[?, 4])" if "Sequence" in start else "float[?, 4]"
    return parse(f"""g (float[n, 5, 4] x, int64[n] k) => (float[] y, float[5, 4] sum) {CONSTANTS} {{
        shape = Shape(x)  n = Gather(shape, zero)  seed = Gather(x, zero)  {start.replace("start", "initial")}
        all, sum = Loop(n, yes, initial, seed) <body = b (int64 i, bool go, {kind} so_far, float[5, 4] total)
                => (bool on, {kind} grown, float[5, 4] more) {{
            image = Gather(x, i)  own = Gather(k, i)  count = Unsqueeze(own, first)  {(PIECES | OTHERS).get(piece, piece)}
            grown = {update or usual}  more = Add(total, image)  on = {goes_on}
        }}>
        y = {result}
    }}""")


@pytest.mark.parametrize("piece", PIECES)
def test_each_kind_of_piece_is_joined(piece):
    result = compiled_alike(joining(piece), *FEEDS)
    assert len(result.stages) == (2 if piece in ("expand", "tile") else 1)  # only a repetition has no bound


@pytest.mark.parametrize(
    ("piece", "join"), [("nms", "list"), ("tile", "prepended"), ("prefix", "prepended"), ("expand", "list_front")]
)
def test_each_way_of_joining_builds(piece, join):
    assert "Loop" in compiled_ops(joining(piece, join), FEEDS, "rtx")


@pytest.mark.parametrize("piece", ["prefix", "expand"])
def test_data_may_end_the_loop(piece):
    compiled_alike(joining(piece, goes_on="Greater(own, zero)"), *FEEDS)


@pytest.mark.parametrize(
    ("piece", "reason"),
    [
        ("softmax", "does not keep to each row"),
        (f"{PIECES['expand'].replace('piece', 'same')}  piece = RandomNormalLike(same)", "does not keep to each row"),
        ("stepped", "has a step"),
    ],
)
def test_a_piece_that_is_no_slice_or_repetition_is_refused_over_a_large_batch(piece, reason):
    with pytest.raises(IllegalModel, match=f"join_ragged_pieces did not apply: .*{reason}"):
        trtc.compile(joining(piece), "orin", dims={"n": "1:4:99"})


@pytest.mark.parametrize(
    ("piece", "join", "target"),
    [
        ("softmax", "list_front", "rtx"),
        ("stepped", "prepended", "orin"),
        ("sum", "tensor", "orin"),
        ("sum", "stack", "rtx"),
    ],
)
def test_over_a_small_batch_it_is_unrolled(piece, join, target):
    assert "Loop" not in compiled_ops(joining(piece, join), FEEDS, target, dims={"n": "1:2:5"})


def test_skipping_an_image_with_no_rows_changes_nothing():
    rows = """column = Gather<axis=1>(image, zero)  mask = Greater(column, half)  where = NonZero(mask)
        at = Transpose(where)  size = Size(where)  some = Greater(size, zero)"""
    update = """If(some) <else_branch = e () => (float[?, 4] same) { same = Identity(so_far) },
        then_branch = t () => (float[?, 4] longer) { piece = GatherND(image, at)  longer = Concat<axis=0>(so_far, piece) }>"""
    compiled_alike(joining(rows, update=update), *FEEDS)


# As Keypoint R-CNN finds the peak of each heatmap, at the size of its box.
PEAKS = f"""g (float[n, 3, 6, 5] x, int64[n, 2] sides) => (int64[n, 3] at, float[n, 3, 3, 1] seen) {CONSTANTS} {{
    shape = Shape(x)  n = Gather(shape, zero)
    at, seen = Loop(n, yes) <body = b (int64 i, bool go) => (bool on, int64[3] peak, float[3, 3, 1] near) {{
        maps = Gather(x, i)  batch = Unsqueeze(maps, first)
        given = Gather(sides, i)  limit = Constant<value_int=277>()  own = Min(given, limit)
        size = Concat<axis=0>(ones, most, own)  large = Resize<mode="MODE">(batch, "", "", size)  map = Gather(large, zero)
        merged = Concat<axis=0>(most, back)  flat = Reshape(map, merged)  peak = ArgMax<axis=1, keepdims=0>(flat)
        width = Gather(own, ones)  row = Div(peak, width)  lines = Gather<axis=1>(map, row)
        near = Gather<axis=2>(lines, back)  on = Identity(go)
    }}>
}}"""
BOXES = {"x": floats(4, 3, 6, 5), "sides": np.array([[1, 1], [9, 4], [271, 131], [2, 257]])}


@pytest.mark.parametrize(("mode", "target"), [("cubic", "rtx"), ("nearest", "orin")])  # the second has many ties
def test_a_peak_is_found_at_any_size(mode, target):
    assert compiled_ops(parse(PEAKS.replace("MODE", mode)), [BOXES], target).count("Loop") == 2


# As PyTorch writes the repetition of one `row` by its `count`.
REPEAT = """size@ = Concat<axis=0>(ones, count@, four)  keeps@ = Equal(size@, back)  wanted@ = Where(keeps@, ones, size@)
    wide@ = Unsqueeze(row@, ones)  copies@ = Expand(wide@, wanted@)  piece@ = Reshape(copies@, rows)"""
REPEAT_INTERLEAVE = f"""g (float[t, 4] x, int64[t] k) => (float[?, 4] y) {CONSTANTS} {{
    t = Shape(k)  each = ConstantOfShape<value = int64[1] {{1}}>(t)  empty = SequenceEmpty()
    counts = SplitToSequence(k, each)  parts = SplitToSequence(x, each)
    all = Loop(t, yes, empty) <body = b (int64[1] i, bool go, seq(float[?, 4]) so_far) => (bool on, grown) {{
        count = SequenceAt(counts, i)  row = SequenceAt(parts, i)  {REPEAT.replace("@", "")}
        grown = SequenceInsert(so_far, piece)  on = Identity(go)
    }}>
    y = ConcatFromSequence<axis=0>(all)
}}"""


def repeats(length):
    return {"x": floats(length, 4), "k": np.random.default_rng(length).integers(0, 4, length)}


def test_repeat_interleave_needs_no_loop():
    result = compiled_alike(parse(REPEAT_INTERLEAVE), *map(repeats, (1, 2, 33, 512)))
    assert not any("Loop" in ops(stage) for stage in result.stages)


def test_repeat_interleave_of_a_static_length_reads_back_one_size():
    def every(name):
        return ", ".join(f"{name}{index}" for index in range(70))

    model = parse(
        f"""g (float[70, 4] x, int64[70] k) => (float[?, 4] y) {CONSTANTS} {{
            {every("count")} = Split(k, each)  {every("row")} = Split(x, each)
            {" ".join(REPEAT.replace("@", str(index)) for index in range(70))}
            y = Concat<axis=0>({every("piece")})
        }}""",
        each=np.ones(70, np.int64),
    )
    result = compiled_alike(model, repeats(70))
    assert [each.name for each in result.manifest.stages[1].inputs if each.values] == ["length"]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("piece", ["nms", "mask", "tile", "softmax", "repeat_interleave", "peaks"])
def test_the_engines_are_right(piece, tmp_path):
    model, feeds = {
        "repeat_interleave": (parse(REPEAT_INTERLEAVE), [repeats(1), repeats(99)]),
        "peaks": (parse(PEAKS.replace("MODE", "cubic")), [BOXES]),
    }.get(piece) or (joining(piece), FEEDS)
    trtc.compile(model, "native").save(tmp_path / "out")
    build_folder(tmp_path / "out", quick=True, check=False, recover=False)
    loaded = trtc.load(tmp_path / "out", "tensorrt")
    for feed in feeds:
        assert_same(list(loaded.run(feed).values()), run(model, **feed), 1e-4)


def test_a_loop_in_a_loop_may_add_the_pieces():
    piece = f"""piece = Loop(n, yes, none) <body = c (int64 j, bool also, float[?, 4] acc) => (bool again, float[?, 4] next) {{
        step = Cast<to=1>(j)  moved = Add(image, step)  {PIECES["mask"].replace("image", "moved").replace("piece", "part")}
        next = Concat<axis=0>(acc, part)  again = Identity(also) }}>"""
    compiled_alike(joining(piece), *FEEDS)
