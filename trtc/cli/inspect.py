"""`trtc inspect`."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from trtc.cli.output import columns, section


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file, or a compiled folder")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def main(args: argparse.Namespace) -> int:
    found = _of_folder(args.model) if args.model.is_dir() else _of_model(args.model)
    if args.json:
        print(json.dumps(found, indent=2))
        return 0
    for side in ("inputs", "outputs"):
        section(side, columns([(each["name"], each["dtype"], _shape(each["shape"])) for each in found[side]]))
    if "stages" in found:
        _show_folder(found)
    else:
        section(
            "free",
            columns([(each["name"], "default range {min}:{opt}:{max}".format(**each)) for each in found["dimensions"]]),
        )
        section("opset", [str(found["opset"])])
        section("nodes", [", ".join(f"{count} {op}" for op, count in found["operators"].items())])
    return 0


def _of_model(path: Path) -> dict[str, Any]:
    import attrs

    from trtc.ir.nodes import op_of
    from trtc.manifest import as_data
    from trtc.profiles.describe import dimensions, tensors
    from trtc.rewrite.lifting import lift

    program = lift(path)
    return {
        "inputs": [as_data(each) for each in tensors(program, program.graph.inputs)],
        "outputs": [as_data(each) for each in tensors(program, program.graph.outputs)],
        "dimensions": [{"name": each.name, **attrs.asdict(each.range)} for each in dimensions(program)],
        "opset": program.source.opset_imports.get(""),
        "operators": dict(Counter(map(op_of, program.source.graph.all_nodes())).most_common()),
    }


def _of_folder(path: Path) -> dict[str, Any]:
    from trtc.manifest import read_manifest

    found: dict[str, Any] = json.loads(read_manifest(path).to_json())
    return found


def _show_folder(found: dict[str, Any]) -> None:
    section("target", [f"{found['target']}, {found['precision']}"])
    for stage in found["stages"]:
        ranges = [
            (f"  {each['name']}", *(f"{key} {_shape(each.get('values', each)[key])}" for key in ("min", "opt", "max")))
            for each in stage["inputs"]
        ]
        section("stage", [f"{stage['onnx'] or 'no ONNX'}, {stage['engine'] or 'no engine'}", *columns(ranges)])
    section("assumes", found["preconditions"])
    if outcome := found.get("verification"):
        section("verified", [outcome["detail"] if outcome["verified"] else f"not verified: {outcome['detail']}"])


def _shape(shape: list[int | str] | None) -> str:
    return "unknown rank" if shape is None else f"[{', '.join(map(str, shape))}]"
