"""The sizes that a model computes for the user's own inputs, which their default ranges must admit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from trtc.analysis.dims import Symbol
from trtc.errors import RunError
from trtc.ir.nodes import READ_BACK, is_random, op_of
from trtc.onnx_io.emit import emit_part
from trtc.onnx_io.save import is_large, to_proto
from trtc.rewrite.program import Program
from trtc.runtime.host import Reference
from trtc.stages.partition import ancestors

_MAX_SECONDS = 60  # a Loop may never end


def admit_samples(program: Program, computed: Sequence[Symbol]) -> None:
    """Run just the nodes that give these sizes. If they fail, the ranges stay, and verification says why."""
    homes = {each: program.analysis.homes[each] for each in computed if each in program.analysis.homes}
    if not homes or not program.inputs.request.samples:
        return
    from trtc.onnx_io.forked import guarded

    program.refresh()
    part = ancestors(program, [home.value for home in homes.values()])
    if is_large(model := emit_part(program, part)):
        return
    names = {value: name for name, value in part.outputs.items()}
    draws = any(is_random(node) for node in part.nodes if op_of(node) != READ_BACK)
    with contextlib.suppress(RunError):
        session = guarded(lambda: Reference(to_proto(model)), _MAX_SECONDS)
        for sample in program.inputs.request.samples:
            results = session.run(
                {name: np.asarray(sample[name], program.fact(each).dtype.numpy()) for name, each in part.inputs.items()}
            )
            for symbol, home in homes.items():
                array = results[names[home.value]]
                size = array.shape[home.index] if home.is_dimension else array.item(home.index)
                program.inputs.admit(symbol, size, draws)
