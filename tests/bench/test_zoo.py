import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

from support import floats, parse
from trtc.bench.zoo_models import ZOO


def zoo(folder, only, *flags):
    command = ["zoo", "--cases", folder, "--only", only, "--target", "orin", "--way", "onnx", "--jobs", "1", *flags]
    return subprocess.run([sys.executable, "-m", "trtc.bench", *map(str, command)], capture_output=True, text=True)


def keep(folder, batch=None, **about):
    folder.mkdir()
    (folder / "case.json").write_text(json.dumps({"target_only": True, **about}))
    if batch:
        onnx.save(parse("g (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }"), folder / "model.onnx")
        np.savez(folder / "feed0.npz", x=floats(batch, 3))


def test_every_dynamic_dimension_has_two_sizes():
    assert len(ZOO) >= 25 and min(Counter(each.field for each in ZOO.values()).values()) >= 2
    for name, each in ZOO.items():
        free = {size for spec in each.inputs.values() for size in spec.shape if isinstance(size, str)}
        assert free == each.sizes.keys() and all(len(set(pair)) == 2 for pair in each.sizes.values()), name


def test_kept_cases_are_scored_at_default_ranges_and_failed_exports_are_not(tmp_path):
    keep(tmp_path / "raft-script", batch=2)
    keep(tmp_path / "raft-dynamo", export_failure="no such operator")
    keep(tmp_path / "bloom-script", batch=100)
    done = zoo(tmp_path, "raft|bloom-script")
    assert "raft-dynamo: the exporter failed: no such operator" in done.stdout
    assert "2 of 3 cases exported" in done.stdout and "1 of 2 pass" in done.stdout
    assert "outside the compiled range" in done.stdout and done.returncode == 1


def test_a_folder_that_is_no_case_is_left_alone(tmp_path):
    (tmp_path / "raft-script").mkdir()
    (tmp_path / "raft-script" / "notes.txt").write_text("mine")
    assert "has no case.json" in zoo(tmp_path, "raft-script").stderr
    assert (tmp_path / "raft-script" / "notes.txt").read_text() == "mine"


def test_an_export_is_scored(tmp_path):
    pytest.importorskip("torch")
    assert "1 of 1 pass" in zoo(tmp_path, "dgcnn-script").stdout
    assert sorted(each.name for each in (tmp_path / "dgcnn-script").glob("feed*")) == ["feed0.npz", "feed1.npz"]
