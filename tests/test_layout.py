"""Who may import whom, as docs/architecture.md says."""

import re

from support import ROOT


def test_only_the_pipeline_imports_passes():
    importers = [
        path.name
        for path in (ROOT / "trtc").rglob("*.py")
        if re.search(r"^ *(from|import) trtc\.passes", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert importers == ["pipeline.py"]


def test_every_file_of_passes_holds_a_pass_or_a_pattern():
    files = (ROOT / "passes").glob("[!_]*.py")
    marks = r"@legalize|@simplify|\(Pass\)"
    assert [path.name for path in files if not re.search(marks, path.read_text(encoding="utf-8"))] == []
