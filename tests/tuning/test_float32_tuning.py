"""Conv as MatMul and split-K, which a build tries in float32 on TensorRT 8.5."""

import numpy as np
import pytest

import trtc
from support import assert_same, floats, needs_gpu, ops, parse, run
from trtc.backend.tensorrt import build_folder
from tuning_support import tuned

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
    return tuned(model, processors, dims={"length": length}).model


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
    assert (matrices(fitted(stack(), 8))[0], matrices(fitted(stack(), 132))[0]) == ((192, 1152), (2, 96, 1152))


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


def transformer(weigh="Softmax", batch="batch", activate="Relu"):
    """Takes [batch, 192, length], as `stack` does."""
    graph = f"""g (float[{batch}, 192, length] x) => (float[{batch}, length, 192] y) {{
        tokens = Transpose <perm = [0, 2, 1]> (x)  q = MatMul(tokens, query)  scores = MatMul(q, x)
        shares = {weigh}(scores)  heard = MatMul(shares, tokens)
        out = MatMul(heard, output)  biased = Add(bias, out)  middle = Add(biased, tokens)
        wide = MatMul(middle, up)  active = {activate}(wide)
        joined = Add(active, wide)  narrow = MatMul(joined, down)  y = Add(middle, narrow)
    }}"""
    shapes = {"query": (192, 192), "output": (192, 192), "bias": (192,), "up": (192, 768), "down": (768, 192)}
    return parse(graph, **{name: floats(*shape, seed=seed) / 64 for seed, (name, shape) in enumerate(shapes.items())})


def matrices(model):
    weights = (node.inputs[1].const_value for node in model.graph if node.op_type == "MatMul")
    return [each.shape for each in weights if each is not None]


def test_the_products_after_an_attention_are_cut():
    result = fitted(transformer())
    assert matrices(result) == [(192, 192), (2, 96, 192), (2, 96, 768), (8, 96, 192)]
    for batch, length in SHAPES:
        x = floats(batch, 192, length)
        assert_same(run(result, x=x), run(transformer(), x=x))


def test_no_product_is_cut_beyond_a_layer_that_is_not_fused():
    pooled = transformer(activate="MaxPool <kernel_shape = [3], pads = [1, 1]>")
    assert matrices(fitted(pooled))[1:] == [(2, 96, 192), (2, 96, 768), (768, 192)]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        pytest.param(transformer("Sigmoid"), {}, id="no attention"),
        pytest.param(transformer(), {"processors": 4}, id="a full GPU"),
        pytest.param(transformer(), {"length": "1:1:200"}, id="one token"),
        pytest.param(transformer(batch=1), {"length": "100"}, id="fixed shapes"),
    ],
)
def test_other_products_stay_whole(model, settings):
    assert matrices(fitted(model, **settings)) == [(192, 192), (192, 192), (192, 768), (768, 192)]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("model", [stack, transformer])
def test_the_engine_agrees_at_every_shape(model, tmp_path):
    trtc.compile(model(), "native", dims={"length": "4:100:200"}).save(tmp_path / "out")
    assert not build_folder(tmp_path / "out").stages[0].repairs
    engine = trtc.load(tmp_path / "out", "tensorrt")
    for batch, length in SHAPES:
        x = floats(batch, 192, length)
        assert_same([engine.run({"x": x})["y"]], run(model(), x=x))
