import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.test_case import TestCase as NodeTest

from support import floats, parse
from trtc.bench.node_tests import is_ordinary, write_case


def bench(*args):
    return subprocess.run([sys.executable, "-m", "trtc.bench", *map(str, args)], capture_output=True, text=True)


def node_test(name, graph, inputs, outputs):
    return NodeTest(name, name, None, None, parse(graph), [(inputs, outputs)], "node", 1e-3, 1e-7)


X = floats(2, 3)
SCALED = node_test(
    "test_mul", "g (float[2,3] x, float[3] s) => (float[2,3] y) { y = Mul(x, s) }", [X, X[0]], [X * X[0]]
)


def test_a_node_test_becomes_a_case_with_its_vectors_constant(tmp_path):
    write_case(SCALED, tmp_path / "mul")
    graph = onnx.load(tmp_path / "mul" / "model.onnx").graph
    assert [each.name for each in graph.input] == list(np.load(tmp_path / "mul" / "feed0.npz")) == ["x"]
    assert [each.name for each in graph.initializer] == ["s"]


@pytest.mark.parametrize(
    ("name", "dtype", "ordinary"),
    [("a", "uint8", True), ("a_expanded", "float", False), ("a", "string", False), ("a", "float8e5m2", False)],
)
def test_only_ordinary_tests_are_kept(name, dtype, ordinary):
    assert is_ordinary(node_test(name, f"g ({dtype}[2] x) => ({dtype}[2] y) {{ y = Identity(x) }}", [], [])) == ordinary


def test_each_case_gets_its_verdict(tmp_path):
    write_case(SCALED, tmp_path / "right")
    shutil.copytree(tmp_path / "right", tmp_path / "other")
    np.savez(tmp_path / "other" / "expected0.npz", y=X)
    shutil.copytree(tmp_path / "right", tmp_path / "broken")
    (tmp_path / "broken" / "model.onnx").write_bytes(b"not a model")
    done = bench("corpus", tmp_path, "--target", "orin", "--way", "onnx", "--jobs", 1, "--json", tmp_path / "log")
    verdicts = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {each["case"]: each["status"] for each in verdicts} == {
        "right": "ok",
        "other": "disputed",
        "broken": "refused",
    }
    assert done.returncode == 1
    assert "onnx: 1 of 3 pass" in done.stdout


def test_the_time_limit_leaves_cases_out(tmp_path):
    write_case(SCALED, tmp_path / "case")
    assert "1 not reached" in bench("corpus", tmp_path, "--target", "orin", "--way", "onnx", "--time-limit", 0).stdout


def test_a_folder_without_cases_is_bad_usage(tmp_path):
    done = bench("corpus", tmp_path, "--target", "orin")
    assert done.returncode == 2
    assert "holds no case" in done.stderr
