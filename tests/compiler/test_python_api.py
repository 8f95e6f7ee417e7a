"""trtc inside other people's programs, and other people's code inside trtc."""

import runpy
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import ROOT, ops, parse, run
from trtc.cli import main

EXAMPLES = ROOT / "examples"
CUSTOM = "g (float[n] x) => (float[n] y) { p = acme.Probe(x)  c = acme.Cube(p)  s = acme.Snake<alpha=1.0>(c)  y = Identity(s) }"


def test_an_extension_brings_rules_patterns_and_passes():
    result = trtc.compile(parse(CUSTOM, domains=["acme"]), "orin", rules=EXAMPLES / "extension.py")
    assert {"drop_probes", "cube", "snake"} <= result.manifest.rules.keys()
    np.testing.assert_allclose(run(result.model, x=np.float32([2]))[0], [8 + np.sin(8) ** 2], rtol=1e-6)


def test_a_helper_serves_the_users_rules_and_is_type_checked(tmp_path):
    rules = [EXAMPLES / "extension.py", tmp_path / "mine.pat"]
    model = parse("g (int32[n] x) => (int32[n] y) { c = Max(x, one)  y = Abs(c) }", one=np.int32(1))
    rules[1].write_text('simplify positive_abs "" match Abs(x) when is_positive(x) rewrite x')
    assert ops(trtc.compile(model, "orin", rules=rules).model) == ["Max"]
    rules[1].write_text('simplify positive_abs "" match Abs(x) when is_positive(3) rewrite x')
    with pytest.raises(trtc.UsageError, match="expected a tensor"):
        trtc.compile(model, "orin", rules=rules)


def test_a_package_ships_rules_through_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "acme_rules-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[trtc.extensions]\nacme = acme_rules:extension\n")
    (tmp_path / "acme_rules.py").write_text(
        f"import trtc\nextension = trtc.Extension([{str(EXAMPLES / 'snake.pat')!r}])"
    )
    model = parse("g (float[n] x) => (float[n] y) { y = acme.Snake<alpha=1.0>(x) }", domains=["acme"])
    assert trtc.check(model, "orin").remaining
    monkeypatch.syspath_prepend(tmp_path)
    assert not trtc.check(model, "orin").remaining


def test_the_pipeline_runs_among_other_passes(capsys):
    runpy.run_path(str(EXAMPLES / "among_other_passes.py"))
    printed = capsys.readouterr().out
    assert printed.startswith("opset 17") and "Erf" in printed


def test_the_pipeline_runs_inside_pytorchs_exporter(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "torch_exporter.py"))
    assert "matches PyTorch" in capsys.readouterr().out
    assert not trtc.check("block.onnx", "orin").fixed


def test_the_library_is_silent_and_leaves_its_input_intact_on_failure(capfd):
    model = ir.from_proto(parse("g (float[n] x) => (float[n] y) { g = Gelu(x)  y = acme.Op(g) }", 20, ["acme"]))
    before = str(model)
    with pytest.raises(trtc.IllegalModel) as caught:
        trtc.compile(model, "orin")
    trtc.compile(parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20), "orin")
    assert [each.op for each in caught.value.blockers] == ["acme.Op"]
    assert str(model) == before
    assert capfd.readouterr() == ("", "")


def test_everything_public_imports_and_compiles_without_tensorrt():
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorrt", "tensorrt_rtx", "cuda"]))
import onnx.parser, trtc
[getattr(trtc, name) for name in trtc.__all__]
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 20]> g (float[n] x) => (float[n] y) { y = Gelu(x) }')
print(trtc.compile(model, "orin").manifest.verification.verified)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"


def test_a_trace_shows_changes_dumps_graphs_and_counts(tmp_path):
    shown = []
    trace = trtc.Trace(["gelu"], shown.append, tmp_path)
    trtc.check(parse("g (float[n] x) => (float[n] y) { g = Gelu(x)  y = Neg(g) }", 20), "orin", trace=trace)
    (change,) = shown
    assert "- %g: float32[n] = Gelu(%x)" in change and "= Erf(" in change
    first, *_, last = (path.read_text() for path in sorted(tmp_path.iterdir()))
    assert "Gelu" in first and "Gelu" not in last
    assert trace.fired["gelu"] == 1 and trace.seconds["gelu"] > 0


def test_the_report_is_self_contained_and_names_stay_text(tmp_path, monkeypatch):
    name = '<script src="x">&'
    model = parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20)
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    assert main(["compile", "m.onnx", "-t", "orin", "--report", "r.html"]) == 0
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page.handle_data = texts.append
    page.feed((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in tags)
    assert {"Blockers and their fixes", "Stages", "Profile", "Operators", f'Gelu "{name}"', "gelu"} <= set(texts)
