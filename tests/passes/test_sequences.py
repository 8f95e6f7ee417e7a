"""Sequences and optionals."""

import pytest

import trtc
from control_support import compiled_ops
from support import floats, parse
from trtc.pipeline.diagnosis import IllegalModel

FEEDS = [{"x": floats(2, 6), "flag": True, "at": -1}, {"x": floats(5, 6), "flag": False, "at": 1}]
APPENDING = """shape = Shape(x)  t = Gather(shape, zero)  row = Gather(x, zero)  start = {start}
    s = Loop(t, yes, start) <body = b (int64 i, bool c, seq(float[]) q) => (bool go, seq(float[]) r) {{
        go = Identity(c)  v = Gather(x, i)  w = Neg(v)  p = SequenceInsert(q, v)  r = SequenceInsert(p, w) }}>"""
CASES = {
    "edit": """n = Neg(x)  a = SequenceConstruct(x, n)  e = Exp(x)  b = SequenceInsert(a, e, last)
        c = SequenceErase(b, zero)  y = ConcatFromSequence<axis = -1, new_axis = 1>(c)""",
    "ragged": """d = Concat<axis = 1>(x, x)  a = SequenceEmpty()  b = SequenceInsert(a, d)  c = SequenceInsert(b, x)
        y = ConcatFromSequence<axis = 1>(c)""",
    "computed position": "n = Neg(x)  s = SequenceConstruct(x, n, x)  y = SequenceAt(s, at)",
    "uneven chunks": "s = SplitToSequence<axis = 1>(x, four)  y = SequenceAt(s, last)",
    "uneven chunks of a free axis": "s = SplitToSequence(x, four)  y = SequenceAt(s, last)",
    "sizes": "s = SplitToSequence<axis = -1>(x, sizes)  r = SequenceErase(s)  y = ConcatFromSequence<axis = 1>(r)",
    "rows": "s = SplitToSequence<keepdims = 0>(x)  y = SequenceAt(s, at)",
    "unbind": "one = Neg(last)  s = SplitToSequence<keepdims = 0>(x, one)  y = SequenceAt(s, at)",
    "rows side by side": "s = SplitToSequence(x)  y = ConcatFromSequence<axis = 1>(s)",
    "rows edited": """s = SplitToSequence<keepdims = 0>(x)  v = SequenceAt(s, last)  a = SequenceInsert(s, v, zero)
        b = SequenceErase(a)  y = ConcatFromSequence<axis = 1, new_axis = 1>(b)""",
    "length": "s = SplitToSequence(x, four)  n = SequenceLength(s)  y = Cast<to = 1>(n)",
    "map": """s = SplitToSequence<axis = 1>(x, sizes)
        m = SequenceMap(s, x) <body = b (float[] v, float[] w) => (float[] o) { o = Concat<axis = 1>(v, w) }>
        y = ConcatFromSequence<axis = 1>(m)""",
    "map over rows": """s = SplitToSequence(x)
        m = SequenceMap(s) <body = b (float[] v) => (float[] o) { o = Softmax(v) }>
        y = ConcatFromSequence<axis = 0>(m)""",
    "loop": APPENDING.format(start="SequenceEmpty()") + "y = ConcatFromSequence<axis = 0>(s)",
    "loop onto a list": APPENDING.format(start="SequenceConstruct(row)")
    + "y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    "loop that reads its list": """start = SequenceConstruct(x)
        s = Loop(four, yes, start) <body = b (int64 i, bool c, seq(float[]) q) => (bool go, seq(float[]) r) {
            go = Identity(c)  v = SequenceAt(q, last)  w = Sin(v)  r = SequenceInsert(q, w) }>
        y = ConcatFromSequence<axis = 0>(s)""",
    "loop over a list": """s = SplitToSequence<keepdims = 0>(x)  n = SequenceLength(s)  h = SequenceAt(s, zero)
        y = Loop(n, yes, h) <body = b (int64 i, bool c, float[] q) => (bool go, float[] r) {
            go = Identity(c)  v = SequenceAt(s, i)  r = Add(q, v) }>""",
    "branches": """n = Neg(x)
        s = If(flag) <then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x, n) },
                      else_branch = e () => (seq(float[]) b) { b = SequenceConstruct(n) }>
        y = SequenceAt(s, zero)""",
    "optional": """o = Optional(x)  has = OptionalHasElement(o)
        y = If(has) <then_branch = t () => (float[] a) { a = OptionalGetElement(o) },
                     else_branch = e () => (float[] b) { b = Neg(x) }>""",
}


def model_of(body, outputs="float[] y"):
    return parse(f"""g (float[t, 6] x, bool flag, int64 at) => ({outputs})
        <int64 zero = {{0}}, int64 four = {{4}}, int64 last = {{-1}}, bool yes = {{1}}, int64[3] sizes = {{1, 2, 3}}>
        {{ {body} }}""")


@pytest.mark.parametrize(
    ("case", "target"), [(case, "orin") for case in CASES] + [(case, "rtx") for case in ("rows edited", "loop")]
)
def test_becomes_tensors(case, target):
    ops = compiled_ops(model_of(CASES[case]), FEEDS, target)
    assert not [op for op in ops if "Sequence" in op or "Optional" in op]


def test_a_sequence_as_output_is_refused():
    with pytest.raises(IllegalModel, match="SplitToSequence"):
        trtc.compile(model_of("y = SplitToSequence(x)", "seq(float[]) y"), "orin")


def test_a_position_outside_is_named():
    with pytest.raises(IllegalModel, match="position 4 is outside a sequence of 2"):
        trtc.compile(model_of("s = SequenceConstruct(x, x)  y = SequenceAt(s, four)"), "orin")
