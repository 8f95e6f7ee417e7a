"""How much arithmetic a node does at given shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.solver import Analysis
from trtc.ir.nodes import attribute, op_of, operands
from trtc.ir.traits import LAYERS, RECURRENT

_GUESSED_SIZE = 100  # of an axis whose length depends on data


@attrs.frozen
class Work:
    """A graph's sizes as numbers."""

    analysis: Analysis
    sizes: Mapping[Symbol, int]

    @classmethod
    def at(
        cls,
        analysis: Analysis,
        inputs: Sequence[ir.Value],
        shapes: Mapping[str, Sequence[int]],
        elements: Mapping[str, Sequence[int]],
    ) -> Work:
        """For inputs of these shapes. `elements` are those of the shape tensors among them."""
        sizes: dict[Symbol, int] = {}
        for value in inputs:
            fact, name = analysis.fact(value), value.name or ""
            for dim, size in (*zip(fact.shape or (), shapes[name]), *zip(fact.content or (), elements.get(name, ()))):
                if symbol := dims.as_symbol(dim):
                    sizes[symbol] = size
        return cls(analysis, sizes)

    def number(self, size: Dim) -> int:
        guessed = {symbol: min(max(_GUESSED_SIZE, symbol.lo), symbol.hi) for symbol in dims.sources(size)}
        return int(dims.evaluate(size, {**guessed, **self.sizes}))

    def shape(self, value: ir.Value) -> list[int]:
        return [max(self.number(size), 0) for size in self.analysis.fact(value).shape or ()]

    def elements(self, value: ir.Value) -> int:
        return math.prod(self.shape(value))

    def depth(self, node: ir.Node) -> int:
        """The number of terms in each sum of a Conv, a MatMul or the like; 0 for another node."""
        op, shapes = op_of(node), [self.shape(value) for value in operands(node)[:3]]
        if op not in LAYERS or not all(shapes[:2]):
            return 0
        if op == "Conv":
            return math.prod(shapes[1][1:])
        if op == "ConvTranspose":
            taps = math.prod(shapes[1][2:]) // math.prod(attribute(node, "strides", ()))
            return int(shapes[1][0] // attribute(node, "group") * max(taps, 1))
        if op == "Einsum":
            terms, _, result = attribute(node, "equation").replace(" ", "").partition("->")
            lengths = {label: size for term, shape in zip(terms.split(","), shapes) for label, size in zip(term, shape)}
            return math.prod(size for label, size in lengths.items() if label not in result)
        if op in RECURRENT:  # for each unit, every gate reads the input and the state
            return (shapes[1][-1] + shapes[2][-1]) * shapes[2][1] // max(shapes[2][-1], 1)
        return shapes[0][0 if attribute(node, "transA") else -1]

    def multiply_adds(self, node: ir.Node) -> int:
        return self.depth(node) * self.elements(node.outputs[0]) if node.op_type in LAYERS else 0
