"""Every opset is read as onnxruntime reads it, and written back at the target's."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import assert_same, floats, ops, parse, run
from trtc.onnx_io import save
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.onnx_io.save import to_proto
from trtc.targets import find_target

X = floats(2, 3, 4, 4)
OLD_FORMS = [
    (7, "y = Clip<min=-0.5, max=0.25>(x)"),
    (7, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(x)"),
    (7, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
    (7, "y, i = TopK<k=2, axis=1>(x)"),
    (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (9, 'y = Upsample<mode="linear">(x, larger)'),
    (9, "y = Scatter<axis=1>(x, positions, x)"),
    (10, "y = Resize(x, larger)"),
    (10, "y = Resize(x, smaller)"),
    (10, "y = Resize(x, mixed)"),
    (10, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, image)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis=-1>(x)"),
    (11, "y = Hardmax<axis=2>(x)"),
    (11, "y = Resize(x, empty, larger)"),
    (11, "y, z = Split<axis=1, split=[1,2]>(x)"),
    (11, "u = Unsqueeze<axes=[0,3]>(x) y = Squeeze<axes=[3]>(u)"),
    (12, "y = ReduceSum<axes=[1,2], keepdims=0>(x)"),
    (13, "y, z = Split<axis=2>(x)"),
    (13, "y = ReduceMax(x)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (16, "y = GridSample(x, grid)"),
    (17, "y = ReduceMean<axes=[-1]>(x)"),
    (17, "u = Unsqueeze(x, last) y = DFT(u)"),
    (18, "y = ReduceMean(x, last)"),
    (18, "y, z = Split<axis=2, num_outputs=2>(x)"),
    (20, "y = GridSample(x, grid)"),
    (20, "u = Unsqueeze(x, last) y = DFT(u)"),
]
WEIGHTS = {
    "larger": np.float32([1, 1, 2, 1.5]),
    "smaller": np.float32([1, 1, 0.6, 0.75]),
    "mixed": np.float32([1, 1, 0.6, 1.75]),
    "empty": np.float32([]),
    "last": [-1],
    "positions": np.broadcast_to(np.int64([2, 0, 1]).reshape(3, 1, 1), X.shape),
    "boxes": np.float32([[0.3, 0.2, 2.5, 3]]),
    "image": [1],
    "grid": floats(2, 2, 2, 2),
}


@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
@pytest.mark.parametrize("target", ["trt-7.1", "orin", "rtx"])
def test_old_forms_keep_their_meaning(opset, body, target):
    model = parse(f"g (float[n,3,4,4] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    assert_same(run(to_proto(emit(lift(model, find_target(target)))), x=X), run(model, x=X))


def test_axes_become_an_attribute_where_the_target_would_ignore_the_operand():
    model = parse("g (float[n,4] x) => (float[n,1] y) { y = ReduceMean(x, axes) }", 18, axes=[1])
    result = to_proto(trtc.compile(model, "orin").model)
    onnx.checker.check_model(result, full_check=True)
    (node,) = result.graph.node
    assert (result.opset_import[0].version, list(node.input)) == (17, ["x"])
    assert onnx.helper.get_node_attr_value(node, "axes") == [1]


def test_functions_are_inlined_with_their_attributes_and_defaults():
    model = parse(
        """g (float[n] x) => (float[n] y) { a = local.Twice<slope=0.5>(x)  y = local.Leaky(a) }
        <domain: "local", opset_import: ["": 18]> Leaky <slope: float = 0.25> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Twice <slope> (v) => (w) {
            u = local.Leaky<slope: float = @slope>(v)  w = local.Leaky<slope: float = @slope>(u) }""",
        domains=["local"],
    )
    result = to_proto(trtc.compile(model, "orin").model)
    assert not result.functions
    assert run(result, x=np.float32([-16, 3]))[0].tolist() == [-1, 3]


def test_subgraphs_are_lifted_and_read_outer_values():
    model = parse(
        """g (float[n,3] x, bool c) => (float[n,1] y) { r = Relu(x)
            y = If(c) <then_branch = t () => (float[n,1] a) { a = ReduceMax<axes=[1]>(r) },
                       else_branch = e () => (float[n,1] b) { b = ReduceSum<axes=[1]>(x) }> }""",
        11,
    )
    result = to_proto(trtc.compile(model, "rtx").model)
    for c in (True, False):
        assert_same(run(result, x=floats(2, 3), c=c), run(model, x=floats(2, 3), c=c))


def test_names_survive_when_outputs_are_inputs_constants_or_each_other():
    graph = "g (float[n] x) => (float[n] same, float[1] fixed, float[n] a, float[n] b) { same = Identity(x) fixed = Neg(w) a = Relu(x) b = Relu(x) }"
    model = parse(graph, w=np.float32([2]))
    result = to_proto(trtc.compile(model, "orin").model)
    onnx.checker.check_model(result, full_check=True)
    assert [each.name for each in result.graph.output] == ["same", "fixed", "a", "b"]
    assert_same(run(result, x=floats(3)), run(model, x=floats(3)))


def test_nodes_may_come_in_any_order():
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(r)  r = Relu(x) }")
    assert ops(emit(lift(model))) == ["Relu", "Neg"]


@pytest.fixture
def external(tmp_path):
    weight = floats(100, 100)
    model = parse("g (float[n,100] x) => (float[n,100] y) { y = MatMul(x, w) }", w=weight)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "m.onnx", weight


def test_external_weights_are_brought_inside(external, tmp_path):
    path, weight = external
    trtc.compile(path, "orin").save(tmp_path / "out")
    (tmp_path / "weights.bin").unlink()
    assert_same(run(tmp_path / "out" / "model.onnx", x=floats(2, 100)), [floats(2, 100) @ weight])


def test_weights_too_large_for_one_file_go_beside_it(external, tmp_path, monkeypatch):
    path, weight = external
    monkeypatch.setattr(save, "_MAX_INLINE_BYTES", 1000)
    for _ in range(2):
        trtc.compile(path, "orin").save(tmp_path / "out")
    (tmp_path / "weights.bin").unlink()
    assert (tmp_path / "out" / "model.onnx.data").stat().st_size >= weight.nbytes
    assert_same(run(tmp_path / "out" / "model.onnx", x=floats(2, 100)), [floats(2, 100) @ weight])


def test_the_argument_is_not_changed():
    model = parse(
        "g (float[n,80] x) => (float[n,80] y) { m = MatMul(x, w) i = Identity(m) y = Gelu(i) }", 20, w=floats(80, 80)
    )
    before, in_memory = model.SerializeToString(), ir.from_proto(model)
    text = str(in_memory)
    results = [to_proto(trtc.compile(each, "orin").model).SerializeToString() for each in (model, in_memory)]
    assert (model.SerializeToString(), str(in_memory)) == (before, text)
    assert results[0] == results[1]
