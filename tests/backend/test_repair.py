"""Finding where an engine is wrong, and repairing it."""

import numpy as np
import onnx_ir as ir
import pytest

import trtc
from device_support import HostDevice, build_on, named, negate
from support import floats, parse
from trtc.backend.tensorrt.builder import CannotBuild
from trtc.errors import VerificationError
from trtc.tuning import FIXING, enabled_rules
from tuning_support import encoder

REWRITES = enabled_rules(FIXING, ())
DEPTH = 110  # blocks of three nodes


def residual(depth=DEPTH):
    blocks = (
        f"[mix{n}] m{n} = MatMul(h{n}, w{n})  [bend{n}] t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})"
        for n in range(depth)
    )
    weights = {f"w{n}": floats(8, 8, seed=n) / 30 for n in range(depth)}
    return parse(f"g (float[n, 8] h0) => (float[n, 8] h{depth}) {{ {'  '.join(blocks)} }}", **weights)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    place = tmp_path_factory.mktemp("repair")
    for precision in ("fp32", "fp16"):
        trtc.compile(residual(), "orin", precision=precision).save(place / precision)
    return place


def wrong_in_fp16(*names):
    def spoil(graph, options):
        for node in (named(graph, name) for name in names):
            if node.inputs[0].dtype == ir.DataType.FLOAT16:
                negate(node)

    return HostDevice(spoil)


@pytest.mark.parametrize("culprits", [["mix0"], ["bend57"], ["mix20", "bend90"]])
def test_a_node_that_is_wrong_in_fp16_goes_back_to_float32(folders, culprits):
    (stage,) = build_on(device := wrong_in_fp16(*culprits), folders / "fp16")
    assert stage.repairs[0].startswith("float32 at " + ", ".join(f'"{name}"' for name in culprits) + ";")
    assert (len(device.builds), stage.exposed, stage.check[:6]) == (4, None, "agrees")


def test_a_wrong_fusion_is_broken(tmp_path):
    def spoil(graph, options):
        if not (bend := named(graph, "bend9")).inputs[0].is_graph_output():
            negate(bend)

    trtc.compile(residual(12), "orin").save(tmp_path / "out")
    (stage,) = build_on(device := HostDevice(spoil), tmp_path / "out")
    assert stage.repairs[0].startswith("no fusion across") and '"mix9"' in stage.repairs[0].partition(";")[0]
    assert len(device.builds) <= 6 and len(stage.exposed) <= 5


@pytest.mark.parametrize("culprit", [60, 61, 62, 63])
def test_a_wrong_fusion_in_a_long_graph_keeps_few_outputs_wherever_it_is(folders, culprit):
    def spoil(graph, options):
        if f"mix{culprit}" not in options.exposed:
            negate(named(graph, f"bend{culprit}"))

    (stage,) = build_on(device := HostDevice(spoil), folders / "fp32")
    assert len(device.builds) <= 6 and len(stage.exposed) <= 4


def test_what_cannot_be_repaired_fails_and_is_named(folders):
    device = HostDevice(lambda graph, options: negate(named(graph, "bend71")))
    for precision in ("fp32", "fp16"):
        device.builds.clear()
        with pytest.raises(VerificationError, match=r'it goes wrong at "bend71"\n'):
            build_on(device, folders / precision, processors=132)
        assert len(device.builds) <= 6


def test_tensorrt_85_goes_without_its_preview_if_that_is_wrong(folders):
    device = HostDevice(lambda graph, options: options.preview and negate(named(graph, "mix3")))
    (stage,) = build_on(device, folders / "fp32", processors=132)
    assert stage.repairs[0].startswith('no preview of dynamic shapes, as it went wrong at "mix3"')


@pytest.mark.parametrize(("option", "change"), [("pins_fp16", "no precision set on"), ("preview", "no preview of")])
def test_what_tensorrt_8_cannot_build_is_tried_without_the_option(folders, option, change):
    def spoil(graph, options):
        if getattr(options, option):
            raise CannotBuild("Could not find any implementation")

    (stage,) = build_on(HostDevice(spoil), folders / "fp16", processors=132, is_weakly_typed=True)
    assert stage.repairs[0].startswith(change) and stage.check.startswith("agrees")


def test_a_right_engine_is_built_once(folders):
    (stage,) = build_on(device := HostDevice(), folders / "fp16", tuning=REWRITES)
    assert (device.builds, stage.repairs, stage.tuning) == (["model.onnx"], None, None)


def divides(nodes):
    return any(node.op_type == "Div" for node in nodes)


@pytest.mark.parametrize(
    ("device", "kept"),
    [
        pytest.param(HostDevice(took=lambda nodes: 1 + divides(nodes)), {"multiply_by_reciprocal": 1}, id="faster"),
        pytest.param(HostDevice(took=lambda nodes: 1), None, id="level"),
        pytest.param(HostDevice(lambda graph, _: divides(graph) or negate(named(graph, "last")), lambda nodes: 1 + divides(nodes)), None, id="faster and wrong"),
    ],
)  # fmt: skip
def test_a_tuned_engine_is_kept_only_if_it_is_faster_and_right(device, kept, tmp_path):
    graph = "g (float[n, 8] x) => (y) <float by = {3}> { a = MatMul(x, w)  d = Div(a, by)  [last] y = MatMul(d, w) }"
    trtc.compile(parse(graph, w=floats(8, 8)), "orin", precision="fp16").save(tmp_path / "out")
    (stage,) = build_on(device, tmp_path / "out", tuning=REWRITES)
    assert (stage.tuning, len(device.builds)) == (kept, 2)


def test_a_wrong_engine_gives_way_to_the_tuned_one_if_that_is_right(tmp_path):
    graph = "g (float[n, 8] x) => (y) <float by = {3}> { a = MatMul(x, w)  d = Div(a, by)  [last] y = MatMul(d, w) }"
    trtc.compile(parse(graph, w=floats(8, 8)), "orin", precision="fp16").save(tmp_path / "out")
    device = HostDevice(lambda graph, _: divides(graph) and negate(named(graph, "last")))
    (stage,) = build_on(device, tmp_path / "out", tuning=REWRITES)
    assert (stage.tuning, stage.exposed, len(device.builds)) == ({"multiply_by_reciprocal": 1}, None, 2)
    assert stage.repairs[0].startswith("the tuned form (multiply_by_reciprocal); without that, output")


@pytest.mark.parametrize(
    ("merged", "merged_at_smallest", "is_kept"),
    [(0.7, 1, True), (0.9, 0.1, False), (0.81, 0.7, True), (0.79, 1, False)],
)
def test_projections_are_tried_both_ways_and_a_tie_is_decided_at_the_smallest_shape(
    merged, merged_at_smallest, is_kept, tmp_path
):
    class Device(HostDevice):
        def time(self, plan, stage, feed):
            if "merge_projections" in (stage.tuning or ()):
                return merged_at_smallest if len(feed["x"]) == 1 else merged
            return 0.8 if stage.tuning else 1

    trtc.compile(encoder(layers=1), "orin", precision="fp16", dims={"n": (1, 4, 4)}).save(tmp_path / "out")
    (stage,) = build_on(device := Device(), tmp_path / "out", tuning=REWRITES)
    assert ("merge_projections" in stage.tuning, len(device.builds)) == (is_kept, 3)


def noisy_in_fp16(share):
    """A device on which every fp16 MatMul gives too much by this share."""

    def spoil(graph, options):
        for node in graph:
            if node.op_type == "MatMul" and (weights := node.inputs[1]).dtype == ir.DataType.FLOAT16:
                larger = weights.const_value.numpy().astype(np.float32) * (1 + share)
                weights.const_value = ir.tensor(larger.astype(np.float16), name=weights.name)

    return HostDevice(spoil)


@pytest.mark.parametrize(("share", "widened", "builds"), [(0.0035, 2, 2), (0.005, 5, 3), (0.008, 10, 4)])
def test_an_engine_that_rounds_a_little_more_than_foreseen_gets_more_float32(share, widened, builds, tmp_path):
    layers = "  ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(10))
    turns = {f"w{n}": np.linalg.qr(floats(8, 8, seed=n))[0] for n in range(10)}
    model = parse(f"g (float[n, 8] h0) => (float[n, 8] h10) {{ {layers} }}", **turns)
    trtc.compile(model, "orin", precision="fp16").save(tmp_path / "out")
    (stage,) = build_on(device := noisy_in_fp16(share), tmp_path / "out")
    assert stage.repairs[0].startswith(f"float32 for {widened} more of its layers") and len(device.builds) == builds
