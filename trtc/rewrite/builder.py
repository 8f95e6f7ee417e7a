"""Adding nodes to a program. Each is inferred as it is added, and folded if its operands are constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.analysis.dims import Dim, Expr, at_most
from trtc.analysis.facts import Fact, Shape
from trtc.ir.dtypes import BOOL, F32, I64, INTEGERS, LIMITS, UNDEFINED, dtype_name, fits
from trtc.ir.nodes import FULL_PRECISION, constant_of, make_attributes, op_of, use_count
from trtc.ir.schema import Parameter, Schema, schema_of
from trtc.rewrite.fold import fold, fold_pointwise
from trtc.rewrite.materialize import Sizes, Unavailable, plain_reshape
from trtc.support.arrays import Array

if TYPE_CHECKING:
    from trtc.rewrite.program import Program

# A number, a size, or a list of them takes the type that the operator's other operands call for.
Operand: TypeAlias = ir.Value | Array | np.generic | Dim | float | Sequence[Dim | float] | None


class Decline(Exception):
    """The rewrite does not apply, for the reason given. Whatever it has built is removed."""


class Builder:
    """Builds before `before`, or at the end of `graph`. `b.Add(x, 1)` is short for `b.op("Add", x, 1)`."""

    def __init__(self, program: Program, graph: ir.Graph, before: ir.Node | None = None, folds: bool = True) -> None:
        self.program = program
        self.graph = graph
        self.before = before
        self.name = before.name if before is not None else None  # new nodes answer to the one that they replace
        self.created: list[ir.Node] = []
        self.drafts: list[ir.Graph] = []  # the subgraphs begun here, outermost first
        self.sizes = Sizes()
        self._folds = folds

    def __getattr__(self, op: str) -> Callable[..., ir.Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def fact(self, value: ir.Value | None) -> Fact:
        return Fact() if value is None else self.program.analysis.fact(value)

    def shape(self, value: ir.Value | None) -> Shape:
        """The value's shape. Declines if even its rank is unknown."""
        if (shape := self.fact(value).shape) is None:
            raise Decline("an operand's rank is unknown")
        return shape

    def ints(self, value: ir.Value | None) -> tuple[int, ...]:
        """The elements of a small integer tensor. Declines unless all are known."""
        if (known := self.fact(value).ints) is None:
            raise Decline("an operand is not a constant")
        return known

    def array(self, value: ir.Value | None) -> Array:
        """A constant's elements. Declines if it is not one."""
        if (array := constant_of(value)) is None:
            raise Decline("an operand is not a constant")
        return array

    def op(self, op: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.ops(op, 1, operands, attributes)[0]

    def ops(
        self,
        op: str,
        count: int,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        declared: Sequence[ir.Value] = (),
    ) -> Sequence[ir.Value]:
        """A node with `count` results. `declared` gives their types, for an operator that ONNX does not define."""
        inputs = self._inputs(schema_of(op), operands)
        if self._folds and (result := fold_pointwise(self.program, op, inputs)) is not None:
            return [self.constant(result)]
        domain, _, op_type = op.rpartition(".")
        node = ir.Node(
            domain, op_type, inputs, make_attributes(op, attributes or {}), num_outputs=count, name=self.name
        )
        for value, like in zip(node.outputs, declared):
            value.type, value.shape = like.type, like.shape
        self._insert(node)
        if self._folds and (arrays := fold(self.program, node)) is not None:
            self.program.remove(self.created.pop())
            return [self.constant(array) for array in arrays]
        return node.outputs

    def copy(self, node: ir.Node, operands: Sequence[Operand] | None = None, **changes: Any) -> Sequence[ir.Value]:
        """A node like `node`, which has no subgraphs, with other operands or attributes."""
        inputs = node.inputs if operands is None else operands
        results = self.ops(op_of(node), len(node.outputs), inputs, {**node.attributes, **changes}, node.outputs)
        if (made := results[0].producer()) is not None:
            made.name, self.program.sources[made] = node.name, self.program.sources[node]
        if FULL_PRECISION in node.metadata_props:
            self.full_precision(results[0])
        return results

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """An array as it is; a number, size or list as `dtype`, which defaults to bool, int64 or float32."""
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value) if dtype is None else np.asarray(value, dtype.numpy())
            return self.program.constants.of_array(array)
        if type(value) is int and dtype in LIMITS and fits((value, value), dtype):  # the commonest
            return self.program.constants.of_array(np.array(value, dtype.numpy()))
        elements = np.array(value, dtype=object)
        dtype = dtype or _natural_dtype(elements.flat)
        if any(isinstance(element, Expr) for element in elements.flat):
            try:
                return self.sizes.tensor(self, list(elements.flat), elements.shape, dtype)
            except Unavailable as error:
                raise Decline(str(error)) from None
        if dtype in LIMITS and not all(
            not isinstance(each, str) and LIMITS[dtype][0] <= each <= LIMITS[dtype][1] and each % 1 == 0
            for each in elements.flat
        ):
            raise Decline(f"{value} does not fit {dtype_name(dtype)}")
        with np.errstate(over="ignore"):
            return self.program.constants.of_array(np.array(value, dtype.numpy()))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.fact(value).dtype == dtype else self.Cast(value, to=dtype)

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """`value` in `shape`, by the plainest Reshape that is right even for sizes of 0."""
        before = self.fact(value).shape
        if before == tuple(shape):
            return value
        if (plain := plain_reshape(before or (), shape)) is not None:
            return self.Reshape(value, plain)
        return self.Reshape(value, list(shape), allowzero=int(not all(at_most(1, size) for size in shape)))

    def within(self, value: ir.Value, lo: int, hi: int) -> ir.Value:
        """`value`, whose elements the caller has proved to lie between `lo` and `hi`."""
        self.program.analysis.bound(value, lo, hi)
        return value

    def full_precision(self, value: ir.Value) -> ir.Value:
        """Keep the node that computes `value` from ever being narrowed to a smaller float."""
        if (node := value.producer()) is not None:
            node.metadata_props[FULL_PRECISION] = "1"
        return value

    def subgraph(
        self, input_types: Sequence[ir.TypeProtocol | None], body: Callable[..., Sequence[ir.Value]]
    ) -> ir.Graph:
        """A branch or loop body, whose outputs are those of `body(inner_builder, *inputs)`."""
        inner = self.nested(input_types)
        return inner.finish(body(inner, *inner.graph.inputs))

    def nested(self, input_types: Sequence[ir.TypeProtocol | None] = ()) -> Builder:
        """A builder for a new branch or loop body."""
        graph = ir.Graph([ir.Value(type=each) for each in input_types], [], nodes=[], name="body")
        self.program.enclosing[graph] = self.graph
        inner = Builder(self.program, graph, folds=self._folds)
        inner.name, inner.drafts = self.name, self.drafts
        self.drafts.append(graph)
        return inner

    def finish(self, results: Iterable[ir.Value]) -> ir.Graph:
        """The graph of a nested builder, with these outputs and only the nodes that they need."""
        for result in results:
            self.output(result)
        for node in reversed(self.created):  # not those outside, which may yet gain readers
            if not any(map(use_count, node.outputs)):
                self.program.remove(node)
        return self.graph

    def output(self, value: ir.Value, name: str | None = None) -> ir.Value:
        """Make `value` an output of the graph, through an anchor of its own."""
        anchor = ir.Node("", "Identity", [value], name=name or self.name)
        self.graph.append(anchor)
        self.program.analysis.infer(anchor)
        anchor.outputs[0].name = name or anchor.outputs[0].name
        self.graph.outputs.append(anchor.outputs[0])
        return anchor.outputs[0]

    def _insert(self, node: ir.Node) -> None:
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        self.created.append(node)
        self.program.analysis.infer(node)

    def _inputs(self, schema: Schema | None, operands: Sequence[Operand]) -> list[ir.Value | None]:
        inputs = [
            each
            if each is None or isinstance(each, ir.Value)
            else self.constant(each, self._literal_dtype(schema, operands, index))
            for index, each in enumerate(operands)
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def _literal_dtype(self, schema: Schema | None, operands: Sequence[Operand], index: int) -> ir.DataType | None:
        literal = operands[index]
        if schema is None or not schema.inputs or isinstance(literal, (np.ndarray, np.generic)):
            return None
        parameter = schema.input(index)
        # Pow's exponent may have any type, but TensorRT wants that of the base.
        tied = schema.input(0) if schema.onnx.name == "Pow" else parameter
        for position, other in enumerate(operands):
            if isinstance(other, ir.Value) and schema.input(position).type_name == tied.type_name:
                if (dtype := self.fact(other).dtype) == UNDEFINED:
                    raise Decline("an operand's type is unknown")
                return dtype
        return _allowed_dtype(parameter, literal)


def _natural_dtype(elements: Iterable[object]) -> ir.DataType:
    kinds = {type(element) for element in elements}
    return BOOL if kinds == {bool} else F32 if any(issubclass(kind, (float, np.floating)) for kind in kinds) else I64


def _allowed_dtype(parameter: Parameter, literal: Operand) -> ir.DataType:
    natural = _natural_dtype(np.array(literal, dtype=object).flat)
    choices = (natural, F32, *sorted(INTEGERS, reverse=True), *sorted(parameter.dtypes))
    return next((dtype for dtype in choices if dtype in parameter.dtypes), natural)
