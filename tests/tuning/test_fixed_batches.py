"""Further profiles for the smallest and the optimum batch."""

import attrs
import pytest

import trtc
from device_support import HostDevice, build_on, named, negate
from fake_gpu import load_on_fake_gpu
from support import assert_same, floats, needs_gpu, parse, run
from trtc.backend.tensorrt import build_folder
from trtc.runtime.manifest import read_manifest
from trtc.tuning import FIXING
from tuning_support import encoder


def compiled(folder, shape="n, 8", **settings):
    model = parse(
        f"g (float[{shape}] x, float[8] b) => (y) {{ a = MatMul(x, w)  [last] y = Add(a, b) }}", w=floats(8, 8)
    )
    trtc.compile(model, "orin", **settings).save(folder)
    return model


class Device(HostDevice):
    """Where a batch is fixed, it takes `fixed[batch]` and not 1."""

    def __init__(self, fixed, spoil=None):
        super().__init__(spoil)
        self.fixed = fixed

    def time(self, plan, stage, feed):
        return self.fixed[len(feed["x"])] if len(feed["x"]) in (stage.fixed_batches or ()) else 1


@pytest.mark.parametrize(
    ("batches", "times", "kept"),
    [
        ((1, 4, 8), {1: 0.7, 4: 1.01}, [1, 4]),
        ((1, 1, 8), {1: 0.9}, [1]),
        ((1, 4, 8), {1: 0.97, 4: 0.97}, None),
        ((1, 4, 8), {1: 0.5, 4: 1.1}, None),
    ],
)
def test_they_are_kept_where_they_gain_and_cost_nothing(batches, times, kept, tmp_path):
    compiled(tmp_path / "out", dims={"n": batches})
    (stage,) = build_on(Device(times), tmp_path / "out", tuning=[FIXING])
    assert (stage.fixed_batches, stage.tuning) == (kept, kept and {FIXING: len(kept)})


@pytest.mark.parametrize("shape", ["4, 8", "n, m, 8", "4, m, 8"])
def test_only_a_batch_that_is_alone_in_being_dynamic_is_fixed(shape, tmp_path):
    compiled(tmp_path / "out", shape)
    build_on(device := Device({}), tmp_path / "out", tuning=[FIXING])
    assert len(device.builds) == 1


def test_a_wrong_engine_is_not_kept(tmp_path):
    compiled(tmp_path / "out", dims={"n": (1, 1, 8)})
    device = Device({1: 0.5}, lambda graph, options: options.fixed_batches and negate(named(graph, "last")))
    assert build_on(device, tmp_path / "out", tuning=[FIXING])[0].fixed_batches is None


def test_the_first_profile_is_checked_at_the_fixed_batches_too(tmp_path):
    class WrongWhenDynamic(Device):
        def run(self, plan, stage, feed):
            is_wrong = plan.name == "1.engine" and not stage.fixed_batches and len(feed["x"]) == 1
            return {name: -x if is_wrong else x for name, x in super().run(plan, stage, feed).items()}

    compiled(tmp_path / "out", dims={"n": (1, 1, 8)})
    assert build_on(WrongWhenDynamic({1: 0.5}), tmp_path / "out", tuning=[FIXING])[0].fixed_batches is None


@pytest.mark.parametrize(("has_them", "profiles"), [(True, [1, 0, 2, 0]), (False, [0, 0, 0, 0])])
def test_a_fixed_batch_runs_in_its_own_profile_if_the_plan_has_it(has_them, profiles, tmp_path):
    model, manifest = compiled(folder := tmp_path / "out", dims={"n": (1, 4, 8)}), read_manifest(folder)
    attrs.evolve(manifest, stages=[attrs.evolve(manifest.stages[0], fixed_batches=[1, 4])]).write(folder)
    loaded = load_on_fake_gpu(folder)
    loaded.runners[0].engine.profiles = 3 if has_them else 1
    for batch, profile in zip((1, 2, 4, 8), profiles):
        feed = {"x": floats(batch, 8), "b": floats(8)}
        assert_same([loaded.run(feed)["y"]], run(model, **feed))
        assert loaded.runners[0].binding.context.profile == profile


@pytest.mark.gpu
@needs_gpu
def test_every_batch_is_right_in_a_real_engine(tmp_path, monkeypatch):
    monkeypatch.setattr("trtc.backend.tensorrt.building.candidates._WORTH_MEMORY", 0)
    monkeypatch.setattr("trtc.backend.tensorrt.building.candidates._NOISE", 100)
    trtc.compile(model := encoder(40, 1), "native", precision="fp16", batch="1:4:8").save(tmp_path / "out")
    assert build_folder(tmp_path / "out", in_process=True).stages[0].fixed_batches == [1, 4]
    loaded = trtc.load(tmp_path / "out", "tensorrt")
    for batch in (1, 4, 3) * 4:
        x = floats(batch, 40, 64)
        assert_same(list(loaded.run({"x": x}).values()), run(model, x=x), 1e-2)
