"""Indices into the whole batch that stay within their own sample, as in `flat[arange(n) * length + at]`."""

from __future__ import annotations

import math

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import Dim, at_most, multiply_intervals
from trtc.analysis.facts import Bounds
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import F32, F64, I32, I64, LIMITS, fits
from trtc.ir.nodes import attribute, op_of, operands
from trtc.ir.traits import KEEPS_ELEMENTS


@attrs.frozen
class Offset:
    """Each element is `stride` times its sample's place in the batch, plus a part of its own in `lo..hi`."""

    stride: Dim
    lo: Dim = 0
    hi: Dim = 0

    def stays_within(self, length: Dim) -> bool:
        """Whether, on an axis that has `length` positions for each sample, it reaches only those of its own."""
        return self.stride == length and bool(at_most(0, self.lo) and at_most(self.hi + 1, length))


class Offsets:
    """Visit every node in order. An index that nothing bounds could reach another sample, and gets no offset."""

    def __init__(self, analysis: Analysis) -> None:
        self.known: dict[ir.Value, Offset] = {}
        self._fact = analysis.fact
        self._clamped: dict[ir.Value, Bounds] = {}

    def after(self, node: ir.Node) -> Offset | None:
        """The offset of the result of a node that reads an offset."""
        op, read = op_of(node), operands(node)
        if self._fact(node.outputs[0]).dtype not in (I32, I64) or sum(each in self.known for each in read) != 1:
            return None
        if op in KEEPS_ELEMENTS or op == "Cast":
            return self.known.get(read[0])
        if op not in ("Add", "Mul"):
            return None
        index, other = read if read[0] in self.known else read[::-1]
        offset, span = self.known[index], self._span(other)
        if span and op == "Add":
            return Offset(offset.stride, offset.lo + span[0], offset.hi + span[1])
        if span and span[0] == span[1] and at_most(1, span[0]):
            return Offset(offset.stride * span[0], offset.lo * span[0], offset.hi * span[0])
        return None

    def note_bounds(self, node: ir.Node) -> None:
        """Bound an index through a clamp in floats, as converters write it. Facts do not, since a float may be NaN."""
        op, dtype = op_of(node), self._fact(node.outputs[0]).dtype
        if op not in ("Cast", "Min", "Max", "Add", "Mul") or dtype not in (I32, I64, F32, F64):
            return
        spans = [span for each in operands(node) if (span := self._bounds(each)) and all(map(math.isfinite, span))]
        if len(spans) < len(node.inputs):
            return
        lows, highs = zip(*spans)
        if op in ("Min", "Max"):
            pick = min if op == "Min" else max
            self._clamped[node.outputs[0]] = pick(lows), pick(highs)
        elif dtype in LIMITS:
            whole = [(int(lo), int(hi)) for lo, hi in spans]
            span = multiply_intervals(*whole) if op == "Mul" else (int(sum(lows)), int(sum(highs)))
            self._clamped.update({node.outputs[0]: span} if fits(span, dtype) else {})
        elif op == "Cast":
            with np.errstate(over="ignore"):
                lo, hi = (float(dtype.numpy().type(each)) for each in spans[0])
            self._clamped[node.outputs[0]] = lo, hi

    def _bounds(self, value: ir.Value) -> Bounds | None:
        return self._fact(value).bounds or self._clamped.get(value) or self._fact(value).value_range

    def _span(self, value: ir.Value) -> tuple[Dim, Dim] | None:
        content, node = self._fact(value).content, value.producer()
        if content and len(set(content)) == 1:
            return content[0], content[0]
        if node and op_of(node) in ("ArgMax", "ArgMin") and (shape := self._fact(operands(node)[0]).shape):
            return 0, shape[attribute(node, "axis")] - 1
        bounds = self._bounds(value)
        return (int(bounds[0]), int(bounds[1])) if bounds else None
