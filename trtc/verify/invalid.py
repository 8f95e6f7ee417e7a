"""Saying at which node, and why, an original is not valid ONNX or fails in onnxruntime."""

from __future__ import annotations

import re

import onnx
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.nodes import op_of, walk
from trtc.ir.schema import schema_of
from trtc.onnx_io.lift import lift
from trtc.onnx_io.lift_nodes import node_name
from trtc.onnx_io.load import Source
from trtc.onnx_io.save import to_proto

_MAX_READ_CONSTANT = 4096  # elements; inference reads those of axes and sizes, and of weights only the shape
# How ONNX and onnxruntime name a node. The greedy start skips an If or Loop around it.
_LOCATIONS = (
    r".*\(op_type:(?P<op>\w+), node name: (?P<name>.*?)\): (?P<cause>.*)",
    r".*while running (?P<op>\w+) node\. Name:'(?P<name>.*?)' Status Message: (?P<cause>.*)",
    r".*Node \((?P<name>.*?)\) Op \((?P<op>\w+)\) (?P<cause>.*)",
    r'.*In Node, \("(?P<name>.*?)", (?P<op>\w+), .* Error (?P<cause>.*)',
    r".*(?P<cause>Could not find an implementation) for (?P<op>\w+)\(\d+\) node with name '(?P<name>.*?)'",
)
# An error's class and code, and the C++ function and condition that raised it.
_CLUTTER = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\[\w+InferenceError\] |\S+\.(h|cc):\d+ .* was false\. (?=\S)"
)


def located(error: Exception) -> str:
    """An error of onnxruntime, cut down to the node and the cause."""
    found = _location(str(error))
    if found is None:
        return _tidy(str(error))
    return f'onnxruntime fails at {found["op"]} "{found["name"]}": {_tidy(found["cause"])}'


def lacks_node_name(error: Exception) -> bool:
    return (found := _location(str(error))) is not None and not found["name"]


def lacks_operator(error: Exception) -> bool:
    """Whether onnxruntime gave up for want of an operator or a kernel, which is no fault of the model."""
    return re.search("No Op registered|not a registered function|NOT_IMPLEMENTED", str(error)) is not None


def with_named_nodes(model: ir.Model) -> ir.Model:
    """A copy in which a node with no name has the one that trtc's messages use."""
    named = model.clone()
    for node in named.graph.all_nodes():
        node.name = node_name(node)
    return named


def inconsistency(source: Source) -> UsageError | None:
    """For the first node whose inputs break its operator's rules, whatever the file declares of computed tensors."""
    try:
        onnx.shape_inference.infer_shapes(_undeclared(source.model), check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        if found := _location(str(error).partition("\n")[0]):
            program = lift(source)
            nodes = (node for node in walk(program.graph) if (node.op_type, node.name) == (found["op"], found["name"]))
            facts = [str(program.fact(value)) for node in list(nodes)[:1] for value in node.inputs if value]
            lines = [
                f'{source.label} is not valid ONNX: {found["op"]} "{found["name"]}": {_tidy(found["cause"])}',
                *([f"its inputs are {', '.join(facts)}"] if facts else []),
                "help: onnxruntime refuses it too; mend the export, or the script that edited the file",
            ]
            return UsageError("\n  ".join(lines))
    return None


def _undeclared(model: ir.Model) -> onnx.ModelProto:
    bare = with_named_nodes(model)
    for value in (value for node in bare.graph.all_nodes() if schema_of(op_of(node)) for value in node.outputs):
        value.type = value.shape = None
    for name, value in list(bare.graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > _MAX_READ_CONSTANT:
            del bare.graph.initializers[name]
            value.type, value.shape, value.const_value = (
                ir.TensorType(tensor.dtype),
                ir.Shape(tensor.shape.numpy()),
                None,
            )
            if not value.is_graph_input():
                bare.graph.inputs.append(value)
    return to_proto(bare)


def _location(message: str) -> re.Match[str] | None:
    return next(filter(None, (re.match(pattern, message) for pattern in _LOCATIONS)), None)


def _tidy(cause: str) -> str:
    return _CLUTTER.sub("", cause).strip().removesuffix(".")
