"""One node of an older opset, built in canonical form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import constant_of
from trtc.ir.schema import schema_of
from trtc.rewrite.builder import Builder
from trtc.targets.opsets import GRID_SAMPLE_RENAMED_IN, IMPLIED, OLD_GRID_SAMPLE_MODES, Moved, still_attributes


@attrs.define
class _Call:
    op: str
    opset: int
    count: int
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]

    def set_input(self, index: int, value: ir.Value | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value


def upgrade(
    b: Builder, op: str, opset: int, count: int, inputs: list[ir.Value | None], given: dict[str, Any]
) -> Sequence[ir.Value]:
    old = schema_of(op, opset)
    assert old is not None
    values = {name: each.value if isinstance(each, ir.Attr) else each for name, each in given.items()}
    implied = {name: value for name, value in IMPLIED.get(op, {}).items() if name not in old.attribute_types}
    call = _Call(op, opset, count, inputs, {**implied, **old.defaults, **values})
    for moved in still_attributes(op, opset):
        value = call.attributes.pop(moved.attribute, None)
        if value is not None and (moved.attribute in values or op == "DFT"):
            call.set_input(moved.index, _as_operand(b, moved, value, inputs[0]))
    special = _SPECIAL.get(op)
    return (special and special(b, call)) or b.ops(call.op, call.count, call.inputs, call.attributes)


def _as_operand(b: Builder, moved: Moved, value: Any, first: ir.Value | None) -> ir.Value:
    if moved.form == "like_input" and first is not None:
        dtype = b.fact(first).dtype
        return b.CastLike(b.constant(np.float32(value)), first) if dtype == UNDEFINED else b.constant(value, dtype)
    dtype_of = np.float32 if moved.form.startswith("float") else np.int64
    return b.constant(np.array([value] if moved.form == "one_int" else value, dtype_of))


def _softmax(b: Builder, call: _Call) -> Sequence[ir.Value] | None:
    """Before opset 13 these worked on every axis from `axis` on, as one."""
    (x,), axis = call.inputs, call.attributes["axis"]
    assert x is not None
    shape = b.fact(x).shape
    if call.opset >= 13 or axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        return None
    return [b.Reshape(b.op(call.op, b.Flatten(x, axis=axis), axis=-1), b.Shape(x), allowzero=1)]


def _resize(b: Builder, call: _Call) -> None:
    if call.op == "Upsample" or call.opset < 11:
        x, scales = call.inputs
        known = constant_of(scales)
        # onnxruntime rounds up when it shrinks by an old Resize, and down when it enlarges.
        shrinks = known is not None and bool((known < 1).any())
        if shrinks and known is not None and (known > 1).any() and call.attributes["mode"] == "nearest":
            x = b.Resize(
                x, None, np.maximum(known, 1), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
            scales = b.constant(np.minimum(known, 1))
        call.op, call.inputs = "Resize", [x, None, scales]
        call.attributes |= {
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "ceil" if shrinks else "floor",
            "mode": call.attributes["mode"].replace("bilinear", "linear"),
        }
    # Before opset 13, an operand that was left out was an empty tensor.
    call.inputs[1:] = [None if value is None or b.fact(value).size == 0 else value for value in call.inputs[1:]]
    if call.attributes["coordinate_transformation_mode"] != "tf_crop_and_resize":
        call.set_input(1, None)


def _split(b: Builder, call: _Call) -> None:
    if len(call.inputs) < 2 or call.inputs[1] is None:
        call.attributes["num_outputs"] = call.count


def _grid_sample(b: Builder, call: _Call) -> None:
    if call.opset < GRID_SAMPLE_RENAMED_IN:
        canonical = {old: new for new, old in OLD_GRID_SAMPLE_MODES.items()}
        call.attributes["mode"] = canonical.get(call.attributes["mode"], call.attributes["mode"])


def _convolution(b: Builder, call: _Call) -> None:
    call.attributes.pop("kernel_shape", None)  # the weights have it
    if call.attributes.get("auto_pad") == "VALID":
        call.attributes |= {"auto_pad": None, "pads": None}


def _batch_normalization(b: Builder, call: _Call) -> Sequence[ir.Value] | None:
    if call.opset < 14 and call.count > 1:
        call.attributes["training_mode"], call.count = 1, 3
    if call.attributes.pop("spatial", 1):
        return None
    x, scale, bias, mean, variance = call.inputs
    return [b.Add(b.Mul(b.Div(b.Sub(x, mean), b.Sqrt(b.Add(variance, call.attributes["epsilon"]))), scale), bias)]


def _group_normalization(b: Builder, call: _Call) -> None:
    """Before opset 21 the scale and bias had one entry a group, and not one a channel."""
    if call.opset < 21:
        width = b.Div(b.Shape(call.inputs[0], start=1, end=2), call.attributes["num_groups"])
        for index in (1, 2):
            call.inputs[index] = b.Reshape(b.Expand(b.Unsqueeze(call.inputs[index], [1]), width), [-1])


def _scatter(b: Builder, call: _Call) -> None:
    call.op = "ScatterElements"


def _scan(b: Builder, call: _Call) -> Sequence[ir.Value] | None:
    """In opset 8 every operand had a batch axis first, so that is a Scan over the batch around the real one."""
    if call.opset >= 9:
        return None
    lengths, *batched = call.inputs
    if lengths is not None:
        raise UsageError("a Scan of opset 8 with sequence_lens is not supported; export the model at opset 9 or later")
    call.attributes["scan_input_directions"] = call.attributes.pop("directions", None)

    def one_example(inner: Builder, *example: ir.Value) -> Sequence[ir.Value]:
        b.program.enclosing[call.attributes["body"]] = inner.graph
        return inner.ops("Scan", call.count, example, call.attributes)

    body = b.subgraph([ir.TensorType(b.fact(value).dtype) for value in batched], one_example)
    return b.ops("Scan", call.count, batched, {"body": body, "num_scan_inputs": len(batched)})


_SPECIAL: dict[str, Callable[[Builder, _Call], Sequence[ir.Value] | None]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "QLinearConv"), _convolution),
    "BatchNormalization": _batch_normalization,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_normalization,
    "Scan": _scan,
    "Scatter": _scatter,
    "Split": _split,
}
