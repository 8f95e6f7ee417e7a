"""The last resort for an illegal operator: its function body."""

import pytest

import trtc
import trtc.pipeline.default
from support import floats, ops, parse


@pytest.mark.parametrize(
    ("node", "opset"),
    [("Mish(x)", 18), ('Gelu<approximate = "tanh">(x)', 20), ("CenterCropPad<axes = [1]>(x, size)", 18)],
)
def test_plain_and_context_dependent_bodies(node, opset):
    model = parse(f"g (float[n, 6] x) => (float[n, ?] y) <int64[1] size = {{4}}> {{ y = {node} }}", opset)
    result = trtc.compile(model, "orin", disable="activations", inputs={"x": floats(2, 6) * 30})
    assert result.manifest.verification.verified
    assert ops(model)[0] not in ops(result.model)


@pytest.mark.parametrize(
    ("node", "reason"),
    [("LayerNormalization(x, x)", "loses precision"), ("ReduceL1(x, axes)", "has the same fault")],
)
def test_a_body_that_is_no_better_is_declined(node, reason):
    model = parse(f"g (float[6] x, int64[k] axes) => (float[] y) {{ y = {node} }}")
    others = [each.name for each in trtc.pipeline.default.default_pipeline().patterns if each.name != "function_body"]
    (blocker,) = trtc.check(model, "orin", disable=others).remaining
    assert reason in " ".join(blocker.misses)
