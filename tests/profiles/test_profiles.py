"""Profiles: ranges that the graph accepts, refusals that say what would work, and the flags that set them."""

import random
import re
import shlex

import numpy as np
import onnx
import pytest

import trtc
from support import corpus_cases, corpus_feeds, corpus_shapes, floats, parse, run
from trtc.analysis.dims import Symbol
from trtc.analysis.facts import Constraint
from trtc.bench.models import fetch
from trtc.cli import main
from trtc.errors import UsageError
from trtc.onnx_io.lift import lift
from trtc.profiles.request import Range, ShapeRequest, parse_range, parse_shapes
from trtc.profiles.solve import linked_groups, solve
from trtc.runtime.manifest import read_manifest
from trtc.runtime.validate import choose_profile
from trtc.stages.manifest_entries import stage_inputs
from trtc.stages.partition import partition

CONVOLUTIONS = parse(
    """g (float[batch, 1, length] x) => (float[] y) {
        a = Conv<strides = [4]>(x, w)
        y = Conv<strides = [4]>(a, w)
    }""",
    w=floats(1, 1, 8),
)
SKIP_CONNECTION = parse(
    """g (float[1, 1, height, 8] x) => (float[] y) {
        down = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x)
        up = Resize(down, , scales)
        y = Concat<axis = 1>(x, up)
    }""",
    scales=np.float32([1, 1, 8, 8]),
)
SLICED_TABLE = parse(
    """g (float[batch, sequence, 2] x) => (float[] y) {
        length = Shape<start = 1, end = 2>(x)
        positions = Slice(table, zero, length)
        y = Add(x, positions)
    }""",
    table=floats(77, 2),
    zero=[0],
)
GATHERED_TABLE = parse(
    """g (float[batch, sequence, 2] x) => (float[] y) {
        size = Shape(x)
        length = Gather(size, one)
        steps = Range(zero, length, one)
        shifted = Add(steps, two)
        row = Unsqueeze(shifted, first)
        positions = Gather(table, row)
        y = Add(x, positions)
    }""",
    table=floats(77, 2),
    **{"zero": 0, "one": 1, "two": 2, "first": [0]},
)
WITH_LENGTHS = parse(
    "g (float[?, 2, ?] audio, float[?] length) => (float[] y) { s = Unsqueeze(length, axes) y = Div(audio, s) }",
    axes=[1, 2],
)
TOP = parse("g (float[2, 40] x, int64[1] k) => (float[] y, int64[] at) { y, at = TopK(x, k) }")


def ranges(model, **settings):
    return {each.name: each.range for each in trtc.check(model, "rtx", **settings).dimensions}


def runs_at(model, shape):
    try:
        run(model, x=floats(*shape))
    except trtc.TrtcError:
        return False
    return True


def command(tmp_path, model, *flags, emit="onnx"):
    onnx.save(model, tmp_path / "m.onnx")
    return main(["compile", str(tmp_path / "m.onnx"), "-t", "rtx", "--emit", emit, "-o", str(tmp_path / "out"), *flags])


def test_the_default_minimum_is_the_smallest_size_that_runs():
    assert ranges(CONVOLUTIONS)["length"].min == 36
    assert runs_at(CONVOLUTIONS, (1, 1, 36)) and not runs_at(CONVOLUTIONS, (1, 1, 35))


@pytest.mark.parametrize(("model", "most"), [(SLICED_TABLE, 77), (GATHERED_TABLE, 75)], ids=["Slice", "Gather"])
def test_the_default_maximum_is_the_length_of_a_position_table(model, most):
    assert ranges(model)["sequence"].max == most
    assert runs_at(model, (1, most, 2)) and not runs_at(model, (1, most + 1, 2))


def test_defaults_keep_to_a_divisibility_and_say_so():
    (height,) = trtc.check(SKIP_CONNECTION, "rtx").dimensions
    assert (height.range, height.gaps) == (Range(8, 224, 1920), "multiples of 8 work")


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (CONVOLUTIONS, {"dims": "length=10:64:99"}, "minimum length = 10: Conv .*; length = 36 would work$"),
        (CONVOLUTIONS, {"dims": "length=20"}, "run at length = 20: Conv .*; length = 36 would work$"),
        (
            SKIP_CONNECTION,
            {"dims": "height=8:100:128"},
            r"optimum height = 100: .* 96 or 104 would work \(multiples of 8",
        ),
        (SKIP_CONNECTION, {"dims": "height=100"}, "height = 96 or 104 would work"),
        (SLICED_TABLE, {"max_shapes": "x:1x78x2"}, "maximum sequence = 78: Add .*; sequence = 77 would work"),
        (SLICED_TABLE, {"dims": "sequence=100:200"}, "sequence = 77 would work"),
        (GATHERED_TABLE, {"dims": "sequence=128"}, 'Gather "positions" needs .*; sequence = 75 would work'),
        (WITH_LENGTHS, {"max_shapes": "audio:4x2x9,length:6"}, "audio.0 = 4 and length.0 = 6: .*length.0 = 4 would"),
        (TOP, {"dims": {"k[0]": (1, 5, 50)}}, r"k\[0\] = 40 would work"),
        (
            CONVOLUTIONS,
            {"profiles": [{"dims": "length=64"}, {"dims": "length=9:99"}]},
            "in profile 1 at the minimum length = 9",
        ),
    ],
)
def test_a_range_that_the_graph_breaks_is_refused_with_what_would_work(model, settings, message):
    with pytest.raises(UsageError, match=message):
        ranges(model, **settings)


@pytest.mark.parametrize("case", corpus_cases("models", ["citrinet-nemo1"]))
def test_citrinets_table_of_frames(case):
    with pytest.raises(UsageError, match="= 12288 would work"):
        ranges(case / "model.onnx", max_shapes="audio_signal:1x80x20000")


@pytest.mark.parametrize("case", corpus_cases("models", ["wav2vec2-dynamo"]))
def test_a_maximum_alone_keeps_the_batch_and_the_length_apart(case):
    largest = corpus_shapes(case)["max_shapes"]
    result = trtc.compile(case / "model.onnx", "orin", max_shapes=largest, verify=False)
    assert {each.name: each.max for each in result.manifest.stages[0].inputs} == largest


def test_sizes_of_very_different_ranges_are_not_tried_in_each_others_place():
    batch, samples = Symbol("batch", 1, 4), Symbol("samples", 400, 16000)
    n, frames = batch.dim, samples.dim // 100
    tiled = Constraint("==", n * frames * (samples.dim // frames), n * samples.dim, "")
    halved = Constraint("==", n * frames, n * 2 * (samples.dim // 200), "")
    assert linked_groups([batch, samples], [tiled, halved]) == [[batch], [samples]]
    area = Constraint("==", n * (samples.dim // frames), 300, "")
    assert solve([([batch], 1), ([samples], 800)], {}, [area], "either") == {batch: 3, samples: 800}


def test_sizes_whose_difference_divides_are_not_linked():
    long, short = Symbol("long", 9, 16), Symbol("short", 1, 8)
    gap = long.dim - short.dim
    assert len(linked_groups([long, short], [Constraint("==", gap * (long.dim // gap), long.dim, "")])) == 2


@pytest.mark.parametrize("case", [*corpus_cases("idioms"), *corpus_cases("models")])
def test_default_ranges_admit_the_corpus(case):
    program = lift(case / "model.onnx")
    inputs = stage_inputs(program, partition(program)[0])
    assert [choose_profile(inputs, feed) for feed in corpus_feeds(case)] == [0, 0]


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("ppocr-det", {"x": (1, 3, 1088, 1920)}),
        ("ppocr-rec", {"x": (6, 3, 48, 1600)}),
        ("minilm", dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (8, 512))),
    ],
)
def test_default_ranges_admit_real_inputs(name, shapes):
    inputs = trtc.compile(fetch(name), "orin", verify=False).manifest.stages[0].inputs
    assert choose_profile(inputs, {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}) == 0


@pytest.mark.parametrize("label", ["?", "None", "-1", "dynamic"])
def test_placeholder_names_do_not_mean_equal_sizes(label):
    model = parse("g (float[a, 3, a, a] x, float[a] y) => (float[] p, float[] q) { p = Relu(x) q = Relu(y) }")
    for dim in (dim for each in model.graph.input for dim in each.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = label
    result = trtc.compile(model, "rtx", inputs={"x": floats(2, 3, 48, 192), "y": floats(5)})
    assert [list(map(str, each.shape)) for each in result.model.graph.inputs] == [["x.0", "3", "x.2", "x.3"], ["y.0"]]


def test_a_decoders_cache_may_be_empty_and_its_mask_follows():
    model = parse(
        """g (float[1, sequence, 2] x, float[1, total, 1] mask, float[1, past_length, 2] past) => (float[] y) {
            present = Concat<axis = 1>(past, x)
            y = Concat<axis = 2>(present, mask)
        }"""
    )
    found = ranges(model, dims="sequence=1:1:64")
    assert (found["past_length"], found["total"]) == (Range(0, 128, 2048), Range(1, 129, 2112))


@pytest.mark.parametrize("lookup", ["Gather(table, steps)", "GatherND(table, column)"])
def test_a_past_and_new_tokens_share_a_table_of_positions(lookup):
    model = parse(
        f"""g (int64[sequence] x, float[past_length] past) => (float[] y, float[] first) {{
            before = Size(past)  count = Size(x)  total = Add(before, count)
            steps = Range(before, total, one)  column = Unsqueeze(steps, last)  y = {lookup}
            from_start = Range(zero, count, one)  first = Gather(table, from_start)
        }}""",
        table=floats(448, 2),
        **{"zero": 0, "one": 1, "last": [-1]},
    )
    found = ranges(model)
    assert (found["past_length"].max, found["sequence"].max) == (359, 89)
    assert ranges(model, dims="sequence=1:1:4")["past_length"].max == 444


@pytest.mark.parametrize(
    "lookup",
    [
        "width = Shape<start = 1>(mask)  flat = Flatten<axis = 2>(mask)  starts = Mul(rows, width)"
        "  at = Add(steps, starts)  y = Gather(flat, at)",
        "sum = Add(rows, steps)  grid = Shape(sum)  i = Expand(rows, grid)  j = Expand(steps, grid)"
        "  i1 = Unsqueeze(i, last)  j1 = Unsqueeze(j, last)  at = Concat<axis = -1>(i1, j1)  y = GatherND(mask, at)",
    ],
    ids=["Gather", "GatherND"],
)
def test_a_mask_that_is_only_indexed_covers_the_past_and_the_new_tokens(lookup):
    model = parse(
        f"""g (int64[batch, sequence] x, int64[batch, total] mask, float[past_length] past) => (int64[] y) {{
            sizes = Shape(x)  n = Gather(sizes, zero)  count = Gather(sizes, one)  before = Size(past)
            end = Add(before, count)  steps = Range(zero, end, one)
            samples = Range(zero, n, one)  rows = Unsqueeze(samples, last)  {lookup}
        }}""",
        **{"zero": 0, "one": 1, "last": [-1]},
    )
    found = ranges(model)
    assert (found["past_length"].max, found["sequence"].max, found["total"]) == (2048, 512, Range(1, 256, 2560))
    assert ranges(model, dims="sequence=1")["total"].max == 2049
    assert "at 5 shapes" in trtc.compile(model, "orin", require="end_to_end").manifest.verification.detail


@pytest.mark.parametrize("settings", [{}, {"batch": "1:2:4"}, {"opt_shapes": "x:1x3x8x8"}, {"dims": "channels=3"}])
def test_free_channels_that_a_convolution_fixes_become_static(settings):
    model = parse("g (float[batch, channels, h, w] x) => (float[] y) { y = Conv(x, k) }", k=floats(2, 3, 3, 3))
    result = trtc.compile(model, "orin", **settings)
    assert [node.op_type for node in result.model.graph] == ["Conv"] and result.model.graph.inputs[0].shape[1] == 3


def patches(count):
    return parse(
        """g (float[batch, 1, height, width] x) => (float[] y) {
            grid = Conv<strides = [16, 16]>(x, k)  row = Flatten(grid)  y = Add(row, table)
        }""",
        k=floats(1, 1, 16, 16),
        table=floats(count),
    )


def test_a_table_of_patches_is_for_a_square_image():
    found = ranges(patches(24 * 24))
    assert found["height"] == found["width"] == Range(384, 384, 399)


@pytest.mark.parametrize("count", [24 * 24, 16 * 8, 14 * 20])
def test_every_corner_fits_a_table_of_patches(count):
    (x,) = trtc.compile(patches(count), "rtx").manifest.stages[0].inputs
    assert all(runs_at(patches(count), shape) for shape in (x.min, x.opt, x.max))


def test_default_maxima_shrink_the_batch_before_the_sides():
    def largest(channels):
        model = parse("g (float[batch, 1, h, w] x) => (float[] y) { y = Conv(x, k) }", k=floats(channels, 1, 1, 1))
        return ranges(model)["batch"].max, ranges(model)["h"].max

    assert [*map(largest, (8, 32, 128, 256, 512))] == [(8, 1920), (4, 1920), (2, 1344), (2, 1024), (2, 640)]


def test_sample_inputs_widen_a_default_but_not_a_given_range():
    feed = {"x": floats(20, 1, 40)}
    assert ranges(CONVOLUTIONS, inputs=feed)["batch"] == Range(1, 20, 20)
    with pytest.raises(UsageError, match='axis 0 of "x" is 20, which is outside'):
        ranges(CONVOLUTIONS, inputs=feed, dims="batch=1:8")


@pytest.mark.parametrize(("model", "names"), [(WITH_LENGTHS, "audio.0 = length.0"), (TOP, "k[0]")])
def test_the_summarys_flag_works_when_pasted(model, names, tmp_path, capsys):
    assert command(tmp_path, model) == 0
    flag = re.search(rf"{re.escape(names)} .*change with (.*)", capsys.readouterr().out)[1]
    assert command(tmp_path, model, *shlex.split(re.sub(r"\d+:\d+:\d+", "2:3:5", flag))) == 0
    last = read_manifest(tmp_path / "out").stages[0].inputs[-1]
    last = last.values or last
    assert (last.min, last.opt, last.max) == ([2], [3], [5])


def test_shape_tensors_take_values_from_trtexecs_flags_and_from_samples():
    def values(**settings):
        found = trtc.compile(TOP, "rtx", **settings).manifest.stages[0].inputs[1].values
        return found.min + found.opt + found.max

    assert values() == [1, 8, 40]
    assert values(min_shapes="k:1", opt_shapes="k:5", max_shapes="k:10") == [1, 5, 10]
    assert values(inputs={"x": floats(2, 40), "k": np.array([3])}) == [1, 3, 40]


PROFILES = (
    "--dim length=40:64:99 --profile 0 --batch 1 --profile 1 --batch 4:6:8 --maxShapes=x:8x1x50 --optShapes x:6x1x44"
)


def test_several_profiles_reach_the_manifest_and_the_runtime(tmp_path):
    assert command(tmp_path, CONVOLUTIONS, *PROFILES.split()) == 0
    (x,) = read_manifest(tmp_path / "out").stages[0].inputs
    assert (x.min, x.opt, x.max) == ([1, 1, 40], [1, 1, 64], [1, 1, 99])
    assert [(each.min, each.opt, each.max) for each in x.further_profiles] == [([4, 1, 40], [6, 1, 44], [8, 1, 50])]
    assert [choose_profile([x], {"x": floats(batch, 1, 40)}) for batch in (1, 5)] == [0, 1]
    model = trtc.load(tmp_path / "out", "onnxruntime")
    assert model.run({"x": floats(5, 1, 40)})["y"].shape == (5, 1, 1)
    with pytest.raises(UsageError, match="no profile admits"):
        model.run({"x": floats(2, 1, 40)})


def test_several_profiles_reach_the_engine(tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    from trtc.backend.tensorrt.builder import build_engine

    added = []
    assert command(tmp_path, CONVOLUTIONS, *PROFILES.split()) == 0
    add = trt.IBuilderConfig.add_optimization_profile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            trt.IBuilderConfig,
            "add_optimization_profile",
            lambda config, profile: added.append(tuple(profile.get_shape("x")[2])) or add(config, profile),
        )
        assert build_engine(tmp_path / "out/model.onnx", read_manifest(tmp_path / "out").stages[0].inputs, "rtx").engine
    assert added == [(1, 1, 99), (8, 1, 50)]


def test_the_nearest_profile_is_chosen():
    profiles = [{"batch": "1:1:8"}, {"batch": "1:8:8"}]
    inputs = trtc.compile(CONVOLUTIONS, "rtx", profiles=profiles, verify=False).manifest.stages[0].inputs
    assert [choose_profile(inputs, {"x": floats(batch, 1, 40)}) for batch in (2, 7)] == [0, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-shapes X:1x1x64", 'no input "X"; did you mean "x"?'),
        ("--dim lenght=64", 'did you mean "length"?'),
        ("--max-shapes x:1x2x64", "is batchx1xlength, which 1x2x64 does not fit"),
        ("--min-shapes x:4x1x64 --max-shapes x:2x1x64", "needs min <= opt <= max, and has min 4, max 2"),
        ("--dim batch=8:4:1", "must have MIN <= OPT <= MAX"),
        ("--dim batch=-1:4", "cannot have a negative size"),
        ("--dim batch", "write NAME=MIN:OPT:MAX"),
        ("--profile 1 --batch 2", "this one is 0"),
        ("--batch 1 --batch 2", "given twice"),
    ],
)
def test_bad_flags(flags, message, tmp_path, capsys):
    assert command(tmp_path, CONVOLUTIONS, *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_flag_syntax():
    assert parse_shapes("input_1:0:1x31,'a,b':2,c:scalar", "") == {"input_1:0": (1, 31), "a,b": (2,), "c": ()}
    assert [parse_range(each, "") for each in ("2:8", np.int64(4), (1, 2, 3))] == [
        Range(2, 8, 8),
        Range(4, 4, 4),
        Range(1, 2, 3),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_mangled_shape_flags_are_read_or_refused(seed):
    rng = random.Random(seed)
    noise = [*"x:,='\" -09\n\0", "scalar", "\u0663", "\u00b2", "\x1c", "9" * 5000]

    def mangled(text):
        pieces = list(text)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(pieces) + 1)
            pieces[at : at + rng.randrange(2)] = rng.choices(noise, k=rng.randrange(3))
        return "".join(pieces)

    refused = 0
    for _ in range(1000):
        try:
            request = ShapeRequest.parse(mangled("in:0:1x3x8,'a,b':2"), dims=[mangled("n=1:4:8")], batch=mangled("1:2"))
        except UsageError as error:
            refused += 1
            assert str(error).startswith(("--min-shapes", "--dim", "--batch"))
            continue
        assert all(isinstance(size, int) for shape in request.min.values() for size in shape)
        for span in (*request.dims.values(), request.batch):
            assert span.min <= span.opt <= span.max and parse_range(str(span), "") == span
    assert 0 < refused < 1000


@pytest.mark.parametrize(
    ("data", "length", "body"),
    [
        ("2, 3, 4", 2, "y = Reshape(x, s)"),
        ("n, m", 3, "y = Reshape(x, s)"),
        ("n, 6", 2, "whole = Concat <axis=0> (s, rest)  y = Reshape(x, whole)"),
    ],
)
def test_default_values_of_a_reshapes_shape_keep_the_volume(data, length, body):
    model = parse(f"g (float[{data}] x, int64[{length}] s) => (float[] y) {{ {body} }}", rest=[-1])
    manifest = trtc.compile(model, "rtx").manifest
    x, s = manifest.stages[0].inputs
    assert manifest.verification.verified
    for corner in ("min", "opt", "max"):
        volume, wanted = np.prod(getattr(x, corner)), np.prod(getattr(s.values, corner))
        assert volume % wanted == 0 if "rest" in body else volume == wanted


def test_a_sample_gives_a_reshapes_shape():
    model = parse("g (float[2, 3, 4] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }")
    feed = {"x": floats(2, 3, 4), "s": np.array([4, 6])}
    values = trtc.compile(model, "rtx", inputs=feed).manifest.stages[0].inputs[1].values
    assert values.min == values.opt == values.max == [4, 6]
