import numpy as np
import onnx_ir as ir
import pytest

import trtc
from support import ops, parse, run
from trtc.rewrite.patterns import simplify
from trtc.runtime.host import ONNXRUNTIME, Reference

GRAPHS = {
    "normal": "g (float[n, 3] x) => (float[n, 3] y) { z = RandomNormalLike<mean=1.0, scale=2.0>(x) y = Mul(z, x) }",
    "static": "g (float[2, 3] x) => (float[2, 3] y) { z = RandomNormal<shape=[2, 3]>() y = Add(z, x) }",
    "uniform": "g (float[n] x) => (float[n] y) { z = RandomUniformLike<low=-2.0, high=5.0>(x) y = Add(z, x) }",
    "other type": "g (int32[n] x) => (float[n] y) { y = RandomUniformLike<dtype=1>(x) }",
    "bernoulli": "g (float[n] x) => (float[n] y) { p = Sigmoid(x) y = Bernoulli(p) }",
    "multinomial": "g (float[n, 5] x) => (int32[n, 4] y) { y = Multinomial<sample_size=4>(x) }",
    "dropout": """g (float[n, 3] x, bool training) => (float[n, 3] y, bool[n, 3] mask) <float ratio = {0.25}> {
        y, mask = Dropout(x, ratio, training) }""",
    "branch": """g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[n] a) { a = RandomNormalLike(x) },
                   else_branch = e () => (float[n] b) { b = RandomUniformLike(x) }> }""",
}


@pytest.mark.parametrize("target", ["orin", "rtx", "nano"])
@pytest.mark.parametrize("name", GRAPHS)
def test_random_operators_verify_and_stay_random(name, target):
    result = trtc.compile(parse(GRAPHS[name]), target)
    assert result.manifest.verification.verified
    assert any(node.op_type.startswith("Random") for node in result.model.graph.all_nodes())


def test_an_old_opset_gets_fixed_noise_too():
    assert trtc.compile(parse(GRAPHS["normal"], opset=9), "orin").manifest.verification.verified


def test_two_draws_are_not_merged():
    model = parse("g (float[n] x) => (float[n] y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }")
    assert ops(trtc.compile(model, "orin").model).count("RandomNormalLike") == 2


def test_a_rule_that_changes_the_distribution_is_blamed(as_if_shipped):
    @simplify("RandomNormalLike")
    def forget_scale(b, node):
        return b.RandomNormalLike(node.inputs[0]) if node.attributes else None

    with pytest.raises(trtc.VerificationError, match="forget_scale"):
        trtc.compile(parse(GRAPHS["normal"]), "orin", rules=[forget_scale])


def test_normal_noise_made_of_uniform_has_the_right_moments():
    (y,) = run(trtc.compile(parse(GRAPHS["normal"]), "nano").model, x=np.ones((20000, 3), np.float32))
    assert (y.mean(), y.std()) == pytest.approx((1, 2), abs=0.06)


def test_bernoulli_and_multinomial_follow_their_probabilities():
    (ones,) = run(trtc.compile(parse(GRAPHS["bernoulli"]), "orin").model, x=np.full(40000, np.log(4), np.float32))
    assert ones.mean() == pytest.approx(0.8, abs=0.02)
    chances = np.array([0.1, 0.2, 0.3, 0.15, 0.25], np.float32)
    (classes,) = run(trtc.compile(parse(GRAPHS["multinomial"]), "orin").model, x=np.tile(np.log(chances), (10000, 1)))
    assert np.bincount(classes.ravel()) / classes.size == pytest.approx(chances, abs=0.02)


def test_onnxruntime_can_run_noise_that_was_compiled_for_the_newest_target():
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert Reference(ir.to_proto(trtc.compile(model, "rtx").model)).runtime == ONNXRUNTIME
