"""A program's inputs, outputs and ranges, as the manifest and the summary give them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim, Symbol
from trtc.analysis.facts import Fact
from trtc.errors import TrtcError
from trtc.ir.dtypes import BOOL, dtype_name
from trtc.ir.nodes import describe, operands
from trtc.onnx_io.emit import Part
from trtc.profiles.choose import Profile, corners
from trtc.profiles.defaults import ELEMENT_ROLES, SIZE, SWITCH, Role
from trtc.profiles.explain import gaps
from trtc.profiles.request import Range
from trtc.profiles.solve import SEARCHED, accepted, confined, decidable, linked_groups
from trtc.rewrite.program import Program
from trtc.runtime import manifest
from trtc.targets.limits import shape_operands


@attrs.frozen
class Dimension:
    """A dynamic dimension, the range that it got in the first profile, and whether the user chose any of that."""

    name: str
    range: Range
    is_default: bool
    linked: tuple[str, ...] = ()  # the dimensions that the graph ties to it, which have the same ranges
    further: tuple[Range, ...] = ()  # its ranges in the other profiles
    gaps: str | None = None  # which sizes work, if not all in the range do


def shape_tensors(program: Program, nodes: Iterable[ir.Node], inputs: Iterable[ir.Value]) -> dict[ir.Value, Role]:
    """The inputs whose elements reach an operand that TensorRT reads as a shape, and what they are used as."""
    pending = [
        (value, ELEMENT_ROLES.get((node.op_type, node.inputs.index(value)), SIZE))
        for node in nodes
        for value in shape_operands(node)
    ]
    reached: dict[ir.Value, Role] = {}
    while pending:
        value, role = pending.pop()
        if value not in reached:
            reached[value] = role
            if (node := value.producer()) is not None and node.op_type not in ("Shape", "Size", "ReadBack"):
                # A use as a size, which is more particular, is taken first.
                if program.fact(value).dtype == BOOL:
                    pending[:0] = [(source, SWITCH) for source in operands(node)]
                else:
                    pending += [(source, role) for source in operands(node)]
    return {value: reached[value] for value in inputs if value in reached and program.fact(value).content is not None}


def stage_inputs(program: Program, part: Part) -> list[manifest.StageInput]:
    roles = shape_tensors(program, part.all_nodes(), part.inputs.values())
    for value, role in roles.items():
        program.inputs.use_as_shape(value, role)
    for node in (each for each in part.all_nodes() if roles and each.op_type == "Reshape"):
        data, shape = map(program.fact, operands(node))
        if data.size is not None and shape.content and 0 not in shape.content:
            program.inputs.keep_volume(data.size, shape.content, describe(node))
    described = []
    for name, value in part.inputs.items():
        fact = program.fact(value)
        if fact.shape is None:
            raise TrtcError(f'input "{value.name}" is a sequence or an optional, and TensorRT takes only tensors')
        content = fact.content if value in roles else None
        first, *further = (_extent(fact.shape, content, profile) for profile in program.inputs.profiles())
        described.append(
            manifest.StageInput(
                name, dtype_name(fact.dtype), first.min, first.opt, first.max, first.values, further or None
            )
        )
    return described


def element_ranges(program: Program, value: ir.Value) -> manifest.Values | None:
    """The ranges of an input's values. Facts and rules may rely on them, even if no shape does."""
    content, profile = program.fact(value).content or (), program.inputs.choose()
    if not (used := dims.sources(*content)) or not used <= profile.keys():
        return None
    return manifest.Values(*_corners(content, profile))


def tensors(program: Program, values: Sequence[ir.Value]) -> list[manifest.Tensor]:
    return [tensor(value.name or "", program.fact(value)) for value in values]


def as_declared(program: Program, described: Sequence[manifest.Tensor]) -> list[manifest.Tensor]:
    """Inputs or outputs with the types that the original model gave them."""
    originals = {name: dtype_name(dtype) for name, dtype in program.original_dtypes.items()}
    return [attrs.evolve(each, dtype=originals.get(each.name, each.dtype)) for each in described]


def dimensions(program: Program) -> list[Dimension]:
    """The dynamic dimensions. Those that the graph links count as one, unless the user gave them different ranges."""
    requests, profiles = program.inputs.symbols, program.inputs.profiles()
    constraints, described = decidable(program.inputs.constraints(), requests), []
    for group in linked_groups(list(requests), constraints):
        alike: dict[tuple[Range, ...], list[Symbol]] = defaultdict(list)
        for symbol in group:
            alike[tuple(profile[symbol] for profile in profiles)].append(symbol)
        for spans, (first, *others) in alike.items():
            working = accepted(group, confined(constraints, group), {}, spans[0].opt, strictly=True)
            working = working[(working >= spans[0].min) & (working <= min(spans[0].max, SEARCHED - 1))]
            is_default = not any(requests[symbol].stated for symbol in group)
            linked = tuple(symbol.name for symbol in others)
            described.append(Dimension(first.name, spans[0], is_default, linked, spans[1:], gaps(working)))
    return described


def tensor(name: str, fact: Fact) -> manifest.Tensor:
    shape = None if fact.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in fact.shape]
    return manifest.Tensor(name, dtype_name(fact.dtype), shape)


def _extent(shape: Sequence[Dim], content: Sequence[Dim] | None, profile: Profile) -> manifest.Extent:
    values = None if content is None else manifest.Values(*_corners(content, profile))
    smallest, usual, largest = _corners(shape, profile)
    return manifest.Extent(smallest, usual, largest, values)


def _corners(shape: Sequence[Dim], profile: Profile) -> list[list[int]]:
    own = {symbol: profile[symbol] for symbol in dims.sources(*shape)}
    smallest, usual, largest = ([dims.evaluate(dim, sizes) for dim in shape] for sizes in corners(own))
    # What passes between stages may shrink as the model's input grows.
    return [[*map(min, smallest, usual, largest)], usual, [*map(max, smallest, usual, largest)]]
