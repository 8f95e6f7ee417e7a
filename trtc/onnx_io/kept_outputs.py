"""`--outputs`: the model cut at tensors that the user names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs
import onnx_ir as ir

from trtc.errors import UsageError, suggest
from trtc.ir.flow import upstream
from trtc.ir.nodes import subgraphs
from trtc.onnx_io.lift_nodes import fed_inputs
from trtc.onnx_io.load import Source
from trtc.onnx_io.save import to_proto


def keep_outputs(source: Source, given: str | Iterable[str]) -> Source:
    """A copy that gives these tensors, in this order, and has only the nodes, weights and inputs that they need."""
    texts = [given] if isinstance(given, str) else list(given)
    if not texts:
        return source
    model = _copy(source)
    graph = model.graph
    computed = (value for node in graph for value in node.outputs)
    tensors = {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *computed) if value.name}
    # A name may hold a comma itself.
    names = [name for text in texts for name in ([text] if text in tensors else map(str.strip, text.split(",")))]
    if not (kept := [_tensor(graph, tensors, name) for name in dict.fromkeys(names) if name]):
        raise UsageError("--outputs: name at least one tensor")
    for value in (value for value in kept if value.producer() and not value.is_graph_output()):
        value.shape = None  # exporters and editors leave stale shapes on inner tensors
    graph.outputs[:] = kept
    needed = upstream(kept, lambda node: True)
    dead = [node for node in graph if needed.isdisjoint(node.outputs)]
    for node in dead:
        for each in (node, *(inner for body in subgraphs(node) for inner in body.all_nodes())):
            for index in range(len(each.inputs)):
                each.replace_input_with(index, None)
    graph.remove(dead)
    unused = [value.name or "" for value in fed_inputs(graph) if value not in needed]
    graph.inputs[:] = [value for value in graph.inputs if value in needed]
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
    return attrs.evolve(source, model=model, unused_inputs=unused, is_cut=True)


def _copy(source: Source) -> ir.Model:
    """Some tools save nodes out of order, and only a graph that is in order can be cloned."""
    try:
        return source.model.clone()
    except RuntimeError:
        model = ir.from_proto(to_proto(source.model))
    try:
        model.graph.sort()
    except ValueError:
        raise UsageError(f"{source.label} has a cycle") from None
    return model


def _tensor(graph: ir.Graph, tensors: Mapping[str, ir.Value], name: str) -> ir.Value:
    if name in tensors:
        return tensors[name]
    for node in graph.all_nodes():
        results = [value.name for value in node.outputs if value.name]
        if node.graph is not graph and (name == node.name or name in results):
            raise UsageError(f'--outputs: "{name}" is inside a branch or a loop; name a tensor before or after that')
        if name == node.name:
            gives = ", ".join(f'"{each}"' for each in results)
            raise UsageError(f'--outputs: "{name}" is a node, and not a tensor; it gives {gives}')
    raise UsageError(f'--outputs: the model has no tensor "{name}"' + suggest(name, tensors))
