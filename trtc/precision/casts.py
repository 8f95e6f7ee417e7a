"""Writing fp16 into a graph, and taking it out again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtc.ir.dtypes import F16, F32
from trtc.ir.nodes import fresh_name, operands, producer, subgraphs
from trtc.precision.candidates import data_operands
from trtc.rewrite.program import Edit, Program
from trtc.support.arrays import Array

RULE = "narrow_to_fp16"

_STEPS = 254  # into which a remainder divides the gap between two fp16 numbers, so that it fits an int8


class Remainders(Mapping[str, Array]):
    """What rounding to fp16 took off each weight, to 8 more bits, by the weight's name. Each is computed when read."""

    def __init__(self) -> None:
        self._weights: dict[str, ir.TensorProtocol] = {}

    def add(self, name: str | None, tensor: ir.TensorProtocol) -> str:
        """Returns the name for the rounded weight."""
        self._weights[name := fresh_name(f"{name or len(self)}.fp16", self._weights)] = tensor
        return name

    def __getitem__(self, name: str) -> Array:
        rounded = (whole := self._weights[name].numpy()).astype(np.float16)
        return np.asarray(np.nan_to_num(np.round((whole - rounded) / _step(rounded))), np.int8)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def narrow(program: Program, nodes: Iterable[ir.Node], remainders: Remainders) -> None:
    """Have `nodes`, which are in graph order, compute in fp16. Every other node sees the types that it did."""

    def halved(b: Edit, value: ir.Value) -> ir.Value:
        stored = value.const_value
        assert stored is not None
        # Converted only as it is written, so that no second copy of the weights is held.
        lazy = ir.LazyTensor(lambda: ir.Tensor(stored.numpy().astype(np.float16)), F16, ir.Shape(stored.shape.numpy()))
        return b.program.constants.of_tensor(lazy, remainders.add(value.name, stored))

    _retype(program, nodes, F32, F16, halved, RULE)


def widen(program: Program, nodes: Iterable[ir.Node], remainders: Mapping[str, Array]) -> None:
    """Have `nodes`, which are in graph order, compute in float32, with the digits that their weights had."""

    def restored(b: Edit, value: ir.Value) -> ir.Value:
        rounded = b.array(value)
        remainder = remainders.get(value.name or "")
        fits = remainder is not None and remainder.shape == rounded.shape
        return b.constant(np.asarray(rounded + remainder * _step(rounded) if fits else rounded, np.float32))

    _retype(program, nodes, F16, F32, restored, "widen_to_float32")


def fp16_nodes(program: Program) -> list[ir.Node]:
    """Those of the main graph that `widen` can take."""
    return [
        node
        for node in program.nodes()
        if node.graph is program.graph and program.fact(node.outputs[0]).dtype == F16
        if data_operands(program, node, F16) and node.op_type not in ("Cast", "DequantizeLinear")
        if not subgraphs(node) and not node.domain and not {"dtype", "to"} & node.attributes.keys()
    ]


def _step(rounded: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.spacing(np.abs(rounded)), nan=1, posinf=1), np.float32) / _STEPS


def _retype(
    program: Program,
    nodes: Iterable[ir.Node],
    old: ir.DataType,
    new: ir.DataType,
    convert_constant: Callable[[Edit, ir.Value], ir.Value],
    rule: str,
) -> None:
    converted: dict[ir.Value | None, ir.Value] = {}

    def convert(b: Edit, value: ir.Value) -> ir.Value:
        if value.const_value is not None:
            return convert_constant(b, value)
        if (cast := producer(value, "Cast")) and b.fact(source := operands(cast)[0]).dtype == new:
            return source
        return b.Cast(value, to=new)

    for node in nodes:
        with program.edit(node, rule) as b:
            b.name = f"{node.name}/Cast"  # the node's own name is for its copy, which precision constraints name
            given = {value: converted.get(value) or convert(b, value) for value in data_operands(program, node, old)}
            scales = node.inputs[1:] if node.op_type == "Resize" else ()
            inputs = [value and given.get(value, value) for value in node.inputs[: len(node.inputs) - len(scales)]]
            results = b.copy(node, [*inputs, *scales])
            for was, made in zip(node.outputs, results):
                for cast in [each for each in was.consumers() if each.op_type == "Cast"]:
                    if b.fact(cast.outputs[0]).dtype == b.fact(made).dtype:  # there and back would round
                        b.replace(cast.outputs[0], made)
                b.replace(was, b.cast(made, b.fact(was).dtype))
            converted.update(given.items())
