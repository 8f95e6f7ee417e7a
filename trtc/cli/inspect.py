"""`trtc inspect`."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtc.cli.as_json import add_json_flag, of_dimensions, of_serving, print_json
from trtc.cli.output import columns, say, section
from trtc.cli.serving import trtexec_lines

if TYPE_CHECKING:
    from trtc.serving.trtexec import Command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file, or a compiled folder")
    add_json_flag(parser)
    parser.add_argument("--trtexec", action="store_true", help="print the commands that build a folder without trtc")


def main(args: argparse.Namespace) -> int:
    if args.trtexec:
        commands = _commands(args.model)
        print_json(of_serving(commands, None)) if args.json else say("\n".join(trtexec_lines(commands)))
        return 0
    found = _of_folder(args.model) if args.model.is_dir() else _of_model(args.model)
    if args.json:
        print_json(found)
        return 0
    for side in ("inputs", "outputs"):
        section(side, columns([(each["name"], each["dtype"], _shape(each["shape"])) for each in found[side]]))
    if "stages" in found:
        _show_folder(found)
    else:
        spans = [
            (
                " = ".join([each["name"], *each["linked"]]),
                "default range {min}:{opt}:{max}".format(**each),
                each["gaps"] or "",
            )
            for each in found["dimensions"]
        ]
        section("dynamic", columns(spans))
        section("opset", [str(found["opset"])])
        section("nodes", [", ".join(f"{count} {op}" for op, count in found["operators"].items())])
    return 0


def _of_model(path: Path) -> dict[str, Any]:
    from trtc.ir.nodes import op_of
    from trtc.onnx_io.interface import fitted_shapes
    from trtc.onnx_io.lift import lift
    from trtc.onnx_io.load import load
    from trtc.profiles.request import ShapeRequest
    from trtc.runtime.manifest import as_data
    from trtc.stages.manifest_entries import dimensions, tensors

    source = load(path)
    program = lift(source, request=fitted_shapes(ShapeRequest(), source))
    return {
        "inputs": [as_data(each) for each in tensors(program, program.graph.inputs)],
        "outputs": [as_data(each) for each in tensors(program, program.graph.outputs)],
        "dimensions": of_dimensions(dimensions(program)),
        "opset": program.source.opset_imports.get(""),
        "operators": dict(Counter(map(op_of, program.source.graph.all_nodes())).most_common()),
    }


def _of_folder(path: Path) -> dict[str, Any]:
    from trtc.runtime.manifest import as_data, read_manifest

    return as_data(read_manifest(path))


def _commands(folder: Path) -> list[Command]:
    from trtc.onnx_io.load import load
    from trtc.runtime.manifest import read_manifest
    from trtc.serving.trtexec import commands

    manifest = read_manifest(folder)
    return commands(manifest, [load(stage.onnx_in(folder)).model for stage in manifest.stages], folder)


def _show_folder(found: dict[str, Any]) -> None:
    section("target", [f"{found['target']}, {found['precision']}"])
    for stage in found["stages"]:
        ranges = [
            (f"  {each['name']}", *(f"{key} {_shape(span.get('values', span)[key])}" for key in ("min", "opt", "max")))
            for each in stage["inputs"]
            for span in (each, *each.get("further_profiles", ()))
        ]
        section("stage", [f"{stage['onnx'] or 'no ONNX'}, {stage['engine'] or 'no engine'}", *columns(ranges)])
    section("assumes", found["preconditions"])
    if outcome := found.get("verification"):
        section("verified", [outcome["detail"] if outcome["verified"] else f"not verified: {outcome['detail']}"])


def _shape(shape: list[int | str] | None) -> str:
    return "unknown rank" if shape is None else f"[{', '.join(map(str, shape))}]"
