"""A build times INT8 against fp16, and sends back the parts that are slower."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from device_support import HostDevice, build_on
from support import floats, needs_gpu, parse
from trtc.backend.tensorrt import build_folder
from trtc.backend.tensorrt.building.int8_parts import slower_in_int8
from trtc.quantization.region import int8_layers
from trtc.tuning import FIXING, enabled_rules

NAMES = ("a", "b", "c")


def compiled(folder, target):
    layers = "  ".join(f"[{name}] c{at} = Conv(h{at}, w{at})  h{at + 1} = Relu(c{at})" for at, name in enumerate(NAMES))
    weights = {f"w{at}": floats(32, 32, 1, 1, seed=at) / 5 for at in range(3)}
    feeds = ({"h0": floats(1, 32, 8, 8, seed=seed) * np.float32(1 + seed / 9)} for seed in range(12))
    model = parse(f"g (float[n, 32, 8, 8] h0) => (h3) {{ {layers} }}", 17, **weights)
    trtc.compile(model, target, precision="int8", calibrate=feeds).save(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("int8") / "out", "orin")


class Device(HostDevice):
    """A Conv takes 1 in fp16, and in INT8 what `costs` says."""

    def __init__(self, costs):
        super().__init__()
        self.costs = dict(zip(NAMES, costs))

    def layer_times(self, plan, stage, feed):
        quantized = int8_layers(ir.from_proto(onnx.load_from_string(plan.read_bytes())).graph)
        return [({"Name": f"{x} + Relu"}, self.costs[x] if x in quantized else 1) for x in NAMES]

    def time(self, plan, stage, feed):
        return sum(took for _, took in self.layer_times(plan, stage, feed))


@pytest.mark.parametrize(
    ("costs", "found", "builds"),
    [
        ((0.5, 0.5, 0.5), "2.00 times as fast as fp16", 2),
        ((0.5, 3, 0.5), "1.50 times as fast as fp16; 1 of 3 layers went back to fp16, in which they are faster", 3),
        ((2, 2, 2), "all layers went back to fp16, as INT8 is no faster on this GPU", 2),
        ((1, 1, 1), "all layers went back to fp16, as INT8 is no faster on this GPU", 2),
    ],
)
def test_the_fastest_mixture_is_kept(folder, costs, found, builds):
    (stage,) = build_on(device := Device(costs), folder, tuning=enabled_rules(FIXING, ()))
    assert (stage.int8, len(device.builds), stage.check[:6]) == (found, builds, "agrees")


def test_the_comparison_can_be_disabled(folder):
    (stage,) = build_on(device := Device((2, 2, 2)), folder, tuning=enabled_rules(["fp16_where_faster", FIXING], ()))
    assert (stage.int8, len(device.builds)) == (None, 1)


def test_a_myelin_region_is_one_part_and_a_reformat_counts_for_what_follows():
    int8 = [({"conv"}, 1), (set(), 3), ({"q"}, 1), ({"k"}, 1), ({"head"}, 1)]
    fp16 = [({"conv"}, 2), ({"q", "k"}, 4), ({"head"}, 2)]
    assert slower_in_int8(int8, fp16) == {"q", "k"}


@pytest.mark.gpu
@needs_gpu
def test_a_real_engine_is_timed(tmp_path):
    (stage,) = build_folder(compiled(tmp_path / "out", "native")).stages
    assert "as fast as fp16" in stage.int8 or "went back to fp16" in stage.int8
