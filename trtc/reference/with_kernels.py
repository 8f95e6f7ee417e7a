"""Running a model with operators that onnxruntime has no CPU kernel for: those in numpy, and the rest in onnxruntime.

The kernels follow each maker's source, and share nothing with the rules that decompose the same operators.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtc.errors import RunError, one_line
from trtc.ir.aten import ATEN_OPS, positional
from trtc.ir.nodes import attributes, bodies, op_of
from trtc.ir.plugins import SUPPRESSIONS, plain_name
from trtc.ir.schema import schema_of
from trtc.runtime.host import EVALUATOR, LacksKernel, Reference
from trtc.support.arrays import Array, Feed

_IN_ONNXRUNTIME = ("com.microsoft.", "ai.onnx.ml.", "SimplifiedLayerNormalization")
_LOOKUP = ("plugin_version", "plugin_namespace")
# The operand whose type the results have, where that is not the first float.
_TYPED_LIKE = dict.fromkeys(
    ("GemmaRotaryEmbedding", "MMCVMultiLevelRoiAlign", "MMCVMultiLevelRotatedRoiAlign", "PyramidROIAlign_TRT"), 1
)
_Kernel = Callable[..., Any]


def needs_kernels(model: ir.Model) -> bool:
    nodes = (node for body in bodies(model) for node in body if node.op_identifier() not in model.functions)
    return any(_kernel(op_of(node), node.inputs, attributes(node)) for node in nodes if not schema_of(op_of(node)))


def load_standard(source: Path | onnx.ModelProto, threads: int) -> Reference | WithKernels:
    """ONNX's evaluator is slow, and fails on some valid nodes. So it gets only those that onnxruntime cannot run."""
    try:
        return Reference(source, threads, can_split=True)
    except LacksKernel:
        in_parts = WithKernels(onnx.load(source) if isinstance(source, Path) else source, threads)
        in_parts.runtime = f"onnxruntime and {EVALUATOR}"
        return in_parts


def _kernel(op: str, operands: Sequence[object], given: Mapping[str, Any]) -> _Kernel | None:
    from trtc.reference.kernels import KERNELS, ONLY_IF

    if op in ONLY_IF and not ONLY_IF[op]({at for at, each in enumerate(operands) if each}, given):
        return None
    return _aten if op in ATEN_OPS else KERNELS.get(plain_name(op))


def _aten(*operands: Any, **given: Any) -> Any:
    kernel, arguments = _aten_call(operands, given)
    return kernel(*arguments)


def _aten_call(operands: Sequence[Any], given: Mapping[str, Any]) -> tuple[_Kernel, list[Any]]:
    from trtc.reference.kernels import KERNELS

    arguments = positional(operator := given.get("operator", ""), operands, given)
    if arguments is None or f"aten.{operator}" not in KERNELS:
        raise RunError(f"trtc has no reference for {operator}")
    return KERNELS[f"aten.{operator}"], _trimmed(arguments)


def _trimmed(operands: list[Any]) -> list[Any]:
    while operands and operands[-1] is None:
        operands = operands[:-1]
    return operands


def _check_runnable(graph: onnx.GraphProto, is_nested: bool = False) -> None:
    """Parts are loaded only as they run, when a failure would be blamed on the inputs."""
    for node in graph.node:
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            _check_runnable(inner, is_nested=True)
        if (kernel := _kernel_of(node)) is None:
            if not (schema_of(_op_of(node)) or _op_of(node).startswith(_IN_ONNXRUNTIME)):
                raise RunError(f"onnxruntime has no operator {_op_of(node)}")
            continue
        if is_nested:
            raise RunError(f"trtc cannot run {_op_of(node)} inside an If, Loop or Scan")
        operands, given = _trimmed([name or None for name in node.input]), _attributes(node)
        if kernel is _aten:
            (kernel, operands), given = _aten_call(operands, given), {}
        try:
            if not isinstance(kernel, np.ufunc):
                inspect.signature(kernel).bind(*operands, **given)
        except TypeError as error:
            raise RunError(f"trtc has no reference for this form of {_op_of(node)}: {error}") from None


class WithKernels:
    """Takes `model` apart, into nodes that have a kernel and runs of other nodes."""

    runtime = "onnxruntime and trtc's reference kernels"

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph, self._threads = self._model.graph, threads
        _check_runnable(graph)
        self._weights = {each.name: each for each in graph.initializer}
        self._declared = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
        self._steps = list(_steps(graph))
        self._sessions: dict[object, Reference | None] = {}  # None for nodes that run as two halves
        self._last_read = {name: at for at, nodes in enumerate(self._steps) for node in nodes for name in _reads(node)}
        self._last_read |= {each.name: len(self._steps) for each in graph.output}

    def run(self, feed: Mapping[str, Array]) -> Feed:
        values = dict(feed)
        for at, nodes in enumerate(self._steps):
            kernel = _kernel_of(nodes[0])
            values |= self._call(kernel, nodes[0], values) if kernel else self._run_standard(at, values)
            values = {name: array for name, array in values.items() if self._last_read.get(name, at) > at}
        return {each.name: self._value(each.name, values) for each in self._model.graph.output}

    def _value(self, name: str, values: Feed) -> Array:
        return values[name] if name in values else numpy_helper.to_array(self._weights[name])

    def _call(self, kernel: _Kernel, node: onnx.NodeProto, values: Feed) -> Feed:
        """It computes in float32 at least."""
        operands = [self._value(name, values) if name else None for name in node.input]
        data = operands[_TYPED_LIKE.get(node.op_type, 0) :]
        floats = [each.dtype for each in data if each is not None and each.dtype.kind == "f"]
        wide = [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in operands]
        try:
            with np.errstate(all="ignore"):
                results = kernel(*_trimmed(wide), **_attributes(node))
        except Exception as error:  # numpy has many ways to refuse operands
            raise RunError(f'{node.op_type} "{node.name or node.output[0]}" cannot run: {one_line(error)}') from None
        found = {}
        for name, result in zip(node.output, map(np.asarray, results if isinstance(results, tuple) else [results])):
            dtype = floats[0] if floats and result.dtype.kind == "f" else result.dtype
            if node.op_type == "CustomEmbLayerNormPluginDynamic" and result.dtype.kind == "f":
                dtype = np.dtype("f2" if _attributes(node).get("output_fp16") else "f4")
            if node.op_type in SUPPRESSIONS and self._declared.get(name):
                dtype = helper.tensor_dtype_to_np_dtype(self._declared[name])
            found[name] = result.astype(dtype, order="C", copy=False)
        return found

    def _run_standard(self, at: int, values: Feed) -> Feed:
        nodes = self._steps[at]
        results = [name for node in nodes for name in node.output if name and self._last_read.get(name, at) > at]
        return self._run_part(nodes, results, values)

    def _run_part(self, nodes: list[onnx.NodeProto], results: list[str], values: Feed) -> Feed:
        if not results:
            return {}
        read = dict.fromkeys(name for node in nodes for name in _reads(node))
        feed = {name: values[name] for name in read if name in values}
        inputs = [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()]
        if (key := (len(nodes), *results, *(each.SerializeToString() for each in inputs))) not in self._sessions:
            weights = [self._weights[name] for name in read if name in self._weights and name not in feed]
            graph = helper.make_graph(
                nodes, "part", inputs, list(map(helper.make_empty_tensor_value_info, results)), weights
            )
            version = max(self._model.ir_version, 4)  # in older ones, every initializer is an input too
            part = helper.make_model(graph, ir_version=version, opset_imports=self._model.opset_import)
            self._sessions[key] = self._load(part)
        if session := self._sessions[key]:
            return session.run(feed)
        first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        wanted = {*results, *(name for node in second for name in _reads(node))}
        found = self._run_part(first, [name for node in first for name in node.output if name in wanted], values)
        return found | self._run_part(second, [name for name in results if name not in found], values | found)

    def _load(self, part: onnx.ModelProto) -> Reference | None:
        try:
            return Reference(part, self._threads, can_split=True)
        except LacksKernel:  # the evaluator needs the outputs' types
            return None if len(part.graph.node) > 1 else Reference(onnx.shape_inference.infer_shapes(part))


def _op_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _kernel_of(node: onnx.NodeProto) -> _Kernel | None:
    op = _op_of(node)
    return None if schema_of(op) else _kernel(op, node.input, {each.name: each.i for each in node.attribute})


def _steps(graph: onnx.GraphProto) -> Iterator[list[onnx.NodeProto]]:
    """As few runs of standard nodes as there can be, each before the kernels that it makes ready."""
    waiting = [(node, set(_reads(node)), _kernel_of(node) is None) for node in graph.node]
    missing = {name for node in graph.node for name in node.output}
    while count := len(waiting):
        for wants_standard in (True, False):
            ready, later = [], []
            for node, read, is_standard in waiting:
                if is_standard == wants_standard and missing.isdisjoint(read):
                    ready.append(node)
                    missing.difference_update(node.output)
                else:
                    later.append((node, read, is_standard))
            yield from filter(None, [ready] if wants_standard else ([node] for node in ready))
            waiting = later
        if len(waiting) == count:
            raise RunError("the graph has a cycle")


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """With what its subgraphs read from outside."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in _reads(inner)), *(each.name for each in graph.output)]
        yield from (name for name in read if name not in own)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: _attribute(each) for each in node.attribute if each.name not in _LOOKUP}


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _type_of(value: Array | list[Array]) -> onnx.TypeProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
