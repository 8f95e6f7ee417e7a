"""Holding engines to the original's answers."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtc
from device_support import HostDevice, build_on, named, negate
from support import ROOT, contents, floats, parse
from trtc.accuracy.samples import Answers
from trtc.errors import TrtcError, UsageError, VerificationError

SUMS = "g (float[batch, length] x) => (float[batch, 1] y) <int64[1] last = {1}> { [sum] y = ReduceSum(x, last) }"
LAYER = "g (float[n, 8] x) => (float[n, 8] y) { [layer] y = MatMul(x, w) }"
STAGED = """g (float[1, 8] x) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
    [first] d = MatMul(x, w)  p = Sigmoid(d)  total = ReduceSum<keepdims=0>(p)  up = Ceil(total)  count = Cast<to=7>(up)
    steps = Range(zero, count, one)  f = Cast<to=1>(steps)  column = Unsqueeze(f, last)  rows = Mul(column, d)
    [second] y = Gemm(rows, w) }"""


@pytest.fixture
def compiled(tmp_path):
    def compile(graph, **settings):
        trtc.compile(parse(graph, w=floats(8, 8) / 3), "orin", **settings).save(tmp_path / "out")
        return tmp_path / "out"

    return compile


class Changed(HostDevice):
    """Its answers are `change(outputs, feed)`."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def run(self, plan, stage, feed):
        return self.change(super().run(plan, stage, feed), feed)


def scaled(factor, when=lambda feed: True):
    return Changed(lambda found, feed: found | {"y": found["y"] * np.float32(factor if when(feed) else 1)})


@pytest.mark.parametrize("verify", [True, False])
def test_the_smallest_the_optimum_and_a_large_shape_are_checked(compiled, verify):
    folder, seen = compiled(SUMS, dims={"batch": "2:5:9", "length": "3:70:400"}, verify=verify), set()
    (stage,) = build_on(scaled(1, lambda feed: seen.add(feed["x"].shape)), folder)
    assert {(2, 3), (5, 70), (9, 400)} < seen
    assert stage.check.startswith(f"agrees with {'the original' if verify else 'the model in float32'} at 4 shapes")


def test_a_large_shape_is_one_that_the_host_can_afford(compiled):
    folder = compiled(SUMS, dims={"batch": "1:2:4096", "length": "1:64:262144"})
    largest = Answers.read(folder / "answers.npz").samples[-1].feed["x"]
    assert 2**20 < largest.size <= 2**26
    assert (folder / "answers.npz").stat().st_size < 2**20


@pytest.mark.parametrize(
    ("precision", "fine", "wrong"), [("fp32", 1.0001, 1.01), ("tf32", 1.01, 1.1), ("fp16", 1.01, 1.1)]
)
def test_each_precision_has_its_budget(compiled, precision, fine, wrong):
    folder = compiled(LAYER, precision=precision)
    assert build_on(scaled(fine), folder)[0].check.startswith("agrees")
    with pytest.raises(VerificationError, match=r'output "y" has \d\d\.\d dB'):
        build_on(scaled(wrong), folder)


def test_a_fault_at_large_shapes_only_is_found(compiled):
    with pytest.raises(VerificationError, match=r"for generated inputs x 16x8"):
        build_on(scaled(2, lambda feed: len(feed["x"]) > 8), compiled(LAYER, batch="1:1:16"))


def test_the_standard_is_the_original_and_not_the_folders_onnx(compiled):
    folder = compiled(LAYER)
    onnx.save(parse(LAYER, 17, w=floats(8, 8, seed=1)), folder / "model.onnx")
    with pytest.raises(VerificationError, match="is wrong"):
        build_on(HostDevice(), folder)


def test_an_engine_that_cannot_run_a_shape_has_a_fault(compiled):
    def fail(found, feed):
        raise TrtcError("too few rows")

    with pytest.raises(VerificationError, match="too few rows"):
        build_on(Changed(fail), compiled(SUMS))


def test_the_users_inputs_are_checked_and_never_stored(compiled):
    secret = {"x": floats(3, 8, seed=7) + 5}
    folder = compiled(LAYER, precision="fp16", inputs=secret)
    assert not any(secret["x"].tobytes()[:16] in content for content in contents(folder).values())
    assert "with 1 given input" in build_on(HostDevice(), folder, secret)[0].check
    device = scaled(2, lambda feed: feed["x"].min() > 1)
    assert build_on(device, folder)[0].check.startswith("agrees")
    with pytest.raises(VerificationError, match="for given inputs x 3x8"):
        build_on(device, folder, secret)
    with pytest.raises(VerificationError, match="the metric refuses"):
        build_on(HostDevice(), folder, secret, accuracy=lambda wanted, got: False)
    with pytest.raises(UsageError, match="outside the compiled range"):
        build_on(HostDevice(), folder, {"x": floats(999, 8)})


def test_given_inputs_are_held_to_the_weights_as_they_were_before_fp16(compiled):
    folder, feed, seen = compiled(LAYER, precision="fp16"), {"x": floats(3, 8)}, []
    build_on(HostDevice(), folder, feed, accuracy=lambda wanted, got: not seen.append(wanted["y"]))
    np.testing.assert_allclose(seen[0], feed["x"] @ (floats(8, 8) / 3), atol=1e-5)


def test_near_ties_may_tip_and_wrong_indices_may_not(compiled):
    folder = compiled("g (float[batch, 3000] x) => (v, i) <int64[1] k = {3000}> { v, i = TopK(x, k) }")

    class Nudged(HostDevice):
        def run(self, plan, stage, feed):
            noise = np.random.default_rng(1).normal(1, 3e-6, feed["x"].shape)
            return super().run(plan, stage, {"x": np.float32(feed["x"] * noise)})

    assert build_on(Nudged(), folder)[0].check.startswith("agrees")
    for change in (lambda x: {"v": x["v"], "i": x["i"][:, ::-1]}, lambda x: {name: x[name][:, ::-1] for name in "vi"}):
        with pytest.raises(VerificationError, match='output "'):
            build_on(Changed(lambda found, feed, change=change: found | change(found)), folder)


def test_either_of_two_updates_to_one_place_is_right(compiled):
    graph = "g (float[6, 2] x, int64[n, 2] at, float[n, 2] new) => (y) { y = ScatterElements(x, at, new) }"

    class Backwards(HostDevice):
        def run(self, plan, stage, feed):
            return super().run(plan, stage, feed | {name: feed[name][::-1].copy() for name in ("at", "new")})

    assert build_on(Backwards(), compiled(graph))[0].repairs is None


def test_noise_that_an_input_scales_is_turned_off_and_its_output_checked(compiled):
    graph = """g (float[n, 4] x, float[3] scales) => (y) <int64 last = {2}> {
        r = RandomNormalLike(x)  spread = Exp(x)  wide = Mul(r, spread)  level = Gather(scales, last)
        noise = Mul(wide, level)  y = Add(x, noise) }"""
    folder = compiled(graph)
    assert build_on(HostDevice(), folder)[0].check.startswith("agrees")
    with pytest.raises(VerificationError):
        build_on(scaled(2), folder)


def test_other_noise_is_named_as_not_compared(compiled):
    graph = "g (float[n, 4] x) => (z, y) { r = RandomNormalLike(x)  z = Add(x, r)  y = Neg(x) }"
    assert build_on(HostDevice(), compiled(graph))[0].check.endswith('decides it: "z"')
    noise = "g (float[n, 4] x) => (y) { y = RandomNormalLike(x) }"
    assert build_on(HostDevice(), compiled(noise))[0].check == "not checked: its outputs are random"


@pytest.mark.parametrize(("culprit", "stage"), [("first", "stage0.onnx"), ("second", "stage1.onnx")])
def test_stages_are_checked_end_to_end_and_the_wrong_one_is_named(compiled, culprit, stage):
    folder = compiled(STAGED)
    assert all(each.check.startswith("agrees") for each in build_on(HostDevice(), folder))
    with pytest.raises(VerificationError, match=rf'(?s)engine of {stage} is wrong.*goes wrong at "{culprit}"\n'):
        build_on(HostDevice(lambda graph, _: (node := named(graph, culprit)) and negate(node)), folder)


def test_a_damaged_file_of_answers_is_an_error(compiled):
    np.savez((folder := compiled(LAYER)) / "answers.npz", index=np.zeros(3, np.uint8))
    with pytest.raises(UsageError, match="is damaged"):
        build_on(HostDevice(), folder)


def test_it_needs_no_onnxruntime(compiled):
    script = f"""import sys
sys.modules["onnxruntime"] = None
sys.path.insert(0, {str(ROOT / "tests" / "helpers")!r})
import pathlib, numpy, device_support
folder = pathlib.Path({str(compiled(LAYER, precision="fp16"))!r})
print(device_support.build_on(device_support.HostDevice(), folder, {{"x": numpy.ones((2, 8))}})[0].check)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("agrees with the original at"), done.stderr
