"""A TensorRT network in the making, and the table of converters that fill it.

Ranks, sizes and types come from our facts. TensorRT is never asked for one: it would infer the network again each time.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.analysis.facts import Shape, all_known, is_static
from trtc.analysis.solver import Home
from trtc.backend.tensorrt.api import Api, Layer, Tensor
from trtc.errors import TrtcError
from trtc.ir.dtypes import I32, I64, LIMITS
from trtc.ir.nodes import constant_of, describe, op_of
from trtc.ir.schema import schema_of
from trtc.rewrite.builder import Builder, Decline
from trtc.rewrite.materialize import Sizes, plain_reshape
from trtc.rewrite.program import Program
from trtc.runtime.tensorrt import shadowed_input
from trtc.support.arrays import Array
from trtc.support.registry import ByOperator

# A converter gives each result as a tensor, or as a value that it has built from simpler operators with the builder.
Result: TypeAlias = "Tensor | ir.Value"
Converter: TypeAlias = Callable[["Network", Builder, ir.Node], "Result | Sequence[Result]"]
CONVERTERS: ByOperator[Converter] = ByOperator()
converts = CONVERTERS.register
PLUGIN = "*"  # stands for every operator that ONNX does not define


def converter_of(node: ir.Node) -> Converter | None:
    op = op_of(node)
    return CONVERTERS.get(op if op in CONVERTERS or schema_of(op) else PLUGIN)


class Network:
    """`net[value]` is the tensor of a value. Keep this alive until the engine is built: it owns the weights."""

    def __init__(self, api: Api, definition: Any, program: Program) -> None:
        self.api = api
        self.trt = api.trt
        self.definition = definition
        self.borrowed: list[object] = []  # what TensorRT points to until the engine is built
        self._program = program
        self._tensors: ChainMap[ir.Value, Tensor] = ChainMap()
        self._images: ChainMap[ir.Value, Tensor] = ChainMap()
        self._constants: dict[tuple[ir.Value, tuple[int, ...]], Tensor] = {}
        self._sizes = Sizes()
        self._names: Counter[str] = Counter()
        self._b = Builder(program, program.graph)  # builds before the node that is being converted

    def define(self) -> None:
        graph = self._program.graph
        output_names = {value.name for value in graph.outputs}
        inputs = [self._input(value, value.name in output_names) for value in graph.inputs]
        self._tensors.update(zip(graph.inputs, inputs))
        for value, tensor in zip(graph.outputs, self._graph(graph)):
            if tensor.is_network_input or tensor.is_network_output:
                tensor = self.add("identity", tensor)
            tensor.name = value.name
            self.api.mark_output(self.definition, tensor, self._program.fact(value).dtype)

    def subgraph(self, graph: ir.Graph, bound: Mapping[ir.Value, Tensor]) -> list[Tensor]:
        """The outputs of a branch or body, in which the values of `bound` are those tensors."""
        outer = self._tensors, self._images
        self._tensors, self._images = self._tensors.new_child(dict(bound)), ChainMap()
        results = self._graph(graph)
        self._tensors, self._images = outer
        return results

    def __getitem__(self, value: ir.Value | None) -> Tensor:
        assert value is not None
        if value not in self._tensors:
            if (node := value.producer()) is None:
                return self.at_rank(value, 0)
            self._convert(node)
        return self._tensors[value]

    # Layers

    def layer(self, kind: str, *arguments: object, **properties: object) -> Layer:
        """`add_<kind>(*arguments)`, with `properties` then set."""
        return self.adopt(getattr(self.definition, f"add_{kind}")(*arguments), **properties)

    def add(self, kind: str, *arguments: object, **properties: object) -> Tensor:
        return self.layer(kind, *arguments, **properties).get_output(0)

    def adopt(self, layer: Layer, **properties: object) -> Layer:
        """Check a new layer, and name it after the node that it comes from."""
        if layer is None:
            raise Decline("it refused a layer")
        name = base = self._b.name or "output"
        while name in self._names:
            self._names[base] += 1
            name = f"{base}#{self._names[base]}"
        self._names[name] = 1
        layer.name = name
        for key, value in properties.items():
            setattr(layer, key, value)
        return layer

    def elementwise(self, operation: str, left: Tensor, right: Tensor) -> Tensor:
        return self.add("elementwise", left, right, getattr(self.trt.ElementWiseOperation, operation))

    def cast(self, tensor: Tensor, source: ir.DataType, dtype: ir.DataType) -> Tensor:
        if self.api.stored(source) == self.api.stored(dtype):
            return tensor
        return self.adopt(self.api.add_cast(self.definition, tensor, dtype)).get_output(0)

    def reshape(self, tensor: Tensor, before: Shape, after: Shape) -> Tensor:
        if before == after:
            return tensor
        if (plain := plain_reshape(before, after)) is not None:
            return self.add("shuffle", tensor, reshape_dims=plain)
        layer = self.layer("shuffle", tensor, zero_is_placeholder=False)
        self.set_sizes(layer, 1, "reshape_dims", after)
        return layer.get_output(0)

    def slice(
        self,
        tensor: Tensor,
        start: Sequence[Dim],
        size: Sequence[Dim],
        stride: Sequence[Dim] | None = None,
        mode: str | None = None,
        fill: Tensor | None = None,
    ) -> Tensor:
        """`mode` is the SampleMode of positions outside the tensor."""
        ones = [1] * len(size)
        layer = self.layer("slice", tensor, [0] * len(size), ones, ones)
        for index, (name, sizes) in enumerate({"start": start, "shape": size, "stride": stride or ones}.items(), 1):
            self.set_sizes(layer, index, name, sizes)
        if mode:
            layer.mode = getattr(self.trt.SampleMode, mode)
        if fill is not None:
            layer.set_input(4, fill)
        return layer.get_output(0)

    # Operands

    def set_sizes(self, layer: Layer, index: int, name: str, sizes: Sequence[Dim]) -> None:
        """Give a layer sizes: as its property `name` if they are static, else as its input `index`."""
        if is_static(sizes):
            setattr(layer, name, list(sizes))
        else:
            layer.set_input(index, self[self._b.constant(list(sizes))])

    def knows(self, sizes: Sequence[Dim]) -> bool:
        """Whether `sizes` can be computed before the current node runs."""
        homes = [self._program.analysis.homes.get(symbol) for symbol in dims.symbols(*sizes)]
        return all(home and home.value.producer() is not self._b.before for home in homes)

    def elements(self, value: ir.Value | None) -> Shape:
        """The elements of a small integer operand, with symbols for those that only a run can tell."""
        if (given := constant_of(value)) is not None:  # which may be too long for a fact
            return tuple(given.ravel().tolist())
        content = self._b.fact(value).content
        if content is None and (content := self._b.fact(self._b.Identity(value)).content) is None:
            raise Decline("the length of an operand that holds sizes is unknown")
        return content

    def scalar(self, value: ir.Value | None, dtype: ir.DataType | None = None) -> Tensor:
        """An operand of one element, at rank 0."""
        fact = self._b.fact(value)
        return self.cast(self._viewed(value, ()), fact.dtype, dtype or fact.dtype)

    def at_rank(self, value: ir.Value | None, rank: int) -> Tensor:
        """With the leading axes that broadcasting implies, which TensorRT wants explicit."""
        shape = self._b.shape(value)
        return self._viewed(value, (1,) * (rank - len(shape)) + shape)

    def weights(self, array: Array | None) -> Any:
        if array is None:
            return self.trt.Weights()
        if array.dtype == np.int64 and self.api.stored(I64) == I32:
            # Legality lets a wider number through only where it means "no limit".
            array = np.clip(array, *LIMITS[I32]).astype(np.int32)
        self.borrowed.append(flat := np.require(array, requirements=["C", "A"]).reshape(-1))
        return self.api.weights(flat)

    # TensorRT convolves and pools images only. A signal [n, c, length] stays an image [n, c, length, 1] from one such
    # layer to the next, through the pointwise layers between them, so that they fuse.

    def image(self, value: ir.Value | None) -> Tensor:
        assert value is not None
        shape = self._b.shape(value)
        if len(shape) > 3:
            return self[value]
        return self._images[value] if self.is_image(value) else self._viewed(value, (1, 1, 1, *shape, 1)[-4:])

    def is_image(self, value: ir.Value) -> bool:
        if value not in self._tensors and (node := value.producer()):
            self._convert(node)
        return value in self._images

    def from_image(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """The tensor of `value`, given what `image(value)` is to be."""
        if len(self._b.shape(value)) > 3:
            return tensor
        self._images[value] = tensor
        return self.add("shuffle", tensor, reshape_dims=[0, 0, 0])

    def pointwise(self, node: ir.Node, make: Callable[..., Tensor], *operands: ir.Value | None) -> Tensor:
        """`make` of the operands, by default the node's, brought to one rank."""
        values = [value for value in operands or node.inputs if value is not None]
        rank = max(len(self._b.shape(value)) for value in values)
        if rank == 3 and any(map(self.is_image, values)):
            return self.from_image(node.outputs[0], make(*map(self.image, values)))
        return make(*(self.at_rank(value, rank) for value in values))

    def _viewed(self, value: ir.Value | None, shape: Shape) -> Tensor:
        assert value is not None
        static = all_known(shape)
        if value.const_value is None or static is None:
            return self.reshape(self[value], self._b.shape(value), shape)
        if (value, static) not in self._constants:
            self._constants[value, static] = self._constant(value.const_value.numpy(), static)
        return self._constants[value, static]

    def _constant(self, array: Array, shape: tuple[int, ...]) -> Tensor:
        if array.size:
            return self.add("constant", shape, self.weights(array))
        # TensorRT 8 tells weights apart by address, and empty ones have none.
        zeros = [0] * len(shape)
        return self.slice(self._constant(np.zeros(1, array.dtype), (1,) * len(shape)), zeros, shape, stride=zeros)

    def _input(self, value: ir.Value, is_also_output: bool) -> Tensor:
        name, shape = value.name or "", self._b.shape(value)
        tensor = self.definition.add_input(
            shadowed_input(name) if is_also_output else name,
            self.api.dtype(self._program.fact(value).dtype),
            [size if isinstance(size, int) else -1 for size in shape],
        )
        if tensor is None:
            raise self.api.failure(f'refuses the input "{name}"')
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                tensor.set_dimension_name(axis, str(size))
        return tensor

    def _graph(self, graph: ir.Graph) -> list[Tensor]:
        for node in list(graph):
            # Most arithmetic on sizes feeds converters that read facts instead, so it waits until it is asked for.
            contents = [self._program.fact(value).content for value in node.outputs]
            if not all(content is not None and dims.follows_inputs(*content) for content in contents):
                self._convert(node)
        return [self[value] for value in graph.outputs]

    def _convert(self, node: ir.Node) -> None:
        assert node.graph is not None
        if (converter := converter_of(node)) is None:
            raise TrtcError(f"{describe(node)} has no converter; compile the model again with this version of trtc")
        outer, self._b = self._b, Builder(self._program, node.graph, node)
        self._b.sizes = self._sizes
        try:
            if (results := converter(self, self._b, node)) is None:
                raise Decline("the installed onnx has no definition of it")
            for value, result in zip(node.outputs, results if isinstance(results, Sequence) else [results]):
                if result is not None:
                    self._bind(value, result)
            if self.api.errors:
                raise Decline("it refused a layer")
        except Decline as decline:
            raise self.api.failure(f"cannot take {describe(node)}: {decline}") from None
        finally:
            self._b = outer

    def _bind(self, value: ir.Value, result: Result) -> None:
        self._tensors[value] = self[result] if isinstance(result, ir.Value) else result
        if isinstance(result, ir.Value) and result in self._images:
            self._images[value] = self._images[result]
        for axis, size in enumerate(self._program.fact(value).shape or ()):
            if not isinstance(size, int):
                self._sizes.holders.setdefault(size, Home(value, axis, is_dimension=True))
