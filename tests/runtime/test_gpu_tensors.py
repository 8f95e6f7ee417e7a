"""Tensors that stay on the GPU: on the stand-in, and on a real one with PyTorch and CuPy where they are installed."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import trtc
from fake_gpu import FakeLibrary, load_on_fake_gpu
from support import assert_same, floats, needs_gpu, parse, run
from trtc.backend.tensorrt import build_folder
from trtc.errors import UsageError
from trtc.runtime.device_array import DeviceArray

SIZES = {"dims": {"n": "1:4:600"}}
MODELS = {
    "negate": ("(float[n] x) => (float[n] y) { y = Neg(x) }", SIZES),
    "static": ("(float[4] x) => (float[4] y) { y = Neg(x) }", {}),
    "square": ("(int64[n] x) => (int64[n] y) { y = Mul(x, x) }", SIZES),
    "half": (
        "(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }",
        {**SIZES, "precision": "fp16", "fp16_nodes": "MatMul"},
    ),
    "nonzero": ("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }", SIZES),
    "double": ("(double[n] x) => (double[n] y) { y = Neg(x) }", SIZES),
}
on_gpu = [pytest.mark.gpu, needs_gpu]


def original(name):
    return parse(f"g {MODELS[name][0]}", 17, w=floats(8, 8))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def compiled(name, target="orin"):
        folder = tmp_path_factory.mktemp(name)
        trtc.compile(original(name), target, verify=False, **MODELS[name][1]).save(folder)
        if target == "native":
            build_folder(folder, in_process=True)
        return folder

    return compiled


@pytest.fixture(
    params=["fake_gpu", "fake_jetson", pytest.param("tensorrt", marks=on_gpu), pytest.param("mapped", marks=on_gpu)]
)
def load(request, folder_of):
    def loaded(name):
        if request.param.startswith("fake"):
            api = FakeLibrary((8, 5), request.param == "fake_jetson")
            return load_on_fake_gpu(folder_of(name), api, data_dependent=["y"] * (name == "nonzero"))
        model = trtc.load(folder_of(name, "native"), "tensorrt")
        model.runners[0].stream.cuda.shares_memory |= request.param == "mapped"  # a discrete GPU can map memory too
        return model

    return loaded


@pytest.fixture
def fake(folder_of):
    def loaded(name, version=(8, 5), is_integrated=False, **options):
        api = FakeLibrary(version, is_integrated)
        return load_on_fake_gpu(folder_of(name), api, **options), api

    return loaded


def uploaded(model, array):
    (there := DeviceArray.empty(model.runners[0].stream.cuda, array.shape, array.dtype)).write(array)
    return there


def by_interface(there, **changes):
    return SimpleNamespace(__cuda_array_interface__=there.__cuda_array_interface__ | changes, kept=there)


def by_dlpack(there):
    return SimpleNamespace(__dlpack__=there.__dlpack__, __dlpack_device__=there.__dlpack_device__)


def example(name, size, seed=0):
    x = floats(*((size, 8) if name == "half" else (size,)), seed=seed)
    return {"square": np.int64(x * 99), "nonzero": np.float32(x > 0), "double": np.float64(x)}.get(name, x)


@pytest.mark.parametrize("name", ["negate", "square", "half", "nonzero", "double"])
def test_results_stay_on_the_device_and_later_calls_leave_them_alone(load, name):
    model, inputs = (
        load(name),
        [example(name, size, seed) for seed, size in enumerate([4, 4, 4, 4, 600, 4, 600, 4, 600])],
    )
    wrappers = [by_interface, by_dlpack, lambda there: there] * 3
    results = [model.run({"x": wrap(uploaded(model, x))})["y"] for x, wrap in zip(inputs, wrappers)]
    for x, y in zip(inputs, results):
        assert isinstance(y, DeviceArray)
        assert_same([np.asarray(y), model.run({"x": x})["y"]], run(original(name), x=x) * 2, 2e-3 * (name == "half"))


@pytest.mark.parametrize("name", ["negate", "square"])
def test_outputs_go_where_the_caller_says(load, name):
    model, x = load(name), example(name, 5)
    there, y = uploaded(model, x), uploaded(model, np.zeros_like(x))
    for seed in range(4):
        there.write(x := example(name, 5, seed))
        out = {"y": by_interface(y)}
        assert model.run({"x": there if seed else x}, out=out)["y"] is out["y"]
        assert_same([np.asarray(y)], run(original(name), x=x))


@pytest.mark.parametrize(
    ("name", "bad"), [("square", 70_000), ("square", 2**32 + 1), ("half", 1e9), ("half", -np.inf), ("double", 1e300)]
)
def test_values_are_refused_as_on_the_host(load, name, bad):
    model, x = load(name), example(name, 300)
    x.flat[-1] = bad
    with pytest.raises(UsageError) as on_host:
        model.run({"x": x})
    for _ in range(2):
        with pytest.raises(UsageError) as on_device:
            model.run({"x": uploaded(model, x)})
        assert str(on_device.value) == str(on_host.value)
        model.run({"x": uploaded(model, example(name, 300))})


def test_a_large_host_array_is_checked_on_the_device(load, monkeypatch):
    model, x = load("half"), example("half", 40)
    (bad := x.copy()).flat[-1] = 1e9
    with pytest.raises(UsageError) as on_host:
        model.run({"x": bad})
    monkeypatch.setattr("trtc.runtime.device_executor._FEWEST_FOR_KERNEL", x.size)
    for options in ({}, {}, {}, {"stream": 0}):
        with pytest.raises(UsageError) as on_device:
            model.run({"x": bad}, **options)
        assert str(on_device.value) == str(on_host.value)
    monkeypatch.setattr("trtc.runtime.ranges.outside", None)
    assert_same([model.run({"x": x})["y"]], run(original("half"), x=x), 2e-3)


def test_nan_passes_as_on_the_host(load):
    model, x = load("half"), example("half", 2)
    x[0, 0] = np.nan
    assert np.isnan(np.asarray(model.run({"x": uploaded(model, x)})["y"])).sum() == 8


def test_a_call_that_does_not_wait_reports_later(load):
    model, x = load("half"), example("half", 2)
    good, bad = uploaded(model, x), uploaded(model, x * 1e9)
    assert_same([np.asarray(model.run({"x": good}, wait=False)["y"])], run(original("half"), x=x), 2e-3)
    for notice in (model.wait, lambda: model.run({"x": x})):
        model.run({"x": bad}, wait=False)
        with pytest.raises(UsageError, match='did not wait has wrong results, as its input "x" was not from'):
            notice()
    model.wait()


def test_threads_run_side_by_side(fake):
    model, api = fake("negate", (10, 3), contexts=2)
    meeting, launch = threading.Barrier(2, timeout=20), api.cuda.cuStreamSynchronize
    one_at_a_time = threading.Lock()

    def wait_for_the_other(stream):
        meeting.wait()
        with one_at_a_time:
            return launch(stream)

    api.cuda.cuStreamSynchronize = wait_for_the_other
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda seed: model.run({"x": floats(4, seed=seed)})["y"], range(2)))
    assert_same(found, [-floats(4, seed=seed) for seed in range(2)])


@pytest.mark.parametrize(
    ("name", "version", "copies"), [("negate", (8, 5), 2), ("static", (8, 5), 0), ("negate", (10, 3), 0)]
)
def test_contexts_share_the_weights_where_the_release_can(fake, name, version, copies):
    assert fake(name, version, contexts=3)[1].copies == copies


def calls_of(api, call):
    api.cuda.calls.clear()
    call()
    return list(api.cuda.calls)


def test_steady_tensors_are_never_copied_and_run_on_the_callers_stream(fake):
    model, api = fake("negate")
    feed, out = {"x": uploaded(model, floats(4))}, {"y": uploaded(model, floats(4))}
    seen = [
        calls_of(api, lambda: model.run(feed, out=out, stream=SimpleNamespace(cuda_stream=77), wait=False))
        for _ in range(3)
    ]
    assert seen == [["enqueue"], ["capture", "enqueue", "launch"], ["launch"]] and api.cuda.streams == [77, 77]


def test_tensors_that_move_still_replay_and_are_read_in_place_once_they_settle(fake):
    model, api = fake("negate")
    inputs = [uploaded(model, floats(4, seed=seed)) for seed in range(2)]
    seen = [calls_of(api, functools.partial(model.run, {"x": inputs[at]})) for at in [0, 1, 0, 1, *[0] * 20]]
    assert seen[3] == ["copy", "launch", "wait"] and seen[-1] == ["launch", "wait"]


def test_an_address_that_tensorrt_would_refuse_is_copied(load):
    model, x = load("negate"), floats(9)
    there = uploaded(model, x)
    shifted = by_interface(there, shape=(8,), data=(there.address + 4, False))
    assert_same([np.asarray(model.run({"x": shifted})["y"])], [-x[1:]])


def test_graphs_are_kept_for_several_recent_shapes(fake):
    model, api = fake("negate")
    seen = [calls_of(api, functools.partial(model.run, {"x": floats(size)})) for size in [1, 2, 3] * 4]
    assert seen[-3:] == [["launch", "wait"]] * 3
    for size in range(4, 40):
        assert_same([model.run({"x": floats(size)})["y"]], [-floats(size)])
    assert api.copies == 2


def test_a_jetson_copies_nothing(fake):
    model, api = fake("negate", is_integrated=True)
    assert not {"upload", "download"} & set(calls_of(api, lambda: model.run({"x": floats(4)})))


def test_the_writer_of_a_tensor_is_waited_for(fake):
    model, api = fake("negate")
    written_on_5 = by_interface(uploaded(model, floats(4)), stream=5)
    assert "stream 77 waits" in calls_of(api, lambda: model.run({"x": written_on_5}, stream=77))
    result = model.run({"x": written_on_5}, stream=5, wait=False)["y"]
    assert result.__cuda_array_interface__["stream"] == 5
    assert calls_of(api, lambda: result.__dlpack__(stream=9)) == ["stream 9 waits"]


def test_a_capsule_keeps_its_tensor_and_no_longer(fake):
    model, _ = fake("negate")
    result = model.run({"x": uploaded(model, floats(4))})["y"]
    memory, capsule = weakref.ref(result.owner), result.__dlpack__()
    del result
    gc.collect()
    assert memory() is not None
    del capsule
    assert memory() is None


def test_bad_tensors_are_named(fake, folder_of):
    model, api = fake("negate")
    x, y, elsewhere = (uploaded(model, floats(4)) for _ in range(3))
    api.cuda.ordinals[elsewhere.address] = 1
    for feed, options, message in [
        (by_interface(x, shape=(2,), strides=(8,)), {}, '"x" is not contiguous'),
        (by_interface(x, typestr="<i4"), {}, '"x" is int32, and must be float32'),
        (by_interface(x, shape=(2, 2)), {}, r'"x" has shape \[2, 2\]'),
        (by_dlpack(elsewhere), {}, '"x" is on GPU 1'),
        (x, {"out": {"z": y}}, 'no output "z"'),
        (x, {"out": {"y": x}}, "shares its memory with an input"),
        (x, {"out": {"y": floats(4)}}, "must be a tensor on the GPU"),
        (x, {"out": {"y": by_interface(y, data=(y.address, True))}}, "that can be written"),
        (x, {"out": {"y": by_interface(y, shape=(3,))}}, r"has shape \[3\], and must be \[4\]"),
        (x, {"stream": "fast"}, "a stream is one of PyTorch or CuPy"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.run({"x": feed}, **options)
        assert_same([np.asarray(model.run({"x": x})["y"])], [-floats(4)])
    with pytest.raises(UsageError, match="this model runs on onnxruntime"):
        trtc.load(folder_of("negate"), "onnxruntime").run({"x": floats(4)}, stream=0)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", ["negate", "static"])
def test_threads_and_shapes_on_a_gpu(folder_of, name):
    model = trtc.load(folder_of(name, "native"), "tensorrt", contexts=3)
    inputs = [floats(4 if name == "static" else 1 + seed % 3, seed=seed) for seed in range(300)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda x: model.run({"x": x})["y"], inputs)), [-x for x in inputs])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("name", ["negate", "square"])
def test_tensors_of_other_libraries(folder_of, library, name):
    xp, model = pytest.importorskip(library), trtc.load(folder_of(name, "native"), "tensorrt")
    upload = (lambda x: xp.as_tensor(x, device="cuda")) if library == "torch" else xp.asarray
    download = (lambda x: x.cpu().numpy()) if library == "torch" else xp.asnumpy
    stream = xp.cuda.Stream()
    for seed in range(4):
        expected = run(original(name), x=(x := example(name, 5, seed)))
        result = model.run({"x": upload(x)})["y"]
        assert_same([download(xp.from_dlpack(result)), download(upload(result))], expected * 2)
        with xp.cuda.stream(stream) if library == "torch" else stream:
            there, y = upload(x), upload(np.zeros_like(x))
            model.run({"x": there}, out={"y": y}, stream=stream, wait=False)
            assert_same([download(y)], expected)
    model.wait()
