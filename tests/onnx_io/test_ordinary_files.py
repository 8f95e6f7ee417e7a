"""Files that other tools write and read every day are not refused."""

import subprocess
import sys
import time

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import assert_runs_alike, floats, parse, saved_and_loaded, verified
from trtc.onnx_io.external import external_tensors
from trtc.onnx_io.load import load
from trtc.onnx_io.save import to_proto

LINEAR = "g (float[n,80] x) => (float[n,80] y) { m = MatMul(x, w)  y = Add(m, b) }"


def linear():
    return parse(LINEAR, w=floats(80, 80), b=floats(80))


def save_apart(model, path, **options):
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, **options)


@pytest.fixture(params=["", "onnx"])
def snapshot(tmp_path, request):
    """A model as Hugging Face's cache holds it, at the top of a snapshot or in a folder of it."""
    folder, blobs = tmp_path / "snapshots" / "revision" / request.param, tmp_path / "blobs"
    folder.mkdir(parents=True)
    blobs.mkdir()
    save_apart(linear(), folder / "model.onnx", location="model.onnx_data")
    for name, blob in {"model.onnx": "1a", "model.onnx_data": "2b"}.items():
        (folder / name).rename(blobs / blob)
        (folder / name).symlink_to("../" * len(folder.relative_to(tmp_path).parts) + f"blobs/{blob}")
    return folder / "model.onnx"


def test_a_snapshot_of_the_hugging_face_cache_compiles(snapshot, tmp_path):
    assert_runs_alike(linear(), saved_and_loaded(verified(snapshot), tmp_path), x=floats(2, 80))


@pytest.mark.parametrize("place", ["elsewhere", "other/blobs/2b", "blobs/within/2b", "snapshots/2b"])
@pytest.mark.parametrize("link", ["data", "blob"])
def test_a_link_to_any_other_place_is_refused(snapshot, tmp_path, place, link):
    data, blob = snapshot.with_name("model.onnx_data"), tmp_path / "blobs" / "2b"
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    blob.rename(tmp_path / place)
    if link == "data":
        data.unlink()
    (data if link == "data" else blob).symlink_to(tmp_path / place)
    with pytest.raises(trtc.UsageError, match="leads out of its folder"):
        trtc.check(snapshot, "orin")


def test_a_snapshot_cannot_name_a_blob_that_it_has_no_link_to(snapshot, tmp_path):
    model = onnx.load(snapshot, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(snapshot.with_name("model.onnx_data").readlink())
    (tmp_path / "blobs" / "1a").write_bytes(model.SerializeToString())
    with pytest.raises(trtc.UsageError, match="leads out of its folder"):
        trtc.check(snapshot, "orin")


@pytest.mark.skipif(sys.platform == "win32", reason="uses resource limits")
@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize(("width", "model"), [(8, "path"), (5000, "path"), (5000, "ir.load(path)")])
def test_more_external_tensors_than_files_may_be_open(tmp_path, one_file, width, model):
    count = 300
    steps = " ".join(f"a{i} = Add(x{i}, w{i})  x{i + 1} = Sin(a{i})" for i in range(count))
    weights = {f"w{i}": floats(width, seed=i) / 100 for i in range(count)}
    original = parse(f"g (float[{width}] x0) => (float[{width}] x{count}) {{ {steps} }}", **weights)
    save_apart(
        onnx.load_from_string(original.SerializeToString()), tmp_path / "m.onnx", all_tensors_to_one_file=one_file
    )
    script = f"""
import resource, trtc, onnx_ir as ir
from trtc.onnx_io.load import load
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
path = {str(tmp_path / "m.onnx")!r}
held = [each.const_value.numpy() for each in load({model}).model.graph.initializers.values()]
assert trtc.compile({model}, "orin").save("out").verification.verified"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_runs_alike(original, trtc.load(tmp_path / "out", "onnxruntime"), x0=floats(width))


@pytest.mark.parametrize(
    "dtype", [ir.DataType.INT4, ir.DataType.BFLOAT16, ir.DataType.BOOL, ir.DataType.INT64], ids=str
)
@pytest.mark.parametrize("size", [0, 3, 9001])
def test_external_tensors_of_any_type_and_size_are_read(tmp_path, dtype, size):
    array = (np.arange(size) % 7 - 3).astype(dtype.numpy())
    model = ir.from_proto(parse("g (float x) => (float y) { y = Neg(x) }", first=floats(3), w=array))
    ir.save(model, tmp_path / "m.onnx", external_data="data", size_threshold_bytes=-1)
    source = load(tmp_path / "m.onnx").model
    assert len(external_tensors(source)) == 2
    for each in (source, ir.from_proto(to_proto(source))):
        read = each.graph.initializers["w"].const_value.numpy()
        assert read.dtype == array.dtype and read.tolist() == array.tolist()


def test_a_model_in_memory_keeps_its_own_external_tensors(tmp_path):
    save_apart(linear(), tmp_path / "m.onnx")
    model = ir.load(tmp_path / "m.onnx")
    before = external_tensors(model)
    verified(model)
    assert [*map(id, external_tensors(model))] == [*map(id, before)]


TYPED = parse(
    """g (float[n,2] x, int64[n,2] ids, int32[n,2] at, bool[n,2] mask) => (float[n,2] y) {
        a = Cast<to=1>(ids)  b = Cast<to=1>(at)  s = Add(a, b)  y = Where(mask, x, s) }"""
)
FEED = {"x": np.array([[0.1, 2]]), "ids": np.int32([[1, 2]]), "at": np.int64([[3, 4]]), "mask": np.int64([[0, 1]])}


@pytest.mark.parametrize("change", [{}, {"x": np.array([[1, 2]], ">f4")}, {"x": np.uint8([[1, 2]])}])
def test_inputs_to_verify_with_may_have_other_types(change):
    assert "1 given" in verified(TYPED, inputs=FEED | change).manifest.verification.detail


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x", [[1e300, 0]], '"x" is float64, and the model takes float32'),
        ("x", [["a", "b"]], "the model takes float32"),
        ("ids", [[0.5, 1]], '"ids" is float64, and the model takes int64'),
        ("at", [[2**40, 1]], '"at" is int64, and the model takes int32'),
        ("mask", [[2, 1]], "the model takes bool"),
        ("x", [1.0, 2], r'"x" has shape \[2\], and must be \[n, 2\]'),
        ("x", [[1.0, 2, 3]], r'"x" has shape \[1, 3\]'),
    ],
)
def test_inputs_that_do_not_fit_are_refused_by_name(name, array, message):
    with pytest.raises(trtc.UsageError, match=message):
        trtc.compile(TYPED, "rtx", inputs=FEED | {name: np.array(array)})


@pytest.mark.parametrize("op", ["Sum", "Max"])
def test_hundreds_of_operands_with_unnamed_batches_are_checked_quickly(op):
    names = [f"x{i}" for i in range(400)]
    inputs = ", ".join(f"float[?,4] {name}" for name in names)
    start = time.process_time()
    (batch,) = trtc.check(parse(f"g ({inputs}) => (float[] y) {{ y = {op}({', '.join(names)}) }}"), "orin").dimensions
    assert len(batch.linked) == 399 and time.process_time() - start < 10
