"""`python -m trtc.bench`. No figure is checked against a clock here, only what is measured and how it is reported."""

import json
import subprocess
import sys
import xml.etree.ElementTree as ET

import numpy as np
import onnx
import pytest

from support import floats, needs_rtx, parse, run
from trtc.bench import compile_time, models
from trtc.bench.bundle import pack, unpack
from trtc.bench.contenders import BASELINE, OURS, Builds, Plan, write_compiled, write_stock
from trtc.bench.latency import measure_latency
from trtc.bench.report import RATIO, Report
from trtc.bench.workloads import write_workload
from trtc.errors import TrtcError, UsageError
from trtc.runtime.manifest import read_manifest

PLAN = Plan("rtx", "fp32", batch=3, usual_batch=2)


@pytest.fixture
def model(tmp_path):
    graph = "g (float[n, 64, 5] x) => (float[n, 64, 5] y) { a = Conv(x, w)  s = Mul(a, c)  y = Relu(s) }"
    onnx.save(parse(graph, w=floats(64, 64, 1), c=np.float32(2)), tmp_path / "tiny.onnx")
    return tmp_path / "tiny.onnx"


@pytest.fixture
def workload(model, tmp_path, monkeypatch):
    monkeypatch.setattr("trtc.bench.workloads.is_installed", lambda peer: False)
    return write_workload(model, tmp_path / "workloads" / "tiny")


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path, {})


def cells(report, table):
    return {each.column: each.value for each in report.figures if each.table == table}


def bench(*arguments, cwd):
    command = [sys.executable, "-m", "trtc.bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_a_report_is_a_table_json_and_a_chart(report, tmp_path):
    report.add("compile time", "a<b", "gain", 2, RATIO)
    report.add("compile time", "c", "gain", 8, RATIO)
    assert "geometric mean  4x" in str(report)
    figures = json.loads((tmp_path / "results.json").read_text())["figures"]
    assert [each["value"] for each in figures] == pytest.approx([2, 8, 4])
    bars = [float(each.get("width")) for each in ET.parse(tmp_path / "chart.svg").findall("{*}rect")[1:]]
    assert np.divide(bars, bars[0]) == pytest.approx([1, 4, 2])


def test_a_peer_that_is_absent_or_fails_is_skipped_with_the_reason(model, report, monkeypatch):
    peers = {"no_such_peer": (), "json": ("-c", "raise SystemExit('broken')"), "time": ("-c", "bytes(1)")}
    monkeypatch.setattr(compile_time, "PEERS", peers)
    compile_time.measure_compile_time({"tiny": model}, "orin", 1, report)
    times = cells(report, "compile time")
    assert times["gain on the fastest peer"] == times["time"] / times["trtc"]
    assert cells(report, "peak memory")["time"] < 50  # its own, and not this process's
    assert report.notes[0].startswith("skipped no_such_peer: it is not installed")
    assert report.notes[1] == "skipped json on tiny: broken"


def test_scaling_compares_each_size_with_the_one_before(report):
    compile_time.measure_scaling("orin", 1, report, sizes=(10, 100))
    assert [each.row for each in report.figures if each.column == "time"] == ["--help", "10 nodes", "100 nodes"]
    assert report.figures[-1].column == "time over the row above"


def test_a_bundle_is_small_and_its_models_answer_nearly_the_same(workload, model, tmp_path):
    pack([workload], tmp_path / "bundle.zip")
    (copy,) = unpack(tmp_path / "bundle.zip", tmp_path / "there")
    assert (tmp_path / "bundle.zip").stat().st_size < model.stat().st_size / 2
    feed = copy.feeds(3)[3]
    assert feed["x"].shape == (3, 64, 5)
    (got,), (wanted,) = run(copy.model, **feed), run(model, **feed)
    assert np.linalg.norm(got - wanted) < 0.015 * np.linalg.norm(wanted)  # the weights have 8 bits
    with pytest.raises(UsageError, match="not a bundle"):
        unpack(model, tmp_path / "elsewhere")


def test_the_stock_baseline_is_the_simplified_file_under_the_same_profile(workload, model, tmp_path):
    workload.slim.write_bytes(model.read_bytes())
    write_stock(workload, PLAN, tmp_path / "stock")
    write_compiled(workload, PLAN, tmp_path / "ours", ())
    (stock,), (ours,) = (read_manifest(tmp_path / side).stages for side in ("stock", "ours"))
    assert (tmp_path / "stock" / stock.onnx).read_bytes() == model.read_bytes()
    assert stock.inputs == ours.inputs
    assert [getattr(ours.inputs[0], corner)[0] for corner in ("min", "opt", "max")] == [1, 2, 3]


@needs_rtx
def test_a_release_with_no_fp16_flag_gets_no_stock_baseline_in_fp16(workload, model, tmp_path):
    workload.slim.write_bytes(model.read_bytes())
    with pytest.raises(TrtcError, match="at this precision"):
        write_stock(workload, Plan("rtx", "fp16", 3, 3), tmp_path / "half")


def test_gains_are_of_device_time_and_accuracy_is_against_the_original(workload, report, tmp_path):
    ready = {(workload, name): tmp_path / name for name in (BASELINE, OURS, "without simplify")}
    for (_, name), folder in ready.items():
        write_compiled(workload, Plan("rtx", "fp16" if name == OURS else "fp32", 3, 3), folder, ())
    measure_latency(ready, 3, None, report, backend="onnxruntime")
    for size in (1, 3):
        found, accuracy = cells(report, f"device time, batch {size}"), cells(report, f"accuracy, batch {size}")
        assert found["gain"] == found["baseline"] / found["trtc"]
        assert 50 < accuracy["trtc, SNR"] < 80 < accuracy["baseline, SNR"]
        assert list(cells(report, f"gain from a rule, batch {size}")) == ["simplify"]


def test_a_workloads_rows_are_repeated_only_if_they_are_too_few(model, tmp_path):
    np.savez(tmp_path / "feed.npz", x=(rows := floats(2, 64, 5)))
    model.with_name("slim.onnx").write_bytes(model.read_bytes())
    feeds = write_workload(model, tmp_path / "tiny").feeds(3)
    np.testing.assert_array_equal(feeds[1]["x"], rows[:1])
    np.testing.assert_array_equal(feeds[3]["x"], rows[[0, 1, 0]])


@needs_rtx
def test_an_engine_is_built_only_for_a_rule_that_changes_the_model(workload, report, tmp_path):
    builds = Builds(Plan("rtx", "fp32", 3, 3, ["weight_folding", "projections"]), tmp_path / "built", 2, None, report)
    builds.run([workload])
    assert {name for _, name in builds.ready} == {BASELINE, OURS, "without weight_folding"}
    assert all(read_manifest(folder).stages[0].cuda_graph for folder in builds.ready.values())
    found = cells(report, "time to an engine")
    assert found["direct, defining"] < found["direct, in all"]
    assert found["gain from the cache"] == found["direct, in all"] / found["direct, cached"]


@needs_rtx
def test_what_the_time_limit_cuts_off_is_skipped(workload, report, tmp_path):
    builds = Builds(PLAN, tmp_path / "built", 2, 1e-9, report)
    builds.run([workload])
    assert not builds.ready
    assert sorted(report.notes) == [f"skipped tiny, {name}: the time limit was reached" for name in (BASELINE, OURS)]


def test_a_model_needs_no_command_and_a_missing_tensorrt_is_a_reason(model, tmp_path):
    done = bench(model, "--section", "latency", "--target", "nano", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "skipped engines: " in done.stdout
    assert (tmp_path / "trtc-bench" / "chart.svg").is_file()


@needs_rtx
def test_the_steps_run_apart_and_the_second_builds_what_the_first_compiled(model, tmp_path):
    given = [model, "-t", "rtx", "--precision", "fp32", "--engines", "kept"]
    assert bench(*given, "--compile-only", cwd=tmp_path).returncode == 0
    (folder,) = (tmp_path / "kept").glob(f"*/tiny/{OURS}")
    compiled = read_manifest(folder).stages[0].onnx_in(folder)
    written = compiled.stat().st_mtime_ns
    assert read_manifest(folder).engines_in(folder) is None
    assert bench(*given, "--build-only", cwd=tmp_path).returncode == 0
    assert all(read_manifest(each).engines_in(each) for each in (folder, folder.with_name(BASELINE)))
    assert compiled.stat().st_mtime_ns == written


def test_a_step_keeps_its_work_with_the_results_unless_told_where(model, tmp_path):
    assert bench(model, "-t", "nano", "--compile-only", cwd=tmp_path).returncode == 0
    (folder,) = (tmp_path / "trtc-bench").glob(f"*/tiny/{OURS}")
    assert read_manifest(folder).accuracy.multiply_adds == 1


def test_an_unknown_model_is_bad_usage(tmp_path):
    done = bench("pipr", cwd=tmp_path)
    assert (done.returncode, 'did you mean "piper"' in done.stderr) == (2, True)


def test_a_model_that_cannot_be_fetched_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(models.Unavailable, match="huggingface_hub is not installed"):
        models.fetch("piper")


@pytest.mark.download
@pytest.mark.parametrize("name", ["minilm-quantized", "ppocr-cls"])
def test_models_are_fetched_by_name(name):
    assert onnx.load(models.fetch(name)).graph.node
