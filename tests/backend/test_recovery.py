"""What happens when a build fails for no known reason."""

import re
import tempfile
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest

import trtc
from device_support import HostDevice
from support import floats, needs_rtx, ops, parse
from trtc.backend.tensorrt import build_folder, recovery
from trtc.backend.tensorrt.builder import BuildOptions, CannotBuild
from trtc.backend.tensorrt.building.engines import Engines
from trtc.backend.tensorrt.building.host import Host
from trtc.errors import TrtcError
from trtc.runtime.manifest import read_manifest
from trtc.support.progress import silent
from trtc.support.worker import CrashError

ASSERTION = "TensorRT 8.5 cannot build model.onnx\n  2: [fuse.cpp::merge::81] Error Code 2: Internal Error ({})"
FILLER = " ".join(f"f{index + 1} = {('Sin', 'Tanh')[index % 2]}(f{index})" for index in range(30))
MODEL = parse(
    f"""g (float[n, 4] f0) => (y, z) {{
        {FILLER}  wide = Concat<axis=0>(f30, f20)  [guilty] a = Erf(wide)  side = Cos(wide)  z = Atan(f9)
        size = Shape(f10)  other = Reshape(f3, size)  both = Concat<axis=0>(other, other)
        [accomplice] b = Div(a, both)  y = Mul(b, side) }}"""
)


@pytest.fixture(autouse=True)
def temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def built(tmp_path, spoil):
    trtc.compile(MODEL, "orin", verify=False, dims={"n": (1, 2, 5)}).save(folder := tmp_path / "out")
    engines = Engines(Host(folder, read_manifest(folder)), HostDevice(spoil), BuildOptions(), tmp_path, silent)
    return recovery.recovering(engines, 0, lambda index, parser: engines.build(index, BuildOptions(parser)))


def test_the_other_way_is_tried_and_recorded(tmp_path):
    def spoil(graph, options):
        if not options.parser:
            raise CannotBuild(ASSERTION.format("extents differ"))

    engine = built(tmp_path, spoil)
    assert engine.options.parser
    assert re.match("built through NVIDIA's parser, as directly it fails with: .*extents differ", *engine.stage.repairs)


@pytest.mark.parametrize("error", [CannotBuild(ASSERTION.format("x")), CrashError("the build crashed (Aborted)")])
def test_the_nodes_that_fail_together_are_named_and_saved(error, tmp_path):
    def spoil(graph, options):
        found = [node.op_type for node in graph]
        if "Erf" in found and "Div" in found:
            raise error
        if "Erf" in found:  # another failure, which must not lead the search astray
            raise CannotBuild(ASSERTION.format("y").replace("fuse.cpp", "other.cpp"))

    with pytest.raises(TrtcError, match='with only Erf "guilty", Div "accomplice"\n') as raised:
        built(tmp_path, spoil)
    assert str(raised.value).startswith(str(error))
    folder = Path(re.search(r"help: (\S+) holds", str(raised.value))[1])
    assert ops(onnx.load(folder / "model.onnx")) == ["Erf", "Div"]
    inputs = read_manifest(folder).stages[0].inputs
    assert [(each.min, each.opt, each.max) for each in inputs] == [([2, 4], [4, 4], [10, 4])] * 2
    (result,) = trtc.load(folder, "onnxruntime").run({each.name: floats(4, 4) for each in inputs}).values()
    assert np.isfinite(result).all()


def test_a_known_cause_ends_the_build_at_once(tmp_path):
    tries = []

    def spoil(graph, options):
        tries.append(options)
        raise CannotBuild(ASSERTION.format("OutOfMemory"))

    with pytest.raises(CannotBuild):
        built(tmp_path, spoil)
    assert len(tries) == 1


def test_the_search_keeps_to_its_budget(tmp_path, monkeypatch):
    tries = []

    def spoil(graph, options):
        tries.append(options)
        raise CannotBuild(ASSERTION.format("x"))

    monkeypatch.setattr(recovery, "MOST_BUILDS", 2)
    with pytest.raises(TrtcError, match=r"with only .* and \d+ more"):
        built(tmp_path, spoil)
    assert len(tries) == 4


@needs_rtx
def test_a_real_failure_is_narrowed_down(tmp_path):
    """TensorRT-RTX has no kernel for NonMaxSuppression, so a folder for Orin that is passed off as its own fails."""
    model = parse("""g (float[1, 9, 4] x, float[1, 1, 9] s) => (y) <int64[1] k = {3}, float[1] t = {0.5}> {
        b = Exp(x)  p = Sigmoid(s)  [pick] kept = NonMaxSuppression(b, p, k, t, t)  y = Neg(kept) }""")
    manifest = trtc.compile(model, "orin-jp7", verify=False).save(tmp_path / "out")
    attrs.evolve(manifest, target="rtx").write(tmp_path / "out")
    with pytest.raises(TrtcError, match='in the same way\n  it still fails with only NonMaxSuppression "pick"\n'):
        build_folder(tmp_path / "out", in_process=True)
    (saved,) = tmp_path.glob("trtc-failure-*")
    with pytest.raises(TrtcError, match="has no runners"):
        build_folder(saved, recover=False, in_process=True)
