"""Whether a value that no sample flows into is the same for every sample of the exported batch."""

from __future__ import annotations

import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.dims import evaluate
from trtc.analysis.parallel_axes import lanes
from trtc.analysis.solver import Analysis
from trtc.batch.layout import Layout, placements
from trtc.ir.flow import Worklist
from trtc.ir.nodes import constant_of, operands
from trtc.ir.traits import RESHAPES


def is_uniform(analysis: Analysis, value: ir.Value, layout: Layout, samples: int) -> bool:
    """True only where it is proved: by reading a constant, or by following `value` back to what was repeated."""
    if samples <= 1:
        return True
    for each in (pending := Worklist([(value, layout)])):
        if (sources := _sources(analysis, *each, samples)) is None:
            return False
        pending.extend(sources)
    return True


def _sources(analysis: Analysis, value: ir.Value, layout: Layout, samples: int) -> list[tuple[ir.Value, Layout]] | None:
    """The values that must be uniform for this one to be; None if it is not known to be."""
    shape, node = analysis.fact(value).shape or (), value.producer()
    if (array := constant_of(value)) is not None:
        rows = array.reshape(evaluate(layout.before(shape), {}), samples, -1)
        return [] if all(rows[:, index].tobytes() == rows[:, 0].tobytes() for index in range(samples)) else None
    if node is None:
        return None
    first, *others = operands(node)
    if node.op_type in RESHAPES:
        found = placements(analysis.fact(first).shape or (), layout.before(shape), samples)
        return [(first, found[0])] if found else None
    if node.op_type == "Tile" and layout.outer == 1:
        repeats = analysis.fact(others[0]).ints
        if repeats and repeats[layout.axis] % samples == 0:
            return []
    for lane in lanes(analysis, node):
        if lane.results[node.outputs.index(value)] == layout.axis:
            return [(known(node.inputs[index]), layout.at(axis)) for index, axis in lane.operands.items()]
    return None
