"""What comparing the whole model covers, what it says of what it missed, and the level that results."""

import json

import numpy as np
import onnx
import pytest

import trtc
from support import floats, parse
from trtc.cli import main
from trtc.pat.load import parse_rules
from trtc.support.compare import compare
from trtc.verify.rounding_ties import without_flips

pytestmark = pytest.mark.usefixtures("as_if_shipped")

F32 = np.float32
RELU = parse("g (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }")
HALF_NAN = parse("g (float[n, 8] x) => (y, z) { y = Relu(x)  a = Sub(x, k)  z = Log(a) }", k=F32(1e6))


def rule(match, rewrite):
    return parse_rules(f'simplify mine "A test." match {match} rewrite {rewrite}')


def outcome(model, **settings):
    return trtc.compile(model, "orin", **settings).manifest.verification


def test_a_plain_model_is_verified_from_end_to_end():
    found = outcome(RELU, require="end_to_end")
    assert (found.verified, found.level, found.gaps) == (True, "end_to_end", None)


@pytest.mark.parametrize(("kept", "shape"), [(200, "1x256x8"), (4000, "1x4096x8")])
def test_the_optimum_and_the_maximum_are_run(kept, shape):
    model = parse("g (float[1, tokens, 8] x) => (y) { y = ReduceL1(x, axes) }", axes=[1])
    with pytest.raises(trtc.VerificationError, match=f"(?s)for inputs x {shape}.*rule mine"):
        outcome(model, rules=rule("ReduceL1(x, axes)", f"ReduceSum(Abs(Slice(x, [0], [{kept}], [1])), axes)"))


def test_a_maximum_that_costs_too_much_is_named():
    found = outcome(parse("g (float[n, 512] x) => (y) { y = MatMul(x, w) }", w=floats(512, 512)), dims="n=1:8:1000000")
    assert found.level == "end_to_end"
    assert found.gaps == ["not run on the maximum, x 1000000x512: it is too much work for the host"]


def indexed_by_length(rows):
    """It fails once `x` is longer than the table, which the analysis cannot see."""
    graph = """g (float[n] x) => (y) {
        s = Sigmoid(x)  c = GreaterOrEqual(s, s)  ones = Cast<to=7>(c)  count = ReduceSum(ones)  y = Gather(table, count) }"""
    return parse(graph, table=floats(rows))


def test_a_shape_that_the_original_rejects_is_reported_with_the_cause():
    found = outcome(indexed_by_length(100))
    assert found.verified and found.level == "partial"
    assert [gap.partition(":")[0] for gap in found.gaps] == ["not run on inputs x 128", "not run on inputs x 512"]
    assert "out of data bounds" in found.gaps[0]


def test_a_dynamic_model_that_ran_at_one_shape_is_not_verified():
    found = outcome(indexed_by_length(2))
    assert not found.verified and found.level == "unverified" and "only one shape (x 1)" in found.detail


def test_an_output_that_is_all_nan_is_reported():
    found = outcome(HALF_NAN)
    assert found.level == "partial" and found.gaps == [
        'output "z" was NaN on every input, so nothing in it was compared'
    ]
    assert outcome(HALF_NAN, inputs={"x": np.full((1, 8), 2e6, F32)}).level == "end_to_end"


def test_a_model_whose_outputs_compared_nothing_is_not_verified():
    found = outcome(parse("g (float[n] x) => (y) { c = Greater(x, k)  y = NonZero(c) }", k=F32(1e6)))
    assert not found.verified and 'output "y" was empty on every input' in found.gaps[0]


def test_larger_values_are_tried_before_an_output_is_given_up():
    assert outcome(parse("g (float[n] x) => (y) { a = Sub(x, k)  y = Log(a) }", k=F32(10))).level == "end_to_end"


def test_an_output_that_is_always_empty_is_compared_by_its_shape():
    model = parse("g (float[n, 3] x) => (y) { y = Slice(x, one, one, one) }", one=[1])
    assert outcome(model).level == "end_to_end"


@pytest.mark.parametrize("mask", [[0] * 7 + [-1e9], [0] + [-1e4] * 7, [0, -1e9, -2e9, -65504, 0, 0, -3.4e38, 0]])
def test_a_mask_does_not_hide_an_error_beside_it(mask):
    model = parse("g (float[n, 8] x) => (y) { a = Tanh(x)  y = Add(a, k) }", k=F32(mask))
    with pytest.raises(trtc.VerificationError):
        outcome(model, rules=rule("Tanh(x)", "Softsign(x)"))
    assert outcome(model, rules=rule("Tanh(x)", "Sub(Mul(Sigmoid(Mul(x, 2)), 2), 1)")).level == "end_to_end"


def test_coordinates_do_not_hide_an_error_in_scores():
    rows = np.abs(floats(100, 5)) * F32([200, 200, 200, 200, 0.3])
    assert not compare({"y": rows}, {"y": rows + F32([0, 0, 0, 0, 0.01])}).agrees
    assert compare({"y": rows}, {"y": rows + F32([0.01, 0.01, 0.01, 0.01, 0])}).agrees


def test_an_overflow_in_float16_is_never_forgiven():
    model = parse("g (float16[n, 64] x) => (float16[n, 64] y) { y = Abs(x) }")
    overflows = "Cast(Div(Cast(Cast(Mul(Cast(Max(x, Neg(x)), to=f32), 1e6), to=f16), to=f32), 1e6), to=f16)"
    with pytest.raises(trtc.VerificationError, match="infinite values in other places"):
        outcome(model, rules=rule("Abs(x)", overflows))


def test_a_step_off_in_every_element_is_not_taken_for_ties():
    model = parse("g (float[256, 1024] x) => (y) { a = Abs(x)  y = QuantizeLinear(a, s) }", s=F32(0.05))
    with pytest.raises(trtc.VerificationError, match="rule mine"):
        outcome(model, rules=rule("Abs(x)", "Add(Max(x, Neg(x)), 0.05)"))


def test_a_tie_forgives_only_its_own_element_and_only_one_way():
    wanted, up = np.uint8([5, 5, 5, 5]), np.uint8([6, 6, 6, 5])
    settled, count = without_flips({"y": wanted}, {"y": np.uint8([6, 7, 5, 6])}, [{"y": up}, {"y": wanted}])
    assert settled["y"].tolist() == [5, 6, 5, 6] and count == 2


def quantized_blocks():
    blocks = " ".join(
        f"c{i} = QLinearConv<pads=[1, 1, 1, 1]>(h{i}, s, z, w, ws, wz, v, u)"
        f" h{i + 1} = com.microsoft.QLinearAdd(h{i}, s, z, c{i}, v, u, t, z)"
        for i in range(3)
    )
    weights = np.random.default_rng(0).integers(-63, 64, (16, 16, 3, 3)).astype(np.int8)
    scales = {"s": F32(0.02), "t": F32(0.04), "v": F32(0.031), "ws": F32(0.004)}
    zeros = {"z": np.uint8(121), "u": np.uint8(100), "wz": np.int8(0)}
    graph = f"g (uint8[4, 16, 32, 32] h0) => (uint8[] h3) {{ {blocks} }}"
    return parse(graph, domains=["com.microsoft"], w=weights, **scales, **zeros)


def test_ties_within_quantized_operators_are_forgiven_layer_by_layer():
    found = outcome(quantized_blocks())
    assert found.level == "with_allowance" and "cut at 5 inner tensors" in found.detail
    assert 0 < found.largest_error < 0.02


def test_a_required_level_that_is_not_reached_is_an_error():
    assert outcome(HALF_NAN, require="partial").verified
    with pytest.raises(trtc.VerificationError, match=r'(?s)only the level partial.*output "z" was NaN'):
        outcome(HALF_NAN, require="with_allowance")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"require": "end-to-end"}, 'did you mean "end_to_end"'), ({"require": "partial", "verify": False}, "no-verify")],
)
def test_a_level_that_cannot_be_required(settings, message):
    with pytest.raises(trtc.UsageError, match=message):
        outcome(RELU, **settings)


def test_the_command_shows_the_level_and_the_gaps_and_can_require_one(tmp_path, capsys):
    onnx.save(HALF_NAN, tmp_path / "m.onnx")
    command = ["compile", str(tmp_path / "m.onnx"), "-t", "orin", "--emit", "onnx", "-o", str(tmp_path / "out")]
    assert main([*command, "--require", "piecewise"]) == 1 and not (tmp_path / "out").exists()
    assert main(command) == 0
    assert 'level     partial\ngaps      output "z"' in capsys.readouterr().out
    data = json.loads((path := tmp_path / "out/manifest.json").read_text())
    assert data["verification"].pop("level") == "partial" and data["verification"].pop("gaps")
    path.write_text(json.dumps(data))  # as an older trtc wrote it
    assert trtc.load(tmp_path / "out", backend="onnxruntime").manifest.verification.level is None
