"""The trtexec command in the summary, and `--json`."""

import json
import shlex
from pathlib import Path

import onnx
import pytest

import trtc
from support import parse
from trtc.cli import main
from trtc.serving.trtexec import commands

DYNAMIC = "g (float[batch, 4] x, float[4] w) => (float[] y) { y = Mul(x, w) }"
ILLEGAL = "g (float[2] x) => (float[2] y) { y = mine.Odd(x) }"
SHAPES = ["--minShapes=x:1x4", "--optShapes=x:1x4", "--maxShapes=x:8x4"]


def found(model, target, **settings):
    result = trtc.compile(parse(model) if isinstance(model, str) else model, target, verify=False, **settings)
    return commands(result.manifest, result.stages, Path("out"))


def named(name):
    model = parse(DYNAMIC)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return model


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(DYNAMIC), "m.onnx")
    onnx.save(parse(ILLEGAL, domains=["mine"]), "bad.onnx")

    def run(line):
        status = main([*line.split(), "--json"])
        printed = json.loads(capsys.readouterr().out)
        assert (printed["format"], printed["ok"], printed["error"] is None) == (1, not status, not status)
        assert not status or printed["error"]["exit_status"] == status
        return printed

    return run


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("orin-jp5", ["--noTF32", "--preview=+fasterDynamicShapes0805", "--buildOnly"]),
        ("orin-jp6", ["--noTF32", "--skipInference"]),
        ("nano", ["--workspace=1024", "--noTF32", "--buildOnly"]),
    ],
)
def test_one_command_suits_every_release_of_the_target(target, flags):
    (command,) = found(DYNAMIC, target)
    assert command.arguments == ["trtexec", "--onnx=out/model.onnx", "--saveEngine=model.plan", *SHAPES, *flags]


def test_only_tensorrt_85_gets_the_preview_and_only_for_free_shapes():
    old, new = found(DYNAMIC, "orin")
    assert (old.releases, "--preview" in old.note, new.note) == (["TensorRT 8.5"], True, None)
    assert new.arguments[3:] == [*SHAPES, "--noTF32", "--skipInference"]
    assert [each.arguments[3:] for each in found(DYNAMIC, "orin", dims="batch=2")] == [["--noTF32"]]


def test_a_static_model_gets_no_shapes_and_tf32_is_left_on_if_asked():
    (command,) = found(DYNAMIC, "thor", dims="batch=2", precision="tf32")
    assert command.arguments[3:] == ["--skipInference"]


def test_a_shape_tensor_gets_values():
    graph = "g (float[1] x, int64[2] size) => (float[] y) { y = Expand(x, size) }"
    (command,) = found(graph, "thor", max_shapes="size:5x6")
    assert "--maxShapes=size:5x6" in command.arguments


def test_releases_that_differ_get_a_command_each():
    old, new = found("g (float16[2] x) => (float16[] y) { y = Relu(x) }", "orin")
    assert ("--fp16" in old.arguments, old.releases) == (True, ["TensorRT 8.5", "TensorRT 8.6"])
    assert ("--stronglyTyped" in new.arguments, "--fp16" in new.arguments) == (True, False)


def test_several_profiles_need_tensorrt_10():
    old, new = found(DYNAMIC, "orin", profiles=[{}, {"batch": 9}])
    assert not old.arguments and "single profile" in old.note
    assert new.arguments[3:9] == ["--profile=0", *SHAPES, "--profile=1", "--minShapes=x:9x4"]


@pytest.mark.parametrize("name", ["a,b", "it's"])
def test_a_name_that_trtexec_cannot_spell(name):
    (command,) = found(named(name), "orin")
    assert not command.arguments and "use `trtc build`" in command.note


def test_the_summarys_line_survives_a_shell(tmp_path, capsys):
    onnx.save(named('in put:0 "$HOME"'), tmp_path / "m.onnx")
    assert main(["compile", str(tmp_path / "m.onnx"), "-t", "orin-jp6", "-o", str(tmp_path / "my out")]) == 0
    words = shlex.split("trtexec " + capsys.readouterr().out.partition(" trtexec ")[2].splitlines()[0])
    assert words[1] == f"--onnx={tmp_path}/my out/model.onnx"
    assert words[5] == '--maxShapes=in put:0 "$HOME":8x4'


def test_json_of_compile_and_inspect(cli):
    printed = cli("compile m.onnx -t orin")
    assert printed == cli("compile m.onnx -t orin")
    assert printed["manifest"] == json.loads(Path(printed["folder"], "manifest.json").read_text())
    assert printed["trtexec"][0]["arguments"][3:6] == SHAPES
    assert (printed["next"], printed["triton"]) == ("trtc build m.trtc", None)
    assert cli("inspect m.trtc")["stages"] == printed["manifest"]["stages"]
    batch = {
        "name": "batch",
        "min": 1,
        "opt": 1,
        "max": 8,
        "is_default": True,
        "linked": [],
        "further_profiles": [],
        "gaps": None,
    }
    assert cli("inspect m.onnx")["dimensions"] == printed["dimensions"] == [batch]


def test_json_lists_blockers(cli):
    assert cli("check m.onnx -t orin")["remaining"] == []
    checked, compiled = (cli(f"{command} bad.onnx -t orin") for command in ("check", "compile"))
    assert checked["error"] == compiled["error"]
    assert (checked["error"]["kind"], checked["error"]["blockers"]) == ("model", checked["remaining"])
    assert checked["remaining"][0]["op"] == "mine.Odd"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect missing.onnx", "no such file"),
        ("compile m.onnx", "--target"),
        ("compile m.onnx -t orin --frobnicate", "unrecognized"),
        ("check m.onnx -t orin --dim bach=2", 'did you mean "batch"'),
    ],
)
def test_json_of_bad_usage(cli, line, message):
    error = cli(line)["error"]
    assert (error["kind"], error["exit_status"]) == ("usage", 2) and message in error["message"]


def test_trtexec_names_an_input_that_is_also_an_output_as_the_parser_does(tmp_path, capsys):
    model = parse("g (float[n, 2] x, float[n, 2] state) => (float[n, 2] y, float[n, 2] state) {y = Add(x, state)}")
    trtc.compile(model, "orin-jp7", verify=False).save(tmp_path / "out")
    assert main(["inspect", str(tmp_path / "out"), "--trtexec"]) == 0
    assert "--minShapes=x:1x2,__state:1x2" in capsys.readouterr().out
