"""Comparing an engine with onnxruntime as it is built. Faulty ONNX models stand for faulty engines."""

import numpy as np
import pytest

import trtc
from support import needs_gpu, parse
from trtc.backend.tensorrt import build_folder
from trtc.backend.tensorrt.prepare import lift_stage
from trtc.errors import TrtcError
from trtc.ir.load import load
from trtc.reference import Reference
from trtc.targets import find_target
from trtc.targets.installed import installed_releases
from trtc.verify.engines import NotChecked, first_fault, samples_of

SUMS = "g (float[batch, length] x) => (float[batch, 1] y) <int64[1] last = {1}> { y = ReduceSum(x, last) }"


def checker(graph, folder):
    """The right engine, and a function that finds the fault of another."""
    (stage,) = trtc.compile(parse(graph), "orin", verify=False).save(folder / "out").stages
    model = stage.onnx_in(folder / "out")
    samples = samples_of(stage, model, lift_stage(load(model), stage.inputs, find_target("orin")))
    return Reference(model).run, lambda run: first_fault(stage, run, samples)


def test_rounding_is_no_fault(tmp_path):
    right, fault = checker(SUMS, tmp_path)
    assert fault(lambda feed: {"y": right(feed)["y"] * 1.001}) is None


def test_a_fault_beyond_the_first_row_is_found(tmp_path):
    right, fault = checker(SUMS, tmp_path)
    found = fault(lambda feed: {"y": np.repeat(right(feed)["y"][:1] * 1.0, len(feed["x"]), 0)})
    assert found.startswith('output "y" is off by') and "for inputs x [" in found


def test_an_engine_that_cannot_run_a_shape_has_a_fault(tmp_path):
    def run(feed):
        raise TrtcError("too few rows")

    assert checker(SUMS, tmp_path)[1](run).startswith("too few rows")


def test_near_ties_may_tip_and_wrong_indices_may_not(tmp_path):
    graph = "g (float[batch, 3000] x) => (v, i) <int64[1] k = {3000}> { v, i = TopK(x, k) }"
    right, fault = checker(graph, tmp_path)
    noise = np.random.default_rng(1)
    assert fault(lambda feed: right({"x": np.float32(feed["x"] * noise.normal(1, 1e-7, feed["x"].shape))})) is None
    assert 'output "i" differs' in fault(lambda feed: right(feed) | {"i": right(feed)["i"][:, ::-1]})


def test_only_outputs_without_noise_are_compared(tmp_path):
    graph = "g (float[n, 4] x) => (y, z) { r = RandomNormalLike(x)  y = Add(x, r)  z = Neg(x) }"
    right, fault = checker(graph, tmp_path)
    assert fault(right) is None
    assert 'output "z"' in fault(lambda feed: right(feed) | {"z": feed["x"]})


def test_an_engine_of_noise_alone_is_not_checked(tmp_path):
    with pytest.raises(NotChecked, match="random"):
        checker("g (float[n, 4] x) => (y) { y = RandomNormalLike(x) }", tmp_path)


@pytest.mark.gpu
@needs_gpu
def test_the_manifest_says_what_the_check_found(tmp_path):
    if not installed_releases()[0].pads_to_profile:
        pytest.skip("only engines of TensorRT 8.5 are checked")
    trtc.compile(parse(SUMS), "native").save(tmp_path / "out")
    assert build_folder(tmp_path / "out").stages[0].check.startswith("agrees with onnxruntime")
    assert build_folder(tmp_path / "out", check=False).stages[0].check is None
