"""What import-linter cannot see of the layout."""

import subprocess
import sys

import trtc
from support import ROOT, parse
from trtc.pipeline.default import GROUPS, shipped_patterns


def test_every_file_of_rules_has_its_place_in_the_order():
    modules = (
        path
        for path in (ROOT / "passes").rglob("*.py")
        if any(line.startswith(("@legalize", "@simplify")) for line in path.read_text().splitlines())
    )
    files = [".".join(path.relative_to(ROOT / "passes").with_suffix("").parts) for path in modules]
    files += [path.name for path in (ROOT / "patterns").glob("*.pat")]
    assert sorted(source for group in GROUPS for source in group.sources) == sorted(files)


def test_no_two_shipped_rules_share_a_name():
    names = [each.name for each in shipped_patterns()]
    assert len(names) == len(set(names))


def test_the_runtime_loads_nothing_of_the_compiler(tmp_path):
    trtc.compile(parse("g (float[n] x) => (y) { y = Relu(x) }"), "orin").save(tmp_path / "out")
    script = """import sys, trtc, trtc.runtime.engine_runner
assert trtc.load(sys.argv[1]).run({"x": [-1.0, 2.0]})["y"].tolist() == [0, 2]
print(*sys.modules)"""
    loaded = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "out"], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"onnx", "onnx_ir", "sympy", "lark", "rich", "ml_dtypes"}.isdisjoint(loaded)
    assert {name.split(".")[1] for name in loaded if name.startswith("trtc.")} == {"errors", "runtime", "support"}
