"""`--batch`: a fixed batch becomes free, and gives what stacked runs of the original give."""

import numpy as np
import onnx
import pytest
from window_attention import swin

import trtc
from support import assert_same, corpus_cases, floats, needs_gpu, parse, run
from trtc.backend.tensorrt import build_folder
from trtc.batch.rebuild import BatchRefused
from trtc.cli import main


def assert_stacks(model, exported, shapes, axes=None, target="orin", batches=(1, 3, 8)):
    """`shapes` has each input's shape, with None for the batch. `axes` has the batch axis of each output."""
    result = trtc.compile(model, target, batch="1:4:8")
    assert f"stacked batch-{exported} runs" in result.manifest.verification.detail
    for batch in batches:
        feed = {
            name: floats(*(batch if size is None else size for size in shape), seed=seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        # Each sample fills a whole batch of the original, so that nothing here assumes that they stay apart.
        runs = [
            run(
                model,
                **{
                    k: x.take([i] * exported, shapes[k].index(None)) if None in shapes[k] else x
                    for k, x in feed.items()
                },
            )
            for i in range(batch)
        ]
        expected = [
            np.concatenate([np.split(each, exported, axis)[0] for each in outputs], axis)
            for outputs, axis in zip(zip(*runs), axes or [0] * len(runs[0]))
        ]
        assert_same(run(result.model, **feed), expected)
    return result


def builds_on_rtx(model, folder):
    pytest.importorskip("tensorrt_rtx")
    trtc.compile(model, "rtx", batch="1:4:8", verify=False).save(folder)
    return all(build_folder(folder, parser=parser, in_process=True).stages[0].engine for parser in (False, True))


@pytest.mark.parametrize("exported", [1, 2])
def test_shifted_window_attention(exported):
    assert_stacks(swin(exported), exported, {"image": (None, 3, 16, 16)})


def test_window_attention_builds(tmp_path):
    assert builds_on_rtx(swin(1), tmp_path / "out")


@pytest.mark.parametrize(
    "case", corpus_cases("models", ["vit-fixed-batch", "shufflenet-fixed-batch", "yolo-fixed-batch"])
)
def test_exported_models(case):
    model = onnx.load(case / "model.onnx")
    (image,) = model.graph.input
    assert_stacks(model, 1, {image.name: (None, *(dim.dim_value for dim in image.type.tensor_type.shape.dim[1:]))})


# Each is a body that computes y from x[N, 4, 6], and its constants for an export at batch n.
IDIOMS = {
    "class token by Expand": lambda n: (
        "t = Expand(token, size) y = Concat<axis = 1>(t, x)",
        {"token": floats(1, 1, 6), "size": [n, 1, 6]},
    ),
    "class token baked in": lambda n: ("y = Concat<axis = 1>(t, x)", {"t": floats(1, 1, 6).repeat(n, 0)}),
    "table too large to fold": lambda n: (
        "t = Tile(table, repeats) y = MatMul(x, t)",
        {"table": floats(1, 6, 900), "repeats": [n, 1, 1]},
    ),
    "batch merged with heads": lambda n: (
        "h = Reshape(x, heads) m = Add(h, mask) s = Softmax(m) y = Reshape(s, back)",
        {"heads": [n * 2, 2, 6], "mask": np.tile(floats(2, 2, 6), (n, 1, 1)), "back": [n, 24]},
    ),
    "batch merged with time": lambda n: (
        "t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, rows) g = Gemm(r, w) u = Reshape(g, back)"
        " y = Transpose<perm = [1, 0, 2]>(u)",
        {"rows": [4 * n, 6], "w": floats(6, 5), "back": [4, n, 5]},
    ),
    "flattened with -1": lambda n: ("f = Reshape(x, flat) y = MatMul(f, w)", {"flat": [n, -1], "w": floats(24, 2)}),
    "Expand of the samples": lambda n: (
        "u = Unsqueeze(x, one) y = Expand(u, size)",
        {"one": [1], "size": [n, 3, 4, 6]},
    ),
    "Resize to sizes": lambda n: ('y = Resize<mode = "linear">(x, , , sizes)', {"sizes": [n, 4, 9]}),
    "Slice that names the batch": lambda n: ("y = Slice(x, starts, ends)", {"starts": [0, 1], "ends": [n, 3]}),
    "sizes used as numbers": lambda n: ("s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)", {}),
    "strided view": lambda n: (
        "f = Reshape(x, flat) y = Gather(f, at)",
        {"flat": [-1], "at": np.arange(n)[:, None] * 24 + [0, 7, 23]},
    ),
    "GatherND by sample": lambda n: (
        "y = GatherND(x, at)",
        {"at": [[[sample, 3], [sample, -4]] for sample in range(n)]},
    ),
    "boolean mask": lambda n: (
        "m = Less(x, zero) nz = NonZero(m) at = Transpose(nz) picked = GatherND(x, at) e = Exp(picked)"
        " y = ScatterND(x, at, e)",
        {"zero": np.float32(0)},
    ),
    "recurrent state": lambda n: (
        "t = Transpose<perm = [1, 0, 2]>(x) s, h = GRU<hidden_size = 2>(t, w, r, , , start)"
        " y = Transpose<perm = [1, 0, 2]>(h)",
        {"w": floats(1, 6, 6), "r": floats(1, 6, 2), "start": floats(1, 1, 2).repeat(n, 1)},
    ),
    "Einsum": lambda n: ('y = Einsum<equation = "bic,bjc->bij">(x, x)', {}),
}


def idiom(n, body, constants):
    return parse(f"g (float[{n}, 4, 6] x) => (float[] y) {{ {body} }}", **constants)


@pytest.mark.parametrize("exported", [1, 3])
@pytest.mark.parametrize("name", IDIOMS)
def test_baked_constants_are_repaired(name, exported):
    assert_stacks(idiom(exported, *IDIOMS[name](exported)), exported, {"x": (None, 4, 6)}, batches=(1, 8))


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("s = Squeeze(x, zero) m = Softmax(s) y = Unsqueeze(m, zero)", {"zero": [0]}),
        ("s = Gather(x, first) y = Relu(s)", {"first": 0}),
        ("y = Add(x, table)", {"table": floats(5, 1, 6)}),
        ("a = Unsqueeze(x, zero) y = Concat<axis = 0>(a, a)", {"zero": [0]}),
        ("t = Reshape(x, by_time) s = GRU<hidden_size = 2>(t, w, r) y = Reshape(s, back)",
         {"by_time": [4, 1, 6], "w": floats(1, 6, 6), "r": floats(1, 6, 2), "back": [1, 8]}),
    ],
    ids=["squeezed away", "x[0]", "broadcast against rows", "stacked", "moved by a reshape"],
)  # fmt: skip
def test_a_batch_of_one_may_lose_its_axis(body, constants):
    model = idiom(1, body, constants)
    axis = 1 if "Concat" in body else 0
    assert_stacks(model, 1, {"x": (None, 4, 6)}, [axis], batches=(1, 3))


@pytest.mark.parametrize(
    "body",
    [
        "f = Reshape(x, rows) y = Gather(f, best)",
        "back = Sub(best, four) y = Gather<axis = 1>(x, back)",
        "pair = Concat<axis = 1>(origin, best) y = GatherND(x, pair)",
        "pair = Concat<axis = 1>(origin, best) y = ScatterND(x, pair, row)",
        "pair = Concat<axis = 1>(last, best) u = ReduceMax<keepdims = 0>(x, one) y = ScatterND(table, pair, u)",
    ],
)
def test_indices_computed_from_a_sample_stay_within_it(body):
    constants = {"rows": [4, 6], "four": 4, "origin": [[0]], "last": [[-1]], "one": [1], "two": [2]}
    best = "score = ReduceSum<keepdims = 0>(x, two) best = ArgMax<axis = 1>(score) "
    model = idiom(1, best + body, {**constants, "row": floats(1, 6), "table": floats(1, 4, 6)})
    assert_stacks(model, 1, {"x": (None, 4, 6)}, batches=(1, 8))


def test_inputs_without_the_batch_are_shared_and_a_state_is_not():
    model = parse(
        """g (float[1, 4, 6] x, float[6] gain, float[1] level, float[2, 1, 6] state) => (float[] y, float[] next) {
            a = Mul(x, gain)
            y = Add(a, level)
            last = ReduceMax<keepdims = 0>(y, one)
            next = Add(state, last)
        }""",
        one=[1],
    )
    result = assert_stacks(model, 1, {"x": (None, 4, 6), "gain": (6,), "level": (None,), "state": (2, None, 6)}, [0, 1])
    assert [each.shape for each in result.manifest.inputs] == [["batch", 4, 6], [6], ["batch"], [2, "batch", 6]]
    assert result.manifest.preconditions == ['all samples share the input "gain"']


@pytest.mark.parametrize("steps", [5, "steps"])
def test_time_may_come_before_the_batch(steps):
    model = parse(
        f"g (float[{steps}, 1, 6] x) => (float[] y) {{ all, y = GRU<hidden_size = 2>(x, w, r) }}",
        w=floats(1, 6, 6),
        r=floats(1, 6, 2),
    )
    assert_stacks(model, 1, {"x": (5, None, 6)}, [1])


def test_other_dimensions_stay_free():
    model = parse(
        """g (float[1, 2, height, width] x) => (float[] y) {
            size = Shape(x)
            flat = Reshape(x, rows)
            soft = Softmax(flat)
            y = Reshape(soft, size)
        }""",
        rows=[1, 2, -1],
    )
    assert_stacks(model, 1, {"x": (None, 2, 5, 7)})
    result = trtc.compile(model, "orin", batch=(1, 2, 4), max_shapes="x:4x2x16x32")
    assert result.manifest.stages[0].inputs[0].max == [4, 2, 16, 32]


def test_a_batch_that_was_only_relabelled_is_repaired():
    model = parse("g (float[batch, 4, 6] x) => (float[] y) { y = Reshape(x, flat) }", flat=[1, 24])
    assert_stacks(model, 1, {"x": (None, 4, 6)})


@pytest.mark.parametrize("exported", [1, 2])
@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("culprit = ReduceMean(x, zero) y = Sub(x, culprit)", "ReduceMean"),
        ("culprit = ReduceMax(x) y = Div(x, culprit)", "ReduceMax"),
        ("culprit = Softmax<axis = 0>(x) y = Relu(culprit)", "Softmax"),
        ("culprit = Concat<axis = 0>(x, x) y = Relu(culprit)", "Concat"),
        ("f = Flatten(x) t = Transpose(f) culprit = MatMul(f, t) y = Relu(culprit)", "MatMul"),
        ("f = Reshape(x, flat) culprit = Softmax(f) y = Relu(culprit)", "Softmax"),
        ("culprit = NonZero(x) y = Cast<to = 1>(culprit)", "NonZero"),
        ("culprit = RandomNormalLike(x) y = Add(x, culprit)", "RandomNormalLike"),
    ],
)
def test_interacting_samples_are_refused_by_node(body, op, exported):
    with pytest.raises(BatchRefused, match=f'at {op} "culprit"'):
        trtc.compile(idiom(exported, body, {"zero": [0], "flat": [-1]}), "orin", batch="1:4:8")


@pytest.mark.parametrize(
    ("body", "constants", "reason"),
    [
        ("y = Add(x, w)", {"w": floats(2, 1, 6)}, "may differ among the 2 samples"),
        ("y = Gather(x, w)", {"w": [1, 0]}, "samples would interact"),
        ("y = Reshape(x, w)", {"w": [3, 16]}, "no dimension that can be the batch"),
    ],
)
def test_an_export_that_tells_its_samples_apart_is_refused(body, constants, reason):
    with pytest.raises(BatchRefused, match=reason):
        trtc.compile(idiom(2, body, constants), "orin", batch="1:4:8")


def test_a_free_batch_is_found_without_names():
    model = parse(
        """g (float[?, 3, ?, ?] image, float[?] scale, float[boxes, 4] rois) => (float[] y, float[] z) {
            s = Unsqueeze(scale, axes)
            y = Mul(image, s)
            z = Relu(rois)
        }""",
        axes=[1, 2, 3],
    )
    image, scale, rois = trtc.compile(model, "orin", batch="2:3:5").manifest.stages[0].inputs
    assert [(each.min[0], each.opt[0], each.max[0]) for each in (image, scale)] == [(2, 3, 5)] * 2
    assert rois.min == [1, 4]


def test_one_size_and_given_inputs():
    model = idiom(2, *IDIOMS["class token by Expand"](2))
    result = trtc.compile(model, "orin", batch=5, inputs={"x": floats(5, 4, 6)})
    assert result.manifest.outputs[0].shape == [5, 5, 6]
    assert "1 given" in result.manifest.verification.detail


def test_command_line(tmp_path, capsys):
    path, out = tmp_path / "m.onnx", tmp_path / "out"
    onnx.save(swin(1), path)
    command = ["compile", str(path), "-t", "orin", "--emit", "onnx", "-o", str(out)]
    assert main([*command, "--max-shapes", "image:8x3x16x16"]) == 2
    assert "--batch MIN:OPT:MAX makes a fixed batch dynamic" in capsys.readouterr().err
    assert main([*command, "--batch", "0:4:8"]) == 2
    assert main([*command, "--batch", "1:4:8"]) == 0
    assert trtc.load(out, "onnxruntime").run({"image": floats(7, 3, 16, 16)})["logits"].shape == (7, 5)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("parser", [False, True])
def test_an_engine_with_two_profiles_matches_stacked_runs(parser, tmp_path):
    model = swin(1)
    trtc.compile(model, "native", profiles=[{"batch": 1}, {"batch": "2:4:8"}]).save(tmp_path / "out")
    build_folder(tmp_path / "out", parser=parser)
    engine = trtc.load(tmp_path / "out", "tensorrt")
    for batch in (1, 3, 3, 3, 8, 1):
        images = floats(batch, 3, 16, 16)
        expected = np.concatenate([run(model, image=image[None])[0] for image in images])
        assert_same([engine.run({"image": images})["logits"]], [expected], tolerance=1e-4)


@pytest.mark.gpu
@needs_gpu
def test_each_profile_of_an_engine_has_its_own_range_for_a_shape_tensor(tmp_path):
    model = parse(
        """g (int32[batch, 1] x, int32 n) => (int32[batch, ?] y) <int32 zero = {0}, int32 one = {1}> {
            steps = Range(zero, n, one)
            y = Add(x, steps)
        }"""
    )
    profiles = [{"batch": 1, "max_shapes": {"n": [4]}}, {"batch": "2:4:8", "max_shapes": {"n": [16]}}]
    trtc.compile(model, "native", profiles=profiles).save(tmp_path / "out")
    build_folder(tmp_path / "out")
    engine = trtc.load(tmp_path / "out", "tensorrt")
    for batch, n in ((1, 3), (3, 9), (3, 9), (3, 9), (3, 16), (1, 4)):
        x = np.arange(batch, dtype=np.int32)[:, None]
        assert engine.run({"x": x, "n": np.int32(n)})["y"].tolist() == (x + np.arange(n)).tolist()


def test_a_matrix_product_broadcasts_an_operand_that_lost_its_batch_axis():
    graph = """g (float[1, 2, 3, 4] q, float[1, 2, 4, 5] k) => (float[1, 2, 3, 5] y) <int64[3] heads = {2, 4, 5}> {
        merged = Reshape(k, heads)  y = MatMul(q, merged) }"""
    result = trtc.compile(parse(graph), "orin", batch="1:2:4")
    assert result.manifest.verification.verified and result.manifest.outputs[0].shape == ["batch", 2, 3, 5]
