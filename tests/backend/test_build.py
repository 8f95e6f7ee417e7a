import subprocess
import sys

import onnx
import pytest
from converter_cases import CASES

import trtc
from support import contents, floats, needs_builder, parse
from trtc.backend.tensorrt import api, build_folder, why_cannot_build
from trtc.backend.tensorrt.builder import Built
from trtc.backend.tensorrt.building import device
from trtc.backend.tensorrt.network import Network
from trtc.bench.harness import Trial, write_folder
from trtc.cli import main
from trtc.errors import TrtcError, UsageError
from trtc.onnx_io.lift import lift
from trtc.runtime.devices import RTX, installed_releases
from trtc.runtime.manifest import read_manifest
from trtc.targets import Release

SMALL = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


def compiled(folder, graph=SMALL, target="native"):
    trtc.compile(parse(graph, 17), target, verify=False).save(folder)
    return folder


def layers(graph, **weights):
    """The layers from the input to the output `y`, along each one's first input, as (kind, name)."""
    loaded = api.load_api(installed_releases()[0])
    network = Network(loaded, loaded.create_network(), lift(parse(graph, 17, **weights)))
    network.define()
    makers = {layer.get_output(0).name: layer for layer in network.definition}
    path, name = [], "y"
    while layer := makers.get(name):
        path.insert(0, (layer.type.name, layer.name))
        name = layer.get_input(0).name
    return path, len(makers)


@pytest.mark.parametrize(
    ("installed", "target", "message"),
    [
        ([], "rtx", "not installed (pip install 'trtc[rtx]')"),
        ([RTX], "orin", "orin does not run TensorRT-RTX"),
        ([Release((8, 2))], "nano", "give the ONNX to trtexec"),
        ([Release((10, 3)), RTX], "orin", "TensorRT 10.3 needs a GPU"),
    ],
)
def test_says_why_it_cannot_build(installed, target, message, monkeypatch, tmp_path):
    monkeypatch.setattr("trtc.runtime.tensorrt.installed_releases", lambda: installed)
    monkeypatch.setattr(api, "has_gpu", lambda: False)
    assert message in why_cannot_build(target)
    with pytest.raises(TrtcError, match="cannot build"):
        build_folder(compiled(tmp_path / "out", target=target))


def test_imports_without_tensorrt():
    script = """import sys
sys.modules.update(dict.fromkeys(["tensorrt", "tensorrt_rtx", "cuda"]))  # importing these now fails
import trtc.backend.tensorrt.builder, trtc.runtime.engine_runner"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_builder
@pytest.mark.parametrize("flags", [[], ["--parser"]])
def test_command_builds_the_engine(flags, tmp_path, capfd):
    folder = compiled(tmp_path / "out")
    assert main(["build", str(folder), *flags]) == 0
    assert contents(folder).keys() - {"timing.cache"} == {"manifest.json", "model.engine", "model.onnx"}
    (stage,) = read_manifest(folder).stages
    assert (stage.engine, stage.cuda_graph) == ("model.engine", True)
    assert len(contents(folder)["model.engine"]) > 1000
    printed = capfd.readouterr()
    assert "model.engine" in printed.out
    assert not printed.err


@needs_builder
def test_progress_is_reported(tmp_path):
    heard = []
    build_folder(compiled(tmp_path / "out"), progress=lambda *news: heard.append(news))
    assert heard[:2] == [("defining model.onnx", None), ("building model.onnx", None)]
    assert all(0 <= fraction <= 1 for _, fraction in heard[2:])


def test_compiling_again_keeps_the_folders_timing_cache(tmp_path):
    cache = compiled(tmp_path / "out", target="orin") / "timing.cache"
    cache.write_bytes(b"minutes of timings")
    compiled(tmp_path / "out", SMALL.replace("Relu", "Tanh"), "orin")
    assert cache.read_bytes() == b"minutes of timings"


@pytest.mark.gpu
@needs_builder
def test_damaged_timing_cache_is_replaced_and_then_kept(tmp_path):
    if not api.times_kernels(release := installed_releases()[0]):
        pytest.skip(f"{release} has no timing cache")
    cache = tmp_path / "shared.cache"
    cache.write_bytes(b"not a cache")
    product = "g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { y = MatMul(x, w) }"
    build_folder(compiled(tmp_path / "first", product), timing_cache=cache, in_process=True)
    timings = cache.read_bytes()
    assert timings != b"not a cache"
    build_folder(compiled(tmp_path / "second"), timing_cache=cache, in_process=True)
    assert len(cache.read_bytes()) >= len(timings)


@needs_builder
def test_a_named_timing_cache_outlives_a_build_that_is_interrupted(tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(sys.modules[build_folder.__module__], "times_kernels", lambda release: True)
    monkeypatch.setattr(device, "build_engine", lambda *_, **__: Built(b"plan", b"timings", True, []))
    monkeypatch.setattr(device.Gpu, "check_can_run", interrupt)
    before = contents(folder := compiled(tmp_path / "out"))
    with pytest.raises(KeyboardInterrupt):
        build_folder(folder, timing_cache=tmp_path / "shared.cache", in_process=True)
    assert ((tmp_path / "shared.cache").read_bytes(), contents(folder)) == (b"timings", before)


@needs_builder
@pytest.mark.parametrize("parser", [False, True])
def test_failed_build_names_the_node_and_changes_nothing(parser, tmp_path):
    folder = compiled(tmp_path / "out")
    build_folder(folder, in_process=True)
    broken = parse("g (float[n, 4] x) => (float[n, 4] y) { [culprit] y = MatMul(x, w) }", 17, w=floats(5, 4))
    onnx.save(broken, folder / "model.onnx")
    before = contents(folder)
    with pytest.raises(TrtcError, match="culprit"):
        build_folder(folder, parser=parser)
    assert contents(folder) == before


@needs_builder
def test_unreadable_files_are_usage_errors(tmp_path):
    folder = compiled(tmp_path / "out")
    with pytest.raises(UsageError, match="cannot read"):
        build_folder(folder, timing_cache=tmp_path)
    (folder / "model.onnx").unlink()
    with pytest.raises(UsageError, match=r"cannot read .*model\.onnx"):
        build_folder(folder)


@needs_builder
def test_engine_that_branches_is_not_recorded(tmp_path):
    write_folder(
        Trial(CASES["branches"].write(tmp_path / "case"), "direct", "native", compiles=False), tmp_path / "out"
    )
    assert build_folder(tmp_path / "out", in_process=True).stages[0].cuda_graph is False


@needs_builder
def test_reshape_needs_none_of_its_shape_arithmetic():
    graph = """g (float[n, m, 6] x) => (float[n, m, 2, 3] y) {
        lead = Shape <end=2> (x)  target = Concat <axis=0> (lead, tail)  [heads] y = Reshape(x, target) }"""
    assert layers(graph, tail=[2, 3]) == ([("SHUFFLE", "heads")], 1)


@needs_builder
def test_signal_stays_an_image_between_convolutions():
    graph = """g (float[n, 2, t] x) => (float[n, 2, t] y) {
        [first] a = Conv(x, w)  [bend] b = Relu(a)  [second] y = Conv(b, w) }"""
    path, _ = layers(graph, w=floats(2, 2, 1))
    assert [kind for kind, _ in path] == ["SHUFFLE", "CONVOLUTION", "ACTIVATION", "CONVOLUTION", "SHUFFLE"]
    assert [name.partition("#")[0] for _, name in path] == ["first", "first", "bend", "second", "second"]
