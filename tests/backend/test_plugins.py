"""Custom operators: reported where they are, or declared as plugins."""

from types import SimpleNamespace
from unittest import mock

import onnx
import pytest

import trtc
from support import needs_rtx, parse
from trtc.backend.tensorrt.ops.plugins import plugin
from trtc.cli import main
from trtc.errors import UsageError
from trtc.onnx_io.lift import lift
from trtc.pipeline.diagnosis import IllegalModel
from trtc.rewrite.builder import Builder

MODEL = parse(
    """g (float[n, 4] x) => (float[n, 4] y) <float[n, 4] w> {
    w = acme.Warp<gain = 0.5, taps = [1, 2], mode = "fast">(x)
    y = Mish(w)
}""",
    domains=["acme"],
)


def test_every_unknown_operator_is_reported_with_its_place():
    model = parse(
        """g (float[4] x, bool flag) => (float[4] y, float[4] z) {
            y = If(flag) <then_branch = t () => (float[4] a) { a = acme.Warp(x) },
                          else_branch = e () => (float[4] b) { b = Neg(x) }>
            z = local.Block(x)
        }
        <domain: "local", opset_import: ["": 18, "acme": 1]> Block (v) => (r) { r = acme.Fold(v) }""",
        domains=["acme", "local"],
    )
    with pytest.raises(IllegalModel) as raised:
        trtc.compile(model, "orin")
    for text in ('acme.Warp "a" in the then_branch of If "y"', 'acme.Fold "z/r"', "--plugin acme.Fold"):
        assert text in str(raised.value)


@pytest.mark.parametrize("name", ["acme.Warp", "Warp"])
def test_a_declared_plugin_is_kept_as_it_is(name, tmp_path):
    manifest = trtc.compile(MODEL, "orin", plugins=name).save(tmp_path / "out")
    saved = onnx.load(tmp_path / "out" / "model.onnx")
    warp, *rest = saved.graph.node
    assert (warp.domain, warp.op_type) == ("acme", "Warp")
    assert {each.name for each in warp.attribute} == {"gain", "taps", "mode"}
    assert "Mish" not in [node.op_type for node in rest]
    assert [onnx.helper.printable_value_info(each) for each in saved.graph.value_info if each.name == "w"] == [
        "%w[FLOAT, nx4]"
    ]
    assert manifest.plugins == ["acme.Warp"]
    assert "acme.Warp is a plugin that you supply" in manifest.preconditions
    assert not manifest.verification.verified
    assert "Warp" in manifest.verification.detail


@pytest.mark.parametrize(("name", "message"), [("acme.Wrap", r"acme\.Warp"), ("Mish", "no custom operator")])
def test_a_plugin_must_be_a_custom_operator_of_the_model(name, message):
    with pytest.raises(UsageError, match=message):
        trtc.check(MODEL, "orin", plugins=[name])


def test_a_plugin_needs_declared_results():
    model = parse("g (float[4] x) => (float[4] y) { w = acme.Warp(x)  y = Neg(w) }", domains=["acme"])
    with pytest.raises(IllegalModel, match="value_info"):
        trtc.compile(model, "orin", plugins="Warp")


@needs_rtx
def test_building_without_the_library_says_what_is_missing(tmp_path, capsys):
    trtc.compile(MODEL, "rtx", plugins="Warp").save(tmp_path / "out")
    assert main(["build", str(tmp_path / "out")]) == 1
    assert "no plugin Warp of version 1 is registered" in capsys.readouterr().err
    assert main(["build", str(tmp_path / "out"), "--plugin-library", str(tmp_path / "absent.so")]) == 2
    assert "cannot load" in capsys.readouterr().err


def test_attributes_become_the_fields_that_the_plugin_asks_for():
    asked = {"gain": "FLOAT32", "taps": "INT32", "mode": "CHAR", "absent": "INT32"}
    creator = mock.Mock(field_names=[SimpleNamespace(name=k, type=SimpleNamespace(name=v)) for k, v in asked.items()])
    net = mock.MagicMock(borrowed=[])
    net.trt = SimpleNamespace(
        get_plugin_registry=lambda: SimpleNamespace(get_plugin_creator=lambda *key: {("Warp", "1", ""): creator}[key]),
        PluginField=lambda name, data, kind: (name, data.dtype.name, data.tolist()),
        PluginFieldCollection=list,
    )
    net.layer.return_value.num_outputs = 1
    plugin(net, None, trtc.compile(MODEL, "orin", plugins="Warp", verify=False).model.graph[0])
    fields = [("gain", "float32", [0.5]), ("taps", "int32", [1, 2]), ("mode", "int8", list(b"fast"))]
    creator.create_plugin.assert_called_once_with("w", fields)
    assert net.layer.call_args.args[::2] == ("plugin_v2", creator.create_plugin.return_value)


class CreatorV3(mock.Mock):
    field_names = ()


def layer_arguments(call, registered, creator):
    """What the layer is given for `call`, with each tensor by its name."""
    model = parse(f"g (float[4] x, int64[1] k) => (float[4] y) {{y = {call}}}", domains=["acme"])
    program = lift(model)
    net = mock.MagicMock(borrowed=[], cast=lambda tensor, source, dtype: f"{tensor} as {dtype.name}")
    net.__getitem__.side_effect = lambda value: value.name
    registry = SimpleNamespace(get_creator=lambda *key: creator if key == registered else None)
    net.trt = mock.Mock(IPluginCreatorV3One=CreatorV3, get_plugin_registry=lambda: registry)
    net.layer.return_value.num_outputs = 1
    plugin(net, Builder(program, program.graph), program.graph[0])
    return net.layer.call_args.args[:-1]


def test_inputs_reach_a_plugin_as_the_parser_gives_them():
    marked = "acme.Warp<tensorrt_plugin_shape_input_indices = [-1]>(x, , x, k)"
    assert layer_arguments(marked, ("Warp", "1", ""), CreatorV3()) == ("plugin_v3", ["x", None, "x"], ["k"])
    old = mock.Mock(field_names=())
    assert layer_arguments(marked, ("Warp", "1", "acme"), old) == ("plugin_v2", ["x", None, "x", "k"])
    stock = layer_arguments("acme.VoxelGeneratorPlugin(x, k)", ("VoxelGeneratorPlugin", "1", ""), old)
    assert stock == ("plugin_v2", ["x", "k as INT32"])


def test_a_shape_input_of_a_plugin_gets_a_range_of_values():
    graph = "g (float[4] x, int64[1] k) => (float[4] y) {y = acme.Warp<tensorrt_plugin_shape_input_indices=[1]>(x, k)}"
    (stage,) = trtc.compile(parse(graph, domains=["acme"]), "orin-jp7", plugins="Warp").manifest.stages
    assert [each.values is not None for each in stage.inputs] == [False, True]
