"""Chains that compute sizes become a few integer operations."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import trtc
from support import assert_same, ops, parse, run
from trtc.onnx_io.lift import lift

CONSTANTS = {
    **{f"f{n}": np.float32(n) for n in (0, 1, 2, 3, 7)},
    **{f"v{n}": np.array([n]) for n in range(4)},
    "third": np.float32(1 / 3),
    "more": np.float32(1.5),
}


def compiled(body, longest=4000):
    """`body` computes `size` from `shape`, or from the float `t`."""
    model = parse(
        f"""g (float[1, t] x) => (int64[?] y) {{
            shape = Shape(x) length = Gather(shape, v1) t = Cast <to = 1> (length) {body} y = Cast <to = 7> (size)
        }}""",
        **CONSTANTS,
    )
    (stage,) = trtc.compile(model, "orin", verify=False, max_shapes={"x": [1, longest]}).stages
    for length in (1, 2, 3, 6, 7, 8, 21, 3999):
        x = np.zeros((1, length), np.float32)
        assert_same(run(stage, x=x), run(model, x=x))
    return stage


def has_floats(stage):
    return any(node.op_type == "Cast" and node.attributes["to"].value == 1 for node in stage.graph)


@pytest.mark.parametrize(
    "body",
    [
        "q = Div(t, f3) size = Floor(q)",
        "q = Div(t, f7) size = Ceil(q)",
        "size = Mul(t, more)",
        "less = Sub(t, f7) size = Div(less, f3)",
        "less = Sub(t, f7) q = Div(less, f3) steps = Add(q, f1) size = Floor(steps)",
        "q = Div(t, f7) up = Ceil(q) whole = Mul(up, f7) size = Sub(whole, t)",
        "q = Div(f7, t) size = Ceil(q)",
        "all = Cast <to = 1> (shape) half = Div(all, f2) both = Concat <axis = 0> (half, t) size = Floor(both)",
    ],
)
def test_exact_float_arithmetic_becomes_integer_arithmetic(body):
    assert not has_floats(compiled(body))


@pytest.mark.parametrize(
    ("body", "longest"),
    [("size = Mul(t, third)", 4000), ("q = Div(t, f7) size = Mul(q, f7)", 4000), ("size = Div(t, f3)", 2**25)],
)
def test_float_arithmetic_that_may_round_is_kept(body, longest):
    assert has_floats(compiled(body, longest))


def test_float_range_counts_in_integers():
    stage = compiled("limit = Squeeze(t, v0) size = Range(f0, limit, f2)")
    assert not has_floats(stage)


@pytest.mark.parametrize(
    "body",
    [
        "hot = OneHot(v2, v3, shape) size = Squeeze(hot, v0)",
        "at = Unsqueeze(v0, v0) size = ScatterND(shape, at, length)",
        "size = ScatterElements(shape, v0, length)",
        "at = Unsqueeze(v1, v0) size = GatherND(shape, at)",
        "size = GatherElements(shape, v1)",
        "axis = Squeeze(v0) size = CumSum <reverse = 1, exclusive = 1> (shape, axis)",
        "pads = Concat <axis = 0> (v2, v1) size = Pad(shape, pads)",
    ],
)
def test_tricks_on_shape_vectors_become_a_gather_and_a_concat(body):
    assert set(ops(compiled(body))) <= {"Shape", "Gather", "Concat"}


@pytest.mark.parametrize("length", [1, 2, 9])
def test_a_remainder_of_one_survives_onnxruntimes_optimizer(length):
    model = parse("g (float[t] x) => (int64[1] y) { t = Shape(x)  y = Mod(v1, t) }", **CONSTANTS)
    session = onnxruntime.InferenceSession(ir.to_proto(trtc.compile(model, "orin").model).SerializeToString())
    assert session.run(None, {"x": np.zeros(length, np.float32)})[0].tolist() == [1 % length]


def test_an_exact_quotient_of_sizes_is_known_whatever_its_sign():
    """As Swin divides its windows in all by those of one image, whose formula hides that it is positive."""
    model = parse("""g (float[n, h, w] x) => (y) <int64[1] a = {0}, int64[1] b = {1}, int64[1] c = {2}> {
        s = Shape(x)  n = Gather(s, a)  h = Gather(s, b)  w = Gather(s, c)
        gap = Sub(h, w)  all = Mul(n, gap)  y = Div(all, gap) }""")
    program = lift(model)
    assert program.fact(program.graph.outputs[0]).content == program.fact(program.graph.inputs[0]).shape[:1]
