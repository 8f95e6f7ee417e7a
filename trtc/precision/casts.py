"""Writing fp16 into a graph, and making onnxruntime round as a GPU would."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32
from trtc.ir.nodes import is_anchor, operands, producer, subgraphs
from trtc.precision.choose import data_operands
from trtc.rewrite.program import Edit, Program

RULE = "narrow_to_fp16"


def narrow(program: Program, nodes: Iterable[ir.Node]) -> None:
    """Have `nodes`, which are in graph order, compute in fp16. Every other node sees the types that it did."""
    halves: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        with program.edit(node, RULE) as b:
            given = {value: halves.get(value) or _halved(b, value) for value in data_operands(program, node)}
            results = b.copy(node, [value and given.get(value, value) for value in node.inputs])
            b.replace_node(node, [b.cast(new, b.fact(old).dtype) for old, new in zip(node.outputs, results)])
            halves.update(given.items())


def _halved(b: Edit, value: ir.Value) -> ir.Value:
    if (stored := value.const_value) is not None:
        # Converted only as it is written, so that no second copy of the weights is held.
        lazy = ir.LazyTensor(lambda: ir.Tensor(stored.numpy().astype(np.float16)), F16, ir.Shape(stored.shape.numpy()))
        return b.program.constants.of_tensor(lazy, value.name)
    if (cast := producer(value, "Cast")) and b.fact(source := operands(cast)[0]).dtype == F16:
        return source
    return b.Cast(value, to=F16)


def round_every_result(program: Program) -> None:
    """Have each fp16 node compute in fp32, then round its results to fp16, where they may overflow.

    Left to itself, onnxruntime computes in fp32 too, but drops the casts between nodes, and with them the rounding.
    It drops none that an Identity keeps apart.
    """
    for node in list(program.graph):
        is_half = any(program.fact(value).dtype == F16 for value in node.outputs)
        if not is_half or is_anchor(node) or subgraphs(node):
            continue
        with program.edit(node, "round_every_result") as b:
            wide = [b.Cast(value, to=F32) if b.fact(value).dtype == F16 and value else value for value in node.inputs]
            results = zip(b.copy(node, wide), (b.fact(old).dtype for old in node.outputs))
            b.replace_node(node, [b.Identity(b.cast(new, dtype)) for new, dtype in results])
