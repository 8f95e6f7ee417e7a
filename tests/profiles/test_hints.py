"""Default ranges from what the file and its neighbours say, and the memory that a profile needs."""

import json

import onnx
import pytest

import trtc
from support import floats, parse

IMAGE = "g (float[batch, 3, p, q] x) => (float[] y) { y = Relu(x) }"
DECODER = (
    "g (int64[1, sequence] ids, float[1, 2, past, 4] cache) => (int64[] y, float[] z) { y = Neg(ids) z = Relu(cache) }"
)


def ranges(model):
    return {each.name: each.range for each in trtc.check(model, "rtx").dimensions}


def beside(folder, graph, name, content):
    (folder / "onnx").mkdir()
    onnx.save(parse(graph), folder / "onnx/model.onnx")
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return ranges(folder / "onnx/model.onnx")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("preprocessor_config.json", {"size": {"height": 440, "width": 2048}}, (440, 2048)),
        ("onnx/preprocessor_config.json", {"size": {"shortest_edge": 438}, "crop_size": 384}, (384, 384)),
        ("preprocessor_config.json", {"size": 512, "crop_size": 384, "do_center_crop": False}, (512, 512)),
        ("config.json", {"image_size": [96, 128]}, (96, 128)),
        ("config.json", {"image_size": {"height": -1}}, (224, 224)),
        ("config.json", "{ damaged", (224, 224)),
    ],
)
def test_images_are_tuned_for_the_size_beside_them(tmp_path, name, content, expected):
    found = beside(tmp_path, IMAGE, name, content)
    assert (found["p"].opt, found["q"].opt) == expected


def test_a_detector_and_its_metadata():
    model = parse(IMAGE.replace("y", "boxes"))
    assert ranges(model)["p"].opt == 640
    onnx.helper.set_model_props(model, {"imgsz": "[384, 672]"})
    assert (ranges(model)["p"].opt, ranges(model)["q"].opt) == (384, 672)


def test_tokens_end_at_the_last_position(tmp_path):
    found = beside(tmp_path, DECODER, "config.json", {"n_positions": 256})
    assert (found["sequence"].max, found["past"].max) == (256, 255)
    graph = "g (int64[1, sequence] position_ids, float[1, 2, past, 4] cache) => (float[] y, float[] z) { y = Gather(table, position_ids) z = Relu(cache) }"
    assert ranges(parse(graph, table=floats(1024, 4)))["past"].max == 1023


@pytest.mark.parametrize(("declared", "most"), [("[n, 4] points", 262144), ("[1, num_points, 2] points", 4096)])
def test_a_cloud_has_more_points_than_a_prompt(declared, most):
    (found,) = ranges(parse(f"g (float{declared}) => (float[] y) {{ y = Relu(points) }}")).values()
    assert found.max == most


def test_memory_counts_what_is_alive_at_the_largest_shape():
    graph = "g (float[n, 10] x) => (float[n, 10] y) { a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }"
    model = parse(graph, u=floats(10, 100), v=floats(100, 50), w=floats(50, 10))
    memory = trtc.check(model, "rtx", dims={"n": "1:1000"}).memory
    assert (memory.weights, memory.tensors) == (4 * 6500, 4 * 1000 * (10 + 100 + 50))


@pytest.mark.parametrize(
    ("declared", "usual"),
    [
        ("[1, 4, height, width] sample", [1, 4, 64, 64]),
        ("[1, 3, height, width] sample", [1, 3, 224, 224]),
        ("[1, num_points, 2] point_coords", [1, 2, 2]),
        ("[1, m, 2] keypoints", [1, 256, 2]),
    ],
)
def test_latents_and_prompts_are_tuned_for_their_own_sizes(declared, usual):
    model = parse(f"g (float{declared}) => (y) {{ y = Neg({declared.split()[-1]}) }}")
    assert trtc.compile(model, "orin", verify=False).manifest.stages[0].inputs[0].opt == usual
