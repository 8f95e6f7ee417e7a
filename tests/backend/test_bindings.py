"""Every TensorRT name that trtc uses exists in each release's real Python bindings, which `.ci/bindings` installs."""

import ast
import json
import os
import subprocess
import sys

import pytest

from support import ROOT

BINDINGS = ROOT / ".venv" / "bindings"
RELEASES = ("8.6", "10.3", "10.16", "11")
# What trtc uses only on the releases that have it, by the releases that do not.
GUARDED = {
    "8.6": "BF16 BUILD STRONGLY_TYPED TensorRTPhase get_creator progress_monitor",
    "8.6 10.3": "CumulativeOperation",
    "10.3 10.16 11": "FASTER_DYNAMIC_SHAPES_0805 tensor_format",
    "11": """EXPLICIT_BATCH FP16 OBEY_PRECISION_CONSTRAINTS algorithm_selector algorithm_variant get_algorithm_io_info
        get_plugin_creator output_type_is_set set_output_type""",
}

pytestmark = pytest.mark.skipif(not BINDINGS.is_dir(), reason="run .ci/bindings first")


def survey(release):
    folder, helpers = BINDINGS / release, ROOT / "tests" / "helpers"
    paths = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{folder}{os.pathsep}{helpers}"}
    command = [sys.executable, helpers / "binding_names.py"]
    return json.loads(subprocess.run(command, env=os.environ | paths, stdout=subprocess.PIPE, check=True).stdout)


def attributes_in_source():
    """Those of the files that handle TensorRT's objects. One plain word, such as `max`, may be anyone's."""
    sources = (path.read_text() for path in (ROOT / "trtc").rglob("*.py"))
    trees = (ast.parse(text) for text in sources if ".trt." in text or ".trt," in text)
    names = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return {name for name in names if "_" in name or not name.islower()}


def test_the_bindings_have_what_trtc_uses():
    """One test, as each release is compared with the others."""
    found = {release: survey(release) for release in RELEASES}
    # Every converter and every build option has run on stand-ins for the real classes.
    assert {release: each["lacking"] for release, each in found.items()} == {release: [] for release in RELEASES}
    assert all("IGatherLayer.axis" in each["used"] and len(each["used"]) > 200 for each in found.values())
    # The rest, such as running an engine, is read from the source.
    known = attributes_in_source() & {name for each in found.values() for name in each["names"]}
    for release, each in found.items():
        guarded = {name for releases, names in GUARDED.items() if release in releases.split() for name in names.split()}
        assert known - set(each["names"]) - guarded == set(), f"TensorRT {release} lacks these"
