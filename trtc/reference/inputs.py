"""Generated inputs. Nothing says which values a model accepts, so each shape comes with several guesses."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Symbol
from trtc.ir.dtypes import BOOL, LIMITS
from trtc.ir.flow import Worklist
from trtc.ir.nodes import all_values, constant_of
from trtc.ir.traits import INDEXED, LAYOUT
from trtc.rewrite.program import Program
from trtc.runtime.images.description import Image
from trtc.support.arrays import Array, Feed

# These pass an index on as it is, or as good as.
_KEEPS_INDICES = LAYOUT - {"Split"} | {"Cast"}
_KEEPS_COUNTS = _KEEPS_INDICES | {"SequenceAt", "Split", "SplitToSequence", "Where"}
_INDEXES_ROWS = {("RoiAlign", 2): 0, ("RotaryEmbedding", 3): 1}  # from an operand to the one whose rows it picks
# The step from the constant in `x op constant` to a number that gives the other answer.
_OTHER_SIDE = {"Equal": 1, "Less": -1, "LessOrEqual": 1, "Greater": 1, "GreaterOrEqual": -1}
MAX_ELEMENTS = 1 << 29
_GUESSES = 5
_WIDE = 1000
_MOST_REPEATS, _REPEATED_ROWS = 4, 2048  # so that the rows in all stay within the default range of a computed size
_BRIGHTEST = 255  # as of a pixel
_SHIFTS = 8  # what every width of integer can be shifted by


@attrs.frozen
class InputSpec:
    """One input at one shape."""

    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    index_limit: int | None = None  # the length of the shortest axis that its elements index
    elements: tuple[int, ...] | None = None  # what they must be, for a shape tensor
    switches: tuple[int, ...] = ()  # values that send the model down different branches
    divides: bool = False  # so it must hold no 0, on which onnxruntime can crash
    is_pixels: bool = False  # from 0 to 255, whatever its type
    repeats: bool = False  # its elements say how often something is repeated


@attrs.frozen
class Roles:
    """What the original model does with the elements of an integer input."""

    indexed_lengths: tuple[dims.Dim, ...]
    divides: bool
    repeats: bool


def input_specs(program: Program, roles: Mapping[ir.Value, Roles]) -> list[list[InputSpec]]:
    """The inputs at each of a few shapes within the profile."""
    return [specs_at(program, roles, sizes) for sizes in program.inputs.sample_sizes()]


def specs_at(program: Program, roles: Mapping[ir.Value, Roles], sizes: Mapping[Symbol, int]) -> list[InputSpec]:
    return [_spec(program, value, roles[value], sizes) for value in program.graph.inputs]


def input_roles(program: Program) -> dict[ir.Value, Roles]:
    """To be read before any rewrite hides them."""
    return {
        value: Roles(
            tuple(_indexed_lengths(program, value)),
            any(node.op_type in ("Div", "Mod") and position == 1 for node, position in _readers(program, value)),
            any(node.op_type in ("Expand", "Tile") and at == 1 for node, at in _readers(program, value, _KEEPS_COUNTS)),
        )
        for value in program.graph.inputs
    }


def why_too_large(program: Program) -> str | None:
    """A small file can ask for tensors that running it would fill the memory with."""
    for fact in map(program.fact, all_values(program.graph)):
        if math.prod(max(dims.interval(size)[0], 0) for size in fact.shape or ()) > MAX_ELEMENTS:
            return f"it has a tensor of {fact}, and the most that verification runs is {MAX_ELEMENTS:,} elements"
    return None


def guesses(specs: Sequence[InputSpec], seed: int, period: int | None = None) -> Iterator[Feed]:
    """Feeds for one shape, from varied values to the tamest, and last with floats above 1.

    With a `period`, the elements repeat after so many.
    """
    longest = max((size for spec in specs for size in spec.shape[-1:]), default=1)
    for guess in range(_GUESSES + 1):
        random = np.random.default_rng([seed, guess])
        feed = {spec.name: _values(spec, guess, seed, max(longest, 1), random) for spec in specs}
        yield {name: np.resize(x.ravel()[:period], x.shape) for name, x in feed.items()} if period else feed


def is_finite(arrays: Feed) -> bool:
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in map(np.asarray, arrays.values()))


def _spec(program: Program, value: ir.Value, roles: Roles, sizes: Mapping[Symbol, int]) -> InputSpec:
    fact = program.fact(value)
    lengths = [dims.evaluate(limit, sizes) for limit in roles.indexed_lengths if dims.symbols(limit) <= sizes.keys()]
    symbols = dims.symbols(*fact.content or ())
    is_shape_tensor = symbols and symbols <= sizes.keys() and not all(map(program.inputs.is_switch, symbols))
    return InputSpec(
        value.name or "",
        program.original_dtypes.get(value.name or "", fact.dtype),
        tuple(dims.evaluate(dim, sizes) for dim in fact.shape or ()),
        min(lengths, default=None),
        tuple(dims.evaluate(each, sizes) for each in fact.content or ()) if is_shape_tensor else None,
        tuple(dict.fromkeys(_switch_values(program, value))),
        roles.divides,
        bool((image := program.attached(Image)) and image.frames and image.input == value.name),
        roles.repeats,
    )


def _indexed_lengths(program: Program, start: ir.Value) -> Iterator[dims.Dim]:
    for node, position in _readers(program, start):
        table = node.inputs[0]
        if node.op_type in INDEXED and position == 1 and table is not None and (shape := program.fact(table).shape):
            yield shape[node.attributes.get_int("axis", 0) or node.attributes.get_int("batch_dims", 0) or 0]
        elif (node.op_type, position) == ("MaxUnpool", 1) and (size := program.fact(node.outputs[0]).size):
            yield size
        elif (node.op_type, position) == ("BitShift", 1):
            yield _SHIFTS
        elif (node.op_type, position) in _INDEXES_ROWS and (rows := node.inputs[_INDEXES_ROWS[node.op_type, position]]):
            yield from (program.fact(rows).shape or ())[:1]
        elif (node.op_type, position) == ("OneHot", 0) and (depth := node.inputs[1]):
            yield from program.fact(depth).ints or ()
        elif node.op_type == "Equal" and (classes := constant_of(node.inputs[1 - position])) is not None:
            is_one_hot = classes.size > 1 and np.array_equal(classes.ravel(), np.arange(classes.size))
            if is_one_hot:
                yield classes.size


def _switch_values(program: Program, start: ir.Value) -> Iterator[int]:
    """For a single integer, a value on each side of every comparison of it with a constant."""
    for node, position in _readers(program, start) if program.fact(start).size == 1 else ():
        other = node.inputs[1 - position] if node.op_type in _OTHER_SIDE else None
        for number in (program.fact(other).ints or ())[:1] if other else ():
            yield from (number, number + _OTHER_SIDE[node.op_type] * (-1 if position else 1))


def _readers(
    program: Program, start: ir.Value, through: Container[str] = _KEEPS_INDICES
) -> Iterator[tuple[ir.Node, int]]:
    """The uses of an integer input, and of whatever only passes its elements on."""
    if program.fact(start).dtype not in LIMITS:
        return
    for value in (pending := Worklist([start])):
        for node, position in value.uses():
            yield node, position
            if node.op_type in through and (position == 0 or node.op_type in ("Concat", "Where")):
                pending.extend(each for each in node.outputs if program.fact(each).dtype != BOOL)


def _values(spec: InputSpec, guess: int, seed: int, longest: int, random: np.random.Generator) -> Array:
    dtype = spec.dtype.numpy()
    if spec.elements is not None:
        return np.array(spec.elements, dtype).reshape(spec.shape)
    if spec.is_pixels:
        return random.integers(0, _BRIGHTEST, spec.shape, np.uint8, endpoint=True).astype(dtype, copy=False)
    if spec.dtype == BOOL:
        is_flag = math.prod(spec.shape) == 1
        return np.full(spec.shape, (seed + guess) % 2 == 0) if is_flag else np.asarray(random.random(spec.shape) < 0.6)
    if spec.dtype not in LIMITS:
        # A few floats on their own are settings, such as a scale or a speed, and those are positive.
        is_setting = len(spec.shape) <= 1 and sum(spec.shape) <= 4
        if guess == _GUESSES:  # a setting stays small, as it may scale a size
            return np.asarray(random.uniform(1, 2 if is_setting else _BRIGHTEST, spec.shape), dtype)
        tame = guess % 2 or is_setting
        return np.asarray(random.uniform(0.5, 1, spec.shape) if tame else random.standard_normal(spec.shape), dtype)
    lo, hi = _integer_range(spec, guess % _GUESSES, seed, longest)
    least, most = LIMITS[spec.dtype]
    drawn = random.integers(max(lo, least), min(hi, most), spec.shape, endpoint=True)
    return np.asarray(np.where(drawn == 0, 1, drawn) if spec.divides else drawn, dtype)


def _integer_range(spec: InputSpec, guess: int, seed: int, longest: int) -> tuple[int, int]:
    if spec.switches and guess < _GUESSES - 2:
        least, most = LIMITS[spec.dtype]
        chosen = min(max(spec.switches[(seed + guess) % len(spec.switches)], least), most)
        return chosen, chosen
    if spec.index_limit and guess < _GUESSES - 2:
        return 0, spec.index_limit - 1
    if guess >= 2:
        return ((0, 1), (1, 1), (0, 0))[guess - 2]
    if spec.repeats:
        return 0, min(max(_REPEATED_ROWS // max(math.prod(spec.shape), 1), 1), _MOST_REPEATS)
    if spec.dtype.bitwidth == 8:
        return LIMITS[spec.dtype]
    if len(spec.shape) <= 1:
        return max(longest // 2, 1), longest  # most likely the lengths of a batch of sequences
    return (0, _WIDE) if seed % 2 and guess == 0 else (0, 1)  # most likely a mask
