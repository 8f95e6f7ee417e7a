"""What commit 5fb23db wrote, and the names that its manual showed, still work. See tests/fixtures/5fb23db/make.py."""

import inspect
import json
import re
import shutil

import numpy as np
import onnx.parser
import pytest

import trtc
from fake_gpu import load_on_fake_gpu
from support import ROOT, assert_same, needs_rtx, ops, parse
from trtc.backend.tensorrt import build_folder
from trtc.cli import main

OLD = ROOT / "tests" / "fixtures" / "5fb23db"
CASES, NAMES = (json.loads((OLD / name).read_text()) for name in ("calls.json", "names.json"))
RULE_FILES = [*sorted((OLD / "patterns").glob("*.pat")), OLD / "examples" / "snake.pat"]


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(OLD / "folders" / name, tmp_path / name)


def assert_answers(model, name):
    tolerance = 1e-3 if name == "fp16" else 1e-6  # releases of onnxruntime round fp16 in different places
    for call in (each for each in CASES[name]["calls"] if "outputs" in each):
        found, stored = model.run(call["feed"]), call["outputs"]
        assert list(found) == list(stored)
        wanted = [np.array(each["values"], each["dtype"]).reshape(each["shape"]) for each in stored.values()]
        assert_same(list(found.values()), wanted, tolerance)


@pytest.mark.parametrize("load", [trtc.load, load_on_fake_gpu])
@pytest.mark.parametrize("name", CASES)
def test_a_folder_answers_and_refuses_as_it_did(name, load, folder):
    assert_answers(model := load(folder), name)
    refused = [each for each in CASES[name]["calls"] if "error" in each]
    assert refused
    for call in refused:
        with pytest.raises(trtc.TrtcError) as raised:
            model.run(call["feed"])
        assert type(raised.value).__name__ == call["error"]
        assert facts_in(str(raised.value)) >= facts_in(call["message"])


def facts_in(message):
    """Its names, numbers and flags. The wording may change."""
    return set(re.findall(r'"\w+"|--[\w-]+|\d+', message))


@pytest.mark.parametrize("name", CASES)
def test_a_folder_can_be_inspected(name, folder, capsys):
    assert main(["inspect", str(folder)]) == 0
    printed = capsys.readouterr().out.split()
    assert {"x", "y"} <= set(printed)


@needs_rtx
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["settings"]["target"] == "rtx"])
def test_a_folder_can_be_built(name, folder):
    manifest = build_folder(folder, in_process=True)
    assert all(path.stat().st_size > 1000 for path in manifest.engines_in(folder))
    assert_answers(trtc.load(folder, "onnxruntime"), name)


@pytest.mark.parametrize("name", CASES)
def test_a_folder_can_be_compiled_into_again(name, folder):
    trtc.compile(onnx.parser.parse_model(CASES[name]["source"]), **CASES[name]["settings"]).save(folder)
    model = trtc.load(folder)
    assert model.manifest.checksums
    assert_answers(model, name)


@pytest.mark.parametrize("path", RULE_FILES, ids=lambda path: path.name)
def test_a_rule_file_loads_and_fires_on_its_examples(path, capsys):
    status = main(["rules", "test", str(path)])  # it fails for a file with no rule, and a rule with no example
    assert status == 0, capsys.readouterr().out


def test_an_extension_still_applies():
    graph = "g (float[2] x) => (float[2] y) { a = acme.Snake<alpha=2.0>(x)  y = acme.Cube(a) }"
    result = trtc.compile(parse(graph, domains=["acme"]), "orin", rules=[OLD / "examples" / "extension.py"])
    assert {"snake", "cube"} <= result.manifest.rules.keys() and "Sin" in ops(result.model)


def test_every_rule_keeps_its_name():
    assert set(NAMES["rules"]) - {each.name for each in trtc.default_pipeline().patterns} == set()


def test_every_name_for_disable_is_accepted_and_switches_something_off():
    everything = len(trtc.default_pipeline().steps)
    assert [name for name in NAMES["disable"] if len(trtc.default_pipeline(disable=name).steps) == everything] == []


def test_the_python_api_keeps_its_names():
    members = [
        (trtc, " ".join(NAMES["api"])),
        (trtc.Compiled, "save stages model manifest diagnosis"),
        (trtc.Diagnosis, "fixed remaining dimensions preconditions"),
        (trtc.Builder, "ops fact shape ints array"),
        (trtc.Edit, "replace replace_node upper assume"),
        (trtc.Program, "nodes edit"),
        (trtc.Trace(), "fired tried seconds"),
    ]
    assert [(owner, name) for owner, names in members for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (build_folder, "folder parser quick preview check timing_cache progress"),
        (trtc.Compiled.save, "folder engines onnx"),
        (trtc.Extension, "rules helpers patterns passes"),
        (trtc.PassManager, "patterns passes target"),
        (trtc.Trace, "print_after write dump_dir"),
        (trtc.default_pipeline, "target rules disable"),
        (trtc.load, "folder backend cuda_graphs"),
        (trtc.write_triton, "name deepstream stages"),
    ],
)
def test_the_python_api_keeps_its_keywords(function, keywords):
    assert set(keywords.split()) <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize("function", [trtc.compile, trtc.check])
def test_compile_and_check_keep_their_settings(function):
    settings = {
        **dict.fromkeys(["min_shapes", "opt_shapes", "max_shapes", "dims", "batch", "inputs", "trace"]),
        **dict.fromkeys(["profiles", "plugins", "rules", "disable"], ()),
        "fix_inputs": {},
        "precision": "tf32",
        "verify": False,
        "progress": lambda step, share: None,
    }
    assert function(parse("g (float[n] x) => (y) { y = Relu(x) }"), "orin", **settings)
