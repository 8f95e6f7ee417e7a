"""Convolutions of short signals, which the direct backend builds as matrix products on TensorRT 8.5."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, needs_gpu, ops, parse, run
from trtc.backend.onnx import emit
from trtc.backend.tensorrt import build_folder
from trtc.backend.tensorrt.prepare import prepare
from trtc.ir.load import load
from trtc.targets import find_target

SHAPES = ((1, 100), (3, 37), (2, 5), (8, 200))


def stack():
    graph = """g (float[batch, 192, length] x) => (float[batch, 8, ?] y) {
        wide = Conv <pads = [2, 2], dilations = [2]> (x, first, bias)
        active = Relu(wide)
        each = Conv <group = 384, pads = [2, 0]> (active, depthwise)
        one = Conv(each, narrow)
        spread = Conv(one, outer)
        y = Conv <pads = [0, 1]> (spread, last)
    }"""
    shapes = {"first": (384, 192, 3), "bias": (384,), "depthwise": (384, 1, 3), "narrow": (1, 384, 1), "outer": (50, 1, 1), "last": (8, 50, 5)}  # fmt: skip
    return parse(graph, **{name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())})


def fitted(model, processors=132, length="4:100:200"):
    result = trtc.compile(model, "orin", dims={"length": length}, verify=False)
    (stage,), target = result.manifest.stages, find_target("orin")
    return emit(prepare(load(result.stages[0]), stage.inputs, target, processors))


@pytest.mark.parametrize("processors", [8, 132])
def test_products_give_what_the_convolutions_give(processors):
    result = fitted(stack(), processors)
    assert "Conv" not in ops(result)
    for batch, length in SHAPES:
        x = floats(batch, 192, length)
        assert_same(run(result, x=x), run(stack(), x=x))


def test_nan_reaches_only_the_positions_that_read_it():
    x = floats(1, 192, 40)
    x[0, 0, [0, -1]] = np.nan
    assert_same(run(fitted(stack()), x=x), run(stack(), x=x))


def test_sums_are_cut_only_where_the_gpu_has_room():
    def pieces(processors):
        products = [node for node in fitted(stack(), processors).graph if node.op_type == "MatMul"]
        return products[0].inputs[1].const_value.shape

    assert (pieces(8), pieces(132)) == ((192, 1152), (2, 96, 1152))


@pytest.mark.parametrize(("rows", "pads", "is_signal"), [(1, 0, True), (1, 1, False), (2, 0, False)])
def test_an_image_of_one_row_is_a_signal(rows, pads, is_signal):
    graph = f"g (float[n, 64, {rows}, length] x) => (y) {{ y = Conv <pads = [{pads}, 1, 0, 1]> (x, w) }}"
    model, x = parse(graph, w=floats(6, 64, 1, 3)), floats(2, 64, rows, 9)
    assert ("Conv" not in ops(fitted(model))) == is_signal
    assert_same(run(fitted(model), x=x), run(model, x=x))


def test_a_long_signal_keeps_its_convolutions():
    assert ops(fitted(stack(), length="4:2000:4000")).count("Conv") == 5


def test_kernels_of_one_tap_alone_stay():
    model = parse("g (float[1, 192, length] x) => (float[1, 192, length] y) { y = Conv(x, w) }", w=floats(192, 192, 1))
    assert ops(fitted(model)) == ["Conv"]


@pytest.mark.gpu
@needs_gpu
def test_the_engine_agrees_at_every_shape(tmp_path):
    trtc.compile(stack(), "native", dims={"length": "4:100:200"}).save(tmp_path / "out")
    build_folder(tmp_path / "out")
    engine = trtc.load(tmp_path / "out", "tensorrt")
    for batch, length in SHAPES:
        x = floats(batch, 192, length)
        assert_same([engine.run({"x": x})["y"]], run(stack(), x=x))
