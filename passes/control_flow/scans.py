"""A Scan that a target misreads becomes a Loop, for which there are more repairs."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.subgraphs import inline, make_loop
from trtc.lowering.tensor_ops import moved
from trtc.rewrite.builder import Builder
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_FAR_LEFT = -(2**31)  # as a Slice's end, before the first position


@legalize("Scan", example="(x: f32[n]) => Scan(0.0, x, num_scan_inputs=1, body={s, e => Add(s, e), s})[1]")
def scan_as_loop(b: Edit, node: ir.Node) -> Results:
    """A Scan is a Loop that gathers one position of each scanned operand."""
    kept = len(node.inputs) - attribute(node, "num_scan_inputs")
    initial, scanned = operands(node)[:kept], operands(node)[kept:]
    reading, writing = _ways(node, "input", len(scanned)), _ways(node, "output", len(node.outputs) - kept)
    count = b.constant(b.shape(scanned[0])[reading[0][0]], I64)

    def step(inner: Builder, iteration: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        from_end = inner.Sub(inner.Sub(count, 1), iteration)
        slices = [
            inner.Gather(value, from_end if backwards else iteration, axis=axis)
            for value, (axis, backwards) in zip(scanned, reading)
        ]
        return [inner.constant(True), *inline(inner, attribute(node, "body"), *carried, *slices)]

    results = make_loop(b, count, None, initial, step)
    for index, (axis, backwards) in enumerate(writing, kept):
        if backwards:
            results[index] = b.Slice(results[index], [-1], [_FAR_LEFT], [0], [-1])
        if axis:
            results[index] = moved(b, results[index], 0, axis)
    return results


def _ways(node: ir.Node, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and direction of each scanned input or output."""
    axes, directions = (attribute(node, f"scan_{side}_{each}", [0] * count) for each in ("axes", "directions"))
    return list(zip(axes, directions))
