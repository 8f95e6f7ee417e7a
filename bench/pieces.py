"""Filling a timing cache from pieces of a model, which can be built side by side.

TensorRT 8 compiles each distinct chain of pointwise layers many times over, on one core. A mobile network has dozens.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from trtc.backend.tensorrt.api import load_api
from trtc.backend.tensorrt.builder import BuildOptions, build_engine
from trtc.errors import TrtcError
from trtc.ir.nodes import operands
from trtc.ir.traits import ELEMENTWISE
from trtc.onnx_io.load import load
from trtc.onnx_io.save import save_model
from trtc.runtime.manifest import StageInput, read_manifest
from trtc.runtime.tensorrt import release_for
from trtc.stages.programs import lift_stage, work_at
from trtc.targets import find_target

Piece = tuple[Path, list[StageInput]]

_FEWEST_CHAINS = 8
_OLDEST_OPSET = 13  # that has these operators in the form that lifting gives them
_POINTWISE = ELEMENTWISE - {"Cast"}


def write_pieces(folder: Path, place: Path, most: int) -> list[Piece]:
    """Of a compiled folder's first stage. Each piece has a few chains, with the Conv before and after each."""
    manifest = read_manifest(folder)
    stage = manifest.stages[0]
    whole = load(stage.onnx_in(folder))
    opsets = {"": max(whole.model.opset_imports.get("", 0), _OLDEST_OPSET)}
    program = lift_stage(whole, stage.inputs, find_target(manifest.target))
    chains = list(_chains(list(program.nodes())))
    if len(chains) < _FEWEST_CHAINS:
        return []
    works = [work_at(program, stage.inputs, extent) for extent in ("min", "opt", "max")]
    place.mkdir(parents=True, exist_ok=True)
    pieces = []
    for index in range(min(most, len(chains))):
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets), name="piece")
        inputs: list[StageInput] = []
        for chain in chains[index::most]:
            source, name = operands(chain[0])[0], f"input{len(inputs)}"
            least, usual, largest = (work.shape(source) for work in works)
            dtype = program.fact(source).dtype
            assert dtype is not None
            shape = ir.Shape([low if low == high else None for low, high in zip(least, largest)])
            graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=shape))
            inputs.append(StageInput(name, dtype.numpy().name, least, usual, largest))
            graph.outputs.append(_copy(chain, source, graph))
            graph.outputs[-1].dtype = dtype
        save_model(ir.Model(graph, ir_version=8), path := place / f"{index}.onnx")
        pieces.append((path, inputs))
    return pieces


def time_piece(piece: Piece, target: str, options: BuildOptions) -> bytes:
    try:
        return build_engine(*piece, target, options).timing_cache
    except TrtcError:  # the whole model's build then times these layers itself
        return b""


def combined(caches: Sequence[bytes], target: str) -> bytes:
    config = load_api(release_for(target)).builder.create_builder_config()
    total = config.create_timing_cache(b"")
    for each in filter(None, caches):
        total.combine(config.create_timing_cache(each), False)
    return bytes(total.serialize())


def _chains(nodes: Sequence[ir.Node]) -> Iterator[Sequence[ir.Node]]:
    """A Conv, the pointwise nodes after it if a scalar sets them apart, and the next Conv if that reads them."""
    for start in (at for at, node in enumerate(nodes) if node.op_type == "Conv"):
        chain, known = [nodes[start]], set(nodes[start].outputs)
        for node in itertools.islice(nodes, start + 1, None):
            is_inside = all(value in known or value.const_value is not None for value in operands(node))
            if not is_inside or node.op_type not in (*_POINTWISE, "Conv") or node.op_type == "Cast":
                break
            chain.append(node)
            known.update(node.outputs)
            if node.op_type == "Conv":
                break
        constants = (value.const_value for node in chain if node.op_type != "Conv" for value in operands(node))
        has_weights = all(value.const_value is not None for value in operands(chain[0])[1:])
        if has_weights and any(each is not None and each.size == 1 for each in constants):
            yield chain


def _copy(chain: Sequence[ir.Node], source: ir.Value, graph: ir.Graph) -> ir.Value:
    """Appends the chain, on the graph's last input, and gives its result."""
    copies: dict[ir.Value | None, ir.Value | None] = {source: graph.inputs[-1], None: None}
    for node in chain:
        for value in (value for value in operands(node) if value not in copies):
            copies[value] = weights = ir.Value(name=f"weights{len(graph.initializers)}", const_value=value.const_value)
            graph.register_initializer(weights)
        graph.append(copy := ir.node(node.op_type, [copies[value] for value in node.inputs], dict(node.attributes)))
        copies[node.outputs[0]] = copy.outputs[0]
    return copy.outputs[0]
