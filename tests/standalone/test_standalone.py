"""`--standalone`: trtc.pyz on JetPack 5's Python 3.8 and numpy 1.17, with nothing else of trtc's."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtc
from support import ROOT, assert_same, contents, floats, needs_gpu, parse, run
from tools import tool
from triton_support import read_config
from trtc.accuracy.samples import Answers
from trtc.cli import main
from trtc.runtime.manifest import read_manifest

LAYER = "g (float[batch, 8] x) => (y) { y = MatMul(x, w) }"
STAGED = """g (float[n, 8] x, int64[1] first) => (y) <int64 one = {1}, int64[1] last = {1}> {
    d = MatMul(x, w)  p = Sigmoid(d)  total = ReduceSum<keepdims=0>(p)  up = Ceil(total)  count = Cast<to=7>(up)
    steps = Range(one, count, one)  moved = Add(steps, first)  f = Cast<to=1>(moved)  column = Unsqueeze(f, last)
    y = Mul(column, total) }"""
W = floats(8, 8) / 3
FEED = {"x": floats(3, 8), "first": np.int64([2])}
# The real builder, with numpy in the place of the engine, which only a GPU can run. It is wrong by `factor`.
ON_A_STAND_IN = """import sys, numpy as np
sys.path.insert(0, "out/trtc.pyz")
from trtc.backend.tensorrt import build_folder, builder
from trtc.backend.tensorrt.building import device
w, factor = np.load("w.npy"), np.float32(sys.argv[1])
device.Gpu.check_can_run = lambda self: None
device.Gpu.run = lambda self, plan, stage, feed: {"y": feed["x"] @ w * factor}
obey = builder.obey_types
builder.obey_types = lambda *arguments: (print("fp16" * (10 in arguments[3].entering)), obey(*arguments))
print(build_folder("out", in_process=True).stages[0].check)"""


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compile(graph, flags="", target="rtx"):
        onnx.save(model := parse(graph, w=W), "model.onnx")
        assert main(f"compile model.onnx -t {target} --emit onnx --standalone -o out {flags}".split()) == 0
        return model

    return compile


def python38(*arguments, status=0, onnxruntime=False):
    path = str(tool("onnxruntime3.8")) if onnxruntime else ""
    return finished([tool("python3.8/bin/python"), *arguments], path, status)


def bare_python(*arguments, status=0):
    """This Python, in which all of trtc's dependencies but numpy fail to import."""
    Path("absent").mkdir(exist_ok=True)
    for name in ("attr", "attrs", "onnx", "onnx_ir", "onnxruntime", "lark", "rich", "ml_dtypes", "google", "cuda"):
        Path("absent", f"{name}.py").write_text("raise ImportError(__name__)")
    return finished([sys.executable, *arguments], os.pathsep.join(["absent", os.environ.get("PYTHONPATH", "")]), status)


def finished(command, path, status):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("python", [python38, bare_python])
def test_every_module_imports_and_reads_the_manifest_alike(python, compiled):
    compiled(STAGED, "--precision fp16")
    with zipfile.ZipFile("out/trtc.pyz") as archive:
        names = [
            name.removesuffix(".py").removesuffix("/__init__")
            for name in archive.namelist()
            if name.startswith("trtc/") and name.endswith(".py")
        ]
    script = """import importlib, pathlib, sys
sys.path.insert(0, "out/trtc.pyz")
assert all(importlib.import_module(name.replace("/", ".")).__file__.count("trtc.pyz") for name in sys.argv[1:])
assert "attrs" not in sys.modules
print(sys.modules["trtc.runtime.manifest"].read_manifest(pathlib.Path("out")).to_json())"""
    assert json.loads(python("-c", script, *names)) == json.loads(Path("out/manifest.json").read_text())


def test_the_archive_is_the_source(compiled):
    compiled(LAYER)
    with zipfile.ZipFile("out/trtc.pyz") as archive:
        texts = [
            (archive.read(name).decode(), (ROOT / name).read_text())
            for name in archive.namelist()
            if name.startswith("trtc/")
        ]
    changed = {
        source.strip()
        for pair in texts
        for packed, source in zip(*map(str.splitlines, pair), strict=True)
        if packed != source
    }
    assert changed and all(line.startswith(("import attrs", "HAS_COMPILER =")) for line in changed)


def test_it_builds_and_serves_and_the_folder_stays_trtcs(compiled, capsys):
    compiled(STAGED)
    assert "python3 out/trtc.pyz build out" in capsys.readouterr().out
    printed = python38("out/trtc.pyz", "build", "out", "--triton", "repo")
    assert "built out/stage1.engine" in printed
    assert read_config(Path("repo/out")).backend == "python"
    served = contents(Path("repo"))
    assert served["out/1/stage1.plan"] == Path("out/stage1.engine").read_bytes()
    trtc.write_triton("out", "repo")
    assert contents(Path("repo")) == served
    compiled(LAYER)
    python38("out/trtc.pyz", "build", "out", "--triton", "repo")
    assert read_config(Path("repo/out")).max_batch_size == 8


@pytest.mark.parametrize(("flags", "wrong"), [("", 1.01), ("--no-verify", 1.01), ("--precision fp16", 1.1)])
def test_the_engine_is_constrained_and_checked(compiled, flags, wrong):
    compiled(LAYER, flags)
    np.save("w.npy", W)
    assert all(each.limits for each in Answers.read(Path("out/answers.npz")).samples)
    assert 'output "y" has' in python38("-c", ON_A_STAND_IN, str(wrong), status=1)
    assert read_manifest(Path("out")).stages[0].engine is None
    printed = python38("-c", ON_A_STAND_IN, "1")
    assert "agrees with the " in printed and printed.startswith("fp16") == ("fp16" in flags)


def test_with_no_gpu_it_runs_on_onnxruntime_and_says_so(compiled):
    model = compiled(STAGED, target="orin-jp5")
    np.savez("feed.npz", **FEED)
    command = ["out/trtc.pyz", "run", "out", "--inputs", "feed.npz", "-o", "result.npz"]
    assert "has no engine" in python38(*command, status=1)
    assert "ran on onnxruntime, since" in python38(*command, onnxruntime=True)
    assert_same([np.load("result.npz")["y"]], run(model, **FEED))
    script = """import sys, numpy
sys.path.insert(0, "out/trtc.pyz")
import trtc
numpy.save("y.npy", trtc.load("out").run(dict(numpy.load("feed.npz")))["y"])"""
    assert "runs on the CPU" in python38("-c", script, onnxruntime=True)
    assert_same([np.load("y.npy")], run(model, **FEED))


def test_it_configures_deepstream(compiled):
    compiled("g (float[batch, 3, 8, 8] x) => (y) { y = MatMul(x, w) }", "--image imagenet --deepstream")
    configured = Path("out/config_nvinfer.txt").read_text()
    python38("out/trtc.pyz", "build", "out", "--deepstream", "--triton", "repo")
    assert Path("out/config_nvinfer.txt").read_text() == configured and "batch-size=8" in configured
    assert Path("repo/out/config_nvinferserver.txt").exists()


def test_what_needs_the_compiler_is_refused(compiled):
    compiled(LAYER)
    assert "invalid choice" in python38("out/trtc.pyz", "compile", "model.onnx", status=2)
    trtc.compile("model.onnx", "rtx").save("plain")
    assert "compile the model with --standalone" in python38("out/trtc.pyz", "build", "plain", status=2)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("graph", "flags"), [(STAGED, ""), (LAYER, "--precision fp16")], ids=["staged", "fp16"])
def test_it_builds_checks_runs_and_profiles_on_the_gpu(compiled, graph, flags):
    model = compiled(graph, flags, "native")
    np.savez("feed.npz", **(feed := {each.name: FEED[each.name] for each in model.graph.input}))
    assert "agrees with the original" in bare_python("out/trtc.pyz", "build", "out", "--quick")
    assert "ran on tensorrt" in bare_python("out/trtc.pyz", "run", "out", "--inputs", "feed.npz", "-o", "result.npz")
    assert_same([np.load("result.npz")["y"]], run(model, **feed), 1e-2 if flags else 1e-5)
    assert json.loads(bare_python("out/trtc.pyz", "profile", "out", "--runs", "5", "--json", "--report", "p.html"))[
        "layers"
    ]
