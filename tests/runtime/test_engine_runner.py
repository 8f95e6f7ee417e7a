"""Binding, replay and allocation, on a stand-in for the GPU. test_runtime.py runs its tests there too."""

import functools
import gc

import numpy as np
import pytest

import trtc
from fake_gpu import KERNEL_TIME, FakeLibrary, load_on_fake_gpu
from support import assert_runs_alike, assert_same, floats, parse
from trtc.errors import TrtcError, UsageError
from trtc.runtime import Model
from trtc.runtime.cuda import Stream
from trtc.runtime.device_array import DeviceArray
from trtc.runtime.driver import Driver
from trtc.runtime.engine_runner import EngineRunner, load_on
from trtc.runtime.stages import FlagRaised, SizeOutOfRange

RANGE = "<int64 zero = {0}, int64 one = {1}, int64[1] last = {1}>"
LONG = {"dims": {"n": "0:4:5000"}}
MODELS = {
    "negate": ("(float[n] x) => (float[n] y) { y = Neg(x) }", LONG),
    "shift": ("(float[n] x, int64[1] k) => (float[n] y) { f = Cast<to=1>(k)  y = Add(x, f) }", LONG),
    "measure": ("(float[n] x) => (float[n] y, int64[1] size) { y = Neg(x)  size = Shape(x) }", LONG),
    "echo": ("(float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }", LONG),
    "nonzero": ("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }", LONG),
    "range": (
        f"(int64 count) => (int64[?] y) {RANGE} {{ y = Range(zero, count, one) }}",
        {"min_shapes": "count:0", "max_shapes": "count:300"},
    ),
    "profiles": (
        "(float[n] x) => (float[n] y) { y = Neg(x) }",
        {"profiles": [{"dims": {"n": "2:2:2"}}, {"dims": {"n": "1:4:8"}}]},
    ),
    "staged": (
        f"""(float[n] x, float[1] most) => (float[?, n] y) {RANGE} {{
            hidden = Exp(x)  peak = ReduceMax<keepdims=0>(hidden)  both = Min(peak, most)  whole = Cast<to=7>(both)
            count = Squeeze(whole)  steps = Range(zero, count, one)  times = Cast<to=1>(steps)
            column = Unsqueeze(times, last)  y = Mul(column, hidden) }}""",
        {"dims": {"n": "1:4:5000", "length": "1:4:16"}},
    ),
    "square": ("(int64[n] x) => (int64[n] y) { y = Mul(x, x) }", LONG),
    "elapsed": ("(double[n] t, double[n] start) => (double[n] y) { y = Sub(t, start) }", LONG),
    "elapsed_and_echo": ("(double[n] t, double[n] start) => (double[n] y, double[n] t) { y = Sub(t, start) }", LONG),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def compiled(name):
        (graph, settings), folder = MODELS[name], tmp_path_factory.mktemp(name)
        trtc.compile(parse(f"g {graph}"), "orin", verify=False, **settings).save(folder)
        return folder

    return compiled


class Rig:
    """One of `MODELS` on a device of its own."""

    def __init__(self, folder_of, name, version=(10, 3), **options):
        self.original, self.api = parse(f"g {MODELS[name][0]}"), FakeLibrary(version)
        self.model = load_on_fake_gpu(folder_of(name), self.api, **options)
        self.cuda, self.runner = self.api.cuda, self.model.runners[0]
        self.context = next(iter(self.api.engines.values())).contexts[0]
        self._runs = 0

    def run(self, size=None, **feed):
        """Compares with the original, on an `x` of this size that is new each time. Returns the calls made."""
        self._runs += 1
        self.cuda.calls.clear()
        feed |= {} if size is None else {"x": floats(size, seed=self._runs)}
        assert_runs_alike(self.original, self.model, **feed)
        return list(self.cuda.calls)

    def replays(self, *sizes):
        return ["launch" in self.run(size) for size in sizes]


@pytest.fixture
def rig(folder_of):
    return functools.partial(Rig, folder_of)


def test_the_second_run_of_a_shape_is_captured_and_later_ones_only_launch(rig):
    gpu = rig("negate")
    assert gpu.run(3) == ["malloc_host", "malloc_host", "malloc", "malloc", "upload", "enqueue", "download", "wait"]
    assert gpu.run(3) == ["capture", "upload", "enqueue", "download", "launch", "wait"]
    assert gpu.run(3) == ["launch", "wait"]


def test_a_graph_replays_only_while_the_shapes_are_unchanged(rig):
    assert rig("negate").replays(3, 3, 2, 3, 3, 0, 0, 3) == [False, True, False, False, True, False, True, False]


def test_nothing_is_captured_unless_the_user_the_build_and_the_release_allow_it(rig, folder_of):
    declined, unable, unbuilt = rig("negate", cuda_graphs=False), rig("negate"), rig("negate")
    unable.context.is_stream_capturable = lambda stream: False
    manifest = trtc.load(folder := folder_of("negate")).manifest
    runners = load_on(unbuilt.api, Stream(unbuilt.api.driver), [folder / "model.onnx"], manifest, True)
    unbuilt.model = Model(manifest, runners, "tensorrt")
    for gpu in (declined, unable, unbuilt):
        assert not any("capture" in gpu.run(3) for _ in range(3))


@pytest.mark.parametrize("cause", ["waits", "fault"])
def test_a_capture_that_fails_costs_no_answer_and_is_not_tried_again(rig, cause):
    gpu = rig("negate")
    gpu.run(3)
    setattr(gpu.context, cause, "it cannot be captured")
    calls = [call for size in (3, 3, 4, 4) for call in gpu.run(size)]
    assert (calls.count("capture"), calls.count("launch")) == (1, 0)


def test_buffers_grow_seldom_and_never_shrink(rig):
    gpu = rig("negate")
    growing = [call for size in range(50, 5000, 50) for call in gpu.run(size)]
    assert growing.count("malloc") == growing.count("malloc_host") <= 2 * 12
    assert len(gpu.cuda.device) == len(gpu.cuda.pinned) == 2
    assert not any("malloc" in gpu.run(size) for size in (1, 4950, 0))


def test_a_model_that_is_dropped_frees_its_memory(rig):
    gpu = rig("nonzero", data_dependent=["y"])
    gpu.run(3)
    cuda = gpu.cuda
    del gpu
    gc.collect()
    assert not cuda.device and not cuda.pinned


@pytest.mark.parametrize("version", [(8, 5), (10, 3)])
def test_profiles_are_switched(rig, version):
    gpu = rig("profiles", version)
    gpu.runner.engine.context_bytes = 1 << 30  # so that there is room for only one context
    seen = [(gpu.replays(size)[0], gpu.context.profile) for size in (2, 2, 5, 5, 2, 2, 8)]
    assert seen == [(False, 0), (True, 0), (False, 1), (True, 1), (False, 0), (True, 0), (False, 1)]


def test_the_same_shape_is_bound_again_in_another_profile(rig):
    gpu = rig("profiles")
    for seed, profile in enumerate([0, 0, 1, 1, 0]):
        x = floats(2, seed=seed)
        assert_same([gpu.runner.run({"x": x}, profile)["y"]], [-x])
        assert gpu.runner.replays == (seed in (1, 3))


@pytest.mark.parametrize("version", [(8, 5), (10, 3)])
def test_the_values_of_a_shape_tensor_are_part_of_the_binding(rig, version):
    gpu = rig("range", version)
    calls = [gpu.run(count=count) for count in (3, 3, 300, 300, 0, 3)]
    assert ["launch" in each for each in calls] == [False, True, False, True, False, False]
    assert not any("upload" in each for each in calls)


def test_an_output_that_is_a_shape_tensor_is_read_on_the_host(rig):
    assert rig("measure", on_host=["size"]).replays(3, 3, 3, 900, 900) == [False, True, True, False, True]


def test_a_shape_tensor_for_a_later_stage_comes_back_too(rig):
    gpu = rig("measure", on_host=["size"])
    (plan,) = gpu.api.engines
    found = EngineRunner(gpu.api, "first", plan, Stream(gpu.api.driver), results=(), cuda_graphs=False).run(
        {"x": floats(3)}
    )
    assert isinstance(found["y"], DeviceArray) and found["size"].tolist() == [3]


def test_an_output_whose_shape_depends_on_data_goes_through_the_allocator(rig):
    gpu = rig("nonzero", data_dependent=["y"])
    for size, count in [(900, 2), (900, 900), (900, 0), (900, 5), (3, 3), (5000, 5000)]:
        assert "capture" not in gpu.run(x=np.float32(np.arange(size) >= size - count))


def test_an_input_that_is_also_an_output(rig):
    gpu = rig("echo")
    assert gpu.replays(3, 3, 3, 900) == [False, True, True, False]
    assert gpu.context.addresses.keys() == {"__x", "x", "y"}


def test_tensors_stay_on_the_device_between_stages(rig):
    gpu = rig("staged", cuda_graphs=False)
    feed = {"x": floats(4) + 9, "most": np.float32([3])}
    gpu.run(**feed)
    first, second = ["upload", "upload", "enqueue", "download", "wait"], ["enqueue", "download", "wait"]
    assert gpu.run(**feed) == first + second  # the size comes back with the first stage, and `hidden` never does
    assert isinstance(gpu.runner.run(feed)["hidden"], DeviceArray)


def test_a_later_stage_follows_the_buffers_and_sizes_of_an_earlier_one(rig):
    gpu = rig("staged")
    steps = [(4, 3), (4, 3), (4, 5), (4, 5), (5000, 5), (4, 5), (4, 5)]
    calls = [gpu.run(x=floats(n, seed=seed) + 9, most=np.float32([k])) for seed, (n, k) in enumerate(steps)]
    assert [each.count("launch") for each in calls] == [0, 2, 1, 2, 0, 0, 2]


def on_device(cuda, array):
    (there := DeviceArray.empty(Driver(cuda), array.shape, array.dtype)).write(array)
    return there


def test_a_tensor_on_the_device_is_read_where_it_lies_unless_it_must_be_converted(rig):
    gpu, arrays = rig("negate"), [floats(3), floats(3, seed=1), np.float16([1, 2, 3])]
    for x, there in [(x, on_device(gpu.cuda, x)) for x in arrays]:
        gpu.cuda.calls.clear()
        for _ in range(2):
            assert_same([gpu.runner.run({"x": there})["y"]], [-np.float32(x)])
        assert ("upload" in gpu.cuda.calls) == (x.dtype == np.float16)


NOW = 1.7e9


@pytest.mark.parametrize(
    ("name", "good", "bad", "error"),
    [
        ("staged", {"x": [9.0], "most": [3.0]}, {"x": [9.0], "most": [17.0]}, SizeOutOfRange),
        ("square", {"x": [5, 7]}, {"x": [5, 70_000]}, UsageError),
        ("elapsed", {"t": [3.1], "start": [1.0]}, {"t": [NOW + 3], "start": [NOW]}, FlagRaised),
        ("elapsed_and_echo", {"t": [3.1], "start": [1.0]}, {"t": [NOW + 3], "start": [NOW]}, FlagRaised),
    ],
)
def test_both_backends_answer_and_refuse_alike(folder_of, name, good, bad, error):
    host, device = trtc.load(folder_of(name), "onnxruntime"), load_on_fake_gpu(folder_of(name), FakeLibrary((8, 5)))
    with pytest.raises(error) as on_host:
        host.run(bad)
    for _ in range(3):  # bound, captured and replayed
        assert_same(list(device.run(good).values()), list(host.run(good).values()), tolerance=0)
        with pytest.raises(error) as on_device:
            device.run(bad)
        assert str(on_device.value) == str(on_host.value)


def test_an_engine_that_does_not_load_is_named(folder_of):
    api, folder = FakeLibrary(), folder_of("negate")
    with pytest.raises(TrtcError, match=r"cannot load .*model\.onnx; an engine runs only on the release"):
        load_on(api, Stream(api.driver), [folder / "model.onnx"], trtc.load(folder).manifest, True)


@pytest.mark.parametrize(
    ("size", "profile", "message"),
    [
        (9, 1, r'refuses the shape \[9\] for "x"\n  the shape is outside the profile'),
        (5, 2, "cannot select profile 2 of .*\n  there is no such profile"),
        (6, 1, "cannot run .*\n  the kernel failed"),
    ],
)
def test_a_failure_quotes_tensorrt_and_the_next_run_starts_afresh(rig, size, profile, message):
    gpu = rig("profiles")
    gpu.replays(5, 5)
    gpu.context.fault = "the kernel failed"
    with pytest.raises(TrtcError, match=message):
        gpu.runner.run({"x": floats(size)}, profile)
    gpu.context.fault = None
    assert gpu.replays(*[6 if size == 6 else 5] * 2) == [False, True]


@pytest.mark.parametrize("call", ["get_tensor_shape", "execute_async_v3"])
def test_an_error_that_tensorrt_only_logs_is_a_failure(rig, call):
    gpu = rig("negate")
    method = getattr(gpu.context, call)
    setattr(gpu.context, call, lambda argument: gpu.api.fail("the shapes do not fit") or method(argument))
    with pytest.raises(TrtcError, match=r"cannot run .*\n  the shapes do not fit"):
        gpu.run(3)


def test_a_refused_input_leaves_no_graph_that_reads_freed_memory(rig):
    gpu = rig("shift", (8, 5))
    for _ in range(2):
        gpu.run(3, k=[1])
    with pytest.raises(UsageError, match="does not fit the int32"):
        gpu.runner.run({"x": floats(900), "k": np.array([2**40])})  # x's buffer has grown by then
    gpu.run(3, k=[1])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("negate", {}, "CUDA failed in cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY"),
        ("nonzero", {"data_dependent": ["y"]}, "the allocator gave no memory"),
    ],
)
def test_small_inputs_still_run_after_one_that_did_not_fit_in_memory(rig, name, options, message):
    gpu = rig(name, **options)
    gpu.cuda.largest_allocation = 15_000
    gpu.run(3)
    with pytest.raises(TrtcError, match=message):
        gpu.run(3000 if options else 5000)
    gpu.run(3)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_timing_copies_nothing(rig, cuda_graphs):
    gpu = rig("negate", cuda_graphs=cuda_graphs)
    gpu.run(3)
    gpu.cuda.calls.clear()
    assert gpu.runner.device_times(4) == [KERNEL_TIME] * 4
    assert gpu.cuda.calls.count("launch") == (5 if cuda_graphs else 0)
    assert gpu.runner.layer_times(2) == {"kernel": [KERNEL_TIME] * 2}
    assert not {"upload", "download"} & set(gpu.cuda.calls)
    assert gpu.runner.memory() == (0, 2 * 3 * 4)
