"""The rules that a build tries on an fp16 stage."""

import math

import numpy as np
import pytest

import trtc
from support import assert_same, floats, ops, parse, run
from trtc.errors import UsageError
from trtc.onnx_io.lift import lift
from trtc.tuning import RULES, enabled_rules
from tuning_support import encoder, stem, tuned


def softmax_shapes(model):
    program = lift(model)
    return {program.fact(node.outputs[0]).shape[1:] for node in program.nodes("Softmax")}


@pytest.mark.parametrize("masked", [False, True])
def test_tokens_are_padded_once_and_the_padding_has_no_effect(masked):
    found = tuned(model := encoder(masked=masked), precision="fp16")
    assert softmax_shapes(found.model) == {(2, 40, 40)}
    assert ops(found.model).count("Slice") == 1
    feed = {"x": floats(3, 37, 64)} | ({"keep": np.arange(37) < np.reshape([37, 5, 0], (3, 1, 1, 1))} if masked else {})
    assert_same(run(found.model, **feed), run(model, **feed), 5e-3)


@pytest.mark.parametrize(("tokens", "precision"), [(40, "fp16"), (9, "fp16"), (37, "fp32")])
def test_other_attentions_are_left(tokens, precision):
    assert "pad_tokens" not in tuned(encoder(tokens), precision=precision).fired


@pytest.mark.parametrize(
    ("kernel", "stride", "pads", "rule"),
    [
        (8, 8, [0, 0, 0, 0], "patches_as_matmul"),
        (7, 2, [3, 3, 3, 3], None),
        (7, 7, [0, 0, 0, 0], None),
        (8, 8, [1, 1, 0, 0], None),
        (3, 2, [1, 1, 1, 1], None),
    ],
)
def test_the_first_convolution_gives_the_same(kernel, stride, pads, rule):
    found = tuned(model := stem(kernel, stride, pads), precision="fp16")
    assert list(found.fired) == [rule] * bool(rule)
    assert_same(run(found.model, x=floats(2, 3, 32, 32)), run(model, x=floats(2, 3, 32, 32)), 2e-3)


def test_patches_that_may_leave_a_border_stay_a_convolution():
    assert not tuned(stem(8, 8, [0, 0, 0, 0], "side"), precision="fp16").fired


def test_the_tanh_form_of_erf_is_within_one_ulp_for_every_fp16_value():
    graph = "g (float16[n] x) => (y) { scaled = Div(x, root)  y = Erf(scaled) }"
    found = tuned(parse(graph, root=np.float16(2**0.5)))
    assert found.fired["erf_as_tanh"] == 1
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    exact = np.array([math.erf(float(each) / 2**0.5) for each in x]).astype(np.float16)
    (actual,) = run(found.model, x=x)
    assert (np.abs(actual - exact) <= np.spacing(np.abs(exact))).all()


def test_rules_are_disabled_by_name_at_either_step():
    manifest = trtc.compile(encoder(), "orin", disable=["pad_tokens"], verify=False).manifest
    assert set(RULES) - set(enabled_rules("split_k", manifest.disabled)) == {"pad_tokens", "split_k"}
    assert enabled_rules("tuning", ()) == []
    assert set(RULES) - set(enabled_rules((), ["projections"])) == {"merge_projections"}
    with pytest.raises(UsageError, match='did you mean "pad_tokens"'):
        enabled_rules("pad_token", ())
