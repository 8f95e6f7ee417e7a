"""Triton joins clients' requests only where it is proved that none can change another's answer."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, parse, run
from trtc.batch.independence import follow_samples
from trtc.batch.layout import Layout
from trtc.onnx_io.lift import lift

CONSTANTS = {"zero": 0, "one": 1, "three": 3, "four": 4, "first": [0], "second": [1], "flat": [-1], "width": [4]}
CONSTANTS |= {"two": [2], "end": [99], "halves": [-1, 2], "rows": [-1, 4], "row": floats(1, 4), "vector": floats(4)}
CONSTANTS |= {"big": np.float32(80), "low": np.float32(0), "high": np.float32(3)}
PRELUDE = """s = Shape<end=1>(x)  n = Squeeze(s)  place = Range(zero, n, one)  column = Unsqueeze(place, second)
    all = Reshape(x, flat)  start = Mul(place, four)  best = ArgMax<axis=1>(x)  given = Cast<to=7>(x)
    starts = Unsqueeze(start, second)  whole = Shape(x)"""
BRANCHES = "<then_branch = t () => (float[] a) { a = Neg(x) }, else_branch = e () => (float[] b) { b = Abs(x) }>"

INTERACTING = {
    "a floor below the batch's peak": "m = ReduceMax<keepdims=0>(x)  f = Sub(m, big)  y = Max(x, f)",
    "a branch on the batch's peak": f"m = ReduceMax<keepdims=0>(x)  c = Greater(m, big)  y = If(c) {BRANCHES}",
    "a branch on the batch's size": f"c = Greater(n, four)  y = If(c) {BRANCHES}",
    "a factor from the batch's size": "m = Max(n, four)  f = Cast<to=1>(m)  y = Div(x, f)",
    "the sample's place": "d = Div(column, four)  f = Cast<to=1>(d)  y = Add(x, f)",
    "a table read by place": "i = Mod(column, four)  f = Gather(vector, i)  y = Add(x, f)",
    "the first sample": "r = Slice(x, first, second)  y = Min(x, r)",
    "a running sum": "y = CumSum(x, zero)",
    "the batch reversed": "back = Neg(end)  y = Slice(x, flat, back, first, flat)",
    "a reshape for a transpose": "t = Transpose(x)  y = Reshape(t, rows)",
    "one scale for the batch": "q, k, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, k, z)",
    "a column chosen by the batch's size": "i = Mod(s, width)  j = Add(i, second)  y = Slice(x, i, j, second)",
    "a width from the batch's size": "y = Slice(x, first, s, second)",
    "rows chosen by the client": "y = Gather(x, given)",
    "an index with no bound": "i = Add(starts, given)  y = Gather(all, i)",
    "an index one too far": "c = Clip(given, zero, four)  i = Add(starts, c)  y = Gather(all, i)",
    "an index with the wrong stride": "i = Add(column, best)  y = Gather(all, i)",
    "a clamp that lets NaN through": "a = Min(x, high)  b = Max(a, low)  c = Cast<to=7>(b)  i = Add(starts, c)  y = Gather(all, i)",
    "the place as second coordinate": "i = Concat<axis=1>(best, column)  y = GatherND(x, i)",
    "two rows for each sample": "y = Reshape(x, halves)",
}
INDEPENDENT = {
    "a floor below the sample's peak": "m = ReduceMax(x, second)  f = Sub(m, big)  y = Max(x, f)",
    "a factor from the sample's size": "w = Gather(whole, one)  f = Cast<to=1>(w)  y = Div(x, f)",
    "heads that share the batch's axis": "h = Reshape(x, halves)  p = Softmax(h)  y = Reshape(p, whole)",
    "the batch on another axis": "t = Transpose(x)  c = CumSum(t, zero)  y = Transpose(c)",
    "a class token": "e = Expand(row, whole)  y = Concat<axis=1>(e, x)",
    "a tiled grid": "t = Tile(vector, s)  g = Reshape(t, rows)  y = Add(x, g)",
    "a slice up to the batch's size": "e = Concat<axis=0>(s, two)  b = Concat<axis=0>(first, first)  y = Slice(x, b, e)",
    "a lookup in a shared table": "y = Gather(vector, best)",
    "its own best element": "i = Add(starts, best)  y = Gather(all, i)",
    "a clamped index": "c = Clip(given, zero, three)  i = Add(starts, c)  y = Gather(all, i)",
    "an index clamped in floats": "f = Cast<to=1>(given)  a = Min(f, high)  b = Max(a, low)  c = Cast<to=7>(b)  i = Add(starts, c)  y = Gather(all, i)",
    "its own row": "i = Concat<axis=1>(column, best)  y = GatherND(x, i)",
    "a write to its own row": "i = Concat<axis=1>(column, best)  u = ReduceMin<keepdims=0>(x, second)  y = ScatterND(x, i, u)",
}


def model(body):
    return parse(f"g (float[batch, 4] x) => (float[] y) {{ {PRELUDE}  {body} }}", **CONSTANTS)


@pytest.mark.parametrize("body", INTERACTING.values(), ids=INTERACTING)
def test_samples_that_can_affect_each_other_are_not_joined(body):
    assert follow_samples(lift(model(body)), 8)["y"] != Layout(0)


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_samples_are_joined_and_answer_as_they_do_alone(body, tmp_path):
    original = model(body)
    trtc.compile(original, "rtx", verify=False).save(tmp_path / "out")
    written = trtc.write_triton(tmp_path / "out", tmp_path / "repo", backend="tensorrt")
    assert written.max_batch_size == 8, written.notes
    x = floats(8, 4) * np.float32([[1], [1000]] * 4)
    assert_same(run(tmp_path / "out/model.onnx", x=x), [np.concatenate([run(original, x=each[None])[0] for each in x])])


def test_the_node_that_joins_samples_is_named(tmp_path):
    trtc.compile(model(INTERACTING["a floor below the batch's peak"]), "orin").save(tmp_path / "out")
    written = trtc.write_triton(tmp_path / "out", tmp_path / "repo")
    assert written.max_batch_size == 0 and 'ReduceMax "m" works across the batch' in written.notes[0]
    assert "dynamic_batching" not in (tmp_path / "repo/out/config.pbtxt").read_text()


def test_inputs_are_one_batch_whatever_their_axes_are_called():
    program = lift(parse("g (float[?, 4] a, float[m, 4] b) => (float[] y) { y = Add(a, b) }"))
    assert follow_samples(program, 8) == {"y": Layout(0)}


def test_frames_of_a_free_length_are_followed(tmp_path):
    graph = "g (float[batch, length, 1] x) => (float[] y) { y = STFT(x, four, window) }"
    trtc.compile(parse(graph, four=4, window=floats(16)), "orin", verify=False).save(tmp_path / "out")
    assert trtc.write_triton(tmp_path / "out", tmp_path / "repo").max_batch_size == 8


def test_an_axis_that_only_a_batch_of_one_loses_is_not_followed():
    program = lift(parse("g (float[batch, 1, 4] x) => (float[] y) { s = Squeeze(x)  y = Softmax<axis=-1>(s) }"))
    assert follow_samples(program, 8)["y"] != Layout(0)
