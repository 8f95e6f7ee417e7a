"""Layers that keep all their digits in an engine that allows TF32."""

import numpy as np
import onnx_ir as ir
import pytest

import trtc
from support import floats, ops, parse, run
from trtc.accuracy.deviation import deviation
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.precision.splitting import can_split, split

LAYERS = [
    pytest.param("MatMul(x, w)", (2, 5, 8), (8, 4), id="MatMul"),
    pytest.param("MatMul(x, w)", (5, 8), (8,), id="MatMul by a vector"),
    pytest.param("Gemm<transB = 1>(x, w, b)", (5, 8), (4, 8), id="Gemm"),
    pytest.param("Gemm<transA = 1>(x, w, b)", (8, 5), (8, 4), id="Gemm of columns"),
    pytest.param("Conv<pads = [1, 1, 1, 1]>(x, w, b)", (2, 3, 6, 6), (4, 3, 3, 3), id="Conv"),
]


def layer(call, shape, weights):
    return parse(f"g (float{list(shape)} x) => (y) {{ y = {call} }}", w=floats(*weights, seed=1), b=floats(4))


def as_tf32(array):
    fractions, exponents = np.frexp(array)
    return np.ldexp(np.round(fractions * 2**11), exponents - 11).astype(np.float32)


def in_tf32(model, x):
    """With the operands of the last node rounded as tensor cores round them."""
    *_, last = (node for node in model.graph if node.op_type in ("Conv", "Gemm", "MatMul"))
    last.inputs[1].const_value = ir.tensor(as_tf32(last.inputs[1].const_value.numpy()), name=last.inputs[1].name)
    model.graph.outputs.append(operand := last.inputs[0])
    rounded = as_tf32(run(model, x=x)[1])
    model.graph.outputs.pop()
    model.graph.inputs.append(given := ir.Value(name="given", type=ir.TensorType(ir.DataType.FLOAT)))
    operand.replace_all_uses_with(given)
    return run(model, x=x, given=rounded)[0]


@pytest.mark.parametrize(("call", "shape", "weights"), LAYERS)
def test_a_split_layer_loses_nothing_to_tf32(call, shape, weights):
    model, x = layer(call, shape, weights), floats(*shape)
    plain, program = emit(lift(model)), lift(model)
    split(program, next(program.nodes()), float(np.abs(x).max()))
    (wanted,) = run(model, x=x)
    assert deviation(wanted, in_tf32(plain, x)).snr_db < 85
    assert deviation(wanted, in_tf32(emit(program), x)).snr_db > 115
    assert deviation(run(model, x=x * 1e5)[0], run(emit(program), x=x * 1e5)[0]).snr_db > 120


@pytest.mark.parametrize("call", ["MatMul(x, x)", "Conv<group = 4>(x, w)", "ConvTranspose(x, w)"])
def test_other_layers_are_not_split(call):
    assert not can_split(next(lift(layer(call, (1, 4, 6, 6), (4, 1, 3, 3))).nodes()))


def test_one_layer_that_needs_every_digit_leaves_tf32_on():
    """Its inputs are small differences on a large offset, which its weights cancel."""
    graph = "g (float[n, 8] x) => (y) { a = MatMul(x, differences)  t = Tanh(a)  b = MatMul(t, w)  y = MatMul(b, v) }"
    differences = np.eye(8, dtype=np.float32) - np.roll(np.eye(8, dtype=np.float32), 1, 0)
    model = parse(graph, differences=differences, w=floats(8, 256), v=floats(256, 256))
    result = trtc.compile(model, "orin", precision="fp16", inputs={"x": floats(4, 8) + 1000})
    assert result.manifest.stages[0].tf32 and result.manifest.accuracy.fp16_layers == 2
    assert ops(result.model).count("Floor") == 1
