"""What a model's file, and those beside it, say of the sizes that it is meant for."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtc.ir.flow import look_through
from trtc.ir.traits import RESHAPES
from trtc.profiles.defaults import Hints

_DETECTING = ("NonMaxSuppression", "RoiAlign")
_DETECTORS_SIDE, _LONGEST_SIDE = 640, 4096
_LARGEST_CONFIG = 1 << 22  # bytes


def read_hints(model: ir.Model, path: Path | None) -> Hints:
    config, preprocessor = (_beside(path, name) for name in ("config.json", "preprocessor_config.json"))
    sizes = (
        model.metadata_props.get("imgsz"),  # Ultralytics
        preprocessor.get("crop_size") if preprocessor.get("do_center_crop") is not False else None,
        preprocessor.get("size"),
        config.get("image_size"),
        _DETECTORS_SIDE if _detects(model.graph) else None,
    )
    # An encoder's positions are not its decoder's, and the two have axes alike.
    keys = () if config.get("is_encoder_decoder") else ("max_position_embeddings", "n_positions")
    counts = (*_position_tables(model.graph), *(config.get(key) for key in keys))
    positions = next((each for each in counts if type(each) is int and each > 1), None)
    return Hints(next(filter(None, map(_sides, sizes)), None), positions)


def _beside(model: Path | None, name: str) -> Mapping[str, Any]:
    """Hugging Face keeps models in `onnx/`, below their configuration. A file that cannot be read is no hint."""
    if model is None:
        return {}
    folder = model.absolute().parent
    for path in (folder / name, *[folder.parent / name] * (folder.name == "onnx")):
        try:
            if path.is_file() and path.stat().st_size <= _LARGEST_CONFIG:
                return data if isinstance(data := json.loads(path.read_bytes()), dict) else {}
        except (OSError, ValueError, RecursionError):
            continue
    return {}


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size.get("height"), size.get("width")]
    if isinstance(size, str):
        size = [int(each) for each in re.findall(r"[0-9]{1,9}", size)]
    sides = size if isinstance(size, list) else [size]
    is_usable = len(sides) in (1, 2) and all(type(each) is int and 0 < each <= _LONGEST_SIDE for each in sides)
    return (sides[0], sides[-1]) if is_usable else None


def _detects(graph: ir.Graph) -> bool:
    gives_boxes = any("box" in (value.name or "").lower() for value in graph.outputs)
    return gives_boxes or any(node.op_type in _DETECTING for node in graph)


def _position_tables(graph: ir.Graph) -> Iterator[int]:
    """The lengths of the tables that an input of positions indexes. No shape says that it must stay within them."""
    given = [value for value in graph.inputs if "position" in (value.name or "").lower()]
    for node in graph if given else ():
        if node.op_type == "Gather" and len(node.inputs) == 2 and not node.attributes.get_int("axis"):
            table, indices = node.inputs
            if (
                table
                and table.const_value is not None
                and indices
                and look_through(indices, "Cast", *RESHAPES) in given
            ):
                yield from table.const_value.shape.numpy()[:1]
