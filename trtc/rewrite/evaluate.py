"""Running one node with constant operands, in the runtime whose answers count as right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtc.backend.onnx import emit_node
from trtc.guarded import guarded
from trtc.ir.dtypes import Array
from trtc.reference import Reference, RunError

if TYPE_CHECKING:
    from trtc.rewrite.program import Program


def evaluate_node(program: Program, node: ir.Node) -> Sequence[Array] | None:
    """None if the node cannot be run."""
    model = emit_node(program, node)
    try:
        results = list(guarded(lambda: Reference(model, threads=1)).run({}).values())
    except RunError:
        return None
    expected = [program.fact(value).dtype for value in node.outputs]
    agrees = all(isinstance(each, np.ndarray) and each.dtype == dtype.numpy() for each, dtype in zip(results, expected))
    return results if agrees else None
