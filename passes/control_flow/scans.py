"""A Scan that a target misreads becomes a Loop, for which there are more legalizations."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.dtypes import I64
from trtc.ir.nodes import attribute, operands
from trtc.lowering.subgraphs import inline, make_loop
from trtc.lowering.tensor_ops import mirrored, moved
from trtc.rewrite.builder import Builder
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("Scan", example="(x: f32[n]) => Scan(0.0, x, num_scan_inputs=1, body={s, e => Add(s, e), s})[1]")
def scan_as_loop(b: Edit, node: ir.Node) -> Results:
    """A Scan is a Loop that gathers one position of each scanned operand."""
    kept = len(node.inputs) - attribute(node, "num_scan_inputs")
    initial, scanned = operands(node)[:kept], operands(node)[kept:]
    reading = _axes_and_directions(node, "input", len(scanned))
    writing = _axes_and_directions(node, "output", len(node.outputs) - kept)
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
        stacked = mirrored(b, results[index], 0) if backwards else results[index]
        results[index] = moved(b, stacked, 0, axis) if axis else stacked
    return results


def _axes_and_directions(node: ir.Node, side: str, count: int) -> list[tuple[int, int]]:
    axes, directions = (attribute(node, f"scan_{side}_{each}", [0] * count) for each in ("axes", "directions"))
    return list(zip(axes, directions))
