"""`python -m trtc.bench int8`."""

import argparse
import json
import shutil

import numpy as np
import onnx
import pytest

from support import floats, needs_gpu, parse
from trtc.bench import int8_engines, int8_host
from trtc.bench.report import Report
from trtc.bench.workloads import Workload
from trtc.cli import dispatch

TOOLS = ["--tool", "trtc", "--tool", "ort-minmax"]
CONTENDERS = ["baseline", "trtc", "int8-trtc", "int8-ort-minmax"]


def stream(is_unseen):
    return ({"x": floats(1, 32, 8, 8, seed=2 * at + is_unseen)} for at in range(100))


def bench(root, target, *flags):
    """The figures by table, row and column, and the notes."""
    given = ["int8", root / "tiny", "-t", target, "--engines", root / "kept", "-o", root / "out", "--large-batch", 4]
    assert dispatch(argparse.ArgumentParser(), "trtc.bench", {"int8": ""}, list(map(str, [*given, *flags]))) == 0
    results = json.loads((root / "out/results.json").read_text())
    return {(x["table"], x["row"], x["column"]): x["value"] for x in results["figures"]}, results["notes"]


def prepare(root, target):
    (root / "tiny").mkdir()
    body = "a = Conv<pads=[1,1,1,1]>(x, v)  b = Relu(a)  c = Conv(b, w)  d = GlobalAveragePool(c)  y = Flatten(d)"
    weights = {"v": floats(32, 32, 3, 3) / 16, "w": floats(32, 32, 1, 1, seed=1) / 4}
    model = parse(f"g (float[n,32,8,8] x) => (float[n,32] y) {{ {body} }}", opset=13, **weights)
    onnx.save(model, root / "tiny/model.onnx")
    np.savez(root / "tiny/feed.npz", x=floats(4, 32, 8, 8, seed=300))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(int8_host.STREAMS, "tiny", stream)
        return bench(root, target, *TOOLS, "--samples", 16, "--unseen", 6, "--compile-only")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    pytest.importorskip("tensorrt_rtx")
    return (root := tmp_path_factory.mktemp("int8")), prepare(root, "rtx"), root / "kept/trtc-rtx-fp16-4-4/tiny"


def test_each_tool_gets_its_agreement_and_its_cost(prepared):
    _, (figures, notes), _ = prepared
    assert notes == []
    for tool in ("trtc", "ort-minmax"):
        found = {column: value for (_, row, column), value in figures.items() if row == tool}
        assert 20 < found["SNR, dB"] < 60 and (found["inputs"], found["samples"]) == (6, 16)
        assert 0 < found["calibration"] < found["in all"] and found["peak memory"] > 10


def test_a_machine_without_the_samples_builds_what_was_prepared(prepared):
    root, (before, _), place = prepared
    figures, notes = bench(root, "rtx", *TOOLS, "--tool", "trtx", "--build-only")
    assert before.items() <= figures.items()
    (skipped,) = (each for each in notes if each.startswith("skipped tiny"))
    assert "tiny, trtx: there is no such tool" in skipped
    assert all(list((place / each).glob("*.engine")) for each in CONTENDERS)


def test_each_engine_is_timed_against_both_in_fp16_and_compared_with_the_float_model(prepared, tmp_path):
    root, (on_host, _), place = prepared
    shutil.copytree(place, place := tmp_path / "tiny", ignore=shutil.ignore_patterns("baseline"))
    shutil.copytree(place / "trtc", place / "baseline")
    ready = {(Workload(root / "tiny"), each): place / each for each in [*CONTENDERS, "int8-lost"]}
    shutil.copytree(place / "int8-trtc", place / "int8-lost", ignore=shutil.ignore_patterns("*.onnx"))
    int8_engines.measure_engines(ready, 4, report := Report(tmp_path, {}), "onnxruntime")
    figures = {(each.table, each.row, each.column): each.value for each in report.figures}
    ours = figures["device time, batch 4", "tiny", "int8-trtc"]
    for side in ("stock fp16", "trtc's fp16"):
        theirs = figures["device time, batch 4", "tiny", side]
        assert figures[f"gain on {side}, batch 4", "tiny", "int8-trtc"] == pytest.approx(theirs / ours)
    found = figures["tiny as an engine", "int8-trtc", "SNR, dB"]
    assert found == pytest.approx(on_host["tiny on the host", "trtc", "SNR, dB"], abs=0.5)
    assert [each.partition(":")[0] for each in report.notes] == ["skipped running tiny, int8-lost"]


@needs_gpu
@pytest.mark.gpu
def test_on_a_gpu_the_engines_agree_with_the_float_model(tmp_path):
    prepare(tmp_path, "native")
    figures, notes = bench(tmp_path, "native", *TOOLS)
    assert not [each for each in notes if each.startswith("skipped")]
    assert all(figures["tiny as an engine", each, "SNR, dB"] > 20 for each in CONTENDERS[2:])
