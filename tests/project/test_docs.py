"""What the docs show works: their commands and code run, their tables are current, and their links lead somewhere."""

import argparse
import importlib.metadata
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from image_support import pixels, saved
from state_support import decoder
from support import ROOT, floats, parse
from trtc.bench.models import MODELS
from trtc.cli import main
from trtc.pat.load import parse_rules
from trtc.verify.examples import run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMAGE_MODEL = "g (float[batch,3,height,width] pixels) => (float[batch,2,h,w] y) { c = Conv(pixels, k)  y = Relu(c) }"
SWITCHED_MODEL = """g (float[n,4] x, bool use_cache, int64[2] size) => (float[n,4] y) {
    s = Cast<to=1>(size)  m = ReduceSum(s)  y = Where(use_cache, x, m) }"""
PLUGIN_MODEL = "g (float[n,4] x) => (float[n,4] y) { y = acme.Warp(x) }"
SPEECH_MODEL = "g (float[n,4] x, int64 sr) => (float[n,4] y) { rate = Cast<to=1>(sr)  y = Div(x, rate) }"

# Installing and the INT8 benchmark have their own tests, the zoo needs PyTorch, and the rest needs a GPU.
NOT_RUN_HERE = re.compile(r"bench zoo|bench int8|python3 -m venv|# on the device|pytest -m gpu")


def blocks(page, *languages):
    pattern = rf"^```({'|'.join(languages)})\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    image = parse(IMAGE_MODEL, k=floats(2, 3, 3, 3))
    (tmp_path / "cases" / "image").mkdir(parents=True)
    for name in ("model.onnx", "mine.onnx", "cases/image/model.onnx"):
        onnx.save(image, name)
    for name in ("feed.npz", "real.npz", "cases/image/feed0.npz"):
        np.savez(name, pixels=floats(2, 3, 8, 8))
    saved(tmp_path / "photos" / "cat.jpg", pixels(30, 40, 3))
    (tmp_path / "samples").mkdir()
    for seed in range(3):
        np.savez(f"samples/{seed}.npz", pixels=floats(2, 3, 32, 32, seed=seed))
    onnx.save(parse(SWITCHED_MODEL), "switched.onnx")
    onnx.save(parse(PLUGIN_MODEL, domains=["acme"]), "warp.onnx")
    onnx.save(decoder(), "decoder.onnx")
    onnx.save(parse(SPEECH_MODEL), "silero_vad.onnx")


def shortened(benchmark):
    """The same command on one small case, in place of minutes of work and downloads."""
    if "conformance" in benchmark:
        return f"{benchmark} --only ^abs$ --jobs 1"
    if "bench corpus" in benchmark:
        return re.sub(r"bench corpus \S+", "bench corpus cases", benchmark) + " --only image --jobs 1"
    rest = re.sub(rf"(?<= )({'|'.join(MODELS)}|mine.onnx)(?!\S)|--section \w+", "", benchmark)
    return rest.replace("trtc.bench", "trtc.bench mine.onnx") + " --section build"


def run_command(line):
    if NOT_RUN_HERE.search(line):
        return
    command, _, comment = line.partition(" # ")
    program, *arguments = shlex.split(shortened(command) if "trtc.bench" in command else command)
    status = main(arguments) if program == "trtc" else subprocess.run([sys.executable, *arguments]).returncode
    assert program in ("trtc", "python") and status == int("exits with 1" in comment), line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")], ids=lambda page: page.name)
def test_commands_and_code_run(page, workspace):
    pytest.importorskip("tensorrt_rtx")
    import trtc

    for language, text in blocks(page, "sh", "python"):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_command(line)
        elif "@converts" not in text:
            exec(text, {"trtc": trtc, "pixels": floats(1, 3, 8, 8)})


def test_the_tutorial_ends_in_an_engine(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    subprocess.run([sys.executable, ROOT / "examples" / "custom_operator.py"], cwd=tmp_path, check=True)
    (_, rule), (_, definitions) = blocks(ROOT / "docs" / "rules.md", "pat")
    assert [each.failure for one in parse_rules(rule + definitions) for each in run_examples(one)] == [None] * 4
    (tmp_path / "snake.pat").write_text(rule)
    assert main(f"compile {tmp_path}/snake.onnx -t rtx --rules {tmp_path}/snake.pat -o {tmp_path}/out".split()) == 0
    assert (tmp_path / "out" / "model.engine").stat().st_size > 0


@pytest.mark.parametrize(("page", "command"), [("rules.md", "rules helpers"), ("targets.md", "targets")])
def test_generated_tables_are_current(page, command, capsys):
    main(command.split())
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    printed = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(("native", "trt-X.Y"))]
    assert [line for line in printed if line not in text] == [], f"paste the output of `trtc {command}`"


def sections(page):
    """The text under each heading, by the anchor that GitHub gives it."""
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    _, *parts = re.split(r"^#+ (.*)\n", text, flags=re.MULTILINE)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"): body for title, body in zip(parts[::2], parts[1::2])
    }


def links(page):
    """Each file that a page links to, and the anchor in it."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)]+)", prose) if "://" not in target]
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in sections(to))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {to for to, _ in links(PAGES[0])}


def run_bench(arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["trtc.bench", *arguments])
        runpy.run_module("trtc.bench", run_name="__main__")


def parser_of(program, *command):
    """A program fills in only the parser of the command that it is given, so ask for that command's help."""
    asked = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(argparse.ArgumentParser, "print_help", lambda parser: asked.append(parser))
        program([*command, "--help"])
    return asked[0]


def subcommands(parser):
    return [name for each in parser._actions if isinstance(each, argparse._SubParsersAction) for name in each.choices]


def flags_and_subcommands(program, *command):
    parser = parser_of(program, *command)
    flags = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
    return flags.union(*({name, *flags_and_subcommands(program, *command, name)} for name in subcommands(parser)))


def documented(heading):
    """The words in code spans under a heading of the command reference, and under the shared flags that it links to."""
    reference = sections(ROOT / "docs" / "commands.md")
    (own,) = (body for anchor, body in reference.items() if re.fullmatch(rf"{heading}(-model|-folder)?", anchor))
    text = own + "".join(reference[anchor] for anchor in re.findall(r"\(#(\w+-flags)\)", own))
    return {word for span in re.findall(r"`([^`]*)`", text) for word in span.split()}


@pytest.mark.parametrize("command", [*subcommands(parser_of(main)), "bench"])
def test_the_reference_has_every_flag_and_no_other(command):
    if command == "bench":
        real, words = flags_and_subcommands(run_bench), documented("python--m-trtcbench")
    else:
        real, words = flags_and_subcommands(main, command), documented(f"trtc-{command}")
    assert real - words == set()
    assert {word for word in words if word.startswith("-")} - real == set()


def test_the_version_is_printed_and_documented(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, f"trtc {importlib.metadata.version('trtc')}\n")
    assert "--version" in documented("commands")
