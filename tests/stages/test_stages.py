import json

import numpy as np
import onnx
import pytest

import trtc
from support import assert_runs_alike, floats, parse, saved_and_loaded, verified
from trtc.rewrite.patterns import simplify
from trtc.stages.cuts import Cuts

# A text-to-speech model in small: each row is repeated for its predicted duration.
DURATIONS = """g (float[n, 4] x, float[1] speed) => (float[frames, 4] y)
<int64[1] last = {1}, int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, float least = {1.0},
 float nought = {0.0}> {
    size = Abs(x)  row = ReduceSum<keepdims=0>(size, last)  scaled = Mul(row, speed)
    whole = Ceil(scaled)  duration = Max(whole, least)  end = CumSum(duration, zero)  start = Sub(end, duration)
    total = ReduceSum<keepdims=0>(duration)  count = Cast<to=7>(total)
    steps = Range(zero, count, one)  frames = Size(steps)  whole_frames = Cast<to=1>(frames)
    times = Range(nought, whole_frames, least)  time = Unsqueeze(times, last)
    begun = GreaterOrEqual(time, start)  open = Less(time, end)  within = And(begun, open)
    weights = Cast<to=1>(within)  y = MatMul(weights, x)
}"""
SPEECH = {"x": floats(6, 4), "speed": np.array([2], np.float32)}


def loaded(model, folder, target="orin", **settings):
    return saved_and_loaded(verified(model, target, **settings), folder)


@pytest.mark.parametrize("target", ["orin", "rtx"])
def test_a_size_from_data_cuts_the_graph_once(target, tmp_path):
    model = parse(DURATIONS)
    compiled = loaded(model, tmp_path, target)
    first, second = compiled.manifest.stages
    assert (first.onnx, second.onnx, [size.name for size in first.sizes]) == ("stage0.onnx", "stage1.onnx", ["length"])
    shape_tensors = [(each.name, each.dtype) for stage in (first, second) for each in stage.inputs if each.values]
    assert shape_tensors == [("length", "int32")]
    assert {each.name for each in second.inputs} <= {"x", "speed", *(each.name for each in first.outputs)}
    assert [each.name for each in compiled.manifest.outputs] == ["y"]
    for stage in (first, second):
        onnx.checker.check_model(tmp_path / "out" / stage.onnx, full_check=True)
    assert_runs_alike(model, compiled, **SPEECH)
    assert_runs_alike(model, compiled, x=floats(1, 4), speed=np.zeros(1, np.float32))


def test_going_past_the_range_names_the_flag(tmp_path):
    # Verification's own longer inputs go past it too.
    compiled = loaded(parse(DURATIONS), tmp_path, dims={"length": "1:50:200"}, level="partial")
    assert_runs_alike(parse(DURATIONS), compiled, **SPEECH)
    with pytest.raises(
        trtc.TrtcError, match=r"outside the compiled range 1 to 200; compile with --dim length=1:50:\d+"
    ):
        compiled.run({**SPEECH, "speed": np.array([100], np.float32)})


def test_a_fixed_size_is_still_checked(tmp_path):
    trtc.compile(parse(DURATIONS), "orin", dims={"length": 7}, verify=False).save(tmp_path / "out")
    with pytest.raises(trtc.TrtcError, match="--dim length="):
        trtc.load(tmp_path / "out", backend="onnxruntime").run(SPEECH)


def test_given_inputs_that_overflow_are_refused():
    with pytest.raises(trtc.UsageError, match="--dim length="):
        trtc.compile(parse(DURATIONS), "orin", dims={"length": "1:2:3"}, inputs=SPEECH)


def test_a_misspelt_size_is_suggested():
    with pytest.raises(trtc.UsageError, match='did you mean "length"'):
        trtc.compile(parse(DURATIONS), "orin", dims={"lenght": "1:2:3"})


def test_independent_sizes_share_a_cut_and_dependent_ones_do_not(tmp_path):
    head = """<int64 zero = {0}, int64 one = {1}> {
        a = Abs(x)  s = ReduceSum<keepdims=0>(a)  i = Cast<to=7>(s)  y = Range(zero, i, one)"""
    for source, count in (("x", 2), ("y", 3)):
        tail = f"f = Cast<to=1>({source})  e = Cos(f) m = Abs(e) t = ReduceSum<keepdims=0>(m)  j = Cast<to=7>(t)"
        model = parse(f"g (float[n] x) => (int64[?] y, int64[?] z) {head} {tail} z = Range(zero, j, one) }}")
        compiled = loaded(model, tmp_path)
        assert len(compiled.manifest.stages) == count
        assert_runs_alike(model, compiled, x=floats(7))
        assert_runs_alike(model, compiled, x=np.zeros(3, np.float32))


@pytest.mark.parametrize("values", [(1, 5, 2), (0.5, 2, 0.25), (10, 4, -3), (3, 1, 1)])
def test_a_float_input_never_becomes_a_shape_tensor(values, tmp_path):
    model = parse("g (float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }")
    compiled = loaded(model, tmp_path)
    assert [each.name for stage in compiled.manifest.stages for each in stage.inputs if each.values] == ["length"]
    assert_runs_alike(model, compiled, **dict(zip("abc", np.array(values, np.float32))))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_at_computed_positions_reads_back_only_its_length(step, tmp_path):
    model = parse(f"""g (float[n, 2] x, float[1] a, float[1] b) => (float[?, 2] y)
        <int64[1] axis = {{0}}, int64[1] step = {{{step}}}> {{
        i = Cast<to=7>(a)  j = Cast<to=7>(b)  y = Slice(x, i, j, axis, step) }}""")
    start, end = np.float32([[1], [6]] if step > 0 else [[6], [1]])  # generated positions select nothing
    compiled = loaded(model, tmp_path, inputs={"x": floats(7, 2), "a": start, "b": end})
    for a in (-20, -3, 0, 2, 20):
        for b in (-20, -1, 0, 5, 20):
            assert_runs_alike(model, compiled, x=floats(7, 2), a=np.float32([a]), b=np.float32([b]))


def test_a_shape_made_of_several_computed_sizes(tmp_path):
    model = parse("""g (float[2] x) => (float[?, ?] y) <float three = {3.0}> {
        a = Abs(x)  b = Mul(a, three)  s = Cast<to=7>(b)  t = ReduceSum<keepdims=0>(x)  y = Expand(t, s) }""")
    compiled = loaded(model, tmp_path)
    assert [size.name for size in compiled.manifest.stages[0].sizes] == ["length", "length_2"]
    assert_runs_alike(model, compiled, x=np.float32([1, -2]))


def test_an_output_cut_short_needs_no_second_stage(tmp_path):
    model = parse("""g (float[n, 2] x, float[1] a) => (float[?, 2] y) <int64[1] zero = {0}> {
        i = Cast<to=7>(a)  r = Relu(x)  y = Slice(r, zero, i, zero) }""")
    compiled = loaded(model, tmp_path)
    (stage,) = json.loads((tmp_path / "out" / "manifest.json").read_text())["stages"]
    assert stage["outputs"][0]["trim"] == {"axis": 0, "count": "count"}
    for a in (-2, 0, 3, 99):
        assert_runs_alike(model, compiled, x=floats(5, 2), a=np.float32([a]))


def test_a_wrong_rule_after_the_cut_is_blamed(as_if_shipped):
    @simplify("Less")
    def off_by_one(b, node):
        return b.LessOrEqual(*node.inputs) if b.program.attached(Cuts).sizes else None

    with pytest.raises(trtc.VerificationError, match="off_by_one"):
        trtc.compile(parse(DURATIONS), "orin", rules=[off_by_one])


def test_a_manifest_whose_size_no_stage_gives_is_damaged(tmp_path):
    loaded(parse(DURATIONS), tmp_path)
    path = tmp_path / "out" / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["stages"][0]["sizes"][0]["name"] = "other"
    path.write_text(json.dumps(manifest))
    with pytest.raises(trtc.UsageError, match='no stage gives "other"'):
        trtc.load(tmp_path / "out")
