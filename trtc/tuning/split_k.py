"""Split-K in float32 on TensorRT 8.5: a MatMul of few rows fills the GPU if its inner dimension is split."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.facts import is_static
from trtc.analysis.work import Work
from trtc.ir.nodes import constant_of, operands, producer
from trtc.ir.traits import ELEMENTWISE, LAYOUT
from trtc.lowering.indices import split
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program
from trtc.support.arrays import Array

_TILE = 32  # rows and columns of the result that one thread block computes
_TILES_PER_PROCESSOR = 4  # that keep it busy
SHORTEST_SUM, _MAX_PIECES = 96, 8
_MAX_ADDED = 4  # pieces. Added one by one they fuse into what follows, as a ReduceSum does not, but many compile slowly
_FUSED_WITH_ATTENTION = (ELEMENTWISE | LAYOUT | {"MatMul", "ReduceMean", "Shape", "Softmax"}) - {
    "Clip",
    "Flatten",
    "Identity",
}


def split_k(program: Program, work: Work, processors: int) -> None:
    """Only after the first attention: partial sums are cheap only in the Myelin region that spreads from it.

    8.5 recognizes attention by its QKV MatMuls, so those stay whole. At static shapes it does split-K by itself.
    """
    for node in _after_attention(program):
        if node.op_type != "MatMul" or (matrix := constant_of(node.inputs[1])) is None or matrix.ndim != 2:
            continue
        x = operands(node)[0]
        if matrix.dtype != np.float32 or (shape := program.fact(x).shape) is None or is_static(shape):
            continue
        rows = work.number(dims.product(shape[:-1]))
        if rows >= _TILE and (pieces := count_pieces(rows, matrix, processors)) > 1:
            with program.edit(node, "split_k") as edit:
                edit.replace_node(node, in_pieces(edit, x, matrix, pieces))


def _after_attention(program: Program) -> list[ir.Node]:
    """What follows an attention, up to the first layer that may end the fused region."""
    found: set[ir.Node] = set()
    for node in program.graph:
        attends = node.op_type == "MatMul" and producer(node.inputs[0], "Softmax")
        if attends or not found.isdisjoint(node.predecessors()):
            if node.op_type not in _FUSED_WITH_ATTENTION:
                break
            found.add(node)
    return [node for node in program.graph if node in found]


def count_pieces(rows: int, matrix: Array, processors: int) -> int:
    """The split-K factor at which that many rows times `matrix` fill the GPU."""
    depth, columns = matrix.shape
    tiles = math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    most = min(processors * _TILES_PER_PROCESSOR // max(tiles, 1), depth // SHORTEST_SUM, _MAX_PIECES)
    return max((count for count in range(1, most + 1) if depth % count == 0), default=1)


def in_pieces(b: Builder, x: ir.Value, matrix: Array, pieces: int) -> ir.Value:
    (*leading, _), (depth, columns) = b.shape(x), matrix.shape
    if pieces == 1:
        return b.MatMul(x, np.ascontiguousarray(matrix))
    stacked = b.Transpose(b.reshape(x, [dims.product(leading), pieces, depth // pieces]), perm=[1, 0, 2])
    partial = b.MatMul(stacked, np.ascontiguousarray(matrix).reshape(pieces, -1, columns))
    total = b.Sum(*split(b, partial, *[1] * pieces, axis=0)) if pieces <= _MAX_ADDED else b.ReduceSum(partial, [0])
    return b.reshape(total, [*leading, columns])
