import argparse
import json

import numpy as np
import pytest

from fake_gpu import FakeLibrary, load_on_fake_gpu
from state_support import decoder
from support import floats, parse
from trtc import compile
from trtc.bench import overhead, tokens
from trtc.bench.report import Report
from trtc.cli import dispatch


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A decoder under the names that the benchmark expects, compiled for both sides."""
    (source := tmp_path_factory.mktemp("tokens") / "tiny").mkdir()
    model, names = decoder(positions=48), {"ids": "input_ids", "mask": "attention_mask", "y": "logits"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
        for dim in (dim for dim in value.type.tensor_type.shape.dim if dim.dim_param == "all"):
            dim.dim_param = "past + tokens"
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names.get(each, each) for each in side]
    (source / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(source / "feed.npz", input_ids=[[3, 9, 14]])
    assert bench(source, "--compile-only") == []
    (source / "model.onnx").unlink()  # all that follows has only what was prepared
    return tokens._Case(source, source.parent / "tokens-orin-fp32-40" / "tiny", None, 40, 2, 8)


def bench(source, *flags):
    """Its notes. The prompt takes two calls."""
    given = ["-t", "orin", "--precision", "fp32", "--tokens", "8", "--capacity", "40", "--prompt", "2", *flags]
    arguments = ["tokens", str(source), "-o", str(source.parent), *given]
    assert dispatch(argparse.ArgumentParser(), "trtc.bench", {"tokens": ""}, arguments) == 0
    return json.loads((source.parent / "results.json").read_text())["notes"]


def test_a_dry_run_compares_the_tokens(prepared):
    sides = "baseline and trtc", "baseline and the float model", "trtc and the float model"
    assert bench(prepared.source, "--backend", "onnxruntime") == [
        f"tiny, {x}: all 8 tokens are the same" for x in sides
    ]
    results = json.loads((prepared.source.parent / "results.json").read_text())
    assert {"baseline", "trtc", "gain"} <= {each["column"] for each in results["figures"]}


@pytest.mark.parametrize("version", [(8, 5), (10, 3)])
def test_both_loops_on_the_device_give_the_tokens_of_the_host(prepared, monkeypatch, version):
    expected = tokens._measure(prepared, "baseline", "onnxruntime")
    monkeypatch.setattr("trtc.load", lambda folder, backend: load_on_fake_gpu(folder, FakeLibrary(version)))
    for side in ("baseline", "trtc"):
        found = tokens._measure(prepared, side, "tensorrt")
        assert found.tokens == expected.tokens and found.margins == pytest.approx(expected.margins, abs=1e-5)


def test_the_overhead_is_reported_for_each_way_of_calling(tmp_path):
    compile(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "orin", verify=False).save(tmp_path / "out")
    overhead.measure(load_on_fake_gpu(tmp_path / "out"), {"x": floats(4)}, report := Report(tmp_path, {}), runs=3)
    assert [each.column for each in report.figures] == ["new outputs", "out", "out and stream", "the engine"]
