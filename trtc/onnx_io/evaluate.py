"""Running one node with constant operands, in the runtime whose outputs count as right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trtc.errors import RunError
from trtc.onnx_io.emit import emit_node
from trtc.onnx_io.forked import Runnable, guarded
from trtc.onnx_io.save import is_large
from trtc.rewrite.program import Program
from trtc.runtime.host import ONNXRUNTIME, Reference
from trtc.support.arrays import Array


class _AnyModel:
    """Runs the model that it is fed, so that one guarded process can serve many nodes."""

    runtime = ONNXRUNTIME

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        return Reference(onnx.ModelProto.FromString(feed["model"].tobytes()), threads=1).run({})


def _guarded_runner() -> Runnable:
    return guarded(_AnyModel)


def evaluate_node(program: Program, node: ir.Node) -> Sequence[Array] | None:
    """None if the node cannot be run."""
    if is_large(model := emit_node(program, node)):
        return None
    feed = {"model": np.frombuffer(ir.to_proto(model).SerializeToString(), np.uint8)}
    try:
        results = list(program.shared(_guarded_runner).run(feed).values())
    except RunError:
        return None
    expected = [program.fact(value).dtype for value in node.outputs]
    agrees = all(isinstance(each, np.ndarray) and each.dtype == dtype.numpy() for each, dtype in zip(results, expected))
    return results if agrees else None
