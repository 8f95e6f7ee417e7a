"""Editing a protobuf model node by node, for the variants of it that verification runs."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtc.ir.dtypes import F32
from trtc.support.arrays import Array

E = TypeVar("E", bound="Editor")


class Editor:
    """Builds the nodes that take the place of a node. `label` keeps the new names apart from another editor's."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._types: ChainMap[str, onnx.TypeProto] = ChainMap()
        self._counter = itertools.count()
        self._nodes: list[onnx.NodeProto] = []

    def edit(
        self: E,
        body: onnx.GraphProto | onnx.FunctionProto,
        change: Callable[[E, onnx.NodeProto], None],
        ops: Container[str] | None = None,
    ) -> None:
        """Call `change` on every node, or those of `ops`, at any depth. A node that it does not `keep` is removed."""
        self._types, position = self._types.new_child(_declared_types(body)), 0
        for node in list(body.node):
            for inner in (each.g for each in node.attribute if each.HasField("g")):
                self.edit(inner, change, ops)
            self._nodes = []
            (change if ops is None or node.op_type in ops else Editor.keep)(self, node)
            for each in self._nodes:
                if each is not node:  # it stays where it is, since inserting it would copy its weights
                    body.node.insert(position, each)
                position += 1
            if all(each is not node for each in self._nodes):
                del body.node[position]
        self._types = self._types.parents

    def dtype(self, name: str) -> ir.DataType:
        """UNDEFINED unless the model declares it."""
        return ir.DataType(self._types[name].tensor_type.elem_type if name in self._types else 0)

    def keep(
        self,
        node: onnx.NodeProto,
        then: Callable[[str], str] | None = None,
        dtypes: Container[ir.DataType] | None = None,
    ) -> None:
        """Add `node`, and pass its results through `then`: all of them, or those of these types."""
        self._nodes.append(node)
        for index, name in enumerate(list(node.output)):
            if then and (dtypes is None or self.dtype(name) in dtypes):
                node.output[index] = inner = self._fresh()
                self._types[inner] = self._types.get(name, onnx.TypeProto())
                self.define(name, then(inner))

    def define(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))

    def op(self, op: str, *operands: str | float, **attributes: Any) -> str:
        """A number stands for a float32 constant."""
        inputs = [each if isinstance(each, str) else self.constant(each, F32) for each in operands]
        self._nodes.append(helper.make_node(op, inputs, [name := self._fresh()], **attributes))
        return name

    def cast(self, name: str, dtype: int) -> str:
        return self.op("Cast", name, to=int(dtype))

    def constant(self, value: float | Sequence[int] | Array, dtype: ir.DataType) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype.numpy())))

    def _fresh(self) -> str:
        return f"trtc.{self._label}.{next(self._counter)}"


def _declared_types(body: onnx.GraphProto | onnx.FunctionProto) -> dict[str, onnx.TypeProto]:
    if isinstance(body, onnx.FunctionProto):
        return {}
    weights = {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in body.initializer}
    return {each.name: each.type for each in (*body.input, *body.value_info, *body.output)} | weights
