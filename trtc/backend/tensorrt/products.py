"""Matrix products that fill the GPU on TensorRT 8.5.

A layer with few positions gives the GPU a few long sums. In a product, each sum can be cut into pieces that run side by
side. Convolutions of short signals become products for that, and since 8.5 fuses nothing across a convolution.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.facts import is_static
from trtc.analysis.ops.elementwise import BROADCASTING, UNARY
from trtc.analysis.windows import Window, sliding_windows
from trtc.backend.tensorrt.ops.positions import positions, split
from trtc.ir.dtypes import F32, Array
from trtc.ir.nodes import attribute, constant_of, operands, producer
from trtc.rewrite.builder import Builder
from trtc.rewrite.program import Program

_MAX_POSITIONS = 1024  # in the whole batch, at the usual shapes
_MAX_TAPS, _MAX_DEPTHWISE_TAPS = 7, 3
_TILE = 32  # rows and columns of the result that one thread block computes
_TILES_PER_PROCESSOR = 4  # that keep it busy
_SHORTEST_SUM, _MAX_PIECES = 96, 8
_MAX_ADDED = 4  # pieces. Added one by one they fuse into what follows, as a ReduceSum does not, but many compile slowly
_LAYOUT = "Concat Expand Gather Reshape Shape Slice Split Squeeze Transpose Unsqueeze"
_FUSED_WITH_ATTENTION = frozenset({*UNARY, *BROADCASTING, *_LAYOUT.split(), "Cast", "MatMul", "ReduceMean", "Softmax"})


def convolve_by_products(program: Program, processors: int) -> None:
    """`processors` is the number of the GPU's multiprocessors."""
    short = {node: weights for node in program.graph if (weights := _weights_if_short(program, node)) is not None}
    # Kernels of one tap and depthwise ones gain only by joining the others.
    if not any(min(weights.shape[1:]) > 1 for weights in short.values()):
        return
    for node, weights in short.items():
        with program.edit(node, "convolve_by_products") as edit:
            edit.replace_node(node, _convolved(edit, node, weights, processors))


def cut_transformer_sums(program: Program, processors: int) -> None:
    """The pieces are cheap to add only in the region that 8.5 fuses, which spreads from an attention.

    It knows one by its projections, so the first keeps them whole. At fixed shapes it cuts sums by itself.
    """
    for node in _after_attention(program):
        if node.op_type != "MatMul" or (matrix := constant_of(node.inputs[1])) is None or matrix.ndim != 2:
            continue
        x = operands(node)[0]
        if matrix.dtype != np.float32 or (shape := program.fact(x).shape) is None or is_static(shape):
            continue
        rows = _usual(program, dims.product(shape[:-1]))
        if rows >= _TILE and (pieces := _pieces(rows, matrix, processors)) > 1:
            with program.edit(node, "cut_transformer_sums") as edit:
                edit.replace_node(node, _product(edit, x, matrix, pieces))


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


def _weights_if_short(program: Program, node: ir.Node) -> Array | None:
    """As [outputs, inputs, taps]. An image of one row is a signal too."""
    if node.op_type != "Conv" or (weights := constant_of(node.inputs[1])) is None:
        return None
    x, result = (program.fact(value) for value in (operands(node)[0], node.outputs[0]))
    if result.dtype != F32 or x.shape is None or result.shape is None or set(attribute(node, "strides", [1])) != {1}:
        return None
    batch, _, *heights, length = result.shape
    if length == 1 or any(size != 1 for size in (*heights, *x.shape[2:-1], *weights.shape[2:-1])):
        return None
    weights = weights.reshape(*weights.shape[:2], -1)
    (outputs, inputs, taps), groups = weights.shape, attribute(node, "group")
    is_dense = groups == 1 and taps <= _MAX_TAPS and (inputs * taps >= _SHORTEST_SUM or inputs * taps == 1)
    is_depthwise = groups == outputs and inputs == 1 and taps <= _MAX_DEPTHWISE_TAPS
    return weights if (is_dense or is_depthwise) and 0 < _usual(program, batch * length) <= _MAX_POSITIONS else None


def _usual(program: Program, size: Dim) -> int:
    """The size that the engine is tuned for; the largest, where data decides it."""
    return dims.interval(size, {symbol: (each.opt, each.opt) for symbol, each in program.inputs.choose().items()})[1]


def _convolved(b: Builder, node: ir.Node, weights: Array, processors: int) -> ir.Value:
    (x, kernel, *bias), (outputs, inputs, taps) = operands(node), weights.shape
    *rows, window = sliding_windows(node, b.shape(x)[2:], b.shape(kernel)[2:])
    heights = list(range(2, 2 + len(rows)))
    x = b.Squeeze(x, heights) if heights else x
    if inputs == 1:
        terms = [b.Mul(_under_tap(b, x, window, tap), weights[:, :, tap]) for tap in range(taps)]
    else:
        by_tap = weights.transpose(1, 2, 0).reshape(inputs, taps * outputs)
        batch, _, length = b.shape(x)
        pieces = _pieces(_usual(b.program, batch * length), by_tap, processors)
        product = b.Transpose(_product(b, b.Transpose(x, perm=[0, 2, 1]), by_tap, pieces), perm=[0, 2, 1])
        terms = [_under_tap(b, part, window, tap) for tap, part in enumerate(split(b, product, *[1] * taps, axis=1))]
    total = b.Sum(*terms, *(b.Unsqueeze(each, [1]) for each in bias))
    return b.Unsqueeze(total, heights) if heights else total


def _under_tap(b: Builder, x: ir.Value, window: Window, tap: int) -> ir.Value:
    """What that tap of the kernel reads at each position. A Pad would do, but the fuser does not take one."""
    length, shift = b.shape(x)[2], tap * window.dilation - window.before
    if shift == 0 and window.output == length:
        return x
    wanted = b.Add(positions(b, window.output), shift)
    inside = b.Max(b.Min(wanted, length - 1), 0)
    return b.Where(b.Equal(wanted, inside), b.Gather(x, inside, axis=2), 0)


def _pieces(rows: int, matrix: Array, processors: int) -> int:
    """Into how many pieces each sum of that many rows times `matrix` is cut, for the work to fill the GPU."""
    depth, columns = matrix.shape
    tiles = math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    most = min(processors * _TILES_PER_PROCESSOR // max(tiles, 1), depth // _SHORTEST_SUM, _MAX_PIECES)
    return max((count for count in range(1, most + 1) if depth % count == 0), default=1)


def _product(b: Builder, x: ir.Value, matrix: Array, pieces: int) -> ir.Value:
    (*leading, _), (depth, columns) = b.shape(x), matrix.shape
    if pieces == 1:
        return b.MatMul(x, np.ascontiguousarray(matrix))
    stacked = b.Transpose(b.reshape(x, [dims.product(leading), pieces, depth // pieces]), perm=[1, 0, 2])
    partial = b.MatMul(stacked, np.ascontiguousarray(matrix).reshape(pieces, -1, columns))
    total = b.Sum(*split(b, partial, *[1] * pieces, axis=0)) if pieces <= _MAX_ADDED else b.ReduceSum(partial, [0])
    return b.reshape(total, [*leading, columns])
