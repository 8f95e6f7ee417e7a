"""The commands, as a user meets them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from support import contents, corpus_cases, floats, needs_builder, parse
from trtc import write_triton
from trtc.cli import main

GRID = """g (float[batch,6] x) => (int32[batch,6] y) {
    first = Slice(x, zero, one, one)  rows = Cast<to=6>(first)  y = MatMul(rows, ones) }"""


@pytest.fixture
def trtc(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.onnx, and gives its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(GRID, zero=[0], one=[1], ones=np.ones((1, 6), np.int32)), "model.onnx")
    return lambda line, *more: (main([*line.split(), *more]), *capsys.readouterr())


def test_compile_needs_only_a_target(trtc, tmp_path):
    status, out, _ = trtc("compile model.onnx --target orin")
    manifest = json.loads((tmp_path / "model.trtc" / "manifest.json").read_text())
    assert status == 0
    assert (manifest["format"], manifest["target"], manifest["verification"]["verified"]) == (1, "orin", True)
    assert manifest["stages"][0]["inputs"] == [
        {"name": "x", "dtype": "float32", "min": [1, 6], "opt": [1, 6], "max": [8, 6]}
    ]
    assert all(part in out for part in ("MatMul", "[int_", "--dim batch=1:1:8", "trtc build model.trtc"))


def test_check_lists_blockers_and_writes_nothing(trtc, tmp_path):
    status, out, _ = trtc("check model.onnx --target orin")
    assert status == 0 and "MatMul" in out and "[int_" in out
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_every_blocker_is_reported_at_once(trtc):
    onnx.save(
        parse("g (float[n] x) => (float[n] y) { a = acme.One(x)  y = acme.Two(a) }", domains=["acme"]), "custom.onnx"
    )
    status, _, err = trtc("compile custom.onnx --target orin")
    assert status == 1
    assert 'acme.One "a" cannot run on orin' in err and 'acme.Two "y" cannot run on orin' in err
    assert trtc("check custom.onnx --target orin")[0] == 1


def test_the_report_quotes_the_guard_that_failed(trtc, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = acme.One(x) }", domains=["acme"]), "custom.onnx")
    (tmp_path / "mine.pat").write_text('legalize short_only "" match acme.One(x: f32[n]) when n <= 4 rewrite Neg(x)')
    assert (
        "rule short_only did not apply: n <= 4 could not be proved"
        in trtc("compile custom.onnx -t orin --rules mine.pat")[2]
    )
    assert "n <= 4 could not be proved" in trtc("rules explain short_only custom.onnx --rules mine.pat")[1]
    status, out, _ = trtc("compile custom.onnx -t orin --rules mine.pat --dim n=1:2:4")
    assert status == 0 and "not verified" in out


def test_inspect_reads_models_and_folders(trtc):
    found = json.loads(trtc("inspect model.onnx --json")[1])
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 6]}]
    trtc("compile model.onnx -t orin --minShapes=x:2x6 --optShapes=x:3x6 --maxShapes=x:5x6")
    assert "min [2, 6]  opt [3, 6]  max [5, 6]" in trtc("inspect model.trtc")[1]


def test_targets_are_listed_and_a_misspelt_one_is_corrected(trtc):
    assert "8.5, 8.6, 10.3, 10.16" in trtc("targets")[1]
    status, _, err = trtc("check model.onnx --target orni")
    assert status == 2 and 'did you mean "orin"' in err


def test_rules_are_listed_and_tested(trtc, tmp_path):
    assert "nested_concat" in trtc("rules list")[1]
    (tmp_path / "mine.pat").write_text('simplify bad ""\nmatch Relu(x)\nrewrite x\nexample (x: f32[9]) => Relu(x)')
    status, out, _ = trtc("rules test mine.pat")
    assert status == 1 and out.startswith("mine.pat:4: rule bad: the outputs differ")
    (tmp_path / "mine.pat").write_text("")
    assert trtc("rules test mine.pat") == (2, "", "error: there is no rule to test in mine.pat\n")


def test_given_inputs_are_verified_with(trtc):
    np.savez("feed.npz", x=floats(20, 6))
    status, out, _ = trtc("compile model.onnx -t orin --inputs feed.npz")
    assert status == 0 and "1 given" in out and "1 to 20" in out
    np.savez("wrong.npz", X=floats(2, 6))
    status, _, err = trtc("compile model.onnx -t orin --inputs wrong.npz")
    assert status == 2 and 'did you mean "x"' in err


def lacks_external_data(path, whole):
    model = parse("g (float[n,40] x) => (float[n,40] y) { y = MatMul(x, w) }", w=floats(40, 40))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    (path.parent / "weights.bin").unlink()


BAD_FILES = {
    "no such file": lambda path, whole: None,
    "is empty": lambda path, whole: path.write_bytes(b""),
    "truncated": lambda path, whole: path.write_bytes(whole[: len(whole) // 2]),
    "not an ONNX model": lambda path, whole: path.write_text("<!DOCTYPE html><title>Sign in</title>"),
    "Git LFS pointer": lambda path, whole: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
    "weights.bin, which is missing": lacks_external_data,
    "is a directory": lambda path, whole: path.mkdir(),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line_and_damages_nothing(trtc, tmp_path, message):
    trtc("compile model.onnx -t orin -o out")
    before = contents(tmp_path / "out")
    BAD_FILES[message](tmp_path / "bad.onnx", (tmp_path / "model.onnx").read_bytes())
    status, out, err = trtc("compile bad.onnx -t orin -o out")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert contents(tmp_path / "out") == before


def test_a_file_cut_anywhere_is_refused(trtc, tmp_path):
    whole = (tmp_path / "model.onnx").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert trtc("check cut.onnx -t orin")[0] == 2, length


def test_only_a_folder_that_trtc_made_is_replaced(trtc, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    assert trtc("compile model.onnx -t orin -o mine")[0] == 2
    assert trtc("compile model.onnx -t orin -o model.onnx")[0] == 2
    assert trtc("compile model.onnx -t orin -o out")[0] == trtc("compile model.onnx -t nano -o out")[0] == 0
    (tmp_path / "out" / "notes.txt").write_text("keep")
    status, _, err = trtc("compile model.onnx -t orin -o out")
    assert status == 2 and "notes.txt" in err
    assert (tmp_path / "mine" / "notes.txt").read_text() == (tmp_path / "out" / "notes.txt").read_text() == "keep"


def test_help_does_not_load_the_heavy_libraries():
    code = "import sys, trtc.cli\ntry: trtc.cli.main(['compile', '--help'])\nfinally: print({'onnx', 'numpy', 'lark'} & set(sys.modules))"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.startswith("usage: trtc compile") and out.endswith("set()\n")


@needs_builder
def test_engines_alone_leave_no_onnx(trtc, tmp_path):
    onnx.save(parse("g (float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }"), "relu.onnx")
    status, out, _ = trtc("compile relu.onnx -t native --emit engine -o out --report page.html --triton repo")
    assert status == 0 and "dynamic batches of up to 8" in out and "--onnx" not in out
    assert contents(tmp_path / "out").keys() - {"timing.cache"} == {"answers.npz", "manifest.json", "model.engine"}
    assert "model.engine" in (tmp_path / "page.html").read_text()
    assert "no ONNX, model.engine" in trtc("inspect out")[1]
    np.savez("feed.npz", x=floats(2, 4))
    for command in ("build out", "inspect out --trtexec", "run out --inputs feed.npz --backend onnxruntime"):
        status, _, err = trtc(command)
        assert status == 2 and "no ONNX" in err and "--emit both" in err
    served = write_triton("out", "repo", "relu")
    assert served.has_plans and served.max_batch_size == 0 and "no ONNX" in served.notes[0]
    assert trtc("compile relu.onnx -t native --emit both -o out")[0] == 0
    assert {"model.onnx", "model.engine"} <= contents(tmp_path / "out").keys()


def test_a_model_that_stays_illegal_still_gets_its_page(trtc, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = acme.One(x) }", domains=["acme"]), "custom.onnx")
    assert trtc("compile custom.onnx -t orin --report page.html")[0] == 1
    page = (tmp_path / "page.html").read_text()
    assert "Cannot be compiled" in page and "acme.One" in page
    assert trtc("compile model.onnx -t orin --report page.html")[0] == 0
    assert "Verified" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "check model.onnx --report model.onnx",
        "compile model.onnx --report ./model.onnx",
        "compile model.onnx --report model.trtc/page.html",
        "compile model.onnx -o a/b --report a",
        "compile model.onnx --triton repo --report repo/model/page.html",
    ],
)
def test_the_page_takes_nothing_elses_place(trtc, tmp_path, command):
    before = contents(tmp_path)
    status, _, err = trtc(command, "-t", "orin")
    assert status == 2 and "--report" in err and contents(tmp_path) == before


def test_what_is_decomposed_for_a_dynamic_batch_is_listed_as_fixed(trtc):
    onnx.save(parse("g (float[1,3,2,2] x) => (float[1,3] y) { y = Det(x) }"), "fixed.onnx")
    status, out, _ = trtc("compile fixed.onnx -t orin --batch 1:2:4")
    assert status == 0 and "1 nodes ->" in out and "1 Det: " in out


@pytest.mark.parametrize("case", corpus_cases("models", ["faster-rcnn"]))
def test_the_summary_fits_one_screen(trtc, case):
    status, out, _ = trtc("compile -t orin --no-verify -o out", str(case / "model.onnx"))
    assert status == 0 and sum(-(-len(line) // 120) for line in out.splitlines()) <= 24


def test_the_summary_has_the_oldest_releases_trtexec_command_if_not_all_fit(trtc):
    name = "x" * 90
    onnx.save(parse(f"g (float[n] {name}) => (float[n] y) {{ y = Relu({name}) }}"), "long.onnx")
    out = trtc("compile long.onnx -t orin -o out")[1]
    assert (out.count("trtexec --onnx"), "# on TensorRT 8.5" in out, "later releases" in out) == (1, True, True)


def test_long_trtexec_commands_are_left_to_inspect(trtc):
    name = "x" * 300
    onnx.save(parse(f"g (float[n] {name}) => (float[n] y) {{ y = Relu({name}) }}"), "long.onnx")
    assert "trtc inspect out --trtexec" in trtc("compile long.onnx -t orin-jp6 -o out")[1]
    assert trtc("inspect out --trtexec")[1].startswith(
        f"trtexec --onnx=out/model.onnx --saveEngine=model.plan --minShapes={name}:1 "
    )


def test_a_plain_compilation_loads_only_what_it_uses(trtc):
    code = "import sys, trtc.cli; trtc.cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "compile", "model.onnx", "-t", "orin", "--emit", "onnx", "--no-verify"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    unused = ("verify", "precision", "batch.lifting", "serving.repository", "bench", "report", "backend.tensorrt")
    assert "trtc.compiler.compile" in loaded and not {"onnxruntime", *(f"trtc.{each}" for each in unused)} & set(loaded)
