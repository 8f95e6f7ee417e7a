"""From TensorRT's account of an engine's layers to the original model's nodes and precisions."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trtc.runtime.engine_runner import EngineRunner
from trtc.standalone import HAS_COMPILER

if TYPE_CHECKING or HAS_COMPILER:  # without it there is no program to look into
    import onnx_ir as ir

    from trtc.ir.dtypes import F16, F32
    from trtc.ir.flow import reads
    from trtc.ir.traits import GEMMS
    from trtc.rewrite.program import Program

# TensorRT joins the names of what it fuses, as in `a + PWN(b, c)` and `{ForeignNode[a...z]}`.
_BEFORE, _AFTER = (
    re.compile(r"^|(?<=[ (\[\x1e\x1f])|(?<=\.\.\.)"),
    re.compile(r"$|(?=[ ,)\]#\x1e\x1f]|\.\.\.|_myl|/Cast)"),
)
_PRECISIONS = {
    "FP32": "float32",
    "Float": "float32",
    "FP16": "fp16",
    "Half": "fp16",
    "Int8": "int8",
    "BFloat16": "bf16",
}
_COPIES = ("Reformat", "NoOp")
_PROFILED_RUNS = 20


def timed_layers(runner: EngineRunner) -> list[tuple[dict[str, Any], float]]:
    """Each layer, in order, with its milliseconds on the latest inputs. The runner is of no use afterwards."""
    # An engine that was built without details has only their names.
    described = {each["Name"]: each for each in runner.layers() if isinstance(each, dict)}
    return [
        # A loop's layers run many times in one run.
        (described.get(name, {"Name": name}), statistics.median(took) * len(took) / _PROFILED_RUNS)
        for name, took in runner.layer_times(_PROFILED_RUNS).items()
    ]


def nodes_of_layers(layers: Sequence[Mapping[str, Any]], program: Program) -> list[list[ir.Node]]:
    """The nodes that each layer computes. A copy that TensorRT put in has none."""
    by_name: dict[str, list[ir.Node]] = defaultdict(list)
    for node in program.nodes():
        by_name[node.name or ""].append(node)
    found = [
        [node for name in _names_in(f"{each['Name']} {each.get('Metadata', '')}", by_name) for node in by_name[name]]
        if not each["Name"].startswith(("Reformatting", "shuffle_"))
        else []
        for each in layers
    ]
    # Before TensorRT 10 a region that Myelin compiled is one layer, which names only two of its nodes.
    regions = [at for at, each in enumerate(layers) if "{ForeignNode[" in each["Name"] and found[at]]
    taken = {node for at, nodes in enumerate(found) if at not in regions for node in nodes if node.op_type != "Cast"}
    order = {node: at for at, node in enumerate(program.nodes())}
    for at in regions:
        others = {node for other in regions if other != at for node in found[other]}
        found[at] = sorted(_connected(found[at], order.keys() - taken - others), key=order.__getitem__)
        taken.update(found[at])
    return found


def precision_of(layer: Mapping[str, Any], nodes: Sequence[ir.Node], program: Program | None) -> str:
    """As the engine reports it. It says nothing of the inside of a Myelin region, for which the graph's types stand."""
    if "{ForeignNode[" in layer["Name"] and program and nodes:
        heavy = [node for node in nodes if node.op_type in GEMMS] or nodes
        dtypes = {program.fact(node.outputs[0]).dtype for node in heavy}
        if names := [name for dtype, name in ((F16, "fp16"), (F32, "float32")) if dtype in dtypes]:
            return " and ".join(names)
    sides = [_type_of(each) for side in ("Inputs", "Outputs") for each in layer.get(side, [])[:1]]
    if layer.get("LayerType") in _COPIES and len(set(sides)) > 1:
        return " to ".join(sides)
    weights = layer.get("Weights")
    return _PRECISIONS.get(weights.get("Type", "") if isinstance(weights, dict) else "") or next(iter(sides), "")


def _type_of(tensor: Mapping[str, Any]) -> str:
    words = re.findall(r"\w+", tensor.get("Format/Datatype", ""))
    integers = (word.lower() for word in words if word in ("Int32", "Int64", "Bool", "UInt8"))
    return next((_PRECISIONS[word] for word in words if word in _PRECISIONS), None) or next(integers, "")


def _names_in(text: str, known: Mapping[str, object]) -> Iterator[str]:
    """A node's name may hold any character, so the longest known one is looked for wherever one could start."""
    ends, done = [each.start() for each in _AFTER.finditer(text)], 0
    for start in (each.start() for each in _BEFORE.finditer(text)):
        if start >= done and (end := max((at for at in ends if at > start and text[start:at] in known), default=0)):
            done = end
            yield text[start:end]


def _connected(seeds: Sequence[ir.Node], free: set[ir.Node]) -> set[ir.Node]:
    found, pending = set(seeds), list(seeds)
    while pending:
        node = pending.pop()
        neighbours = {*(value.producer() for value in reads(node)), *node.successors()} & free
        pending += (fresh := {each for each in neighbours if each is not None} - found)
        found |= fresh
    return found
