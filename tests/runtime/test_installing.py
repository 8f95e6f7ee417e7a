"""Which installed TensorRT is used, and what is said when there is none."""

import warnings

import pytest

import trtc
from support import parse
from trtc.errors import TrtcError
from trtc.runtime import tensorrt
from trtc.runtime.devices import Release, find_target


@pytest.mark.parametrize(
    ("target", "version", "is_used"),
    [
        *((name, (11, 4), True) for name in ("orin", "orin-jp7", "thor", "t4", "a100", "h100")),
        ("h100", (12, 0), True),
        ("orin-jp6", (10, 7), True),
        ("orin-jp6", (8, 5), False),
        ("orin-jp5", (10, 3), False),
        ("v100", (11, 4), False),
        ("trt-10.3", (10, 7), False),
    ],
)
def test_a_newer_release_is_used_unless_the_device_cannot_run_it(target, version, is_used, monkeypatch):
    monkeypatch.setattr(tensorrt, "installed_releases", lambda: [Release(version)])
    if is_used:
        assert tensorrt.release_for(target).version == version
    else:
        with pytest.raises(TrtcError, match="does not run"):
            tensorrt.release_for(target)


def test_a_newer_release_gets_the_newest_rules():
    graph = "g (int32[n, 2] x) => (y) { c = Cast<to = 9>(x)  i = Cast<to = 6>(c)  t = Transpose(i)  y = MatMul(t, i) }"
    newest, later = (trtc.compile(parse(graph), name, verify=False).manifest for name in ("trt-11.1", "trt-12.0"))
    assert newest.rules and later.rules == newest.rules
    assert find_target("trt-12.0").opset == find_target("trt-11.1").opset


def test_a_jetson_is_not_sent_to_pypi(monkeypatch, tmp_path):
    monkeypatch.setattr(tensorrt, "installed_releases", list)
    monkeypatch.setattr(tensorrt, "_JETPACK", tmp_path)
    with pytest.raises(TrtcError, match="--system-site-packages"):
        tensorrt.release_for("orin")


def test_the_cpu_is_never_chosen_in_silence(tmp_path):
    trtc.compile(parse("g (float[n] x) => (y) { y = Relu(x) }"), "orin").save(tmp_path / "out")
    with pytest.warns(RuntimeWarning, match="runs on the CPU, in onnxruntime, since .* has no engine") as heard:
        trtc.load(tmp_path / "out")
    assert heard[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert trtc.load(tmp_path / "out", "onnxruntime").backend == "onnxruntime"
