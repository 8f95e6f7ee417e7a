"""How each operator's older versions differ from its canonical form. Lifting and emission read the same tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import attrs
import onnx_ir as ir

from trtc.analysis.facts import Fact
from trtc.ir.dtypes import UNDEFINED, dtype_name
from trtc.ir.nodes import attribute, op_of, operands, use_count
from trtc.ir.schema import schema_of
from trtc.ir.traits import REDUCTIONS

OLDEST_OPSET = 7


@attrs.frozen
class Moved:
    """An attribute that became operand `index` in opset `since`. `like_input` is a scalar of operand 0's type."""

    since: int
    attribute: str
    index: int
    form: Literal["ints", "int", "one_int", "floats", "float", "like_input"] = "ints"


MOVED: dict[str, tuple[Moved, ...]] = {
    **dict.fromkeys(REDUCTIONS, (Moved(18, "axes", 1),)),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (Moved(13, "axes", 1),)),
    "Clip": (Moved(11, "min", 1, "like_input"), Moved(11, "max", 2, "like_input")),
    "DFT": (Moved(20, "axis", 2, "int"),),
    "Dropout": (Moved(12, "ratio", 1, "float"),),
    "Pad": (Moved(11, "pads", 1), Moved(11, "value", 2, "like_input")),
    "Slice": (Moved(10, "starts", 1), Moved(10, "ends", 2), Moved(10, "axes", 3)),
    "Split": (Moved(13, "split", 1),),
    "TopK": (Moved(10, "k", 1, "one_int"),),
    "Upsample": (Moved(9, "scales", 1, "floats"),),
}

# The value that an attribute had in effect before it existed, where that is not its default now.
IMPLIED: dict[str, dict[str, object]] = {
    "RoiAlign": {"coordinate_transformation_mode": "output_half_pixel"},
    "HammingWindow": {"alpha": 25 / 46, "beta": 21 / 46},
}

# GridSample's modes before opset 20, by their canonical names.
GRID_SAMPLE_RENAMED_IN = 20
OLD_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def still_attributes(op: str, opset: int) -> list[Moved]:
    return [moved for moved in MOVED.get(op, ()) if opset < moved.since]


def why_inexpressible(node: ir.Node, opset: int, fact: Callable[[ir.Value], Fact]) -> str | None:
    """What keeps a canonical node from being written at `opset`."""
    op = op_of(node)
    schema = schema_of(op, opset)
    if schema is None:
        return None if node.domain else f"opset {opset} has no such operator"
    if op == "GroupNormalization" and opset < 21:
        return f"opset {opset} takes a scale per group, not per channel"
    moved = [each.index for each in still_attributes(op, opset)] if op in MOVED else ()
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        if index in moved:
            if value.const_value is None:
                return f"opset {opset} needs input {index} to be a constant"
        elif index >= schema.input_count.stop - 1:
            return f"opset {opset} has no input {index}"
        elif (
            (known := fact(value)).dtype not in schema.input(index).dtypes
            and known.is_tensor
            and known.dtype != UNDEFINED
        ):
            return f"opset {opset} does not allow {dtype_name(known.dtype)} for {schema.input(index).name}"
    if any(map(use_count, node.outputs[schema.output_count.stop - 1 :])):
        return f"opset {opset} has fewer outputs"
    implied = IMPLIED.get(op, {})
    for name in {*node.attributes.data, *implied} - schema.attribute_types.keys():
        if name == "num_outputs" and _splits_evenly(node, fact):
            continue
        if name not in implied or not _is_same(attribute(node, name), implied[name]):
            return f"opset {opset} has no attribute {name}"
    return None


def _is_same(stored: Any, implied: object) -> bool:
    """A float attribute is stored in 32 bits."""
    return math.isclose(stored, implied, rel_tol=1e-7) if isinstance(implied, float) else bool(stored == implied)


def _splits_evenly(node: ir.Node, fact: Callable[[ir.Value], Fact]) -> bool:
    shape = fact(operands(node)[0]).shape
    return shape is not None and shape[attribute(node, "axis")] % len(node.outputs) == 0
