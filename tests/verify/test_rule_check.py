"""A user's rule is checked where it fires: a wrong one is refused, whatever hides it, and a right one is not."""

import attrs
import numpy as np
import pytest

import trtc
from support import floats, parse
from trtc.pat.load import parse_rules
from trtc.rewrite.patterns import simplify

F32 = np.float32
WEIGHTS = {
    "zero": F32(0),
    "six": F32(6),
    "ten": F32(10),
    "three": F32(3),
    "far": F32(5e7),
    "mask": F32([0] * 7 + [-1e9]),
    "lowest": F32("-inf"),
    "step": F32(0.05),
    "w": floats(8, 8),
    "table": floats(50, 8),
    "axis1": [1],
    "one": np.int64(1),
    "two": np.int32(2),
    "four": np.int32(4),
}
ROWS, TOKENS, HALVES, INTEGERS = "float[n, 8] x", "float[1, tokens, 8] x", "float16[n, 64] x", "int32[n, 8] x"
PAIR, INTEGER_PAIR = "float[n, 8] x, float[n, 8] z", "int32[n, 8] x, int32[n, 8] z"
IDLE_BRANCH = """m = ReduceMax<keepdims=0>(x)  c = Greater(m, ten)  y = If(c) <
    then_branch = t () => (float[n, 8] a) { a = Tanh(x) }, else_branch = e () => (float[n, 8] b) { b = Relu(x) }>"""
IDLE_LOOP = """m = ReduceMax<keepdims=0>(x)  c = Greater(m, ten)  y = Loop(one, c, x) <body = b (int64 i, bool go,
    float[n, 8] h) => (bool on, float[n, 8] next) { on = Identity(go)  next = Tanh(h) }>"""


def first(count):
    return f"ReduceSum(Slice(x, [0], [{count}], [1]), axes)"


# The inputs, the graph, and what the rule matches and gives.
WRONG = {
    "first_tokens": (TOKENS, "a = Abs(x) y = ReduceL1(a, axis1)", "ReduceL1(x @ Abs(_), axes)", first(64)),
    "nearly_all_tokens": (TOKENS, "a = Abs(x) y = ReduceL1(a, axis1)", "ReduceL1(x @ Abs(_), axes)", first(4095)),
    "wide_images": (
        "float[batch, 3, height, width] x",
        "y = Abs(x)",
        "Abs(x)",
        "Where(Less(positions(shape(x)[3], 3, 4), 1900), Max(x, Neg(x)), x)",
    ),
    "a_batch_of_one": (ROWS, "y = Abs(x)", "Abs(x)", "Where(Greater(Size(x), 8), Max(x, Neg(x)), x)"),
    "relu6": (ROWS, "y = Clip(x, zero, six)", "Clip(x, _, _)", "Relu(x)"),
    "a_far_limit": (ROWS, "y = Min(x, far)", "Min(x, _)", "x"),
    "overflow": (ROWS, "y = Softplus(x)", "Softplus(x)", "Log(Add(Exp(x), 1))"),
    "unshifted_softmax": (ROWS, "y = Softmax(x)", "Softmax(x)", "Div(Exp(x), ReduceSum(Exp(x), [1]))"),
    "small_values": (ROWS, "y = Abs(x)", "Abs(x)", "Sqrt(Add(Mul(x, x), 1e-10))"),
    "cancellation": (ROWS, "y = Neg(x)", "Neg(x)", "Sub(1e6, Add(x, 1e6))"),
    "lost_digits": (ROWS, "y = Neg(x)", "Neg(x)", "Mul(Cast(Cast(x, to=f16), to=f32), -1)"),
    "ties": (ROWS, "y = Round(x)", "Round(x)", "Floor(Add(x, 0.5))"),
    "equal_elements": (PAIR, "y = Less(x, z)", "Less(a, b)", "Not(Greater(a, b))"),
    "zeros": (ROWS, "y = Sign(x)", "Sign(x)", "Div(x, Abs(x))"),
    "nan": (ROWS, "c = IsNaN(x) y = Where(c, zero, x)", "Where(IsNaN(x), _, x)", "x"),
    "a_guarded_log": (
        ROWS,
        "c = Greater(x, zero) a = Log(x) y = Where(c, a, zero)",
        "Where(Greater(x, _), a @ Log(x), _)",
        "a",
    ),
    "an_infinite_mask": (ROWS, "c = Less(x, ten) y = Where(c, x, lowest)", "Where(c, x, _)", "Mul(x, Cast(c, to=f32))"),
    "negative_integers": (INTEGERS, "y = Abs(x)", "Abs(x)", "x"),
    "large_integers": (INTEGERS, "y = Abs(x)", "Abs(x: i32)", "Cast(Abs(Cast(x, to=f32)), to=i32)"),
    "integer_overflow": (INTEGER_PAIR, "y = Max(x, z)", "Max(a, b)", "Where(Greater(Sub(a, b), 0), a, b)"),
    "negative_indices": (
        "int64[n] x",
        "y = Gather(table, x)",
        "Gather(t: const f32[50, 8], i)",
        "Gather(Pad(t, [0, 0, 1, 0]), i)",
    ),
    "beside_a_mask": (ROWS, "a = Tanh(x) y = Add(a, mask)", "Tanh(x)", "Neg(x)"),
    "with_a_mask": (ROWS, "y = Add(x, mask)", "Add(x, m)", "Sub(m, x)"),
    "all_nan": (ROWS, "a = Sub(x, ten) b = Log(a) y = Tanh(b)", "Tanh(x)", "Neg(x)"),
    "idle_branch": (ROWS, IDLE_BRANCH, "Tanh(x)", "Neg(x)"),
    "idle_loop": (ROWS, IDLE_LOOP, "Tanh(x)", "Neg(x)"),
    "empty_selection": (ROWS, "a = Tanh(x) c = Greater(a, ten) y = NonZero(c)", "Tanh(x)", "Sin(x)"),
    "one_step_off": (ROWS, "a = Abs(x) y = QuantizeLinear(a, step)", "Abs(x)", "Add(Max(x, Neg(x)), 0.05)"),
    "float16_overflow": (HALVES, "y = Abs(x)", "Abs(x)", "Sqrt(Mul(x, x))"),
}
RIGHT = {
    "abs": (ROWS, "y = Abs(x)", "Abs(x)", "Max(x, Neg(x))"),
    "tanh": (ROWS, "y = Tanh(x)", "Tanh(x)", "Sub(Mul(Sigmoid(Mul(x, 2)), 2), 1)"),
    "scalar_tanh": ("float x", "y = Tanh(x)", "Tanh(x)", "Sub(Mul(Sigmoid(Mul(x, 2)), 2), 1)"),
    "sigmoid": (ROWS, "y = Sigmoid(x)", "Sigmoid(x)", "Div(1, Add(Exp(Neg(x)), 1))"),
    "softplus": (ROWS, "y = Softplus(x)", "Softplus(x)", "Add(Relu(x), Log(Add(Exp(Neg(Abs(x))), 1)))"),
    "elu": (ROWS, "y = Elu(x)", "Elu(x)", "Where(Greater(x, 0), x, Sub(Exp(x), 1))"),
    "softmax": (
        TOKENS,
        "y = Softmax<axis=1>(x)",
        "Softmax(x, axis=1)",
        "Div(Exp(Sub(x, ReduceMax(x, [1]))), ReduceSum(Exp(Sub(x, ReduceMax(x, [1]))), [1]))",
    ),
    "mean": (
        TOKENS,
        "y = ReduceMean(x, axis1)",
        "ReduceMean(x, axes)",
        "ReduceSum(Div(x, Cast(Gather(Shape(x), 1), to=f32)), axes)",
    ),
    "cosine": (ROWS, "y = Cos(x)", "Cos(x)", "Sin(Add(x, pi / 2))"),
    "difference_of_squares": (
        PAIR,
        "a = Mul(x, x) b = Mul(z, z) y = Sub(a, b)",
        "Sub(Mul(a, a), Mul(b, b))",
        "Mul(Add(a, b), Sub(a, b))",
    ),
    "distributed": (
        PAIR,
        "a = MatMul(x, w) b = MatMul(z, w) y = Add(a, b)",
        "Add(MatMul(a, w), MatMul(b, w))",
        "MatMul(Add(a, b), w)",
    ),
    "tipped_floor": (ROWS, "a = Div(x, three) y = Floor(a)", "Floor(Div(x, c))", "Floor(Mul(x, Div(1, c)))"),
    "outside_the_domain": (ROWS, "a = Log(x) y = Exp(a)", "Exp(Log(x))", "x"),
    "overflow_in_the_original": (ROWS, "a = Exp(x) y = Log(a)", "Log(Exp(x))", "x"),
    "a_root": (ROWS, "a = Sqrt(x) y = Mul(a, a)", "Mul(r @ Sqrt(x), r)", "x"),
    "what_was_matched": (ROWS, "a = Exp(x) y = Abs(a)", "Abs(e @ Exp(_))", "e"),
    "integer_abs": (INTEGERS, "y = Abs(x)", "Abs(x)", "Where(Less(x, 0), Neg(x), x)"),
    "wrapping_original": (INTEGERS, "a = Mul(x, four) y = Div(a, two)", "Div(Mul(x, 4), 2)", "Add(x, x)"),
    "division_by_zero": (INTEGERS, "y = Div(x, x)", "Div(x, x)", "Cast(Not(Equal(x, 0)), to=i32)"),
    "float_to_integer": (
        ROWS,
        "a = Cast<to=6>(x) y = Cast<to=1>(a)",
        "Cast(Cast(x: f32, to=i32), to=f32)",
        "Mul(Sign(x), Floor(Abs(x)))",
    ),
    "indices": (
        "int64[n] x",
        "a = Gather(table, x) y = Tanh(a)",
        "Tanh(Gather(t: const, i))",
        "Gather(Tanh(t), i)",
    ),
    "float16": (HALVES, "y = Softsign(x)", "Softsign(x)", "Div(x, Add(Abs(x), 1))"),
    "float16_tanh": (HALVES, "y = Tanh(x)", "Tanh(x)", "Sub(Mul(Sigmoid(Mul(x, 2)), 2), 1)"),
    "in_a_branch": (ROWS, IDLE_BRANCH, "Tanh(x)", "Sub(Mul(Sigmoid(Mul(x, 2)), 2), 1)"),
}


def model_of(inputs, body, domains=()):
    used = {name: array for name, array in WEIGHTS.items() if name in body}
    return parse(f"g ({inputs}) => (y) {{ {body} }}", domains=domains, **used)


def rule(match, rewrite, guard=""):
    return parse_rules(f'simplify mine "A test." match {match} {guard} rewrite {rewrite}')


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_is_refused(name):
    inputs, body, match, rewrite = WRONG[name]
    with pytest.raises(trtc.VerificationError, match=r"rule mine, at .* is wrong"):
        trtc.compile(model_of(inputs, body), "orin", rules=rule(match, rewrite))


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_is_checked_and_accepted(name):
    inputs, body, match, rewrite = RIGHT[name]
    manifest = trtc.compile(model_of(inputs, body), "orin", rules=rule(match, rewrite)).manifest
    assert "mine" in manifest.rules
    assert not any("mine" in gap for gap in manifest.verification.gaps or ())


def test_the_error_shows_values_on_which_the_rule_is_wrong():
    with pytest.raises(trtc.VerificationError, match=r"such as (\d+\.\d+) where the original gives 6.0\n.*with \1 in"):
        trtc.compile(model_of(ROWS, "y = Clip(x, zero, six)"), "orin", rules=rule("Clip(x, _, _)", "Relu(x)"))


def test_a_rule_is_held_to_the_profile_and_no_further():
    model, rules = model_of(TOKENS, "y = ReduceL1(x, axis1)"), rule("ReduceL1(v, axes)", first(64), "let x = Abs(v)")
    assert trtc.compile(model, "orin", rules=rules, dims={"tokens": (1, 8, 64)}).manifest.verification.verified
    with pytest.raises(trtc.VerificationError, match=r"\[1, 65, 8\]"):
        trtc.compile(model, "orin", rules=rules, dims={"tokens": (1, 8, 65)})


def test_a_rule_may_rely_on_the_bounds_of_its_operand():
    model = model_of("uint8[n, 8] x", "a = Cast<to=6>(x) y = Abs(a)")
    assert "mine" in trtc.compile(model, "rtx", rules=rule("Abs(x)", "x", "when lower(x) >= 0")).manifest.rules


def test_a_rule_is_checked_beside_a_plugin():
    model = parse("g (float[n, 8] x) => (float[n, 8] y) <float[n, 8] p> { p = acme.Warp(x) y = Abs(p) }", 18, ["acme"])
    with pytest.raises(trtc.VerificationError, match="is wrong"):
        trtc.compile(model, "orin", plugins="Warp", rules=rule("Abs(x)", "Relu(x)"))
    found = trtc.compile(model, "orin", plugins="Warp", rules=rule("Abs(x)", "Max(x, Neg(x))")).manifest.verification
    assert found.level == "unverified" and not found.gaps


def test_a_rule_is_checked_where_the_batch_is_freed():
    with pytest.raises(trtc.VerificationError, match="is wrong"):
        model = model_of("float[1, 8] x", "y = Clip(x, zero, six)")
        trtc.compile(model, "orin", batch="1:2:4", rules=rule("Clip(x, _, _)", "Relu(x)"))


def test_a_rule_that_cannot_be_checked_is_named():
    model = parse("g (float[n] x) => (float[n] y) { y = acme.Twice(x) }", domains=["acme"])
    found = trtc.compile(model, "orin", rules=rule("acme.Twice(x)", "Add(x, x)")).manifest.verification
    assert "rule mine" in found.gaps[0] and "cannot be run" in found.gaps[0]


def test_a_stated_precondition_lowers_the_level():
    rules = rule("Clip(x, _, _)", 'assuming(Relu(x), "activations stay below 6")')
    found = trtc.compile(model_of(ROWS, "y = Clip(x, zero, six)"), "orin", rules=rules).manifest.verification
    assert found.level == "partial" and "rests on its precondition" in found.gaps[0]


def test_a_file_named_like_a_shipped_one_is_not_left_out_for_rounding(tmp_path):
    (tmp_path / "fusion.pat").write_text('simplify oops "Wrong." match Relu(x) rewrite Neg(x)')
    with pytest.raises(trtc.VerificationError, match="rule oops"):
        trtc.compile(model_of(ROWS, "y = Relu(x)"), "orin", rules=tmp_path / "fusion.pat")


def test_a_rule_within_the_tolerance_is_refused_where_the_model_magnifies_it():
    rules = rule("Abs(x)", "Mul(Max(x, Neg(x)), 1.00005)")
    assert "mine" in trtc.compile(model_of(ROWS, "y = Abs(x)"), "orin", rules=rules).manifest.rules
    with pytest.raises(trtc.VerificationError, match="more than rounding"):
        trtc.compile(model_of(ROWS, "a = Abs(x) b = Mul(a, ten) y = Sin(b)"), "orin", rules=rules)


@simplify("Abs")
def drop_abs(b, node):
    return node.inputs[0]


def test_a_python_pattern_is_checked():
    with pytest.raises(trtc.VerificationError, match=r"rule drop_abs, .* is wrong"):
        trtc.compile(model_of(INTEGERS, "a = Add(x, two) y = Abs(a)"), "orin", rules=drop_abs)


@pytest.mark.parametrize("body", ["a = Exp(x) t = Transpose(a) y = Abs(t)", "a = Abs(x) t = Transpose(a) y = Cos(t)"])
def test_a_python_pattern_may_rely_on_the_nodes_around_it(body):
    assert "drop_abs" in trtc.compile(model_of(ROWS, body), "orin", rules=drop_abs).manifest.rules


@attrs.frozen
class Unclip(trtc.Pass):
    def run(self, program):
        for node in program.nodes("Clip"):
            if len(node.inputs) == 3 and node.inputs[2] is not None:
                with program.edit(node, "unclip") as edit:
                    edit.set_operand(node, 2, None)


@pytest.mark.parametrize("body", ["y = Clip(x, zero, six)", IDLE_BRANCH.replace("Tanh(x)", "Clip(x, zero, six)")])
def test_a_pass_that_changes_an_operand_is_checked(body):
    with pytest.raises(trtc.VerificationError, match=r"rule unclip, .* is wrong"):
        trtc.compile(model_of(ROWS, body), "orin", rules=Unclip())
