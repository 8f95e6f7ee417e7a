"""Which nodes go in which stage, and which tensors pass between them."""

from __future__ import annotations

from collections.abc import Container, Iterable

import attrs
import onnx_ir as ir

from trtc.analysis.context import known
from trtc.analysis.dims import Origin
from trtc.ir.flow import reads, upstream
from trtc.ir.nodes import READ_BACK, fresh_name, op_of, operands, producer
from trtc.onnx_io.emit import Part
from trtc.rewrite.program import Program
from trtc.stages.cuts import Cuts


def partition(program: Program) -> list[Part]:
    """Each size is read as early as it can be, so there are as few stages as the sizes allow.

    Any other node waits for the first stage that needs it, so that few tensors pass between them.
    """
    program.refresh()
    graph, level_of = program.graph, levels(program.graph)
    names = {value: value.name or "" for value in (*graph.inputs, *graph.outputs)}
    taken = set(names.values())
    outputs: list[dict[str, ir.Value]] = [{} for _ in range(max(level_of.values(), default=0) + 1)]
    sizes: list[list[str]] = [[] for _ in outputs]
    read_backs = {size: producer(size, READ_BACK) for size in (program.attached(Cuts) or Cuts()).sizes}
    size_names = {node.meta[READ_BACK].name for node in read_backs.values() if node}
    for value in graph.outputs:
        if names[value] not in size_names:
            outputs[level_of[value]][names[value]] = value
    for size, node in read_backs.items():
        assert node is not None
        names[size] = node.meta[READ_BACK].name
        outputs[level_of[size] - 1][names[size]] = operands(node)[0]
        sizes[level_of[size] - 1].append(names[size])

    parts: list[Part] = []
    computed_in: dict[ir.Node, Part] = {}
    for level in (level for level, results in enumerate(outputs) if results):
        nodes, needed = _needed(program, outputs[level].values(), computed_in)
        for value in needed:
            if value not in names:
                taken.add(name := fresh_name(value.name or "tensor", taken))
                names[value] = name
                computed_in[known(value.producer())].outputs[name] = value
        inputs = {names[value]: value for value in (*filter(needed.__contains__, graph.inputs), *needed)}
        parts.append(Part(inputs, [node for node in graph if node in nodes], outputs[level], sizes[level]))
        computed_in = dict.fromkeys(nodes, parts[-1]) | computed_in
    # The first stage takes every input that no other does, as the runtime and a server hand them all over.
    later = {value for part in parts[1:] for value in part.inputs.values()} - set(parts[0].inputs.values())
    parts[0] = attrs.evolve(parts[0], inputs={names[each]: each for each in graph.inputs if each not in later})
    return parts


def ancestors(program: Program, results: Iterable[ir.Value]) -> Part:
    """All that `results` need, as one network from the model's inputs, with no cut."""
    inputs = {value.name or "": value for value in program.graph.inputs}
    outputs: dict[str, ir.Value] = {}
    for value in dict.fromkeys(results):
        outputs[fresh_name("result", {*inputs, *outputs})] = value
    needed = upstream(outputs.values(), lambda _: True)
    nodes = [node for node in program.graph if not needed.isdisjoint(node.outputs)]
    return Part({name: value for name, value in inputs.items() if value in needed}, nodes, outputs, [])


def _read_by(node: ir.Node) -> list[ir.Value]:
    return [value for value in reads(node) if value.const_value is None]


def levels(graph: ir.Graph) -> dict[ir.Value, int]:
    """For each value, how many sizes must be read one after another before it can be computed."""
    found = dict.fromkeys(graph.inputs, 0)
    for node in graph:
        level = max((found[value] for value in _read_by(node)), default=0) + (op_of(node) == READ_BACK)
        found.update(dict.fromkeys(node.outputs, level))
    return found


def _needed(
    program: Program, results: Iterable[ir.Value], earlier: Container[ir.Node]
) -> tuple[set[ir.Node], dict[ir.Value, None]]:
    """The nodes of one stage, and its inputs. What follows from shapes alone is computed again, not handed over."""
    nodes: set[ir.Node] = set()
    inputs: dict[ir.Value, None] = {}
    pending = list(results)
    while pending:
        value = pending.pop()
        node = value.producer()
        is_earlier = node in earlier and program.fact(value).origin == Origin.DATA
        if node is None or op_of(node) == READ_BACK or is_earlier:
            inputs[value] = None
        elif node not in nodes:
            nodes.add(node)
            pending += _read_by(node)
    return nodes, inputs
