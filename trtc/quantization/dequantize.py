"""The float model that a quantized one was made from, as nearly as its weights allow, with its tensors' ranges."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F32, I8, U8
from trtc.ir.nodes import attribute, constant_of, operand, operands, producer
from trtc.ir.traits import GEMMS, KEEPS_ELEMENTS
from trtc.pat.load import load_rules
from trtc.rewrite.builder import Decline
from trtc.rewrite.driver import Driver
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Edit, Program

RULE = "drop_quantization"

_BEFORE_ACTIVATIONS = (*GEMMS, "Add", "BatchNormalization", "InstanceNormalization", "Mul", "Sub")


@functools.cache
def dequantizing_rules() -> list[Pattern]:
    return list(load_rules([Path(__file__).with_name("dequantize.pat")]))


def dequantize(program: Program) -> dict[str, float]:
    """Returns the largest magnitude that each tensor's quantization could hold, by name."""
    Driver(program, dequantizing_rules(), folds=False).run()
    peaks: dict[ir.Value | None, float] = {}
    for node in program.nodes("DequantizeLinear"):
        with program.edit(node, RULE) as b:
            if b.fact(node.outputs[0]).dtype != F32 or attribute(node, "block_size"):
                raise Decline("it is not plain quantization of float32")
            if constant_of(node.inputs[0]) is not None:
                b.replace_node(node, _weights(b, node))
            else:
                real, peak = _activation(b, node)
                b.replace_node(node, real)
                peaks[real] = peak
    for node in program.nodes(*KEEPS_ELEMENTS, "MaxPool"):
        if node.inputs[0] in peaks:
            peaks.setdefault(node.outputs[0], peaks[node.inputs[0]])
    return {value.name: peak for value, peak in peaks.items() if value and value.name and 0 < peak < np.inf}


def _weights(b: Edit, node: ir.Node) -> ir.Value:
    stored, scale, zero = b.array(node.inputs[0]), b.array(node.inputs[1]), operand(node, 2)
    shape = [-1, *[1] * (stored.ndim - 1 - attribute(node, "axis") % stored.ndim)] if scale.size > 1 else []
    offset = b.array(zero).astype(np.float32).reshape(shape) if zero else 0
    return b.constant(np.asarray((stored.astype(np.float32) - offset) * scale.reshape(shape), np.float32))


def _activation(b: Edit, node: ir.Node) -> tuple[ir.Value, float]:
    """Quantizers leave out a Relu or a Clip whose work saturation does, so it is put back."""
    quantizer, dtype = producer(node.inputs[0], "QuantizeLinear"), b.fact(node.inputs[0]).dtype
    if quantizer is None or dtype not in (I8, U8) or b.fact(real := operands(quantizer)[0]).dtype != F32:
        raise Decline("it reads no 8-bit QuantizeLinear")
    ours, theirs = ([b.array(x) for x in (*operands(each)[1:], b.constant(0))[:2]] for each in (node, quantizer))
    if not all(np.array_equal(one.ravel(), other.ravel()) for one, other in zip(ours, theirs)):
        raise Decline("it rescales")
    low, high = (
        float(pick((float(end) - ours[1]) * ours[0])) for pick, end in ((np.min, dtype.min), (np.max, dtype.max))
    )
    if low == 0 and producer(real, *_BEFORE_ACTIVATIONS):
        real = b.Clip(real, 0, round(high)) if round(high) and abs(high - round(high)) < 1e-4 else b.Relu(real)
    return real, max(-low, high)
