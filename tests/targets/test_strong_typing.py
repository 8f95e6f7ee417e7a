"""What TensorRT 10's parser gets wrong in float16 is rewritten, and left alone elsewhere."""

import numpy as np
import pytest

from support import compiled_alike, floats, ops, parse


def halves(*shape, seed=0):
    return floats(*shape, seed=seed).astype(np.float16)


def layer(op, gates, state=""):
    graph = f"g (float16[4,n,3] x) => (float16[1,n,2] h) {{y, h = {op}<hidden_size=2>(x, w, r{state})}}"
    return parse(graph, w=halves(1, 2 * gates, 3), r=halves(1, 2 * gates, 2, seed=1))


def only(result, op):
    (node,) = (each for each in result.model.graph if each.op_type == op)
    return node


@pytest.mark.parametrize(("op", "gates", "operands"), [("RNN", 1, 6), ("GRU", 3, 6), ("LSTM", 4, 7)])
def test_a_layer_is_given_its_initial_state_and_stays_float16(op, gates, operands):
    result = compiled_alike(layer(op, gates), {"x": halves(4, 2, 3)}, target="orin-jp7", tolerance=2e-3)
    assert len(only(result, op).inputs) == operands
    assert "Cast" not in ops(result.model)


def test_a_gru_is_float32_on_jetpack_6():
    result = compiled_alike(layer("GRU", 3), {"x": halves(4, 2, 3)}, target="orin-jp6", tolerance=2e-3)
    assert only(result, "GRU").inputs[1].const_value.dtype.name == "FLOAT"


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("Gemm", "y = Gemm<alpha=0.5, beta=2.0>(x, x, x)"),
        ("IsInf", "z = Sub(x, x) q = Div(x, z) f = IsInf<detect_negative=0>(q) y = Cast<to=10>(f)"),
    ],
)
def test_a_node_with_float32_constants_is_decomposed(op, call):
    model, feed = parse(f"g (float16[3,3] x) => (float16[3,3] y) {{{call}}}", opset=20), {"x": halves(3, 3)}
    assert op not in ops(compiled_alike(model, feed, target="orin-jp7", tolerance=2e-3).model)
    assert op in ops(compiled_alike(model, feed, target="rtx", tolerance=2e-3).model)


def test_batch_normalization_has_one_type_before_10_7():
    graph = "g (float16[n,2,3] x) => (float16[n,2,3] y) {y = BatchNormalization(x, p, p, p, p)}"
    model, feed = parse(graph, p=np.float32([1, 2])), {"x": halves(2, 2, 3)}
    found = {target: compiled_alike(model, feed, target=target, tolerance=2e-3) for target in ("orin-jp6", "orin-jp7")}
    assert ops(found["orin-jp6"].model) == ["Cast", "BatchNormalization", "Cast"]
    assert ops(found["orin-jp7"].model) == ["BatchNormalization"]
