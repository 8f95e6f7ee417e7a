"""docs/manifest.schema.json describes every key of a manifest, and real manifests follow it."""

import json
import typing

import attrs
import jsonschema
import numpy as np
import onnx
import pytest

import trtc
from support import ROOT, floats, parse

SCHEMA = json.loads((ROOT / "docs" / "manifest.schema.json").read_text(encoding="utf-8"))
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
DENSE = "g (float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }"

# A graph, its target and settings, and keys that its manifest must have for the case to test them.
CASES = {
    "fp16": (DENSE, "orin", {"precision": "fp16"}, ["accuracy", "remainders", "range"]),
    "profiles": (DENSE, "orin", {"profiles": [{"batch": 1}, {"batch": (2, 4, 8)}]}, ["further_profiles"]),
    "engine": (DENSE, "rtx", {"disable": ["glue"]}, ["ports", "disabled", "source", "checksums"]),
    "stages": (
        "g (float[n] x) => (float[k] y) <float zero = {0}, float one = {1}> { a = Abs(x)  s = ReduceMax<keepdims=0>(a)  y = Range(zero, s, one) }",
        "orin",
        {},
        ["sizes", "values"],
    ),
    "padded": ("g (float[n] x) => (int64[1,k] y) { y = NonZero(x) }", "rtx", {}, ["trim"]),
    "flag": ("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Mul(a, b) }", "orin", {}, ["flags"]),
    "frozen": (
        "g (float[n] x, float s) => (float[n] y) { y = Mul(x, s) }",
        "orin",
        {"fix_inputs": {"s": np.float32(2)}},
        ["fixed_inputs"],
    ),
    "plugin": ("g (float[n] x) => (float[n] y) { y = acme.Warp(x) }", "orin", {"plugins": ["acme.Warp"]}, ["plugins"]),
}


def classes_in(kind):
    """The attrs classes that an annotation reaches."""
    if not attrs.has(kind):
        return {found for each in typing.get_args(kind) for found in classes_in(each)}
    return {kind}.union(*(classes_in(field.type) for field in attrs.fields(attrs.resolve_types(kind))))


def written_manifest(case, folder):
    graph, target, settings, _ = CASES[case]
    onnx.save(parse(graph, domains=["acme"], **({"w": floats(4, 4)} if graph == DENSE else {})), folder / "m.onnx")
    trtc.compile(folder / "m.onnx", target, **settings).save(folder / "out", engines=case == "engine")
    return (folder / "out" / "manifest.json").read_text(encoding="utf-8")


def test_it_is_a_schema():
    VALIDATOR.check_schema(SCHEMA)


def test_it_has_every_field_and_no_other():
    entries = {"Manifest": SCHEMA, **SCHEMA["$defs"]}
    described = {name: (set(entry["properties"]), set(entry["required"])) for name, entry in entries.items()}
    assert described == {
        kind.__name__: (
            set(attrs.fields_dict(kind)),
            {field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING},
        )
        for kind in classes_in(trtc.Manifest)
    }


@pytest.mark.parametrize("case", CASES)
def test_real_manifests_follow_it(case, tmp_path):
    if case == "engine":
        pytest.importorskip("tensorrt_rtx")
    text = written_manifest(case, tmp_path)
    VALIDATOR.validate(json.loads(text))
    assert [key for key in CASES[case][-1] if f'"{key}":' not in text] == []


def test_it_refuses_a_wrong_type_and_allows_a_new_key(tmp_path):
    manifest = json.loads(written_manifest("profiles", tmp_path))
    assert VALIDATOR.is_valid(manifest | {"added_later": 1})
    manifest["stages"][0]["inputs"][0]["further_profiles"][0]["max"] = ["n", 4]
    assert not VALIDATOR.is_valid(manifest)
