"""From an engine's layers back to the original's nodes. The layers are in the form that TensorRT 8.5 and 8.6 report."""

import pytest

import trtc
from support import floats, parse
from trtc.backend.tensorrt.layers import nodes_of_layers, precision_of
from trtc.onnx_io.lift import lift

GRAPH = """g (float[n, 8, 4] x) => (y) {
    ["/stem/Conv"] c = Conv(x, k)  ["/stem/Mul"] m = Mul(c, two)  ["/stem/Conv (act)"] r = Relu(m)
    [first] a = MatMul(r, w)  [bend] t = Tanh(a)  [last] y = MatMul(t, w) }"""
HALF, SINGLE = "Channel major FP16 format where channel % 8 == 0", "Row major linear FP32"


@pytest.fixture(scope="module")
def program():
    model = parse(GRAPH, k=floats(8, 8, 1), w=floats(4, 4), two=floats(1))
    return lift(trtc.compile(model, "orin", precision="fp16", fp32_nodes="last").model)


def layer(name, kind, given=HALF, result=HALF):
    formats = {"Inputs": [{"Format/Datatype": given}], "Outputs": [{"Format/Datatype": result}]}
    return {"Name": name, "LayerType": kind, **formats}


def test_fused_folded_and_compiled_layers_name_the_originals_nodes(program):
    conv = next(program.nodes("Conv")).name
    layers = [
        layer(f"Reformatting CopyNode for Input Tensor 0 to {conv}", "Reformat", SINGLE),
        layer(f"{conv} + /stem/Conv (act)", "CaskConvolution"),
        layer("{ForeignNode[first...last]}", "Myelin", result=SINGLE),
    ]
    found = nodes_of_layers(layers, program)
    named = [set(program.sources.of(node for node in nodes if node.op_type != "Cast")) for nodes in found]
    assert named == [set(), {"/stem/Conv", "/stem/Mul", "/stem/Conv (act)"}, {"first", "bend", "last"}]
    precisions = [precision_of(each, nodes, program) for each, nodes in zip(layers, found)]
    assert precisions == ["float32 to fp16", "fp16", "fp16 and float32"]
