"""trtc replaces only what it wrote itself, for the same model, and nobody has changed since."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtc
from support import contents, floats, needs_builder, parse
from trtc.cli import main
from trtc.compiler import compiled
from trtc.files.atomic import replacing_entries
from trtc.runtime.manifest import read_manifest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses links and pipes")

COMPILE = "compile a/model.onnx -t orin --no-verify"
RUN = "run model.trtc --inputs feed.npz --backend onnxruntime -o"


def export(path, seed, **options):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(
        parse("g (float[n,40] x) => (float[n,40] y) { y = MatMul(x, w) }", w=floats(40, 40, seed=seed)), path, **options
    )


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Two models of one name, of which the first is compiled, and a feed."""
    monkeypatch.chdir(tmp_path)
    export("a/model.onnx", 1)
    export("b/model.onnx", 2)
    np.savez("feed.npz", x=floats(2, 40))
    succeeds(COMPILE)


def succeeds(line):
    assert main(line.split()) == 0


@pytest.fixture
def refusal(tmp_path, capsys):
    """The message of a command that is refused, and changes nothing."""

    def refuse(line):
        before = contents(tmp_path)
        assert (main(line.split()), contents(tmp_path)) == (2, before)
        return capsys.readouterr().err

    return refuse


def assert_is_result(file):
    np.testing.assert_allclose(np.load(file)["y"], floats(2, 40) @ floats(40, 40, seed=1), atol=1e-4)


@pytest.mark.parametrize(
    "victim",
    ["feed.npz", "link", "hard", "other.npz", "a/model.onnx", "model.trtc/model.onnx", "model.trtc/manifest.json", "a"],
)
def test_a_result_takes_nothing_elses_place(refusal, victim):
    Path("link").symlink_to("feed.npz")
    os.link("feed.npz", "hard")
    shutil.copy("feed.npz", "other.npz")
    assert f"-o: {victim} " in refusal(f"{RUN} {victim}")


def test_a_result_that_is_fed_back_is_not_replaced(refusal):
    trtc.compile(parse("g (float[n,40] y) => (float[n,40] z) { z = Neg(y) }"), "orin").save("next")
    succeeds(f"{RUN} result.npz")
    assert "also the file of inputs" in refusal("run next --inputs result.npz -o result.npz")
    np.savez("y.npz", y=floats(1, 40))
    succeeds("run next --inputs y.npz -o result.npz")
    assert list(np.load("result.npz")) == ["z"]


def test_an_unmarked_result_is_replaced_and_stays_private():
    np.savez("result.npz", y=floats(1))
    Path("result.npz").chmod(0o600)
    succeeds(f"{RUN} result.npz")
    assert_is_result("result.npz")
    assert Path("result.npz").stat().st_mode & 0o777 == 0o600


def test_links_are_written_through():
    for link, command in {"result.npz": RUN, "page.html": f"{COMPILE} --report"}.items():
        Path(link).symlink_to(f"b/{link}")
        for _ in ("dangling", "not dangling"):
            succeeds(f"{command} {link}")
            assert Path(link).is_symlink()
    assert_is_result("b/result.npz")
    assert "not verified" in Path("b/page.html").read_text()


def test_a_loop_of_links_stays(refusal):
    Path("loop").symlink_to("loop")
    assert "loop" in refusal(f"{RUN} loop") and "loop" in refusal(f"{COMPILE} -o loop")
    assert Path("loop").is_symlink()


def test_a_pipe_is_written_through():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        succeeds(f"{RUN} pipe")
        assert_is_result(io.BytesIO(reader.read()))
    assert Path("pipe").is_fifo()


def test_a_result_on_standard_output_has_it_to_itself():
    done = subprocess.run([sys.executable, "-m", "trtc", *RUN.split(), "/dev/stdout"], capture_output=True, check=True)
    assert_is_result(io.BytesIO(done.stdout))
    assert b"ran on" in done.stderr and b"ran on" not in done.stdout


@pytest.mark.parametrize("name", ["notes.txt", "model.onnx", "model.onnx.data", "model.engine", "timing.cache/notes"])
def test_a_file_of_the_users_in_the_folder_stops_a_compilation(refusal, name):
    path = Path("model.trtc", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert Path(name).parts[0] in refusal(COMPILE)


def test_an_edit_is_found_whatever_its_size_and_time(refusal):
    path = Path("model.trtc/model.onnx")
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "model.onnx has been changed" in refusal(COMPILE)


def edit_json(path, edit):
    data = json.loads(Path(path).read_text())
    edit(data)
    Path(path).write_text(json.dumps(data))


def test_an_edited_manifest_stays(refusal):
    edit_json("model.trtc/manifest.json", lambda data: data["stages"][0]["inputs"][0].update(max=[99, 40]))
    assert "manifest.json has been changed" in refusal(COMPILE)


@needs_builder
@pytest.mark.parametrize("name", ["model.onnx", "model.engine"])
def test_building_does_not_make_an_edit_trtcs_own(refusal, name):
    again = "compile a/model.onnx -t native --no-verify --emit onnx"
    succeeds(again)
    if name == "model.onnx":
        export("model.trtc/model.onnx", 3)
    succeeds("build model.trtc")
    if name == "model.engine":
        Path("model.trtc/model.engine").write_text("mine")
    assert f"{name} has been changed" in refusal(again)
    Path("model.trtc", name).unlink()
    succeeds(again)


@pytest.mark.parametrize("source", ["model.trtc/model.onnx", "link.onnx"])
def test_the_source_is_never_replaced(refusal, source):
    Path("link.onnx").symlink_to("model.trtc/model.onnx")
    assert "being compiled" in refusal(f"compile {source} -t nano -o model.trtc")
    with pytest.raises(trtc.UsageError, match="being compiled"):
        trtc.compile(source, "nano", verify=False).save("model.trtc")


@pytest.mark.parametrize("saved", ["model.trtc/notes.txt", "model.trtc/model.onnx", "model.trtc/a/b", "new/notes.txt"])
def test_a_file_that_is_saved_during_the_work_stays(tmp_path, monkeypatch, saved):
    save_model, expected = compiled.save_model, {}

    def meddle(*arguments):
        Path(saved).parent.mkdir(exist_ok=True)
        Path(saved).write_text("mine")
        expected.update({name: data for name, data in contents(tmp_path).items() if not name.startswith(".trtc-")})
        save_model(*arguments)

    monkeypatch.setattr(compiled, "save_model", meddle)
    with pytest.raises(trtc.UsageError, match="was saved while trtc worked"):
        trtc.compile("a/model.onnx", "nano", verify=False).save(Path(saved).parts[0])
    assert contents(tmp_path) == expected


def test_an_entry_that_appears_during_the_work_stays():
    with pytest.raises(trtc.UsageError, match="was saved while"), replacing_entries(Path("a"), []) as fresh:
        (fresh / "model.engine").write_text("trtc's")
        Path("a/model.engine").write_text("mine")
    assert Path("a/model.engine").read_text() == "mine"


def test_another_model_of_the_same_name_replaces_nothing_unless_told_to(refusal):
    other = "compile b/model.onnx -t orin --no-verify"
    succeeds(f"{COMPILE} --triton repo")
    assert f"another model, compiled from {Path('a/model.onnx').resolve()}" in refusal(other)
    assert "--model-name" in refusal(f"{other} -o b/model.trtc --triton repo")
    succeeds(f"{other} -o b/model.trtc")
    assert "--model-name" in refusal("build b/model.trtc --triton repo")
    with pytest.raises(trtc.UsageError, match="another model"):
        trtc.write_triton("b/model.trtc", "repo")
    succeeds(f"{other} -o model.trtc --triton repo --model-name model")
    assert Path("model.trtc/model.onnx").read_bytes() == Path("b/model.trtc/model.onnx").read_bytes()


def test_models_that_differ_only_in_external_data_are_told_apart(refusal):
    for seed, folder in enumerate("ab"):
        export(f"{folder}/model.onnx", seed, save_as_external_data=True, location="weights")
    assert Path("a/model.onnx").read_bytes() == Path("b/model.onnx").read_bytes()
    succeeds(COMPILE)
    assert "another model" in refusal("compile b/model.onnx -t orin")


def test_the_same_model_is_compiled_again_when_exported_again_or_moved():
    succeeds(f"{COMPILE} --triton repo")
    export("a/model.onnx", 3)
    succeeds(f"{COMPILE} --triton repo")
    Path("a").rename("moved")
    succeeds("compile moved/model.onnx -t nano --triton repo")
    assert read_manifest(Path("model.trtc")).target == "nano"


def test_what_was_written_without_checksums_and_source_opens_and_is_replaced(refusal):
    succeeds(f"{COMPILE} --triton repo")
    edit_json("model.trtc/manifest.json", lambda data: (data.pop("checksums"), data.pop("source")))
    edit_json("repo/model/.trtc.json", lambda data: data.pop("source"))
    succeeds(f"{RUN} result.npz")
    assert_is_result("result.npz")
    shutil.copy("feed.npz", "model.trtc")
    assert "feed.npz is not trtc's" in refusal(COMPILE)
    Path("model.trtc/feed.npz").unlink()
    succeeds(f"{COMPILE} --triton repo")
    assert read_manifest(Path("model.trtc")).checksums.keys() == {"model.onnx", "manifest.json"}


@pytest.mark.parametrize("command", [COMPILE, "check a/model.onnx -t orin"])
def test_a_report_replaces_only_a_report(refusal, command):
    Path("index.html").write_text('<!doctype html>\n<html lang="en"><head><title>trtc</title></head></html>')
    assert "not a page that trtc wrote" in refusal(f"{command} --report index.html")
    succeeds("check b/model.onnx -t orin --report page.html")
    succeeds(f"{command} --report page.html")
    assert "a/model.onnx" in Path("page.html").read_text()
