"""MatMul, Gemm and Einsum."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from trtc.backend.tensorrt.api import Tensor
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.nodes import attribute, operand, producer
from trtc.rewrite.builder import Builder


@converts("MatMul")
def matmul(net: Network, b: Builder, node: ir.Node) -> Result:
    left, right = node.inputs
    if len(b.shape(right)) == 1:
        return b.Squeeze(b.MatMul(left, b.Unsqueeze(right, [1])), [-1])
    if len(b.shape(left)) == 1:
        return b.Squeeze(b.MatMul(b.Unsqueeze(left, [0]), right), [-2])
    rank = len(b.shape(node.outputs[0]))
    return net.add("matrix_multiply", *_factor(net, left, rank), *_factor(net, right, rank))


def _factor(net: Network, value: ir.Value | None, rank: int) -> tuple[Tensor, Any]:
    """The layer transposes a matrix for free."""
    transpose = producer(value, "Transpose")
    if transpose and tuple(attribute(transpose, "perm", ())) == (1, 0):
        return net.at_rank(transpose.inputs[0], rank), net.trt.MatrixOperation.TRANSPOSE
    return net.at_rank(value, rank), net.trt.MatrixOperation.NONE


@converts("Gemm")
def gemm(net: Network, b: Builder, node: ir.Node) -> Result:
    def scaled(value: ir.Value, name: str) -> ir.Value:
        return b.Mul(value, attribute(node, name)) if name in node.attributes else value

    flips = attribute(node, "transA"), attribute(node, "transB")
    y = b.MatMul(*(b.Transpose(x, perm=[1, 0]) if flip else x for x, flip in zip(node.inputs, flips)))
    y, bias = scaled(y, "alpha"), operand(node, 2)
    return y if bias is None or attribute(node, "beta") == 0 else b.Add(y, scaled(bias, "beta"))


@converts("Einsum")
def einsum(net: Network, b: Builder, node: ir.Node) -> Result:
    return net.add("einsum", [net[value] for value in node.inputs], attribute(node, "equation").replace(" ", ""))
